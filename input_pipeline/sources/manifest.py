"""JSON-lines manifests of audio files, with NeMo's keys."""

import math
import os
from collections.abc import Iterator

from input_pipeline.formats import text
from input_pipeline.sources.entry import Entry, with_splits
from input_pipeline.sources.listing import Listing, Row, locate
from input_pipeline.sources.source import Layout, Place

_NAME = "manifest.jsonl"


def _rows(place: Place, manifest: str) -> Iterator[Row]:
    folder = os.path.dirname(manifest)
    with place.files.open(manifest) as file:
        entries = (Entry(v, manifest, line) for line, v in text.json_lines(file, manifest))
        for split, entry in with_splits(entries):
            path = entry.text("audio_filepath")
            yield Row(
                split,
                entry.text("id", default=os.path.splitext(os.path.basename(path))[0]),
                locate(path, folder),
                entry.text("text"),
                entry.text("lang", default=""),
                entry.text("speaker", default=""),
                entry.number("duration", default=math.nan),
                entry.number("offset", default=math.nan),
            )


def _open(place: Place) -> Listing:
    manifest = place.path if place.names is None else os.path.join(place.path, _NAME)
    return Listing(place, [manifest], lambda: _rows(place, manifest), os.getcwd())


LAYOUT = Layout(
    name="manifest",
    looks_for=f"a .jsonl file, or a folder with {_NAME}",
    matches=lambda place: (
        place.path.endswith(".jsonl") if place.names is None else _NAME in place.names
    ),
    open=_open,
)
