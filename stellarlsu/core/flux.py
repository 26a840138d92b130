"""Conversion of a flux to energy per unit wavelength."""

from functools import lru_cache

import numpy as np
lazy import astropy.units as u

from stellarlsu.core.batch import Batch
from stellarlsu.core.conventions import C_KMS

F_LAMBDA = "erg / (Angstrom s cm2)"
F_NU = "erg / (s cm2 Hz)"

_C_ANGSTROMS_PER_SECOND = C_KMS * 1e13
_PLANCK_CONSTANT = 6.62607015e-27  # erg s
# For each flux unit: F_λ = flux * constant * λ ** exponent, with λ in Å.
_POWER_LAWS = {
    F_NU: (_C_ANGSTROMS_PER_SECOND, -2),
    "photon / (s cm2 Angstrom)": (_PLANCK_CONSTANT * _C_ANGSTROMS_PER_SECOND, -1),
    "erg / (s cm2)": (1.0, -1),
}
_AB_ZERO_POINT = 10 ** (-0.4 * 48.6)


def to_flambda(batch: Batch) -> Batch:
    """Convert Fν, AB magnitudes, photon flux or λFλ to Fλ. Any other flux is left as it is.

    Examples
    --------
    >>> to_flambda(Batch.create([5000, 10000], [1.0, 1.0], flux_unit="Jy")).flux * 1e12
    array([[1.199..., 0.299...]])
    """
    if batch.flux_unit == "mag(AB)":
        with np.errstate(over="ignore", invalid="ignore"):
            flux = _AB_ZERO_POINT * 10 ** (-0.4 * batch.flux.astype(float))
            sigma = None if batch.sigma is None else 0.4 * np.log(10) * flux * batch.sigma
        batch = batch.replace(flux=flux, sigma=sigma, flux_unit=F_NU)
    constant, exponent = _get_power_law(batch.flux_unit)
    if not exponent:
        return batch
    # In double precision, since the square of a flux in cgs underflows float32.
    factor = constant * batch.wavelength**exponent
    sigma = None if batch.sigma is None else batch.sigma * factor
    flux = batch.flux * factor
    mask = batch.mask | ~np.isfinite(flux)
    return batch.replace(flux=flux, sigma=sigma, mask=mask, flux_unit=F_LAMBDA)


@lru_cache(maxsize=64)
def _get_power_law(flux_unit: str) -> tuple[float, int]:
    # A fast path for the surveys' units, which avoids importing astropy.
    if not flux_unit or flux_unit.endswith(F_LAMBDA):
        return 1.0, 0

    unit = u.Unit(flux_unit, parse_strict="silent")
    for reference_unit, (constant, exponent) in _POWER_LAWS.items():
        if unit.is_equivalent(reference_unit):
            return constant * float(unit.to(reference_unit)), exponent
    return 1.0, 0
