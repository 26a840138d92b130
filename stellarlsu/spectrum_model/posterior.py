"""The labels and scores that minimize J, given a star's equations for its scores.

With the likelihood δᵀHδ − 2gᵀδ in the step δ from the present scores s, the priors add

    (s + δ − μ(ℓ))ᵀ P (s + δ − μ(ℓ)) + (ℓ − ℓ₀)ᵀ Λ (ℓ − ℓ₀),

where μ is the emulator's mean, P its precision, and ℓ₀ and Λ⁻¹ the mean and covariance of the
nearby training labels. Eliminating δ leaves a problem in the labels ℓ alone. With G = ∂μ/∂ℓ,
A = H + P and t = g − H (μ − s), its gradient is GᵀP A⁻¹ t and its Fisher information GᵀP A⁻¹H G.
Written as these products, neither loses digits when H or P is much the larger.
"""

from typing import Final, NamedTuple, Self

import numpy as np

from stellarlsu.numerics import Array
from stellarlsu.numerics.compiled import inplace_kernel, subroutine
from stellarlsu.numerics.simd import LANES, broadcast, load, load_scalar, store
from stellarlsu.numerics.triangular import (
    add_scaled,
    compute_dot,
    factorize_panel,
    invert_small,
    multiply_symmetric,
    solve_backward,
    solve_forward,
    subtract_products,
)
from stellarlsu.spectrum_model.emulator import warp_labels, write_features
from stellarlsu.spectrum_model.nuisance import StarEquations
from stellarlsu.spectrum_model.settings import SolverSettings
from stellarlsu.spectrum_model.tables import PriorTables

_ROWS_PER_PASS: Final = 4


class LocalPrior(NamedTuple):
    """The prior around each star's present labels."""

    responsibilities: Array
    """(n_stars, n_regions): πᵣ ∝ widthᵣ⁻ⁿ exp(−|x − centerᵣ|² / 2 widthᵣ²) for n labels."""
    label_mean: Array
    """(n_stars, n_labels): ℓ₀"""
    label_precision: Array
    """(n_stars, n_labels, n_labels): Λ"""
    scatter_scale: Array
    """(n_stars,): the factor on the scores' covariance, which gives it Student's tails."""

    @classmethod
    def allocate(cls, star_count: int, prior: PriorTables) -> Self:
        """Allocate, with a scatter scale of 1."""
        region_count, label_count = prior.label_means.shape
        return cls(
            np.zeros((star_count, region_count), np.float32),
            np.zeros((star_count, label_count)),
            np.zeros((star_count, label_count, label_count)),
            np.ones(star_count),
        )


class Posterior(NamedTuple):
    """Each star's solution of its present equations."""

    labels: Array
    score_step: Array
    information: Array
    """(n_stars, n_labels, n_labels): the precision that the spectrum alone gives the labels."""
    label_gradient: Array
    """The gradient of the log likelihood in the labels, which their prior balances."""
    distance: Array
    """(s − μ)ᵀ P (s − μ) at the solution."""
    degrees_of_freedom: Array
    """The number of scores that the spectrum determines, which is the expected distance."""
    decrement: Array
    """δᵀHδ"""
    pivots: Array
    """(n_stars, n_components): the squared diagonal of A's Cholesky factor."""

    @classmethod
    def allocate(cls, star_count: int, label_count: int, component_count: int) -> Self:
        """Allocate zeros."""
        return cls(
            np.zeros((star_count, label_count)),
            np.zeros((star_count, component_count), np.float32),
            np.zeros((star_count, label_count, label_count)),
            np.zeros((star_count, label_count)),
            np.zeros(star_count),
            np.zeros(star_count),
            np.zeros(star_count),
            np.zeros((star_count, component_count)),
        )


