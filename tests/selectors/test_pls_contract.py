"""The contract that every PLS selector satisfies."""

import numpy as np
import pls_oracles as oracle
import pytest
from numpy.testing import assert_allclose
from pls_oracles import FAST_PARAMETERS
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.pipeline import Pipeline
from sklearn.utils.estimator_checks import estimator_checks_generator
from threadpoolctl import threadpool_limits

from stellarlsu.errors import InputError
from stellarlsu.numerics.pls import cross_validation
from stellarlsu.plugins import create
from stellarlsu.plugins.settings import compute_fold_weights
from stellarlsu.regressors import PLS
from stellarlsu.selectors import MCUVE, VIP, Chain

parametrize_selectors = pytest.mark.parametrize("name", FAST_PARAMETERS)
parametrize_selectors_except_chain = pytest.mark.parametrize("name", list(FAST_PARAMETERS)[:-1])
X, Y = oracle.make_regression(noise=0.3)


def make_selector(name, count=None, **parameters):
    return create(
        "selectors",
        {"name": name, **FAST_PARAMETERS[name], "n_features_to_select": count, **parameters},
    )


def select_columns(selector, X=X, y=Y, groups=None):
    return selector.fit(X, y, groups).get_support(indices=True).tolist()


@parametrize_selectors
def test_passes_sklearn_estimator_checks(name):
    for selector, check in estimator_checks_generator(make_selector(name)):
        if "array_api" not in check.func.__name__:
            check(selector)


@parametrize_selectors
def test_supports_grid_search_in_pipeline(name):
    pipeline = Pipeline([("select", make_selector(name)), ("fit", PLS())])
    search = GridSearchCV(pipeline, {"select__n_features_to_select": [1, 25]}, cv=2).fit(X, Y)
    assert search.best_params_ == {"select__n_features_to_select": 25}


@parametrize_selectors
def test_selects_requested_count_and_sets_scores_and_history(name):
    for count in (1, np.int32(7), np.uint8(39), 40):
        selector = make_selector(name, count)
        assert len(select_columns(selector)) == count
        assert selector.scores_.shape == (40,)
        assert np.isfinite(selector.scores_).all()
        assert len({len(values) for values in selector.history_.values()}) == 1
    assert len(select_columns(make_selector(name, 5), X[:12], Y[:12])) == 5
    assert len(select_columns(make_selector(name, 40), X[:12], Y[:12])) == 40
    assert select_columns(make_selector(name), X[:, :1]) == [0]


@parametrize_selectors_except_chain
@pytest.mark.parametrize("scale", [True, False, None])
def test_selection_is_invariant_to_units_dtype_and_memory_layout(name, scale):
    selector = make_selector(name, 6, scale=scale)
    expected = select_columns(selector)
    assert select_columns(selector, X * 1e-17, Y * 1e6 + 5000) == expected
    assert select_columns(selector, np.asfortranarray(X), Y * 1e-12) == expected
    assert (
        select_columns(selector, (X * 1e-17).astype(np.float32), Y.astype(np.float32)) == expected
    )


@parametrize_selectors
def test_constant_columns_are_skipped(name):
    padded = np.pad(X, [(0, 0), (6, 6)], constant_values=0.1)
    selected = select_columns(make_selector(name, 6), padded)
    assert len(selected) == 6
    assert 6 <= min(selected) < max(selected) < 46


@parametrize_selectors
def test_duplicate_and_collinear_columns_preserve_r2(name):
    base = X[:, [7, 29, 18]]
    X_collinear = np.column_stack([base, base, base @ [1, 2, 3], -base, base @ [1, -1, 0]])
    parameters = {"selectors": ["vip", "cars"]} if name == "chain" else {}
    X_selected = make_selector(name, 3 if name == "spa" else 8, **parameters).fit_transform(
        X_collinear, Y
    )
    assert PLS().fit(X_selected, Y).score(X_selected, Y) > 0.95 * PLS().fit(base, Y).score(base, Y)


