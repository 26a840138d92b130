"""The distribution of the training stars' labels."""

from dataclasses import dataclass

import numpy as np

from stellarlsu.numerics import Array
from stellarlsu.numerics.clustering import compute_squared_distances


@dataclass(frozen=True)
class LabelSpace:
    """The region of label space that the training stars cover, on the fitted scale.

    Attributes
    ----------
    low, high, center, scale : ndarray, (n_labels,)
        Each label's minimum, maximum, mean and standard deviation.
    anchors : ndarray, (n_anchors, n_labels)
        Standardized labels such that every training star is near one.
    radius : float
        The greatest distance from the nearest anchor of an unflagged estimate.
    """

    low: Array
    high: Array
    center: Array
    scale: Array
    anchors: Array
    radius: float

    def standardize(self, labels: Array) -> Array:
        """Return (labels - center) / scale, after clipping the labels to the training range."""
        return (np.clip(labels, self.low, self.high) - self.center) / self.scale

    def compute_anchor_distance(self, labels: Array) -> Array:
        """Return each star's standardized distance from the nearest anchor, shape (n_stars,)."""
        squared = compute_squared_distances(self.standardize(labels), self.anchors).min(axis=1)
        return np.sqrt(np.maximum(squared, 0))
