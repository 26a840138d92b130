"""Training: a sample in memory fits every step, and all other stars add to the regression."""

import copy
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from stellarlsu.core.features import Features
from stellarlsu.core.progress import open_progress_bar
from stellarlsu.errors import InputError
from stellarlsu.io.chunks import Chunk
from stellarlsu.numerics import Array
from stellarlsu.pipeline.fitted import FittedPipeline
from stellarlsu.pipeline.preprocessing import Preprocessor
from stellarlsu.pipeline.raw_estimates import Regression
from stellarlsu.pipeline.records import take_rows
from stellarlsu.plugins.capabilities import is_linear_transform
from stellarlsu.spectrum_model.training.emulator import SYNTHETIC_SCATTER, compute_relative_scatter
from stellarlsu.training import statistics
from stellarlsu.training.checks import MIN_STAR_COUNT, check_stars, compute_baseline_error
from stellarlsu.training.estimators import (
    EstimatorFit,
    apply_transforms,
    fit_estimator,
    fit_transforms,
    measure_importance,
)
from stellarlsu.training.labeled_spectra import LabeledSpectra
from stellarlsu.training.limits import fit_flag_limits, fit_label_space
from stellarlsu.training.plans import EstimatorPlan, allows_native_blend
from stellarlsu.training.reference import PreprocessorFit
from stellarlsu.training.resampling import measure_stability, predict_held_out
from stellarlsu.training.sampling import Sampler, load_all_spectra
from stellarlsu.training.sources import resolve_synthetic
from stellarlsu.training.training_set import TrainingSet
from stellarlsu.training.uncertainty import TrainingFacts, fit_uncertainty
from stellarlsu.training.validation import cross_validate
from stellarlsu.workers import Workers

# Enough to measure each feature's importance.
_RETAINED_STAR_COUNT = 1000


@dataclass
class _SampleFit:
    """An estimator that is fitted to the sample, with what must outlive the sample's features."""

    fit: EstimatorFit
    held_out: Array
    statistics: statistics.Statistics
    retained_stars: LabeledSpectra


class TrainingResult(NamedTuple):
    """The fitted pipeline, and each label's fitted selector."""

    pipeline: FittedPipeline
    selectors: dict[str, Any]


