"""Randomized truncated singular value decomposition."""

import numpy as np

from stellarlsu.numerics import Array

_OVERSAMPLING = 8
_POWER_ITERATIONS = 2


def compute_leading_directions(matrix: Array, n_directions: int) -> Array:
    """Return the leading right singular vectors of ``matrix``, as (n_directions, n_columns).

    For an orthonormal basis Q of (AAᵀ)² AΩ with a seeded Gaussian Ω, they are those of QᵀA.
    """
    shape = matrix.shape[1], min(n_directions + _OVERSAMPLING, *matrix.shape)
    sketch = matrix @ np.random.default_rng(0).normal(size=shape).astype(matrix.dtype)
    for _ in range(_POWER_ITERATIONS):
        sketch = matrix @ (matrix.T @ np.linalg.qr(sketch)[0])
    projected = np.linalg.qr(sketch)[0].T @ matrix
    return np.linalg.svd(projected, full_matrices=False)[2][:n_directions]
