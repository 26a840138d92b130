"""The evidence for a second source: a screen of all stars, and a score test of the suspects.

A candidate with the color g = exp(β ξ), scaled to a mean of 1, and the fraction f of the light
changes a star's spectrum x by f g (y − x), apart from the continuum. With U and V of that spectrum
(see `secondary_equations`), and f uniform between its limits, its posterior odds are about

    prior odds × min(1, √(2π / t V) / range of f) × max over f of exp(t (f U − f² V / 2)),

where t = 1 / (1 + ``fraction_error``² V), and U is first corrected for ``blended_bias``.
"""

from typing import NamedTuple

import numpy as np

from stellarlsu.numerics import Array
from stellarlsu.spectrum_model.layout import BIN_PIXELS
from stellarlsu.spectrum_model.result import FitResult
from stellarlsu.spectrum_model.secondary_equations import build_amplitude_equations
from stellarlsu.spectrum_model.secondary_settings import SecondarySettings
from stellarlsu.spectrum_model.secondary_templates import SecondaryTemplates


class Suspect(NamedTuple):
    """The result of one star's score test."""

    star: int
    log_odds: float
    """Of all its candidates together."""
    type_index: int
    lag_index: int
    fraction: float
    """These three describe its most probable candidate."""
    label_variance: Array
    """(n_labels,): the posterior mean of the squared change in the labels that a source makes."""


class _Screen(NamedTuple):
    """The screen's statistics, (n_stars, n_candidates)."""

    gradient: Array
    """U"""
    variance: Array
    """A rough V: a multiple of `_measure_power`."""
    overlap: Array
    """From 0 for resolved lines to 1 for blended ones: see `compute_overlap`."""
    scale: Array
    """1 / the mean of g over the star's pixels."""


class _Evidence(NamedTuple):
    """Each candidate's result, (n_stars, n_candidates)."""

    log_factor: Array
    """The logarithm of its Bayes factor."""
    fraction: Array


def find_suspects(fit: FitResult, templates: SecondaryTemplates) -> list[Suspect]:
    """Screen the stars that have lines, and test those that may have a second source."""
    settings, log_prior = fit.model.settings.secondary, templates.log_prior.ravel()
    star_slopes = templates.compute_star_slopes(fit.labels).astype(np.float32)
    color = np.exp(star_slopes[:, None] * templates.coordinate)
    screen = _screen_stars(fit, templates, color)
    log_odds = log_prior + _compute_evidence(settings, *screen[:3]).log_factor
    is_suspect = fit.has_lines & (_sum_odds(log_odds) > settings.screen_log_odds)
    if not len(stars := np.flatnonzero(is_suspect)):
        return []
    candidates = np.argsort(-log_odds[stars], axis=1)[:, : settings.candidate_count]
    cells, (types, lags) = (stars[:, None], candidates), np.divmod(candidates, len(templates.lags))

    def build_spectra(index: int) -> Array:
        spectra = templates.colors[types[index]] * (1 - fit.rest_flux[stars[index]])
        spectra += templates.depths[types[index], lags[index]]
        spectra *= color[stars[index]]
        return spectra

    equations = build_amplitude_equations(fit, stars, map(build_spectra, range(len(stars))))
    scale = screen.scale[cells]
    log_factor, fraction = _compute_evidence(
        settings,
        scale * equations.gradient,
        scale**2 * np.linalg.diagonal(equations.hessian),
        screen.overlap[cells],
    )
    log_odds = log_prior[candidates] + log_factor
    total = _sum_odds(log_odds)
    probability = np.exp(log_odds - np.logaddexp(0, total)[:, None])
    amplitude = scale * np.minimum(settings.fraction_factor * fraction, settings.max_fraction)
    variance = np.matvec(equations.label_response**2, amplitude**2 * probability)
    best = np.arange(len(stars)), log_odds.argmax(axis=1)
    return list(
        map(
            Suspect,
            stars.tolist(),
            total,
            types[best],
            lags[best],
            fraction[best],
            variance,
            strict=True,
        )
    )


def compute_line_variance(fit: FitResult) -> Array:
    """Return about the variance of the profile of each star's lines, in pixels²."""
    return fit.model.lsf_variance + fit.segments.reduce_segments(fit.line_width, np.minimum) ** 2


