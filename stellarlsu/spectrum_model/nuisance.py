"""Eliminating each segment's nuisance parameters from its star's equations, and stepping them.

With V = 1 + max(mean added LSF variance, 0), about the squared line width in pixels², and the
segment's ``distortion_scale`` d, the priors that J adds are:

- for each higher term of the shift, a Gaussian of σ = ``shift_distortion`` d √V;
- for term k of the LSF variance, a Gaussian of σ = ``lsf_gradient`` d V / k;
- for an order's mean LSF variance, a Gaussian of σ = ``order_lsf_scatter`` V about the star's;
- for the veiling v, 2 √(1 + v² / ``veiling_scale``²), which has exponential tails and is convex.
"""

from typing import NamedTuple, Self

import numpy as np

from stellarlsu.numerics import Array
from stellarlsu.numerics.compiled import inplace_kernel, subroutine
from stellarlsu.numerics.simd import LANES, broadcast, load, store
from stellarlsu.numerics.triangular import (
    add_scaled,
    compute_dot,
    factorize_panel,
    solve_backward,
    solve_forward,
    subtract_products,
)
from stellarlsu.spectrum_model.continuum import SPLINE_ORDER, locate_knots
from stellarlsu.spectrum_model.hessian import SegmentHessians
from stellarlsu.spectrum_model.linearization import Gradients
from stellarlsu.spectrum_model.model import SpectrumModel
from stellarlsu.spectrum_model.parameters import (
    LSF,
    NUISANCE_COUNT,
    SHIFT,
    VEILING,
    Parameters,
    SegmentData,
)
from stellarlsu.spectrum_model.settings import RegularizationSettings


class StarEquations(NamedTuple):
    """Each star's likelihood in a step δ of its scores: ΔJ = δᵀ hessian δ − 2 gradientᵀ δ."""

    hessian: Array
    """(n_stars, n_components, n_components), as upper tiles."""
    gradient: Array
    """(n_stars, n_components)"""
    decrement: Array
    """(n_stars,): the fall in J that the nuisance parameters and continua give at δ = 0."""
    nuisance_count: Array
    """(n_stars,): the number of those parameters."""
    total_weight: Array
    """(n_stars,): about the sum of the pixels' weights, which converts χ² to squared flux."""

    @classmethod
    def allocate(cls, star_count: int, size: int) -> Self:
        """Allocate for ``size`` components."""
        hessian, gradient = (
            np.empty((star_count, size, size), np.float32),
            np.empty((star_count, size), np.float32),
        )
        return cls(
            hessian, gradient, np.empty(star_count), np.empty(star_count), np.empty(star_count)
        )


class NuisanceFactors(NamedTuple):
    """The eliminated rows of each segment, which give its nuisance step from the scores' step."""

    rows: Array
    """(n_segments, 8, 8 + n_components): the first rows of the Cholesky factor U."""
    reciprocal: Array
    """(n_segments, 8): the reciprocal of their diagonal."""
    right_side: Array
    """(n_segments, 1, 8 + n_components): the gradient, after forward substitution."""

    @classmethod
    def allocate(cls, segment_count: int, size: int) -> Self:
        """Allocate for Hessians of ``size`` rows."""
        shapes = (NUISANCE_COUNT, size), (NUISANCE_COUNT,), (1, size)
        return cls(*(np.empty((segment_count, *shape), np.float32) for shape in shapes))


class NuisanceConstants(NamedTuple):
    """What the nuisance parameters of all segments share."""

    block_pixels: int
    fits_velocity: bool
    min_lsf_variance: float
    prior: RegularizationSettings
    max_continuum_step: float
    ones: Array

    @classmethod
    def from_model(cls, model: SpectrumModel) -> Self:
        """Collect the constants of a model."""
        prior = model.settings.prior
        return cls(
            model.block_pixels,
            model.fits_velocity,
            -prior.max_sharpening * model.lsf_variance - model.correction.lsf_variance.mean(),
            prior,
            model.settings.solver.max_continuum_step,
            np.ones(NUISANCE_COUNT, np.float32),
        )


