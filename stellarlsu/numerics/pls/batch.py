"""Batches of wide PLS fits, which share one matrix product per component."""

from collections.abc import Callable

import numpy as np

from stellarlsu.numerics import Array
from stellarlsu.numerics.compiled import kernel
from stellarlsu.numerics.pls.kernels import (
    FLOAT32_RANK_TOLERANCE,
    FLOAT64_RANK_TOLERANCE,
    complete_component,
    compute_direction,
)
from stellarlsu.numerics.pls.records import ColumnStatistics, Components, Workspace

# Enough fits for BLAS to approach its peak throughput, and few enough to divide among threads.
BATCH_SIZE = 64

# Multiplies each fit's direction by that fit's XᵀWX. Both arrays are (n_fits, n_columns).
type GramOperator = Callable[[Array], Array]


def fit_batch(
    multiply: GramOperator, statistics: ColumnStatistics, n_components: int
) -> Components:
    """Run the recurrence for several fits. Both records have a leading axis of fits."""
    fit_count, target_count, column_count = statistics.covariance.shape
    workspaces = Workspace(
        rotations=np.empty((fit_count, n_components, column_count)),
        loadings=np.empty((fit_count, n_components, column_count)),
        residual_covariance=np.empty((fit_count, target_count, column_count)),
        matrix_powers=np.empty((fit_count, 2, target_count, target_count)),
    )
    directions = np.empty((fit_count, column_count))
    slopes = np.empty((fit_count, n_components, target_count))
    for component in range(n_components):
        _compute_directions(statistics, workspaces, component, directions)
        products = multiply(directions)
        is_float32 = products.dtype == np.float32
        tolerance = FLOAT32_RANK_TOLERANCE if is_float32 else FLOAT64_RANK_TOLERANCE
        products = np.asarray(products, float, "C")
        _complete_components(statistics, workspaces, component, products, tolerance, slopes)
    rotations = workspaces.rotations
    return Components(np.multiply(rotations, statistics.scale[:, None], out=rotations), slopes)


def make_row_operator(X: Array, weights: Array) -> GramOperator:
    """Multiply by XᵀWX in the dtype of ``X``. ``weights`` is (n_rows,) or (n_fits, n_rows)."""
    weights = weights.astype(X.dtype)
    return lambda directions: (directions.astype(X.dtype, copy=False) @ X.T * weights) @ X


def make_gram_operator(gram: Array) -> GramOperator:
    """Multiply by a Gram matrix that all fits share, in its dtype."""
    return lambda directions: directions.astype(gram.dtype, copy=False) @ gram


@kernel
def _get_fit_records(
    statistics: ColumnStatistics, workspaces: Workspace, fit: int
) -> tuple[ColumnStatistics, Workspace]:
    """Return views of the records of one fit."""
    fit_statistics = ColumnStatistics(
        statistics.total_weight[fit],  # type: ignore[index]
        statistics.mean[fit],
        statistics.scale[fit],
        statistics.sum_squares[fit],
        statistics.covariance[fit],
    )
    return fit_statistics, Workspace(
        workspaces.rotations[fit],
        workspaces.loadings[fit],
        workspaces.residual_covariance[fit],
        workspaces.matrix_powers[fit],
    )


@kernel
def _compute_directions(
    statistics: ColumnStatistics, workspaces: Workspace, component: int, directions: Array
) -> None:
    for fit in range(len(directions)):
        fit_statistics, workspace = _get_fit_records(statistics, workspaces, fit)
        compute_direction(fit_statistics, workspace, component, directions[fit])


@kernel
def _complete_components(
    statistics: ColumnStatistics,
    workspaces: Workspace,
    component: int,
    products: Array,
    tolerance: float,
    slopes: Array,
) -> None:
    for fit in range(len(products)):
        fit_statistics, workspace = _get_fit_records(statistics, workspaces, fit)
        complete_component(
            fit_statistics, workspace, component, products[fit], tolerance, slopes[fit, component]
        )


@kernel
def sum_squared_residuals(scores: Array, slopes: Array, y: Array, weights: Array) -> Array:
    """Compute Σ w (ŷ − y)² over rows and targets, for a base model and each additional component.

    Parameters
    ----------
    scores : ndarray, (n_fits, n_targets + n_additional, n_rows)
        The base model's prediction of each target, then the scores of the additional components.
    slopes : ndarray, (n_fits, n_additional, n_targets)
        The slopes of the additional components.
    y : ndarray, (n_targets, n_rows)
        The targets, minus their training means.
    weights : ndarray, (n_rows,)
        The row weights w.

    Returns
    -------
    ndarray, (n_fits, n_additional + 1)
    """
    fit_count, additional_count, target_count = slopes.shape
    errors, residual = np.zeros((fit_count, additional_count + 1)), np.empty(len(weights))
    for fit in range(fit_count):
        for target in range(target_count):
            for i in range(len(weights)):
                residual[i] = -y[target, i]
            for step in range(additional_count + 1):
                score = scores[fit, target if step == 0 else target_count + step - 1]
                slope, total = 1.0 if step == 0 else slopes[fit, step - 1, target], 0.0
                for i in range(len(weights)):
                    residual[i] += slope * score[i]
                    total += weights[i] * residual[i] * residual[i]
                errors[fit, step] += total
    return errors
