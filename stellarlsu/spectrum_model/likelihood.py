"""The likelihood of a segment: its model, its residuals, their weights, and the gradient.

With the rest-frame spectrum x = mean + scores @ basis + any second source, the LSF kernel K, the
veiling v and the continuum c, the normalized model and residual are

    m = (1 − v) K ∗ x + v + instrument residual,    r = flux / c − m.

The segment adds Σᵢ Wᵢ ρ(rᵢ) to the objective J. The robust loss has ρ′(r) = 2 r u(r), where the
inlier weight u falls linearly in r² from 1 at ``outlier_onset`` to 0 at ``outlier_cutoff``.
Every gradient here is −½ ∂J, so that a Gauss–Newton step solves H step = gradient.
"""

from typing import Final, NamedTuple, Self

import numpy as np

from stellarlsu.numerics import Array
from stellarlsu.numerics.compiled import subroutine
from stellarlsu.numerics.simd import (
    LANES,
    broadcast,
    load,
    load_scalar,
    maximum,
    minimum,
    sqrt,
    store,
    sum_lanes,
    where,
)
from stellarlsu.spectrum_model.continuum import SPLINE_ORDER
from stellarlsu.spectrum_model.lsf import (
    SHIFT_DERIVATIVE,
    VALUE,
    VARIANCE_DERIVATIVE,
    fill_margins,
    write_taps,
)
from stellarlsu.spectrum_model.parameters import (
    BlockProfiles,
    SegmentData,
    expand_by_kind,
)
from stellarlsu.spectrum_model.settings import NoiseSettings

# E[√|z|] for a unit normal deviate z: 2^¼ Γ(¾) / √π.
MEAN_ROOT_DEVIATE: Final = 0.8221789586624588


class PixelFit(NamedTuple):
    """The fit in each pixel, (n_rows, n_pixels). Only a segment's own blocks are written."""

    model: Array
    """m"""
    residual: Array
    """r, which is 0 in masked pixels."""
    inlier_weight: Array
    """u, which is 0 in masked pixels."""
    inverse_continuum: Array
    """1 / c"""

    @classmethod
    def allocate(cls, row_count: int, pixel_count: int) -> Self:
        """Allocate zeros."""
        return cls(*(np.zeros((row_count, pixel_count), np.float32) for _ in cls._fields))


class BlockFit(NamedTuple):
    """The noise model in each block, (n_segments, n_blocks), in normalized flux."""

    noise_variance: Array
    """The typical supplied variance of a pixel."""
    model_variance: Array
    """The variance that the components leave, at the star's labels."""
    noise_scale: Array
    """The local variance of summed residuals, over the sum of those two."""
    outlier_scale: Array
    """The robust local variance of single residuals, over their expected variance."""
    weight: Array
    """1 / (noise_scale (noise_variance + model_variance)). This is W for a pixel of at most that
    variance, and W falls in proportion to a larger one."""
    inlier_fraction: Array
    """The mean of u."""
    shift_information: Array
    """The Fisher information on the block's shift, in 1 / pixels²."""


class Jacobian(NamedTuple):
    """What a segment's Hessian is built from, by pixel. It is reused for one segment at a time."""

    weight: Array
    """W u"""
    shift: Array
    lsf: Array
    veiling: Array
    """The derivatives of m in the shift, the LSF variance and the veiling."""
    splines: Array
    """(4, knot_pixels): the continuum's B-splines over one interval."""

    @classmethod
    def allocate(cls, pixel_count: int, max_knot_pixels: int) -> Self:
        """Allocate without initializing."""
        weight, shift, lsf, veiling = np.empty((4, pixel_count), np.float32)
        return cls(
            weight, shift, lsf, veiling, np.empty((SPLINE_ORDER, max_knot_pixels), np.float32)
        )


class LikelihoodWorkspace(NamedTuple):
    """Scratch arrays, which are reused for one segment at a time."""

    padded_flux: Array
    padded_gradient: Array
    padded_block: Array
    taps: Array
    radii: Array
    variance: Array
    chi2: Array
    weighted_residual: Array
    block_totals: Array
    block_counts: Array

    @classmethod
    def allocate(cls, block_count: int, block_pixels: int, margin: int) -> Self:
        """Allocate for kernels whose radius is below ``margin`` pixels."""
        pixel_count = block_count * block_pixels
        padded_flux, padded_gradient = np.zeros((2, pixel_count + 2 * margin), np.float32)
        variance, chi2, weighted_residual = np.zeros((3, pixel_count), np.float32)
        return cls(
            padded_flux, padded_gradient, np.zeros(block_pixels + 4 * margin, np.float32),
            np.zeros((block_count, 3, 2 * margin), np.float32), np.zeros(block_count, int),
            variance, chi2, weighted_residual, np.zeros(block_count), np.zeros(block_count),
        )  # fmt: skip


