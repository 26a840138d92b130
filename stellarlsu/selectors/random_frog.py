"""Random Frog."""

from dataclasses import dataclass

from stellarlsu.numerics import Array
from stellarlsu.selectors._pls_base import PLSSelector, SearchContext
from stellarlsu.selectors._random_frog_sampler import RandomFrogSampler


@dataclass(repr=False, eq=False, kw_only=True)
class RandomFrog(PLSSelector):
    """Select the most frequent features of a Markov chain on subsets of varying size.

    From a subset of size Q, each iteration draws a size from Normal(Q, 0.3 Q). A smaller proposal
    retains the largest absolute PLS coefficients. A larger one first adds three times the size
    difference in random features. A proposal that raises the cross-validated error from E to E' is
    accepted with probability 0.1 E / E'.

    Parameters
    ----------
    n_features_to_select : int, optional
        By default 100, or fewer for a small ``X``.
    n_iterations : int, optional
        The number of proposals.
    max_features : int, optional
        The maximum size of a proposal. By default twice the selection, and at least 20.
    {shared}

    Attributes
    ----------
    scores_ : ndarray
        The fraction of the iterations in which the subset contained each feature.
    history_ : dict of ndarray
        The subset's ``size``, ``rmsecv`` and ``n_components`` after each iteration.

    Examples
    --------
    >>> import numpy as np
    >>> X = np.random.default_rng(0).normal(size=(100, 20))
    >>> RandomFrog(2, n_iterations=200).fit(X, X[:, 3] - X[:, 11]).get_support(indices=True)
    array([ 3, 11])
    """

    n_iterations: int = 2000
    max_features: int | None = None

    def search(self, search: SearchContext) -> Array:
        sampler = RandomFrogSampler(search, 1, self.max_features)
        self.scores_, self.history_ = sampler.run_chain(self.n_iterations)
        return search.select_top_columns(self.scores_)
