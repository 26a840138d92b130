"""Tables from files and from memory, as astropy tables."""

import csv
import io
import os
import re
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
lazy from astropy.table import Column, MaskedColumn, Table
lazy from astropy.utils.data import get_readable_fileobj

from stellarlsu.core.optional import import_optional
from stellarlsu.errors import InputError, LabelError, MissingExtraError
from stellarlsu.io.delimited import (
    MISSING_TOKENS,
    SAMPLE_LINES,
    InvalidNumberError,
    detect_layout,
    parse_floats,
)
from stellarlsu.io.labels.names import is_identifier_column, is_known_column
from stellarlsu.io.table_formats import detect_table_format

MAX_TABLE_BYTES = 32 * 2**30
MAX_TEXT_ROWS = 50_000_000

# A sheet may have a title and notes above its header.
_MAX_HEADER_ROW = 50
_POINT_GROUPED_INTEGER = re.compile(r"\d{1,3}(\.\d{3})+")

type ColumnSelector = Callable[[list[str]], Collection[str]]


def load_table(source: Any, select_columns: ColumnSelector | None = None) -> Table:
    """Load a table from a file of any supported format, or from an object with named columns.

    ``select_columns`` takes the column names, and returns those to load.
    """
    if not isinstance(source, str | os.PathLike):
        return _select_and_decode(_convert_to_table(source), select_columns)
    path = Path(source).expanduser()
    if not path.is_file():
        raise LabelError(f"The table {source} does not exist, or is not a file. Check its name.")
    try:
        with warnings.catch_warnings():
            # The warnings report violations of standards that do not affect the data.
            warnings.simplefilter("ignore")
            return _select_and_decode(_read_file(path, select_columns), select_columns)
    except LabelError, MissingExtraError:
        raise
    except InputError as error:
        raise LabelError(f"Cannot read the table {source}. {error}") from error
    except Exception as error:
        raise LabelError(
            f"Cannot read the table {source} ({type(error).__name__}: {error}). "
            "Check that it is a complete CSV, ECSV, FITS, VOTable, Parquet or Excel table."
        ) from error


def _select_and_decode(table: Table, select_columns: ColumnSelector | None) -> Table:
    if select_columns is not None:
        selected_names = select_columns(table.colnames)
        table = Table(
            [table[n] for n in table.colnames if n in selected_names], meta=table.meta, copy=False
        )
    table.convert_bytestring_to_unicode()
    return table


def _convert_to_table(source: Any) -> Table:
    try:
        if isinstance(source, Table):
            return source.copy(copy_data=False)
        if hasattr(source, "to_records"):
            source = source.to_records(index=any(source.index.names))
        if isinstance(source, Mapping):
            return Table(
                {str(name): _preserve_large_integers(values) for name, values in source.items()},
                copy=False,
            )
        if isinstance(source, np.ndarray) and not source.dtype.names:
            raise TypeError("its columns have no names")
        return Table(source)
    except (TypeError, ValueError) as error:
        raise LabelError(
            f"Cannot use the {type(source).__name__} as a table: {error}. "
            'Give a file, an astropy table, or a dict of equal columns such as {"teff": values}.'
        ) from error


def _preserve_large_integers(values: Any) -> Any:
    # NumPy turns a list of integers into floats if some of them exceed 2**63.
    if isinstance(values, list) and any(isinstance(v, int) and v >= 2**63 for v in values):
        return np.array(values, object)
    return values


def _read_file(path: Path, select_columns: ColumnSelector | None) -> Table:
    if path.stat().st_size > MAX_TABLE_BYTES:
        raise InputError(f"It exceeds {MAX_TABLE_BYTES >> 30} GiB. Keep only the needed columns.")
    with get_readable_fileobj(path, encoding="binary") as file:
        header_bytes = file.read(4096)
        file.seek(0)
        format = detect_table_format(header_bytes)
        if format is None and b"\0" in header_bytes:
            raise InputError("It is neither a known format nor UTF-8 text. Save it as UTF-8 CSV.")
        if format is None or format.startswith("ascii"):
            lines = io.TextIOWrapper(file, "utf-8-sig", "replace")
            if format is None:
                return _parse_text(lines, select_columns)
            return Table.read(lines.read().splitlines(), format=format)
    if format == "xlsx":
        return _parse_text(_read_sheet_as_text(path), select_columns)
    if format == "parquet":
        arrow = import_optional("pyarrow.parquet", "parquet", "Reading Parquet")
        return _read_parquet(arrow, path)
    if format == "fits":
        return Table.read(
            path, format=format, memmap=bool(select_columns), unit_parse_strict="silent"
        )
    return Table.read(path, format=format, table_id=0, use_names_over_ids=True)


