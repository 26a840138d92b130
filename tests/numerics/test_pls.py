import numpy as np
import pls_oracles as oracle
import pytest
from numpy.testing import assert_allclose
from sklearn.cross_decomposition import PLSRegression
from sklearn.model_selection import ShuffleSplit, TimeSeriesSplit

from stellarlsu.numerics.pls import cross_validation
from stellarlsu.numerics.pls.cross_validation import CrossValidator
from stellarlsu.numerics.pls.problem import PLSProblem
from stellarlsu.plugins.settings import compute_fold_weights
from stellarlsu.selectors._projections import compute_projection_chains

STRATEGIES = [
    (is_batched, uses_gram) for is_batched in (False, True) for uses_gram in (False, True)
]


def make_validator(
    X, y, is_batched, uses_gram, scale=True, splits=None, min_components=1, max_components=4
):
    """Return a validator that is forced to use one strategy."""
    weights = compute_fold_weights(splits or oracle.make_splits(X), X, y, None, None)
    validator = CrossValidator(PLSProblem(X, y, scale), *weights, min_components, max_components)
    if uses_gram:
        validator.compute_gram()
    validator._amortize_gram_cost = lambda saving: None
    validator._estimate_batched_cost = lambda *sizes: 0 if is_batched else np.inf
    return validator


@pytest.mark.parametrize("scale", [True, False])
@pytest.mark.parametrize("shape", [(60, 40), (25, 90)])
def test_coefficients_match_sklearn(shape, scale):
    X, y = oracle.make_regression(*shape)
    problem = PLSProblem(X, y, scale)
    for n_components in (1, 5, 12):
        (actual,) = problem.unscale_coefficients(
            problem.fit_coefficients(np.arange(shape[1]), n_components)
        )
        assert_allclose(actual, oracle.fit_pls(X, y, n_components, scale).coef_[0], atol=1e-10)


@pytest.mark.parametrize("scale", [True, False])
def test_thirty_components_on_corn_match_sklearn(data, scale):
    corn = np.load(data / "nir/corn.npz")
    problem = PLSProblem(corn["X"], corn["y"], scale)
    expected = oracle.fit_pls(corn["X"], corn["y"], 30, scale).coef_[0]
    (actual,) = problem.unscale_coefficients(problem.fit_coefficients(np.arange(700), 30))
    assert_allclose(actual, expected, atol=1e-7 * np.abs(expected).max())


@pytest.mark.parametrize("scale", [True, False])
def test_multiple_targets_match_sklearn_pls2(scale):
    X, Y = oracle.make_three_label_regression()
    problem = PLSProblem(X, Y, scale)
    reference = PLSRegression(6, scale=scale, tol=1e-24, max_iter=5000).fit(
        X, oracle.standardize(Y)
    )
    actual = problem.unscale_coefficients(problem.fit_coefficients(np.arange(40), 6))
    assert_allclose(actual / Y.std(axis=0)[:, None], reference.coef_, atol=1e-9)


@pytest.mark.parametrize("make_data", [oracle.make_regression, oracle.make_three_label_regression])
@pytest.mark.parametrize("scale", [True, False])
def test_every_strategy_matches_reference_rmsecv_and_component_count(scale, make_data):
    X, y = make_data(noise=1)
    rng = np.random.default_rng(0)
    submodels = [np.sort(rng.permutation(40)[:size]) for size in (1, 3, 7, 18, 40)]
    expected = np.array(
        [
            [oracle.compute_rmsecv(X, y, columns, count, scale) for count in range(1, 5)]
            for columns in submodels
        ]
    )
    for strategy in STRATEGIES:
        errors, component_counts = make_validator(X, y, *strategy, scale).score_submodels(submodels)
        assert_allclose(errors, expected.min(axis=1), rtol=1e-10)
        assert component_counts.tolist() == (expected.argmin(axis=1) + 1).tolist()
        assert_allclose(
            make_validator(X, y, *strategy, scale, min_components=4)
            .score_submodels(submodels)
            .rmsecv,
            expected[:, 3],
        )


@pytest.mark.parametrize("uses_gram", [False, True])
def test_single_precision_is_accurate_for_small_flux_values(monkeypatch, uses_gram):
    monkeypatch.setattr(cross_validation, "_MAX_FLOAT64_ELEMENTS", 0)
    X, y = oracle.make_regression()
    submodels = [np.arange(40), np.arange(0, 40, 3), np.array([7, 29])]
    validator = make_validator(
        X * 1e-17, y, True, uses_gram, scale=False, min_components=8, max_components=8
    )
    expected = [oracle.compute_rmsecv(X, y, columns, 8, False) for columns in submodels]
    assert_allclose(validator.score_submodels(submodels).rmsecv, expected, rtol=1e-3)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_non_partitioning_folds_match_reference(strategy):
    X, y = oracle.make_regression()
    bootstrap = [(np.random.default_rng(0).integers(0, 40, 50), np.arange(40, 60))]
    shuffled = ShuffleSplit(3, test_size=0.2, train_size=0.5, random_state=0)
    for splits in (bootstrap, list(shuffled.split(X)), list(TimeSeriesSplit(2).split(X))):
        actual = (
            make_validator(X, y, *strategy, splits=splits, min_components=4)
            .score_submodels([np.arange(30)])
            .rmsecv
        )
        assert_allclose(actual, oracle.compute_rmsecv(X, y, np.arange(30), 4, splits=splits))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_components_beyond_rank_give_least_squares_error(strategy):
    X, y = oracle.make_regression(noise=1)
    X = X[:, [3, 20, 3, 20, 3, 0, 1]]
    # One column is constant, and one is constant on the first fold's training rows.
    X[:, 5], X[20:, 6] = 0.1, 0.3
    splits = oracle.make_splits(X)
    validator = make_validator(X, y, *strategy, min_components=6, max_components=6)
    residuals = []
    for train, test in splits:
        design = np.column_stack([np.ones(60), X[:, [0, 1, 6] if train[0] == 0 else [0, 1]]])
        residuals.append(design[test] @ np.linalg.lstsq(design[train], y[train])[0] - y[test])
    assert_allclose(
        validator.score_submodels([np.arange(7)]).rmsecv, np.sqrt(np.mean(np.square(residuals)))
    )


def test_resampled_coefficients_match_sklearn():
    X, y = oracle.make_regression()
    problem, rng = PLSProblem(X, y, True), np.random.default_rng(0)
    subsets = [rng.random(60) < 0.7 for _ in range(70)]
    actual = problem.unscale_coefficients(problem.fit_resampled_coefficients(subsets, 5))
    for i in (0, 40, 69):
        assert_allclose(
            actual[i], oracle.fit_pls(X[subsets[i]], y[subsets[i]], 5).coef_, atol=1e-11
        )


@pytest.mark.parametrize("seed", range(4))
def test_projection_chains_match_reference(seed):
    X = oracle.make_regression(15, 40, seed=seed)[0]
    X -= X.mean(axis=0)
    chains = compute_projection_chains(X.T @ X, np.arange(40), 16)
    assert chains[:, :13].tolist() == [
        oracle.compute_projection_chain(X, start, 13) for start in range(40)
    ]
    assert (chains[:, 13] >= 0).all()
    assert (chains[:, 14:] == -1).all()
