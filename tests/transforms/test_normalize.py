import astropy.units as u
import numpy as np
import pytest
from astropy.nddata import StdDevUncertainty
from specutils import Spectrum

from stellarlsu.numerics.continuum import smooth_continuum
from stellarlsu.transforms import Normalize

AXIS = 4000 * 10 ** (1e-4 * np.arange(2001))
LINE_FLUX = 1 - 0.5 * np.exp(-0.5 * ((np.arange(2001) % 50 - 25) / 1.5) ** 2)


def test_median_ignores_masked_pixels_and_scales_the_uncertainty():
    rng = np.random.default_rng(0)
    flux, mask = rng.uniform(1, 2, (4, 2001)), rng.uniform(size=(4, 2001)) < 0.3
    flux[mask] = 1e9
    noise = StdDevUncertainty(np.ones_like(flux))
    result = Normalize("median")(Spectrum(flux * u.Jy, AXIS * u.AA, mask=mask, uncertainty=noise))
    median = np.ma.median(np.ma.array(flux, mask=mask), axis=1).data[:, None]
    assert result.flux.unit == u.one
    assert result.flux.value[~mask] == pytest.approx((flux / median)[~mask])
    assert (result.uncertainty.array * median)[~mask] == pytest.approx(1)


def test_continuum_removes_scale_and_slope():
    expected = Normalize()(Spectrum(LINE_FLUX * u.Jy, AXIS * u.AA)).flux.value
    sloped = Normalize()(Spectrum(1e-17 * LINE_FLUX * (AXIS / 5000) ** -2 * u.Jy, AXIS * u.AA))
    assert sloped.flux.value[250:-250] == pytest.approx(expected[250:-250], abs=1e-3)


@pytest.mark.parametrize("snr", [3, 10, 100])
def test_continuum_is_independent_of_snr(snr):
    flux = LINE_FLUX + np.random.default_rng(0).normal(size=(200, 2001)) / snr
    noise_free = Normalize()(Spectrum(LINE_FLUX * u.Jy, AXIS * u.AA)).flux.value
    noisy = Normalize()(Spectrum(flux * u.Jy, AXIS * u.AA)).flux.value
    assert noisy.mean() == pytest.approx(noise_free.mean(), abs=2e-3)


@pytest.mark.parametrize("method", ["median", "continuum"])
def test_negative_flux_is_masked(method):
    assert Normalize(method)(Spectrum(-LINE_FLUX * u.Jy, AXIS * u.AA)).mask.all()


@pytest.mark.parametrize(
    ("n_pixels", "width"), [(1000, 60.0), (997, 145.0), (50, 3.0), (20, 500.0)]
)
def test_continuum_follows_a_slope_to_both_ends(n_pixels, width):
    flux = np.linspace(1, 3, n_pixels)[None]
    assert smooth_continuum(flux, width) == pytest.approx(flux)
