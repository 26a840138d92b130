"""Dispersion solutions in image headers: the FITS WCS standard's, IRAF's and HARPS's."""

import math
import re

import numpy as np
from numpy.polynomial import polynomial
lazy from astropy.wcs import WCS

from stellarlsu.core.fits import HDU, AstropyHDU, Header, suppress_warnings
from stellarlsu.errors import ReadError
from stellarlsu.io.column_names import split_unit
from stellarlsu.numerics import Array
from stellarlsu.plugins.source import Source
from stellarlsu.readers._iraf import compute_multispec_wavelengths, read_wat_attributes
from stellarlsu.readers._units import convert_to_angstroms, is_spectral_unit

_SPECTRAL_CTYPE_PATTERN = re.compile(
    r"WAVE|AWAV|FREQ|WAVN|ENER|LAMBDA|LOG|MULTISPE|ANGSTROM|NM$|UM$|MICRON|NANOM"
)
# On an axis without a type or unit, smaller integers are the offsets of a trimmed or binned frame.
_MAX_PIXEL_OFFSET = 1000


def find_drs_prefix(header: Header) -> str:
    """Return the keyword prefix of the HARPS, HARPS-N or SOPHIE pipeline (DRS), or "" if none."""
    for prefix in "ESO DRS", "TNG DRS", "OHP DRS":
        if any(header.get(f"{prefix} {name}") is not None for name in ("BERV", "CAL TH DEG LL")):
            return prefix
    return ""


def find_spectral_axis(hdu: HDU) -> int | None:
    """Return the one-based FITS axis that has a dispersion solution, or None."""
    ctypes = {axis: hdu.get_text(f"CTYPE{axis}").upper() for axis in range(1, len(hdu.shape) + 1)}
    is_vertical = hdu.get("DISPAXIS") == 2 and len(ctypes) == 2 and _get_reference_value(hdu, 2) > 1
    spectral_axes = (axis for axis, ctype in ctypes.items() if _SPECTRAL_CTYPE_PATTERN.match(ctype))
    axis = next(spectral_axes, 2 if is_vertical else 1)
    ctype = ctypes[axis]
    if ctype.startswith("MULTISPE") or ctype.endswith("-TAB"):
        return axis
    if _has_order_polynomials(hdu):
        return 1
    is_spectral = bool(_SPECTRAL_CTYPE_PATTERN.match(ctype))
    if not is_spectral and (ctype not in ("", "LINEAR", "PIXEL") or hdu.get("DC-FLAG") == -1):
        return None
    step = _get_step(hdu, axis)
    first_value = _get_reference_value(hdu, axis) + _compute_offsets(hdu, axis, 1)[0]
    # IRAF gives raw frames a linear solution that starts at 1, with a step of 1.
    if not np.isfinite(first_value) or first_value <= 0 or (step == 1 and first_value in (1, 2)):
        return None
    is_pixel_offset = (
        (2 * first_value).is_integer() and step.is_integer() and first_value < _MAX_PIXEL_OFFSET
    )
    unit = _get_axis_unit(hdu, axis)
    is_pixel_axis = unit.lower().startswith("pix") or (
        is_pixel_offset and not is_spectral_unit(unit)
    )
    return None if is_pixel_axis and not is_spectral else axis


def compute_wavelengths(source: Source, hdu: HDU, axis: int) -> Array:
    """Return the wavelengths in Å, shape (n_pixels,), or (n_rows, n_pixels) if rows differ."""
    ctype, unit = hdu.get_text(f"CTYPE{axis}").upper(), _get_axis_unit(hdu, axis)
    origin = f"CRVAL{axis} and its step"
    if ctype.startswith("MULTISPE"):
        values, origin = compute_multispec_wavelengths(hdu), "IRAF's multispec cards, WAT2_nnn"
    elif _has_order_polynomials(hdu):
        values, unit = _evaluate_order_polynomials(hdu), "Angstrom"
        origin = f"the cards {find_drs_prefix(hdu)} CAL TH COEFF LL"
    elif re.fullmatch(r"(WAVE|AWAV|FREQ|WAVN|ENER)-(?!LOG)\w{3}", ctype):
        (values, unit), origin = _evaluate_wcs(hdu, axis), f"the world coordinates, {ctype}"
    else:
        reference = _get_reference_value(hdu, axis)
        values = _compute_offsets(hdu, axis, hdu.shape[-axis])
        if hdu.get("DC-FLAG") == 1 and reference < 10:
            values, origin = 10 ** (reference + values), f"{origin}, as logarithms by DC-FLAG"
        elif _has_logarithmic_crval(hdu, axis):
            # For optical wavelengths in Å, log10 is below 5 and the natural logarithm above 5.
            values, unit = np.power(10 if reference < 5 else math.e, reference + values), "Angstrom"
            origin += ", as logarithms"
        elif ctype.endswith("-LOG"):
            values = reference * np.exp(values / reference)
        else:
            values += reference
    source.origins["wavelength"] = origin
    return convert_to_angstroms(source, values, unit)


