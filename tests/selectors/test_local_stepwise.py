import numpy as np
import pytest
from sklearn.utils.estimator_checks import check_estimator

from stellarlsu import Model
from stellarlsu.selectors.local_stepwise import LocalStepwise, select_by_conditioning
lazy from stellarlsu.simulate import simulate_spectra


@pytest.mark.parametrize("seed", range(3))
def test_rank_one_updates_match_direct_conditioning(seed):
    rng = np.random.default_rng(seed)
    covariance = np.array([np.cov(rng.normal(size=(7, 12))) for _ in range(3)])
    loadings, noise = rng.normal(size=(5, 15)), rng.uniform(0.1, 2, (3, 15))
    region_weights = rng.uniform(size=3)

    def compute_label_variance(columns):
        rows = []
        for joint, region_noise in zip(covariance, noise, strict=True):
            selected_loadings = loadings[:, columns]
            cross = joint[:2, 2:] @ selected_loadings
            total = selected_loadings.T @ joint[2:, 2:] @ selected_loadings
            explained = cross @ np.linalg.solve(total + np.diag(region_noise[columns]), cross.T)
            rows.append(np.diag(joint[:2, :2] - explained))
        return np.array(rows)

    selected = []
    for _ in range(8):
        variance = compute_label_variance(selected)
        weights = region_weights[:, None] / np.sqrt(variance * variance.mean(axis=0))
        candidates = [column for column in range(15) if column not in selected]
        selected.append(
            min(
                candidates,
                key=lambda column: (weights * compute_label_variance([*selected, column])).sum(),
            )
        )
    assert (
        select_by_conditioning(covariance, loadings, noise, region_weights, 8).tolist() == selected
    )


def test_selects_feature_with_only_local_correlation():
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (600, 30))
    # The second label has a positive slope on column 7 in hot stars, and a negative one in cool.
    y = np.column_stack([X[:, 2], np.sign(X[:, 2]) * X[:, 7]])
    assert abs(np.corrcoef(X[:, 7], y[:, 1])[0, 1]) < 0.1
    assert LocalStepwise(2).fit(X, y).get_support(indices=True).tolist() == [2, 7]


def test_lower_feature_count_selects_prefix_of_order():
    X = np.random.default_rng(0).normal(size=(80, 20))
    y = X[:, :6] @ np.arange(12).reshape(6, 2)
    assert (LocalStepwise(9).fit(X, y).order_[:4] == LocalStepwise(4).fit(X, y).order_).all()


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_passes_sklearn_estimator_checks():
    check_estimator(LocalStepwise())


def test_sparse_preset_uses_153_features_with_bounded_error(training_stars, default_model):
    model = Model.sparse().fit(*training_stars)
    features = {feature for label in model.labels for feature in model.features(label)["feature"]}
    assert len(features) == 153
    # A ratio of MAEs needs thousands of stars for a standard error of 2%.
    spectra, labels = simulate_spectra(3000, seed=1)
    sparse, default = model.predict(spectra), default_model.predict(spectra)
    for label in model.labels:
        errors = [
            abs(table[label].value - labels[label].value).mean() for table in (sparse, default)
        ]
        assert errors[0] < 1.25 * errors[1]
