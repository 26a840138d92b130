"""A small outlier-robust kernel ridge regression, used to rank features."""

from typing import NamedTuple, Self

import numpy as np

from stellarlsu.numerics import Array
from stellarlsu.numerics.clustering import compute_squared_distances
from stellarlsu.numerics.ridge import compute_inverse_cholesky

# Chosen by cross-validation on real stars. One set suffices, since distances are normalized.
_DECAY_RATE, _KERNEL_OFFSET, _PENALTY = 1.1, 0.4, 0.004
# A mean over this many gradients is accurate to a few percent.
_GRADIENT_SAMPLE_SIZE = 1200


class KernelRidge(NamedTuple):
    """Kernel ridge regression with a Matérn 3/2 kernel.

    ŷ(x) = Σᵢ αᵢ k(‖x − xᵢ‖), with k(d) = (1 + ρd) exp(−ρd) + k₀ and α = (K + λ W⁻¹)⁻¹ y, where W
    is the diagonal matrix of outlier weights.

    Attributes
    ----------
    X : ndarray, (n_stars, n_features)
        The training rows, scaled to a median squared distance of 1.
    length_scale : float
        The divisor of that scaling, in the unit of the features.
    dual_coef : ndarray, (n_stars, n_labels)
        α.
    outlier_weight : ndarray, (n_stars,)
        Near 0 for a star with large leave-one-out residuals, and at most 1.
    decay : ndarray, (n_stars, n_stars)
        exp(−ρd) between the training rows, which is the radial factor of the kernel's gradient.
    """

    X: Array
    length_scale: float
    dual_coef: Array
    outlier_weight: Array
    decay: Array

    @classmethod
    def fit(cls, X: Array, y: Array, outlier_weight: Array | None = None) -> Self:
        """Fit finite labels ``y``, (n_stars, n_labels).

        Without ``outlier_weight``, a preliminary fit estimates it.
        """
        squared_distances = compute_squared_distances(X, X)
        length_scale = float(np.sqrt(np.median(squared_distances[:: 1 + len(X) // 100]))) or 1.0
        gram, decay = _evaluate_matern(squared_distances / length_scale**2)
        n_iterations = 2 if outlier_weight is None else 1
        weight = np.full(len(X), 0.5) if outlier_weight is None else outlier_weight
        for _ in range(n_iterations):
            factor = compute_inverse_cholesky(gram, _PENALTY / weight)
            dual_coef = factor.T @ (factor @ y.astype(X.dtype))
            # The leave-one-out residual of row i is αᵢ / [(K + λ W⁻¹)⁻¹]ᵢᵢ.
            residual = abs(dual_coef) / np.einsum("ij,ij->j", factor, factor)[:, None]
            residual /= np.median(residual, axis=0) + 1e-12
            weight = 1 / np.maximum((residual**2).mean(axis=1) / 2, 1)
        return cls(X / length_scale, length_scale, dual_coef, weight, decay)

    def compute_mean_absolute_error(self, X: Array, y: Array) -> float:
        """Return the mean of |ŷ − y| over the finite entries of ``y``, (n_stars, n_labels)."""
        gram, _ = _evaluate_matern(compute_squared_distances(X / self.length_scale, self.X))
        return float(np.nansum(abs(gram @ self.dual_coef - y)) / max(np.isfinite(y).sum(), 1))

    def compute_squared_gradients(self) -> Array:
        """Return the mean of (∂ŷ/∂xⱼ)² over training rows, (n_features,).

        Each label's result is normalized to a mean of 1 before the labels are averaged.
        """
        rows = slice(None, None, 1 + self.dual_coef.size // _GRADIENT_SAMPLE_SIZE)
        total = np.zeros(self.X.shape[1])
        for dual_coef in self.dual_coef.T:
            amplitudes = self.decay[rows] * dual_coef
            gradient = amplitudes @ self.X - amplitudes.sum(axis=1, keepdims=True) * self.X[rows]
            squared_gradient = np.einsum("ij,ij->j", gradient, gradient)
            total += squared_gradient / (squared_gradient.mean() + 1e-30)
        return total / self.dual_coef.shape[1]


def _evaluate_matern(squared_distances: Array) -> tuple[Array, Array]:
    """Return k(d) and exp(−ρd), each shaped like ``squared_distances``."""
    exponent = _DECAY_RATE * np.sqrt(squared_distances)
    decay = np.exp(-exponent)
    return (1 + exponent) * decay + _KERNEL_OFFSET, decay
