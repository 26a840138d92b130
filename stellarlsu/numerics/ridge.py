"""Ridge regression with empirical Bayes penalties, and its leave-one-group-out residuals."""

from typing import NamedTuple

import numpy as np
lazy from scipy.linalg import blas, get_lapack_funcs

from stellarlsu.numerics import Array

# The minimum penalty as a fraction of a column's sum of squares, so that Cholesky succeeds.
_MIN_RELATIVE_PENALTY = 1e-12
# A pseudo-count of coefficients that shrinks each family's update toward no change.
_FAMILY_PSEUDO_COUNT = 5.0
# Iteration stops when the RMS change of the log penalties is below this.
_LOG_PENALTY_TOLERANCE = 0.3


class RidgeSolution(NamedTuple):
    """The solution β = (XᵀX + Λ)⁻¹ Xᵀy, for a diagonal penalty matrix Λ.

    Attributes
    ----------
    coef, penalty : ndarray, (n_columns,)
        β, and the diagonal of Λ.
    inverse_cholesky : ndarray, (n_columns, n_columns)
        The lower triangular R with RᵀR = (XᵀX + Λ)⁻¹.
    """

    coef: Array
    penalty: Array
    inverse_cholesky: Array


def compute_inverse_cholesky(matrix: Array, diagonal: Array) -> Array:
    """Return the lower triangular R, (n, n), with RᵀR = (matrix + diag(diagonal))⁻¹."""
    regularized = matrix.copy()
    regularized[np.diag_indices(len(regularized))] += diagonal
    factorize, invert = get_lapack_funcs(("potrf", "trtri"), (regularized,))
    factor, status = factorize(regularized.T, lower=True, overwrite_a=True)
    if status:
        raise np.linalg.LinAlgError(
            f"The normal equations are not positive definite (potrf returned {status})."
        )
    return invert(factor, lower=True, overwrite_c=True)[0]


def solve_ridge(gram: Array, moment: Array, penalty: Array) -> RidgeSolution:
    """Solve for β, given ``gram`` XᵀX, (n, n), ``moment`` Xᵀy, (n,), and ``penalty``, (n,)."""
    penalty = np.maximum(penalty, _MIN_RELATIVE_PENALTY * np.diag(gram))
    factor = compute_inverse_cholesky(gram, penalty)
    return RidgeSolution(factor.T @ (factor @ moment), penalty, factor)


def fit_ridge(
    design: Array,
    y: Array,
    n_independent: int,
    initial_penalty: Array,
    partitions: list[Array],
    max_iterations: int,
) -> RidgeSolution:
    """Fit, updating the penalties toward the maximum marginal likelihood (MacKay 1992).

    With degrees of freedom γⱼ = 1 − λⱼ [(XᵀX + Λ)⁻¹]ⱼⱼ and noise variance
    σ² = ‖y − Xβ‖² / (n − Σγ), each update divides a family's penalties by Σ λⱼβⱼ² / (σ² Σ γⱼ).

    Parameters
    ----------
    design : ndarray, (n_rows, n_columns)
        X, with each row multiplied by the square root of its weight.
    y : ndarray, (n_rows,)
        The target, weighted in the same way.
    n_independent : int
        n, the number of independent rows.
    initial_penalty : ndarray, (n_columns,)
    partitions : list of ndarray of int, (n_columns,)
        Each assigns the columns to families, whose penalties are scaled together.
    max_iterations : int
    """
    gram, moment = design.T @ design, y @ design
    solution = solve_ridge(gram, moment, initial_penalty)
    for _ in range(max_iterations):
        coef, penalty, factor = solution
        dof = np.maximum(1 - np.einsum("ij,ij->j", factor, factor) * penalty, 1e-12)
        variance = (((y - design @ coef) ** 2).sum() + 1e-30) / max(n_independent - dof.sum(), 1)
        prior_chi2 = coef**2 * penalty / variance
        ratio = np.full(len(coef), (prior_chi2.sum() + 0.5) / (dof.sum() + 0.5))
        for family in partitions:
            observed = np.bincount(family, prior_chi2 / ratio) + _FAMILY_PSEUDO_COUNT
            expected = np.bincount(family, dof) + _FAMILY_PSEUDO_COUNT
            ratio *= (observed / expected)[family]
        solution = solve_ridge(gram, moment, penalty / ratio)
        if np.average(np.log(ratio) ** 2, weights=dof) < _LOG_PENALTY_TOLERANCE**2:
            break
    return solution


def compute_held_out_residuals(
    design: Array, y: Array, solution: RidgeSolution, groups: Array
) -> tuple[Array, Array]:
    """Return each row's residual in a fit without its group, and its leverage; both (n_rows,).

    For a group G the residuals are (I − H_GG)⁻¹ (y − Xβ)_G, with H = X (XᵀX + Λ)⁻¹ Xᵀ. The
    leverage is the diagonal of H. ``groups`` holds group indices from 0.
    """
    whitened = blas.dtrmm(1.0, solution.inverse_cholesky, design.T, lower=True).T
    leverage = np.minimum(np.einsum("ij,ij->i", whitened, whitened), 1 - 1e-12)
    residual = y - design @ solution.coef
    held_out, group_sizes = residual / (1 - leverage), np.bincount(groups)[groups]
    order = np.argsort(groups, kind="stable")
    for size in np.unique(group_sizes[group_sizes > 1]):
        rows = order[group_sizes[order] == size].reshape(-1, size)
        block = whitened[rows]
        complement = (1 + 1e-12) * np.eye(size) - block @ block.mT
        held_out[rows] = np.linalg.solve(complement, residual[rows, None])[..., 0]
    return held_out, leverage
