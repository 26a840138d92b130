"""Feature scaling by signal-to-scatter ratio, and feature relevance from kernel regression."""

from typing import NamedTuple, Protocol, Self

import numpy as np
lazy from scipy.ndimage import gaussian_filter

from stellarlsu.numerics import Array
from stellarlsu.numerics.gates import Gate
from stellarlsu.numerics.kernel_ridge import KernelRidge
from stellarlsu.numerics.subspace import compute_leading_directions

# The number of smooth functions of the labels that model the signal, and of principal components
# that model correlated nuisances. Both were chosen by cross-validation on real stars.
_MAX_LABEL_FUNCTIONS, _MAX_NUISANCE_COMPONENTS = 100, 6
# In units of the median scatter. It bounds the scale of a nearly constant column.
_SCATTER_OFFSET = 0.1
_IMPUTATION_COMPONENTS = 30
_BLOCK_ROWS = 2048
# A kernel regression costs O(n³), so a large sample is split among several small ones.
_MAX_REGRESSION_ROWS, _MAX_REGRESSIONS = 2000, 4
# The standard deviations of the smoothing of squared gradients, in sub-bands and in coefficients.
_POOLING_SIGMAS = (0.5, 2.0)


class ScaledFeatures(NamedTuple):
    """Centered features, multiplied by the factors of `_compute_signal_scale`.

    Attributes
    ----------
    X : ndarray, (n_stars, n_features)
        The scaled features, in float32.
    scale : ndarray, (n_features,)
        The factor on each centered feature.
    y : ndarray, (n_stars, n_labels)
        The labels, with missing values imputed.
    """

    X: Array
    scale: Array
    y: Array

    @classmethod
    def from_data(cls, X: Array, y: Array, weight: Array) -> Self:
        """Scale ``X``, given standardized labels ``y`` and a ``weight`` for each row."""
        mean = X.mean(axis=0, dtype=float).astype(np.float32)
        scaled = np.subtract(X, mean, dtype=np.float32)
        # Squares of a flux in cgs would underflow.
        max_magnitude = max(scaled.max(), -scaled.min()) or 1
        scaled /= max_magnitude
        imputed = _impute_labels(scaled, y)
        scale = _compute_signal_scale(scaled, imputed, weight)
        scaled *= scale
        return cls(scaled, scale / max_magnitude, imputed)

    def compute_relevance(self, groups: Array, n_bands: int) -> tuple[Array, Array]:
        """Return the RMS gradient of a kernel regression, (n_features,), and the outlier weights.

        ``groups``, (n_stars,), holds group indices in a random order. ``n_bands`` is the result
        of `count_bands`. The outlier weights are (n_stars,).
        """
        order = np.argsort(groups, kind="stable")
        squared_gradients, outlier_weight = np.zeros(self.X.shape[1]), np.ones(len(order))
        n_subsets = -(-len(order) // _MAX_REGRESSION_ROWS)
        for rows in np.array_split(order, n_subsets)[:_MAX_REGRESSIONS]:
            regression = KernelRidge.fit(self.X[rows], self.y[rows])
            squared_gradients += regression.compute_squared_gradients()
            outlier_weight[rows] = regression.outlier_weight
        return pool_relevance(squared_gradients, n_bands), outlier_weight


class SubbandLayout(Protocol):
    """Features that may belong to wavelet sub-bands."""

    @property
    def subband(self) -> Array | None:
        """Each feature's sub-band index, (n_features,), or None for features such as pixels."""


def count_bands(features: SubbandLayout | None) -> int:
    """Count the equal-sized sub-bands: 1 for pixels, and 0 if they are unknown or unequal."""
    if features is None:
        return 0
    if features.subband is None:
        return 1
    sizes = np.bincount(features.subband)
    return len(sizes) if (sizes == sizes[0]).all() else 0


def pool_relevance(squared_gradients: Array, n_bands: int) -> Array:
    """Smooth squared gradients over neighboring features, and return √(g² / mean g²).

    Input and result are (n_features,). With ``n_bands`` = 0 there is no smoothing.
    """
    pooled = squared_gradients
    if n_bands:
        pooled = gaussian_filter(pooled.reshape(n_bands, -1), _POOLING_SIGMAS).ravel()
    return np.sqrt(pooled / (pooled.mean() or 1)).astype(np.float32)


def _compute_signal_scale(X: Array, y: Array, weight: Array) -> Array:
    """Return √(S / (S + R)) / (s / median s + s₀), (n_features,), for centered columns ``X``.

    S is the sum of squares that smooth functions of the labels explain, R is that of the
    residuals, and s is their absolute sum. Residuals are mostly noise, sky lines and defects.
    """
    n_functions = min(_MAX_LABEL_FUNCTIONS, 2 + len(y) // 8)
    gate = Gate.fit(y, np.eye(y.shape[1]), n_functions)
    sqrt_weight = np.sqrt(weight).astype(X.dtype)
    basis = np.linalg.qr(gate(y) * sqrt_weight[:, None])[0].astype(X.dtype)
    coefficients = (basis.T * sqrt_weight) @ X
    scatter, residual_energy = np.zeros((2, X.shape[1]))
    for start in range(0, len(X), _BLOCK_ROWS):
        rows = slice(start, start + _BLOCK_ROWS)
        residual = X[rows] * sqrt_weight[rows, None] - basis[rows] @ coefficients
        # A regression can remove residuals that are correlated between columns.
        n_components = min(_MAX_NUISANCE_COMPONENTS, min(residual.shape) // 20)
        nuisance = compute_leading_directions(residual, n_components)
        residual -= residual @ nuisance.T @ nuisance
        scatter += sqrt_weight[rows] @ abs(residual)
        residual_energy += np.einsum("ij,ij->j", residual, residual)
    signal_energy, varies = np.einsum("ij,ij->j", coefficients, coefficients), residual_energy > 0
    scale = np.zeros(X.shape[1], X.dtype)
    if varies.any():
        gain = np.sqrt(signal_energy[varies] / (signal_energy + residual_energy)[varies])
        scale[varies] = gain / (scatter[varies] / np.median(scatter[varies]) + _SCATTER_OFFSET)
    return scale


def _impute_labels(X: Array, y: Array) -> Array:
    """Replace NaN in ``y``, (n_stars, n_labels), by principal component regression on ``X``."""
    if np.isfinite(y).all():
        return y
    scores = X @ compute_leading_directions(X[:_BLOCK_ROWS], _IMPUTATION_COMPONENTS).T
    scores, y = np.column_stack([np.ones(len(X)), scores]), y.copy()
    for column in y.T:
        valid = np.isfinite(column)
        design = scores[:, : 1 + valid.sum() // 5].astype(float)
        coef = np.linalg.lstsq(design[valid], column[valid], rcond=None)[0]
        column[~valid] = design[~valid] @ coef
    return y
