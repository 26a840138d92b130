"""Each segment's shift, LSF variance and model variance, block by block."""

from typing import NamedTuple, Self

import numpy as np

from stellarlsu.numerics import Array
from stellarlsu.numerics.compiled import inplace_kernel
from stellarlsu.numerics.simd import LANES, broadcast, exp, load, load_scalar, store
from stellarlsu.spectrum_model.model import SpectrumModel
from stellarlsu.spectrum_model.parameters import LSF, SHIFT, VEILING, BlockProfiles, SegmentData
from stellarlsu.spectrum_model.tables import pad_components


class ProfileConstants(NamedTuple):
    """What the profiles of all segments share."""

    instrument_shift: Array
    instrument_lsf_variance: Array
    min_lsf_variance: float
    max_lsf_variance: float
    level_bounds: Array
    log_model_variance: Array
    """(n_regions, n_blocks), padded to whole vectors."""
    scratch: Array

    @classmethod
    def from_model(cls, model: SpectrumModel) -> Self:
        """Collect the constants of a model."""
        log_variance = np.ascontiguousarray(
            pad_components(np.log(model.model_variance)), np.float32
        )
        return cls(
            model.correction.shift,
            model.correction.lsf_variance,
            -2 * model.settings.resampling.max_model_sharpening,
            model.settings.prior.max_lsf_variance,
            model.components.level_bounds,
            log_variance,
            np.empty_like(log_variance[0]),
        )


@inplace_kernel
def evaluate_profiles(
    segments: Array, data: SegmentData, nuisance: Array, responsibilities: Array,
    constants: ProfileConstants, profiles: BlockProfiles, model_variance: Array, is_required: Array,
) -> None:  # fmt: skip
    """Evaluate the nuisance polynomials, and mark in ``is_required`` the LSF levels that occur.

    The model variance is the geometric mean of the regions', weighted by their responsibilities,
    times the number of overlapping segments.
    """
    for segment in segments:
        for start in range(0, len(constants.scratch), LANES):
            total = broadcast(0)
            for region in range(responsibilities.shape[1]):
                weight = load_scalar(responsibilities, data.star[segment], region)
                total += weight * load(constants.log_model_variance, region, start)
            store(constants.scratch, start, exp(total))
        values, design, level = nuisance[segment], data.design[segment], 0
        # Five taps can shift a line by no more than its width.
        max_shift = np.sqrt(1 + max(values[LSF], 0.0))
        for block in range(len(design)):
            shift = constants.instrument_shift[block]
            variance = constants.instrument_lsf_variance[block] + data.smoothing[segment, block]
            for k in range(SHIFT, LSF):
                shift += design[block, k] * values[k]
            for k in range(LSF, VEILING):
                variance += design[block, k] * values[k]
            variance = min(max(variance, constants.min_lsf_variance), constants.max_lsf_variance)
            while level and variance < constants.level_bounds[level - 1]:
                level -= 1
            while variance > constants.level_bounds[level]:
                level += 1
            profiles.shift[segment, block] = min(max(shift, -max_shift), max_shift)
            profiles.lsf_variance[segment, block], profiles.lsf_level[segment, block] = (
                variance,
                level,
            )
            model_variance[segment, block] = constants.scratch[block] * data.overlap[segment, block]
            is_required[level] = True
