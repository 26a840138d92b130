"""Pairwise distances, k-means clustering and farthest-point sampling."""

import numpy as np

from stellarlsu.numerics import Array

# The centers only need to cover the points, and they move little after the first iterations.
_K_MEANS_ITERATIONS = 4


def compute_squared_distances(points: Array, others: Array) -> Array:
    """Return ‖pᵢ − qⱼ‖², (n, m), for ``points`` p, (n, d), and ``others`` q, (m, d)."""
    squared_norms = (points**2).sum(axis=1)[:, None] + (others**2).sum(axis=1)
    return np.maximum(squared_norms - 2 * points @ others.T, 0)


def fit_k_means(points: Array, n_clusters: int, n_iterations: int = _K_MEANS_ITERATIONS) -> Array:
    """Run Lloyd's algorithm on ``points``, (n, d). Returns at most ``n_clusters`` centers, (k, d).

    Each seed is drawn with probability proportional to its distance from the nearest earlier
    seed, which favors sparsely populated regions. The result is deterministic.
    """
    rng, seeds, distance = np.random.default_rng(0), [0], np.full(len(points), np.inf)
    while len(seeds) < n_clusters:
        distance = np.minimum(distance, np.linalg.norm(points - points[seeds[-1]], axis=1))
        if not distance.any():
            break
        seeds.append(int(np.searchsorted(distance.cumsum(), rng.random() * distance.sum())))
    centers = points[seeds]
    for _ in range(n_iterations):
        membership = np.eye(len(centers))[find_nearest_centers(points, centers)]
        cluster_sizes = membership.sum(axis=0)[:, None]
        centers = np.where(
            cluster_sizes, membership.T @ points / np.maximum(cluster_sizes, 1), centers
        )
    return centers


def find_nearest_centers(points: Array, centers: Array) -> Array:
    """Return the index, (n,), of the nearest of ``centers``, (k, d), to each point, (n, d)."""
    return compute_squared_distances(points, centers).argmin(axis=1)


def sample_farthest_points(points: Array, n_samples: int) -> tuple[Array, Array]:
    """Sample ``points``, (n, d), greedily, starting from the one nearest to the origin.

    Returns the samples, (n_samples, d), and each point's distance to the nearest sample, (n,).
    """
    indices = [int((points**2).sum(axis=1).argmin())]
    distance = np.full(len(points), np.inf)
    for _ in range(n_samples):
        distance = np.minimum(distance, np.linalg.norm(points - points[indices[-1]], axis=1))
        indices.append(int(distance.argmax()))
    return points[indices[:-1]], distance
