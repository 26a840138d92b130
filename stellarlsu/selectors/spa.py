"""The successive projections algorithm."""

import numpy as np

from stellarlsu.errors import InputError
from stellarlsu.numerics import Array
from stellarlsu.selectors._pls_base import PLSSelector, SearchContext
from stellarlsu.selectors._projections import compute_projection_chains

_MAX_COLUMNS = 20_000


class SPA(PLSSelector):
    """Select a chain of features with minimal collinearity.

    A chain repeatedly adds the feature with the largest variance orthogonal to the previous ones.
    Every feature starts a chain, and the chain with the lowest cross-validated error is selected.
    The target is used only for that comparison. At most 20,000 columns are accepted.

    Parameters
    ----------
    n_features_to_select : int, optional
        By default 100, or fewer for a small ``X``. It cannot exceed the rank of ``X``,
        unless it equals the number of columns.
    {shared}

    Attributes
    ----------
    order_ : ndarray of int
        The selected chain, in order of selection.
    scores_ : ndarray
        The fraction of the chains that contain each feature.
    history_ : dict of ndarray
        The ``start``, ``rmsecv`` and ``n_components`` of each chain.

    Examples
    --------
    >>> import numpy as np
    >>> X = np.random.default_rng(0).normal(size=(100, 20))
    >>> SPA(1).fit(X, X[:, 3]).get_support(indices=True)
    array([3])
    """

    def search(self, search: SearchContext) -> Array:
        problem, feature_count = search.problem, search.feature_count
        if search.column_count > _MAX_COLUMNS:
            raise InputError(
                f"SPA computes a full Gram matrix, and accepts at most {_MAX_COLUMNS:,} features, "
                f"not {search.column_count:,}. Rebin the spectra, or use Chain(['vip', 'spa'])."
            )
        selects_all = feature_count == search.column_count
        starts = np.flatnonzero(problem.varying_mask)[: 1 if selects_all else None]
        gram = search.validator.compute_gram()
        # One chain gives the rank, before thousands are computed.
        max_length = min(feature_count, problem.row_count - 1)
        length = int((compute_projection_chains(gram, starts[:1], max_length) >= 0).sum())
        if length < feature_count and self.n_features_to_select is not None and not selects_all:
            raise InputError(
                f"Only {length} of the features are linearly independent on these rows, so SPA "
                f"cannot select {feature_count}. Lower n_features_to_select, or add stars."
            )
        chains = problem.map_chunks(
            lambda chunk: compute_projection_chains(gram, chunk, length), starts, 256
        )
        chains = chains[chains[:, -1] >= 0]
        subsets, subset_indices = np.unique(np.sort(chains, axis=1), axis=0, return_inverse=True)
        scores = search.validator.score_submodels(list(subsets))
        errors, n_components = (field[subset_indices.ravel()] for field in scores)
        self.order_ = chains[errors.argmin()]
        self.scores_ = np.bincount(chains.ravel(), minlength=search.column_count) / len(chains)
        self.history_ = {"start": chains[:, 0], "rmsecv": errors, "n_components": n_components}
        return np.arange(search.column_count) if selects_all else self.order_
