"""The one path from a batch to its results, with each stage kept for the code that shows it."""

from typing import NamedTuple

from stellarlsu.core.batch import Batch
from stellarlsu.io.options import ReadOptions
from stellarlsu.pipeline.estimation import estimate_labels
from stellarlsu.pipeline.fitted import Estimates, FittedPipeline
from stellarlsu.pipeline.label_flags import flag_sparse_labels, flag_unconstrained_labels
from stellarlsu.pipeline.preprocessing import PreprocessedSpectra
from stellarlsu.pipeline.priors import StarPriors, apply_priors
from stellarlsu.pipeline.raw_estimates import RawEstimates
from stellarlsu.pipeline.reference_check import Reference, check_against_reference
from stellarlsu.pipeline.result_rows import build_results, record_priors
from stellarlsu.pipeline.results import ResultRows


class PredictionState(NamedTuple):
    """The output of each stage of a prediction, in order."""

    spectra: PreprocessedSpectra
    raw: RawEstimates
    before_priors: Estimates
    estimates: Estimates
    results: ResultRows


def predict_batch(
    pipeline: FittedPipeline, batch: Batch, options: ReadOptions, reference: Reference | None = None
) -> PredictionState:
    """Estimate observed spectra, check them against ``reference``, and apply their priors."""
    estimation = estimate_labels(pipeline, batch, options.exclude)
    spectra, raw, before_priors, _ = estimation
    is_undecided = estimation.valid_mask
    if reference is not None:
        is_undecided &= ~check_against_reference(
            pipeline, reference, batch, options.exclude, estimation
        )
    flag_sparse_labels(pipeline, estimation, is_undecided)
    estimates, priors = before_priors, StarPriors.from_batch(batch, pipeline.label_names)
    if priors is not None:
        estimates = apply_priors(pipeline, before_priors, priors)
    flag_unconstrained_labels(pipeline, estimates, spectra.summary.coverage)
    results = build_results(pipeline, batch, spectra, estimates, options.keep)
    if priors is not None:
        results = record_priors(results, priors, pipeline.label_names)
    return PredictionState(spectra, raw, before_priors, estimates, results)
