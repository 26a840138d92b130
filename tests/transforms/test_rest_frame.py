import warnings

import astropy.units as u
import numpy as np
import pytest
from astropy.wcs import WCS
from specutils import Spectrum, Spectrum1D
from specutils.utils.wcs_utils import air_to_vac

from stellarlsu.errors import InputError
from stellarlsu.transforms import RestFrame

KMS = u.km / u.s
AXIS = np.linspace(6500, 6630, 521)


def make_line_flux(center):
    return 1 - 0.5 * np.exp(-0.5 * ((AXIS - center) / 2) ** 2)


def compute_centroid(spectrum):
    depth = np.where(spectrum.mask, 0, 1 - spectrum.flux.value)
    return (depth * spectrum.spectral_axis.value).sum(axis=-1) / depth.sum(axis=-1)


def test_uses_the_spectrum_redshift_without_mutating_input():
    star = Spectrum(
        make_line_flux(6564.6 * 1.002) * u.one, AXIS * u.AA, redshift=0.002, meta={"observer": "A"}
    )
    rest = RestFrame()(star)
    assert compute_centroid(rest) == pytest.approx(6564.6, abs=1e-6)
    assert rest.meta["observer"] == "A"
    assert star.meta == {"observer": "A"}
    assert np.array_equal(star.spectral_axis.value, AXIS)
    assert not np.shares_memory(rest.flux, star.flux)


def test_shift_is_idempotent():
    shift = RestFrame(radial_velocity=200 * KMS, medium="air")
    shifted = shift(Spectrum(make_line_flux(6570) * u.one, AXIS * u.AA))
    assert np.array_equal(shift(shifted).spectral_axis.value, shifted.spectral_axis.value)
    assert np.array_equal(RestFrame()(shifted).spectral_axis.value, shifted.spectral_axis.value)


def test_zero_velocity_is_unknown_unless_passed_as_a_parameter():
    star = Spectrum(make_line_flux(6564.6) * u.one, AXIS * u.AA)
    with pytest.raises(InputError, match=r"unknown.*radial_velocity"):
        RestFrame()(star)
    assert np.array_equal(RestFrame(0 * KMS)(star).spectral_axis.value, AXIS)


@pytest.mark.parametrize("sentinel", [-9999, 9999, 99999, np.nan])
def test_sentinel_velocities_are_unknown(sentinel):
    with pytest.raises(InputError, match="unknown"):
        RestFrame(sentinel * KMS)(Spectrum(make_line_flux(6564.6) * u.one, AXIS * u.AA))


def test_velocity_without_a_unit_raises():
    with pytest.raises(InputError, match="needs a unit"):
        RestFrame(30.0)(Spectrum(make_line_flux(6564.6) * u.one, AXIS * u.AA))


@pytest.mark.parametrize("axis", [0, 1])
def test_one_velocity_per_star_on_a_square_stack(axis):
    velocity = np.linspace(-400, 400, len(AXIS))
    flux = np.array(
        [make_line_flux(6564.6 * np.sqrt((299792.458 + v) / (299792.458 - v))) for v in velocity]
    )
    stack = Spectrum((flux if axis else flux.T) * u.one, AXIS * u.AA, spectral_axis_index=axis)
    assert compute_centroid(RestFrame(velocity * KMS)(stack)) == pytest.approx(6564.6, abs=1e-3)


def test_air_is_converted_to_vacuum():
    star = Spectrum(make_line_flux(6562.8) * u.one, AXIS * u.AA, meta={"medium": "air"})
    rest = RestFrame(0 * KMS)(star)
    assert compute_centroid(rest) == pytest.approx(6564.61, abs=0.01)
    oracle = air_to_vac(AXIS * u.AA, method="Morton2000").value
    assert rest.spectral_axis.value == pytest.approx(oracle, abs=1e-4)
    assert rest.meta["medium"] == "vacuum"


def test_air_is_converted_to_vacuum_for_a_rest_frame_spectrum():
    star = Spectrum(
        make_line_flux(6562.8) * u.one, AXIS * u.AA, meta={"medium": "air", "rest_frame": True}
    )
    assert compute_centroid(RestFrame()(star)) == pytest.approx(6564.61, abs=0.01)


def test_awav_axis_is_treated_as_air():
    header = {"CTYPE1": "AWAV", "CUNIT1": "Angstrom", "CRVAL1": 6500, "CDELT1": 0.25, "CRPIX1": 1}
    with warnings.catch_warnings(action="ignore"):
        star = Spectrum(make_line_flux(6562.8) * u.one, wcs=WCS(header))
    assert compute_centroid(RestFrame(0 * KMS)(star)) == pytest.approx(6564.61, abs=0.01)


def test_accepts_spectrum1d_and_returns_spectrum():
    with warnings.catch_warnings(action="ignore"):
        star = Spectrum1D(make_line_flux(6564.6) * u.one, AXIS * u.AA, radial_velocity=10 * KMS)
    assert type(RestFrame()(star)) is Spectrum
