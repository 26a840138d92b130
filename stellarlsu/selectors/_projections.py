"""The chains of the successive projections algorithm."""

import numpy as np

from stellarlsu.numerics import Array
from stellarlsu.numerics.compiled import kernel

# A column with a smaller fraction of its variance outside the chain's span is linearly dependent.
_DEPENDENCE_TOLERANCE = 1e-12


@kernel
def compute_projection_chains(gram: Array, starts: Array, length: int) -> Array:
    """From each start, repeatedly append the column of largest norm orthogonal to the chain.

    This is the pivot order of a pivoted Cholesky factorization G = L Lᵀ, in which the residual of
    column j is G_jj − Σ_k L_jk². A residual never increases, so it is updated only while it could
    still be the maximum.

    Parameters
    ----------
    gram : ndarray, (n_columns, n_columns)
        G = XᵀX, for centered X.
    starts : ndarray of int, (n_chains,)
        The first column of each chain.
    length : int
        The number of columns in a chain.

    Returns
    -------
    ndarray of int, (n_chains, length)
        Column indices, padded with -1 once no linearly independent column remains.
    """
    column_count = len(gram)
    chains = np.full((len(starts), length), -1)
    cholesky, pivot_rows = np.empty((column_count, length)), np.empty((length, length))
    variance, residual = np.empty(column_count), np.empty(column_count)
    inverse_pivots, update_counts = np.empty(length), np.empty(column_count, np.int64)
    for j in range(column_count):
        variance[j] = gram[j, j]
    for chain_index in range(len(starts)):
        chain, pivot, previous_candidate = chains[chain_index], starts[chain_index], 0
        for j in range(column_count):
            residual[j], update_counts[j] = variance[j], 0
        for step in range(length):
            chain[step] = pivot
            if step + 1 == length:
                break
            inverse_pivots[step], residual[pivot] = 1 / np.sqrt(residual[pivot]), 0.0
            for i in range(step):
                pivot_rows[step, i] = cholesky[pivot, i]
            # A candidate of the previous step goes first: its large residual prunes most columns.
            first_candidate, pivot, max_residual = previous_candidate, -1, 0.0
            for index in range(-1, column_count):
                j = first_candidate if index < 0 else index
                if residual[j] <= max_residual:
                    continue
                while update_counts[j] <= step and residual[j] > max_residual:
                    level = update_counts[j]
                    entry = gram[chain[level], j]
                    for i in range(level):
                        entry -= cholesky[j, i] * pivot_rows[level, i]
                    entry *= inverse_pivots[level]
                    cholesky[j, level], update_counts[j] = entry, level + 1
                    residual[j] -= entry * entry
                    if residual[j] <= _DEPENDENCE_TOLERANCE * variance[j]:
                        residual[j] = 0.0
                if residual[j] > max_residual:
                    previous_candidate, pivot, max_residual = max(pivot, 0), j, residual[j]
            if pivot < 0:
                break
    return chains
