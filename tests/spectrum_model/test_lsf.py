import numba
import numpy as np
import pytest
from dense_fit import build_taps, compute_central_differences
from scipy.ndimage import gaussian_filter1d

from stellarlsu.spectrum_model.lsf import (
    SHIFT_DERIVATIVE,
    VALUE,
    VARIANCE_DERIVATIVE,
    convolve_lsf,
    write_taps,
)

PIXELS = np.arange(512.0)
TRUNCATION = 5.0


def make_gaussian(variance, center=256.0):
    """Return a Gaussian of unit area."""
    return np.exp(-0.5 * (PIXELS - center) ** 2 / variance) / np.sqrt(2 * np.pi * variance)


def convolve_row(flux, variance, shift):
    return convolve_lsf(np.float32([flux]), variance, shift, TRUNCATION)[0]


@numba.njit
def call_write_taps(variance, shift, taps):
    return write_taps(variance, shift, TRUNCATION, taps)


@pytest.mark.parametrize("variance", [0.5, 1.5, 13, 950])
def test_convolution_matches_scipy(variance):
    flux = np.random.default_rng(0).uniform(size=(3, 512)).astype(np.float32)
    expected = gaussian_filter1d(flux, np.sqrt(variance), mode="nearest", truncate=8)
    np.testing.assert_allclose(convolve_lsf(flux, variance, 0, TRUNCATION), expected, atol=2e-4)


@pytest.mark.parametrize("shift", [0, 0.3, -0.9])
@pytest.mark.parametrize("variance", [-0.4, 0, 0.2, 0.49, 0.51, 3, 100])
def test_impulse_response_has_requested_moments(variance, shift):
    profile = convolve_row(PIXELS == 256, variance, shift)
    offset = PIXELS - 256 - shift
    assert profile.sum() == pytest.approx(1, abs=1e-6)
    assert profile @ offset == pytest.approx(0, abs=2e-3)
    assert profile @ offset**2 == pytest.approx(variance, rel=5e-3, abs=1e-5)


@pytest.mark.parametrize(("variance", "shift"), [(-0.4, 0), (0.3, 0.5), (5, -2.5)])
def test_gaussian_line_remains_gaussian(variance, shift):
    expected = make_gaussian(4 + variance, 256 + shift)
    actual = convolve_row(make_gaussian(4), variance, shift)
    np.testing.assert_allclose(actual, expected, atol=2e-3 * expected.max())


def test_variance_and_shift_apply_per_row_and_block():
    rng = np.random.default_rng(0)
    flux = rng.uniform(size=(2, 512)).astype(np.float32)
    variance, shift = rng.uniform(0, 3, (2, 8)), rng.uniform(-1, 1, (2, 8))
    blocks = convolve_lsf(flux, variance, shift, TRUNCATION).reshape(2, 8, 64)
    for row, block in np.ndindex(2, 8):
        expected = convolve_row(flux[row], variance[row, block], shift[row, block])
        np.testing.assert_allclose(blocks[row, block], expected.reshape(8, 64)[block], atol=1e-6)


def test_block_length_must_be_a_multiple_of_eight():
    with pytest.raises(ValueError, match="20 pixels"):
        convolve_row(np.ones(20), 1, 0)


@pytest.mark.parametrize("shift", [0.0, 0.3, -1.7])
@pytest.mark.parametrize("variance", [-0.4, 0.0, 0.49, 0.51, 3.0, 90.0])
def test_taps_match_reference_and_its_finite_differences(variance, shift):
    taps = np.full((3, 128), np.nan, np.float32)
    radius = call_write_taps(variance, shift, taps)
    taps = taps[:, : 2 * radius + 1]
    np.testing.assert_allclose(taps[VALUE], build_taps(variance, shift, TRUNCATION)[1], atol=1e-6)
    derivatives = compute_central_differences(
        lambda point: build_taps(*point, TRUNCATION)[1], np.array([variance, shift]), [1e-5, 1e-5]
    )
    for row, expected in zip((VARIANCE_DERIVATIVE, SHIFT_DERIVATIVE), derivatives, strict=True):
        np.testing.assert_allclose(taps[row], expected, atol=1e-5 * abs(expected).max())
