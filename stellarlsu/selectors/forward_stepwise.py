"""Forward stepwise selection."""

import numpy as np

from stellarlsu.numerics import Array
from stellarlsu.selectors._gram import LazyGram
from stellarlsu.selectors._lars import select_stepwise
from stellarlsu.selectors._least_squares_base import ForwardSelector


class ForwardStepwise(ForwardSelector):
    """Repeatedly add the feature that most reduces the squared error of OLS.

    Parameters
    ----------
    n_features_to_select : int, optional
        By default 50, or fewer for a small ``X``.

    Attributes
    ----------
    order_ : ndarray of int
        The features in order of selection.
    scores_ : ndarray
        The decrease in mean squared error from adding each selected feature; 0 for the others.

    Examples
    --------
    >>> X = np.random.default_rng(0).normal(size=(100, 20))
    >>> ForwardStepwise(2).fit(X, X[:, 3] - 2 * X[:, 11]).order_
    array([11,  3])
    """

    def __init__(self, n_features_to_select: int | None = None) -> None:
        self.n_features_to_select = n_features_to_select

    def select(self, X: Array, y: Array, groups: Array | None) -> Array:
        feature_count, gram = self._resolve_feature_count(X, len(X)), LazyGram(X, y)
        selected, gains = select_stepwise(gram, feature_count)
        self.scores_ = np.zeros(X.shape[1])
        self.scores_[selected] = gains
        self.order_ = gram.pad_selection(selected, feature_count)
        return self.order_
