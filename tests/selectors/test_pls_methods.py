"""Each PLS selector against its reference implementation, published results and known defects."""

import numpy as np
import pls_oracles as oracle
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import hadamard
from sklearn.feature_selection import SelectKBest, f_regression

from stellarlsu.errors import InputError
from stellarlsu.selectors import (
    CARS,
    IPLS,
    MCUVE,
    SPA,
    VIP,
    VISSA,
    BackwardIPLS,
    Chain,
    ForwardIPLS,
    IntervalRandomFrog,
    RandomFrog,
)
from stellarlsu.selectors.vissa import sample_submodels

X, Y = oracle.make_regression(noise=0.3)
REFERENCE_PARAMETERS = {
    "n_components": 3,
    "scale": True,
    "cv": oracle.make_splits(X),
    "random_state": 5,
}


def make_rng():
    return np.random.default_rng(REFERENCE_PARAMETERS["random_state"])


def select_columns(selector, X=X, y=Y):
    return selector.fit(X, y).get_support(indices=True).tolist()


@pytest.mark.parametrize("scale", [True, False])
def test_vip_matches_reference(scale):
    expected = oracle.compute_vip_scores(X, Y, 8, scale)
    selector = VIP(threshold=1, n_components=8, scale=scale)
    assert select_columns(selector) == np.flatnonzero(expected > 1).tolist()
    assert_allclose(selector.scores_, expected)
    assert select_columns(VIP(5, n_components=8, scale=scale)) == sorted(np.argsort(-expected)[:5])


def test_vip_matches_stored_gasoline_scores(data):
    gasoline = np.load(data / "nir/gasoline.npz")
    for name, expected in np.load(data / "nir/vip_reference_gasoline.npz").items():
        _, count, selector_class = name.split("_")
        selector = VIP(n_components=int(count[1:]), scale=selector_class == "autoscaled")
        assert_allclose(selector.fit(gasoline["X"], gasoline["y"]).scores_, expected, rtol=1e-8)


def test_component_count_minimizes_rmsecv():
    errors = [oracle.compute_rmsecv(X, Y, slice(None), count) for count in range(1, 16)]
    for selector_class in (VIP, MCUVE):
        assert (
            selector_class(cv=REFERENCE_PARAMETERS["cv"], scale=True).fit(X, Y).n_components_
            == np.argmin(errors) + 1
            > 2
        )


def test_mcuve_matches_reference():
    expected = oracle.compute_mcuve_scores(X, Y, 3, 20, make_rng())
    selector = MCUVE(5, n_subsets=20, **REFERENCE_PARAMETERS)
    assert select_columns(selector) == sorted(np.argsort(-expected)[:5])
    assert_allclose(selector.scores_, expected)


def test_mcuve_ranks_constant_column_last():
    selector = MCUVE(40).fit(np.insert(X, 4, 0.1, axis=1), Y)
    assert selector.scores_[4] == 0
    assert not selector.support_[4]


def test_cars_matches_reference():
    subsets, errors = oracle.run_cars(X, Y, 4, 3, 3, 6, make_rng())
    selector = CARS(4, n_runs=3, n_rounds=6, **REFERENCE_PARAMETERS)
    assert select_columns(selector) == subsets[-1][errors[-1].argmin()].tolist()
    assert_allclose(selector.history_["rmsecv"], errors)


def test_cars_without_feature_count_selects_best_round():
    X, y = oracle.make_regression(planted=(3, 12, 25, 36))
    subsets, errors = oracle.run_cars(X, y, 2, 3, 2, 8, make_rng())
    best_round, best_run = np.unravel_index(errors.argmin(), errors.shape)
    assert best_round < 7
    assert (
        select_columns(CARS(n_runs=2, n_rounds=8, **REFERENCE_PARAMETERS), X, y)
        == subsets[best_round][best_run].tolist()
    )


def test_cars_handles_fewer_nonzero_weights_than_requested_features():
    # Orthogonal columns, so that all coefficients but one are exactly zero.
    X = hadamard(32)[:, 1:12].astype(float)
    X[:, 6:] = 1
    selected = select_columns(CARS(8, n_runs=2, n_rounds=5), X, X[:, 2])
    assert len(selected) == 8
    assert selected[:6] == list(range(6))


def test_cars_selects_water_bands_of_corn(data):
    corn = np.load(data / "nir/corn.npz")
    selector = CARS(2)
    assert select_columns(selector, corn["X"], corn["y"]) == [404, 504]
    assert selector.history_["rmsecv"][-1].min() <= 0.0006
    assert {404, 504} <= set(select_columns(CARS(), corn["X"], corn["y"]))


