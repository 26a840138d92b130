"""The starting point of the fit: each segment's velocity, line width and continuum."""

from typing import NamedTuple

import numpy as np

from stellarlsu.numerics import Array
from stellarlsu.numerics.continuum import compute_masked_median
from stellarlsu.spectrum_model.continuum import locate_knots
from stellarlsu.spectrum_model.knots import (
    compute_curvature_precision,
    compute_default_knot_pixels,
    compute_min_knot_pixels,
    compute_residual_fraction,
)
from stellarlsu.spectrum_model.layout import BIN_PIXELS
from stellarlsu.spectrum_model.model import SpectrumModel
from stellarlsu.spectrum_model.parameters import (
    LSF,
    NUISANCE_COUNT,
    SHIFT,
    Parameters,
    SegmentData,
    build_nuisance_design,
)
from stellarlsu.spectrum_model.segments import ResampledSegments
from stellarlsu.spectrum_model.templates import LineDepths, Peaks


class InitialState(NamedTuple):
    """The result of cross-correlation."""

    data: SegmentData
    parameters: Parameters
    significance: Array
    """(n_stars,): that of the best template, in σ."""


def initialize_fit(model: SpectrumModel, segments: ResampledSegments) -> InitialState:
    """Match each star with a template, and move its segments to the velocity of their lines."""
    templates, pixel_kms = model.templates, model.layout.pixel_kms
    rows, nuisance = np.arange(len(segments)), np.zeros((len(segments), NUISANCE_COUNT))
    depths = _measure_depths(model, segments, rows)
    if model.fits_velocity:
        offset, template, significance = _find_velocities(model, segments, depths)
        # The shift parameter takes up an offset of under a pixel until the solver resamples.
        is_far = abs(offset) > 2 * model.settings.resampling.max_shift * pixel_kms
        nuisance[:, SHIFT] = offset / pixel_kms * ~is_far
        _move_segments(model, segments, rows[is_far], (segments.velocity + offset)[is_far], depths)
    else:
        template = templates.find_peaks(templates.correlate(depths)).template[segments.star_starts]
        significance = np.full(len(template), np.inf)
    data = _describe_segments(model, segments, _find_normalized(model, segments, depths.level))
    segment_template = segments.expand_stars(template)
    chi2_gain = np.maximum(templates.scan_widths(depths, segment_template), 0) ** 2
    is_order = segments.is_order
    chi2_gain[is_order] = segments.reduce_segments(chi2_gain)[segments.star[is_order]]
    nuisance[:, LSF] = templates.lsf_variances[chi2_gain.argmax(axis=1)] - segments.smoothing[:, 0]
    continuum = _estimate_continuum(model, data, depths.level / templates.level[segment_template])
    scores = model.template_scores[template]
    return InitialState(
        data, Parameters(model.template_labels[template], scores, nuisance, continuum), significance
    )


def _measure_depths(model: SpectrumModel, segments: ResampledSegments, rows: Array) -> LineDepths:
    """Measure line depths. A blaze function curves too fast for a running mean, and goes first."""
    flux, sigma, mask = (
        segments.spectra
        if len(rows) == len(segments)
        else (each[rows] for each in segments.spectra)
    )
    if not (is_order := segments.is_order[rows]).any():
        return model.templates.measure_depths(flux, sigma, mask)
    blaze = np.ones_like(flux)
    for row in np.flatnonzero(is_order):
        blaze[row] = _fit_blaze(flux[row], mask[row], model.settings.resampling.blaze_degree)
    depths = model.templates.measure_depths(flux / blaze, sigma / blaze, mask)
    return depths._replace(level=depths.level * blaze[:, ::BIN_PIXELS])