class PosteriorWorkspace(NamedTuple):
    """Scratch arrays, which are reused for one star at a time."""

    precision: Array
    pivots: Array
    factor: Array
    reciprocal: Array
    ones: Array
    features: Array
    emulated: Array
    directions: Array
    """μ − s in row 0, then the columns of G."""
    whitened: Array
    """U⁻ᵀ times t, the columns of HG, and those of PG, for UᵀU = A."""
    covariance: Array
    label_vectors: Array

    @classmethod
    def allocate(cls, size: int, direction_count: int, prior: PriorTables) -> Self:
        """Allocate for ``size`` components, and as many directions as labels or as components."""
        label_count = len(prior.centers)
        row_count = -(-(1 + label_count) // _ROWS_PER_PASS) * _ROWS_PER_PASS
        return cls(
            np.empty((size, size), np.float32),
            np.zeros(size, np.float32),
            np.empty((size, size), np.float32),
            np.empty(size, np.float32),
            np.ones(size, np.float32),
            np.zeros((row_count, len(prior.weights))),
            np.empty((row_count, size)),
            np.empty((1 + direction_count, size), np.float32),
            np.empty((1 + 2 * direction_count, size), np.float32),
            np.empty((label_count, label_count)),
            np.empty((3, label_count)),
        )


@inplace_kernel
def localize_prior(stars: Array, coordinates: Array, prior: PriorTables, local: LocalPrior) -> None:
    """Write the responsibilities and the label prior of ``stars``, at these warped labels."""
    region_count, label_count = prior.region_centers.shape
    for index in range(len(stars)):
        star, largest, total = stars[index], -np.inf, 0.0
        weights, precision = local.responsibilities[star], local.label_precision[star]
        for region in range(region_count):
            distance, width = 0.0, prior.region_widths[region]
            for j in range(label_count):
                distance += (coordinates[index, j] - prior.region_centers[region, j]) ** 2
            weights[region] = -min(distance / (2 * width * width), 1e30) - label_count * np.log(
                width
            )
            largest = max(largest, weights[region])
        for region in range(region_count):
            # The limit keeps products clear of subnormal numbers, which are slow.
            weights[region] = np.exp(max(weights[region] - largest, -30.0))
            total += weights[region]
        for region in range(region_count):
            weights[region] /= total
        for j in range(label_count):
            local.label_mean[star, j] = 0
            for region in range(region_count):
                local.label_mean[star, j] += weights[region] * prior.label_means[region, j]
            for k in range(label_count):
                precision[j, k] = 0
                for region in range(region_count):
                    precision[j, k] += weights[region] * prior.label_covariances[region, j, k]
        invert_small(precision)


@subroutine
def _write_directions(
    labels: Array, scores: Array, prior: PriorTables, work: PosteriorWorkspace
) -> None:
    """Write μ − s and G. The sums cancel, so they are in double precision."""
    write_features(labels, prior.warp, prior.centers, work.features)
    features, emulated = work.features, work.emulated
    for row in range(0, len(features), _ROWS_PER_PASS):
        for column in range(0, len(scores), LANES):
            a = b = c = d = load(prior.weights, 0, column) * 0
            for m in range(features.shape[1]):
                weights = load(prior.weights, m, column)
                a += load_scalar(features, row, m) * weights
                b += load_scalar(features, row + 1, m) * weights
                c += load_scalar(features, row + 2, m) * weights
                d += load_scalar(features, row + 3, m) * weights
            for k, total in enumerate((a, b, c, d)):
                store(emulated, row + k, column, total)
    for row in range(1 + len(labels)):
        for column in range(len(scores)):
            work.directions[row, column] = emulated[row, column] - (0 if row else scores[column])


@subroutine
def _mix_precisions(
    responsibilities: Array, scatter_scale: float, prior: PriorTables, work: PosteriorWorkspace
) -> None:
    """Write P, and the same mixture of the regions' pivots. Negligible regions are skipped."""
    size, is_first = len(work.ones), True
    for region in range(len(responsibilities)):
        if responsibilities[region] < 1e-5:
            continue
        weight = broadcast(responsibilities[region] / scatter_scale)
        for start in range(0, size, LANES):
            previous = broadcast(0) if is_first else load(work.pivots, start)
            store(work.pivots, start, previous + weight * load(prior.pivots, region, start))
            for row in range(start, start + LANES):
                for column in range(start, size, LANES):
                    previous = broadcast(0) if is_first else load(work.precision, row, column)
                    store(
                        work.precision,
                        row,
                        column,
                        previous + weight * load(prior.precisions, region, row, column),
                    )
        is_first = False


@subroutine
def _step_labels(
    star: int, local: LocalPrior, work: PosteriorWorkspace, result: Posterior
) -> float:
    """Write the Gauss–Newton step in ``work.label_vectors[0]``; return its squared length in σ."""
    labels, whitened, size = result.labels[star], work.whitened, len(work.ones)
    count, step, gradient = len(labels), work.label_vectors[0], work.label_vectors[2]
    for a in range(count):
        gradient[a] = result.label_gradient[star, a] = compute_dot(
            whitened[1 + count + a], whitened[0], size
        )
        for b in range(count):
            gradient[a] -= local.label_precision[star, a, b] * (
                labels[b] - local.label_mean[star, b]
            )
            if b <= a:
                information = compute_dot(whitened[1 + count + a], whitened[1 + b], size)
                result.information[star, a, b] = result.information[star, b, a] = information
                work.covariance[a, b] = work.covariance[b, a] = (
                    information + local.label_precision[star, a, b]
                )
    invert_small(work.covariance)
    length = 0.0
    for a in range(count):
        step[a] = 0
        for b in range(count):
            step[a] += work.covariance[a, b] * gradient[b]
        length += step[a] * gradient[a]
    return length


@subroutine
def _select_candidate(
    star: int,
    scores: Array,
    prior: PriorTables,
    work: PosteriorWorkspace,
    chi2: Array,
    result: Posterior,
) -> None:
    """Write each candidate's χ², and the labels and μ − s of the best.

    Here the directions are the unit vectors, so that J = dᵀ P A⁻¹ H d − 2 dᵀ P A⁻¹ g at d = μ − s.
    """
    size, whitened, best = len(work.ones), work.whitened, 0
    for start in range(0, len(chi2), LANES):
        store(chi2, start, broadcast(0))
    for a in range(size):
        for b in range(-1, a + 1):
            product = compute_dot(whitened[1 + size + a], whitened[1 + b], size) * (
                1 if a == b else 2
            )
            for start in range(0, len(chi2), LANES):
                other = (
                    load(prior.candidate_scores, b, start) - load_scalar(scores, b)
                    if b >= 0
                    else broadcast(-1)
                )
                offset = load(prior.candidate_scores, a, start) - load_scalar(scores, a)
                store(chi2, start, load(chi2, start) + product * offset * other)
    for candidate in range(len(prior.candidates)):
        if chi2[candidate] < chi2[best]:
            best = candidate
    for j in range(prior.candidates.shape[1]):
        result.labels[star, j] = prior.candidates[best, j]
    for a in range(size):
        work.directions[0, a] = prior.candidate_scores[a, best] - scores[a]
        add_scaled(whitened[0], whitened[1 + a], -work.directions[0, a], size)


@inplace_kernel
def maximize_posterior(
    stars: Array, is_coarse: bool, equations: StarEquations, all_scores: Array,
    local: LocalPrior, prior: PriorTables, settings: SolverSettings, work: PosteriorWorkspace,
    candidate_chi2: Array, result: Posterior,
) -> None:  # fmt: skip
    """Solve the equations of ``stars``, which are about ``all_scores``.

    With ``is_coarse`` the labels are the best of the candidates. Otherwise they are iterated from
    ``result.labels``, with P and the label prior held fixed.
    """
    size, label_count = len(work.ones), result.labels.shape[1]
    factor, directions, whitened = work.factor, work.directions, work.whitened
    step, previous = work.label_vectors[0], work.label_vectors[1]
    count = size if is_coarse else label_count
    precision = prior.coarse_precision if is_coarse else work.precision
    for star in stars:
        hessian, scores, rate = equations.hessian[star], all_scores[star], 1.0
        if not is_coarse:
            _mix_precisions(local.responsibilities[star], local.scatter_scale[star], prior, work)
        for start in range(0, size, LANES):
            for row in range(start, start + LANES):
                for column in range(start, size, LANES):
                    store(
                        factor,
                        row,
                        column,
                        load(hessian, row, column) + load(precision, row, column),
                    )
            subtract_products(factor, start, size, factor, work.ones, start, 0)
            factorize_panel(factor, work.reciprocal, start, size)
        for iteration in range(settings.max_label_iterations):
            if is_coarse:
                for row in range(1 + size):
                    for column in range(size):
                        directions[row, column] = row == 1 + column
            else:
                _write_directions(result.labels[star], scores, prior, work)
            for row in range(1 + 2 * count):
                matrix, source = (hessian, row) if row <= count else (precision, row - count)
                multiply_symmetric(matrix, directions[source], whitened[row], size)
            for column in range(0, size, LANES):
                store(
                    whitened,
                    0,
                    column,
                    load(equations.gradient, star, column) - load(whitened, 0, column),
                )
            solve_forward(factor, work.reciprocal, whitened, 1 + 2 * count, size, size)
            if is_coarse:
                _select_candidate(star, scores, prior, work, candidate_chi2[star], result)
                break
            length, prior_length, overlap = _step_labels(star, local, work, result), 0.0, 0.0
            for a in range(count):
                for b in range(count):
                    prior_length += step[a] * local.label_precision[star, a, b] * step[b]
                    overlap += step[a] * local.label_precision[star, a, b] * previous[b]
            # A step stays within the local prior's σ, and shrinks if it reverses the last one.
            rate /= 2 if iteration and overlap < 0 and length > 1 else 1
            for a in range(count):
                previous[a] = step[a] * rate / np.sqrt(max(prior_length, 1.0))
                result.labels[star, a] += previous[a]
            if length < 1 or iteration == settings.max_label_iterations - 1:
                # The emulator is linear over this last step, and the next call corrects the rest.
                for a in range(count):
                    add_scaled(directions[0], directions[1 + a], np.float32(previous[a]), size)
                    add_scaled(whitened[0], whitened[1 + a], np.float32(-previous[a]), size)
                    for b in range(count):
                        result.label_gradient[star, a] -= (
                            result.information[star, a, b] * previous[b]
                        )
                break
        excess, score_step, product = whitened[0], result.score_step[star], whitened[1]
        solve_backward(factor, work.reciprocal, excess, size, size)
        for column in range(0, size, LANES):
            store(score_step, column, load(directions, 0, column) + load(excess, column))
        for matrix, vector, output in (
            (precision, excess, result.distance),
            (hessian, score_step, result.decrement),
        ):
            multiply_symmetric(matrix, vector, product, size)
            output[star] = compute_dot(vector, product, size)
        # Two upper bounds on tr(H A⁻¹), from the pivots and from the diagonals.
        by_pivot = by_diagonal = 0.0
        for k in range(size):
            curvature, result.pivots[star, k] = max(hessian[k, k], 0.0), 1 / work.reciprocal[k] ** 2
            by_pivot += max(1 - work.pivots[k] / result.pivots[star, k], 0.0)
            by_diagonal += curvature / (curvature + precision[k, k])
        result.degrees_of_freedom[star] = min(by_pivot, by_diagonal)


class PosteriorSolver:
    """Calls the kernels above for the stars of one batch.

    Attributes
    ----------
    scores : ndarray, (n_stars, n_components)
        The present scores, which the caller updates in place.
    candidate_chi2 : ndarray, (n_stars, n_candidates)
        From each star's last coarse solution, up to a constant.
    """

    def __init__(self, prior: PriorTables, settings: SolverSettings, scores: Array) -> None:
        self.prior, self.settings, self.scores = prior, settings, scores
        self.candidate_chi2 = np.zeros((len(scores), prior.candidate_scores.shape[1]), np.float32)
        coarse_size = len(prior.coarse_precision)
        self._coarse_work = PosteriorWorkspace.allocate(coarse_size, coarse_size, prior)
        self._work = PosteriorWorkspace.allocate(scores.shape[1], len(prior.centers), prior)

    def localize(self, stars: Array, labels: Array, local: LocalPrior) -> None:
        """Center the prior of ``stars`` on their rows of ``labels``."""
        coordinates = np.ascontiguousarray(warp_labels(labels[stars], self.prior.warp))
        localize_prior(stars, coordinates, self.prior, local)

    def maximize(
        self, stars: Array, equations: StarEquations, local: LocalPrior, result: Posterior,
        is_coarse: bool = False, scores: Array | None = None,
    ) -> None:  # fmt: skip
        """Call `maximize_posterior`, for equations about ``scores`` or else the present ones."""
        maximize_posterior(
            stars, is_coarse, equations, self.scores if scores is None else scores, local,
            self.prior, self.settings, self._coarse_work if is_coarse else self._work,
            self.candidate_chi2, result,
        )  # fmt: skip
