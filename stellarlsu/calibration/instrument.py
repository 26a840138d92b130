"""An instrument's LSF, wavelength errors and systematic residuals, from its stars' fits."""

from typing import NamedTuple, Self

import numpy as np
lazy from scipy.ndimage import uniform_filter1d

from stellarlsu.numerics import Array
from stellarlsu.spectrum_model.model import InstrumentCorrection, SpectrumModel
from stellarlsu.spectrum_model.parameters import LSF, SHIFT
from stellarlsu.spectrum_model.result import FitResult

# A residual in fewer spectra is stellar, not instrumental, and must not enter the model file.
_MIN_SPECTRUM_COUNT = 5
# A systematic residual exceeds the scatter between stars by this factor, over a line's width.
_MIN_CONTRAST, _FEATURE_PIXELS = 1.5, 5


class InstrumentResiduals(NamedTuple):
    """How each segment departs from the spectrum model; NaN where it has no pixels."""

    mean_lsf_variance: Array
    lsf_variance: Array
    """By block, less the constant term, which every fit finds for itself."""
    shift: Array
    """By block, less the star's velocity."""
    residual: Array
    weight: Array
    """That of each block in the fit."""

    @classmethod
    def from_fit(cls, fit: FitResult, star_mask: Array) -> Self:
        """Measure the segments of the marked stars."""
        rows = np.flatnonzero(star_mask[fit.segments.star])
        is_observed, nuisance = fit.blocks.inlier_fraction[rows] > 0, fit.parameters.nuisance[rows]
        return cls(
            fit.profiles.lsf_variance[rows].mean(axis=1),
            np.where(is_observed, fit.added_lsf_variance[rows] - nuisance[:, LSF, None], np.nan),
            np.where(is_observed, fit.profiles.shift[rows] - nuisance[:, SHIFT, None], np.nan),
            # Outliers count: a residual that every star has is one until it is calibrated.
            np.where(
                fit.data.mask[rows],
                np.nan,
                fit.pixels.residual[rows] + fit.model.correction.residual,
            ),
            fit.blocks.weight[rows],
        )


def fit_instrument(model: SpectrumModel, residuals: InstrumentResiduals) -> InstrumentCorrection:
    """Estimate what the calibration spectra have in common."""
    # The better half have equal weight, so that no one star shapes the result.
    weight = residuals.weight.sum(axis=1) / np.maximum(
        np.count_nonzero(residuals.weight, axis=1), 1
    )
    weight = np.minimum(weight / np.median(weight), 1)
    lsf_variance, shift = (
        _average_robustly(values, weight)[0] for values in (residuals.lsf_variance, residuals.shift)
    )
    mean, variance = _average_robustly(residuals.residual, weight)
    # A residual that varies from star to star is stellar. Subtracting its mean would hide
    # from the fit where the model is poor, and cost accuracy.
    squared_mean, variance = uniform_filter1d([mean**2, variance], _FEATURE_PIXELS)
    residual = mean * np.clip(1 - _MIN_CONTRAST**2 * variance / (squared_mean + 1e-30), 0, 1)
    residual = _project_out_model(model, residuals, residual, valid_mask=mean != 0)
    return InstrumentCorrection(lsf_variance, shift, residual.astype(np.float32))


def _project_out_model(
    model: SpectrumModel, residuals: InstrumentResiduals, residual: Array, valid_mask: Array
) -> Array:
    """Remove from a residual all that the components, continuum, LSF or veiling could mimic.

    That part would move every star's labels, however unlike these stars it is. It is left to the
    correction of the labels, which applies only near them.
    """
    layout = model.layout
    spectra = layout.pad(np.vstack([model.mean, model.basis]))
    broadened = model.convolve_lsf(
        spectra, max(float(np.median(residuals.mean_lsf_variance)), 0), 0.0
    )
    pixel_count = broadened.shape[1]
    term_count = 3 + round(pixel_count * layout.pixel_kms / model.settings.prior.knot_spacing_kms)
    cosines = np.cos(np.outer(np.linspace(0, np.pi, pixel_count), np.arange(term_count)))
    design = np.column_stack([broadened.T, cosines, np.gradient(np.gradient(broadened[0]))])
    design[~valid_mask] = 0
    weighted = design.T * residuals.weight.mean(axis=0).repeat(layout.block_pixels)
    normal = weighted @ design
    normal += np.diag(1e-4 * np.diag(normal) + 1e-6 * np.diag(normal).mean() + 1e-30)
    return residual - design @ np.linalg.solve(normal, weighted @ residual)


def _average_robustly(values: Array, weight: Array) -> tuple[Array, Array]:
    """Return the winsorized means of columns, shrunk by their errors, and the variances."""
    is_valid = np.isfinite(values)
    values = np.where(is_valid.sum(axis=0) >= _MIN_SPECTRUM_COUNT, values, 0)
    median = np.nanmedian(values, axis=0)
    radius = 4 * np.nanmedian(abs(values - median), axis=0)
    values = np.nan_to_num(np.clip(values, median - radius, median + radius))
    weights = is_valid * weight[:, None]
    weights /= weights.sum(axis=0) + 1e-30
    mean = (weights * values).sum(axis=0)
    squares = (values - mean) ** 2
    mean_variance = (weights**2 * squares).sum(axis=0)
    return mean**3 / (mean**2 + mean_variance + 1e-30), (weights * squares).sum(axis=0)