@pytest.mark.parametrize("scale", [True, False])
def test_spa_matches_reference(scale):
    centered = (X - X.mean(axis=0)) / (X.std(axis=0) if scale else 1)
    chains = [oracle.compute_projection_chain(centered, start, 5) for start in range(40)]
    errors = [oracle.compute_rmsecv(X, Y, chain, 3, scale) for chain in chains]
    selector = SPA(5, **REFERENCE_PARAMETERS | {"scale": scale}).fit(X, Y)
    assert_allclose(selector.history_["rmsecv"], errors)
    assert sorted(selector.order_) == sorted(chains[np.argmin(errors)])
    assert selector.order_.tolist() == chains[selector.order_[0]]
    # transform returns the columns in index order, not in order of selection.
    assert selector.order_.tolist() != sorted(selector.order_)
    assert (selector.transform(X) == X[:, np.sort(selector.order_)]).all()


def test_spa_selects_one_column_per_collinear_block():
    blocks = np.repeat(make_rng().normal(size=(60, 4)), 10, axis=1)
    X = blocks + 0.01 * np.random.default_rng(1).normal(size=blocks.shape)
    assert [column // 10 for column in select_columns(SPA(4), X, blocks.sum(axis=1))] == [
        0,
        1,
        2,
        3,
    ]


def test_spa_rejects_feature_count_above_rank():
    low_rank = X[:, :3] @ make_rng().normal(size=(3, 30))
    with pytest.raises(InputError, match="Only 3 of the features"):
        SPA(4).fit(low_rank, Y)
    with pytest.raises(InputError, match="Only 9 of the features"):
        SPA(10).fit(X[:10], Y[:10])
    assert len(select_columns(SPA(), low_rank)) == 3


def test_spa_rejects_too_many_columns():
    with pytest.raises(InputError, match="at most 20,000"):
        SPA(2).fit(make_rng().normal(size=(5, 20_001)), Y[:5])


def test_random_frog_matches_reference():
    # Shrinking by the wrong columns' coefficients would make the two chains diverge.
    selector = RandomFrog(6, n_iterations=60, max_features=12, **REFERENCE_PARAMETERS).fit(X, Y)
    assert_allclose(selector.scores_, oracle.run_random_frog(X, Y, 6, 12, 1, 3, 60, make_rng()))
    assert {-1, 1} <= set(np.sign(np.diff(selector.history_["size"])))
    assert selector.scores_[selector.support_].min() >= selector.scores_[~selector.support_].max()


def test_random_frog_component_count_increases_and_decreases():
    history = RandomFrog(3, n_iterations=500).fit(X, Y).history_
    assert {-1, 1} <= set(np.sign(np.diff(history["n_components"])))


def test_interval_random_frog_matches_reference():
    selector = IntervalRandomFrog(
        9, interval_width=3, n_iterations=50, max_features=18, **REFERENCE_PARAMETERS
    )
    frequencies = oracle.run_random_frog(X, Y, 3, 6, 3, 3, 50, make_rng())
    expected = [frequencies[max(0, column - 2) : column + 1].max() for column in range(40)]
    assert_allclose(selector.set_params(shortlist=None).fit(X, Y).scores_, expected)
    assert selector.scores_[selector.support_].min() >= selector.scores_[~selector.support_].max()

    windows, columns = [list(range(start, start + 3)) for start in range(38)], []
    while len(columns) < 9:
        trials = [list(dict.fromkeys(columns + window)) for window in windows]
        errors = [oracle.compute_rmsecv(X, Y, trial, 3) for trial in trials]
        columns = trials[np.argmin(errors)]
        del windows[np.argmin(errors)]
    assert select_columns(selector.set_params(shortlist=13)) == sorted(columns[:9])


def test_interval_random_frog_default_cap_is_twenty_windows():
    X, y = oracle.make_regression(200, 300, range(5, 300, 10))
    selector = IntervalRandomFrog(8, interval_width=4, n_iterations=300).fit(X, y)
    assert selector.history_["size"].max() == 20


@pytest.mark.parametrize(("nuisance_variance", "scale"), [("high", True), ("low", False)])
def test_cross_validation_selects_scaling(nuisance_variance, scale):
    # Centering favors high-variance columns. Scaling amplifies low-variance ones, here noisy y.
    X = make_rng().normal(size=(60, 40))
    y = X[:, :3].sum(axis=1)
    X[:, 3:] = 30 * X[:, 3:] if nuisance_variance == "high" else 0.01 * (X[:, 3:] + y[:, None])
    parameters = {"n_components": 1, "cv": REFERENCE_PARAMETERS["cv"]}
    automatic, explicit = VIP(3, scale=None, **parameters), VIP(3, scale=scale, **parameters)
    assert select_columns(automatic, X, y) == select_columns(explicit, X, y) == [0, 1, 2]
    assert select_columns(VIP(3, scale=not scale, **parameters), X, y) != [0, 1, 2]
    assert (automatic.scale, automatic.scale_) == (None, scale)
    assert_allclose(automatic.scores_, explicit.scores_)


def test_both_scalings_share_single_use_cv_iterator():
    assert select_columns(MCUVE(5, cv=iter(REFERENCE_PARAMETERS["cv"]))) == select_columns(
        MCUVE(5, cv=REFERENCE_PARAMETERS["cv"])
    )


