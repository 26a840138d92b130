"""Parsing, inference and conversion of wavelength and flux units."""

import re
from functools import lru_cache
from typing import Any

import numpy as np
lazy import astropy.units as u

from stellarlsu.core.fits import suppress_warnings
from stellarlsu.core.flux import F_LAMBDA, F_NU
from stellarlsu.errors import ReadError
from stellarlsu.numerics import Array
from stellarlsu.plugins.source import Source

_ANGSTROMS_PER_UNIT = {"Å": 1.0, "nm": 10.0, "µm": 1e4, "m": 1e10}
_PATTERN_BY_WAVELENGTH_UNIT = {
    "Å": r"a+|å|ang(s|str(o|oe|ö)ms?)?\.?|ångstr[oö]ms?|0\.1 ?nm",
    "nm": r"nm|nanomet(er|re)s?",
    "µm": r"[uµμ]m|microns?|micromet(er|re)s?",
    "m": r"m|met(er|re)s?",
}
# Bounds in Å on a stellar spectrum's central wavelength: the Lyman limit and the K band's red end.
_MIN_CENTRAL_WAVELENGTH, _MAX_CENTRAL_WAVELENGTH = 912.0, 25000.0

_SCALE_FACTOR_PATTERN = re.compile(
    r"(?:10(?:\^|\*\*)[({]?|10(?=-)|1(?:\.0*)?e)([-+]?\d{1,2})[)}]?[ *.x]*"
)
_PER_ANGSTROM_PATTERN = r"(/ ?(a+|å|ang\w*)|(a+|å|ang\w*)[\^*({]*-1[)}]?)"
# Units that astropy cannot parse, or that are common enough to be worth avoiding its import.
_FLUX_UNIT_BY_PATTERN = {
    rf"flam|erg.*cm.*{_PER_ANGSTROM_PATTERN}": F_LAMBDA,
    r"fnu|erg.*cm.*hz.*|erg.*hz.*cm.*": F_NU,
    r"w(atts?)?\W*m\W*2.*hz.*": "W / (m2 Hz)",
    r"w(atts?)?\W*m\W*2\W*([uµμ]m|microns?)\W*1?\W*": "W / (m2 um)",
    rf"photlam|ph(ot(ons?)?)?\W.*cm.*{_PER_ANGSTROM_PATTERN}": "ph / (Angstrom s cm2)",
    r"jy|janskys?": "Jy",
    r"milli ?(jy|janskys?)": "mJy",
    r"([uµμ]|micro ?)(jy|janskys?)": "uJy",
    r"(n|nano ?)(jy|janskys?)": "nJy",
    r"ab ?mag|mag ?\(?ab\)?": "mag(AB)",
    r"counts?": "ct",
}
_MAX_UNIT_LENGTH = 80


def convert_to_angstroms(source: Source, values: Array, declared_unit: str) -> Array:
    """Convert ``values`` from ``declared_unit``, ``source.wavelength_unit`` or an inferred unit.

    The first of these that is a spectral unit applies.
    """
    supplied_unit = source.wavelength_unit
    candidates = (declared_unit, "declared in the file"), (supplied_unit, "from wavelength_unit")
    for unit, origin in candidates:
        if unit is not None and (wavelength := _convert_spectral_values(values, unit)) is not None:
            source.origins["unit"] = f"{unit}, {origin}"
            return wavelength
    if supplied_unit is not None:
        raise ReadError(
            f"wavelength_unit={str(supplied_unit)!r} is not a unit of wavelength. "
            "Use Angstrom, nm or um."
        )
    if re.fullmatch(r"(?i)\W*pix(els?)?\W*", declared_unit):
        raise ReadError(
            f"The file has no wavelength scale: the axis unit is {declared_unit!r}. "
            "Apply a wavelength calibration."
        )
    unit = _infer_wavelength_unit(values)
    source.origins["unit"] = f"{unit}, inferred from the wavelength range"
    return _scale_to_angstroms(values, unit)


