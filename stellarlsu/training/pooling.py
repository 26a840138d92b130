"""Putting several libraries on the label scale and the spectrograph of the first.

A spectrum model of the first library is fitted to each other library's stars. Where the two
overlap in their labels, that gives the library's line-spread function, wavelength error and label
offsets. A synthetic library is then tied to all the real stars, and supplies only its trend
beyond them.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
lazy from scipy.ndimage import gaussian_filter1d

from stellarlsu.core.batch import Batch
from stellarlsu.errors import InputError
from stellarlsu.numerics import Array
from stellarlsu.numerics.clustering import compute_squared_distances
from stellarlsu.numerics.threads import thread_map
from stellarlsu.pipeline.covariance import get_variances
from stellarlsu.pipeline.records import concatenate_rows, take_rows
from stellarlsu.spectrum_model.emulator import warp_labels
from stellarlsu.spectrum_model.model import SpectrumModel
from stellarlsu.spectrum_model.solver import fit_spectra
from stellarlsu.spectrum_model.training.normalization import NormalizedSpectra
from stellarlsu.training.checks import MIN_STAR_COUNT
from stellarlsu.training.sources import Sources

# An offset from fewer stars would add more error than it removes.
_MIN_OVERLAP_STARS = 8
# The isolation up to which a model's training stars surround a star.
_MAX_OVERLAP_ISOLATION = 1.0
# The variance of an estimate grows as this power of the isolation.
_ISOLATION_EXPONENT = 4
# A synthetic star is kept beyond this isolation, and is tied through this many overlapping ones.
_MIN_SYNTHETIC_ISOLATION, _TIE_NEIGHBOR_COUNT = 1.5, 6
# A difference between real and synthetic flux fades with the line's depth, down to this depth.
_MIN_LINE_DEPTH = 0.01
_PROFILE_SMOOTHING_BLOCKS = 2.0
_STARS_PER_BATCH = 128
_SIGMA_PER_MEDIAN_DEVIATION = 1.4826


class ReferenceStars(NamedTuple):
    """The stars that train a spectrum model, with a row for each spectrum.

    Attributes
    ----------
    spectra : NormalizedSpectra
        On the padded grid.
    labels, errors : ndarray, (n_stars, n_labels)
        On the fitted scale; NaN where unknown.
    weight : ndarray
        From the errors of the labels.
    table_rows, source, star : ndarray of int
        The row of the label table, and the indices of its source and its star.
    is_independent : ndarray of bool
        False if the labels are synthetic or mostly a model's estimates, and so cannot test one.
    """

    spectra: NormalizedSpectra
    labels: Array
    errors: Array
    weight: Array
    table_rows: Array
    source: Array
    star: Array
    is_independent: Array


class PooledStars(NamedTuple):
    """The result of `pool_sources`."""

    stars: ReferenceStars
    is_kept: Array
    """False for a synthetic star among real ones."""
    offsets: Array
    """(n_sources, n_labels): what was added to each source's labels."""
    scale_errors: Array
    """(n_sources, n_labels): a synthetic source's error in the real stars' labels; else NaN."""


class _Fits(NamedTuple):
    labels: Array
    variance: Array
    lsf_variance: Array
    shift: Array
    """The last two are by block."""


