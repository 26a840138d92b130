"""Joint selection: one set of features for several labels."""

from itertools import islice

import numpy as np
import pls_oracles as oracle
import pytest
from numpy.testing import assert_allclose
from pls_oracles import FAST_PARAMETERS
from scipy.linalg import hadamard
from sklearn import linear_model
from sklearn.utils.estimator_checks import estimator_checks_generator

from stellarlsu.errors import InputError
from stellarlsu.plugins import create
from stellarlsu.selectors import (
    CARS,
    MCUVE,
    VIP,
    VISSA,
    Chain,
    LassoLars,
    MultiTaskLasso,
    RandomFrog,
)

X, Y = oracle.make_three_label_regression(noise=0.3)
REFERENCE_PARAMETERS = {
    "n_components": 4,
    "scale": True,
    "cv": oracle.make_splits(X),
    "random_state": 5,
}
parametrize_selectors = pytest.mark.parametrize("name", [*FAST_PARAMETERS, "multi_task_lasso"])


def make_selector(name, count):
    if name == "multi_task_lasso":
        return MultiTaskLasso(count)
    return create(
        "selectors", {"name": name, **FAST_PARAMETERS[name], "n_features_to_select": count}
    )


def select_columns(selector, X=X, y=Y, groups=None):
    return selector.fit(X, y, groups).get_support(indices=True).tolist()


def make_rng():
    return np.random.default_rng(REFERENCE_PARAMETERS["random_state"])


@parametrize_selectors
def test_selection_is_invariant_to_label_units_and_order(name):
    selector = make_selector(name, 6)
    expected = select_columns(selector)
    assert selector.joint
    assert (len(expected), selector.scores_.shape) == (6, (40,))
    assert select_columns(selector, X * 1e-17, Y[:, ::-1] * [1e-9, -3, 1e6]) == expected


@parametrize_selectors
def test_single_or_duplicated_label_column_matches_1d_target(name):
    selector, y = make_selector(name, 6), Y[:, 0]
    expected = select_columns(selector, X, y)
    assert select_columns(selector, X, y[:, None]) == expected
    assert select_columns(selector, X, np.column_stack([y, -2 * y])) == expected


@parametrize_selectors
def test_unlabeled_rows_are_ignored(name):
    with_nan, groups = Y.copy(), np.arange(60) // 2
    with_nan[:10] = with_nan[20:30, 1] = np.nan
    expected = select_columns(make_selector(name, 6), X[10:], with_nan[10:], groups[10:])
    assert select_columns(make_selector(name, 6), X, with_nan, groups) == expected
    assert np.isnan(with_nan[20:30, 1]).all()


@parametrize_selectors
def test_exact_fit_of_orthogonal_columns_has_finite_scores(name):
    X = hadamard(64)[:, 1:41].astype(float)
    selector = make_selector(name, 3).fit(X, X[:, 4:7])
    assert selector.support_.sum() == 3
    assert np.isfinite(selector.scores_).all()


@pytest.mark.parametrize(
    "selector", [MCUVE(3), CARS(3), RandomFrog(3), MultiTaskLasso(3)], ids=repr
)
def test_planted_features_are_recovered_with_systematically_missing_label(selector):
    X, Y = oracle.make_three_label_regression(300)
    assert select_columns(selector, X, Y) == [7, 18, 29]
    Y[X[:, 2] > np.median(X[:, 2]), 1] = np.nan
    assert select_columns(selector, X, Y) == [7, 18, 29]


def test_vip_matches_reference():
    weights, explained = oracle.fit_pls2(X, oracle.standardize(Y), 4)[2:]
    expected = np.sqrt(40 * explained @ weights**2 / explained.sum())
    assert_allclose(VIP(**REFERENCE_PARAMETERS).fit(X, Y).scores_, expected)


def test_mcuve_matches_reference():
    subsets = islice(oracle.iter_row_subsets(60, 5, make_rng()), 20)
    coef = np.array(
        [oracle.fit_pls2(X[rows], oracle.standardize(Y)[rows], 4)[0] for rows in subsets]
    )
    selector = MCUVE(n_subsets=20, **REFERENCE_PARAMETERS).fit(X, Y)
    assert_allclose(selector.scores_, np.linalg.norm(coef.mean(0) / coef.std(0), axis=0))
    assert_allclose(selector.history_["coef"], coef * Y.std(axis=0)[:, None])


