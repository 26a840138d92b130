"""Fitting the emulator to the labels and scores of training stars."""

from typing import NamedTuple

import numpy as np

from stellarlsu.numerics import Array
from stellarlsu.numerics.clustering import (
    compute_squared_distances,
    fit_k_means,
    sample_farthest_points,
)
from stellarlsu.spectrum_model.emulator import LabelWarp, ScoreEmulator, compute_design, warp_labels

# Real stars scatter too much to use more inducing points. A grid gains from the second count.
_MAX_CENTERS, _MAX_GRID_CENTERS = 240, 1000
SYNTHETIC_SCATTER = 0.03
"""Leading scores that follow the labels to within this fraction of their σ are a grid's."""
NOISE_FREE_SCATTER = 0.01
"""The same for a grid without noise: a Kurucz grid leaves 0.004, and simulated data 0.02."""
_MAX_REGIONS, _STARS_PER_REGION = 32, 25
_MAX_CANDIDATES = 320
# This many stars around a point show how the spectrum changes with each label.
_NEIGHBOR_COUNT = 6
_NUGGETS = 10.0 ** np.arange(-9, 1.1, 1)
# The warp is tuned on at most this many stars, centers, scores and labels.
_TUNING_STARS, _TUNING_CENTERS, _TUNING_SCORES, _TUNING_LABELS = 700, 80, 16, 4
# A region's own covariance has half the weight when it rests on this many stars.
_SHRINKAGE_STARS = 300.0


class _Regression(NamedTuple):
    weights: Array
    residual: Array
    """Of leave-one-out cross-validation."""
    leverage: Array
    """Of each star, in the first score."""


