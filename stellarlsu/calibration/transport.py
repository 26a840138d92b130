"""Copies of the calibration stars at labels that they do not cover.

A regression of the residual on the estimates, or on covariates that follow the labels, gives the
posterior mean for stars that are distributed as the sample is. With errors σ and a sample of
width τ its slope is -σ² / (σ² + τ²), so one cluster would give every star the cluster's label.
The regression is therefore fitted to a wider population: the same stars with the same noise,
displaced in their true labels.
"""

from typing import NamedTuple

import numpy as np

from stellarlsu.calibration.sample import CalibrationSample
from stellarlsu.numerics import Array
from stellarlsu.pipeline.correction import CorrectionBasis
from stellarlsu.pipeline.fitted import FittedPipeline

# In length scales. A sample of this standard deviation measures a label's trend by itself, and the
# pull toward its mean then reduces the error. Chosen on LAMOST training stars.
_SUFFICIENT_WIDTH = 0.4


class DesignChanges(NamedTuple):
    """How displacing each star changes its row of the design, and its residuals.

    Attributes
    ----------
    design : ndarray, (n_displacements, n_spectra, n_functions)
    residuals : ndarray, (n_displacements, n_spectra, n_labels)
        Both are scaled so that their squares sum to the mean over the wider population.
    """

    design: Array
    residuals: Array


def displace_stars(
    pipeline: FittedPipeline,
    sample: CalibrationSample,
    basis: CorrectionBasis,
    bias_weights: Array,
) -> DesignChanges:
    """Move each true label x by ±δ in turn, within the training range.

    The mean residual b(x) is the sum of the label functions with ``bias_weights``. The residual
    changes by Δb = b(x + δ) - b(x), the estimates by δ - Δb, and the scores as the emulator's do.
    """
    space, emulator = pipeline.space, pipeline.preprocessor.spectrum_model.emulator
    labels, estimates, covariates = sample.filled_labels, sample.estimates, sample.covariates
    design, bias = basis.build_design(estimates, covariates), basis.build_label_design(labels)
    score_residuals = covariates.scores - emulator.predict_scores(estimates)
    low, high = np.minimum(space.low, labels), np.maximum(space.high, labels)
    widths = _compute_displacements(labels, estimates, basis.length_scales)
    steps = np.diag(widths)[widths > 0]
    design_changes = np.empty((2 * len(steps), *design.shape))
    residual_changes = np.empty((2 * len(steps), *labels.shape))
    for index, step in enumerate(np.vstack([steps, -steps])):
        moved_labels = np.clip(labels + step, low, high)
        residual_changes[index] = (basis.build_label_design(moved_labels) - bias) @ bias_weights
        moved = estimates + moved_labels - labels - residual_changes[index]
        scores = score_residuals + emulator.predict_scores(moved)
        design_changes[index] = (
            basis.build_design(moved, covariates._replace(scores=scores)) - design
        )
    return DesignChanges(design_changes / np.sqrt(2), residual_changes / np.sqrt(2))


def _compute_displacements(labels: Array, estimates: Array, length_scales: Array) -> Array:
    """Return each δ: a length scale if the sample has no width τ, falling linearly to 0."""
    # Neither the labels' errors nor the estimates' add to their covariance, which is τ².
    variance = np.mean((labels - labels.mean(axis=0)) * (estimates - estimates.mean(axis=0)), 0)
    return np.maximum(length_scales - np.sqrt(np.maximum(variance, 0)) / _SUFFICIENT_WIDTH, 0)
