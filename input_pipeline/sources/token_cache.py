"""Audio tokens that a trainer saved earlier, under the SHA-1 of each audio file's path."""

import concurrent.futures
import hashlib
import logging
import os
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from input_pipeline.config.common import TokenCacheConfig
from input_pipeline.errors import DataError, printable
from input_pipeline.formats import tensor_file
from input_pipeline.records import Array
from input_pipeline.sources.index import Column
from input_pipeline.storage.arrays import digest
from input_pipeline.storage.files import Files, absolute
from input_pipeline.storage.remote import is_remote

_logger = logging.getLogger(__name__)

_SAMPLED = 500
_THREADS = 16


class TokenCache:
    """`<root>/ab/cd/abcd....pt` for the digest of a path, with `~` and links resolved."""

    def __init__(self, config: TokenCacheConfig, files: Files) -> None:
        self.root, self._files = absolute(config.root), files
        self._old, self._new = config.old_prefix.rstrip("/"), config.new_prefix.rstrip("/")
        self._new = self._new if is_remote(self._new) else self._new and _resolved(self._new)
        if files.stat(self.root) is None:
            raise DataError(f"{self.root}: no such folder of cached tokens. Check the path.")

    def key(self, audio_path: str) -> str:
        """Returns the text that is hashed: the path that the audio had when it was encoded."""
        path = audio_path if is_remote(audio_path) else _resolved(audio_path)
        moved = (self._old or self._new) and path.startswith(f"{self._new}/")
        return self._old + path[len(self._new) :] if moved else path

    def path(self, audio_path: str) -> str:
        """Returns where the tokens of an audio file would be."""
        name = hashlib.sha1(os.fsencode(self.key(audio_path)), usedforsecurity=False).hexdigest()
        return f"{self.root}/{name[:2]}/{name[2:4]}/{name}.pt"

    def has(self, audio_path: str) -> bool:
        return self._files.stat(self.path(audio_path)) is not None

    def load(self, audio_path: str) -> Array | None:
        """Returns int32 [T] or [codebooks, T], or None if nothing is cached."""
        path = self.path(audio_path)
        if self._files.stat(path) is None:
            return None
        return as_tokens(tensor_file.load_array(self._files.read(path), path))

    def version(self) -> str:
        """Returns a hash that changes when tokens are added or removed."""
        if is_remote(self.root):
            entries = self._files.entries(self.root, recursive=True)
        else:  # A folder's time changes with its list of files.
            folders = [entry.path for entry in self._files.entries(self.root) if entry.is_folder]
            with concurrent.futures.ThreadPoolExecutor(_THREADS) as pool:
                entries = [own for inner in pool.map(self._files.entries, folders) for own in inner]
        return digest(self._old, self._new, [(entry.path, entry.version) for entry in entries])


def _resolved(path: str) -> str:
    return os.path.realpath(os.path.expanduser(path))


def as_tokens(value: Any) -> Array:
    """Returns int32 [T] or [codebooks, T], without an encoder's leading axes of size 1."""
    array = np.asarray(value)
    while array.ndim > 1 and len(array) == 1:
        array = array[0]
    if array.ndim not in (1, 2) or (array.size and array.dtype.kind not in "iu"):
        raise DataError(
            f"its tokens are {array.dtype} {list(array.shape)}, not whole numbers of shape [T] "
            "or [codebooks, T]. Encode the audio again."
        )
    tokens = array.astype(np.int32)
    if array.dtype.itemsize > 2 and (tokens != array).any():
        raise DataError("its tokens are past 32 bits. Encode the audio again.")
    return tokens


class Cached(Protocol):
    """A source whose records may have tokens in a cache."""

    def __len__(self) -> int: ...

    def has_tokens(self, row: int) -> bool: ...

    def tried(self, row: int) -> str: ...


def report_hits(sources: Mapping[str, tuple[Cached, Column | None]]) -> None:
    """Logs each source's hit rate, and raises DataError if none has a single hit.

    Args:
        sources: By name, each with its token lengths if those are known. If not, it is sampled.
    """
    hits, nonempty = 0, [source for source, _ in sources.values() if len(source)]
    for name, (source, lengths) in sources.items():
        rows = range(0, len(source), 1 if lengths else len(source) // _SAMPLED + 1)
        own = np.count_nonzero(lengths.values) if lengths else sum(map(source.has_tokens, rows))
        hits += int(own)
        which = "records" if len(rows) == len(source) else "sampled records"
        share = f"{own / max(len(rows), 1):.1%} of {len(rows):,} {which}"
        _logger.info("Source %s: %s have cached tokens.", printable(name), share)
    if nonempty and not hits and not any(s.has_tokens(i) for s in nonempty for i in range(len(s))):
        raise DataError(
            f"No record has cached tokens. {printable(nonempty[0].tried(0))} If the audio moved "
            "since it was encoded, set token_cache.old_prefix and token_cache.new_prefix."
        )
