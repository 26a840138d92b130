"""IRAF multispec dispersion solutions, as its ``specwcs`` help page and its driver define them."""

import re

import numpy as np
from numpy.polynomial import chebyshev, legendre

from stellarlsu.core.fits import HDU
from stellarlsu.errors import ReadError
from stellarlsu.numerics import Array

# Values of the function type, "ftype".
_CHEBYSHEV, _LEGENDRE, _CUBIC_SPLINE, _LINEAR_SPLINE, _PIXEL_ARRAY, _SAMPLED_ARRAY = range(1, 7)
# Values of the dispersion type, "dtype".
_LOG_LINEAR, _NONLINEAR = 1, 2
# IRAF interprets a larger start value of a log-linear solution as a wavelength, not its logarithm.
_MAX_LOG_WAVELENGTH = 20
_CARD_VALUE_LENGTH = 68
_INVALID_FUNCTION_MESSAGE = (
    "The WAT2 cards contain an invalid dispersion function. Export the file again."
)


def read_wat_attributes(hdu: HDU, axis: int) -> str:
    """Concatenate the attribute string that IRAF splits over ``WATn_001``, ``WATn_002``, ..."""
    values: list[str] = []
    while True:
        # From card 1000 on, the fourth digit replaces the underscore.
        card_number = len(values) + 1
        if (value := hdu.get(f"WAT{axis}{'_' * (card_number < 1000)}{card_number:03d}")) is None:
            return "".join(values)
        values.append(str(value).ljust(_CARD_VALUE_LENGTH))


def is_single_line_section(hdu: HDU) -> bool:
    """Return whether WAXMAP01 marks the image as one line of a multi-aperture image."""
    return hdu.get_text("WAXMAP01").split()[2:3] == ["0"]


def compute_multispec_wavelengths(hdu: HDU) -> Array:
    """Return the wavelengths, shape (n_lines, n_pixels), with NaN for padding."""
    spec_by_line = dict(re.findall(r'spec(\d+)\s*=\s*"([^"]*)"', read_wat_attributes(hdu, 2)))
    if is_single_line_section(hdu):
        lines = np.array([int(hdu.get_text("WAXMAP01").split()[3]) + 1])
    else:
        lines = np.arange(1, (hdu.shape[-2] if len(hdu.shape) > 1 else 1) + 1)
    # The solution is defined in physical coordinates, which an image section does not change.
    pixels = _convert_to_physical(hdu, np.arange(1, hdu.shape[-1] + 1), 1)
    line_keys = [str(round(line)) for line in _convert_to_physical(hdu, lines, 2)]
    if len(spec_by_line) == len(line_keys) == 1:
        line_keys = list(spec_by_line)
    if missing_keys := [key for key in line_keys if key not in spec_by_line]:
        raise ReadError(
            f"The WAT2 cards have no dispersion solution for line {missing_keys[0]}. "
            "Export the file again."
        )
    try:
        return np.array([_evaluate_aperture(spec_by_line[key], pixels) for key in line_keys])
    except ReadError:
        raise
    except (ValueError, IndexError, ArithmeticError) as error:
        raise ReadError(_INVALID_FUNCTION_MESSAGE) from error


def _convert_to_physical(hdu: HDU, logical: Array, axis: int) -> Array:
    """Return the physical pixel coordinates, (logical - LTV) / LTM."""
    return (logical - hdu.get_number(f"LTV{axis}", 0)) / (
        hdu.get_number(f"LTM{axis}_{axis}", 1) or 1
    )


def _evaluate_aperture(spec: str, pixels: Array) -> Array:
    """Evaluate a ``specN`` attribute: "ap beam dtype w1 dw nw z aplow aphigh [functions]"."""
    fields = [float(token) for token in spec.replace("INDEF", "nan").replace("D", "E").split()]
    _, _, dispersion_type, start, step, pixel_count, redshift = fields[:7]
    if dispersion_type < 0:
        raise ReadError(
            f"The file has no wavelength scale: the WAT2 dispersion type is {dispersion_type:g}. "
            "Apply a wavelength calibration."
        )
    if dispersion_type == _NONLINEAR:
        wavelength = _average_functions(fields[9:], pixels)
    elif dispersion_type == _LOG_LINEAR and start > _MAX_LOG_WAVELENGTH:
        endpoint_ratio = 1 + step * (pixel_count - 1) / start
        wavelength = start * endpoint_ratio ** ((pixels - 1) / (pixel_count - 1))
    else:
        wavelength = start + step * (pixels - 1)
        wavelength = 10**wavelength if dispersion_type == _LOG_LINEAR else wavelength
    # Programs other than IRAF write the section's pixel count rather than the physical one.
    valid_mask = (pixels <= pixel_count + 0.5) | (pixel_count == len(pixels))
    return np.where(valid_mask, wavelength / (1 + redshift), np.nan)


def _average_functions(fields: list[float], pixels: Array) -> Array:
    """Return Σ weight (offset + f(pixels)) / Σ weight over an aperture's dispersion functions."""
    weighted_sum, total_weight = np.zeros(len(pixels)), 0.0
    while fields:
        weight, offset, function_type, order, *fields = fields
        values, field_count = _evaluate_function(int(function_type), int(order), fields, pixels)
        weighted_sum += weight * (offset + values)
        total_weight, fields = total_weight + weight, fields[field_count:]
    return weighted_sum / total_weight


def _evaluate_function(
    function_type: int, order: int, fields: list[float], pixels: Array
) -> tuple[Array, int]:
    """Evaluate the first function in ``fields``; return its values and the fields consumed."""
    if not (_CHEBYSHEV <= function_type <= _SAMPLED_ARRAY and 0 < order <= len(fields)):
        raise ReadError(_INVALID_FUNCTION_MESSAGE)
    if function_type == _PIXEL_ARRAY:
        return np.interp(pixels, np.arange(1, order + 1), fields[:order]), order
    if function_type == _SAMPLED_ARRAY:
        # One unused field precedes (pixel, wavelength) pairs. IRAF's documentation defines the
        # order as the number of pairs, and its driver as the number of values.
        stop = 1 + (2 * order if len(fields) == 2 * order + 1 else order)
        return np.interp(pixels, fields[1:stop:2], fields[2:stop:2]), stop
    stop = 2 + order + {_CUBIC_SPLINE: 3, _LINEAR_SPLINE: 1}.get(function_type, 0)
    (min_pixel, max_pixel), coefficients = fields[:2], np.array(fields[2:stop])
    normalized_pixels = (pixels - min_pixel) / (max_pixel - min_pixel)
    if function_type in (_CHEBYSHEV, _LEGENDRE):
        evaluate_series = chebyshev.chebval if function_type == _CHEBYSHEV else legendre.legval
        return evaluate_series(2 * normalized_pixels - 1, coefficients), stop
    # a and b are the fractional distances to the interval's knots, as in specwcs.
    interval = (normalized_pixels * order).astype(int).clip(0, order - 1)
    b = normalized_pixels * order - interval
    a = 1 - b
    cubic_basis = a**3, 1 + 3 * a * (1 + a * b), 1 + 3 * b * (1 + a * b), b**3
    basis = cubic_basis if function_type == _CUBIC_SPLINE else (a, b)
    terms = [coefficients[interval + index] * values for index, values in enumerate(basis)]
    return np.sum(terms, axis=0), stop
