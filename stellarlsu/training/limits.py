"""Fitting the limits of the flags: the region of the labels, and those of the diagnostics."""

import numpy as np

from stellarlsu.numerics import Array
from stellarlsu.numerics.clustering import compute_squared_distances, sample_farthest_points
from stellarlsu.pipeline.flags import FlagLimits
from stellarlsu.pipeline.label_space import LabelSpace
from stellarlsu.spectrum_model.diagnostics import Diagnostics

# Enough to cover three labels to a quarter of their standard deviation.
_MAX_ANCHORS = 300
# A smooth regression holds across a hole of this radius, in standard deviations or anchor spacings.
_MIN_RADIUS, _RADIUS_IN_SPACINGS = 0.75, 2.5
# Below these, a diagnostic does the labels no harm.
_MIN_LIMITS = Diagnostics(
    misfit=5.0,
    distance=2.5,
    band=5.5,
    absorption=3.5,
    emission=3.5,
    outliers=0.06,
    veiling=0.05,
    broadening=650.0,  # The FWHM of a star that rotates at 400 km/s.
    distortion=0.4,  # Up to this the cubic aligns the lines, and the labels are as good as any.
)
# A model of synthetic spectra has not seen how real stars differ from them, so a misfit that is
# normal between two real spectrographs already biases its labels.
_MIN_SYNTHETIC_MISFIT = 0.35
# A limit is this factor times this quantile of the held-out stars.
_LIMIT_FACTOR, _LIMIT_QUANTILE = 1.2, 0.99
# A few percent of training stars have emission themselves.
_EMISSION_QUANTILE = 0.95
# The random setups, on which the errors are calibrated, go no lower than R = 300.
_MIN_RESOLVING_POWER = 250.0


def fit_label_space(labels: Array, estimates: Array, all_labels: Array) -> LabelSpace:
    """Describe the sample's ``labels``, shape (n_stars, n_labels), on the fitted scale.

    ``estimates``, or else the mean, replace missing labels. The range is that of ``all_labels``.
    """
    center, scale = np.nanmean(labels, axis=0), np.nanstd(labels, axis=0)
    filled = np.where(np.isnan(labels), np.where(np.isfinite(estimates), estimates, center), labels)
    anchors, distance = sample_farthest_points(
        (filled - center) / scale, min(_MAX_ANCHORS, len(filled))
    )
    squared_distances = compute_squared_distances(anchors, anchors)
    np.fill_diagonal(squared_distances, np.inf)
    spacing = np.sqrt(max(np.median(squared_distances.min(axis=1)), 0))
    radius = max(_MIN_RADIUS, _RADIUS_IN_SPACINGS * spacing) + distance.max()
    low, high = np.nanmin(all_labels, axis=0), np.nanmax(all_labels, axis=0)
    return LabelSpace(low, high, center, scale, anchors, float(radius))


def fit_flag_limits(
    diagnostics: Diagnostics[Array], resolving_power: float, is_synthetic: bool
) -> FlagLimits:
    """Set the limits from the diagnostics of held-out stars, and the model's resolving power."""
    minimums = _MIN_LIMITS._replace(misfit=_MIN_SYNTHETIC_MISFIT) if is_synthetic else _MIN_LIMITS
    limits = {}
    for name, values in diagnostics._asdict().items():
        quantile = np.quantile(
            values, _EMISSION_QUANTILE if name == "emission" else _LIMIT_QUANTILE
        )
        limits[name] = float(max(_LIMIT_FACTOR * quantile, getattr(minimums, name)))
    return FlagLimits(Diagnostics(**limits), min(_MIN_RESOLVING_POWER, resolving_power / 2))
