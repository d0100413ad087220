"""The one door through which sources reach their files."""

import dataclasses
import os
import stat
from collections.abc import Callable
from typing import Any, BinaryIO

from input_pipeline.config.common import CacheConfig
from input_pipeline.errors import DataError
from input_pipeline.storage import arrays, local


@dataclasses.dataclass(frozen=True)
class Entry:
    """A file or folder. `version` changes when a file does."""

    path: str
    size: int
    version: str
    is_folder: bool = False


def absolute(path: str | os.PathLike[str]) -> str:
    """Returns the form of a user's path that stays right when the working directory changes."""
    return os.path.abspath(os.path.expanduser(path))


class Files:
    """Reads files and keeps what is derived from them. Thread-safe; pickles as its settings."""

    def __init__(self, cache: CacheConfig | None = None) -> None:
        self._cache_dir = absolute((cache or CacheConfig()).dir)

    def stat(self, path: str) -> Entry | None:
        """Describes `path`, or returns None if there is nothing there."""
        with local.reading(path):
            try:
                found = os.stat(path)
            except (FileNotFoundError, NotADirectoryError):
                return None
        # The change time catches a file that was replaced by one with the old size and date.
        version = f"{found.st_mtime_ns}-{found.st_ctime_ns}"
        return Entry(path, found.st_size, version, stat.S_ISDIR(found.st_mode))

    def require(self, path: str) -> Entry:
        """Describes `path`, which must exist."""
        entry = self.stat(path)
        if entry is None:
            raise DataError(f"{path}: no such file or folder. Check the path.")
        return entry

    def names(self, folder: str) -> dict[str, bool]:
        """Maps the sorted names in `folder`, hidden ones aside, to whether each is a folder."""
        with local.reading(folder), os.scandir(folder) as entries:
            return dict(sorted((e.name, e.is_dir()) for e in entries if not e.name.startswith(".")))

    def open(self, path: str) -> BinaryIO:
        """Opens a file for reading."""
        with local.reading(path):
            return open(path, "rb")

    def derive(self, kind: str, key: Any, build: Callable[[], arrays.Arrays]) -> arrays.Arrays:
        """Returns what `build` gives, computed once for each JSON `key` and memory-mapped."""
        return arrays.cached(self._cache_dir, kind, key, build)
