"""The fit of two sources, for the stars in which the search detects a second one.

The solver converges with the second source held fixed. A Gauss–Newton step in the source's
amplitude, velocity, slope and labels follows, with the star's parameters eliminated, and so on.
"""

from typing import Final

import numpy as np

from stellarlsu.numerics import Array
from stellarlsu.spectrum_model.continuum import locate_knots
from stellarlsu.spectrum_model.result import FitResult
from stellarlsu.spectrum_model.secondary_equations import (
    build_amplitude_equations,
    differentiate_flux,
    differentiate_scores,
)
from stellarlsu.spectrum_model.secondary_search import (
    Suspect,
    compute_line_variance,
    compute_overlap,
    find_suspects,
)
from stellarlsu.spectrum_model.secondary_templates import SecondaryTemplates
from stellarlsu.spectrum_model.solver import Solver

# The indices of a source's parameters. The velocity offset is in pixels, and the labels come last.
_AMPLITUDE: Final = 0
_OFFSET: Final = 1
_SLOPE: Final = 2
_LABELS: Final = 3


def fit_secondaries(solver: Solver, fit: FitResult, templates: SecondaryTemplates) -> None:
    """Search ``fit``, the result of ``solver``, for second sources, and update it in place.

    A star with enough evidence is fitted with two sources, and keeps that fit if the second is
    bright enough. Any other suspect has the labels of a single star, and their variance gains
    the mean squared change that a second source would make.
    """
    settings, sources = fit.model.settings.secondary, []
    for suspect in find_suspects(fit, templates):
        fit.secondary.log_odds[suspect.star] = suspect.log_odds
        if suspect.log_odds > settings.min_log_odds:
            sources.append(_Source(fit, templates, suspect))
        else:
            fit.mode_variance[suspect.star] += suspect.label_variance
    single_labels, active = fit.labels.copy(), sources
    for _ in range(settings.max_refits):
        if not active:
            break
        for source in active:
            source.write_light()
        solver.refit(stars := np.array([source.star for source in active]))
        spectra = (source.differentiate_light() for source in active)
        for source, *equations in zip(
            active, *build_amplitude_equations(fit, stars, spectra), strict=True
        ):
            source.step_parameters(*equations)
        active = [source for source in active if source.is_active]
    rejected = [source for source in sources if not source.is_detected]
    for source in rejected:
        source.label_variance = (fit.labels[source.star] - single_labels[source.star]) ** 2
        source.remove_light()
    for source in sources:
        fit.mode_variance[source.star] += np.nan_to_num(source.label_variance)
    if rejected:
        solver.refit(np.array([source.star for source in rejected]))


