"""The variance model, its fitter, and the statistical and systematic parts of the errors."""

from typing import NamedTuple

import astropy.units as u
import numpy as np
import pytest
from scipy import optimize, stats
from stacks import LABELS, get_label_values, rebuild_stack

from stellarlsu import Model
from stellarlsu.cli.terminal import format_results
from stellarlsu.pipeline.regions import Regions
from stellarlsu.simulate import simulate_spectra
from stellarlsu.training import variance
from stellarlsu.training.variance import TermPrior, fit_scale_errors, fit_variance_model

REGIONS = Regions(np.array([[-1.0], [1.0]]), 0.7)
HALF_WIDTH = stats.t.ppf(stats.norm.cdf(1), 4)


class Terms(NamedTuple):
    constant: object
    noise: object
    known: object


PRIORS = Terms(TermPrior(1.0, 0.1, 0.5), TermPrior(1.0, 1.0), TermPrior(2.0))


def simulate_residuals(star_count):
    """Return labels, terms, residuals and their true variance, which follows the label."""
    rng = np.random.default_rng(0)
    labels = rng.uniform(-2, 2, (star_count, 1))
    terms = np.column_stack([np.ones(star_count), *rng.lognormal(-1, 1.5, (2, star_count))])
    constant = np.exp(REGIONS.compute_responsibilities(labels) @ [-1.0, 1.0])
    expected = constant + terms[:, 1:] @ [3.0, 2.0]
    return labels, terms, np.sqrt(expected) / HALF_WIDTH * rng.standard_t(4, star_count), expected


def test_fitter_matches_scipy_minimization(monkeypatch):
    monkeypatch.setattr(variance, "_INFLATION", 0.0)
    labels, terms, residual, _ = simulate_residuals(300)
    weight = np.random.default_rng(1).uniform(0.2, 1, len(residual))
    kernel = stats.norm.pdf(labels, [-1, 1], 0.7)
    responsibilities = kernel / kernel.sum(axis=1, keepdims=True)

    def compute_objective(parameters):
        constant, *regional, noise = parameters
        total = np.exp(constant + responsibilities @ regional) + terms[:, 1:] @ [np.exp(noise), 2]
        log_likelihood = stats.t.logpdf(residual, 4, scale=np.sqrt(total) / HALF_WIDTH)
        return np.dot([0.1, 0.5, 0.5, 1.0], parameters**2) / 2 - weight @ log_likelihood

    expected = optimize.minimize(compute_objective, np.zeros(4)).x
    fitted = fit_variance_model(REGIONS, labels, terms, residual, PRIORS, weight).log_factors
    np.testing.assert_allclose([*fitted.constant, fitted.noise[0]], expected, atol=0.01)
    np.testing.assert_array_equal([*fitted.noise[1:], *fitted.known], [0, 0, np.log(2), 0, 0])


def test_fitter_recovers_injected_variance():
    labels, terms, residual, expected = simulate_residuals(20_000)
    model = fit_variance_model(REGIONS, labels, terms, residual, PRIORS)
    fitted = model.compute_contributions(labels, terms).sum(axis=1)
    np.testing.assert_allclose(fitted, expected, rtol=0.15)
    assert np.mean(residual**2 < fitted) == pytest.approx(0.683, abs=0.01)


def test_fitter_covers_gaussian_residuals():
    labels, terms, _, expected = simulate_residuals(20_000)
    residual = np.random.default_rng(1).normal(0, np.sqrt(expected))
    model = fit_variance_model(REGIONS, labels, terms, residual, PRIORS)
    fitted = model.compute_contributions(labels, terms).sum(axis=1)
    assert np.mean(residual**2 < fitted) == pytest.approx(0.683, abs=0.01)


def test_scale_errors_resolve_small_groups_and_fill_unknown_values():
    rng = np.random.default_rng(0)
    labels = np.vstack([rng.normal(0, 0.6, (1000, 3)), rng.normal([-2, 1, 0], 0.1, (15, 3))])
    errors = np.full(labels.shape, np.nan)
    errors[:1000:2, 0], errors[1000:, 0], errors[:10, 1] = 0.01, 0.05, 0.3
    fitted = fit_scale_errors(labels, errors).compute_variance(np.array([[0.0, 0, 0], [-2, 1, 0]]))
    np.testing.assert_allclose(np.sqrt(fitted), [[0.01, 0.3, 0], [0.05, 0.3, 0]], rtol=0.05)


