"""Checks of a training set before the fit, and of the model after it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from stellarlsu.errors import InputError
from stellarlsu.numerics import Array
from stellarlsu.training.rejections import generate_rejection_warnings

# Five folds then have four stars each on which to measure an error.
MIN_STAR_COUNT = 20
# A model that removes less of the baseline error than this is useless, however significant.
_MIN_ERROR_REDUCTION = 0.05
# Beyond this fraction, rejected velocities point to a wrong frame and not to single stars.
_MAX_REJECTED_VELOCITY_FRACTION = 0.2
# Beyond this fraction of the spectra, ungrouped repeats bias the held-out errors noticeably.
_MAX_UNGROUPED_FRACTION = 0.25


def check_stars(names: Sequence[str], values: Array, groups: Array, is_subsample: bool) -> None:
    """Raise an `InputError` for too few different stars, or for a constant label.

    Parameters
    ----------
    names : sequence of str
        The labels.
    values : ndarray, (n_spectra, n_labels)
        NaN where missing.
    groups : ndarray, (n_spectra,)
        Each spectrum's star.
    is_subsample : bool
        Whether the input has more spectra than these.
    """
    if len(names) > 1 and len(values) > 1 and (values == values[0]).all():
        groups = np.zeros(len(values))  # Equal in every label, they are one star.
    for name, column in zip(names, values.T, strict=True):
        valid = np.isfinite(column)
        if (star_count := len(np.unique(groups[valid]))) < MIN_STAR_COUNT:
            raise _build_count_error(name, star_count, int(valid.sum()), is_subsample)
        if np.ptp(column[valid]) == 0:
            raise InputError(
                f"{name} is the same for all stars, {column[valid][0]:g}, so it cannot be fitted. "
                "Leave it out of names."
            )


def _build_count_error(
    name: str, star_count: int, spectrum_count: int, is_subsample: bool
) -> InputError:
    cause = f"Only {star_count} stars have a usable spectrum and a value of {name}"
    if star_count < spectrum_count:
        cause = (
            f"Too few stars: the {spectrum_count} spectra with a value of {name} are repeats of "
            f"only {star_count}, by their names, positions, labels or flux"
        )
    remedy = "Raise sample_size (--sample-size) to load more." if is_subsample else "Add stars."
    return InputError(
        f"{cause}; training needs at least {MIN_STAR_COUNT}, and more than the number of features "
        f"requested. {remedy}"
    )


def compute_baseline_error(labels: Array) -> float:
    """Return the mean absolute error of the best constant estimate, which is the median."""
    return float(np.mean(abs(labels - np.median(labels))))


def generate_training_warnings(summary: Mapping[str, Any]) -> Iterator[str]:
    """Yield warnings of rejected spectra, rejected velocities, leaks and labels without skill."""
    yield from generate_rejection_warnings(summary["left_out"], summary["left_out_examples"])
    fraction = summary["refuted_velocities"] / summary["sampled"]
    if fraction > _MAX_REJECTED_VELOCITY_FRACTION:
        yield (
            f"The lines of {fraction:.0%} of the training spectra contradict their supplied "
            "velocity, so the measured one was used. Check radial_velocity and medium, "
            "and whether the spectra are already at rest."
        )
    if (fraction := summary["ungrouped_repeat_fraction"]) > _MAX_UNGROUPED_FRACTION:
        yield (
            f"{fraction:.0%} of the training spectra have nearly the same labels as another, but "
            "differ from it by more than their noise. If they are visits of one star, the held-out "
            "errors and the reported errors are too small: name each star in a 'star' column."
        )
    for name, scores in summary["labels"].items():
        # The sampling error of the ratio of two mean errors is below 1 / sqrt(n).
        min_reduction = max(_MIN_ERROR_REDUCTION, scores["held_out_stars"] ** -0.5)
        if not scores["held_out_mae"] < (1 - min_reduction) * scores["baseline_mae"]:
            yield (
                f"The model has no skill for {name}: its held-out error is "
                f"{scores['held_out_mae']:.3g}, and predicting the median gives "
                f"{scores['baseline_mae']:.3g}. Check that each row of labels belongs to its "
                "spectrum and that the spectra are sensitive to this label, or add stars."
            )
