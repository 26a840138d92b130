"""The calibration stars, with a model's uncorrected estimates of them."""

from copy import replace
from dataclasses import dataclass
from functools import partial

import numpy as np

from stellarlsu.calibration.instrument import InstrumentResiduals
from stellarlsu.core.failures import FailureCode
from stellarlsu.core.progress import open_progress_bar
from stellarlsu.io.chunks import Chunk
from stellarlsu.numerics import Array
from stellarlsu.pipeline.correction import Covariates
from stellarlsu.pipeline.covariance import get_variances
from stellarlsu.pipeline.fitted import FittedPipeline
from stellarlsu.pipeline.raw_estimates import RawEstimates
from stellarlsu.pipeline.records import concatenate_rows, take_rows
from stellarlsu.training.labeled_spectra import LabeledSpectra, concatenate_spectra
from stellarlsu.training.rejections import Rejections
from stellarlsu.training.training_set import TrainingSet
from stellarlsu.workers import Workers


@dataclass(frozen=True)
class CalibrationSample:
    """Labeled spectra with their estimates, on the fitted scale.

    Attributes
    ----------
    stars : LabeledSpectra
        A label is NaN where it is unknown, or is not to be calibrated.
    raw : RawEstimates
        Before the blend.
    estimates : ndarray, (n_spectra, n_labels)
        The model's, without the new correction.
    covariance : ndarray, (n_spectra, n_labels, n_labels)
        Of those estimates.
    systematic_fraction : ndarray, (n_spectra, n_labels)
        Of their variances.
    scale_errors : ndarray, (n_spectra, n_labels)
        The systematic errors of the stars' labels; NaN where unknown.
    """

    stars: LabeledSpectra
    raw: RawEstimates
    estimates: Array
    covariance: Array
    systematic_fraction: Array
    scale_errors: Array

    @property
    def covariates(self) -> Covariates:
        """What a correction depends on, beside the estimates."""
        return Covariates.from_raw_estimates(self.raw)

    @property
    def variance(self) -> Array:
        """Of the estimates, shape (n_spectra, n_labels)."""
        return get_variances(self.covariance)

    @property
    def residuals(self) -> Array:
        """The labels minus the estimates."""
        return self.stars.labels - self.estimates

    @property
    def filled_labels(self) -> Array:
        """The stars' labels, with the estimate for each that is unknown."""
        return np.where(np.isnan(self.stars.labels), self.estimates, self.stars.labels)

    @property
    def repeat_weight(self) -> Array:
        """One over the number of spectra of each spectrum's star."""
        _, inverse, counts = np.unique(self.stars.groups, return_inverse=True, return_counts=True)
        return 1 / counts[inverse]

    def list_labeled_rows(self) -> list[tuple[int, Array]]:
        """Return the index of each label that any star has, with a mask of those spectra."""
        masks = enumerate(np.isfinite(self.stars.labels).T)
        return [(index, mask) for index, mask in masks if mask.any()]


def measure_sample(
    pipeline: FittedPipeline,
    calibration_set: TrainingSet,
    chunks: list[Chunk],
    workers: Workers,
    progress: bool | None,
) -> tuple[CalibrationSample, InstrumentResiduals, Rejections]:
    """Estimate every labeled spectrum, and count those that cannot be used."""
    measured, rejections = [], Rejections()
    measure = partial(_measure_chunk, pipeline, calibration_set)
    with open_progress_bar("Fitting the calibration stars", len(chunks), progress) as advance:
        for chunk_results, chunk_rejections in workers.map(measure, chunks, Chunk.count_files):
            measured += chunk_results
            rejections.merge(chunk_rejections)
            advance(1)
    if not measured:
        raise calibration_set.build_empty_error(rejections)
    samples, residuals = zip(*measured, strict=True)
    stars = concatenate_spectra(sample.stars for sample in samples)
    return replace(concatenate_rows(samples), stars=stars), concatenate_rows(residuals), rejections


def _measure_chunk(
    pipeline: FittedPipeline, calibration_set: TrainingSet, chunk: Chunk
) -> tuple[list[tuple[CalibrationSample, InstrumentResiduals]], Rejections]:
    results, rejections = [], Rejections()
    for batch in calibration_set.load_labeled(chunk, rejections):
        spectra = pipeline.preprocessor.apply(
            batch, calibration_set.loader.options.exclude, pipeline.labels
        )
        raw = pipeline.regression.predict(spectra)
        estimates = pipeline.compute_estimates(spectra, raw)
        values, covariance = estimates.values, estimates.covariance
        spectra.failures.record(
            ~np.isfinite(values + covariance.sum(axis=1)).all(axis=1) & ~spectra.failures.mask,
            FailureCode.UNPHYSICAL_ESTIMATE,
            "The estimate or its covariance is not finite.",
        )
        stars, usable = calibration_set.attach_labels(spectra, rejections), ~spectra.failures.mask
        if usable.any():
            sample = CalibrationSample(
                stars,
                take_rows(raw, usable),
                values[usable],
                covariance[usable],
                estimates.systematic_fraction[usable],
                calibration_set.systematic_errors[stars.table_rows],
            )
            results.append((sample, InstrumentResiduals.from_fit(spectra.fit, usable)))
    return results, rejections
