"""Direct LASSO(LARS) selection."""

from stellarlsu.numerics import Array
from stellarlsu.selectors._gram import LazyGram
from stellarlsu.selectors._lars import compute_lasso_path
from stellarlsu.selectors._least_squares_base import ForwardSelector


class LassoLars(ForwardSelector):
    """Select the first lasso model with a given number of features, by least angle regression.

    The path minimizes ``‖y − Z b‖² / (2 n) + α ‖b‖₁`` over n rows, for decreasing α. The columns Z
    are standardized, so the selection does not depend on their units.

    Parameters
    ----------
    n_features_to_select : int, optional
        By default 50, or fewer for a small ``X``.

    Attributes
    ----------
    alphas_ : ndarray, (n_knots,)
        The penalty at each knot of the path, in scikit-learn's convention.
    coef_path_ : ndarray, (n_features, n_knots)
        The coefficients of the standardized columns at each knot.
    scores_ : ndarray
        Their absolute values at the last knot.

    Examples
    --------
    >>> import numpy as np
    >>> X = np.random.default_rng(0).normal(size=(100, 20))
    >>> LassoLars(2).fit(X, X[:, 3] - X[:, 11]).get_support(indices=True)
    array([ 3, 11])
    """

    def __init__(self, n_features_to_select: int | None = None) -> None:
        self.n_features_to_select = n_features_to_select

    def select(self, X: Array, y: Array, groups: Array | None) -> Array:
        return self._select_from_path(X, y, self._resolve_feature_count(X, len(X)), 0.0)

    def _select_from_path(self, X: Array, y: Array, feature_count: int, ridge: float) -> Array:
        gram = LazyGram(X, y)
        active, self.alphas_, self.coef_path_ = compute_lasso_path(gram, feature_count, ridge)
        self.scores_ = abs(self.coef_path_[:, -1])
        return gram.pad_selection(active, feature_count)
