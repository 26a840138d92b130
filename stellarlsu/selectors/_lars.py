"""Forward selection on a Gram matrix: least angle regression (LARS), and forward stepwise."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_solve, solve_triangular

from stellarlsu.numerics import Array
from stellarlsu.selectors._gram import DEPENDENCE_TOLERANCE, LazyGram

# Below this fraction of the initial α, the residual is rounding error.
_MIN_RELATIVE_ALPHA = 1e-12


class LassoPath(NamedTuple):
    """The piecewise linear path of the lasso, in the unit of the target.

    Attributes
    ----------
    active : list of int
        The active columns at the last knot.
    alphas : ndarray, (n_knots,)
        The penalty at each knot.
    coefs : ndarray, (n_columns, n_knots)
        The coefficients of the standardized columns.
    """

    active: list[int]
    alphas: Array
    coefs: Array


def compute_lasso_path(gram: LazyGram, feature_count: int, ridge: float = 0.0) -> LassoPath:
    """Decrease α until ``feature_count`` coefficients are nonzero (Efron et al. 2004).

    For standardized columns Z, the coefficients b at each knot minimize::

        ‖y − Z b‖² / (2 n_rows) + α ‖b‖₁ + ridge ‖b‖² / 2

    which is the elastic net if ``ridge`` > 0. The path ends earlier if the fit is exact or no
    linearly independent column remains.
    """
    correlation = gram.target_covariance.copy()
    coef, candidate_mask = np.zeros(len(correlation)), gram.varying_mask.copy()
    dependent_mask = np.zeros_like(candidate_mask)
    gram_rows = np.empty((feature_count, len(coef)))
    cholesky = np.zeros((feature_count, feature_count))
    active: list[int] = []
    alpha = np.abs(correlation).max()
    alphas, coefs = [alpha], [coef.copy()]
    # The column with the lowest value enters next. After the first knot, it is the step in α.
    entry_steps = -np.abs(correlation)
    entering: int | None = int(entry_steps.argmin())
    dropped: int | None = None
    for _ in range(50 * feature_count + len(coef)):
        if alpha <= _MIN_RELATIVE_ALPHA * alphas[0]:
            break
        size = len(active)
        if entering is not None:
            column = gram.get_column(entering, entry_steps)
            row = solve_triangular(
                cholesky[:size, :size], column[active], lower=True, check_finite=False
            )
            pivot = column[entering] + ridge - row @ row
            candidate_mask[entering] = False
            dependent_mask[entering] = pivot <= DEPENDENCE_TOLERANCE
            if pivot > DEPENDENCE_TOLERANCE:
                cholesky[size, :size], cholesky[size, size] = row, np.sqrt(pivot)
                gram_rows[size] = column
                gram_rows[size, entering] += ridge
                active.append(entering)
                size += 1
        direction = cho_solve(
            (cholesky[:size, :size], True), np.sign(correlation[active]), check_finite=False
        )
        slope = direction @ gram_rows[:size]
        # The steps at which a correlation reaches +α or −α, and at which a coefficient reaches 0.
        with np.errstate(divide="ignore", invalid="ignore"):
            upper_steps = np.where(slope < 1, (alpha - correlation) / (1 - slope), np.inf)
            lower_steps = np.where(slope > -1, (alpha + correlation) / (1 + slope), np.inf)
            exit_steps = np.where(coef[active] * direction < 0, -coef[active] / direction, np.inf)
        if dropped is not None:
            # The dropped column is still on its bound, and must not re-enter with a zero step.
            (upper_steps if correlation[dropped] > 0 else lower_steps)[dropped] = np.inf
        bound_steps = np.maximum(np.minimum(upper_steps, lower_steps), 0)
        entry_steps = np.where(candidate_mask, bound_steps, np.inf)
        step = min(entry_steps.min(), exit_steps.min(), alpha)
        coef[active] += step * direction
        correlation -= step * slope
        alpha -= step
        if step == exit_steps.min():
            index = int(exit_steps.argmin())
            entering, dropped = None, active.pop(index)
            coef[dropped], candidate_mask[dropped] = 0, True
            candidate_mask |= dependent_mask
            dependent_mask[:] = False
            gram_rows[index : size - 1] = gram_rows[index + 1 : size]
            cholesky[: size - 1, : size - 1] = _downdate_cholesky(cholesky[:size, :size], index)
        else:
            entering, dropped = int(entry_steps.argmin()), None
        alphas.append(alpha)
        coefs.append(coef.copy())
        if len(active) == feature_count:
            break
    return LassoPath(active, np.array(alphas), np.array(coefs).T)


def _downdate_cholesky(cholesky: Array, index: int) -> Array:
    """Return the lower triangular factor of the matrix without row and column ``index``."""
    reduced = np.delete(cholesky, index, axis=0)
    reduced[index:, index:-1] = np.transpose(np.linalg.qr(reduced[index:, index:].T, "r"))
    return reduced[:, :-1]


def select_stepwise(gram: LazyGram, feature_count: int) -> tuple[list[int], Array]:
    """Greedily add the column that most reduces the mean squared error of OLS.

    The gain of a column is cov(z, y)² / var(z), where z is its component orthogonal to the
    selected columns. Returns at most ``feature_count`` columns in order of selection, and their
    gains in the squared unit of the target.
    """
    covariance, residual_variance = gram.target_covariance.copy(), gram.varying_mask.astype(float)
    basis, selected_gains = np.empty((feature_count, len(covariance))), []
    selected: list[int] = []
    for size in range(feature_count):
        independent_mask = residual_variance > DEPENDENCE_TOLERANCE
        if not independent_mask.any():
            break
        gains = covariance**2 / np.maximum(residual_variance, DEPENDENCE_TOLERANCE)
        gains = np.where(independent_mask, gains, -1)
        selected.append(column := int(gains.argmax()))
        selected_gains.append(gains[column])
        norm = np.sqrt(residual_variance[column])
        basis[size] = (gram.get_column(column, -gains) - basis[:size, column] @ basis[:size]) / norm
        covariance -= basis[size] * covariance[column] / norm
        residual_variance -= basis[size] ** 2
        residual_variance[column] = 0
    return selected, np.array(selected_gains)
