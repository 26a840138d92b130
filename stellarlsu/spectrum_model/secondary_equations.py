"""A star's objective in the amplitudes θ of extra spectra, with all its parameters eliminated.

Let the rest-frame spectrum gain θ D. At the solution, where every other gradient is zero,

    ΔJ = θᵀ V θ − 2 Uᵀ θ,    U = D Kᵀ W r,    V = D̃ W D̃ᵀ − Cᵀ A⁻¹ C.

D̃ is D with the LSF, A is the Hessian of J in the continua, nuisance parameters, scores and labels,
and C is the product of their Jacobian with W D̃ᵀ. U is exact. V is a sum over a regular sample of
the pixels, in which D̃ and the components share one tabulated LSF: most of D̃ W D̃ᵀ cancels, so the
two terms must make the same approximations.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any, Final, NamedTuple

import numpy as np

from stellarlsu.numerics import Array
from stellarlsu.numerics.compiled import inplace_kernel, subroutine
from stellarlsu.numerics.simd import LANES, load, load_scalar, pad_to_lanes, store
from stellarlsu.numerics.triangular import add_scaled, factorize_band, solve_band_forward
from stellarlsu.spectrum_model.continuum import (
    SPLINE_ORDER,
    PixelRange,
    locate_knots,
    write_splines,
)
from stellarlsu.spectrum_model.emulator import ScoreEmulator
from stellarlsu.spectrum_model.layout import BIN_PIXELS
from stellarlsu.spectrum_model.lsf import (
    SHIFT_DERIVATIVE,
    VALUE,
    VARIANCE_DERIVATIVE,
    compute_margin,
    write_taps,
)
from stellarlsu.spectrum_model.nuisance import compute_prior_precision
from stellarlsu.spectrum_model.parameters import LSF, NUISANCE_COUNT, expand_by_kind
from stellarlsu.spectrum_model.result import FitResult
from stellarlsu.spectrum_model.tables import pad_components

_LABEL_STEP: Final = 0.01
"""The step of a finite difference, in standard deviations of the training labels."""
_STENCIL: Final = np.array([-1, 8, 0, -8, 1], np.float32) / 12
"""The five-point stencil of −∂/∂i."""


class AmplitudeEquations(NamedTuple):
    """Each star's quadratic in n amplitudes."""

    gradient: Array
    """(n_stars, n): U"""
    hessian: Array
    """(n_stars, n, n): V"""
    label_response: Array
    """(n_stars, n_labels, n): the change in the labels for a unit of each amplitude."""


class _Sample(NamedTuple):
    """Some pixels of a segment with the roots of their weights, and the star's x and D."""

    pixels: Array
    root_weight: Array
    flux: Array
    spectra: Array


class _Workspace(NamedTuple):
    """The columns are the nuisance parameters, the scores and the amplitudes."""

    jacobian: Array
    """(n_pixels, n): times the roots of the weights."""
    coupling: Array
    """(n_splines, n): L⁻¹ times its product with the continuum's Jacobian."""
    band: Array
    """(n_splines, 4): the banded Cholesky factor L of the continuum's Hessian."""
    taps: Array
    splines: Array


def differentiate_scores(emulator: ScoreEmulator, labels: Array) -> Array:
    """Return ∂μ/∂ℓ, (n, n_labels, n_padded_components), at rows of ``labels``."""
    steps = _LABEL_STEP * emulator.warp.std
    points = labels[:, None] + np.vstack([0 * steps, np.diag(steps)])
    scores = emulator.predict_scores(points.reshape(-1, len(steps))).reshape(*points.shape[:2], -1)
    return pad_components((scores[:, 1:] - scores[:, :1]) / steps[:, None])


