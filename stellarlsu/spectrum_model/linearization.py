"""One pass over the pixels of each segment: its residuals, weights, gradient and Hessian."""

from typing import NamedTuple, Self

import numpy as np

from stellarlsu.numerics import Array
from stellarlsu.numerics.compiled import inplace_kernel, subroutine
from stellarlsu.numerics.simd import LANES, broadcast, store
from stellarlsu.numerics.triangular import add_scaled
from stellarlsu.spectrum_model.continuum import (
    SPLINE_ORDER,
    locate_knots,
    write_continuum_gradient,
    write_inverse_continuum,
)
from stellarlsu.spectrum_model.hessian import (
    HessianWorkspace,
    SegmentHessians,
    add_nuisance_rows,
    eliminate_continuum,
    list_corrections,
    round_weights,
    write_continuum_rows,
)
from stellarlsu.spectrum_model.likelihood import (
    BlockFit,
    Jacobian,
    LikelihoodWorkspace,
    PixelFit,
    write_gradient,
    write_model,
    write_residuals,
    write_weights,
)
from stellarlsu.spectrum_model.model import SpectrumModel
from stellarlsu.spectrum_model.parameters import (
    LSF,
    NUISANCE_COUNT,
    VEILING,
    BlockProfiles,
    Parameters,
    SegmentData,
)
from stellarlsu.spectrum_model.settings import NoiseSettings, RegularizationSettings
from stellarlsu.spectrum_model.tables import BroadenedBasis


class LikelihoodConstants(NamedTuple):
    """What all the segments' likelihoods share."""

    mean: Array
    variance_profile: Array
    instrument_residual: Array
    """These three are on the padded grid."""
    min_noise_scale: float
    hessian_tolerance: float
    noise: NoiseSettings
    prior: RegularizationSettings

    @classmethod
    def from_model(cls, model: SpectrumModel, has_supplied_noise: bool) -> Self:
        """Collect the constants of a model, for spectra with or without their own variances."""
        noise = model.settings.noise
        return cls(
            model.components.mean,
            model.padded_variance_profile,
            model.correction.residual,
            noise.min_scale if has_supplied_noise else noise.min_estimated_scale,
            model.settings.solver.hessian_tolerance,
            noise,
            model.settings.prior,
        )


class Gradients(NamedTuple):
    """−½ ∂J, with a row for each of the segments that were linearized."""

    flux: Array
    """(n, n_pixels): in the rest-frame spectrum. Times the basis, it is that in the scores."""
    nuisance: Array
    """(n, 8): without the priors."""
    continuum: Array
    """(n, n_splines): with the prior, and times L⁻¹ of `SegmentHessians.continuum_factor`."""


@subroutine
def _rescale_hessian(
    segment: int, weight: Array, tolerance: float, hessians: SegmentHessians
) -> None:
    """Scale a Hessian to the present weights, and mark it stale if their pattern has changed."""
    previous_total, total, squares = 1e-30, 1e-30, 0.0
    for block in range(len(weight)):
        previous_total += hessians.block_weight[segment, block]
        total += weight[block]
        squares += weight[block] ** 2 / (hessians.block_weight[segment, block] + 1e-30)
    hessians.scale[segment] = total / previous_total
    if squares * previous_total > (1 + tolerance**2) * total**2:
        hessians.is_stale[segment] = True


