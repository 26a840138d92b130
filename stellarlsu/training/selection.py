"""Fitting a plan's selectors to training stars."""

from typing import Any

import numpy as np

from stellarlsu.core.features import Features
from stellarlsu.numerics import Array
from stellarlsu.plugins.capabilities import RegressorCapabilities, selects_feature_count
from stellarlsu.plugins.introspection import call_with_keywords
from stellarlsu.training.labeled_spectra import LabeledSpectra
from stellarlsu.training.plans import EstimatorPlan


def fit_selector(
    selector: Any,
    stars: LabeledSpectra,
    names: str | list[str],
    validation: LabeledSpectra | None = None,
    mean_features: Features | None = None,
) -> Array:
    """Fit a selector to the stars with one label, or with any of a list; return its support."""
    if selector is None:
        return np.ones(stars.X.shape[1], bool)
    labeled, validation_data = stars.select(stars.has_any_label(names)), None
    if validation is not None and (mask := validation.has_any_label(names)).any():
        validation = validation.select(mask)
        validation_data = validation.X, validation.get_labels(names)
    call_with_keywords(
        selector.fit,
        labeled.X,
        labeled.get_labels(names),
        groups=labeled.groups,
        validation=validation_data,
        sample_weight=labeled.get_weights(names),
        noise=labeled.noise,
        features=None if mean_features is None else mean_features.with_values(labeled.X[:0].copy()),
    )
    return np.asarray(selector.get_support())


def fit_selectors(
    plan: EstimatorPlan,
    mean_features: Features,
    stars: LabeledSpectra,
    validation: LabeledSpectra | None,
) -> Array:
    """Fit each distinct selector of a plan once; return the support, (n_labels, n_features)."""
    support = np.empty((len(plan.labels), stars.X.shape[1]), bool)
    needs_selector = RegressorCapabilities.from_regressor(plan.regressor).needs_selector
    for selector in {id(selector): selector for selector in plan.selectors}.values():
        indices = [index for index, other in enumerate(plan.selectors) if other is selector]
        names = [plan.labels[index] for index in indices]
        arguments = stars, names if len(names) > 1 else names[0], validation, mean_features
        selected = fit_selector(selector, *arguments)
        star_count = np.isfinite(stars.get_labels(names)).sum(axis=0).min()
        # A selector that chooses its own count may choose too many for least squares.
        if needs_selector and selects_feature_count(selector) and 2 * selected.sum() > star_count:
            selector.set_params(n_features_to_select=star_count // 4)
            selected = fit_selector(selector, *arguments)
        support[indices] = selected
    return support
