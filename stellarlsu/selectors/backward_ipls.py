"""Backward interval PLS."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from stellarlsu.numerics import Array
from stellarlsu.plugins.settings import check_fraction
from stellarlsu.selectors._intervals import IntervalPartition, select_interval_columns
from stellarlsu.selectors._pls_base import PLSSelector, SearchContext, build_history


@dataclass(repr=False, eq=False, kw_only=True)
class BackwardIPLS(PLSSelector):
    """Repeatedly remove the intervals whose removal gives the lowest cross-validated error.

    Parameters
    ----------
    n_features_to_select : int, optional
        By default 100, or fewer for a small ``X``.
    interval_width : int, optional
        In columns. By default a tenth of the selection, or 1/400 of the columns if that is larger.
        The last selected interval is truncated to exactly ``n_features_to_select`` columns.
    drop_share : float, optional
        The fraction of the surplus intervals to remove in each round, and at least one interval.
        With None, each round removes one, which is the classical method and far slower.
    {shared}

    Attributes
    ----------
    scores_ : ndarray
        The number of rounds in which each feature was a candidate.
    history_ : dict of ndarray
        The ``n_features``, ``rmsecv`` and ``n_components`` at the start of each round.

    Examples
    --------
    >>> import numpy as np
    >>> X = np.random.default_rng(0).normal(size=(100, 20))
    >>> y = X[:, 4:6].sum(axis=1) - X[:, 12:14].sum(axis=1)
    >>> BackwardIPLS(4).fit(X, y).get_support(indices=True)
    array([ 4,  5, 12, 13])
    """

    interval_width: int | None = None
    drop_share: float | None = 0.25
    # Wide submodels are expensive to fit, so the default has fewer folds.
    cv: Any = 3

    def search(self, search: SearchContext) -> Array:
        fraction = 0 if self.drop_share is None else check_fraction("drop_share", self.drop_share)
        partition = IntervalPartition(self.interval_width, search)
        intervals, steps = partition.varying_intervals, []
        self.scores_ = np.zeros(search.column_count)
        while True:
            columns = partition.get_columns(intervals)
            self.scores_[columns] += 1
            removable = range(len(intervals) if len(intervals) > 1 else 0)
            reduced = [partition.get_columns(np.delete(intervals, index)) for index in removable]
            errors, n_components = search.validator.score_submodels([columns, *reduced])
            steps.append(
                {"n_features": len(columns), "rmsecv": errors[0], "n_components": n_components[0]}
            )
            if reduced:
                intervals = intervals[np.argsort(-errors[1:], kind="stable")]
            cumulative_sizes = np.cumsum(partition.sizes[intervals])
            required_count = np.searchsorted(cumulative_sizes, search.feature_count) + 1
            if (surplus_count := len(intervals) - required_count) <= 0:
                break
            intervals = intervals[: -max(1, int(fraction * surplus_count))]
        self.history_ = build_history(steps)
        return select_interval_columns(intervals * partition.width, partition.width, search)