def pool_sources(
    stars: ReferenceStars, sources: Sources, train: Callable[[ReferenceStars], SpectrumModel]
) -> PooledStars:
    """Correct the spectra and the labels of every source but the first, in place."""
    shape = len(sources.names), stars.labels.shape[1]
    pooled = PooledStars(
        stars, np.ones(len(stars.labels), bool), np.zeros(shape), np.full(shape, np.nan)
    )
    is_grid = sources.is_tied
    for group in ~is_grid, is_grid:
        if not len(indices := np.setdiff1d(np.intersect1d(np.flatnonzero(group), stars.source), 0)):
            continue
        anchor_mask = ~is_grid[stars.source] if group is is_grid else stars.source == 0
        _check_anchor(stars.labels[anchor_mask], sources.names[0])
        model = train(take_rows(stars, anchor_mask))
        for index in indices:
            rows = np.flatnonzero(stars.source == index)
            isolation = _compute_isolation(model, stars.labels[rows])
            overlaps = isolation <= (
                _MIN_SYNTHETIC_ISOLATION if is_grid[index] else _MAX_OVERLAP_ISOLATION
            )
            fits = _fit_stars(model, take_rows(stars.spectra, rows))
            if overlaps.sum() >= _MIN_OVERLAP_STARS:
                _remove_instrument(model, stars.spectra, rows, take_rows(fits, overlaps))
            if not is_grid[index]:
                pooled.offsets[index] = _rescale_labels(stars, rows, fits, isolation)
                continue
            if overlaps.sum() < _MIN_OVERLAP_STARS:
                raise InputError(
                    f"Only {overlaps.sum()} synthetic spectra of {sources.names[index]!r} have "
                    f"labels among the real stars', and tying them together needs "
                    f"{_MIN_OVERLAP_STARS}. Extend the grid into the real stars' range."
                )
            residual = (fits.labels - stars.labels[rows])[overlaps]
            pooled.scale_errors[index] = _estimate_sigma(residual)
            _tie_to_real_stars(model, stars, rows, overlaps)
            pooled.is_kept[rows] = ~overlaps
            stars.is_independent[rows] = False
    return pooled


def _check_anchor(labels: Array, name: str) -> None:
    if (count := np.isfinite(labels).sum(axis=0).min()) < MIN_STAR_COUNT:
        raise InputError(
            f"The largest real source, {name!r}, sets the label scale, and has only {count} usable "
            f"stars with one of the labels. It needs {MIN_STAR_COUNT}. Add stars, or merge sources."
        )


def _compute_isolation(model: SpectrumModel, labels: Array) -> Array:
    """Return the isolation of given labels, with the training stars' mean for a missing one."""
    emulator = model.emulator
    return emulator.compute_isolation(np.where(np.isnan(labels), emulator.warp.mean, labels))


def _estimate_sigma(residual: Array) -> Array:
    """Return each column's robust root mean square about zero."""
    return _SIGMA_PER_MEDIAN_DEVIATION * np.ma.median(
        np.ma.masked_invalid(abs(residual)), 0
    ).filled(0)


def build_grid_batch(grid: Array, spectra: NormalizedSpectra) -> Batch:
    """Return normalized spectra as observations at rest on ``grid``."""
    flux, variance, valid_mask = (values[:, : len(grid)] for values in spectra)
    return Batch.create(
        grid, flux, sigma=np.sqrt(variance), mask=~valid_mask, velocity=0, medium="vacuum"
    ).replace(white=True)


def _fit_stars(model: SpectrumModel, spectra: NormalizedSpectra) -> _Fits:
    def fit_rows(start: int) -> _Fits:
        rows = slice(start, start + _STARS_PER_BATCH)
        fit = fit_spectra(model, build_grid_batch(model.grid, take_rows(spectra, rows)))
        return _Fits(
            fit.labels,
            get_variances(fit.covariance),
            fit.added_lsf_variance,
            fit.profiles.shift + fit.segments.velocity[:, None] / model.layout.pixel_kms,
        )

    starts = range(0, len(spectra.flux), _STARS_PER_BATCH)
    return concatenate_rows(list(thread_map(fit_rows, starts)))


