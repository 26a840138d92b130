"""The limits of the training spectrograph, from stars that the spectrum model did not see."""

from copy import replace

import numpy as np

from stellarlsu.numerics import Array
from stellarlsu.spectrum_model.instrument import InstrumentStatistics, compute_throughput_distance
from stellarlsu.spectrum_model.model import InstrumentLimits, Throughput

# This fraction of the training spectrograph's stars lie within its limits. The noise limit is
# lower, since the noisiest few have taught the regression too little of such noise.
_LIMIT_QUANTILE, _NOISE_QUANTILE = 0.98, 0.93
# Lower limits would only tell apart spectra that are all good.
_MIN_NOISE_SCALE, _MIN_LSF_VARIANCE = 2.0, 0.3
# Spectra of one setup have pixel widths that agree to within this factor.
_PIXEL_WIDTH_TOLERANCE = 1.03
# The ends of their range agree to within this factor, which allows for any star's velocity.
_RANGE_TOLERANCE = 1.005
# Brightness, color, the sky and the balance of two arms each change the shape of the noise.
_THROUGHPUT_COMPONENTS, _MIN_THROUGHPUT_SPECTRA = 6, 40
# In ln variance. Less would make a distinction that no real pair of spectra supports.
_MIN_THROUGHPUT_SCATTER = 0.05
# Any S/N is the same spectrograph: this is the prior σ of the mean ln variance.
_LOG_NOISE_RANGE = 10.0


def estimate_instrument_limits(statistics: InstrumentStatistics) -> InstrumentLimits:
    """Set each limit at an upper quantile of the held-out stars."""
    is_observed = np.isfinite(statistics.variance_ratio)
    variance_ratio = np.where(
        is_observed, statistics.variance_ratio, np.nanmedian(statistics.variance_ratio)
    )
    noise_scale = np.quantile(statistics.noise_scale[is_observed], _LIMIT_QUANTILE)
    lsf_variance = np.quantile(statistics.lsf_variance, _LIMIT_QUANTILE)
    widths, ranges = (
        np.quantile(statistics.pixel_widths, [0.01, 0.99], axis=0).T,
        statistics.wavelength_range,
    )
    return InstrumentLimits(
        variance_ratio=np.quantile(variance_ratio, _NOISE_QUANTILE, axis=0),
        noise_scale=max(float(noise_scale), _MIN_NOISE_SCALE),
        lsf_variance=max(float(lsf_variance), _MIN_LSF_VARIANCE),
        pixel_widths=widths * [1 / _PIXEL_WIDTH_TOLERANCE, _PIXEL_WIDTH_TOLERANCE],
        wavelength_range=np.array(
            [ranges.min() / _RANGE_TOLERANCE, ranges.max() * _RANGE_TOLERANCE]
        ),
        throughput=_fit_throughput(statistics.log_noise),
    )


def remove_identity(limits: InstrumentLimits) -> InstrumentLimits:
    """Return limits by which any spectrograph is the training one, if it is as sharp and quiet."""
    any_value = np.array([0, np.inf])
    return replace(
        limits, pixel_widths=np.tile(any_value, (2, 1)), wavelength_range=any_value, throughput=None
    )


def _fit_throughput(log_noise: Array) -> Throughput | None:
    """Fit probabilistic PCA to the spectra that have variances; None if those are too few."""
    is_valid = np.isfinite(log_noise)
    is_common = is_valid.mean(axis=0) > 0.9
    rows = is_valid[:, is_common].all(axis=1)
    if rows.sum() < _MIN_THROUGHPUT_SPECTRA or is_common.sum() < 3 * _THROUGHPUT_COMPONENTS:
        return None
    shapes = log_noise[np.ix_(rows, is_common)]
    mean = shapes.mean(axis=0)
    shapes = shapes - mean
    shapes -= shapes.mean(axis=1, keepdims=True)
    left, singular_values, right = np.linalg.svd(shapes, full_matrices=False)
    leading = slice(_THROUGHPUT_COMPONENTS)
    basis = singular_values[leading, None] * right[leading]
    scatter = (shapes - left[:, leading] @ basis).std(axis=0)
    basis = np.vstack([np.full(len(mean), _LOG_NOISE_RANGE), basis / np.sqrt(len(shapes))])

    def expand_blocks(values: Array, default: float) -> Array:
        expanded = np.full((*values.shape[:-1], len(is_common)), default)
        expanded[..., is_common] = values
        return expanded

    throughput = Throughput(
        mean=expand_blocks(mean, np.nan),
        basis=expand_blocks(basis, 0.0),
        scatter=expand_blocks(np.hypot(scatter, _MIN_THROUGHPUT_SCATTER), 1.0),
        min_block_count=int(is_common.sum() // 2),
        max_distance=np.inf,
    )
    distance = np.nanquantile(compute_throughput_distance(log_noise, throughput), _NOISE_QUANTILE)
    return replace(throughput, max_distance=max(float(distance), 1.0))
