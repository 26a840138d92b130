import astropy.units as u
import numpy as np
import pytest
import pywt
from specutils import Spectrum

from stellarlsu.core.batch import Batch
from stellarlsu.errors import InputError
from stellarlsu.transforms import WaveletPacket
from stellarlsu.transforms.wavelet_packet.filters import MODES, get_filter_bank


def make_spectrum(flux, **kwargs):
    axis = (5000 + np.arange(flux.shape[-1])) * u.AA
    return Spectrum(flux * u.one, axis, spectral_axis_index=flux.ndim - 1, **kwargs)


def decompose_with_pywt(flux, wavelet, level, mode):
    tree = pywt.WaveletPacket(flux, wavelet, mode, maxlevel=level)
    return np.concatenate([node.data for node in tree.get_level(level, "freq")], axis=-1)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("wavelet", "level", "n_pixels"), [("haar", 5, 301), ("db7", 4, 77), ("bior3.5", 3, 64)]
)
def test_decomposition_inverse_and_adjoint_match_pywavelets(wavelet, level, n_pixels, mode):
    flux = np.random.default_rng(0).normal(size=(35, n_pixels))
    packet = WaveletPacket(wavelet, level, mode)
    features = packet(make_spectrum(flux))
    np.testing.assert_allclose(
        features.values, decompose_with_pywt(flux, wavelet, level, mode), atol=1e-11
    )
    np.testing.assert_allclose(packet.reconstruct(features).flux.value, flux, atol=1e-9)
    weights = np.random.default_rng(1).normal(size=(2, features.values.shape[1]))
    pixel_sums = flux @ packet.pixel_weights(weights, n_pixels).T
    np.testing.assert_allclose(pixel_sums, features.values @ weights.T, atol=1e-9)


def test_every_discrete_wavelet_matches_pywavelets():
    flux = np.random.default_rng(0).normal(size=203)
    star = make_spectrum(flux)
    for wavelet in pywt.wavelist(kind="discrete"):
        expected = decompose_with_pywt(flux, wavelet, 2, "periodization")
        np.testing.assert_allclose(WaveletPacket(wavelet, 2)(star).values, expected, atol=1e-11)


@pytest.mark.parametrize("band", [0, 3, 16, 31])
def test_subbands_are_in_frequency_order(band):
    features = WaveletPacket("db12", 5)(
        make_spectrum(np.sin(np.pi * (band + 0.5) / 32 * np.arange(2048)))
    )
    assert np.bincount(features.subband, features.values**2).argmax() == band


def test_haar_spans_tile_the_spectrum():
    features = WaveletPacket("haar", 5)(make_spectrum(np.ones(128)))
    assert features.low.tolist() == [4999.5, 5031.5, 5063.5, 5095.5] * 32
    assert (features.high - features.low == 32).all()


@pytest.mark.parametrize("mode", ["periodization", "symmetric"])
@pytest.mark.parametrize("wavelet", ["db4", "sym8", "coif2"])
def test_span_contains_the_basis_function_energy(wavelet, mode):
    packet = WaveletPacket(wavelet, 4, mode)
    features = packet(make_spectrum(np.ones(1024)))
    energy = packet.pixel_weights(np.eye(len(features.low)), 1024) ** 2
    inside = (features.wavelength > features.low[:, None]) & (
        features.wavelength < features.high[:, None]
    )
    fraction = (energy * inside).sum(axis=1) / energy.sum(axis=1)
    assert fraction[(features.low > 5150) & (features.high < 5850)].min() > 0.94
    assert (features.high - features.low).max() < 120


def test_masked_and_nan_pixels_are_interpolated():
    true_flux = np.linspace(1, 2, 256)
    flux, mask = true_flux.copy(), np.arange(256) == 40
    flux[40], flux[100] = 1e9, np.nan
    values = WaveletPacket(level=6)(make_spectrum(flux, mask=mask)).values
    assert values == pytest.approx(
        decompose_with_pywt(true_flux, "sym4", 6, "periodization"), abs=1e-10
    )


def test_reconstructs_from_selected_coefficients():
    packet = WaveletPacket("haar", 1)
    features = packet(make_spectrum(np.array([1.0, 3, 5, 9])))
    assert packet.reconstruct(features, keep=[1]).flux.value == pytest.approx([0, 0, 7, 7])


@pytest.mark.parametrize(
    "parameters", [{"wavelet": "morl"}, {"level": 7}, {"level": 0}, {"mode": "x"}]
)
def test_invalid_parameters_raise(parameters):
    with pytest.raises(InputError, match=f"{min(parameters)} must be"):
        WaveletPacket(**parameters)(make_spectrum(np.ones(100)))


def test_fit_selects_the_level_that_isolates_the_signal():
    # A tone fills one narrow sub-band, which only deep levels separate from the noise.
    rng = np.random.default_rng(0)
    y = rng.normal(size=(300, 1))
    tone = np.tile(np.repeat([1.0, -1.0], 16), 16)
    batch = Batch.create(
        np.geomspace(4000, 5000, 512), 0.1 * y * tone + rng.normal(size=(300, 512))
    )
    packet = WaveletPacket("haar", level=[1, 5])
    with pytest.raises(InputError, match="Pass a single level"):
        packet.apply(batch)
    assert packet.fit([batch], y).level_ == 5
    assert packet.apply(batch).subband.max() == 31


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("wavelet", ["haar", "db2", "db3", "sym4", "db10"])
def test_signals_shorter_than_the_filter_match_pywavelets(wavelet, mode):
    for n_pixels in range(2, 20):
        flux = np.random.default_rng(0).normal(size=(2, n_pixels))
        level = n_pixels.bit_length() - 1
        actual = WaveletPacket(wavelet, level, mode).apply(
            Batch.create(range(1, n_pixels + 1), flux)
        )
        expected = decompose_with_pywt(flux, wavelet, level, mode)
        np.testing.assert_allclose(actual.values, expected, atol=1e-11)


def test_tabulated_filter_bank_equals_pywavelets():
    np.testing.assert_array_equal(get_filter_bank("sym4"), pywt.Wavelet("sym4").filter_bank[:2])
