"""A separate linear model for each range of one label."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import numpy as np

from stellarlsu.errors import InputError
from stellarlsu.numerics import Array
from stellarlsu.numerics.moments import Moments
from stellarlsu.plugins import registry
from stellarlsu.plugins.contracts import Regressor
from stellarlsu.plugins.introspection import call_with_keywords

# With fewer stars than this for each feature, a range uses the global model.
_MIN_STARS_PER_FEATURE = 3


class Piecewise(Regressor):
    """Least squares in each of the Teff ranges of Li et al. (2015), or ranges of another label.

    A global linear model gives an initial estimate, which determines each star's range. A range
    is fitted to the stars whose label or initial estimate lies in it.

    Parameters
    ----------
    edges : sequence of float, optional
        The boundaries between the ranges; for Teff, in K.
    label : str, optional
        The label that they partition. On plain arrays it is the first column of ``y``.
    selector : str, dict or selector, optional
        Selects features separately in each range. By default all ranges use the model's selection.

    Attributes
    ----------
    coef_ : ndarray, (n_ranges, n_labels, n_features)
        Each range's coefficients, zero for features that it does not use.
    intercept_ : ndarray, (n_ranges, n_labels)
        Each range's intercepts.

    Examples
    --------
    >>> X = np.linspace(-1, 1, 41)[:, None]
    >>> y = np.column_stack([X, abs(X)])
    >>> Piecewise(edges=[0]).fit(X, y).predict(np.array([[-0.5]])).round(3)
    array([[-0.5,  0.5]])
    """

    joint = chunked = needs_selector = True

    def __init__(
        self, edges: Sequence[float] = (5200, 6000, 7500), label: str = "teff", selector: Any = None
    ) -> None:
        self.edges = edges
        self.label = label
        self.selector = selector

    def fit(
        self,
        X: Array,
        y: Array,
        sample_weight: Array | None = None,
        groups: Array | None = None,
        support: Array | None = None,
        labels: Array | None = None,
    ) -> Self:
        if labels is not None and self.label not in (labels.dtype.names or ()):
            raise InputError(
                f"Piecewise(label={self.label!r}) needs that label among the training labels, "
                f"{labels.dtype.names}. Train on it too, or set another label."
            )
        y = np.reshape(y, (len(X), -1))
        edges = np.sort(np.asarray(self.edges, float))
        self.edges_ = np.log10(edges) if labels is not None and self.label == "teff" else edges
        support = (
            np.ones((y.shape[1], X.shape[1]), bool) if support is None else np.atleast_2d(support)
        )
        shape = len(edges) + 1, *support.shape
        self.support_ = np.broadcast_to(support, shape).copy()
        self.coef_, self.intercept_ = np.zeros(shape), np.zeros(shape[:2])
        weight = np.ones(y.shape) if sample_weight is None else np.reshape(sample_weight, y.shape)
        for column, (valid, selected) in enumerate(zip(np.isfinite(y).T, support, strict=True)):
            if valid.sum() <= selected.sum():
                raise InputError(
                    f"Piecewise needs more stars than features, but has {valid.sum()} stars and "
                    f"{selected.sum()} features. Give the model a selector."
                )
            moments = Moments.from_data(
                X[np.ix_(valid, selected)], y[valid, column], weight[valid, column]
            )
            coef, intercept = moments.solve_least_squares()
            self.coef_[:, column, selected], self.intercept_[:, column] = coef, intercept
        self._fit_gate(X, y, support, labels)
        for (range_index, column), rows in self._compute_row_masks(X, y, labels).items():
            has_enough_stars = rows.sum() >= _MIN_STARS_PER_FEATURE * support[column].sum()
            if self.selector is not None and has_enough_stars:
                selector = copy.deepcopy(registry.create("selectors", self.selector))
                range_groups = None if groups is None else groups[rows]
                call_with_keywords(selector.fit, X[rows], y[rows, column], groups=range_groups)
                self.support_[range_index, column] = selector.get_support()
                # NaN makes refit solve this range, whatever its number of stars.
                self.coef_[range_index, column] = np.nan
        return self.refit(self.tally(X, y, weight, labels))

    def tally(
        self, X: Array, y: Array, sample_weight: Array | None = None, labels: Array | None = None
    ) -> list[Moments | None]:
        """Return the sufficient statistics of a chunk of stars, for each range and label."""
        weight = np.ones(y.shape) if sample_weight is None else sample_weight
        statistics: list[Moments | None] = []
        for (range_index, column), rows in self._compute_row_masks(X, y, labels).items():
            design = X[np.ix_(rows, self.support_[range_index, column])]
            statistics.append(
                Moments.from_data(design, y[rows, column], weight[rows, column])
                if len(design)
                else None
            )
        return statistics

    def refit(self, totals: list[Moments | None]) -> Self:
        """Solve from the statistics summed over all chunks."""
        for index, moments in zip(np.ndindex(self.intercept_.shape), totals, strict=True):
            selected, reselected = self.support_[index], np.isnan(self.coef_[index]).any()
            if moments and (reselected or moments.count >= _MIN_STARS_PER_FEATURE * selected.sum()):
                self.coef_[index] = 0
                self.coef_[index][selected], self.intercept_[index] = moments.solve_least_squares()
        return self

    def predict(self, X: Array) -> Array:
        ranges, estimates = self._predict_ranges(X), np.empty((len(X), self.coef_.shape[1]))
        for range_index in np.unique(ranges):
            selected, rows = self.support_[range_index].any(axis=0), ranges == range_index
            coef = self.coef_[range_index][:, selected]
            estimates[rows] = X[np.ix_(rows, selected)] @ coef.T + self.intercept_[range_index]
        return estimates

    def formula(self, X: Array) -> tuple[Array, Array]:
        """Return each star's intercepts and coefficients, which are those of its range."""
        ranges = self._predict_ranges(X)
        return self.intercept_[ranges], self.coef_[ranges]

    def slopes_along(self, directions: Array) -> Callable[..., tuple[Array, Array]]:
        """Return a function from ``X`` to estimates and directional derivatives within a range."""
        return partial(self._predict_with_slopes, self.coef_ @ directions.T)

    def _predict_with_slopes(self, range_slopes: Array, X: Array) -> tuple[Array, Array]:
        return self.predict(X), range_slopes[self._predict_ranges(X)]

    def _fit_gate(self, X: Array, y: Array, support: Array, labels: Array | None) -> None:
        """Regress the partitioning label on its selected features, or on the first label's."""
        target = self._get_partition_label(y, labels)
        is_target = [np.array_equal(column, target, equal_nan=True) for column in y.T]
        selected, valid = support[np.argmax(is_target)], np.isfinite(target)
        self.gate_coef_ = np.zeros(X.shape[1])
        moments = Moments.from_data(X[np.ix_(valid, selected)], target[valid])
        self.gate_coef_[selected], self.gate_intercept_ = moments.solve_least_squares()

    def _get_partition_label(self, y: Array, labels: Array | None) -> Array:
        return y[:, 0] if labels is None else labels[self.label]

    def _predict_ranges(self, X: Array) -> Array:
        """Return each star's range index, (n_stars,)."""
        selected = np.flatnonzero(self.gate_coef_)
        estimates = X[:, selected] @ self.gate_coef_[selected] + self.gate_intercept_
        return np.digitize(estimates, self.edges_)

    def _compute_row_masks(
        self, X: Array, y: Array, labels: Array | None
    ) -> dict[tuple[int, ...], Array]:
        """Map each (range index, label column) to the mask of its training rows."""
        label, predicted = self._get_partition_label(y, labels), self._predict_ranges(X)
        labeled = np.where(np.isnan(label), -1, np.digitize(label, self.edges_))
        return {
            (index, column): ((predicted == index) | (labeled == index)) & np.isfinite(y[:, column])
            for index, column in np.ndindex(self.intercept_.shape)
        }
