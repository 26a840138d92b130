"""A uniform view of a file's arrays: table columns, image bands and extensions."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Literal

import numpy as np

from stellarlsu.core.fits import HDU
from stellarlsu.errors import ReadError
from stellarlsu.io.column_names import normalize_name
from stellarlsu.numerics import Array
from stellarlsu.plugins.source import Source
from stellarlsu.readers._name_parsing import ParsedName, parse_name

MAX_DISPLAY_NAME_LENGTH = 28


@dataclass(eq=False)
class Column:
    """One array of a file, loaded on first access. ``index`` is zero-based."""

    index: int
    name: str
    load_values: Callable[[], Array]
    unit: str = ""
    ucd: str = ""
    kind: Literal["column", "row", "extension", "file"] = "column"

    @cached_property
    def values(self) -> Array:
        """The array."""
        return self.load_values()

    @property
    def is_numeric(self) -> bool:
        """Whether the array is non-empty and of an integer or floating-point type."""
        return self.values.dtype.kind in "iuf" and self.values.size > 0

    @cached_property
    def parsed_name(self) -> ParsedName:
        """The parsed name and UCD."""
        return parse_name(self.name, self.ucd)

    @property
    def role(self) -> str:
        """The role that the name and UCD imply, or "" if none."""
        return self.parsed_name.role

    @property
    def declared_unit(self) -> str:
        """The unit, from ``unit`` or else from the name."""
        return self.unit or self.parsed_name.unit

    @property
    def is_unnamed(self) -> bool:
        """Whether the name is empty or auto-generated, such as "col1"."""
        return bool(re.fullmatch(r"(col(umn)?|field)?\d*|primary", normalize_name(self.name)))

    @property
    def display_name(self) -> str:
        """The name, truncated for messages."""
        return self.name[:MAX_DISPLAY_NAME_LENGTH]

    def __str__(self) -> str:
        return f"{self.kind} {self.display_name or self.index}"


@dataclass(frozen=True)
class SpectrumColumns:
    """The column selected for each role. ``wavelength`` is None if a header defines the axis."""

    flux: Column
    wavelength: Column | None = None
    ivar: Column | None = None
    variance: Column | None = None
    error: Column | None = None
    mask: Column | None = None
    good: Column | None = None
    order: Column | None = None


def list_table_columns(hdu: HDU) -> list[Column]:
    """Return the columns of a FITS table."""
    return [
        Column(
            number - 1,
            hdu.get_column_keyword(name, "TTYPE"),
            partial(hdu.column, name),
            hdu.get_column_keyword(name),
            hdu.get_column_keyword(name, "TUCD"),
        )
        for name, number in hdu.columns.items()
    ]


def read_wavelength_file(path: Path) -> Column:
    """Read a model grid's separate wavelength file: a FITS image, or one column of text."""
    try:
        source = Source(path)
        if source.is_fits:
            hdu = next(hdu for hdu in source.fits if hdu.is_image)
            values, unit = hdu.image(), hdu.get_text("BUNIT") or hdu.get_text("UNIT")
        else:
            values, unit = np.loadtxt(source.text.splitlines(), usecols=0), ""
    except (StopIteration, ValueError) as error:
        cause = error if isinstance(error, ReadError) else "It contains no numeric array."
        raise ReadError(f"Failed to read the wavelength file {path}. {cause}") from error
    return Column(0, path.name, lambda: values, unit, kind="file")
