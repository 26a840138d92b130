"""Gaussian priors on labels: one for all spectra, one per spectrum, or a table."""

import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
lazy import astropy.units as u

from stellarlsu.errors import InputError, LabelError
from stellarlsu.io.label_units import check_physical_range, convert_to_label_unit
from stellarlsu.io.labels import Labels, load_table
from stellarlsu.io.labels.names import (
    DEFAULT_LABELS,
    AmbiguousColumnError,
    assign_columns,
    canonicalize_label,
    is_log_teff,
)
from stellarlsu.io.labels.values import STANDARD_UNITS
from stellarlsu.numerics import Array

_EXAMPLE = '{"logg": (2.4, 0.05)}'


@dataclass(frozen=True, eq=False)
class Priors:
    """Gaussian priors on some labels. Build one with `from_keyword`.

    Attributes
    ----------
    names, units : tuple of str
        One for each label. A unit is empty if none was supplied.
    values, errors : ndarray, (n_rows, n_labels)
        NaN where there is no prior. A single row applies to all spectra, unless ``table`` is set.
    table : Labels or None
        The table whose IDs or file names join the rows to spectra.
    source : str
        A description of the table's origin; empty if there is no table.
    file : pathlib.Path or None
        The file that the table was read from.
    """

    names: tuple[str, ...]
    units: tuple[str, ...]
    values: Array
    errors: Array
    table: Labels | None = None
    source: str = ""
    file: Path | None = None

    @classmethod
    def from_keyword(cls, priors: Any) -> Self | None:
        """Validate the ``priors`` keyword."""
        if priors is None or (isinstance(priors, Mapping) and not priors):
            return None
        if isinstance(priors, Mapping) and not _find_labels_with_errors(list(map(str, priors))):
            return cls._from_pairs(priors)
        if isinstance(priors, list | tuple | float | int | u.Quantity):
            raise InputError(f"priors takes a dict such as {_EXAMPLE}, or a table.")
        return cls._from_table(priors)

    @classmethod
    def _from_pairs(cls, pairs: Mapping[Any, Any]) -> Self:
        names = tuple(canonicalize_label(str(name)) for name in pairs)
        if len(set(names)) < len(names):
            raise InputError(f"priors names a label twice: {', '.join(map(str, pairs))}.")
        units, values, errors = zip(
            *map(_parse_pair, names, pairs.values(), strict=True), strict=True
        )
        if len(lengths := {len(item) for item in (*values, *errors)} - {1}) > 1:
            raise InputError(
                f"The priors have {' and '.join(map(str, sorted(lengths)))} values. "
                "Give one, or one for each spectrum."
            )
        columns = np.column_stack(np.broadcast_arrays(*values, *errors))
        return cls(names, units, columns[:, : len(names)], columns[:, len(names) :])

    @classmethod
    def _from_table(cls, source: Any) -> Self:
        columns = load_table(source)
        names = _find_labels_with_errors(columns.colnames)
        if not names:
            raise LabelError(
                "The table of priors has no label with an error. Give it columns such as logg and "
                f"logg_err, where 0 fixes the label. It has: {', '.join(columns.colnames[:40])}."
            )
        for name in _find_default_roles(columns.colnames).keys() & set(DEFAULT_LABELS) - set(names):
            warnings.warn(
                f"The table of priors has no {name}_err, so its {name} is not used.", stacklevel=5
            )
        file = Path(source).expanduser() if isinstance(source, str | os.PathLike) else None
        table = replace(Labels.load(columns, names), file=file)
        roles, errors = assign_columns(columns.colnames, names, {})[1], table.errors.copy()
        for i, name in enumerate(names):
            value, error = columns[roles[name]], columns[roles[f"{name}_err"]]
            _check_column_units(name, value, error)
            # Labels.load reads an error of zero as unknown, but here it fixes the label.
            errors[_is_zero(error), i] = 0
        if not np.isfinite(table.values + errors).any():
            raise LabelError("No row of the table of priors has both a value and an error.")
        origin = f"from {file.name if file else 'a table'}"
        keyed_table = table if table.has_keys else None
        return cls(table.names, table.units, table.values, errors, keyed_table, origin, file)

    @property
    def description(self) -> str:
        """The priors as text, for a table's metadata."""
        if self.source or len(self.values) > 1:
            return f"{', '.join(self.names)} {self.source or 'for each spectrum'}"
        rows = zip(self.names, self.values[0], self.errors[0], self.units, strict=True)
        return ", ".join(
            f"{name} = {value:.10g} +/- {error:.10g} {unit.partition('(')[0]}".rstrip()
            for name, value, error, unit in rows
        )

    def select_labels(self, units: Mapping[str, str]) -> Self:
        """Return the priors on a model's labels, which ``units`` maps to their units."""
        unknown = [name for name in self.names if name not in units]
        # A catalog may have other columns with errors, such as parallax, which are ignored.
        if unknown and (not self.source or len(unknown) == len(self.names)):
            raise InputError(
                f"There is a prior on {unknown[0]!r}, which the model does not estimate. "
                f"Its labels are: {', '.join(units)}."
            )
        for name, unit in zip(self.names, self.units, strict=True):
            if unit and units.get(name) and u.Unit(unit) != u.Unit(units[name]):
                raise InputError(f"The prior on {name} is in {unit}. Give it in {units[name]}.")
        indices = [i for i, name in enumerate(self.names) if name in units]
        return replace(
            self,
            names=tuple(self.names[i] for i in indices),
            units=tuple(self.units[i] for i in indices),
            values=self.values[:, indices],
            errors=self.errors[:, indices],
        )

    def select_rows(self, rows: Array) -> tuple[Array, Array]:
        """Return the values and errors of ``rows``. Both are NaN for row -1, or if either is."""
        values, errors = self.values[rows], self.errors[rows]
        has_prior = np.isfinite(values) & np.isfinite(errors) & (rows >= 0)[:, None]
        return np.where(has_prior, values, np.nan), np.where(has_prior, errors, np.nan)


