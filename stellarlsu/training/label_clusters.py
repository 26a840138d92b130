"""Finding spectra whose labels are too similar for chance, as a star's visits have."""

import numpy as np
lazy from scipy.spatial import KDTree

from stellarlsu.numerics import Array

# The most other visits of a star. Twice as many neighbors measure the labels' dimension.
_MAX_CLUSTER_SIZE = 16
# The distances between the nodes of a regular grid grow by at most this factor.
_MIN_GAP = 2.0
_FALSE_DISCOVERY_RATE = 0.05
# Fewer spectra in clusters cannot bias a held-out error, and may be chance after all.
_MIN_CLUSTERED_FRACTION, _MIN_CLUSTERED_COUNT = 0.05, 6
# If this fraction of the spectra is in clusters, their size and radius describe the whole set.
_MIN_TYPICAL_FRACTION = 0.25
# In median radii. Normal scatter in three labels seldom separates two visits by more.
_MAX_RELATIVE_RADIUS = 3.0
_NO_PAIRS = np.empty((2, 0), int)


def pair_clustered_labels(labels: Array) -> Array:
    """Return pairs of rows, shape (2, n_pairs), whose labels are nearly but not exactly equal.

    For independent stars in D dimensions, the distances to the neighbors of rank j and j + 1 have
    P(d_{j+1} / d_j > g) = g^(−D j), whatever the local density. A star's p-value is the least of
    these, each times j (j + 1) since 1 / (j (j + 1)) sums to 1. The Benjamini–Hochberg procedure
    selects the clusters. Each row's pairs are in order of distance.

    Parameters
    ----------
    labels : ndarray, (n_spectra, n_labels)
        NaN where missing.
    """
    points, rows = np.unique(_standardize_labels(labels), axis=0, return_index=True)
    max_size = min(_MAX_CLUSTER_SIZE, (len(points) - 1) // 2)
    if max_size < 2:
        return _NO_PAIRS
    distances, neighbors = KDTree(points).query(points, range(2, 2 * max_size + 2))
    # Twice as many neighbors fill twice the volume.
    growth = np.mean(np.log2(distances[:, -1] / distances[:, max_size - 1]))
    dimension = 1 / max(growth, 1 / labels.shape[1])
    ranks, gaps = (
        np.arange(1, max_size + 1),
        distances[:, 1 : max_size + 1] / distances[:, :max_size],
    )
    p_values = np.where(gaps > _MIN_GAP, gaps ** (-dimension * ranks) * ranks * (ranks + 1), 1)
    sizes = (1 + p_values.argmin(axis=1)) * _select_discoveries(p_values.min(axis=1))
    clustered = np.flatnonzero(sizes)
    if len(clustered) < max(_MIN_CLUSTERED_FRACTION * len(points), _MIN_CLUSTERED_COUNT):
        return _NO_PAIRS
    is_paired = ranks <= sizes[:, None]
    if len(clustered) > _MIN_TYPICAL_FRACTION * len(points):
        # Where stars are crowded, a cluster has no significant gap around it.
        radius = _MAX_RELATIVE_RADIUS * np.median(distances[clustered, sizes[clustered] - 1])
        is_paired |= (ranks <= np.median(sizes[clustered])) & (distances[:, :max_size] < radius)
    first, rank_index = np.nonzero(is_paired)
    return rows[np.stack([first, neighbors[first, rank_index]])]


def _standardize_labels(labels: Array) -> Array:
    """Scale each label to unit variance. A missing one gets a value far from all the others."""
    masked = np.ma.masked_invalid(labels)
    standardized = (masked - masked.mean(axis=0)) / masked.std(axis=0)
    return np.asarray(standardized.filled(np.sqrt(len(labels))), float)


def _select_discoveries(p_values: Array) -> Array:
    """Return a mask of the p-values that the Benjamini–Hochberg procedure accepts."""
    ordered = np.sort(p_values)
    limits = _FALSE_DISCOVERY_RATE * np.arange(1, len(ordered) + 1) / len(ordered)
    return p_values <= ordered[ordered <= limits].max(initial=-1)