def _fit_blaze(flux: Array, mask: Array, degree: int) -> Array:
    """Fit a polynomial to the log flux of the good pixels."""
    pixels = np.flatnonzero(~mask & (flux > 0))
    if len(pixels) <= 2 * degree:
        return np.ones_like(flux)
    position = np.linspace(-1, 1, pixels[-1] - pixels[0] + 1)
    design = np.polynomial.legendre.legvander(position, degree)
    log_flux = np.log(flux[pixels])
    fitted = design @ np.linalg.lstsq(design[pixels - pixels[0]], log_flux)[0]
    # The outermost splines peak beyond the good pixels, so the trend continues there for a while.
    fitted = np.pad(fitted, len(fitted) // 2, "reflect", reflect_type="odd")
    positions = pixels[0] - len(design) // 2 + np.arange(len(fitted))
    return np.exp(
        np.interp(
            np.arange(len(flux)), positions, np.clip(fitted, log_flux.min() - 5, log_flux.max() + 5)
        )
    )


def _move_segments(
    model: SpectrumModel,
    segments: ResampledSegments,
    rows: Array,
    velocity: Array,
    depths: LineDepths,
) -> None:
    """Resample some rows at new velocities, and update their ``depths``."""
    if len(rows):
        segments.velocity[rows] = velocity
        segments.resample(rows, np.zeros(len(rows)))
        for target, values in zip(depths, _measure_depths(model, segments, rows), strict=True):
            target[rows] = values


def _find_velocities(
    model: SpectrumModel, segments: ResampledSegments, depths: LineDepths
) -> Peaks:
    """Return each segment's offset from its present velocity, and each star's best match.

    A star's segments share the offset, unless a segment's own lines clearly differ. It is 0 where
    no template is significant.
    """
    templates, settings = model.templates, model.settings.search
    matches = templates.correlate(depths)
    # A supplied velocity can be far off, so the search is then repeated about zero.
    if len(rows := np.flatnonzero(abs(segments.velocity) > settings.max_velocity_kms / 2)):
        supplied = segments.velocity[rows]
        _move_segments(model, segments, rows, np.zeros(len(rows)), depths)
        near_zero = templates.correlate(LineDepths(*(values[rows] for values in depths)))
        is_better = near_zero.max(axis=(1, 2)) > matches[rows].max(axis=(1, 2))
        matches[rows[is_better]] = near_zero[is_better]
        _move_segments(model, segments, rows[~is_better], supplied[~is_better], depths)
    peaks = separate = templates.find_peaks(matches)
    offset = separate.velocity
    if len(segments.star_starts) < len(segments):
        chi2_gain = segments.reduce_segments(matches * abs(matches))
        peaks = templates.find_peaks(np.sign(chi2_gain) * np.sqrt(abs(chi2_gain)))
        shared = peaks.velocity[segments.star]
        lag = abs(shared[:, None] - templates.velocities).argmin(axis=1)
        at_shared = np.maximum(matches[np.arange(len(segments)), :, lag].max(axis=1), 0)
        differs = separate.significance**2 - at_shared**2 > settings.separate_velocity_chi2
        offset = np.where(differs, separate.velocity, shared)
    is_significant = segments.expand_stars(peaks.significance > settings.min_significance)
    return peaks._replace(velocity=offset * is_significant)


def _find_normalized(model: SpectrumModel, segments: ResampledSegments, level: Array) -> Array:
    """Mark the segments whose smooth ``level``, (n_segments, n_bins), is mostly constant."""
    block_pixels = model.block_pixels
    mask = segments.spectra.mask[:, block_pixels // 2 :: block_pixels]
    level = np.log(level[:, block_pixels // 2 // BIN_PIXELS :: block_pixels // BIN_PIXELS])
    deviation = abs(level - compute_masked_median(level, mask)[:, None])
    is_flat = (
        compute_masked_median(deviation, mask) < model.settings.continuum.max_normalized_scatter
    )
    return is_flat & (np.count_nonzero(~mask, axis=1) >= model.settings.prior.min_knot_intervals)


def _describe_segments(
    model: SpectrumModel, segments: ResampledSegments, is_normalized: Array
) -> SegmentData:
    """Set each segment's range, knots and polynomials from its good pixels."""
    layout, prior, mask = model.layout, model.settings.prior, segments.spectra.mask
    first, stop = mask.argmin(axis=1), mask.shape[1] - mask[:, ::-1].argmin(axis=1)
    length = stop - first
    knot_pixels = compute_default_knot_pixels(model, length)
    # Flattened Balmer wings would pass for a cooler, metal-poor star and leave no evidence, so a
    # normalized spectrum starts with close knots.
    knot_pixels[is_normalized] = np.minimum(knot_pixels, compute_min_knot_pixels(model))[
        is_normalized
    ]
    block_centers = (np.arange(layout.block_count) + 1 / 2) * layout.block_pixels
    position = np.clip(2 * (block_centers - first[:, None]) / length[:, None] - 1, -1, 1)
    overlap = np.ones_like(segments.smoothing)
    if len(segments.star_starts) < len(segments):
        overlap = np.maximum(segments.reduce_segments(layout.average_blocks(~mask)), 1)[
            segments.star
        ]
    return SegmentData(
        *segments.spectra,
        star=segments.star,
        first_pixel=first,
        stop_pixel=stop,
        first_block=first // layout.block_pixels,
        stop_block=-(-stop // layout.block_pixels),
        knot_pixels=knot_pixels,
        design=build_nuisance_design(position),
        smoothing=segments.smoothing,
        overlap=overlap,
        residual_fraction=compute_residual_fraction(model, length, knot_pixels),
        continuum_precision=compute_curvature_precision(model, knot_pixels),
        distortion_scale=np.minimum(length / prior.distortion_length, 1),
        is_order=segments.is_order,
    )


def _estimate_continuum(model: SpectrumModel, data: SegmentData, level: Array) -> Array:
    """Take each spline coefficient from the smooth ``level``, (n_segments, n_bins), at its peak."""
    block_pixels = model.layout.block_pixels
    start, stop = data.first_block * block_pixels, data.stop_block * block_pixels
    knots = locate_knots(start, stop, data.knot_pixels)
    peaks = knots.first_knot[:, None] + data.knot_pixels[:, None] * np.arange(
        -1, knots.spline_count.max() - 1
    )
    bins = np.clip(peaks // BIN_PIXELS, 0, level.shape[1] - 1)
    values = np.log(np.take_along_axis(level, bins, axis=1), dtype=float)
    # A cubic B-spline series exceeds its coefficients by a sixth of their second differences.
    values[:, 1:-1] -= np.diff(values, 2) / 6
    # The spare columns are for `refine_segments`.
    finest = locate_knots(start, stop, compute_min_knot_pixels(model))
    return np.pad(values, [(0, 0), (0, max(finest.spline_count.max() - values.shape[1], 0))])
