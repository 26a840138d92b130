"""The iteration that fits the spectrum model to the stars of a batch.

It minimizes J = likelihood + priors (see `likelihood`, `continuum`, `nuisance` and `posterior`)
in the labels, scores, nuisance parameters and continua. The variances in J are evaluated at the
present parameters, as in iteratively reweighted least squares, so that at the solution J is
minimal for the variances that the solution itself gives.

All stars iterate together, which makes the products with the basis two matrix multiplications.
A star leaves once it meets the stopping rule, and its result does not depend on the others.
"""

from typing import NamedTuple, Self

import numpy as np

from stellarlsu.core.batch import Batch
from stellarlsu.numerics import Array
from stellarlsu.spectrum_model.convergence import Progress, advance_stars
from stellarlsu.spectrum_model.hessian import HessianWorkspace, SegmentHessians
from stellarlsu.spectrum_model.initialization import initialize_fit
from stellarlsu.spectrum_model.layout import GridLayout
from stellarlsu.spectrum_model.likelihood import BlockFit, Jacobian, LikelihoodWorkspace, PixelFit
from stellarlsu.spectrum_model.linearization import (
    Gradients,
    LikelihoodConstants,
    linearize_segments,
)
from stellarlsu.spectrum_model.lsf import compute_margin
from stellarlsu.spectrum_model.model import SpectrumModel
from stellarlsu.spectrum_model.modes import compare_modes
from stellarlsu.spectrum_model.nuisance import (
    NuisanceConstants,
    NuisanceFactors,
    StarEquations,
    eliminate_nuisance,
    step_nuisance,
)
from stellarlsu.spectrum_model.parameters import NUISANCE_COUNT, BlockProfiles, Parameters
from stellarlsu.spectrum_model.posterior import LocalPrior, Posterior, PosteriorSolver
from stellarlsu.spectrum_model.profiles import ProfileConstants, evaluate_profiles
from stellarlsu.spectrum_model.realignment import realign_segments
from stellarlsu.spectrum_model.refinement import refine_segments
from stellarlsu.spectrum_model.result import FitResult
from stellarlsu.spectrum_model.secondary import SecondaryLight
from stellarlsu.spectrum_model.segments import ResampledSegments
from stellarlsu.spectrum_model.tables import pad_components

NO_RANGES = np.zeros((0, 2))


def fit_spectra(model: SpectrumModel, batch: Batch, exclude: Array = NO_RANGES) -> FitResult:
    """Fit the stars of a batch, without the rest wavelengths in ``exclude``, (n, 2), in Å."""
    return Solver(model, batch, exclude).solve()


class _Stage(NamedTuple):
    """The arrays whose size depends on the number of components in use."""

    hessians: SegmentHessians
    hessian_work: HessianWorkspace
    factors: NuisanceFactors
    equations: StarEquations
    posterior: Posterior

    @classmethod
    def allocate(cls, layout: GridLayout, parameters: Parameters, size: int) -> Self:
        star_count, label_count = parameters.labels.shape
        segment_count, spline_count = parameters.continuum.shape
        full_size = NUISANCE_COUNT + size
        return cls(
            SegmentHessians.allocate(segment_count, layout.block_count, spline_count, full_size),
            HessianWorkspace.allocate(layout.block_pixels, len(layout.wavelength), full_size),
            NuisanceFactors.allocate(segment_count, full_size),
            StarEquations.allocate(star_count, size),
            Posterior.allocate(star_count, label_count, size),
        )


