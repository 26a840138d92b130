"""The result of fitting the spectrum model to the stars of a batch."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from stellarlsu.numerics import Array
from stellarlsu.spectrum_model.convergence import Convergence
from stellarlsu.spectrum_model.likelihood import BlockFit, PixelFit
from stellarlsu.spectrum_model.model import SpectrumModel
from stellarlsu.spectrum_model.parameters import (
    LSF,
    VEILING,
    BlockProfiles,
    Parameters,
    SegmentData,
)
from stellarlsu.spectrum_model.posterior import LocalPrior, Posterior
from stellarlsu.spectrum_model.secondary import SecondaryLight
from stellarlsu.spectrum_model.segments import ResampledSegments


@dataclass(frozen=True)
class FitResult:
    """The solution, with its residuals and its noise model.

    Attributes
    ----------
    model : SpectrumModel
        The model that was fitted.
    segments, data
        The resampled spectra, and the constants of their likelihood.
    parameters, profiles, prior, posterior
        The solution, and the prior and the curvature there.
    rest_flux : ndarray, (n_stars, n_pixels)
        mean + scores @ basis, on the padded grid.
    secondary : SecondaryLight
        Any second source, which is not part of ``rest_flux``.
    flux_gradient : ndarray, (n_segments, n_pixels)
        −½ ∂J in the rest-frame spectrum.
    pixels, blocks
        The fit to each segment. Both are 0 outside its range.
    convergence : Convergence
        How the iteration ended.
    mode_variance : ndarray, (n_stars, n_labels)
        The variance of each label that a secondary mode of the posterior adds, and the
        uncertainty about a second source.
    significance : ndarray, (n_stars,)
        That of the best template in the cross-correlation, in σ.
    """

    model: SpectrumModel
    segments: ResampledSegments
    data: SegmentData
    parameters: Parameters
    profiles: BlockProfiles
    prior: LocalPrior
    posterior: Posterior
    rest_flux: Array
    secondary: SecondaryLight
    flux_gradient: Array
    pixels: PixelFit
    blocks: BlockFit
    convergence: Convergence
    mode_variance: Array
    significance: Array

    @property
    def converged(self) -> Array:
        """Whether each star met the stopping rule."""
        return self.convergence.converged

    @property
    def labels(self) -> Array:
        """The most probable labels, (n_stars, n_labels)."""
        return self.parameters.labels

    @property
    def scores(self) -> Array:
        """The most probable scores, (n_stars, n_components)."""
        return self.parameters.scores[:, : len(self.model.basis)]

    @property
    def total_flux(self) -> Array:
        """``rest_flux`` with the light of any second source."""
        if not self.secondary.is_present.any():
            return self.rest_flux
        return self.rest_flux + self.secondary.flux

    @property
    def veiling(self) -> Array:
        """The fraction of each segment's continuum that is not the star's light."""
        return self.parameters.nuisance[:, VEILING]

    @property
    def line_width(self) -> Array:
        """About the σ of each segment's lines, in pixels: √(1 + added LSF variance)."""
        return np.sqrt(1 + np.maximum(self.parameters.nuisance[:, LSF], 0))

    @property
    def added_lsf_variance(self) -> Array:
        """The LSF variance less the training spectrograph's, (n_segments, n_blocks), in pixels²."""
        return self.profiles.lsf_variance - self.data.smoothing

    @property
    def has_lines(self) -> Array:
        """Whether each star has lines enough to give a velocity."""
        return self.significance > self.model.settings.search.min_significance

    @cached_property
    def covariance(self) -> Array:
        """The formal covariance of the labels, which is the training set's for pure noise."""
        std = self.model.emulator.warp.std
        eigenvalues, eigenvectors = np.linalg.eigh(self.posterior.information * np.outer(std, std))
        axes = eigenvectors * std[:, None]
        return (axes / (1 + np.maximum(eigenvalues, 0))[:, None]) @ axes.mT

    def compute_continuum(self, rows: Array) -> Array:
        """Return some segments' continua on the padded grid, constant beyond their good pixels."""
        pixels = np.arange(self.rest_flux.shape[1])
        pixels = pixels.clip(
            self.data.first_pixel[rows, None], self.data.stop_pixel[rows, None] - 1
        )
        return 1 / self.pixels.inverse_continuum[rows[:, None], pixels]

    def compute_pixel_weights(self, row: int, pixels: Array) -> Array:
        """Return W u of `likelihood` at some pixels of one segment."""
        blocks, block = self.blocks, pixels // self.model.block_pixels
        model_variance = blocks.model_variance[row, block]
        sigma = self.data.sigma[row, pixels] * self.pixels.inverse_continuum[row, pixels]
        variance = (
            sigma.astype(float) ** 2 + model_variance * self.model.padded_variance_profile[pixels]
        )
        ratio = np.minimum((blocks.noise_variance[row, block] + model_variance) / variance, 1)
        return blocks.weight[row, block] * ratio * self.pixels.inlier_weight[row, pixels]

    def average_over_lines(self, values: Array) -> Array:
        """Average each segment's values over its blocks, weighted by the strength of its lines."""
        weight = self.blocks.shift_information + 1e-12
        return (weight * values).sum(axis=1) / weight.sum(axis=1)
