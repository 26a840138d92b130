"""Fitting a correction, and cross-validating it."""

from copy import replace

import numpy as np

from stellarlsu.calibration.errors import (
    compute_missing_variance,
    create_identity_variance,
    fit_corrected_variance,
    fit_correlation,
)
from stellarlsu.calibration.regression import Penalty, fit_weights, group_functions
from stellarlsu.calibration.sample import CalibrationSample
from stellarlsu.calibration.transport import displace_stars
from stellarlsu.numerics import Array
from stellarlsu.numerics.clustering import sample_farthest_points
from stellarlsu.numerics.splits import shuffle_groups
from stellarlsu.pipeline.correction import (
    Correction,
    CorrectionBasis,
    Covariates,
    compute_corrected_variance_terms,
)
from stellarlsu.pipeline.covariance import compute_correlation
from stellarlsu.pipeline.fitted import FittedPipeline
from stellarlsu.pipeline.records import take_rows
from stellarlsu.pipeline.variance import Variances
from stellarlsu.training.variance import fit_scale_errors

_FOLD_COUNT = 8
# With many stars any cross-validated gain is accepted. With few, gains by chance are common: the
# gain must exceed (_SMALL_SAMPLE_SIZE / n_stars - _SIGNIFICANCE_OFFSET) standard errors, which is
# 1.5 for ten stars. With one standard error more, the correction applies in full.
_SMALL_SAMPLE_SIZE, _SIGNIFICANCE_OFFSET = 30.0, 1.5
# Later components are mostly noise, and a few dozen stars cannot constrain them.
_SCORE_COUNT = 32
# Enough to cover three labels to half a length scale, and to resolve a correction as finely.
_MAX_ANCHORS, _MAX_KERNELS = 300, 100
# In standard deviations of the training labels, however similar the calibration stars are.
_MIN_LENGTH_SCALE = 0.75
# But spectra change qualitatively with Teff. In dex, this is about a third of a spectral class.
_MAX_LENGTH_SCALES = frozendict(teff=0.035)
# Stars of one S/N would otherwise extrapolate steeply in its logarithm.
_MIN_LOG_SNR_SCALE = 0.3
# Below this quantile of their S/N, too few stars measure the errors.
_REFERENCE_SNR_QUANTILE = 0.1


def fit_correction(pipeline: FittedPipeline, sample: CalibrationSample) -> tuple[Correction, Array]:
    """Return the correction, and each spectrum's estimates from a fit without its star."""
    basis, weights = _fit_shift(pipeline, sample)
    shift, distance = _cross_validate_shift(pipeline, sample)
    residuals, repeat_weight = sample.residuals, sample.repeat_weight
    label_count, standardized = len(pipeline.labels), basis.standardize(sample.estimates)
    snr, systematic = sample.raw.fit.snr, sample.systematic_fraction * sample.variance
    reference_snr = max(float(np.nanquantile(snr, _REFERENCE_SNR_QUANTILE)), 1.0)
    terms = compute_corrected_variance_terms(
        Variances(sample.variance - systematic, systematic), distance, snr / reference_snr
    )
    models, variance = [create_identity_variance(label_count)] * label_count, sample.variance.copy()
    missing_variance, offset_variance = np.zeros((2, label_count))
    for index, rows in sample.list_labeled_rows():
        residual, weight = residuals[rows, index], repeat_weight[rows]
        shrinkage = _compute_shrinkage(residual, shift[rows, index], sample.stars.groups[rows])
        weights[:, index] *= shrinkage
        shift[:, index] *= shrinkage
        missing_variance[index] = compute_missing_variance(residual, variance[rows, index], weight)
        models[index] = fit_corrected_variance(
            standardized[rows], terms[index, rows], residual - shift[rows, index], weight
        )
        variance[:, index] = models[index].compute_contributions(standardized, terms[index]).sum(1)
        offset_variance[index] = 1 / (weight / variance[rows, index]).sum()
    # The error of a label that is not calibrated says nothing of its estimates.
    supplied = np.where(np.isfinite(residuals), sample.scale_errors, np.nan)
    scale_errors = fit_scale_errors(standardized, supplied)
    scale_errors = replace(scale_errors, errors=np.sqrt(scale_errors.errors**2 + offset_variance))
    prior = compute_correlation(sample.covariance).mean(axis=0)
    correlation = fit_correlation((residuals - shift) / np.sqrt(variance), prior, repeat_weight)
    correction = Correction(
        basis, weights, models, reference_snr, scale_errors, missing_variance, *correlation
    )
    return correction, sample.estimates + shift


