"""The variable iterative space shrinkage approach."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from stellarlsu.numerics import Array
from stellarlsu.plugins.settings import check_fraction, check_integer
from stellarlsu.selectors._pls_base import (
    MIN_RELATIVE_IMPROVEMENT,
    PLSSelector,
    SearchContext,
    build_history,
)


@dataclass(repr=False, eq=False, kw_only=True)
class VISSA(PLSSelector):
    """Sample submodels, and iteratively raise the inclusion weights of the best ones' features.

    Weights start at 0.5. A feature of weight w is in exactly a fraction w of the submodels, and its
    new weight is its frequency among those of lowest cross-validated error. A pass ends when their
    mean error stops decreasing, or when the requested number of features reach weight 1. While too
    many features have a weight above 0.5, another pass restarts on those features.

    Parameters
    ----------
    n_features_to_select : int, optional
        By default 100, or fewer for a small ``X``.
    n_submodels : int, optional
        The number of submodels sampled in each iteration.
    max_iter : int, optional
        The maximum number of iterations, over all passes.
    best_share : float, optional
        The fraction of the submodels that determine the weights.
    {shared}

    Attributes
    ----------
    scores_ : ndarray
        The number of passes that retained each feature, plus its weight in its last pass.
        Ties are broken by the mean weight over the iterations, which favors an early increase.
    n_iter_ : int
        The number of iterations run.
    history_ : dict of ndarray
        Each iteration's ``pass``, the mean ``rmsecv`` of its best submodels, and their ``weights``.

    Examples
    --------
    >>> import numpy as np
    >>> X = np.random.default_rng(0).normal(size=(100, 20))
    >>> VISSA(2).fit(X, X[:, 3] - X[:, 11]).get_support(indices=True)
    array([ 3, 11])
    """

    n_submodels: int = 200
    max_iter: int = 100
    best_share: float = 0.05
    # Wide submodels are expensive to fit, so the default has fewer folds.
    cv: Any = 3

    def search(self, search: SearchContext) -> Array:
        n_submodels = check_integer("n_submodels", self.n_submodels, 2)
        max_iter = check_integer("max_iter", self.max_iter)
        best_count = math.ceil(check_fraction("best_share", self.best_share) * n_submodels - 1e-9)
        candidate_mask = search.problem.varying_mask
        scores = np.zeros(search.column_count)
        steps: list[dict[str, Any]] = []
        for pass_index in range(max_iter):
            weights, min_error = candidate_mask / 2, np.inf
            while len(steps) < max_iter:
                error, new_weights = _update_weights(search, weights, n_submodels, best_count)
                steps.append({"pass": pass_index, "rmsecv": error, "weights": new_weights})
                if error >= min_error * (1 - MIN_RELATIVE_IMPROVEMENT):
                    break
                weights, min_error = new_weights, error
                if (weights == 1).sum() >= search.feature_count or not (weights % 1).any():
                    break
            scores[candidate_mask] = pass_index + weights[candidate_mask]
            retained_mask = weights > 0.5
            can_shrink = search.feature_count < retained_mask.sum() < candidate_mask.sum()
            if len(steps) == max_iter or not can_shrink:
                break
            candidate_mask = retained_mask
        self.scores_, self.n_iter_ = scores, len(steps)
        self.history_ = build_history(steps)
        return search.select_top_columns(scores, self.history_["weights"].mean(axis=0))


def _update_weights(
    context: SearchContext, weights: Array, n_submodels: int, best_count: int
) -> tuple[float, Array]:
    """Return the mean RMSECV of the best submodels, and each column's frequency among them."""
    # The folds take their random numbers before the submodels do.
    validator = context.validator
    masks = sample_submodels(weights, n_submodels, context.rng)
    masks = masks[masks.any(axis=1)]
    errors = validator.score_submodels([np.flatnonzero(mask) for mask in masks]).rmsecv
    best_indices = np.argsort(errors, kind="stable")[:best_count]
    return errors[best_indices].mean(), masks[best_indices].mean(axis=0)


def sample_submodels(weights: Array, n_submodels: int, rng: np.random.Generator) -> Array:
    """Return masks, (n_submodels, n_columns), with round(weights × n_submodels) True per column."""
    masks = np.arange(n_submodels) < np.round(weights * n_submodels)[:, None]
    is_fractional = weights % 1 > 0
    masks[is_fractional] = rng.permuted(masks[is_fractional], axis=1)
    return np.ascontiguousarray(masks.T)
