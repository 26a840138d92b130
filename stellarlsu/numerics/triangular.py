"""Cholesky factorization and solves inside kernels, for matrices too small to repay a BLAS call.

Dense matrices are single precision, and ``size`` is a multiple of `LANES`. A symmetric matrix is
stored as its upper 8 × 8 tiles. Its factor U, with UᵀU = A, is stored as the strictly upper
triangle and, apart, the reciprocal of the diagonal.
"""

import numpy as np

from stellarlsu.numerics import Array
from stellarlsu.numerics.compiled import subroutine
from stellarlsu.numerics.simd import (
    LANES,
    broadcast,
    get_lane_indices,
    load,
    load_scalar,
    store,
    sum_lanes,
    where,
)


@subroutine
def subtract_products(
    matrix: Array, row: int, size: int, vectors: Array, weights: Array, count: int, offset: int
) -> None:
    """Subtract Σₖ weightsₖ vₖ vₖᵀ from eight rows; vₖ = ``vectors[k, offset:]``, k < count."""
    left = offset + row
    for column in range(row, size, LANES):
        # Eight accumulators stay in registers, and hide the latency of the multiplications.
        a = b = c = d = e = f = g = h = broadcast(0)
        for k in range(count):
            right = load(vectors, k, offset + column) * weights[k]
            a += load_scalar(vectors, k, left) * right
            b += load_scalar(vectors, k, left + 1) * right
            c += load_scalar(vectors, k, left + 2) * right
            d += load_scalar(vectors, k, left + 3) * right
            e += load_scalar(vectors, k, left + 4) * right
            f += load_scalar(vectors, k, left + 5) * right
            g += load_scalar(vectors, k, left + 6) * right
            h += load_scalar(vectors, k, left + 7) * right
        for k, products in enumerate((a, b, c, d, e, f, g, h)):
            store(matrix, row + k, column, load(matrix, row + k, column) - products)


@subroutine
def factorize_panel(matrix: Array, reciprocal: Array, start: int, size: int) -> None:
    """Factorize eight rows from which the products of all earlier rows have been subtracted."""
    for row in range(start, start + LANES):
        diagonal = pivot = matrix[row, row]
        for k in range(start, row):
            pivot -= load_scalar(matrix, k, row) ** 2
        # Rounding can leave a singular direction slightly negative.
        scale = reciprocal[row] = 1 / np.sqrt(max(pivot, 1e-6 * abs(diagonal)) + 1e-30)
        for column in range(start, size, LANES):
            values = load(matrix, row, column)
            for k in range(start, row):
                values -= load_scalar(matrix, k, row) * load(matrix, k, column)
            store(matrix, row, column, where(get_lane_indices() > row - column, values * scale, 0))


@subroutine
def solve_forward(
    factor: Array, reciprocal: Array, vectors: Array, count: int, row_count: int, size: int
) -> None:
    """Replace the first ``count`` rows b of ``vectors`` by U⁻ᵀb.

    With ``row_count`` < ``size``, the remaining elements become the Schur complement's right side.
    """
    for row in range(row_count):
        for k in range(count):
            value = vectors[k, row] * reciprocal[row]
            for column in range(row // LANES * LANES, size, LANES):
                store(
                    vectors, k, column, load(vectors, k, column) - value * load(factor, row, column)
                )
    for k in range(count):
        for column in range(0, row_count, LANES):
            store(vectors, k, column, load(vectors, k, column) * load(reciprocal, column))


@subroutine
def solve_backward(
    factor: Array, reciprocal: Array, vector: Array, row_count: int, size: int
) -> None:
    """Replace the first ``row_count`` elements by those of U⁻¹ vector, given the later ones."""
    for row in range(row_count - 1, -1, -1):
        products = broadcast(0)
        for column in range(size - LANES, row - LANES, -LANES):
            products += load(factor, row, column) * load(vector, column)
        vector[row] = (vector[row] - sum_lanes(products)) * reciprocal[row]


@subroutine
def multiply_symmetric(matrix: Array, vector: Array, result: Array, size: int) -> None:
    """Write the product of a symmetric matrix and a vector."""
    for column in range(0, size, LANES):
        store(result, column, broadcast(0))
    for row in range(size):
        start, value = row // LANES * LANES, vector[row]
        products = load(matrix, row, start) * load(vector, start)
        for column in range(start + LANES, size, LANES):
            elements = load(matrix, row, column)
            products += elements * load(vector, column)
            store(result, column, load(result, column) + value * elements)
        result[row] += sum_lanes(products)


@subroutine
def compute_dot(first: Array, second: Array, size: int) -> float:
    """Return the scalar product of two vectors."""
    products = broadcast(0)
    for column in range(0, size, LANES):
        products += load(first, column) * load(second, column)
    return sum_lanes(products)


@subroutine
def add_scaled(target: Array, source: Array, factor: float, size: int) -> None:
    """Add ``factor * source`` to ``target``."""
    for column in range(0, size, LANES):
        store(target, column, load(target, column) + factor * load(source, column))


@subroutine
def invert_small(matrix: Array) -> None:
    """Invert a small positive definite matrix of any size in place, by Gauss–Jordan elimination."""
    size = len(matrix)
    for pivot in range(size):
        reciprocal, matrix[pivot, pivot] = 1 / matrix[pivot, pivot], 1
        for column in range(size):
            matrix[pivot, column] *= reciprocal
        for row in range(size):
            if row != pivot:
                factor, matrix[row, pivot] = matrix[row, pivot], 0
                for column in range(size):
                    matrix[row, column] -= factor * matrix[pivot, column]


@subroutine
def factorize_band(band: Array, size: int) -> None:
    """Replace ``band[j, d] = A[j, j − d]`` by the Cholesky factor L, with 1 / L[j, j] at d = 0."""
    for row in range(size):
        width = min(row, band.shape[1] - 1)
        for offset in range(width, -1, -1):
            value = band[row, offset]
            for k in range(offset + 1, width + 1):
                value -= band[row, k] * band[row - offset, k - offset]
            band[row, offset] = (
                value * band[row - offset, 0] if offset else 1 / np.sqrt(max(value, 1e-12))
            )


@subroutine
def solve_band_forward(band: Array, size: int, matrix: Array) -> None:
    """Replace the first ``size`` rows of ``matrix`` by L⁻¹ times them, for `factorize_band`'s L."""
    for row in range(size):
        for column in range(0, matrix.shape[1], LANES):
            values = load(matrix, row, column)
            for offset in range(1, min(row + 1, band.shape[1])):
                values -= band[row, offset] * load(matrix, row - offset, column)
            store(matrix, row, column, values * band[row, 0])
