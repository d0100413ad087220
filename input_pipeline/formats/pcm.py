"""Wraps bare samples, as some tables keep them, so that they read like any audio file."""

import struct
from typing import Any

from input_pipeline.errors import DataError
from input_pipeline.records import Array

_INTEGER, _FLOAT = 1, 3


def to_wav(samples: Array, rate: Any) -> bytes:
    """Returns a WAV file of [time] or [time, channels]. Integers are 16-bit if all of them fit."""
    if samples.dtype.kind == "f":
        data = samples.astype("<f4")
    else:
        fits = samples.min(initial=0) >= -(2**15) and samples.max(initial=0) < 2**15
        data = samples.astype("<i2" if fits else "<i4")
    channels, kind = data.shape[1] if data.ndim > 1 else 1, data.dtype.kind
    frame = channels * data.itemsize
    try:
        header = struct.pack(
            "<4sI8sIHHIIHH4sI",
            *(b"RIFF", 36 + data.nbytes, b"WAVEfmt ", 16, _FLOAT if kind == "f" else _INTEGER),
            *(channels, int(rate), int(rate) * frame, frame, 8 * data.itemsize),
            *(b"data", data.nbytes),
        )
    except (struct.error, TypeError, ValueError, OverflowError):
        raise DataError(f"its audio is {list(data.shape)} at a rate of {rate!r:.20}.") from None
    return header + data.tobytes()
