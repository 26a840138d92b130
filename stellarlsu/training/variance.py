"""Fitting a variance model to residuals, and the label scale's error to a table."""

from typing import Any, NamedTuple

import numpy as np
lazy from scipy.special import betaln, stdtrit

from stellarlsu.numerics import Array
from stellarlsu.numerics.clustering import sample_farthest_points
from stellarlsu.numerics.threads import thread_map
from stellarlsu.pipeline.regions import Regions
from stellarlsu.pipeline.variance import ScaleErrors, VarianceModel
from stellarlsu.training.student import DEGREES_OF_FREEDOM, ONE_SIGMA_PROBABILITY

# Fisher scoring stops at this decrease of the objective, far below its sampling error of about 1.
_TOLERANCE, _MAX_ITERATIONS = 1e-4, 100
# Real residuals have heavy tails. Those of simulated stars are nearly Gaussian.
_CANDIDATE_DEGREES_OF_FREEDOM = (DEGREES_OF_FREEDOM, 30.0)
# The relative widening of the variance for each effective parameter per star.
_INFLATION = 2.0
# Enough regions to cover three labels to a quarter of their standard deviation.
_MAX_SCALE_REGIONS = 200
# In standardized labels. M dwarfs lie five such widths from K dwarfs in a library of all types.
_MIN_SCALE_WIDTH = 0.12


class TermPrior(NamedTuple):
    """The Gaussian prior on the logarithm of a term's factor.

    Attributes
    ----------
    factor : float
        Its median.
    precision, regional_precision : float
        Of the constant and of each region's coefficient. Infinity fixes the coefficient.
    """

    factor: float
    precision: float = np.inf
    regional_precision: float = np.inf


def fit_variance_model(
    regions: Regions,
    standardized: Array,
    terms: Array,
    residual: Array,
    priors: Any,
    weight: Array | None = None,
) -> VarianceModel[Any]:
    """Fit one label's variance v, so that 68% of new residuals lie within √v.

    The residuals r follow a Student t distribution of ν degrees of freedom, whose 68% half-width
    is h times its scale. Fisher scoring minimizes, over the θ of `VarianceModel`,

        Σ_i w_i (ln v_i + (ν + 1) ln(1 + h² r_i² / (ν v_i))) / 2 + Σ precision (θ - mean)² / 2.

    Of a heavy-tailed and a nearly Gaussian ν, that of the greater posterior density is used.
    The free factors are then multiplied by 1 + 2 p / Σ w, for p effective parameters, because
    they were fitted to these same residuals.

    Parameters
    ----------
    standardized : ndarray, (n_stars, n_labels)
    terms : ndarray, (n_stars, n_terms)
    residual, weight : ndarray, (n_stars,)
        r and w. The default weight is 1.
    priors : named tuple of TermPrior
        The model's ``log_factors`` are a named tuple of the same type.
    """
    design = regions.build_design(standardized)
    weight = np.ones(len(residual)) if weight is None else weight
    factors, *precisions = np.array(priors).T
    precision = np.repeat(np.transpose(precisions), [1, len(regions.centers)], axis=1)
    mean = np.zeros(precision.shape)
    mean[:, 0] = np.log(factors)
    free = np.isfinite(precision)
    term_index, column_index = np.nonzero(free)
    free_design, root_weight = design[:, column_index], np.sqrt(weight)[:, None]

    def minimize_objective(nu: float) -> tuple[float, Array]:
        half_width, log_factors = stdtrit(nu, (1 + ONE_SIGMA_PROBABILITY) / 2), mean.copy()
        for _ in range(_MAX_ITERATIONS):
            contributions = np.exp(design @ log_factors.T) * terms
            variance, offset = contributions.sum(axis=1), (log_factors - mean)[free]
            jacobian = (contributions / variance[:, None])[:, term_index] * free_design
            squared = (half_width * residual) ** 2 / variance
            score = weight * ((nu + 1) * squared / (nu + squared) - 1) / 2
            gradient = score @ jacobian - precision[free] * offset
            jacobian *= root_weight
            information = nu / (2 * (nu + 3)) * (jacobian.T @ jacobian)
            hessian = information + np.diag(precision[free])
            step = np.linalg.solve(hessian, gradient)
            log_factors[free] += step / max(1, abs(step).max())
            if step @ gradient < _TOLERANCE:
                break
        deviance = np.log(nu * variance / half_width**2) + (nu + 1) * np.log1p(squared / nu)
        objective = weight @ (deviance / 2 + betaln(nu / 2, 0.5)) + precision[free] @ offset**2 / 2
        parameter_count = np.trace(np.linalg.solve(hessian, information))
        log_factors[free[:, 0], 0] += np.log1p(_INFLATION * parameter_count / weight.sum())
        return objective, log_factors

    fits = thread_map(minimize_objective, _CANDIDATE_DEGREES_OF_FREEDOM)
    return VarianceModel(regions, type(priors)(*min(fits, key=lambda fit: fit[0])[1]))


def fit_scale_errors(standardized: Array, errors: Array) -> ScaleErrors:
    """Smooth stars' systematic ``errors``, (n_stars, n_labels), by a Gaussian kernel.

    A star with NaN gets its neighbors' error, and a label that no star has an error for gets 0.
    """
    valid, standardized = np.isfinite(errors), np.nan_to_num(standardized)
    label_count, points = errors.shape[1], standardized[valid.any(axis=1)]
    if not len(points):
        return ScaleErrors(Regions.create_single(label_count), np.zeros((1, label_count)))
    centers, distance = sample_farthest_points(points, min(len(points), _MAX_SCALE_REGIONS))
    width = max(float(distance.mean()), _MIN_SCALE_WIDTH)
    smoothed = np.zeros(centers.shape)
    for index in np.flatnonzero(valid.any(axis=0)):
        rows = valid[:, index]
        kernel = Regions(standardized[rows], width).compute_responsibilities(centers)
        smoothed[:, index] = kernel @ errors[rows, index]
    return ScaleErrors(Regions(centers, width), smoothed)
