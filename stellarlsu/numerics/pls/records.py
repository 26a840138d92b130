"""The records that the PLS kernels exchange.

Shapes are those of one fit. A record of several fits or folds has one more leading axis in every
field.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stellarlsu.numerics import Array


class ColumnSums(NamedTuple):
    """Uncentered sums over rows with weights w.

    Attributes
    ----------
    x, xx : ndarray, (n_columns,)
        Σ w x and Σ w x².
    xy : ndarray, (n_targets, n_columns)
        Σ w x y.
    """

    x: Array
    xx: Array
    xy: Array

    def subtract(self, other: ColumnSums) -> ColumnSums:
        """Return the sums without the rows that ``other`` covers."""
        return ColumnSums(self.x - other.x, self.xx - other.xx, self.xy - other.xy)

    def select_columns(self, columns: Array) -> ColumnSums:
        """Return the sums of ``columns``."""
        return ColumnSums(self.x[columns], self.xx[columns], self.xy.take(columns, axis=1))


class ColumnStatistics(NamedTuple):
    """What a fit needs of its training rows, apart from products with XᵀWX.

    Attributes
    ----------
    total_weight : float
        Σ w.
    mean : ndarray, (n_columns,)
        The weighted mean x̄.
    scale : ndarray, (n_columns,)
        The factor s that multiplies each centered column. A column with s = 0 is excluded.
    sum_squares : ndarray, (n_columns,)
        s² Σ w (x − x̄)².
    covariance : ndarray, (n_targets, n_columns)
        Σ w (x − x̄) y, without the factor s.
    """

    total_weight: float | Array
    mean: Array
    scale: Array
    sum_squares: Array
    covariance: Array

    def select_columns(self, columns: Array) -> ColumnStatistics:
        """Return the statistics of ``columns``."""
        return ColumnStatistics(
            self.total_weight,
            self.mean[columns],
            self.scale[columns],
            self.sum_squares[columns],
            self.covariance.take(columns, axis=1),
        )


class Components(NamedTuple):
    """A fitted PLS model.

    Attributes
    ----------
    directions : ndarray, (n_components, n_columns)
        The vectors that give each component's scores, t = (X − x̄) @ direction.
    slopes : ndarray, (n_components, n_targets)
        The regression coefficient of each target on each component's scores.
    """

    directions: Array
    slopes: Array

    def compute_coefficients(self) -> Array:
        """Return B = slopesᵀ directions, (n_targets, n_columns)."""
        return self.slopes.mT @ self.directions


class Workspace(NamedTuple):
    """The state of the recurrence, in terms of the centered and scaled columns.

    Attributes
    ----------
    rotations, loadings : ndarray, (n_components, n_columns)
        The vectors r and p of each component.
    residual_covariance : ndarray, (n_targets, n_columns)
        YᵀWX, deflated by the components completed so far.
    matrix_powers : ndarray, (2, n_targets, n_targets)
        Scratch space for the eigenvector computation.
    """

    rotations: Array
    loadings: Array
    residual_covariance: Array
    matrix_powers: Array


def stack_records[Record: (ColumnSums, ColumnStatistics)](records: Sequence[Record]) -> Record:
    """Stack the records of several fits along a new leading axis."""
    return type(records[0])._make(np.array(field) for field in zip(*records, strict=True))