@inplace_kernel
def linearize_segments(
    segments: Array, deviation: Array, is_final: bool, data: SegmentData, parameters: Parameters,
    profiles: BlockProfiles, constants: LikelihoodConstants, tables: BroadenedBasis,
    work: LikelihoodWorkspace, hessian_work: HessianWorkspace, jacobian: Jacobian, pixels: PixelFit,
    blocks: BlockFit, gradients: Gradients, hessians: SegmentHessians,
) -> None:  # fmt: skip
    """Evaluate the likelihood of ``segments``, whose scores @ basis are the rows of ``deviation``.

    With ``is_final``, ``pixels`` has a row for each segment and no Hessian is built. Otherwise
    its first row is scratch space, and stale Hessians are rebuilt.
    """
    block_pixels = len(constants.mean) // len(work.taps)
    for index in range(len(segments)):
        segment = segments[index]
        row, veiling = segment * is_final, parameters.nuisance[segment, VEILING]
        precision = data.continuum_precision[segment]
        first, stop = data.first_block[segment], data.stop_block[segment]
        knots = locate_knots(first * block_pixels, stop * block_pixels, data.knot_pixels[segment])
        model, coefficients = pixels.model[row], parameters.continuum[segment]
        write_model(
            segment, data, profiles, veiling, constants.mean, deviation[index],
            constants.instrument_residual, constants.prior.lsf_truncation, work, model, jacobian,
        )  # fmt: skip
        write_inverse_continuum(
            knots, coefficients, jacobian.splines, pixels.inverse_continuum[row]
        )
        write_residuals(
            segment, row, data, constants.variance_profile, constants.noise, work, pixels, blocks
        )
        write_weights(
            segment,
            row,
            data,
            parameters.nuisance[segment, LSF],
            constants.noise,
            constants.min_noise_scale,
            work,
            pixels,
            blocks,
        )
        write_gradient(
            segment, row, data, veiling, work, pixels, blocks, jacobian,
            gradients.flux[index], gradients.nuisance[index],
        )  # fmt: skip
        if is_final:
            continue
        gradient, band = gradients.continuum[index], hessians.continuum_factor[segment]
        write_continuum_gradient(
            knots,
            coefficients,
            jacobian.splines,
            model,
            work.weighted_residual,
            precision,
            gradient,
        )
        block_weight = blocks.weight[segment]
        _rescale_hessian(segment, block_weight, constants.hessian_tolerance, hessians)
        if hessians.is_stale[segment]:
            levels, design, transmission = (
                profiles.lsf_level[segment],
                data.design[segment],
                np.float32(1 - veiling),
            )
            matrix, coupling = hessians.matrix[segment], hessians.coupling[segment]
            gram, size, vector_count = hessian_work.gram, len(matrix), 0
            for position in range(0, len(gram), LANES):
                store(gram, position, broadcast(0))
            for position in range(0, NUISANCE_COUNT * size, LANES):
                store(matrix, 0, position, broadcast(0))
            for block in range(first, stop):
                if not block_weight[block]:
                    continue
                start, columns = block * block_pixels, tables.columns[levels[block], block]
                base_weight = round_weights(
                    start,
                    start + block_pixels,
                    block_weight[block],
                    constants.hessian_tolerance,
                    tables.usable,
                    jacobian.weight,
                )
                add_nuisance_rows(
                    start,
                    design[block],
                    transmission,
                    columns,
                    jacobian,
                    hessian_work.weighted,
                    matrix,
                )
                vector_count = list_corrections(
                    start,
                    base_weight,
                    transmission**2,
                    tables.usable,
                    jacobian.weight,
                    columns,
                    hessian_work,
                    vector_count,
                )
                if base_weight:
                    add_scaled(
                        gram,
                        tables.grams[levels[block], block],
                        base_weight * transmission**2,
                        len(gram),
                    )
            write_continuum_rows(
                knots, levels, design, transmission, tables, jacobian, model, band, coupling
            )
            eliminate_continuum(
                knots.spline_count, precision, vector_count, hessian_work, band, coupling, matrix
            )
            hessians.scale[segment], hessians.is_stale[segment] = 1, False
            for block in range(len(block_weight)):
                hessians.block_weight[segment, block] = block_weight[block]
        for j in range(knots.spline_count):
            for offset in range(1, min(j + 1, SPLINE_ORDER)):
                gradient[j] -= band[j, offset] * gradient[j - offset]
            gradient[j] *= band[j, 0]
