"""Raw estimates of training stars that no step saw: as observed, and through random setups."""

from typing import NamedTuple

import numpy as np

from stellarlsu.core.batch import Batch
from stellarlsu.core.rechunk import rechunk
from stellarlsu.numerics import Array
from stellarlsu.numerics.splits import shuffle_groups
from stellarlsu.numerics.threads import thread_map
from stellarlsu.pipeline.preprocessing import Preprocessor
from stellarlsu.pipeline.raw_estimates import RawEstimates, Regression
from stellarlsu.pipeline.records import concatenate_rows, take_rows
from stellarlsu.spectrum_model.instrument import measure_instrument
from stellarlsu.spectrum_model.result import FitResult
from stellarlsu.spectrum_model.training.augmentation import simulate_instruments
from stellarlsu.spectrum_model.training.instrument import (
    estimate_instrument_limits,
    remove_identity,
)
from stellarlsu.training.reference import PreprocessorFit

# Folds are held out until this many stars have been. Their 68th percentile is then good to 4%.
_FOLD_COUNT, _MIN_HELD_OUT_STARS = 5, 600
_STARS_PER_BATCH = 128


class HeldOutEstimates(NamedTuple):
    """The raw estimates of held-out spectra, their labels, and which of them are as observed."""

    raw: RawEstimates
    labels: Array
    is_native: Array


def cross_validate(
    reference: PreprocessorFit, regression: Regression, held_out: Array, groups: Array
) -> HeldOutEstimates:
    """Refit the spectrum model without each of some folds, and estimate that fold.

    ``held_out`` has the regression's out-of-sample estimates, or NaN, and ``groups`` the star, for
    each of ``reference.used_indices``. This also sets the spectrum model's nominal limits.
    """
    is_tested = reference.stars.is_independent & (np.isfinite(held_out).sum(axis=1) > 0)
    is_pooled = reference.preprocessor.spectrum_model.is_pooled
    # A small library may be the only one in its region, so all of it is needed.
    folds = _assign_folds(is_tested, groups, np.inf if is_pooled else _MIN_HELD_OUT_STARS)

    def fit_fold(fold: Array) -> tuple[Preprocessor, list[tuple[Batch, FitResult]]]:
        preprocessor = reference.refit_without(np.isin(groups, groups[fold]))
        indices = reference.used_indices[fold]
        subsets = (
            batch[np.isin(np.asarray(batch.context.sample_index), indices)]
            for batch in reference.batches
        )
        batches = rechunk(subset for subset in subsets if len(subset))
        return preprocessor, [(batch, preprocessor.fit_spectra(batch)) for batch in batches]

    fold_fits = list(thread_map(fit_fold, folds))
    nominal_limits = estimate_instrument_limits(
        concatenate_rows([measure_instrument(fit) for _, fits in fold_fits for _, fit in fits])
    )
    reference.preprocessor.spectrum_model.instrument_limits = nominal_limits

    def collect(raw: RawEstimates, rows: Array, failed: Array, native: bool) -> HeldOutEstimates:
        estimates = HeldOutEstimates(raw, reference.stars.labels[rows], np.full(len(rows), native))
        return take_rows(estimates, ~failed)

    def estimate_fold(fold_index: int) -> list[HeldOutEstimates]:
        (preprocessor, fits), rows = fold_fits[fold_index], np.flatnonzero(folds[fold_index])
        model, rng = preprocessor.spectrum_model, np.random.default_rng(fold_index)
        model.instrument_limits = nominal_limits
        native, failed = [], []
        while fits:
            spectra = preprocessor.restore_spectra(*fits.pop(0))
            native.append(regression.predict(spectra))
            failed.append(spectra.failures.mask)
        raw = concatenate_rows(native)
        # The regression was trained on these stars, and this is the bias that it gained.
        training_bias = held_out[rows] - raw.regressed
        raw = raw._replace(regressed=held_out[rows])
        results = [collect(raw, rows, np.concatenate(failed), native=True)]
        # Random setups are made on the grid, and must not bear the error of another spectrograph.
        model.instrument_limits = remove_identity(nominal_limits)
        for indices in np.array_split(np.arange(len(rows)), -(-len(rows) // _STARS_PER_BATCH)):
            resampled = take_rows(reference.resampled, rows[indices])
            spectra = preprocessor.apply(simulate_instruments(model, resampled, rng))
            raw = regression.predict(spectra)
            # An imputed spectrum keeps about half of that bias.
            bias = training_bias[indices] * (1 - raw.imputation_weight[:, None] / 2)
            raw = raw._replace(regressed=raw.regressed + bias)
            results.append(collect(raw, rows[indices], spectra.failures.mask, native=False))
        return results

    results = list(thread_map(estimate_fold, range(len(folds))))
    simulated = [estimates for fold in results for estimates in fold[1:]]
    return concatenate_rows([fold[0] for fold in results] + simulated)


def _assign_folds(eligible: Array, groups: Array, star_count: float) -> list[Array]:
    """Split the eligible stars into folds of whole groups, each at most a fifth of all stars.

    There are only as many as hold ``star_count`` stars.
    """
    rows = np.flatnonzero(eligible)
    group_index = shuffle_groups(len(rows), groups[rows], np.random.default_rng(0))
    fold_count = min(-(-_FOLD_COUNT * len(rows) // len(eligible)), group_index.max() + 1)
    folds: list[Array] = []
    while len(folds) < fold_count and sum(map(np.sum, folds)) < star_count:
        fold_rows = rows[group_index % fold_count == len(folds)]
        folds.append(np.isin(np.arange(len(eligible)), fold_rows))
    return folds
