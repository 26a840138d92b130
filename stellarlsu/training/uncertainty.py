"""Fitting the blend, the variances and the correlations to held-out stars."""

from collections.abc import Mapping
from copy import replace
from typing import NamedTuple

import numpy as np

from stellarlsu.numerics import Array
from stellarlsu.numerics.clustering import compute_squared_distances, fit_k_means
from stellarlsu.pipeline.covariance import compute_correlation
from stellarlsu.pipeline.label_space import LabelSpace
from stellarlsu.pipeline.raw_estimates import RawEstimates
from stellarlsu.pipeline.records import take_rows
from stellarlsu.pipeline.regions import Regions
from stellarlsu.pipeline.uncertainty import (
    BlendCoefficients,
    LabelUncertainty,
    MismatchError,
    Uncertainty,
    VarianceTerms,
)
from stellarlsu.pipeline.variance import VarianceModel
from stellarlsu.training.student import DEGREES_OF_FREEDOM, compute_outlier_weight
from stellarlsu.training.variance import TermPrior, fit_scale_errors, fit_variance_model

# The constant's factor is relative to the median squared residual.
_TERM_PRIORS = VarianceTerms(
    constant=TermPrior(0.3, 0.1, 0.4),
    pixel_noise=TermPrior(0.3, 0.4, 1.5),
    formal=TermPrior(0.5, 0.4, 1.5),
    disagreement=TermPrior(0.3, 0.4, 10.0),
    unblended=TermPrior(0.25, 1.0, 30.0),
    tension=TermPrior(0.2, 0.4, 10.0),
    imputation=TermPrior(0.5, 0.4, 10.0),
    veiling=TermPrior(1.0, 0.4, 30.0),
    isolation=TermPrior(0.35, 0.4, 10.0),
    secondary_mode=TermPrior(1.0),
    inconsistency=TermPrior(1.0),
    prior=TermPrior(1.0),
)
# A few dozen stars seldom include the unusual kinds with the largest errors, so the variances are
# multiplied by 1 + excess / (1 + (n_stars / count)⁴). Chosen on subsets of LAMOST training stars.
_SMALL_SAMPLE_EXCESS, _SMALL_SAMPLE_COUNT = 1.5, 55
# A region's scatter is good to about 15% with this many stars.
_STARS_PER_REGION, _MAX_REGIONS = 60, 16
# The prior precisions of the blend's global and regional coefficients.
_BLEND_PRECISION, _REGIONAL_BLEND_PRECISION = 2.0, 12.0
# The error, on the fitted scale, and the variance factor that a model of library stars needs,
# beyond random setups, to cover LAMOST's validation stars. Other labels get a fraction of their
# standard deviation that is about the same.
_INSTRUMENT_ERRORS = frozendict(teff=(0.0015, 1.8), logg=(0.015, 0.55), feh=(0.04, 0.55))
_INSTRUMENT_ERROR_FRACTION = 0.05
# What a model of Kurucz spectra needs beyond that, for the same stars.
_SYNTHETIC_ERRORS = frozendict(teff=(0.008, 3.0), logg=(0.3, 1.0), feh=(0.1, 1.5))
_SYNTHETIC_ERROR_FRACTION = 0.2
# The quantile of the held-out misfit up to which a spectrum counts as synthetic, and its minimum.
_SYNTHETIC_MISFIT_QUANTILE, _MIN_SYNTHETIC_MISFIT = 0.95, 0.1
# The global correlations count as this many stars in each region's.
_CORRELATION_PRIOR_STARS = 12.0


class TrainingFacts(NamedTuple):
    """What the recipe and the label table declare."""

    label_names: list[str]
    blends_native: bool
    is_synthetic: bool
    """Whether all the training spectra are models."""
    labels: Array
    systematic_errors: Array
    """These two have a row for each star of the sample, on the fitted scale; NaN if unknown."""
    star_count: int
    """Of the sample, with repeat observations counted once."""


def fit_uncertainty(
    raw: RawEstimates, truth: Array, space: LabelSpace, facts: TrainingFacts
) -> Uncertainty:
    """Fit the blend, the variances and the correlations to held-out stars.

    ``truth`` has shape (n_stars, n_labels), on the fitted scale, with NaN where it is unknown.
    """
    standardized, valid = space.standardize(raw.fit.labels), np.isfinite(truth + raw.regressed)
    model = _create_unfitted(raw, _fit_regions(standardized), space, facts)
    regions, imputation = model.regions, raw.imputation_weight
    design = model.build_blend_design(regions, standardized, imputation, raw.fit.isolation)
    disagreement = raw.disagreement * model.compute_blend_gate(imputation)[:, None]
    unit_factors = VarianceTerms(*np.zeros((len(_TERM_PRIORS), 1 + len(regions.centers))))
    for index, rows in enumerate(valid.T):
        target = (truth - raw.regressed)[rows, index]
        blend = _fit_blend(design[rows], disagreement[rows, index], target)
        if facts.is_synthetic:
            # Its emulator is exact, so the fit is the efficient estimator for an imputed spectrum.
            blend = blend._replace(
                imputation=float(1 - blend.regional[0] - blend.regional[1:].min())
            )
        model.labels.append(LabelUncertainty(blend, VarianceModel(regions, unit_factors)))
    estimates = model.blend_estimates(raw, space)
    estimates = np.where(np.isfinite(estimates), estimates, raw.fit.labels)
    standardized, residuals = space.standardize(estimates), estimates - truth
    errors = np.empty(truth.shape)
    relative_count = facts.star_count / _SMALL_SAMPLE_COUNT
    # Scaling the residuals scales the fitted variances, and leaves the fixed terms as they are.
    residuals *= np.sqrt(1 + _SMALL_SAMPLE_EXCESS / (1 + relative_count**4))
    for index, terms in enumerate(model.compute_variance_terms(raw, space)):
        rows = valid[:, index]
        residual, constant = residuals[rows, index], _TERM_PRIORS.constant
        constant = constant._replace(factor=constant.factor * np.median(residual**2) + 1e-300)
        priors = _TERM_PRIORS._replace(constant=constant)
        variance = fit_variance_model(regions, standardized[rows], terms[rows], residual, priors)
        model.labels[index] = replace(model.labels[index], variance=variance)
        errors[:, index] = np.sqrt(variance.compute_contributions(standardized, terms).sum(axis=1))
    if (rows := valid.all(axis=1)).sum() <= truth.shape[1]:
        return model
    normalized = (residuals / errors)[rows]
    return _fit_correlations(model, standardized[rows], take_rows(raw, rows), normalized)


