"""The regression of all labels, and the two estimates of each star before they are blended."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from stellarlsu.numerics import Array
from stellarlsu.numerics.binning import compute_bin_means
from stellarlsu.pipeline.estimator import LabelEstimator
from stellarlsu.pipeline.fit_summary import FitSummary
from stellarlsu.pipeline.preprocessing import PreprocessedSpectra, Preprocessor


class RawEstimates(NamedTuple):
    """The regression's and the fit's estimates, with a row for each star, on the fitted scale.

    Attributes
    ----------
    regressed : ndarray, (n_stars, n_labels)
        The regression's estimates.
    noise_variance : ndarray, (n_stars, n_labels)
        Their variance from the noise of the observed pixels.
    imputation_weight : ndarray, (n_stars,)
        From 0, for a complete spectrum of the training spectrograph, to 1 for an imputed one.
    fit : FitSummary
        The spectrum model's estimates and diagnostics.
    """

    regressed: Array
    noise_variance: Array
    imputation_weight: Array
    fit: FitSummary

    @property
    def disagreement(self) -> Array:
        """The fit's estimates minus the regression's."""
        return self.fit.labels - self.regressed


@dataclass
class Regression:
    """The estimators of all the labels, as one step after a preprocessor."""

    label_names: list[str]
    estimators: list[LabelEstimator]
    preprocessor: Preprocessor

    def merge_columns(self, per_estimator: list[Array]) -> Array:
        """Join one array of label columns from each estimator, in the order of `label_names`."""
        order = [name for estimator in self.estimators for name in estimator.labels]
        return np.hstack(per_estimator)[:, [order.index(name) for name in self.label_names]]

    def predict(self, spectra: PreprocessedSpectra) -> RawEstimates:
        """Apply each estimator, and propagate the pixel noise through its mean squared weights."""
        regressed = [each.predict(spectra.batch, spectra.noise) for each in self.estimators]
        return RawEstimates(
            regressed=self.merge_columns(regressed),
            noise_variance=spectra.bin_variance @ self._sensitivity,
            imputation_weight=self._compute_imputation_weight(spectra),
            fit=spectra.summary,
        )

    @cached_property
    def _sensitivity(self) -> Array:
        """The squared weight of each bin in each label, shape (n_bins, n_labels)."""
        grid = self.preprocessor.spectrum_model.grid
        bin_pixels = self.preprocessor.settings.bin_pixels
        return self.merge_columns(
            [estimator.compute_sensitivity(grid, bin_pixels).T for estimator in self.estimators]
        )

    def _compute_imputation_weight(self, spectra: PreprocessedSpectra) -> Array:
        """Ramp down with the least observed fraction: of all bins, or of any label's weight."""
        settings, usable = self.preprocessor.settings, spectra.fit.model.usable_mask
        observed = compute_bin_means(spectra.observed_weight, settings.bin_pixels)
        available = compute_bin_means(usable.astype(np.float32)[None], settings.bin_pixels)
        # A small gap matters if the regression's weight lies there.
        weights = np.column_stack([np.ones(len(self._sensitivity)), self._sensitivity + 1e-300])
        fraction = (observed @ weights / (available @ weights)).min(axis=1)
        ramp_width = settings.native_fraction - settings.imputed_fraction
        return np.clip((settings.native_fraction - fraction) / ramp_width, 0, 1)
