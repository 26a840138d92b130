"""The variance model that training and calibration share."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from stellarlsu.numerics import Array
from stellarlsu.pipeline.regions import Regions


class Variances(NamedTuple):
    """The two parts of each estimate's variance, (n_stars, n_labels), on the fitted scale.

    Attributes
    ----------
    statistical : ndarray
        Independent between stars.
    systematic : ndarray
        Shared by stars of similar labels that one instrument observed.
    """

    statistical: Array
    systematic: Array

    @property
    def total(self) -> Array:
        """The sum of the two parts."""
        return self.statistical + self.systematic

    @property
    def systematic_fraction(self) -> Array:
        """The systematic part over the total; 0 where the total is 0."""
        return self.systematic / np.maximum(self.total, np.finfo(float).tiny)


@dataclass(frozen=True)
class VarianceModel[Terms: tuple[Array, ...]]:
    """One label's variance, as a sum of named terms with positive factors.

    For a star with non-negative terms x_k and responsibilities γ_r of the regions,

        variance = Σ_k exp(θ_k0 + Σ_r γ_r θ_kr) x_k.

    Attributes
    ----------
    regions : Regions
        Those to which the regional coefficients refer.
    log_factors : named tuple of ndarray, (1 + n_regions,)
        θ for each term: a constant, then one for each region.
    """

    regions: Regions
    log_factors: Terms

    def compute_contributions(self, standardized: Array, terms: Array) -> Array:
        """Return each term times its factor. Both have shape (n_stars, n_terms)."""
        design = self.regions.build_design(standardized)
        return np.exp(design @ np.array(self.log_factors).T) * terms


@dataclass(frozen=True)
class ScaleErrors:
    """The systematic error of a table's labels, as a smooth function of the labels.

    Attributes
    ----------
    regions : Regions
        Narrow ones that cover the table's stars.
    errors : ndarray, (n_regions, n_labels)
        The mean systematic error of each region's stars, on the fitted scale.
    """

    regions: Regions
    errors: Array

    def compute_variance(self, standardized: Array) -> Array:
        """Return (Σ_r γ_r errors_r)², shape (n_stars, n_labels), for responsibilities γ."""
        return (self.regions.compute_responsibilities(standardized) @ self.errors) ** 2


def stack_terms(terms: tuple[Array, ...]) -> Array:
    """Broadcast a named tuple of terms to shape (n_labels, n_stars, n_terms)."""
    return np.stack([term.T for term in np.broadcast_arrays(*terms)], axis=2)
