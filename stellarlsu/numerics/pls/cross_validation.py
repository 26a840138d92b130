"""Cross-validation of many PLS submodels, each by the cheapest of four strategies.

Small submodels run individually in cache, and wide ones run in batches that share matrix products.
Either reads the rows, or the folds' Gram matrices once their cost is amortized. The strategy
depends only on array sizes, so the number of threads never changes a result.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from stellarlsu.numerics import Array
from stellarlsu.numerics.pls.batch import (
    BATCH_SIZE,
    fit_batch,
    make_gram_operator,
    make_row_operator,
    sum_squared_residuals,
)
from stellarlsu.numerics.pls.fold_errors import (
    FoldMatrices,
    FoldStatistics,
    compute_submodel_errors,
)
from stellarlsu.numerics.pls.kernels import compute_column_sums, take_submatrix
from stellarlsu.numerics.pls.problem import PLSProblem, fit_from_gram
from stellarlsu.numerics.pls.records import ColumnStatistics, Components, stack_records
from stellarlsu.numerics.threads import limit_blas_threads, thread_map

_MAX_GRAM_BYTES = 1.5e9
# Batched products with a larger matrix run in single precision, at twice the speed.
_MAX_FLOAT64_ELEMENTS = 1e6
# A few milliseconds, in the unit of the cost estimates: less would not offset starting a thread.
_MIN_CHUNK_COST = 2e8


class SubmodelScores(NamedTuple):
    """The minimum RMSECV of each submodel, and the number of components that attains it."""

    rmsecv: Array
    n_components: Array


class CrossValidator:
    """Scores submodels of a `PLSProblem`. A submodel is an ascending array of column indices.

    With test weights w, and predictions ŷ_a from a fit of a components to the training rows::

        RMSECV = min_a sqrt(Σ_folds Σ_targets Σ_rows w (ŷ_a − y)² / (n_targets Σ_folds Σ_rows w))

    It is multiplied by ``problem.error_unit``.

    Parameters
    ----------
    problem : PLSProblem
        The features and targets.
    train_weights, test_weights : ndarray, (n_folds, n_rows)
        The weight of each row in each fold.
    min_components, max_components : int
        The inclusive range of a.
    """

    def __init__(
        self,
        problem: PLSProblem,
        train_weights: Array,
        test_weights: Array,
        min_components: int,
        max_components: int,
    ) -> None:
        self.problem = problem
        self.min_components, self.max_components = min_components, max_components
        self._fold_count = len(test_weights)
        self._rows = FoldMatrices(problem.X[None], train_weights, test_weights)
        self._grams: FoldMatrices | None = None
        self._folds = _compute_fold_statistics(problem, train_weights, test_weights)
        self._rmse_factor = float(problem.error_unit / np.sqrt(test_weights.sum() * len(problem.y)))
        # A training Gram matrix is the total minus the test rows', which requires a partition.
        is_partition = (
            (train_weights + test_weights == 1).all()
            and ((test_weights == 1).sum(axis=0) == 1).all()
            and (test_weights.sum(axis=0) == 1).all()
        )
        gram_size = problem.column_count**2
        fits_in_memory = 8 * (self._fold_count + 1) * gram_size <= _MAX_GRAM_BYTES
        self._unamortized_gram_cost = (
            gram_size * (problem.row_count + 100 * self._fold_count)
            if is_partition and fits_in_memory
            else np.inf
        )

    def score_submodel(self, columns: Array) -> tuple[float, int]:
        """Return the RMSECV of one submodel, and the number of components that attains it."""
        size = len(columns)
        if self._grams is None:
            row_cost = self._estimate_individual_cost(size, False)
            self._amortize_gram_cost(row_cost - self._estimate_individual_cost(size, True))
        errors = self._compute_errors(columns, np.array((size,)), self._can_use_grams(size))
        best_index = int(errors.argmin())
        rmsecv = errors.item(best_index) ** 0.5 * self._rmse_factor
        return rmsecv, min(self.min_components + best_index, size)

    def score_submodels(self, submodels: Sequence[Array]) -> SubmodelScores:
        """Score several submodels. Both results have shape (n_submodels,)."""
        sizes = np.array([len(columns) for columns in submodels])
        used_mask = np.zeros(self.problem.column_count, bool)
        for columns in submodels:
            used_mask[columns] = True
        union = np.flatnonzero(used_mask)

        def estimate_costs(uses_gram: bool) -> tuple[float, float]:
            cost = sum(self._estimate_individual_cost(size, uses_gram) for size in sizes.tolist())
            return cost, self._estimate_batched_cost(len(union), len(sizes), uses_gram)

        self._amortize_gram_cost(min(estimate_costs(False)) - min(estimate_costs(True)))
        individual_cost, batched_cost = estimate_costs(self._grams is not None)
        if batched_cost < individual_cost:
            errors = self._compute_batched_errors(submodels, union)
        else:
            chunk_size = int(np.clip(_MIN_CHUNK_COST * len(sizes) / individual_cost, 1, len(sizes)))
            errors = self.problem.map_chunks(self._compute_individual_errors, submodels, chunk_size)
        return SubmodelScores(
            rmsecv=np.sqrt(errors.min(axis=1)) * self._rmse_factor,
            n_components=np.minimum(self.min_components + errors.argmin(axis=1), sizes),
        )

    def select_component_count(self) -> int:
        """Return the number of components that minimizes the RMSECV of all the columns."""
        return int(self.score_submodels([np.arange(self.problem.column_count)]).n_components[0])

    def fit_coefficients(self, columns: Array, n_components: int) -> Array:
        """Fit one submodel to all the rows, and return (n_targets, len(columns)) coefficients."""
        problem, size = self.problem, len(columns)
        if self._grams is None or size > problem.row_count:
            return problem.fit_coefficients(columns, n_components)
        gram = take_submatrix(self._grams.matrices[-1], columns, columns, np.empty((size, size)))
        statistics = problem.statistics.select_columns(columns)
        return fit_from_gram(gram, statistics, n_components)

    def compute_gram(self) -> Array:
        """Return XᵀX of all the rows, (n_columns, n_columns)."""
        self._amortize_gram_cost(np.finfo(float).max)
        if self._grams is not None:
            return self._grams.matrices[-1]
        with limit_blas_threads():
            return self.problem.X.T @ self.problem.X

    # The unit of cost is the time of one double-precision operation in BLAS.

    def _estimate_individual_cost(self, column_count: int, uses_gram: bool) -> float:
        row_count = self.problem.row_count
        matrix_size = column_count * (min(column_count, row_count) if uses_gram else row_count)
        return 16 * matrix_size * self.max_components * self._fold_count

    def _estimate_batched_cost(self, column_count: int, fit_count: int, uses_gram: bool) -> float:
        row_count, fold_count = self.problem.row_count, self._fold_count
        train_count, test_count = row_count * (1 - 1 / fold_count), row_count / fold_count
        train_cost = min(column_count, 2 * train_count) if uses_gram else 2 * train_count
        product_cost = 2 * column_count * (train_cost + test_count)
        speedup = 2 if row_count * column_count > _MAX_FLOAT64_ELEMENTS else 1
        cost = product_cost / speedup * (fit_count + 20) + 1000 * column_count * fit_count + 2e6
        return cost * self.max_components * fold_count

    def _amortize_gram_cost(self, saving: float) -> None:
        """Compute the folds' Gram matrices once the accumulated ``saving`` reaches their cost."""
        if self._grams is not None:
            return
        self._unamortized_gram_cost -= saving
        if self._unamortized_gram_cost > 0:
            return
        column_count = self.problem.column_count
        grams = np.empty((self._fold_count + 1, column_count, column_count))

        def compute_test_gram(fold: int) -> None:
            X_test = self.problem.X[self._rows.test_weights[fold] > 0]
            np.matmul(X_test.T, X_test, out=grams[fold])

        list(thread_map(compute_test_gram, range(self._fold_count), self.problem.n_jobs))
        np.sum(grams[:-1], axis=0, out=grams[-1])
        no_weights = np.empty((self._fold_count, 0))
        self._grams = FoldMatrices(grams, no_weights, no_weights)

    def _can_use_grams(self, size: int) -> bool:
        """Return whether the Gram matrices exist, and ``size`` is at most the number of rows."""
        return self._grams is not None and size <= self.problem.row_count

    def _compute_errors(self, columns: Array, sizes: Array, uses_gram: bool) -> Array:
        operands = self._grams if uses_gram else self._rows
        return compute_submodel_errors(
            columns, sizes, operands, self._folds, self.min_components, self.max_components
        )

    def _compute_individual_errors(self, submodels: Sequence[Array]) -> Array:
        """Return the sums of squared errors, (n_submodels, n_component_counts)."""
        errors = []
        for uses_gram, run in groupby(submodels, lambda columns: self._can_use_grams(len(columns))):
            group = list(run)
            sizes = np.array([len(columns) for columns in group])
            errors.append(self._compute_errors(np.concatenate(group), sizes, uses_gram))
        return np.concatenate(errors)

    def _compute_batched_errors(self, submodels: Sequence[Array], union: Array) -> Array:
        """Return the sums of squared errors, (n_submodels, n_component_counts)."""
        masks = np.zeros((len(submodels), self.problem.column_count), bool)
        for mask, columns in zip(masks, submodels, strict=True):
            mask[columns] = True
        masks = masks.take(union, axis=1)
        folds = range(self._fold_count)
        return np.sum([self._compute_fold_errors(fold, masks, union) for fold in folds], axis=0)

    def _compute_fold_errors(self, fold: int, masks: Array, union: Array) -> Array:
        """Return one fold's term of the batched errors. ``masks`` is (n_submodels, len(union))."""
        problem, column_count = self.problem, len(union)
        is_large = problem.row_count * column_count > _MAX_FLOAT64_ELEMENTS
        dtype = np.float32 if is_large else np.float64

        def take_rows(matrix: Array, rows: Array) -> Array:
            return take_submatrix(matrix, rows, union, np.empty((len(rows), column_count), dtype))

        train_weights, test_weights = self._rows.train_weights[fold], self._rows.test_weights[fold]
        train_rows, test_rows = np.flatnonzero(train_weights), np.flatnonzero(test_weights)
        if self._grams is None or column_count > 2 * len(train_rows):
            X_train = take_rows(problem.X, train_rows)
            multiply = make_row_operator(X_train, train_weights[train_rows])
        else:
            gram = take_rows(self._grams.matrices[-1], union)
            gram -= take_rows(self._grams.matrices[fold], union)
            multiply = make_gram_operator(gram)
        train = ColumnStatistics._make(np.asarray(field)[fold] for field in self._folds.train)
        train = train.select_columns(union)
        y_test = problem.y[:, test_rows] - self._folds.train_y_mean[fold, :, None]
        X_test = take_rows(problem.X, test_rows)
        X_test -= train.mean.astype(dtype)

        def compute_chunk_errors(chunk: Array) -> Array:
            fit_count, base_count = len(chunk), self.min_components
            statistics = ColumnStatistics(
                total_weight=np.full(fit_count, train.total_weight),
                mean=np.tile(train.mean, (fit_count, 1)),
                scale=train.scale * chunk,
                sum_squares=train.sum_squares * chunk,
                covariance=np.tile(train.covariance, (fit_count, 1, 1)),
            )
            directions, slopes = fit_batch(multiply, statistics, self.max_components)
            base = Components(directions[:, :base_count], slopes[:, :base_count])
            vectors = np.concatenate(
                [base.compute_coefficients(), directions[:, base_count:]], axis=1, dtype=dtype
            )
            scores = vectors.reshape(-1, column_count) @ X_test.T
            return sum_squared_residuals(
                scores.reshape(fit_count, -1, len(test_rows)),
                slopes[:, base_count:].copy(),
                y_test,
                test_weights[test_rows],
            )

        return problem.map_chunks(compute_chunk_errors, masks, BATCH_SIZE)


def _compute_fold_statistics(
    problem: PLSProblem, train_weights: Array, test_weights: Array
) -> FoldStatistics:
    X, y = problem.X, problem.y
    train_statistics, test_sums = [], []
    for train, test in zip(train_weights, test_weights, strict=True):
        test_sums.append(compute_column_sums(X, y, test))
        if (train + test == 1).all():
            train_sums = problem.sums.subtract(test_sums[-1])
        else:
            train_sums = compute_column_sums(X, y, train)
        train_statistics.append(problem.compute_statistics(train_sums, train))
    return FoldStatistics(
        train=stack_records(train_statistics),
        test=stack_records(test_sums),
        test_total_weight=test_weights.sum(axis=1),
        train_y_mean=train_weights @ y.T / train_weights.sum(axis=1, keepdims=True),
        test_y=test_weights @ y.T,
        test_yy=test_weights @ y.T**2,
    )
