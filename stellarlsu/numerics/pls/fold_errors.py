"""The cross-validated error of small submodels, in a single compiled call."""

from typing import NamedTuple

import numpy as np

from stellarlsu.numerics import Array
from stellarlsu.numerics.compiled import kernel, subroutine
from stellarlsu.numerics.pls.kernels import fit_components, multiply_gram, take_submatrix
from stellarlsu.numerics.pls.records import ColumnStatistics, ColumnSums


class FoldMatrices(NamedTuple):
    """The operands of the products with XᵀWX, as rows or as Gram matrices.

    Attributes
    ----------
    matrices : ndarray
        X, (1, n_rows, n_columns); or XᵀX of each fold's test rows and then of all rows,
        (n_folds + 1, n_columns, n_columns).
    train_weights, test_weights : ndarray
        (n_folds, n_rows) with X, and (n_folds, 0) with Gram matrices.
    """

    matrices: Array
    train_weights: Array
    test_weights: Array


class FoldStatistics(NamedTuple):
    """The sufficient statistics of each fold. Every array has a leading axis of folds.

    Attributes
    ----------
    train : ColumnStatistics
        Of the training rows.
    test : ColumnSums
        Of the test rows.
    test_total_weight : ndarray, (n_folds,)
        Σ w over the test rows.
    train_y_mean, test_y, test_yy : ndarray, (n_folds, n_targets)
        The mean of y over the training rows, and Σ w y and Σ w y² over the test rows.
    """

    train: ColumnStatistics
    test: ColumnSums
    test_total_weight: Array
    train_y_mean: Array
    test_y: Array
    test_yy: Array


@kernel
def _add_outer(matrix: Array, slopes: Array, vector: Array) -> None:
    """Add the outer product of ``slopes`` and ``vector`` to ``matrix``, (n_targets, n_columns)."""
    for target in range(len(matrix)):
        slope = slopes[target]
        for j in range(len(vector)):
            matrix[target, j] += slope * vector[j]


@subroutine
def _add_errors(
    columns: Array, operands: FoldMatrices, folds: FoldStatistics, min_components: int, out: Array
) -> None:
    """Sum the squared test errors of the submodel on ``columns`` over folds and targets.

    For coefficients b and intercept c = ȳ − x̄ · b, the sum over one fold's test rows is::

        Σ w (x · b + c − y)² = Σwy² + b · (XᵀWX b − 2 Σwxy) + c (c Σw + 2 b · Σwx − 2 Σwy)

    ``out[i]`` accumulates the sum for ``min_components`` + i components.
    """
    matrices, column_count = operands.matrices, len(columns)
    fold_count, target_count = folds.test_y.shape
    uses_gram = operands.train_weights.shape[1] == 0
    rows = columns if uses_gram else np.arange(matrices.shape[1])
    full_matrix = np.empty((len(rows), column_count))
    take_submatrix(matrices[len(matrices) - 1], rows, columns, full_matrix)
    train_matrix = np.empty((column_count, column_count)) if uses_gram else full_matrix
    test_matrix = np.empty((column_count, column_count)) if uses_gram else full_matrix

    mean, scale = np.empty(column_count), np.empty(column_count)
    sum_squares, test_x = np.empty(column_count), np.empty(column_count)
    shape, targets = (target_count, column_count), np.arange(target_count)
    covariance, test_xy, coef_products = np.empty(shape), np.empty(shape), np.empty(shape)
    max_components, product = min_components + len(out) - 1, np.empty(column_count)
    for fold in range(fold_count):
        if uses_gram:
            take_submatrix(matrices[fold], columns, columns, test_matrix)
            for i in range(column_count):
                for j in range(column_count):
                    train_matrix[i, j] = full_matrix[i, j] - test_matrix[i, j]
        for j in range(column_count):
            column = np.uintp(columns[j])
            mean[j], scale[j] = folds.train.mean[fold, column], folds.train.scale[fold, column]
            sum_squares[j] = folds.train.sum_squares[fold, column]
            test_x[j] = folds.test.x[fold, column]
        take_submatrix(folds.train.covariance[fold], targets, columns, covariance)
        take_submatrix(folds.test.xy[fold], targets, columns, test_xy)
        total_weight = folds.train.total_weight[fold]  # type: ignore[index]
        statistics = ColumnStatistics(total_weight, mean, scale, sum_squares, covariance)
        directions, slopes = fit_components(
            train_matrix, operands.train_weights[fold], statistics, max_components
        )

        coef, test_weights = np.zeros(shape), operands.test_weights[fold]
        for component in range(min_components):
            _add_outer(coef, slopes[component], directions[component])
        for target in range(target_count):
            multiply_gram(test_matrix, test_weights, coef[target], coef_products[target])
        for index in range(len(out)):
            component = min_components + index - 1
            # Each additional component costs one product, for any number of targets.
            if index > 0 and component < column_count:
                multiply_gram(test_matrix, test_weights, directions[component], product)
                _add_outer(coef, slopes[component], directions[component])
                _add_outer(coef_products, slopes[component], product)
            fold_error = 0.0
            for target in range(target_count):
                intercept, linear, quadratic = folds.train_y_mean[fold, target], 0.0, 0.0
                for j in range(column_count):
                    value = coef[target, j]
                    intercept -= mean[j] * value
                    linear += test_x[j] * value
                    quadratic += (coef_products[target, j] - 2 * test_xy[target, j]) * value
                residual_sum = linear - folds.test_y[fold, target]
                offset = intercept * (folds.test_total_weight[fold] * intercept + 2 * residual_sum)
                fold_error += max(folds.test_yy[fold, target] + quadratic + offset, 0.0)
            out[index] += fold_error


@kernel
def compute_submodel_errors(
    columns: Array,
    sizes: Array,
    operands: FoldMatrices,
    folds: FoldStatistics,
    min_components: int,
    max_components: int,
) -> Array:
    """Return the sums of squared errors, (n_submodels, max_components − min_components + 1).

    ``columns`` is the concatenation of the submodels, whose lengths are ``sizes``. Passing the
    records from Python costs as much as a small fit, so one call evaluates many submodels.
    """
    errors, start = np.zeros((len(sizes), max_components - min_components + 1)), 0
    for index in range(len(sizes)):
        submodel = columns[start : start + sizes[index]]
        _add_errors(submodel, operands, folds, min_components, errors[index])
        start += sizes[index]
    return errors
