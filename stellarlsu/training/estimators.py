"""Fitting a plan's transforms, selectors and regressor."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from stellarlsu.core.features import Features
from stellarlsu.errors import InputError, StellarLSUError
from stellarlsu.numerics import Array
from stellarlsu.pipeline.estimator import LabelEstimator, extract_features
from stellarlsu.plugins.capabilities import SelectorAdvice, pop_held_out
from stellarlsu.plugins.introspection import call_with_keywords
from stellarlsu.training.labeled_spectra import LabeledSpectra
from stellarlsu.training.plans import EstimatorPlan
from stellarlsu.training.selection import fit_selectors

# A root mean square over this many stars is good to about 6%, enough to rank features.
_IMPORTANCE_STAR_COUNT = 128


@dataclass
class EstimatorFit:
    """A fitted estimator, with the by-products that only training needs.

    Attributes
    ----------
    feature_weight : ndarray, (n_features,), or None
        The selector's factor for each feature, if it gives one.
    held_out : ndarray, (n_stars, n_labels), or None
        The regressor's own out-of-sample estimates of the training stars, if it has them and the
        selection does not bias them.
    """

    estimator: LabelEstimator
    feature_weight: Array | None = None
    held_out: Array | None = None

    def reduce_features(self, stars: LabeledSpectra) -> LabeledSpectra:
        """Return the stars that have any of the labels, with only the regressor's inputs."""
        reduced = stars.with_features(self.estimator.select_inputs(stars.X))
        return reduced.select(stars.has_any_label(self.estimator.labels))

    def call_regressor(
        self,
        method: Callable[..., Any],
        stars: LabeledSpectra,
        outlier_weight: Array | None = None,
        cross_validate: bool = False,
    ) -> Any:
        """Call the regressor's ``fit`` or ``tally`` on the output of `reduce_features`."""
        estimator, columns = self.estimator, self.estimator.input_columns
        joint = estimator.capabilities.joint
        names = estimator.labels if joint else estimator.labels[0]
        return call_with_keywords(
            method,
            stars.X,
            stars.get_labels(names),
            sample_weight=stars.get_weights(names),
            groups=stars.groups,
            noise=stars.noise,
            support=estimator.support if joint else estimator.support[0],
            features=estimator.mean_features.take(columns).with_values(stars.X[:0].copy()),
            labels=np.rec.fromarrays(stars.labels.T, [(name, float) for name in stars.label_names]),
            feature_weight=None if self.feature_weight is None else self.feature_weight[columns],
            outlier_weight=outlier_weight,
            cross_validate=cross_validate,
        )


def fit_transforms(plan: EstimatorPlan, stars: LabeledSpectra) -> tuple[Features, LabeledSpectra]:
    """Fit a plan's transforms; return the mean features, and the stars with their features."""
    batch = stars.spectra
    for transform in plan.transforms:
        call_with_keywords(
            transform.fit, [batch], y=stars.get_labels(plan.labels), groups=stars.groups
        )
        batch = batch if transform is plan.transforms[-1] else transform.apply(batch)
    features = extract_features(plan.transforms[-1:], batch)
    mean_features = features.with_values(features.values.mean(axis=0, dtype=float))
    return mean_features, stars.with_features(features.values)


def apply_transforms(transforms: list[Any], stars: LabeledSpectra) -> LabeledSpectra:
    """Return the stars with the features that fitted transforms give."""
    return stars.with_features(extract_features(transforms, stars.spectra).values)


def fit_estimator(
    plan: EstimatorPlan,
    mean_features: Features,
    stars: LabeledSpectra,
    validation: LabeledSpectra | None = None,
) -> EstimatorFit:
    """Select features and fit the regressor, which modifies the plan's plugins."""
    try:
        support = fit_selectors(plan, mean_features, stars, validation)
        unmeasured = np.full((4, *support.shape), np.nan, np.float32)
        estimator = LabelEstimator(
            plan.labels, plan.transforms, plan.regressor, mean_features, support, *unmeasured
        )
        return _fit_regressor(estimator, plan.selectors, stars)
    except StellarLSUError as error:
        raise InputError(f"Cannot fit {', '.join(plan.labels)}: {error}") from error


def _fit_regressor(
    estimator: LabelEstimator, selectors: list[Any], stars: LabeledSpectra
) -> EstimatorFit:
    advice = [SelectorAdvice.from_selector(selector) for selector in selectors]
    is_shared = all(selector is selectors[0] for selector in selectors)
    fit = EstimatorFit(estimator, advice[0].feature_weight if is_shared else None)
    fit.call_regressor(
        estimator.regressor.fit,
        fit.reduce_features(stars),
        outlier_weight=advice[0].outlier_weight if is_shared else None,
        # Cross-validation inside the regressor is biased if a selector has seen all the stars.
        cross_validate=all(selector is None for selector in selectors),
    )
    held_out = pop_held_out(estimator.regressor)
    if held_out is not None and all(each.stable for each in advice):
        labeled = stars.has_any_label(estimator.labels)
        fit.held_out = np.full((len(stars), len(estimator.labels)), np.nan)
        fit.held_out[labeled] = np.reshape(held_out, (labeled.sum(), -1))
    return fit


def measure_importance(estimator: LabelEstimator, stars: LabeledSpectra) -> None:
    """Set an estimator's coefficient moments and importances, from a subsample of the stars."""
    if not estimator.capabilities.has_formula:
        return
    rows = slice(None, None, 1 + len(stars) // _IMPORTANCE_STAR_COUNT)
    coefficients = estimator.compute_formula(stars.X[rows], stars.noise[rows])[1]
    estimator.mean_coefficient = coefficients.mean(axis=0)
    estimator.mean_squared_coefficient = (coefficients**2).mean(axis=0)
    contributions = coefficients * (stars.X[rows] - estimator.mean_features.values)[:, None]
    estimator.importance = np.sqrt((contributions**2).mean(axis=0)).astype(np.float32)
