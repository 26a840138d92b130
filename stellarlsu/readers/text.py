"""Spectra in text and CSV files."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np

from stellarlsu.core.batch import Batch
from stellarlsu.core.fits import PlainHeader
from stellarlsu.errors import ReadError
from stellarlsu.io.column_names import normalize_name
from stellarlsu.io.delimited import (
    MISSING_TOKENS,
    SAMPLE_LINES,
    InvalidNumberError,
    TableLayout,
    detect_layout,
    parse_floats,
)
from stellarlsu.io.table_formats import detect_table_format
from stellarlsu.numerics import Array
from stellarlsu.plugins.reader import Reader
from stellarlsu.plugins.source import Source
from stellarlsu.readers._assembly import check_pixel_count
from stellarlsu.readers._columns import Column
from stellarlsu.readers._heuristics import is_flux_standard, is_nearly_monotonic
from stellarlsu.readers._name_parsing import AXIS_ROLES, STAR_ID_COLUMNS, parse_name
from stellarlsu.readers._selection import get_requested_hdu
from stellarlsu.readers._tables import read_table_spectra

MAX_TEXT_BYTES = 2**29

_CARD_PATTERN = re.compile(
    r"[#%!\s]*([A-Za-z][\w-]*) *= *(?:'([^']*)'|(\S.*?)(?: /.*)?)\s*(?:/.*)?"
)
_MAX_CARD_LENGTH, _MAX_CELL_LENGTH = 200, 40
_DIGIT_BY_BOOLEAN = {"true": "1", "false": "0"}
_LIBRE_ESPRIT_SHAPE_PATTERN = re.compile(r"\s*(\d+) +(\d+)\s*")
# Prefix lengths for layout detection, in characters. The first suffices for most files.
_PREFIX_LENGTHS = (2**10, 2**13, 2**18)
# The layout is inferred from this many trailing lines, so all of them must be data rows.
_MIN_PREFIX_ROWS = 12


class TextReader(Reader):
    """Reads columns of wavelength, flux and optionally error, with or without a header."""

    priority = -10
    follows_choices = True

    def identify(self, source: Source) -> bool:
        if source.is_fits or detect_table_format(bytes(source.data[:4096])) is not None:
            return False
        return len(source.data) > MAX_TEXT_BYTES or _detect_source_layout(source) is not None

    def read(self, source: Source) -> Batch:
        get_requested_hdu(source)  # Rejects the hdu option, since the file is not FITS.
        if len(source.data) > MAX_TEXT_BYTES:
            raise ReadError(
                f"The text file exceeds the limit of {MAX_TEXT_BYTES >> 20} MiB. Save it as FITS."
            )
        if (layout := _detect_source_layout(source)) is None:
            raise ReadError("The file is not a spectrum: it has no numeric columns.")
        check_pixel_count(max(map(source.text.count, "\n\r")) - SAMPLE_LINES)
        lines = source.text.splitlines()
        header = _parse_header_lines(lines[: layout.start])
        if _is_libre_esprit(lines, layout):
            # Polarimetric files have a Stokes and two null columns between flux and error.
            names = "wavelength", "flux", *["polarization"] * (layout.width - 3), "error"
            layout = replace(layout, start=2, names=names[: layout.width], units=())
        body = _TableBody(lines, layout)
        selects_by_name = any(isinstance(key, str) for key in source.columns.values())
        if layout.names and not selects_by_name and _is_title_line(layout, body):
            layout = replace(layout, names=(), units=())
        is_unnamed_triple = layout.width == 3 and not layout.names and not source.columns
        if is_unnamed_triple and is_flux_standard(*map(body.parse_column, range(3))):
            raise ReadError(
                "The columns resemble a standard star's magnitudes and bandwidths. Add the header "
                '"wavelength abmag width" or, if column 1 is a flux, pass columns={"flux": 1}.'
            )
        names, units = (row or ("",) * layout.width for row in (layout.names, layout.units))
        units = tuple("" if unit.lower() in MISSING_TOKENS else unit for unit in units)
        columns = [
            Column(index, name, partial(body.parse_column, index), unit)
            for index, (name, unit) in enumerate(zip(names, units, strict=True))
        ]
        return read_table_spectra(source, columns, header)


def _detect_source_layout(source: Source) -> TableLayout | None:
    for length in _PREFIX_LENGTHS:
        if layout := _detect_prefix_layout(source.text[: length + 1], length):
            return layout
    # A model spectrum may be a single flux column, with its wavelengths in another file.
    return TableLayout(" ", 1, 0) if "wavelength" in source.columns else None


@lru_cache(maxsize=16)
def _detect_prefix_layout(prefix: str, max_length: int) -> TableLayout | None:
    """Detect the layout from ``prefix``, which is truncated if longer than ``max_length``."""
    if "\0" in prefix or prefix.startswith("#ASDF"):
        return None
    lines, is_complete = prefix.splitlines(), len(prefix) <= max_length
    lines = lines if is_complete else lines[:-1]
    layout = detect_layout(lines[:SAMPLE_LINES], _is_recognized_name)
    row_count = min(len(lines), SAMPLE_LINES) - layout.start if layout else 0
    return layout if row_count >= (1 if is_complete else _MIN_PREFIX_ROWS) else None


def _is_recognized_name(name: str) -> bool:
    return parse_name(name).role not in ("", "other") or normalize_name(name) in STAR_ID_COLUMNS


def _is_libre_esprit(lines: Sequence[str], layout: TableLayout) -> bool:
    """Detect an ESPaDOnS or Narval .s file, whose second line has the row and column counts."""
    match = _LIBRE_ESPRIT_SHAPE_PATTERN.fullmatch(lines[1]) if len(lines) > 2 else None
    if match is None or int(match[2]) != layout.width - 1:
        return False
    return layout.width > 2 or int(match[1]) == sum(map(bool, map(str.strip, lines[2:])))


def _is_title_line(layout: TableLayout, body: _TableBody) -> bool:
    """Return whether ``layout.names`` is a title that has one field per column by coincidence."""
    parsed_names = [parse_name(name) for name in layout.names]
    roles = [parsed_name.role for parsed_name in parsed_names]
    if roles[0] in AXIS_ROLES or not {*roles} <= {"", "flux", *AXIS_ROLES}:
        return False
    if not any(layout.names[1:]):
        return True
    if layout.delimiter != " " or "" not in roles:
        return False
    # For example "Flux against wavelength".
    if axis_indices := [index for index, role in enumerate(roles) if role in AXIS_ROLES]:
        return not is_nearly_monotonic(body.parse_column(axis_indices[0]))
    # For example "Vega blue spectrum" or "Flux of Vega", but not "x flux" or "x y flux".
    flux_index = roles.index("flux") if "flux" in roles else 1
    return flux_index == 0 or (flux_index > 1 and "flux" not in parsed_names[flux_index].tokens)


def _parse_header_lines(lines: Sequence[str]) -> PlainHeader:
    """Parse the FITS-style cards that precede the table. COMMENT holds all of ``lines``."""
    cards: dict[str, Any] = {}
    for line in lines:
        if match := _CARD_PATTERN.fullmatch(line[:_MAX_CARD_LENGTH].rstrip()):
            keyword, string, literal = match.groups()
            cards.setdefault(
                keyword, string.strip() if literal is None else _parse_literal(literal)
            )
    return PlainHeader(cards | {"COMMENT": "\n".join(lines)})


def _parse_literal(text: str) -> Any:
    """Parse an integer, a float or a boolean; return any other ``text`` unchanged."""
    for number_type in int, float:
        with suppress(ValueError):
            return number_type(text)
    return {"T": True, "True": True, "F": False, "False": False}.get(text, text)


class _TableBody:
    """The data rows of a text table, parsed on first access."""

    def __init__(self, lines: list[str], layout: TableLayout) -> None:
        self._lines, self._layout = lines[layout.start :], layout

    @cached_property
    def _numeric_matrix(self) -> Array | None:
        """All cells, or None if `numpy.loadtxt` (the fast path) cannot parse them."""
        if self._layout.decimal_comma:
            return None
        delimiter = self._layout.delimiter.strip(" ") or None
        try:
            matrix = np.loadtxt(self._lines, delimiter=delimiter, ndmin=2)
        except ValueError:
            return None
        return matrix if matrix.shape[1] == self._layout.width else None

    @cached_property
    def _rows(self) -> list[list[str]]:
        return [
            row for row in self._layout.iter_rows(self._lines) if tuple(row) != self._layout.names
        ]

    def parse_column(self, index: int) -> Array:
        """Return column ``index`` as floats, or as strings if it holds IDs or text."""
        names = self._layout.names
        is_id_column = bool(names) and normalize_name(names[index]).endswith("id")
        if not is_id_column and self._numeric_matrix is not None:
            return self._numeric_matrix[:, index]
        cells = [row[index].strip() for row in self._rows]
        if is_id_column:
            return np.array(cells)
        try:
            numeric_cells = [_DIGIT_BY_BOOLEAN.get(cell.lower(), cell) for cell in cells]
            return parse_floats(numeric_cells, self._layout.decimal_comma)
        except InvalidNumberError as error:
            invalid_cell = error.cell
        # A column whose first two cells are non-numeric is text; otherwise the cell is an error.
        if all(not cell[:1].isdigit() and not cell[1:2].isdigit() for cell in cells[:2]):
            return np.array([cell[:_MAX_CELL_LENGTH] for cell in cells])
        numbered_lines = enumerate(self._lines, self._layout.start + 1)
        locations = (f"Line {number}" for number, line in numbered_lines if invalid_cell in line)
        raise ReadError(
            f"{next(locations, 'The table')} contains the non-numeric value "
            f"{invalid_cell[:_MAX_CELL_LENGTH]!r} in column {index}. Correct or remove it."
        )
