"""The locally linear regressor plugin: input validation, fitted state and cross-validation."""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import numpy as np

from stellarlsu.core.features import Features
from stellarlsu.errors import InputError
from stellarlsu.numerics import Array
from stellarlsu.numerics.folds import LARGE_SAMPLE_SIZE, assign_folds
from stellarlsu.numerics.relevance import ScaledFeatures, count_bands
from stellarlsu.numerics.scaling import (
    compute_label_scale,
    compute_noise_range,
    compute_noise_weights,
    compute_relative_noise,
)
from stellarlsu.numerics.splits import shuffle_groups
from stellarlsu.numerics.threads import thread_map
from stellarlsu.plugins.contracts import Regressor
from stellarlsu.plugins.settings import check_finite
from stellarlsu.regressors.local.cascade import Stage, predict_labels, predict_with_jacobian
from stellarlsu.regressors.local.projection import Projection
from stellarlsu.regressors.local.training import (
    compute_normal_equations,
    fit_stages,
    refit_last_stage,
)

# Two for each cross-validation fold.
_MIN_STARS = 10
# Residuals are recovered by dividing by the weights, so no weight may be 0.
_MIN_WEIGHT = 1e-9


class LocalLinear(Regressor):
    """Estimate all labels jointly, by linear models whose coefficients vary smoothly.

    The features are weighted and reduced to principal components. A ridge regression on those
    gives initial estimates. Two more follow, whose coefficients are smooth functions of the
    preceding estimates. Outlying labels are downweighted. All penalties are estimated from the
    training stars, so there are no parameters.

    In a model, its features and their weights come from `~stellarlsu.selectors.Relevance`, unless
    another selector is named. Without ``feature_weight`` it computes that selector's weights
    itself, so a selector is optional.

    Attributes
    ----------
    held_out_ : ndarray
        Each training star's estimates, from a regression without its group.
    projection_ : dict
        The ``columns``, ``mean`` and ``basis`` that give the principal components.
    stages_ : list of dict
        The arrays of each regression.
    centre_, spread_ : ndarray
        Each label's mean and standard deviation.
    noise_range_ : ndarray
        The minimum, median and maximum noise of the training stars.
    single_ : bool
        Whether ``y`` was one-dimensional.

    Examples
    --------
    >>> X = np.random.default_rng(0).uniform(-1, 1, (200, 2))
    >>> saddle = LocalLinear().fit(X, X[:, 0] * X[:, 1])
    >>> saddle.predict([[0.5, -0.4]]).round(2)
    array([-0.2])
    >>> saddle.formula([[0.5, -0.4]])[1].round(1)
    array([[-0.4,  0.5]])
    """

    joint = chunked = True
    default_selector = "relevance"
    state_version = 3

    def fit(
        self,
        X: Array,
        y: Array,
        sample_weight: Array | None = None,
        groups: Array | None = None,
        noise: Array | None = None,
        features: Features | None = None,
        feature_weight: Array | None = None,
        outlier_weight: Array | None = None,
        cross_validate: bool = True,
    ) -> Self:
        """Fit to features and labels. See `~stellarlsu.plugins.Regressor` for the keywords."""
        X, self.single_ = np.asarray(X), np.ndim(y) == 1
        labels, weight = _reshape_targets(X, y, sample_weight)
        groups = shuffle_groups(len(X), groups, np.random.default_rng(0))
        noise = np.ones(len(X)) if noise is None else np.asarray(noise, float)
        outlier_weight = np.ones(len(X)) if outlier_weight is None else np.asarray(outlier_weight)
        check_finite("X", X)
        _check_star_count(labels, groups)
        _check_weights("feature_weight", feature_weight, X.shape[1])
        _check_weights("outlier_weight", outlier_weight, len(X))
        row_arrays, n_bands = (
            (X, labels, weight, outlier_weight, groups, noise),
            count_bands(features),
        )
        needs_refits = cross_validate and groups.max() < LARGE_SAMPLE_SIZE
        folds = assign_folds(labels, groups) if needs_refits else []

        def fit_fold(test_mask: Array | None) -> Array:
            if test_mask is None:
                return self._fit_rows(feature_weight, n_bands, *row_arrays)
            regressor = LocalLinear()
            regressor._fit_rows(
                feature_weight, n_bands, *(array[~test_mask] for array in row_arrays)
            )
            return regressor._predict_columns(X[test_mask], noise[test_mask])

        held_out, *fold_estimates = thread_map(fit_fold, [None, *folds])
        for test_mask, estimates in zip(folds, fold_estimates, strict=True):
            held_out[test_mask] = estimates
        self.held_out_ = self._squeeze_labels(held_out)
        return self

    def predict(self, X: Array, noise: Array | None = None) -> Array:
        """Estimate the labels. ``noise`` defaults to the median of the training stars."""
        return self._squeeze_labels(self._predict_columns(X, noise))

    def formula(self, X: Array, noise: Array | None = None) -> tuple[Array, Array]:
        """Return each star's intercepts and coefficients: the model's tangent at that star."""
        X, projection = np.asarray(X), Projection(**self.projection_)
        estimates, slopes = self._predict_with_slopes(projection.basis, X, noise)
        coefficients = np.zeros((*estimates.shape, X.shape[1]))
        coefficients[..., projection.columns] = slopes
        return estimates - np.einsum("s...f,sf->s...", coefficients, X), coefficients

    def slopes_along(self, directions: Array) -> Callable[..., tuple[Array, Array]]:
        """Return a function from ``X`` and ``noise`` to estimates and directional derivatives."""
        projection = Projection(**self.projection_)
        score_directions = directions[:, projection.columns] @ projection.basis
        return partial(self._predict_with_slopes, score_directions)

    def tally(
        self, X: Array, y: Array, sample_weight: Array | None = None, noise: Array | None = None
    ) -> list[Array]:
        """Return the last regression's normal equations for a chunk of stars."""
        labels, weight = _reshape_targets(np.asarray(X), y, sample_weight)
        scores, noise = self._transform_inputs(X, noise)
        standardized = (labels - self.centre_) / self.spread_
        weight = weight * compute_noise_weights(noise)[:, None]
        has_label = np.isfinite(labels).any(axis=1)
        row_arrays = (array[has_label] for array in (scores, noise, standardized, weight))
        return list(compute_normal_equations(self._get_stages(), *row_arrays))

    def refit(self, totals: list[Array]) -> Self:
        """Solve the last regression from the normal equations summed over all chunks."""
        self.stages_ = [stage.to_dict() for stage in refit_last_stage(self._get_stages(), *totals)]
        return self

    @classmethod
    def upgrade_state(cls, state: dict[str, Any], version: int) -> dict[str, Any]:
        """Convert the lists of version 1, and the keys of version 2, to the current dicts."""
        if not state:
            return state
        projection, stages = state["projection_"], state["stages_"]
        if version == 1:
            projection = dict(zip(("columns", "mean", "basis"), projection, strict=True))
            keys = ["gate_metric", "gate_centres", "gate_mixing", "gate_offset"]
            keys += ["terms", "coef", "penalty", "scatter", "constant"]
            stages = [dict(zip(keys, [*gate, *rest, 0.3], strict=True)) for gate, *rest in stages]
        new_keys = {"gate_centres": "gate_centers", "scatter": "log_scatter_coef"}
        stages = [{new_keys.get(key, key): stage[key] for key in stage} for stage in stages]
        return state | {"projection_": projection, "stages_": stages}

    def _fit_rows(
        self,
        feature_weight: Array | None,
        n_bands: int,
        X: Array,
        y: Array,
        weight: Array,
        outlier_weight: Array,
        groups: Array,
        noise: Array,
    ) -> Array:
        """Fit validated arrays. Returns leave-one-group-out estimates at a fixed projection."""
        self.centre_, self.spread_ = compute_label_scale(y)
        self.noise_range_ = compute_noise_range(noise)
        y = (y - self.centre_) / self.spread_
        noise_weight = compute_noise_weights(compute_relative_noise(noise, self.noise_range_))
        if feature_weight is None:
            scaled = ScaledFeatures.from_data(X, y, noise_weight)
            relevance, outlier_weight = scaled.compute_relevance(groups, n_bands)
            feature_weight = scaled.scale * relevance
        self.projection_ = Projection.fit(X, np.asarray(feature_weight), noise_weight)._asdict()
        # Repeat observations have the same label error, so each group has the weight of one star.
        weight = weight * (noise_weight / np.bincount(groups)[groups])[:, None]
        outlier_weight = np.broadcast_to(np.maximum(outlier_weight, _MIN_WEIGHT)[:, None], y.shape)
        scores, noise = self._transform_inputs(X, noise)
        stages, held_out = fit_stages(scores, noise, y, weight, outlier_weight, groups)
        self.stages_ = [stage.to_dict() for stage in stages]
        return held_out * self.spread_ + self.centre_

    def _predict_columns(self, X: Array, noise: Array | None) -> Array:
        """Return the estimates as (n_stars, n_labels), even for a single label."""
        standardized = predict_labels(self._get_stages(), *self._transform_inputs(X, noise))
        return standardized * self.spread_ + self.centre_

    def _predict_with_slopes(
        self, score_directions: Array, X: Array, noise: Array | None = None
    ) -> tuple[Array, Array]:
        """Return the estimates, and their derivatives along (n_directions, n_scores) directions."""
        scores, noise = self._transform_inputs(X, noise)
        standardized, jacobian = predict_with_jacobian(self._get_stages(), scores, noise)
        estimates = standardized * self.spread_ + self.centre_
        slopes = np.tensordot(jacobian * self.spread_[:, None], score_directions, (2, 1))
        return self._squeeze_labels(estimates), self._squeeze_labels(slopes)

    def _transform_inputs(self, X: Array, noise: Array | None) -> tuple[Array, Array]:
        """Return the scores, (n_stars, n_scores), and the relative noise, (n_stars,)."""
        scores = Projection(**self.projection_)(np.asarray(X))
        if noise is None:
            return scores, np.ones(len(scores))
        return scores, compute_relative_noise(noise, self.noise_range_)

    def _get_stages(self) -> list[Stage]:
        return [Stage.from_dict(arrays) for arrays in self.stages_]

    def _squeeze_labels(self, values: Array) -> Array:
        return values[:, 0] if self.single_ else values


