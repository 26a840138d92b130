"""Refitting on subsets of the training stars: for out-of-sample residuals, and for stability."""

import copy

import numpy as np

from stellarlsu.errors import InputError
from stellarlsu.numerics import Array
from stellarlsu.numerics.folds import FOLD_COUNT, LARGE_SAMPLE_SIZE, assign_folds
from stellarlsu.numerics.splits import select_holdout, shuffle_groups
from stellarlsu.numerics.threads import thread_map
from stellarlsu.pipeline.estimator import LabelEstimator
from stellarlsu.training.estimators import EstimatorFit, fit_estimator, measure_importance
from stellarlsu.training.labeled_spectra import LabeledSpectra
from stellarlsu.training.plans import EstimatorPlan

# The 68th percentile of this many residuals is good to about 5%.
_MIN_HELD_OUT_STARS = 400
# Subsets must differ enough to change a selection, and be large enough to resemble the sample.
_RESAMPLE_FRACTION = 0.7


def predict_held_out(
    fit: EstimatorFit,
    unfitted: EstimatorPlan,
    stars: LabeledSpectra,
    validation: LabeledSpectra | None = None,
) -> Array:
    """Estimate training stars by selections and fits without them; NaN for stars not held out.

    The regressor's own estimates are used if they are unbiased. Otherwise folds are held out in
    turn: all of them for a small sample, and else until enough stars have an estimate.
    """
    if fit.held_out is not None:
        return fit.held_out
    group_index = shuffle_groups(len(stars), stars.groups, np.random.default_rng(0))
    if (star_count := group_index.max() + 1) < FOLD_COUNT:
        raise InputError(
            f"The spectra are of only {star_count} different stars, and cross-validation needs "
            f"{FOLD_COUNT}. Check the star column."
        )

    def predict_fold(fold: Array) -> Array:
        plan, mean_features = copy.deepcopy(unfitted), fit.estimator.mean_features
        try:
            fold_fit = fit_estimator(plan, mean_features, stars.select(~fold), validation)
        except InputError as error:
            raise InputError(
                f"{error} (One star in {FOLD_COUNT} is held out to calibrate the errors.)"
            ) from error
        return fold_fit.estimator.predict_from_features(stars.X[fold], stars.noise[fold])

    labels, is_large = stars.get_labels(unfitted.labels), star_count > LARGE_SAMPLE_SIZE
    folds = assign_folds(labels, group_index)
    if is_large:
        counts = np.cumsum([np.isfinite(labels[fold]).sum(axis=0) for fold in folds], axis=0)
        folds = folds[: 1 + (counts.min(axis=1) < _MIN_HELD_OUT_STARS).sum()]
    estimates = np.full(labels.shape, np.nan)
    # A fit to few spectra cannot use several cores, so those fits run concurrently. Each copies its
    # features, so the test counts spectra and not stars.
    map_folds = map if len(stars) > LARGE_SAMPLE_SIZE else thread_map
    for fold, fold_estimates in zip(folds, map_folds(predict_fold, folds), strict=True):
        estimates[fold] = fold_estimates
    return estimates


def measure_stability(
    estimator: LabelEstimator, unfitted: EstimatorPlan, stars: LabeledSpectra, resample_count: int
) -> Array:
    """Return the fraction of refits on random subsets of the stars that use each feature."""
    rng, counts = np.random.default_rng(0), np.zeros(estimator.support.shape, np.float32)
    for _ in range(resample_count):
        subset = stars.select(select_holdout(len(stars), _RESAMPLE_FRACTION, stars.groups, rng))
        refitted = fit_estimator(copy.deepcopy(unfitted), estimator.mean_features, subset).estimator
        measure_importance(refitted, subset)
        counts += refitted.active_mask
    return counts / resample_count
