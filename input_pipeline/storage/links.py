"""Web links from untrusted lists, fetched through the cache."""

import contextlib
import dataclasses
import uuid
from collections.abc import Iterator
from typing import BinaryIO

from input_pipeline.config.common import LinksConfig
from input_pipeline.config.section import parse_size
from input_pipeline.errors import DataError, StorageError
from input_pipeline.storage import objects, web
from input_pipeline.storage.cache import DiskCache
from input_pipeline.storage.stored import CachedFile, Stored

_TYPICAL_BYTES = 256 << 10


class Links:
    """Thread-safe. An instance and its copies try a dead link once, and the next run tries anew."""

    def __init__(self, cache: DiskCache, config: LinksConfig) -> None:
        self._cache, self._config, self._run = cache, config, uuid.uuid4().hex
        self._max_bytes = parse_size(config.max_bytes, "links.max_bytes")

    def stored(self, url: str) -> Stored:
        """Returns a link's body. Using it raises DataError if the link is dead or refused."""
        cache, config, obituary = self._cache, self._config, f"{url}?dead in {self._run}"

        def fill(file: BinaryIO) -> None:
            if cache.contains(obituary):
                raise _KnownDeadError
            body = web.fetch(
                url,
                timeout=config.timeout,
                max_bytes=self._max_bytes,
                allow_private=config.allow_private,
            )
            objects.BYTES.add(len(body))
            file.write(body)

        key = f"{url}?link{'&private' * config.allow_private}"
        return _Link(cache, key, None, fill, _TYPICAL_BYTES, obituary)


class _KnownDeadError(DataError):
    pass


@dataclasses.dataclass(frozen=True)
class _Link(CachedFile):
    obituary: str = ""
    """The key of the entry that holds the cause, once the link has failed."""

    def fetch(self) -> None:
        with self._remembering_failure():
            super().fetch()

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        with self._remembering_failure():
            return super().read(start, stop)

    @contextlib.contextmanager
    def _remembering_failure(self) -> Iterator[None]:
        try:
            yield
        except StorageError:
            raise
        except DataError as error:
            text = (str(error) or "the link is dead").encode(errors="replace")

            def fill(file: BinaryIO) -> None:
                file.write(text)

            raise DataError(self.cache.read(self.obituary, None, fill).decode()) from None
