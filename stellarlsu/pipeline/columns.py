"""Every column that a result table can have: its unit, description, format and UCD."""

from collections.abc import Collection, Sequence
from itertools import combinations
from typing import NamedTuple

from stellarlsu.pipeline.label_spec import LabelSpec


class ColumnSpec(NamedTuple):
    """How a result column is presented. The UCD is from the IVOA's UCD1+ vocabulary."""

    description: str | None = None
    ucd: str | None = None
    format: str | None = None
    unit: str | None = None


# A label's unit is the model's own, so none is given here.
_LABEL_COLUMNS = {
    "teff": ColumnSpec("Effective temperature", "phys.temperature.effective", ".1f"),
    "logg": ColumnSpec("Surface gravity", "phys.gravity", ".3f"),
    "feh": ColumnSpec("Metallicity, [Fe/H]", "phys.abund.Fe", ".3f"),
}
_ERROR_DESCRIPTIONS = {
    "_err": "One-sigma error of {}",
    "_err_stat": "Part of the error of {} that is independent between stars",
    "_err_sys": "Part of the error of {} that similar stars share",
}
ERROR_SUFFIXES = tuple(_ERROR_DESCRIPTIONS)
_LEADING_COLUMNS = {
    "id": ColumnSpec("The spectrum's identifier, or its index in the input", "meta.id;meta.main"),
    "file": ColumnSpec("The file that the spectrum came from", "meta.id;meta.file"),
}
_TRAILING_COLUMNS = {
    "rv": ColumnSpec(
        "Radial velocity: as supplied unless the lines contradict it, or else measured",
        "spect.dopplerVeloc",
        ".1f",
        "km / s",
    ),
    "rv_err": ColumnSpec("One-sigma error of rv", "stat.error;spect.dopplerVeloc", ".1f", "km / s"),
    "rv_frame": ColumnSpec("The frame of the spectrum's wavelengths, and so of rv", "pos.frame"),
    "resolving_power": ColumnSpec(
        "Wavelength over the FWHM of the lines", "spect.resolution", ".0f"
    ),
    "snr": ColumnSpec(
        "Median signal-to-noise ratio per pixel of the model's grid", "stat.snr", ".1f"
    ),
    "observed_snr": ColumnSpec(
        "Median signal-to-noise ratio per pixel of the spectrum itself", "stat.snr", ".1f"
    ),
    "secondary_fraction": ColumnSpec(
        "Fraction of the light from a second source, if one is detected",
        "phot.flux;arith.ratio",
        ".2f",
    ),
    "secondary_rv": ColumnSpec(
        "Radial velocity of the second source", "spect.dopplerVeloc", ".1f", "km / s"
    ),
    "chi2": ColumnSpec("Reduced chi-squared of the best-fitting spectrum", "stat.fit.chi2", ".2f"),
    "novelty": ColumnSpec(
        "How unlike the training stars the spectrum is; flagged above 1", "stat.fit.goodness", ".2f"
    ),
    "ra": ColumnSpec("Right ascension (ICRS)", "pos.eq.ra;meta.main", ".6f", "deg"),
    "dec": ColumnSpec("Declination (ICRS)", "pos.eq.dec;meta.main", ".6f", "deg"),
    "mjd": ColumnSpec("Modified Julian date of the observation", "time.epoch", ".5f", "d"),
    "priors": ColumnSpec("The labels for which this star had a prior", "meta.note"),
    "flags": ColumnSpec("Quality bits; 0 when nothing is wrong", "meta.code.qual"),
    "reason": ColumnSpec("The test that raised each flag", "meta.note"),
}


def format_correlation_name(first: str, second: str) -> str:
    """Name the correlation of two labels' errors as Gaia's catalogues do."""
    return f"{first}_{second}_corr"


def list_result_columns(labels: Sequence[LabelSpec]) -> dict[str, ColumnSpec]:
    """Return, in a table's order, the columns that a model with these labels can give."""
    columns = dict(_LEADING_COLUMNS)
    for label in labels:
        column = _LABEL_COLUMNS.get(label.name, ColumnSpec())._replace(unit=label.unit)
        columns[label.name] = column
        for suffix, description in _ERROR_DESCRIPTIONS.items():
            columns[label.name + suffix] = ColumnSpec(
                description.format(label.name),
                f"stat.error;{column.ucd}" if column.ucd else "stat.error",
                column.format,
                label.error_unit,
            )
    for first, second in combinations((label.name for label in labels), 2):
        columns[format_correlation_name(first, second)] = ColumnSpec(
            f"Correlation between the errors of {first} and {second}", "stat.correlation", ".2f"
        )
    return columns | _TRAILING_COLUMNS


def get_reserved_names(label_names: Collection[str]) -> set[str]:
    """Return the names of all the columns but the labels' own."""
    errors = {name + suffix for name in label_names for suffix in ERROR_SUFFIXES}
    correlations = {format_correlation_name(*pair) for pair in combinations(label_names, 2)}
    return {*_LEADING_COLUMNS, *_TRAILING_COLUMNS, *errors, *correlations}
