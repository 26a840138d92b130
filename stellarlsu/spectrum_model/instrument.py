"""Whether a spectrum comes from the training spectrograph.

A spectrograph is known by its throughput: the shape of the supplied variances over the flux, which
no resampling or flux calibration changes. Only where variances are missing, or cover too little,
must its pixel width and range stand in for them.
"""

from typing import NamedTuple

import numpy as np

from stellarlsu.core.conventions import C_KMS
from stellarlsu.numerics import Array
from stellarlsu.spectrum_model.model import InstrumentLimits, Throughput
from stellarlsu.spectrum_model.result import FitResult


class InstrumentStatistics(NamedTuple):
    """Each segment's values of the fields of `InstrumentLimits`."""

    variance_ratio: Array
    noise_scale: Array
    """These two are by block, and NaN in a gap."""
    lsf_variance: Array
    pixel_widths: Array
    """(n_segments, 2): in km/s and in Å. A spectrograph holds one of them constant."""
    wavelength_range: Array
    """(n_segments, 2): of the first and the last good pixel, in Å."""
    log_noise: Array
    """By block: ln(supplied variance / continuum²); NaN in a gap, or if none was supplied."""


def measure_instrument(fit: FitResult) -> InstrumentStatistics:
    """Measure what tells one spectrograph's segments from another's."""
    blocks, observations = fit.blocks, fit.segments.observations
    batch, is_observed = observations.batch, blocks.inlier_fraction > 0
    noise_scale = np.where(is_observed, blocks.noise_scale, np.nan)
    first, last = batch.mask.argmin(axis=1), -1 - batch.mask[:, ::-1].argmin(axis=1)
    middle = np.minimum(first + _count_unmasked(batch.mask) // 2, batch.grid.shape[1] - 2)
    pixels = np.array([middle, middle + 1, first, last])
    current, following, *ends = batch.grid[np.arange(len(batch)) % len(batch.grid), pixels]
    has_noise = is_observed & observations.has_supplied_noise
    return InstrumentStatistics(
        noise_scale * (1 + blocks.noise_variance / blocks.model_variance),
        noise_scale,
        abs(fit.average_over_lines(fit.profiles.lsf_variance)),
        np.column_stack([C_KMS * np.log(following / current), following - current]),
        np.column_stack(ends),
        np.where(has_noise, np.log(blocks.noise_variance + 1e-30), np.nan),
    )


def _count_unmasked(mask: Array) -> Array:
    return mask.shape[1] - np.bitwise_count(np.packbits(mask, axis=1)).sum(axis=1, dtype=int)


def compute_taper(value: Array, limit: Array | float) -> Array:
    """Fall from 1 at the limit to 0 at twice the limit, or for NaN."""
    return np.minimum(np.fmax(2 - value / limit, 0), 1)


def compute_throughput_distance(log_noise: Array, throughput: Throughput) -> Array:
    """Return the mean squared residual of ``log_noise`` from the throughput's subspace, in σ².

    The coefficients are fitted to the blocks that each segment has, with a unit Gaussian prior.
    The result is NaN for a segment with under ``min_block_count`` of them.
    """
    deviation = (log_noise - throughput.mean) / throughput.scatter
    is_valid, basis = np.isfinite(deviation), throughput.basis / throughput.scatter
    deviation, size = np.where(is_valid, deviation, 0), len(basis)
    normal = (is_valid @ (basis[:, None] * basis).reshape(size**2, -1).T).reshape(-1, size, size)
    moments = deviation @ basis.T
    coefficients = np.linalg.solve(normal + np.eye(size), moments[..., None])[..., 0]
    chi2 = np.vecdot(deviation, deviation) - np.vecdot(coefficients, moments)
    block_count = is_valid.sum(axis=1)
    return chi2 / np.where(block_count >= throughput.min_block_count, block_count, np.nan)


def match_pixels(measured: InstrumentStatistics, limits: InstrumentLimits) -> Array:
    """Mark the segments whose pixels are as wide as the training spectrograph's."""
    (narrowest, widest), widths = limits.pixel_widths.T, measured.pixel_widths
    return ((widths >= narrowest) & (widths <= widest)).any(axis=1)


def match_instrument(measured: InstrumentStatistics, limits: InstrumentLimits) -> Array:
    """Return, for each segment, from 1 for the training spectrograph to 0 for another."""
    (low, high), (first, last) = limits.wavelength_range, measured.wavelength_range.T
    is_within_range = (first >= low) & (last <= high)
    match = 1.0 * (match_pixels(measured, limits) & is_within_range)
    if (throughput := limits.throughput) is None:
        return match
    distance = compute_throughput_distance(measured.log_noise, throughput)
    # The training spectra may have been cropped, so a wider range only halves the limit.
    limit = throughput.max_distance / np.where(is_within_range, 1, 2)
    return np.where(np.isnan(distance), match, compute_taper(distance, limit))
