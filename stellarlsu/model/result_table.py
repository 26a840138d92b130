"""The result table, built from the rows of any number of batches."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import combinations
from typing import Any, Self

import numpy as np
lazy import astropy.units as u
lazy from astropy.table import QTable

from stellarlsu.core.failures import FailureCode
from stellarlsu.core.flags import Flag
from stellarlsu.errors import InputError
from stellarlsu.numerics import Array
from stellarlsu.pipeline.columns import (
    ERROR_SUFFIXES,
    ColumnSpec,
    format_correlation_name,
    list_result_columns,
)
from stellarlsu.pipeline.label_spec import LabelSpec
from stellarlsu.pipeline.results import ResultRows

# The key, in a table's meta, of the number of velocities that were measured in an unknown medium.
ASSUMED_VACUUM = "assumed_vacuum"
# The key of the number of spectra, if none has an ID of its own.
STACK_SIZE = "stack_size"
# The columns that a table has only if some row has a value.
_OPTIONAL_COLUMNS = frozenset({"file", "ra", "dec", "mjd", "priors", "rv_frame"})


class _CardKind(Enum):
    MISSING = auto()
    INTEGER = auto()
    LONG_INTEGER = auto()  # Too large for a float to hold exactly.
    FLOAT = auto()
    TEXT = auto()


@dataclass(frozen=True)
class ResultLayout:
    """The columns and metadata of one run's table, which are the same for any of its rows.

    Attributes
    ----------
    label_names : list of str
        The model's labels.
    columns : dict of str to ColumnSpec
        The result columns that the run has, in order.
    card_types : dict of str to type
        Whether each kept header card is held as int, float or str.
    meta : dict
        The table's metadata.
    """

    label_names: list[str]
    columns: dict[str, ColumnSpec]
    card_types: dict[str, type]
    meta: dict[str, Any]

    @classmethod
    def from_results(
        cls,
        results: Iterable[ResultRows],
        labels: Sequence[LabelSpec],
        card_names: Sequence[str],
        provenance: dict[str, Any],
    ) -> Self:
        """Scan all the results. Raise an `InputError` if none is readable and within range."""
        present: set[str] = set()
        frames: set[str] = set()
        card_kinds: dict[str, set[_CardKind]] = {name: set() for name in card_names}
        first_reason, any_usable = "", False
        for rows in results:
            present.update(_list_optional_columns(rows))
            readable = rows.flags & Flag.UNREADABLE == 0
            frames.update(_format_frames(rows.rv_frame[readable]).tolist())
            for kinds, values in zip(card_kinds.values(), rows.cards.T, strict=True):
                kinds.update(map(_classify_card, values.tolist()))
            any_usable |= (readable & (rows.failure_code != FailureCode.OUTSIDE_MODEL_RANGE)).any()
            first_reason = first_reason or rows.reason[0]
        if not any_usable:
            raise InputError(first_reason or "There are no spectra. Give at least one.")
        if len(frames) > 1:
            present.add("rv_frame")
        columns = {
            name: column
            for name, column in list_result_columns(labels).items()
            if name in present or name not in _OPTIONAL_COLUMNS
        }
        for name, kinds in card_kinds.items():
            if kinds == {_CardKind.MISSING}:
                warnings.warn(f"No spectrum has the header card {name}.", stacklevel=3)
        frame = frames.pop() if len(frames) == 1 else "differs by row: see the column rv_frame"
        card_types = {name: _select_card_type(kinds) for name, kinds in card_kinds.items()}
        label_names = [label.name for label in labels]
        return cls(label_names, columns, card_types, provenance | {"rv_frame": frame})

    def build_table(self, results: Sequence[ResultRows]) -> QTable:
        """Join the results of some batches, with units, descriptions, formats and UCDs."""
        meta = dict(self.meta)
        if count := sum(int(rows.assumed_vacuum.sum()) for rows in results):
            meta[ASSUMED_VACUUM] = count
        if all(name is None for rows in results for name in rows.id.tolist()):
            meta[STACK_SIZE] = sum(rows.row_count for rows in results)
        data, specs = {}, dict(self.columns)
        label_columns = self._join_label_columns(results)
        for name, spec in self.columns.items():
            values = label_columns[name] if name in label_columns else _join_column(results, name)
            data[name] = values if spec.unit is None else values << u.Unit(spec.unit)
        for index, (card, card_type) in enumerate(self.card_types.items()):
            # FITS ignores letter case, so a card must differ from every result by more.
            name = f"card_{card}" if card.lower() in map(str.lower, self.columns) else card
            cells = np.concatenate([rows.cards[:, index] for rows in results])
            data[name] = _convert_cells(cells, card_type)
            specs[name] = ColumnSpec(f"The header card {card}")
        table = QTable(data, meta=meta, copy=False)
        for column, spec in zip(table.itercols(), specs.values(), strict=True):
            column.info.description, column.info.format = spec.description, spec.format
            if spec.ucd:
                column.info.meta = {"ucd": spec.ucd}
        return table

    def _join_label_columns(self, results: Sequence[ResultRows]) -> dict[str, Array]:
        names = self.label_names
        column_names = [
            *(name + suffix for suffix in ("", *ERROR_SUFFIXES) for name in names),
            *(format_correlation_name(*pair) for pair in combinations(names, 2)),
        ]
        matrix = np.block(
            [
                [
                    rows.values,
                    rows.errors,
                    rows.statistical_errors,
                    rows.systematic_errors,
                    rows.correlations,
                ]
                for rows in results
            ]
        )
        return dict(zip(column_names, np.ascontiguousarray(matrix.T), strict=True))


def _list_optional_columns(rows: ResultRows) -> list[str]:
    has_values = {name: np.isfinite(getattr(rows, name)).any() for name in ("ra", "dec", "mjd")}
    has_values |= {"file": any(rows.file.tolist()), "priors": rows.priors is not None}
    return [name for name, present in has_values.items() if present]


def _join_column(results: Sequence[ResultRows], name: str) -> Array:
    values = np.concatenate(
        [
            np.full(rows.row_count, None) if (column := getattr(rows, name)) is None else column
            for rows in results
        ]
    )
    if name == "rv_frame":
        return _format_frames(values)
    if name == "id":
        ids = [index if value is None else value for index, value in enumerate(values.tolist())]
        return np.array(ids if len(set(map(type, ids))) == 1 else list(map(str, ids)))
    return _convert_cells(values, str) if values.dtype == object else values


def _convert_cells(cells: Array, cell_type: type) -> Array:
    if cell_type is str:
        return np.array(["" if cell is None else str(cell) for cell in cells.tolist()], str)
    return np.array(cells.tolist(), cell_type)


def _format_frames(frames: Array) -> Array:
    return np.array([frame or "unknown" for frame in frames.tolist()], str)


def _classify_card(value: Any) -> _CardKind:
    if value is None:
        return _CardKind.MISSING
    if isinstance(value, float | np.floating):
        return _CardKind.FLOAT
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        return _CardKind.TEXT
    if abs(int(value)) <= 2 ** (np.finfo(float).nmant + 1):
        return _CardKind.INTEGER
    return _CardKind.LONG_INTEGER if abs(int(value)) <= np.iinfo(np.int64).max else _CardKind.TEXT


def _select_card_type(kinds: set[_CardKind]) -> type:
    """Return the type that changes none of a card's values."""
    if kinds <= {_CardKind.INTEGER, _CardKind.LONG_INTEGER}:
        return int
    return float if kinds <= {_CardKind.INTEGER, _CardKind.FLOAT, _CardKind.MISSING} else str
