"""LASSO(LARS) with backward selection, the selector of Li et al. (2015)."""

from numbers import Integral
from typing import Any, Self

import numpy as np
from sklearn.utils import check_random_state
from sklearn.utils.validation import validate_data

from stellarlsu.errors import InputError
from stellarlsu.numerics import Array
from stellarlsu.numerics.moments import Moments
from stellarlsu.numerics.splits import select_holdout
from stellarlsu.plugins.settings import check_fraction
from stellarlsu.selectors._backward_elimination import eliminate_columns
from stellarlsu.selectors._gram import LazyGram
from stellarlsu.selectors._lars import compute_lasso_path
from stellarlsu.selectors._least_squares_base import ForwardSelector

_DEFAULT_CANDIDATE_COUNT = 150


class LassoLarsBS(ForwardSelector):
    """Take candidates from the lasso, then apply backward elimination by validation error.

    Each round compares the OLS fit on the training rows with and without each candidate, and
    removes the one whose removal gives the lowest mean absolute error on the validation rows.

    Parameters
    ----------
    n_features_to_select : int, optional
        The paper's k0. By default 50, or fewer for a small ``X``.
    n_candidates : int, optional
        The paper's m. By default 150, or twice k0 if that is larger. It is capped at half the
        training rows, but never below k0.
    validation_share : float, optional
        The fraction of the stars to hold out when ``fit`` receives no validation set.
    random_state : int, optional
        The seed of that split.

    Attributes
    ----------
    candidates_ : ndarray of int
        The features that the lasso selected.
    eliminated_ : ndarray of int
        The removed candidates, in order.
    validation_mae_ : ndarray
        The error at the start and after each removal. It is biased low, since the removals
        minimize it.
    scores_ : ndarray
        The number of rounds in which each feature was a candidate.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(200, 30))
    >>> y = X[:, 3] - X[:, 11] + rng.normal(0, 0.1, 200)
    >>> LassoLarsBS(2, n_candidates=10).fit(X, y).get_support(indices=True)
    array([ 3, 11])
    """

    def __init__(
        self,
        n_features_to_select: int | None = None,
        n_candidates: int | None = None,
        validation_share: float = 0.25,
        random_state: int | None = 0,
    ) -> None:
        self.n_features_to_select = n_features_to_select
        self.n_candidates = n_candidates
        self.validation_share = validation_share
        self.random_state = random_state

    def fit(
        self, X: Any, y: Any, groups: Any = None, validation: tuple[Any, Any] | None = None
    ) -> Self:
        """Select columns of ``X``.

        Parameters
        ----------
        X, y : array-like
            Features and target.
        groups : array-like, optional
            Each row's star, so that a split keeps repeat observations together.
        validation : pair of array-like, optional
            Features and target of the validation stars. Then all of ``X`` is for training.
        """
        X, y, groups = self._validate_input(X, y, groups)
        if validation is None:
            return self._set_support(self.select(X, y, groups))
        X_val, y_val = validate_data(self, *validation, reset=False, y_numeric=True)
        return self._set_support(
            self._select_with_validation(X, y, np.ones(len(y), bool), (X_val, y_val))
        )

    def select(self, X: Array, y: Array, groups: Array | None) -> Array:
        fraction = check_fraction("validation_share", self.validation_share)
        rng = np.random.default_rng(check_random_state(self.random_state).randint(2**31))
        holdout_mask = select_holdout(len(y), fraction, groups, rng)
        return self._select_with_validation(X, y, ~holdout_mask, None)

    def _select_with_validation(
        self, X: Array, y: Array, training_mask: Array, validation: tuple[Array, Array] | None
    ) -> Array:
        feature_count = self._resolve_feature_count(X, row_count := int(training_mask.sum()))
        requested_count = self.n_candidates
        if requested_count is None:
            requested_count = max(_DEFAULT_CANDIDATE_COUNT, 2 * feature_count)
        if not isinstance(requested_count, Integral) or requested_count < feature_count:
            raise InputError(
                f"n_candidates={requested_count} must be an integer of at least "
                f"n_features_to_select={feature_count}."
            )
        gram = LazyGram(X, y, training_mask.astype(float))
        n_candidates = max(feature_count, min(int(requested_count), row_count // 2, X.shape[1]))
        self.candidates_ = np.array(compute_lasso_path(gram, n_candidates).active, int)
        X_candidates = X[:, self.candidates_]
        if validation is None:
            X_val, y_val = X_candidates[~training_mask], y[~training_mask]
        else:
            X_val, y_val = validation[0][:, self.candidates_], validation[1]
        moments = Moments.from_data(X_candidates[training_mask], y[training_mask])
        eliminated, self.validation_mae_ = eliminate_columns(moments, X_val, y_val, feature_count)
        self.eliminated_ = self.candidates_[eliminated]
        self.scores_ = np.zeros(X.shape[1])
        self.scores_[self.candidates_] = len(eliminated) + 1
        self.scores_[self.eliminated_] = np.arange(1, len(eliminated) + 1)
        return gram.pad_selection(np.delete(self.candidates_, eliminated).tolist(), feature_count)
