"""The last step from format 1. It runs the model's plugins, so it acts on the decoded pipeline."""

from copy import replace

import numpy as np

from stellarlsu.core.context import RowContext
from stellarlsu.pipeline.fitted import FittedPipeline


def derive_emulator(pipeline: FittedPipeline) -> None:
    """Split format 1's one Gaussian of scores into a linear emulator and its scatter.

    With score variances Λ and the regression's Jacobian J, the standardized labels have covariance
    C = J Λ Jᵀ + 0.1² I, where 0.1 is the regression's own error. The emulator's weights are
    W = C⁻¹ J Λ, and its scatter is Λ - Wᵀ C W. The distribution of the spectra is unchanged.
    """
    preprocessor, scale = pipeline.preprocessor, pipeline.space.scale
    model, emulator = preprocessor.spectrum_model, preprocessor.spectrum_model.emulator
    variances = np.diag(emulator.score_covariances[0]).astype(float)
    steps = np.sqrt(variances)[:, None] * model.basis
    flux = (model.mean + np.vstack([steps, -steps])).astype(np.float32)
    sigma, noise = np.full_like(flux, 0.01), np.full(len(flux), 0.01)
    batch = preprocessor.transform_restored(flux, sigma, np.zeros(len(flux)), {}, RowContext())
    estimates = [estimator.predict(batch, noise) for estimator in pipeline.estimators]
    upper, lower = np.split(pipeline.regression.merge_columns(estimates) / scale, 2)
    jacobian = np.nan_to_num(upper - lower).T / (2 * np.sqrt(variances))
    covariance = jacobian * variances @ jacobian.T + 0.1**2 * np.eye(len(scale))
    weights = np.linalg.solve(covariance, jacobian * variances)
    scatter = np.diag(1.001 * variances) - weights.T @ covariance @ weights
    emulator = replace(
        emulator,
        weights=np.vstack([np.zeros(len(variances)), weights]),
        score_covariances=scatter[None].astype(np.float32),
        label_covariances=(covariance * np.outer(scale, scale))[None],
    )
    preprocessor.spectrum_model = replace(model, emulator=emulator)