def _create_unfitted(
    raw: RawEstimates, regions: Regions, space: LabelSpace, facts: TrainingFacts
) -> Uncertainty:
    """Set the errors that the residuals of held-out stars cannot show."""

    def select_errors(measured: Mapping[str, tuple[float, float]], fraction: float) -> Array:
        label_scales = zip(facts.label_names, space.scale, strict=True)
        return np.transpose([measured.get(name, (fraction * s, 1.0)) for name, s in label_scales])

    instrument = select_errors(_INSTRUMENT_ERRORS, _INSTRUMENT_ERROR_FRACTION)
    synthetic = select_errors(_SYNTHETIC_ERRORS, _SYNTHETIC_ERROR_FRACTION) * facts.is_synthetic
    misfit = raw.fit.diagnostics.misfit
    max_misfit = max(np.quantile(misfit, _SYNTHETIC_MISFIT_QUANTILE), _MIN_SYNTHETIC_MISFIT)
    mismatch = raw.fit.instrument_mismatch.mean() * (1 + np.median(misfit))
    return Uncertainty(
        labels=[],
        blends_native=facts.blends_native,
        regions=regions,
        correlations=np.tile(np.eye(len(space.scale)), (len(regions.centers), 1, 1)),
        formal_weight=0.0,
        scale_errors=fit_scale_errors(space.standardize(facts.labels), facts.systematic_errors),
        instrument=MismatchError(*instrument.copy()),
        held_out_mismatch=float(mismatch),
        synthetic=MismatchError(*synthetic.copy()),
        max_synthetic_misfit=float(max_misfit),
    )


def _fit_regions(standardized: Array) -> Regions:
    count = int(np.clip(len(standardized) // _STARS_PER_REGION, 1, _MAX_REGIONS))
    centers = fit_k_means(standardized, count, 10)
    variance = compute_squared_distances(standardized, centers).min(axis=1).mean()
    return Regions(centers, float(np.sqrt(max(variance, 1e-6))))


def _fit_blend(design: Array, disagreement: Array, target: Array) -> BlendCoefficients:
    """Minimize Σ |target - disagreement (design · b)|, with a Gaussian prior on b, by IRLS.

    The prior gives the fit a weight of 1/2, and of 1 for an isolated star.
    """
    region_count = design.shape[1] - len(BlendCoefficients._fields)
    prior_mean = np.hstack(BlendCoefficients(0.0, 0.5, np.r_[0.5, np.zeros(region_count)]))
    regional = np.r_[_BLEND_PRECISION, np.full(region_count, _REGIONAL_BLEND_PRECISION)]
    precision = np.hstack(BlendCoefficients(_BLEND_PRECISION, _BLEND_PRECISION, regional))
    design, coefficients = design * disagreement[:, None], prior_mean
    for _ in range(12):
        error = abs(target - design @ coefficients) + 1e-150
        weight = 1 / (np.mean(error) * np.maximum(error, 0.3 * np.median(error)))
        normal = design.T * weight @ design + np.diag(precision)
        coefficients = np.linalg.solve(
            normal, design.T @ (weight * target) + precision * prior_mean
        )
    return BlendCoefficients(float(coefficients[0]), float(coefficients[1]), coefficients[2:])


def _fit_correlations(
    model: Uncertainty, standardized: Array, raw: RawEstimates, residuals: Array
) -> Uncertainty:
    """Fit the regional correlations of standardized ``residuals``, and the formal ones' weight."""
    star_count, label_count = residuals.shape
    weight = compute_outlier_weight((residuals**2).sum(axis=1), label_count)
    # An imputed spectrum's correlations are mostly those of its own fit.
    weight *= 1 - 0.7 * (raw.imputation_weight - raw.imputation_weight.min())
    outer = weight[:, None, None] * residuals[:, None] * residuals[..., None]
    pooled = (outer.sum(axis=0) + label_count * np.eye(label_count)) / (star_count + label_count)
    regional = np.tensordot(model.regions.compute_responsibilities(standardized).T, outer, 1)
    correlations = compute_correlation(regional + _CORRELATION_PRIOR_STARS * pooled)

    def compute_deviance(candidate: Uncertainty) -> float:
        matrices, nu = (
            candidate.compute_correlation(standardized, raw.fit.covariance),
            DEGREES_OF_FREEDOM,
        )
        distance = (residuals * np.linalg.solve(matrices, residuals[..., None])[..., 0]).sum(axis=1)
        return (np.linalg.slogdet(matrices)[1] + (nu + label_count) * np.log1p(distance / nu)).sum()

    candidates = (
        replace(model, correlations=correlations, formal_weight=formal_weight)
        for formal_weight in (0.0, 0.25, 0.5, 0.75)
    )
    return min(candidates, key=compute_deviance)