@pytest.fixture(scope="module")
def scale_model():
    """A model whose training labels' scale is five times less certain below 5000 K."""
    spectra, labels = simulate_spectra(250)
    labels["teff_err_sys"] = np.where(labels["teff"] < 5000 * u.K, 100, 20) * u.K
    labels["feh_err_sys"] = 0.04
    return Model().fit(spectra, labels)


@pytest.fixture(scope="module")
def stars(test_stars):
    return rebuild_stack(test_stars[0], slice(100)), test_stars[1][:100]


def assert_parts_sum_to_total(table):
    parts = get_label_values(table, "_err_stat"), get_label_values(table, "_err_sys")
    np.testing.assert_allclose(np.hypot(*parts), get_label_values(table, "_err"), rtol=1e-12)


def test_prediction_carries_systematic_error_of_nearby_training_stars(scale_model, stars):
    table = scale_model.predict(stars[0])
    assert_parts_sum_to_total(table)
    teff, errors = table["teff"].value, get_label_values(table, "_err_sys")
    assert np.median(errors[teff < 4700, 0]) == pytest.approx(100, rel=0.1)
    assert np.median(errors[teff > 5500, 0]) == pytest.approx(20, rel=0.1)
    assert np.median(errors[:, 1:], axis=0) == pytest.approx([0, 0.04])
    residual = abs(get_label_values(table) - get_label_values(stars[1]))
    assert np.mean(residual < get_label_values(table, "_err_stat")) == pytest.approx(0.68, abs=0.1)


def test_prior_scales_systematic_error_by_spectrum_weight(scale_model, stars):
    spectra = rebuild_stack(stars[0], slice(5))
    free = scale_model.predict(spectra)
    table = scale_model.predict(spectra, priors={"feh": (free["feh"], free["feh_err"])})
    assert_parts_sum_to_total(table)
    # The posterior is the mean of the two, so half of the spectrum's shared error remains.
    np.testing.assert_allclose(table["feh_err_sys"], free["feh_err_sys"] / 2, rtol=1e-6)
    fixed = scale_model.predict(spectra, priors={"teff": (free["teff"], 0)})
    assert_parts_sum_to_total(fixed)
    assert not np.any([fixed["teff_err_stat"].value, fixed["teff_err_sys"].value])


def test_calibration_table_sets_systematic_error(default_model, stars):
    labels = stars[1][:40]["teff", "feh"]
    labels["feh_err_sys"] = 0.15
    model = default_model.calibrate(rebuild_stack(stars[0], slice(40)), labels)
    before, after = default_model.predict(stars[0]), model.predict(stars[0])
    assert_parts_sum_to_total(after)
    assert np.median(after["feh_err_sys"].value) == pytest.approx(0.15, rel=0.03)
    assert np.median(after["teff_err_sys"] / after["teff_err_stat"]) < 0.6
    assert np.median(after["logg_err"].value / before["logg_err"].value) == pytest.approx(
        1, abs=0.1
    )


def test_synthetic_model_adds_mismatch_only_for_other_spectra(stars):
    model = Model().fit(*simulate_spectra(150), synthetic=True)
    spectra = stars[0]
    assert np.median(model.predict(spectra)["logg_err_sys"].value) < 0.01
    # Real stars have weak lines that no model has.
    lines = np.random.default_rng(0).normal(0, 0.03, spectra.shape[1] // 4 + 1).repeat(4)
    flux = spectra.flux.value * (1 + lines[: spectra.shape[1]])
    table = model.predict(rebuild_stack(spectra, flux=flux))
    assert np.median(table["logg_err_sys"].value) > 0.3


def test_terminal_shows_systematic_errors_of_one_star(scale_model, stars):
    table = scale_model.predict(rebuild_stack(stars[0], slice(2)))
    table["teff_err_sys"][0], table["logg_err_sys"][0] = 51.2 * u.K, 0 * u.dex
    table["feh_err_sys"][0] = 0.04 * u.dex
    assert "  teff 51 K, feh 0.040 dex\n" in format_results(table[:1], LABELS)
    assert "_err" not in format_results(table, LABELS) + format_results(table[:1], LABELS)
