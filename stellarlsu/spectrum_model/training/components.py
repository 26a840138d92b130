"""Weighted principal components of what a continuum cannot mimic."""

from typing import NamedTuple

import numpy as np
lazy from scipy.interpolate import BSpline

from stellarlsu.numerics import Array
from stellarlsu.spectrum_model.layout import BIN_PIXELS, GridLayout

INTRINSIC_SCATTER = 0.015
"""Below this noise, stars differ more in their chemistry, and have equal weight."""
_MAX_COMPONENTS = 128
# No component stands for fewer stars than this, so that none is a training spectrum.
_STARS_PER_COMPONENT = 6
# The fraction of a star's own peculiarities that the components may hold.
_MAX_LEVERAGE, _LEVERAGE_ITERATIONS = 0.45, 6


class Components(NamedTuple):
    """flux ≈ mean + scores @ basis."""

    mean: Array
    basis: Array
    scores: Array

    def reconstruct(self) -> Array:
        """Return that approximation, (n_stars, n_pixels)."""
        return self.mean + self.scores @ self.basis


def get_component_limit(star_count: int) -> int:
    """Return the most components that this many stars support."""
    return int(np.clip(star_count // _STARS_PER_COMPONENT, 1, _MAX_COMPONENTS))


def average_valid(values: Array, valid_mask: Array, axis: int) -> Array:
    """Average the marked values along an axis; 0 if there are none."""
    return (values * valid_mask).sum(axis=axis) / np.maximum(valid_mask.sum(axis=axis), 1).astype(
        np.float32
    )


def compute_star_weights(variance: Array, valid_mask: Array) -> Array:
    """Return each star's mean of s² / (variance + s²), for the `INTRINSIC_SCATTER` s."""
    precision = 1 / (variance[:, ::BIN_PIXELS] + INTRINSIC_SCATTER**2)
    return average_valid(precision, valid_mask[:, ::BIN_PIXELS], 1) * INTRINSIC_SCATTER**2 + 1e-6


def compute_pixel_scale(variance: Array, valid_mask: Array, telluric_mask: Array) -> Array:
    """Scale pixels by their typical noise, and keep telluric bands from shaping the components."""
    rows = slice(None, None, 1 + len(variance) // 200)
    precision = (valid_mask[rows] / (variance[rows] + INTRINSIC_SCATTER**2)).mean(axis=0)
    return (np.sqrt(precision / precision.max()) * np.where(telluric_mask, 0.05, 1)).astype(
        np.float32
    )


def build_continuum_basis(layout: GridLayout, knot_spacing_kms: float) -> Array:
    """Return orthonormal columns, (n_pixels, n_splines), that span the cubic splines."""
    pixel_count = len(layout.wavelength)
    interval_count = max(2, round(pixel_count * layout.pixel_kms / knot_spacing_kms))
    knots = pixel_count * np.arange(-3, interval_count + 4) / interval_count
    design = BSpline.design_matrix(np.arange(pixel_count) + 0.5, knots, 3).toarray()
    return np.linalg.qr(design)[0].astype(np.float32)


def compute_components(
    flux: Array,
    weight: Array,
    pixel_scale: Array,
    splines: Array,
    count: int,
    limit_leverage: bool = False,
) -> Components:
    """Find ``count`` scores by a randomized SVD of the scaled flux, less its spline continuum.

    Each component is then the regression of the whole flux on its score, so that it carries the
    broad structure that goes with its lines. With ``limit_leverage``, a star that would have a
    component to itself loses weight, so that none is its spectrum.
    """
    weight = (weight / weight.sum()).astype(np.float32)
    mean = weight @ flux
    centered = flux - mean
    filtered = (centered - centered @ splines @ splines.T) * pixel_scale
    weighted = filtered * np.sqrt(weight)[:, None]
    sketch_size = min(count + 16, *weighted.shape)
    sketch = weighted @ np.random.default_rng(0).normal(size=(flux.shape[1], sketch_size)).astype(
        np.float32
    )
    for _ in range(2):
        sketch = weighted @ (weighted.T @ np.linalg.qr(sketch)[0])
    for _ in range(_LEVERAGE_ITERATIONS if limit_leverage else 0):
        sketch = weighted @ np.linalg.qr(weighted.T @ np.linalg.qr(sketch)[0])[0]
        leverage = (np.linalg.svd(sketch, full_matrices=False)[0][:, :count] ** 2).sum(axis=1)
        if leverage.max() < _MAX_LEVERAGE:
            break
        odds = leverage / np.maximum(1 - leverage, 0.02)
        factor = np.minimum(1, _MAX_LEVERAGE / odds).astype(np.float32) ** 0.35
        weight, weighted, sketch = (
            weight * factor**2,
            weighted * factor[:, None],
            sketch * factor[:, None],
        )
    reduced = (np.linalg.qr(sketch)[0].T @ weighted).astype(float)
    eigenvalues, eigenvectors = np.linalg.eigh(reduced @ reduced.T)
    leading = slice(None, -count - 1, -1)
    eigenvalues = np.maximum(eigenvalues[leading], 1e-12 * eigenvalues[-1] + 1e-30)
    directions = eigenvectors[:, leading].T @ reduced / np.sqrt(eigenvalues)[:, None]
    scores = filtered @ directions.T.astype(np.float32)
    weighted_scores = scores.T.astype(float) * weight
    normal = weighted_scores @ scores + np.diag(1e-6 * eigenvalues)
    return Components(
        mean, np.linalg.solve(normal, weighted_scores).astype(np.float32) @ centered, scores
    )
