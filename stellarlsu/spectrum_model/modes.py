"""Secondary modes of the label posterior: a hot star, for one, can mimic a metal-poor one."""

from typing import NamedTuple

import numpy as np

from stellarlsu.numerics import Array
from stellarlsu.numerics.compiled import inplace_kernel
from stellarlsu.spectrum_model.nuisance import StarEquations
from stellarlsu.spectrum_model.posterior import LocalPrior, Posterior, PosteriorSolver
from stellarlsu.spectrum_model.settings import SolverSettings
from stellarlsu.spectrum_model.tables import PriorTables


class ModeComparison(NamedTuple):
    """The outcome of the search for a second mode."""

    variance: Array
    """(n_stars, n_labels): the lesser mode's probability times its squared distance."""
    switched_stars: Array
    """The indices of the stars whose second mode is the more probable."""
    switched_labels: Array
    """The labels of those modes."""


@inplace_kernel
def _find_distant_candidates(
    labels: Array,
    precision: Array,
    chi2: Array,
    prior: PriorTables,
    settings: SolverSettings,
    result: Array,
) -> None:
    """Write each star's best candidate that is far in the local and the global scatter, or −1."""
    candidates = prior.candidates
    for star in range(len(labels)):
        result[star], limit = -1, np.inf
        for candidate in range(len(candidates)):
            limit = min(limit, chi2[star, candidate] + settings.max_mode_chi2)
        for candidate in range(len(candidates)):
            local_distance = global_distance = 0.0
            for a in range(labels.shape[1] * (chi2[star, candidate] < limit)):
                offset = candidates[candidate, a] - labels[star, a]
                global_distance += (offset / prior.warp.std[a]) ** 2
                for b in range(labels.shape[1]):
                    local_distance += (
                        offset
                        * precision[star, a, b]
                        * (candidates[candidate, b] - labels[star, b])
                    )
            if local_distance > settings.mode_separation**2 and global_distance > 1:
                result[star], limit = candidate, chi2[star, candidate]


def compare_modes(
    solver: PosteriorSolver,
    equations: StarEquations,
    solution: Posterior,
    prior: LocalPrior,
    labels: Array,
) -> ModeComparison:
    """Maximize again from each star's best distant candidate, and weigh the two modes.

    ``equations`` are those from which the last step, to ``labels`` and the solver's scores, came.
    """
    candidate, variance = np.empty(len(labels), int), np.zeros_like(labels)
    _find_distant_candidates(
        labels,
        prior.label_precision,
        solver.candidate_chi2,
        solver.prior,
        solver.settings,
        candidate,
    )
    stars, second_labels = np.flatnonzero(candidate >= 0), solver.prior.candidates[candidate]
    # The gradient is that before the last step, which is small.
    scores = solver.scores - solution.score_step

    def maximize_from(start: Array) -> tuple[Posterior, LocalPrior]:
        mode = Posterior.allocate(len(labels), labels.shape[1], scores.shape[1])._replace(
            labels=start.copy()
        )
        local = LocalPrior.allocate(len(labels), solver.prior)
        solver.localize(stars, start, local)
        solver.maximize(stars, equations, local, mode, scores=scores)
        return mode, local

    def compute_cost(mode: Posterior, local: LocalPrior) -> Array:
        """Return −2 ln probability, from the Laplace approximation to the evidence."""
        step, precision = mode.score_step[stars], local.label_precision[stars]
        log_volume = -np.linalg.slogdet(precision)[1]
        chi2 = (
            mode.decrement[stars]
            - 2 * np.vecdot(step, equations.gradient[stars])
            + mode.distance[stars]
        )
        score_precision = np.tensordot(local.responsibilities[stars], solver.prior.precisions, 1)
        occam = np.log(mode.pivots[stars]).sum(axis=1) - np.linalg.slogdet(score_precision)[1]
        occam += np.linalg.slogdet(mode.information[stars] + precision)[1] + log_volume
        offset = mode.labels[stars] - local.label_mean[stars]
        # The training stars are sparse where their local scatter is wide.
        return (
            solver.settings.evidence_weight * (chi2 + occam)
            + np.vecdot(offset, np.matvec(precision, offset))
            + log_volume
        )

    if len(stars):
        second_labels = maximize_from(second_labels)[0].labels
        separation = (second_labels - labels)[stars]
        stars = stars[
            np.vecdot(separation, np.matvec(prior.label_precision[stars], separation)) > 1
        ]
    if len(stars):
        first, second = maximize_from(labels), maximize_from(second_labels)
        advantage, second_labels = compute_cost(*first) - compute_cost(*second), second[0].labels
        probability = 1 / (1 + np.exp(np.minimum(abs(advantage) / 2, 50)))
        variance[stars] = np.nan_to_num(
            probability[:, None] * (second_labels - first[0].labels)[stars] ** 2
        )
        stars = stars[advantage > 0]
    return ModeComparison(variance, stars, second_labels[stars])
