"""The second pass of training: stars beyond the sample enter as sufficient statistics."""

from collections.abc import Iterator
from functools import partial
from itertools import batched
from typing import Any, NamedTuple

import numpy as np

from stellarlsu.errors import InputError
from stellarlsu.io.chunks import Chunk
from stellarlsu.numerics import Array
from stellarlsu.pipeline.estimator import LabelEstimator
from stellarlsu.pipeline.preprocessing import Preprocessor
from stellarlsu.pipeline.records import concatenate_rows
from stellarlsu.plugins.capabilities import pop_held_out
from stellarlsu.training.estimators import EstimatorFit, apply_transforms
from stellarlsu.training.labeled_spectra import LabeledSpectra, concatenate_spectra
from stellarlsu.training.rejections import Rejections
from stellarlsu.training.training_set import TrainingSet
from stellarlsu.workers import Workers

type Statistics = list[Any]
"""One regressor's sufficient statistics: objects with ``+``, or None. Empty for no stars."""

# The statistics of few stars are as large as those of many, and as slow to send and to add.
_CHUNKS_PER_TASK = 8
# About the memory of the default sample itself.
MAX_FEATURE_BYTES = 2**29


class TaskStatistics(NamedTuple):
    """The result of one task: each estimator's statistics, and which spectra they cover."""

    chunk_count: int
    statistics: list[Statistics]
    table_rows: Array
    rejections: Rejections


def compute_statistics(fit: EstimatorFit, stars: LabeledSpectra) -> Statistics:
    """Return the statistics of some stars; for a regressor without ``tally``, their features."""
    if not stars.has_any_label(fit.estimator.labels).any():
        return []
    reduced = fit.reduce_features(stars)
    if fit.estimator.capabilities.chunked:
        return fit.call_regressor(fit.estimator.regressor.tally, reduced)
    return [[reduced]]


def add_statistics(total: Statistics, addend: Statistics) -> Statistics:
    """Return the sum of the statistics of two sets of stars."""
    if not (total and addend):
        return total or addend
    return [
        right if left is None else left if right is None else left + right
        for left, right in zip(total, addend, strict=True)
    ]


def check_feature_memory(estimator: LabelEstimator, stars: LabeledSpectra, star_count: int) -> None:
    """Raise an `InputError` if ``star_count`` stars' features must be kept, and are too large."""
    inputs = stars.X[0, estimator.input_columns]
    if not estimator.capabilities.chunked and star_count * inputs.nbytes > MAX_FEATURE_BYTES:
        raise InputError(
            f"{type(estimator.regressor).__name__} cannot learn from sums, and its {len(inputs)} "
            f"features of about {star_count:,} stars take {star_count * inputs.nbytes / 2**30:.1f} "
            "GiB. Select fewer features, use a regressor with tally and refit such as 'ols', or "
            "hold all the stars in memory with a larger sample_size (--sample-size)."
        )


def refit_regressor(fit: EstimatorFit, total: Statistics) -> None:
    """Fit the regressor again, to the statistics of all the stars."""
    regressor = fit.estimator.regressor
    if fit.estimator.capabilities.chunked:
        regressor.refit(total)
    else:
        fit.call_regressor(regressor.fit, concatenate_rows(total[0]))
        pop_held_out(regressor)
    fit.estimator.clear_cache()


def map_statistics(
    training_set: TrainingSet,
    preprocessor: Preprocessor,
    fits: list[EstimatorFit],
    chunks: list[Chunk],
    workers: Workers,
) -> Iterator[TaskStatistics]:
    """Yield the statistics of a few chunks at a time, in order."""
    return workers.map(
        partial(_run_task, training_set, preprocessor, fits),
        batched(chunks, _CHUNKS_PER_TASK, strict=False),
        lambda task: sum(map(Chunk.count_files, task)),
    )


def _run_task(
    training_set: TrainingSet,
    preprocessor: Preprocessor,
    fits: list[EstimatorFit],
    chunks: tuple[Chunk, ...],
) -> TaskStatistics:
    loaded, rejections = training_set.load_preprocessed(preprocessor, *chunks)
    if not loaded:
        return TaskStatistics(len(chunks), [[] for _ in fits], np.zeros(0, int), rejections)
    stars = concatenate_spectra(loaded)
    del loaded
    statistics = [
        compute_statistics(fit, apply_transforms(fit.estimator.transforms, stars)) for fit in fits
    ]
    return TaskStatistics(len(chunks), statistics, stars.table_rows, rejections)
