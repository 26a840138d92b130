"""The spectrum model: everything that training learns about spectra, and a model file saves."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from stellarlsu.core.conventions import C_KMS
from stellarlsu.numerics import Array
from stellarlsu.numerics.blur import FWHM_PER_SIGMA
from stellarlsu.numerics.clustering import compute_squared_distances, fit_k_means
from stellarlsu.spectrum_model.emulator import ScoreEmulator
from stellarlsu.spectrum_model.layout import GridLayout
from stellarlsu.spectrum_model.lsf import convolve_lsf
from stellarlsu.spectrum_model.settings import FitSettings
from stellarlsu.spectrum_model.tables import ComponentTables, PriorTables, pad_components
from stellarlsu.spectrum_model.templates import Templates


@dataclass
class InstrumentCorrection:
    """The systematic differences of a calibrated spectrograph from the training one.

    Attributes
    ----------
    lsf_variance, shift : ndarray, (n_blocks,)
        The variance that it adds to the LSF, in pixels², and its wavelength error, in pixels.
    residual : ndarray, (n_padded_pixels,)
        What it adds to a normalized spectrum.
    """

    lsf_variance: Array
    shift: Array
    residual: Array


@dataclass
class Throughput:
    """How ln(supplied variance / continuum²) varies over the blocks of a spectrograph's spectra.

    Attributes
    ----------
    mean, scatter : ndarray, (n_blocks,)
        Its mean, which is NaN in a block that is often missing, and its σ about the components.
    basis : ndarray, (n_components, n_blocks)
        The components, for coefficients of unit variance.
    min_block_count : int
        A spectrum with fewer blocks cannot be identified by them.
    max_distance : float
        The mean squared residual, in σ², that few of the spectrograph's spectra exceed.
    """

    mean: Array
    basis: Array
    scatter: Array
    min_block_count: int
    max_distance: float


@dataclass
class InstrumentLimits:
    """The limits within which a pixel counts as the training spectrograph's, and is retained.

    Attributes
    ----------
    variance_ratio : ndarray, (n_blocks,)
        The variance of the residuals, noise included, over the model variance.
    noise_scale : float
        The variance of the residuals over the supplied variance plus the model variance.
    lsf_variance : float
        The magnitude of the added LSF variance, in pixels².
    pixel_widths : ndarray, (2, 2)
        The minimum and maximum pixel width, in km/s (row 0) and in Å (row 1).
    wavelength_range : ndarray, (2,)
        The wavelengths, in Å, beyond which no training spectrum reaches.
    throughput : Throughput or None
        None if the training spectra have no variances.
    """

    variance_ratio: Array
    noise_scale: float
    lsf_variance: float
    pixel_widths: Array
    wavelength_range: Array
    throughput: Throughput | None


@dataclass
class SpectrumModel:
    """The generative model: flux = continuum × LSF ∗ (mean + scores @ basis) + noise.

    Attributes
    ----------
    grid : ndarray, (n_pixels,)
        The rest wavelengths in vacuum, in Å.
    block_pixels : int
        The number of pixels in a block.
    trained_mask : ndarray of bool, (n_pixels,)
        True for the pixels that training spectra cover.
    mean : ndarray, (n_pixels,)
        The mean normalized spectrum.
    basis : ndarray, (n_components, n_pixels)
        The components.
    emulator : ScoreEmulator
        The distribution of the scores, given the labels.
    model_variance : ndarray, (n_regions, n_blocks)
        The variance, noise aside, that the components leave, as that of independent pixels.
    variance_profile : ndarray, (n_pixels,)
        Each pixel's model variance over its block's. It is high in the cores of strong lines.
    resolving_power : float
        That of the training spectra, on this grid.
    fits_velocity : bool
        Whether spectra are shifted to rest. Otherwise their wavelengths are taken as they are.
    telluric_bands : ndarray, (n_bands, 2)
        The ranges of observed wavelength, in Å, that the fit masks.
    settings : FitSettings
        The constants of the fit.
    is_pooled : bool
        True for a model of several libraries. It has no spectrograph of its own, so no observed
        pixel is retained, and the regression always gets the fitted spectrum.
    instrument_limits : InstrumentLimits or None
        While this is None, during training, every good pixel is retained.
    instrument_correction : InstrumentCorrection or None
        The result of calibration.
    """

    grid: Array
    block_pixels: int
    trained_mask: Array
    mean: Array
    basis: Array
    emulator: ScoreEmulator
    model_variance: Array
    variance_profile: Array
    resolving_power: float
    fits_velocity: bool
    telluric_bands: Array
    settings: FitSettings
    is_pooled: bool = False
    instrument_limits: InstrumentLimits | None = None
    instrument_correction: InstrumentCorrection | None = None

    def __getstate__(self) -> dict[str, Any]:
        # The cached tables are large, and quick to rebuild.
        return {each.name: getattr(self, each.name) for each in fields(self)}

    def without_secondary_search(self) -> SpectrumModel:
        """Return a copy that takes every spectrum for a single star."""
        secondary = self.settings.secondary._replace(prior_odds=0.0)
        return replace(self, settings=replace(self.settings, secondary=secondary))

    def synthesize(self, labels: Array) -> Array:
        """Return the expected normalized flux, (n_stars, n_pixels), for rows of labels."""
        return self.mean + self.emulator.predict_scores(labels) @ self.basis

    def convolve_lsf(self, flux: Array, variance: Array | float, shift: Array | float) -> Array:
        """Broaden and shift padded spectra by ``variance`` pixels² and ``shift`` pixels."""
        return convolve_lsf(flux, variance, shift, self.settings.prior.lsf_truncation)

    @cached_property
    def layout(self) -> GridLayout:
        """The padded grid and its blocks."""
        return GridLayout.from_grid(self.grid, self.block_pixels)

    @property
    def lsf_variance(self) -> float:
        """The variance of the training spectrograph's LSF, in pixels²."""
        return (C_KMS / self.resolving_power / FWHM_PER_SIGMA / self.layout.pixel_kms) ** 2

    @cached_property
    def usable_mask(self) -> Array:
        """True for the trained pixels outside the telluric bands of a star at rest."""
        return self.trained_mask & ~self.layout.find_pixels(self.telluric_bands)[: len(self.grid)]

    @cached_property
    def padded_variance_profile(self) -> Array:
        """The variance profile on the padded grid."""
        return self.layout.pad(self.variance_profile)

    @cached_property
    def correction(self) -> InstrumentCorrection:
        """The instrument correction, which is zero for a model that is not calibrated."""
        zeros = np.zeros(self.layout.block_count)
        return self.instrument_correction or InstrumentCorrection(
            zeros, zeros, np.zeros(len(self.layout.wavelength), np.float32)
        )

    @cached_property
    def components(self) -> ComponentTables:
        """The mean and the components, in the forms that the solver reads."""
        return ComponentTables(self.layout, self.mean, self.basis, self.usable_mask, self.settings)

    @cached_property
    def prior(self) -> PriorTables:
        """The emulator, in the form that the solver reads."""
        return PriorTables.from_emulator(self.emulator, self.settings.solver.coarse_components)

    @cached_property
    def template_scores(self) -> Array:
        """The scores of the starting templates: cluster centers of the candidates' scores."""
        scores = self.emulator.predict_scores(self.emulator.candidates)
        search = self.settings.search
        centers = fit_k_means(
            scores, min(search.template_count, len(scores)), search.template_iterations
        )
        return pad_components(centers).astype(np.float32)

    @cached_property
    def template_labels(self) -> Array:
        """The labels of the candidate that is nearest to each template."""
        scores = pad_components(self.emulator.predict_scores(self.emulator.candidates))
        return self.emulator.candidates[
            compute_squared_distances(self.template_scores, scores).argmin(axis=1)
        ]

    @cached_property
    def templates(self) -> Templates:
        """The starting templates."""
        flux = self.components.synthesize(self.template_scores)
        return Templates(self.layout, flux, self.settings)
