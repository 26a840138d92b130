"""New variances, correlations and flag limits, from held-out calibration stars.

In each function, ``weight`` is one over the number of spectra of each spectrum's star.
"""

from copy import replace

import numpy as np

from stellarlsu.numerics import Array
from stellarlsu.pipeline.correction import CorrectedVarianceTerms
from stellarlsu.pipeline.covariance import compute_correlation
from stellarlsu.pipeline.fit_summary import FitSummary
from stellarlsu.pipeline.flags import FlagLimits
from stellarlsu.pipeline.regions import Regions
from stellarlsu.pipeline.variance import VarianceModel
from stellarlsu.spectrum_model.diagnostics import Diagnostics
from stellarlsu.training.student import ONE_SIGMA_PROBABILITY, compute_outlier_weight
from stellarlsu.training.variance import TermPrior, fit_variance_model

# The expected fractions of the variance that the constant and the distance explain.
_CONSTANT_FRACTION, _DISTANCE_FRACTION = 0.2, 0.1
# The expected factors on the uncorrected variances: a correction removes most of a shared error.
_SCATTER_FACTOR, _SYSTEMATIC_FACTOR = 0.7, 0.1
# The factors of a label that is not calibrated. The smallest stands for 0.
_IDENTITY_FACTORS = CorrectedVarianceTerms(
    noise=1.0, scatter=1.0, constant=1e-300, systematic=1.0, distance=1e-300
)
# The uncorrected correlations count as this many stars.
_CORRELATION_PRIOR_STARS = 20.0
# A limit lies this many standard deviations above the median logarithm of a diagnostic, but no
# further than this factor above its 90th percentile.
_LIMIT_SIGMAS, _LIMIT_FACTOR = 3.0, 1.5


def create_identity_variance(label_count: int) -> VarianceModel[CorrectedVarianceTerms[Array]]:
    """Return the model that leaves the uncorrected variances as they are."""
    log_factors = np.outer(np.log(_IDENTITY_FACTORS), [1, 0])
    return VarianceModel(Regions.create_single(label_count), CorrectedVarianceTerms(*log_factors))


def fit_corrected_variance(
    standardized: Array, terms: Array, residual: Array, weight: Array
) -> VarianceModel[CorrectedVarianceTerms[Array]]:
    """Fit one label's variance. ``terms`` has shape (n_spectra, n_terms)."""
    expected = _compute_one_sigma_quantile(residual**2, weight) + 1e-150
    typical = CorrectedVarianceTerms(*np.median(terms, axis=0) + 1e-150)
    priors = CorrectedVarianceTerms(
        noise=TermPrior(1.0),
        scatter=TermPrior(_SCATTER_FACTOR, 1.5),
        constant=TermPrior(_CONSTANT_FRACTION * expected, 0.3),
        systematic=TermPrior(_SYSTEMATIC_FACTOR, 0.5),
        distance=TermPrior(_DISTANCE_FRACTION * expected / typical.distance, 1.0),
    )
    regions = Regions.create_single(standardized.shape[1])
    model = fit_variance_model(regions, standardized, terms, residual, priors, weight)
    # Bright stars can show that the errors of faint ones are too small, but never too large.
    noise = np.maximum(model.log_factors.scatter, 0)
    return replace(model, log_factors=model.log_factors._replace(noise=noise))


def compute_missing_variance(residual: Array, variance: Array, weight: Array) -> float:
    """Return what must be added to ``variance`` for 68% of the residuals to lie within 1σ."""
    return max(_compute_one_sigma_quantile(residual**2 - variance, weight), 0.0)


def fit_correlation(standardized: Array, prior: Array, weight: Array) -> tuple[Array, float]:
    """Return the correlation matrix of standardized residuals (NaN if unknown), and its weight."""
    valid, standardized = np.isfinite(standardized) * 1.0, np.nan_to_num(standardized)
    robust_weight = weight * compute_outlier_weight(
        (standardized**2).sum(axis=1), valid.sum(axis=1)
    )
    # A pair of labels that no star has keeps its prior correlation.
    prior_count = len(prior)
    products = standardized.T * robust_weight @ standardized + prior_count * prior
    squares = (standardized**2).T * robust_weight @ valid + prior_count
    eigenvalues, eigenvectors = np.linalg.eigh(products / np.sqrt(squares * squares.T))
    matrix = compute_correlation(eigenvectors * np.maximum(eigenvalues, 0.02) @ eigenvectors.T)
    star_count = weight[valid.sum(axis=1) > 1].sum()
    return matrix, float(star_count / (star_count + _CORRELATION_PRIOR_STARS))


def compute_median_resolving_power(fit: FitSummary) -> float:
    """Return the median, in which a spectrum that is too sharp to measure counts as infinite."""
    return float(np.median(np.nan_to_num(fit.resolving_power, nan=np.inf)))


def widen_limits(limits: FlagLimits, fit: FitSummary) -> FlagLimits:
    """Raise the limits until the instrument's ordinary stars pass. Outliers do not move them."""
    values, current = np.column_stack(fit.diagnostics), np.array(limits.diagnostics)
    median, upper_quartile = np.quantile(np.log(values + 1e-3 * current), [0.5, 0.75], axis=0)
    fitted = np.clip(
        np.exp(median + _LIMIT_SIGMAS * (upper_quartile - median) / 0.6745),
        _LIMIT_FACTOR * np.exp(median),
        _LIMIT_FACTOR * np.quantile(values, 0.9, axis=0),
    )
    resolving_power = compute_median_resolving_power(fit) / _LIMIT_FACTOR
    return replace(
        limits,
        diagnostics=Diagnostics(*np.maximum(current, fitted).tolist()),
        min_resolving_power=min(limits.min_resolving_power, resolving_power),
    )


def _compute_one_sigma_quantile(values: Array, weight: Array) -> float:
    return float(np.quantile(values, ONE_SIGMA_PROBABILITY, weights=weight, method="inverted_cdf"))
