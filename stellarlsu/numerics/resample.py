"""Flux-conserving resampling, and filling of masked pixels."""

from typing import Final, NamedTuple

import numpy as np

from stellarlsu.numerics import Array
from stellarlsu.numerics.compiled import inplace_kernel, kernel, subroutine
from stellarlsu.numerics.simd import (
    LANES,
    any_lane,
    load,
    maximum,
    minimum,
    pad_to_lanes,
    sqrt,
    store,
    where,
)

# Sentinel pixels on each side of a spectrum, so that a vector load needs no bounds check.
_PADDING: Final = 3 * LANES


class _SourcePixels(NamedTuple):
    """One spectrum's pixels, between sentinels. All but the bounds are 0 in a masked pixel."""

    low: Array
    high: Array
    is_good: Array
    flux: Array
    variance: Array


@subroutine
def _write_bounds(centers: Array, low: Array, high: Array) -> None:
    """Write each pixel's bounds. A step five times its neighbors' is a gap between two arms."""
    count = len(centers)
    for i in range(count - 1):
        high[i] = low[i + 1] = (centers[i] + centers[i + 1]) / 2
    low[0] = 2 * centers[0] - high[0]
    high[count - 1] = 2 * centers[count - 1] - low[count - 1]
    for i in range(count - 3):
        before, after = centers[i + 1] - centers[i], centers[i + 3] - centers[i + 2]
        if centers[i + 2] - centers[i + 1] > 5 * max(before, after):
            high[i + 1], low[i + 2] = centers[i + 1] + before / 2, centers[i + 2] - after / 2


def compute_bin_edges(centers: Array) -> Array:
    """Return the midpoints between pixel centers, and the two outer edges."""
    inner = (centers[1:] + centers[:-1]) / 2
    return np.concatenate([[2 * centers[0] - inner[0]], inner, [2 * centers[-1] - inner[-1]]])


@subroutine
def _interpolate_row(flux: Array, mask: Array) -> None:
    count, i = len(flux), 0
    while i < count:
        if i + LANES <= count and not any_lane(load(mask, i)):
            i += LANES
        elif not mask[i]:
            i += 1
        else:
            start = i
            while i < count and mask[i]:
                i += 1
            right = flux[i] if i < count else flux[start - 1] if start else 0.0
            left = flux[start - 1] if start else right
            slope = (right - left) / (i - start + 1)
            for j in range(i - start):
                flux[np.uint64(start + j)] = left + slope * (j + 1)


@kernel
def _rebin(
    rows: Array, grid: Array, stretch: Array, flux: Array, sigma: Array, mask: Array, edges: Array,
    white: bool, source: _SourcePixels, sums: Array,
    new_flux: Array, new_sigma: Array, new_mask: Array,
) -> None:  # fmt: skip
    """Each lane sums one of eight adjacent bins, over the offsets at which any has an overlap."""
    last_offset = flux.shape[1] + _PADDING
    for index in range(len(rows)):
        row, inverse_stretch, offset = rows[index], 1 / stretch[index], 0
        if index == 0 or len(grid) > 1:
            _write_bounds(grid[row % len(grid)], source.low[_PADDING:], source.high[_PADDING:])
        for i in range(np.uint64(flux.shape[1])):
            is_masked, j = mask[row, i], i + np.uint64(_PADDING)
            source.is_good[j], source.flux[j] = not is_masked, 0 if is_masked else flux[row, i]
            source.variance[j] = 0 if is_masked else min(np.float64(sigma[row, i]) ** 2, 1e300)
        for start in range(0, new_flux.shape[1], LANES):
            left, right = (
                load(edges, start) * inverse_stretch,
                load(edges, start + 1) * inverse_stretch,
            )
            while offset and any_lane(load(source.high, offset - 1) > left):
                offset -= 1
            coverage = total = variance = left * 0
            while True:
                low, high = load(source.low, offset), load(source.high, offset)
                overlap = maximum(minimum(high, right) - maximum(low, left), 0)
                coverage += overlap * load(source.is_good, offset)
                total += overlap * load(source.flux, offset)
                variance += (
                    overlap * (high - low if white else overlap) * load(source.variance, offset)
                )
                if not any_lane(high < right):
                    break
                offset += 1
            offset = min(offset + LANES - 1, last_offset)
            # A bin is good if good pixels cover half of it, to within rounding.
            inverse = where(coverage < (right - left) * 0.4999, 0, 1 / coverage)
            store(sums, 0, start, total * inverse)
            store(sums, 1, start, where(inverse > 0, sqrt(variance) * inverse, np.inf))
            store(sums, 2, start, inverse)
        for k in range(new_flux.shape[1]):
            new_flux[index, k], new_sigma[index, k] = sums[0, k], sums[1, k]
            new_mask[index, k] = sums[2, k] == 0
        _interpolate_row(new_flux[index], new_mask[index])


def rebin(
    grid: Array,
    stretch: Array,
    flux: Array,
    sigma: Array | None,
    mask: Array,
    edges: Array,
    white: bool,
    rows: Array | None = None,
) -> tuple[Array, Array | None, Array]:
    """Average the good pixels over each new bin, weighted by overlap; return flux, sigma and mask.

    Parameters
    ----------
    grid : ndarray, (1 or n_spectra, n_pixels)
    stretch : ndarray, (n_rows,)
        The factor on each row's wavelengths.
    flux, sigma, mask : ndarray, (n_spectra, n_pixels)
    edges : ndarray, (n_bins + 1,)
        Masked bins get an infinite sigma, and a flux interpolated between their good neighbors.
    white : bool
        Whether a bin's variance includes its covariance with the other bins.
    rows : ndarray of int, optional
        The spectra to rebin; by default all.
    """
    rows = np.arange(len(flux)) if rows is None else rows
    shape = (len(rows), len(edges) - 1)
    new_flux, new_sigma, new_mask = (
        np.empty(shape, flux.dtype),
        np.empty(shape, flux.dtype),
        np.empty(shape, bool),
    )
    source = _SourcePixels(*np.zeros((len(_SourcePixels._fields), flux.shape[1] + 2 * _PADDING)))
    for bounds in source.low, source.high:
        bounds[:_PADDING], bounds[-_PADDING:] = -1e300, 1e300
    _rebin(
        rows, grid, stretch, flux, flux if sigma is None else sigma, mask,
        np.append(edges, [edges[-1]] * LANES), white,
        source, np.empty((3, pad_to_lanes(shape[1]))), new_flux, new_sigma, new_mask,
    )  # fmt: skip
    return new_flux, None if sigma is None else new_sigma, new_mask


@inplace_kernel
def _interpolate_rows(flux: Array, mask: Array) -> None:
    for row in range(len(flux)):
        _interpolate_row(flux[row], mask[row])


def interpolate_gaps(flux: Array, mask: Array) -> Array:
    """Interpolate linearly across masked pixels, in place; masked ends are held constant."""
    _interpolate_rows(flux, np.ascontiguousarray(mask))
    return flux
