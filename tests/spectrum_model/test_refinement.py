"""The choice of a continuum's knots, the masking of a nebula, and the joining of segments."""

import copy

import numpy as np
import pytest
from scipy.integrate import quad
from scipy.interpolate import BSpline
from scipy.ndimage import median_filter
from stacks import (
    C_KMS,
    KMS,
    compute_median_shift,
    compute_standardized_residuals,
    get_label_values,
    rebuild_stack,
    stack_to_batch,
)

from stellarlsu.simulate import simulate_spectra
from stellarlsu.spectrum_model.knot_selection import compute_evidence
from stellarlsu.spectrum_model.knots import fit_splines

STACK, TRUTH = simulate_spectra(40, snr=80, seed=11)
AXIS, FLUX = STACK.spectral_axis.value, STACK.flux.value
VELOCITY = STACK.meta["radial_velocity"].value


@pytest.fixture(scope="module")
def default_model(default_model):
    """The same with the misfit limit of real stars, since that of simulated ones is far lower."""
    model = copy.deepcopy(default_model)
    limits = model._pipeline.limits
    model._pipeline.limits = copy.replace(limits, diagnostics=limits.diagnostics._replace(misfit=5))
    return model


@pytest.fixture(scope="module")
def fit_stack(default_model):
    return lambda stack: default_model._pipeline.preprocessor.fit_spectra(stack_to_batch(stack))


@pytest.fixture(scope="module")
def baseline(default_model):
    return default_model.predict(STACK)


@pytest.mark.parametrize(("knot_pixels", "precision"), [(16, 0.2), (72, 4.0)])
def test_banded_splines_match_dense_least_squares(knot_pixels, precision):
    rng = np.random.default_rng(0)
    values, weight = rng.normal(5, 1, (3, 50)), rng.uniform(0.5, 2, (3, 50))
    weight[:, 20:24] = 0
    fit = fit_splines(values, weight, knot_pixels, precision)
    count = fit.coefficients.shape[1]
    knots = knot_pixels * np.arange(-3.0, count + 1)
    design = BSpline.design_matrix(8 * np.arange(50) + 4.0, knots, 3).toarray()
    curvature = np.diff(np.eye(count), 2, axis=0)
    for row in range(3):
        matrix = design.T * weight[row] @ design + precision * curvature.T @ curvature
        expected = np.linalg.solve(matrix, design.T @ (weight * values)[row])
        assert fit.coefficients[row] == pytest.approx(expected, abs=1e-5)
        assert fit.residual[row] == pytest.approx(values[row] - design @ expected, abs=1e-5)


@pytest.mark.parametrize("deviate", [0.5, 2.0, 4.0])
def test_evidence_is_the_best_marginal_likelihood(deviate):
    def compute_bayes_factor(prior_sigma):
        def integrand(u):
            return np.exp(deviate * prior_sigma * u - (prior_sigma**2 + 1) * u**2 / 2)

        return quad(integrand, -10, 10)[0] / np.sqrt(2 * np.pi)

    expected = 2 * np.log(max(map(compute_bayes_factor, np.linspace(0, 5, 101))))
    assert compute_evidence(7 * deviate**2, 7) == pytest.approx(7 * expected, abs=0.01)


@pytest.mark.parametrize(("period", "expected"), [(1000, 72), (110, 32), (50, 16)])
def test_knots_follow_the_period_of_a_ripple(fit_stack, period, expected):
    ripple = 1 + 0.06 * np.sin(2 * np.pi * np.arange(len(AXIS)) / period)
    fit = fit_stack(rebuild_stack(STACK, slice(10), scale=ripple))
    assert np.mean(fit.data.knot_pixels == expected) >= 0.9


def test_short_normalization_window_gives_correct_labels(default_model, fit_stack, baseline):
    normalized = rebuild_stack(STACK, scale=1 / median_filter(FLUX, (1, 31)))
    fit, table = fit_stack(normalized), default_model.predict(normalized)
    assert (fit.data.knot_pixels == 16).all()
    assert np.median(fit.segments.flattening) > 0.2
    is_unflagged = table["flags"] == 0
    assert is_unflagged.mean() > 0.75
    assert (compute_standardized_residuals(table, TRUTH)[is_unflagged] > 3).any(axis=1).sum() <= 2
    error_ratio = get_label_values(table, "_err") / get_label_values(baseline, "_err")
    assert 1 < np.median(error_ratio) < 4


def test_long_normalization_window_keeps_default_knots(fit_stack):
    fit = fit_stack(rebuild_stack(STACK, scale=1 / median_filter(FLUX, (1, 401))))
    assert np.mean(fit.data.knot_pixels == 72) > 0.5
    assert np.median(fit.segments.flattening) < 0.05


def test_join_of_two_arms_is_harmless(default_model, baseline):
    join = 1 - 0.1 * np.exp(-0.5 * ((AXIS - 5750) / 20) ** 2)
    table = default_model.predict(rebuild_stack(STACK, scale=join))
    assert np.mean(table["flags"] != 0) <= np.mean(baseline["flags"] != 0) + 0.05
    assert compute_median_shift(table, baseline).max() < 0.5


def test_nebular_lines_are_masked(default_model, fit_stack, baseline):
    lines = {6564.6: 0.3, 4862.7: 0.1, 5008.2: 0.15, 6585.3: 0.12, 6718.3: 0.08, 6732.7: 0.06}
    observed = AXIS / (1 + (VELOCITY[:, None] + 100) / C_KMS)
    emission = sum(
        height * np.exp(-0.5 * ((observed / center - 1) * C_KMS / 75) ** 2)
        for center, height in lines.items()
    )
    stack = rebuild_stack(STACK, flux=FLUX + emission * median_filter(FLUX, (1, 101)))
    assert fit_stack(stack).segments.nebular_velocity == pytest.approx(VELOCITY + 100, abs=70)
    table = default_model.predict(stack)
    assert np.mean(table["flags"] != 0) <= np.mean(baseline["flags"] != 0) + 0.05
    deviation = get_label_values(table) - get_label_values(TRUTH)
    assert abs(np.median(deviation / get_label_values(table, "_err"), axis=0)).max() < 0.5


def test_cosmic_ray_on_a_forbidden_line_is_no_nebula(fit_stack):
    spike = 1 + 5 * (abs(AXIS - 6585.3) < 1.5)
    assert np.isnan(fit_stack(rebuild_stack(STACK, scale=spike)).segments.nebular_velocity).all()


def test_short_adjacent_segments_are_fitted_as_one(default_model):
    spectrum, starts = STACK[0], range(400, 1000, 10)
    segments, options = (
        [spectrum[i : i + 10] for i in starts],
        {"radial_velocity": VELOCITY[0] * KMS},
    )
    joined = default_model.predict(segments, combine=["a"] * len(segments), **options)
    whole = default_model.predict(spectrum[400:1000], **options)
    for suffix in "", "_err":
        assert get_label_values(joined, suffix) == pytest.approx(
            get_label_values(whole, suffix), rel=1e-3, abs=1e-3
        )
