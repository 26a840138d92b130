"""Whether a star's segments and wavelength regions agree on its labels.

A star's data are divided into subsets, and each is fitted alone. The subsets are its exposures or
arms; or else ``region_count`` wavelength regions with equal line information. For each
subset k and label, with the variance vₖ and the weighted mean ℓ̄ₖ ± √v̄ₖ of the other subsets,

    z = |ℓₖ − ℓ̄ₖ| / √(vₖ + v̄ₖ).

The variances are the formal ones plus any secondary mode's. With the subset's weight
 w = v̄ₖ / (vₖ + v̄ₖ), the label's variance grows by
the largest w (1 − w) (z² − ``expected_deviation``²) (vₖ + v̄ₖ), if that is positive.

A normalization that removes the fraction κ of the broad features also alters the lines in them.
It adds (``flattening_error`` κ)² times the formal variance.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from stellarlsu.core.conventions import compute_doppler_factor
from stellarlsu.numerics import Array
from stellarlsu.spectrum_model.knots import compute_default_knot_pixels
from stellarlsu.spectrum_model.result import FitResult
from stellarlsu.spectrum_model.solver import Solver


class Consistency(NamedTuple):
    """One value for each star."""

    deviation: Array
    """The largest z, or 0 if the subsets were not fitted."""
    max_deviation: Array
    wavelength_range: Array
    """(n_stars, 2): the rest wavelengths of the subset that has it, in Å."""
    variance: Array
    """(n_stars, n_labels): what the disagreement adds to the variance of each label."""

    @property
    def is_inconsistent(self) -> Array:
        """Whether the deviation exceeds its limit."""
        return self.deviation > self.max_deviation

    def describe(self, star: int) -> str:
        """Return the reason of the flag."""
        low, high = self.wavelength_range[star]
        return (
            f"The labels of the segment or region from {low:.0f} to {high:.0f} Angstrom differ "
            f"from those of the rest by {self.deviation[star]:.1f} sigma "
            f"(limit {self.max_deviation[star]:g})."
        )


class _Subsets(NamedTuple):
    """The rows of all subsets, in order. A segment that spans two regions has a row in each."""

    segment: Array
    subset_index: Array
    """The number of the subset within its star."""
    wavelength_range: Array
    """(n_rows, 2): the rest wavelengths to which the segment is cut, in Å."""


def measure_consistency(fit: FitResult, compares_subsets: bool) -> Consistency:
    """Compare the subsets of each star that has several segments, or whose residuals suggest it."""
    settings, star_count = fit.model.settings.consistency, len(fit.labels)
    information = fit.blocks.shift_information.sum(axis=1) + 1e-30
    flattening = fit.segments.reduce_segments(information * fit.segments.flattening)[:, None]
    flattening /= fit.segments.reduce_segments(information)[:, None]
    result = Consistency(
        np.zeros(star_count),
        np.full(star_count, settings.max_deviation),
        np.full((star_count, 2), np.nan),
        np.zeros_like(fit.labels),
    )
    if len(stars := np.flatnonzero(_find_suspects(fit) if compares_subsets else [])):
        _compare_subsets(fit, stars, result)
    result.variance[:] += (settings.flattening_error * flattening) ** 2 * np.linalg.diagonal(
        fit.covariance
    )
    return result


def _find_suspects(fit: FitResult) -> Array:
    settings = fit.model.settings.consistency
    is_tested = np.bincount(fit.segments.star) > 1
    is_tested |= fit.prior.scatter_scale > settings.screening_scatter_scale
    is_tested |= measure_label_drift(fit) > settings.screening_drift
    return is_tested & fit.has_lines


def measure_label_drift(fit: FitResult) -> Array:
    """Return a change-point statistic of the labels along each spectrum, without another fit.

    With the gradient u_b of the log likelihood in a label from block b, its cumulative sum U_b, and
    the cumulative fraction F_b of the line information, it is the largest |U_b − F_b U| / √Σ u_b².
    For one set of labels, that has about Kolmogorov's distribution.
    """
    segments, block_count = fit.segments, fit.model.layout.block_count
    basis = fit.model.components.basis[: len(fit.model.basis)]
    flux_gradient = segments.reduce_segments(fit.flux_gradient)
    score_gradient = flux_gradient.reshape(len(fit.labels), block_count, -1).swapaxes(0, 1) @ (
        basis.reshape(len(basis), block_count, -1).transpose(1, 2, 0)
    )
    gradient = score_gradient.swapaxes(0, 1) @ _differentiate_scores(fit)
    information = np.cumsum(segments.reduce_segments(fit.blocks.shift_information), axis=1)
    fraction, total = information / (information[:, -1:] + 1e-300), np.cumsum(gradient, axis=1)
    drift = abs(total - fraction[..., None] * total[:, -1:]).max(axis=1)
    return (drift / (np.linalg.norm(gradient, axis=1) + 1e-30)).max(axis=1)


def _differentiate_scores(fit: FitResult) -> Array:
    """Return the change of the emulator's scores over one formal σ of each label, (n, K, L)."""
    steps = np.sqrt(np.linalg.diagonal(fit.covariance))[:, None] * np.eye(fit.labels.shape[1])
    labels = fit.labels[:, None] + np.pad(steps, [(0, 0), (1, 0), (0, 0)])
    scores = fit.model.emulator.predict_scores(labels.reshape(-1, labels.shape[2]))
    scores = scores.reshape(*labels.shape[:2], -1).astype(np.float32)
    return (scores[:, 1:] - scores[:, :1]).mT


