import re

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter1d
from stacks import (
    C_KMS,
    KMS,
    NARROW,
    assert_binomial,
    assert_one_sigma_coverage,
    compute_fraction,
    compute_median_shift,
    compute_standardized_residuals,
    get_label_values,
    rebuild_stack,
    select_pixels,
    stack_to_batch,
)

from stellarlsu import Flag, Model
from stellarlsu.core.failures import FailureCode
from stellarlsu.io.options import ReadOptions
from stellarlsu.model import Predictor
from stellarlsu.pipeline.fitted import Estimates
from stellarlsu.pipeline.flags import QualityFlags
from stellarlsu.pipeline.label_flags import flag_unconstrained_labels
from stellarlsu.simulate import simulate_spectra

STACK, TRUTH = simulate_spectra(50, snr=80, seed=4)


@pytest.fixture
def stack():
    return STACK


def test_low_snr_is_flagged(default_model):
    assert (
        compute_fraction(default_model.predict(simulate_spectra(20, snr=6)[0]), Flag.LOW_SNR) == 1
    )


def test_labels_outside_training_range_are_flagged(training_stars, test_stars):
    spectra, labels = training_stars
    cool = np.flatnonzero(labels["teff"].value < 6500)[:150]
    table = Model(NARROW).fit(rebuild_stack(spectra, cool), labels[cool]).predict(test_stars[0])
    teff = test_stars[1]["teff"].value
    assert compute_fraction(table[teff > 7000], Flag.OUTSIDE_LABELS) > 0.9
    assert compute_fraction(table[teff < 6300], Flag.OUTSIDE_LABELS) < 0.1


def test_emission_and_molecular_bands_are_flagged(default_model, stack):
    axis = stack.spectral_axis.value
    for factor in (1 + np.exp(-0.5 * ((axis - 6564.6) / 3) ** 2), 0.7 + 0.3 * (axis % 300) / 300):
        table = default_model.predict(rebuild_stack(stack, scale=factor))
        assert compute_fraction(table, Flag.UNLIKE_TRAINING) > 0.95


def test_white_dwarf_balmer_wings_are_flagged(default_model):
    noisy = simulate_spectra(30, snr=12, seed=5)[0]
    offset = (noisy.spectral_axis.value - np.array([[4102.9], [4341.7], [4862.7]])) / 30
    table = default_model.predict(
        rebuild_stack(noisy, scale=1 - (0.3 / (1 + offset**2)).sum(axis=0))
    )
    assert compute_fraction(table, Flag.UNLIKE_TRAINING) > 0.9


def test_single_cosmic_ray_is_not_flagged(default_model, stack):
    flux = stack.flux.value.copy()
    flux[:, 1800] *= 5
    table = default_model.predict(rebuild_stack(stack, flux=flux))
    assert compute_fraction(table, Flag.UNLIKE_TRAINING) < 0.2
    assert compute_median_shift(table, default_model.predict(stack)).max() < 0.5


def test_gaps_widen_errors_by_masked_lines(default_model, stack):
    axis, clean = stack.spectral_axis.value, default_model.predict(stack)
    balmer = (abs(axis - np.array([[4103], [4342], [4863], [6565]])) < 40).any(axis=0)
    with_line_gaps, with_continuum_gap = (
        default_model.predict(rebuild_stack(stack, mask=np.tile(mask, (50, 1))))
        for mask in (balmer, abs(axis - 6100) < 60)
    )
    assert np.median(with_line_gaps["teff_err"] / clean["teff_err"]) > 1.05
    assert float(np.median(with_continuum_gap["teff_err"] / clean["teff_err"])) == pytest.approx(
        1, abs=0.05
    )
    assert ((compute_standardized_residuals(with_line_gaps, TRUTH) < 1).mean(axis=0) > 0.5).all()
    assert_one_sigma_coverage(compute_standardized_residuals(with_line_gaps, TRUTH))
    assert (
        compute_fraction(with_line_gaps, Flag.GAPS)
        == compute_fraction(with_continuum_gap, Flag.GAPS)
        == 0
    )


