"""Modifying and comparing stacks of simulated spectra."""

import copy

import astropy.units as u
import numpy as np
from astropy.nddata import StdDevUncertainty
from scipy.stats import binom
from specutils import Spectrum

from stellarlsu.plugins import Batch

LABELS = ("teff", "logg", "feh")
KMS = u.km / u.s
C_KMS = 299792.458
# A third of the simulator's range, which holds Hγ, Hβ and Mg b, and trains that much faster.
NARROW = ["rest_frame", {"name": "rebin", "start": 4300 * u.AA, "stop": 5300 * u.AA}, "normalize"]


def rebuild_stack(stack, rows=slice(None), *, flux=None, scale=1, axis=None, unit=u.one, **changes):
    """Return some rows of a stack, with other flux, wavelengths or constructor arguments."""
    values = stack.flux.value if flux is None else flux
    arguments = {
        "uncertainty": StdDevUncertainty((stack.uncertainty.array * scale)[rows]),
        "meta": stack.meta | {"radial_velocity": stack.meta["radial_velocity"][rows]},
    }
    values = (values * scale)[rows]
    return Spectrum(
        values * unit,
        stack.spectral_axis.value * u.AA if axis is None else axis,
        spectral_axis_index=values.ndim - 1,
        **(arguments | changes),
    )


def select_pixels(stack, pixels, **changes):
    """Return some pixels of a stack, selected by a slice or a mask."""
    sigma = StdDevUncertainty(stack.uncertainty.array[:, pixels])
    flux, axis = stack.flux.value[:, pixels], stack.spectral_axis.value[pixels] * u.AA
    return rebuild_stack(stack, **{"flux": flux, "axis": axis, "uncertainty": sigma} | changes)


def stack_to_batch(stack, **changes):
    """Return a stack as a batch, with other arguments of ``Batch.create``."""
    arguments = {
        "wavelength": stack.spectral_axis.value,
        "flux": stack.flux.value,
        "sigma": stack.uncertainty.array,
        "velocity": stack.meta["radial_velocity"].value,
        "medium": "vacuum",
    }
    return Batch.create(**arguments | changes)


def disable_imputation(model):
    """Return a copy that keeps every good pixel, and not only those of nominal quality."""
    model = copy.deepcopy(model)
    model._pipeline.preprocessor.spectrum_model.instrument_limits = None
    return model


def get_label_values(table, suffix=""):
    return np.column_stack([table[name + suffix].value for name in LABELS])


def compute_median_shift(table, original):
    """Return the median change of each label, in units of its error."""
    return np.median(
        abs(get_label_values(table) - get_label_values(original))
        / get_label_values(original, "_err"),
        axis=0,
    )


def compute_standardized_residuals(table, truth):
    """Return each estimate's absolute residual, in units of its error."""
    return abs(get_label_values(table) - get_label_values(truth)) / get_label_values(table, "_err")


def compute_fraction(table, flag):
    return np.mean(table["flags"] & flag > 0)


def assert_binomial(successes, min_probability, max_probability=None):
    """Assert that each column of a boolean array is a plausible sample at such a probability.

    The test is two-sided, and rejects a correct column once in a thousand runs.
    """
    trial_count, counts = len(successes), np.sum(successes, axis=0)
    low = binom.ppf(0.0005, trial_count, min_probability)
    high = binom.isf(0.0005, trial_count, max_probability or min_probability)
    assert np.all((low <= counts) & (counts <= high)), f"{counts} is not in [{low}, {high}]"


def assert_one_sigma_coverage(standardized_residuals):
    """Assert that about 68% lie within 1σ. The errors, fitted to few stars, are good to 5%."""
    assert np.isfinite(standardized_residuals).all()
    assert_binomial(abs(standardized_residuals) < 1, 0.63, 0.73)
