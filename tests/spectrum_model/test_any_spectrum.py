"""Predictions of one model for the same simulated stars in different instrument setups."""

import astropy.units as u
import numpy as np
import pytest
from scipy.interpolate import CubicSpline
from scipy.ndimage import gaussian_filter1d
from stacks import (
    C_KMS,
    KMS,
    assert_binomial,
    compute_fraction,
    compute_median_shift,
    compute_standardized_residuals,
    get_label_values,
    rebuild_stack,
    select_pixels,
    stack_to_batch,
)

from stellarlsu import Flag
from stellarlsu.simulate import simulate_spectra

STAR_COUNT, SNR = 60, 80
# The simulator's pixel width, and the FWHM of a unit Gaussian.
PIXEL_KMS, FWHM_PER_SIGMA = C_KMS * np.log(10) * 1e-4, np.sqrt(8 * np.log(2))


@pytest.fixture(scope="module")
def stars():
    return simulate_spectra(STAR_COUNT, snr=SNR, seed=6)


@pytest.fixture(scope="module")
def stack(stars):
    return stars[0]


@pytest.fixture(scope="module")
def noise_free():
    """The same stars without noise."""
    return simulate_spectra(STAR_COUNT, snr=1e7, seed=6)[0]


@pytest.fixture(scope="module")
def axis(stack):
    return stack.spectral_axis.value


@pytest.fixture(scope="module")
def predict(default_model):
    return default_model.predict


@pytest.fixture(scope="module")
def baseline(predict, stack):
    return predict(stack)


def simulate_observation(noise_free, wavelength, flux, snr=SNR, **changes):
    """Return a batch with photon noise, and with unknown velocity and resolving power."""
    sigma = np.sqrt(flux) / snr
    noisy = np.random.default_rng(0).normal(flux, sigma)
    arguments = {"wavelength": wavelength, "flux": noisy, "sigma": sigma, "velocity": np.nan}
    return stack_to_batch(noise_free, **arguments | changes)


def assert_coverage(residuals, max_coverage):
    """Assert a 1σ coverage, pooled over the labels, between 63% and ``max_coverage``."""
    assert np.isfinite(residuals).all()
    assert_binomial(residuals.ravel() < 1, 0.63, max_coverage)


def assert_accurate(table, truth):
    """Assert that every star has an estimate, over 75% are unflagged, and errors are bounded."""
    residuals = compute_standardized_residuals(table, truth)
    # The errors include the systematics of another spectrograph, which a simulated one lacks.
    assert_coverage(residuals, max_coverage=0.95)
    assert np.mean(table["flags"] == 0) > 0.75
    assert np.mean(residuals < 1) > 0.55
    assert (
        np.median(get_label_values(table, "_err"), axis=0)
        < 0.2 * get_label_values(truth).std(axis=0)
    ).all()
    assert np.mean(residuals > 3) < 0.05


@pytest.mark.parametrize(
    ("scale", "dtype"), [(1e-17, "f4"), (1e-17, "f8"), (1e7, "f4"), (1e30, "f4"), (1e200, "f8")]
)
def test_results_are_invariant_to_flux_scale(predict, stack, baseline, scale, dtype):
    flux, sigma = ((scale * a).astype(dtype) for a in (stack.data, stack.uncertainty.array))
    table = predict(stack_to_batch(stack, flux=flux, sigma=sigma))
    assert compute_standardized_residuals(table, baseline).max() < 0.02
    assert np.array_equal(table["flags"], baseline["flags"])
    for name in ("teff_err", "snr", "chi2", "resolving_power"):
        assert u.allclose(table[name], baseline[name], rtol=0.01)


@pytest.mark.parametrize("unit", ["AA", "nm", "um", "THz", "1/cm", "eV"])
@pytest.mark.parametrize("order", [1, -1])
def test_labels_are_invariant_to_axis_order_and_unit(predict, stack, baseline, unit, order):
    axis = (stack.spectral_axis.value[::order] * u.AA).to(unit, u.spectral())
    table = predict(
        select_pixels(rebuild_stack(stack, slice(5)), slice(None, None, order), axis=axis)
    )
    assert compute_standardized_residuals(table, baseline[:5]).max() < 0.01


RESPONSES = {
    "E(B-V) = 1": lambda axis: 10 ** (-0.4 * 3.1 * 5500 / axis),
    "raw counts": lambda axis: 4e4 * np.exp(-0.5 * ((axis - 5600) / 700) ** 2),
    "ripples": lambda axis: 1 + 0.1 * np.sin(axis / 90),
}


