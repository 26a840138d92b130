"""The multi-task lasso on a Gram matrix, by Newton's method on a working set of columns.

For standardized features Z and labels Y, with a row b_j of B for each feature, it minimizes::

    ‖Y − Z B‖² / (2 n_rows) + α Σ_j ‖b_j‖

The solution is a ridge regression in which feature j has the prior variance v_j = ‖b_j‖ / α
(Argyriou, Evgeniou & Pontil 2008). With G = ZᵀZ / n_rows, C = ZᵀY / n_rows and V = diag(v)::

    R = (I + G V)⁻¹ C,    B = V R,    f(v) = ½ Σ_j v_j (α² − r_j · c_j)

The objective f is smooth and convex for v ≥ 0. Newton's method therefore needs a few steps where,
on columns as collinear as a spectrum's, coordinate descent needs thousands.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls

from stellarlsu.numerics import Array
from stellarlsu.selectors._gram import DEPENDENCE_TOLERANCE, LazyGram

# Each step multiplies α by a factor in this range, so that one solution warm-starts the next.
_ALPHA_FACTOR_RANGE = 0.5, 0.9
# The tolerance of the Karush–Kuhn–Tucker (KKT) conditions, relative to α.
_KKT_TOLERANCE = 1e-6
# Below this fraction of the initial α, the residual is rounding error.
_MIN_RELATIVE_ALPHA = 1e-6
# Adjacent columns violate the KKT conditions together, and few of them stay active.
_MAX_ENTERING_COLUMNS = 24
# Both loops converge far sooner, unless rounding error stalls them.
_MAX_NEWTON_STEPS, _MAX_STEP_HALVINGS = 50, 20


class GroupLassoSolution(NamedTuple):
    """The solution at one penalty.

    Attributes
    ----------
    alpha : float
        The penalty α.
    active, variance : ndarray, (n_active,)
        The columns with nonzero coefficients, and their prior variances v.
    coef : ndarray, (n_active, n_labels)
        Their rows of B.
    """

    alpha: float
    active: Array
    variance: Array
    coef: Array


def solve_for_feature_count(gram: LazyGram, feature_count: int) -> GroupLassoSolution:
    """Decrease α until ``feature_count`` columns are active, and bisect after an overshoot.

    Fewer are active if the fit becomes exact first, and more if several enter at the same α.
    """
    max_alpha = float(np.linalg.norm(gram.target_covariance, axis=0).max())
    no_coef = np.empty((0, len(gram.target_covariance)))
    sparser = denser = GroupLassoSolution(max_alpha, np.empty(0, int), np.empty(0), no_coef)
    while len(denser.active) < feature_count and denser.alpha > _MIN_RELATIVE_ALPHA * max_alpha:
        # The number of active columns is roughly proportional to 1 / α.
        factor = float(np.clip(len(denser.active) / feature_count, *_ALPHA_FACTOR_RANGE))
        sparser, denser = denser, _solve_for_alpha(gram, factor * denser.alpha, denser)
    while (
        len(denser.active) > feature_count
        and sparser.alpha > (1 + 10 * _KKT_TOLERANCE) * denser.alpha
    ):
        sparser_count = len(sparser.active)
        fraction = (feature_count - sparser_count) / (len(denser.active) - sparser_count)
        # Columns may enter together, so each step must shrink the bracket by at least 20%.
        fraction = min(max(fraction, 0.2), 0.8)
        alpha = sparser.alpha * (denser.alpha / sparser.alpha) ** fraction
        trial = _solve_for_alpha(gram, alpha, denser if fraction > 0.5 else sparser)
        sparser, denser = (trial, denser) if len(trial.active) < feature_count else (sparser, trial)
    return denser


def _solve_for_alpha(
    gram: LazyGram, alpha: float, warm_start: GroupLassoSolution
) -> GroupLassoSolution:
    """Solve on a working set, and extend it until no other column violates ‖r_j‖ ≤ α."""
    _, active, variance, coef = warm_start
    column_count = len(gram.varying_mask)
    residual_norms = np.zeros(column_count)

    def get_gram_rows(columns: Array) -> Array:
        prefetch_keys = -residual_norms
        rows = [gram.get_column(column, prefetch_keys) for column in columns]
        return np.reshape(rows, (len(columns), column_count))

    working_set = active[:0]
    for _ in range(column_count):
        residual_covariance = gram.target_covariance - coef.T @ get_gram_rows(active)
        residual_norms = np.linalg.norm(residual_covariance, axis=0)
        violation_mask = residual_norms > (1 + 2 * _KKT_TOLERANCE) * alpha
        violation_mask[active] = violation_mask[working_set] = False
        if len(working_set) and not violation_mask.any():
            break
        ranking = np.argsort(-residual_norms[violation_mask], kind="stable")
        entering = np.flatnonzero(violation_mask)[ranking[:_MAX_ENTERING_COLUMNS]]
        working_set = np.concatenate([active, entering])
        submatrix = get_gram_rows(working_set)[:, working_set]
        # Duplicates of a column would split its coefficient, and each count as active.
        unique_mask = ~(np.triu(np.abs(submatrix), 1) > 1 - DEPENDENCE_TOLERANCE).any(axis=0)
        working_set = working_set[unique_mask]
        submatrix = submatrix[np.ix_(unique_mask, unique_mask)]
        variance = np.pad(variance, (0, len(working_set) - len(active)))
        covariance = gram.target_covariance.T[working_set]
        variance, coef = _minimize_objective(submatrix, covariance, alpha, variance)
        active, variance, coef = (array[variance > 0] for array in (working_set, variance, coef))
    return GroupLassoSolution(alpha, active, variance, coef)


def _minimize_objective(
    gram: Array, covariance: Array, alpha: float, variance: Array
) -> tuple[Array, Array]:
    """Minimize f from the initial ``variance``, given G and C. Returns v and B."""

    def evaluate_objective(variance: Array) -> tuple[float, Array, Array]:
        """Return 2 f, R and (I + G V)⁻¹."""
        inverse = np.linalg.inv(np.eye(len(gram)) + gram * variance)
        residual = inverse @ covariance
        return variance @ (alpha**2 - np.vecdot(residual, covariance)), residual, inverse

    objective, residual, inverse = evaluate_objective(variance)
    for _ in range(_MAX_NEWTON_STEPS):
        gradient = (alpha**2 - np.vecdot(residual, residual)) / 2
        if np.where(variance > 0, np.abs(gradient), -gradient).max() < _KKT_TOLERANCE * alpha**2:
            break
        hessian = (inverse @ gram) * (residual @ residual.T)
        step = _compute_bounded_step(gradient, hessian, variance)
        for halving_count in range(_MAX_STEP_HALVINGS):
            trial = variance + step / 2**halving_count
            trial_objective, trial_residual, trial_inverse = evaluate_objective(trial)
            # Near the minimum, the decrease is smaller than the objective's rounding error.
            if trial_objective <= objective + 1e-11 * abs(objective):
                break
        else:
            break
        variance, objective = trial, trial_objective
        residual, inverse = trial_residual, trial_inverse
    return variance, variance[:, None] * residual


def _compute_bounded_step(gradient: Array, hessian: Array, variance: Array) -> Array:
    """Return the step d that minimizes gradient · d + ½ dᵀ hessian d, with variance + d ≥ 0."""
    eigenvalues, eigenvectors = np.linalg.eigh(hessian)
    # Collinear columns make the Hessian singular.
    sqrt_eigenvalues = np.sqrt(np.maximum(eigenvalues, 1e-12 * eigenvalues[-1]))
    factor = sqrt_eigenvalues[:, None] * eigenvectors.T
    target = factor @ variance - gradient @ eigenvectors / sqrt_eigenvalues
    return nnls(factor, target, maxiter=_MAX_NEWTON_STEPS * len(target))[0] - variance
