"""The S/N, the resolving power of sharp spectra, and the emission that is normal for a star."""

import numpy as np
import pytest
from astropy.nddata import StdDevUncertainty
from scipy.ndimage import gaussian_filter1d
from stacks import C_KMS, compute_fraction, rebuild_stack

from stellarlsu import Flag, Model
from stellarlsu.core.batch import Batch
from stellarlsu.simulate import simulate_spectra
from stellarlsu.spectrum_model.diagnostics import diagnose_fit
from stellarlsu.spectrum_model.line_width import measure_line_fwhm
from stellarlsu.spectrum_model.settings import DiagnosticSettings


@pytest.fixture(scope="module")
def general():
    return Model.read("general")


def count_emission_flags(table):
    return sum("emission" in reason for reason in table["reason"])


@pytest.mark.parametrize(("snr", "error_factor"), [(5, 1), (5, 0.1), (40, 10)])
def test_snr_does_not_trust_wrong_errors(default_model, snr, error_factor):
    stack = simulate_spectra(10, snr=snr, seed=13)[0]
    expected = np.median(stack.flux.value / stack.uncertainty.array)
    uncertainty = StdDevUncertainty(stack.uncertainty.array * error_factor)
    table = default_model.predict(rebuild_stack(stack, uncertainty=uncertainty))
    for column in "snr", "observed_snr":
        assert np.median(table[column]) == pytest.approx(expected, rel=0.15)
    assert compute_fraction(table, Flag.LOW_SNR) == (snr < 10)


def test_misfit_does_not_count_as_noise(default_model):
    stack = simulate_spectra(10, snr=1000, seed=13)[0]
    misfit = np.random.default_rng(0).normal(1, 0.01, stack.shape[1])
    table = default_model.predict(rebuild_stack(stack, scale=misfit))
    assert np.median(table["snr"]) == pytest.approx(1000, rel=0.15)


def simulate_narrow_lines(pixel_count, fwhm, rng):
    """Return weak Gaussian lines at random positions, with ``fwhm`` in pixels."""
    depths = rng.exponential(0.2 * fwhm, pixel_count) * (rng.random(pixel_count) < 0.05 / fwhm)
    return np.exp(-gaussian_filter1d(depths, fwhm / np.sqrt(8 * np.log(2))))


@pytest.mark.parametrize("fwhm", [4, 9, 25])
def test_line_width_is_recovered(fwhm):
    rng = np.random.default_rng(fwhm)
    flux = rng.normal(simulate_narrow_lines(50_000, fwhm, rng), 0.02)
    mask = rng.random(len(flux)) < 0.01
    flux[mask] = np.nan
    assert measure_line_fwhm(flux, mask, 80, DiagnosticSettings()) == pytest.approx(fwhm, rel=0.15)


def test_noise_has_no_line_width():
    flux = np.random.default_rng(0).normal(1, 0.02, 50_000)
    assert np.isnan(measure_line_fwhm(flux, flux < 0, 80, DiagnosticSettings()))


def test_harps_spectrum_has_its_own_resolving_power_and_snr(data, general):
    """The header gives S/N 344. Solar lines are wider than HARPS's R = 115,000."""
    (row,) = general.predict(data / "telescopes/species_sun01_harps.fits")
    assert 30_000 < row["resolving_power"] < 115_000
    assert row["observed_snr"] == pytest.approx(344, rel=0.2)
    assert row["snr"] > row["observed_snr"]


def test_echelle_is_measured_on_its_own_pixels(default_model):
    rng, stack = np.random.default_rng(0), simulate_spectra(1, snr=1e7, seed=13)[0]
    wavelength = 4000 * np.exp(np.arange(40_000) * 2 / C_KMS)
    flux = np.interp(wavelength, stack.spectral_axis.value, stack.flux.value[0])
    # Lines of 10 km/s, whose mean over any pixel of the grid is too small to be misfit.
    lines = simulate_narrow_lines(len(flux), 5, rng)
    flux *= 1 + lines - gaussian_filter1d(lines, 15)
    batch = Batch.create(
        wavelength, rng.normal(flux, flux / 100), sigma=flux / 100, medium="vacuum"
    )
    fit = default_model._pipeline.preprocessor.fit_spectra(batch)
    # The simulated star's own lines are as broad as the model's.
    fit.profiles.lsf_variance[:] = fit.data.smoothing - fit.model.lsf_variance
    quality = diagnose_fit(fit)
    assert quality.resolving_power == pytest.approx(C_KMS / 10, rel=0.2)
    assert quality.observed_snr == pytest.approx(100, rel=0.05)
    assert quality.snr == pytest.approx(100 * np.sqrt(69 / 2), rel=0.1)


def add_core_emission(model, teff, logg, feh, height):
    """Return a model spectrum at S/N 100, with an unresolved line of ``height`` at Hα."""
    spectrum_model = model._pipeline.preprocessor.spectrum_model
    flux = spectrum_model.synthesize(np.array([[np.log10(teff), logg, feh]]))[0]
    flux += height * np.exp(-0.5 * ((spectrum_model.grid - 6564.6) / 2) ** 2)
    noisy, sigma = np.random.default_rng(0).normal(flux, 0.01), np.full(len(flux), 0.01)
    return Batch.create(spectrum_model.grid, noisy, sigma=sigma, medium="vacuum", velocity=0)


@pytest.mark.parametrize(
    ("teff", "logg", "feh", "height", "is_flagged"),
    [
        (7800, 4.0, 0, 0.15, False),
        (7800, 4.0, 0, 0.8, True),
        (4500, 1.2, -2, 0.12, False),
        (5700, 4.4, 0, 0.8, True),
        (3700, 4.7, 0, 2.0, False),
        (3700, 4.7, 0, 15.0, True),
    ],
    ids=["rotating A", "Ae", "cluster giant", "T Tauri G", "active M", "accreting M"],
)
def test_only_abnormal_emission_is_flagged(general, teff, logg, feh, height, is_flagged):
    table = general.predict(add_core_emission(general, teff, logg, feh, height))
    assert count_emission_flags(table) == is_flagged


def test_real_warm_stars_and_normalized_giant_have_no_emission(data, general):
    with np.load(data / "miles.npz") as stars:
        is_warm = (stars["teff"] > 7400) & (stars["teff"] < 8050)
        batch = Batch.create(stars["wavelength"], stars["flux"][is_warm], medium="air", velocity=0)
    assert len(batch) > 10
    assert count_emission_flags(general.predict(batch)) == 0
    assert count_emission_flags(general.predict(data / "telescopes/hd122563.fits")) == 0
