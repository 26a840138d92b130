"""Cross-correlation of spectra with templates, for a first velocity and line width."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from stellarlsu.core.conventions import C_KMS
from stellarlsu.numerics import Array
from stellarlsu.numerics.compiled import inplace_kernel, subroutine
from stellarlsu.numerics.simd import (
    absolute,
    broadcast,
    load,
    load_scalar,
    maximum,
    minimum,
    store,
    sum_lanes,
    where,
)
from stellarlsu.spectrum_model.layout import BIN_PIXELS, GridLayout
from stellarlsu.spectrum_model.lsf import convolve_lsf
from stellarlsu.spectrum_model.settings import FitSettings, SearchSettings


class LineDepths(NamedTuple):
    """Spectra as d = flux / level − 1, with weights w scaled so that the mean of w d² is 1."""

    weighted_depth: Array
    """(n_spectra, n_pixels): w d"""
    weight: Array
    """(n_spectra, n_pixels): w"""
    level: Array
    """(n_spectra, n_bins): a positive running mean of the flux."""


class Peaks(NamedTuple):
    """The best match of each spectrum."""

    velocity: Array
    """In km/s."""
    template: Array
    significance: Array
    """In σ."""


@subroutine
def _write_level(flux: Array, mask: Array, radius: int, work: Array, level: Array) -> None:
    """Average the medians of three bins over ``radius`` bins. A gap takes the level beside it."""
    means, sums, counts = work[0], work[1], work[2]
    bin_count, good_count, magnitude = len(level), 0, 0.0
    sums[0] = counts[0] = 0
    for index in range(bin_count):
        is_masked = load(mask, index * BIN_PIXELS)
        count = sum_lanes(where(is_masked, 0, 1))
        if count:
            means[good_count] = (
                sum_lanes(where(is_masked, 0, load(flux, index * BIN_PIXELS))) / count
            )
            magnitude, good_count = magnitude + abs(load_scalar(means, good_count)), good_count + 1
        counts[index + 1] = good_count
    for k in range(good_count):
        left, right = (
            load_scalar(means, max(k - 1, 0)),
            load_scalar(means, min(k + 1, good_count - 1)),
        )
        sums[k + 1] = sums[k] + max(min(left, means[k]), min(max(left, means[k]), right))
    min_level = 1e-3 * magnitude / good_count if magnitude > 0 else 1.0
    for index in range(bin_count):
        first = min(int(load_scalar(counts, max(index - radius, 0))), max(good_count - 1, 0))
        stop = min(
            max(int(load_scalar(counts, min(index + radius + 1, bin_count))), first + 1), good_count
        )
        total = load_scalar(sums, stop) - load_scalar(sums, first)
        level[index] = max(total / max(stop - first, 1), min_level)


@inplace_kernel
def _write_depths(
    flux: Array, sigma: Array, mask: Array, radius: int, settings: SearchSettings, work: Array,
    result: LineDepths,
) -> None:  # fmt: skip
    weighted, weights = result.weighted_depth, result.weight
    for row in range(len(flux)):
        _write_level(flux[row], mask[row], radius, work, result.level[row])
        magnitude = count = power = broadcast(0)
        for pixel in range(0, flux.shape[1], BIN_PIXELS):
            inverse, is_masked = (
                1 / load_scalar(result.level, row, pixel // BIN_PIXELS),
                load(mask, row, pixel),
            )
            noise = minimum(load(sigma, row, pixel) * inverse, 1e4)
            depth = where(
                is_masked, 0, minimum(maximum(load(flux, row, pixel) * inverse - 1, -1), 1)
            )
            store(weighted, row, pixel, depth)
            store(
                weights,
                row,
                pixel,
                where(is_masked, 0, 1 / (noise * noise + settings.template_error**2)),
            )
            magnitude += absolute(depth)
            count += where(is_masked, 0, 1)
        limit = settings.depth_clip * sum_lanes(magnitude) / max(sum_lanes(count), 1)
        for pixel in range(0, flux.shape[1], BIN_PIXELS):
            depth = minimum(maximum(load(weighted, row, pixel), -limit), limit / 2)
            store(weighted, row, pixel, depth * load(weights, row, pixel))
            power += depth * load(weighted, row, pixel)
        scale = sum_lanes(count) / (sum_lanes(power) + 1e-12)
        for pixel in range(0, flux.shape[1], BIN_PIXELS):
            store(weighted, row, pixel, load(weighted, row, pixel) * scale)
            store(weights, row, pixel, load(weights, row, pixel) * scale)


class Templates:
    """Normalized spectra of several kinds of star, on a padded grid.

    The significance of a template with depths t is Σ w d t / √(Σ w t²), in σ.

    Attributes
    ----------
    flux : ndarray, (n_templates, n_pixels)
    level : ndarray, (n_templates, n_bins)
        Their running means.
    velocities : ndarray, (n_lags,)
        The trial velocities, in km/s.
    lsf_variances : ndarray, (n_widths,)
        The trial variances of the LSF, in pixels².
    """

    def __init__(self, layout: GridLayout, flux: Array, settings: FitSettings) -> None:
        self.layout, self.flux, self.settings = layout, flux, settings.search
        self._truncation = settings.prior.lsf_truncation
        self._depths, self.level = self._measure_noise_free(flux)
        radius_kms = self.settings.max_velocity_kms
        self._stride = np.ceil(2 * radius_kms / layout.pixel_kms / self.settings.max_lag_count)
        lag_count = np.ceil(radius_kms / (self._stride * layout.pixel_kms)) + 1
        self.velocities = self._stride * layout.pixel_kms * np.arange(-lag_count, lag_count + 1)
        self.lsf_variances = (
            np.geomspace(1, 1 + settings.prior.max_lsf_variance, self.settings.width_count) - 1
        )

    def measure_depths(self, flux: Array, sigma: Array, mask: Array) -> LineDepths:
        """Divide spectra on the padded grid by their running means."""
        radius = max(2, round(self.settings.level_radius_kms / self.layout.pixel_kms / BIN_PIXELS))
        level = np.empty((len(flux), flux.shape[1] // BIN_PIXELS), np.float32)
        depths = LineDepths(np.empty_like(flux), np.empty_like(flux), level)
        _write_depths(
            flux, sigma, mask, radius, self.settings, np.empty((3, level.shape[1] + 1)), depths
        )
        return depths

    def _measure_noise_free(self, flux: Array) -> tuple[Array, Array]:
        depths = self.measure_depths(flux, np.zeros_like(flux), np.zeros(flux.shape, bool))
        return depths.weighted_depth / np.maximum(depths.weight, 1e-30), depths.level

    @cached_property
    def _shifted_components(self) -> tuple[Array, Array, Array]:
        """The templates' principal components at each lag, their mixing matrix, and t²."""
        # Templates are broadened to the stride, so that no peak falls between two lags.
        depths = convolve_lsf(self._depths, (self._stride**2 - 1) / 4, 0.0, self._truncation)
        depths /= np.linalg.norm(depths, axis=1, keepdims=True) + 1e-30
        mixing = np.linalg.eigh(depths @ depths.T)[1][:, ::-1][:, : self.settings.template_rank]
        components, log_wavelength = mixing.T @ depths, np.log(self.layout.wavelength)
        shifted = [
            np.interp(log_wavelength - velocity / C_KMS, log_wavelength, component, 0, 0)
            for component in components
            for velocity in self.velocities
        ]
        return (
            np.array(shifted, np.float32),
            np.ascontiguousarray(mixing),
            (mixing @ components) ** 2,
        )

    def correlate(self, depths: LineDepths) -> Array:
        """Return each template's significance at each lag, (n_spectra, n_templates, n_lags)."""
        shifted, mixing, squares = self._shifted_components
        products = (depths.weighted_depth @ shifted.T).reshape(
            len(depths.weight), -1, len(self.velocities)
        )
        return mixing @ products / np.sqrt(depths.weight @ squares.T + 1e-30)[..., None]

    def find_peaks(self, significance: Array) -> Peaks:
        """Locate the maximum of each row of `correlate`, with a parabola through three lags."""
        rows, inner = np.arange(len(significance)), significance[..., 1:-1]
        template, lag = np.divmod(inner.reshape(len(rows), -1).argmax(axis=1), inner.shape[2])
        left, peak, right = (significance[rows, template, lag + k] for k in range(3))
        offset = np.clip((right - left) / np.maximum(2 * (2 * peak - left - right), 1e-9), -1, 1)
        return Peaks(
            self.velocities[lag + 1] + offset * self._stride * self.layout.pixel_kms, template, peak
        )

    @cached_property
    def _broadened_depths(self) -> Array:
        spectra = (
            convolve_lsf(self.flux, each, 0.0, self._truncation) for each in self.lsf_variances
        )
        return np.stack([self._measure_noise_free(flux)[0] for flux in spectra], axis=1)

    def scan_widths(self, depths: LineDepths, template: Array) -> Array:
        """Return the significance of each row's template at each of `lsf_variances`."""
        significance = np.empty((len(template), len(self.lsf_variances)))
        _scan_widths(depths, template, self._broadened_depths, significance)
        return significance


@inplace_kernel
def _scan_widths(depths: LineDepths, template: Array, broadened: Array, result: Array) -> None:
    for row in range(len(template)):
        for width in range(broadened.shape[1]):
            product = norm = broadcast(0)
            for pixel in range(0, broadened.shape[2], BIN_PIXELS):
                expected = load(broadened, template[row], width, pixel)
                product += load(depths.weighted_depth, row, pixel) * expected
                norm += load(depths.weight, row, pixel) * expected * expected
            result[row, width] = sum_lanes(product) / np.sqrt(sum_lanes(norm) + 1e-30)
