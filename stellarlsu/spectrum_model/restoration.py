"""The spectrum that the training spectrograph would have recorded.

In each pixel, the restored flux is x + Σₛ kₛ (uₛ rₛ + x̃ₛ − x), summed over the star's segments s.
x is the fitted rest-frame spectrum, r the residual, u the inlier weight, and x̃ is x with the
segment's LSF. The retained fraction k is 1 in a block that is within the `InstrumentLimits`, where
the sum is the observation less its shift, continuum and outliers. It is 0 at twice the limits.
"""

from typing import NamedTuple

import numpy as np

from stellarlsu.numerics import Array
from stellarlsu.numerics.compiled import inplace_kernel
from stellarlsu.numerics.continuum import smooth_continuum
from stellarlsu.numerics.simd import (
    LANES,
    broadcast,
    load,
    store,
)
from stellarlsu.spectrum_model.instrument import (
    compute_taper,
    match_instrument,
    match_pixels,
    measure_instrument,
)
from stellarlsu.spectrum_model.likelihood import PixelFit
from stellarlsu.spectrum_model.parameters import SegmentData
from stellarlsu.spectrum_model.result import FitResult


class RestoredSpectra(NamedTuple):
    """Normalized spectra at rest on the model's grid, without gaps: (n_stars, n_pixels)."""

    flux: Array
    sigma: Array
    """The noise that the flux retains from the observation."""
    observed_weight: Array
    """1 where the flux is as observed, down to 0 where it is the model's."""
    instrument_mismatch: Array
    """(n_stars,): from 0, for the training spectrograph, to 1 for certainly another."""


def _compute_retained_fraction(fit: FitResult) -> tuple[Array, Array]:
    """Return k, (n_segments, n_blocks), and each segment's instrument mismatch."""
    segments, blocks, limits = fit.segments, fit.blocks, fit.model.instrument_limits
    if fit.model.is_pooled:
        return np.zeros(blocks.weight.shape), np.ones(len(segments))
    retained, mismatch = (blocks.inlier_fraction > 0).astype(float), np.zeros(len(segments))
    if limits is not None:
        measured = measure_instrument(fit)
        match = match_instrument(measured, limits)
        has_lsf = compute_taper(measured.lsf_variance, limits.lsf_variance)
        retained = compute_taper(measured.variance_ratio, limits.variance_ratio)
        retained *= compute_taper(measured.noise_scale, limits.noise_scale)
        retained *= (np.maximum(match, match_pixels(measured, limits)) * has_lsf)[:, None]
        # Other line widths may be the star's own, so they count for less.
        lsf_weight = fit.model.settings.restoration.lsf_mismatch_weight
        mismatch = 1 - match * (1 - lsf_weight * (1 - has_lsf))
    if len(segments) > len(fit.labels):
        # Overlapping segments are averaged by their weights, and abutting ones share a block.
        total_weight = segments.reduce_segments(blocks.weight * blocks.inlier_fraction)[
            segments.star
        ]
        coverage = np.minimum(segments.reduce_segments(blocks.inlier_fraction), 1)[segments.star]
        retained = np.minimum(retained * blocks.weight / (total_weight + 1e-300), 1) * coverage
    return retained, mismatch


@inplace_kernel
def _add_observations(
    data: SegmentData, pixels: PixelFit, rest_flux: Array, broadened: Array, veiling: Array,
    retained: Array, flux: Array, observed_weight: Array,
) -> None:  # fmt: skip
    block_pixels = flux.shape[1] // retained.shape[1]
    for row in range(len(retained)):
        star = data.star[row]
        for block in range(data.first_block[row], data.stop_block[row]):
            fraction = broadcast(retained[row, block])
            for pixel in range(block * block_pixels, (block + 1) * block_pixels, LANES):
                model, weight = load(broadened, row, pixel), load(pixels.inlier_weight, row, pixel)
                change = model + veiling[row] * (1 - model) - load(rest_flux, star, pixel)
                change += weight * load(pixels.residual, row, pixel)
                store(flux, star, pixel, load(flux, star, pixel) + fraction * change)
                store(
                    observed_weight,
                    star,
                    pixel,
                    load(observed_weight, star, pixel) + fraction * weight,
                )


def restore_spectra(fit: FitResult) -> RestoredSpectra:
    """Retain what the training spectrograph could have recorded, and impute the rest."""
    model, segments, settings = fit.model, fit.segments, fit.model.settings.restoration
    retained, mismatch = _compute_retained_fraction(fit)
    flux, observed_weight = fit.rest_flux.copy(), np.zeros_like(fit.rest_flux)
    if retained.any():
        broadened = model.convolve_lsf(
            segments.expand_stars(fit.rest_flux), fit.profiles.lsf_variance, 0.0
        )
        veiling = fit.veiling.clip(-settings.max_retained_veiling, settings.max_retained_veiling)
        _add_observations(
            fit.data, fit.pixels, fit.rest_flux, broadened, veiling, retained, flux, observed_weight
        )
    # A pixel that no star shows would only echo the fit, and a selector would prefer it for that.
    unusable = np.flatnonzero(~model.usable_mask)
    flux[:, unusable] = model.mean[unusable]
    variance = segments.reduce_segments(retained**2 * fit.blocks.noise_variance)
    # Blocks without data take the star's mean, so that the noise describes the star as a whole.
    mean = variance.sum(axis=1) / np.maximum(np.count_nonzero(variance, axis=1), 1) + 1e-12
    sigma = np.sqrt(np.where(variance > 0, variance, mean[:, None])).astype(np.float32)
    images = flux, np.repeat(sigma, model.block_pixels, axis=1), observed_weight
    flux, sigma, observed_weight = (image[:, : len(model.grid)] for image in images)
    if settings.max_retained_ripple:
        continuum = _select_continuum(fit, observed_weight)
        flux, sigma = flux * continuum, sigma * continuum
    return RestoredSpectra(
        flux, sigma, observed_weight, segments.reduce_segments(mismatch, np.maximum)
    )


def _select_continuum(fit: FitResult, observed_weight: Array) -> Array:
    """Return each star's fitted continuum if it is complete and smooth, and otherwise its mean."""
    segments, settings = fit.segments, fit.model.settings.restoration
    rows, width = segments.star_starts, settings.ripple_scale_kms / fit.model.layout.pixel_kms
    continuum = fit.compute_continuum(rows)[:, : len(fit.model.grid)].astype(float)
    mean = continuum.mean(axis=1, keepdims=True)
    smooth = smooth_continuum(continuum / mean, width)
    ripple = np.sqrt(((smooth / smooth_continuum(smooth, width) - 1) ** 2).mean(axis=1))
    is_retained = (np.diff(rows, append=len(segments)) == 1) & (
        ripple < settings.max_retained_ripple
    )
    is_retained &= observed_weight.mean(axis=1) > settings.min_continuum_coverage
    return (
        np.where(is_retained[:, None], continuum, mean)
        * segments.observations.flux_scale[rows, None]
    )
