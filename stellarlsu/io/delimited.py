"""Parsing delimited text with any separator, and optional title, comments and unit row."""

import csv
import re
from _csv import Reader
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice

import numpy as np

from stellarlsu.errors import InputError
from stellarlsu.numerics import Array

# How many of the first lines `detect_layout` should see.
SAMPLE_LINES = 2000
MISSING_TOKENS = frozenset(
    ("", "nan", "na", "n/a", "#n/a", "null", "none", "\\n", "indef", "?", ".", "...", "…")
) | {"-", "--", "---", "–", "—", "<na>", "#div/0!", "#value!", "#num!", "#ref!"}

_CHUNK_LINES = 1000
_COMMENT_PREFIXES = ("#", "%", "!", "\\ ", "//")
_HORIZONTAL_RULE = re.compile(r"""[\s,;|"'=+:-]*$""")
_NUMBER = re.compile(r"[-+−]?(\d[\d.,]*|[.,]\d+)([eEdD][-+]?\d+)?$")
_COMMA_GROUPED_NUMBER = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?$")
_THOUSANDS_SPACE = re.compile(r"(?<=\d)[ '’\xa0\u202f](?=\d{3}(\D|$))")
_TWO_NUMBERS = re.compile(r"[-+\d.eE]+([\s;|]+[-+\d.eE]+)+")
_SWAP_COMMA_AND_POINT = str.maketrans(",.", ".,")
_WORD_WITH_UNIT = re.compile(r"\S+?(?:\s*(?:\([^)]*\)|\[[^]]*\]))*(?=\s|$)")


class InvalidNumberError(ValueError):
    """A cell that is neither a number nor one of `MISSING_TOKENS`."""

    def __init__(self, cell: str) -> None:
        super().__init__(cell)
        self.cell = cell


@dataclass(frozen=True)
class TableLayout:
    """Where a text's table starts, and how it is written. Names and units may be empty."""

    delimiter: str
    width: int
    start: int
    names: tuple[str, ...] = ()
    units: tuple[str, ...] = ()
    decimal_comma: bool = False

    def iter_column_chunks(
        self, lines: Iterator[str], column_indices: list[int]
    ) -> Iterator[list[list[str]]]:
        """Yield some columns of `iter_rows`, in chunks, skipping repeated headers."""
        line_count = 0
        while (chunk := list(islice(lines, _CHUNK_LINES))) and (
            cells := self._split_regular_lines(chunk, column_indices)
        ):
            yield cells
            line_count += len(chunk)
        rows = replace(self, start=self.start + line_count).iter_rows(chain(chunk, lines))
        header = list(self.names)
        while row_chunk := list(islice(rows, _CHUNK_LINES)):
            yield [[row[i] for row in row_chunk if row != header] for i in column_indices]

    def _split_regular_lines(
        self, lines: list[str], column_indices: list[int]
    ) -> list[list[str]] | None:
        """Split lines that are all regular rows, allocating strings only for selected columns."""
        text, separator_count = "".join(lines), self.width - 1
        irregular_tokens = (
            '"',
            "#",
            self.delimiter * separator_count + "\n",
            self.delimiter.join(self.names),
        )
        is_irregular = self.delimiter == " " or any(map(text.__contains__, irregular_tokens))
        if is_irregular or text.count(self.delimiter) != separator_count * len(lines):
            return None
        try:
            # Given the separator count, no row is too long if none lacks the last column.
            loaded_columns = [*column_indices, separator_count]
            cells = np.loadtxt(lines, object, None, self.delimiter, usecols=loaded_columns, ndmin=2)
        except ValueError:
            return None
        return cells.T[:-1].tolist() if len(cells) == len(lines) else None

    def iter_rows(self, lines: Iterable[str]) -> Iterator[list[str]]:
        """Split the lines from ``start`` on, skipping comments, empty rows and footnotes."""
        reader = _make_csv_reader(lines, self.delimiter)
        for row in reader:
            if not row or row[0].startswith("#") or not any(row):
                continue
            if len(row) != self.width:
                if not any(row[1:]) and not _NUMBER.match(row[0]):
                    continue
                if len(row) < self.width or any(map(str.strip, row[self.width :])):
                    raise InputError(
                        f"Line {self.start + reader.line_num} has {len(row)} values, but the table "
                        f"has {self.width} columns. Complete the line, or quote values that "
                        "contain the separator."
                    )
            yield row


