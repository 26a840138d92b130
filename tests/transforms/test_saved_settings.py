import numpy as np
import pytest

from stellarlsu.core.batch import Batch
from stellarlsu.numerics.blur import ConvolutionSettings
from stellarlsu.numerics.continuum import ContinuumSettings
from stellarlsu.plugins.introspection import get_fitted_state
from stellarlsu.transforms import MatchResolution, Normalize, normalize

# A transform, and a value for one of its settings that changes its output on the batch below.
SETTING_CHANGES = [
    (Normalize, "continuum_settings_", "blocks_per_sigma", 1.0),
    (Normalize, "continuum_settings_", "truncation_sigmas", 1.0),
    (Normalize, "continuum_settings_", "min_mean_fraction", 0.9),
    (Normalize, "width_settings_", "min_pixels", 200),
    (Normalize, "width_settings_", "decimals", -2),
    (MatchResolution, "convolution_settings_", "truncation_sigmas", 1.0),
    (MatchResolution, "convolution_settings_", "min_sampled_sigma", 5.0),
    (MatchResolution, "convolution_settings_", "segment_pixels", 1000),
    (MatchResolution, "convolution_settings_", "sigma_tolerance", 0.5),
]


@pytest.fixture
def batch():
    flux = np.linspace(0.05, 2, 2000) * np.random.default_rng(0).normal(1, 0.1, (2, 2000))
    return Batch.create(np.linspace(4000, 6000, 2000), flux, resolving_power=[1000, 5000])


@pytest.mark.parametrize(("transform_class", "attribute", "name", "value"), SETTING_CHANGES)
def test_apply_reads_each_saved_setting(batch, transform_class, attribute, name, value):
    transform = transform_class().fit([batch[:1]])
    original = transform.apply(batch).flux
    getattr(transform, attribute)[name] = value
    assert abs(transform.apply(batch).flux - original).max() > 1e-3


@pytest.mark.parametrize("transform_class", [Normalize, MatchResolution])
def test_fitted_and_upgraded_transforms_ignore_changed_defaults(
    batch, transform_class, monkeypatch
):
    fitted = transform_class().fit([batch[:1]])
    expected = fitted.apply(batch).flux
    monkeypatch.setattr(ContinuumSettings.__new__, "__defaults__", (1.0, 1.0, 0.9))
    monkeypatch.setattr(ConvolutionSettings.__new__, "__defaults__", (1.0, 5.0, 1000, 0.5))
    monkeypatch.setattr(normalize, "_WIDTH_SETTINGS", {"min_pixels": 200, "decimals": -2})
    version_1_state = {k: v for k, v in get_fitted_state(fitted).items() if "settings" not in k}
    upgraded = transform_class()
    vars(upgraded).update(transform_class.upgrade_state(version_1_state, 1))
    np.testing.assert_array_equal(fitted.apply(batch).flux, expected)
    np.testing.assert_array_equal(upgraded.apply(batch).flux, expected)
    assert abs(transform_class().fit([batch[:1]]).apply(batch).flux - expected).max() > 1e-3
