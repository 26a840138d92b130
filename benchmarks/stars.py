"""The benchmarks' data sets, from the directory that STELLARLSU_DATA names.

A data set is a dict of one ``wavelength`` axis and arrays with one row per star.
"""

import os
import runpy
from functools import cache
from pathlib import Path

import astropy.units as u
import numpy as np
from astropy.nddata import InverseVariance
from specutils import Spectrum

from stellarlsu.numerics.splits import shuffle_groups

LABELS = ("teff", "logg", "feh")
AIR_DATA_SETS = ("miles", "indous")
# Model.paper() selects 68 features, on 60% of its training stars.
QUICK_TRAINING_STAR_COUNT, QUICK_TEST_STAR_COUNT = 120, 8


def get_data_directory():
    if not (directory := os.environ.get("STELLARLSU_DATA")):
        raise SystemExit("Set STELLARLSU_DATA to the directory of real spectra.")
    return Path(directory).resolve()


def load_stars(name):
    with np.load(get_data_directory() / f"{name}.npz") as archive:
        return dict(archive)


@cache
def load_reference_script(name):
    """Return the globals of baselines.py or setups.py, which lie beside the data directory."""
    return runpy.run_path(str(get_data_directory().parent / f"{name}.py"))


def select_stars(stars, rows):
    return {key: value if key == "wavelength" else value[rows] for key, value in stars.items()}


def subsample_stars(stars, quick, count=QUICK_TEST_STAR_COUNT):
    """Return about ``count`` evenly spaced stars if ``quick``, and otherwise all of them."""
    step = max(len(stars["flux"]) // count, 1) if quick else 1
    return select_stars(stars, slice(None, None, step))


def iter_splits(name, fold_count=0, quick=False):
    """Yield (training, evaluation) stars from 4000 to 9750 K.

    The evaluation stars are the test stars or, with ``fold_count``, each fold of the training set.
    """
    train, test = load_reference_script("baselines")["load"](name)
    if not fold_count:
        yield subsample_stars(train, quick, QUICK_TRAINING_STAR_COUNT), subsample_stars(test, quick)
        return
    rank = shuffle_groups(len(train["flux"]), train.get("star"), np.random.default_rng(0))
    for fold in range(fold_count):
        in_fold = rank % fold_count == fold
        yield (
            subsample_stars(select_stars(train, ~in_fold), quick, QUICK_TRAINING_STAR_COUNT),
            subsample_stars(select_stars(train, in_fold), quick),
        )


def build_stack(stars, name=None, with_velocities=False):
    """Return a Spectrum. It declares its medium only if the data set's ``name`` is given."""
    meta = {"medium": "air" if name in AIR_DATA_SETS else "vacuum"} if name else {}
    if with_velocities:
        meta["radial_velocity"] = stars.get("rv", 0) * u.km / u.s
    return Spectrum(
        stars["flux"] << u.one,
        stars["wavelength"] * u.AA,
        spectral_axis_index=stars["flux"].ndim - 1,
        uncertainty=InverseVariance(stars["ivar"], copy=False) if "ivar" in stars else None,
        mask=stars["mask"] != 0 if "mask" in stars else None,
        meta=meta,
    )


def get_label_table(stars):
    return {key: stars[key] for key in (*LABELS, "star") if key in stars}


def train_model(model, stars, name, **keywords):
    """Fit ``model`` to the stars, given their velocities."""
    stack = build_stack(stars, name, with_velocities=True)
    table, synthetic = get_label_table(stars), name.startswith("kurucz")
    return model.fit(stack, table, synthetic=synthetic, progress=False, **keywords)


def get_label_array(table, suffix=""):
    """Return the labels, or with ``suffix="_err"`` their errors, shape (n_stars, 3)."""
    return np.column_stack([np.asarray(table[label + suffix], float) for label in LABELS])
