"""The comparison of the labels that a star's segments and wavelength regions give."""

import re

import numpy as np
import pytest
from stacks import C_KMS, compute_fraction, get_label_values, rebuild_stack, select_pixels

from stellarlsu import Flag
from stellarlsu.simulate import simulate_spectra

STACK, TRUTH = simulate_spectra(40, snr=80, seed=12)
AXIS = STACK.spectral_axis.value
# Each star of the cooler half is paired with one of the warmer half.
COOL, WARM = np.argsort(TRUTH["teff"].value).reshape(2, -1)


def predict_pairs(model, first, second):
    spectra = [spectrum for pair in zip(first, second, strict=True) for spectrum in pair]
    return model.predict(spectra, combine=[str(row // 2) for row in range(len(spectra))])


def test_exposures_of_two_stars_are_inconsistent(default_model):
    table = predict_pairs(default_model, rebuild_stack(STACK, COOL), rebuild_stack(STACK, WARM))
    assert compute_fraction(table, Flag.INCONSISTENT) == 1
    half_difference = (TRUTH["teff"][WARM] - TRUTH["teff"][COOL]).value / 2
    assert 0.5 < np.median(table["teff_err"].value / half_difference) < 2


def test_exposures_of_one_star_are_consistent(default_model):
    repeated = simulate_spectra(40, snr=25, seed=12)[0]
    table = predict_pairs(default_model, STACK, repeated)
    assert compute_fraction(table, Flag.INCONSISTENT) == 0
    errors = get_label_values(default_model.predict(STACK), "_err")
    assert np.median(get_label_values(table, "_err") / errors) == pytest.approx(1, abs=0.25)


def test_arms_of_two_stars_are_inconsistent(default_model):
    blue = select_pixels(rebuild_stack(STACK, COOL), AXIS < 4700)
    red = select_pixels(rebuild_stack(STACK, WARM), AXIS > 4700)
    table = predict_pairs(default_model, blue, red)
    assert compute_fraction(table, Flag.INCONSISTENT) >= 0.9
    pattern = r"from (\d+) to (\d+) Angstrom differ [a-z ]* by ([\d.]+) sigma \(limit ([\d.]+)\)"
    match = re.search(pattern, " ".join(table["reason"]))
    low, high, deviation, limit = map(float, match.groups())
    assert deviation > limit
    assert min(abs(low - 4700), abs(high - 4700)) < 10


def test_regions_of_one_spectrum_are_compared(default_model):
    """The red part of each spectrum is another star's, at the same velocity and flux level."""
    velocity = STACK.meta["radial_velocity"].to_value("km/s")
    flux, is_near = STACK.flux.value[COOL], abs(AXIS - 4600) < 50
    for row, (cool, warm) in enumerate(zip(COOL, WARM, strict=True)):
        shift = 1 + (velocity[cool] - velocity[warm]) / C_KMS
        other = np.interp(AXIS, AXIS * shift, STACK.flux.value[warm])
        other *= np.median(flux[row, is_near]) / np.median(other[is_near])
        flux[row, AXIS > 4600] = other[AXIS > 4600]
    table = default_model.predict(rebuild_stack(rebuild_stack(STACK, COOL), flux=flux))
    assert compute_fraction(table, Flag.INCONSISTENT) >= 0.7
    assert compute_fraction(default_model.predict(STACK), Flag.INCONSISTENT) == 0