@subroutine
def _get_bounds(index: int, constants: NuisanceConstants) -> tuple[float, float]:
    if index == LSF:
        return constants.min_lsf_variance, constants.prior.max_lsf_variance
    if index == VEILING:
        return -constants.prior.max_veiling, constants.prior.max_veiling
    return (-np.inf, np.inf) if index > LSF or constants.fits_velocity else (0.0, 0.0)


@subroutine
def compute_prior_precision(
    index: int, segment: int, values: Array, data: SegmentData, prior: RegularizationSettings
) -> float:
    """Return the prior precision of element ``index`` of a segment's nuisance ``values``."""
    variance, distortion = 1 + max(values[LSF], 0.0), data.distortion_scale[segment]
    if index == VEILING:
        return 1 / (prior.veiling_scale * np.hypot(prior.veiling_scale, values[index]))
    if index > LSF:
        return ((index - LSF) / (prior.lsf_gradient * distortion * variance)) ** 2
    if index == LSF and data.is_order[segment]:
        return 1 / (prior.order_lsf_scatter * variance) ** 2
    if SHIFT < index < LSF:
        return 1 / ((prior.shift_distortion * distortion) ** 2 * variance)
    return 0.0


@subroutine
def _add_priors(
    segment: int, mean_lsf: float, values: Array, data: SegmentData, constants: NuisanceConstants,
    rows: Array, gradient: Array,
) -> None:  # fmt: skip
    """Add the priors, and hold each parameter that the gradient presses against a bound."""
    variance = 1 + max(values[LSF], 0.0)
    for index in range(NUISANCE_COUNT):
        precision = compute_prior_precision(index, segment, values, data, constants.prior)
        center = mean_lsf if index == LSF else 0.0
        gradient[index] -= precision * (values[index] - center)
        # The added curvature keeps a step within a line's width where the data say nothing.
        rows[index, index] += precision + 1 / variance**2
        low, high = _get_bounds(index, constants)
        if values[index] <= low if gradient[index] < 0 else values[index] >= high:
            rows[index, index], gradient[index] = 1e30, 0