def differentiate_flux(flux: Array) -> Array:
    """Return the derivative of a spectrum in its shift, in pixels."""
    return np.pad(np.correlate(flux, _STENCIL), len(_STENCIL) // 2)


def build_amplitude_equations(
    fit: FitResult, stars: Array, spectra: Iterable[Array]
) -> AmplitudeEquations:
    """Return the equations of ``stars``. ``spectra`` yields each one's D, (n, n_pixels)."""
    model, prior, size = fit.model, fit.prior, fit.parameters.scores.shape[1]
    gradient, gram = map(
        np.array, zip(*map(partial(_reduce_star, fit), stars, spectra, strict=True), strict=True)
    )
    precision = np.tensordot(prior.responsibilities[stars], model.prior.precisions, 1)
    precision = precision / prior.scatter_scale[stars, None, None]
    slopes = differentiate_scores(model.emulator, fit.labels[stars])
    # The prior is on s − μ(ℓ), so it couples the scores to the labels.
    cross = -slopes @ precision
    hessian = np.block(
        [
            [gram[:, :size, :size] + precision, cross.mT],
            [cross, prior.label_precision[stars] - cross @ slopes.mT],
        ]
    )
    coupling = np.pad(gram[:, :size, size:], [(0, 0), (0, slopes.shape[1]), (0, 0)])
    response = -np.linalg.solve(hessian, coupling)
    return AmplitudeEquations(
        gradient, gram[:, size:, size:] + coupling.mT @ response, response[:, size:]
    )


def _reduce_star(fit: FitResult, star: int, spectra: Array) -> tuple[Array, Array]:
    """Return U, and the sum of `_reduce_segment` over the star's segments."""
    spectra = np.ascontiguousarray(spectra, np.float32)
    rows = range(*np.searchsorted(fit.data.star, [star, star + 1]))
    flux = fit.rest_flux[star] + fit.secondary.flux[star]
    is_used = fit.pixels.inlier_weight[rows.start : rows.stop] > 0
    stride = max(np.count_nonzero(is_used) // fit.model.settings.secondary.sample_size, 1)
    gram = np.zeros((fit.parameters.scores.shape[1] + len(spectra),) * 2)
    for row, used in zip(rows, is_used, strict=True):
        # A segment's own parameters would absorb all of too small a sample.
        step = min(stride, int(fit.data.knot_pixels[row]) // BIN_PIXELS)
        if len(pixels := np.flatnonzero(used)[::step].copy()):
            weight = np.sqrt(step * fit.compute_pixel_weights(row, pixels), dtype=np.float32)
            gram += _reduce_segment(fit, row, _Sample(pixels, weight, flux, spectra))
    gradient = spectra @ fit.flux_gradient[rows.start : rows.stop].sum(axis=0)
    return gradient.astype(float), gram


def _reduce_segment(fit: FitResult, row: int, sample: _Sample) -> Array:
    """Return a segment's Hessian in the scores and amplitudes, less its own parameters' part."""
    model, data, nuisance = fit.model, fit.data, fit.parameters.nuisance[row]
    levels, truncation = fit.profiles.lsf_level[row], model.settings.prior.lsf_truncation
    variance = model.components.lsf_levels[levels]
    knots = locate_knots(
        int(sample.pixels[0]), int(sample.pixels[-1]) + 1, int(data.knot_pixels[row])
    )
    size = NUISANCE_COUNT + fit.parameters.scores.shape[1] + len(sample.spectra)
    work = _Workspace(
        jacobian=np.zeros((len(sample.pixels), pad_to_lanes(size)), np.float32),
        coupling=np.zeros((knots.spline_count, pad_to_lanes(size)), np.float32),
        band=np.zeros((knots.spline_count, SPLINE_ORDER)),
        taps=np.empty((3, 2 * compute_margin(variance.max(), 0, truncation)), np.float32),
        splines=np.empty((SPLINE_ORDER, knots.knot_pixels), np.float32),
    )
    _write_jacobian(
        sample, knots, data.design[row], levels, variance, truncation,
        model.components.broadened.columns, work,
    )  # fmt: skip
    gram = (work.jacobian.T @ work.jacobian).astype(float) - work.coupling.T @ work.coupling
    # As in the solver, a unit curvature bounds the parameters that the data do not determine.
    local, prior = gram[:NUISANCE_COUNT, :NUISANCE_COUNT], model.settings.prior
    for index in range(NUISANCE_COUNT):
        precision = compute_prior_precision(index, row, nuisance, data, prior)
        local[index, index] += precision + (1 + max(nuisance[LSF], 0)) ** -2
    coupling = gram[:NUISANCE_COUNT, NUISANCE_COUNT:size]
    return gram[NUISANCE_COUNT:size, NUISANCE_COUNT:size] - coupling.T @ np.linalg.solve(
        local, coupling
    )


@subroutine
def _convolve_pixel(flux: Array, pixel: int, taps: Array, radius: int) -> Any:
    total = np.float32(0)
    for k in range(2 * radius + 1):
        source = min(max(pixel + k - radius, 0), len(flux) - 1)
        total += load_scalar(taps, k) * load_scalar(flux, source)
    return total


@inplace_kernel
def _write_jacobian(
    sample: _Sample, knots: PixelRange, design: Array, levels: Array, variance: Array,
    truncation: float, columns: Array, work: _Workspace,
) -> None:  # fmt: skip
    """Write the weighted Jacobian, and its coupling to the continuum. See `_Workspace`."""
    jacobian, coupling, band, taps = work.jacobian, work.coupling, work.band, work.taps
    block_pixels, size = columns.shape[3], jacobian.shape[1]
    first_amplitude, block, radius = NUISANCE_COUNT + LANES * columns.shape[2], -1, 0
    write_splines(knots.knot_pixels, work.splines)
    for index in range(len(sample.pixels)):
        pixel, weight = sample.pixels[index], sample.root_weight[index]
        if pixel // block_pixels != block:
            block = pixel // block_pixels
            radius = write_taps(variance[block], 0.0, truncation, taps)
        flux = _convolve_pixel(sample.flux, pixel, taps[VALUE], radius)
        by_nuisance = expand_by_kind(
            _convolve_pixel(sample.flux, pixel, taps[SHIFT_DERIVATIVE], radius),
            _convolve_pixel(sample.flux, pixel, taps[VARIANCE_DERIVATIVE], radius),
            1 - flux,
        )
        store(jacobian, index, 0, load(design, block, 0) * by_nuisance * weight)
        for group in range(columns.shape[2]):
            values = load(columns, levels[block], block, group, pixel - block * block_pixels, 0)
            store(jacobian, index, NUISANCE_COUNT + group * LANES, values * weight)
        for k in range(len(sample.spectra)):
            value = _convolve_pixel(sample.spectra[k], pixel, taps[VALUE], radius)
            jacobian[index, first_amplitude + k] = weight * value
        j, offset = divmod(pixel - knots.first_knot, knots.knot_pixels)
        for k in range(SPLINE_ORDER):
            spline = weight * flux * work.splines[k, offset]
            add_scaled(coupling[j + k], jacobian[index], spline, size)
            for other in range(k + 1):
                band[j + k, k - other] += spline * weight * flux * work.splines[other, offset]
    for j in range(len(band)):
        band[j, 0] += 1
    factorize_band(band, len(band))
    solve_band_forward(band, len(band), coupling)
