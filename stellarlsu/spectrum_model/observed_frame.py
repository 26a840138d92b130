"""A fit's model spectra, on the pixels and the flux scale of the observations."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
lazy from scipy.ndimage import map_coordinates

from stellarlsu.core.batch import Batch
from stellarlsu.core.conventions import compute_doppler_factor
from stellarlsu.numerics import Array
from stellarlsu.spectrum_model.observations import Observations
from stellarlsu.spectrum_model.result import FitResult


class FittedSegment(NamedTuple):
    """One observed row and its model, pixel by pixel."""

    model: Array
    """NaN outside the pixels that the spectrum model was trained on."""
    observed: Array
    """Smoothed to the model's resolution, if it is sharper."""
    mask: Array
    """True for the pixels that the fit did not use."""


def iter_fitted_segments(fit: FitResult, batch: Batch) -> Iterator[FittedSegment]:
    """Yield the model of each row of the batch that was fitted, whose flux must be in Fλ."""
    segments, layout, fitted = fit.segments, fit.model.layout, fit.segments.observations
    # A transform that precedes the fit may have put the spectra on other pixels.
    has_same_pixels = segments.input_shape == batch.flux.shape
    original = (
        fitted
        if fitted.batch.flux.shape == batch.flux.shape
        else Observations.from_batch(batch, fit.model.settings, fit.model.fits_velocity)
    )
    wavelength, pixels = original.batch.wavelength, np.arange(len(layout.wavelength))
    model_flux, is_sharper = _compute_model_flux(fit)
    model_flux *= fit.compute_continuum(np.arange(len(segments)))
    trained_mask = np.pad(fit.model.trained_mask, (0, len(pixels) - layout.pixel_count))
    doppler_factor = compute_doppler_factor(segments.velocity)
    for row, segment in enumerate(segments.segment_of_row):
        rest_wavelength = wavelength[row % len(wavelength)] / doppler_factor[segment]
        position = np.interp(rest_wavelength, layout.wavelength, pixels)
        nearest = np.rint(position).astype(int)
        is_inside = (
            (layout.edges[0] <= rest_wavelength)
            & (rest_wavelength <= layout.edges[-1])
            & trained_mask[nearest]
        )
        model = _interpolate(model_flux[segment], position) * fitted.flux_scale[segment]
        mask = original.batch.mask[row]
        observed = np.where(
            mask, batch.flux[row], original.batch.flux[row].astype(float) * original.flux_scale[row]
        )
        if is_sharper[segment] or not has_same_pixels:
            smoothed = _interpolate(fit.data.flux[segment], position) * fitted.flux_scale[segment]
            observed = np.where(is_inside & ~mask, smoothed, observed)
        is_outlier = fit.pixels.inlier_weight[segment, nearest] < 1
        yield FittedSegment(
            np.where(is_inside, model, np.nan), observed, mask | ~is_inside | is_outlier
        )


def _compute_model_flux(fit: FitResult) -> tuple[Array, Array]:
    """Return each segment's normalized model, and mark the segments that are sharper than it.

    The fit smooths coarse pixels, whose steps would show on the grid. Here each pixel is compared
    with the model at its center, which has neither that smoothing nor the variance of the steps.
    """
    model, width, is_smoothed = fit.model, fit.segments.pixel_width, fit.data.smoothing.any(axis=1)
    is_coarse = is_smoothed & (width > 1) & (fit.added_lsf_variance.mean(axis=1) > 0)
    unsmoothed = np.maximum(
        fit.added_lsf_variance - width[:, None] ** 2 / 12,
        -model.settings.resampling.min_smoothing,
    )
    variance = np.where(is_coarse[:, None], unsmoothed, fit.profiles.lsf_variance)
    flux = model.convolve_lsf(
        fit.segments.expand_stars(fit.total_flux), variance, fit.profiles.shift
    )
    flux += fit.veiling[:, None] * (1 - flux) + model.correction.residual
    return flux, (is_smoothed & ~is_coarse) | (
        width < model.settings.resampling.resolved_pixel_width
    )


def _interpolate(flux: Array, position: Array) -> Array:
    return map_coordinates(flux, [position], float, order=3, mode="nearest")
