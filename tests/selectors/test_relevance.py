import numpy as np
import pytest
from sklearn.utils.estimator_checks import check_estimator

from stellarlsu.core.features import Features
from stellarlsu.regressors import LocalLinear
from stellarlsu.selectors.relevance import Relevance


@pytest.fixture(scope="module")
def noisy_fit():
    rng = np.random.default_rng(0)
    y, X = rng.normal(size=(300, 1)), rng.normal(size=(300, 600))
    X[:, 100:120] += y
    X[:, 400:500] += 30 * rng.normal(size=(300, 100))
    y[0] += 10
    edges = np.linspace(4000, 5000, 601)
    return X, y, Relevance().fit(X, y, features=Features(X[:0], edges[:-1], edges[1:]))


def test_downweights_high_variance_uninformative_features(noisy_fit):
    X, y, selector = noisy_fit
    assert selector.get_support()[100:120].all()
    centered = selector.transform((X - X.mean(axis=0)) * selector.feature_weight_)
    leading = np.linalg.svd(centered, full_matrices=False)[0][:, 0]
    assert abs(np.corrcoef(leading[1:], y[1:, 0])[0, 1]) > 0.95


def test_label_outlier_has_lowest_weight(noisy_fit):
    _, _, selector = noisy_fit
    assert selector.outlier_weight_.argmin() == 0


def test_outlier_weights_align_with_input_despite_unlabeled_row():
    X = np.random.default_rng(0).normal(size=(80, 5))
    y = X[:, :2].copy()
    y[3], y[7] = np.nan, 9
    selector = Relevance().fit(X, y, noise=np.ones(80))
    assert (len(selector.outlier_weight_), selector.outlier_weight_.argmin()) == (80, 7)


def test_weights_match_those_computed_by_local_linear():
    X = np.random.default_rng(0).uniform(-1, 1, (100, 12))
    y, selector = np.column_stack([X[:, 0] * X[:, 1], X[:, 1]]), Relevance()
    selector.fit(X, y)
    weights = {"feature_weight": selector.feature_weight_}
    weights |= {"outlier_weight": selector.outlier_weight_}
    regressor = LocalLinear().fit(X, y, cross_validate=False, **weights)
    assert regressor.predict(X) == pytest.approx(LocalLinear().fit(X, y).predict(X))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_passes_sklearn_estimator_checks():
    check_estimator(Relevance())
