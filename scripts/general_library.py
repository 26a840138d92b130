"""The training of the ``general`` model: three real libraries, and a grid beyond them."""

import os
from pathlib import Path

import astropy.units as u
import numpy as np
from astropy.nddata import InverseVariance
from astropy.table import Table, vstack
from reference_labels import CATALOGS, fit_corrections, fit_systematic_errors
from specutils import Spectrum

from stellarlsu import Model

LABELS = ("teff", "logg", "feh")
# The libraries' lines have a constant FWHM in Å. These are their resolving powers at 4500 Å.
MILES_RESOLVING_POWER, INDOUS_RESOLVING_POWER = 4500 / 2.5, 4500 / 1.3
# That of the SDSS stacks and of the grid, and the highest that pixels of 69 km/s sample adequately.
GENERAL_RESOLVING_POWER = 2000
GRID_SOURCE = "Kurucz"
# The scatter of each library's labels about the references, in dex.
INDOUS_ERRORS, MILES_ERRORS = np.array([0.004, 0.08, 0.045]), np.array([0.007, 0.2, 0.09])
# A stack has the mean Teff and log g of its type, and the center of a bin 0.5 dex wide.
STACK_ERRORS = np.array([0.008, 0.08, 0.12])
# A bin's stars lie nearer the disk's mean [Fe/H] than its center does. The factor is for a
# Gaussian population of σ = 0.3 dex, sorted into the bins with an error of 0.15.
DISK_FEH, STACK_FEH_SHRINKAGE = -0.1, 0.7
# No reference reaches the hot stars. Their labels are taken to be this many times less certain.
HOT_TEFF_RANGE, HOT_ERROR_FACTOR = (7000, 9000), 2
# The other catalogs are compilations, whose errors vary too much to calibrate any.
HOMOGENEOUS_CATALOGS = ("benchmark", "interferometric", "irfm", "mann", "brewer", "sweetcat")
# The benchmark scale itself is uncertain by this much.
MIN_SYSTEMATIC_ERRORS = np.array([0.002, 0.03, 0.025])
MAX_M_DWARF_TEFF, MIN_DWARF_LOGG = 4100, 3.5


def load_stars(name):
    """Read a data set."""
    with np.load(Path(os.environ["STELLARLSU_DATA"]) / f"{name}.npz") as archive:
        return dict(archive)


def select_stars(data, rows):
    """Return some stars of a data set."""
    return {key: values if key == "wavelength" else values[rows] for key, values in data.items()}


def build_stack(stars, medium, resolving_power):
    """Return a data set's spectra. Libraries are at rest."""
    velocity = stars.get("rv", 0) * u.km / u.s
    return Spectrum(
        stars["flux"] << u.one,
        stars["wavelength"] * u.AA,
        spectral_axis_index=1,
        uncertainty=InverseVariance(stars["ivar"]) if "ivar" in stars else None,
        mask=stars["mask"] != 0 if "mask" in stars else None,
        meta={"medium": medium, "resolving_power": resolving_power, "radial_velocity": velocity},
    )


def stack_columns(stars, template="{}"):
    """Return the columns that ``template`` names for the labels, with NaN for a missing one."""
    columns, missing = dict(stars), np.full(len(stars["teff"]), np.nan)
    return np.column_stack([np.asarray(columns.get(template.format(x), missing)) for x in LABELS])


def get_labels(stars, template="{}"):
    """Return log10 Teff, log g and [Fe/H], shape (n_stars, 3)."""
    values = stack_columns(stars, template)
    return np.column_stack([np.log10(values[:, 0]), values[:, 1:]])


def get_unit_factors(labels):
    """Return the factors that turn the errors of ``labels`` from dex into K, dex and dex."""
    return np.column_stack([np.log(10) * 10 ** labels[:, 0], np.ones((len(labels), 2))])


def get_hot_factor(labels):
    """Return the factor on each star's label errors, shape (n_stars, 1)."""
    return np.interp(10 ** labels[:, :1], HOT_TEFF_RANGE, [1, HOT_ERROR_FACTOR])


def load_library(name):
    """Return Indo-US or MILES, with each star's name and labels from the literature table."""
    stars = load_stars(name)
    table = Table.read(Path(os.environ["STELLARLSU_DATA"]) / "literature.csv")
    keys = stars["star"] if name == "indous" else stars["id"].astype(int)
    column = table["indous_star" if name == "indous" else "miles_id"].tolist()
    table = table[[column.index(key) for key in keys.tolist()]]
    names = (name for name in table.colnames if name.startswith(tuple(CATALOGS)))
    references = {name: table[name].astype(float).filled(np.nan).data for name in names}
    return stars | references | {"star": np.asarray(table["star"])}


def set_columns(table, template, values):
    """Set a column for each label."""
    for name, column in zip(LABELS, values.T, strict=True):
        table[template.format(name)] = column


def build_label_table(source, names, labels, errors):
    """Return a source's table, from labels and errors in dex."""
    table = Table({"star": names, "source": np.full(len(names), source)})
    set_columns(table, "{}", np.column_stack([10 ** labels[:, 0], labels[:, 1:]]))
    set_columns(table, "{}_err", errors * get_unit_factors(labels))
    return table


