"""Converting label values that the user supplies to a model's units."""

from typing import Any

import numpy as np
lazy import astropy.units as u

from stellarlsu.errors import InputError
from stellarlsu.io.labels.values import PHYSICAL_RANGES, STANDARD_UNITS
from stellarlsu.numerics import Array


def convert_to_label_unit(value: Any, unit: str, subject: str, is_error: bool = False) -> Array:
    """Return one or more values in a label's unit, which is assumed for plain numbers.

    Masked values become NaN. ``subject`` names the value in error messages.
    """
    try:
        if isinstance(value, list | tuple) and any(hasattr(item, "unit") for item in value):
            value = np.stack(value)
        numbers = np.array(getattr(value, "unmasked", value), float, ndmin=1)
    except TypeError, ValueError:
        raise InputError(f"{subject} must be a number, or numbers in one unit.") from None
    if numbers.ndim > 1 or not numbers.size:
        raise InputError(f"{subject} has the shape {numbers.shape}. Give one number, or a list.")
    numbers[np.broadcast_to(getattr(value, "mask", False), numbers.shape)] = np.nan
    supplied_unit, expected_unit = getattr(value, "unit", None), u.Unit(unit)
    difference_unit = getattr(expected_unit, "function_unit", expected_unit)
    if (
        supplied_unit is None
        or supplied_unit in (u.one, difference_unit)
        or (is_error and supplied_unit == expected_unit)
    ):
        return numbers
    try:
        return np.asarray(
            (numbers * supplied_unit).to_value(difference_unit if is_error else expected_unit)
        )
    except u.UnitsError, TypeError:
        expected = f"in {difference_unit if is_error else unit}" if unit else "without a unit"
        raise InputError(f"{subject} is in {supplied_unit}. Give it {expected}.") from None


def check_physical_range(name: str, values: Array, subject: str) -> None:
    """Raise `InputError` for an unphysical value, such as log Teff given as Teff."""
    low, high = PHYSICAL_RANGES.get(name, (-np.inf, np.inf))
    if len(invalid := values[(values <= low) | (values >= high)]):
        unit = f" in {STANDARD_UNITS[name]}" if name in STANDARD_UNITS else ""
        raise InputError(f"{subject} is {invalid[0]:g}, which no star has. Give it{unit}.")