class Solver:
    """The state of one batch's iteration."""

    def __init__(self, model: SpectrumModel, batch: Batch, exclude: Array = NO_RANGES) -> None:
        segments = ResampledSegments(model, batch, exclude)
        self.model, self.segments, self.settings = model, segments, model.settings.solver
        self.data, self.parameters, self.significance = initialize_fit(model, segments)
        shape, pixel_count = segments.smoothing.shape, len(model.layout.wavelength)
        self.profiles = BlockProfiles(np.zeros(shape), np.zeros(shape), np.zeros(shape, int))
        self.blocks = BlockFit(*np.zeros((len(BlockFit._fields), *shape)))
        self.prior = LocalPrior.allocate(len(self.significance), model.prior)
        self._posterior_solver = PosteriorSolver(model.prior, self.settings, self.parameters.scores)
        self._likelihood_constants = LikelihoodConstants.from_model(
            model, segments.observations.has_supplied_noise
        )
        self._nuisance_constants = NuisanceConstants.from_model(model)
        self._profile_constants = ProfileConstants.from_model(model)
        self._jacobian = Jacobian.allocate(pixel_count, pixel_count)
        self._scratch_pixels = PixelFit.allocate(1, pixel_count)
        self._flux = np.empty((len(segments), pixel_count), np.float32)
        star_count, label_count = self.parameters.labels.shape
        self._stage = _Stage.allocate(
            model.layout, self.parameters, self.parameters.scores.shape[1]
        )
        self._progress = Progress.allocate(star_count, label_count, self.settings.damping)
        self._rest_flux = np.empty((star_count, pixel_count), np.float32)
        self._flux_gradient = np.empty_like(self._flux)
        self._pixels = PixelFit.allocate(len(segments), pixel_count)
        self.secondary = SecondaryLight.allocate(star_count, pixel_count)

    def solve(self) -> FitResult:
        """Search globally with a few components, converge with all, and test for a better mode."""
        model, labels, stage = self.model, self.parameters.labels, self._stage
        stars = np.arange(len(labels))
        self._search_globally(stars)
        self._converge(stars)
        while len(stars := self._refine_segments(stars)):
            self.refit(stars)
        modes = compare_modes(
            self._posterior_solver, stage.equations, stage.posterior, self.prior, labels
        )
        if len(modes.switched_stars):
            labels[modes.switched_stars] = modes.switched_labels
            self._update_variances(modes.switched_stars)
            self._converge(modes.switched_stars)
        return FitResult(
            model=model,
            segments=self.segments,
            data=self.data,
            parameters=self.parameters,
            profiles=self.profiles,
            prior=self.prior,
            posterior=stage.posterior,
            rest_flux=self._rest_flux,
            secondary=self.secondary,
            flux_gradient=self._flux_gradient,
            pixels=self._pixels,
            blocks=self.blocks,
            convergence=self._progress.convergence,
            mode_variance=modes.variance,
            significance=self.significance,
        )

    def refit(self, stars: Array) -> None:
        """Converge again after a change in the masks, continua or second sources of ``stars``.

        This updates the arrays of the result that `solve` returned.
        """
        self._stage.hessians.is_stale[self._find_segments(stars)] = True
        self._progress.reset(stars, self.settings.damping)
        self._update_variances(stars)
        self._converge(stars)

    def _refine_segments(self, stars: Array) -> Array:
        return refine_segments(
            self.model, self.segments, self._find_segments(stars), self.data, self.parameters,
            self._pixels, self.blocks,
        )  # fmt: skip

    def _converge(self, stars: Array) -> None:
        """Iterate ``stars``, and record their spectra and residuals at the solution."""
        self._iterate(stars, self._stage, self._progress)
        components, rows = self.model.components, self._find_segments(stars)
        deviation = self.parameters.scores[stars] @ components.basis
        self._rest_flux[stars] = deviation + components.mean
        if len(rows) > len(stars):
            deviation = deviation[np.searchsorted(stars, self.data.star[rows])]
        self._flux_gradient[rows] = self._linearize(rows, self._stage, deviation, self._pixels).flux

    def _search_globally(self, stars: Array) -> None:
        """Take one step with the leading components, to the best of the candidate labels."""
        model, (labels, scores, *_) = self.model, self.parameters
        size, rows = len(model.prior.coarse_precision), np.arange(len(self.segments))
        stage = _Stage.allocate(model.layout, self.parameters, size)
        self._update_variances(stars)
        gradients = self._build_equations(rows, stage)
        self._posterior_solver.maximize(
            stars, stage.equations, self.prior, stage.posterior, is_coarse=True
        )
        step = stage.posterior.score_step
        is_finite = np.isfinite(step.sum(axis=1) + stage.equations.decrement)
        labels[:] = stage.posterior.labels
        scores[is_finite, :size] += step[is_finite]
        scores[:, size:] = pad_components(model.emulator.predict_scores(labels))[:, size:]
        progress = Progress.allocate(len(labels), labels.shape[1], damping=1.0)
        progress.damping[~is_finite] = 0
        self._step_nuisance(stars, rows, stage, gradients, progress)

    def _iterate(self, stars: Array, stage: _Stage, progress: Progress) -> None:
        """Take Gauss–Newton steps until each of ``stars`` has converged or reached the limit."""
        converged, iteration_count = progress.convergence[:2]
        needs_hessian, star_of_row = np.zeros(len(converged), bool), self.data.star
        while len(stars):
            rows = self._find_segments(stars)
            gradients = self._build_equations(rows, stage)
            stage.posterior.labels[stars] = self.parameters.labels[stars]
            self._posterior_solver.maximize(stars, stage.equations, self.prior, stage.posterior)
            advance_stars(
                stars, stage.equations, stage.posterior, self.prior, self.model.settings.prior,
                self.settings, self.parameters, progress, needs_hessian,
            )  # fmt: skip
            stage.hessians.is_stale[rows] = needs_hessian[star_of_row[rows]]
            if len(resampled := self._step_nuisance(stars, rows, stage, gradients, progress)):
                # A star has new data if most of its information lies in the resampled segments.
                information = self.blocks.shift_information.sum(axis=1)
                changed = np.bincount(
                    star_of_row[resampled], information[resampled], len(converged)
                )
                converged[2 * changed > self.segments.reduce_segments(information)] = False
            is_active = (
                ~converged
                & (iteration_count < self.settings.max_iterations)
                & (progress.damping > 0)
            )
            stars = stars[is_active[stars]]

    def _find_segments(self, stars: Array) -> Array:
        if len(self.segments) == len(self.significance):
            return stars
        return np.flatnonzero(np.isin(self.data.star, stars))

    def _build_equations(self, rows: Array, stage: _Stage) -> Gradients:
        """Linearize the likelihood of ``rows``, and reduce it to their stars' scores."""
        basis = self.model.components.basis[: stage.equations.gradient.shape[1]]
        scores = self.parameters.scores[self.data.star[rows], : len(basis)]
        gradients = self._linearize(rows, stage, np.matmul(scores, basis, self._flux[: len(rows)]))
        eliminate_nuisance(
            rows, self.data, self.parameters, self._nuisance_constants, gradients,
            gradients.flux @ basis.T, stage.hessians, stage.factors, stage.equations,
        )  # fmt: skip
        return gradients

    def _linearize(
        self, rows: Array, stage: _Stage, deviation: Array, pixels: PixelFit | None = None
    ) -> Gradients:
        """Call `linearize_segments`. With ``pixels``, it only records the fit there."""
        model, layout, profiles = self.model, self.model.layout, self.profiles
        if (is_composite := self.secondary.is_present[self.data.star[rows]]).any():
            deviation[is_composite] += self.secondary.flux[self.data.star[rows[is_composite]]]
        max_variance, max_shift = (
            float(profiles.lsf_variance.max()),
            float(abs(profiles.shift).max()),
        )
        margin = compute_margin(max_variance, max_shift, model.settings.prior.lsf_truncation)
        work = LikelihoodWorkspace.allocate(layout.block_count, layout.block_pixels, margin)
        # Each row of the deviation is read before its gradient overwrites it.
        gradients = Gradients(
            flux=deviation,
            nuisance=np.empty((len(rows), NUISANCE_COUNT), np.float32),
            continuum=np.empty((len(rows), self.parameters.continuum.shape[1])),
        )
        linearize_segments(
            rows, deviation, pixels is not None, self.data, self.parameters, profiles,
            self._likelihood_constants, model.components.broadened, work, stage.hessian_work,
            self._jacobian, pixels or self._scratch_pixels, self.blocks, gradients, stage.hessians,
        )  # fmt: skip
        return gradients

    def _step_nuisance(
        self, stars: Array, rows: Array, stage: _Stage, gradients: Gradients, progress: Progress
    ) -> Array:
        """Step the segments of ``stars``, update the variances, and return the resampled rows."""
        step_nuisance(
            rows, self.data, self._nuisance_constants, gradients, stage.hessians, stage.factors,
            stage.posterior.score_step, progress.damping, self.parameters,
        )  # fmt: skip
        self._update_variances(stars)
        resampled = realign_segments(
            self.model,
            self.segments,
            rows,
            self.parameters.nuisance,
            self.profiles,
            self.blocks.shift_information,
            progress.convergence.converged,
        )
        if len(resampled):
            self._evaluate_profiles(resampled)
        return resampled

    def _update_variances(self, stars: Array) -> None:
        """Evaluate the local prior and the block profiles at the present parameters."""
        self._posterior_solver.localize(stars, self.parameters.labels, self.prior)
        self._evaluate_profiles(self._find_segments(stars))

    def _evaluate_profiles(self, rows: Array) -> None:
        is_required = np.zeros(len(self.model.components.lsf_levels), bool)
        evaluate_profiles(
            rows, self.data, self.parameters.nuisance, self.prior.responsibilities,
            self._profile_constants, self.profiles, self.blocks.model_variance, is_required,
        )  # fmt: skip
        self.model.components.tabulate(is_required)