@inplace_kernel
def eliminate_nuisance(
    segments: Array, data: SegmentData, parameters: Parameters, constants: NuisanceConstants,
    gradients: Gradients, score_gradient: Array, hessians: SegmentHessians,
    factors: NuisanceFactors, equations: StarEquations,
) -> None:  # fmt: skip
    """Sum the Schur complements of ``segments``, which are all those of some stars, in order."""
    size, count, mean_lsf = hessians.matrix.shape[1], equations.gradient.shape[1], 0.0
    for index in range(len(segments)):
        segment = segments[index]
        star, matrix, scale = data.star[segment], hessians.matrix[segment], hessians.scale[segment]
        total, rows, right_side = (
            equations.hessian[star],
            factors.rows[segment],
            factors.right_side[segment],
        )
        gradient, is_first = right_side[0], index == 0 or data.star[segments[index - 1]] != star
        if is_first:
            other, weighted, information = segment, 0.0, 1e-30
            while other < len(data.star) and data.star[other] == star:
                weight = max(hessians.matrix[other, LSF, LSF], 0.0)
                weighted += weight * parameters.nuisance[other, LSF]
                information, other = information + weight, other + 1
            mean_lsf = weighted / information
            equations.decrement[star] = equations.nuisance_count[star] = equations.total_weight[
                star
            ] = 0
        store(gradient, 0, load(gradients.nuisance, index, 0))
        for column in range(0, count, LANES):
            store(gradient, NUISANCE_COUNT + column, load(score_gradient, index, column))
        start, stop = (
            data.first_block[segment] * constants.block_pixels,
            data.stop_block[segment] * constants.block_pixels,
        )
        spline_count = locate_knots(start, stop, data.knot_pixels[segment]).spline_count
        equations.nuisance_count[star] += NUISANCE_COUNT + spline_count
        for weight in hessians.block_weight[segment]:
            equations.total_weight[star] += scale * weight * constants.block_pixels
        for j in range(spline_count):
            add_scaled(
                gradient,
                hessians.coupling[segment, j],
                np.float32(-gradients.continuum[index, j]),
                size,
            )
            equations.decrement[star] += gradients.continuum[index, j] ** 2 / scale
        for row in range(NUISANCE_COUNT):
            for column in range(0, size, LANES):
                store(rows, row, column, scale * load(matrix, row, column))
        _add_priors(
            segment, mean_lsf, parameters.nuisance[segment], data, constants, rows, gradient
        )
        factorize_panel(rows, factors.reciprocal[segment], 0, size)
        solve_forward(rows, factors.reciprocal[segment], right_side, 1, NUISANCE_COUNT, size)
        equations.decrement[star] += compute_dot(gradient, gradient, NUISANCE_COUNT)
        for start in range(0, count, LANES):
            previous = broadcast(0) if is_first else load(equations.gradient, star, start)
            store(
                equations.gradient, star, start, previous + load(gradient, NUISANCE_COUNT + start)
            )
            for row in range(start, start + LANES):
                for column in range(start, count, LANES):
                    previous = broadcast(0) if is_first else load(total, row, column)
                    values = load(matrix, NUISANCE_COUNT + row, NUISANCE_COUNT + column)
                    store(total, row, column, previous + scale * values)
            subtract_products(
                total, start, count, rows, constants.ones, NUISANCE_COUNT, NUISANCE_COUNT
            )


@inplace_kernel
def step_nuisance(
    segments: Array, data: SegmentData, constants: NuisanceConstants, gradients: Gradients,
    hessians: SegmentHessians, factors: NuisanceFactors, score_step: Array, damping: Array,
    parameters: Parameters,
) -> None:  # fmt: skip
    """Back-substitute each star's ``score_step``, and take the steps times its ``damping``."""
    size, limit = hessians.matrix.shape[1], constants.max_continuum_step
    for index in range(len(segments)):
        segment = segments[index]
        star, step, values = (
            data.star[segment],
            factors.right_side[segment, 0],
            parameters.nuisance[segment],
        )
        if not damping[star]:
            continue
        for column in range(NUISANCE_COUNT, size, LANES):
            store(step, column, load(score_step, star, column - NUISANCE_COUNT))
        solve_backward(
            factors.rows[segment], factors.reciprocal[segment], step, NUISANCE_COUNT, size
        )
        # The model is linear over about one line width.
        variance = 1 + max(values[LSF], 0.0)
        for k in range(NUISANCE_COUNT):
            radius = np.sqrt(variance) if k < LSF else variance
            change = min(
                max(damping[star] * step[k], -radius / 2), radius if k == LSF else radius / 2
            )
            low, high = _get_bounds(k, constants)
            values[k] = min(max(values[k] + change, low), high)
        start, stop = (
            data.first_block[segment] * constants.block_pixels,
            data.stop_block[segment] * constants.block_pixels,
        )
        spline_count = locate_knots(start, stop, data.knot_pixels[segment]).spline_count
        band, solution = hessians.continuum_factor[segment], gradients.continuum[index]
        for j in range(spline_count - 1, -1, -1):
            value = solution[j] / hessians.scale[segment] - compute_dot(
                hessians.coupling[segment, j], step, size
            )
            for offset in range(1, min(spline_count - j, SPLINE_ORDER)):
                value -= band[j + offset, offset] * solution[j + offset]
            solution[j] = value * band[j, 0]
            parameters.continuum[segment, j] += min(max(damping[star] * solution[j], -limit), limit)
