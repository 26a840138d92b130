"""The small-matrix subroutines, compiled, against NumPy and SciPy."""

import numba
import numpy as np
import pytest
from scipy.linalg import cholesky, cholesky_banded, solve_triangular

from stellarlsu.numerics import triangular
from stellarlsu.numerics.simd import LANES


@numba.njit
def factorize_and_solve(matrix, reciprocal, vectors, row_count):
    """Eliminate ``row_count`` rows. Solve forward for every vector, and backward for the first."""
    size, ones = len(matrix), np.ones(len(matrix), np.float32)
    for row in range(0, size, LANES):
        triangular.subtract_products(matrix, row, size, matrix, ones, min(row, row_count), 0)
        if row < row_count:
            triangular.factorize_panel(matrix, reciprocal, row, size)
    triangular.solve_forward(matrix, reciprocal, vectors, len(vectors), row_count, size)
    triangular.solve_backward(matrix, reciprocal, vectors[0], row_count, size)


@numba.njit
def apply_products(matrix, vectors, weights, offset, product):
    size = len(matrix)
    for row in range(0, size, LANES):
        triangular.subtract_products(matrix, row, size, vectors, weights, len(weights), offset)
    triangular.multiply_symmetric(matrix, vectors[0], product, size)
    triangular.add_scaled(product, vectors[1], 0.5, size)
    return triangular.compute_dot(vectors[0], vectors[1], size)


@numba.njit
def invert_and_factorize_band(matrix, band):
    triangular.invert_small(matrix)
    triangular.factorize_band(band, len(band))


def make_positive_definite(size):
    design = np.random.default_rng(size).normal(size=(3 * size, size))
    return design.T @ design / len(design)


def to_upper_tiles(matrix):
    """Return a single-precision copy with NaN in the tiles that must not be read."""
    tile = np.arange(len(matrix)) // LANES
    return np.where(tile[:, None] <= tile, matrix, np.nan).astype(np.float32)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-5 * np.abs(expected).max(initial=0))


@pytest.mark.parametrize(("size", "row_count"), [(8, 8), (40, 40), (24, 8), (40, 24)])
def test_factor_schur_complement_and_solves_match_scipy(size, row_count):
    matrix, head, tail = make_positive_definite(size), slice(row_count), slice(row_count, None)
    right_sides = np.random.default_rng(0).normal(size=(3, size))
    factor, vectors = to_upper_tiles(matrix), right_sides.astype(np.float32)
    reciprocal = np.zeros(size, np.float32)
    factorize_and_solve(factor, reciprocal, vectors, row_count)

    upper = cholesky(matrix)[head]
    assert_close(np.triu(factor[head]), np.triu(upper, 1))
    assert_close(reciprocal[head], 1 / np.diag(upper))
    assert_close(np.triu(factor[tail, tail]), np.triu((matrix - upper.T @ upper)[tail, tail]))
    forward = solve_triangular(upper[:, head], right_sides[:, head].T, trans="T").T
    expected = np.hstack([forward, right_sides[:, tail] - forward @ upper[:, tail]])
    expected[0, head] = np.linalg.solve(
        matrix[head, head], right_sides[0, head] - matrix[head, tail] @ expected[0, tail]
    )
    assert_close(vectors, expected)


def test_singular_matrix_has_finite_factor():
    factor, reciprocal = np.ones((LANES, LANES), np.float32), np.zeros(LANES, np.float32)
    factorize_and_solve(factor, reciprocal, np.ones((1, LANES), np.float32), LANES)
    upper = factor + np.diag(1 / reciprocal)
    assert_close(upper.T @ upper, np.ones((LANES, LANES)))


@pytest.mark.parametrize(("size", "offset"), [(8, 0), (24, 0), (24, 5)])
def test_products_match_numpy(size, offset):
    rng, matrix = np.random.default_rng(0), make_positive_definite(size)
    vectors = rng.normal(size=(5, offset + size)).astype(np.float32)
    weights, product = rng.normal(size=4).astype(np.float32), np.full(size, np.nan, np.float32)
    tiles = to_upper_tiles(matrix)
    dot_product = apply_products(tiles, vectors, weights, offset, product)

    matrix -= vectors[:4, offset:].T * weights @ vectors[:4, offset:]
    first, second = vectors[:2, :size]
    assert_close(np.triu(tiles), np.triu(matrix))
    assert_close(product, matrix @ first + 0.5 * second)
    assert dot_product == pytest.approx(first @ second, abs=1e-5)


@pytest.mark.parametrize("size", [1, 3, 15])
def test_inverse_and_banded_factor_match_scipy(size):
    matrix, width = make_positive_definite(size), min(size, 4)
    diagonals = np.array([np.pad(np.diag(matrix, d), (d, 0)) for d in range(width)])
    diagonals[0] += 1
    inverse, band = matrix.copy(), diagonals.T.copy()
    invert_and_factorize_band(inverse, band)

    np.testing.assert_allclose(inverse, np.linalg.inv(matrix))
    expected = cholesky_banded(diagonals[::-1])[::-1].T
    expected[:, 0] = 1 / expected[:, 0]
    np.testing.assert_allclose(band, expected)
