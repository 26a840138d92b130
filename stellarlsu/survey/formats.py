"""Streaming writers of the catalogue formats.

Astropy writes only complete tables, so each block of rows is serialized separately, and the file
receives the first block's header and every block's rows. A writer takes a binary file, the blocks
(with identical column types and widths), the total row count, and the metadata.
"""

import csv
import io
import json
import warnings
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import astropy.units as u
import numpy as np
from astropy.table import QTable, Table
from astropy.utils.exceptions import AstropyUserWarning
lazy import pyarrow
lazy from astropy.io import fits
lazy from astropy.io.votable import exceptions, tree
lazy from pyarrow import parquet

from stellarlsu.survey.escaping import escape_formula, escape_unprintable, percent_encode

type Meta = dict[str, Any]

_FITS_BLOCK_BYTES = 2880


def write_fits(file: Any, blocks: Iterable[QTable], row_count: int, meta: Meta) -> None:
    """Write a binary table, with UCDs and the provenance in its header."""
    for block_index, block in enumerate(blocks):
        with warnings.catch_warnings():
            # FITS has no dex. Astropy keeps such units in comments, from which it restores them.
            warnings.filterwarnings("ignore", "The unit .* could not be saved", AstropyUserWarning)
            block.write(buffer := io.BytesIO(), format="fits")
        buffer.seek(0)
        primary_header, header = fits.Header.fromfile(buffer), fits.Header.fromfile(buffer)
        if not block_index:
            header.update(NAXIS2=row_count, EXTNAME="STARS", LONGSTRN="OGIP 1.0")
            header.update(_build_column_cards(block, header) | _build_provenance_cards(meta))
            header["ESCAPED"] = "percent", "text outside ASCII is written as in a URL"
            file.write((primary_header.tostring() + header.tostring()).encode("ascii"))
        file.write(buffer.read(header["NAXIS1"] * len(block)))
    file.write(bytes(-row_count * header["NAXIS1"] % _FITS_BLOCK_BYTES))


def _build_column_cards(block: QTable, header: fits.Header) -> dict[str, str]:
    cards = {}
    for number, column in enumerate(block.itercols(), 1):
        unit = f"[{column.unit}]" if column.unit and f"TUNIT{number}" not in header else ""
        cards[f"TCOMM{number}"] = percent_encode(f"{column.info.description or ''} {unit}".strip())
        if ucd := (column.info.meta or {}).get("ucd"):
            cards[f"TUCD{number}"] = ucd
    return cards


def _build_provenance_cards(meta: Meta) -> dict[str, str]:
    cards = {
        "MODEL": meta["model"],
        "SOFTWARE": ", ".join(map(" ".join, meta["versions"].items())),
        "OPTIONS": json.dumps(meta["options"]),
        "RV_FRAME": percent_encode(meta["rv_frame"]),
    }
    if reference_model := meta.get("reference_model"):
        cards["REFMODEL"] = reference_model
    for name, text in meta["flags"].items():
        bit, _, meaning = text.partition(": ")
        cards[f"FLAG{bit}"] = percent_encode(f"{name}: {meaning}")
    return cards


def write_ecsv(file: Any, blocks: Iterable[QTable], row_count: int, meta: Meta) -> None:
    """Write ECSV."""
    for block_index, block in enumerate(blocks):
        if not block_index:
            block.meta = meta
            block[:0].write(header := io.StringIO(), format="ascii.ecsv")
            file.write("".join(f"{line}\n" for line in header.getvalue().splitlines()).encode())
        columns = (np.asarray(column).tolist() for column in block.itercols())
        file.write(_encode_delimited(zip(*columns, strict=True), " "))


def write_csv(file: Any, blocks: Iterable[QTable], row_count: int, meta: Meta) -> None:
    """Write CSV, which cannot store units or provenance."""
    for block_index, block in enumerate(blocks):
        if not block_index:
            names = [escape_formula(escape_unprintable(name), False) for name in block.colnames]
            file.write(_encode_delimited([names], ",", csv.QUOTE_MINIMAL))
        columns = (
            [escape_formula(text, name == "file") for text in column.tolist()]
            if column.dtype.kind == "U"
            else np.asarray(column).tolist()
            for name, column in block.columns.items()
        )
        file.write(_encode_delimited(zip(*columns, strict=True), ","))


def _encode_delimited(
    rows: Iterable[Iterable[Any]], delimiter: str, quoting: Any = csv.QUOTE_NONNUMERIC
) -> bytes:
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, quoting=quoting, lineterminator="\n").writerows(rows)
    return text.getvalue().encode()


def write_votable(file: Any, blocks: Iterable[QTable], row_count: int, meta: Meta) -> None:
    """Write VOTable 1.3, the last version with the CDS's units, which astropy reads as dex."""
    for block_index, block in enumerate(blocks):
        document = tree.VOTableFile(version="1.3")
        document.resources.append(resource := tree.Resource())
        for number, (name, value) in enumerate(_iter_provenance_items(meta)):
            resource.infos.append(
                tree.Info(ID=f"info{number}", name=name, value=escape_unprintable(value))
            )
        with warnings.catch_warnings():
            # A name such as [Fe/H] is kept, and only its XML ID is sanitized.
            warnings.simplefilter("ignore", exceptions.W03)
            table = tree.TableElement.from_table(document, _convert_to_cds_units(block))
        table.name = "stars"
        resource.tables.append(table)
        document.to_xml(buffer := io.BytesIO())
        preamble, start_tag, remainder = buffer.getvalue().partition(b"<TABLEDATA>")
        rows, end_tag, trailer = remainder.rpartition(b"</TABLEDATA>")
        file.write((b"" if block_index else preamble + start_tag) + rows.rstrip())
    file.write(b"\n" + end_tag + trailer)


def _iter_provenance_items(meta: Meta) -> Iterator[tuple[str, str]]:
    for name, value in meta.items():
        yield from value.items() if isinstance(value, dict) else [(name, str(value))]


def _convert_to_cds_units(block: QTable) -> Table:
    """Move a unit that CDS notation cannot express to its column's description."""
    table = Table(block, copy=False)
    for column in table.itercols():
        # A format would round the numbers.
        column.format = None
        if column.unit == u.dex:
            column.unit = u.DexUnit(u.one)
        try:
            if column.unit:
                column.unit.to_string("cds")
        except ValueError:
            column.description, column.unit = f"{column.description or ''} [{column.unit}]", None
    return table


def write_parquet(file: Any, blocks: Iterable[QTable], row_count: int, meta: Meta) -> None:
    """Write Parquet, with a row group for each block."""
    blocks = iter(blocks)
    first_block = next(blocks)
    first_block.meta = meta
    with TemporaryDirectory() as directory:
        first_block[:0].write(schema_path := Path(directory, "layout.parquet"))
        schema = parquet.read_schema(schema_path)
    with parquet.ParquetWriter(file, schema) as writer:
        for block in chain([first_block], blocks):
            columns = {name: np.asarray(column) for name, column in block.columns.items()}
            writer.write_table(pyarrow.table(columns, schema))
