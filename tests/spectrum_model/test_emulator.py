import numpy as np
import pytest
from dense_fit import compute_central_differences, compute_responsibilities, emulate_scores
from sklearn.gaussian_process.kernels import Matern

from stellarlsu.spectrum_model.emulator import LabelWarp, compute_design, write_features
from stellarlsu.spectrum_model.training.emulator import compute_region_weights, train_emulator

NOISE = np.array([0.05, 0.02, 0.1])


def compute_true_scores(labels):
    x, y = labels.T
    return np.column_stack([np.exp(-2 * x) + y, np.sin(3 * x) * y, x - y * y])


def compute_error_std(emulator, labels):
    return (emulator.predict_scores(labels) - compute_true_scores(labels)).std(axis=0)


@pytest.fixture(scope="module")
def stars():
    rng = np.random.default_rng(0)
    labels = rng.uniform(size=(400, 2))
    return labels, rng.normal(compute_true_scores(labels), NOISE)


@pytest.fixture(scope="module")
def emulator(stars):
    return train_emulator(*stars, np.ones(400))


@pytest.fixture(params=[1, 3, 15])
def feature_arguments(request):
    """Random labels, a warp in which only the second label has zero curvature, and centers."""
    rng, label_count = np.random.default_rng(0), request.param
    low, high = [[-1], [0.5], [1], [-0.6]], [[1], [2], [4], [0.6]]
    warp = LabelWarp(*rng.uniform(low, high, (4, label_count)))
    warp.curvature[1:2] = 0
    return rng.normal(size=label_count), warp, rng.normal(0, 0.5, (label_count, 9))


def test_features_are_linear_terms_and_sklearn_matern_kernel(feature_arguments):
    labels, warp, centers = feature_arguments
    pairs = zip((labels - warp.mean) / warp.std, warp.curvature, strict=True)
    coordinates = np.array([(1 - np.exp(-b * u)) / b if b else u for u, b in pairs])
    coordinates /= warp.length_scale
    expected = np.r_[1, coordinates, Matern(nu=2.5)([coordinates], centers.T)[0]]
    np.testing.assert_allclose(compute_design(labels[None], warp, centers)[0], expected)


def test_feature_derivatives_match_finite_differences(feature_arguments):
    labels, warp, centers = feature_arguments
    features = np.full((1 + len(labels), 1 + sum(centers.shape)), np.nan)
    write_features(labels, warp, centers, features)
    expected = compute_central_differences(
        lambda point: compute_design(point[None], warp, centers)[0],
        labels,
        np.full(len(labels), 1e-5),
    )
    np.testing.assert_allclose(features[1:], expected, atol=1e-8)


def test_scores_match_dense_reference(emulator, stars):
    expected = [emulate_scores(emulator, labels) for labels in stars[0][:5]]
    np.testing.assert_allclose(emulator.predict_scores(stars[0][:5]), expected, atol=1e-6)


def test_training_recovers_mean_function_and_scatter(emulator):
    labels = np.random.default_rng(1).uniform(size=(300, 2))
    assert (compute_error_std(emulator, labels) < 0.4 * NOISE).all()
    responsibilities = np.mean([compute_responsibilities(emulator, row) for row in labels], axis=0)
    covariance = np.tensordot(responsibilities, emulator.score_covariances, 1)
    np.testing.assert_allclose(np.sqrt(np.diag(covariance)), NOISE, rtol=0.25)


def test_training_is_robust_to_mislabeled_stars(stars):
    labels, scores = stars[0].copy(), stars[1]
    labels[:20] = 1 - labels[:20]
    emulator = train_emulator(labels, scores, np.ones(400))
    assert (compute_error_std(emulator, stars[0]) < 0.5 * NOISE).all()


@pytest.mark.parametrize("labels", [[[0.2, 0.3], [0.7, 0.9]], [[30.0, -30.0], [-30.0, 30.0]]])
def test_region_weights_are_normalized_at_any_distance(emulator, labels):
    np.testing.assert_allclose(compute_region_weights(emulator, np.array(labels)).sum(axis=1), 1)
