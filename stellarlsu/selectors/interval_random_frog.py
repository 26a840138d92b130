"""Interval Random Frog."""

from dataclasses import dataclass

import numpy as np

from stellarlsu.numerics import Array
from stellarlsu.plugins.settings import check_integer
from stellarlsu.selectors._intervals import (
    add_intervals,
    compute_column_scores,
    resolve_interval_width,
    select_interval_columns,
    sum_over_windows,
)
from stellarlsu.selectors._pls_base import PLSSelector, SearchContext
from stellarlsu.selectors._random_frog_sampler import RandomFrogSampler


@dataclass(repr=False, eq=False, kw_only=True)
class IntervalRandomFrog(PLSSelector):
    """Run `RandomFrog` on sliding windows of adjacent features.

    Windows are ranked by the sum of their absolute PLS coefficients, and overlapping windows merge.
    A frequently selected window may be useful only in combination with others, so a final forward
    selection adds the most frequent windows by cross-validated error.

    Parameters
    ----------
    n_features_to_select : int, optional
        By default 100, or fewer for a small ``X``.
    interval_width : int, optional
        In columns. By default a tenth of the selection, or 1/400 of the columns if that is larger.
        The last selected interval is truncated to exactly ``n_features_to_select`` columns.
    n_iterations : int, optional
        The number of proposals.
    max_features : int, optional
        The maximum size of a proposal. By default twice the selection, and at least 20 windows.
    shortlist : int or None, optional
        The number of candidates of the forward selection, as a multiple of the windows required.
        None skips that step, and selects the most frequent windows.
    {shared}

    Attributes
    ----------
    scores_ : ndarray
        The maximum selection frequency of the windows that contain each feature.
    history_ : dict of ndarray
        The subset's ``size`` in windows, ``rmsecv`` and ``n_components`` after each iteration.

    Examples
    --------
    >>> import numpy as np
    >>> X = np.random.default_rng(0).normal(size=(100, 20))
    >>> y = X[:, 4:6].sum(axis=1) - X[:, 12:14].sum(axis=1)
    >>> IntervalRandomFrog(4, max_features=4).fit(X, y).get_support(indices=True)
    array([ 4,  5, 12, 13])
    """

    interval_width: int | None = None
    n_iterations: int = 2000
    max_features: int | None = None
    shortlist: int | None = 2

    def search(self, search: SearchContext) -> Array:
        width = resolve_interval_width(self.interval_width, search)
        sampler = RandomFrogSampler(search, width, self.max_features)
        frequencies, self.history_ = sampler.run_chain(self.n_iterations)
        self.scores_ = compute_column_scores(frequencies, width)
        correlation = sum_over_windows(search.problem.compute_correlation(), width)
        starts = np.lexsort((-correlation, -frequencies))
        if self.shortlist is not None:
            required_count = -(-search.feature_count // width)
            candidate_count = check_integer("shortlist", self.shortlist) * required_count
            added_starts = add_intervals(starts[:candidate_count], width, search)["start"]
            starts = np.concatenate([added_starts, starts])
        return select_interval_columns(starts, width, search)
