"""Tells the names of splits from other names."""

import re
from collections.abc import Mapping

_SPLIT = re.compile(r"(train|training|validation|valid|val|dev|eval|test)([-_.].+)?", re.IGNORECASE)


def is_split(name: str) -> bool:
    """Whether a folder or file so named is a split, as "train" and "dev-clean" are."""
    return _SPLIT.fullmatch(name) is not None


def of_folders(names: Mapping[str, bool]) -> dict[str, str]:
    """Maps the folders among `names` that are splits to the split that each one is."""
    return {name: name for name, is_folder in names.items() if is_folder and is_split(name)}
