"""One calibration, from labeled spectra to a new pipeline."""

from copy import deepcopy, replace
from typing import NamedTuple

import numpy as np

from stellarlsu.calibration.errors import compute_median_resolving_power, widen_limits
from stellarlsu.calibration.fitting import fit_correction
from stellarlsu.calibration.instrument import InstrumentResiduals, fit_instrument
from stellarlsu.calibration.labels import find_within_range
from stellarlsu.calibration.report import count_stars, summarize_calibration
from stellarlsu.calibration.sample import CalibrationSample, measure_sample
from stellarlsu.errors import InputError
from stellarlsu.io.chunks import Chunk
from stellarlsu.numerics import Array
from stellarlsu.pipeline.correction import Correction
from stellarlsu.pipeline.fitted import FittedPipeline
from stellarlsu.pipeline.records import take_rows
from stellarlsu.spectrum_model.model import SpectrumModel
from stellarlsu.training.labeled_spectra import LabeledSpectra
from stellarlsu.training.rejections import Rejections, describe_rejection
from stellarlsu.training.training_set import TrainingSet
from stellarlsu.workers import Workers

# With fewer, the cross-validated error cannot tell a correction from chance.
_MIN_STAR_COUNT = 10
# A cross-validated error changes by about this fraction when the same stars are fitted again.
_ERROR_TOLERANCE = 0.05
# Spectra fit significantly better if a diagnostic's median falls by this fraction of its limit.
_MIN_DIAGNOSTIC_REDUCTION = 0.2
# About 2% of stars show a second source. If this many do, the instrument imitates one.
_MAX_COMPOSITE_FRACTION = 0.15


class _Candidate(NamedTuple):
    """A pipeline, its estimates and their correction, and each label's cross-validated error."""

    pipeline: FittedPipeline
    sample: CalibrationSample
    correction: Correction
    error: Array
    median_diagnostics: Array


def calibrate_pipeline(
    pipeline: FittedPipeline,
    calibration_set: TrainingSet,
    chunks: list[Chunk],
    workers: Workers,
    progress: bool | None,
) -> FittedPipeline:
    """Return a calibrated copy of a pipeline, with an instrument model if that does no harm."""
    arguments = calibration_set, chunks, workers, progress
    measured, residuals, rejections = measure_sample(pipeline, *arguments)
    if measured.raw.fit.secondary.is_detected.mean() > _MAX_COMPOSITE_FRACTION:
        model = pipeline.preprocessor.spectrum_model.without_secondary_search()
        pipeline = _replace_spectrum_model(pipeline, model)
        measured, residuals, rejections = measure_sample(pipeline, *arguments)
    stars = _prepare_stars(pipeline, calibration_set, measured.stars, rejections)
    selected = plain = _fit_candidate(pipeline, replace(measured, stars=stars))
    error_before = _compute_mean_errors(pipeline, plain.sample, plain.sample.estimates)
    adapted = _add_instrument(pipeline, residuals)
    measured = measure_sample(adapted, *arguments)[0]
    if np.array_equal(measured.stars.table_rows, stars.table_rows):
        candidate = _fit_candidate(adapted, replace(measured, stars=stars))
        selected = candidate if _accepts_instrument(candidate, plain, error_before) else plain
    fit, is_supplied = selected.sample.raw.fit, np.isfinite(calibration_set.labels).any(axis=0)
    summary = summarize_calibration(
        plain.sample, is_supplied, rejections, error_before, selected.error
    )
    summary["resolving_power"] = compute_median_resolving_power(fit)
    summary["instrument"] = selected is not plain
    return replace(
        selected.pipeline,
        limits=widen_limits(pipeline.limits, fit),
        corrections=[*pipeline.corrections, selected.correction],
        summary=deepcopy(pipeline.summary) | {"calibration": summary},
    )


def _prepare_stars(
    pipeline: FittedPipeline,
    calibration_set: TrainingSet,
    stars: LabeledSpectra,
    rejections: Rejections,
) -> LabeledSpectra:
    """Merge repeats, and set to NaN the labels that are out of range or have too few stars."""
    inside = find_within_range(pipeline, stars.labels)
    rejections.record("outside", stars.groups[~inside].tolist())
    if len(stars) >= _MIN_STAR_COUNT:
        stars = calibration_set.merge_repeats(stars)
    labels = np.where(inside[:, None], stars.labels, np.nan)
    counts = count_stars(labels, stars.groups)
    if counts.max() < _MIN_STAR_COUNT:
        raise _build_count_error(counts.max(), np.isfinite(labels).sum(axis=0).max(), rejections)
    labels[:, counts < _MIN_STAR_COUNT] = np.nan
    return replace(stars, labels=labels, batch=None)


def _build_count_error(star_count: int, spectrum_count: int, rejections: Rejections) -> InputError:
    has_repeats = spectrum_count > star_count
    repeats = f" (in {spectrum_count} spectra, some of them repeats)" if has_repeats else ""
    rejected = "".join(
        f" Of the spectra, {describe_rejection(cause, count)}, "
        f"such as {rejections.examples[cause][0]}"
        for cause, count in rejections.counts.items()
    )
    return InputError(
        f"Only {star_count} stars{repeats} have a usable spectrum and the same label; calibration "
        f"needs at least {_MIN_STAR_COUNT}. Add stars.{rejected}"
    )


def _add_instrument(pipeline: FittedPipeline, residuals: InstrumentResiduals) -> FittedPipeline:
    model = pipeline.preprocessor.spectrum_model
    model = replace(model, instrument_correction=fit_instrument(model, residuals))
    return _replace_spectrum_model(pipeline, model)


def _replace_spectrum_model(pipeline: FittedPipeline, model: SpectrumModel) -> FittedPipeline:
    return replace(pipeline, preprocessor=replace(pipeline.preprocessor, spectrum_model=model))


def _fit_candidate(pipeline: FittedPipeline, measured: CalibrationSample) -> _Candidate:
    sample = take_rows(measured, measured.stars.has_any_label(pipeline.label_names))
    correction, held_out = fit_correction(pipeline, sample)
    error = _compute_mean_errors(pipeline, sample, held_out)
    median_diagnostics = np.median(measured.raw.fit.diagnostics, axis=1)
    return _Candidate(pipeline, sample, correction, error, median_diagnostics)


def _accepts_instrument(adapted: _Candidate, plain: _Candidate, error_before: Array) -> bool:
    """Return whether to keep the instrument model, which must not make the labels worse."""
    min_reduction = _MIN_DIAGNOSTIC_REDUCTION * np.array(plain.pipeline.limits.diagnostics)
    fits_better = (plain.median_diagnostics - adapted.median_diagnostics > min_reduction).any()
    if (adapted.error > error_before * (1 + _ERROR_TOLERANCE * fits_better)).any():
        return False
    # Without it, the flags' limits would have to widen, and would miss peculiar stars.
    max_ratio = 1 + _ERROR_TOLERANCE * (3 if fits_better else 1)
    return bool(np.nanmean(adapted.error / (plain.error + 1e-300)) < max_ratio)


def _compute_mean_errors(
    pipeline: FittedPipeline, sample: CalibrationSample, estimates: Array
) -> Array:
    """Return each label's mean absolute error over stars, in its unit; NaN if no star has it."""
    errors = np.full(len(pipeline.labels), np.nan)
    for index, rows in sample.list_labeled_rows():
        convert = pipeline.labels[index].from_fitted_scale
        error = abs(convert(estimates[rows, index]) - convert(sample.stars.labels[rows, index]))
        errors[index] = np.average(error, weights=take_rows(sample, rows).repeat_weight)
    return errors
