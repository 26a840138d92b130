"""PLS fits of one or several targets, on any subset of the rows and columns of a matrix."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from stellarlsu.numerics import Array
from stellarlsu.numerics.moments import Moments
from stellarlsu.numerics.pls.batch import BATCH_SIZE, fit_batch, make_row_operator
from stellarlsu.numerics.pls.kernels import compute_column_sums, fit_components, take_submatrix
from stellarlsu.numerics.pls.records import ColumnStatistics, ColumnSums, Components, stack_records
from stellarlsu.numerics.threads import thread_map

# Empty weights tell the kernels that their matrix is a Gram matrix.
_NO_WEIGHTS = np.empty(0)
# A column that is constant on a subset of the rows retains this fraction of its sum of squares
# at most, through rounding.
_CONSTANT_TOLERANCE = 1e-11


class PLSProblem:
    """Features and targets, centered and normalized so that no result depends on their units.

    Parameters
    ----------
    X : ndarray, (n_rows, n_columns)
        The features.
    y : ndarray, (n_rows,) or (n_rows, n_targets)
        The targets.
    scale : bool
        Whether each fit standardizes the columns on its own rows, as scikit-learn does.
    n_jobs : int, optional
        The number of threads.

    Attributes
    ----------
    X : ndarray, (n_rows, n_columns)
        (X − x_mean) × x_factor. The factor is the inverse of each column's standard deviation, or
        without ``scale`` of the largest one. It is 0 for a constant column.
    y : ndarray, (n_targets, n_rows)
        The standardized targets. Coefficients refer to ``X`` and ``y`` as stored here.
    error_unit : float
        Converts an error in ``y`` to the unit of a single target. It is 1 for several targets,
        whose errors stay in standard deviations.
    varying_mask : ndarray of bool, (n_columns,)
        The columns that are not constant.
    """

    def __init__(self, X: Array, y: Array, scale: bool, n_jobs: int | None = None) -> None:
        self.scale, self.n_jobs = bool(scale), n_jobs
        self.row_count, self.column_count = X.shape
        self.y = np.array(y.T, float, order="C", ndmin=2)
        self.y -= self.y.sum(axis=1, keepdims=True) / self.row_count
        self._y_std = np.sqrt(np.vecdot(self.y, self.y) / self.row_count)[:, None]
        self._y_std[self._y_std == 0] = 1
        self.y /= self._y_std
        self.error_unit = float(self._y_std[0, 0]) if len(self.y) == 1 else 1.0
        self._unit_weights = np.ones(self.row_count)

        # Subtracting a row before averaging keeps a constant column exactly constant.
        origin = X[0].astype(float)
        self.X = np.subtract(X, origin, order="C")
        sums = compute_column_sums(self.X, self.y, self._unit_weights)
        offset = sums.x / self.row_count
        x_std = np.sqrt(np.maximum(sums.xx / self.row_count - offset**2, 0))
        self.x_mean = origin + offset
        self.varying_mask = x_std > np.finfo(X.dtype).eps * np.abs(self.x_mean)
        self._x_factor = _invert_where(x_std if scale else x_std.max(), self.varying_mask)
        self.X -= offset
        self.X *= self._x_factor

        self._x_std = x_std * self._x_factor
        self.sums = ColumnSums(
            x=np.zeros(self.column_count),
            xx=self.row_count * self._x_std**2,
            xy=sums.xy * self._x_factor,
        )
        self.statistics = self.compute_statistics(self.sums, self._unit_weights)

    def compute_statistics(
        self, sums: ColumnSums, weights: Array, columns: Array | slice = slice(None)
    ) -> ColumnStatistics:
        """Center the ``sums`` of ``columns``, taken with row ``weights`` of shape (n_rows,)."""
        total_weight = float(weights.sum())
        mean = sums.x / total_weight
        sum_squares = sums.xx - mean * sums.x
        varying_mask = sum_squares > _CONSTANT_TOLERANCE * self.sums.xx[columns]
        covariance = sums.xy - mean * (self.y @ weights)[:, None]
        scaling = _compute_scaling(sum_squares, varying_mask, self.scale)
        return ColumnStatistics(total_weight, mean, *scaling, covariance)

    def fit_components(
        self, columns: Array, n_components: int, weights: Array | None = None
    ) -> Components:
        """Fit ``columns``, given in ascending order, with optional row ``weights``."""
        X = self.X
        if len(columns) < self.column_count:
            X = np.empty((self.row_count, len(columns)))
            take_submatrix(self.X, np.arange(self.row_count), columns, X)
        if weights is None:
            weights, statistics = self._unit_weights, self.statistics.select_columns(columns)
        else:
            statistics = self._compute_weighted_statistics(X, weights, columns)
        return Components(*fit_components(X, weights, statistics, n_components))

    def fit_coefficients(
        self, columns: Array, n_components: int, weights: Array | None = None
    ) -> Array:
        """Return the coefficients of `fit_components`, (n_targets, len(columns))."""
        return self.fit_components(columns, n_components, weights).compute_coefficients()

    def fit_resampled_coefficients(self, row_weights: Sequence[Array], n_components: int) -> Array:
        """Fit all columns once per array of ``row_weights``; (n_fits, n_targets, n_columns)."""

        def fit_chunk(chunk: Sequence[Array]) -> Array:
            statistics = stack_records(
                [self._compute_weighted_statistics(self.X, weights) for weights in chunk]
            )
            multiply = make_row_operator(self.X, np.array(chunk, float))
            return fit_batch(multiply, statistics, n_components).compute_coefficients()

        return self.map_chunks(fit_chunk, row_weights, BATCH_SIZE)

    def compute_correlation(self) -> Array:
        """Return the norm over the targets of each column's Pearson correlation, (n_columns,)."""
        inverse_norm = _invert_where(self.row_count * self._x_std, self.varying_mask)
        return compute_column_norms(self.sums.xy) * inverse_norm

    def unscale_coefficients(self, coef: Array) -> Array:
        """Convert ``coef``, (..., n_targets, n_columns), to target units per feature unit."""
        return coef * self._x_factor * self._y_std

    def map_chunks(self, function: Callable[[Any], Any], items: Any, max_size: int) -> Array:
        """Apply ``function`` to equal chunks of ``items`` on threads; concatenate the results."""
        chunk_count = -(-len(items) // max_size)
        if chunk_count == 1:
            return np.asarray(function(items))
        edges = np.arange(chunk_count + 1) * len(items) // chunk_count
        chunks = (items[start:stop] for start, stop in pairwise(edges))
        return np.concatenate(list(thread_map(function, chunks, self.n_jobs)))

    def _compute_weighted_statistics(
        self, X: Array, weights: Array, columns: Array | None = None
    ) -> ColumnStatistics:
        """Compute the statistics of ``X``, which holds ``columns``, or all of them for None."""
        # Most weights are 1, so summing over the complement visits fewer rows.
        complement = compute_column_sums(X, self.y, 1.0 - weights)
        if columns is None:
            return self.compute_statistics(self.sums.subtract(complement), weights)
        sums = self.sums.select_columns(columns).subtract(complement)
        return self.compute_statistics(sums, weights, columns)


def compute_column_norms(values: Array) -> Array:
    """Return the Euclidean norm of each column of ``values``, (n_targets, n_columns)."""
    return np.abs(values[0]) if len(values) == 1 else np.sqrt(np.square(values).sum(axis=0))


def fit_from_gram(gram: Array, statistics: ColumnStatistics, n_components: int) -> Array:
    """Return the coefficients, (n_targets, n_columns), given XᵀWX and its columns' statistics."""
    components = Components(*fit_components(gram, _NO_WEIGHTS, statistics, n_components))
    return components.compute_coefficients()


def solve_from_moments(moments: Moments, n_components: int, scale: bool) -> Array:
    """Return the PLS coefficients of centered ``moments``, (n_columns,), in their units."""
    sum_squares = np.diag(moments.xx)
    scaling = _compute_scaling(sum_squares, sum_squares > 0, scale)
    mean, covariance = np.zeros(len(sum_squares)), np.array([moments.xy], float)
    statistics = ColumnStatistics(float(moments.count), mean, *scaling, covariance)
    gram = np.ascontiguousarray(moments.xx)
    return fit_from_gram(gram, statistics, n_components)[0]


def _compute_scaling(sum_squares: Array, varying_mask: Array, scale: bool) -> tuple[Array, Array]:
    """Return the ``scale`` and ``sum_squares`` fields of `ColumnStatistics`."""
    indicator, sum_squares = varying_mask.astype(float), sum_squares * varying_mask
    if scale:
        return _invert_where(np.sqrt(sum_squares), varying_mask), indicator
    return indicator, sum_squares


def _invert_where(values: Array, mask: Array) -> Array:
    """Return 1 / ``values`` where ``mask`` is True, and 0 elsewhere."""
    return np.divide(1, values, out=np.zeros(len(mask)), where=mask)
