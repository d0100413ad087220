"""Says how each value of a record becomes a field of a batch."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np
import numpy.typing as npt

from input_pipeline.errors import ConfigError
from input_pipeline.plan.shapes import Shape
from input_pipeline.records import Array, Record


class Axis(NamedTuple):
    """An axis that is padded to the bucket's `frames` or `tokens`, times `scale`.

    A record may be up to `slack` longer than that, and is then cut.
    """

    name: str
    scale: int = 1
    slack: int = 0

    def size(self, shape: Shape) -> int:
        return int(getattr(shape, self.name)) * self.scale


FRAMES, TOKENS = Axis("frames"), Axis("tokens")
NO_DEFAULT = ...
_NARROW = (np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16))


@dataclasses.dataclass(frozen=True)
class Field:
    """One field of a batch.

    Attributes:
        dtype: None keeps the values in a list, as for strings.
        shape: One record's shape.
        fill: The padding.
        lengths: Names a field, if any, for the true sizes along the padded axis.
        mask: Names a field, if any, that is True on the padding along that axis.
        finite: Whether NaN or infinity makes a record bad.
        default: The value for a record that has none. Without one, such a record is bad.
        write: For a large value of fixed shape: puts it in its row as soon as it is loaded.
    """

    dtype: npt.DTypeLike | None
    shape: tuple[int | Axis, ...] = ()
    fill: float = 0
    lengths: str = ""
    mask: str = ""
    finite: bool = False
    default: Any = NO_DEFAULT
    write: Callable[[Array, Array], None] | None = None


Fields: TypeAlias = Mapping[str, "Field | Fields"]


@dataclasses.dataclass(frozen=True)
class Widen:
    """Turns 16-bit floats under `keys` to float32: a user's sum over float16 would overflow."""

    keys: tuple[str, ...]

    def __call__(self, record: Record) -> Record:
        arrays = {key: own for key in self.keys if isinstance(own := record.get(key), np.ndarray)}
        narrow = {key: own for key, own in arrays.items() if own.dtype in _NARROW}
        return {**record, **{key: own.astype(np.float32) for key, own in narrow.items()}}


def infer(records: Sequence[Mapping[str, Any]], lengths: Mapping[str, Sequence[int]]) -> Fields:
    """Works out fields from a few records, whose `frames` and `tokens` are in `lengths`.

    An axis that follows one of those is padded. An array with an axis that varies in some other
    way stays in a list.
    """
    fields: dict[str, Field | Fields] = {}
    for key in {key: None for record in records for key in record}:
        if not all(key in record for record in records):
            raise ConfigError(f"Only some records have {key!r}. Give every record the same keys.")
        values = [record[key] for record in records]
        nested = all(isinstance(value, Mapping) for value in values)
        fields[key] = infer(values, lengths) if nested else _infer_field(values, lengths)
    return fields


def _infer_field(values: list[Any], lengths: Mapping[str, Sequence[int]]) -> Field:
    try:
        arrays = [np.asarray(value) for value in values]
    except (ValueError, TypeError):
        return Field(None)
    if any(a.dtype.kind in "OSUMmc" or a.ndim != arrays[0].ndim for a in arrays):
        return Field(None)
    shape: list[int | Axis] = []
    for sizes in zip(*(array.shape for array in arrays), strict=True):
        axes = [Axis(name, max(1, max(sizes) // max(1, *own))) for name, own in lengths.items()]
        fits = [a for a in axes if list(sizes) == [a.scale * n for n in lengths[a.name]]]
        constant = len(set(sizes)) == 1
        if fits and (not constant or fits[0].scale == 1):
            shape.append(fits[0])
        elif constant:
            shape.append(sizes[0])
        else:
            return Field(None)
    dtype = np.result_type(*(array.dtype for array in arrays))
    if not any(hasattr(value, "dtype") for value in values):  # Python's numbers have no width.
        small = dtype.kind == "i" and all(np.abs(a).max(initial=0) < 2**31 for a in arrays)
        dtype = np.dtype(np.int32 if small else np.float32 if dtype.kind == "f" else dtype)
    return Field(dtype, tuple(shape))