def _infer_wavelength_unit(values: Array) -> str:
    """Return the only unit in which the geometric center of the range of ``values`` is stellar."""
    minimum, maximum = values.min(initial=np.inf), values.max(initial=0)
    if not 0 < minimum <= maximum < np.inf:
        if not len(valid_values := values[(values > 0) & (values < np.inf)]):
            raise ReadError(
                "No wavelength is positive and finite. Check that the file contains a spectrum."
            )
        minimum, maximum = valid_values.min(), valid_values.max()
    center = np.sqrt(minimum) * np.sqrt(maximum)
    units = [
        unit
        for unit, factor in _ANGSTROMS_PER_UNIT.items()
        if _MIN_CENTRAL_WAVELENGTH / factor <= center <= _MAX_CENTRAL_WAVELENGTH / factor
    ]
    # Integers that start at 0 or 1 are pixel or row indices.
    if len(units) == 1 and not (minimum == 1 and (values == values.round()).all()):
        return units[0]
    reason = f"could be {' or '.join(units)}" if len(units) > 1 else "match no common unit"
    raise ReadError(
        f"The wavelengths, {minimum:g} to {maximum:g}, have no unit and {reason}. "
        'State it with wavelength_unit="nm" (--wavelength-unit nm), or in the file\'s header.'
    )


def _scale_to_angstroms(values: Array, unit: str) -> Array:
    factor = _ANGSTROMS_PER_UNIT[unit]
    return values if factor == 1 else values * factor


def is_spectral_unit(unit: str) -> bool:
    """Return whether ``unit`` is a unit of wavelength, frequency, wavenumber or energy."""
    return _convert_spectral_values(np.ones(1), unit) is not None


def _convert_spectral_values(values: Array, unit: Any) -> Array | None:
    """Convert ``values`` to Å, or return None if ``unit`` is not a spectral unit."""
    if isinstance(unit, str):
        unit = re.sub(r"^[\[(](.*)[\])]$", r"\1", unit.strip()[:_MAX_UNIT_LENGTH]).strip()
    if not (text := str(unit).lower()):
        return None
    for name, pattern in _PATTERN_BY_WAVELENGTH_UNIT.items():
        if re.fullmatch(pattern, text):
            return _scale_to_angstroms(values, name)
    parsed_unit = _parse_unit({"hz": "Hz", "cm-1": "1/cm"}.get(text, unit))
    if parsed_unit is None or not parsed_unit.is_equivalent(u.AA, u.spectral()):
        return None
    with np.errstate(divide="ignore"):
        return parsed_unit.to(u.AA, values, u.spectral())


def _parse_unit(unit: Any) -> Any:
    """Return ``unit`` as an astropy unit, or None if astropy does not recognize it."""
    with suppress_warnings():
        parsed_unit = u.Unit(unit, parse_strict="silent")
    return None if isinstance(parsed_unit, u.UnrecognizedUnit) else parsed_unit


@lru_cache(maxsize=256)
def normalize_flux_unit(unit: str) -> str:
    """Return ``unit`` in astropy's notation, or "" if it is not recognized."""
    # Some files prefix the unit with a label: "Flux (10^-17 erg/s/cm^2/Ang)".
    unit = re.sub(r"(?i)^(?:flux|err\w*)? *[(\[](.*)[)\]]$", r"\1", unit.strip()[:_MAX_UNIT_LENGTH])
    if (text := unit.lower()) in ("", "none", "relative flux"):
        return ""
    if text in ("mag", "stmag", "vegamag"):
        raise ReadError(f"The flux unit {unit!r} is not supported. Convert to a flux density.")
    scale_match = _SCALE_FACTOR_PATTERN.match(text)
    for pattern, canonical_unit in _FLUX_UNIT_BY_PATTERN.items():
        if re.fullmatch(pattern, text[scale_match.end() if scale_match else 0 :]):
            return f"1e{int(scale_match[1])} {canonical_unit}" if scale_match else canonical_unit
    parsed_unit = _parse_unit(unit.replace("ergs", "erg").replace("sec", "s").replace("MJY", "mJy"))
    return "" if parsed_unit is None else parsed_unit.to_string()


def is_flux_density_unit(unit: str) -> bool:
    """Return whether ``unit`` denotes energy flux per unit wavelength or frequency."""
    return bool(re.search(r"(?i)flam|fnu|erg|jy|\bw\b", unit))


def compute_conversion_factor(from_unit: str, to_unit: str) -> float:
    """Return the factor between two flux units, or 1 if they are unknown or not convertible."""
    if not from_unit or not to_unit:
        return 1.0
    from_unit, to_unit = normalize_flux_unit(from_unit), normalize_flux_unit(to_unit)
    if from_unit == to_unit:
        return 1.0
    source_unit, target_unit = _parse_unit(from_unit), _parse_unit(to_unit)
    if source_unit is None or target_unit is None or not source_unit.is_equivalent(target_unit):
        return 1.0
    return source_unit.to(target_unit)