@pytest.mark.parametrize("name", RESPONSES)
def test_smooth_response_shifts_labels_less_than_errors(predict, stack, axis, baseline, name):
    table = predict(rebuild_stack(stack, scale=RESPONSES[name](axis)))
    assert compute_median_shift(table, baseline).max() < 0.4
    assert np.mean(table["flags"] != baseline["flags"]) < 0.1


def test_estimate_is_independent_of_other_rows_in_batch(predict, stack, axis):
    flux, mask = stack.data[:8].copy(), np.zeros((8, len(axis)), bool)
    flux[1] = gaussian_filter1d(flux[1], 5)
    flux[2], flux[3, ::50], mask[4], mask[5, 300:] = flux[2] * 1e-20, 30, True, True
    flux[6] = np.random.default_rng(0).normal(1, 0.01, len(axis))
    spectra = rebuild_stack(rebuild_stack(stack, slice(8)), flux=flux, mask=mask)

    batch = stack_to_batch(spectra, mask=mask, velocity=np.nan)

    def predict_rows(rows):
        return predict(batch[np.array(rows)])

    forward, backward = predict_rows(range(8)), predict_rows(range(7, -1, -1))[::-1]
    has_estimate = forward["flags"] & Flag.NO_ESTIMATE == 0
    assert has_estimate[[0, 1, 2, 3, 7]].all()
    assert not has_estimate[4]
    for row in range(8):
        for other in [backward[row]] + ([predict_rows([row])[0]] if row != 4 else []):
            assert other["flags"] == forward["flags"][row]
            if has_estimate[row]:
                assert (compute_standardized_residuals(other, forward[row]) <= 0.02).all(), row
            else:
                assert np.isnan(get_label_values(other)).all(), row


@pytest.mark.parametrize("offset", [0, 35, -400, 1000])
def test_velocity_is_recovered_within_its_error(predict, stack, axis, baseline, offset):
    factor = 1 + offset / C_KMS
    table = predict(stack_to_batch(stack, wavelength=axis * factor, velocity=np.nan))
    velocity_error = abs(table["rv"] - stack.meta["radial_velocity"] - offset * KMS)
    assert np.median(velocity_error) < 3 * KMS
    assert np.mean(velocity_error < 2 * table["rv_err"]) > 0.85
    assert np.median(table["rv_err"]) < 8 * KMS
    assert compute_median_shift(table, baseline).max() < 0.3


@pytest.mark.parametrize("sigma", [1, 2, 4])
def test_resolving_power_is_recovered(predict, noise_free, axis, stars, baseline, sigma):
    table = predict(
        simulate_observation(noise_free, axis, gaussian_filter1d(noise_free.data, sigma))
    )
    native_fwhm, added_fwhm = (
        C_KMS / np.median(baseline["resolving_power"]),
        FWHM_PER_SIGMA * sigma * PIXEL_KMS,
    )
    expected = C_KMS / np.hypot(native_fwhm, added_fwhm)
    assert np.median(table["resolving_power"]) == pytest.approx(expected, rel=0.05)
    assert_accurate(table, stars[1])


@pytest.mark.parametrize("start", range(3850, 6501, 265))
def test_errors_are_calibrated_in_300_angstrom_windows(predict, stack, axis, stars, start):
    table = predict(select_pixels(stack, (axis > start) & (axis < start + 300)))
    residuals = compute_standardized_residuals(table, stars[1])
    assert_coverage(residuals, max_coverage=0.8)
    assert np.mean(residuals < 1) > 0.5
    assert np.mean(residuals[table["flags"] == 0] > 3) < 0.05


def test_shorter_range_has_larger_errors(predict, stack, axis, baseline):
    errors = [
        np.median(
            get_label_values(predict(select_pixels(stack, abs(axis - 5000) < half_width)), "_err"),
            axis=0,
        )
        for half_width in (150, 600)
    ]
    assert (errors[0] > errors[1]).all()
    assert (errors[1] > np.median(get_label_values(baseline, "_err"), axis=0)).all()


@pytest.mark.parametrize("width", [2, 5])
def test_undersampled_spectra_give_accurate_labels(predict, noise_free, axis, stars, width):
    def bin_pixels(array):
        return array[..., :2470].reshape(*array.shape[:-1], -1, width).mean(axis=-1)

    flux = bin_pixels(gaussian_filter1d(noise_free.data, 0.8 * width))
    assert_accurate(predict(simulate_observation(noise_free, bin_pixels(axis), flux)), stars[1])


