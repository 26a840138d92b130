"""Statistics of a fit's residuals, which tell a spectrum that the model cannot describe."""

from typing import NamedTuple

import numpy as np

from stellarlsu.numerics import Array
from stellarlsu.numerics.binning import compute_bin_means
from stellarlsu.numerics.compiled import inplace_kernel
from stellarlsu.numerics.simd import broadcast, load, maximum, store, sum_lanes, where
from stellarlsu.spectrum_model.emission import get_wavelengths, measure_core_emission
from stellarlsu.spectrum_model.kinematics import measure_distortion, measure_resolution
from stellarlsu.spectrum_model.knots import compute_default_knot_pixels, fit_splines
from stellarlsu.spectrum_model.layout import BIN_PIXELS
from stellarlsu.spectrum_model.likelihood import PixelFit
from stellarlsu.spectrum_model.parameters import SegmentData
from stellarlsu.spectrum_model.result import FitResult
from stellarlsu.spectrum_model.signal_to_noise import measure_snr


class Diagnostics[T](NamedTuple):
    """One value, or one array over stars, for each statistic of how unusual a spectrum is.

    Attributes
    ----------
    misfit
        The residual variance beyond the noise, over that between two good spectrographs.
    distance
        The scatter scale without its cap: about the scores' squared Mahalanobis distance, per
        dimension.
    band
        The most that three adjacent bins all lie to one side of the model, in σ; or the dip of the
        continuum around the Balmer lines, over its tolerance.
    absorption
        The number of blocks with an absorption line that the model lacks.
    emission
        The excess in the core of Hα, Hβ or Ca II K, in σ.
    outliers
        The fraction of the unmasked pixels that the fit rejected.
    veiling
        The absolute fraction of the continuum that is not starlight.
    broadening
        The FWHM that a supplied resolving power leaves unexplained, in km/s.
    distortion
        The root mean square error of the wavelength scale, in line widths.
    """

    misfit: T
    distance: T
    band: T
    absorption: T
    emission: T
    outliers: T
    veiling: T
    broadening: T
    distortion: T


class FitQuality(NamedTuple):
    """The quality of each star's fit."""

    diagnostics: Diagnostics[Array]
    wavelengths: Diagnostics[Array]
    """The rest wavelength, in Å, at which each statistic peaks; NaN if it is not local."""
    snr: Array
    """The median signal-to-noise ratio per pixel of the grid."""
    observed_snr: Array
    """The same per pixel of the spectrum itself."""
    chi2: Array
    """The reduced χ² of binned residuals."""
    coverage: Array
    """The fraction of the model's usable pixels that the fit used."""
    resolving_power: Array


class _BlockStatistics(NamedTuple):
    """By segment and block."""

    white_variance: Array
    """Half the mean squared difference between residuals two pixels apart."""
    mean_flux: Array
    line_variance: Array
    """The mean and the variance of the model."""
    unmasked_fraction: Array
    deepest_dip: Array
    """The most that three adjacent residuals are all below zero."""
    band_height: Array
    """The most that three adjacent bins' mean residuals all lie to one side of zero."""


@inplace_kernel
def _summarize_blocks(
    data: SegmentData, pixels: PixelFit, lanes: Array, result: _BlockStatistics
) -> None:
    residual, inlier = pixels.residual, pixels.inlier_weight
    block_pixels = residual.shape[1] // data.smoothing.shape[1]
    for row in range(len(residual)):
        before = previous = 0.0
        for block in range(data.first_block[row], data.stop_block[row]):
            differences = pairs = total = squares = count = dip = broadcast(0)
            height = 0.0
            for pixel in range(block * block_pixels, (block + 1) * block_pixels, BIN_PIXELS):
                model, current = (
                    load(pixels.model, row, pixel),
                    sum_lanes(load(residual, row, pixel)) / BIN_PIXELS,
                )
                total, squares = total + model, squares + model * model
                count += where(load(data.mask, row, pixel), 0, 1)
                height = max(
                    height, min(before, previous, current), -max(before, previous, current)
                )
                before, previous = previous, current
                start = max(pixel - 2, 0)
                first, last = load(residual, row, start), load(residual, row, start + 2)
                weight = load(inlier, row, start) * load(inlier, row, start + 2)
                differences, pairs = (
                    differences + weight * (first - last) * (first - last),
                    pairs + weight,
                )
                dip = maximum(
                    dip, 0 - maximum(maximum(first, last), load(residual, row, start + 1))
                )
            store(lanes, 0, dip)
            for lane in range(len(lanes)):
                result.deepest_dip[row, block] = max(result.deepest_dip[row, block], lanes[lane])
            mean = result.mean_flux[row, block] = sum_lanes(total) / block_pixels
            result.line_variance[row, block] = max(
                sum_lanes(squares) / block_pixels - mean * mean, 0.0
            )
            result.white_variance[row, block] = sum_lanes(differences) / (
                2 * sum_lanes(pairs) + 1e-9
            )
            result.unmasked_fraction[row, block] = sum_lanes(count) / block_pixels
            result.band_height[row, block] = height


