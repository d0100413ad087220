"""Tables in which each record is one run of a shard's bytes, as in MDS and tar files."""

import abc
import functools
from collections.abc import Sequence
from typing import Any

from input_pipeline.records import Array, Record
from input_pipeline.sources.source import Place
from input_pipeline.sources.table import Shard, Table
from input_pipeline.storage.objects import Entry
from input_pipeline.storage.stored import Stored

_REMEMBERED_SHARDS = 1024


class Packed(Table):
    """Reads a record with one read: from its whole shard, or from a range fetched by itself."""

    def __init__(self, place: Place, shards: Sequence[Shard]) -> None:
        super().__init__(place, shards)
        self._by_range = False
        self.__setstate__({})

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_stored": None, "_offsets": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._stored = functools.lru_cache(_REMEMBERED_SHARDS)(self.stored)
        self._offsets = functools.lru_cache(_REMEMBERED_SHARDS)(self.offsets)

    @abc.abstractmethod
    def offsets(self, shard: int) -> Array:
        """Returns where each record starts in the shard, and then where the last one ends."""

    @abc.abstractmethod
    def parse(self, shard: int, row: int, data: bytes, columns: tuple[str, ...]) -> Record:
        """Returns the values of `columns` in a record's bytes."""

    @abc.abstractmethod
    def ranged(self, shard: int) -> Entry | None:
        """Returns the remote object in which `offsets` count, unless the shard is compressed."""

    def expect_scattered_reads(self) -> None:
        too_large = self.shard_bytes() > self.files.cache.limit * 0.8
        self._by_range = too_large and self.ranged(0) is not None

    def read_bytes(self, shard: int, start: int, stop: int) -> bytes:
        """Returns a part of a shard."""
        if self._by_range and (entry := self.ranged(shard)):
            return self.files.stored_range(entry, start, stop).read()
        return self._stored(shard).read(start, stop)

    def read_in(self, shard: int, row: int, columns: tuple[str, ...]) -> Record:
        start, stop = self._offsets(shard)[row : row + 2].tolist()
        return self.parse(shard, row, self.read_bytes(shard, start, stop), columns)

    def pieces(self, rows: Array) -> Array:
        return rows if self._by_range else super().pieces(rows)

    def piece(self, number: int) -> Stored | None:
        if not self._by_range:
            return super().piece(number)
        shard, row = self.locate(number)
        if entry := self.ranged(shard):
            return self.files.stored_range(entry, *self._offsets(shard)[row : row + 2].tolist())
        return super().piece(shard)

    def shard_bytes(self) -> int:
        return 0 if self._by_range else super().shard_bytes()
