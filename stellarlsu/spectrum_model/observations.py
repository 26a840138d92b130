"""Observed spectra in a standard form, and their resampling onto the model's grid."""

from dataclasses import dataclass, replace
from typing import Final, NamedTuple, Self

import numpy as np

from stellarlsu.core.batch import Batch
from stellarlsu.core.conventions import compute_doppler_factor
from stellarlsu.numerics import Array
from stellarlsu.numerics.air import air_to_vacuum
from stellarlsu.numerics.noise import estimate_sigma
from stellarlsu.numerics.resample import rebin
from stellarlsu.spectrum_model.layout import GridLayout
from stellarlsu.spectrum_model.lsf import convolve_lsf
from stellarlsu.spectrum_model.settings import FitSettings, ResamplingSettings

AIR_VELOCITY_KMS: Final = -83.4
"""The apparent velocity of optical air wavelengths that are taken for vacuum ones."""


class GridSpectra(NamedTuple):
    """Spectra on the padded grid, (n_spectra, n_pixels), in single precision."""

    flux: Array
    sigma: Array
    mask: Array


@dataclass(frozen=True)
class Observations:
    """Spectra in vacuum and single precision, each with a standard deviation.

    Attributes
    ----------
    batch : Batch
        The spectra.
    flux_scale : ndarray, (n_spectra,)
        The divisor that brought each flux within the range of single precision.
    has_supplied_noise : bool
        False if the standard deviations were estimated from the flux.
    supplied_velocity : ndarray, (n_spectra,)
        The velocity that remains to be removed, in km/s, or NaN if it is unknown.
    """

    batch: Batch
    flux_scale: Array
    has_supplied_noise: bool
    supplied_velocity: Array

    @classmethod
    def from_batch(cls, batch: Batch, settings: FitSettings, fits_velocity: bool = True) -> Self:
        """Convert a batch. An unknown medium counts as vacuum, as any does without velocities."""
        flux, sigma, scale = batch.flux, batch.sigma, np.ones(len(batch))
        magnitude = abs(np.where(batch.mask[:, ::16], 0, flux[:, ::16])).mean(axis=1, dtype=float)
        if flux.dtype != np.float32 or ((magnitude > 1e8) | (magnitude < 1e-8)).any():
            scale = np.where(magnitude > 0, magnitude, 1)
            with np.errstate(over="ignore", invalid="ignore"):
                flux = np.clip(flux / scale[:, None], -1e30, 1e30).astype(np.float32)
                sigma = None if sigma is None else (sigma / scale[:, None]).astype(np.float32)
        grid = air_to_vacuum(batch.grid) if fits_velocity and batch.medium == "air" else batch.grid
        velocity = np.where(
            np.isnan(compute_doppler_factor(batch.velocity)), np.nan, batch.velocity
        )
        return cls(
            add_noise_estimate(batch.replace(grid=grid, flux=flux, sigma=sigma), settings),
            scale,
            sigma is not None,
            velocity if fits_velocity and not batch.shifted else np.zeros(len(batch)),
        )

    def mask_spikes(self, rows: Array, settings: ResamplingSettings) -> Self:
        """Mask single pixels of some rows that stand far out from two level ones on each side.

        Resampling would widen them until they pass for lines. A real line lowers its neighbors.
        """
        batch = self.batch
        if not len(rows) or batch.flux.shape[1] < 5:
            return self
        assert batch.sigma is not None
        flux, mask = np.where(batch.mask[rows], np.nan, batch.flux[rows]), batch.mask.copy()
        level = (flux[:, 1:-3] + flux[:, 3:-1]) / 2
        height, min_height = flux[:, 2:-2] - level, settings.spike_height * abs(level)
        slope = np.maximum(abs(flux[:, 1:-3] - flux[:, :-4]), abs(flux[:, 3:-1] - flux[:, 4:]))
        scatter = np.maximum(slope, batch.sigma[rows, 2:-2])
        is_large = (height > min_height) | (height < -2 * min_height)
        mask[rows, 2:-2] |= is_large & (abs(height) > settings.spike_significance * scatter)
        return replace(self, batch=batch.replace(mask=mask))

    def resample(
        self,
        layout: GridLayout,
        rows: Array,
        velocity: Array,
        smoothing: Array,
        settings: FitSettings,
    ) -> GridSpectra:
        """Shift some rows to rest, smooth them, and rebin them onto the padded grid.

        ``velocity`` is in km/s. ``smoothing``, (n_rows, n_blocks), is a variance in pixels².
        """
        stretch = self.batch.stretch[rows] / compute_doppler_factor(velocity)
        is_smoothed = (smoothing > 0).any(axis=1)
        if is_smoothed.any():
            shape, is_plain = (len(rows), len(layout.wavelength)), ~is_smoothed
            spectra = GridSpectra(
                *(np.empty(shape, dtype) for dtype in (np.float32, np.float32, bool))
            )
            plain = self._rebin(rows[is_plain], stretch[is_plain], layout.edges)
            smoothed = self._smooth(
                layout, rows[is_smoothed], stretch[is_smoothed], smoothing[is_smoothed], settings
            )
            for target, plain_rows, smoothed_rows in zip(spectra, plain, smoothed, strict=True):
                target[is_plain], target[is_smoothed] = plain_rows, smoothed_rows
        else:
            spectra = self._rebin(rows, stretch, layout.edges)
        spectra.mask[:, layout.pixel_count :] = True
        return spectra

    def _rebin(self, rows: Array, stretch: Array, edges: Array) -> GridSpectra:
        batch = self.batch
        flux, sigma, mask = rebin(
            batch.grid, stretch, batch.flux, batch.sigma, batch.mask, edges, True, rows
        )
        assert sigma is not None
        return GridSpectra(flux, sigma, mask)

    def _smooth(
        self,
        layout: GridLayout,
        rows: Array,
        stretch: Array,
        variance: Array,
        settings: FitSettings,
    ) -> GridSpectra:
        factor = settings.resampling.oversampling

        def sum_subpixels(values: Array) -> Array:
            return sum((values[:, k::factor] for k in range(1, factor)), values[:, ::factor])

        positions = np.arange(factor * len(layout.wavelength) + 1) / factor
        fine = self._rebin(
            rows, stretch, np.interp(positions, np.arange(len(layout.edges)), layout.edges)
        )
        flux = convolve_lsf(fine.flux, variance * factor**2, 0.0, settings.prior.lsf_truncation)
        good_count = sum_subpixels((~fine.mask).astype(np.float32))
        noise_variance = sum_subpixels(np.where(fine.mask, 0, np.minimum(fine.sigma, 1e15)) ** 2)
        return GridSpectra(
            sum_subpixels(flux) / factor,
            np.sqrt(noise_variance) / np.maximum(good_count, 1),
            good_count < factor / 2,
        )


def add_noise_estimate(batch: Batch, settings: FitSettings) -> Batch:
    """Estimate the standard deviations from the flux, if the batch has none."""
    if batch.sigma is not None:
        return batch
    return batch.replace(sigma=estimate_sigma(batch.flux, batch.mask, settings.noise_estimator))
