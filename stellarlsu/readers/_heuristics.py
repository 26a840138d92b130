"""Heuristics that infer the role of an unnamed column from its values."""

import numpy as np

from stellarlsu.numerics import Array

# This many pixels estimate a median to within a few percent.
_SAMPLE_SIZE = 4000
# Median absolute second difference of independent Gaussian pixels, in standard deviations.
_MEDIAN_SECOND_DIFFERENCE = 0.6745 * np.sqrt(6)
# Resampling and smoothing correlate adjacent pixels, so scatter is also measured at this lag.
_DECORRELATION_LAG = 4
# Bounds on error / scatter: lines inflate the scatter at high S/N, and smoothing reduces it.
_MIN_ERROR_RATIO, _MAX_ERROR_RATIO = 1 / 5, 3
# An error spectrum is smooth, unlike the flux of the sky or of a second star.
_MAX_RELATIVE_SCATTER = 0.25


def is_index_sequence(values: Array) -> bool:
    """Return whether ``values`` are consecutive integers that start at 0 or 1."""
    return bool(values.ndim == 1 and values[0] in (0, 1) and (np.diff(values) == 1).all())


def is_order_number(values: Array) -> bool:
    """Return whether ``values`` are integers in constant runs of mean length 2 or more."""
    run_count = np.count_nonzero(np.diff(values)) + 1
    return bool(
        values.ndim == 1 and (values == values.round()).all() and 2 * run_count <= len(values)
    )


def is_nearly_monotonic(values: Array) -> bool:
    """Return whether ``values`` are monotonic, apart from padding, duplicates and order joins."""
    if values.dtype.kind not in "iuf":
        return False
    steps = np.diff(values[values > 0].astype(float))
    ascending_count, descending_count = np.count_nonzero(steps > 0), np.count_nonzero(steps < 0)
    nonzero_count = ascending_count + descending_count
    has_direction = max(ascending_count, descending_count) >= 0.9 * nonzero_count > 0
    return bool(has_direction and 2 * nonzero_count >= len(steps))


def is_flux_standard(wavelength: Array, magnitude: Array, bandwidth: Array) -> bool:
    """Return whether three columns are a spectrophotometric standard star's table."""
    columns = wavelength, magnitude, bandwidth
    if not all(column.dtype.kind == "f" and column.size > 2 for column in columns):
        return False
    matches_spacing = np.mean(np.isclose(bandwidth[1:], np.diff(wavelength), rtol=0.02)) > 0.5
    # The range spans the brightest star to the faintest standard; bands are at least 10 Å wide.
    is_in_range = -2 < magnitude.min() <= magnitude.max() < 20
    return bool(matches_spacing and np.median(bandwidth) >= 10 and is_in_range)


def is_flux_error(flux: Array, candidate: Array, wavelength: Array | None = None) -> bool:
    """Return whether ``candidate`` is statistically consistent with the flux's standard deviation.

    The alternatives to reject are a continuum, a mask, a weight, a variance, the pixel width and
    the flux in another unit.
    """
    if candidate.shape != flux.shape:
        return False
    flux, candidate = flux.ravel(), candidate.ravel()
    has_flux = np.isfinite(flux) & (flux != 0)
    valid_indices = np.flatnonzero(has_flux & (candidate > 0) & (candidate < np.inf))
    valid_count = len(valid_indices)
    if valid_count <= max(2 * _DECORRELATION_LAG, has_flux.sum() / 2):
        return False
    stride = 1 + valid_count // _SAMPLE_SIZE
    sample = np.arange(_DECORRELATION_LAG, valid_count - _DECORRELATION_LAG, stride)
    flux, error = flux[valid_indices].astype(float), candidate[valid_indices].astype(float)
    median_error = np.median(error[sample])
    max_error_scatter = _MAX_RELATIVE_SCATTER * median_error
    if (error == 1).all() or _estimate_scatter(error, sample, 1) > max_error_scatter:
        return False
    if wavelength is not None and wavelength.size == candidate.size:
        wavelength = wavelength.ravel()[valid_indices]
        is_converted_flux = any(
            _has_constant_ratio(error[sample] * wavelength[sample] ** exponent, flux[sample])
            for exponent in (-2, -1, 1, 2)
        )
        pixel_width = np.abs(wavelength[sample] - wavelength[sample - 1])
        if is_converted_flux or np.allclose(error[sample], pixel_width, rtol=1e-3, atol=0):
            return False
    min_scatter, max_scatter = sorted(
        _estimate_scatter(flux, sample, lag) for lag in (1, _DECORRELATION_LAG)
    )
    if not _MIN_ERROR_RATIO * min_scatter <= median_error <= _MAX_ERROR_RATIO * max_scatter:
        return False
    if min_scatter / 2 <= median_error <= 1.5 * max_scatter:
        return True
    is_variance_or_weight = any(
        min_scatter / 1.3 <= median_error**exponent <= 1.3 * min_scatter for exponent in (-0.5, 0.5)
    )
    return bool(not is_variance_or_weight and median_error < np.median(np.abs(flux[sample])) / 2)


def _estimate_scatter(values: Array, indices: Array, lag: int) -> float:
    """Estimate the standard deviation as median |2 x[i] - x[i - lag] - x[i + lag]| / 0.6745 √6."""
    second_difference = 2 * values[indices] - values[indices - lag] - values[indices + lag]
    return float(np.median(np.abs(second_difference)) / _MEDIAN_SECOND_DIFFERENCE)


def _has_constant_ratio(numerator: Array, denominator: Array) -> bool:
    """Return whether the ratio is constant to four digits, the precision of many text files."""
    ratio = numerator / denominator
    median_ratio = np.median(ratio)
    return bool(np.median(np.abs(ratio - median_ratio)) < 1e-3 * abs(median_ratio))


def infer_mask_inversion(flags: Array, invalid_mask: Array) -> bool | None:
    """Return whether 1 in ``flags`` marks valid pixels, or None if the polarity is ambiguous.

    ``invalid_mask`` marks the pixels without a finite flux and a positive error.
    """
    set_fraction = np.count_nonzero(flags) / flags.size
    if flags.dtype == bool or set_fraction <= 0.5 or not ((flags == 0) | (flags == 1)).all():
        return False
    # Invalid pixels are masked under either polarity, so their flags identify it.
    if invalid_mask.any() and flags[invalid_mask].all() and set_fraction < 1:
        return False
    if invalid_mask.any() and not flags[invalid_mask].any():
        return True
    # A spectrum with 90% of its pixels masked is implausible.
    return True if set_fraction >= 0.9 else None
