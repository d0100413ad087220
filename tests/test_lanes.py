import numba
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from input_pipeline.lanes import weighted_sum

_of_four = weighted_sum(4)


@numba.njit
def _call(values, step, weights, count, out):
    _of_four(values, step, weights, count, out)


@given(st.integers(0, 9), st.integers(1, 7), st.integers(0, 2**32))
def test_each_lane_is_rounded_as_by_a_plain_loop(count, step, seed):
    values, weights = np.random.default_rng(seed).standard_normal((2, 80), np.float32)
    out, expected = np.ones((2, 6), np.float32)
    expected[1:5] = 0
    for k in range(count):
        expected[1:5] += weights[k] * values[1 + k * step :][:4]
    _call(values[1:].ctypes.data, 4 * step, weights.ctypes.data, count, out[1:].ctypes.data)
    np.testing.assert_array_equal(out, expected)
