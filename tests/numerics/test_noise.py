import numpy as np
import pytest

from stellarlsu.numerics.noise import NoiseEstimatorSettings, estimate_sigma


def test_estimate_follows_local_noise_and_ignores_spikes_and_masked_pixels():
    rng = np.random.default_rng(0)
    sigma = np.repeat([1e-19, 3e-19], 2048)
    flux = rng.normal(np.linspace(1e-17, 2e-17, 4096), sigma, (100, 4096))
    mask = rng.uniform(size=flux.shape) < 0.05
    flux[mask], flux[:, 1000] = np.nan, 2e-17
    ratio = estimate_sigma(flux, mask, NoiseEstimatorSettings()).mean(axis=0) / sigma
    assert ratio.mean() == pytest.approx(1, abs=0.02)
    assert abs(ratio - 1).max() < 0.15
