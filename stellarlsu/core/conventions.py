"""Conventions for units, media, reference frames and missing-value sentinels."""

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
lazy import astropy.units as u

from stellarlsu.errors import InputError
from stellarlsu.numerics import Array

C_KMS = 299792.458
_SENTINELS = (9999, 99999, np.inf)
MEDIA = ("vacuum", "air")
# The frames that the FITS keyword SPECSYS names, mapped to the values of "rv_frame".
_FRAMES_BY_SPECSYS = {
    "TOPOCENT": "topocentric",
    "GEOCENTR": "geocentric",
    "HELIOCEN": "heliocentric",
    "BARYCENT": "barycentric",
    "LSRK": "lsrk",
    "LSRD": "lsrd",
    "GALACTOC": "galactocentric",
    "SOURCE": "source",
}


def replace_sentinels(values: ArrayLike) -> Array:
    """Return floats in which masked values, infinities and sentinels such as -9999 are NaN."""
    is_masked = type(values) is not np.ndarray and hasattr(values, "mask")
    floats = np.ma.asarray(values, float).filled(np.nan) if is_masked else np.asarray(values, float)
    magnitude = np.abs(floats)
    return np.where(
        np.logical_or.reduce([magnitude == sentinel for sentinel in _SENTINELS]), np.nan, floats
    )


def check_medium(medium: str | None) -> str:
    """Return "vacuum", "air", or "" for an unknown medium."""
    name = str(medium or "").strip().lower()
    if name and name not in MEDIA:
        raise InputError(f'Unknown medium {medium!r}. Use "vacuum" or "air".')
    return name


def parse_medium(header: Any) -> tuple[str, str]:
    """Return the medium that a header's cards state, and the card; or two empty strings."""
    for keyword in "AIRORVAC", "MEDIUM":
        if (prefix := str(header.get(keyword, "")).strip().lower()[:3]) in ("air", "vac"):
            return "air" if prefix == "air" else "vacuum", keyword
    if isinstance(is_vacuum := header.get("VACUUM"), bool):
        return "vacuum" if is_vacuum else "air", "VACUUM"
    for keyword in "CTYPE1", "CTYPE2", "CTYPE3":
        if (axis_type := str(header.get(keyword, "")).partition("-")[0].strip()) in (
            "AWAV",
            "WAVE",
        ):
            return "air" if axis_type == "AWAV" else "vacuum", keyword
    return "", ""


def parse_frame(header: Any) -> str | None:
    """Return the frame of the wavelengths, if a header's SPECSYS names one."""
    return _FRAMES_BY_SPECSYS.get(str(header.get("SPECSYS", "")).strip().upper()[:8])


def redshift_to_velocity(redshift: ArrayLike) -> Array:
    """Convert redshifts to km/s as specutils does: v = c ((1 + z)² - 1) / ((1 + z)² + 1)."""
    values: Any = redshift
    if not (isinstance(redshift, float) and abs(redshift) < 1):
        values = replace_sentinels(redshift)
    doppler_squared = (1 + values) ** 2
    return C_KMS * (doppler_squared - 1) / (doppler_squared + 1)


def compute_doppler_factor(velocity: ArrayLike) -> Array:
    """Return 1 + z = sqrt((1 + v/c) / (1 - v/c)) for velocities v in km/s; NaN if abs(v) ≥ c."""
    beta = np.asarray(velocity) / C_KMS
    beta = np.where(np.abs(beta) < 1, beta, np.nan)
    return np.sqrt((1 + beta) / (1 - beta))


def convert_to_unit(value: Any, unit: str, subject: str) -> Array:
    """Return the values of a quantity or column in ``unit``. ``subject`` names it in errors."""
    if isinstance(value, list | tuple) and value and isinstance(value[0], u.Quantity):
        value = u.Quantity(value)
    supplied_unit = getattr(value, "unit", None)
    if (factor := _get_conversion_factor(supplied_unit, unit)) is None:
        raise InputError(f"{subject} needs a unit such as {unit}. Multiply it by one from astropy.")
    quantity = value.filled(np.nan) if hasattr(value, "unmasked") else value
    return replace_sentinels(quantity.value) * factor


@lru_cache(maxsize=64)
def _get_conversion_factor(supplied_unit: Any, unit: str) -> float | None:
    return (
        supplied_unit.to(unit)
        if supplied_unit is not None and supplied_unit.is_equivalent(unit)
        else None
    )


def broadcast_per_star(values: ArrayLike, star_count: int, subject: str) -> Array:
    """Broadcast one value, or validate one value per star. Sentinels become NaN."""
    if isinstance(values, int | float):  # A fast path, since this runs once per file.
        return np.full(star_count, np.nan if abs(values) in _SENTINELS else values, float)
    floats = replace_sentinels(values).ravel()
    if len(floats) not in (1, star_count):
        raise InputError(
            f"Got {len(floats)} values of {subject} for {star_count} spectra. "
            "Give one value, or one for each spectrum."
        )
    return floats if len(floats) == star_count else np.full(star_count, floats[0])
