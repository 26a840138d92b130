import astropy.units as u
import numpy as np
import pytest
from astropy.nddata import StdDevUncertainty
from specutils import Spectrum

from stellarlsu.errors import InputError
from stellarlsu.transforms import MatchResolution

AXIS = np.arange(4000.0, 8000, 0.1)


def make_line_flux(resolving_power):
    centers = np.array([[4500], [7500]])
    sigma = centers / resolving_power / 2.35482
    return 1 - (0.2 / sigma * np.exp(-0.5 * ((AXIS - centers) / sigma) ** 2)).sum(axis=0)


def test_gaussian_lines_reach_the_target_width_at_every_wavelength():
    high_resolution = Spectrum(
        make_line_flux(8000) * u.one, AXIS * u.AA, meta={"resolving_power": 8000}
    )
    assert MatchResolution(2000)(high_resolution).flux.value == pytest.approx(
        make_line_flux(2000), abs=3e-4
    )


def test_lower_resolution_spectrum_is_unchanged():
    low_resolution = Spectrum(make_line_flux(1000) * u.one, AXIS * u.AA)
    assert np.array_equal(
        MatchResolution(2000, original=1000)(low_resolution).flux, low_resolution.flux
    )


def test_uncertainty_is_propagated_and_masked_pixels_are_excluded():
    flux, mask = np.random.default_rng(0).normal(5, 1, (20, len(AXIS))), AXIS[500] == AXIS
    flux[:, 500] = 1e9
    noisy = Spectrum(
        flux * u.one,
        AXIS * u.AA,
        mask=np.tile(mask, (20, 1)),
        uncertainty=StdDevUncertainty(flux * 0 + 1),
    )
    smoothed = MatchResolution(4000, original=8000)(noisy)
    assert ((smoothed.flux.value - 5) / smoothed.uncertainty.array)[
        :, ~mask
    ].std() == pytest.approx(1, 0.02)


def test_unknown_resolving_power_raises():
    with pytest.raises(InputError, match="original"):
        MatchResolution(2000)(Spectrum(make_line_flux(8000) * u.one, AXIS * u.AA))
