"""The one door through which sources reach their files, local or remote."""

import functools
import io
import os
from collections.abc import Callable
from typing import Any, BinaryIO

from input_pipeline.config.common import CacheConfig
from input_pipeline.config.section import parse_size
from input_pipeline.errors import DataError
from input_pipeline.storage import arrays, local, remote
from input_pipeline.storage.cache import DiskCache, Fill
from input_pipeline.storage.objects import Entry
from input_pipeline.storage.stored import CachedFile, LocalFile, Stored
from input_pipeline.storage.urls import is_remote, is_web, shown

_STREAM_BUFFER_BYTES = 4 << 20
_REMEMBERED_OBJECTS = 1 << 16


def absolute(path: str | os.PathLike[str]) -> str:
    """Returns the form of a user's path that stays right when the working directory changes."""
    path = os.fspath(path)
    return path.rstrip("/") if is_remote(path) else os.path.abspath(os.path.expanduser(path))


class Files:
    """Reads files and keeps what is derived from them. Thread-safe; pickles as its settings.

    Join a remote path with `os.path.join`, like a local one. An instance asks once for the version
    of a remote object, and so keeps to that version.
    """

    def __init__(self, cache: CacheConfig | None = None) -> None:
        cache = cache or CacheConfig()
        self.cache_dir = absolute(cache.dir)
        limit = parse_size(cache.limit, "config.cache.limit")
        self.cache = DiskCache(os.path.join(self.cache_dir, "downloads"), limit)
        self._stat_remote = functools.lru_cache(_REMEMBERED_OBJECTS)(_stat_remote)

    def __reduce__(self) -> tuple[Any, ...]:
        return Files, (CacheConfig(dir=self.cache_dir, limit=self.cache.limit),)

    def stat(self, path: str) -> Entry | None:
        """Describes `path`, or returns None if there is nothing there."""
        if is_remote(path):
            return self._stat_remote(path)
        with local.reading(path):
            try:
                return local.entry_of(path, os.stat(path))
            except (FileNotFoundError, NotADirectoryError, ValueError):  # The last is for a NUL.
                return None

    def require(self, path: str) -> Entry:
        """Describes `path`, which must exist."""
        entry = self.stat(path)
        if entry is None:
            raise DataError(f"{shown(path)}: no such file or folder. Check the path.")
        return entry

    def names(self, folder: str) -> dict[str, bool]:
        """Maps the sorted names in `folder`, hidden ones aside, to whether each is a folder."""
        if is_remote(folder):
            return {os.path.basename(e.path): e.is_folder for e in self.entries(folder)}
        with local.reading(folder), os.scandir(folder) as entries:
            return dict(sorted((e.name, e.is_dir()) for e in entries if not e.name.startswith(".")))

    def entries(self, folder: str, *, recursive: bool = False) -> list[Entry]:
        """Describes what is in `folder` and not hidden, sorted by path.

        Args:
            folder: Not on a plain web server, which cannot list.
            recursive: Gives the files at every depth, and no folders.
        """
        if is_remote(folder):
            found = remote.list_folder(folder, recursive=recursive)
            return [entry for entry in found if "/." not in entry.path[len(folder) :]]
        return sorted(local.walk(folder, recursive), key=lambda entry: entry.path)

    def open(self, path: str, buffer_bytes: int = _STREAM_BUFFER_BYTES) -> BinaryIO:
        """Opens a file to be read once, as for indexing. A remote one bypasses the cache."""
        if is_remote(path):
            return io.BufferedReader(_Ranges(self.require(path)), buffer_bytes)
        if "\0" in path:
            raise DataError(f"{path!r} holds a NUL character. Check the path.")
        with local.reading(path):
            return open(path, "rb")

    def read(self, path: str) -> bytes:
        """Returns a whole small file. A remote one goes through the cache."""
        return self.stored(self.require(path)).read() if is_remote(path) else local.read(path)

    def stored(self, entry: Entry) -> Stored:
        """Returns a file for many reads. A remote one is downloaded whole, into the cache."""
        if not is_remote(entry.path):
            return LocalFile(entry)
        fill = functools.partial(remote.download, entry.path, version=entry.version)
        return self.cached(entry, "", fill, size=entry.size)

    def stored_range(self, entry: Entry, start: int, stop: int) -> Stored:
        """Returns a part of a remote object, which is downloaded and cached by itself."""

        def fill(file: BinaryIO) -> None:
            file.write(remote.read(entry.path, start, stop, version=entry.version))

        return self.cached(entry, f"{start}-{stop}", fill, size=stop - start)

    def cached(
        self, origin: Entry, part: str, fill: Fill, *, size: int | None = None, estimate: int = 0
    ) -> Stored:
        """Returns bytes made from a file, such as its unpacked form, and kept in the cache.

        Args:
            origin: The file. Another version of it is another entry.
            part: Tells apart the things made from one file.
            fill: Writes the bytes. It may use `open`, but nothing that goes through the cache.
            size: Their exact size, if known. If not, they are gathered in memory first.
            estimate: A guess at an unknown size, for planning downloads.
        """
        key = f"{origin.path}?{origin.version}&{origin.size}&{part}"
        return CachedFile(self.cache, key, size, fill, estimate)

    def derive(self, kind: str, key: Any, build: Callable[[], arrays.Arrays]) -> arrays.Arrays:
        """Returns what `build` gives, computed once for each JSON `key` and memory-mapped."""
        return arrays.cached(self.cache_dir, kind, key, build)


def _stat_remote(url: str) -> Entry | None:
    found = remote.stat(url)
    # Stores with real directories, such as SeaweedFS, show each as an empty object.
    if not (found and found.size) and not is_web(url) and remote.list_folder(url):
        return Entry(url, 0, "", is_folder=True)
    return found


class _Ranges(io.RawIOBase):
    """One version of a remote object as a seekable file, at a request for each read."""

    def __init__(self, entry: Entry) -> None:
        self._entry, self._position = entry, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._entry.size)[whence], 0)
        return self._position

    def readall(self) -> bytes:
        return self._take(self._entry.size)

    def readinto(self, buffer: Any) -> int:
        data = self._take(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def _take(self, size: int) -> bytes:
        stop = min(self._position + size, self._entry.size)
        data = remote.read(self._entry.path, self._position, stop, version=self._entry.version)
        self._position += len(data)
        return data
