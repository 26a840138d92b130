"""The solver against a dense minimization of its objective, and its convergence."""

import copy
from copy import replace

import numpy as np
import pytest
from dense_fit import fit_dense
from scipy.ndimage import gaussian_filter1d
from stacks import (
    NARROW,
    compute_standardized_residuals,
    get_label_values,
    rebuild_stack,
    stack_to_batch,
)

from stellarlsu import Flag, Model
from stellarlsu.core.rechunk import concatenate
from stellarlsu.simulate import simulate_spectra
from stellarlsu.spectrum_model.solver import fit_spectra


def change_settings(model, group, **changes):
    """Return a copy of a model with other settings in one group."""
    model = copy.deepcopy(model)
    fitted = get_spectrum_model(model)
    fitted.settings = replace(
        fitted.settings, **{group: getattr(fitted.settings, group)._replace(**changes)}
    )
    return model


def get_spectrum_model(model):
    return model._pipeline.preprocessor.spectrum_model


@pytest.fixture(scope="module")
def narrow_model(training_stars):
    return Model(NARROW).fit(rebuild_stack(training_stars[0], slice(200)), training_stars[1][:200])


def observe(case):
    """Return one star's batch, and its true labels on the fitted scale."""
    stack, labels = simulate_spectra(1, snr=1e6, seed=3 + list(CASES).index(case))
    wavelength, rng = stack.spectral_axis.value, np.random.default_rng(0)
    flux = stack.data / np.median(stack.data)
    segments = []
    for index, change in enumerate(CASES[case](wavelength, flux)):
        clean, sigma = change.pop("flux", flux), change.pop("sigma", np.full(flux.shape, 0.02))
        batch = stack_to_batch(stack, flux=rng.normal(clean, sigma), sigma=sigma, **change)
        segments.append(batch.with_info(piece=[index]))
    truth = get_label_values(labels)[0]
    return concatenate(segments).replace(white=True), np.r_[np.log10(truth[0]), truth[1:]]


CASES = {
    "clean": lambda wavelength, flux: [{}],
    "broadened, reddened and veiled": lambda wavelength, flux: [
        {
            "flux": (gaussian_filter1d(flux, 2.0) + 0.03) * 10 ** (-2000 / wavelength + 0.4),
            "velocity": np.nan,
        }
    ],
    "cosmic rays, gaps and sky lines": lambda wavelength, flux: [
        {
            "flux": flux + (np.arange(len(wavelength)) % 97 == 0),
            "sigma": np.where(np.arange(len(wavelength)) % 41 == 0, 0.2, 0.02)[None],
            "mask": abs(wavelength - 4700) < 45,
        }
    ],
    "two overlapping arms": lambda wavelength, flux: [
        {"mask": wavelength > 4900},
        {"flux": 3 * gaussian_filter1d(flux, 1.0), "mask": wavelength < 4750},
    ],
}


@pytest.mark.parametrize("case", CASES)
def test_solution_equals_dense_minimization(narrow_model, case):
    batch, truth = observe(case)
    strict = change_settings(narrow_model, "solver", label_tolerance=2e-3, decrement_tolerance=1e-5)
    fit = fit_spectra(get_spectrum_model(strict), batch)
    expected = fit_dense(fit, 0, truth)
    sigma = np.sqrt(np.diag(fit.covariance[0]))
    assert fit.converged.all()
    assert (abs(fit.labels[0] - expected.labels) < 0.03 * sigma).all()
    np.testing.assert_allclose(fit.parameters.nuisance, expected.nuisance, atol=5e-3)
    np.testing.assert_allclose((fit.scores[0] - expected.scores) @ fit.model.basis, 0, atol=5e-4)
    assert fit.prior.scatter_scale[0] == pytest.approx(expected.scatter_scale, rel=0.06)
    # The information comes from the approximate Hessian, whose accuracy the methods page states.
    np.testing.assert_allclose(
        np.diag(fit.posterior.information[0]), np.diag(expected.information), rtol=0.15
    )
    default = fit_spectra(get_spectrum_model(narrow_model), batch)
    assert (abs(default.labels[0] - expected.labels) < 0.1 * sigma).all()


@pytest.mark.parametrize(
    ("group", "change"),
    [("search", {"template_count": 6}), ("solver", {"damping": 0.7})],
    ids=["templates", "damping"],
)
def test_labels_do_not_depend_on_start_or_damping(default_model, test_stars, group, change):
    batch = stack_to_batch(test_stars[0], velocity=np.nan)
    expected, table = (
        default_model.predict(batch),
        change_settings(default_model, group, **change).predict(batch),
    )
    shift = compute_standardized_residuals(table, expected).max(axis=1)
    assert shift.max() > 0
    assert np.mean(shift < 0.1) >= 0.99


def test_iteration_limit_raises_not_converged(default_model, test_stars):
    spectra = rebuild_stack(test_stars[0], slice(50))
    assert not (default_model.predict(spectra)["flags"] & Flag.NOT_CONVERGED).any()
    table = change_settings(default_model, "solver", max_iterations=1).predict(spectra)
    assert (table["flags"] & Flag.NOT_CONVERGED).all()
    assert all("stopped after 1 iterations" in reason for reason in table["reason"])
    assert np.isfinite(get_label_values(table)).all()
