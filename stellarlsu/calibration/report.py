"""The summary of a calibration, and the warnings that follow from it."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from stellarlsu.calibration.sample import CalibrationSample
from stellarlsu.numerics import Array
from stellarlsu.training.checks import compute_baseline_error
from stellarlsu.training.rejections import Rejections, describe_rejection

# Labels that vary by this many errors correlate with their estimates by about 0.9.
_MIN_VARIATION, _MIN_CORRELATION = 2.0, 0.5


def count_stars(labels: Array, groups: Array) -> Array:
    """Return the number of different stars that have each label."""
    return np.array([len(np.unique(groups[valid])) for valid in np.isfinite(labels).T])


def summarize_calibration(
    sample: CalibrationSample,
    is_supplied: Array,
    rejections: Rejections,
    error_before: Array,
    error_after: Array,
) -> dict[str, Any]:
    """Return ``summary["calibration"]``. The three arrays have one value for each label."""
    stars, names = sample.stars, sample.stars.label_names
    counts = count_stars(stars.labels, stars.groups)
    return {
        "stars": len(np.unique(stars.groups)),
        "spectra": len(stars),
        "labels": {
            names[index]: {
                "stars": int(counts[index]),
                "mae_before": float(error_before[index]),
                "mae_after": float(error_after[index]),
            }
            for index in np.flatnonzero(counts)
        },
        "unrelated": _find_uncorrelated_labels(sample),
        "too_few": [names[index] for index in np.flatnonzero(is_supplied & (counts == 0))],
        "left_out": dict(rejections.counts),
        "left_out_examples": rejections.examples,
    }


def generate_calibration_warnings(summary: Mapping[str, Any]) -> Iterator[str]:
    """Yield a warning for each input of a calibration that could not be used."""
    for cause in sorted({"unreadable", "unusable", "outside"} & summary["left_out"].keys()):
        yield (
            f"Of the calibration spectra, {describe_rejection(cause, summary['left_out'][cause])} "
            f"and were left out, such as {summary['left_out_examples'][cause][0]}"
        )
    for name in summary["too_few"]:
        yield f"Too few stars have {name}, so it is not calibrated."
    for name in summary["unrelated"]:
        yield (
            f"The table's {name} does not correlate with the model's estimates. Check that each "
            "row of labels belongs to its spectrum."
        )


def _find_uncorrelated_labels(sample: CalibrationSample) -> list[str]:
    """List the labels that vary enough to correlate with their estimates, if none of them does."""
    correlations = {}
    for index, rows in sample.list_labeled_rows():
        labels, estimates = sample.stars.labels[rows, index], sample.estimates[rows, index]
        error = np.sqrt(np.median(sample.variance[rows, index]))
        if compute_baseline_error(labels) > _MIN_VARIATION * error:
            ranks = labels.argsort().argsort(), estimates.argsort().argsort()
            correlations[sample.stars.label_names[index]] = np.corrcoef(*ranks)[0, 1]
    return [] if max(correlations.values(), default=1) > _MIN_CORRELATION else list(correlations)
