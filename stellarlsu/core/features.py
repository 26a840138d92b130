"""The output of the last transform: feature values with their wavelength spans."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
lazy import astropy.units as u
lazy from astropy.table import QTable

from stellarlsu.numerics import Array


@dataclass(frozen=True)
class Features:
    """Wavelet coefficients, pixels or other features, each with its wavelength span.

    Attributes
    ----------
    values : ndarray, (n_stars, n_features)
        One-dimensional for a single `~specutils.Spectrum`.
    low, high : ndarray, (n_features,)
        Each feature's span in Å.
    subband : ndarray or None
        Each wavelet coefficient's sub-band, from 0 at the lowest frequency.
    wavelength : ndarray or None
        The grid of the spectra in Å, where a transform needs it to rebuild them.

    Examples
    --------
    >>> features = Features(np.ones((1, 2)), np.array([4000, 4010]), np.array([4010, 4020]))
    >>> features.table()["wavelength"]
    <Quantity [4005., 4015.] Angstrom>
    """

    values: Array
    low: Array
    high: Array
    subband: Array | None = None
    wavelength: Array | None = None

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.values, dtype, copy=copy)

    def with_values(self, values: Array) -> Self:
        """Return the same features with other values."""
        return replace(self, values=values)

    def first_star(self) -> Self:
        """Return the first star's features."""
        return self.with_values(self.values[0])

    def take(self, columns: Array | slice) -> Self:
        """Return some of the features."""
        return replace(
            self,
            values=self.values[..., columns],
            low=self.low[columns],
            high=self.high[columns],
            subband=None if self.subband is None else self.subband[columns],
        )

    def table(self) -> QTable:
        """Return a row for each feature, with its index, wavelength, span and any sub-band."""
        table = QTable({"feature": np.arange(len(self.low))})
        for name, values in {
            "wavelength": (self.low + self.high) / 2,
            "wavelength_min": self.low,
            "wavelength_max": self.high,
        }.items():
            table[name] = values * u.AA
            table[name].info.format = ".1f"
        if self.subband is not None:
            table["subband"] = self.subband
        return table