def _make_csv_reader(lines: Iterable[str], delimiter: str) -> Reader:
    if delimiter == " ":
        lines = (line.replace("\t", " ").strip() for line in lines)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _split_line(line: str, delimiter: str) -> list[str]:
    if '"' in line:
        return [cell.strip() for cell in next(_make_csv_reader([line], delimiter), [])]
    return line.split() if delimiter == " " else [cell.strip() for cell in line.split(delimiter)]


def detect_layout(lines: Sequence[str], is_known_name: Callable[[str], bool]) -> TableLayout | None:
    """Detect the layout from a text's first lines, or return None if they hold no table.

    ``is_known_name`` recognizes column names, which distinguishes the header from a title.
    """
    nonblank_indices = [index for index, line in enumerate(lines) if line.strip()]
    content_indices = [
        index
        for index in nonblank_indices
        if not lines[index].lstrip(' "').startswith(_COMMENT_PREFIXES)
    ]
    sample = [
        lines[index] for index in content_indices[-12:] if not _HORIZONTAL_RULE.match(lines[index])
    ]
    if (shape := _detect_delimiter_and_width(sample)) is None:
        return None
    delimiter, width = shape
    rows = [row for line in sample if len(row := _split_line(line, delimiter)) == width]
    numeric_columns = [i for i in range(width) if any(_is_number(row[i]) for row in rows)]

    def is_data_row(line: str) -> bool:
        row = _split_line(line, delimiter)
        cells = [
            row[i] for i in numeric_columns if i < len(row) and row[i].lower() not in MISSING_TOKENS
        ]
        if len(row) < width and not all(map(_is_number, row)):
            return False
        return len(row) > 1 and bool(cells) and 2 * sum(map(_is_number, cells)) >= len(cells)

    start = next((index for index in content_indices if is_data_row(lines[index])), len(lines))
    indices_above = [
        index
        for index in nonblank_indices
        if index < start and not _HORIZONTAL_RULE.match(lines[index])
    ]
    has_trailing_delimiter = not any(row[-1] for row in rows[-3:])
    headers = {
        index: names
        for index in indices_above
        if (names := _parse_header_line(lines[index], delimiter, width, has_trailing_delimiter))
    }
    layout = TableLayout(delimiter, width, start)
    if headers:
        scores = {index: _score_header(names, is_known_name) for index, names in headers.items()}
        header_index = max(
            headers, key=lambda index: (scores[index], index in content_indices, index)
        )
        # A comment is a header only if it has a known column name.
        if scores[header_index] or header_index in content_indices:
            indices_below = [index for index in indices_above if index > header_index]
            units = headers.get(indices_below[0], ()) if indices_below else ()
            if units and not any(_is_unit(units[i]) for i in numeric_columns or range(width)):
                units = ()
            candidates = (
                index for index in indices_below[bool(units) :] if index in content_indices
            )
            first_row = next(
                (
                    index
                    for index in candidates
                    if _is_malformed_data_row(lines[index], delimiter, numeric_columns)
                ),
                start,
            )
            layout = replace(layout, start=first_row, names=headers[header_index], units=units)
    body_indices = [index for index in content_indices if index >= layout.start][:200]
    return replace(
        layout,
        decimal_comma=_has_decimal_comma([lines[index] for index in body_indices], delimiter),
    )


def _score_header(names: Sequence[str], is_known_name: Callable[[str], bool]) -> float:
    # "nm" can name a column, but is more often a unit in the next row.
    return sum(0.5 if _is_unit(name) else 1 for name in names if is_known_name(name))


def _is_number(cell: str) -> bool:
    return bool(_NUMBER.match(cell) or _NUMBER.match(_THOUSANDS_SPACE.sub("", cell)))


def _is_unit(cell: str) -> bool:
    pattern = r"[\[(]?(k?K|dex|cgs|k?m/s|[nuµμ]?m|A+|Å|ang\w*|micron\w*|erg.*|\w?Jy)[\])]?"
    return bool(re.fullmatch(pattern, cell, re.IGNORECASE))


def _is_malformed_data_row(line: str, delimiter: str, numeric_columns: list[int]) -> bool:
    """Distinguish a first row with missing or mistyped numbers from further header lines."""
    row = _split_line(line, delimiter)
    cells = [row[i].lower() for i in numeric_columns if i < len(row)]
    return MISSING_TOKENS.issuperset(cells) or any(map(str.isdigit, "".join(cells)))


