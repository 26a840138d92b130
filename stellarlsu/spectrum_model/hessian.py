"""A segment's Gauss–Newton Hessian, with its continuum eliminated by a Schur complement.

The gradient is exact, so the Hessian affects the solution only through the degrees of freedom in
the scatter scale. It also gives the formal errors. It is the exact Gram matrix of an approximate
Jacobian, and thus positive semidefinite. The approximations make most of it a weighted sum of
tabulated matrices:

- the components are broadened to the nearest tabulated LSF variance, and are not shifted;
- a pixel whose weight is close to its block's has the block's;
- the continuum's columns are constant over a bin of such pixels, unless the knots are close.

Rows and columns are the eight nuisance parameters, then the scores.
"""

from typing import NamedTuple, Self

import numpy as np

from stellarlsu.numerics import Array
from stellarlsu.numerics.compiled import subroutine
from stellarlsu.numerics.simd import (
    LANES,
    absolute,
    any_lane,
    broadcast,
    load,
    load_scalar,
    store,
    sum_lanes,
    where,
)
from stellarlsu.numerics.triangular import factorize_band, solve_band_forward, subtract_products
from stellarlsu.spectrum_model.continuum import SPLINE_ORDER, PixelRange
from stellarlsu.spectrum_model.likelihood import Jacobian
from stellarlsu.spectrum_model.parameters import LSF, NUISANCE_COUNT, VEILING, expand_by_kind
from stellarlsu.spectrum_model.tables import BroadenedBasis


class SegmentHessians(NamedTuple):
    """The Hessian of each segment, which is kept for as long as it is accurate enough."""

    matrix: Array
    """(n_segments, n, n): the Schur complement, as upper tiles."""
    continuum_factor: Array
    """(n_segments, n_splines, 4): the banded Cholesky factor L of the continuum's block."""
    coupling: Array
    """(n_segments, n_splines, n): L⁻¹ times the block between the continuum and the rest."""
    block_weight: Array
    """(n_segments, n_blocks): the weights that it was built with."""
    scale: Array
    """(n_segments,): the factor by which the weights have changed since."""
    is_stale: Array
    """(n_segments,): whether it must be rebuilt."""

    @classmethod
    def allocate(cls, segment_count: int, block_count: int, spline_count: int, size: int) -> Self:
        """Allocate stale Hessians of ``size`` rows."""
        return cls(
            np.empty((segment_count, size, size), np.float32),
            np.empty((segment_count, spline_count, SPLINE_ORDER)),
            np.empty((segment_count, spline_count, size), np.float32),
            np.zeros((segment_count, block_count)),
            np.ones(segment_count),
            np.ones(segment_count, bool),
        )