def correct_labels(stars, errors):
    """Return a library's labels, their errors, and their corrections to the references' scale."""
    labels = get_labels(stars)
    references = {name: get_labels(stars, name + "_{}") for name in CATALOGS}
    # Both libraries call all M dwarfs metal-poor, by up to 1 dex.
    is_m_dwarf = (stars["teff"] < MAX_M_DWARF_TEFF) & (stars["logg"] > MIN_DWARF_LOGG)
    labels[is_m_dwarf, 2] = references["mann"][is_m_dwarf, 2]
    errors = errors * get_hot_factor(labels)
    return labels, errors, fit_corrections(labels, errors, references)


def select_grid(grid):
    """Keep every other model of the very metal-poor stars that exist: giants to the blue."""
    teff, logg, feh = stack_columns(grid).T
    min_logg = np.interp(teff, [4500, 5000, 6000, 7000, 9750], [1, 1.5, 2, 2.5, 3])
    max_logg = np.interp(teff, [4500, 4750, 5250, 5500], [1.5, 2.5, 3.5, 5])
    is_dwarf = (logg >= 4.5) & (teff >= 4750)
    is_possible = (logg >= min_logg) & ((logg <= max_logg) | is_dwarf) & (teff >= 4250)
    is_even = np.rint(teff / 250 + 2 * logg + 2 * feh) % 2 == 0
    return select_stars(grid, is_possible & is_even & (feh <= -2) & ~grid["test"])


def build_training_set(held_out):
    """Return the Indo-US training stars, and the spectra and label table of all the sources."""
    indous, miles = load_library("indous"), load_library("miles")
    excluded = [*indous["star"][indous["test"]], *miles["star"][miles["test"]], *held_out]
    indous, miles = (
        select_stars(stars, ~np.isin(stars["star"], excluded) & np.isfinite(stars["teff"]))
        for stars in (indous, miles)
    )
    # Indo-US's labels are homogeneous, and lose only their trend. MILES' are from many studies.
    labels, errors, corrections = correct_labels(indous, INDOUS_ERRORS)
    tables = [build_label_table("Indo-US", indous["star"], labels + corrections.trend, errors)]
    labels, errors, corrections = correct_labels(miles, MILES_ERRORS)
    tables.append(build_label_table("MILES", miles["star"], labels + corrections.total, errors))
    spectra = [
        build_stack(indous, "air", INDOUS_RESOLVING_POWER),
        build_stack(miles, "air", MILES_RESOLVING_POWER),
    ]
    stacks = load_stars("sdss_m_stacks")
    stacks["feh"] = DISK_FEH + STACK_FEH_SHRINKAGE * (stacks["feh"] - DISK_FEH)
    for source, stars, errors in (
        ("SDSS stacks", stacks, STACK_ERRORS),
        (GRID_SOURCE, select_grid(load_stars("kurucz")), INDOUS_ERRORS),
    ):
        names = [f"{source} {row}" for row in range(len(stars["flux"]))]
        spectra.append(build_stack(stars, "vacuum", GENERAL_RESOLVING_POWER))
        tables.append(build_label_table(source, names, get_labels(stars), errors))
    return indous, spectra, vstack(tables)


def measure_systematic_errors(model, stars, table):
    """Return the error of each row's label scale, in dex, from the model's reference stars."""
    references = np.array([get_labels(stars, name + "_{}") for name in HOMOGENEOUS_CATALOGS])
    result = model.predict(build_stack(stars, "air", INDOUS_RESOLVING_POWER))
    estimates, labels = get_labels(result), get_labels(table)
    factors = get_unit_factors(estimates)
    # A catalog's typical error stands in where it gives none for the star.
    reference_errors = [
        np.where(np.isnan(stated), CATALOGS[name].error, stated)
        for name in HOMOGENEOUS_CATALOGS
        for stated in [stack_columns(stars, name + "_{}_err") / factors]
    ]
    errors = fit_systematic_errors(
        labels,
        np.tile(estimates, (len(references), 1)),
        np.vstack(estimates - references),
        np.vstack(np.hypot(stack_columns(result, "{}_err") / factors, reference_errors)),
    )
    errors = np.maximum(errors, MIN_SYSTEMATIC_ERRORS) * get_hot_factor(labels)
    is_m_dwarf = (table["teff"] < MAX_M_DWARF_TEFF) & (table["logg"] > MIN_DWARF_LOGG)
    errors[is_m_dwarf] = STACK_ERRORS
    # Training measures a grid's error where it overlaps the real stars.
    errors[table["source"] == GRID_SOURCE] = np.nan
    return errors


def train_general(resamples=0, held_out=()):
    """Train without the test stars, or the stars in ``held_out``.

    A first model gives the systematic errors, which the second takes from its label table.
    """
    steps = {
        "match_resolution": {
            "name": "match_resolution",
            "resolving_power": GENERAL_RESOLVING_POWER,
        },
        "rebin": {"name": "rebin", "start": 3468 * u.AA, "stop": 9468 * u.AA},
    }
    indous, spectra, table = build_training_set(held_out)
    model = Model().with_transforms(replace=steps).fit(spectra, table, synthetic=GRID_SOURCE)
    errors = measure_systematic_errors(model, indous, table)
    set_columns(table, "{}_err_sys", errors * get_unit_factors(get_labels(table)))
    model = Model(model.transforms, resamples=resamples)
    return model.fit(spectra, table, synthetic=GRID_SOURCE)
