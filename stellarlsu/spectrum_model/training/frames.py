"""The training spectra at rest on the model's grid, before there is a model to fit them with."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from stellarlsu.core.batch import Batch
from stellarlsu.core.conventions import C_KMS, compute_doppler_factor
from stellarlsu.core.lines import build_line_templates
from stellarlsu.core.rechunk import concatenate
from stellarlsu.numerics import Array
from stellarlsu.numerics.blur import FWHM_PER_SIGMA
from stellarlsu.numerics.continuum import smooth_continuum
from stellarlsu.spectrum_model.layout import BIN_PIXELS, GridLayout
from stellarlsu.spectrum_model.observations import (
    AIR_VELOCITY_KMS,
    GridSpectra,
    Observations,
    add_noise_estimate,
)
from stellarlsu.spectrum_model.settings import FitSettings
from stellarlsu.spectrum_model.templates import Templates

TELLURIC_BANDS = np.array(
    [(6276, 6300), (6865, 6960), (7160, 7340), (7590, 7700), (8130, 8350), (8950, 9850)], float
)
"""Where oxygen and water absorb more than about 3% at R = 2000, in Å in vacuum."""
# Noise changes slowly along a spectrum, and each block costs a matrix of components squared.
_MAX_BLOCKS, _MIN_BINS_PER_BLOCK = 64, 4
# The line list spans this range, in Å, and draws its lines for pixels of this many dex.
_LINE_LIST_GRID = 10 ** np.arange(np.log10(3750), np.log10(8900), 1e-4)
# Its templates locate a star's lines to about 15 km/s, so only this offset refutes a velocity.
_MAX_VELOCITY_OFFSET_KMS = 55.0


class _Match(NamedTuple):
    velocity: Array
    significance: Array
    significance_at_center: Array


def build_layout(grid: Array) -> GridLayout:
    """Divide a new model's grid into blocks."""
    bins_per_block = max(_MIN_BINS_PER_BLOCK, -(-len(grid) // (BIN_PIXELS * _MAX_BLOCKS)))
    return GridLayout.from_grid(grid, BIN_PIXELS * bins_per_block)


def merge_segments(batch: Batch, settings: FitSettings) -> Batch:
    """Coadd each star's orders or arms roughly, each over its own smooth continuum."""
    starts = batch.star_starts()
    if len(starts) == len(batch):
        return batch
    batch, stars = add_noise_estimate(batch, settings).replace(white=True), []
    for start, stop in pairwise([*starts.tolist(), len(batch)]):
        star = batch[start:stop]
        wavelength = np.broadcast_to(star.wavelength, star.mask.shape)[~star.mask]
        low, high = np.log(
            [wavelength.min(), wavelength.max()] if len(wavelength) else star.grid[0, [0, -1]]
        )
        # Pixels finer than a tenth of the default grid's would add nothing but memory.
        step = max(float(star.sampling().min()), 2e-5)
        grid = np.exp(np.arange(low, high + 2 * step, step))
        star = star.resampled(grid)
        assert star.sigma is not None
        smoothing = 2 * settings.prior.knot_spacing_kms / C_KMS / step
        level = np.maximum(smooth_continuum(star.flux.astype(float), smoothing), 1e-300)
        weight = np.where(star.mask, 0, (level / star.sigma) ** 2)
        ivar = weight.sum(axis=0)
        flux = (weight * star.flux / level).sum(axis=0) / np.maximum(ivar, 1e-300)
        info, context = star.select_first_segments()
        merged = Batch.create(
            grid,
            flux,
            ivar=ivar,
            velocity=star.velocity[0],
            medium=star.medium,
            resolving_power=star.resolving_power[0],
            info=info,
        )
        stars.append(merged.replace(shifted=star.shifted, context=context))
    return concatenate(stars)


def build_line_list_templates(settings: FitSettings) -> Templates:
    """Return a hot and a cool star drawn from the line list, which set the zero of velocity."""
    layout = build_layout(_LINE_LIST_GRID)
    return Templates(layout, layout.pad(build_line_templates(_LINE_LIST_GRID)), settings)


def determine_frames(
    batch: Batch, templates: Templates, settings: FitSettings
) -> tuple[Batch, Array]:
    """Give each star a velocity, or NaN, and the batch a medium; mark the refuted velocities."""
    if batch.shifted and batch.medium:
        return batch, np.zeros(len(batch), bool)
    layout, observations = templates.layout, Observations.from_batch(batch, settings)
    supplied, zeros = observations.supplied_velocity, np.zeros(len(batch))

    def search_about(center: Array) -> _Match:
        spectra = observations.resample(
            layout, np.arange(len(batch)), center, zeros[:, None], settings
        )
        layout.mask_ranges(spectra.mask, TELLURIC_BANDS, center, zeros)
        matches = templates.correlate(templates.measure_depths(*spectra))
        peaks = templates.find_peaks(matches)
        return _Match(
            center + peaks.velocity,
            peaks.significance,
            matches[..., len(templates.velocities) // 2].max(axis=1),
        )

    measured, significance, at_supplied = search_about(np.nan_to_num(supplied))
    if (is_far := abs(supplied) > settings.search.max_velocity_kms / 2).any():
        near_zero = search_about(zeros)
        is_better = is_far & (near_zero.significance > significance)
        measured[is_better], significance[is_better] = (
            near_zero.velocity[is_better],
            near_zero.significance[is_better],
        )
    has_lines, offset = significance > settings.search.min_significance, measured - supplied
    is_checked = has_lines & np.isfinite(supplied)
    if (
        not batch.medium
        and is_checked.any()
        and abs(np.median(offset[is_checked]) - AIR_VELOCITY_KMS) < 30
    ):
        return determine_frames(batch.replace(medium="air"), templates, settings)
    if batch.shifted:
        return batch, np.zeros(len(batch), bool)
    is_refuted = is_checked & (abs(offset) > _MAX_VELOCITY_OFFSET_KMS)
    is_refuted &= (
        significance**2 - np.maximum(at_supplied, 0) ** 2 > settings.search.min_significance**2
    )
    velocity = np.where(
        is_refuted | np.isnan(supplied), np.where(has_lines, measured, np.nan), supplied
    )
    return batch.replace(velocity=velocity), is_refuted


def resample_to_rest(
    layout: GridLayout,
    batches: Sequence[Batch],
    resolving_power: float,
    fits_velocity: bool,
    exclude: Array,
    settings: FitSettings,
) -> GridSpectra:
    """Resample spectra of known frames, and smooth those of a higher ``resolving_power``."""
    chunks = []
    for batch in batches:
        observations = Observations.from_batch(batch, settings, fits_velocity)
        deficit = np.fmax(resolving_power**-2.0 - batch.resolving_power**-2.0, 0)
        smoothing = deficit[:, None] * (C_KMS / FWHM_PER_SIGMA / layout.block_pixel_kms) ** 2
        velocity = observations.supplied_velocity
        spectra = observations.resample(
            layout, np.arange(len(batch)), np.nan_to_num(velocity), smoothing, settings
        )
        spectra.mask[np.isnan(compute_doppler_factor(velocity))] = True
        spectra.mask[:, layout.find_pixels(exclude, margin=0.5)] = True
        chunks.append(spectra)
    return GridSpectra(*map(np.concatenate, zip(*chunks, strict=True)))
