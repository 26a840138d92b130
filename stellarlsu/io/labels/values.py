"""Parsing label and velocity columns to standard units, with NaN for missing values."""

from contextlib import suppress
from typing import Any

import numpy as np
lazy import astropy.units as u

from stellarlsu.core.conventions import C_KMS, redshift_to_velocity, replace_sentinels
from stellarlsu.errors import LabelError
from stellarlsu.io.column_names import normalize_name, split_unit
from stellarlsu.io.delimited import InvalidNumberError, parse_floats
from stellarlsu.io.labels.names import is_log_teff
from stellarlsu.numerics import Array

STANDARD_UNITS = {"teff": "K", "logg": "dex(cm / s2)", "feh": "dex"}
# These span brown dwarfs to white dwarfs, and exclude many sentinels.
PHYSICAL_RANGES = {"teff": (100, 1e6), "logg": (-5, 9.9), "feh": (-8.9, 5)}
_SENTINELS = (-9999.99, -9999.9, -999.99, -999.9, -999, 9999.99, 99999.9, 999999)
_SMALL_SENTINELS = (-99.99, -99.9, -99, -9.999, -9.99)
# Valid values of log g and [Fe/H] that tables also use for missing ones.
_PLACEHOLDERS = (0, -1)
# In km/s. A larger median implies that the column is in m/s.
_MAX_MEDIAN_SPEED = 1000
# 600 km/s. As a magnitude, a height or a metal fraction, "z" is usually larger.
_MAX_MEDIAN_REDSHIFT = 0.002
# Of this many stars' redshifts, all are positive once in 256 times. All metal fractions are.
_MIN_SIGN_TEST_COUNT = 8


def parse_label_column(
    label: str, name: str, column: Any, error_column: Any = None
) -> tuple[Array, Array, str]:
    """Return a label's values, their errors, and its unit."""
    values, unit = _parse_numbers(name, column), _get_unit(name, column)
    errors = np.full(len(values), np.nan)
    if error_column is not None:
        errors = _parse_numbers(error_column.info.name, error_column)
        errors[~(errors > 0) | _is_sentinel(errors, (9.99, 9.999, 99.99, 999.9))] = np.nan
    if label == "teff":
        values, errors = _convert_to_kelvin(name, values, unit, errors, error_column)
    elif label == "logg" and isinstance(unit, u.DexUnit) and unit.is_equivalent("dex(cm / s2)"):
        values = unit.to(u.Unit("dex(cm / s2)"), values)
    if label in PHYSICAL_RANGES:
        low, high = PHYSICAL_RANGES[label]
        is_measured = np.isfinite(values) & ~_is_sentinel(
            np.abs(values), (0, 1, 9, 99, *np.abs(_SMALL_SENTINELS))
        )
        is_physical = (low < values) & (values < high)
        if is_measured.any() and not is_physical.any():
            raise LabelError(
                f"No value in the column {name!r} is a possible {label}: the first is "
                f"{values[is_measured][0]:g}. Check the column, its unit and its decimal mark."
            )
        values[~is_physical] = np.nan
    else:
        values[_is_sentinel(values, _SMALL_SENTINELS)] = np.nan
    errors[np.isnan(values)] = np.nan
    is_abundance = normalize_name(label).endswith(("fe", "alpham")) or label.lower().endswith(
        ("_h", "/h]")
    )
    column_unit = unit.to_string() if unit is not None else "dex" if is_abundance else ""
    return values, errors, STANDARD_UNITS.get(label, column_unit)


def find_placeholders(values: Array, teff: Any) -> Array:
    """Return a mask of placeholder values, as in "0, 0, 0" or "-1, -1, -1".

    ``values`` has a column for each label but Teff, and ``teff`` is the table's column or None.
    A row with a possible Teff has none, since a model grid has stars at exactly 0 and -1.
    """
    is_finite = np.isfinite(values)
    is_placeholder_row = (np.isin(values, _PLACEHOLDERS) | ~is_finite).all(axis=1) & (
        is_finite.sum(axis=1) > 1
    )
    if teff is not None:
        # The Teff column was not requested, so it may be invalid.
        with suppress(LabelError):
            lacks_teff = np.isnan(parse_label_column("teff", teff.info.name, teff)[0])
            equals_teff = values == _parse_numbers(teff.info.name, teff)[:, None]
            return lacks_teff[:, None] & (is_placeholder_row[:, None] | equals_teff)
    return (
        is_placeholder_row[:, None]
        & (values == values[:, :1]).all(axis=1, keepdims=True)
        & is_finite
    )