def train_emulator(
    labels: Array, scores: Array, weight: Array, warp: LabelWarp | None = None
) -> ScoreEmulator:
    """Fit the mean and the local covariances, with less weight on stars that seem mislabeled.

    ``labels`` is (n_stars, n_labels), ``scores`` (n_stars, n_components) and ``weight`` (n_stars,).
    Without a ``warp``, one is tuned.
    """
    warp = _tune_warp(labels, scores, weight) if warp is None else warp
    coordinates, star_count = warp_labels(labels, warp), len(labels)
    regions = fit_k_means(
        coordinates, int(np.clip(star_count // _STARS_PER_REGION, 1, _MAX_REGIONS))
    )
    distances = np.sort(compute_squared_distances(regions, coordinates), axis=1)
    rank = min(max(_STARS_PER_REGION, star_count // (2 * len(regions))), star_count - 1)
    widths = np.sqrt(distances[:, rank] / 2 + 1e-4 * coordinates.var(axis=0).sum())
    region_weights = _weight_regions(coordinates, regions, widths)
    responsibilities = (region_weights / region_weights.max(axis=1, keepdims=True)).T + 1e-300
    responsibilities /= responsibilities.sum(axis=1, keepdims=True)
    centers = _choose_centers(labels, scores[:, :3], weight, warp)
    robust_weight = weight
    for _ in range(3):
        weights, residual, leverage = _fit_gaussian_process(
            labels, scores, robust_weight, warp, centers
        )
        # An isolated star is hard to predict, which does not make its labels wrong.
        chi2 = ((residual / (residual.std(axis=0) + 1e-12))[:, :30] ** 2).mean(axis=1) + 1e-12
        misfit = chi2 * (1 - leverage) * weight
        local_misfit = np.exp(responsibilities @ (region_weights @ np.log(misfit)))
        robust_weight = weight * np.minimum(1, 2 * local_misfit / misfit)
        robust_weight /= np.sqrt(local_misfit / np.median(local_misfit))
    residual = residual * np.sqrt(np.minimum(1, 3 * local_misfit / misfit))[:, None]
    wide_weights = _weight_regions(coordinates, regions, 1.5 * widths)
    means = wide_weights @ labels
    covariances = np.array(
        [
            (labels - mean).T * each @ (labels - mean)
            for mean, each in zip(means, wide_weights, strict=True)
        ]
    )
    farthest = sample_farthest_points(coordinates, min(_MAX_CANDIDATES, star_count))[0]
    return ScoreEmulator(
        warp=warp,
        centers=centers,
        weights=weights,
        region_centers=regions,
        region_widths=widths,
        score_covariances=_estimate_covariances(residual, region_weights * weight),
        label_means=means,
        label_covariances=1.5 * covariances + np.diag((0.03 * warp.std) ** 2),
        candidates=labels[
            np.unique(compute_squared_distances(farthest, coordinates).argmin(axis=1))
        ],
        neighbor_count=_NEIGHBOR_COUNT,
    )


def compute_region_weights(emulator: ScoreEmulator, labels: Array) -> Array:
    """Return weights on stars, (n_regions, n_stars), that average over each region."""
    return _weight_regions(
        warp_labels(labels, emulator.warp), emulator.region_centers, emulator.region_widths
    )


def compute_relative_scatter(emulator: ScoreEmulator) -> float:
    """Return the scatter of the three leading scores about their mean, over their total σ."""
    scatter = np.median(np.linalg.trace(emulator.score_covariances[:, :3, :3]))
    variance = emulator.predict_scores(emulator.candidates)[:, :3].var(axis=0).sum()
    return float(np.sqrt(scatter / variance)) if variance else np.inf


def _weight_regions(coordinates: Array, regions: Array, widths: Array) -> Array:
    weight = (
        np.exp(-compute_squared_distances(regions, coordinates) / (2 * widths[:, None] ** 2))
        + 1e-300
    )
    return weight / weight.sum(axis=1, keepdims=True)


def _choose_centers(labels: Array, scores: Array, weight: Array, warp: LabelWarp) -> Array:
    """Use more inducing points the more closely the labels determine the leading ``scores``."""
    coordinates, star_count = warp_labels(labels, warp), len(labels)
    centers = _select_centers(coordinates, min(_MAX_CENTERS, star_count // 2))
    for max_scatter, count in (
        (SYNTHETIC_SCATTER, star_count // 2),
        (NOISE_FREE_SCATTER, star_count),
    ):
        residual = _fit_gaussian_process(labels, scores, weight, warp, centers).residual
        if np.median(abs(residual)) >= max_scatter * np.median(abs(scores)):
            break
        centers = _select_centers(coordinates, min(_MAX_GRID_CENTERS, count))
    return centers


def _select_centers(coordinates: Array, count: int) -> Array:
    return np.ascontiguousarray(fit_k_means(coordinates, max(count, 1), 2).T)


def _fit_gaussian_process(
    labels: Array, scores: Array, weight: Array, warp: LabelWarp, centers: Array
) -> _Regression:
    """Fit by ridge regression on whitened kernels. Each score takes its best nugget."""
    linear_count, design = 1 + labels.shape[1], compute_design(labels, warp, centers)
    distance = np.sqrt(5 * compute_squared_distances(centers.T, centers.T))
    kernel = (1 + distance + distance**2 / 3) * np.exp(-distance) + 1e-9 * np.eye(len(distance))
    whitening = np.eye(design.shape[1])
    whitening[linear_count:, linear_count:] = np.linalg.inv(np.linalg.cholesky(kernel)).T
    root_weight = np.sqrt(weight / np.median(weight))[:, None]
    whitened, target = design @ whitening * root_weight, scores * root_weight
    eigenvalues, eigenvectors = np.linalg.eigh(whitened.T @ whitened)
    whitened = whitened @ eigenvectors
    moments, squares = whitened.T @ target, whitened**2
    min_loss = np.full(scores.shape[1], np.inf)
    weights, residual = np.empty(moments.shape), np.empty(scores.shape)
    for nugget in _NUGGETS:
        gain = 1 / (np.maximum(eigenvalues, 0) + nugget)
        leverage = np.minimum(squares @ gain, 0.999)
        held_out = (target - whitened @ (gain[:, None] * moments)) / (1 - leverage[:, None])
        loss = abs(held_out).mean(axis=0)
        is_better = loss < min_loss
        min_loss[is_better], weights[:, is_better] = (
            loss[is_better],
            gain[:, None] * moments[:, is_better],
        )
        residual[:, is_better] = held_out[:, is_better] / root_weight
        if is_better[0]:
            first_leverage = leverage
    return _Regression(whitening @ eigenvectors @ weights, residual, first_leverage)


def _tune_warp(labels: Array, scores: Array, weight: Array) -> LabelWarp:
    """Choose each label's length scale and curvature by coordinate descent on held-out error."""
    label_count = labels.shape[1]
    length_scale = np.full(label_count, 3 * np.sqrt(label_count))
    warp = LabelWarp(labels.mean(axis=0), labels.std(axis=0), length_scale, np.zeros(label_count))
    rows = slice(None, None, 1 + len(labels) // _TUNING_STARS)
    labels, scores, weight = labels[rows], scores[rows, :_TUNING_SCORES], weight[rows]
    center_labels = (
        _select_centers((labels - warp.mean) / warp.std, min(_TUNING_CENTERS, len(labels) // 2)).T
        * warp.std
        + warp.mean
    )

    def compute_loss(trial: LabelWarp) -> float:
        centers = np.ascontiguousarray(warp_labels(center_labels, trial).T)
        residual = _fit_gaussian_process(labels, scores, weight, trial, centers).residual
        return float(np.log(np.sqrt(weight) @ abs(residual) + 1e-12).mean())

    min_loss = compute_loss(warp)
    for axis in np.eye(label_count)[:_TUNING_LABELS]:
        for factor, increment in (0.55, 0), (1.8, 0), (1, 0.3), (1, -0.3):
            for _ in range(3):
                trial = warp._replace(
                    length_scale=warp.length_scale * factor**axis,
                    curvature=warp.curvature + increment * axis,
                )
                # A gain of less than half a percent is within the noise of the loss.
                if not (loss := compute_loss(trial)) < min_loss - 0.005:
                    break
                warp, min_loss = trial, loss
    return warp


def _estimate_covariances(residual: Array, region_weights: Array) -> Array:
    """Return each region's covariance, shrunk toward a multiple of that of all stars."""
    squared_norm = (residual**2).sum(axis=1) + 1e-12
    overall = (residual.T / squared_norm) @ residual / len(residual)
    # Few stars for many components leave the covariance with falsely narrow directions.
    diagonal_weight = 0.1 * len(overall) / (len(overall) + len(residual))
    overall = (1 - diagonal_weight) * overall + np.diag(diagonal_weight * np.diag(overall) + 1e-9)
    covariances = []
    for weight in region_weights / region_weights.sum(axis=1, keepdims=True):
        shrinkage = _SHRINKAGE_STARS / (_SHRINKAGE_STARS + 1 / (weight @ weight))
        local, scale = (residual.T * weight) @ residual, np.exp(weight @ np.log(squared_norm))
        covariances.append((1 - shrinkage) * local + shrinkage * scale * overall)
    return np.array(covariances, np.float32)
