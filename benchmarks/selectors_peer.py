"""Compare the PLS selectors with those of nirs4all-methods, at equal effort.

Both get 10 components, 3 folds, and equal iterations and submodels. Ours keeps as many features as
the peer did, and one PLS regressor is fitted to either selection.

errors: Each seed draws its own training rows, and seeds both selectors. The ratio is our mean
absolute error on the test rows over the peer's, as a geometric mean over seeds and labels. Its 95%
interval is from resampling both the seeds and the test rows. Ours runs in three variants: with the
peer's settings, with our default scaling, and also with a cross-validated number of components.

speed: CPU time on one thread, on all the training rows and columns. The peer only centres the
columns, so ours is timed both that way and at its default scaling.
"""

import argparse
from functools import partial
from tempfile import TemporaryDirectory

import numpy as np
from joblib import Memory
from n4m import roles as peer
from selectors_data import load_corn, load_gasoline, load_star_features
from timing import measure_cpu_seconds

from stellarlsu import selectors
from stellarlsu.regressors import PLS

SELECTOR_NAMES = ["VIP", "MCUVE", "RandomFrog", "CARS", "SPA", "VISSA", "IntervalRandomFrog"]
VARIANTS = {"centred": {"scale": False}, "our scaling": {}, "our defaults": {"n_components": None}}
# The peer would take half an hour on all of LAMOST, so errors use fewer stars and the blue half.
LAMOST_STAR_COUNT, LAMOST_PIXEL_COUNT = 600, 1800


def get_search_budget(row_count):
    """Return the numbers of features and submodels, the interval width, and the subsets."""
    return (30, 200, 6, row_count) if row_count < 100 else (100, 60, 20, 25)


def select_with_peer(name, X, y, seed):
    feature_count, submodel_count, width, subset_count = get_search_budget(len(X))
    search_keywords = {"cv": 3, "seed": seed}
    make_selector = {
        "VIP": partial(peer.VariableSelect, top_k=feature_count),
        # The peer's subsets are the training parts of its folds.
        "MCUVE": partial(peer.Stability, top_k=feature_count, cv=subset_count),
        "RandomFrog": partial(
            peer.RandomFrog,
            top_k=feature_count,
            n_iterations=1000,
            initial_size=feature_count,
            max_size=2 * feature_count,
            **search_keywords,
        ),
        "CARS": partial(peer.CARS, n_iterations=50, min_features=feature_count, cv=3),
        "SPA": partial(peer.SPA, top_k=30),
        "VISSA": partial(
            peer.VISSA,
            n_iterations=2,
            n_submodels=submodel_count,
            ratio_kept=0.1,
            **search_keywords,
        ),
        "IntervalRandomFrog": partial(
            peer.IRF, top_k=5, n_iterations=100, window_size=width, **search_keywords
        ),
    }[name]
    return make_selector(n_components=10).fit(X, y).get_support()


def select_with_ours(name, X, y, seed, count, **overrides):
    _, submodel_count, width, subset_count = get_search_budget(len(X))
    settings = {
        "MCUVE": {"n_subsets": subset_count, "subset_share": 1 - 1 / subset_count},
        "RandomFrog": {"n_iterations": 1000},
        "CARS": {"n_runs": 1, "n_rounds": 50},
        "VISSA": {"max_iter": 2, "n_submodels": submodel_count, "best_share": 0.1},
        "IntervalRandomFrog": {"n_iterations": 100, "interval_width": width},
    }.get(name, {})
    settings |= {"n_components": 10, "cv": 3, "random_state": seed, "n_jobs": 1} | overrides
    return getattr(selectors, name)(int(count), **settings).fit(X, y).get_support()


