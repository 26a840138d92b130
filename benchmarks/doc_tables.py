"""Rewriting the result tables of the manual and the README.

A table's name is ``BENCHMARK-PART``, optionally followed by ``-SUFFIX``. A ``csv-table`` declares
it with ``:name:``, and a Markdown table with a preceding ``<!-- table: NAME -->``. The table's
first column selects the part's rows by title, and its header selects their cells by heading.
A table named ``BENCHMARK`` or ``BENCHMARK--SUFFIX`` takes rows from any part.
"""

import csv
import re
from functools import partial
from pathlib import Path

PROJECT_DIRECTORY = Path(__file__).parents[1]
FIGURE_DIRECTORY = PROJECT_DIRECTORY / "docs" / "figures"
STALE_ROW_MESSAGE = "Not updated"
_RST_TABLE_PATTERN = re.compile(
    r"^\.\. csv-table::\n    :name: (?P<name>\S+)\n    :header: (?P<header>.*)\n\n"
    r"(?P<body>(?:    .*\n)+)",
    re.MULTILINE,
)
_MARKDOWN_TABLE_PATTERN = re.compile(
    r"^<!-- table: (?P<name>\S+) -->\n(?P<header>\|.*)\n\|.*\n(?P<body>(?:\|.*\n)+)", re.MULTILINE
)


def _parse_rst_row(line):
    return next(csv.reader([line.strip()], skipinitialspace=True))


def _format_rst_row(cells):
    return "    " + ", ".join(f'"{cell}"' for cell in cells)


def _parse_markdown_row(line):
    return [cell.strip() for cell in line.split("|")[1:-1]]


def _format_markdown_row(cells):
    return f"| {' | '.join(map(str, cells))} |"


_SYNTAX_BY_SUFFIX = {
    ".rst": (_RST_TABLE_PATTERN, _parse_rst_row, _format_rst_row),
    ".md": (_MARKDOWN_TABLE_PATTERN, _parse_markdown_row, _format_markdown_row),
}


def update_tables(benchmark_name, rows_by_part, write):
    """Put the rows into the benchmark's tables. Write the pages, or else print the tables."""
    for path in [PROJECT_DIRECTORY / "README.md", *sorted(PROJECT_DIRECTORY.glob("docs/**/*.rst"))]:
        pattern, parse_row, format_row = _SYNTAX_BY_SUFFIX[path.suffix]
        original_text = path.read_text(encoding="utf-8")
        update_table = partial(
            _update_table, benchmark_name, rows_by_part, parse_row, format_row, not write
        )
        updated_text = pattern.sub(update_table, original_text)
        if write and updated_text != original_text:
            path.write_text(updated_text, encoding="utf-8")
            print(f"Updated {path}")


def _update_table(benchmark_name, rows_by_part, parse_row, format_row, print_table, match):
    """Return the text of one matched table, and report each cell that has no new value."""
    table_benchmark, table_part, *_ = *match["name"].split("-"), ""
    if table_benchmark != benchmark_name or table_part not in ("", *rows_by_part):
        return match[0]
    cells_by_title = {
        row.title.replace("`", ""): row.cells
        for part, rows in rows_by_part.items()
        if table_part in ("", part)
        for row in rows
    }
    headings, lines = parse_row(match["header"])[1:], []
    for title, *old_values in map(parse_row, match["body"].splitlines()):
        old_cells = dict(zip(headings, old_values, strict=True))
        new_cells = cells_by_title.get(title.replace("`", ""), {})
        if stale := [name for name in headings if old_cells[name] and name not in new_cells]:
            columns = f" ({', '.join(stale)})" if new_cells else ""
            print(f"{STALE_ROW_MESSAGE} in {match['name']}: {title}{columns}")
        lines.append(format_row([title, *map((old_cells | new_cells).get, headings)]))
    text = match[0].removesuffix(match["body"]) + "".join(f"{line}\n" for line in lines)
    if print_table:
        print(text)
    return text
