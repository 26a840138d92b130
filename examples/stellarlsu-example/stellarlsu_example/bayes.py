"""A regressor that supports chunked training, and provides errors and flags."""

from typing import Self

import numpy as np

from stellarlsu import Flag
from stellarlsu.plugins import LinearRegressor


class BayesLinear(LinearRegressor):
    """Ridge regression, with the errors of its Gaussian posterior.

    Parameters
    ----------
    penalty : float, optional
        The ridge penalty on standardized features.
    max_leverage_ratio : float, optional
        A star is flagged if its leverage exceeds the training stars' mean by this factor.
    """

    # LinearRegressor declares linear = True, and implements predict and formula.
    chunked = True
    needs_selector = True

    def __init__(self, penalty: float = 1.0, max_leverage_ratio: float = 10.0) -> None:
        self.penalty = penalty
        self.max_leverage_ratio = max_leverage_ratio

    def fit(self, X: np.ndarray, y: np.ndarray) -> Self:
        return self.refit(self.tally(X, y))

    def tally(self, X: np.ndarray, y: np.ndarray) -> list[np.ndarray]:
        """Return the Gram matrix of a constant, the features and the label for a chunk."""
        columns = np.column_stack([np.ones(len(X)), X, y])
        return [columns.T @ columns]

    def refit(self, totals: list[np.ndarray]) -> Self:
        """Solve from the Gram matrix summed over all chunks."""
        count, sums = totals[0][0, 0], totals[0][0, 1:]
        centered = totals[0][1:, 1:] - np.outer(sums, sums) / count
        xx, xy, yy = centered[:-1, :-1], centered[:-1, -1], centered[-1, -1]
        self.inverse_ = np.linalg.pinv(xx + np.diag(self.penalty * np.diag(xx) / count))
        self.mean_, self.coef_ = sums[:-1] / count, self.inverse_ @ xy
        self.intercept_ = sums[-1] / count - self.mean_ @ self.coef_
        self.variance_ = max(yy - self.coef_ @ xy, 0) / (count - 1)
        self.mean_leverage_ = np.trace(self.inverse_ @ xx) / count
        return self

    def predict_errors(self, X: np.ndarray) -> np.ndarray:
        """Return each star's 1σ error."""
        return np.sqrt(self.variance_ * (1 + self._compute_leverage(X)))

    def predict_flags(self, X: np.ndarray) -> np.ndarray:
        """Flag the stars with high leverage."""
        is_outlier = self._compute_leverage(X) > self.max_leverage_ratio * self.mean_leverage_
        return np.where(is_outlier, Flag.UNLIKE_TRAINING, 0)

    def _compute_leverage(self, X: np.ndarray) -> np.ndarray:
        centered = X - self.mean_
        return ((centered @ self.inverse_) * centered).sum(axis=1)
