"""The blend of each star's two estimates, and the covariance of the result."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from stellarlsu.numerics import Array
from stellarlsu.pipeline.covariance import compute_correlation, get_variances
from stellarlsu.pipeline.label_space import LabelSpace
from stellarlsu.pipeline.raw_estimates import RawEstimates
from stellarlsu.pipeline.regions import Regions
from stellarlsu.pipeline.settings import UncertaintySettings
from stellarlsu.pipeline.variance import ScaleErrors, VarianceModel, Variances, stack_terms


class VarianceTerms[T](NamedTuple):
    """One value or array for each term of the variance of held-out training stars.

    Attributes
    ----------
    constant
        For 1.
    pixel_noise
        For the regression's variance from the noise of the observed pixels.
    formal
        For the fit's formal variance.
    disagreement
        For the squared difference between the two estimates.
    unblended
        For the same, to the extent that the recipe gives the fit no weight.
    tension
        For the formal variance times the squared Mahalanobis distance between the two estimates,
        per label: a star whose estimates disagree in one label is uncertain in all.
    imputation
        For the formal variance times the imputation weight.
    veiling
        For the squared veiling times the variance of the training labels.
    isolation
        For the formal variance times a power of the isolation.
    secondary_mode, inconsistency
        For the variance from a secondary mode of the posterior, and from segments or wavelength
        regions that disagree.
    prior
        For the squared formal variance over the variance of the training labels, which is all of
        that variance for an uninformative spectrum.
    """

    constant: T
    pixel_noise: T
    formal: T
    disagreement: T
    unblended: T
    tension: T
    imputation: T
    veiling: T
    isolation: T
    secondary_mode: T
    inconsistency: T
    prior: T


class BlendCoefficients(NamedTuple):
    """The coefficients of the fit's weight in one label's estimate.

    Attributes
    ----------
    imputation, isolation : float
        What a fully imputed spectrum, and a fully isolated star, add to the weight.
    regional : ndarray, (1 + n_regions,)
        A constant, then what each region adds.
    """

    imputation: float
    isolation: float
    regional: Array


class MismatchError(NamedTuple):
    """What a difference from the training spectra adds to the variance, per unit of mismatch.

    Attributes
    ----------
    error : ndarray, (n_labels,)
        A constant error, on the fitted scale.
    variance_factor : ndarray, (n_labels,)
        A multiple of the star's variance without the mismatch.
    """

    error: Array
    variance_factor: Array


@dataclass(frozen=True)
class LabelUncertainty:
    """One label's blend of the two estimates, and its variance.

    Attributes
    ----------
    blend : BlendCoefficients
        Of the fit's weight in the estimate, in the regions of ``variance``.
    variance : VarianceModel of VarianceTerms
        That of held-out training stars.
    """

    blend: BlendCoefficients
    variance: VarianceModel[VarianceTerms[Array]]


@dataclass
class Uncertainty:
    """Turns raw estimates into blended ones, with their covariance.

    It is fitted to held-out training stars, as observed and through random instrumental setups.

    Attributes
    ----------
    labels : list of LabelUncertainty
        One for each label.
    blends_native : bool
        Whether the fit has weight even for a complete spectrum of the training spectrograph.
    regions : Regions
        Those to which the correlations refer.
    correlations : ndarray, (n_regions, n_labels, n_labels)
        Of the residuals.
    formal_weight : float
        The weight of the fit's formal correlations in a star's.
    scale_errors : ScaleErrors
        The systematic error of the training labels.
    instrument : MismatchError
        What an uncalibrated spectrograph adds, beyond all that random setups show.
    held_out_mismatch : float
        The instrument mismatch, times 1 + misfit, that the held-out stars' variance includes.
    synthetic : MismatchError
        What real stars add if the training spectra are models; 0 otherwise.
    max_synthetic_misfit : float
        The misfit that few held-out spectra exceed. At twice this, a spectrum counts as real.
    """

    labels: list[LabelUncertainty]
    blends_native: bool
    regions: Regions
    correlations: Array
    formal_weight: float
    scale_errors: ScaleErrors
    instrument: MismatchError
    held_out_mismatch: float
    synthetic: MismatchError
    max_synthetic_misfit: float
    settings: UncertaintySettings = field(default_factory=UncertaintySettings)

    def blend_estimates(self, raw: RawEstimates, space: LabelSpace) -> Array:
        """Return regressed + weight × (fitted - regressed), shape (n_stars, n_labels)."""
        weights = self.compute_blend_weights(
            space.standardize(raw.fit.labels), raw.imputation_weight, raw.fit.isolation
        )
        return raw.regressed + weights * raw.disagreement

    def compute_blend_weights(
        self, standardized: Array, imputation: Array, isolation: Array
    ) -> Array:
        """Return the fit's weight in each estimate, from 0 to 1; shape (n_stars, n_labels)."""
        weights = [
            self.build_blend_design(label.variance.regions, standardized, imputation, isolation)
            @ np.hstack(label.blend)
            for label in self.labels
        ]
        return (
            np.clip(np.column_stack(weights), 0, 1) * self.compute_blend_gate(imputation)[:, None]
        )

    def build_blend_design(
        self, regions: Regions, standardized: Array, imputation: Array, isolation: Array
    ) -> Array:
        """Return the columns that `BlendCoefficients` multiply, shape (n_stars, 3 + n_regions)."""
        isolated = np.clip(isolation - self.settings.isolation_onset, 0, 1)
        return np.column_stack([imputation, isolated, regions.build_design(standardized)])

    def compute_blend_gate(self, imputation: Array) -> Array:
        """Return the factor on the blend weights: 1, or a ramp without `blends_native`."""
        if self.blends_native:
            return np.ones(len(imputation))
        slope = self.settings.blend_ramp_slope
        return np.clip(slope * imputation - (slope - 1), 0, 1)

    def compute_variance_terms(self, raw: RawEstimates, space: LabelSpace) -> Array:
        """Return the values of `VarianceTerms`, shape (n_labels, n_stars, n_terms)."""
        fit, formal = raw.fit, get_variances(raw.fit.covariance)
        disagreement = np.nan_to_num(raw.disagreement)
        whitened = np.linalg.solve(fit.covariance, disagreement[..., None])[..., 0]
        terms = VarianceTerms(
            constant=np.ones(1),
            pixel_noise=raw.noise_variance,
            formal=formal,
            disagreement=disagreement**2,
            unblended=(1 - self.compute_blend_gate(raw.imputation_weight))[:, None]
            * disagreement**2,
            tension=(disagreement * whitened).mean(axis=1, keepdims=True) * formal,
            imputation=raw.imputation_weight[:, None] * formal,
            veiling=fit.diagnostics.veiling[:, None] ** 2 * space.scale**2,
            isolation=fit.isolation[:, None] ** self.settings.isolation_exponent * formal,
            secondary_mode=fit.secondary_mode_variance,
            inconsistency=fit.consistency.variance,
            prior=formal**2 / space.scale**2,
        )
        return stack_terms(terms)

    def compute_variances(
        self, raw: RawEstimates, estimates: Array, space: LabelSpace
    ) -> Variances:
        """Return the variances of blended estimates.

        With V the sum of `VarianceTerms` times their factors, V' that sum without the first and the
        last three terms, and (e, f) the fields of a `MismatchError`,

            statistical = V + a d f_instrument V',
            systematic = scale error² + a e_instrument² + b (e_synthetic² + f_synthetic V'),

        where a = max(instrument mismatch × (1 + misfit) - held_out_mismatch, 0), d is the
        scatter scale of the scores, and b is 1 + misfit for a real star and 0 for a spectrum like
        the synthetic ones.
        """
        fit, standardized = raw.fit, space.standardize(estimates)
        label_terms = zip(self.labels, self.compute_variance_terms(raw, space), strict=True)
        stacked = np.array(
            [label.variance.compute_contributions(standardized, x) for label, x in label_terms]
        ).T
        parts, variance = VarianceTerms(*stacked), stacked.sum(axis=0)
        # The constant is the labels' own noise, and the others already span the possible labels.
        scatter = (
            variance - parts.constant - parts.secondary_mode - parts.inconsistency - parts.prior
        )
        misfit = np.minimum(fit.diagnostics.misfit, self.settings.max_misfit)[:, None]
        mismatch = fit.instrument_mismatch[:, None]
        instrument_weight = np.maximum(mismatch * (1 + misfit) - self.held_out_mismatch, 0)
        real_weight = np.clip(misfit / self.max_synthetic_misfit - 1, mismatch, 1) * (1 + misfit)
        scatter_scale = np.minimum(fit.diagnostics.distance, self.settings.max_scatter_scale)
        instrument_factor = scatter_scale[:, None] * self.instrument.variance_factor
        return Variances(
            statistical=variance + instrument_weight * instrument_factor * scatter,
            systematic=self.scale_errors.compute_variance(standardized)
            + instrument_weight * self.instrument.error**2
            + real_weight * (self.synthetic.error**2 + self.synthetic.variance_factor * scatter),
        )

    def compute_correlation(self, standardized: Array, formal_covariance: Array) -> Array:
        """Return the mean of the regional and the formal correlations, by `formal_weight`."""
        responsibilities = self.regions.compute_responsibilities(standardized)
        regional = np.tensordot(responsibilities, self.correlations, 1)
        formal = compute_correlation(formal_covariance)
        return (1 - self.formal_weight) * regional + self.formal_weight * formal
