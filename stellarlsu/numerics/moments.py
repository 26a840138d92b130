"""Sufficient statistics of linear regression, which add over chunks of rows."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from stellarlsu.numerics import Array

_BLOCK_ROWS = 2048


@dataclass(frozen=True)
class Moments:
    """Weighted means and centered cross-products of features x and one target y.

    Centering keeps the precision when a mean is large.

    Attributes
    ----------
    count : float
        Σ w.
    x_mean : ndarray, (n_features,)
        x̄ = Σ w x / Σ w.
    y_mean : float
        ȳ = Σ w y / Σ w.
    xx : ndarray, (n_features, n_features)
        Σ w (x − x̄)(x − x̄)ᵀ.
    xy : ndarray, (n_features,)
        Σ w (x − x̄)(y − ȳ).
    yy : float
        Σ w (y − ȳ)².
    """

    count: float
    x_mean: Array
    y_mean: float
    xx: Array
    xy: Array
    yy: float

    @classmethod
    def from_data(cls, X: Array, y: Array, weight: Array | None = None) -> Self:
        """Accumulate ``X``, (n_rows, n_features), and ``y``, (n_rows,), in float64; n_rows ≥ 1."""
        weight = np.ones(len(y)) if weight is None else np.asarray(weight, float)
        count, sqrt_weight = weight.sum(), np.sqrt(weight)
        blocks = [slice(start, start + _BLOCK_ROWS) for start in range(0, len(y), _BLOCK_ROWS)]
        # Averaging relative to one row keeps a constant column exactly constant.
        origin = X[0].astype(float)
        x_mean = origin + sum(weight[rows] @ (X[rows] - origin) for rows in blocks) / count
        y_mean = weight @ y / count
        target = (y - y_mean) * sqrt_weight
        xx, xy = np.zeros((X.shape[1],) * 2), np.zeros(X.shape[1])
        for rows in blocks:
            block = (X[rows] - x_mean) * sqrt_weight[rows, None]
            xx += block.T @ block
            xy += target[rows] @ block
        return cls(count, x_mean, float(y_mean), xx, xy, float(target @ target))

    def __add__(self, other: Self) -> Self:
        """Pool two sets of rows: S = S₁ + S₂ + δδᵀ n₁n₂ / (n₁ + n₂), for means that differ by δ."""
        count = self.count + other.count
        fraction = other.count / count
        dx, dy = other.x_mean - self.x_mean, other.y_mean - self.y_mean
        reduced_count = self.count * fraction
        return type(self)(
            count,
            self.x_mean + fraction * dx,
            self.y_mean + fraction * dy,
            self.xx + other.xx + np.outer(reduced_count * dx, dx),
            self.xy + other.xy + reduced_count * dy * dx,
            self.yy + other.yy + reduced_count * dy**2,
        )

    def solve_least_squares(self) -> tuple[Array, float]:
        """Solve xx β = xy. Returns β, (n_features,), and the intercept ȳ − x̄ᵀβ.

        For collinear columns, the solution has the minimum norm on standardized features.
        """
        norm = np.sqrt(np.diag(self.xx))
        norm[norm == 0] = 1
        correlation = self.xx / np.outer(norm, norm)
        coef = np.linalg.lstsq(correlation, self.xy / norm, rcond=None)[0] / norm
        return coef, float(self.y_mean - self.x_mean @ coef)
