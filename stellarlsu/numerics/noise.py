"""The noise of a spectrum that comes without variances."""

from typing import NamedTuple

import numpy as np

from stellarlsu.numerics import Array
from stellarlsu.numerics.compiled import kernel, subroutine


class NoiseEstimatorSettings(NamedTuple):
    """The constants of `estimate_sigma`."""

    window_pixels: int = 256
    """The number of pixels that share one estimate, which is then good to about 7%."""
    clip_factor: float = 2.5
    """Differences above this multiple of their mean are left out, twice, against spikes."""
    clipped_mean: float = 1.691
    """The mean absolute second difference of unit white noise, so clipped; by simulation."""
    fourth_difference_factor: float = 1.2
    """The factor on the estimate from fourth differences, which resampling lowers."""
    min_second_difference_factor: float = 0.6
    """The fraction of the estimate from second differences that the result never falls below."""


@subroutine
def _compute_clipped_mean(differences: Array, clip_factor: float) -> float:
    """Return the mean of the finite values, clipped twice; 0 if there are none."""
    limit, mean = np.float32(np.inf), np.float32(0)
    for _ in range(3):
        total = count = np.float32(0)
        for i in range(len(differences)):
            total += differences[i] if differences[i] < limit else np.float32(0)
            count += np.float32(differences[i] < limit)
        mean = total / max(count, np.float32(1))
        limit = np.float32(clip_factor * mean)
    return float(mean)


@kernel
def _estimate_sigma(
    flux: Array,
    mask: Array,
    settings: NoiseEstimatorSettings,
    second: Array,
    fourth: Array,
    sigma: Array,
) -> None:
    pixel_count = flux.shape[1]
    window_count = max(1, pixel_count // settings.window_pixels)
    for row in range(len(flux)):
        values, is_masked = flux[row], mask[row]
        for i in range(pixel_count - 4):
            a, b, c, d, e = values[i], values[i + 1], values[i + 2], values[i + 3], values[i + 4]
            has_gap = (
                is_masked[i]
                | is_masked[i + 1]
                | is_masked[i + 2]
                | is_masked[i + 3]
                | is_masked[i + 4]
            )
            # Both are scaled to a variance of 6σ² for white noise.
            second[i + 2] = np.inf if has_gap else abs(c - a + c - e)
            fourth[i + 2] = (
                np.inf if has_gap else abs(a - c + e - c - 4 * (b - c + d - c)) * (6 / 70) ** 0.5
            )
        for window in range(window_count):
            start, stop = (
                window * pixel_count // window_count,
                (window + 1) * pixel_count // window_count,
            )
            upper = _compute_clipped_mean(second[start:stop], settings.clip_factor)
            lower = _compute_clipped_mean(fourth[start:stop], settings.clip_factor)
            lower = max(
                settings.fourth_difference_factor * lower,
                settings.min_second_difference_factor * upper,
            )
            for i in range(np.uint64(start), np.uint64(stop)):
                sigma[row, i] = min(lower, upper) / settings.clipped_mean


def estimate_sigma(flux: Array, mask: Array, settings: NoiseEstimatorSettings) -> Array:
    """Estimate each pixel's standard deviation from differences in its window.

    As in DER_SNR (Stoehr et al. 2008), the second differences 2fᵢ − fᵢ₋₂ − fᵢ₊₂ skip a pixel, since
    neighbors share noise after resampling. Crowded lines inflate them, so the fourth differences
    of neighbors, which see little of the lines, may lower the estimate. All arrays are
    (n_spectra, n_pixels).
    """
    second, fourth = np.full((2, flux.shape[1]), np.inf, np.float32)
    sigma = np.empty(flux.shape, flux.dtype)
    _estimate_sigma(flux, mask, settings, second, fourth, sigma)
    return sigma
