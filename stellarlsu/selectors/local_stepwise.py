"""Forward selection of a few features for the locally linear regressor."""

import numpy as np

from stellarlsu.numerics import Array
from stellarlsu.numerics.clustering import compute_squared_distances, fit_k_means
from stellarlsu.numerics.relevance import ScaledFeatures
from stellarlsu.numerics.subspace import compute_leading_directions
from stellarlsu.selectors.relevance import Relevance

# The total that Li et al. (2015) select for their three labels.
_DEFAULT_FEATURE_COUNT = 153
# Selected by cross-validation on real stars. Neither changes the error by more than a few percent.
_MAX_REGIONS, _MAX_COMPONENTS = 12, 40
# Inflating each feature's noise variance favors features that average it out.
_NOISE_INFLATION = 3.0
# Every star has a small weight in every region, which regularizes sparsely populated regions.
_BACKGROUND_WEIGHT = 0.02
# With fewer stars per region or component, sampling noise dominates the covariances.
_MIN_STARS_PER_REGION, _MIN_STARS_PER_COMPONENT = 30, 4
# A smaller fraction of a variance is rounding error.
_VARIANCE_EPSILON = 1e-9


class LocalStepwise(Relevance):
    """Repeatedly add the feature that most improves linear fits within regions of label space.

    The features are weighted as by `Relevance`, and modeled as linear combinations of 40 principal
    components plus independent noise. In each of 12 overlapping regions, and over all stars, this
    model predicts how much a feature would reduce each label's error, given the features already
    selected. The feature with the largest relative reduction is added. The low-rank model prevents
    selecting a feature whose noise correlates with the labels by chance.

    Parameters
    ----------
    n_features_to_select : int, optional
        For all labels together. By default 153, or all if there are fewer.

    Attributes
    ----------
    order_ : ndarray of int
        The columns in order of selection. A lower count selects a prefix of it.
    scores_, feature_weight_, outlier_weight_ : ndarray
        As in `Relevance`.

    Examples
    --------
    The last column nearly duplicates the first, so it is redundant:

    >>> X = np.random.default_rng(0).uniform(-1, 1, (200, 6))
    >>> X[:, 5] = X[:, 0] + 0.1 * X[:, 5]
    >>> LocalStepwise(2).fit(X, np.column_stack([X[:, 0], X[:, 3] ** 3])).order_
    array([0, 3])
    """

    def _select_columns(
        self, scaled: ScaledFeatures, y: Array, star_weight: Array, groups: Array, n_bands: int
    ) -> Array:
        feature_count = self.count(scaled.X, _DEFAULT_FEATURE_COUNT)
        row_weights = star_weight * self.outlier_weight_
        components = _compute_principal_components(scaled.X * self.scores_, row_weights)
        loadings = (components.T * row_weights) @ scaled.X
        membership, region_weights = _compute_regions(scaled.y, row_weights)
        noise = _NOISE_INFLATION * membership @ (scaled.X - components @ loadings) ** 2
        variables = np.hstack([scaled.y, components]).T
        covariance = np.array([np.cov(variables, aweights=row, ddof=0) for row in membership])
        self.order_ = select_by_conditioning(
            covariance, loadings, noise, region_weights, feature_count
        )
        return self.order_


def _compute_principal_components(X: Array, row_weights: Array) -> Array:
    """Return leading principal component scores T, (n_stars, n_components), with TᵀWT = I."""
    sqrt_weights = np.sqrt(row_weights)[:, None]
    component_count = int(np.clip(len(X) // _MIN_STARS_PER_COMPONENT, 1, _MAX_COMPONENTS))
    weighted = X * sqrt_weights.astype(X.dtype)
    scores = weighted @ compute_leading_directions(weighted, component_count).T
    return np.linalg.qr(scores.astype(float))[0] / sqrt_weights


def _compute_regions(y: Array, row_weights: Array) -> tuple[Array, Array]:
    """Cluster the standardized labels ``y``, (n_stars, n_labels), into overlapping regions.

    Returns the stars' weights in each region, (n_regions, n_stars), whose rows sum to 1, and the
    regions' weights, (n_regions,). The last region contains all stars. It has half of the total
    weight, since the regressor must first assign a star to a region.
    """
    cluster_count = int(np.clip(len(y) // _MIN_STARS_PER_REGION, 1, _MAX_REGIONS))
    distances = compute_squared_distances(fit_k_means(y, cluster_count), y)
    min_distances = distances.min(axis=0)
    bandwidth = 2 * min_distances.mean() + _VARIANCE_EPSILON
    responsibilities = np.exp((min_distances - distances) / bandwidth)
    responsibilities /= responsibilities.sum(axis=0)
    cluster_weights = responsibilities.mean(axis=1)
    background = _BACKGROUND_WEIGHT * cluster_weights[:, None]
    membership = np.vstack([responsibilities + background, np.ones(len(y))]) * row_weights
    return membership / membership.sum(axis=1, keepdims=True), np.append(cluster_weights, 1)


def select_by_conditioning(
    covariance: Array, loadings: Array, noise: Array, region_weights: Array, feature_count: int
) -> Array:
    """Select features greedily, conditioning each region's Gaussian on each selected feature.

    With all moments conditional on the features selected so far, the gain of feature x is::

        Σ_r Σ_l w_r cov_r(y_l, x)² / (var_r(x) sqrt(u_rl mean_r(u_rl)))

    where w_r is the weight of region r, and u_rl the variance of label l in it.

    Parameters
    ----------
    covariance : ndarray, (n_regions, n_labels + n_components, n_labels + n_components)
        The joint covariance of the labels, then the components.
    loadings : ndarray, (n_components, n_features)
        Each feature as a linear combination of the components.
    noise : ndarray, (n_regions, n_features)
        The variance of each feature's independent residual.
    region_weights : ndarray, (n_regions,)
        The weights w.
    feature_count : int
        The number of features to select.

    Returns
    -------
    ndarray of int, (feature_count,)
        The features in order of selection.
    """
    label_count = covariance.shape[1] - len(loadings)
    labels, components = slice(label_count), slice(label_count, None)
    selected: list[int] = []
    component_covariance = covariance[:, components, components].copy()
    cross_covariance = covariance[:, labels, components] @ loadings
    label_variance = np.einsum("rll->rl", covariance[:, labels, labels]) + _VARIANCE_EPSILON
    feature_variance = ((component_covariance @ loadings) * loadings).sum(axis=1) + noise
    min_variance = _VARIANCE_EPSILON * (feature_variance.max() or 1)
    for _ in range(feature_count):
        feature_variance = np.maximum(feature_variance, min_variance)
        # The objective is the mean absolute error, which is proportional to a standard deviation.
        # Each label is weighted relative to its current error.
        weights = region_weights[:, None] / np.sqrt(label_variance * label_variance.mean(axis=0))
        region_gains = np.einsum("rl,rlf->rf", weights, cross_covariance**2) / feature_variance
        gains = region_gains.sum(axis=0)
        gains[selected] = -1
        selected.append(feature := int(gains.argmax()))
        std = np.sqrt(feature_variance[:, feature, None])
        component_update = component_covariance @ loadings[:, feature] / std
        feature_update = component_update @ loadings
        label_update = cross_covariance[..., feature] / std
        component_covariance -= component_update[:, :, None] * component_update[:, None]
        cross_covariance -= label_update[:, :, None] * feature_update[:, None]
        label_variance = np.maximum(label_variance - label_update**2, _VARIANCE_EPSILON)
        feature_variance -= feature_update**2
    return np.array(selected)
