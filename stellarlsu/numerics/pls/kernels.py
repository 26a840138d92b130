"""The PLS recurrence: the improved kernel algorithm of Dayal & MacGregor (1997).

With X centered and scaled, row weights W, G = XᵀWX and C = YᵀWX, component a is::

    w = the leading right singular vector of C, of unit norm
    r = w − Σ_{b<a} (p_b · w) r_b
    p = G r / (rᵀ G r)
    q = C r / (rᵀ G r)
    C ← C − (C r) pᵀ

and the coefficients are B = Σ_a q_a r_aᵀ. The rows enter only through the product G r, which is
most of the cost. It can be computed from the rows or from a Gram matrix, and all targets (PLS2)
share it.
"""

import numpy as np

from stellarlsu.numerics import Array
from stellarlsu.numerics.compiled import kernel
from stellarlsu.numerics.pls.records import ColumnStatistics, ColumnSums, Workspace

# A component with a smaller fraction of the total variance is rounding error, and ends the fit.
FLOAT64_RANK_TOLERANCE, FLOAT32_RANK_TOLERANCE = 1e-14, 1e-8

# Enough to separate any two eigenvalues that differ in double precision.
_MAX_SQUARINGS = 60
# The residual covariance of an exact fit can be so small that squaring it underflows.
_MIN_TRACE = 1e-100


@kernel
def compute_column_sums(X: Array, y: Array, weights: Array) -> ColumnSums:
    """Sum over the rows of ``X``, (n_rows, n_columns); ``y`` is (n_targets, n_rows)."""
    row_count, column_count = X.shape
    x, xx, xy = np.zeros(column_count), np.zeros(column_count), np.zeros((len(y), column_count))
    for i in range(row_count):
        weight = weights[i]
        if weight == 0:
            continue
        for j in range(column_count):
            weighted_x = weight * X[i, j]
            x[j] += weighted_x
            xx[j] += weighted_x * X[i, j]
        for target in range(len(y)):
            weighted_y = weight * y[target, i]
            for j in range(column_count):
                xy[target, j] += weighted_y * X[i, j]
    return ColumnSums(x, xx, xy)


@kernel
def take_submatrix(matrix: Array, rows: Array, columns: Array, out: Array) -> Array:
    """Copy ``matrix[np.ix_(rows, columns)]`` into ``out``, several times faster than indexing."""
    for i in range(len(rows)):
        source, destination = matrix[rows[i]], out[i]
        for j in range(len(columns)):
            destination[j] = source[np.uintp(columns[j])]
    return out


@kernel
def _compute_leading_direction(covariance: Array, powers: Array, out: Array) -> None:
    """Write Cᵀv to ``out``, unnormalized, where v is the leading eigenvector of CCᵀ.

    C is ``covariance``, (n_targets, n_columns). Squaring CCᵀ until it has rank one is several
    times faster than a call to LAPACK. The two matrices of ``powers`` alternate as the result.
    """
    target_count, column_count = covariance.shape
    for row in range(target_count):
        for column in range(row + 1):
            total = 0.0
            for j in range(column_count):
                total += covariance[row, j] * covariance[column, j]
            powers[0, row, column] = powers[0, column, row] = total
    current, trace = 0, 0.0
    for target in range(target_count):
        trace += powers[0, target, target]
    for _ in range(_MAX_SQUARINGS if trace > _MIN_TRACE else 0):
        inverse_trace, trace = 1 / trace, 0.0
        for row in range(target_count):
            for column in range(row + 1):
                total = 0.0
                for i in range(target_count):
                    total += powers[current, row, i] * powers[current, column, i]
                entry = total * inverse_trace * inverse_trace
                powers[1 - current, row, column] = powers[1 - current, column, row] = entry
            trace += powers[1 - current, row, row]
        current = 1 - current
        # The other eigenvalues are of order (1 − trace)² relative to the leading one.
        if 1 - trace < 1e-7:
            break
    pivot = 0
    for target in range(target_count):
        if powers[current, target, target] > powers[current, pivot, pivot]:
            pivot = target
    for j in range(column_count):
        out[j] = 0.0
    for target in range(target_count):
        weight = powers[current, pivot, target]
        for j in range(column_count):
            out[j] += weight * covariance[target, j]


