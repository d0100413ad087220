"""Reads all the local files of a batch with one release of the GIL.

Where a record needs no decoding, handing the GIL between threads for each file costs more than the
reading does.
"""

import contextlib
import os
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import numba
import numba.extending
import numpy as np
from llvmlite import ir

from input_pipeline import activity, memory
from input_pipeline.kernels import kernel
from input_pipeline.records import Array

_BLOCK = 16 << 20
_FLAGS, _END = os.O_RDONLY | os.O_CLOEXEC, os.SEEK_END


def _from_libc(name: str, result: int, *parameters: int) -> Any:
    """Declares a function by the widths in bits of its integers. It takes them as one tuple."""
    kind = ir.FunctionType(ir.IntType(result), [ir.IntType(bits) for bits in parameters])

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        function = builder.module.globals.get(name) or ir.Function(builder.module, kind, name)
        values = [builder.extract_value(arguments[0], i) for i in range(len(parameters))]
        narrowed = [builder.trunc(*pair) for pair in zip(values, kind.args, strict=True)]
        return builder.sext(builder.call(function, narrowed), ir.IntType(64))

    def typed(context: Any, arguments: Any) -> Any:
        return numba.int64(numba.types.UniTuple(numba.int64, len(parameters))), generate

    return numba.extending.intrinsic(typed)


_open = _from_libc("open", 32, 64, 32)
_lseek = _from_libc("lseek", 64, 32, 64, 32)
_pread = _from_libc("pread", 64, 32, 64, 64, 64)
_close = _from_libc("close", 32, 32)


class _Held(threading.local):
    def __init__(self) -> None:
        self.files: dict[str, memoryview] = {}


_held = _Held()


@contextlib.contextmanager
def holding(paths: Mapping[int, str]) -> Iterator[None]:
    """Reads the files of records, by their numbers, for this thread's calls of `held`.

    The board names each record while its file is read, so a stuck one can still be found.
    """
    names = {number: os.fsencode(path) for number, path in paths.items() if "\0" not in path}
    joined = np.frombuffer(b"".join(name + b"\0" for name in names.values()), np.uint8)
    starts = np.cumsum([0, *(len(name) + 1 for name in names.values())])[:-1]
    files = np.array([list(names), joined.ctypes.data + starts], np.int64).T.copy()
    board = np.frombuffer(activity.current.board, np.int64)
    board[activity.STAGE] = activity.READ
    try:
        while len(files) and not board[activity.CANCELLED]:
            block = memory.empty((_BLOCK,), np.uint8)
            spans, view = _read(files, block, board), block.data.toreadonly()
            for number, (start, stop) in zip(files[:, 0].tolist(), spans.tolist(), strict=False):
                if stop:
                    _held.files[paths[number]] = view[start:stop]
            files = files[len(spans) :]
        yield
    finally:
        _held.files.clear()


def held(path: str) -> memoryview | None:
    """Returns a file if it is held. One that failed is not: reading it anew gives the cause."""
    return _held.files.get(path)


@kernel
def _read(files: Array, block: Array, board: Array) -> Array:
    """Reads files until the block is full, and returns where each lies: (0, 0) if it failed."""
    spans, used = np.zeros((len(files), 2), np.int64), 0
    for i in range(len(files)):
        if board[activity.CANCELLED]:
            return spans[:i]
        board[activity.RECORD] = files[i, 0]
        descriptor = _open((files[i, 1], _FLAGS))
        if descriptor < 0:
            continue
        size = _lseek((descriptor, 0, _END))
        fits = 0 < size <= len(block) - used
        if fits and _pread((descriptor, np.int64(block.ctypes.data) + used, size, 0)) == size:
            spans[i, 0], spans[i, 1] = used, used + size
            used += size + -size % memory.ALIGNMENT
        _close((descriptor,))
        if not fits and 0 < size <= len(block):
            return spans[:i]
    return spans
