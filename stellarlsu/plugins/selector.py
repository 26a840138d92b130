"""The contract of selectors."""

from abc import abstractmethod
from numbers import Integral
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.feature_selection import SelectorMixin
from sklearn.utils.validation import check_consistent_length, check_is_fitted, validate_data

from stellarlsu.errors import InputError
from stellarlsu.numerics import Array


class Selector(SelectorMixin, BaseEstimator):
    """A scikit-learn selector that uses the labels. Implement `select`.

    Any other scikit-learn selector also works in a model. A model passes ``groups``,
    ``sample_weight``, ``validation`` (features and labels), ``noise`` and ``features`` (as for a
    `Regressor`) to a ``fit`` that has them in its signature.

    Attributes
    ----------
    joint : bool
        A class attribute. If True, ``fit`` also takes ``y`` with a column for each label, NaN
        where a star lacks one, and selects one set of features for all labels.
    support_ : ndarray of bool
        The selected columns.
    feature_weight_, outlier_weight_ : ndarray, optional
        A factor for each column, and for each row. A model passes them on to a regressor whose
        ``fit`` accepts them.
    stable_ : bool, optional
        True if the selection is insensitive to any single star, so that the regressor's held-out
        estimates remain unbiased.

    Examples
    --------
    >>> class HighestVariance(Selector):
    ...     def __init__(self, n_features_to_select=1):
    ...         self.n_features_to_select = n_features_to_select
    ...     def select(self, X, y, groups):
    ...         return np.argsort(-X.std(axis=0))[: self.count(X)]
    >>> HighestVariance().fit([[0, 1], [1, 9]], [0, 1]).get_support()
    array([False,  True])
    """

    joint: bool = False
    n_features_to_select: int | None

    @abstractmethod
    def select(self, X: Array, y: Array, groups: Array | None) -> Array:
        """Return the indices of the selected columns, given validated, finite input.

        A joint selector may get ``y`` with a column for each label. That may contain NaN, but every
        row has a label, and every label varies.
        """

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Select columns of ``X``. ``groups`` identifies each row's star, for grouped splits."""
        X, y, groups = self._validate_input(X, y, groups)
        return self._set_support(self.select(X, y, groups))

    def count(self, X: Array, default: int | None = None) -> int:
        """Return ``n_features_to_select``, validated; if None, ``default`` or half the columns."""
        requested, n_columns = self.n_features_to_select, X.shape[1]
        if requested is None:
            return max(1, min(n_columns, n_columns // 2 if default is None else default))
        if isinstance(requested, bool) or not isinstance(requested, Integral):
            raise InputError(f"n_features_to_select must be an integer, not {requested!r}.")
        if not 1 <= requested <= n_columns:
            raise InputError(
                f"n_features_to_select={requested} is out of range for {n_columns} feature(s). "
                f"Ask for 1 to {n_columns}."
            )
        return int(requested)

    def _validate_input(self, X: Any, y: Any, groups: Any) -> tuple[Array, Array, Array | None]:
        X_checks = {"dtype": (np.float64, np.float32), "ensure_min_samples": 2}
        is_multioutput = self.joint and np.asarray(y).ndim == 2
        if _are_finite_float64(X, y, 2 if is_multioutput else 1):
            validate_data(self, X, y, skip_check_array=True)
        elif is_multioutput:
            y_checks = {"dtype": np.float64, "ensure_all_finite": "allow-nan"}
            X, y = validate_data(self, X, y, validate_separately=(X_checks, y_checks))
            check_consistent_length(X, y)
        else:
            X, y = validate_data(self, X, y, y_numeric=True, **X_checks)
        y = y.astype(float)
        if groups is not None and len(groups := np.asarray(groups)) != len(y):
            raise InputError(
                f"groups has length {len(groups)}; expected {len(y)}, one for each row."
            )
        if is_multioutput:
            return _select_labeled_rows(X, y, groups)
        if y.min() == y.max():
            raise InputError(f"The target is constant: every y is {y[0]:g}. Check the labels.")
        return X, y, groups

    def _set_support(self, columns: Array) -> Self:
        self.support_ = np.zeros(self.n_features_in_, bool)
        self.support_[columns] = True
        return self

    def _get_support_mask(self) -> Array:
        check_is_fitted(self, "support_")
        return self.support_

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        tags.target_tags.multi_output = self.joint
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def _select_labeled_rows(
    X: Array, y: Array, groups: Array | None
) -> tuple[Array, Array, Array | None]:
    """Check that each column of labels varies, and remove the rows that have no label."""
    varies = np.fmin.reduce(y) < np.fmax.reduce(y)
    if not varies.all():
        raise InputError(
            f"The target in column {varies.argmin()} is constant or missing, so no feature "
            "predicts it. Check the labels."
        )
    has_label = ~np.isnan(y).all(axis=1)
    if has_label.all():
        return X, y, groups
    return X[has_label], y[has_label], None if groups is None else groups[has_label]


def _are_finite_float64(X: Any, y: Any, y_ndim: int) -> bool:
    """Detect input that can skip scikit-learn's validation, which costs half of a small fit."""
    is_float64 = all(type(array) is np.ndarray and array.dtype == np.float64 for array in (X, y))
    if not (is_float64 and X.ndim == 2 and y.ndim == y_ndim and X.size and y.size):
        return False
    return bool(len(X) == len(y) > 1 and np.isfinite(X).all() and np.isfinite(y).all())
