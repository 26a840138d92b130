"""The keywords that describe the input spectra, and their validated form."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, TypedDict, Unpack

import numpy as np

from stellarlsu.core.conventions import check_medium, convert_to_unit, replace_sentinels
from stellarlsu.errors import InputError
from stellarlsu.io.labels import Labels
from stellarlsu.io.paths import PathLike, is_path
from stellarlsu.io.priors import Priors
from stellarlsu.io.reading import ReaderKeywords
from stellarlsu.io.regions import parse_excluded_regions
from stellarlsu.io.star_keys import StarRule, parse_star_rule
from stellarlsu.numerics import Array


class ReadKeywords(TypedDict, total=False):
    """The keywords of ``fit`` and ``predict`` that describe the spectra. See `Model.predict`."""

    radial_velocity: Any
    medium: str | None
    resolving_power: Any
    wavelength_unit: Any
    format: str | None
    hdu: int | str | None
    spectrum_columns: Mapping[str, int | str] | None
    keep: str | Iterable[str] | None
    combine: Any
    exclude: Any
    priors: Any


@dataclass(frozen=True)
class ReadOptions:
    """Validated `ReadKeywords`, which override the metadata of the spectra.

    Build one with `from_keywords`. ``velocity`` is in km/s, and ``exclude`` has shape
    (n_ranges, 2) in Å. ``velocity_file`` is the file that ``velocity`` was read from.
    """

    velocity: Array | Labels | None = None
    medium: str = ""
    resolving_power: Array | None = None
    wavelength_unit: Any = None
    format: str | None = None
    hdu: int | str | None = None
    spectrum_columns: dict[str, int | str] | None = None
    keep: tuple[str, ...] = ()
    combine: StarRule | None = None
    exclude: Array = field(default_factory=lambda: np.zeros((0, 2)))
    priors: Priors | None = None
    velocity_file: PathLike | None = None

    @classmethod
    def from_keywords(
        cls,
        **keywords: Unpack[ReadKeywords],
    ) -> Self:
        """Validate the keywords, and load the tables that they name."""
        if unexpected := sorted(keywords.keys() - ReadKeywords.__optional_keys__):
            raise TypeError(f"Got an unexpected keyword argument {unexpected[0]!r}.")
        velocity = keywords.get("radial_velocity")
        columns = keywords.get("spectrum_columns")
        if not isinstance(columns, Mapping | None):
            raise InputError("spectrum_columns must be a dict, such as {'flux': 'OPT_FLAM'}.")
        return cls(
            velocity=_parse_velocity(velocity),
            medium=check_medium(keywords.get("medium")),
            resolving_power=_parse_resolving_power(keywords.get("resolving_power")),
            wavelength_unit=keywords.get("wavelength_unit"),
            format=keywords.get("format"),
            hdu=keywords.get("hdu"),
            spectrum_columns=dict(columns) if columns else None,
            keep=_parse_card_names(keywords.get("keep")),
            combine=parse_star_rule(keywords.get("combine")),
            exclude=parse_excluded_regions(keywords.get("exclude")),
            priors=Priors.from_keyword(keywords.get("priors")),
            velocity_file=velocity if is_path(velocity) else None,
        )

    def describe_keywords(self) -> dict[str, str]:
        """Return each supplied keyword as text, for a result table's metadata."""
        columns = self.spectrum_columns or {}
        descriptions = {
            "radial_velocity": (
                f"from {Path(self.velocity_file).name}"
                if self.velocity_file
                else _describe_values(self.velocity, " km/s")
            ),
            "medium": self.medium,
            "resolving_power": _describe_values(self.resolving_power, ""),
            "wavelength_unit": "" if self.wavelength_unit is None else str(self.wavelength_unit),
            "format": self.format or "",
            "hdu": "" if self.hdu is None else str(self.hdu),
            "spectrum_columns": ", ".join(f"{role}={name}" for role, name in columns.items()),
            "keep": ", ".join(self.keep),
            "combine": self.combine.description if self.combine else "",
            "exclude": ", ".join(f"{low:.10g}-{high:.10g} Angstrom" for low, high in self.exclude),
            "priors": self.priors.description if self.priors else "",
        }
        return {keyword: text for keyword, text in descriptions.items() if text}

    @property
    def per_spectrum_lengths(self) -> set[int]:
        """The lengths of the options that have one value per spectrum, matched by index."""
        prior_values = self.priors.values if self.priors and self.priors.table is None else None
        arrays = (self.velocity, self.resolving_power, prior_values)
        return {len(array) for array in arrays if isinstance(array, np.ndarray)} - {1}

    @property
    def keyed_tables(self) -> dict[str, Labels]:
        """The tables that are joined to the spectra by ID or file name, by keyword."""
        tables = {
            "radial_velocity": self.velocity,
            "combine": self.combine.table if self.combine else None,
            "priors": self.priors.table if self.priors else None,
        }
        return {keyword: table for keyword, table in tables.items() if isinstance(table, Labels)}

    @property
    def input_files(self) -> list[PathLike]:
        """The files that ``radial_velocity``, ``combine`` and ``priors`` were read from."""
        files = [self.velocity_file, *(rule.file for rule in (self.combine, self.priors) if rule)]
        return [file for file in files if file is not None]

    @property
    def reader_keywords(self) -> ReaderKeywords:
        """The options that apply to reading a single file."""
        return ReaderKeywords(
            wavelength_unit=self.wavelength_unit,
            format=self.format,
            hdu=self.hdu,
            columns=self.spectrum_columns,
            keep=self.keep,
        )


def _parse_velocity(value: Any) -> Array | Labels | None:
    if value is None:
        return None
    if not (isinstance(value, str | os.PathLike | Mapping) or hasattr(value, "columns")):
        return convert_to_unit(value, "km/s", "radial_velocity").ravel()
    table = Labels.load(value, names=())
    if np.isnan(table.velocity).all():
        raise InputError("The table for radial_velocity has no velocities. Name a column rv or z.")
    return table if table.has_keys else table.velocity


def _parse_resolving_power(value: Any) -> Array | None:
    if value is None:
        return None
    values = replace_sentinels(value).ravel()
    if (values <= 0).any():
        raise InputError(
            f"resolving_power must be positive (wavelength / FWHM), not {np.nanmin(values):g}."
        )
    return values


def _parse_card_names(keep: str | Iterable[str] | None) -> tuple[str, ...]:
    """Return the unique names. Header keywords are case-insensitive."""
    names: dict[str, str] = {}
    for name in [keep] if isinstance(keep, str) else () if keep is None else keep:
        if not isinstance(name, str) or not name.strip():
            raise InputError(f"keep takes names of header cards, such as 'PLANID', not {name!r}.")
        names.setdefault(name.strip().upper(), name.strip())
    return tuple(names.values())


def _describe_values(values: Array | Labels | None, unit: str) -> str:
    if values is None:
        return ""
    if isinstance(values, Labels):
        return "from a table"
    return f"{values[0]:.10g}{unit}" if len(values) == 1 else "one for each spectrum"