def test_vissa_matches_reference():
    selector = VISSA(4, n_submodels=20, best_share=0.2, **REFERENCE_PARAMETERS).fit(X, Y)
    assert_allclose(selector.history_["weights"], oracle.run_vissa(X, Y, 4, 3, 20, 4, make_rng()))
    assert selector.history_["pass"].max() > 0


def test_vissa_inclusion_frequencies_equal_weights():
    masks = sample_submodels(np.array([0, 0.2, 0.5, 0.5, 1]), 50, make_rng())
    assert masks.sum(axis=0).tolist() == [0, 10, 25, 25, 50]
    assert (masks[:, 2] != masks[:, 3]).any()


@pytest.mark.parametrize("planted", [(2, 5), (194, 197)])
def test_vissa_breaks_ties_independently_of_column_index(planted):
    X, y = oracle.make_regression(150, 200, planted)
    selector = VISSA(2, n_submodels=60, max_iter=1)
    selected = select_columns(selector, X, y)
    assert (selector.scores_ == 1).sum() > 10
    assert selected == list(planted)


def test_ipls_matches_reference():
    errors = [oracle.compute_rmsecv(X, Y, slice(start, start + 5), 3) for start in range(36)]
    selector = IPLS(5, **REFERENCE_PARAMETERS)
    assert select_columns(selector) == list(range(np.argmin(errors), np.argmin(errors) + 5))
    assert_allclose(selector.history_["rmsecv"], errors)


def compute_interval_rmsecv(intervals):
    return oracle.compute_rmsecv(X, Y, np.isin(np.arange(40) // 4, list(intervals)), 3)


def test_forward_ipls_matches_reference():
    intervals = []
    for _ in range(3):
        intervals.append(
            min(
                set(range(10)) - set(intervals),
                key=lambda interval: compute_interval_rmsecv([*intervals, interval]),
            )
        )
    columns = [4 * interval + i for interval in intervals for i in range(4)]
    assert select_columns(ForwardIPLS(12, interval_width=4, **REFERENCE_PARAMETERS)) == sorted(
        columns
    )
    assert select_columns(ForwardIPLS(10, interval_width=4, **REFERENCE_PARAMETERS)) == sorted(
        columns[:10]
    )


def test_backward_ipls_matches_reference():
    intervals = set(range(10))
    while len(intervals) > 3:
        intervals.remove(
            min(intervals, key=lambda interval: compute_interval_rmsecv(intervals - {interval}))
        )
    selector = BackwardIPLS(12, interval_width=4, drop_share=None, **REFERENCE_PARAMETERS)
    assert select_columns(selector) == [column for column in range(40) if column // 4 in intervals]
    assert_allclose(selector.history_["rmsecv"][-1], compute_interval_rmsecv(intervals))


@pytest.mark.parametrize("selector", [VIP(4), MCUVE(4), CARS(4), RandomFrog(4), VISSA(4)], ids=repr)
def test_planted_features_are_recovered(selector):
    planted = [10, 30, 52, 71]
    X, y = oracle.make_regression(300, 80, planted, seed=3)
    if isinstance(selector, VIP):
        # VIP scores every column that covaries with y, so project the broad bands out of y.
        bands = np.linalg.svd(X - X.mean(axis=0), full_matrices=False)[0][:, :5]
        y = y - bands @ (bands.T @ y)
    assert select_columns(selector, X, y) == planted


@pytest.mark.parametrize("selector_class", [IPLS, ForwardIPLS, BackwardIPLS, IntervalRandomFrog])
def test_planted_intervals_are_recovered(selector_class):
    planted = [12, 13, 14, 15] if selector_class is IPLS else [12, 13, 14, 15, 60, 61, 62, 63]
    X, y = oracle.make_regression(200, 80, planted)
    parameters = {} if selector_class is IPLS else {"interval_width": 4}
    selected = select_columns(selector_class(len(planted), **parameters), X, y)
    # Sliding windows overlap, so an offset of one column gives nearly the same error.
    assert_allclose(selected, planted, atol=selector_class is IntervalRandomFrog)


def test_chain_matches_sequential_stages():
    first_stage_columns = np.array(select_columns(VIP(threshold=0.8)))
    expected = first_stage_columns[select_columns(SPA(3), X[:, first_stage_columns])].tolist()
    stages = [VIP(threshold=0.8), SPA(3)]
    assert select_columns(Chain(stages)) == expected
    assert select_columns(Chain([{"name": "vip", "threshold": 0.8}, "spa"], 3)) == expected
    assert not hasattr(stages[0], "support_")


def test_chain_accepts_sklearn_selectors():
    chain = Chain(["mcuve", SelectKBest(f_regression)], 10).fit(X, Y)
    assert chain.history_["n_features"].tolist() == [20, 10]
    assert np.bincount(chain.scores_.astype(int)).tolist() == [20, 10, 10]