def test_short_range_gives_prior_width_errors(default_model, stack):
    short = select_pixels(stack, abs(stack.spectral_axis.value - 6100) < 30)
    table = default_model.predict(short)
    for label in ("teff", "logg", "feh"):
        assert np.median(table[f"{label}_err"]) > 0.8 * np.std(TRUTH[label])
    assert (
        np.mean((compute_standardized_residuals(table, TRUTH) > 3) & (table["flags"] == 0)[:, None])
        < 0.05
    )
    # Flagged or not, errors must hold. Of uniform labels, 46% lie within 0.8σ and 58% within 1σ.
    assert_binomial(compute_standardized_residuals(table, TRUTH) < 1, 0.46, 0.58)
    assert "range" in table["reason"][table["flags"] & Flag.GAPS > 0][0]


@pytest.mark.parametrize("error", [-84, 120, 3000])
def test_contradicted_velocity_is_flagged(default_model, stack, error):
    table = default_model.predict(
        stack, radial_velocity=stack.meta["radial_velocity"] + error * KMS
    )
    flag = Flag.VELOCITY_MISMATCH | (Flag.UNLIKE_TRAINING if error > 1000 else 0)
    assert compute_fraction(table, flag) == 1


@pytest.mark.parametrize(("sigma", "flagged"), [(0, 0), (2.5, 0), (12, 1)])
def test_only_very_low_resolution_is_flagged(default_model, stack, sigma, flagged):
    flux = gaussian_filter1d(stack.flux.value, sigma + 1e-3)
    table = default_model.predict(rebuild_stack(stack, flux=flux))
    assert compute_fraction(table, Flag.LOW_RESOLUTION) == pytest.approx(flagged, abs=0.1)


@pytest.mark.parametrize("is_supplied", [True, False])
def test_sharper_spectra_are_smoothed_to_model_resolution(training_stars, stack, is_supplied):
    def convolve_spectra(spectra):
        return rebuild_stack(spectra, flux=gaussian_filter1d(spectra.flux.value, 1.2))

    high_resolving_power = 2000
    low_resolving_power = (
        high_resolving_power**-2 + (1.2 * 2.3548 * np.log(10) * 1e-4) ** 2
    ) ** -0.5
    spectra, labels = rebuild_stack(training_stars[0], slice(120)), training_stars[1][:120]
    model = Model(NARROW).fit(
        convolve_spectra(spectra),
        labels,
        resolving_power=low_resolving_power if is_supplied else None,
    )
    table = model.predict(stack, resolving_power=high_resolving_power if is_supplied else None)
    assert compute_median_shift(table, model.predict(convolve_spectra(stack))).max() < (
        0.25 if is_supplied else 0.5
    )


@pytest.mark.parametrize("flux", [0.0, np.nan, -1.0, np.inf])
def test_failed_star_is_nan_and_does_not_affect_others(default_model, stack, flux):
    invalid_flux = stack.flux.value.copy()
    invalid_flux[1] = flux
    for noise in (stack.uncertainty, None):
        table = default_model.predict(rebuild_stack(stack, flux=invalid_flux, uncertainty=noise))
        assert np.flatnonzero(table["flags"] & Flag.NO_ESTIMATE).tolist() == [1]
        assert np.flatnonzero(
            np.isnan(get_label_values(table) + get_label_values(table, "_err")).any(axis=1)
        ).tolist() == [1]
        assert np.isnan(get_label_values(table)[1]).all()
        assert table["reason"][1]


def test_pure_noise_without_velocity_has_no_estimate(default_model, stack):
    noise = np.random.default_rng(0).normal(1, 0.02, stack.shape)
    table = default_model.predict(rebuild_stack(stack, flux=noise, meta={}))
    assert compute_fraction(table, Flag.NO_ESTIMATE) == 1
    assert "radial_velocity" in table["reason"][0]