def _has_order_polynomials(hdu: HDU) -> bool:
    """Return whether the image is an e2ds file, which has one wavelength polynomial per row."""
    prefix = find_drs_prefix(hdu) if len(hdu.shape) == 2 else ""
    return bool(prefix) and hdu.get(f"{prefix} CAL TH COEFF LL0") is not None


def _get_step(hdu: HDU, axis: int) -> float:
    """Return the step per pixel with wcslib's precedence: PC × CDELT, then CD, then CDELT."""
    cdelt, pc = hdu.get_number(f"CDELT{axis}"), hdu.get_number(f"PC{axis}_{axis}")
    scaled_pc = pc * (1 if np.isnan(cdelt) else cdelt)
    candidates = scaled_pc, hdu.get_number(f"CD{axis}_{axis}"), cdelt, hdu.get_number("WPC")
    return next((step for step in candidates if step and np.isfinite(step)), np.nan)


def _get_reference_value(hdu: HDU, axis: int) -> float:
    return hdu.get_number(f"CRVAL{axis}", hdu.get_number("W0"))


def _compute_offsets(hdu: HDU, axis: int, pixel_count: int) -> Array:
    """Return (pixel - CRPIX) × step for the pixels 1 to ``pixel_count``."""
    # CRPIX defaults to 0 in the standard, and to 1 in formats with W0 or a logarithmic CRVAL.
    is_standard = hdu.get(f"CRVAL{axis}") is not None and not _has_logarithmic_crval(hdu, axis)
    offsets = np.arange(1.0, pixel_count + 1)
    offsets -= hdu.get_number(f"CRPIX{axis}", 0 if is_standard else 1)
    offsets *= _get_step(hdu, axis)
    return offsets


def _get_axis_unit(hdu: HDU, axis: int) -> str:
    ctype = hdu.get_text(f"CTYPE{axis}")
    if unit := hdu.get_text(f"CUNIT{axis}") or split_unit(ctype)[1]:
        return unit
    if match := re.search(r"units=(\S+)|label=(Pixel)", read_wat_attributes(hdu, axis)):
        return match[1] or match[2]
    if re.match(r"(?i)angstrom|nm$|um$|micron|nanom", ctype):
        return ctype
    return "Hz" if ctype[:4] == "FREQ" else ""


def _has_logarithmic_crval(hdu: HDU, axis: int) -> bool:
    """Return whether CRVAL is log(wavelength / Å), a common violation of the standard."""
    ctype, unit = hdu.get_text(f"CTYPE{axis}").upper(), hdu.get_text(f"CUNIT{axis}").upper()
    is_in_angstroms = unit.startswith(("A", "LOG")) or not unit
    return "LOG" in ctype + unit and is_in_angstroms and 2 < _get_reference_value(hdu, axis) < 12


def _evaluate_wcs(hdu: HDU, axis: int) -> tuple[Array, str]:
    """Return the world coordinates along ``axis`` and their unit, as wcslib computes them."""
    assert isinstance(hdu, AstropyHDU)
    with suppress_warnings():
        wcs = WCS(hdu.hdu.header, hdu.hdus)
        pixels = np.zeros((hdu.shape[-axis], wcs.naxis))
        pixels[:, axis - 1] = np.arange(len(pixels))
        values = wcs.wcs_pix2world(pixels, 0)[:, axis - 1]
    return values.copy(), str(wcs.wcs.cunit[axis - 1])


def _evaluate_order_polynomials(hdu: HDU) -> Array:
    """Return Σ_k c[order, k] x^k in Å for zero-based pixels x, shape (n_orders, n_pixels)."""
    prefix, (order_count, pixel_count) = f"{find_drs_prefix(hdu)} CAL TH", hdu.shape
    degree = hdu.get(f"{prefix} DEG LL", 3)
    coefficient_count = order_count * (degree + 1)
    if hdu.get(last_keyword := f"{prefix} COEFF LL{coefficient_count - 1}") is None:
        raise ReadError(
            f"The card {last_keyword} is missing: {order_count} orders of degree {degree} need "
            f"{coefficient_count} coefficients."
        )
    coefficients = [
        hdu.get_number(f"{prefix} COEFF LL{index}") for index in range(coefficient_count)
    ]
    vandermonde = polynomial.polyvander(np.arange(pixel_count), degree)
    return np.reshape(coefficients, (order_count, degree + 1)) @ vandermonde.T
