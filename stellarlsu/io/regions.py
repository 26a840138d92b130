"""The wavelength ranges of the ``exclude`` keyword."""

from typing import Any

import numpy as np
lazy import astropy.units as u

from stellarlsu.errors import InputError
from stellarlsu.numerics import Array

_EXAMPLE = "such as [(6555, 6575)] * u.AA"


def parse_excluded_regions(regions: Any) -> Array:
    """Validate the ``exclude`` keyword, and return its ranges in Å, shape (n_ranges, 2)."""
    if regions is None or (isinstance(regions, list | tuple) and not regions):
        return np.zeros((0, 2))
    bounds = _convert_to_angstroms(getattr(regions, "subregions", regions))
    if bounds.size and (bounds.shape[-1:] != (2,) or not (bounds >= 0).all()):
        raise InputError(f"exclude takes pairs of wavelengths, {_EXAMPLE}.")
    bounds = np.sort(bounds.reshape(-1, 2), axis=1)
    if len(zero_width := bounds[bounds[:, 0] == bounds[:, 1], 0]):
        raise InputError(f"The range to exclude at {zero_width[0]:g} Angstrom has no width.")
    return bounds


def _convert_to_angstroms(regions: Any) -> Array:
    if isinstance(regions, list | tuple):
        arrays = list(map(_convert_to_angstroms, regions))
        if all(array.ndim == 0 for array in arrays):
            return np.array(arrays)
        if all(array.shape[-1:] == (2,) for array in arrays):
            return np.vstack(arrays)
        raise InputError(f"exclude takes pairs of wavelengths, {_EXAMPLE}.")
    if not isinstance(regions, u.Quantity) or not regions.unit.is_equivalent(u.AA):
        raise InputError(f"exclude takes wavelengths with a unit of length, {_EXAMPLE}.")
    return np.asarray(regions.to_value(u.AA))
