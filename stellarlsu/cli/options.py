"""Options that several commands share."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
lazy import astropy.units as u

lazy from stellarlsu.io.options import ReadKeywords, ReadOptions

type Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

DEFAULT_MODEL = "general"
_NUMBER_PATTERN = r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_RANGE_PATTERN = re.compile(
    rf"\s*({_NUMBER_PATTERN})\s*(?:[-–:,]|\s)\s*({_NUMBER_PATTERN})\s*(\D*?)\s*"
)
_PRIOR_PATTERN = re.compile(r"([^=]+)=(.+?)(?:,|\+/?-|±)([^,]+)")


def select_read_keywords(keywords: dict[str, Any]) -> dict[str, Any]:
    """Return those of a command's keywords that describe the spectra."""
    return {name: keywords[name] for name in keywords.keys() & ReadKeywords.__optional_keys__}


def build_read_options(keywords: dict[str, Any]) -> ReadOptions:
    """Build the `ReadOptions` from a command's keywords."""
    return ReadOptions.from_keywords(**select_read_keywords(keywords))


def parse_pairs(
    context: click.Context, option: click.Parameter, values: tuple[str, ...]
) -> dict[str, str]:
    """Parse repeated NAME=VALUE options."""
    if invalid := [value for value in values if "=" not in value]:
        raise click.BadParameter(f"write {invalid[0]!r} as {option.metavar}.")
    return {
        name.strip(): value.strip() for name, _, value in (pair.partition("=") for pair in values)
    }


def _parse_velocity(context: click.Context, option: click.Parameter, value: str | None) -> Any:
    if value is None or Path(value).expanduser().is_file():
        return value
    try:
        velocity = u.Quantity(value)
        return (velocity * u.km / u.s if velocity.unit == u.one else velocity).to(u.km / u.s)
    except TypeError, ValueError:
        raise click.BadParameter(f"{value!r} is neither a velocity nor a table file.") from None


def _parse_regions(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> Any:
    if not values:
        return None
    regions = []
    for value in values:
        error = click.BadParameter(f"write {value!r} as one range: 6555-6575, or 655-658nm.")
        if not (match := _RANGE_PATTERN.fullmatch(value)):
            raise error
        low, high, unit = match.groups()
        try:
            # astropy parses "A" as ampere.
            bounds = u.Quantity([float(low), float(high)], "AA" if unit in ("", "A") else unit)
            regions.append(bounds.to(u.AA))
        except ValueError:
            raise error from None
    return u.Quantity(regions)


def _parse_priors(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> Any:
    if table_paths := [value for value in values if Path(value).expanduser().is_file()]:
        if len(values) > 1:
            raise click.BadParameter("give either one table, or values for all spectra.")
        return table_paths[0]
    priors = {}
    for value in values:
        error = click.BadParameter(
            f"{value!r} is neither a table file, nor a label's value and error such as "
            "logg=2.4,0.05. An error of 0 fixes the label."
        )
        if not (match := _PRIOR_PATTERN.fullmatch(value)):
            raise error
        name, *numbers = map(str.strip, match.groups())
        if name in priors:
            raise click.BadParameter(f"{name} has two priors. Give one.")
        try:
            priors[name] = tuple(map(u.Quantity, numbers))
        except TypeError, ValueError:
            raise error from None
    return priors or None


def _parse_index_or_name(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


def _parse_hdu(
    context: click.Context, option: click.Parameter, value: str | None
) -> int | str | None:
    return None if value is None else _parse_index_or_name(value.strip())


def _parse_spectrum_columns(
    context: click.Context, option: click.Parameter, values: tuple[str, ...]
) -> dict[str, int | str] | None:
    columns = parse_pairs(context, option, values)
    return {role: _parse_index_or_name(column) for role, column in columns.items()} or None


def _compose_options(*options: Decorator) -> Decorator:
    def apply_options(command: Callable[..., Any]) -> Callable[..., Any]:
        for option in reversed(options):
            command = option(command)
        return command

    return apply_options


# Each parameter name is a keyword of Model.fit and Model.predict.
add_file_options = _compose_options(
    click.option("--wavelength-unit", help="The unit for files that specify none, such as nm."),
    click.option("--format", help="The reader plugin to use. [default: by content]"),
    click.option(
        "--hdu",
        callback=_parse_hdu,
        metavar="NUMBER|NAME",
        help="The FITS extension that holds the spectrum. [default: by content]",
    ),
    click.option(
        "--spectrum-column",
        "spectrum_columns",
        multiple=True,
        callback=_parse_spectrum_columns,
        metavar="ROLE=COLUMN",
        help="A spectrum file's column, by name or zero-based index, such as flux=OPT_FLAM. "
        "Repeatable.",
    ),
)
add_spectrum_options = _compose_options(
    click.option(
        "--radial-velocity",
        "--rv",
        callback=_parse_velocity,
        metavar="KM/S|TABLE",
        help="A velocity for all spectra (0: at rest), or a table of them. "
        "[default: each file's own, or measured]",
    ),
    click.option(
        "--medium",
        type=click.Choice(["vacuum", "air"], case_sensitive=False),
        help="The medium of the wavelengths. [default: each file's own]",
    ),
    click.option("--resolving-power", type=float, help="Wavelength over FWHM of the spectra."),
    click.option(
        "--exclude",
        multiple=True,
        callback=_parse_regions,
        metavar="LOW-HIGH",
        help="A rest-frame range to mask, in Angstrom, such as 6555-6575. Repeatable.",
    ),
    add_file_options,
)
add_prior_option = click.option(
    "--prior",
    "priors",
    multiple=True,
    callback=_parse_priors,
    metavar="LABEL=VALUE,ERROR|TABLE",
    help="A prior for all spectra, such as logg=2.4,0.05 (repeatable), or a table with "
    "columns such as logg and logg_err. An error of 0 fixes the label.",
)
add_label_table_options = _compose_options(
    click.option("--labels", required=True, metavar="TABLE", help="The table of labels."),
    click.option(
        "--column",
        "columns",
        multiple=True,
        callback=parse_pairs,
        metavar="NAME=COLUMN",
        help="The table's column for a label, or for id, file, rv or star. Repeatable.",
    ),
)
add_overwrite_option = click.option(
    "--overwrite", is_flag=True, help="Replace the output if it exists."
)
add_model_output_option = click.option(
    "--output", "-o", required=True, metavar="MODEL", help="The model file to write."
)
add_execution_options = _compose_options(
    click.option(
        "--jobs", "-j", "n_jobs", type=click.IntRange(min=1), help="Cores to use. [default: all]"
    ),
    click.option(
        "--scheduler",
        "client",
        metavar="ADDRESS",
        help="Run on the Dask cluster at this address. Its workers must have access to the files.",
    ),
    click.option(
        "--progress/--no-progress",
        default=None,
        help="Show progress bars. [default: on a terminal]",
    ),
)
