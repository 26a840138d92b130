"""Ordinary least squares."""

from typing import Self

import numpy as np

from stellarlsu.errors import InputError
from stellarlsu.numerics import Array
from stellarlsu.numerics.moments import Moments
from stellarlsu.plugins.contracts import LinearRegressor
from stellarlsu.plugins.settings import check_finite


class OLS(LinearRegressor):
    """Weighted least squares with an intercept: minimize Σᵢ wᵢ (yᵢ − b − xᵢᵀβ)².

    Attributes
    ----------
    coef_ : ndarray
        β, the change in the label for a unit change in each feature.
    intercept_ : float
        b, the label where all features are zero.

    Examples
    --------
    >>> regressor = OLS().fit([[0.0], [1.0], [2.0]], [1.0, 3.0, 5.0])
    >>> regressor.predict([[10.0]]).round(6)
    array([21.])
    """

    chunked = needs_selector = True

    def fit(self, X: Array, y: Array, sample_weight: Array | None = None) -> Self:
        n_stars, n_features = np.shape(X)
        if n_stars <= n_features:
            raise InputError(
                f"Least squares on {n_features} features needs more stars than the {n_stars} "
                "given. Add stars, or select fewer features."
            )
        return self.refit(self.tally(X, y, sample_weight))

    def tally(self, X: Array, y: Array, sample_weight: Array | None = None) -> list[Moments]:
        """Return the sufficient statistics of a chunk of stars."""
        return [Moments.from_data(np.asarray(X), np.asarray(y, float), sample_weight)]

    def refit(self, totals: list[Moments]) -> Self:
        """Solve from the statistics summed over all chunks."""
        (moments,) = totals
        check_finite("X or y", moments.xy, moments.yy)
        self.coef_, self.intercept_ = moments.solve_least_squares()
        return self
