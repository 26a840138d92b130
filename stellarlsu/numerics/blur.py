"""Convolution with a Gaussian line-spread function (LSF) of wavelength-dependent width."""

from typing import NamedTuple

import numpy as np

from stellarlsu.numerics import Array
from stellarlsu.numerics.compiled import kernel, subroutine

FWHM_PER_SIGMA = 2.3548200450309493


class ConvolutionSettings(NamedTuple):
    """The discretization of the Gaussian in `convolve_lsf`.

    Attributes
    ----------
    truncation_sigmas : float
        The radius of the kernel, in standard deviations.
    min_sampled_sigma : float
        In pixels. A narrower Gaussian has too little variance once sampled, so it is replaced by
        the three taps (σ²/2, 1 − σ², σ²/2), whose variance is exactly σ².
    segment_pixels : int
        The kernel is constant over segments whose length is a multiple of this.
    sigma_tolerance : float
        A segment is extended while the relative change of σ stays below this.
    """

    truncation_sigmas: float = 4.0
    min_sampled_sigma: float = 0.6
    segment_pixels: int = 64
    sigma_tolerance: float = 0.001


@subroutine
def _compute_taps(lsf_sigma: float, settings: ConvolutionSettings) -> Array:
    """Return the unnormalized kernel for a standard deviation of ``lsf_sigma`` pixels."""
    if lsf_sigma < settings.min_sampled_sigma:
        return np.array([lsf_sigma**2 / 2, 1 - lsf_sigma**2, lsf_sigma**2 / 2])
    radius = int(settings.truncation_sigmas * lsf_sigma + 0.5)
    return np.exp(-0.5 * (np.arange(-radius, radius + 1) / lsf_sigma) ** 2)


@subroutine
def _add_scaled(total: Array, factor: float, values: Array) -> None:
    for i in range(len(total)):
        total[i] += factor * values[i]


@kernel
def _convolve_row(
    flux: Array,
    sigma: Array,
    mask: Array,
    lsf_sigma: Array,
    settings: ConvolutionSettings,
    output_flux: Array,
    output_sigma: Array,
) -> None:
    """Apply `convolve_lsf` to one spectrum. All arrays are (n_pixels,)."""
    n_pixels = len(flux)
    # Variances are relative to one of them, since squares of a flux in cgs underflow float32.
    sigma_scale = flux.dtype.type(1)
    for i in range(n_pixels):
        if not mask[i] and 0 < abs(sigma[i]) < np.inf:
            sigma_scale = abs(sigma[i])
            break
    inputs, sums = np.empty((3, n_pixels), flux.dtype), np.zeros((3, n_pixels), flux.dtype)
    valid, values, variance = inputs[0], inputs[1], inputs[2]
    weight_sum, flux_sum, variance_sum = sums[0], sums[1], sums[2]
    for i in range(n_pixels):
        valid[i] = 0 if mask[i] else 1
        values[i] = 0 if mask[i] else flux[i]
        variance[i] = 0 if mask[i] else (sigma[i] / sigma_scale) ** 2
    start = 0
    while start < n_pixels:
        stop = min(start + settings.segment_pixels, n_pixels)
        tolerance = settings.sigma_tolerance * lsf_sigma[start]
        while stop < n_pixels and abs(lsf_sigma[stop] - lsf_sigma[start]) < tolerance:
            stop = min(stop + settings.segment_pixels, n_pixels)
        segment_sigma = min(lsf_sigma[(start + stop) // 2], n_pixels)
        taps = _compute_taps(segment_sigma, settings).astype(flux.dtype)
        for k in range(len(taps)):
            tap, shift = taps[k], k - len(taps) // 2
            first, last = max(start, -shift), min(stop, n_pixels - shift)
            if first < last:
                _add_scaled(weight_sum[first:last], tap, valid[first + shift :])
                _add_scaled(flux_sum[first:last], tap, values[first + shift :])
                _add_scaled(variance_sum[first:last], tap * tap, variance[first + shift :])
        start = stop
    for i in range(n_pixels):
        output_flux[i] = flux[i] if mask[i] else flux_sum[i] / weight_sum[i]
        propagated = sigma_scale * np.sqrt(variance_sum[i]) / weight_sum[i]
        output_sigma[i] = sigma[i] if mask[i] else propagated


def convolve_lsf(
    flux: Array,
    sigma: Array | None,
    mask: Array,
    log_sigma: Array,
    pixel_density: Array,
    settings: ConvolutionSettings,
) -> tuple[Array, Array | None]:
    """Convolve the unmasked pixels with a Gaussian, and propagate their errors.

    f′ᵢ = Σⱼ wᵢⱼ fⱼ / Σⱼ wᵢⱼ and σ′ᵢ = √(Σⱼ wᵢⱼ² σⱼ²) / Σⱼ wᵢⱼ over unmasked j, where
    wᵢⱼ = exp(−(i − j)² / 2sᵢ²) and sᵢ = ``log_sigma`` × ``pixel_density``ᵢ pixels.

    Parameters
    ----------
    flux, sigma, mask : ndarray, (n_stars, n_pixels)
        ``sigma`` may be None. Masked pixels keep their values.
    log_sigma : ndarray, (n_stars,)
        The standard deviation of the Gaussian in ln λ. Rows with 0 are copied.
    pixel_density : ndarray, (1, n_pixels) or (n_stars, n_pixels)
        Pixels per unit of ln λ.
    settings : ConvolutionSettings

    Returns
    -------
    flux, sigma : ndarray, (n_stars, n_pixels)
        In the unit of the input. ``sigma`` is None if it was not supplied.
    """
    input_sigma = flux if sigma is None else sigma
    output_flux, output_sigma = flux.copy(), input_sigma.copy()
    for row in np.flatnonzero(log_sigma > 0):
        lsf_sigma = log_sigma[row] * pixel_density[row % len(pixel_density)]
        inputs = flux[row], input_sigma[row], mask[row]
        _convolve_row(*inputs, lsf_sigma, settings, output_flux[row], output_sigma[row])
    return output_flux, None if sigma is None else output_sigma
