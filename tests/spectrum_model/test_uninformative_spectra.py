"""An uninformative spectrum gets large errors, a flag, or no estimate and the correct reason."""

import re

import numpy as np
import pytest
from stacks import (
    assert_binomial,
    compute_standardized_residuals,
    get_label_values,
    rebuild_stack,
    stack_to_batch,
)

from stellarlsu import Flag
from stellarlsu.plugins import Batch

GRID = np.geomspace(3900, 6700, 2000)
NOISE, ONES = np.random.default_rng(0).normal(size=2000), np.ones(2000)

# Wavelength, flux, mask, and a pattern for the reason if there is no estimate.
CASES = {
    "noise about one": (GRID, 1 + 0.3 * NOISE, None, "lines"),
    "noise about zero": (GRID, NOISE, None, "not significantly positive"),
    "constant": (GRID, ONES, None, "lines"),
    "ramp": (GRID, GRID, None, "lines"),
    "zero": (GRID, 0 * ONES, None, "not significantly positive|usable"),
    "negative": (GRID, -1 + 0.02 * NOISE, None, "not significantly positive"),
    "one spike": (GRID, 1.0 * (np.arange(2000) == 700), None, "not significantly positive|usable"),
    "not a number": (GRID, np.nan * ONES, None, "usable"),
    "all masked": (GRID, 1 + 0.02 * NOISE, ONES, "usable"),
    "one good pixel": (GRID, 1 + 0.02 * NOISE, np.arange(2000) != 700, "usable"),
    "two pixels": ([5000, 5001], [1.0, 1.1], None, "usable"),
    "two distant pixels": ([4000, 6000], [1.0, 1.1], None, "lines|usable|pixels"),
    "thirty pixels": (GRID[900:930], 1 + 0.3 * NOISE[:30], None, "lines|usable"),
    "infrared": (4 * GRID, 1 + 0.02 * NOISE, None, "misses the model's range.*15600 to 26800"),
    "nanometers": (GRID / 10, 1 + 0.02 * NOISE, None, "misses the model's range.*390 to 670"),
    "marginal overlap": (GRID * 1.737, 1 + 0.02 * NOISE, None, "misses the model's range|lines"),
    "telluric band": (np.linspace(6278, 6298, 2000), 1 + 0.02 * NOISE, None, "telluric"),
    "extreme dynamic range": (GRID, 10 ** (12 * NOISE), None, "."),
}


@pytest.mark.parametrize("has_sigma", [True, False], ids=["errors", "no errors"])
@pytest.mark.parametrize("velocity", [0, np.nan], ids=["at rest", "unknown velocity"])
@pytest.mark.parametrize("name", CASES)
def test_uninformative_spectrum_has_large_errors_or_is_flagged(
    default_model, test_stars, name, velocity, has_sigma
):
    wavelength, flux, mask, reason = CASES[name]
    sigma = np.full(len(flux), 0.3) if has_sigma else None
    batch = Batch.create(
        wavelength, flux, sigma=sigma, mask=mask, velocity=velocity, medium="vacuum"
    )
    table = default_model.predict([batch, stack_to_batch(rebuild_stack(test_stars[0], slice(1)))])
    row = table[0]
    if row["flags"] & Flag.NO_ESTIMATE:
        assert np.isnan(get_label_values(row)).all()
        assert re.search(reason, row["reason"]), row["reason"]
    else:
        has_large_error = get_label_values(row, "_err") > 0.5 * get_label_values(test_stars[1]).std(
            axis=0
        )
        assert np.isfinite(get_label_values(row) + get_label_values(row, "_err")).all()
        assert has_large_error.all() or (row["flags"] and row["reason"]), row
    assert not table["flags"][1] & Flag.NO_ESTIMATE


@pytest.mark.parametrize("snr", [0.3, 1, 3])
def test_low_snr_stars_are_flagged_and_have_calibrated_errors(default_model, test_stars, snr):
    stack, truth = rebuild_stack(test_stars[0], slice(100)), test_stars[1][:100]
    flux = np.random.default_rng(0).normal(stack.data, 1 / snr)
    table = default_model.predict(
        stack_to_batch(stack, flux=flux, sigma=np.full(flux.shape, 1 / snr))
    )
    has_estimate = table["flags"] & Flag.NO_ESTIMATE == 0
    residuals = compute_standardized_residuals(table, truth)[has_estimate]
    assert has_estimate.mean() > 0.5
    assert (table["flags"][has_estimate] & Flag.LOW_SNR).all()
    assert np.mean(residuals < 1) > 0.5
    assert_binomial(residuals.ravel() < 1, 0.63, 0.8)
    assert np.mean(residuals > 3) < 0.05