def _detect_delimiter_and_width(sample: list[str]) -> tuple[str, int] | None:
    """Choose the separator that splits the lines consistently into numbers."""
    candidates = []
    for rank, delimiter in enumerate(("\t", "|", ";", ",", " ")):
        if not any(delimiter in line for line in sample) and delimiter != " ":
            continue
        rows = [row for line in sample if len(row := _split_line(line, delimiter)) > 1]
        if not rows:
            continue
        widths = Counter(len(row) for row in reversed(rows) if any(map(_is_number, row)))
        width = (widths or Counter(map(len, reversed(rows)))).most_common(1)[0][0]
        regular_rows = [row for row in rows if len(row) == width]
        cells = [cell for row in regular_rows for cell in row]
        # "1,5 2,5" splits at commas too, but leaves two numbers in a cell.
        unsplit_count = sum(bool(_TWO_NUMBERS.fullmatch(c)) and not _is_number(c) for c in cells)
        is_clean = unsplit_count < len(regular_rows) and not (
            delimiter == "," and _is_spaced_numbers(sample[-1])
        )
        candidates.append(
            (bool(widths), is_clean, 2 * len(regular_rows) >= len(sample), -rank, delimiter, width)
        )
    return max(candidates)[-2:] if candidates else None


def _is_spaced_numbers(line: str) -> bool:
    return len(words := line.split()) > 1 and all(re.fullmatch(r"-?\d+(,\d+)?", w) for w in words)


def _parse_header_line(
    line: str, delimiter: str, width: int, has_trailing_delimiter: bool
) -> tuple[str, ...]:
    line = re.sub(r"^ *(#+|%|!|//)", "", line)
    # A header typed by hand need not use the separator of the rows.
    for separator in dict.fromkeys((delimiter, ",", "\t", " ")):
        names = _split_line(line, separator)
        if separator == " " and len(names) > width:
            names = _WORD_WITH_UNIT.findall(line)
        while len(names) > width and not names[-1]:
            names.pop()
        if len(names) == width or (has_trailing_delimiter and len(names) == width - 1 > 1):
            return (*names, "")[:width]
    return ()


def _has_decimal_comma(lines: list[str], delimiter: str) -> bool:
    lines_with_comma = [line for line in lines if "," in line and (delimiter != "," or '"' in line)]
    if not lines_with_comma and delimiter != ";":
        return False
    cells = [
        _THOUSANDS_SPACE.sub("", c)
        for line in lines
        for c in _split_line(line, delimiter)
        if _is_number(c)
    ]
    if any(
        "," in cell and not _COMMA_GROUPED_NUMBER.match(cell.replace("−", "-")) for cell in cells
    ):
        return True
    characters = "".join(cells)
    return "." not in characters and ("," in characters or delimiter == ";")


def parse_floats(cells: Sequence[str], decimal_comma: bool = False) -> Array:
    """Parse a column, with NaN for missing cells. An invalid one raises `InvalidNumberError`."""
    if not decimal_comma:
        try:
            return np.fromiter(map(float, cells), float, len(cells))
        except ValueError:
            pass
    # Beside decimal commas, "5.777" has a thousands separator, unless the column also has "5.78".
    swap_marks = decimal_comma and all(
        "," in cell
        or "." not in cell
        or _COMMA_GROUPED_NUMBER.match(cell.strip().translate(_SWAP_COMMA_AND_POINT))
        for cell in cells
    )
    return np.fromiter(
        (_parse_float(cell, decimal_comma, swap_marks) for cell in cells), float, len(cells)
    )


def _parse_float(cell: str, decimal_comma: bool, swap_marks: bool) -> float:
    text = cell.strip().lower()
    if text in MISSING_TOKENS:
        return np.nan
    if swap_marks or (decimal_comma and "," in text):
        text = text.translate(_SWAP_COMMA_AND_POINT)
    try:
        return float(text)
    except ValueError:
        text = _THOUSANDS_SPACE.sub("", text).replace("−", "-").replace("d", "e")
    try:
        return float(text.replace(",", "") if _COMMA_GROUPED_NUMBER.match(text) else text)
    except ValueError:
        raise InvalidNumberError(cell) from None
