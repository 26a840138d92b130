"""Interval PLS."""

import numpy as np

from stellarlsu.numerics import Array
from stellarlsu.selectors._intervals import compute_column_scores, sum_over_windows
from stellarlsu.selectors._pls_base import PLSSelector, SearchContext


class IPLS(PLSSelector):
    """Select the single window of adjacent features with the lowest cross-validated error.

    Parameters
    ----------
    n_features_to_select : int, optional
        The window's width. By default 100, or less for a small ``X``. The stride is one
        column, or 1/50 of the width if that is larger.
    {shared}

    Attributes
    ----------
    scores_ : ndarray
        The negated minimum error of the windows that contain each feature.
    history_ : dict of ndarray
        The ``start``, ``rmsecv`` and ``n_components`` of each window.

    Examples
    --------
    >>> import numpy as np
    >>> X = np.random.default_rng(0).normal(size=(100, 20))
    >>> IPLS(3).fit(X, X[:, 4:7].sum(axis=1)).get_support(indices=True)
    array([4, 5, 6])
    """

    def search(self, search: SearchContext) -> Array:
        width = search.feature_count
        last_start = search.column_count - width
        starts = np.union1d(np.arange(0, last_start, max(1, width // 50)), [last_start])
        starts = starts[sum_over_windows(search.problem.varying_mask, width)[starts] > 0]
        scores = search.validator.score_submodels(list(starts[:, None] + np.arange(width)))
        window_scores = np.full(last_start + 1, -scores.rmsecv.max())
        window_scores[starts] = -scores.rmsecv
        self.scores_ = compute_column_scores(window_scores, width)
        self.history_ = {"start": starts, **scores._asdict()}
        return starts[scores.rmsecv.argmin()] + np.arange(width)
