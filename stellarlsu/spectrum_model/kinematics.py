"""Each star's radial velocity and resolving power, from its fitted shifts and line widths."""

from typing import NamedTuple

import numpy as np

from stellarlsu.core.conventions import C_KMS
from stellarlsu.numerics import Array
from stellarlsu.numerics.blur import FWHM_PER_SIGMA
from stellarlsu.spectrum_model.line_width import measure_line_fwhm
from stellarlsu.spectrum_model.observations import AIR_VELOCITY_KMS
from stellarlsu.spectrum_model.result import FitResult


class Velocities(NamedTuple):
    """One value for each star, in km/s."""

    velocity: Array
    error: Array
    is_measured: Array
    """Whether the velocity comes from the lines, and is not the supplied one."""
    is_refuted: Array
    """Whether the lines contradict the supplied velocity."""
    offset: Array
    """The velocity of the lines less the supplied one; NaN if none was supplied."""
    max_offset: Array
    """The offset beyond which the supplied velocity is refuted."""


def measure_velocities(fit: FitResult) -> Velocities:
    """Keep each supplied velocity unless the lines refute it, and average a star's segments."""
    model, segments, settings = fit.model, fit.segments, fit.model.settings.diagnostics
    batch, supplied = segments.observations.batch, segments.observations.supplied_velocity
    if not model.fits_velocity:
        never, unknown = np.zeros(len(fit.labels), bool), np.full(len(fit.labels), np.nan)
        return Velocities(
            batch.velocity[segments.star_starts], unknown, never, never, unknown, unknown
        )
    fitted = segments.velocity + fit.average_over_lines(
        fit.profiles.shift * model.layout.block_pixel_kms
    )
    formal_error = model.layout.pixel_kms / np.sqrt(fit.blocks.shift_information.sum(axis=1) + 1e-9)
    fwhm_kms = (
        FWHM_PER_SIGMA
        * np.sqrt(model.lsf_variance + fit.line_width**2 - 1)
        * model.layout.pixel_kms
    )
    centroid_error, offset = settings.centroid_error * fwhm_kms, fitted - supplied
    if not batch.medium:
        offset = np.where(
            abs(offset - AIR_VELOCITY_KMS) < abs(offset), offset - AIR_VELOCITY_KMS, offset
        )
    max_offset = np.hypot(
        settings.velocity_tolerance_kms,
        settings.velocity_significance * np.hypot(formal_error, centroid_error),
    )
    is_refuted = (abs(offset) > max_offset) & segments.expand_stars(fit.has_lines)
    is_measured = is_refuted | np.isnan(supplied)
    velocity = np.where(is_measured, fitted, supplied)
    if batch.shifted:  # Its velocity is the one that has been removed already.
        velocity = velocity + np.nan_to_num(batch.velocity)
    weight = formal_error**-2 + 1e-12
    total_weight = segments.reduce_segments(weight)

    def average(values: Array) -> Array:
        return segments.reduce_segments(weight / segments.expand_stars(total_weight) * values)

    systematic = np.hypot(
        centroid_error, np.where(is_measured, AIR_VELOCITY_KMS * (not batch.medium), offset)
    )
    return Velocities(
        average(velocity),
        np.hypot(1 / np.sqrt(total_weight), average(systematic)),
        2 * average(is_measured) > 1,
        2 * average(is_refuted) > 1,
        average(offset),
        average(max_offset),
    )


def measure_resolution(fit: FitResult) -> tuple[Array, Array]:
    """Return the resolving power, and the FWHM in km/s that the supplied one leaves unexplained."""
    model, segments, settings = fit.model, fit.segments, fit.model.settings.diagnostics
    variance = model.lsf_variance + fit.average_over_lines(fit.added_lsf_variance)
    pixel_kms = fit.average_over_lines(model.layout.block_pixel_kms)
    # The grid cannot tell how much narrower than one of its pixels a line is.
    fwhm = pixel_kms * np.sqrt(np.maximum(FWHM_PER_SIGMA**2 * variance, 1))
    supplied = C_KMS / segments.observations.batch.resolving_power
    excess = np.sqrt(np.fmax(fwhm**2 - (settings.resolution_tolerance * supplied) ** 2, 0))
    max_fwhm = settings.min_resolved_width * pixel_kms
    is_unresolved = fwhm < max_fwhm
    fwhm = np.where(is_unresolved & (supplied < fwhm), supplied, fwhm)
    has_fine_pixels = segments.pixel_width < model.settings.resampling.fine_pixel_width
    is_measured = is_unresolved & has_fine_pixels & np.isnan(supplied)
    for star in np.unique(segments.star[is_measured]):
        rows = np.flatnonzero((segments.star == star) & has_fine_pixels)
        if 2 * is_measured[rows].sum() > len(rows):
            fwhm[rows] = _measure_narrow_lines(fit, rows, max_fwhm)
    weight = fit.blocks.inlier_fraction.sum(axis=1) + 1e-9
    total_weight = segments.reduce_segments(weight)
    return (
        C_KMS * total_weight / segments.reduce_segments(weight * fwhm),
        segments.reduce_segments(weight * excess) / total_weight,
    )


def _measure_narrow_lines(fit: FitResult, rows: Array, max_fwhm: Array) -> float:
    """Return the median FWHM in the own pixels of some segments, in km/s, or NaN for none."""
    batch = fit.segments.observations.batch
    pixel_kms = fit.segments.pixel_width * fit.model.layout.pixel_kms
    settings = fit.model.settings.diagnostics
    widths = pixel_kms[rows] * [
        measure_line_fwhm(
            batch.flux[row], batch.mask[row], max_fwhm[row] / pixel_kms[row], settings
        )
        for row in rows
    ]
    widths = widths[np.isfinite(widths)]
    return float(np.median(widths)) if len(widths) else np.nan


def measure_distortion(fit: FitResult) -> Array:
    """Return the root mean square of each segment's shift about its mean, in line widths."""
    shift, weight = fit.profiles.shift - fit.model.correction.shift, fit.blocks.inlier_fraction
    squares = (shift - fit.average_over_lines(shift)[:, None]) ** 2
    return np.sqrt((squares * weight).sum(axis=1) / (weight.sum(axis=1) + 1e-9)) / fit.line_width
