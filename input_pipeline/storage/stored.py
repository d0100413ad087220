"""Bytes that can be read at any offset: a local file, or something that the cache keeps."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator
from typing import Protocol

from input_pipeline.errors import StorageError
from input_pipeline.storage import local
from input_pipeline.storage.cache import DiskCache, Fill
from input_pipeline.storage.objects import Entry

_MAX_OPEN_FILES = 64


class Stored(Protocol):
    """Thread-safe. Making one reads nothing."""

    @property
    def cache_bytes(self) -> int:
        """The room that it takes in the cache, perhaps as an estimate. 0 for a local file."""

    def fetch(self) -> None:
        """Makes the bytes local, if they are not, and counts as a use of them."""

    def touch(self) -> bool:
        """Counts as a use of the bytes, and returns whether they are local now."""

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        """Returns bytes `start` to `stop`, clipped to the end."""

    def descriptor(self) -> contextlib.AbstractContextManager[int]:
        """Lends a descriptor that other threads may share: use `pread` or `mmap`, not `read`."""


@dataclasses.dataclass(frozen=True)
class LocalFile:
    """A file that is read in place. Only the most recently used ones stay open."""

    entry: Entry
    cache_bytes: int = 0

    def fetch(self) -> None:
        pass

    def touch(self) -> bool:
        return True

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        path, size = self.entry.path, self.entry.size
        stop = size if stop is None else min(stop, size)
        try:
            file = _opened(path, self.entry.version)
            return local.read_exactly(file.descriptor, start, stop)
        except OSError:
            with local.reading(path):
                raise

    @contextlib.contextmanager
    def descriptor(self) -> Iterator[int]:
        with local.reading(self.entry.path):
            file = _opened(self.entry.path, self.entry.version)
        yield file.descriptor


@dataclasses.dataclass(frozen=True)
class CachedFile:
    """What `fill` writes, kept in the cache under `key`. See `DiskCache.open`."""

    cache: DiskCache
    key: str
    size: int | None
    fill: Fill
    estimate: int = 0

    @property
    def cache_bytes(self) -> int:
        return max(self.size or self.estimate, 1)

    def fetch(self) -> None:
        self.cache.ensure(self.key, self.size, self.fill)

    def touch(self) -> bool:
        return self.cache.touch(self.key)

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        return self.cache.read(self.key, self.size, self.fill, start, stop)

    def descriptor(self) -> contextlib.AbstractContextManager[int]:
        return self.cache.open(self.key, self.size, self.fill)


class _OpenFile:
    """Closes with its last user, so that leaving the list of open files disturbs no read."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor, self._close = descriptor, os.close

    def __del__(self) -> None:
        self._close(self.descriptor)


@functools.lru_cache(_MAX_OPEN_FILES)
def _opened(path: str, version: str) -> _OpenFile:
    file = _OpenFile(os.open(path, os.O_RDONLY))
    if str(os.fstat(file.descriptor).st_mtime_ns) != version.partition("-")[0]:
        raise StorageError(f"{path} changed while in use. Start again to use the new data.")
    return file