def test_stochastic_searches_match_reference():
    cars = CARS(4, n_runs=3, n_rounds=6, **REFERENCE_PARAMETERS).fit(X, Y)
    assert_allclose(cars.history_["rmsecv"], oracle.run_cars(X, Y, 4, 4, 3, 6, make_rng())[1])
    random_frog = RandomFrog(6, n_iterations=60, max_features=12, **REFERENCE_PARAMETERS).fit(X, Y)
    assert_allclose(random_frog.scores_, oracle.run_random_frog(X, Y, 6, 12, 1, 4, 60, make_rng()))
    vissa = VISSA(4, n_submodels=20, best_share=0.2, **REFERENCE_PARAMETERS).fit(X, Y)
    assert_allclose(vissa.history_["weights"], oracle.run_vissa(X, Y, 4, 4, 20, 4, make_rng()))


def test_chain_is_joint_only_if_all_stages_are():
    assert Chain(["vip", MultiTaskLasso()]).joint
    assert not Chain(["vip", "lasso_lars"]).joint
    for selector in (Chain(["vip", "lasso_lars"]), LassoLars()):
        with pytest.raises(ValueError, match="1d array"):
            selector.fit(X, Y)


@pytest.mark.parametrize("value", [1.0, np.nan])
def test_constant_or_missing_label_is_named_in_error(value):
    with pytest.raises(InputError, match="column 1 is constant or missing"):
        VIP().fit(X, np.column_stack([Y[:, 0], np.full(60, value)]))


def test_invalid_labels_and_splits_raise_descriptive_errors():
    with pytest.raises(ValueError, match="infinity"):
        VIP().fit(X, np.vstack([Y[1:], [np.inf, 1, 1]]))
    with pytest.raises(ValueError, match="inconsistent numbers"):
        VIP().fit(X, Y[1:])
    with pytest.raises(InputError, match="59 rows that have a label"):
        VIP(cv=REFERENCE_PARAMETERS["cv"]).fit(X, np.vstack([Y[1:], np.full(3, np.nan)]))


@pytest.mark.parametrize(("seed", "count"), [(0, 1), (1, 5), (2, 20), (3, 40)])
def test_multi_task_lasso_matches_sklearn(seed, count):
    X, Y = oracle.make_three_label_regression(seed=seed, noise=0.5)
    selector = MultiTaskLasso(count).fit(X, Y)
    reference = linear_model.MultiTaskLasso(selector.alpha_, tol=1e-12, max_iter=100_000)
    reference.fit(oracle.standardize(X), oracle.standardize(Y))
    assert_allclose(selector.coef_, reference.coef_, atol=1e-5)
    assert (selector.support_ == reference.coef_.any(axis=0)).all()


@pytest.mark.parametrize("count", [5, 30, 70])
def test_multi_task_lasso_satisfies_kkt_conditions_on_collinear_spectra(data, count):
    corn = np.load(data / "nir/corn.npz")
    selector = MultiTaskLasso(count).fit(corn["X"], corn["Y"])
    X, Y = oracle.standardize(corn["X"]), oracle.standardize(corn["Y"])
    relative_gradient = (
        np.linalg.norm((Y - X @ selector.coef_.T).T @ X / len(X), axis=0) / selector.alpha_
    )
    assert np.count_nonzero(selector.scores_) == count
    assert_allclose(relative_gradient[selector.support_], 1, atol=1e-4)
    assert relative_gradient.max() < 1 + 1e-4


def test_multi_task_lasso_handles_duplicate_and_constant_columns():
    X_collinear = np.column_stack([np.ones(60), X[:, [7, 18, 29]], -X[:, [7, 18, 29]], X[:, 0]])
    for count in range(1, 8):
        selected = select_columns(MultiTaskLasso(count), X_collinear)
        assert len(selected) == count
        assert 0 not in selected
    assert (
        np.linalg.matrix_rank(X_collinear[:, select_columns(MultiTaskLasso(3), X_collinear)]) == 3
    )


def test_multi_task_lasso_with_one_label_matches_lasso_lars():
    assert select_columns(MultiTaskLasso(12), X, Y[:, 0]) == select_columns(
        LassoLars(12), X, Y[:, 0]
    )


def test_multi_task_lasso_passes_sklearn_estimator_checks():
    for selector, check in estimator_checks_generator(MultiTaskLasso()):
        if "array_api" not in check.func.__name__:
            check(selector)
