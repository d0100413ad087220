"""LJSpeech: `metadata.csv` with `id|text|normalised text` lines, and `wavs/<id>.wav`."""

import os
from collections.abc import Iterator

from input_pipeline.errors import DataError
from input_pipeline.formats import text
from input_pipeline.sources.listing import Listing, Row
from input_pipeline.sources.source import Layout, Place

_METADATA = "metadata.csv"


def _rows(place: Place, metadata: str) -> Iterator[Row]:
    # This is not CSV: many texts open with a quote or hold an odd number of them.
    with place.files.open(metadata) as file:
        for number, line in text.lines(file, metadata):
            name, *texts = line.split("|")
            name = name.strip().removesuffix(".wav")
            if not name or not 1 <= len(texts) <= 2:
                raise DataError(
                    f"{metadata}:{number}: expected id|text|normalised text, found {line[:60]!r}. "
                    "Mend the line."
                )
            path = os.path.join(place.path, "wavs", f"{name}.wav")
            yield Row("", name, path, texts[-1] or texts[0], lang="en", spk="ljspeech")


def _open(place: Place) -> Listing:
    metadata = os.path.join(place.path, _METADATA)
    return Listing(place, [metadata], lambda: _rows(place, metadata))


LAYOUT = Layout(
    name="ljspeech",
    looks_for=f"{_METADATA} and wavs/",
    matches=lambda place: {_METADATA, "wavs"} <= set(place.names or ()),
    open=_open,
)