def _read_parquet(arrow: Any, path: Path) -> Table:
    if b"table_meta_yaml" in (arrow.read_schema(path).metadata or {}):
        return Table.read(path, format="parquet")
    table, arrow_table = Table(), arrow.read_table(path)
    for name, column in zip(arrow_table.column_names, arrow_table.columns, strict=True):
        # As objects, integers with nulls stay exact.
        table[name] = (
            np.array(column.to_pylist(), object) if column.null_count else column.to_numpy()
        )
    return table


def _read_sheet_as_text(path: Path) -> Iterable[str]:
    openpyxl = import_optional("openpyxl", "excel", "Reading an Excel workbook")
    with path.open("rb") as file:
        sheets = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
        sheet = next(filter(_has_label_header, sheets), sheets[0])
        text = io.StringIO(newline=None)
        csv.writer(text, delimiter="\t").writerows(
            # Excel keeps 15 digits; as floats, longer IDs are known to be rounded.
            [float(v) if isinstance(v, int) and v >= 10**15 else v for v in row]
            for row in sheet.iter_rows(values_only=True)
        )
    text.seek(0)
    return text


def _has_label_header(sheet: Any) -> bool:
    """Return whether a sheet has a row with several known column names."""
    rows = sheet.iter_rows(max_row=_MAX_HEADER_ROW, values_only=True)
    return any(sum(is_known_column(str(cell)) for cell in row) > 1 for row in rows)


def _parse_text(lines: Iterable[str], select_columns: ColumnSelector | None) -> Table:
    # Tables copied from web pages have no-break spaces.
    lines = (line.replace("\xa0", " ") for line in lines)
    head = list(islice(lines, SAMPLE_LINES))
    sample = [line.rstrip("\n") for line in head]
    if not any(map(str.strip, sample)):
        raise InputError("It is empty. Download or save it again.")
    layout = detect_layout(sample, is_known_column)
    if layout and not layout.names:
        # Without a known column name, the header may still be the last comment.
        layout = detect_layout(sample, bool)
    if layout is None:
        # One column has no separator to find.
        entries = [line.strip() for line in chain(head, lines) if line.strip() and line[0] != "#"]
        return Table([_parse_column(name, entries[1:], False) for name in entries[:1]])
    if not layout.names:
        raise InputError(
            f"No line above the data names its {layout.width} columns. Add a header such as "
            "'file,teff,logg,feh', and quote values that contain the separator."
        )
    names = [name or f"col{i + 1}" for i, name in enumerate(layout.names)]
    selected_names = names if select_columns is None else select_columns(names)
    column_indices = [i for i, name in enumerate(names) if name in selected_names]
    if duplicates := [names[i] for i in column_indices if names.count(names[i]) > 1]:
        raise InputError(f"Several columns are called {duplicates[0]!r}. Rename all but one.")
    columns: list[list[str]] = [[] for _ in column_indices]
    row_count = 0
    for chunk in (
        layout.iter_column_chunks(chain(head[layout.start :], lines), column_indices)
        if column_indices
        else ()
    ):
        # Packed, the cells take a tenth of the memory.
        for column, cells in zip(columns, chunk, strict=True):
            column.append("\0".join([*cells, ""]))
        if (row_count := row_count + len(chunk[0])) > MAX_TEXT_ROWS:
            raise InputError(f"It has over {MAX_TEXT_ROWS:,} rows. Keep only the stars you need.")
    table = Table()
    for i in column_indices:
        if len(cells := "".join(columns.pop(0)).split("\0")[:-1]) != row_count:
            raise InputError("It contains NUL bytes. Download or save it again.")
        table[names[i]] = _parse_column(names[i], cells, layout.decimal_comma)
        if layout.units and layout.units[i].lower() not in MISSING_TOKENS:
            table[names[i]].unit = layout.units[i].strip("[]()")
    return table


def _parse_column(name: str, cells: list[str], decimal_comma: bool) -> Column:
    """Make a column of integers, floats or text. Identifiers remain strings."""
    if not is_identifier_column(name):
        for dtype in np.int64, np.uint64:
            try:
                return Column(np.fromiter(map(int, cells), dtype, len(cells)), name)
            except ValueError, OverflowError:
                pass
        try:
            values = parse_floats(cells, decimal_comma)
            # Floats would round long IDs.
            if not any(cells[i].strip().isdigit() for i in np.flatnonzero(values >= 2**53)):
                missing = np.isnan(values)
                return (
                    MaskedColumn(values, name, missing) if missing.any() else Column(values, name)
                )
        except InvalidNumberError:
            pass
    elif decimal_comma:
        cells = [
            cell.replace(".", "") if _POINT_GROUPED_INTEGER.fullmatch(cell) else cell
            for cell in cells
        ]
    return Column(np.array(list(map(str.strip, cells)), str), name)