def _compare_subsets(fit: FitResult, stars: Array, result: Consistency) -> None:
    """Write the rows of ``stars`` in ``result``."""
    settings = fit.model.settings.consistency
    divisions = [_divide_star(fit, star) for star in stars]
    subsets = _Subsets(*map(np.concatenate, zip(*divisions, strict=True)))
    row_star = fit.segments.star[subsets.segment]
    is_first = (np.diff(row_star, prepend=-1) != 0) | (
        np.diff(subsets.subset_index, prepend=-1) != 0
    )
    labels, variance = _fit_subsets(fit, subsets, is_first)
    star, starts = row_star[is_first], np.flatnonzero(is_first)
    precision_sum, weighted_sum = np.zeros((2, *fit.labels.shape))
    np.add.at(precision_sum, star, 1 / variance)
    np.add.at(weighted_sum, star, labels / variance)
    weight = 1 / (variance * precision_sum[star])
    # In terms of the mean of all the subsets, which stays finite if there is only one.
    squared_offset = (labels - (weighted_sum[star] / precision_sum[star])) ** 2
    squared_z = squared_offset / (variance * (1 - weight) + 1e-12 * variance)
    excess = np.maximum(squared_z - settings.expected_deviation**2, 0)
    np.maximum.at(result.variance, star, excess * weight * variance)
    deviation = np.sqrt(squared_z.max(axis=1))
    np.maximum.at(result.deviation, star, deviation)
    low, high = subsets.wavelength_range.T
    ranges = np.column_stack([np.minimum.reduceat(low, starts), np.maximum.reduceat(high, starts)])
    is_largest = deviation == result.deviation[star]
    result.wavelength_range[star[is_largest]] = ranges[is_largest]


def _divide_star(fit: FitResult, star: int) -> _Subsets:
    layout, data = fit.model.layout, fit.data
    rows = np.flatnonzero(data.star == star)
    rows = rows[fit.blocks.inlier_fraction[rows].any(axis=1)]
    ranges = layout.edges[np.column_stack([data.first_pixel[rows], data.stop_pixel[rows]])]
    # An order belongs to the nth exposure if n earlier orders contain its center.
    centers, is_order = ranges.mean(axis=1, keepdims=True), data.is_order[rows]
    contains = (centers > ranges[:, 0]) & (centers < ranges[:, 1]) & is_order
    index = np.where(is_order, np.tril(contains, -1).sum(axis=1), len(rows) + np.arange(len(rows)))
    if len(np.unique(index)) == 1:
        information = np.cumsum(fit.blocks.shift_information[rows].sum(axis=0))
        count = fit.model.settings.consistency.region_count
        quantiles = information[-1] * np.arange(1, count) / count
        inner = np.interp(quantiles, information, layout.edges[:: layout.block_pixels][1:])
        edges = pairwise([0, *inner, np.inf])
        ranges = np.vstack([np.clip(ranges, low, high) for low, high in edges])
        rows, index = np.tile(rows, count), np.repeat(np.arange(count), len(rows))
    order = np.argsort(index, stable=True)
    order = order[ranges[order, 0] < ranges[order, 1]]
    return _Subsets(rows[order], index[order], ranges[order])


def _fit_subsets(fit: FitResult, subsets: _Subsets, is_first: Array) -> tuple[Array, Array]:
    """Return each subset's labels and variances. ``is_first`` marks the row at which it begins."""
    model, segments = fit.model, fit.segments
    batch, velocity = (
        segments.observations.batch[subsets.segment],
        segments.velocity[subsets.segment],
    )
    low, high = subsets.wavelength_range.T * compute_doppler_factor(velocity) / batch.stretch
    batch = batch.replace(
        mask=batch.mask | (batch.grid < low[:, None]) | (batch.grid > high[:, None]),
        sigma=batch.sigma if segments.observations.has_supplied_noise else None,
        velocity=velocity,
        medium="vacuum",
        shifted=False,
        info={"piece": (~is_first).astype(int).tolist()},
    )
    solver, settings = Solver(model, batch, segments.exclude), model.settings.consistency
    solver.settings = solver.settings._replace(
        label_tolerance=settings.label_tolerance,
        decrement_tolerance=settings.decrement_tolerance,
        max_iterations=settings.max_iterations,
    )
    # A subset needs no more than its whole segment did.
    is_plain = np.isnan(segments.nebular_velocity) & (
        fit.data.knot_pixels
        == compute_default_knot_pixels(model, fit.data.stop_pixel - fit.data.first_pixel)
    )
    solver.segments.is_refined[solver.segments.segment_of_row] = is_plain[subsets.segment]
    separate = solver.solve()
    return separate.labels, np.linalg.diagonal(separate.covariance) + separate.mode_variance
