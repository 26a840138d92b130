"""What follows from the spacing of a continuum's knots, and a least-squares fit of its splines."""

from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
lazy from scipy.interpolate import BSpline
lazy from scipy.linalg import solveh_banded

from stellarlsu.numerics import Array
from stellarlsu.spectrum_model.continuum import SPLINE_ORDER
from stellarlsu.spectrum_model.layout import BIN_PIXELS
from stellarlsu.spectrum_model.model import SpectrumModel


def round_to_bins(pixel_count: Array | float) -> Array:
    """Return the nearest positive multiple of a bin's length."""
    return BIN_PIXELS * np.maximum(np.rint(pixel_count / BIN_PIXELS), 1).astype(int)


def compute_default_knot_pixels(model: SpectrumModel, length: Array) -> Array:
    """Return the knot spacing of segments of ``length`` pixels, before any evidence."""
    prior = model.settings.prior
    spacing = prior.knot_spacing_kms / model.layout.pixel_kms
    return round_to_bins(np.minimum(spacing, length / prior.min_knot_intervals))


def compute_min_knot_pixels(model: SpectrumModel) -> int:
    """Return the closest spacing that a refined continuum can have: two bins or more."""
    spacing = model.settings.continuum.min_knot_spacing_kms / model.layout.pixel_kms
    return max(int(round_to_bins(spacing)), 2 * BIN_PIXELS)


def compute_curvature_precision(model: SpectrumModel, knot_pixels: Array | int) -> Array:
    """Return the prior precision of the coefficients' second differences."""
    prior = model.settings.prior
    spacing = np.minimum(knot_pixels * model.layout.pixel_kms / prior.knot_spacing_kms, 1)
    return (spacing / prior.continuum_curvature) ** 2


def compute_residual_fraction(
    model: SpectrumModel, length: Array, knot_pixels: Array | int
) -> Array:
    """Return the fraction of the bins in ``length`` pixels that the splines do not take."""
    spline_count = length / knot_pixels + SPLINE_ORDER - 1
    return np.maximum(
        1 - spline_count * BIN_PIXELS / length, model.settings.noise.min_residual_fraction
    )


class SplineFit(NamedTuple):
    """The solution of `fit_splines`."""

    coefficients: Array
    """(n_rows, n_splines), for knots from pixel 0 on."""
    residual: Array
    """(n_rows, n_bins): the values less the splines."""


@cache
def _tabulate_splines(knot_bins: int) -> Array:
    """Return the splines at the centers of one interval's bins, (knot_bins, 4)."""
    return BSpline.design_matrix(
        (np.arange(knot_bins) + 1 / 2) / knot_bins,
        np.arange(1.0 - SPLINE_ORDER, SPLINE_ORDER + 1),
        SPLINE_ORDER - 1,
    ).toarray()


def fit_splines(
    values: Array, weight: Array, knot_pixels: int, precision: Array | float
) -> SplineFit:
    """Minimize Σₖ wₖ (yₖ − Σⱼ aⱼ Sⱼ(k))² + ``precision`` Σⱼ (aⱼ₋₁ − 2aⱼ + aⱼ₊₁)² for each row.

    ``values`` y and ``weight`` w are (n_rows, n_bins), and the splines S are evaluated at the
    centers of the bins. All rows form one banded system.
    """
    knot_bins, row_count = knot_pixels // BIN_PIXELS, len(values)
    mean = (np.vecdot(weight, values) / (weight.sum(axis=1) + 1e-300))[:, None]
    values = values - mean
    padding = (0, 0), (0, -values.shape[1] % knot_bins)
    weight, weighted = (
        np.pad(each, padding).reshape(-1, knot_bins) for each in (weight, weight * values)
    )
    splines = _tabulate_splines(knot_bins)
    interval_count = len(weight) // row_count
    band = np.zeros((SPLINE_ORDER, row_count, interval_count + SPLINE_ORDER - 1))
    right_side = np.zeros(band.shape[1:])
    for j in range(SPLINE_ORDER):
        columns = slice(j, j + interval_count)
        right_side[:, columns] += (weighted @ splines[:, j]).reshape(row_count, -1)
        products = (splines[:, j:] * splines[:, [j]]).T @ weight.T
        band[: SPLINE_ORDER - j, :, columns] += products.reshape(-1, row_count, interval_count)
    stencil = np.array([1, -2, 1])
    for j in range(len(stencil)):
        products = precision * stencil[j] * stencil[j:]
        band[: len(products), :, j : j + interval_count + 1] += products[:, None, None]
    # A spline without data would make the system singular.
    band[0] += 1e-9 * (1 + band[0])
    coefficients = solveh_banded(
        band.reshape(SPLINE_ORDER, -1), right_side.ravel(), lower=True, check_finite=False
    ).reshape(row_count, -1)
    fitted = sliding_window_view(coefficients, SPLINE_ORDER, axis=1) @ splines.T
    return SplineFit(
        coefficients + mean, values - fitted.reshape(row_count, -1)[:, : values.shape[1]]
    )
