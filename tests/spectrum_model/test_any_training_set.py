"""Accuracy and error calibration of models from different training sets and recipes."""

import astropy.units as u
import numpy as np
import pytest
from astropy.table import Table
from stacks import (
    KMS,
    NARROW,
    compute_median_shift,
    compute_standardized_residuals,
    get_label_values,
    rebuild_stack,
    select_pixels,
    stack_to_batch,
)

from stellarlsu import Model
from stellarlsu.plugins import Batch, Transform
from stellarlsu.simulate import simulate_spectra

STAR_COUNT = 120
REST_FRAME, REBIN, NORMALIZE = NARROW


@pytest.fixture(scope="module")
def stars(training_stars):
    return rebuild_stack(training_stars[0], slice(STAR_COUNT)), training_stars[1][:STAR_COUNT]


@pytest.fixture(scope="module")
def held_out(test_stars):
    return rebuild_stack(test_stars[0], slice(100)), test_stars[1][:100]


def assert_accurate(table, truth, max_relative_error=0.25):
    """Assert MAE / label σ < ``max_relative_error``, and a 1σ coverage of 50% to 90%."""
    error = abs(get_label_values(table) - get_label_values(truth)).mean(axis=0)
    assert (error < max_relative_error * get_label_values(truth).std(axis=0)).all()
    assert 0.5 < np.mean(compute_standardized_residuals(table, truth) < 1) < 0.9


def resample_to_rest_frame(stack):
    """Resample each star at its own velocity."""
    axis, factors = stack.spectral_axis.value, 1 + stack.meta["radial_velocity"].value / 299792.458
    flux = [np.interp(axis * f, axis, row) for f, row in zip(factors, stack.data, strict=True)]
    return stack_to_batch(stack, flux=np.array(flux), velocity=np.nan)


def test_model_trains_on_twenty_stars(stars, held_out):
    model = Model(NARROW).fit(
        rebuild_stack(stars[0], slice(20)), stars[1][:20], names=["teff", "feh"]
    )
    table = model.predict(held_out[0])
    for name in model.labels:
        error = abs(table[name] - held_out[1][name])
        assert error.mean() < 0.5 * held_out[1][name].std()
        # Twenty residuals determine the error scale only to about 30%.
        assert 0.35 < np.mean(error < table[f"{name}_err"]) < 0.95


def test_model_trains_on_one_label(stars, held_out):
    table = Model(NARROW).fit(*stars, names=["feh"]).predict(held_out[0])
    error = abs(table["feh"] - held_out[1]["feh"])
    assert error.mean() < 0.25 * held_out[1]["feh"].std()
    assert 0.5 < np.mean(error < table["feh_err"]) < 0.9
    assert not [name for name in table.colnames if name.endswith("_corr")]


def add_abundances(stack, labels, seed):
    """Add twelve abundance labels, each of which controls three absorption lines."""
    abundances = np.random.default_rng(seed).normal(0, 0.2, (len(labels), 12))
    centers = np.random.default_rng(0).permutation(np.linspace(4400, 5250, 36)).reshape(12, 3, 1, 1)
    rest = stack.spectral_axis.value / (1 + stack.meta["radial_velocity"].value[:, None] / 3e5)
    profiles = np.exp(-0.5 * ((rest - centers) / 1.2) ** 2).sum(axis=1)
    depth = np.einsum("se,esp->sp", 0.2 * 10**abundances, profiles)
    table = labels.copy()
    table.add_columns(list(abundances.T), names=[f"x{i}_fe" for i in range(12)])
    return rebuild_stack(stack, scale=np.exp(-depth)), table


def test_model_trains_on_fifteen_labels(training_stars, held_out):
    spectra, labels = add_abundances(
        rebuild_stack(training_stars[0], slice(200)), training_stars[1][:200], 1
    )
    model = Model(NARROW).fit(spectra, labels, names=labels.colnames)
    spectra, truth = add_abundances(*held_out, 2)
    table = model.predict(spectra)
    assert_accurate(table, truth, 0.4)
    estimates, errors, expected = (
        np.array([source[name + suffix] for name in truth.colnames[3:]])
        for source, suffix in ((table, ""), (table, "_err"), (truth, ""))
    )
    assert abs(estimates - expected).mean() < 0.05
    assert 0.55 < np.mean(abs(estimates - expected) < errors) < 0.85
    assert sum(name.endswith("_corr") for name in table.colnames) == 15 * 14 // 2


def test_model_trains_when_every_star_lacks_a_label(stars, held_out):
    missing = np.arange(STAR_COUNT)[:, None] % 3 == np.arange(3)
    labels = Table(np.where(missing, np.nan, get_label_values(stars[1])), names=stars[1].colnames)
    assert_accurate(Model(NARROW).fit(stars[0], labels).predict(held_out[0]), held_out[1], 0.3)


