"""Choosing each segment's knot spacing by its evidence, once the fit has converged.

A spectrum that was normalized with a short window, or whose arms were joined badly, has a
continuum that the default knots cannot follow. Splines of each trial spacing are fitted to the
binned log ratio of the flux to the model. If the next closer spacing adds n splines, which lower
χ² by n s, then a Gaussian prior on them of the best amplitude has the Bayes factor

    2 ln B = n (s − 1 − ln s),    or 0 if s < 1.

A segment takes the spacing with the largest sum of 2 ln B − ``min_evidence`` from the default on.

Flattened Balmer wings leave little such evidence, since they pass for a cooler, metal-poor star.
A normalized segment therefore starts with the closest knots, and gets wider ones only if it has
kept the model's broad features. If the added splines lower χ² by M for the log model, by F for the
log flux and by R for their difference, then the fraction of those features that was removed is

    κ = (M + R − F) / 2M ± 1 / √M.
"""

from typing import NamedTuple

import numpy as np

from stellarlsu.numerics import Array
from stellarlsu.numerics.binning import compute_bin_means
from stellarlsu.spectrum_model.knots import (
    compute_curvature_precision,
    compute_default_knot_pixels,
    compute_min_knot_pixels,
    compute_residual_fraction,
    fit_splines,
)
from stellarlsu.spectrum_model.layout import BIN_PIXELS
from stellarlsu.spectrum_model.likelihood import BlockFit, PixelFit
from stellarlsu.spectrum_model.model import SpectrumModel
from stellarlsu.spectrum_model.parameters import LSF, Parameters, SegmentData
from stellarlsu.spectrum_model.segments import ResampledSegments


class _LogRatios(NamedTuple):
    """ln(flux / model) in each bin, (n_rows, n_bins)."""

    values: Array
    weight: Array
    """1 / variance, which is 0 in a masked bin."""

    def select(self, rows: Array) -> _LogRatios:
        """Return some rows."""
        return _LogRatios(self.values[rows], self.weight[rows])


def select_knots(
    model: SpectrumModel, segments: ResampledSegments, rows: Array, data: SegmentData,
    parameters: Parameters, pixels: PixelFit, blocks: BlockFit,
) -> Array:  # fmt: skip
    """Set the knots and continua of ``rows`` in place, and return the rows that have changed."""
    settings = model.settings.continuum
    default = compute_default_knot_pixels(model, data.stop_pixel[rows] - data.first_pixel[rows])
    is_normalized = data.knot_pixels[rows] < default
    residual, weight = _bin_residuals(model, rows, data, pixels, blocks)
    # Noise and spikes are uncorrelated between bins, and add nothing to this sum on average.
    z = np.sqrt(weight / (1 + weight * settings.ripple_tolerance**2)) * residual
    is_suspect = np.vecdot(z[:, 1:], z[:, :-1]) > settings.screening_chi2
    is_suspect &= default > compute_min_knot_pixels(model)
    is_suspect |= is_normalized
    rows, weight = rows[is_suspect], weight[is_suspect]
    if not len(rows):
        return rows
    flux, inverse = (
        np.where(weight > 0, compute_bin_means(values[rows], BIN_PIXELS), 1.0).astype(float)
        for values in (pixels.model, pixels.inverse_continuum)
    )
    flux = np.maximum(flux, settings.max_residual)
    ratios = _LogRatios(residual[is_suspect] / flux - np.log(inverse), weight * flux**2)
    line_width = np.sqrt(1 + np.maximum(parameters.nuisance[rows, LSF], 0))
    trials = _list_trials(model, data.stop_pixel[rows] - data.first_pixel[rows], line_width)
    # The model's own error in the depth of a molecular band is no evidence on the continuum.
    tolerance = np.hypot(
        settings.ripple_tolerance, model.settings.diagnostics.depth_tolerance * (1 - flux)
    )
    tolerant = ratios._replace(weight=ratios.weight / (1 + weight * tolerance**2))
    knot_pixels = _select_by_evidence(model, tolerant, trials)
    if (selected := is_normalized[is_suspect]).any():
        is_flattened, segments.flattening[rows[selected]] = _measure_flattening(
            model, ratios.select(selected), flux[selected], trials[:, selected]
        )
        knot_pixels[selected] = np.where(is_flattened, trials[-1, selected], knot_pixels[selected])
    is_changed = knot_pixels != data.knot_pixels[rows]
    for spacing in np.unique(knot_pixels[is_changed]).tolist():
        selected = is_changed & (knot_pixels == spacing)
        _set_knots(model, rows[selected], spacing, ratios.select(selected), data, parameters)
    return rows[is_changed]


