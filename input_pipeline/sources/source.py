"""What a pipeline needs of a dataset beyond Grain's two methods."""

import abc
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from input_pipeline import progress
from input_pipeline.config.common import SourceConfig
from input_pipeline.records import Array, Record
from input_pipeline.sources.index import Column, Index, Kind, build_index
from input_pipeline.storage.arrays import Arrays, digest
from input_pipeline.storage.files import Files

_READERS_VERSION = 1
"""Part of every cached index's key. Raise it when a reader would index the same files otherwise."""


class Source(abc.ABC):
    """A Grain `RandomAccessDataSource` with an index. Thread-safe; pickles as paths."""

    def __init__(self, path: str, index: Index, files: Files) -> None:
        self.path, self.index, self.files = path, index, files

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, row: int) -> Record:
        size = len(self)
        if not -size <= row < size:
            raise IndexError(f"{self.path} has {size} records, so it has no record {row}.")
        return self.read(int(row) % size)

    def __repr__(self) -> str:
        # Grain's DataLoader compares this when it restores a checkpoint.
        return f"{type(self).__name__}({len(self)} records, {self.identity})"

    @abc.abstractmethod
    def read(self, row: int) -> Record:
        """Returns the record at 0 <= row < len(self)."""

    @property
    def identity(self) -> str:
        """A hash of which records these are, which stays the same when the data moves."""
        return self.index.column("id").digest

    def describe(self, row: int) -> dict[str, Any]:
        """Returns a record's `id`, its `path` and what else the index knows. Reads no data."""
        return {"path": self.path, **self.index.row(row)}

    def derive(self, name: str, key: Any, compute: Callable[[], Array]) -> Column:
        """Returns whole numbers computed from the index, once for each JSON `key`."""

        def build() -> Arrays:
            values = np.minimum(compute(), 2**31 - 1).astype(np.int32)
            return Arrays({"values": values}, {"digest": digest(values)})

        arrays = self.files.derive(name, key, build)
        return Column(arrays["values"], arrays.facts["digest"])


@dataclasses.dataclass(frozen=True)
class Place:
    """A path that may hold a dataset, and how the user wants it read."""

    path: str
    names: Mapping[str, bool] | None
    """What is in the folder, and whether each is a folder too. None if `path` is a file."""
    config: SourceConfig
    split: str
    files: Files

    def index(
        self,
        inputs: Sequence[str],
        kinds: Mapping[str, Kind],
        rows: Callable[[], Iterable[Sequence[Any]]],
        settings: Any = None,
    ) -> Index:
        """Returns the index of `rows` (see `build_index`), cached until an input file changes."""
        entries = [dataclasses.astuple(self.files.require(path)) for path in inputs]
        key = [_READERS_VERSION, self.path, entries, kinds, self.split, settings]

        def build() -> Arrays:
            return build_index(kinds, progress.track(rows(), f"Indexing {self.path}"), self.split)

        return Index(self.files.derive("index", key, build))


@dataclasses.dataclass(frozen=True)
class Layout:
    """One way that datasets lie on disk."""

    name: str
    looks_for: str
    matches: Callable[[Place], bool]
    open: Callable[[Place], Source]