def test_model_trains_on_segmented_stars(stars, held_out):
    axis = stars[0].spectral_axis.value
    blue, red = (
        stack_to_batch(rebuild_stack(select_pixels(stars[0], pixels), scale=scale))
        for pixels, scale in ((axis < 4850, 1), (axis > 4780, 30))
    )
    segments = [
        arm[i : i + 1].replace(info={"id": [f"s{i}"], "piece": [index]})
        for i in range(STAR_COUNT)
        for index, arm in enumerate((blue, red))
    ]
    labels = stars[1].copy()
    labels["id"] = [f"s{i}" for i in range(STAR_COUNT)]
    model = Model(NARROW).fit(segments, labels)
    assert (model.summary["stars"], model.summary["repeats"]) == (STAR_COUNT, 0)
    assert_accurate(model.predict(held_out[0]), held_out[1])


def test_model_trains_on_linear_grid(stars, held_out):
    grid = np.arange(4300, 5300, 1.1) * u.AA
    model = Model([REST_FRAME, {"name": "rebin", "grid": grid}, NORMALIZE]).fit(*stars)
    np.testing.assert_allclose(np.diff(model.wavelength.value), 1.1)
    table = model.predict(stack_to_batch(held_out[0], velocity=np.nan))
    assert_accurate(table, held_out[1])
    assert np.median(abs(table["rv"] - held_out[0].meta["radial_velocity"])) < 4 * KMS


def test_recipe_without_rest_frame_ignores_velocity(stars, held_out):
    model = Model([REBIN, NORMALIZE]).fit(resample_to_rest_frame(stars[0]), stars[1])
    spectra = resample_to_rest_frame(held_out[0])
    table = model.predict(spectra)
    assert_accurate(table, held_out[1])
    assert np.isnan(table["rv"]).all()
    assert np.array_equal(
        get_label_values(model.predict(spectra, radial_velocity=300 * KMS)), get_label_values(table)
    )


def test_fit_removes_continuum_without_normalize(stars, held_out):
    model = Model([REST_FRAME, REBIN]).fit(*stars)
    table = model.predict(held_out[0])
    assert_accurate(table, held_out[1])
    tilt = 1e-15 * held_out[0].spectral_axis.value ** 2
    assert (
        compute_median_shift(model.predict(rebuild_stack(held_out[0], scale=tilt)), table).max()
        < 0.2
    )


class Spy(Transform):
    """An identity transform that records its last input batch under ``key``."""

    last_batches: dict = {}  # noqa: RUF012 (shared by the copies that a model makes)

    def __init__(self, key):
        self.key = key

    def apply(self, batch):
        self.last_batches[self.key] = batch
        return batch


def test_plugins_receive_observed_pixels_before_rest_frame_and_restored_ones_after(stars, held_out):
    model = Model([Spy("before"), REST_FRAME, REBIN, Spy("after"), NORMALIZE]).fit(*stars)
    assert_accurate(model.predict(held_out[0]), held_out[1])
    stack = rebuild_stack(held_out[0], slice(1))
    flux = stack.data.copy()
    flux[:, 1000] *= 5
    model.predict(stack_to_batch(stack, flux=flux))
    before, after = Spy.last_batches["before"], Spy.last_batches["after"]
    np.testing.assert_allclose(before.wavelength[0], stack.spectral_axis.value)
    np.testing.assert_allclose(before.flux, flux)
    np.testing.assert_allclose(after.wavelength[0], model.wavelength.value)
    assert after.flux.max() < 1.5 * np.median(after.flux)


class BatchRecreator(Transform):
    """An identity transform that constructs a new batch, as a third-party plugin may."""

    def apply(self, batch):
        return Batch.create(
            batch.wavelength, batch.flux, sigma=batch.sigma, mask=batch.mask, info=batch.info
        )


def test_transform_after_rebin_may_create_a_new_batch(stars, held_out):
    model = Model([REST_FRAME, REBIN, BatchRecreator(), NORMALIZE]).fit(*stars)
    table = model.predict(held_out[0])
    assert_accurate(table, held_out[1])
    assert np.median(abs(table["rv"] - held_out[0].meta["radial_velocity"])) < 4 * KMS


def test_noise_free_grid_model_predicts_noisy_stars(held_out):
    noise_free, labels = simulate_spectra(STAR_COUNT, snr=1e5)
    model = Model(NARROW).fit(rebuild_stack(noise_free, uncertainty=None), labels)
    assert_accurate(model.predict(held_out[0]), held_out[1])
    grid, truth = simulate_spectra(50, snr=1e5, seed=1)
    reddening = 10 ** (-2046 / grid.spectral_axis.value)
    table = model.predict(rebuild_stack(grid, scale=reddening, uncertainty=None))
    assert_accurate(table, truth, 0.1)
    assert np.mean(table["flags"] == 0) > 0.75
