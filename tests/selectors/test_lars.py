import numpy as np
import pytest
from sklearn import linear_model
from sklearn.preprocessing import scale
from sklearn.utils.estimator_checks import parametrize_with_checks

from stellarlsu.errors import InputError
from stellarlsu.selectors import ElasticNet, ForwardStepwise, LassoLars, LassoLarsBS

FORWARD_SELECTORS = [LassoLars, LassoLarsBS, ForwardStepwise, ElasticNet]


def make_regression(seed, row_count=120, column_count=60):
    rng = np.random.default_rng(seed)
    X = 50 + rng.normal(size=(row_count, column_count)).cumsum(axis=1) * rng.uniform(
        0.1, 10, column_count
    )
    return X, scale(X) @ (
        rng.normal(size=column_count) * (rng.uniform(size=column_count) < 0.3)
    ) + rng.normal(0, 0.3, row_count)


def compute_ols_residual(X, y, X_new, y_new):
    return y_new - linear_model.LinearRegression().fit(X, y).predict(X_new)


@pytest.mark.parametrize("seed", range(4))
def test_lasso_path_with_dropped_features_matches_sklearn(seed):
    X, y = make_regression(seed)
    fitted = LassoLars(30).fit(X, y)
    alphas, _, coefs = linear_model.lars_path(scale(X), y - y.mean(), method="lasso")
    knot_count = len(fitted.alphas_)
    assert knot_count > 31
    assert fitted.alphas_ == pytest.approx(alphas[:knot_count], abs=1e-9)
    np.testing.assert_allclose(fitted.coef_path_, coefs[:, :knot_count], atol=1e-7)
    assert np.array_equal(fitted.get_support(), abs(coefs[:, knot_count - 1]) > 1e-12)


@pytest.mark.parametrize("seed", range(3))
def test_backward_elimination_matches_refitting_every_candidate(seed):
    X, y = make_regression(seed, row_count=200)
    train, validation = slice(120), slice(120, None)
    remaining, errors = LassoLars(25).fit(X[train], y[train]).get_support(indices=True).tolist(), []
    while len(remaining) > 5:
        subsets = [[j for j in remaining if j != dropped] for dropped in remaining]
        maes = [
            abs(
                compute_ols_residual(
                    X[train, subset], y[train], X[validation, subset], y[validation]
                )
            ).mean()
            for subset in subsets
        ]
        remaining = subsets[np.argmin(maes)]
        errors.append(min(maes))
    fitted = LassoLarsBS(5, n_candidates=25).fit(
        X[train], y[train], validation=(X[validation], y[validation])
    )
    assert fitted.get_support(indices=True).tolist() == remaining
    assert fitted.validation_mae_[1:] == pytest.approx(errors)


def test_validation_split_respects_groups():
    rng = np.random.default_rng(0)
    X, y = np.repeat(rng.normal(size=(40, 100)), 6, axis=0), np.repeat(rng.normal(size=40), 6)
    selector = LassoLarsBS(25, n_candidates=28)
    ungrouped_mae = selector.fit(X, y).validation_mae_[0]
    assert selector.fit(X, y, groups=np.repeat(range(40), 6)).validation_mae_[0] > max(
        0.6, 2 * ungrouped_mae
    )


def test_forward_stepwise_matches_brute_force_search():
    X, y = make_regression(0, column_count=25)
    selected = []
    for _ in range(6):
        trials = [[*selected, j] for j in range(25) if j not in selected]
        selected = min(
            trials, key=lambda trial: compute_ols_residual(X[:, trial], y, X[:, trial], y).var()
        )
    assert ForwardStepwise(6).fit(X, y).order_.tolist() == selected


def test_elastic_net_matches_sklearn():
    X, y = make_regression(0)
    fitted = ElasticNet(15, ridge=0.1).fit(X, y)
    l1 = fitted.alphas_[-1]
    reference = linear_model.ElasticNet(
        l1 + 0.1, l1_ratio=l1 / (l1 + 0.1), tol=1e-12, max_iter=10**5
    )
    assert fitted.coef_path_[:, -1] == pytest.approx(reference.fit(scale(X), y).coef_, abs=1e-7)


@pytest.mark.parametrize("selector", FORWARD_SELECTORS)
def test_selection_is_invariant_to_units_and_dtype(selector):
    X, y = make_regression(1)
    expected = selector(8).fit(X, y).get_support()
    assert np.array_equal(selector(8).fit(1e-17 * X, 1e-9 * y).get_support(), expected)
    X_float32 = (1e-17 * X).astype(np.float32)
    assert np.array_equal(selector(np.int64(8)).fit(X_float32, y).get_support(), expected)


@pytest.mark.parametrize("selector", [LassoLars, LassoLarsBS, ForwardStepwise])
def test_constant_duplicate_and_collinear_columns_are_skipped(selector):
    X, y = make_regression(2, column_count=12)
    X = np.column_stack([np.full(len(X), 0.1), X, X[:, :6], X[:, 0] - 2 * X[:, 5]])
    assert np.linalg.matrix_rank(scale(selector(12).fit_transform(X, y))) == 12
    assert selector(20).fit(X, y).get_support().all()
    assert selector(1).fit(X, y).get_support()[1:].sum() == 1


@pytest.mark.parametrize("selector", FORWARD_SELECTORS)
def test_selection_supports_more_columns_than_rows(selector):
    X = np.random.default_rng(0).normal(size=(60, 500))
    planted = [7, 80, 400]
    assert selector(3).fit(X, X[:, planted].sum(axis=1)).get_support(True).tolist() == planted
    with pytest.raises(InputError, match="Add stars"):
        selector(60).fit(X, X[:, 0])


@parametrize_with_checks([selector() for selector in FORWARD_SELECTORS])
def test_passes_sklearn_estimator_checks(estimator, check):
    check(estimator)