class HessianWorkspace(NamedTuple):
    """Scratch arrays, which are reused for one segment at a time."""

    gram: Array
    """The sum of the blocks' Gram matrices, packed as `BroadenedBasis.grams`."""
    vectors: Array
    vector_weights: Array
    """Rank-one terms to subtract: for pixels that lack their block's weight, and the splines."""
    weighted: Array
    """(3, block_pixels): one block's weighted derivatives."""

    @classmethod
    def allocate(cls, block_pixels: int, max_vector_count: int, size: int) -> Self:
        """Allocate for Hessians of ``size`` rows."""
        return cls(
            np.empty(size * (size - NUISANCE_COUNT) // 2, np.float32),
            np.empty((max_vector_count, size), np.float32),
            np.empty(max_vector_count, np.float32),
            np.empty((3, block_pixels), np.float32),
        )


@subroutine
def round_weights(
    start: int, stop: int, block_weight: float, tolerance: float, usable: Array, weight: Array
) -> np.float32:
    """Round the weights within ``tolerance`` of the block's up to it; return its Gram's factor.

    The factor is 0 if most pixels are masked, since summing the others is then less work.
    """
    balance = broadcast(0)
    for pixel in range(start, stop, LANES):
        values = load(weight, pixel)
        is_close = values > block_weight * (1 - tolerance)
        store(weight, pixel, where(is_close, block_weight, values))
        balance += where(is_close, 1, where(values > 0, 0, 0 - load(usable, pixel)))
    return np.float32(block_weight * (sum_lanes(balance) > 0))


@subroutine
def list_corrections(
    start: int, base_weight: np.float32, scale: float, usable: Array, weight: Array, columns: Array,
    work: HessianWorkspace, count: int,
) -> int:  # fmt: skip
    """Append a block's pixels that lack ``base_weight`` to the rank-one terms; return the count."""
    for first in range(start, start + columns.shape[1], LANES):
        if any_lane(absolute(base_weight - load(weight, first)) * load(usable, first) > 0):
            for pixel in range(first, first + LANES):
                deficit = (base_weight - load_scalar(weight, pixel)) * load_scalar(usable, pixel)
                if deficit:
                    work.vector_weights[count] = deficit * scale
                    for group in range(len(columns)):
                        store(
                            work.vectors,
                            count,
                            group * LANES,
                            load(columns, group, pixel - start, 0),
                        )
                    count += 1
    return count


@subroutine
def add_nuisance_rows(
    start: int,
    polynomials: Array,
    transmission: float,
    columns: Array,
    jacobian: Jacobian,
    weighted: Array,
    matrix: Array,
) -> None:
    """Add one block's products of the nuisance parameters with themselves and the components."""
    shift_shift = shift_lsf = shift_veiling = lsf_lsf = lsf_veiling = veiling_veiling = broadcast(0)
    for pixel in range(start, start + columns.shape[1], LANES):
        weight, shift = load(jacobian.weight, pixel), load(jacobian.shift, pixel)
        lsf, veiling = load(jacobian.lsf, pixel), load(jacobian.veiling, pixel)
        store(weighted, 0, pixel - start, weight * transmission * shift)
        store(weighted, 1, pixel - start, weight * transmission * lsf)
        store(weighted, 2, pixel - start, weight * transmission * veiling)
        shift_shift += weight * shift * shift
        shift_lsf += weight * shift * lsf
        shift_veiling += weight * shift * veiling
        lsf_lsf += weight * lsf * lsf
        lsf_veiling += weight * lsf * veiling
        veiling_veiling += weight * veiling * veiling
    a, b, c = sum_lanes(shift_lsf), sum_lanes(shift_veiling), sum_lanes(lsf_veiling)
    shift = load(polynomials, 0) * expand_by_kind(sum_lanes(shift_shift), a, b)
    lsf = load(polynomials, 0) * expand_by_kind(a, sum_lanes(lsf_lsf), c)
    veiling = load(polynomials, 0) * expand_by_kind(b, c, sum_lanes(veiling_veiling))
    for group in range(len(matrix) // LANES):
        if group:
            shift = lsf = veiling = next_shift = next_lsf = next_veiling = broadcast(0)
            # Two pixels at a time hide the latency of the multiplications.
            for offset in range(0, columns.shape[1], 2):
                values, next_values = (
                    load(columns, group - 1, offset, 0),
                    load(columns, group - 1, offset + 1, 0),
                )
                shift += load_scalar(weighted, 0, offset) * values
                lsf += load_scalar(weighted, 1, offset) * values
                veiling += load_scalar(weighted, 2, offset) * values
                next_shift += load_scalar(weighted, 0, offset + 1) * next_values
                next_lsf += load_scalar(weighted, 1, offset + 1) * next_values
                next_veiling += load_scalar(weighted, 2, offset + 1) * next_values
            shift, lsf, veiling = shift + next_shift, lsf + next_lsf, veiling + next_veiling
        for row in range(NUISANCE_COUNT):
            products = (shift if row < LSF else lsf if row < VEILING else veiling) * load_scalar(
                polynomials, row
            )
            store(matrix, row, group * LANES, load(matrix, row, group * LANES) + products)


@subroutine
def write_continuum_rows(
    pixels: PixelRange, levels: Array, design: Array, transmission: float, tables: BroadenedBasis,
    jacobian: Jacobian, model: Array, band: Array, coupling: Array,
) -> None:  # fmt: skip
    """Write the continuum's products with itself into ``band``, and with the rest."""
    size, block_pixels = coupling.shape[1], len(model) // len(levels)
    for j in range(pixels.spline_count):
        for column in range(0, size, LANES):
            store(coupling, j, column, broadcast(0))
        for offset in range(SPLINE_ORDER):
            band[j, offset] = 0
    has_wide_knots = pixels.knot_pixels > 5 * LANES
    j, knot, block = 0, pixels.first_knot, pixels.start // block_pixels
    pixel = pixels.start
    while pixel < pixels.stop:
        if pixel == knot + pixels.knot_pixels:
            j, knot = j + 1, pixel
        block += pixel == (block + 1) * block_pixels
        weight, level = load_scalar(jacobian.weight, pixel), load_scalar(levels, block)
        is_whole_bin = (
            pixel % LANES == 0
            and (has_wide_knots or weight == 0)
            and not any_lane(absolute(load(jacobian.weight, pixel) - weight) > 0)
        )
        if weight > 0:
            if is_whole_bin:
                flux, count = (
                    sum_lanes(load(model, pixel)) * np.float32(1 / LANES),
                    np.float32(LANES),
                )
                offset, next_offset = pixel - knot + LANES // 2 - 1, pixel - knot + LANES // 2
                shift, lsf = (
                    sum_lanes(load(jacobian.shift, pixel)),
                    sum_lanes(load(jacobian.lsf, pixel)),
                )
                veiling = sum_lanes(load(jacobian.veiling, pixel))
            else:
                flux, count = load_scalar(model, pixel), np.float32(1)
                offset = next_offset = pixel - knot
                shift, lsf = load_scalar(jacobian.shift, pixel), load_scalar(jacobian.lsf, pixel)
                veiling = load_scalar(jacobian.veiling, pixel)
            splines, half = jacobian.splines, np.float32(0.5) * flux
            a = half * (load_scalar(splines, 0, offset) + load_scalar(splines, 0, next_offset))
            b = half * (load_scalar(splines, 1, offset) + load_scalar(splines, 1, next_offset))
            c = half * (load_scalar(splines, 2, offset) + load_scalar(splines, 2, next_offset))
            d = half * (load_scalar(splines, 3, offset) + load_scalar(splines, 3, next_offset))
            for column in range(0, size, LANES):
                if column == 0:
                    values = load(design, block, 0) * expand_by_kind(shift, lsf, veiling) * weight
                elif is_whole_bin:
                    values = load(tables.bin_sums, level, pixel // LANES, column - LANES) * (
                        weight * transmission
                    )
                else:
                    values = load(
                        tables.columns,
                        level,
                        block,
                        column // LANES - 1,
                        pixel - block * block_pixels,
                        0,
                    ) * (weight * transmission)
                store(coupling, j, column, load(coupling, j, column) + a * values)
                store(coupling, j + 1, column, load(coupling, j + 1, column) + b * values)
                store(coupling, j + 2, column, load(coupling, j + 2, column) + c * values)
                store(coupling, j + 3, column, load(coupling, j + 3, column) + d * values)
            factors = a, b, c, d
            for k in range(SPLINE_ORDER):
                for other in range(k + 1):
                    band[np.uint64(j + k), k - other] += (
                        weight * count * factors[k] * factors[other]
                    )
        pixel += LANES if is_whole_bin else 1


@subroutine
def eliminate_continuum(
    spline_count: int, precision: float, vector_count: int, work: HessianWorkspace, band: Array,
    coupling: Array, matrix: Array,
) -> None:  # fmt: skip
    """Unpack the Gram matrix, factorize the continuum's block, and subtract the rank-one terms."""
    size, position = len(matrix), 0
    for column in range(NUISANCE_COUNT, size, LANES):
        for row in range(NUISANCE_COUNT, column + LANES):
            store(matrix, row, column, load(work.gram, position))
            position += LANES
    for j in range(spline_count - 2):
        band[j, 0] += precision
        band[j + 1, 0] += 4 * precision
        band[j + 2, 0] += precision
        band[j + 1, 1] -= 2 * precision
        band[j + 2, 1] -= 2 * precision
        band[j + 2, 2] += precision
    # Subtraction in single precision must not leave a direction with negative curvature.
    for j in range(spline_count):
        band[j, 0] = band[j, 0] * (1 + 1e-6) + 1e-6
    for row in range(size):
        matrix[row, row] *= 1 + 3e-6
    factorize_band(band, spline_count)
    solve_band_forward(band, spline_count, coupling)
    for row in range(NUISANCE_COUNT, size, LANES):
        subtract_products(
            matrix, row, size, work.vectors, work.vector_weights, vector_count, -NUISANCE_COUNT
        )
    for j in range(spline_count):
        work.vector_weights[j] = 1
    for row in range(0, size, LANES):
        subtract_products(matrix, row, size, coupling, work.vector_weights, spline_count, 0)