@subroutine
def write_model(
    segment: int, data: SegmentData, profiles: BlockProfiles, veiling: float,
    mean: Array, deviation: Array,
    instrument_residual: Array, truncation: float, work: LikelihoodWorkspace, model: Array,
    jacobian: Jacobian,
) -> None:  # fmt: skip
    """Write m and its derivatives in the nuisance parameters."""
    taps, padded, block_pixels = work.taps, work.padded_flux, len(model) // len(work.taps)
    margin = taps.shape[2] // 2
    for pixel in range(0, len(mean), LANES):
        store(padded, margin + pixel, load(mean, pixel) + load(deviation, pixel))
    fill_margins(padded, margin)
    for block in range(data.first_block[segment], data.stop_block[segment]):
        variance, shift = profiles.lsf_variance[segment, block], profiles.shift[segment, block]
        radius = work.radii[block] = write_taps(variance, shift, truncation, taps[block])
        for pixel in range(block * block_pixels, (block + 1) * block_pixels, LANES):
            value = by_shift = by_lsf = broadcast(0)
            for k in range(2 * radius + 1):
                source = load(padded, margin - radius + pixel + k)
                value += load_scalar(taps, block, VALUE, k) * source
                by_shift += load_scalar(taps, block, SHIFT_DERIVATIVE, k) * source
                by_lsf += load_scalar(taps, block, VARIANCE_DERIVATIVE, k) * source
            by_veiling = 1 - value
            store(model, pixel, value + veiling * by_veiling + load(instrument_residual, pixel))
            store(jacobian.shift, pixel, by_shift * (1 - veiling))
            store(jacobian.lsf, pixel, by_lsf * (1 - veiling))
            store(jacobian.veiling, pixel, by_veiling)


@subroutine
def _average_locally(
    totals: Array, counts: Array, first: int, stop: int, settings: NoiseSettings, result: Array
) -> None:
    """Write totals / counts in a triangular window of blocks, shrunk toward the global ratio."""
    total, count, radius = 0.0, 1e-9, settings.smoothing_radius
    for block in range(first, stop):
        total, count = total + load_scalar(totals, block), count + load_scalar(counts, block)
    prior_count = radius * settings.global_scale_weight * max(count / len(totals), 1.0)
    for block in range(first, stop):
        local_total, local_count = prior_count * total / count, prior_count
        for other in range(max(block - radius + 1, first), min(block + radius, stop)):
            taper = radius - abs(other - block)
            local_total += taper * load_scalar(totals, other)
            local_count += taper * load_scalar(counts, other)
        result[block] = local_total / local_count


@subroutine
def write_residuals(
    segment: int, row: int, data: SegmentData, variance_profile: Array, settings: NoiseSettings,
    work: LikelihoodWorkspace, pixels: PixelFit, blocks: BlockFit,
) -> None:  # fmt: skip
    """Write r, its expected variance, and the scale of the outlier test."""
    block_pixels = len(variance_profile) // len(work.taps)
    first, stop = data.first_block[segment], data.stop_block[segment]
    for block in range(first, stop):
        model_variance = blocks.model_variance[segment, block]
        count = precision = roots = broadcast(0)
        for pixel in range(block * block_pixels, (block + 1) * block_pixels, LANES):
            mask, model = load(data.mask, segment, pixel), load(pixels.model, row, pixel)
            inverse = load(pixels.inverse_continuum, row, pixel)
            residual = load(data.flux, segment, pixel) * inverse - model
            # The limits keep squares and their sums within single precision.
            residual = where(mask, 0, minimum(maximum(residual, -1e6), 1e6))
            sigma = minimum(load(data.sigma, segment, pixel) * inverse, 1e4)
            variance = sigma * sigma + model_variance * load(variance_profile, pixel)
            tolerance = settings.line_depth_tolerance * (1 - model)
            chi2 = residual * residual / (variance + tolerance * tolerance)
            store(pixels.residual, row, pixel, residual)
            store(work.variance, pixel, variance)
            store(work.chi2, pixel, chi2)
            count += where(mask, 0, 1)
            precision += where(mask, 0, 1 / (sigma * sigma + model_variance))
            roots += sqrt(sqrt(minimum(chi2, 1e5)))
        work.block_totals[block], work.block_counts[block] = sum_lanes(roots), sum_lanes(count)
        typical_variance = sum_lanes(count) / (sum_lanes(precision) + 1e-30)
        blocks.noise_variance[segment, block] = max(typical_variance - model_variance, 0.0)
    scale = blocks.outlier_scale[segment]
    _average_locally(work.block_totals, work.block_counts, first, stop, settings, scale)
    for block in range(first, stop):
        scale[block] = (scale[block] / MEAN_ROOT_DEVIATE) ** 4