def diagnose_fit(fit: FitResult) -> FitQuality:
    """Summarize the residuals of each star."""
    segments, blocks, layout, settings = (
        fit.segments,
        fit.blocks,
        fit.model.layout,
        fit.model.settings.diagnostics,
    )
    summary = _BlockStatistics(*np.zeros((len(_BlockStatistics._fields), *blocks.weight.shape)))
    _summarize_blocks(fit.data, fit.pixels, np.empty(BIN_PIXELS, np.float32), summary)
    coverage = segments.reduce_segments(blocks.inlier_fraction)
    covered_blocks = coverage.sum(axis=1)

    def average(values: Array) -> Array:
        return segments.reduce_segments((values * blocks.inlier_fraction).sum(axis=1)) / (
            covered_blocks + 1e-300
        )

    # The noise of wide pixels is correlated on the grid, so differences understate it.
    is_wide = segments.pixel_width > fit.model.settings.resampling.wide_pixel_width
    white = np.maximum(summary.white_variance, blocks.noise_variance * is_wide[:, None])
    variance = _estimate_residual_variance(fit, covered_blocks * layout.block_pixels)
    expected_noise = blocks.noise_variance if segments.observations.has_supplied_noise else white
    true_noise = np.maximum(expected_noise, white)
    tolerance = (
        blocks.model_variance
        + settings.continuum_tolerance**2
        + settings.depth_tolerance**2 * summary.line_variance
    )
    misfit = np.maximum(variance - true_noise, 0) / (
        tolerance * fit.line_width[:, None] + settings.noise_tolerance * true_noise
    )
    centers = layout.wavelength[layout.block_pixels // 2 :: layout.block_pixels]
    wings, wing_wavelength = _measure_balmer_wings(fit)
    bands = np.column_stack(
        [_measure_bands(fit, summary.band_height, true_noise, tolerance), wings]
    )
    band, band_wavelength = _find_peaks(fit, bands, np.append(centers, wing_wavelength))
    dips = summary.deepest_dip / np.sqrt(true_noise / 2 + tolerance)
    line_count = segments.reduce_segments(
        np.count_nonzero(dips > settings.absorption_significance, axis=1)
    )
    emission, emission_wavelength = _find_peaks(
        fit, *measure_core_emission(fit, true_noise / 3 + tolerance)
    )
    resolving_power, broadening = measure_resolution(fit)
    unmasked_blocks = segments.reduce_segments(summary.unmasked_fraction.sum(axis=1))
    statistics = Diagnostics(
        misfit=average(misfit),
        distance=_measure_score_distance(fit),
        band=band,
        absorption=line_count / np.maximum(coverage.max(axis=1), 1),
        emission=emission,
        outliers=1 - covered_blocks / (unmasked_blocks + 1e-300),
        veiling=abs(average(fit.veiling[:, None])),
        broadening=broadening,
        distortion=average(measure_distortion(fit)[:, None]),
    )
    wavelengths = Diagnostics(*np.full((len(statistics), len(coverage)), np.nan))._replace(
        misfit=_find_peaks(fit, misfit * blocks.inlier_fraction, centers)[1],
        band=band_wavelength,
        absorption=_find_peaks(fit, dips, centers)[1],
        emission=emission_wavelength,
        outliers=_find_peaks(fit, summary.unmasked_fraction - blocks.inlier_fraction, centers)[1],
    )
    used_pixels = np.minimum(coverage, 1).sum(axis=1) * layout.block_pixels
    return FitQuality(
        Diagnostics(*np.nan_to_num(statistics)),
        wavelengths,
        *measure_snr(fit, summary.mean_flux, white, variance, tolerance),
        average(variance / (expected_noise + blocks.model_variance)),
        np.minimum(used_pixels / max(fit.model.usable_mask.sum(), 1), 1),
        resolving_power,
    )


def _measure_score_distance(fit: FitResult) -> Array:
    """Return (ν + D) / (ν + γ), as in `advance_stars`. No limit could exceed the capped value."""
    freedom, posterior = fit.model.settings.prior.score_degrees_of_freedom, fit.posterior
    return (freedom + posterior.distance * fit.prior.scatter_scale) / (
        freedom + posterior.degrees_of_freedom
    )


def _estimate_residual_variance(fit: FitResult, pixel_count: Array) -> Array:
    """Return the variance of binned residuals in each block, corrected for the fitted scores."""
    # A score takes about half of a bin's degree of freedom.
    fitted_fraction = fit.posterior.degrees_of_freedom * BIN_PIXELS / (2 * pixel_count + 1)
    remaining = np.maximum(1 - fitted_fraction, 1 / 2)
    variance = fit.blocks.noise_scale * (fit.blocks.noise_variance + fit.blocks.model_variance)
    return variance / fit.segments.expand_stars(remaining)[:, None]


def _find_peaks(fit: FitResult, values: Array, wavelengths: Array) -> tuple[Array, Array]:
    """Return each star's largest value over its segments' rows, and its column's wavelength."""
    values = fit.segments.reduce_segments(values, np.maximum)
    return values.max(axis=1), wavelengths[values.argmax(axis=1)]


def _measure_bands(fit: FitResult, height: Array, noise: Array, tolerance: Array) -> Array:
    """Return the significance of the band in each block, from its ``height`` in the residuals.

    A spectrograph's response can have one narrow feature, as where its arms join. The strongest
    band, and any that close knots have absorbed, must therefore exceed ``response_tolerance`` too.
    """
    settings = fit.model.settings.diagnostics
    variance, response = noise / (3 * BIN_PIXELS) + tolerance / 2, settings.response_tolerance**2
    strongest = (height**2 / variance).argmax(axis=1)
    distance = abs(np.arange(height.shape[1]) - strongest[:, None])
    return np.maximum(
        height / np.sqrt(variance + response * (distance <= settings.response_feature_radius)),
        _measure_absorbed_bands(fit)
        / np.sqrt(np.pi / 2 * noise / BIN_PIXELS + tolerance / 2 + response),
    )


def _measure_absorbed_bands(fit: FitResult) -> Array:
    """Return, by block, the largest feature of the flux that only closer knots could follow.

    It is what the default knots leave in both ln(flux / model) and ln(flux).
    Normalization, which removes features from the flux, therefore does not count.
    """
    data, result = fit.data, np.zeros_like(fit.blocks.weight)
    default = compute_default_knot_pixels(fit.model, data.stop_pixel - data.first_pixel)
    is_refined = data.knot_pixels < default
    for spacing in np.unique(default[is_refined]).tolist():
        rows = np.flatnonzero(is_refined & (default == spacing))
        residual = fit.pixels.residual[rows]
        # The core of a deep band is rejected as an outlier, and counts; an emission line does not.
        residual = np.minimum(residual, residual * fit.pixels.inlier_weight[rows])
        residual = np.median(residual.reshape(len(rows), -1, BIN_PIXELS), axis=2)
        has_data = ~data.mask[rows].reshape(len(rows), -1, BIN_PIXELS).any(axis=2)
        inverse, model = (
            compute_bin_means(values[rows], BIN_PIXELS)
            for values in (fit.pixels.inverse_continuum, fit.pixels.model)
        )
        has_data &= (inverse > 0) & (model > 0)
        # The logarithm is linear in the residual, which noise can make larger than the model.
        inverse, model = (
            np.where(has_data, values, 1).astype(float) for values in (inverse, model)
        )
        log_ratio = np.clip(residual / model, -1, 1) - np.log(inverse)
        in_continuum, in_flux = (
            fit_splines(values, has_data.astype(float), spacing, 0.0).residual
            for values in (log_ratio, log_ratio + np.log(model))
        )
        height = np.minimum(abs(in_continuum), abs(in_flux)) * (in_continuum * in_flux > 0)
        # As a depth, which is bounded where the continuum of a faint region falls to zero.
        depth = -np.expm1(-height) * np.minimum(model, 1)
        result[rows] = (depth * has_data).reshape(len(rows), result.shape[1], -1).max(axis=2)
    return result


def _measure_balmer_wings(fit: FitResult) -> tuple[Array, float]:
    """Return the continuum's median dip at Hβ, Hγ and Hδ, over its tolerance; and Hγ's wavelength.

    The continuum absorbs the wings of a white dwarf, which are wider than any template's.
    """
    settings, wavelength = fit.model.settings.diagnostics, fit.model.layout.wavelength
    lines = get_wavelengths(["Hβ", "Hγ", "Hδ"])
    pixels = np.searchsorted(
        wavelength, lines[:, None] + settings.balmer_wing_radius * np.arange(-1, 2)
    )
    is_inside = (pixels[:, 0] > fit.data.first_pixel[:, None]) & (
        pixels[:, 2] < fit.data.stop_pixel[:, None]
    )
    inverse = fit.pixels.inverse_continuum[:, np.minimum(pixels, len(wavelength) - 1)]
    depth = np.log(np.where(is_inside[..., None], inverse, 1))
    dips = depth[..., 1] - depth[..., ::2].mean(axis=2)
    return np.sort(dips, axis=1)[:, 1] / settings.balmer_wing_tolerance, lines[1]
