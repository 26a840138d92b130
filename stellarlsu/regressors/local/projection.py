"""Dimensionality reduction by principal component analysis of weighted features."""

from typing import NamedTuple, Self

import numpy as np

from stellarlsu.numerics import Array
from stellarlsu.numerics.subspace import compute_leading_directions

# The basis dominates the size of a model file and the time of `LocalLinear.predict`.
_MAX_BASIS_SIZE = 360_000
_MIN_COMPONENTS, _MAX_COMPONENTS = 30, 240


class Projection(NamedTuple):
    """The map from features x to scores, z = (x[columns] − mean) · basis.

    Attributes
    ----------
    columns : ndarray of int, (n_columns,)
        The indices of the features with nonzero weight, in increasing order.
    mean : ndarray, (n_columns,)
        Their training means.
    basis : ndarray, (n_columns, n_scores)
        Scaled so that the training scores have a total variance of 1.
    """

    columns: Array
    mean: Array
    basis: Array

    @classmethod
    def fit(cls, X: Array, feature_weight: Array, sample_weight: Array) -> Self:
        """Fit to ``X``, (n_stars, n_features), given a weight for each column and each row."""
        columns = np.flatnonzero(feature_weight) if feature_weight.any() else np.arange(X.shape[1])
        mean = X.mean(axis=0, dtype=float)[columns].astype(np.float32)
        weight = feature_weight[columns]
        scaled = _center_columns(X, columns, mean)
        scaled *= weight
        size_limit = max(_MAX_BASIS_SIZE // len(columns), _MIN_COMPONENTS)
        n_components = min(_MAX_COMPONENTS, size_limit, max(len(X) // 2, 1))
        sqrt_weight = np.sqrt(sample_weight, dtype=np.float32)[:, None]
        directions = compute_leading_directions(scaled * sqrt_weight, n_components).T
        total_deviation = np.sqrt((scaled @ directions).var(axis=0).sum()) or 1
        basis = directions * weight[:, None] / total_deviation
        return cls(columns, mean, np.ascontiguousarray(basis, np.float32))

    def __call__(self, X: Array) -> Array:
        """Return the scores, (n_stars, n_scores), of ``X``, (n_stars, n_features)."""
        return (_center_columns(X, self.columns, self.mean) @ self.basis).astype(float)


def _center_columns(X: Array, columns: Array, mean: Array) -> Array:
    selected = X if len(columns) == X.shape[1] else X.take(columns, axis=1)
    return np.subtract(selected, mean, dtype=np.float32)
