"""The line-spread function (LSF): a Gaussian whose variance and centroid vary by block."""

from typing import Final

import numpy as np

from stellarlsu.numerics import Array
from stellarlsu.numerics.compiled import inplace_kernel, subroutine
from stellarlsu.numerics.simd import (
    LANES,
    absolute,
    broadcast,
    exp,
    get_lane_indices,
    load,
    load_scalar,
    maximum,
    pad_to_lanes,
    store,
    sum_lanes,
    where,
)

# The rows of a table of taps: the kernel, and its derivatives in shift and in variance.
VALUE: Final = 0
SHIFT_DERIVATIVE: Final = 1
VARIANCE_DERIVATIVE: Final = 2


@subroutine
def _match_moments(taps: Array, row: int, moments: tuple[float, ...]) -> None:
    """Write the five taps that have these moments of order 0 to 4."""
    area, first, second, third, fourth = moments
    outer, outer_odd = (fourth - second) / 24, (third - first) / 12
    inner, inner_odd = (4 * second - fourth) / 6, (4 * first - third) / 6
    taps[row, 0], taps[row, 4] = outer + outer_odd, outer - outer_odd
    taps[row, 1], taps[row, 3] = inner + inner_odd, inner - inner_odd
    taps[row, 2] = area - 2 * (outer + inner)


@subroutine
def write_taps(variance: float, shift: float, truncation: float, taps: Array) -> int:
    """Write a kernel and its two derivatives into ``taps``, (3, n), and return its radius R.

    Tap k multiplies pixel i + k − R in pixel i of the result, and is proportional to
    exp(−(k − R + shift)² / 2 variance). Below a variance of ½ pixel² a sampled Gaussian has the
    wrong width, so five taps take its first four moments instead. A negative variance sharpens.
    """
    if 2 * variance < 1:
        second = shift * shift + variance
        third = shift * (second + 2 * variance)
        _match_moments(
            taps, VALUE, (1.0, shift, second, third, shift * third + 3 * variance * second)
        )
        _match_moments(taps, SHIFT_DERIVATIVE, (0.0, 1.0, 2 * shift, 3 * second, 4 * third))
        _match_moments(taps, VARIANCE_DERIVATIVE, (0.0, 0.0, 1.0, 3 * shift, 6 * second))
        return 2
    radius = min(int(truncation * np.sqrt(variance) + abs(shift)) + 1, taps.shape[1] // 2 - 1)
    area = first_moment = second_moment = broadcast(0)
    for k in range(0, 2 * radius + 1, LANES):
        lag = get_lane_indices() + (k - radius)
        offset = lag + shift
        exponent = maximum(offset * offset * (-0.5 / variance), -80)
        gaussian = where(absolute(lag) > radius, 0, exp(exponent))
        store(taps, VALUE, k, gaussian)
        area += gaussian
        first_moment += gaussian * offset
        second_moment += gaussian * offset * offset
    scale = 1 / sum_lanes(area)
    mean, mean_square = sum_lanes(first_moment) * scale, sum_lanes(second_moment) * scale
    for k in range(0, 2 * radius + 1, LANES):
        offset, gaussian = get_lane_indices() + (k - radius + shift), load(taps, VALUE, k) * scale
        store(taps, VALUE, k, gaussian)
        store(taps, SHIFT_DERIVATIVE, k, gaussian * (mean - offset) * (1 / variance))
        excess = offset * offset - mean_square
        store(taps, VARIANCE_DERIVATIVE, k, gaussian * excess * (0.5 / (variance * variance)))
    return radius


@subroutine
def fill_margins(padded: Array, margin: int) -> None:
    """Repeat the end pixels of a spectrum in its margins, whose width is a multiple of `LANES`."""
    stop = len(padded) - margin
    for pixel in range(0, margin, LANES):
        store(padded, pixel, broadcast(load_scalar(padded, margin)))
        store(padded, stop + pixel, broadcast(load_scalar(padded, stop - 1)))


def compute_margin(max_variance: float, max_shift: float, truncation: float) -> int:
    """Return a number of pixels that exceeds the radius of every kernel within these limits."""
    return pad_to_lanes(int(truncation * max(max_variance, 0) ** 0.5 + max_shift) + 3)


@inplace_kernel
def _convolve(
    flux: Array, variance: Array, shift: Array, truncation: float, padded: Array, taps: Array,
    result: Array,
) -> None:  # fmt: skip
    block_pixels, margin = flux.shape[1] // variance.shape[1], taps.shape[1] // 2
    for row in range(len(flux)):
        for pixel in range(0, flux.shape[1], LANES):
            store(padded, margin + pixel, load(flux, row, pixel))
        fill_margins(padded, margin)
        for block in range(variance.shape[1]):
            radius = write_taps(variance[row, block], shift[row, block], truncation, taps)
            for pixel in range(block * block_pixels, (block + 1) * block_pixels, LANES):
                total = broadcast(0)
                for k in range(2 * radius + 1):
                    total += load_scalar(taps, VALUE, k) * load(padded, margin - radius + pixel + k)
                store(result, row, pixel, total)


def convolve_lsf(
    flux: Array, variance: Array | float, shift: Array | float, truncation: float
) -> Array:
    """Convolve spectra with the kernels of `write_taps`.

    Parameters
    ----------
    flux : ndarray of float32, (n_spectra, n_pixels)
        Each block must be a multiple of 8 pixels long.
    variance, shift : float or ndarray, (n_spectra, n_blocks)
        In pixels² and pixels. A positive shift is to the red.
    truncation : float
        The kernel's radius, in σ.
    """
    shape = np.broadcast_shapes((len(flux), 1), np.shape(variance), np.shape(shift))
    if flux.shape[1] % (LANES * shape[1]):
        raise ValueError(f"{flux.shape[1]} pixels are not {shape[1]} blocks of whole vectors.")
    variances, shifts, result = np.empty(shape), np.empty(shape), np.empty(flux.shape, np.float32)
    variances[:], shifts[:] = np.nan_to_num(variance), np.nan_to_num(shift)
    margin = compute_margin(variances.max(initial=0), abs(shifts).max(initial=0), truncation)
    padded = np.empty(flux.shape[1] + 2 * margin, np.float32)
    taps = np.empty((3, 2 * margin), np.float32)
    _convolve(
        np.ascontiguousarray(flux, np.float32), variances, shifts, truncation, padded, taps, result
    )
    return result
