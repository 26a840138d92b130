"""Backward elimination by the validation error of least squares."""

import numpy as np

from stellarlsu.numerics import Array
from stellarlsu.numerics.compiled import kernel
from stellarlsu.numerics.moments import Moments

# Rounding error accumulates in the updated inverse, so it is recomputed after this many updates.
_REINVERSION_INTERVAL = 16


@kernel
def _compute_removal_errors(residual: Array, influence: Array, factors: Array) -> Array:
    """Return mean(abs(residual + factors[j] × influence[j])) for each column j."""
    errors = np.zeros(len(factors))
    for j in range(len(factors)):
        total, row = 0.0, influence[j]
        for i in range(len(residual)):
            total += abs(residual[i] + factors[j] * row[i])
        errors[j] = total / len(residual)
    return errors


@kernel
def _subtract_outer(matrix: Array, left: Array, right: Array) -> None:
    for j in range(len(left)):
        row = matrix[j]
        for i in range(len(right) if left[j] else 0):
            row[i] -= left[j] * right[i]


def eliminate_columns(
    training: Moments, X: Array, y: Array, feature_count: int
) -> tuple[list[int], Array]:
    """Repeatedly remove the column whose removal gives the lowest mean absolute error (MAE).

    With H the inverse Gram matrix and b the OLS coefficients, removing column j is a rank-one
    update, so no candidate is refitted::

        b ← b − H_j b_j / H_jj,    H ← H − H_j H_jᵀ / H_jj

    Parameters
    ----------
    training : Moments
        Of the training rows. The columns must be linearly independent.
    X, y : ndarray, (n_rows, n_columns) and (n_rows,)
        The validation rows.
    feature_count : int
        The number of columns to retain.

    Returns
    -------
    eliminated : list of int
        The removed columns, in order.
    errors : ndarray, (len(eliminated) + 1,)
        The validation MAE at the start and after each removal, in the unit of ``y``.
    """
    norm = np.sqrt(np.diag(training.xx))
    gram, target = training.xx / np.outer(norm, norm), training.xy / norm
    validation = np.ascontiguousarray(((X - training.x_mean) / norm).T)
    remaining = np.arange(len(norm))
    eliminated: list[int] = []
    errors: list[float] = []
    while True:
        submatrix = gram[np.ix_(remaining, remaining)]
        inverse, coef = np.linalg.inv(submatrix), np.linalg.solve(submatrix, target[remaining])
        residual = y - training.y_mean - coef @ validation[remaining]
        errors = errors or [np.abs(residual).mean()]
        if len(remaining) <= feature_count:
            return eliminated, np.array(errors)
        influence, active_mask = inverse @ validation[remaining], np.ones(len(remaining), bool)
        for _ in range(min(_REINVERSION_INTERVAL, len(remaining) - feature_count)):
            factors = coef / np.where(active_mask, np.diag(inverse), np.inf)
            removal_errors = _compute_removal_errors(residual, influence, factors)
            index = int(np.where(active_mask, removal_errors, np.inf).argmin())
            eliminated.append(int(remaining[index]))
            errors.append(removal_errors[index])
            active_mask[index] = False
            residual += factors[index] * influence[index]
            ratio = active_mask * inverse[index] / inverse[index, index]
            coef -= ratio * coef[index]
            _subtract_outer(influence, ratio, influence[index].copy())
            inverse -= np.outer(ratio, inverse[index])
        remaining = remaining[active_mask]
