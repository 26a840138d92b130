import astropy.units as u
import numpy as np
import pytest
from astropy.nddata import InverseVariance, StdDevUncertainty, VarianceUncertainty
from specutils import Spectrum

from stellarlsu.core.batch import Batch
from stellarlsu.errors import InputError
from stellarlsu.transforms import Rebin

AXIS = np.arange(5000.0, 5200.0, 0.5)
REBIN = Rebin(start=5020 * u.AA, stop=5180 * u.AA)


def compute_edges(centers):
    midpoints = (centers[1:] + centers[:-1]) / 2
    return np.r_[2 * centers[0] - midpoints[0], midpoints, 2 * centers[-1] - midpoints[-1]]


def test_rebin_matches_the_analytic_mean_of_a_sine():
    fine_grid = np.arange(5000, 5200, 0.002)
    result = REBIN(Spectrum((2 + np.sin(fine_grid)) * u.Jy, fine_grid * u.AA))
    bounds = compute_edges(result.spectral_axis.value)
    assert result.flux.value == pytest.approx(2 - np.diff(np.cos(bounds)) / np.diff(bounds), 1e-5)
    assert np.diff(np.log10(result.spectral_axis.value)) == pytest.approx(1e-4)


@pytest.mark.parametrize("seed", range(5))
def test_rebin_conserves_flux_on_irregular_grids(seed):
    rng = np.random.default_rng(seed)
    input_grid, output_grid = (
        5000 + np.cumsum(rng.uniform(0.5, 1.5, n)) * 200 / n for n in (400, 50 + 200 * seed)
    )
    excess = np.where(abs(input_grid - 5100) < 40, rng.uniform(size=400), 0)
    result = Rebin(output_grid * u.AA)(Spectrum((1 + excess) * u.Jy, input_grid * u.AA))
    area = (result.flux.value - 1) @ np.diff(compute_edges(output_grid))
    assert area == pytest.approx(excess @ np.diff(compute_edges(input_grid)), rel=1e-9)


def test_variances_match_monte_carlo():
    rng = np.random.default_rng(0)
    sigma = np.tile(rng.uniform(0.5, 2, len(AXIS)), (4000, 1))
    mask = np.tile(rng.uniform(size=len(AXIS)) < 0.1, (4000, 1))
    noisy = Spectrum(
        rng.normal(10, sigma) * u.Jy,
        AXIS * u.AA,
        uncertainty=VarianceUncertainty(sigma**2),
        mask=mask,
    )
    result = REBIN(noisy)
    valid = ~result.mask[0]
    assert isinstance(result.uncertainty, VarianceUncertainty)
    assert result.flux.value.var(axis=0)[valid] == pytest.approx(
        result.uncertainty.array[0, valid], 0.1
    )


@pytest.mark.parametrize("marker", ["mask", "ivar", "nan"])
def test_invalid_pixels_are_excluded(marker):
    flux, ivar, mask = np.ones(len(AXIS)), np.ones(len(AXIS)), np.zeros(len(AXIS), int)
    flux[200:220] = np.nan if marker == "nan" else 1e6
    ivar[200:220], mask[200:220] = marker != "ivar", 8 * (marker == "mask")
    result = REBIN(Spectrum(flux * u.Jy, AXIS * u.AA, uncertainty=InverseVariance(ivar), mask=mask))
    assert result.flux.value == pytest.approx(1)
    assert result.mask[abs(result.spectral_axis.value - 5105) < 4].all()
    assert not result.mask[abs(result.spectral_axis.value - 5105) > 6].any()
    assert not result.uncertainty.array[result.mask].any()


def test_gap_in_the_spectral_axis_is_masked():
    axis = np.delete(AXIS, slice(150, 250))
    result = REBIN(Spectrum(np.ones(300) * u.Jy, axis * u.AA))
    assert result.mask[abs(result.spectral_axis.value - 5100) < 24].all()


def test_descending_and_frequency_axes_give_the_same_flux():
    flux = np.random.default_rng(0).uniform(1, 2, len(AXIS)) * u.Jy
    expected = REBIN(Spectrum(flux, AXIS * u.AA)).flux.value
    for star in (
        Spectrum(flux[::-1], AXIS[::-1] / 10 * u.nm),
        Spectrum(flux, (AXIS * u.AA).to(u.Hz, u.spectral())),
    ):
        assert REBIN(star).flux.value == pytest.approx(expected)


def test_preserves_metadata_and_velocity_and_converts_uncertainty_unit():
    ones = np.ones(len(AXIS))
    noise = StdDevUncertainty(100 * ones, unit=u.mJy)
    star = Spectrum(ones * u.Jy, AXIS * u.AA, uncertainty=noise, redshift=1e-3, meta={"id": "a"})
    result = Rebin(AXIS * u.AA)(star)
    assert result.uncertainty.quantity.to_value(u.Jy) == pytest.approx(0.1)
    assert result.meta["id"] == "a"
    assert float(result.redshift) == pytest.approx(1e-3)


def test_float32_flux_in_cgs_keeps_its_uncertainty():
    flux = np.full(len(AXIS), 1e-21, np.float32)
    star = Spectrum(flux * u.Jy, AXIS * u.AA, uncertainty=InverseVariance(np.full(len(AXIS), 1e46)))
    assert Rebin(AXIS * u.AA)(star).uncertainty.array == pytest.approx(1e46, rel=1e-5)


def test_sdss_grid_matches_li_2015():
    grid = Rebin("sdss")(Spectrum(np.ones(len(AXIS)) * u.Jy, AXIS * u.AA)).spectral_axis.value
    assert (len(grid), np.log10(grid[0])) == (3821, pytest.approx(3.581862))


@pytest.mark.parametrize("n_stars", [5, 100])
def test_truncated_spectra_do_not_shrink_the_common_range(n_stars):
    axis = np.arange(4000.0, 7000)
    mask = np.zeros((n_stars, len(axis)), bool)
    mask[:, :10] = mask[0, :1500] = mask[1, -800:] = True
    grid = Rebin().fit([Batch.create(axis, np.ones(mask.shape), mask=mask)]).grid_
    assert grid[[0, -1]] == pytest.approx([4010, 6999], abs=2)


def test_spectrum_outside_the_grid_raises():
    with pytest.raises(InputError, match="wavelength unit"):
        REBIN(Spectrum(np.ones(len(AXIS)) * u.Jy, AXIS * u.nm))
