"""The correction that one calibration applies to estimates and their covariance."""

from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from stellarlsu.numerics import Array
from stellarlsu.numerics.clustering import compute_squared_distances
from stellarlsu.pipeline.raw_estimates import RawEstimates
from stellarlsu.pipeline.settings import CorrectionSettings
from stellarlsu.pipeline.variance import ScaleErrors, VarianceModel, Variances, stack_terms
from stellarlsu.spectrum_model.model import SpectrumModel


class Covariates(NamedTuple):
    """What a correction depends on beside the labels. The last axis of each array has columns.

    Attributes
    ----------
    disagreement : ndarray, (..., n_labels)
        The fit's estimates minus the regression's.
    log_snr : ndarray, (..., 1)
        The natural logarithm of the S/N, or 0 below an S/N of 1.
    scores : ndarray, (..., n_scores)
        The coefficients of the spectrum model's leading components.
    """

    disagreement: Array
    log_snr: Array
    scores: Array

    @classmethod
    def from_raw_estimates(cls, raw: RawEstimates) -> Self:
        """Collect the covariates of some stars, with all their scores."""
        return cls(raw.disagreement, np.log(np.maximum(raw.fit.snr, 1))[:, None], raw.fit.scores)

    def truncate_scores(self, score_count: int) -> Self:
        """Keep only the leading scores."""
        return self._replace(scores=self.scores[..., :score_count])


class CorrectedVarianceTerms[T](NamedTuple):
    """One value or array for each term of the variance among the calibration stars.

    Attributes
    ----------
    noise
        For the fraction 1 - (S/N / reference S/N)², if positive, of the uncorrected statistical
        variance: the most that can be noise that the calibration stars did not have.
    scatter
        For the rest of that variance.
    constant
        For 1.
    systematic
        For the uncorrected systematic variance.
    distance
        For the squared distance from the calibration stars.
    """

    noise: T
    scatter: T
    constant: T
    systematic: T
    distance: T


@dataclass(frozen=True)
class CorrectionBasis:
    """The region of the calibration stars, and the functions that a correction is a sum of.

    Attributes
    ----------
    center, length_scales : ndarray, (n_labels,)
        The median and the scale of the stars' uncorrected estimates.
    anchors : ndarray, (n_anchors, n_labels)
        Standardized estimates that cover the stars, each the farthest from those before it.
    kernel_count : int
        How many of the first anchors are the centers of Matérn 3/2 kernels.
    covariate_mean, covariate_scale : Covariates
        What standardizes each covariate.
    """

    center: Array
    length_scales: Array
    anchors: Array
    kernel_count: int
    covariate_mean: Covariates
    covariate_scale: Covariates
    settings: CorrectionSettings = field(default_factory=CorrectionSettings)

    def standardize(self, estimates: Array) -> Array:
        """Return (estimates - center) / length_scales."""
        return (estimates - self.center) / self.length_scales

    def compute_distance(self, estimates: Array) -> Array:
        """Return the distance from the second nearest anchor, since one may be an outlier."""
        squared = compute_squared_distances(self.standardize(estimates), self.anchors)
        return np.sqrt(np.partition(squared, 1, axis=1)[:, 1])

    def compute_taper(self, distance: Array) -> Array:
        """Return the smoothstep t²(3 - 2t), from 1 among the calibration stars to 0 far away."""
        start, end = self.settings.taper_start, self.settings.taper_end
        fraction = np.clip((end - distance) / (end - start), 0, 1)
        return fraction**2 * (3 - 2 * fraction)

    def evaluate_kernels(self, standardized: Array) -> Array:
        """Return (1 + √3 r) exp(-√3 r) about each center, shape (n_stars, kernel_count)."""
        centers = self.anchors[: self.kernel_count]
        scaled_distance = np.sqrt(3 * compute_squared_distances(standardized, centers))
        return (1 + scaled_distance) * np.exp(-scaled_distance)

    def build_label_design(self, estimates: Array) -> Array:
        """Return the columns of a constant, the labels and the kernels."""
        standardized = self.standardize(estimates)
        constant = np.ones(len(standardized))
        return np.column_stack([constant, standardized, self.evaluate_kernels(standardized)])

    def build_design(self, estimates: Array, covariates: Covariates) -> Array:
        """Return the columns of `build_label_design`, then those of the covariates."""
        columns = np.hstack(covariates.truncate_scores(len(self.covariate_mean.scores)))
        columns = (columns - np.hstack(self.covariate_mean)) / np.hstack(self.covariate_scale)
        limit = self.settings.max_covariate
        clipped = np.clip(np.nan_to_num(columns), -limit, limit)
        return np.hstack([self.build_label_design(estimates), clipped])

    def compute_shift(self, estimates: Array, covariates: Covariates, weights: Array) -> Array:
        """Return taper × (design @ weights), shape (n_stars, n_labels)."""
        taper = self.compute_taper(self.compute_distance(estimates))
        return taper[:, None] * (self.build_design(estimates, covariates) @ weights)


