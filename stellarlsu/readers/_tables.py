"""Conversion of a table's columns to a batch, independent of the file format."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from stellarlsu.core.batch import Batch
from stellarlsu.core.fits import Header
from stellarlsu.errors import ReadError
from stellarlsu.io.column_names import normalize_name
from stellarlsu.numerics import Array
from stellarlsu.plugins.source import Source
from stellarlsu.readers._assembly import assemble_spectra
from stellarlsu.readers._columns import Column
from stellarlsu.readers._metadata import add_header_metadata
from stellarlsu.readers._name_parsing import STAR_ID_COLUMNS
from stellarlsu.readers._selection import select_columns

# In order of precedence for the spectrum's "id".
_SPECTRUM_ID_COLUMNS = ("id", "obsid", "specobjid", "targetid")
_NUMERIC_COLUMNS_BY_KEY = {"ra": ("ra", "objra"), "dec": ("dec", "objdec"), "mjd": ("mjd",)}
_METADATA_COLUMNS = frozenset(_SPECTRUM_ID_COLUMNS).union(
    STAR_ID_COLUMNS, *_NUMERIC_COLUMNS_BY_KEY.values()
)


def read_table_spectra(
    source: Source,
    columns: Sequence[Column],
    header: Header,
    defaults: Mapping[str, Column] | None = None,
) -> Batch:
    """Read a table with one row per pixel or per spectrum; see `select_columns`."""
    columns_by_name = {normalize_name(column.name): column for column in reversed(columns)}
    if "bpcoefficients" in columns_by_name:
        raise ReadError(
            "The table contains Gaia XP coefficients. Convert them to a sampled spectrum with "
            "GaiaXPy."
        )
    selected = select_columns(source, columns, defaults)
    flux = selected.flux.values
    star_column = next(filter(None, map(columns_by_name.get, STAR_ID_COLUMNS)), None)
    star_ids = None if star_column is None else star_column.values
    has_row_ids = flux.ndim == 2 and len(flux) > 1 and columns_by_name.keys() & _SPECTRUM_ID_COLUMNS
    # Rows with individual IDs are separate stars, unless they have order numbers.
    if star_ids is None and has_row_ids and selected.order is None:
        star_ids = np.arange(1, len(flux) + 1)
    batch, table_rows = assemble_spectra(source, selected, star_ids=star_ids)
    if table_rows is None and len(batch.star_starts()) == 1:
        table_rows = np.zeros(len(batch), int)
    elif table_rows is None and flux.shape == (len(batch), flux.shape[-1]):
        table_rows = np.arange(len(batch))
    if table_rows is not None:
        info = _read_row_metadata(
            source, columns_by_name, table_rows, star_column, has_array_cells=flux.ndim > 1
        )
        batch = batch.with_info(**info)
    return add_header_metadata(source, batch, header, selected.wavelength, columns)


def _read_row_metadata(
    source: Source,
    columns_by_name: Mapping[str, Column],
    rows: Array,
    star_column: Column | None,
    *,
    has_array_cells: bool,
) -> dict[str, list[Any]]:
    """Return the IDs, coordinates and MJD in the table's ``rows``, as batch info."""
    info: dict[str, list[Any]] = {}
    scalar_columns = {
        name: column
        for name, column in columns_by_name.items()
        if name in _METADATA_COLUMNS and column.values.ndim == 1
    }
    if star_column is not None and star_column in scalar_columns.values():
        info["id"] = info["star"] = list(map(str, star_column.values[rows].tolist()))
    for key in reversed(_SPECTRUM_ID_COLUMNS):
        # In a table with one row per pixel, a column named "id" is a pixel index.
        if key in scalar_columns and (has_array_cells or key != "id"):
            info["id"] = info[key] = list(map(str, scalar_columns[key].values[rows].tolist()))
    for key, names in _NUMERIC_COLUMNS_BY_KEY.items():
        column = next(filter(None, map(scalar_columns.get, names)), None)
        if column is not None and column.is_numeric:
            info[key] = column.values[rows].astype(float).tolist()
            source.origins["date" if key == "mjd" else "position"] = "the table's columns"
    return info