@subroutine
def write_weights(
    segment: int, row: int, data: SegmentData, lsf_variance: float,
    settings: NoiseSettings, min_scale: float,
    work: LikelihoodWorkspace, pixels: PixelFit, blocks: BlockFit,
) -> None:  # fmt: skip
    """Write u, the noise scale and the block weights.

    The scale is measured on the bin sums bₖ of u r, so that it includes the noise and the model
    error that adjacent pixels share. A broad LSF can correlate n bins, so the sums are filtered:
    yₖ = λ yₖ₋₁ + bₖ, with λ = (n − 1) / (n + 1), and the variance of a bin is (1 − λ²) y²,
    over the segment's ``residual_fraction``.
    """
    block_pixels, cutoff = len(work.chi2) // len(work.taps), settings.outlier_cutoff**2
    ramp = 1 / (cutoff - settings.outlier_onset**2)
    first, stop = data.first_block[segment], data.stop_block[segment]
    length = max(settings.correlation_length * np.sqrt(max(lsf_variance, 0.0)) / LANES, 1.0)
    decay, filtered = np.float32((length - 1) / (length + 1)), broadcast(0)
    gain = (1 - decay * decay) / data.residual_fraction[segment]
    for block in range(first, stop):
        slope = ramp / max(blocks.outlier_scale[segment, block], min_scale)
        inliers, squares = broadcast(0), np.float32(0)
        for pixel in range(block * block_pixels, (block + 1) * block_pixels, LANES):
            inlier = minimum(maximum(cutoff * ramp - slope * load(work.chi2, pixel), 0), 1)
            inlier = where(load(data.mask, segment, pixel), 0, inlier)
            store(pixels.inlier_weight, row, pixel, inlier)
            inliers += inlier
            filtered = decay * filtered + inlier * load(pixels.residual, row, pixel)
            total = sum_lanes(filtered)
            squares += total * total
        variance = blocks.noise_variance[segment, block] + blocks.model_variance[segment, block]
        count = sum_lanes(inliers)
        blocks.inlier_fraction[segment, block] = count / block_pixels
        work.block_totals[block] = squares * gain / (variance * LANES) if count else 0.0
        work.block_counts[block] = count / LANES
        blocks.weight[segment, block] = 1 / variance if count else 0.0
    scale = blocks.noise_scale[segment]
    _average_locally(work.block_totals, work.block_counts, first, stop, settings, scale)
    for block in range(first, stop):
        noise, model = blocks.noise_variance[segment, block], blocks.model_variance[segment, block]
        min_variance = min_scale * noise + settings.min_scale * model
        blocks.weight[segment, block] /= max(scale[block], min_variance / (noise + model))


@subroutine
def write_gradient(
    segment: int, row: int, data: SegmentData, veiling: float,
    work: LikelihoodWorkspace, pixels: PixelFit, blocks: BlockFit, jacobian: Jacobian,
    flux_gradient: Array, nuisance_gradient: Array,
) -> None:  # fmt: skip
    """Write the gradient in the nuisance parameters, and in x, which is (1 − v) Kᵀ (W u r)."""
    taps, padded, buffer = work.taps, work.padded_gradient, work.padded_block
    block_pixels, margin = len(flux_gradient) // len(taps), taps.shape[2] // 2
    for pixel in range(0, len(padded), LANES):
        store(padded, pixel, broadcast(0))
    gradient = broadcast(0)
    for block in range(data.first_block[segment], data.stop_block[segment]):
        start, radius, block_weight = (
            block * block_pixels,
            work.radii[block],
            blocks.weight[segment, block],
        )
        typical_variance = (
            blocks.noise_variance[segment, block] + blocks.model_variance[segment, block]
        )
        by_shift = by_lsf = by_veiling = information = broadcast(0)
        for pixel in range(start, start + block_pixels, LANES):
            weight = block_weight * load(pixels.inlier_weight, row, pixel)
            weight *= minimum(typical_variance / load(work.variance, pixel), 1)
            weighted, slope = (
                weight * load(pixels.residual, row, pixel),
                load(jacobian.shift, pixel),
            )
            store(jacobian.weight, pixel, weight)
            store(work.weighted_residual, pixel, weighted)
            store(buffer, 2 * margin + pixel - start, weighted * (1 - veiling))
            information += weight * slope * slope
            by_shift += weighted * slope
            by_lsf += weighted * load(jacobian.lsf, pixel)
            by_veiling += weighted * load(jacobian.veiling, pixel)
        blocks.shift_information[segment, block] = sum_lanes(information)
        gradient += load(data.design, segment, block, 0) * expand_by_kind(
            sum_lanes(by_shift), sum_lanes(by_lsf), sum_lanes(by_veiling)
        )
        extent = (radius + LANES - 1) // LANES * LANES
        for offset in range(-extent, block_pixels + extent, LANES):
            total = load(padded, margin + start + offset)
            for k in range(2 * radius + 1):
                total += load_scalar(taps, block, VALUE, k) * load(
                    buffer, 2 * margin + offset + radius - k
                )
            store(padded, margin + start + offset, total)
    store(nuisance_gradient, 0, gradient)
    before = after = broadcast(0)
    for pixel in range(0, len(flux_gradient), LANES):
        store(flux_gradient, pixel, load(padded, margin + pixel))
    # The margins of x repeat its end pixels.
    for pixel in range(0, margin, LANES):
        before += load(padded, pixel)
        after += load(padded, margin + len(flux_gradient) + pixel)
    flux_gradient[0] += sum_lanes(before)
    flux_gradient[len(flux_gradient) - 1] += sum_lanes(after)
