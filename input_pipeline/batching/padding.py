"""Copies, casts and pads the arrays of a whole batch in one call that releases the GIL."""

import math
import platform
from typing import Any

import llvmlite.binding
import numba
import numba.extending
import numpy as np
from llvmlite import ir

from input_pipeline.kernels import kernel
from input_pipeline.records import Array

CAN_WIDEN = platform.machine() != "x86_64" or llvmlite.binding.get_host_cpu_features()["f16c"]
"""Whether the processor converts float16 itself, as the kernel asks it to."""

WIDEN = -4
"""Stands in place of an item size: float16 to float32."""

_EXPONENT = {np.float16: 0x7C00, np.float32: 0x7F80_0000, np.float64: 0x7FF0 << 48}


def job(out: Array, axis: int, fill: float, widen: bool, finite: bool) -> list[int]:
    """Describes how to fill `out`, whose rows are padded along `axis` of a row."""
    outer = math.prod(out.shape[1 : axis + 1])
    size = out.dtype.itemsize
    fill_bits = int(np.array(fill, out.dtype).view(f"i{size}"))
    exponent = _EXPONENT.get(np.float16 if widen else out.dtype.type, 0) if finite else 0
    width = math.prod(out.shape[axis + 1 :])
    return [out.ctypes.data, WIDEN if widen else size, outer, width, fill_bits, exponent]


@numba.extending.intrinsic  # type: ignore[untyped-decorator]
def pointer(context: Any, address: Any) -> Any:
    """Turns an integer into a pointer, inside a kernel."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(numba.types.voidptr))

    return numba.types.voidptr(numba.types.int64), generate


@numba.extending.intrinsic  # type: ignore[untyped-decorator]
def _widened(context: Any, bits: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value = builder.fpext(builder.bitcast(arguments[0], ir.HalfType()), ir.FloatType())
        return builder.bitcast(value, ir.IntType(32))

    return numba.types.int32(numba.types.int16), generate


@kernel
def _copy(source: int, target: int, count: int, width: int, fill: int, mask: int, bits: Any) -> Any:
    """Returns the largest exponent copied, if `mask` selects it."""
    values, out = (
        numba.carray(pointer(source), count, bits),
        numba.carray(pointer(target), width, bits),
    )
    largest, own_mask = bits(0), bits(mask)
    for i in range(count):
        out[i] = values[i]
        largest = max(largest, bits(values[i] & own_mask))
    rest = out[count:]
    for i in range(len(rest)):
        rest[i] = fill
    return largest


@kernel
def _widen(source: int, target: int, count: int, width: int, fill: int, mask: int) -> Any:
    values = numba.carray(pointer(source), count, np.int16)
    out = numba.carray(pointer(target), width, np.int32)
    largest, own_mask = np.int16(0), np.int16(mask)
    for i in range(count):
        out[i] = _widened(values[i])
        largest = max(largest, np.int16(values[i] & own_mask))
    rest = out[count:]
    for i in range(len(rest)):
        rest[i] = fill
    return largest


@kernel
def pad(jobs: Array, addresses: Array, widths: Array, not_finite: Array) -> None:
    """Runs `jobs` on C-contiguous arrays, which the caller keeps alive.

    Args:
        jobs: [fields, 6], each as `job` gives it.
        addresses: [fields, rows]: where each record's array is.
        widths: [fields, rows]: its items from the padded axis inwards. Any excess is cut.
        not_finite: [fields, rows]: set where a checked array holds NaN or infinity.
    """
    for field in range(len(jobs)):
        target, size, outer, width, fill, mask = jobs[field]
        for row in range(addresses.shape[1]):
            source, count = addresses[field, row], min(widths[field, row], width)
            for _ in range(outer):
                if size == WIDEN:
                    largest = _widen(source, target, count, width, fill, mask)
                elif size == 1:
                    largest = _copy(source, target, count, width, fill, mask, np.int8)
                elif size == 2:
                    largest = _copy(source, target, count, width, fill, mask, np.int16)
                elif size == 4:
                    largest = _copy(source, target, count, width, fill, mask, np.int32)
                else:
                    largest = _copy(source, target, count, width, fill, mask, np.int64)
                if mask and largest == mask:
                    not_finite[field, row] = True
                source += widths[field, row] * (2 if size == WIDEN else size)
                target += width * abs(size)
