"""The two kinds of value that flow through a pipeline."""

from typing import Any, TypeAlias

import numpy.typing as npt

Array: TypeAlias = npt.NDArray[Any]

Record: TypeAlias = dict[str, Any]
"""One example: arrays, numbers and strings by name. Its arrays may be read-only views."""

Batch: TypeAlias = dict[str, Any]
"""Rows of examples: arrays whose first axis is the row, lists, or dicts of those."""
