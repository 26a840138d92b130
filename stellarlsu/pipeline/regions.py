"""Soft regions of label space, through which a quantity varies smoothly with the labels."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from stellarlsu.numerics import Array
from stellarlsu.numerics.clustering import compute_squared_distances


@dataclass(frozen=True)
class Regions:
    """Overlapping Gaussian regions of the standardized labels.

    Attributes
    ----------
    centers : ndarray, (n_regions, n_labels)
        In standardized labels.
    width : float
        Their common standard deviation.
    """

    centers: Array
    width: float

    @classmethod
    def create_single(cls, label_count: int) -> Self:
        """Return one region that covers all labels."""
        return cls(np.zeros((1, label_count)), 1.0)

    def compute_responsibilities(self, standardized: Array) -> Array:
        """Return the softmax of -|x - center|² / (2 width²), shape (n_stars, n_regions)."""
        exponent = compute_squared_distances(standardized, self.centers) / (2 * self.width**2)
        density = np.exp(exponent.min(axis=1, keepdims=True) - exponent)
        return density / density.sum(axis=1, keepdims=True)

    def build_design(self, standardized: Array) -> Array:
        """Return a column of ones and the responsibilities, shape (n_stars, 1 + n_regions)."""
        responsibilities = self.compute_responsibilities(standardized)
        return np.column_stack([np.ones(len(standardized)), responsibilities])
