"""Local files: telling faults from missing data, mapping, and writing atomically."""

import contextlib
import errno
import os
import pathlib
import uuid
from collections.abc import Iterator
from typing import BinaryIO

from input_pipeline import memory
from input_pipeline.errors import DataError, StorageError
from input_pipeline.records import Array

_REMEDIES = {
    errno.ENOENT: "Check the path.",
    errno.ENOTDIR: "Check the path.",
    errno.EISDIR: "Give the path of a file.",
    errno.EACCES: "Check its permissions.",
    errno.ELOOP: "Check its links.",
    errno.ENAMETOOLONG: "Check the path.",
}


@contextlib.contextmanager
def reading(path: str) -> Iterator[None]:
    """Turns an OSError into a DataError if the file is to blame, and else a StorageError."""
    try:
        yield
    except OSError as error:
        if error.errno in _REMEDIES:
            raise DataError(f"{path}: {error.strerror}. {_REMEDIES[error.errno]}") from error
        raise StorageError(f"{path}: {error.strerror or error}. Check the disk.") from error


@contextlib.contextmanager
def writing(path: str, remedy: str = "Free some space, or choose another path.") -> Iterator[None]:
    """Turns an OSError into a StorageError."""
    try:
        yield
    except OSError as error:
        raise StorageError(f"Cannot write {path}: {error.strerror or error}. {remedy}") from error


def map_file(path: str) -> Array:
    """Maps a file as read-only bytes, keeping no descriptor open."""
    with reading(path), open(path, "rb") as file:
        return memory.map_descriptor(file.fileno(), os.fstat(file.fileno()).st_size)


@contextlib.contextmanager
def atomic_file(path: str) -> Iterator[BinaryIO]:
    """Yields a file that takes the place of `path` once it is whole and on the disk."""
    target = pathlib.Path(path)
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        with open(partial, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, target)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: str, text: str) -> None:
    """Writes `text` as UTF-8, atomically."""
    with writing(path), atomic_file(path) as file:
        file.write(text.encode())
