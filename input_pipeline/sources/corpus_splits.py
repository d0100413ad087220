"""Which of a corpus's own splits, such as "train-clean-100" or "dev", a config's split means."""

import dataclasses
import os
import re
from collections.abc import Iterable

from input_pipeline.sources import splits
from input_pipeline.sources.source import Place

_SAME = {"training": "train", "valid": "validation", "val": "validation", "dev": "validation"}


def folders(place: Place) -> dict[str, str]:
    """Maps the names of the folders at a place that are splits to their paths."""
    asked = place.config.split.split("+")
    return {
        name: os.path.join(place.path, name)
        for name, is_folder in (place.names or {}).items()
        if is_folder and (splits.is_split(name) or name in asked)
    }


def narrowed(place: Place, available: Iterable[str]) -> Place:
    """Returns `place` with its split spelled in the `available` names.

    "train" is every "train-...", and "validation" is also "dev". A corpus of which only one split
    is there serves as the training data, unless the source itself names a split.
    """
    known = [name for name in dict.fromkeys(available) if name]
    if not known or not place.split:
        return place
    meant = [name for asked in place.split.split("+") for name in _meant(asked, known) or [asked]]
    if len(known) == 1 and place.split == "train" and not place.config.split:
        meant = known
    return dataclasses.replace(place, split="+".join(meant))


def _meant(asked: str, known: list[str]) -> list[str]:
    if asked in known:
        return [asked]
    words = _words(asked)
    return [name for name in known if _words(name)[: len(words)] == words]


def _words(name: str) -> list[str]:
    return [_SAME.get(word, word) for word in re.split(r"[-_.]", name.lower())]
