"""Variable importance in projection."""

from dataclasses import dataclass
from numbers import Real

import numpy as np

from stellarlsu.errors import InputError
from stellarlsu.numerics import Array
from stellarlsu.numerics.compiled import kernel
from stellarlsu.numerics.pls.records import Components
from stellarlsu.selectors._pls_base import PLSSelector, SearchContext, build_history


@dataclass(repr=False, eq=False, kw_only=True)
class VIP(PLSSelector):
    """Select the features with the highest variable importance in projection (VIP).

    For p features, ``VIP² = p Σ s w² / Σ s``. The sums are over the components of one PLS fit, w is
    the feature's entry in a component's unit weight vector, and s is the label variance that the
    component explains.

    Parameters
    ----------
    n_features_to_select : int, optional
        By default 100, or fewer for a small ``X``.
    threshold : float, optional
        Select every feature that scores above this, instead of a count. A common value is 1.
    {shared}

    Attributes
    ----------
    scores_ : ndarray
        The VIP of each feature. Their squares average 1.
    n_components_ : int
        The number of components used.
    history_ : dict of ndarray
        The ``n_features`` and ``n_components`` of the single fit.

    Examples
    --------
    >>> import numpy as np
    >>> X = np.random.default_rng(0).normal(size=(100, 20))
    >>> VIP(threshold=2).fit(X, X[:, 3] - X[:, 11]).get_support(indices=True)
    array([ 3, 11])
    """

    threshold: float | None = None

    def search(self, search: SearchContext) -> Array:
        self.n_components_ = search.select_component_count()
        problem = search.problem
        components = problem.fit_components(np.arange(search.column_count), self.n_components_)
        self.scores_ = _compute_vip_scores(components, problem.statistics.covariance)
        self.history_ = build_history(
            [{"n_features": search.column_count, "n_components": self.n_components_}]
        )
        if self.threshold is None:
            return search.select_top_columns(self.scores_)
        if self.n_features_to_select is not None:
            raise InputError(
                f"VIP got both n_features_to_select={self.n_features_to_select} and "
                f"threshold={self.threshold!r}. Give only one."
            )
        if not (isinstance(self.threshold, Real) and self.threshold < self.scores_.max()):
            raise InputError(
                f"No score exceeds threshold={self.threshold!r}. "
                f"Give a number below the highest score, {self.scores_.max():.3g}."
            )
        return np.flatnonzero(self.scores_ > self.threshold)


@kernel
def _compute_vip_scores(components: Components, covariance: Array) -> Array:
    """Return the VIP scores, (n_columns,). ``covariance`` is YᵀX, (n_targets, n_columns)."""
    weights, column_count = components.directions.copy(), covariance.shape[1]
    scores, total_explained = np.zeros(column_count), 0.0
    for component in range(len(weights)):
        weight, explained = weights[component], 0.0
        for target in range(len(covariance)):
            slope = components.slopes[component, target]
            explained += slope * _compute_dot_product(weight, covariance[target])
        if not explained > 0:
            break
        # Gram–Schmidt orthogonalization of the directions recovers the weight vectors.
        for previous in weights[:component]:
            projection = _compute_dot_product(weight, previous)
            for j in range(column_count):
                weight[j] -= projection * previous[j]
        inverse_norm = 1 / np.sqrt(_compute_dot_product(weight, weight))
        for j in range(column_count):
            weight[j] *= inverse_norm
            scores[j] += explained * weight[j] ** 2
        total_explained += explained
    for j in range(column_count if total_explained else 0):
        scores[j] = np.sqrt(column_count * scores[j] / total_explained)
    return scores


@kernel
def _compute_dot_product(left: Array, right: Array) -> float:
    total = 0.0
    for j in range(len(left)):
        total += left[j] * right[j]
    return total
