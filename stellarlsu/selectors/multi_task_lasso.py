"""Lasso selection for several labels at once."""

import numpy as np

from stellarlsu.numerics import Array
from stellarlsu.numerics.threads import limit_blas_threads
from stellarlsu.selectors._gram import LazyGram
from stellarlsu.selectors._group_lasso import solve_for_feature_count
from stellarlsu.selectors._imputation import impute_missing_labels
from stellarlsu.selectors._lars import compute_lasso_path
from stellarlsu.selectors._least_squares_base import ForwardSelector


class MultiTaskLasso(ForwardSelector):
    """Select one set of features for several labels, by the multi-task (group) lasso.

    It minimizes ``‖Y − Z B‖² / (2 n) + α Σ ‖b‖`` over n rows, where b is one feature's coefficients
    for all labels. The features Z and labels Y are standardized, so the selection does not depend
    on their units. With one label it equals `LassoLars`.

    Parameters
    ----------
    n_features_to_select : int, optional
        By default 50, or fewer for a small ``X``.

    Attributes
    ----------
    alpha_ : float
        The penalty that gives that many features, in scikit-learn's convention.
    coef_ : ndarray, (n_labels, n_features)
        The standardized coefficients at that penalty.
    scores_ : ndarray
        Their Euclidean norm for each feature.

    Examples
    --------
    >>> X = np.random.default_rng(0).normal(size=(100, 20))
    >>> labels = np.column_stack([5000 + 300 * X[:, 3], X[:, 3] - X[:, 11]])
    >>> MultiTaskLasso(2).fit(X, labels).get_support(indices=True)
    array([ 3, 11])
    """

    joint = True

    def __init__(self, n_features_to_select: int | None = None) -> None:
        self.n_features_to_select = n_features_to_select

    def select(self, X: Array, y: Array, groups: Array | None) -> Array:
        feature_count = self._resolve_feature_count(X, len(X))
        y = impute_missing_labels(X, y, groups).reshape(len(X), -1)
        y = y / y.std(axis=0)
        self.coef_ = np.zeros((y.shape[1], X.shape[1]))
        if y.shape[1] == 1:
            # The path of one label is piecewise linear, and LARS computes it exactly.
            gram = LazyGram(X, y[:, 0])
            active, alphas, coef_path = compute_lasso_path(gram, feature_count)
            self.alpha_, self.coef_[0] = float(alphas[-1]), coef_path[:, -1]
        else:
            gram = LazyGram(X, y)
            with limit_blas_threads():
                solution = solve_for_feature_count(gram, feature_count)
            active = solution.active.tolist()
            self.alpha_, self.coef_[:, active] = solution.alpha, solution.coef.T
        self.scores_ = np.linalg.norm(self.coef_, axis=0)
        return gram.pad_selection(
            sorted(active, key=lambda column: -self.scores_[column]), feature_count
        )
