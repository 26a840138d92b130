"""Second sources that are injected into simulated spectra, and the algebra of their score test."""

import copy
from copy import replace
from typing import NamedTuple

import astropy.units as u
import numpy as np
import pytest
from scipy.ndimage import gaussian_filter1d
from specutils import Spectrum
from stacks import (
    C_KMS,
    NARROW,
    assert_binomial,
    compute_standardized_residuals,
    get_label_values,
    rebuild_stack,
    stack_to_batch,
)

from stellarlsu import Flag, Model
from stellarlsu.core.rechunk import concatenate
from stellarlsu.simulate import simulate_spectra
from stellarlsu.spectrum_model.secondary_equations import build_amplitude_equations
from stellarlsu.spectrum_model.solver import Solver

PAIR_COUNT = 16
SNR = 80
PIXEL_KMS = C_KMS * np.log(10) * 1e-4


class Pairs(NamedTuple):
    """Simulated stars with second sources, and the truth about them."""

    arguments: dict
    noise_free: np.ndarray
    labels: object
    velocity: np.ndarray
    secondary_velocity: np.ndarray
    fraction: np.ndarray


@pytest.fixture(scope="module")
def noise_free_stars():
    return simulate_spectra(400, snr=1e6, seed=5)


def inject_sources(stars, fraction, offset_kms, slope=0):
    """Add to each of some stars the dwarf that is most like the Sun, times wavelength**slope."""
    stack, labels = stars
    values, velocity = get_label_values(labels), stack.meta["radial_velocity"].value
    source = np.linalg.norm((values - [5772, 4.44, 0]) / [300, 0.4, 0.3], axis=1).argmin()
    rows = np.flatnonzero((values[:, 0] > 6200) & (values[:, 2] > -1))[:PAIR_COUNT]
    # A whole number of pixels leaves the widths of the lines as they are.
    lags = np.rint((velocity[rows] + offset_kms - velocity[source]) / PIXEL_KMS).astype(int)
    wavelength = stack.spectral_axis.value
    pixels = np.arange(len(wavelength)) - lags[:, None]
    light = stack.data[source].take(pixels, mode="clip") * wavelength**slope
    light *= fraction / light.mean(axis=1, keepdims=True)
    flux = (1 - fraction) * stack.data[rows] + light
    sigma = np.sqrt(flux) / SNR
    noisy = np.random.default_rng(0).normal(flux, sigma)
    return Pairs(
        {"flux": noisy, "sigma": sigma, "velocity": np.nan},
        flux,
        labels[rows],
        velocity[rows],
        velocity[source] + lags * PIXEL_KMS,
        (gaussian_filter1d(light, 100) / gaussian_filter1d(flux, 100)).mean(axis=1),
    )


def disable_search(model):
    model = copy.deepcopy(model)
    preprocessor = model._pipeline.preprocessor
    preprocessor.spectrum_model = preprocessor.spectrum_model.without_secondary_search()
    return model


def assert_sources_recovered(table, pairs, fraction_tolerance=0.03):
    is_detected = table["flags"] & Flag.COMPOSITE > 0
    assert is_detected.mean() > 0.8
    for column, expected, tolerance in (
        ("secondary_fraction", pairs.fraction, fraction_tolerance),
        ("secondary_rv", pairs.secondary_velocity, 15),
        ("rv", pairs.velocity, 6),
    ):
        assert np.median(abs(table[column].value - expected)[is_detected]) < tolerance


@pytest.mark.parametrize(
    ("fraction", "offset_kms", "slope"),
    [(0.35, 150, 0), (0.15, -400, 0), (0.4, 500, 0), (0.25, 0, -2)],
    ids=["blended", "faint", "bright", "moonlight"],
)
def test_injected_source_is_recovered(default_model, noise_free_stars, fraction, offset_kms, slope):
    pairs = inject_sources(noise_free_stars, fraction, offset_kms, slope)
    batch = stack_to_batch(noise_free_stars[0], **pairs.arguments)
    table, single = default_model.predict(batch), disable_search(default_model).predict(batch)
    # At one velocity, a brighter source of a more similar type fits nearly as well.
    assert_sources_recovered(table, pairs, 0.03 if offset_kms else 0.07)
    assert np.isnan(single["secondary_fraction"]).all()
    error, single_error = (
        np.median(abs(each["teff"] - pairs.labels["teff"])) for each in (table, single)
    )
    assert error < single_error / 2
    assert np.mean(compute_standardized_residuals(table, pairs.labels) < 3) > 0.9
    row = table[np.isfinite(table["secondary_fraction"])][0]
    assert f"A second source has {row['secondary_fraction']:.0%} of the light" in row["reason"]


