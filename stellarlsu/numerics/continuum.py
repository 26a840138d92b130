"""Continuum estimation by the median or by local linear regression, and division by it."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from stellarlsu.numerics import Array
from stellarlsu.numerics.compiled import kernel


class ContinuumSettings(NamedTuple):
    """The discretization and the lower bound of `smooth_continuum`.

    Attributes
    ----------
    blocks_per_sigma : float
        The number of pixel blocks in one standard deviation of the Gaussian weights.
    truncation_sigmas : float
        The radius of the weights, in standard deviations.
    min_mean_fraction : float
        The lower bound of the continuum, as a fraction of the local weighted mean. Without it
        the fitted line crosses zero where the flux vanishes at an end.
    """

    blocks_per_sigma: float = 4.0
    truncation_sigmas: float = 4.0
    min_mean_fraction: float = 0.3


def compute_masked_median(values: Array, mask: Array) -> Array:
    """Return each row's median of unmasked ``values``, (n_rows,); infinity if all are masked."""
    sorted_values = np.where(mask, np.inf, values)
    sorted_values.sort(axis=1)
    n_valid, rows = mask.shape[1] - np.count_nonzero(mask, axis=1), np.arange(len(values))
    return sorted_values[rows, (n_valid - 1) // 2] / 2 + sorted_values[rows, n_valid // 2] / 2


@lru_cache(maxsize=16)
def _compute_block_weights(
    n_pixels: int, block_size: int, width: float, truncation_sigmas: float
) -> tuple[Array, Array]:
    """Return the weights on neighboring block sums that give the fitted line and the mean.

    Both are (n_blocks, n_taps), and evaluate the fit at the center of each block.
    """
    starts = np.arange(0, n_pixels, block_size)
    radius = min(int(truncation_sigmas * width / block_size) + 1, len(starts))
    sizes = np.minimum(block_size, n_pixels - starts)
    neighbor_sizes, neighbor_centers = (
        sliding_window_view(np.pad(values, radius), 2 * radius + 1)
        for values in (sizes, starts + (sizes - 1) / 2)
    )
    offset = neighbor_centers - (starts + (block_size - 1) / 2)[:, None]
    taps = np.exp(-0.5 * (offset / width) ** 2)
    mean_weights = taps / (taps * neighbor_sizes).sum(axis=1, keepdims=True)
    centroid = (mean_weights * neighbor_sizes * offset).sum(axis=1, keepdims=True)
    variance = (mean_weights * neighbor_sizes * (offset - centroid) ** 2).sum(axis=1, keepdims=True)
    return mean_weights * (1 - centroid * (offset - centroid) / (variance + 1e-12)), mean_weights


@kernel
def _smooth_rows(
    flux: Array,
    block_size: int,
    line_weights: Array,
    mean_weights: Array,
    min_mean_fraction: float,
    pixel_offsets: Array,
    block_sums: Array,
    knots: Array,
    continuum: Array,
) -> None:
    """Write `smooth_continuum` into ``continuum``. ``block_sums`` and ``knots`` are scratch space.

    Indices are unsigned, since numba's check for negative ones prevents vectorization.
    """
    n_pixels, (n_blocks, n_taps) = flux.shape[1], line_weights.shape
    for row in range(len(flux)):
        for block in range(n_blocks):
            start, stop = block * block_size, (block + 1) * block_size
            total = 0.0
            for i in range(np.uint64(start), np.uint64(stop if stop < n_pixels else n_pixels)):
                total += flux[row, i]
            block_sums[block + n_taps // 2] = total
        for j in range(np.uint64(n_blocks)):
            line = mean = 0.0
            for k in range(np.uint64(n_taps)):
                line += line_weights[j, k] * block_sums[j + k]
                mean += mean_weights[j, k] * block_sums[j + k]
            knots[j] = min_mean_fraction * mean if line < min_mean_fraction * mean else line
        for block in range(n_blocks - 1):
            center = block * block_size + (block_size - 1) / 2
            start = 0 if block == 0 else int(center) + 1
            stop = n_pixels if block == n_blocks - 2 else int(center) + 1 + block_size
            slope = flux.dtype.type((knots[block + 1] - knots[block]) / block_size)
            intercept = flux.dtype.type(knots[block] + slope * (start - center))
            for i in range(np.uint64(stop - start)):
                continuum[row, np.uint64(start) + i] = intercept + slope * pixel_offsets[i]


def smooth_continuum(flux: Array, width: float, settings: ContinuumSettings | None = None) -> Array:
    """Estimate the continuum by local linear regression with Gaussian weights.

    c(x) = max(a, ``min_mean_fraction`` × m), where (a, b) minimizes Σᵢ wᵢ (fᵢ − a − b (i − x))²,
    wᵢ = exp(−(i − x)² / 2 ``width``²), and m is the mean of f with those weights.

    Away from the ends this equals Gaussian smoothing; at the ends it preserves a slope, such as
    that of reddening. The regression runs on sums over blocks of pixels, and c is interpolated
    linearly between block centers, so the cost does not depend on ``width``.

    Parameters
    ----------
    flux : ndarray, (n_stars, n_pixels)
        Without gaps.
    width : float
        The standard deviation of the weights, in pixels.
    settings : ContinuumSettings, optional
        A prediction must supply saved settings; the defaults are for training.

    Returns
    -------
    ndarray, (n_stars, n_pixels)
        In the unit and dtype of ``flux``.
    """
    settings, n_pixels = settings or ContinuumSettings(), flux.shape[1]
    block_size = max(1, min(int(width / settings.blocks_per_sigma), n_pixels // 2))
    weights = _compute_block_weights(n_pixels, block_size, width, settings.truncation_sigmas)
    n_blocks, n_taps = weights[0].shape
    # Allocating here and not in the kernel shortens its compilation.
    pixel_offsets = np.arange(3 * block_size, dtype=flux.dtype)
    buffers = np.zeros(n_blocks + n_taps - 1), np.empty(n_blocks)
    continuum = np.empty(flux.shape, flux.dtype)
    _smooth_rows(
        flux, block_size, *weights, settings.min_mean_fraction, pixel_offsets, *buffers, continuum
    )
    return continuum


@kernel
def _divide_rows(
    flux: Array,
    sigma: Array,
    mask: Array,
    limits: Array,
    continuum: Array,
    output_sigma: Array,
    output_mask: Array,
) -> None:
    low, high = limits[0], limits[1]
    one, infinity = np.float32(1), np.float32(np.inf)
    for row in range(len(flux)):
        for i in range(flux.shape[1]):
            output_mask[row, i] = mask[row, i] | (continuum[row, i] <= 0)
        for i in range(flux.shape[1]):
            divisor = continuum[row, i]
            ratio, scaled_sigma = flux[row, i] / divisor, sigma[row, i] / divisor
            ratio = low if ratio < low else ratio
            ratio = high if ratio > high else ratio
            continuum[row, i] = ratio if divisor > 0 else one
            output_sigma[row, i] = scaled_sigma if divisor > 0 else infinity


def divide_by_continuum(
    flux: Array, sigma: Array | None, mask: Array, continuum: Array, limits: Array
) -> tuple[Array, Array | None, Array]:
    """Return clip(f / c), σ / c and the mask. Pixels with c ≤ 0 are masked, with f = 1 and σ = ∞.

    All arrays are (n_stars, n_pixels), except ``limits``, which holds the minimum and the maximum
    result in the dtype of ``flux``. ``continuum`` is overwritten with the normalized flux.
    """
    input_sigma = flux if sigma is None else sigma
    output_sigma, output_mask = np.empty(flux.shape, flux.dtype), np.empty(flux.shape, bool)
    _divide_rows(flux, input_sigma, mask, limits, continuum, output_sigma, output_mask)
    return continuum, None if sigma is None else output_sigma, output_mask