class _Source:
    """The parameters of one star's second source.

    Attributes
    ----------
    star : int
    label_variance : ndarray, (n_labels,)
        What the uncertainty of these parameters adds to the variance of the star's labels.
    is_active : bool
        False once the parameters have converged, or head for too faint a source.
    """

    def __init__(self, fit: FitResult, templates: SecondaryTemplates, suspect: Suspect) -> None:
        self._fit, self._templates, self.star = fit, templates, suspect.star
        self.label_variance, self.is_active = suspect.label_variance, True
        self._rows = np.flatnonzero(fit.data.star == self.star)
        self._pixels = np.flatnonzero(fit.pixels.inlier_weight[self._rows].any(axis=0))
        self._coordinate = templates.coordinate - templates.coordinate[self._pixels].mean()
        star_slope = templates.compute_star_slopes(fit.labels[self.star, None])[0]
        self._values = self._prior_mean = np.r_[
            suspect.fraction / (1 - suspect.fraction),
            templates.lags[suspect.lag_index] / fit.model.layout.pixel_kms,
            templates.slopes[suspect.type_index] + star_slope,
            templates.labels[suspect.type_index],
        ]
        self._level = np.zeros_like(self._coordinate)
        self._is_brighter = self._was_swapped = False

    @property
    def is_detected(self) -> bool:
        """Whether the source in the fit is bright enough."""
        fit, settings = self._fit, self._fit.model.settings.secondary
        offset = fit.secondary.velocity_offset[self.star] / fit.model.layout.pixel_kms
        overlap = compute_overlap(offset, compute_line_variance(fit)[self.star])
        limits = settings.min_resolved_fraction, settings.min_blended_fraction
        return bool(fit.secondary.fraction[self.star] >= np.interp(overlap, (0, 1), limits))

    def write_light(self) -> None:
        """Put the source into the fit."""
        if self._is_brighter:
            self._swap_with_star()
        fit, values, light = self._fit, self._values, self._fit.secondary
        color = np.exp(values[_SLOPE] * self._coordinate, dtype=np.float32)
        level = color * np.float32(values[_AMPLITUDE] / color[self._pixels].mean())
        offset = light.velocity_offset[self.star] = values[_OFFSET] * fit.model.layout.pixel_kms
        rest_flux = self._templates.synthesize(values[None, _LABELS:])
        light.flux[self.star] = level * self._templates.shift_flux(rest_flux, offset)[0]
        light.fraction[self.star] = (level / (1 + level))[self._pixels].mean()
        self._rescale_continua(level)

    def remove_light(self) -> None:
        """Take the source out of the fit."""
        light = self._fit.secondary
        light.flux[self.star] = 0
        light.fraction[self.star] = light.velocity_offset[self.star] = np.nan
        self._rescale_continua(np.zeros_like(self._level))

    def _swap_with_star(self) -> None:
        """Exchange the labels and velocities of the two, so that the star is the brighter."""
        fit, rows, values = self._fit, self._rows, self._values
        star_labels = fit.labels[self.star].copy()
        self._values = self._prior_mean = np.r_[
            values[_AMPLITUDE], -values[_OFFSET:_LABELS], star_labels
        ]
        self._is_brighter, self._was_swapped = False, True
        fit.labels[self.star] = values[_LABELS:]
        fit.scores[self.star] = fit.model.emulator.predict_scores(values[None, _LABELS:])[0]
        fit.segments.velocity[rows] += values[_OFFSET] * fit.model.layout.pixel_kms
        fit.segments.resample(rows, fit.line_width[rows] ** 2 - 1)

    def _rescale_continua(self, level: Array) -> None:
        """Keep the total flux as the source's continuum changes to ``level`` times the star's."""
        fit = self._fit
        change, self._level = np.log((1 + level) / (1 + self._level)), level
        for row in self._rows:
            spacing, coefficients = fit.data.knot_pixels[row], fit.parameters.continuum[row]
            start = fit.data.first_block[row] * fit.model.block_pixels
            first_knot = locate_knots(start, start + 1, spacing).first_knot
            peaks = first_knot + spacing * np.arange(-1, len(coefficients) - 1)
            coefficients -= change.take(peaks, mode="clip")

    def step_parameters(self, gradient: Array, hessian: Array, label_response: Array) -> None:
        """Take a damped Gauss–Newton step, which `write_light` then puts into the fit.

        The arguments are the star's `AmplitudeEquations` for `differentiate_light`.
        """
        fit, values, settings = self._fit, self._values, self._fit.model.settings.secondary
        sigma = np.r_[
            settings.fraction_step * (1 + values[_AMPLITUDE]) ** 2,
            fit.line_width[self._rows].min(),
            settings.slope_sigma,
            settings.label_sigma * fit.model.emulator.warp.std,
        ]
        gradient = gradient.copy()
        # For the amplitude and the offset, σ only damps the step.
        gradient[_SLOPE:] -= ((values - self._prior_mean) / sigma**2)[_SLOPE:]
        hessian = hessian + np.diag(sigma**-2)
        step = np.linalg.solve(hessian, gradient)
        self.label_variance = np.vecdot(
            label_response, np.linalg.solve(hessian, label_response.T).T
        )
        low, high = (
            each / (1 - each) for each in (settings.min_trial_fraction, settings.max_fraction)
        )
        if not low <= (amplitude := values[_AMPLITUDE] + step[_AMPLITUDE]) <= high:
            step[_AMPLITUDE] = np.clip(amplitude, low, high) - values[_AMPLITUDE]
            remainder = gradient - hessian[_AMPLITUDE] * step[_AMPLITUDE]
            step[_OFFSET:] = np.linalg.solve(hessian[_OFFSET:, _OFFSET:], remainder[_OFFSET:])
        self._values = values + step / max(abs(step / sigma).max(), 1)
        is_faint = amplitude < settings.min_growth * values[_AMPLITUDE] and not self.is_detected
        chi2_fall = step @ (2 * gradient - hessian @ step)
        # A step that is not finite also ends the iteration.
        is_converged = not chi2_fall > settings.refit_tolerance
        self._is_brighter = bool(is_converged and amplitude > high and not self._was_swapped)
        self.is_active = self._is_brighter or not (is_converged or is_faint)

    def differentiate_light(self) -> Array:
        """Return the derivatives of the source's light, (n_parameters, n_pixels)."""
        fit, level, flux = self._fit, self._level, self._fit.secondary.flux[self.star]
        # The continuum takes up any smooth multiple of the whole spectrum.
        contrast = flux - level / (1 + level) * (fit.rest_flux[self.star] + flux)
        by_scores = differentiate_scores(fit.model.emulator, self._values[None, _LABELS:])[0]
        by_labels = self._templates.shift_flux(
            by_scores.astype(np.float32) @ fit.model.components.basis,
            fit.secondary.velocity_offset[self.star],
        )
        by_amplitude = contrast / self._values[_AMPLITUDE]
        by_offset = differentiate_flux(flux)
        mean_coordinate = np.average(self._coordinate[self._pixels], weights=level[self._pixels])
        by_slope = contrast * (self._coordinate - mean_coordinate)
        return np.vstack([by_amplitude, by_offset, by_slope, level * by_labels], dtype=np.float32)