def _remove_instrument(
    model: SpectrumModel, spectra: NormalizedSpectra, rows: Array, fits: _Fits
) -> None:
    """Undo the median LSF and shift of ``fits`` in some rows, as far as the LSF kernel can.

    What else marks an instrument is left in. The components absorb it, which makes the fit less
    sensitive to such differences.
    """
    variance, shift = (
        np.tile(
            gaussian_filter1d(np.median(profile, axis=0), _PROFILE_SMOOTHING_BLOCKS), (len(rows), 1)
        )
        for profile in (fits.lsf_variance, fits.shift)
    )
    variance = np.minimum(variance, model.settings.resampling.max_model_sharpening)
    corrected = model.convolve_lsf(spectra.flux[rows], -variance, -shift)
    spectra.flux[rows] = np.where(spectra.valid_mask[rows], corrected, spectra.flux[rows])


def _rescale_labels(stars: ReferenceStars, rows: Array, fits: _Fits, isolation: Array) -> Array:
    """Put a real source's labels on the first source's scale, and return their offsets.

    The offsets are the median differences of the stars that both sources have, or else of the
    fitted labels where the sources overlap. A star of both takes the first's labels. Any other is
    the inverse-variance mean of its own and the fitted ones, so that noisy labels do not blur what
    the first source determines well.
    """
    labels, first_rows = stars.labels[rows], np.flatnonzero(stars.source == 0)
    first_labels = np.full((stars.star.max() + 1, labels.shape[1]), np.nan)
    first_labels[stars.star[first_rows]] = stars.labels[first_rows]
    shared = first_labels[stars.star[rows]]
    fitted = np.where((isolation <= _MAX_OVERLAP_ISOLATION)[:, None], fits.labels, np.nan)
    has_shared = np.isfinite(shared - labels).sum(axis=0) >= _MIN_OVERLAP_STARS
    difference = np.ma.masked_invalid(np.where(has_shared, shared, fitted) - labels)
    offsets = np.ma.median(difference, 0).filled(0) * (difference.count(0) >= _MIN_OVERLAP_STARS)
    labels += offsets
    fit_variance = fits.variance * (1 + isolation[:, None] ** _ISOLATION_EXPONENT)
    scatter = _estimate_sigma(fitted - labels) ** 2 - np.median(fits.variance, axis=0)
    errors = stars.errors[rows]
    variance = np.where(np.isnan(errors), np.maximum(scatter, 0), errors**2)
    # A fit that contradicts the labels has probably failed.
    deviation = np.nan_to_num(fits.labels - labels)
    fit_variance *= np.maximum((deviation**2 / (variance + fit_variance)).mean(axis=1), 1)[:, None]
    gain = variance / (variance + fit_variance)
    stars.labels[rows] = np.where(np.isnan(shared), labels + gain * deviation, shared)
    stars.is_independent[rows] = np.where(np.isnan(shared), gain, 0).mean(axis=1) < 1 / 2
    return offsets


def _tie_to_real_stars(
    model: SpectrumModel, stars: ReferenceStars, rows: Array, overlaps: Array
) -> None:
    """Add to each synthetic spectrum the real less the synthetic flux of the nearest overlap."""
    flux, labels = stars.spectra.flux[rows], stars.labels[rows]
    labels = np.where(np.isnan(labels), model.emulator.warp.mean, labels)
    coordinates = warp_labels(labels, model.emulator.warp)
    distances = compute_squared_distances(coordinates, coordinates[overlaps])
    weight = distances <= np.sort(distances, axis=1)[:, _TIE_NEIGHBOR_COUNT - 1, None]
    weight = (weight / weight.sum(axis=1, keepdims=True)).astype(np.float32)
    synthetic = weight @ flux[overlaps]
    real = weight @ model.layout.pad(model.synthesize(labels[overlaps]))

    def measure_depth(spectra: Array) -> Array:
        roughness = abs(spectra - gaussian_filter1d(spectra, model.block_pixels / 8))
        return gaussian_filter1d(roughness, model.block_pixels / 8) + _MIN_LINE_DEPTH / 8

    fade = np.minimum(measure_depth(flux) / measure_depth(synthetic), 1)
    stars.spectra.flux[rows] = flux + fade * (real - synthetic)