def compute_overlap(offset: Array, line_variance: Array) -> Array:
    """Return a line's value at ``offset`` pixels over its peak, for `compute_line_variance`."""
    return np.exp(-(offset**2) / (2 * line_variance))


def _sum_odds(log_odds: Array) -> Array:
    """Return ln Σ exp over the last axis."""
    peak = log_odds.max(axis=-1)
    return peak + np.log(np.exp(log_odds - peak[..., None]).sum(axis=-1))


def _compute_evidence(
    settings: SecondarySettings, gradient: Array, variance: Array, overlap: Array
) -> _Evidence:
    """Weigh candidates by their U and V, and their `_Screen.overlap`."""
    low, high = settings.min_trial_fraction, settings.max_fraction
    variance = np.maximum(variance, 1e-30)
    gradient = gradient - settings.blended_bias * overlap * np.sqrt(variance)
    fraction = np.clip(gradient / variance, low, high)
    tempering = 1 / (1 + settings.fraction_error**2 * variance)
    occam = np.minimum(np.sqrt(2 * np.pi / (tempering * variance)) / (high - low), 1)
    gain = tempering * fraction * (gradient - fraction * variance / 2)
    return _Evidence(gain + np.log(occam), fraction)


def _screen_stars(fit: FitResult, templates: SecondaryTemplates, color: Array) -> _Screen:
    """Apply the screen. ``color``, (n_stars, n_pixels), is each star's factor of g."""
    model, settings, segments = fit.model, fit.model.settings.secondary, fit.segments
    type_count, lag_count, pixel_count = templates.depths.shape
    weight = segments.reduce_segments(fit.blocks.weight * fit.blocks.inlier_fraction)
    coverage = np.minimum(segments.reduce_segments(fit.blocks.inlier_fraction), 1) + 1e-9
    coverage /= (block_count := coverage.sum(axis=1, keepdims=True))
    centers = slice(model.block_pixels // 2, None, model.block_pixels)
    mean_color = (coverage * color[:, centers]) @ templates.colors[:, centers].T
    weighted = segments.reduce_segments(fit.flux_gradient) * color
    gradient = weighted @ templates.depths.reshape(-1, pixel_count).T
    weighted *= 1 - fit.rest_flux
    gradient += np.repeat(weighted @ templates.colors.T, lag_count, axis=1)
    line_variance = compute_line_variance(fit)[:, None]
    lags = np.tile(templates.lags / model.layout.pixel_kms, type_count)
    overlap = compute_overlap(lags, line_variance)
    noise = np.sqrt(block_count / (weight.sum(axis=1, keepdims=True) + 1e-30))
    resolved = settings.resolved_variance_ratio
    ratio = resolved + overlap * np.minimum(settings.blended_variance_slope * noise - resolved, 0)
    # The power is that of lines without the star's added LSF.
    ratio *= (model.lsf_variance + 1) / line_variance
    variance = ratio * _measure_power(fit.rest_flux, templates, color, weight)
    scale = np.repeat(1 / mean_color, lag_count, axis=1)
    return _Screen(scale * gradient, scale**2 * variance, overlap, scale)


def _measure_power(
    flux: Array, templates: SecondaryTemplates, color: Array, weight: Array
) -> Array:
    """Return Σ W g² (y − 1)² for each star and candidate, from one pixel of each bin.

    The projections on g times the star's line depths, and their first and second differences, are
    removed. ``weight``, (n_stars, n_blocks), is W.
    """
    before, center, after = (slice(k, None, BIN_PIXELS) for k in range(3))
    left, middle, right = flux[:, before], flux[:, center], flux[:, after]
    shapes = np.stack([middle - 1, right - left, left + right - 2 * middle], axis=1)
    weight = np.repeat(weight.astype(np.float32), middle.shape[1] // weight.shape[1], axis=1)
    weight *= BIN_PIXELS * color[:, center] ** 2
    weighted = weight[:, None] * shapes
    colors, depths = templates.colors[:, center], templates.depths[..., center]
    power = np.tensordot(weight, depths**2, (1, 2))
    products = np.tensordot(weighted, colors[:, None] * depths, (2, 2)).swapaxes(1, 2)
    grams = np.tensordot(weighted[:, None] * shapes[:, :, None], colors**2, (3, 1))
    inverse = np.linalg.inv(np.moveaxis(grams, 3, 1) + np.eye(shapes.shape[1]))
    return (power - (products * (inverse @ products)).sum(axis=2)).reshape(len(flux), -1)
