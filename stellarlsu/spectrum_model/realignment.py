"""Resampling segments at their fitted velocity and sharpness, between the solver's steps.

The resampled flux is thus part of the fixed point, and does not depend on the starting point.
"""

import numpy as np

from stellarlsu.numerics import Array
from stellarlsu.spectrum_model.model import SpectrumModel
from stellarlsu.spectrum_model.parameters import LSF, SHIFT, BlockProfiles
from stellarlsu.spectrum_model.segments import ResampledSegments


def realign_segments(
    model: SpectrumModel,
    segments: ResampledSegments,
    rows: Array,
    nuisance: Array,
    profiles: BlockProfiles,
    shift_information: Array,
    converged: Array,
) -> Array:
    """Move the mean shift of ``rows`` into their velocity, and their LSF deficit into smoothing.

    Means are weighted by ``shift_information``, (n_segments, n_blocks). A segment stays at its
    supplied velocity while the LSF kernel can carry the shift. ``converged`` marks the stars
    that meet the stopping rule. Returns the resampled rows, whose ``profiles`` are out of date.
    """
    settings, weight = model.settings.resampling, shift_information[rows]
    information = weight.sum(axis=1) + 1e-30
    weight /= information[:, None]
    shift = np.vecdot(weight, profiles.shift[rows] - model.correction.shift) * model.fits_velocity
    is_supplied = segments.velocity[rows] == segments.observations.supplied_velocity[rows]
    max_shift = np.where(is_supplied, settings.max_shift, settings.shift_tolerance)
    added_variance = np.maximum(nuisance[rows, LSF], 0)
    is_moved = shift**2 > max_shift**2 * (1 + added_variance)
    smoothing = segments.smoothing[rows]
    deficit = smoothing - profiles.lsf_variance[rows]
    # Smoothing never stops once it has begun, so a transient deficit must not start it.
    max_deficit = np.where(
        converged[segments.star[rows]],
        settings.max_model_sharpening,
        settings.max_transient_sharpening,
    )
    segments.is_sharp[rows] |= np.vecdot(weight, deficit) > max_deficit
    required = np.maximum(
        deficit * segments.is_sharp[rows, None], segments.min_smoothing[rows, None]
    )
    change = np.vecdot(weight, abs(required - smoothing)) * np.sqrt(information)
    is_changed = is_moved | (change > settings.smoothing_tolerance)
    if is_changed.any():
        segments.smoothing[rows[is_changed]] = required[is_changed]
        segments.velocity[rows] += shift * is_moved * model.layout.pixel_kms
        nuisance[rows, SHIFT] -= shift * is_moved
        segments.resample(rows[is_changed], added_variance[is_changed])
    return rows[is_changed]
