"""Air-to-vacuum wavelength conversion by the IAU standard formula (Morton 2000)."""

import numpy as np

from stellarlsu.numerics import Array

# Lower validity limit of the formula, in Å. It has poles at shorter wavelengths.
_MIN_WAVELENGTH = 2000.0


def _compute_refractive_index(vacuum_wavelength: Array) -> Array:
    """Evaluate n = 1 + 8.34254e-5 + 2.406147e-2 / (130 − s²) + 1.5998e-4 / (38.9 − s²).

    s = 10⁴ Å / λ is the vacuum wavenumber in μm⁻¹. Below 2000 Å, n is held constant.
    """
    s_squared = (1e4 / np.maximum(vacuum_wavelength, _MIN_WAVELENGTH)) ** 2
    return 1 + 8.34254e-5 + 2.406147e-2 / (130 - s_squared) + 1.5998e-4 / (38.9 - s_squared)


def air_to_vacuum(air_wavelength: Array) -> Array:
    """Solve λ_vac = λ_air n(λ_vac) by two fixed-point iterations. Any shape, in Å."""
    first_iterate = air_wavelength * _compute_refractive_index(air_wavelength)
    return air_wavelength * _compute_refractive_index(first_iterate)
