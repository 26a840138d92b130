"""Standardization of labels and noise levels."""

import numpy as np

from stellarlsu.numerics import Array

# The fraction of a median star's squared error that is attributed to pixel noise. It is small
# because label errors dominate.
_NOISE_VARIANCE_FRACTION = 0.05


def compute_label_scale(y: Array) -> tuple[Array, Array]:
    """Return each column's mean and standard deviation, ignoring NaN. A zero deviation gives 1."""
    deviation = np.nanstd(y, axis=0)
    return np.nanmean(y, axis=0), np.where(deviation > 0, deviation, 1)


def compute_noise_range(noise: Array) -> Array:
    """Return the minimum, median and maximum of the finite positive ``noise``; ones if none is."""
    valid_noise = noise[np.isfinite(noise) & (noise > 0)]
    return np.quantile(valid_noise, (0, 0.5, 1)) if len(valid_noise) else np.ones(3)


def compute_relative_noise(noise: Array, noise_range: Array) -> Array:
    """Clip ``noise``, (n_stars,), to a `compute_noise_range`, and divide it by the median."""
    minimum, median, maximum = noise_range
    return np.clip(np.nan_to_num(noise, nan=median), minimum, maximum) / median


def compute_noise_weights(relative_noise: Array) -> Array:
    """Return training weights 1 / (1 − f + f r²), for relative noise r and noise fraction f."""
    return 1 / (1 - _NOISE_VARIANCE_FRACTION + _NOISE_VARIANCE_FRACTION * relative_noise**2)