@dataclass(frozen=True)
class Correction:
    """Moves estimates to the calibration stars' scale, and gives them those stars' errors.

    Attributes
    ----------
    basis : CorrectionBasis
        The functions, and where they apply.
    weights : ndarray, (n_functions, n_labels)
        The coefficient of each function in each label's shift.
    variances : list of VarianceModel of CorrectedVarianceTerms
        For each label, the variance among the calibration stars.
    reference_snr : float
        The S/N of the faintest calibration stars.
    scale_errors : ScaleErrors
        The systematic error of the calibration stars' labels, and that of their mean offset.
    missing_variance : ndarray, (n_labels,)
        What the uncorrected variance was found to lack. It is added where the correction tapers.
    correlation : ndarray, (n_labels, n_labels)
        Of the calibration stars' residuals.
    correlation_weight : float
        Its weight in the correlations of a star among them.
    """

    basis: CorrectionBasis
    weights: Array
    variances: list[VarianceModel[CorrectedVarianceTerms[Array]]]
    reference_snr: float
    scale_errors: ScaleErrors
    missing_variance: Array
    correlation: Array
    correlation_weight: float

    def compute_shift(self, estimates: Array, covariates: Covariates) -> Array:
        """Return what to add to uncorrected estimates, shape (n_stars, n_labels)."""
        return self.basis.compute_shift(estimates, covariates, self.weights)

    def invert_shift(self, corrected: Array, model: SpectrumModel) -> Array:
        """Solve x + shift(x) = corrected for typical stars, by relaxed fixed-point iteration."""
        mean, settings, estimates = self.basis.covariate_mean, self.basis.settings, corrected.copy()
        disagreement = np.tile(mean.disagreement, (len(corrected), 1))
        log_snr = np.tile(mean.log_snr, (len(corrected), 1))
        for _ in range(settings.inversion_steps):
            covariates = Covariates(disagreement, log_snr, model.emulator.predict_scores(estimates))
            residual = corrected - estimates - self.compute_shift(estimates, covariates)
            estimates += settings.inversion_step_size * residual
        return estimates

    def correct_errors(
        self, estimates: Array, snr: Array, variances: Variances, correlation: Array
    ) -> tuple[Variances, Array]:
        """Turn the variances and correlations of uncorrected estimates into corrected ones.

        With t the taper, each part of the variance is t × calibrated + (1 - t) × uncorrected, and
        the systematic part gains (1 - t)² missing_variance. The calibrated statistical part is
        noise + scatter + constant; the systematic part is the other terms plus the scale error².
        """
        distance = self.basis.compute_distance(estimates)
        taper = self.basis.compute_taper(distance)[:, None]
        standardized = self.basis.standardize(estimates)
        terms = compute_corrected_variance_terms(variances, distance, snr / self.reference_snr)
        label_terms = zip(self.variances, terms, strict=True)
        parts = CorrectedVarianceTerms(
            *np.array([model.compute_contributions(standardized, x) for model, x in label_terms]).T
        )
        scale_variance = self.scale_errors.compute_variance(standardized)
        corrected = Variances(
            statistical=taper * (parts.noise + parts.scatter + parts.constant)
            + (1 - taper) * variances.statistical,
            systematic=taper * (parts.systematic + parts.distance + scale_variance)
            + (1 - taper) * (variances.systematic + (1 - taper) * self.missing_variance),
        )
        weight = self.correlation_weight * taper[..., None]
        return corrected, (1 - weight) * correlation + weight * self.correlation


def compute_corrected_variance_terms(
    variances: Variances, distance: Array, relative_snr: Array
) -> Array:
    """Return the values of `CorrectedVarianceTerms`, shape (n_labels, n_stars, n_terms)."""
    scatter = np.fmin(relative_snr**2, 1)[:, None] * variances.statistical
    terms = CorrectedVarianceTerms(
        noise=variances.statistical - scatter,
        scatter=scatter,
        constant=np.ones(1),
        systematic=variances.systematic,
        distance=distance[:, None] ** 2,
    )
    return stack_terms(terms)