@parametrize_selectors
def test_invalid_input_raises_descriptive_error(name):
    with_nan = X.copy()
    with_nan[3, 4] = np.nan
    for count, features, target, message in [
        (3, with_nan, Y, "NaN"),
        (3, X, with_nan[:, 4], "NaN"),
        (3, X, np.ones(60), "target is constant"),
        (3, np.ones_like(X), Y, "Every feature is constant"),
        (0, X, Y, "Ask for 1 to 40"),
        (41, X, Y, "Ask for 1 to 40"),
        (2.5, X, Y, "n_features_to_select must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            make_selector(name, count).fit(features, target)


@pytest.mark.parametrize(
    ("name", "parameter", "value"),
    [
        ("vip", "n_components", 0),
        ("vip", "cv", 1),
        ("vip", "cv", "five"),
        ("vip", "cv", []),
        ("vip", "cv", [([0, 1], [2])] * 2001),
        ("vip", "n_jobs", 0),
        ("vip", "random_state", -1),
        ("vip", "threshold", 99),
        ("mcuve", "n_subsets", 1),
        ("mcuve", "subset_share", 1),
        ("cars", "n_rounds", 0),
        ("random_frog", "max_features", 2),
        ("interval_random_frog", "shortlist", 0),
        ("vissa", "best_share", 5),
        ("forward_ipls", "interval_width", 0.5),
        ("backward_ipls", "drop_share", 2),
        ("chain", "selectors", "vip"),
    ],
)
def test_invalid_parameter_is_named_in_error(name, parameter, value):
    with pytest.raises(InputError, match=parameter):
        make_selector(name, **{parameter: value}).fit(X, Y)


def test_vip_rejects_count_with_threshold():
    with pytest.raises(InputError, match="only one"):
        VIP(3, threshold=1).fit(X, Y)


@parametrize_selectors_except_chain
def test_results_are_independent_of_thread_count(name, monkeypatch):
    monkeypatch.setattr(cross_validation, "_MAX_FLOAT64_ELEMENTS", 1e4)
    X, y = oracle.make_regression(400, 300)
    overrides = {"mcuve": {"n_subsets": 130}, "vissa": {"n_submodels": 130, "max_iter": 2}}
    parameters = overrides.get(name, {}) | ({"interval_width": 4} if "_ipls" in name else {})
    fits = []
    for thread_count in (1, 3):
        with threadpool_limits(min(thread_count, 2)):
            fits.append(
                make_selector(name, 12, n_jobs=thread_count, n_components=4, **parameters).fit(X, y)
            )
    assert (fits[0].support_ == fits[1].support_).all()
    assert (fits[0].scores_ == fits[1].scores_).all()
    assert all((fits[0].history_[key] == fits[1].history_[key]).all() for key in fits[0].history_)


@parametrize_selectors_except_chain
def test_cv_accepts_group_splitter(name):
    groups = np.repeat([f"star {i}" for i in range(20)], 3)
    splits = list(GroupKFold(4).split(X, Y, groups))
    by_splitter = make_selector(name, 5, cv=GroupKFold(4)).fit(X, Y, groups)
    assert_allclose(
        by_splitter.scores_, make_selector(name, 5, cv=splits).fit(X, Y, groups).scores_
    )


def test_integer_cv_and_row_subsets_respect_groups():
    groups = np.repeat(np.arange(12), 5)
    train, test = compute_fold_weights(5, X, Y, groups, np.random.default_rng(0))
    assert (test.sum(axis=0) == 1).all()
    assert (train + test == 1).all()
    assert (np.ptp(test.reshape(5, 12, 5), axis=2) == 0).all()
    assert set(MCUVE(2).fit(X, Y, groups).history_["n_rows"]) == {50}
    assert set(Chain(["mcuve"], 2).fit(X, Y, groups).selectors_[0].history_["n_rows"]) == {50}
