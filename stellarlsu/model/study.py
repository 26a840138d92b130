"""Labeled spectra, preprocessed once, for the many small fits of an analysis."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

import numpy as np
lazy from astropy.table import QTable

from stellarlsu.core.features import Features
from stellarlsu.core.lines import TeffRange
from stellarlsu.io.options import ReadKeywords, ReadOptions
from stellarlsu.model.feature_tables import tabulate_features
from stellarlsu.model.model import Model
from stellarlsu.numerics import Array
from stellarlsu.numerics.moments import Moments
from stellarlsu.numerics.splits import select_holdout
from stellarlsu.plugins.settings import check_fraction, make_generator
from stellarlsu.training.estimators import fit_estimator, fit_transforms, measure_importance
from stellarlsu.training.labeled_spectra import LabeledSpectra
from stellarlsu.training.plans import EstimatorPlan, build_plans
from stellarlsu.training.rejections import generate_rejection_warnings
from stellarlsu.training.sampling import Sampler
from stellarlsu.training.selection import fit_selector
from stellarlsu.training.training_set import TrainingSet
from stellarlsu.workers import open_workers


class Study:
    """Up to a recipe's ``sample_size`` stars after its shared transforms, and its other steps.

    This is the one way to train part of a recipe from outside this package. Sets of stars are
    boolean masks over the sample. Errors are absolute, in the label's unit, and NaN for a star
    that lacks the label.

    Attributes
    ----------
    names : list of str
        The labels.
    rows : ndarray of int
        Each sampled spectrum's row of the label table.
    groups : ndarray
        Each sampled spectrum's star.
    """

    def __init__(
        self,
        spectra: Any,
        labels: Any,
        recipe: Model | None,
        names: Sequence[str] | None = None,
        columns: Mapping[str, str] | None = None,
        n_jobs: int | None = None,
        progress: bool | None = None,
        **keywords: Unpack[ReadKeywords],
    ) -> None:
        recipe = recipe or Model.paper()
        training_set = TrainingSet.load(
            labels, ReadOptions.from_keywords(**keywords), names, columns
        )
        self._table, self._specs = (
            training_set.table,
            {each.name: each for each in training_set.specs},
        )
        self.names = list(self._specs)
        shared_transforms, self._plans = build_plans(
            recipe.transforms, recipe.selector, recipe.regressor, self.names
        )
        with open_workers(n_jobs, None) as workers:
            sampler = Sampler(training_set, training_set.list_chunks(spectra, labels), workers)
            self._stars = sampler.draw_sample(shared_transforms, recipe.sample_size, progress)[1]
        rejections = sampler.rejections
        for message in generate_rejection_warnings(rejections.counts, rejections.examples):
            warnings.warn(message, stacklevel=3)
        self.rows, self.groups = self._stars.table_rows, self._stars.groups
        self._cached: tuple[EstimatorPlan, Features, LabeledSpectra] | None = None

    def get_values(self, label: str) -> Array:
        """Return each sampled spectrum's value of a label."""
        return self._table.values[self.rows, self.names.index(label)]

    def get_error_unit(self, label: str) -> str:
        """Return the unit of a label's errors."""
        return self._specs[label].error_unit

    def select_validation_stars(self, validation_share: float, random_state: Any) -> Array:
        """Return a mask of the validation stars, keeping repeat observations together."""
        fraction = check_fraction("validation_share", validation_share)
        return select_holdout(len(self.groups), fraction, self.groups, make_generator(random_state))

    def get_last_transform(self, label: str) -> Any:
        """Return the last of a label's own transforms, or None."""
        transforms = self._get_plan(label).transforms
        return transforms[-1] if transforms else None

    def get_selector(self, label: str) -> Any:
        """Return a label's selector, or None."""
        plan = self._get_plan(label)
        return plan.selectors[plan.labels.index(label)]

    def compute_features(self, label: str) -> Array:
        """Return all the features that a label's selector is given, with a row for each star."""
        return self._transform_stars(label)[2].X

    def compute_recipe_errors(self, held_out: Array, **last_transform: Any) -> dict[str, Array]:
        """Train with other parameters of the last transform; return the held-out stars' errors."""
        errors = {}
        for plan in copy.deepcopy(self._plans):
            plan.transforms[-1].set_params(**last_transform)
            mean_features, stars = fit_transforms(plan, self._stars)
            estimator = fit_estimator(plan, mean_features, stars.select(~held_out)).estimator
            estimates = estimator.predict_from_features(stars.X[held_out], stars.noise[held_out])
            for label, column in zip(plan.labels, estimates.T, strict=True):
                errors[label] = self._compute_errors(label, column, held_out)
        return errors

    def compute_selector_errors(self, label: str, selector: Any, held_out: Array) -> Array:
        """Fit least squares to a selector's features; return the held-out stars' errors."""
        stars = self._transform_stars(label)[2]
        training = stars.select(~held_out & stars.has_any_label(label))
        support = fit_selector(selector, training, label)
        moments = Moments.from_data(
            training.X[:, support], training.get_labels(label), training.get_weights(label)
        )
        coefficients, intercept = moments.solve_least_squares()
        estimates = stars.X[np.ix_(held_out, support)] @ coefficients + intercept
        return self._compute_errors(label, estimates, held_out)

    def build_feature_table(self, label: str, mask: Array, teff_range: TeffRange) -> QTable:
        """Train on the stars in ``mask``; return the table of `Model.features`."""
        plan, mean_features, stars = self._transform_stars(label)
        subset = stars.select(mask)
        subset_mean = mean_features.with_values(subset.X.mean(axis=0, dtype=float))
        estimator = fit_estimator(copy.deepcopy(plan), subset_mean, subset).estimator
        measure_importance(estimator, subset)
        return tabulate_features(estimator, plan.labels.index(label), teff_range)

    def _get_plan(self, label: str) -> EstimatorPlan:
        return next(plan for plan in self._plans if label in plan.labels)

    def _transform_stars(self, label: str) -> tuple[EstimatorPlan, Features, LabeledSpectra]:
        # Only one plan's features are cached, since they are as large as the spectra.
        if self._cached is None or label not in self._cached[0].labels:
            plan = self._get_plan(label)
            self._cached = (plan, *fit_transforms(plan, self._stars))
        return self._cached

    def _compute_errors(self, label: str, estimates: Array, mask: Array) -> Array:
        convert = self._specs[label].from_fitted_scale
        return abs(convert(estimates) - convert(self._stars.get_labels(label)[mask]))
