"""Weighted sums of short vectors, for use inside kernels. The compiler does not find these itself.

Each lane is rounded as a plain loop would round it, so all processors give the same values.
"""

from typing import Any

import numba
import numba.extending
from llvmlite import ir
from numba.core import cgutils


def weighted_sum(lanes: int) -> Any:
    """Returns `f(values, step, weights, count, out)`, which takes addresses of float32.

    It stores at `out` the sum over k < count of `weights[k]` times the `lanes` values that lie
    `k * step` bytes after `values`.
    """
    vector = ir.VectorType(ir.FloatType(), lanes)
    first_lane = ir.VectorType(ir.IntType(32), lanes)(None)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        values, step, weights, count, out = arguments

        def load(kind: Any, address: Any, offset: Any) -> Any:
            pointer = builder.inttoptr(builder.add(address, offset), kind.as_pointer())
            return builder.load(pointer, align=4)

        total = cgutils.alloca_once(builder, vector)
        builder.store(vector(None), total)
        with cgutils.for_range(builder, count) as loop:
            weight = load(vector.element, weights, builder.mul(loop.index, count.type(4)))
            spread = builder.insert_element(vector(None), weight, count.type(0))
            spread = builder.shuffle_vector(spread, spread, first_lane)
            term = builder.fmul(spread, load(vector, values, builder.mul(loop.index, step)))
            builder.store(builder.fadd(builder.load(total), term), total)
        builder.store(builder.load(total), builder.inttoptr(out, vector.as_pointer()), align=4)

    def typed(context: Any, values: Any, step: Any, weights: Any, count: Any, out: Any) -> Any:
        return numba.types.void(*5 * [numba.types.int64]), generate

    return numba.extending.intrinsic(typed)
