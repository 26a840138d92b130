"""A robust Bayesian regression of one label's residuals, with automatic relevance determination."""

from typing import NamedTuple

import numpy as np
lazy from scipy.linalg import cho_factor, cho_solve

from stellarlsu.numerics import Array
from stellarlsu.pipeline.correction import CorrectionBasis
from stellarlsu.training.student import compute_outlier_weight

# The prior mean of the fraction of the residuals' variance that each group of functions explains.
# They were chosen on LAMOST training stars, for a library and for a grid.
_PRIOR_VARIANCES = frozendict(
    offset=0.05,
    own_trend=0.35,
    other_trends=0.02,
    kernels=0.35,
    disagreement=0.01,
    snr=0.01,
    scores=0.3,
)
_PRIOR_NOISE_VARIANCE = 0.5
# Those priors count as this many measurements.
_PRIOR_COUNT, _NOISE_PRIOR_COUNT = 1.5, 2.0
# Below this many stars, one outlier could make a trend, so the priors count for more.
_SMALL_SAMPLE_SIZE = 50.0
# The variances then change by about a percent per iteration, which does not move a prediction.
_ITERATION_COUNT = 20


class FunctionGroups(NamedTuple):
    """The columns of `CorrectionBasis.build_design`, recombined to have independent priors.

    Attributes
    ----------
    transform : ndarray, (n_columns, n_functions)
        From the design's columns to the functions.
    names : ndarray of str, (n_functions,)
        Each function's group. The functions of a group share a prior variance.
    """

    transform: Array
    names: Array

    def truncate(self, column_count: int) -> FunctionGroups:
        """Keep the functions of the first columns."""
        used = self.transform[:column_count].any(axis=0)
        return FunctionGroups(self.transform[:column_count, used], self.names[used])


class Penalty(NamedTuple):
    """Further squared residuals ‖target - design @ w‖², in units of a typical star's."""

    design: Array
    target: Array


def group_functions(basis: CorrectionBasis, label_index: int) -> FunctionGroups:
    """Group one label's functions into an offset, trends, whitened kernels and covariates."""
    label_count, kernel_count = len(basis.center), basis.kernel_count
    is_target_label = np.arange(label_count) == label_index
    names = np.array(
        [
            "offset",
            *np.where(is_target_label, "own_trend", "other_trends"),
            *["kernels"] * kernel_count,
            # The disagreement of another label adds only noise, so it is dropped.
            *np.where(is_target_label, "disagreement", ""),
            "snr",
            *["scores"] * len(basis.covariate_mean.scores),
        ]
    )
    transform, kernels = np.eye(len(names)), slice(1 + label_count, 1 + label_count + kernel_count)
    prior = basis.evaluate_kernels(basis.anchors[:kernel_count]) + 1e-6 * np.eye(kernel_count)
    transform[kernels, kernels] = np.linalg.inv(np.linalg.cholesky(prior)).T
    return FunctionGroups(transform[:, names != ""], names[names != ""])


def fit_weights(
    design: Array,
    groups: FunctionGroups,
    residual: Array,
    precision: Array,
    penalty: Penalty | None = None,
) -> Array:
    """Return the posterior mode of w in residual = design @ w + Student t noise.

    The noise variance and each group's prior variance maximize the marginal likelihood (MacKay
    1992), so a group that explains nothing shrinks to zero. ``design`` has shape (n_stars,
    n_columns), and ``precision`` is each star's, relative to a typical one.
    """
    names, group = np.unique(groups.names, return_inverse=True)
    prior_variance, X = (
        np.array([_PRIOR_VARIANCES[name] for name in names]),
        design @ groups.transform,
    )
    norms = np.sqrt([np.median((X[:, group == k] ** 2).sum(axis=1)) for k in range(len(names))])
    column_scale = np.maximum(norms, 1)[group]
    residual_scale = 1.48 * np.median(abs(residual)) + 1e-12
    X, y = X / column_scale, residual / residual_scale
    penalty = penalty or Penalty(design[:0], residual[:0])
    rows = penalty.design @ groups.transform / column_scale
    penalty_normal, penalty_rhs = rows.T @ rows, penalty.target / residual_scale @ rows
    variance, noise = prior_variance, _PRIOR_NOISE_VARIANCE
    # Even a few stars determine an offset.
    prior_count = _PRIOR_COUNT + _SMALL_SAMPLE_SIZE / len(y) * (names != "offset")
    loo_residual, leverage = y - np.median(y), np.zeros(len(y))
    for _ in range(_ITERATION_COUNT):
        # Leave-one-out residuals expose a wrong label that has pulled the fit to itself.
        squared = loo_residual**2 * precision * (1 - leverage) / noise
        star_weight = precision * np.minimum(compute_outlier_weight(squared, 1), 1) / noise
        normal = X.T * star_weight @ X + penalty_normal / noise + np.diag(1 / variance[group])
        covariance = cho_solve(cho_factor(normal), np.eye(len(group)))
        weights = covariance @ (X.T @ (star_weight * y) + penalty_rhs / noise)
        leverage = np.minimum(star_weight * ((X @ covariance) * X).sum(axis=1), 0.99)
        fit_residual = y - X @ weights
        loo_residual = fit_residual / (1 - leverage)
        effective_count = np.bincount(group, 1 - np.diag(covariance) / variance[group])
        variance = np.bincount(group, weights**2) + prior_count * prior_variance
        variance /= effective_count + prior_count
        noise = (noise * star_weight @ fit_residual**2 + _NOISE_PRIOR_COUNT * noise) / (
            len(y) - leverage.sum() + _NOISE_PRIOR_COUNT
        )
    return groups.transform @ (weights / column_scale) * residual_scale
