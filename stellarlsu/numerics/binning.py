"""Reductions over pixels: weighted sums of rows, and sums over fixed-size bins."""

import numpy as np

from stellarlsu.numerics import Array
from stellarlsu.numerics.compiled import kernel


def compute_bin_means(values: Array, bin_size: int) -> Array:
    """Average ``values``, (n_rows, n_pixels), over each complete bin. Returns (n_rows, n_bins)."""
    n_binned = bin_size * (values.shape[1] // bin_size)
    return np.einsum("rbp->rb", values[:, :n_binned].reshape(len(values), -1, bin_size)) / bin_size


@kernel
def compute_weighted_sums(values: Array, weights: Array) -> Array:
    """Return ``values @ weights``, (n_rows,), in float64 without a float64 copy of ``values``."""
    sums = np.empty(len(values))
    for row in range(len(values)):
        total = 0.0
        for i in range(len(weights)):
            total += values[row, i] * weights[i]
        sums[row] = total
    return sums


def distribute_over_bins(weights: Array, low: Array, high: Array, edges: Array) -> Array:
    """Distribute each weight uniformly over its interval, and integrate over bins.

    result[r, b] = Σⱼ weights[r, j] |[lowⱼ, highⱼ] ∩ [edges_b, edges_b+1]| / (highⱼ − lowⱼ)

    Parameters
    ----------
    weights : ndarray, (n_rows, n_intervals)
        Non-negative weights.
    low, high : ndarray, (n_intervals,)
        Positive interval limits, in the unit of ``edges``.
    edges : ndarray, (n_bins + 1,)
        Increasing bin edges.

    Returns
    -------
    ndarray, (n_rows, n_bins)
    """
    knots = np.concatenate([low, high])
    order = np.argsort(knots)
    # The lower bound prevents a division by zero for an empty interval.
    density = weights / np.maximum(high - low, 1e-9 * high)
    total_density = np.cumsum(np.hstack([density, -density])[:, order], axis=1)[:, :-1]
    cumulative = np.cumsum(total_density * np.diff(knots[order]), axis=1)
    sums = [np.diff(np.interp(edges, knots[order], np.append(0, row))) for row in cumulative]
    return np.maximum(sums, 0)