def draw_training_mask(train, seed):
    """Return a mask of four fifths of the stars, but at most `LAMOST_STAR_COUNT` of them."""
    groups = np.arange(len(train.X)) if train.groups is None else train.groups
    order = np.random.default_rng(seed).permutation(np.unique(groups))
    return np.isin(groups, order[-min(LAMOST_STAR_COUNT, len(order) - len(order) // 5) :])


def compute_absolute_errors(name, train, test, seed, select_cached, **overrides):
    """Return the peer's and ours, (n_labels, 2, n_rows), on ``test`` or else the held-out rows."""
    rows, errors = draw_training_mask(train, seed), []
    X = np.ascontiguousarray(train.X[rows, :LAMOST_PIXEL_COUNT])
    for label, y in train.labels.items():
        X_test, y_test = (test.X, test.labels[label]) if test else (train.X[~rows], y[~rows])
        peer_support = select_cached(name, X, y[rows], seed)
        our_support = select_with_ours(name, X, y[rows], seed, peer_support.sum(), **overrides)
        estimates = [
            PLS().fit(X[:, columns], y[rows]).predict(X_test[:, columns])
            for columns in map(np.flatnonzero, (peer_support, our_support))
        ]
        errors.append(np.abs(estimates - y_test))
    return np.array(errors)


def bootstrap_error_ratio(errors):
    """Return the ratio and its 95% interval, from each seed's `compute_absolute_errors`."""
    row_count = min(seed_errors.shape[-1] for seed_errors in errors)
    errors, rng = (
        np.array([seed_errors[..., :row_count] for seed_errors in errors]),
        np.random.default_rng(0),
    )

    def compute_ratio(seeds, rows):
        peer_log_mae, our_log_mae = np.log(errors[seeds][..., rows].mean(axis=-1)).mean(axis=(0, 1))
        return np.exp(our_log_mae - peer_log_mae)

    resampled = [
        compute_ratio(
            rng.integers(len(errors), size=len(errors)), rng.integers(row_count, size=row_count)
        )
        for _ in range(1000)
    ]
    return compute_ratio(slice(None), slice(None)), *np.quantile(resampled, [0.025, 0.975])


def format_error_row(name, train, test, options):
    # Each of the peer's selections is used once per variant.
    select_cached = Memory(options.cache, verbose=0).cache(select_with_peer)
    test = None if options.validation else test
    cells = []
    for variant, overrides in VARIANTS.items():
        errors = [
            compute_absolute_errors(name, train, test, seed, select_cached, **overrides)
            for seed in range(options.seeds)
        ]
        cells.append("{} {:.2f} ({:.2f} to {:.2f})".format(variant, *bootstrap_error_ratio(errors)))
    return ", ".join(cells)


def format_speed_row(name, train, test, options):
    X, y = train.X, list(train.labels.values())[-1]
    select_with_ours(name, X[:200, :1000], y[:200], 0, 10)  # Loads the compiled code.
    peer_seconds, peer_support = measure_cpu_seconds(partial(select_with_peer, name, X, y, 0))
    select = partial(select_with_ours, name, X, y, 0, peer_support.sum())
    # The peer's SPA runs one chain, and ours one from every column.
    peer_seconds *= X.shape[1] if name == "SPA" else 1
    centered_speedup, default_speedup = (
        peer_seconds / measure_cpu_seconds(call)[0]
        for call in (partial(select, scale=False), select)
    )
    return f"speed-up {centered_speedup:.1f} centred, {default_speedup:.1f} at our default scaling"


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["errors", "speed"])
    parser.add_argument("--data", nargs="+", default=["corn", "gasoline", "lamost"])
    parser.add_argument("--only", nargs="+", default=SELECTOR_NAMES, choices=SELECTOR_NAMES)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--quick", action="store_true", help="corn alone, with two seeds")
    parser.add_argument("--cache", help="a directory in which to cache the peer's selections")
    parser.add_argument(
        "--validation", action="store_true", help="evaluate on the held-out training rows"
    )
    options = parser.parse_args(arguments)
    if options.quick:
        options.data, options.seeds = ["corn"], 2
    format_row = format_error_row if options.measure == "errors" else format_speed_row
    loaders = {"corn": load_corn, "gasoline": load_gasoline}
    with TemporaryDirectory() as temporary_directory:
        options.cache = options.cache or temporary_directory
        for data in options.data:
            train, test = loaders.get(data, partial(load_star_features, data))()
            for name in options.only:
                print(f"{data:10}{name:20}{format_row(name, train, test, options)}", flush=True)


if __name__ == "__main__":
    main()
