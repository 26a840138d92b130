"""The default selector: weight the features by their relevance to the labels."""

from typing import Any, Self

import numpy as np

from stellarlsu.core.features import Features
from stellarlsu.numerics import Array
from stellarlsu.numerics.folds import LARGE_SAMPLE_SIZE, sample_trial_stars
from stellarlsu.numerics.kernel_ridge import KernelRidge
from stellarlsu.numerics.relevance import ScaledFeatures, count_bands, pool_relevance
from stellarlsu.numerics.scaling import (
    compute_label_scale,
    compute_noise_range,
    compute_noise_weights,
    compute_relative_noise,
)
from stellarlsu.numerics.splits import shuffle_groups
from stellarlsu.numerics.threads import limit_blas_threads
from stellarlsu.plugins.selector import Selector

# A fraction below 0.5 loses accuracy, since the ranking retains redundant features.
_CANDIDATE_FRACTIONS = (1, 0.7, 0.5)
# The locally linear regressor uses up to this many components, so fewer features do not help it.
_MIN_FEATURE_COUNT = 240


class Relevance(Selector):
    """Select and weight the features to which a kernel regression of the labels is sensitive.

    Each feature is divided by its scatter among stars with similar labels. Its score is the root
    mean square gradient of a kernel ridge regression on the scaled features, which is robust to
    label outliers. Features are ranked individually, so for a small set without redundancy use
    `LocalStepwise`.

    Parameters
    ----------
    n_features_to_select : int, optional
        By default all, 70% or 50% of the features, by validation error, and at least 240.

    Attributes
    ----------
    scores_ : ndarray
        Each feature's score; their mean square is 1.
    feature_weight_ : ndarray
        Each feature's score divided by its scatter: the factor to apply before a regression.
    outlier_weight_ : ndarray
        A weight for each row, near 0 if its labels disagree with those of similar stars.
    stable_ : bool
        Whether there were so many stars and features that no single star affects the selection.

    Examples
    --------
    >>> X = np.random.default_rng(0).uniform(-1, 1, (200, 8))
    >>> y = np.column_stack([X[:, 2] ** 2, X[:, 5]])
    >>> Relevance(2).fit(X, y).get_support(indices=True)
    array([2, 5])
    """

    joint = True
    outlier_weight_: Array

    def __init__(self, n_features_to_select: int | None = None) -> None:
        self.n_features_to_select = n_features_to_select

    def fit(
        self,
        X: Any,
        y: Any,
        groups: Any = None,
        noise: Array | None = None,
        features: Features | None = None,
    ) -> Self:
        """Select columns of ``X``, for one label or jointly for the columns of ``y``.

        Parameters
        ----------
        X, y : array-like
            A row for each star. Among several labels, NaN marks a missing one.
        groups : array-like, optional
            Each row's star, for any splitting.
        noise : ndarray, optional
            Each star's typical noise per pixel. Noisy stars get a lower weight.
        features : `~stellarlsu.plugins.Features`, optional
            The columns' wavelength ranges. If given, scores are pooled over adjacent columns.
        """
        supplied_y = y
        X, y, groups = self._validate_input(X, y, groups)
        # Validation drops unlabeled rows, but noise and outlier_weight_ index the supplied rows.
        supplied_y = np.asarray(supplied_y, float).reshape(-1, y[0].size)
        labeled_mask = np.isfinite(supplied_y).any(axis=1)
        noise = np.ones(len(X)) if noise is None else np.asarray(noise, float)[labeled_mask]
        with limit_blas_threads():
            self._set_support(self.select(X, y, groups, noise, count_bands(features)))
        outlier_weight, self.outlier_weight_ = self.outlier_weight_, np.ones(len(labeled_mask))
        self.outlier_weight_[labeled_mask] = outlier_weight
        return self

    def select(
        self, X: Array, y: Array, groups: Array | None, noise: Array | None = None, n_bands: int = 0
    ) -> Array:
        noise = np.ones(len(X)) if noise is None else noise
        label_center, label_scale = compute_label_scale(y := y.reshape(len(X), -1))
        y = (y - label_center) / label_scale
        group_indices = shuffle_groups(len(X), groups, np.random.default_rng(0))
        star_weight = compute_noise_weights(
            compute_relative_noise(noise, compute_noise_range(noise))
        )
        scaled = ScaledFeatures.from_data(X, y, star_weight)
        self.scores_, self.outlier_weight_ = scaled.compute_relevance(group_indices, n_bands)
        self.feature_weight_ = scaled.scale * self.scores_
        return self._select_columns(scaled, y, star_weight, group_indices, n_bands)

    def _select_columns(
        self, scaled: ScaledFeatures, y: Array, star_weight: Array, groups: Array, n_bands: int
    ) -> Array:
        """Return the selected columns, given ``scores_``."""
        self.stable_ = self.n_features_to_select is None and bool(groups.max() >= LARGE_SAMPLE_SIZE)
        if self.n_features_to_select is None:
            return _select_top_columns(
                self.scores_, _select_feature_count(scaled, y, groups, n_bands)
            )
        return _select_top_columns(self.scores_, self.count(scaled.X))


def _select_top_columns(scores: Array, feature_count: int) -> Array:
    return np.sort(np.argsort(-scores, kind="stable")[:feature_count])


def _select_feature_count(scaled: ScaledFeatures, y: Array, groups: Array, n_bands: int) -> int:
    """Rank the features on a training split, and return the count of lowest validation error."""
    column_count = scaled.X.shape[1]
    if column_count <= _MIN_FEATURE_COUNT:
        return column_count
    train_rows, validation_rows = sample_trial_stars(len(y), groups)
    X_train, X_validation, y_train = (
        scaled.X[train_rows],
        scaled.X[validation_rows],
        scaled.y[train_rows],
    )
    initial_model = KernelRidge.fit(X_train, y_train)
    scores = pool_relevance(initial_model.compute_squared_gradients(), n_bands)

    def compute_validation_error(feature_count: int) -> float:
        columns = _select_top_columns(scores, feature_count)
        model = KernelRidge.fit(
            X_train.take(columns, axis=1) * scores[columns], y_train, initial_model.outlier_weight
        )
        X_selected = X_validation.take(columns, axis=1) * scores[columns]
        return model.compute_mean_absolute_error(X_selected, y[validation_rows])

    return min(
        (
            max(round(fraction * column_count), _MIN_FEATURE_COUNT)
            for fraction in _CANDIDATE_FRACTIONS
        ),
        key=compute_validation_error,
    )