@pytest.mark.parametrize(
    ("center", "width", "amplitude", "pattern"),
    [
        (
            6564.6,
            3,
            1.0,
            r"emission is ([\d.]+) sigma \(limit ([\d.]+)\) at H-alpha, (\d+) Angstrom",
        ),
        (
            4862.7,
            3,
            1.5,
            r"emission is ([\d.]+) sigma \(limit ([\d.]+)\) at H-beta, (\d+) Angstrom",
        ),
        (
            5600.0,
            10,
            -0.4,
            r"residual of ([\d.]+) sigma \(limit ([\d.]+)\) is strongest near (\d+) ",
        ),
    ],
    ids=["H-alpha", "H-beta", "band"],
)
def test_reason_gives_value_limit_and_wavelength(
    default_model, stack, center, width, amplitude, pattern
):
    rest = stack.spectral_axis.value / (1 + stack.meta["radial_velocity"].value[:, None] / C_KMS)
    factor = 1 + amplitude * np.exp(-0.5 * ((rest - center) / width) ** 2)
    table = default_model.predict(rebuild_stack(stack, slice(10), scale=factor))
    matches = [re.search(pattern, reason) for reason in table["reason"]]
    values, limits, wavelengths = np.array([match.groups() for match in matches if match], float).T
    assert len(values) >= 8
    assert (values > limits).all()
    assert np.median(wavelengths) == pytest.approx(center, abs=width)
    assert all(reason.isascii() for reason in table["reason"])


def test_low_snr_reason_gives_value_and_limit(default_model):
    (row,) = default_model.predict(simulate_spectra(1, snr=6)[0])
    assert f"The S/N is {row['snr']:.1f} (limit 10)." in row["reason"]


@pytest.mark.parametrize(
    ("code", "changes"),
    [
        (FailureCode.NONE, {}),
        (FailureCode.OUTSIDE_MODEL_RANGE, {"wavelength": 4 * STACK.spectral_axis.value}),
        (FailureCode.TOO_FEW_PIXELS, {"mask": np.ones(STACK.shape, bool)}),
        (FailureCode.NO_FLUX, {"flux": -STACK.flux.value}),
        (FailureCode.UNKNOWN_VELOCITY, {"flux": np.ones(STACK.shape), "velocity": np.nan}),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_failure_has_code(default_model, code, changes):
    predictor = Predictor(default_model, ReadOptions.from_keywords())
    results = predictor.predict_batch(stack_to_batch(STACK, **changes)[:3]).results
    assert results.failure_code.tolist() == [code] * 3
    assert (results.flags & Flag.NO_ESTIMATE > 0).tolist() == [code != FailureCode.NONE] * 3


@pytest.mark.parametrize(
    ("relative_errors", "coverage", "expected"),
    [
        ((0.1, 0.1, 0.1), 1.0, 0),
        ((0.1, 0.9, 0.9), 0.2, 0),
        ((0.1, 0.1, 1.7), 1.0, 0),
        ((0.8, 0.8, 1.7), 1.0, Flag.OUTSIDE_LABELS),
        ((1.7, 0.3, 0.3), 1.0, Flag.OUTSIDE_LABELS),
        ((1.7, 0.3, 0.3), 0.2, Flag.GAPS),
        ((0.8, 0.8, 0.8), 0.2, Flag.GAPS),
    ],
)
def test_error_beyond_training_spread_is_flagged(
    default_model, relative_errors, coverage, expected
):
    pipeline = default_model._pipeline
    covariance = np.diag((pipeline.space.scale * relative_errors) ** 2)[None]
    estimates = Estimates(
        pipeline.space.center[None], covariance, QualityFlags(1), np.zeros((1, 3))
    )
    flag_unconstrained_labels(pipeline, estimates, np.array([coverage]))
    assert estimates.flags.bits.tolist() == [expected]
    assert ("teff" in estimates.flags.reasons[0]) == (relative_errors[0] > 1)


def test_unconstrained_label_is_judged_on_final_error(default_model, stack, monkeypatch):
    uncertainty = default_model._pipeline.uncertainty
    compute_variances = uncertainty.compute_variances

    def inflate_teff_variance(*arguments):
        variances = compute_variances(*arguments)
        variances.statistical[:, 0] = 0.3**2
        return variances

    monkeypatch.setattr(type(uncertainty), "compute_variances", staticmethod(inflate_teff_variance))
    (row,) = default_model.predict(stack[0])
    assert row["flags"] == Flag.OUTSIDE_LABELS
    assert f"does not constrain teff: its error of {row['teff_err'].value:.5g} K" in row["reason"]
    assert default_model.predict(stack[0], priors={"teff": (row["teff"].value, 50)})["flags"] == 0
