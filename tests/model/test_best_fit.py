import astropy.units as u
import numpy as np
import pytest
from astropy.nddata import StdDevUncertainty
from matplotlib.figure import Figure
from scipy.ndimage import gaussian_filter1d
from specutils import SpectralRegion, Spectrum, SpectrumList

from stellarlsu import Flag, Model, plots
from stellarlsu.errors import InputError
from stellarlsu.simulate import _compute_optical_depth, simulate_spectra

SUN = {"teff": 5800 * u.K, "logg": 4.4, "feh": 0}
VACUUM = {"medium": "vacuum"}


def compute_true_flux(wavelength, velocity=0.0):
    """The simulator's normalized spectrum of `SUN`, without noise."""
    labels = np.array([[np.log(5800 / 6000) / 0.25, 0.4, 0]])
    return np.exp(
        -_compute_optical_depth(wavelength, np.array([1 + velocity / 299792.458]), labels)
    )[0]


def simulate_observation(wavelength, flux, noise=0.01):
    sigma = noise * flux
    noisy = np.random.default_rng(0).normal(flux, sigma)
    return Spectrum(
        noisy * u.adu, wavelength * u.AA, uncertainty=StdDevUncertainty(sigma), meta=dict(VACUUM)
    )


@pytest.fixture(scope="module")
def true_spectrum():
    wavelength = np.geomspace(3700, 7000, 2800)
    return wavelength, 3e4 * (wavelength / 5000) ** 2 * compute_true_flux(wavelength, 120)


@pytest.fixture(scope="module")
def stack():
    return simulate_spectra(3, seed=2)[0]


def compute_rms_residual(fit, flux):
    return np.sqrt(np.mean((np.asarray(flux) / fit.flux.value - 1)[~fit.mask] ** 2))


def test_fit_is_closer_to_truth_than_observation(default_model, true_spectrum):
    spectrum = simulate_observation(*true_spectrum, noise=0.02)
    fit = default_model.best_fit(spectrum)
    assert fit.flux.unit == u.adu
    assert np.array_equal(fit.spectral_axis, spectrum.spectral_axis)
    assert compute_rms_residual(fit, true_spectrum[1]) < 0.01
    assert u.allclose(fit.meta["observed"], spectrum.flux)
    assert fit.meta["teff"] == default_model.predict(spectrum)["teff"][0]


def test_mask_marks_unused_pixels(default_model, true_spectrum):
    wavelength, spectrum = true_spectrum[0], simulate_observation(*true_spectrum)
    spike, masked = np.searchsorted(wavelength, [5500, 4500])
    spectrum.data[spike] *= 2
    spectrum.mask = np.arange(len(wavelength)) == masked
    fit = default_model.best_fit(spectrum, exclude=[(5000, 5050)] * u.AA)
    rest_wavelength, grid_limits = (
        wavelength / (1 + 120 / 299792.458),
        default_model.wavelength.value[[0, -1]],
    )
    outside = (rest_wavelength < grid_limits[0] - 2) | (rest_wavelength > grid_limits[1] + 2)
    expected = outside | (abs(rest_wavelength - 5025) < 25) | (abs(wavelength - 6288) < 10)
    expected[[spike, masked]] = True
    assert fit.mask[expected].all()
    assert fit.mask[~expected].mean() < 0.02
    assert np.isnan(fit.flux[outside]).all()
    assert fit.flux.value[[spike, masked]] == pytest.approx(
        true_spectrum[1][[spike, masked]], rel=0.03
    )


@pytest.mark.parametrize(("axis_unit", "flux_unit"), [(u.THz, u.mJy), (u.nm, u.Unit("W / m3"))])
def test_axis_and_flux_keep_units_and_order(default_model, true_spectrum, axis_unit, flux_unit):
    wavelength = true_spectrum[0] * u.AA
    flux = (
        simulate_observation(*true_spectrum).flux.value * 1e-18 * u.Unit("erg / (s cm2 Angstrom)")
    )
    axis, density = wavelength.to(axis_unit, u.spectral()), u.spectral_density(wavelength)
    spectrum = Spectrum(flux.to(flux_unit, density)[::-1], axis[::-1], meta=dict(VACUUM))
    fit = default_model.best_fit(spectrum)
    assert (fit.spectral_axis.unit, fit.flux.unit) == (axis_unit, flux_unit)
    assert np.array_equal(fit.spectral_axis.value, spectrum.spectral_axis.value)
    np.testing.assert_allclose(fit.meta["observed"].value, spectrum.flux.value, rtol=1e-5)
    ratio = fit.flux[::-1].to_value(flux.unit, density) / (1e-18 * true_spectrum[1])
    assert abs(ratio - 1)[~fit.mask[::-1]].mean() < 0.01


