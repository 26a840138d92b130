"""Conversions between stacks of covariance matrices, variances and correlations."""

import numpy as np

from stellarlsu.numerics import Array


def get_variances(covariance: Array) -> Array:
    """Return a read-only view of the diagonals of ``covariance``, shape (..., n, n)."""
    return np.diagonal(covariance, axis1=-2, axis2=-1)


def compute_correlation(covariance: Array) -> Array:
    """Return C_ij / sqrt(C_ii C_jj) for matrices of shape (..., n, n)."""
    errors = np.sqrt(get_variances(covariance))
    return covariance / (errors[..., None] * errors[..., None, :])


def compute_covariance(correlation: Array, errors: Array) -> Array:
    """Return R_ij σ_i σ_j, given shapes (n_stars, n, n) and (n_stars, n)."""
    return correlation * errors[:, None] * errors[..., None]
