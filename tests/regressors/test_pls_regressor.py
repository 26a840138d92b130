import subprocess
import sys

import numpy as np
import pls_oracles as oracle
import pytest
from numpy.testing import assert_allclose
from sklearn.model_selection import GridSearchCV

from stellarlsu.errors import InputError
from stellarlsu.regressors import PLS

X, Y = oracle.make_regression(noise=1)


@pytest.mark.parametrize("scale", [True, False])
def test_fit_and_refit_match_scikit_learn(scale):
    expected = oracle.fit_pls(X, Y, 5, scale).predict(X)
    assert_allclose(PLS(5, scale).fit(X, Y).predict(X), expected)
    assert_allclose(PLS(5, scale).fit(X * 1e-17, Y).predict(X * 1e-17), expected)
    regressor = PLS(5, scale).fit(X[:20], Y[:20])
    total = regressor.tally(X[:20], Y[:20])[0] + regressor.tally(X[20:], Y[20:])[0]
    assert_allclose(regressor.refit([total]).predict(X), expected)


def test_cross_validation_selects_the_component_count():
    errors = [oracle.compute_rmsecv(X, Y, slice(None), count) for count in range(1, 21)]
    assert PLS(cv=oracle.make_splits(X)).fit(X, Y).n_components_ == np.argmin(errors) + 1


def test_integer_weights_equal_repeated_rows():
    weight = np.random.default_rng(0).integers(0, 4, 60)
    rows = np.repeat(np.arange(60), weight)
    expected = oracle.fit_pls(X[rows], Y[rows], 4).predict(X)
    weighted = PLS(4).fit(X, Y, sample_weight=weight)
    assert_allclose(weighted.predict(X), expected)
    assert_allclose(weighted.refit(weighted.tally(X, Y, weight)).predict(X), expected)
    splits = [
        [np.flatnonzero(np.isin(rows, subset)) for subset in split]
        for split in oracle.make_splits(X)
    ]
    repeated = PLS(cv=splits).fit(X[rows], Y[rows])
    assert_allclose(PLS(cv=oracle.make_splits(X)).fit(X, Y, weight).coef_, repeated.coef_)


def test_groups_prevent_overfitting_to_repeat_observations():
    rows = np.repeat(np.arange(30), 3)
    grouped = PLS().fit(X[rows], Y[rows], groups=rows).n_components_
    assert grouped < 10 < PLS().fit(X[rows], Y[rows]).n_components_


def test_constant_target_and_column_get_zero_coefficients():
    assert_allclose(PLS().fit(X, np.full(60, 0.1)).predict(X), 0.1)
    assert PLS().fit(np.column_stack([X, np.full(60, 0.1)]), Y).coef_[-1] == 0


def test_works_in_a_grid_search():
    search = GridSearchCV(PLS(), {"n_components": [1, 8]}, cv=3).fit(*oracle.make_regression())
    assert search.best_params_ == {"n_components": 8}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((X * np.nan, Y), "NaN"),
        ((X, Y[1:]), r"got \(60, 40\) and \(59,\)"),
        ((X, Y, -np.ones(60)), "sample_weight"),
        ((X, Y, None, np.zeros(60)), "two groups"),
    ],
)
def test_invalid_input_raises_a_specific_error(arguments, message):
    with pytest.raises(InputError, match=message):
        PLS().fit(*arguments)


def test_predict_imports_no_scikit_learn_scipy_or_numba():
    code = (
        "import sys, numpy; from stellarlsu.regressors import PLS; pls = PLS();"
        "pls.coef_, pls.intercept_ = numpy.ones(2), 0; pls.predict([[1, 2]]);"
        "print({'sklearn', 'scipy', 'numba'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