def test_single_stars_are_not_composite(default_model, test_stars):
    table = default_model.predict(test_stars[0])
    is_flagged = table["flags"] & Flag.COMPOSITE > 0
    assert_binomial(is_flagged, 0, 0.003)
    np.testing.assert_array_equal(np.isfinite(table["secondary_rv"]), is_flagged)
    single = disable_search(default_model).predict(test_stars[0])
    ratio = get_label_values(table, "_err") / get_label_values(single, "_err")
    assert (np.quantile(ratio, 0.8, axis=0) < 1.05).all()


def test_errors_cover_a_source_that_is_too_faint_to_report(default_model, noise_free_stars):
    pairs = inject_sources(noise_free_stars, 0.08, 0, -2)
    batch = stack_to_batch(noise_free_stars[0], **pairs.arguments)
    table, single = default_model.predict(batch), disable_search(default_model).predict(batch)
    assert np.mean(table["flags"] & Flag.COMPOSITE > 0) < 0.2
    assert np.median(abs(table["teff"] - single["teff"]) / single["teff_err"]) < 0.1
    residual, single_residual = (
        np.median(compute_standardized_residuals(each, pairs.labels).max(axis=1))
        for each in (table, single)
    )
    assert residual < 2 < single_residual


def test_supplied_velocity_does_not_move_the_source(default_model, noise_free_stars):
    pairs = inject_sources(noise_free_stars, 0.25, 350)
    arguments = pairs.arguments | {"velocity": pairs.velocity + 20}
    table = default_model.predict(stack_to_batch(noise_free_stars[0], **arguments))
    np.testing.assert_allclose(table["rv"].value, pairs.velocity + 20)
    assert abs(np.nanmedian(table["secondary_rv"].value - pairs.secondary_velocity)) < 8


def test_segments_share_one_source(default_model, noise_free_stars):
    pairs, stack = inject_sources(noise_free_stars, 0.3, 300), noise_free_stars[0]
    is_blue = np.tile(stack.spectral_axis.value < 5000, (PAIR_COUNT, 1))
    arms = [
        stack_to_batch(stack, **pairs.arguments, mask=mask).with_info(piece=[index] * PAIR_COUNT)
        for index, mask in enumerate((~is_blue, is_blue))
    ]
    order = np.arange(2 * PAIR_COUNT).reshape(2, -1).T.ravel()
    assert_sources_recovered(default_model.predict(concatenate(arms)[order]), pairs)


def test_best_fit_is_the_sum_of_both_sources(default_model, noise_free_stars):
    pairs = inject_sources(noise_free_stars, 0.3, 400)
    axis = noise_free_stars[0].spectral_axis
    spectra = Spectrum(pairs.arguments["flux"] * u.one, axis, spectral_axis_index=1)
    error, single_error = (
        np.nanmean(abs(model.best_fit(spectra, medium="vacuum").flux.value - pairs.noise_free))
        for model in (default_model, disable_search(default_model))
    )
    assert error < min(single_error / 2, 0.5 / SNR)


def test_model_with_other_labels_finds_a_source(training_stars, noise_free_stars):
    names, labels = ["x", "y", "z"], training_stars[1][:200]
    labels = dict(zip(names, get_label_values(labels).T, strict=True))
    model = Model(NARROW).fit(rebuild_stack(training_stars[0], slice(200)), labels, names=names)
    pairs = inject_sources(noise_free_stars, 0.3, -300)
    table = model.predict(stack_to_batch(noise_free_stars[0], **pairs.arguments))
    assert_sources_recovered(table, pairs)


def test_score_test_predicts_the_solver(default_model, noise_free_stars):
    """Adding θ D to the model lowers U by V θ and moves the labels, once the solver converges."""
    pairs = inject_sources(noise_free_stars, 1e-9, 0)
    model = copy.deepcopy(default_model._pipeline.preprocessor.spectrum_model)
    strict = model.settings.solver._replace(label_tolerance=2e-3, decrement_tolerance=1e-5)
    model.settings = replace(model.settings, solver=strict)
    solver = Solver(
        model, stack_to_batch(noise_free_stars[0], **pairs.arguments).replace(white=True)
    )
    fit, stars, amplitude = solver.solve(), np.arange(PAIR_COUNT), 0.005
    source = np.roll(model.layout.pad(model.synthesize(np.array([[3.7, 4.4, 0.0]]))), 1)
    spectra = source - fit.rest_flux
    before, labels = build_amplitude_equations(fit, stars, spectra[:, None]), fit.labels.copy()
    fit.secondary.flux[:], fit.secondary.fraction[:] = amplitude * spectra, amplitude
    solver.refit(stars)
    fall = before.gradient[:, 0] - np.vecdot(spectra, fit.flux_gradient)
    assert np.median(fall / (amplitude * before.hessian[:, 0, 0])) == pytest.approx(1, abs=0.2)
    ratio = (fit.labels - labels) / (amplitude * before.label_response[..., 0])
    np.testing.assert_allclose(np.median(ratio, axis=0), 1, atol=0.2)