@dataclass
class Trainer:
    """One run of training.

    Attributes
    ----------
    training_set : TrainingSet
        The label table, and the loader of the spectra.
    shared_transforms, plans
        The recipe's unfitted plugins.
    sample_size : int
        About the most stars to hold in memory.
    resample_count : int
        How often to repeat the selection, to measure its stability.
    workers : Workers
        Where chunks of the input are read and preprocessed.
    progress
        As in ``Model.fit``.
    """

    training_set: TrainingSet
    shared_transforms: list[Any]
    plans: list[EstimatorPlan]
    sample_size: int
    resample_count: int
    workers: Workers
    progress: bool | None

    def __post_init__(self) -> None:
        if not self.sample_size >= MIN_STAR_COUNT:
            raise InputError(
                f"sample_size is {self.sample_size}. Make it {MIN_STAR_COUNT} or more."
            )
        # A linear transform's features are weights times the flux, so it cannot read sigma.
        transforms = (transform for plan in self.plans for transform in plan.transforms)
        self.training_set.keeps_sigma = not all(map(is_linear_transform, transforms))

    def train(
        self, chunks: list[Chunk], validation: tuple[TrainingSet, list[Chunk]] | None
    ) -> TrainingResult:
        """Fit every step to the labeled stars of ``chunks``."""
        table, sampler = self.training_set.table, Sampler(self.training_set, chunks, self.workers)
        reference, sample, fits = self._fit_sample(sampler, len(chunks), validation)
        self.training_set.sources = resolve_synthetic(
            self.training_set.sources, reference.preprocessor.spectrum_model, sample.labels
        )
        spectrum_counts = np.bincount(sample.table_rows, minlength=len(table))
        if sampler.remaining_chunks:
            self._add_remaining_stars(sampler, reference.preprocessor, fits, spectrum_counts)
        for each in fits:
            measure_importance(each.fit.estimator, each.retained_stars)
        estimators = [each.fit.estimator for each in fits]
        regression = Regression(list(table.names), estimators, reference.preprocessor)
        held_out = regression.merge_columns([each.held_out for each in fits])
        del fits
        pipeline, truth, estimates = self._fit_errors(
            reference, regression, sample, held_out, spectrum_counts
        )
        pipeline.summary = self._summarize(truth, estimates, spectrum_counts, sampler, reference)
        selectors = {
            name: selector
            for plan in self.plans
            for name, selector in zip(plan.labels, plan.selectors, strict=True)
        }
        return TrainingResult(pipeline, selectors)

    def _fit_sample(
        self, sampler: Sampler, chunk_count: int, validation: tuple[TrainingSet, list[Chunk]] | None
    ) -> tuple[PreprocessorFit, LabeledSpectra, list[_SampleFit]]:
        """Draw the sample and fit each plan to it. The sample is returned without its spectra."""
        table = self.training_set.table
        reference, sample = sampler.draw_sample(
            self.shared_transforms, self.sample_size, self.progress
        )
        remaining_count, total_star_count = len(sampler.remaining_chunks), None
        check_stars(
            table.names, table.values[sample.table_rows], sample.groups, remaining_count > 0
        )
        if remaining_count:
            total_star_count = len(sample) * chunk_count // (chunk_count - remaining_count)
        validation_stars = None
        if validation is not None:
            validation_stars = load_all_spectra(*validation, reference.preprocessor, self.workers)
        fits = []
        # Features are as large as the spectra, so only one plan's exist at a time.
        with open_progress_bar("Fitting", len(self.plans), self.progress) as advance:
            for plan in self.plans:
                mean_features, stars = fit_transforms(plan, sample)
                if plan is self.plans[-1]:
                    sample = copy.replace(sample, batch=None)
                fits.append(
                    self._fit_plan(plan, mean_features, stars, validation_stars, total_star_count)
                )
                del stars
                advance(1)
        return reference, sample, fits

    def _fit_plan(
        self,
        plan: EstimatorPlan,
        mean_features: Features,
        stars: LabeledSpectra,
        validation: LabeledSpectra | None,
        total_star_count: int | None,
    ) -> _SampleFit:
        """Fit one plan. ``total_star_count`` is an estimate; None if all are sampled."""
        if validation is not None:
            validation = apply_transforms(plan.transforms, validation)
        unfitted = copy.deepcopy(plan)
        fit = fit_estimator(plan, mean_features, stars, validation)
        if total_star_count is not None:
            statistics.check_feature_memory(fit.estimator, stars, total_star_count)
        held_out, fit.held_out = predict_held_out(fit, unfitted, stars, validation), None
        if self.resample_count:
            fit.estimator.stability = measure_stability(
                fit.estimator, unfitted, stars, self.resample_count
            )
        sums = [] if total_star_count is None else statistics.compute_statistics(fit, stars)
        retained = np.arange(len(stars)) % (1 + len(stars) // _RETAINED_STAR_COUNT) == 0
        return _SampleFit(fit, held_out, sums, stars.select(retained))

    def _add_remaining_stars(
        self,
        sampler: Sampler,
        preprocessor: Preprocessor,
        fits: list[_SampleFit],
        spectrum_counts: Array,
    ) -> None:
        """Refit the regressors to all stars, and count each table row's spectra in place."""
        chunks = sampler.remaining_chunks
        results = statistics.map_statistics(
            self.training_set, preprocessor, [each.fit for each in fits], chunks, self.workers
        )
        with open_progress_bar("Adding the other stars", len(chunks), self.progress) as advance:
            for result in results:
                for each, addend in zip(fits, result.statistics, strict=True):
                    each.statistics = statistics.add_statistics(each.statistics, addend)
                np.add.at(spectrum_counts, result.table_rows, 1)
                sampler.rejections.merge(result.rejections)
                advance(result.chunk_count)
        for each in fits:
            statistics.refit_regressor(each.fit, each.statistics)

    def _fit_errors(
        self,
        reference: PreprocessorFit,
        regression: Regression,
        sample: LabeledSpectra,
        held_out: Array,
        spectrum_counts: Array,
    ) -> tuple[FittedPipeline, Array, Array]:
        """Fit the errors and flag limits; also return held-out stars' labels and estimates."""
        all_labels = self.training_set.labels[spectrum_counts > 0]
        space = fit_label_space(sample.labels, held_out, all_labels)
        # A reference star that failed in preprocessing is not in the sample.
        _, reference_rows, sample_rows = np.intersect1d(
            reference.used_indices, sample.reference_index, return_indices=True
        )
        reference_estimates = np.full(reference.stars.labels.shape, np.nan)
        reference_groups = np.full(len(reference.stars.labels), "", sample.groups.dtype)
        reference_estimates[reference_rows] = held_out[sample_rows]
        reference_groups[reference_rows] = sample.groups[sample_rows]
        model = reference.preprocessor.spectrum_model
        if is_synthetic := bool(self.training_set.sources.is_synthetic[0]):
            # Models do not rotate, so any other line width marks a real star. And their errors
            # of physics would pass for a second source.
            model.settings = model.without_secondary_search().settings
            restoration = model.settings.restoration._replace(lsf_mismatch_weight=1.0)
            model.settings = copy.replace(model.settings, restoration=restoration)
        tested = cross_validate(reference, regression, reference_estimates, reference_groups)
        facts = TrainingFacts(
            label_names=regression.label_names,
            blends_native=all(map(allows_native_blend, self.plans)),
            is_synthetic=is_synthetic,
            star_count=len(np.unique(sample.groups)),
            labels=sample.labels,
            systematic_errors=self.training_set.systematic_errors[sample.table_rows],
        )
        uncertainty = fit_uncertainty(tested.raw, tested.labels, space, facts)
        # Such uniform spectra have not shown the model how real stars differ from each other.
        is_uniform = is_synthetic or compute_relative_scatter(model.emulator) < SYNTHETIC_SCATTER
        limits = fit_flag_limits(tested.raw.fit.diagnostics, model.resolving_power, is_uniform)
        pipeline = FittedPipeline(
            labels=self.training_set.specs,
            preprocessor=reference.preprocessor,
            estimators=regression.estimators,
            space=space,
            uncertainty=uncertainty,
            limits=limits,
            summary={},
        )
        native = take_rows(tested, tested.is_native)
        return pipeline, native.labels, uncertainty.blend_estimates(native.raw, space)

    def _summarize(
        self,
        truth: Array,
        estimates: Array,
        spectrum_counts: Array,
        sampler: Sampler,
        reference: PreprocessorFit,
    ) -> dict[str, Any]:
        """Return `Model.summary`, given the labels and estimates of the held-out stars."""
        table, rejections, per_label = self.training_set.table, sampler.rejections, {}
        sources = self.training_set.sources
        for index, label in enumerate(self.training_set.specs):
            tested = np.isfinite(estimates[:, index] + truth[:, index])
            expected = label.from_fitted_scale(truth[tested, index])
            predicted = label.from_fitted_scale(estimates[tested, index])
            valid = np.isfinite(self.training_set.labels[:, index])
            rows = valid & (spectrum_counts > 0)
            used_values = table.values[rows, index]
            if len(sources.names) > 1:
                used_values = label.from_fitted_scale(self.training_set.labels[rows, index])
            per_label[label.name] = {
                "stars": int(spectrum_counts[valid].sum()),
                "missing": int(spectrum_counts[~valid].sum()) + rejections.counts["unlabelled"],
                "min": float(used_values.min()),
                "max": float(used_values.max()),
                "held_out_mae": float(np.mean(abs(predicted - expected))),
                "held_out_stars": len(expected),
                "baseline_mae": compute_baseline_error(expected),
            }
        # Rows that share only a star's name are repeat observations, unless spectra join by it.
        joins_by_key = table.keys.keys() - {"star"} or rejections.counts["unmatched"]
        merged, conflicting, examples = table.duplicates if joins_by_key else (0, 0, ())
        return {
            "stars": int(spectrum_counts.sum()),
            "sampled": len(reference.used_indices),
            "refuted_velocities": reference.rejected_velocity_count,
            "synthetic": bool(sources.is_synthetic[0]),
            "sources": {
                name: {
                    "stars": int(spectrum_counts[sources.row_source == index].sum()),
                    "synthetic": bool(sources.is_synthetic[index]),
                    "offsets": dict(
                        zip(table.names, reference.pooled.offsets[index].tolist(), strict=True)
                    ),
                }
                for index, name in enumerate(sources.names)
                if len(sources.names) > 1
            },
            "ungrouped_repeat_fraction": sampler.ungrouped_fraction,
            "repeats": sampler.repeat_count,
            "labels": per_label,
            "left_out": dict(rejections.counts),
            "left_out_examples": rejections.examples,
            "duplicate_rows": {
                "merged": merged,
                "conflicting": conflicting,
                "examples": list(examples),
            },
            "unused_rows": int((spectrum_counts == 0).sum()),
        }
