"""Forward interval PLS."""

from dataclasses import dataclass

import numpy as np

from stellarlsu.numerics import Array
from stellarlsu.selectors._intervals import (
    IntervalPartition,
    add_intervals,
    select_interval_columns,
)
from stellarlsu.selectors._pls_base import PLSSelector, SearchContext


@dataclass(repr=False, eq=False, kw_only=True)
class ForwardIPLS(PLSSelector):
    """Repeatedly add the interval of features that gives the lowest cross-validated error.

    Parameters
    ----------
    n_features_to_select : int, optional
        By default 100, or fewer for a small ``X``.
    interval_width : int, optional
        In columns. By default a tenth of the selection, or 1/400 of the columns if that is larger.
        The last selected interval is truncated to exactly ``n_features_to_select`` columns.
    {shared}

    Attributes
    ----------
    scores_ : ndarray
        1 in the interval added last, 2 in the one before, and so on; 0 elsewhere.
    history_ : dict of ndarray
        The ``start`` of each interval added, and the ``rmsecv`` and ``n_components`` after it.

    Examples
    --------
    >>> import numpy as np
    >>> X = np.random.default_rng(0).normal(size=(100, 20))
    >>> y = X[:, 4:6].sum(axis=1) - X[:, 12:14].sum(axis=1)
    >>> ForwardIPLS(4).fit(X, y).get_support(indices=True)
    array([ 4,  5, 12, 13])
    """

    interval_width: int | None = None

    def search(self, search: SearchContext) -> Array:
        partition = IntervalPartition(self.interval_width, search)
        self.history_ = add_intervals(
            partition.varying_intervals * partition.width, partition.width, search
        )
        self.scores_ = np.zeros(search.column_count)
        for score, start in enumerate(self.history_["start"][::-1], start=1):
            self.scores_[start : start + partition.width] = score
        return select_interval_columns(self.history_["start"], partition.width, search)