def test_oversampled_spectrum_is_smoothed_to_model_resolution(default_model):
    wavelength = np.arange(4800, 5400, 0.05)
    spectrum = simulate_observation(wavelength, compute_true_flux(wavelength), noise=0.05)
    fit = default_model.best_fit(spectrum)
    assert (
        compute_rms_residual(fit, fit.meta["observed"])
        < 0.02
        < 0.04
        < compute_rms_residual(fit, spectrum.flux)
    )


def test_undersampled_spectrum_is_fitted_per_pixel(default_model):
    fine_wavelength = np.arange(3900, 6700, 0.25)
    wavelength, flux = (
        fine_wavelength[::24],
        gaussian_filter1d(compute_true_flux(fine_wavelength), 24)[::24],
    )
    spectrum = simulate_observation(wavelength, flux, noise=0.003)
    fit = default_model.best_fit(spectrum)
    assert u.allclose(fit.meta["observed"], spectrum.flux)
    assert compute_rms_residual(fit, flux) < 0.005


def test_stack_returns_stack_and_star_selects_row(default_model, stack):
    flux = stack.flux.value * [[1], [0], [1]]
    transposed = Spectrum(
        flux.T * u.one, stack.spectral_axis, spectral_axis_index=0, meta=dict(VACUUM)
    )
    fits, third = default_model.best_fit(transposed), default_model.best_fit(transposed, star=2)
    assert fits.shape == fits.meta["observed"].shape == transposed.shape
    assert fits.mask.all(axis=0).tolist() == [False, True, False]
    assert fits.meta["flags"][1] & Flag.NO_ESTIMATE
    np.testing.assert_allclose(third.flux, fits.flux[:, 2], rtol=2e-3)
    with pytest.raises(InputError, match="has no fit"):
        default_model.best_fit(transposed, star=1)
    with pytest.raises(InputError, match="several stars"):
        plots.fitted_spectrum(fits, Figure())


def test_segments_and_files_keep_their_axes(default_model, true_spectrum, tmp_path):
    slices = slice(200, 1200), slice(1100, 2600)
    arms = [
        simulate_observation(true_spectrum[0][pixels], scale * true_spectrum[1][pixels])
        for scale, pixels in enumerate(slices, 1)
    ]
    for name, arm in zip("ab", arms, strict=True):
        np.savetxt(tmp_path / f"{name}.txt", np.c_[arm.wavelength.value, arm.flux.value])
    for source, combine, segment_indices in (arms, True, [0, 1]), (tmp_path, None, [0, 0]):
        fits = default_model.best_fit(source, combine=combine)
        assert isinstance(fits, SpectrumList)
        assert [fit.meta["piece"] for fit in fits] == segment_indices
        for fit, arm in zip(fits, arms, strict=True):
            assert u.allclose(fit.spectral_axis, arm.spectral_axis)
            assert compute_rms_residual(fit, arm.flux) < 0.015
    assert default_model.best_fit(tmp_path, star="b").shape == arms[1].shape


def test_unreadable_file_keeps_its_position_and_is_masked(default_model, true_spectrum, tmp_path):
    (tmp_path / "a.fits").write_bytes(b"SIMPLE  = truncated")
    np.savetxt(tmp_path / "b.txt", np.column_stack(true_spectrum))
    unreadable, readable = default_model.best_fit([tmp_path / "a.fits", tmp_path / "b.txt"])
    assert unreadable.mask.all()
    assert unreadable.meta["flags"] == Flag.NO_ESTIMATE | Flag.UNREADABLE
    assert readable.meta["id"] == "b"
    assert compute_rms_residual(readable, true_spectrum[1]) < 0.015


def test_figure_draws_model_flux(default_model, true_spectrum):
    spectrum = simulate_observation(*true_spectrum)
    figure = plots.fit(default_model, spectrum, Figure(), wavelength_range=[5100, 5250] * u.AA)
    wavelength, plotted_flux = figure.axes[0].lines[1].get_data()
    np.testing.assert_allclose(plotted_flux, np.interp(wavelength, *true_spectrum), rtol=0.04)


