"""Datasets that list files: each reader of one turns its layout into these rows."""

import math
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from input_pipeline.records import Record
from input_pipeline.sources.index import Kind
from input_pipeline.sources.source import Place, Source


class Row(NamedTuple):
    """A file, or a part of one, and its text. NaN is an unknown duration."""

    split: str
    id: str
    path: str
    text: str
    lang: str = ""
    spk: str = ""
    seconds: float = math.nan
    start: float = math.nan
    """Where a segment begins, in seconds. NaN means that the record is the whole file."""


_COLUMNS = {
    "id": Kind.TEXT,
    "path": Kind.TEXT,
    "text": Kind.TEXT,
    "lang": Kind.NAME,
    "spk": Kind.NAME,
    "seconds": Kind.FLOAT,
    "start": Kind.FLOAT,
}


class Listing(Source):
    """Records that are the index's rows: the files that they name are not opened."""

    def __init__(
        self,
        place: Place,
        inputs: Sequence[str],
        rows: Callable[[], Iterable[Row]],
        settings: Any = None,
    ) -> None:
        lang, speaker = place.config.lang, place.config.spk

        def completed() -> Iterable[Row]:
            for row in rows():
                yield row._replace(
                    lang=lang or row.lang or "und", spk=speaker or row.spk or "unknown"
                )

        index = place.index(inputs, _COLUMNS, completed, [lang, speaker, settings])
        super().__init__(place.path, index, place.files)

    def read(self, row: int) -> Record:
        return self.index.row(row)


def locate(path: str, folder: str) -> str:
    """Resolves a path in a manifest: against the working directory, then the manifest's folder."""
    path = os.path.expanduser(path)
    if os.path.isabs(path):
        return path
    return os.path.abspath(path if os.path.exists(path) else os.path.join(folder, path))
