"""The changes to a segment's likelihood that the residuals of a converged fit call for."""

import numpy as np

from stellarlsu.numerics import Array
from stellarlsu.spectrum_model.knot_selection import select_knots
from stellarlsu.spectrum_model.likelihood import BlockFit, PixelFit
from stellarlsu.spectrum_model.model import SpectrumModel
from stellarlsu.spectrum_model.nebula import find_nebular_velocity
from stellarlsu.spectrum_model.parameters import LSF, Parameters, SegmentData
from stellarlsu.spectrum_model.segments import ResampledSegments


def refine_segments(
    model: SpectrumModel, segments: ResampledSegments, rows: Array, data: SegmentData,
    parameters: Parameters, pixels: PixelFit, blocks: BlockFit,
) -> Array:  # fmt: skip
    """Choose the knots and masks of ``rows``, once for each, and return the stars that changed."""
    if not len(rows := rows[~segments.is_refined[rows]]):
        return rows
    segments.is_refined[rows] = True
    changed = select_knots(model, segments, rows, data, parameters, pixels, blocks)
    offset = find_nebular_velocity(model, rows, pixels, blocks)
    nebular = rows[np.isfinite(offset)]
    segments.nebular_velocity[rows] = segments.velocity[rows] + offset
    segments.resample(nebular, np.maximum(parameters.nuisance[nebular, LSF], 0))
    return np.union1d(segments.star[changed], segments.star[nebular])
