"""Formatting of a result table for a terminal."""

import math
import textwrap
from collections.abc import Iterator, Sequence

lazy from astropy.table import QTable

lazy from stellarlsu.core.flags import Flag
lazy from stellarlsu.survey.escaping import escape_unprintable

TERMINAL_WIDTH = 100
_COLUMN_SEPARATOR = "  "
# Longer IDs and cards are truncated, so that a row fits on one line.
_MAX_CELL_LENGTH = 30
# Omitted when several stars are printed.
_DETAIL_COLUMNS = (
    *("file", "rv_frame", "ra", "dec", "mjd", "resolving_power", "observed_snr", "chi2", "novelty"),
    *("secondary_fraction", "secondary_rv"),
)


def format_results(table: QTable, labels: Sequence[str]) -> str:
    """Format one star with all its columns, or several with a row for each."""
    lines = _format_single_star(table, labels) if len(table) == 1 else _format_star_table(table)
    return "\n".join(map(str.rstrip, lines))


def _format_single_star(table: QTable, labels: Sequence[str]) -> Iterator[str]:
    fields = {
        name: f"{text} {_format_unit(table, name)}"
        for name in _list_value_columns(table)
        if name != "file" and (text := _format_cells(table, name)[0]) not in ("", "-")
    }
    yield fields.pop("id", "")
    correlations = [
        f"{name.removesuffix('_corr')} {value:z.2f}"
        for name in table.colnames
        if name.endswith("_corr") and math.isfinite(value := table[name][0])
    ]
    systematic_errors = [
        f"{name} {error:.{_count_decimals(error)}f} {_format_unit(table, f'{name}_err')}".rstrip()
        for name in labels
        if f"{name}_err_sys" in table.colnames and (error := table[f"{name}_err_sys"].value[0]) > 0
    ]
    footer_fields = {
        "systematic": ", ".join(systematic_errors),
        "correlations": ", ".join(correlations),
        "flags": _format_flags(table)[0] or "none",
        "reason": _format_cells(table, "reason")[0],
    }
    fields = {name: fields[name] for name in labels if name in fields} | fields | footer_fields
    width = max(map(len, fields))
    for name, text in fields.items():
        yield from _wrap_text(f"  {name:<{width}}  ", text)


def _format_star_table(table: QTable) -> Iterator[str]:
    names = [name for name in _list_value_columns(table) if name not in _DETAIL_COLUMNS]
    ids, *columns = (_format_column(table, name) for name in names)
    flags = _format_flags(table)
    flagged_rows = [row for row, flag_text in enumerate(flags) if flag_text]
    footnote_markers = {row: f"[{number}]" for number, row in enumerate(flagged_rows, 1)}
    columns.append(
        _pad_cells(["flags", "", *(footnote_markers.get(row, "-") for row in range(len(table)))])
    )
    blocks = [[ids]]
    for column in columns:
        if (
            len(_COLUMN_SEPARATOR.join(cells[0] for cells in [*blocks[-1], column]))
            > TERMINAL_WIDTH
        ):
            blocks.append([ids])
        blocks[-1].append(column)
    for number, block in enumerate(blocks):
        yield from [""] * bool(number)
        yield from map(_COLUMN_SEPARATOR.join, zip(*block, strict=True))
    yield from [""] * bool(flagged_rows)
    ids, reasons = _format_cells(table, "id"), _format_cells(table, "reason")
    for row in flagged_rows:
        yield from _wrap_text(
            f"{footnote_markers[row]} ", f"{ids[row]}: {flags[row]}. {reasons[row]}"
        )


def _list_value_columns(table: QTable) -> list[str]:
    """List the columns that are printed as cells. A total error is printed with its value."""
    error_names = {f"{name}_err{part}" for name in table.colnames for part in ("", "_stat", "_sys")}
    return [
        name
        for name in table.colnames
        if name not in {*error_names, "flags", "reason"} and not name.endswith("_corr")
    ]


def _format_column(table: QTable, name: str) -> list[str]:
    """Return a column's name, its unit and its cells, all of one width."""
    cells = _format_cells(table, name)
    if table[name].dtype.kind == "U":
        return _pad_cells([name, "", *map(_truncate_middle, cells)])
    values, separators, errors = zip(*(cell.partition(" ± ") for cell in cells), strict=True)
    value_width, error_width = max(map(len, values)), max(map(len, errors))
    cells = [
        f"{value:>{value_width}}{separator}{error:>{error_width}}"
        for value, separator, error in zip(values, separators, errors, strict=True)
    ]
    return _pad_cells([name, _format_unit(table, name), *cells])


def _format_cells(table: QTable, name: str) -> list[str]:
    """Format a column's values, each with its error to two digits if it has one."""
    values = table[name].value.tolist()
    if table[name].dtype.kind != "f":
        return [escape_unprintable(str(value)) for value in values]
    format_spec = table[name].info.format or ".10g"
    if f"{name}_err" not in table.colnames:
        return [f"{value:{format_spec}}" if math.isfinite(value) else "-" for value in values]
    errors = table[f"{name}_err"].value.tolist()
    # The smallest positive error sets the precision; a fixed label has an error of 0.
    if positive_errors := [error for error in errors if 0 < error < math.inf]:
        format_spec = f".{_count_decimals(min(positive_errors))}f"
    return [
        _format_with_error(value, error, format_spec)
        for value, error in zip(values, errors, strict=True)
    ]


def _count_decimals(error: float) -> int:
    """Return the decimal places that show two digits of a positive error."""
    return min(max(0, 1 - math.floor(math.log10(error))), 9)


def _format_with_error(value: float, error: float, format_spec: str) -> str:
    if not math.isfinite(value):
        return "-"
    return f"{value:z{format_spec}}" + (f" ± {error:{format_spec}}" if math.isfinite(error) else "")


def _format_unit(table: QTable, name: str) -> str:
    return str(table[name].unit or "").partition("(")[0].replace(" / ", "/")


def _format_flags(table: QTable) -> list[str]:
    return [", ".join(str(flag.name) for flag in Flag(bits)) for bits in table["flags"].tolist()]


def _pad_cells(cells: list[str]) -> list[str]:
    width = max(map(len, cells))
    return [cell.ljust(width) for cell in cells]


def _truncate_middle(text: str) -> str:
    half_length = (_MAX_CELL_LENGTH - 2) // 2
    return text if len(text) <= _MAX_CELL_LENGTH else f"{text[:half_length]}..{text[-half_length:]}"


def _wrap_text(prefix: str, text: str) -> list[str]:
    return textwrap.wrap(
        text,
        TERMINAL_WIDTH,
        initial_indent=prefix,
        subsequent_indent=" " * len(prefix),
        break_long_words=False,
        break_on_hyphens=False,
    )