def test_synthesized_spectrum_has_unit_continuum(default_model):
    spectrum = default_model.synthesize(**SUN)
    expected = compute_true_flux(spectrum.wavelength.value)
    assert spectrum.flux.unit == u.one
    assert abs(spectrum.flux.value - expected)[~spectrum.mask].mean() < 0.015
    assert spectrum.mask[abs(spectrum.wavelength.value - 6288) < 10].all()
    (row,) = default_model.predict(spectrum)
    assert row["teff"].value == pytest.approx(5800, abs=60)
    assert row["rv"].value == pytest.approx(0, abs=5)


def test_calibrated_model_synthesizes_and_explains_on_calibrated_scale(default_model):
    spectra, labels = simulate_spectra(40, seed=3)
    labels["feh"] += 0.3 * u.dex
    model = default_model.calibrate(spectra, labels)
    spectrum = model.synthesize(**SUN | {"feh": -0.5})
    assert default_model.predict(spectrum)["feh"].value == pytest.approx(-0.8, abs=0.08)
    meta = model.explain(spectra, "feh", star=0).meta
    assert meta["from_calibration"].value == pytest.approx(0.3, abs=0.08)


def test_synthesize_returns_stack_for_label_arrays(default_model):
    stack = default_model.synthesize(
        Teff=[7 * u.kK, 5.8 * u.kK], logg=10**4.4 * u.cm / u.s**2, feh=0
    )
    np.testing.assert_allclose(stack.flux[1], default_model.synthesize(**SUN).flux, rtol=1e-5)
    assert stack.meta["teff"].value.tolist() == [7000, 5800]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"teff": 20000}, "teff = 20000 is outside the range"),
        ({"feh": np.nan}, "feh = nan is outside"),
        ({"teff": 5800 * u.m}, "teff is in m. Give it in K"),
        ({"age": 4}, "no label 'age'"),
        ({"logg": [3, 4], "feh": [0, 0, 0]}, "2 and 3 values"),
        ({"logg": None}, "Give logg too"),
    ],
)
def test_synthesize_rejects_invalid_labels(default_model, changes, message):
    labels = {name: value for name, value in (SUN | changes).items() if value is not None}
    with pytest.raises(InputError, match=message):
        default_model.synthesize(**labels)


def test_synthesize_warns_of_extrapolation():
    with pytest.warns(UserWarning, match="No training star has labels near"):
        Model.read("general").synthesize(teff=35000, logg=0.5, feh=-2.4)


@pytest.mark.parametrize("by", ["feature", "line"])
def test_explain_reports_observed_and_inferred_fractions(default_model, stack, by):
    table = default_model.explain(stack, by=by, star=0, exclude=[(4700, 5000)] * u.AA)
    inside = abs(table["wavelength"].value - 4850) < 50
    elsewhere = abs(table["wavelength"].value - 5400) < 300
    assert inside.any()
    assert not table["observed"][inside].any()
    assert not table["covered"][inside].any()
    assert np.median(table["observed"][elsewhere]) > 0.9
    np.testing.assert_allclose(table["observed"] + table["inferred"], 1)


def test_exclude_accepts_equivalent_range_formats(default_model, stack):
    for exclude in (
        [(655.5, 657.5)] * u.nm,
        (6575 * u.AA, 6555 * u.AA),
        [(6555 * u.AA, 657.5 * u.nm)],
        SpectralRegion(6555 * u.AA, 6575 * u.AA),
    ):
        options = default_model.predict(stack, exclude=exclude).meta["options"]
        assert options["exclude"] == "6555-6575 Angstrom"
    with pytest.warns(UserWarning, match="Nothing is excluded"):
        default_model.predict(stack, exclude=[(655, 657)] * u.AA)


@pytest.mark.parametrize(
    ("exclude", "message"),
    [
        ([(6555, 6575)], "unit of length"),
        ("6555-6575", "unit of length"),
        ([(1, 2)] * u.K, "unit of length"),
        (6563 * u.AA, "pairs"),
        ([1, 2, 3] * u.AA, "pairs"),
        ([(np.nan, 6575)] * u.AA, "pairs"),
        ([(6563, 6563)] * u.AA, "no width"),
    ],
)
def test_exclude_rejects_invalid_ranges(default_model, stack, exclude, message):
    with pytest.raises(InputError, match=message):
        default_model.predict(stack, exclude=exclude)


def test_repr_describes_spectrum_model_and_blend(default_model):
    assert "components at R = " in repr(default_model)
    assert "on other spectrographs" in repr(default_model)