def _reshape_targets(X: Array, y: Array, sample_weight: Array | None) -> tuple[Array, Array]:
    """Return labels and weights as (n_stars, n_labels). A label of zero weight becomes NaN."""
    if X.ndim != 2 or len(X) != len(y):
        raise InputError(f"X has shape {X.shape}; expected ({len(y)}, n_features) to match y.")
    y = np.asarray(y, float).reshape(len(X), -1)
    weight = np.ones(len(X)) if sample_weight is None else np.asarray(sample_weight, float)
    weight = np.broadcast_to(weight.reshape(len(X), -1), y.shape)
    valid = np.isfinite(y) & (weight > 0)
    return np.where(valid, y, np.nan), np.where(valid, weight, 1)


def _check_star_count(y: Array, groups: Array) -> None:
    min_count = min(len(np.unique(groups[valid])) for valid in np.isfinite(y).T)
    if min_count < _MIN_STARS:
        raise InputError(
            f"Only {min_count} different stars have a value of one label, and LocalLinear needs "
            f"{_MIN_STARS}. Add stars, or check the star column."
        )


def _check_weights(name: str, weight: Array | None, size: int) -> None:
    if weight is None:
        return
    if np.shape(weight) != (size,):
        raise InputError(f"{name} has shape {np.shape(weight)}; expected ({size},).")
    if not (np.isfinite(weight).all() and np.min(weight) >= 0):
        raise InputError(
            f"{name} must be finite and non-negative, but ranges from {np.min(weight)} to "
            f"{np.max(weight)}."
        )
