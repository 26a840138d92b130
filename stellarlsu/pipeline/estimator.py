"""The last steps of one label, or of labels that are fitted together."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from stellarlsu.core.batch import Batch
from stellarlsu.core.features import Features
from stellarlsu.errors import InputError, PluginError
from stellarlsu.numerics import Array
from stellarlsu.numerics.binning import compute_weighted_sums, distribute_over_bins
from stellarlsu.numerics.resample import compute_bin_edges
from stellarlsu.pipeline.preprocessing import Plugin
from stellarlsu.plugins.capabilities import RegressorCapabilities, is_linear_transform
from stellarlsu.plugins.introspection import call_with_keywords


def extract_features(transforms: Sequence[Plugin], batch: Batch) -> Features:
    """Apply a label's own transforms. If the last yields spectra, the features are pixels."""
    output: Batch | Features = batch
    for transform in transforms:
        output = transform.apply(output)
    if isinstance(output, Features):
        return output
    edges = compute_bin_edges(grid := output.shared_grid("A model"))
    return Features(output.filled(), edges[:-1], edges[1:], wavelength=grid)


@dataclass
class LabelEstimator:
    """The fitted steps from preprocessed spectra to labels, and statistics of their features.

    Its arrays have shape (n_labels, n_features), and NaN for what was not measured.

    Attributes
    ----------
    labels : list of str
        The names of the labels that it estimates.
    transforms : list
        The transforms that are specific to those labels.
    regressor : object
        The fitted regressor.
    mean_features : Features
        Each feature's wavelength span, with the training stars' mean as its value.
    support : ndarray of bool
        The selected features.
    mean_coefficient, mean_squared_coefficient : ndarray
        The moments of each feature's coefficient over the training stars.
    importance : ndarray
        The root mean square of each feature's contribution.
    stability : ndarray
        The fraction of resamples that selected each feature.
    """

    labels: list[str]
    transforms: list[Plugin]
    regressor: Plugin
    mean_features: Features
    support: Array
    mean_coefficient: Array
    mean_squared_coefficient: Array
    importance: Array
    stability: Array

    @cached_property
    def capabilities(self) -> RegressorCapabilities:
        """What the regressor declares."""
        return RegressorCapabilities.from_regressor(self.regressor)

    @cached_property
    def input_columns(self) -> Array | slice:
        """The indices of the features that the regressor gets."""
        selected = np.flatnonzero(self.support.any(axis=0))
        takes_all = len(selected) == self.support.shape[1] or self.capabilities.takes_support
        return slice(None) if takes_all else selected

    @property
    def active_mask(self) -> Array:
        """The selected features, without those whose coefficient is always zero."""
        return self.support & (self.mean_squared_coefficient != 0)

    def select_inputs(self, X: Array) -> Array:
        """Return the `input_columns` of ``X``, which has all the features."""
        columns = self.input_columns
        return X if isinstance(columns, slice) else X.take(columns, axis=1)

    def clear_cache(self) -> None:
        """Drop what was derived from the regressor. Call it after refitting the regressor."""
        vars(self).pop("_pixel_weights", None)

    def predict(self, batch: Batch, noise: Array) -> Array:
        """Estimate the labels of preprocessed spectra; shape (n_stars, n_labels), fitted scale."""
        if self._pixel_weights is None:
            return self.predict_from_features(
                extract_features(self.transforms, batch).values, noise
            )
        flux = batch.filled()
        sums = [compute_weighted_sums(flux, weights) for weights in self._pixel_weights]
        return np.column_stack(sums) + self.regressor.intercept_

    def predict_from_features(self, X: Array, noise: Array) -> Array:
        """Estimate the labels from all the features, shape (n_stars, n_features)."""
        estimates = call_with_keywords(self.regressor.predict, self.select_inputs(X), noise=noise)
        return np.reshape(estimates, (len(X), len(self.labels)))

    def predict_errors_and_flags(
        self, batch: Batch, noise: Array
    ) -> tuple[Array | None, Array | None]:
        """Return the regressor's own 1σ errors, (n_stars, n_labels), and flags, (n_stars,).

        Each is None, at no cost, if the regressor has none.
        """
        has_errors, has_flags = self.capabilities.has_errors, self.capabilities.has_flags
        if not (has_errors or has_flags):
            return None, None
        X = self.select_inputs(extract_features(self.transforms, batch).values)

        def call_checked(method: str, dtype: type, shape: tuple[int, ...]) -> Array:
            output = call_with_keywords(getattr(self.regressor, method), X, noise=noise)
            values: Array = np.asarray(output, dtype)
            if values.size != np.prod(shape) or (values < 0).any():
                raise PluginError(
                    f"{type(self.regressor).__name__}.{method} must return non-negative values of "
                    f"shape {shape}. Fix the regressor; "
                    "stellarlsu.plugins.check_regressor tests this."
                )
            return values.reshape(shape)

        error_shape = len(X), len(self.labels)
        return (
            call_checked("predict_errors", float, error_shape) if has_errors else None,
            call_checked("predict_flags", np.int32, (len(X),)) if has_flags else None,
        )

    def compute_formula(self, X: Array, noise: Array) -> tuple[Array, Array]:
        """Return each star's linear formula, such that estimate = intercept + coefficients · x.

        The shapes are (n_stars, n_labels) and (n_stars, n_labels, n_features).
        """
        if not self.capabilities.has_formula:
            raise InputError(
                f"{type(self.regressor).__name__} has no linear formula to show. "
                "Train with a regressor that has one, such as 'local' or 'ols'."
            )
        intercept, input_coefficients = call_with_keywords(
            self.regressor.formula, self.select_inputs(X), noise=noise
        )
        coefficients = np.zeros((len(X), *self.support.shape))
        shape = len(X), len(self.labels), -1
        coefficients[..., self.input_columns] = np.reshape(input_coefficients, shape)
        return np.reshape(intercept, (len(X), -1)), coefficients

    def compute_sensitivity(self, grid: Array, bin_pixels: int) -> Array:
        """Return the sum of squared pixel weights in each bin, shape (n_labels, n_bins).

        A regressor without a formula is given equal weights on its selected features.
        """
        edges = compute_bin_edges(grid)[::bin_pixels]
        squared = self.mean_squared_coefficient
        squared = np.where(np.isnan(squared), self.support / self.support.sum(), squared)
        return distribute_over_bins(squared, self.mean_features.low, self.mean_features.high, edges)

    @cached_property
    def _pixel_weights(self) -> Array | None:
        """A linear transform, the selection and a linear regressor, folded into pixel weights."""
        grid = self.mean_features.wavelength
        if not self.capabilities.linear or len(self.transforms) != 1 or grid is None:
            return None
        if not is_linear_transform(transform := self.transforms[0]):
            return None
        weights = np.zeros(self.support.shape)
        weights[:, self.input_columns] = self.regressor.coef_
        return transform.pixel_weights(weights, len(grid))
