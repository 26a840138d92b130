"""A table's labels as arrays, ready to be joined to spectra."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
lazy import astropy.units as u
lazy from astropy.table import QTable

from stellarlsu.errors import LabelError
from stellarlsu.io.column_names import normalize_name
from stellarlsu.io.labels.keys import read_keys, read_sources
from stellarlsu.io.labels.matching import Duplicates, Matcher
from stellarlsu.io.labels.names import assign_columns, canonicalize_label
from stellarlsu.io.labels.tables import load_table
from stellarlsu.io.labels.values import find_placeholders, parse_label_column, parse_velocity_column
from stellarlsu.numerics import Array


@dataclass(frozen=True, eq=False)
class Labels:
    """The rows of a label table, all of them and in order. Build one with `Labels.load`.

    Attributes
    ----------
    names, units : tuple of str
        One for each label.
    values, errors, systematic_errors : ndarray, (n_rows, n_labels)
        NaN if unknown. The last are the errors of the label scale, which like stars share.
    velocity : ndarray, (n_rows,)
        In km/s; NaN if unknown.
    sources : ndarray of str, (n_rows,), or None
        The library of each row, if the table says.
    keys : dict of str to list of str
        The identifiers of the rows, by kind; an empty string where a row has none.
    file : pathlib.Path or None
        The file that the table came from.
    """

    names: tuple[str, ...]
    units: tuple[str, ...]
    values: Array
    errors: Array
    systematic_errors: Array
    velocity: Array
    sources: Array | None
    keys: dict[str, list[str]] = field(repr=False)
    file: Path | None = field(repr=False)

    @classmethod
    def load(
        cls,
        source: Any,
        names: Sequence[str] | None = None,
        columns: Mapping[str, str] | None = None,
    ) -> Self:
        """Read a table or its file. See `read_labels`."""
        if names is not None:
            names = [
                *dict.fromkeys(
                    map(canonicalize_label, [names] if isinstance(names, str) else names)
                )
            ]
        mapping = dict(columns or {})
        assignment: tuple[tuple[str, ...], dict[str, str]] | None = None

        def select_columns(available: list[str]) -> Collection[str]:
            # The first call sees every column; a later one may see only those selected.
            nonlocal assignment
            assignment = assignment or assign_columns(available, names, mapping)
            return assignment[1].values()

        table = load_table(source, select_columns)
        labels, roles = assignment or ((), {})
        if not table.colnames:
            raise LabelError("The table has no column of IDs or velocities. Add 'file' and 'rv'.")
        if not len(table):
            raise LabelError("The table has no rows. Check the query or export that made it.")
        columns_by_role = {role: table[name] for role, name in roles.items()}
        values, errors, systematic = np.full((3, len(table), len(labels)), np.nan)
        units = []
        for i, label in enumerate(labels):
            values[:, i], errors[:, i], unit = parse_label_column(
                label, roles[label], columns_by_role[label], columns_by_role.get(f"{label}_err")
            )
            units.append(unit)
            if (column := columns_by_role.get(f"{label}_err_sys")) is not None:
                systematic[:, i] = parse_label_column(
                    label, roles[label], columns_by_role[label], column
                )[1]
        is_not_teff = [label != "teff" for label in labels]
        is_placeholder = np.zeros(values.shape, bool)
        is_placeholder[:, is_not_teff] = find_placeholders(
            values[:, is_not_teff], columns_by_role.get("teff")
        )
        values[is_placeholder] = errors[is_placeholder] = np.nan
        velocity = np.full(len(table), np.nan)
        for role in filter(roles.__contains__, ("redshift", "rv")):
            column_velocity = parse_velocity_column(
                roles[role],
                columns_by_role[role],
                role == "redshift",
                role in mapping,
                bool(labels),
            )
            velocity = np.where(np.isnan(column_velocity), velocity, column_velocity)
        file = Path(source).expanduser() if isinstance(source, str | os.PathLike) else None
        keys, sources = read_keys(columns_by_role), None
        if "source" in roles:
            sources = read_sources(columns_by_role["source"], "source" in mapping)
        return cls(labels, tuple(units), values, errors, systematic, velocity, sources, keys, file)

    def __len__(self) -> int:
        return len(self.values)

    @property
    def has_keys(self) -> bool:
        """Whether the rows have IDs, file names or star names to be matched by."""
        return bool(self.keys)

    @cached_property
    def groups(self) -> Array | None:
        """The star of each row, if the table names stars. An unnamed row is its own group."""
        if "star" not in self.keys:
            return None
        return np.array([star or f"row {row}" for row, star in enumerate(self.keys["star"])])

    @cached_property
    def _matcher(self) -> Matcher:
        directory = self.file.parent if self.file else Path()
        return Matcher(self.keys, np.column_stack([self.values, self.velocity]), directory)

    @cached_property
    def duplicates(self) -> Duplicates:
        """How many rows repeat or contradict another."""
        return self._matcher.count_duplicates()

    def match(self, identifiers: Mapping[str, Sequence[Any]]) -> Array:
        """Return the row for each of `RowMetadata.identifiers`; -1 if none, or on a conflict."""
        return self._matcher.match(identifiers)


def read_labels(
    source: Any, names: Sequence[str] | None = None, columns: Mapping[str, str] | None = None
) -> QTable:
    """Read a label table as a model sees it: with standard names and units, and NaN if unknown.

    Parameters
    ----------
    source : path-like or table
        A text, CSV, ECSV, FITS, VOTable, Parquet or Excel file; or an astropy table, a dict of
        columns, a structured array or a DataFrame.
    names : sequence of str, optional
        The labels, which may be any numeric columns. By default, those of "teff", "logg" and
        "feh" that the table has.
    columns : mapping, optional
        The table's own name for a label, its error (such as "teff_err"), "id", "file", "star",
        "source", "rv" or "redshift", where that name is not recognized.

    Returns
    -------
    `~astropy.table.QTable`
        Every row, in order: its identifiers as text, its labels, and any errors, ``source``
        and ``rv``.

    Raises
    ------
    LabelError
        If the table cannot be read, a label's column is missing or ambiguous, or velocities
        without a unit are too large for km/s.

    Examples
    --------
    >>> table = read_labels({"obsid": [101001, 101002], "TEFF": [5777, -9999], "[Fe/H]": [0, -1]})
    >>> table.colnames, table["teff"]
    (['obsid', 'teff', 'feh'], <Quantity [5777.,   nan] K>)
    """
    labels = Labels.load(source, names, columns)
    table = QTable(labels.keys)
    for i, (name, unit_name) in enumerate(zip(labels.names, labels.units, strict=True)):
        unit = u.Unit(unit_name)
        table[name] = labels.values[:, i] * unit
        error_unit = u.dex if isinstance(unit, u.DexUnit) else unit
        for suffix, errors in ("err", labels.errors), ("err_sys", labels.systematic_errors):
            if np.isfinite(errors[:, i]).any():
                table[f"{name}_{suffix}"] = errors[:, i] * error_unit
    if labels.sources is not None:
        table["source"] = labels.sources
    if np.isfinite(labels.velocity).any() and "rv" not in map(normalize_name, labels.names):
        table["rv"] = labels.velocity * (u.km / u.s)
    return table
