"""Gating functions: a smooth basis over label space, from kernel principal component analysis."""

from typing import NamedTuple, Self

import numpy as np

from stellarlsu.numerics import Array
from stellarlsu.numerics.clustering import compute_squared_distances, fit_k_means

# Twice the number of functions that the regression uses.
_MAX_CENTERS = 128
# About thirty points for each center; more only cost time.
_MAX_POINTS = 4000
# A Gaussian equals exp(−this) at the median distance between centers.
_MEDIAN_EXPONENT = 0.7
# The lower bound of the median squared distance, as a fraction of the points' total variance.
_MIN_VARIANCE_FRACTION = 0.1
_MIN_EIGENVALUE = 1e-9


class Gate(NamedTuple):
    """A constant function, then mixtures of Gaussian radial basis functions, smoothest first.

    g_f(x) = offset_f + Σ_c mixing_cf exp(−‖x · metric − centers_c‖²)

    Attributes
    ----------
    metric : ndarray, (n_inputs, n_axes)
        The linear map from the inputs to coordinates in which the Gaussians are isotropic.
    centers : ndarray, (n_centers, n_axes)
        The centers of the Gaussians, in those coordinates.
    mixing : ndarray, (n_centers, n_functions)
        Each function's weights on the Gaussians.
    offset : ndarray, (n_functions,)
        Each function's constant term.
    """

    metric: Array
    centers: Array
    mixing: Array
    offset: Array

    @classmethod
    def fit(cls, inputs: Array, metric: Array, n_functions: int) -> Self:
        """Fit the leading kernel principal components of ``inputs``, (n_stars, n_inputs).

        The kernel is approximated by the Nyström method on k-means centers.
        """
        points = inputs[:: 1 + len(inputs) // _MAX_POINTS] @ metric
        if n_functions == 1 or not np.ptp(points, axis=0).any():
            return cls(metric, points[:0], np.zeros((0, 1)), np.ones(1))
        centers = fit_k_means(points, min(_MAX_CENTERS, len(points) // 2))
        squared_distances = compute_squared_distances(centers, centers)
        lower_bound = _MIN_VARIANCE_FRACTION * points.var(axis=0).sum()
        width = np.sqrt(max(np.median(squared_distances), lower_bound) / _MEDIAN_EXPONENT)
        eigenvalues, eigenvectors = np.linalg.eigh(np.exp(-squared_distances / width**2))
        whitening = eigenvectors / np.sqrt(np.maximum(eigenvalues, _MIN_EIGENVALUE))
        values = np.exp(-compute_squared_distances(points, centers) / width**2) @ whitening
        mean = values.mean(axis=0)
        values -= mean
        components = np.linalg.eigh(values.T @ values)[1][:, :-n_functions:-1]
        mixing = np.column_stack([np.zeros(len(centers)), whitening @ components])
        return cls(metric / width, centers / width, mixing, np.append(1, -mean @ components))

    def __call__(self, inputs: Array) -> Array:
        """Evaluate g at ``inputs``, (n_stars, n_inputs). Returns (n_stars, n_functions)."""
        return self._evaluate_gaussians(inputs @ self.metric) @ self.mixing + self.offset

    def compute_gradient(self, inputs: Array, weights: Array) -> Array:
        """Return ∂/∂x Σ_f weights_f g_f(x) at fixed weights, (n_stars, n_sums, n_inputs).

        ``inputs`` is (n_stars, n_inputs), and ``weights`` is (n_stars, n_sums, n_functions).
        """
        points = inputs @ self.metric
        amplitudes = weights.swapaxes(0, 1) @ self.mixing.T * self._evaluate_gaussians(points)
        gradient = 2 * (amplitudes @ self.centers - amplitudes.sum(axis=2, keepdims=True) * points)
        return (gradient @ self.metric.T).swapaxes(0, 1)

    def _evaluate_gaussians(self, points: Array) -> Array:
        return np.exp(-compute_squared_distances(points, self.centers))