def _fit_shift(
    pipeline: FittedPipeline, sample: CalibrationSample
) -> tuple[CorrectionBasis, Array]:
    stars = sample.stars
    basis = _fit_basis(pipeline, take_rows(sample, np.unique(stars.groups, return_index=True)[1]))
    design = basis.build_design(sample.estimates, sample.covariates)
    weights = np.zeros((design.shape[1], len(pipeline.labels)))
    # The uncorrected errors rank the stars, but a new instrument adds about the same to all.
    precision = np.sqrt(np.median(sample.variance, axis=0) / sample.variance)
    precision *= 1 if stars.weights is None else stars.weights
    precision *= sample.repeat_weight[:, None]
    # Against the true labels, which carry none of the estimates' noise, a trend is unbiased.
    label_design = basis.build_label_design(sample.filled_labels)
    bias_weights = np.zeros((label_design.shape[1], len(pipeline.labels)))
    for index, rows in sample.list_labeled_rows():
        groups = group_functions(basis, index).truncate(len(bias_weights))
        bias_weights[:, index] = fit_weights(
            label_design[rows], groups, sample.residuals[rows, index], precision[rows, index]
        )
    changes = displace_stars(pipeline, sample, basis, bias_weights)
    for index, rows in sample.list_labeled_rows():
        groups, residual = group_functions(basis, index), sample.residuals[rows, index]
        scale = np.sqrt(precision[rows, index])
        penalty = Penalty(
            (changes.design[:, rows] * scale[:, None]).reshape(-1, len(weights)),
            (changes.residuals[:, rows, index] * scale).ravel(),
        )
        weights[:, index] = fit_weights(
            design[rows], groups, residual, precision[rows, index], penalty
        )
    return basis, weights


def _fit_basis(pipeline: FittedPipeline, sample: CalibrationSample) -> CorrectionBasis:
    """Describe the calibration stars, given one spectrum of each."""
    estimates, covariates = sample.estimates, sample.covariates.truncate_scores(_SCORE_COUNT)
    caps = [_MAX_LENGTH_SCALES.get(name, np.inf) for name in pipeline.label_names]
    bounds = np.minimum(np.outer([_MIN_LENGTH_SCALE, 1], pipeline.space.scale), caps)
    center, length_scales = (
        np.median(estimates, axis=0),
        np.clip(_estimate_scale(estimates), *bounds),
    )
    # With many labels, every star is far from every other.
    length_scales *= np.sqrt(max(len(length_scales) / 3, 1))
    anchor_count = min(len(estimates), _MAX_ANCHORS)
    anchors = sample_farthest_points((estimates - center) / length_scales, anchor_count)[0]
    finite = [np.nan_to_num(columns) for columns in covariates]
    mean = Covariates(*(columns.mean(axis=0, dtype=float) for columns in finite))
    scale = Covariates(*(_estimate_scale(columns) + 1e-9 for columns in finite))
    scale = scale._replace(
        log_snr=np.maximum(scale.log_snr, _MIN_LOG_SNR_SCALE),
        # Halfway to whitening: weak components count, but less than strong ones.
        scores=np.sqrt(scale.scores * scale.scores.max()),
    )
    kernel_count = min(len(anchors), _MAX_KERNELS)
    return CorrectionBasis(center, length_scales, anchors, kernel_count, mean, scale)


def _estimate_scale(columns: Array) -> Array:
    """Return robust standard deviations, from the 10th and 90th percentiles of a Gaussian."""
    low, high = np.quantile(columns, [0.1, 0.9], axis=0)
    return (high - low) / 2.563


def _cross_validate_shift(
    pipeline: FittedPipeline, sample: CalibrationSample
) -> tuple[Array, Array]:
    """Return each spectrum's shift, and its distance, from a fit to other stars alone."""
    stars = sample.stars
    fold = shuffle_groups(len(stars), stars.groups, np.random.default_rng(0)) % _FOLD_COUNT
    shift, distance = np.zeros(sample.estimates.shape), np.zeros(len(stars))
    for rows in fold == np.unique(fold)[:, None]:
        basis, weights = _fit_shift(pipeline, take_rows(sample, ~rows))
        held_out = take_rows(sample, rows)
        distance[rows] = basis.compute_distance(held_out.estimates)
        shift[rows] = basis.compute_shift(held_out.estimates, held_out.covariates, weights)
    return shift, distance


def _compute_shrinkage(residual: Array, shift: Array, groups: Array) -> float:
    """Return the factor on a correction: 0 unless it reduces the error of held-out stars."""
    star_index = np.unique(groups, return_inverse=True)[1]

    def compute_gains(factor: float) -> Array:
        gains = abs(residual) - abs(residual - factor * shift)
        return np.bincount(star_index, gains) / np.bincount(star_index)

    gains = compute_gains(1.0)
    significance = gains.mean() / (gains.std(ddof=1) / np.sqrt(len(gains)) + 1e-300)
    excess = significance - _SMALL_SAMPLE_SIZE / len(gains) + _SIGNIFICANCE_OFFSET
    factor = float(np.clip(excess, 0, 1))
    return factor if compute_gains(factor).mean() > 0 else 0.0
