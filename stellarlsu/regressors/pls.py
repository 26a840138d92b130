"""Partial least squares."""

from typing import Any, Self

import numpy as np

from stellarlsu.errors import InputError
from stellarlsu.numerics import Array
from stellarlsu.numerics.moments import Moments
from stellarlsu.numerics.threads import limit_blas_threads
from stellarlsu.plugins.contracts import LinearRegressor
from stellarlsu.plugins.settings import (
    check_finite,
    check_integer,
    compute_fold_weights,
    make_generator,
)
lazy from stellarlsu.numerics.pls.cross_validation import CrossValidator
lazy from stellarlsu.numerics.pls.problem import PLSProblem, solve_from_moments

_MAX_COMPONENTS = 30


class PLS(LinearRegressor):
    """Partial least squares, which also suits collinear features and more features than stars.

    Parameters
    ----------
    n_components : int, optional
        By default cross-validation selects it, up to 30.
    scale : bool, optional
        Whether to standardize the features, in addition to centering them.
    cv : int, splitter or list of (train, test), optional
        A number gives shuffled folds that keep each of ``fit``'s ``groups`` together.
    random_state : int, optional
        The seed of those folds.

    Attributes
    ----------
    coef_ : ndarray
        The change in the label for a unit change in each feature.
    intercept_ : float
        The label where all features are zero.
    n_components_ : int
        The number of components. `refit` keeps it.

    Examples
    --------
    >>> regressor = PLS(1).fit([[0.0, 0.0], [1.0, 1.0], [2.0, 2.0]], [1.0, 3.0, 5.0])
    >>> regressor.coef_.round(6)
    array([1., 1.])
    """

    chunked = True

    def __init__(
        self,
        n_components: int | None = None,
        scale: bool = True,
        cv: Any = 5,
        random_state: Any = 0,
    ) -> None:
        self.n_components = n_components
        self.scale = scale
        self.cv = cv
        self.random_state = random_state

    def fit(
        self, X: Array, y: Array, sample_weight: Array | None = None, groups: Array | None = None
    ) -> Self:
        X, y, weight = _validate_input(X, y, sample_weight, groups)
        problem = PLSProblem(X, y, self.scale)
        requested = _MAX_COMPONENTS if self.n_components is None else self.n_components
        self.n_components_ = min(check_integer("n_components", requested), len(y) - 1, X.shape[1])
        if self.n_components is None:
            train, test = compute_fold_weights(
                self.cv, X, y, groups, make_generator(self.random_state)
            )
            nonempty = train @ weight > 0
            validator = CrossValidator(
                problem, train[nonempty] * weight, test[nonempty] * weight, 1, self.n_components_
            )
            with limit_blas_threads():
                self.n_components_ = validator.select_component_count()
        coef = problem.fit_coefficients(np.arange(X.shape[1]), self.n_components_, weight)
        self.coef_ = problem.unscale_coefficients(coef)[0]
        self.intercept_ = float(np.average(y - X @ self.coef_, weights=weight))
        return self

    def tally(self, X: Array, y: Array, sample_weight: Array | None = None) -> list[Moments]:
        """Return the sufficient statistics of a chunk of stars."""
        return [Moments.from_data(np.asarray(X), np.asarray(y, float), sample_weight)]

    def refit(self, totals: list[Moments]) -> Self:
        """Solve from the statistics summed over all chunks."""
        (moments,) = totals
        check_finite("X or y", moments.xy, moments.yy)
        self.coef_ = solve_from_moments(moments, self.n_components_, self.scale)
        self.intercept_ = float(moments.y_mean - moments.x_mean @ self.coef_)
        return self


def _validate_input(X: Any, y: Any, weight: Any, groups: Any) -> tuple[Array, Array, Array]:
    """Return ``X``, ``y``, and the weights normalized to a mean of 1."""
    X, y = np.asarray(X), np.asarray(y, float)
    X = X if X.dtype == np.float32 else X.astype(float, copy=False)
    if X.ndim != 2 or y.shape != X.shape[:1] or len(y) < 2 or not X.size:
        raise InputError(
            "PLS needs X of shape (n_stars, n_features) and y of shape (n_stars,), with "
            f"n_stars >= 2; got {X.shape} and {y.shape}."
        )
    check_finite("X or y", X, y)
    weight = np.ones(len(y)) if weight is None else np.asarray(weight, float)
    if weight.shape != y.shape:
        raise InputError(f"sample_weight has shape {weight.shape}; expected {y.shape}.")
    if groups is not None and len(groups) != len(y):
        raise InputError(f"groups has length {len(groups)}; expected {len(y)}, one for each row.")
    if not (np.isfinite(weight).all() and weight.min() >= 0 and np.count_nonzero(weight) > 1):
        raise InputError(
            "sample_weight must be finite, non-negative, and positive for at least 2 rows; it "
            f"ranges from {weight.min()} to {weight.max()}, with {np.sum(weight > 0)} positive."
        )
    return X, y, weight / weight.mean()
