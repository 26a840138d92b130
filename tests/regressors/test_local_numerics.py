import numpy as np
import pytest
from scipy.optimize import minimize_scalar
from sklearn.linear_model import Ridge

from stellarlsu.numerics.gates import Gate
from stellarlsu.numerics.ridge import compute_held_out_residuals, fit_ridge, solve_ridge


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_held_out_residuals_match_explicit_refits(rng):
    X, y, groups = rng.normal(size=(40, 12)), rng.normal(size=40), rng.integers(0, 25, 40)
    solution = solve_ridge(X.T @ X, y @ X, np.full(12, 2.0))
    expected = [
        y[i] - Ridge(2, fit_intercept=False).fit(X[groups != g], y[groups != g]).coef_ @ X[i]
        for i, g in enumerate(groups)
    ]
    assert compute_held_out_residuals(X, y, solution, groups)[0] == pytest.approx(expected)


def test_penalty_maximizes_the_marginal_likelihood(rng):
    X = rng.normal(size=(150, 60))
    y = X @ rng.normal(size=60) + 4 * rng.normal(size=150)

    def compute_negative_log_evidence(log_penalty):
        covariance = X @ X.T / np.exp(log_penalty) + np.eye(150)
        return 150 * np.log(y @ np.linalg.solve(covariance, y)) + np.linalg.slogdet(covariance)[1]

    expected = np.exp(minimize_scalar(compute_negative_log_evidence, bounds=(-5, 10)).x)
    assert fit_ridge(X, y, 150, np.full(60, 1e-3), [], 20).penalty == pytest.approx(
        expected, rel=0.1
    )


def test_uninformative_family_gets_a_larger_penalty(rng):
    X, family = rng.normal(size=(200, 60)), np.arange(60) // 30
    y = X[:, :30] @ rng.normal(size=30) + rng.normal(size=200)
    penalty = fit_ridge(X, y, 200, np.ones(60), [family], 20).penalty
    assert penalty[-1] > 100 * penalty[0]


def test_gate_functions_are_orthogonal_and_span_smooth_functions(rng):
    points = rng.uniform(-1, 1, (400, 2))
    values = Gate.fit(points, np.eye(2), 30)(points)
    assert np.corrcoef(values[:, 1:].T) == pytest.approx(np.eye(29), abs=1e-5)
    target = np.sin(2 * points[:, 0]) * points[:, 1]
    assert values @ np.linalg.lstsq(values, target)[0] == pytest.approx(target, abs=0.02)
