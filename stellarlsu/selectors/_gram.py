"""The Gram matrix of standardized columns, computed on demand."""

import numpy as np

from stellarlsu.numerics import Array
from stellarlsu.numerics.compiled import kernel

# A column with a smaller fraction of its variance outside the span of the selected columns is
# linearly dependent on them.
DEPENDENCE_TOLERANCE = 1e-11
# One pass over X costs about as much as computing this many columns of the Gram matrix.
_PREFETCH_COUNT = 24


@kernel
def _compute_mean_and_std(X: Array, weights: Array) -> tuple[Array, Array]:
    """Return each column's mean and standard deviation, for row ``weights`` that sum to 1."""
    origin = X[np.argmax(weights)]
    first_moment, second_moment = np.zeros(X.shape[1]), np.zeros(X.shape[1])
    for i in range(len(X)):
        row, weight = X[i], weights[i]
        for j in range(len(row) if weight > 0 else 0):
            offset = row[j] - origin[j]
            first_moment[j] += weight * offset
            second_moment[j] += weight * offset * offset
    return origin + first_moment, np.sqrt(np.maximum(second_moment - first_moment**2, 0))


class LazyGram:
    """The correlation matrix G = ZᵀWZ of the standardized columns Z, with W normalized to sum 1.

    Forward selection reads only the selected columns of G. Each pass over ``X`` computes the
    requested column, and prefetches those most likely to be requested next.

    Parameters
    ----------
    X : ndarray, (n_rows, n_columns)
        The features.
    y : ndarray, (n_rows,) or (n_rows, n_targets)
        The targets.
    weights : ndarray, (n_rows,), optional
        The row weights.

    Attributes
    ----------
    target_covariance : ndarray, (n_columns,) or (n_targets, n_columns)
        (y − ȳ)ᵀWZ, in the unit of ``y``.
    varying_mask : ndarray of bool, (n_columns,)
        The columns that are not constant.
    """

    def __init__(self, X: Array, y: Array, weights: Array | None = None) -> None:
        self._X = np.require(X, float, ["C", "W"])
        weights = np.ones(len(y)) if weights is None else weights
        self._weights = weights = weights / weights.sum()
        self._mean, std = _compute_mean_and_std(self._X, weights)
        self.varying_mask = std > 1e-13 * np.abs(self._mean)
        self._inverse_std = np.divide(1, std, out=np.zeros_like(std), where=self.varying_mask)
        self.target_covariance = self._multiply_standardized(weights * (y - weights @ y).T)
        self._cache: dict[int, Array] = {}

    def _multiply_standardized(self, centered: Array) -> Array:
        """Return ``centered`` @ Z, for weighted and centered vectors of shape (..., n_rows)."""
        # The second term cancels the rounding error of the centering, which a large mean amplifies.
        products = centered @ self._X - centered.sum(axis=-1, keepdims=True) * self._mean
        return products * self._inverse_std

    def get_column(self, index: int, prefetch_keys: Array) -> Array:
        """Return ``G[:, index]``. On a cache miss, prefetch the lowest ``prefetch_keys``."""
        if index not in self._cache:
            keys = prefetch_keys.copy()
            keys[list(self._cache)], keys[index] = np.inf, -np.inf
            columns = np.argsort(keys)[:_PREFETCH_COUNT]
            standardized = (self._X[:, columns] - self._mean[columns]) * self._inverse_std[columns]
            products = self._multiply_standardized(standardized.T * self._weights)
            self._cache.update(zip(columns.tolist(), products, strict=True))
        return self._cache[index]

    def pad_selection(self, selected: list[int], feature_count: int) -> Array:
        """Extend ``selected`` to ``feature_count`` columns by covariance, constant ones last."""
        norms = np.linalg.norm(np.atleast_2d(self.target_covariance), axis=0)
        ranking = np.argsort(np.where(self.varying_mask, -norms, 1), kind="stable")
        padded = np.concatenate([selected, ranking[~np.isin(ranking, selected)]])
        return padded[:feature_count].astype(int)
