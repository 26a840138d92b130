"""The unknowns of the fit, and the constants of each segment's likelihood."""

from typing import Final, NamedTuple

import numpy as np

from stellarlsu.numerics import Array
from stellarlsu.numerics.compiled import subroutine
from stellarlsu.numerics.simd import LANES, Vector, get_lane_indices, where

# A segment's nuisance parameters are one vector. These are the indices at which each kind starts:
# the Legendre coefficients of the shift (a cubic, in pixels) and of the added LSF variance (a
# quadratic, in pixels²), and the veiling.
SHIFT: Final = 0
LSF: Final = 4
VEILING: Final = 7
NUISANCE_COUNT: Final = LANES


@subroutine
def expand_by_kind(shift: float, lsf: float, veiling: float) -> Vector:
    """Return the vector that has, for each nuisance parameter, the value of its kind."""
    index = get_lane_indices()
    return where(index < LSF, shift, where(index < VEILING, lsf, veiling))


def build_nuisance_design(position: Array) -> Array:
    """Return each nuisance parameter's polynomial, (..., 8), at positions from −1 to 1."""
    legendre = np.polynomial.legendre.legvander(position.astype(np.float32), LSF - SHIFT - 1)
    kinds = legendre, legendre[..., : VEILING - LSF], legendre[..., :1]
    return np.ascontiguousarray(np.concatenate(kinds, axis=-1))


class Parameters(NamedTuple):
    """The unknowns. A star's segments share its labels and scores."""

    labels: Array
    """(n_stars, n_labels)"""
    scores: Array
    """(n_stars, n_components)"""
    nuisance: Array
    """(n_segments, 8)"""
    continuum: Array
    """(n_segments, n_splines): the B-spline coefficients of the log continuum."""


class SegmentData(NamedTuple):
    """The segments on the model's grid. A segment is one exposure, arm or echelle order.

    Arrays of pixels and of blocks have a row for each segment, and the others an element.
    """

    flux: Array
    sigma: Array
    mask: Array
    star: Array
    """The index of the star. A star's segments are consecutive."""
    first_pixel: Array
    stop_pixel: Array
    """The range of the unmasked pixels when the fit began."""
    first_block: Array
    stop_block: Array
    """The blocks that hold that range. The fit reads no others."""
    knot_pixels: Array
    """The spacing of the continuum's knots, a whole number of bins, from pixel 0 on."""
    design: Array
    """(n_segments, n_blocks, 8): see `build_nuisance_design`."""
    smoothing: Array
    """In each block, the variance of the Gaussian that the data were smoothed with, in pixels²."""
    overlap: Array
    """In each block, the number of the star's segments, which share the model's error there."""
    continuum_precision: Array
    """That of the second differences of its coefficients. It is lower for a blaze function."""
    residual_fraction: Array
    """The fraction of the bins' degrees of freedom that the continuum leaves to the residuals."""
    distortion_scale: Array
    """The factor, up to 1, on the priors of the polynomials' higher terms."""
    is_order: Array


class BlockProfiles(NamedTuple):
    """The nuisance polynomials in each block, (n_segments, n_blocks), with any calibration."""

    shift: Array
    lsf_variance: Array
    """The variance that the model is convolved with. It includes the data's ``smoothing``."""
    lsf_level: Array
    """The index of the nearest tabulated variance."""
