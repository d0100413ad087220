"""Recognises what a path holds. A new layout is one file, and one line in LAYOUTS."""

import dataclasses
import logging
import os

from input_pipeline.config.common import SourceConfig
from input_pipeline.config.section import suggest
from input_pipeline.errors import ConfigError, DataError
from input_pipeline.sources import ljspeech, manifest, mel_store
from input_pipeline.sources.source import Layout, Place, Source
from input_pipeline.storage.files import Files, absolute

_logger = logging.getLogger(__name__)

LAYOUTS = [
    mel_store.LAYOUT,
    ljspeech.LAYOUT,
    manifest.LAYOUT,
]
"""In the order in which they are tried."""


def open_source(config: SourceConfig, split: str, files: Files) -> Source:
    """Opens the one dataset at `config.path`. `split` serves if the config names none."""
    place = _place(config, config.split or split, files)
    layout = _detect(place)
    if layout is None:
        raise _unknown(place)
    return layout.open(place)


def datasets_in(config: SourceConfig, files: Files) -> dict[str, SourceConfig]:
    """Returns the datasets in a folder of them by name, or nothing if the path is itself one."""
    place = _place(config, "", files)
    _detect(place)  # Refuses an unknown format.
    if _detect(dataclasses.replace(place, config=_auto(config))):
        return {}
    found, others = {}, []
    for name, is_folder in (place.names or {}).items():
        if is_folder:
            inner = dataclasses.replace(config, path=os.path.join(place.path, name))
            if _detect(_place(_auto(inner), "", files)):
                found[name] = inner
            else:
                others.append(name)
    if found and others:
        _logger.warning("%s: found no dataset in %s.", place.path, ", ".join(others[:10]))
    if not found and config.format == "auto":
        raise _unknown(place)
    return found


def _auto(config: SourceConfig) -> SourceConfig:
    return dataclasses.replace(config, format="auto")


def _place(config: SourceConfig, split: str, files: Files) -> Place:
    path = absolute(config.path)
    names = files.names(path) if files.require(path).is_folder else None
    return Place(path, names, config, split, files)


def _detect(place: Place) -> Layout | None:
    if place.config.format == "auto":
        return next((layout for layout in LAYOUTS if layout.matches(place)), None)
    by_name = {layout.name: layout for layout in LAYOUTS}
    if place.config.format not in by_name:
        hint = suggest(place.config.format, by_name)
        raise ConfigError(f"{place.path}: format={place.config.format!r} is unknown. {hint}")
    return by_name[place.config.format]


def _unknown(place: Place) -> DataError:
    what = "the folder is empty" if place.names == {} else "found no dataset"
    sought = "; ".join(f"{layout.looks_for} ({layout.name})" for layout in LAYOUTS)
    return DataError(f"{place.path}: {what}. Check the path. Looked for: {sought}.")
