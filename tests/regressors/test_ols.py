import numpy as np
import pytest
from sklearn.linear_model import LinearRegression

from stellarlsu.errors import InputError
from stellarlsu.regressors import OLS

RNG = np.random.default_rng(0)
X, Y, WEIGHT = 1e4 + RNG.normal(size=(90, 6)), RNG.normal(size=90), RNG.uniform(size=90)


def test_weighted_fit_matches_scikit_learn():
    regressor, oracle = OLS().fit(X, Y, WEIGHT), LinearRegression().fit(X, Y, WEIGHT)
    assert regressor.coef_ == pytest.approx(oracle.coef_)
    assert regressor.predict(X) == pytest.approx(oracle.predict(X))


def test_chunked_fit_matches_a_single_fit():
    first, second = (OLS().tally(X[rows], Y[rows])[0] for rows in (slice(3), slice(3, None)))
    assert OLS().refit([first + second]).predict(X) == pytest.approx(OLS().fit(X, Y).predict(X))


def test_handles_tiny_constant_and_duplicate_columns():
    degenerate = 1e-17 * np.column_stack([X, X[:, 0], np.full(90, 0.3)])
    assert OLS().fit(degenerate, Y).predict(degenerate) == pytest.approx(OLS().fit(X, Y).predict(X))


def test_too_few_stars_raises():
    with pytest.raises(InputError, match="more stars"):
        OLS().fit(X[:6], Y[:6])
