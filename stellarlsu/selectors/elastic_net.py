"""Elastic net selection."""

from stellarlsu.errors import InputError
from stellarlsu.numerics import Array
from stellarlsu.selectors.lasso_lars import LassoLars


class ElasticNet(LassoLars):
    """Select the first elastic net model with a given number of features (Zou & Hastie 2005).

    The lasso tends to select one of several correlated features, and the elastic net all of them.
    Its attributes are those of `LassoLars`.

    Parameters
    ----------
    n_features_to_select : int, optional
        By default 50, or fewer for a small ``X``.
    ridge : float, optional
        λ in the penalty λ ‖b‖² / 2 on the coefficients b of the standardized columns.

    Examples
    --------
    >>> import numpy as np
    >>> X = np.random.default_rng(0).normal(size=(100, 20))
    >>> X[:, 4] = X[:, 3]
    >>> ElasticNet(2).fit(X, X[:, 3]).get_support(indices=True)
    array([3, 4])
    """

    def __init__(self, n_features_to_select: int | None = None, ridge: float = 0.01) -> None:
        self.n_features_to_select = n_features_to_select
        self.ridge = ridge

    def select(self, X: Array, y: Array, groups: Array | None) -> Array:
        if not self.ridge >= 0:
            raise InputError(f"ridge must be non-negative, not {self.ridge}.")
        return self._select_from_path(X, y, self._resolve_feature_count(X, len(X)), self.ridge)