@kernel
def compute_direction(
    statistics: ColumnStatistics, workspace: Workspace, component: int, direction: Array
) -> None:
    """Compute the rotation r of ``component``, and write scale × r to ``direction``, (n_columns,).

    The caller multiplies ``direction`` by XᵀWX, and passes the product to `complete_component`.
    """
    covariance, scale = statistics.covariance, statistics.scale
    rotations, loadings, residual, matrix_powers = workspace
    target_count, column_count = residual.shape
    if component == 0:
        for target in range(target_count):
            for j in range(column_count):
                residual[target, j] = covariance[target, j] * scale[j]
    if target_count == 1:
        for j in range(column_count):
            direction[j] = residual[0, j]
    else:
        _compute_leading_direction(residual, matrix_powers, direction)
    squared_norm = 0.0
    for j in range(column_count):
        squared_norm += direction[j] * direction[j]
    inverse_norm = 1 / np.sqrt(squared_norm) if squared_norm > 0 else 0.0
    rotation = rotations[component]
    for j in range(column_count):
        rotation[j] = direction[j] * inverse_norm
    # For one target only the last term is nonzero in exact arithmetic; the others cancel rounding.
    for previous in range(component):
        projection = 0.0
        for j in range(column_count):
            projection += loadings[previous, j] * direction[j]
        projection *= inverse_norm
        for j in range(column_count):
            rotation[j] -= projection * rotations[previous, j]
    for j in range(column_count):
        direction[j] = rotation[j] * scale[j]


@kernel
def complete_component(
    statistics: ColumnStatistics,
    workspace: Workspace,
    component: int,
    product: Array,
    rank_tolerance: float,
    slopes: Array,
) -> None:
    """Compute the loading p of ``component``, write q to ``slopes``, (n_targets,), and deflate C.

    ``product``, (n_columns,), is the uncentered XᵀWX times the component's direction. A component
    beyond the numerical rank has zero slopes.
    """
    total_weight, mean, scale, sum_squares, _ = statistics
    residual = workspace.residual_covariance
    rotation, loading = workspace.rotations[component], workspace.loadings[component]
    column_count = len(product)
    mean_score = squared_norm = trace = variance = 0.0
    for j in range(column_count):
        mean_score += mean[j] * scale[j] * rotation[j]
        squared_norm += rotation[j] * rotation[j]
        trace += sum_squares[j]
    for j in range(column_count):
        loading[j] = (product[j] - total_weight * mean_score * mean[j]) * scale[j]
        variance += loading[j] * rotation[j]
    is_within_rank = variance > rank_tolerance * trace * max(squared_norm, 1.0)
    inverse_variance = 1 / variance if is_within_rank else 0.0
    for j in range(column_count):
        loading[j] *= inverse_variance
    for target in range(len(slopes)):
        score_covariance = 0.0
        for j in range(column_count):
            score_covariance += rotation[j] * residual[target, j]
        for j in range(column_count):
            deflated = residual[target, j] - score_covariance * loading[j]
            residual[target, j] = deflated if is_within_rank else 0.0
        slopes[target] = score_covariance * inverse_variance


@kernel
def multiply_gram(matrix: Array, weights: Array, vector: Array, out: Array) -> None:
    """Write XᵀWX @ ``vector`` to ``out``, both (n_columns,).

    ``matrix`` is X, with ``weights`` of shape (n_rows,). If ``weights`` is empty, it is XᵀWX.
    """
    column_count = len(vector)
    if len(weights) == 0:
        # Four rows share each load of the vector. The final block may repeat the last row.
        last = column_count - 1
        for row0 in range(0, column_count, 4):
            row1, row2, row3 = min(row0 + 1, last), min(row0 + 2, last), min(row0 + 3, last)
            sum0 = sum1 = sum2 = sum3 = 0.0
            for j in range(column_count):
                sum0 += matrix[row0, j] * vector[j]
                sum1 += matrix[row1, j] * vector[j]
                sum2 += matrix[row2, j] * vector[j]
                sum3 += matrix[row3, j] * vector[j]
            out[row0], out[row1], out[row2], out[row3] = sum0, sum1, sum2, sum3
        return
    for j in range(column_count):
        out[j] = 0.0
    for i in range(len(weights)):
        if weights[i] != 0:
            score = 0.0
            for j in range(column_count):
                score += matrix[i, j] * vector[j]
            score *= weights[i]
            for j in range(column_count):
                out[j] += score * matrix[i, j]


@kernel
def fit_components(
    matrix: Array, weights: Array, statistics: ColumnStatistics, n_components: int
) -> tuple[Array, Array]:
    """Run the recurrence for one fit. ``matrix`` and ``weights`` are as in `multiply_gram`.

    Returns the fields of `Components` as a plain tuple, which numba converts several times faster.
    """
    target_count, column_count = statistics.covariance.shape
    directions = np.zeros((n_components, column_count))
    slopes, product = np.zeros((n_components, target_count)), np.empty(column_count)
    workspace = Workspace(
        np.empty((n_components, column_count)),
        np.empty((n_components, column_count)),
        np.empty((target_count, column_count)),
        np.empty((2, target_count, target_count)),
    )
    for component in range(min(n_components, column_count)):
        compute_direction(statistics, workspace, component, directions[component])
        multiply_gram(matrix, weights, directions[component], product)
        complete_component(
            statistics, workspace, component, product, FLOAT64_RANK_TOLERANCE, slopes[component]
        )
    return directions, slopes