def _find_default_roles(columns: list[str]) -> dict[str, str]:
    """Find the columns of Teff, log g and [Fe/H], and of their errors, if there are any."""
    try:
        return assign_columns(columns, None, {})[1]
    except AmbiguousColumnError as error:
        raise LabelError(f"{error.problem} Leave one in the table of priors.") from None
    except LabelError:
        return {}


def _find_labels_with_errors(columns: list[str]) -> list[str]:
    roles = _find_default_roles(columns)
    default_labels = [name for name in DEFAULT_LABELS if f"{name}_err" in roles]
    other_labels = [
        name for name in columns if f"{name}_err" in columns and name not in roles.values()
    ]
    return default_labels + other_labels


def _parse_pair(name: str, pair: Any) -> tuple[str, Array, Array]:
    """Return the unit, the values and the errors of one label's prior."""
    is_pair = isinstance(pair, list | tuple) or np.ndim(pair) > 0
    # Two stars' (value, error) would be misread as two values and two errors.
    if not is_pair or len(pair) != 2 or all(isinstance(item, tuple) for item in pair):
        raise InputError(
            f"The prior on {name} needs a value and an error, as in {_EXAMPLE}. Either may be an "
            "array with one for each spectrum, and an error of 0 fixes the label."
        )
    supplied_units = (str(getattr(item, "unit", None) or "") for item in pair)
    unit = STANDARD_UNITS.get(name) or next(filter(None, supplied_units), "")
    values = convert_to_label_unit(pair[0], unit, f"The prior on {name}")
    errors = convert_to_label_unit(
        pair[1], unit, f"The error of the prior on {name}", is_error=True
    )
    check_physical_range(name, values, f"The prior on {name}")
    if (errors < 0).any():
        raise InputError(f"The error of the prior on {name} is negative. Give 0 or more.")
    if np.isnan(values).all() or np.isnan(errors).all():
        raise InputError(f"The prior on {name} has no value, or no error. Give both.")
    return unit, values, errors


def _check_column_units(name: str, values: Any, errors: Any) -> None:
    if name not in STANDARD_UNITS or (name == "teff" and is_log_teff(values.info.name)):
        return
    for column in values, errors:
        unit = getattr(column, "unit", None)
        if not isinstance(unit, u.UnitBase) or isinstance(unit, u.UnrecognizedUnit):
            continue
        # Catalogs give log g the unit of g.
        if name != "logg" or unit != u.cm / u.s**2:
            subject = f"The column {column.info.name!r} of the priors"
            convert_to_label_unit(1 * unit, STANDARD_UNITS[name], subject, is_error=True)


def _is_zero(column: Any) -> Array:
    cells = np.asarray(getattr(column, "unmasked", column))
    return (cells == 0) & ~np.asarray(getattr(column, "mask", False))
