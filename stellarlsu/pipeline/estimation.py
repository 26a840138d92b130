"""The stages of a prediction that use only one model and the spectra."""

from typing import NamedTuple

import numpy as np

from stellarlsu.core.batch import Batch
from stellarlsu.numerics import Array
from stellarlsu.pipeline.covariance import get_variances
from stellarlsu.pipeline.fitted import Estimates, FittedPipeline
from stellarlsu.pipeline.preprocessing import PreprocessedSpectra
from stellarlsu.pipeline.raw_estimates import RawEstimates


class Estimation(NamedTuple):
    """One model's stages for a batch. ``uncalibrated`` has the labels before any calibration."""

    spectra: PreprocessedSpectra
    raw: RawEstimates
    estimates: Estimates
    uncalibrated: Array

    @property
    def errors(self) -> Array:
        """The total errors on the fitted scale, shape (n_stars, n_labels)."""
        return np.sqrt(get_variances(self.estimates.covariance))

    @property
    def valid_mask(self) -> Array:
        """True for each star that has an estimate."""
        is_finite = np.isfinite(self.estimates.values + self.errors).all(axis=1)
        return is_finite & ~self.spectra.failures.mask


def estimate_labels(
    pipeline: FittedPipeline, batch: Batch, exclude: Array, *, tests_alternatives: bool = True
) -> Estimation:
    """Fit, restore, regress and blend observed spectra, without the ranges in ``exclude``."""
    labels = pipeline.labels if tests_alternatives else ()
    spectra = pipeline.preprocessor.apply(batch, exclude, labels)
    raw = pipeline.regression.predict(spectra)
    estimates = pipeline.compute_estimates(spectra, raw)
    uncalibrated = estimates.values
    if pipeline.corrections:
        uncalibrated = pipeline.uncertainty.blend_estimates(raw, pipeline.space)
    return Estimation(spectra, raw, estimates, uncalibrated)