def _convert_to_kelvin(
    name: str, values: Array, unit: Any, errors: Array, error_column: Any
) -> tuple[Array, Array]:
    error_unit = None if error_column is None else _get_unit(error_column.info.name, error_column)
    if isinstance(unit, u.DexUnit) or unit == u.dex or is_log_teff(name):
        values = 10 ** np.where((values > 0) & (values < 9), values, np.nan)
        # An error in kelvin is above 1, and one in dex below.
        return values, np.where(errors < 1, errors * values * np.log(10), errors)
    if unit is not None and unit.is_equivalent(u.K):
        error_unit = (
            error_unit if error_unit is not None and error_unit.is_equivalent(u.K) else unit
        )
        values, errors = unit.to(u.K, values), error_unit.to(u.K, errors)
    return np.where(values == 999, np.nan, values), errors


def parse_velocity_column(
    name: str, column: Any, is_redshift: bool, is_explicit: bool, has_labels: bool
) -> Array:
    """Return velocities in km/s. With ``is_explicit``, a column named "z" is a redshift."""
    unit = _get_unit(name, column)
    is_ambiguous = normalize_name(name) == "z" and not is_explicit
    try:
        values = _parse_numbers(name, column)
    except LabelError:
        if not is_ambiguous:
            raise
        return np.full(len(column), np.nan)
    if unit is not None and unit.is_equivalent("km/s"):
        values = unit.to("km/s", values)
    elif is_redshift or normalize_name(name) == "redshift" or normalize_name(name[-2:]) == "z":
        values[(values < -0.5) | (values > 9)] = np.nan
        if is_ambiguous and not _are_redshifts(values[np.isfinite(values)], has_labels):
            values[:] = np.nan
        values = redshift_to_velocity(values)
    elif (median_speed := _compute_median_magnitude(values)) > _MAX_MEDIAN_SPEED:
        raise LabelError(
            f"The velocities in the column {name!r} have a median of {median_speed:,.0f}, too "
            "large for km/s. They are probably in m/s: give their unit, as in "
            f"'{name} (m/s)'."
        )
    return np.where(np.abs(values) < C_KMS, values, np.nan)


def _compute_median_magnitude(values: Array) -> float:
    # Some tables write 0 for an unknown velocity.
    magnitudes = np.abs(values[np.isfinite(values) & (values != 0)])
    return float(np.median(magnitudes)) if len(magnitudes) else 0.0


def _are_redshifts(z: Array, has_labels: bool) -> bool:
    """Return whether a column named z holds stellar redshifts. If not, the fit measures them."""
    may_be_metal_fraction = (
        has_labels and np.count_nonzero(z) >= _MIN_SIGN_TEST_COUNT and z.min() >= 0
    )
    return _compute_median_magnitude(z) <= _MAX_MEDIAN_REDSHIFT and not may_be_metal_fraction


def _parse_numbers(name: str, column: Any) -> Array:
    if np.ndim(column) != 1:
        raise LabelError(f"The column {name!r} has several values in a row. Give it one.")
    missing = np.broadcast_to(getattr(column, "mask", False), len(column))
    cells = np.asarray(getattr(column, "unmasked", column))
    if cells.dtype.kind not in "iuf":
        try:
            cells = parse_floats(np.where(missing, "", cells.astype(str)).tolist())
        except InvalidNumberError as error:
            raise LabelError(
                f"The column {name!r} holds {error.cell!r}, which is not a number. "
                "Correct it, or leave the cell empty."
            ) from None
    values = replace_sentinels(cells)
    values[missing | _is_sentinel(values, _SENTINELS)] = np.nan
    return values


def _is_sentinel(values: Array, sentinels: Any) -> Array:
    # In single precision, since the table may have been stored in it.
    with np.errstate(over="ignore"):
        return np.isin(values.astype(np.float32), np.float32(sentinels))


def _get_unit(name: str, column: Any) -> Any:
    unit = getattr(column, "unit", None)
    if unit is None:
        unit = u.Unit(split_unit(name)[1], parse_strict="silent")
    return None if isinstance(unit, u.UnrecognizedUnit) or not unit.to_string() else unit
