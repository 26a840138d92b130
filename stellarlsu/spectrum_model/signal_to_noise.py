"""Each star's signal-to-noise ratio, with errors rescaled where the residuals refute them."""

import numpy as np

from stellarlsu.core.batch import Batch
from stellarlsu.numerics import Array
from stellarlsu.numerics.continuum import compute_masked_median
from stellarlsu.numerics.noise import estimate_sigma
from stellarlsu.spectrum_model.result import FitResult


def measure_snr(
    fit: FitResult,
    mean_flux: Array,
    white_variance: Array,
    binned_variance: Array,
    tolerance: Array,
) -> tuple[Array, Array]:
    """Return each star's median S/N per pixel of the grid, and per pixel of its own spectrum.

    The arguments are (n_segments, n_blocks), in normalized flux: the model's mean, the variance of
    a residual as differences of pixels and as sums over bins give it, and the variance that misfit
    can have. A segment's variances are multiplied by the factor nearest to 1 that puts them, in the
    median block, between the residuals' variance less ``tolerance`` and the residuals' variance.
    """
    segments, blocks, settings = fit.segments, fit.blocks, fit.model.settings
    is_empty, supplied = blocks.inlier_fraction == 0, blocks.noise_variance + 1e-30
    max_variance = np.maximum(binned_variance, white_variance)
    low, high, white_ratio = (
        _compute_median(variance / supplied, is_empty)
        for variance in (max_variance - tolerance, max_variance, white_variance - tolerance)
    )
    # Resampling lowers the differences, but far more power in the sums is misfit.
    limit = settings.diagnostics.max_noise_correlation * white_ratio
    # Smoothing hides the noise from the differences on the grid, but not in the own pixels.
    if len(rows := np.flatnonzero(segments.smoothing.any(axis=1) & (low > 1))):
        batch = segments.observations.batch[rows]
        scatter = estimate_sigma(batch.flux, batch.mask, settings.noise_estimator)
        limit[rows] = _compute_median(_divide_by_sigma(scatter, batch, stride=1), batch.mask) ** 2
    scale = np.maximum(np.clip(1, np.minimum(low, limit), high), 1e-30)
    noise = supplied * scale[:, None]
    if not segments.observations.has_supplied_noise:
        # At the model's resolution, an estimate from the flux counts lines as noise, and misses
        # noise that was smoothed. Binned residuals do neither.
        is_blended = segments.pixel_width >= settings.resampling.fine_pixel_width
        deficit = -fit.average_over_lines(fit.added_lsf_variance)
        is_blended |= deficit < settings.resampling.min_smoothing
        residual = np.maximum(binned_variance - blocks.model_variance, white_variance) + 1e-30
        noise[is_blended] = residual[is_blended]
        scale = np.where(is_blended, _compute_median(noise / supplied, is_empty), scale)
    ratio = np.sqrt(segments.reduce_segments(~is_empty * mean_flux**2 / noise))
    has_data = ratio.any(axis=1)
    return (
        np.where(has_data, compute_masked_median(ratio, ratio == 0), np.nan),
        np.where(has_data, _measure_observed_snr(fit, scale), np.nan),
    )


def _compute_median(values: Array, mask: Array) -> Array:
    """Return each row's median, or 1 if all of it is masked."""
    return np.nan_to_num(compute_masked_median(values, mask), nan=1, posinf=1)


def _divide_by_sigma(values: Array, batch: Batch, stride: int) -> Array:
    assert batch.sigma is not None
    sigma = batch.sigma[:, ::stride]
    is_valid = ~batch.mask[:, ::stride] & (sigma > 0)
    return np.divide(values[:, ::stride], sigma, np.zeros(sigma.shape), where=is_valid, dtype=float)


def _measure_observed_snr(fit: FitResult, variance_scale: Array) -> Array:
    """Return the median of flux / σ in a sample of each segment's pixels, then over segments."""
    segments, batch = fit.segments, fit.segments.observations.batch
    stride = 1 + batch.pixel_counts.min() // fit.model.settings.diagnostics.snr_sample_size
    mask = batch.mask[:, ::stride]
    ratio = _compute_median(_divide_by_sigma(batch.flux, batch, stride), mask)
    ratio /= np.sqrt(variance_scale + 1e-30)
    if len(segments) == len(fit.labels):
        return ratio
    is_used = fit.blocks.inlier_fraction.any(axis=1) & ~mask.all(axis=1)
    table = np.full((len(fit.labels), np.bincount(segments.star).max()), np.nan)
    column = np.arange(len(segments)) - segments.star_starts[segments.star]
    table[segments.star[is_used], column[is_used]] = ratio[is_used]
    return compute_masked_median(table, np.isnan(table))
