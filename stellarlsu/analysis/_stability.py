"""Stability scores of repeated selections, given as masks of shape (n_selections, n_features)."""

from itertools import combinations

import numpy as np

from stellarlsu.numerics import Array


def compute_deng_score(masks: Array) -> float:
    """Return the chance-corrected overlap: 0 for random selections, and 1 for identical ones.

    It is the mean over pairs of selections A and B, of p features, of::

        (|A ∩ B| − e) / (sqrt(|A| |B|) − e),    e = |A| |B| / p

    It is NaN for a single selection, and if every selection contains all the features.
    """
    scores = []
    for first, second in combinations(masks, 2):
        size_product = float(first.sum()) * second.sum()
        expected_overlap, max_overlap = size_product / len(first), size_product**0.5
        if max_overlap > expected_overlap:
            overlap = (first & second).sum()
            scores.append((overlap - expected_overlap) / (max_overlap - expected_overlap))
    return float(np.mean(scores)) if scores else np.nan


def compute_zucknick_score(masks: Array, X: Array, threshold: float) -> float:
    """Return the correlation-adjusted Jaccard index, for ``X`` of shape (n_rows, n_features).

    It is the mean over pairs of selections A and B of::

        (|A ∩ B| + C(A, B) + C(B, A)) / |A ∪ B|,    C(A, B) = Σ_{i ∈ A} Σ_{j ∈ B − A} s_ij / |B|

    where s_ij is the absolute correlation of two columns, or 0 if that is below ``threshold``.
    """
    union_mask = masks.any(axis=0)
    masks, columns = masks[:, union_mask], X[:, union_mask] - X[0, union_mask].astype(float)
    columns -= columns.mean(axis=0)
    norm = np.linalg.norm(columns, axis=0)
    columns /= np.where(norm > 0, norm, 1)
    similarity = np.abs(columns.T @ columns)
    similarity[similarity < threshold] = 0

    def compute_adjustment(first: Array, second: Array) -> float:
        return similarity[np.ix_(first, second & ~first)].sum() / second.sum()

    scores = [
        ((a & b).sum() + compute_adjustment(a, b) + compute_adjustment(b, a)) / (a | b).sum()
        for a, b in combinations(masks, 2)
    ]
    return float(np.mean(scores)) if scores else np.nan
