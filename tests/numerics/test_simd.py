"""The compiled vector primitives against NumPy. One kernel calls many, to limit compilation."""

import numba
import numpy as np
import pytest
from numba.core.errors import TypingError

from stellarlsu.numerics import simd
from stellarlsu.numerics.simd import LANES, load, store


@numba.njit
def apply_primitives(inputs, mask, start, output):
    x, y = load(inputs, 0, start), load(inputs, 1, start)
    accumulator = x
    accumulator += y
    accumulator *= 3
    accumulator -= x
    accumulator /= y
    vectors = (
        x + y, x - y, x * y, x / y, 2.5 - x, x / 3, accumulator,
        simd.where(x < y, x, 7), simd.where(x > 0.25, -1, y), simd.where(load(mask, start), x, y),
        simd.minimum(x, y), simd.maximum(x, y), simd.absolute(x), simd.sqrt(simd.absolute(y)),
    )  # fmt: skip
    for row, vector in enumerate(vectors):
        store(output, row, start, vector)
    return (
        simd.load_scalar(inputs, 1, start),
        simd.sum_lanes(y),
        simd.any_lane(x > y),
        simd.any_lane(load(mask, start)),
    )


@numba.njit
def apply_single_precision_primitives(arguments, output):
    for start in range(0, len(arguments), LANES):
        store(output, 0, start, simd.exp(load(arguments, start)))
        store(output, 1, start, simd.get_lane_indices() + start)
        store(output, 2, start, simd.broadcast(0.1))


@numba.njit
def copy_vector(source, target):
    store(target, 0, load(source, 0))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("start", [0, 3])
@pytest.mark.parametrize("has_nan", [False, True])
def test_primitives_match_numpy(dtype, start, has_nan):
    inputs = np.random.default_rng(0).normal(size=(2, 2 * LANES)).astype(dtype)
    if has_nan:
        inputs[0, 4] = inputs[1, 5] = np.nan
    mask, lanes = np.arange(2 * LANES) == 9, slice(start, start + LANES)
    x, y = inputs[:, lanes]
    vectors = [
        x + y, x - y, x * y, x / y, 2.5 - x, x / 3, (3 * (x + y) - x) / y,
        np.where(x < y, x, 7), np.where(x > 0.25, -1, y), np.where(mask[lanes], x, y),
        np.where(np.isnan(x), y, np.minimum(x, y)), np.where(np.isnan(x), y, np.maximum(x, y)),
        abs(x), np.sqrt(abs(y)),
    ]  # fmt: skip
    output, expected = np.zeros((2, len(vectors), 2 * LANES), dtype)
    expected[:, lanes] = vectors
    scalars = apply_primitives(inputs, mask, start, output)
    tolerance = 20 * np.finfo(dtype).eps
    np.testing.assert_allclose(output, expected, rtol=tolerance)
    np.testing.assert_allclose(
        scalars, [y[0], y.sum(), (x > y).any(), mask[lanes].any()], atol=tolerance, rtol=0
    )


def test_single_precision_primitives_match_numpy():
    arguments = np.linspace(-87, 87, 100 * LANES, dtype=np.float32)
    output = np.empty((3, len(arguments)), np.float32)
    apply_single_precision_primitives(arguments, output)
    np.testing.assert_allclose(output[0], np.exp(arguments.astype(float)), rtol=5e-6)
    np.testing.assert_array_equal(output[1], np.arange(len(arguments)))
    np.testing.assert_array_equal(output[2], np.float32(0.1))


@pytest.mark.skipif(numba.config.DISABLE_JIT, reason="Only the compiler checks array types.")
@pytest.mark.parametrize(
    ("source", "target", "function_name"),
    [
        (np.zeros(2 * LANES)[::2], np.zeros(LANES), "load"),
        (np.zeros(LANES), np.zeros(2 * LANES)[::2], "store"),
        (np.zeros(LANES), np.zeros(LANES, np.float32), "store"),
    ],
    ids=["strided source", "strided target", "different precision"],
)
def test_incompatible_array_is_rejected(source, target, function_name):
    with pytest.raises(TypingError, match=f"function {function_name}"):
        copy_vector(source, target)


def test_pad_to_lanes_rounds_up():
    assert [simd.pad_to_lanes(count) for count in (0, 1, 8, 9)] == [0, 8, 8, 16]
