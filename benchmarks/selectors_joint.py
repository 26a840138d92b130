"""Time the selectors on three labels at once beside one, and the multi-task lasso beside its peer.

Each selector keeps 50 features (30 on corn) at its defaults. Times are CPU seconds on one thread;
that of one label is the mean over the three.
"""

import argparse
from functools import partial

import numpy as np
from selectors_data import load_corn, load_star_features
from sklearn import linear_model
from timing import measure_cpu_seconds

from stellarlsu import selectors
from stellarlsu.selectors import MultiTaskLasso

SELECTOR_NAMES = [
    *("VIP", "MCUVE", "CARS", "RandomFrog", "VISSA", "SPA"),
    *("IPLS", "ForwardIPLS", "BackwardIPLS", "IntervalRandomFrog", "MultiTaskLasso"),
]


def fit_sklearn_lasso(X, Y, alpha):
    """Fit scikit-learn's multi-task lasso, given the penalty that ours found."""
    X, Y = (
        (array - array.mean(axis=0)) / array.std(axis=0) for array in (X[:, X.std(axis=0) > 0], Y)
    )
    return linear_model.MultiTaskLasso(alpha, max_iter=10_000).fit(X, Y)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=SELECTOR_NAMES, choices=SELECTOR_NAMES)
    parser.add_argument("--quick", action="store_true", help="use corn instead of LAMOST")
    options = parser.parse_args(arguments)
    train, count = (load_corn()[0], 30) if options.quick else (load_star_features("lamost")[0], 50)
    X, Y = train.X, np.column_stack(list(train.labels.values())[:3])
    print(f"{'':20} one label  three labels  ratio")
    for name in options.only:
        selector = getattr(selectors, name)(count)
        if name != "MultiTaskLasso":
            selector.set_params(n_jobs=1)
        selector.fit(X[:100, :200], Y[:100])  # Loads the compiled code.
        one_label_seconds = np.mean(
            [measure_cpu_seconds(partial(selector.fit, X, y))[0] for y in Y.T.copy()]
        )
        three_label_seconds = measure_cpu_seconds(partial(selector.fit, X, Y))[0]
        ratio = three_label_seconds / one_label_seconds
        print(f"{name:20}{one_label_seconds:10.3f}{three_label_seconds:14.3f}{ratio:7.2f}")
        if isinstance(selector, MultiTaskLasso):
            peer_seconds = measure_cpu_seconds(partial(fit_sklearn_lasso, X, Y, selector.alpha_))[0]
            speedup = peer_seconds / three_label_seconds
            print(f"  scikit-learn's{peer_seconds:28.3f}{speedup:7.1f} times ours")


if __name__ == "__main__":
    main()
