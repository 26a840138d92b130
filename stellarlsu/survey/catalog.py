"""A catalogue file, written a table at a time."""

import gzip
from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
lazy from astropy.table import QTable

from stellarlsu.core.optional import import_optional
from stellarlsu.errors import InputError
from stellarlsu.io.output import OutputFile
from stellarlsu.numerics import Array
from stellarlsu.survey import formats
from stellarlsu.survey.escaping import escape_unprintable, percent_encode

_WRITERS = {
    **dict.fromkeys((".fits", ".fit", ".fts"), formats.write_fits),
    ".ecsv": formats.write_ecsv,
    ".csv": formats.write_csv,
    **dict.fromkeys((".vot", ".votable", ".xml"), formats.write_votable),
    **dict.fromkeys((".parquet", ".parq"), formats.write_parquet),
}


class CatalogWriter:
    """A two-pass writer: headers contain sizes, so call `measure_table` on all before `write`."""

    def __init__(self, output: OutputFile) -> None:
        name = output.path.name.lower()
        self._output, self._is_gzipped = output, name.endswith(".gz")
        write_blocks = _WRITERS.get(Path(name.removesuffix(".gz")).suffix)
        if write_blocks is None or (self._is_gzipped and write_blocks is formats.write_parquet):
            raise InputError(
                f"Cannot infer the catalogue format of {output.path.name}. End it in .fits, "
                ".ecsv, .csv or .vot, each with or without .gz, or in .parquet."
            )
        if write_blocks is formats.write_parquet:
            import_optional("pyarrow.parquet", "parquet", "Writing Parquet")
        self._write_blocks = write_blocks
        self._escape = percent_encode if write_blocks is formats.write_fits else escape_unprintable
        self._row_count = 0
        self._widths: dict[str, int] = {}

    def measure_table(self, table: QTable) -> None:
        """Accumulate the row count and the maximum width of each string column."""
        self._row_count += len(table)
        for name, strings in self._escape_string_columns(table).items():
            self._widths[name] = max(self._widths.get(name, 1), strings.dtype.itemsize // 4)

    def write(self, tables: Iterable[QTable], meta: dict[str, Any]) -> None:
        """Write the tables to the output atomically."""
        with (
            self._output.write_atomically() as temporary_path,
            temporary_path.open("wb") as file,
            gzip.GzipFile("", "wb", 4, file, 0)
            if self._is_gzipped
            else nullcontext(file) as stream,
        ):
            self._write_blocks(stream, map(self._normalize_strings, tables), self._row_count, meta)

    def _normalize_strings(self, table: QTable) -> QTable:
        """Escape the string columns, and widen them to the measured widths."""
        for name, strings in self._escape_string_columns(table).items():
            column = table[name].astype(f"U{self._widths[name]}")
            column[:] = strings
            table.replace_column(name, column)
        table.meta = {}
        return table

    def _escape_string_columns(self, table: QTable) -> dict[str, Array]:
        return {
            name: np.array(list(map(self._escape, column.tolist())))
            for name, column in table.columns.items()
            if column.dtype.kind == "U"
        }
