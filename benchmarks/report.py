"""Command-line parsing and result reporting that the benchmarks share."""

import argparse
import warnings
from typing import NamedTuple

import numpy as np
from doc_tables import update_tables

LABEL_TITLES = ("Teff", "log g", "[Fe/H]")
LABEL_TITLES_WITH_UNITS = ("Teff (K)", "log g", "[Fe/H]")
LABEL_DECIMALS = (0, 3, 3)


class Row(NamedTuple):
    """One result: ``cells`` by column heading, and whether it meets each of its ``targets``."""

    title: str
    cells: dict
    targets: dict | None = None


def format_number(value, decimals):
    return f"{value:z.{decimals}f}".replace("-", "−") if np.isfinite(value) else "none"


def format_label_cells(heading, values, errors=None, decimals=LABEL_DECIMALS):
    """Return one cell per label, in the label's unit. ``heading`` has {} for the label's title."""
    cells = {}
    for index, title in enumerate(LABEL_TITLES_WITH_UNITS):
        error = "" if errors is None else f" ± {format_number(errors[index], decimals[index])}"
        cells[heading.format(title)] = format_number(values[index], decimals[index]) + error
    return cells


def format_ratio_cells(heading, values, decimals=2):
    """Return one dimensionless cell per label. ``heading`` has {} for the label's title."""
    return {
        heading.format(title): format_number(value, decimals)
        for title, value in zip(LABEL_TITLES, values, strict=True)
    }


def format_labels(values):
    """Format Teff, log g and [Fe/H] for the description of a target."""
    return "{:.0f} K, {:.3f} and {:.3f} dex".format(*values)


def build_parser(description, parts=()):
    """Return a parser with the options that `run_parts` reads."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    if parts:
        parser.add_argument(
            "parts", nargs="*", choices=list(parts), metavar="PART", help=", ".join(parts)
        )
    parser.add_argument("--rst", action="store_true", help="print the manual's updated tables")
    # Options in this group exclude --update, so that trial figures cannot reach the manual.
    parser.trial_options = parser.add_mutually_exclusive_group()
    parser.trial_options.add_argument(
        "--quick", action="store_true", help="use a tiny input, to check that the benchmark runs"
    )
    parser.trial_options.add_argument(
        "--update", action="store_true", help="write the results into the manual"
    )
    return parser


def print_row(row):
    print(f"  {row.title}: " + "; ".join(f"{name} {cell}" for name, cell in row.cells.items()))
    for target, is_met in (row.targets or {}).items():
        print(f"      {'meets' if is_met else 'MISSES'} {target}")
    print(end="", flush=True)


def run_parts(benchmark_name, parts, options):
    """Print the rows of ``parts``, a dict of iterables, and update the manual on request."""
    rows_by_part = {name: [] for name in parts}
    with warnings.catch_warnings(action="ignore"):
        for name, rows in parts.items():
            print(f"\n{name}", flush=True)
            for row in rows:
                print_row(row)
                rows_by_part[name].append(row)
    all_rows = [row for rows in rows_by_part.values() for row in rows]
    missed_titles = [row.title for row in all_rows if not all((row.targets or {}).values())]
    print(f"\n{len(missed_titles)} of {len(all_rows)} rows miss a target")
    for title in missed_titles:
        print(f"  {title}")
    if options.rst or options.update:
        update_tables(benchmark_name, rows_by_part, write=options.update)
