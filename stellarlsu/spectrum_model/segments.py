"""The segments of a batch on the model's grid, each at rest and at the model's resolution."""

import numpy as np

from stellarlsu.core.batch import Batch
from stellarlsu.core.conventions import C_KMS
from stellarlsu.numerics import Array
from stellarlsu.numerics.blur import FWHM_PER_SIGMA
from stellarlsu.numerics.continuum import compute_masked_median
from stellarlsu.spectrum_model.joining import join_short_segments
from stellarlsu.spectrum_model.model import SpectrumModel
from stellarlsu.spectrum_model.nebula import list_nebular_ranges
from stellarlsu.spectrum_model.observations import GridSpectra, Observations


class ResampledSegments:
    """The rows of a batch on the model's grid. A star is one row, or several consecutive ones.

    Attributes
    ----------
    observations : Observations
        The rows on their own pixels.
    spectra : GridSpectra
        The rows at rest for ``velocity``, smoothed by ``smoothing``.
    exclude : ndarray, (n_ranges, 2)
        The rest wavelengths that are masked, in Å.
    velocity : ndarray, (n_segments,)
        In km/s.
    smoothing : ndarray, (n_segments, n_blocks)
        The variance of the Gaussian that each block was smoothed with, in pixels².
    min_smoothing : ndarray, (n_segments,)
        The variance that hides the steps of coarse pixels.
    pixel_width : ndarray, (n_segments,)
        The width of a row's own pixels, in pixels of the grid.
    is_sharp : ndarray of bool, (n_segments,)
        True if its resolving power, its pixels or its fit show it to be sharper than the model.
    is_order : ndarray of bool, (n_segments,)
        True for an echelle order.
    is_refined : ndarray of bool, (n_segments,)
        True once `refine_segments` has chosen its knots and its mask.
    nebular_velocity : ndarray, (n_segments,)
        That of a nebula whose lines are masked, in km/s, or NaN.
    flattening : ndarray, (n_segments,)
        The fraction of the broad features that normalization removed: see `knot_selection`.
    input_shape : tuple of int
        The shape of the batch's flux.
    segment_of_row : ndarray of int, (n_rows,)
        The segment that holds each row of the batch. Only short, adjacent rows share one.
    star : ndarray of int, (n_segments,)
        The index of each row's star.
    star_starts : ndarray of int, (n_stars,)
        The index of each star's first row.
    """

    def __init__(self, model: SpectrumModel, batch: Batch, exclude: Array) -> None:
        self._model, self.exclude = model, exclude
        layout, settings = model.layout, model.settings.resampling
        self.input_shape = batch.flux.shape
        batch, self.segment_of_row = join_short_segments(batch, settings.min_segment_length_kms)
        self.star_starts = batch.star_starts()
        segment_counts = np.diff(self.star_starts, append=len(batch))
        self.star = np.repeat(np.arange(len(segment_counts)), segment_counts)
        self.pixel_width = width = batch.sampling() * C_KMS / layout.pixel_kms
        self.is_order = segment_counts[self.star] > 1
        if self.is_order.any():
            length_kms = np.count_nonzero(~batch.mask, axis=1) * width * layout.pixel_kms
            self.is_order &= length_kms < settings.max_order_length_kms
        self.observations = Observations.from_batch(
            batch, model.settings, model.fits_velocity
        ).mask_spikes(np.flatnonzero(width > settings.wide_pixel_width), settings)
        self.is_refined = np.zeros(len(batch), bool)
        self.nebular_velocity = np.full(len(batch), np.nan)
        self.flattening = np.zeros(len(batch))
        self.velocity = np.nan_to_num(self.observations.supplied_velocity)
        is_coarse = width > settings.coarse_pixel_width
        self.min_smoothing = (settings.coarse_pixel_smoothing * width) ** 2 * is_coarse
        variance = (C_KMS / batch.resolving_power / FWHM_PER_SIGMA / layout.pixel_kms) ** 2
        variance = np.where(
            np.isnan(variance) & (width < settings.fine_pixel_width), width**2, variance
        )
        deficit = np.nan_to_num(model.lsf_variance - variance)
        self.is_sharp = deficit > settings.min_smoothing
        smoothing = np.maximum(deficit * self.is_sharp, self.min_smoothing)
        self.smoothing = np.repeat(smoothing[:, None], layout.block_count, axis=1)
        self.spectra = self._resample(np.arange(len(batch)), np.zeros(len(batch)))

    def __len__(self) -> int:
        return len(self.star)

    def expand_stars(self, values: Array) -> Array:
        """Repeat each star's values for each of its segments."""
        return values if len(values) == len(self) else values[self.star]

    def reduce_segments(self, values: Array, operation: np.ufunc = np.add) -> Array:
        """Sum, or otherwise combine, the values of each star's segments."""
        return (
            values
            if len(values) == len(self.star_starts)
            else operation.reduceat(values, self.star_starts)
        )

    def resample(self, rows: Array, lsf_variance: Array) -> None:
        """Update some rows of ``spectra`` after a change of their velocity or smoothing.

        ``lsf_variance``, in pixels² for each of the rows, widens the telluric bands.
        """
        if len(rows):
            for target, values in zip(
                self.spectra, self._resample(rows, lsf_variance), strict=True
            ):
                target[rows] = values

    def _resample(self, rows: Array, lsf_variance: Array) -> GridSpectra:
        model, layout, velocity = self._model, self._model.layout, self.velocity[rows]
        spectra = self.observations.resample(
            layout, rows, velocity, self.smoothing[rows], model.settings
        )
        mask = spectra.mask
        if (is_order := self.is_order[rows]).any():
            level = model.settings.resampling.order_edge_level
            mask[is_order] = _mask_order_edges(spectra.flux[is_order], mask[is_order], level)
        mask[:, : layout.pixel_count] |= ~model.usable_mask
        margin = 2 * np.sqrt(np.maximum(lsf_variance, self.min_smoothing[rows]))
        layout.mask_ranges(mask, model.telluric_bands, velocity, margin)
        if (has_nebula := np.isfinite(offset := velocity - self.nebular_velocity[rows])).any():
            nebular_mask, ranges = mask[has_nebula], list_nebular_ranges(model)
            layout.mask_ranges(nebular_mask, ranges, offset[has_nebula], margin[has_nebula])
            mask[has_nebula] = nebular_mask
        if len(self.exclude):
            # A pixel is excluded if any part of it is.
            margin = np.sqrt(self.smoothing[rows].max(axis=1)) + 1 / 2
            layout.mask_ranges(mask, self.exclude, np.zeros(len(rows)), margin)
        return spectra


def _mask_order_edges(flux: Array, mask: Array, min_level: float) -> Array:
    """Mask the ends of orders below ``min_level`` of the median, and two pixels more."""
    is_bright = ~mask & (flux > min_level * compute_masked_median(flux, mask)[:, None])
    first, last = is_bright.argmax(axis=1), mask.shape[1] - 1 - is_bright[:, ::-1].argmax(axis=1)
    pixels = np.arange(mask.shape[1])
    is_outside = (pixels < first[:, None] + 2) | (pixels > last[:, None] - 2)
    return mask | is_outside | ~is_bright.any(axis=1, keepdims=True)
