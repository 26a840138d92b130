"""Taking each star's step, and deciding whether it has converged."""

from typing import NamedTuple, Self

import numpy as np

from stellarlsu.numerics import Array
from stellarlsu.numerics.compiled import inplace_kernel, subroutine
from stellarlsu.spectrum_model.nuisance import StarEquations
from stellarlsu.spectrum_model.parameters import Parameters
from stellarlsu.spectrum_model.posterior import LocalPrior, Posterior
from stellarlsu.spectrum_model.settings import RegularizationSettings, SolverSettings


class Convergence(NamedTuple):
    """How each star's iteration ended."""

    converged: Array
    iteration_count: Array
    """With all the components."""
    label_step: Array
    """The estimated distance that the labels had left to move, in formal σ."""
    decrement: Array
    """The fall in χ² that the last step promised, per parameter."""


class Progress(NamedTuple):
    """The state of each star's iteration."""

    convergence: Convergence
    damping: Array
    """The factor on its steps. It is 0 after a step that is not finite."""
    previous_step: Array
    """(n_stars, n_labels): its last undamped step in the labels."""

    @classmethod
    def allocate(cls, star_count: int, label_count: int, damping: float) -> Self:
        """Return the state before the first step."""
        return cls(
            Convergence(
                np.zeros(star_count, bool),
                np.zeros(star_count, int),
                np.zeros(star_count),
                np.full(star_count, np.inf),
            ),
            np.full(star_count, damping),
            np.zeros((star_count, label_count)),
        )

    def reset(self, stars: Array, damping: float) -> None:
        """Return ``stars`` to the state before the first step."""
        initial = self.allocate(1, self.previous_step.shape[1], damping)
        for values, value in zip(self.convergence, initial.convergence, strict=True):
            values[stars] = value
        self.damping[stars], self.previous_step[stars] = damping, 0


@subroutine
def _measure_label_step(
    star: int, labels: Array, posterior: Posterior, prior: LocalPrior, previous: Array
) -> tuple[float, float]:
    """Return the step's length in formal σ, and its projection on the previous one, over that."""
    squared_length, overlap, previous_length = 0.0, 0.0, 1e-30
    for a in range(len(labels)):
        step = posterior.labels[star, a] - labels[a]
        for b in range(len(labels)):
            precision = posterior.information[star, a, b] + prior.label_precision[star, a, b]
            squared_length += step * precision * (posterior.labels[star, b] - labels[b])
            overlap += step * precision * previous[b]
            previous_length += previous[a] * precision * previous[b]
    return np.sqrt(abs(squared_length)), overlap / previous_length


@inplace_kernel
def advance_stars(
    stars: Array, equations: StarEquations, posterior: Posterior,
    prior: LocalPrior, regularization: RegularizationSettings, settings: SolverSettings,
    parameters: Parameters, progress: Progress, needs_hessian: Array,
) -> None:  # fmt: skip
    """Step the labels, the scores and the scatter scale, and apply the stopping rule.

    The scatter scale is (ν + D) / (ν + γ), for the squared distance D of the scores from the
    emulator in its own covariance, and the number γ of scores that the spectrum determines.
    """
    state = progress.convergence
    for star in stars:
        labels, previous, freedom = (
            parameters.labels[star],
            progress.previous_step[star],
            posterior.degrees_of_freedom[star],
        )
        length, ratio = _measure_label_step(star, labels, posterior, prior, previous)
        chi2_fall = equations.decrement[star] + posterior.decrement[star]
        state.iteration_count[star] += 1
        if not np.isfinite(chi2_fall + length):
            progress.damping[star], state.converged[star] = 0, False
            continue
        decrement = chi2_fall / (equations.nuisance_count[star] + freedom)
        flux_change = np.sqrt(abs(chi2_fall) / (equations.total_weight[star] + 1e-30))
        needs_hessian[star] = (
            flux_change > settings.hessian_flux_tolerance or 2 * decrement > state.decrement[star]
        )
        # The remaining steps are about a geometric series of this ratio.
        remaining = length / (1 - min(max(ratio, 0.0), settings.max_contraction))
        state.converged[star] = (
            remaining < settings.label_tolerance and decrement < settings.decrement_tolerance
        )
        state.label_step[star], state.decrement[star] = remaining, decrement
        if state.iteration_count[star] > 2:
            # Aitken's relaxation: the factor that would end that series in one step.
            progress.damping[star] = min(
                progress.damping[star] / (1 - min(ratio, settings.max_contraction)), 1.0
            )
        damping, nu, scale = (
            progress.damping[star],
            regularization.score_degrees_of_freedom,
            prior.scatter_scale[star],
        )
        target = min(
            (nu + posterior.distance[star] * scale) / (nu + freedom),
            regularization.max_scatter_scale,
        )
        prior.scatter_scale[star] *= (target / scale) ** damping
        for a in range(len(labels)):
            previous[a] = posterior.labels[star, a] - labels[a]
            labels[a] += damping * previous[a]
        for k in range(posterior.score_step.shape[1]):
            parameters.scores[star, k] += damping * posterior.score_step[star, k]
