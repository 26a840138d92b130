"""Wavelet filter banks and signal extension modes, by the conventions of PyWavelets."""

import numpy as np
lazy import pywt

from stellarlsu.errors import InputError
from stellarlsu.numerics import Array

# The modes that extend a signal by copying its samples.
MODES = ("periodization", "symmetric", "reflect", "periodic", "constant", "antisymmetric", "zero")


def get_filter_bank(wavelet: str) -> Array:
    """Return the low-pass and high-pass decomposition filters, (2, n_taps)."""
    if wavelet == "sym4":
        # The default wavelet is tabulated, so that predicting does not import PyWavelets.
        low_pass = np.array(
            [
                -0.07576571478927333,
                -0.02963552764599851,
                0.49761866763201545,
                0.8037387518059161,
                0.29785779560527736,
                -0.09921954357684722,
                -0.012603967262037833,
                0.0322231006040427,
            ]
        )
        return np.array([low_pass, low_pass[::-1] * np.tile([-1, 1], 4)])
    try:
        return np.array(pywt.Wavelet(wavelet).filter_bank[:2])
    except ValueError:
        raise InputError(
            f'wavelet must be one of pywt.wavelist(kind="discrete"), not {wavelet!r}.'
        ) from None


def resolve_extension(positions: Array, n_samples: int, mode: str) -> tuple[Array, Array]:
    """Map positions in the extended signal to its samples: x̃[position] = sign × x[index].

    Returns the indices and the signs (−1, 0 or 1), each shaped like ``positions``.
    """
    last, sign = n_samples - 1, np.ones(positions.shape, int)
    match mode:
        case "periodization":
            # The last sample of a signal of odd length is repeated.
            return np.minimum(positions % (n_samples + n_samples % 2), last), sign
        case "periodic":
            return positions % n_samples, sign
        case "constant":
            return positions.clip(0, last), sign
        case "zero":
            return positions.clip(0, last), sign * ((positions >= 0) & (positions <= last))
        case "reflect":
            return last - abs(positions % max(2 * last, 1) - last), sign
    phase = positions % (2 * n_samples)
    is_mirrored = phase > last
    if mode == "antisymmetric":
        sign[is_mirrored] = -1
    return np.where(is_mirrored, 2 * n_samples - 1 - phase, phase), sign
