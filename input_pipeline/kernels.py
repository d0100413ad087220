"""How this package compiles its hot loops."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar, cast

import numba

_P = ParamSpec("_P")
_R = TypeVar("_R")


def kernel(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Compiles `function` on first use, to run with the GIL released and no bounds checks."""
    options = {"nogil": True, "error_model": "numpy"}
    try:
        compiled = numba.njit(cache=True, **options)(function)
    except RuntimeError:  # Numba found no writable folder for its cache.
        compiled = numba.njit(**options)(function)
    return cast(Callable[_P, _R], compiled)
