"""The emulator: the distribution of a spectrum's component scores, given the star's labels."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from stellarlsu.numerics import Array
from stellarlsu.numerics.clustering import compute_squared_distances
from stellarlsu.numerics.compiled import inplace_kernel, subroutine


class LabelWarp(NamedTuple):
    """The map from labels ℓ to the coordinates x in which the emulator's kernel is isotropic.

    x = (1 − exp(−curvature u)) / (curvature length_scale), where u = (ℓ − mean) / std. Each field
    has shape (n_labels,).
    """

    mean: Array
    std: Array
    length_scale: Array
    curvature: Array


@subroutine
def write_features(labels: Array, warp: LabelWarp, centers: Array, features: Array) -> None:
    """Write the emulator's basis functions in row 0 of ``features``, and ∂/∂ℓⱼ in row 1 + j.

    They are 1, the coordinates x, and the Matérn 5/2 kernel (1 + d + d²/3) exp(−d) about each of
    the ``centers``, (n_labels, n_centers), where d = √5 |x − center|.
    """
    label_count, center_count = centers.shape
    first = 1 + label_count
    for row in range(first):
        for column in range(features.shape[1]):
            features[row, column] = 0
    features[0, 0] = 1
    for j in range(label_count):
        standardized, curvature = (labels[j] - warp.mean[j]) / warp.std[j], warp.curvature[j]
        decay = np.expm1(-curvature * standardized)
        coordinate = (-decay / curvature if curvature else standardized) / warp.length_scale[j]
        slope = (1 + decay) / (warp.std[j] * warp.length_scale[j])
        features[0, 1 + j], features[1 + j, 1 + j] = coordinate, slope
        for m in range(center_count):
            offset = coordinate - centers[j, m]
            features[0, np.uint64(first + m)] += offset * offset
            features[1 + j, np.uint64(first + m)] = slope * offset
    for m in range(np.uint64(first), np.uint64(first + center_count)):
        distance = np.sqrt(5 * features[0, m])
        decay = np.exp(-distance)
        features[0, m] = (1 + distance + distance * distance * (1 / 3)) * decay
        for j in range(label_count):
            features[1 + j, m] *= -5 / 3 * (1 + distance) * decay


@inplace_kernel
def _write_design(
    labels: Array, warp: LabelWarp, centers: Array, features: Array, design: Array
) -> None:
    for star in range(len(labels)):
        write_features(labels[star], warp, centers, features)
        for m in range(design.shape[1]):
            design[star, m] = features[0, m]


def compute_design(labels: Array, warp: LabelWarp, centers: Array) -> Array:
    """Return the basis functions of `write_features`, (n_stars, 1 + n_labels + n_centers)."""
    features = np.empty((1 + len(centers), 1 + sum(centers.shape)))
    design = np.empty((len(labels), features.shape[1]))
    _write_design(np.array(labels, float, order="C"), warp, centers, features, design)
    return design


def warp_labels(labels: Array, warp: LabelWarp) -> Array:
    """Return the coordinates x of rows of labels."""
    return compute_design(labels, warp, np.empty((len(warp.mean), 0)))[:, 1:]


@dataclass
class ScoreEmulator:
    """A sparse Gaussian process for the scores' mean, and their local covariance about it.

    The scores of a star with labels ℓ have the mean μ(ℓ) = φ(ℓ) ``weights``, for the basis
    functions φ of `write_features`, and the precision Σᵣ πᵣ ``score_covariances[r]``⁻¹, for the
    responsibilities π of `compute_responsibilities`.

    Attributes
    ----------
    warp : LabelWarp
        The map from labels to coordinates.
    centers : ndarray, (n_labels, n_centers)
        The coordinates of the inducing points.
    weights : ndarray, (1 + n_labels + n_centers, n_components)
        The coefficient of each basis function in each score.
    region_centers : ndarray, (n_regions, n_labels)
        The coordinates of overlapping Gaussian regions.
    region_widths : ndarray, (n_regions,)
        Their standard deviations.
    score_covariances : ndarray, (n_regions, n_components, n_components)
        The covariance of the scores about their mean in each region.
    label_means : ndarray, (n_regions, n_labels)
        The mean labels of the training stars around each region.
    label_covariances : ndarray, (n_regions, n_labels, n_labels)
        The covariance of those labels.
    candidates : ndarray, (n_candidates, n_labels)
        Labels that cover the training set, among which the global search chooses.
    neighbor_count : int
        The rank of the neighbor whose distance measures `compute_isolation`.
    """

    warp: LabelWarp
    centers: Array
    weights: Array
    region_centers: Array
    region_widths: Array
    score_covariances: Array
    label_means: Array
    label_covariances: Array
    candidates: Array
    neighbor_count: int

    def predict_scores(self, labels: Array) -> Array:
        """Return μ(ℓ), (n_stars, n_components), for rows of labels."""
        return compute_design(labels, self.warp, self.centers) @ self.weights

    def compute_isolation(self, labels: Array) -> Array:
        """Return the distance to the nearest few candidates, over its median among candidates."""
        return self._compute_neighbor_distance(labels) / self._median_neighbor_distance

    @cached_property
    def _candidate_coordinates(self) -> Array:
        return warp_labels(self.candidates, self.warp)

    @cached_property
    def _median_neighbor_distance(self) -> float:
        return float(np.median(self._compute_neighbor_distance(self.candidates))) + 1e-9

    def _compute_neighbor_distance(self, labels: Array) -> Array:
        coordinates = warp_labels(labels, self.warp)
        distances = compute_squared_distances(coordinates, self._candidate_coordinates)
        rank = min(self.neighbor_count, distances.shape[1] - 1)
        return np.sqrt(np.partition(distances, rank, axis=1)[:, rank])
