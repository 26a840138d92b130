"""Each label's name, unit and fitted scale. No other module knows that Teff is fitted as a log."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from stellarlsu.numerics import Array


@dataclass(frozen=True)
class LabelSpec:
    """The definition of one label.

    Attributes
    ----------
    name : str
        The name of its result column.
    unit : str
        In astropy's notation; empty if the label has none.
    logarithmic : bool
        Whether the fitted scale, on which every step works, is the base-10 logarithm of the value.

    Examples
    --------
    >>> LabelSpec.from_name("teff", "K").to_fitted_scale(np.array([1e4]))
    array([4.])
    """

    name: str
    unit: str
    logarithmic: bool

    @classmethod
    def from_name(cls, name: str, unit: str = "") -> Self:
        """Return the definition that training gives to a label of this name."""
        return cls(name, unit, logarithmic=name == "teff")

    @property
    def fitted_name(self) -> str:
        """The name of the fitted quantity, such as ``log10(teff)``."""
        return f"log10({self.name})" if self.logarithmic else self.name

    @property
    def error_unit(self) -> str:
        """The unit of errors and differences: plain dex for dex(cm / s2)."""
        is_function_unit = self.unit.startswith(("dex(", "mag(", "dB("))
        return self.unit.partition("(")[0] if is_function_unit else self.unit

    def format_value(self, value: float, format_spec: str) -> str:
        """Format a value or an error, followed by `error_unit`."""
        return f"{value:{format_spec}} {self.error_unit}".rstrip()

    def to_fitted_scale(self, values: Array) -> Array:
        """Convert values from the label's unit to the fitted scale."""
        return np.log10(values) if self.logarithmic else values

    def from_fitted_scale(self, values: Array) -> Array:
        """Convert values from the fitted scale to the label's unit."""
        return 10**values if self.logarithmic else values

    def compute_scale_derivative(self, values: Array) -> Array:
        """Return d(value) / d(fitted value) at ``values``, which are in the label's unit."""
        return np.log(10) * values if self.logarithmic else np.ones_like(values)

    def compute_secant_slope(self, fitted_start: float, fitted_change: float) -> float:
        """Return Δvalue / Δ(fitted value), over a change that starts at ``fitted_start``."""
        if not self.logarithmic:
            return 1.0
        exponent = np.log(10) * fitted_change
        return np.log(10) * 10**fitted_start * (np.expm1(exponent) / exponent if exponent else 1)

    def is_physical(self, fitted_values: Array) -> Array:
        """Return a mask of the possible values. A logarithmic label must exceed one unit."""
        return fitted_values > 0 if self.logarithmic else np.isfinite(fitted_values)


def convert_to_fitted_scale(labels: Sequence[LabelSpec], values: Array) -> Array:
    """Convert ``values``, shape (n_stars, n_labels), from the labels' units to the fitted scale."""
    columns = zip(labels, values.T, strict=True)
    return np.column_stack([label.to_fitted_scale(column) for label, column in columns])