def _bin_residuals(
    model: SpectrumModel, rows: Array, data: SegmentData, pixels: PixelFit,
    blocks: BlockFit,
) -> tuple[Array, Array]:  # fmt: skip
    """Return the mean residual and the weight of each bin.

    Rejected pixels count, since a poor continuum causes them.
    """
    limit = model.settings.continuum.max_residual
    selection = slice(None) if len(rows) == len(data.mask) else rows
    residual = compute_bin_means(np.clip(pixels.residual[selection], -limit, limit), BIN_PIXELS)
    variance = (blocks.noise_variance[rows] + blocks.model_variance[rows]) / BIN_PIXELS
    weight = (blocks.inlier_fraction[rows] > 0) / (
        variance + model.settings.continuum.min_bin_error**2
    )
    weight = np.repeat(weight.astype(np.float32), model.block_pixels // BIN_PIXELS, axis=1)
    masked_count = np.bitwise_count(np.packbits(data.mask[selection], axis=1))
    return residual, weight * (masked_count <= BIN_PIXELS // 2)


def compute_evidence(chi2_fall: Array, spline_count: Array) -> Array:
    """Return 2 ln B for ``spline_count`` more splines, which lower χ² by ``chi2_fall``."""
    ratio = np.maximum(chi2_fall / spline_count, 1)
    return spline_count * (ratio - 1 - np.log(ratio))


def _list_trials(model: SpectrumModel, length: Array, line_width: Array) -> Array:
    """Return each row's trial spacings, (n_trials, n_rows): the default, then closer ones.

    A spacing that a row cannot have is replaced by the one before it.
    """
    finest, default = compute_min_knot_pixels(model), compute_default_knot_pixels(model, length)
    count = max(int(np.log2(default.max() / finest) + 1 / 2), 1)
    spacings = finest * 2 ** np.arange(count)[::-1, None]
    is_allowed = spacings >= model.settings.continuum.min_knot_line_widths * line_width
    # Enough bins must remain to measure the noise.
    is_allowed &= (
        compute_residual_fraction(model, length, spacings)
        > model.settings.noise.min_residual_fraction
    )
    return np.minimum.accumulate(np.vstack([default, np.where(is_allowed, spacings, default)]))


def _compute_trial_chi2(values: Array, weight: Array, trials: Array) -> Array:
    """Return the χ² that the splines of each of ``trials`` leave in binned ``values``."""
    chi2 = np.empty(trials.shape)
    for spacing in np.unique(trials).tolist():
        has_spacing = trials == spacing
        rows = has_spacing.any(axis=0)
        residual = fit_splines(values[rows], weight[rows], spacing, 0.0).residual
        result = np.vecdot(weight[rows], residual**2)
        chi2[:, rows] = np.where(has_spacing[:, rows], result, chi2[:, rows])
    return chi2


def _select_by_evidence(model: SpectrumModel, ratios: _LogRatios, trials: Array) -> Array:
    """Return the spacing among each row's ``trials`` that has the most evidence."""
    chi2, bin_count = _compute_trial_chi2(*ratios, trials), np.count_nonzero(ratios.weight, axis=1)
    spline_count = bin_count * BIN_PIXELS / trials
    # What the closest knots leave is noise or misfit, and is the unit of χ² if it is large.
    unit = np.maximum(chi2[-1] / np.maximum(bin_count - spline_count[-1], 1), 1)
    added_count = np.diff(spline_count, axis=0)
    evidence = compute_evidence(-np.diff(chi2, axis=0) / unit, np.maximum(added_count, 1))
    gain = (evidence - model.settings.continuum.min_evidence) * (added_count > 0)
    total = np.cumsum(np.pad(gain, [(1, 0), (0, 0)]), axis=0)
    return trials[total.argmax(axis=0), np.arange(trials.shape[1])]


def _measure_flattening(
    model: SpectrumModel, ratios: _LogRatios, model_flux: Array, trials: Array
) -> tuple[Array, Array]:
    """Return whether κ may exceed its limit for any trial, and κ for all of them together."""
    settings, log_model = model.settings.continuum, np.log(model_flux)
    model_power, ratio_power, flux_power = (
        np.maximum(-np.diff(_compute_trial_chi2(values, ratios.weight, trials), axis=0), 0)
        for values in (log_model, ratios.values, log_model + ratios.values)
    )
    removed_power = (model_power + ratio_power - flux_power) / 2
    upper_limit = removed_power + settings.flattening_significance * np.sqrt(model_power)
    return (
        (upper_limit > settings.max_flattening * model_power).any(axis=0),
        np.clip(removed_power.sum(axis=0) / (model_power.sum(axis=0) + 1), 0, 1),
    )


def _set_knots(
    model: SpectrumModel, rows: Array, knot_pixels: int, ratios: _LogRatios, data: SegmentData,
    parameters: Parameters,
) -> None:  # fmt: skip
    """Start the continua of ``rows`` again, with knots ``knot_pixels`` apart."""
    precision = compute_curvature_precision(model, knot_pixels)
    coefficients = fit_splines(*ratios, knot_pixels, precision).coefficients
    first = data.first_block[rows] * model.block_pixels // knot_pixels
    columns = first[:, None] + np.arange(parameters.continuum.shape[1])
    parameters.continuum[rows] = np.take_along_axis(
        coefficients, np.minimum(columns, coefficients.shape[1] - 1), axis=1
    )
    data.knot_pixels[rows], data.continuum_precision[rows] = knot_pixels, precision
    data.residual_fraction[rows] = compute_residual_fraction(
        model, data.stop_pixel[rows] - data.first_pixel[rows], knot_pixels
    )
