"""Monte Carlo uninformative variable elimination."""

from dataclasses import dataclass
from itertools import islice

import numpy as np

from stellarlsu.numerics import Array
from stellarlsu.numerics.pls.problem import compute_column_norms
from stellarlsu.plugins.settings import check_fraction, check_integer
from stellarlsu.selectors._pls_base import PLSSelector, SearchContext


@dataclass(repr=False, eq=False, kw_only=True)
class MCUVE(PLSSelector):
    """Select the features whose PLS coefficients are most stable over random subsets of the rows.

    Parameters
    ----------
    n_features_to_select : int, optional
        By default 100, or fewer for a small ``X``.
    n_subsets : int, optional
        The number of fits.
    subset_share : float, optional
        The fraction of the rows, or of their groups, in each subset.
    {shared}

    Attributes
    ----------
    scores_ : ndarray
        The stability ``abs(mean(b)) / std(b)`` of each coefficient b; 0 for a constant column.
        The stabilities of several labels add in quadrature.
    n_components_ : int
        The number of components used.
    history_ : dict of ndarray
        Each subset's ``n_rows``, and its ``coef`` in the data's units. With several labels
        that is (n_subsets, n_labels, n_features).

    Examples
    --------
    >>> import numpy as np
    >>> X = np.random.default_rng(0).normal(size=(100, 20))
    >>> MCUVE(2).fit(X, X[:, 3] - X[:, 11]).get_support(indices=True)
    array([ 3, 11])
    """

    n_subsets: int = 100
    subset_share: float = 0.8
    # On the corn data set, each scaling misses bands that the other selects.
    scale: bool | None = None

    def search(self, search: SearchContext) -> Array:
        n_subsets = check_integer("n_subsets", self.n_subsets, 2)
        fraction = check_fraction("subset_share", self.subset_share)
        self.n_components_ = search.select_component_count()
        row_weights = list(islice(search.iter_row_subsets(fraction), n_subsets))
        coef = search.problem.fit_resampled_coefficients(row_weights, self.n_components_)
        absolute_mean = np.abs(coef.mean(axis=0))
        # In an exact fit, coefficients vary only by rounding error, which must not rank them.
        std = np.maximum(coef.std(axis=0), 1e-10 * absolute_mean.max(axis=1, keepdims=True))
        stability = np.divide(absolute_mean, std, out=np.zeros_like(std), where=std > 0)
        self.scores_ = compute_column_norms(stability)
        coef = search.problem.unscale_coefficients(coef)
        self.history_ = {
            "n_rows": np.count_nonzero(row_weights, axis=1),
            "coef": coef if coef.shape[1] > 1 else coef[:, 0],
        }
        return search.select_top_columns(self.scores_)