def test_oversampled_spectra_give_labels_and_velocity(predict, noise_free, axis, stars):
    fine_axis = np.arange(4000, 6700, 0.04)
    flux = CubicSpline(axis, noise_free.data, axis=1)(fine_axis)
    table = predict(simulate_observation(noise_free, fine_axis, flux, snr=15))
    assert_accurate(table, stars[1])
    assert np.median(abs(table["rv"] - noise_free.meta["radial_velocity"])) < 3 * KMS


def test_flux_in_excluded_region_has_no_effect(predict, stack, axis):
    region = [(4820, 4900), (6540, 6590)] * u.AA
    rest = axis / (1 + stack.meta["radial_velocity"].value[:, None] / C_KMS)
    is_excluded = (abs(rest - 4860) < 37) | (abs(rest - 6565) < 22)
    perturbed = rebuild_stack(stack, flux=stack.data * np.where(is_excluded, 1.08, 1))
    table, expected = (predict(spectra, exclude=region) for spectra in (perturbed, stack))
    assert compute_standardized_residuals(table, expected).max() < 0.01
    assert np.array_equal(table["flags"], expected["flags"])
    assert compute_median_shift(predict(perturbed), predict(stack)).max() > 0.1


def test_flux_in_telluric_band_has_no_effect(predict, stack, axis, baseline):
    table = predict(rebuild_stack(stack, flux=stack.data * np.where(abs(axis - 6288) < 10, 0.9, 1)))
    assert compute_standardized_residuals(table, baseline).max() < 0.01


def test_chi2_is_near_one_and_increases_with_underestimated_sigma(predict, stack, baseline):
    assert np.median(baseline["chi2"]) == pytest.approx(1, abs=0.25)
    table = predict(stack_to_batch(stack, sigma=stack.uncertainty.array / 3))
    assert np.median(table["chi2"]) > 3
    assert np.median(get_label_values(table, "_err") / get_label_values(baseline, "_err")) > 0.75


def split_into_segments(stack, spans):
    """Return the segments ordered by star, each with a different response, and their star keys."""
    axis, segments = stack.spectral_axis.value, []
    for index, (low, high) in enumerate(spans):
        segment = select_pixels(stack, (axis >= low) & (axis < high))
        position = np.linspace(-1, 1, segment.shape[1])
        segments.append(
            stack_to_batch(rebuild_stack(segment, scale=(1 + index) * (1 - 0.4 * position**2)))
        )
    keys = np.repeat(np.arange(stack.shape[0]), len(spans))
    return [segment[i : i + 1] for i in range(stack.shape[0]) for segment in segments], keys


@pytest.mark.parametrize(
    "spans",
    [
        [(3850, 5400), (5400, 6800)],
        [(5200, 6800), (3850, 5500)],
        [(low - 15, low + 310) for low in range(3850, 6800, 295)],
    ],
    ids=["two arms", "overlapping arms, red first", "ten orders"],
)
def test_combined_segments_match_full_spectrum(predict, stack, baseline, spans):
    segments, keys = split_into_segments(rebuild_stack(stack, slice(30)), spans)
    table = predict(segments, combine=keys)
    assert len(table) == 30
    assert compute_median_shift(table, baseline[:30]).max() < 0.5
    assert (
        np.median(get_label_values(table, "_err") / get_label_values(baseline[:30], "_err")) < 1.5
    )
    assert np.mean(table["flags"] != baseline["flags"][:30]) <= 0.1


@pytest.mark.parametrize("is_velocity_supplied", [True, False])
def test_visits_at_different_velocities_match_coadded_spectrum(
    predict, stack, axis, baseline, is_velocity_supplied
):
    # Three visits whose mean is the original spectrum, each with three times its variance.
    sigma, offsets = stack.uncertainty.array * np.sqrt(3), np.array([-150, 0, 150])
    noise = np.random.default_rng(0).normal(0, sigma, (3, *sigma.shape))
    velocity = stack.meta["radial_velocity"].value
    visits = [
        stack_to_batch(
            stack,
            wavelength=axis * (1 + offset / C_KMS),
            flux=stack.data + visit_noise,
            sigma=sigma,
            velocity=velocity + offset if is_velocity_supplied else np.nan,
        )
        for offset, visit_noise in zip(offsets, noise - noise.mean(axis=0), strict=True)
    ]
    table = predict(visits, combine=np.tile(np.arange(STAR_COUNT), 3))
    assert compute_median_shift(table, baseline).max() < 0.5
    assert np.median(table["snr"] / baseline["snr"]) == pytest.approx(1, abs=0.1)
    assert np.median(
        get_label_values(table, "_err") / get_label_values(baseline, "_err")
    ) == pytest.approx(1, abs=0.3)
    assert compute_fraction(table, Flag.VELOCITY_MISMATCH | Flag.UNLIKE_TRAINING) < 0.1
