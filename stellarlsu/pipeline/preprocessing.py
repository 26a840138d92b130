"""From observed spectra to restored ones, and through the transforms that all labels share.

This is the one module of the pipeline that reads the spectrum model's fit.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from stellarlsu.core.batch import Batch
from stellarlsu.core.context import RowContext
from stellarlsu.core.failures import FailureCode
from stellarlsu.core.flux import to_flambda
from stellarlsu.errors import InputError
from stellarlsu.numerics import Array
from stellarlsu.numerics.binning import compute_bin_means
from stellarlsu.numerics.continuum import compute_masked_median
from stellarlsu.pipeline.fit_summary import FitSummary
from stellarlsu.pipeline.label_spec import LabelSpec
from stellarlsu.pipeline.settings import PreprocessingSettings
from stellarlsu.spectrum_model.consistency import measure_consistency
from stellarlsu.spectrum_model.diagnostics import diagnose_fit
from stellarlsu.spectrum_model.kinematics import Velocities, measure_velocities
from stellarlsu.spectrum_model.model import SpectrumModel
from stellarlsu.spectrum_model.observations import add_noise_estimate
from stellarlsu.spectrum_model.restoration import restore_spectra
from stellarlsu.spectrum_model.result import FitResult
from stellarlsu.spectrum_model.secondary import SecondarySource
from stellarlsu.spectrum_model.secondary_fit import fit_secondaries
from stellarlsu.spectrum_model.secondary_templates import SecondaryTemplates
from stellarlsu.spectrum_model.settings import FitSettings
from stellarlsu.spectrum_model.solver import NO_RANGES, Solver

type Plugin = Any
"""A fitted transform or regressor."""


class Failures(NamedTuple):
    """Why each star has no estimate: a `FailureCode` (NONE if it has one), and a message."""

    code: Array
    message: Array

    @classmethod
    def create_empty(cls, star_count: int) -> Failures:
        """Return the record of stars that have not failed."""
        return cls(np.full(star_count, FailureCode.NONE, np.int8), np.full(star_count, "", object))

    @property
    def mask(self) -> Array:
        """True for each star that has failed."""
        return self.code != FailureCode.NONE

    def record(self, stars: Array | int, code: FailureCode, message: str) -> None:
        """Mark some stars as failed, replacing any earlier failure."""
        self.code[stars], self.message[stars] = code, message


class PreprocessedSpectra(NamedTuple):
    """Spectra after the shared transforms, with a row for each star.

    Attributes
    ----------
    batch : Batch
        On the model's grid, without masked pixels.
    noise : ndarray, (n_stars,)
        The median standard deviation of a pixel.
    bin_variance : ndarray, (n_stars, n_bins)
        The mean variance of the flux in each bin; imputed pixels count as 0.
    observed_weight : ndarray, (n_stars, n_pixels)
        The weight of the observed flux in each pixel. The rest is imputed by the spectrum model.
    summary : FitSummary
        The fit's results.
    failures : Failures
        The stars that can have no estimate.
    fit : FitResult
        The fit itself, for the code that shows it or calibrates it.
    """

    batch: Batch
    noise: Array
    bin_variance: Array
    observed_weight: Array
    summary: FitSummary
    failures: Failures
    fit: FitResult

    def compute_inlier_weight(self, star: int) -> Array:
        """Return each grid pixel's weight in a star's fit: 1 if used, 0 if masked or rejected."""
        rows = self.fit.segments.star == star
        return self.fit.pixels.inlier_weight[rows, : len(self.fit.model.grid)].max(axis=0)


@dataclass
class Preprocessor:
    """The spectrum model, and the shared transforms on either side of it.

    Attributes
    ----------
    observed_transforms : list
        The transforms that precede the shift to rest, and so get the observed pixels.
    spectrum_model : SpectrumModel
        What is fitted to each star.
    restored_transforms : list
        The other shared transforms, which get the restored spectra.
    resolving_power : float
        That of the training spectra, or NaN if they did not supply it.
    """

    observed_transforms: list[Plugin]
    spectrum_model: SpectrumModel
    restored_transforms: list[Plugin]
    resolving_power: float
    settings: PreprocessingSettings = field(default_factory=PreprocessingSettings)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_template_cache"}

    def apply(
        self, batch: Batch, exclude: Array = NO_RANGES, labels: Sequence[LabelSpec] = ()
    ) -> PreprocessedSpectra:
        """Preprocess observed spectra. An unusable star gets a failure code, and raises nothing.

        Given the model's ``labels``, it also tests the costly alternatives to one consistent star.
        """
        return self.restore_spectra(batch, self.fit_spectra(batch, exclude, labels), bool(labels))

    def fit_spectra(
        self, batch: Batch, exclude: Array = NO_RANGES, labels: Sequence[LabelSpec] = ()
    ) -> FitResult:
        """Fit observed spectra. Given the model's ``labels``, also search for second sources."""
        model = self.spectrum_model
        observed = prepare_observed(
            batch, self.observed_transforms, self.restored_transforms, model.settings
        )
        solver = Solver(model, observed, exclude)
        fit = solver.solve()
        if labels and model.fits_velocity and model.settings.secondary.prior_odds:
            if (key := tuple(labels)) not in self._template_cache:
                self._template_cache[key] = SecondaryTemplates(model, labels)
            fit_secondaries(solver, fit, self._template_cache[key])
        return fit

    @cached_property
    def _template_cache(self) -> dict[tuple[LabelSpec, ...], SecondaryTemplates]:
        return {}

    def restore_spectra(
        self, batch: Batch, fit: FitResult, compares_subsets: bool = False
    ) -> PreprocessedSpectra:
        """Restore the spectra of a fit to ``batch``, and transform them."""
        restored, velocities = restore_spectra(fit), measure_velocities(fit)
        transformed = self.transform_restored(
            restored.flux, restored.sigma, velocities.velocity, *batch.select_first_segments()
        )
        sigma = transformed.sigma
        assert sigma is not None
        sampled_sigma = sigma[:, :: 1 + sigma.shape[1] // self.settings.noise_sample_size]
        observed_variance = np.where(restored.observed_weight == 0, 0, sigma) ** 2
        return PreprocessedSpectra(
            batch=transformed,
            noise=compute_masked_median(sampled_sigma, np.zeros(sampled_sigma.shape, bool)),
            bin_variance=compute_bin_means(observed_variance, self.settings.bin_pixels),
            observed_weight=restored.observed_weight,
            summary=_summarize_fit(fit, velocities, restored.instrument_mismatch, compares_subsets),
            failures=self._find_failures(batch, fit, velocities),
            fit=fit,
        )

    def transform_restored(
        self,
        flux: Array,
        sigma: Array,
        velocity: Array,
        info: dict[str, list[Any]],
        context: RowContext,
    ) -> Batch:
        """Apply `restored_transforms` to spectra that are at rest on the grid."""
        model = self.spectrum_model
        batch = Batch(
            grid=model.grid[None],
            flux=np.ascontiguousarray(flux),
            mask=np.zeros(flux.shape, bool),
            sigma=np.ascontiguousarray(sigma),
            stretch=np.ones(len(flux)),
            velocity=np.nan_to_num(velocity),
            resolving_power=np.full(len(flux), self.resolving_power),
            medium="vacuum",
            info=info,
            context=context,
            shifted=model.fits_velocity,
            white=True,
        )
        for transform in self.restored_transforms:
            # A plugin may build a new batch, which would lack the context.
            batch = transform.apply(batch).replace(context=context)
        _check_grid(batch, model.grid)
        return _fill_bad_pixels(batch, model.settings)

    def _find_failures(self, batch: Batch, fit: FitResult, velocities: Velocities) -> Failures:
        segments, settings = fit.segments, self.settings
        failures = Failures.create_empty(len(segments.star_starts))
        failures.record(
            velocities.is_measured & ~fit.has_lines,
            FailureCode.UNKNOWN_VELOCITY,
            "The velocity is unknown, and no cross-correlation peak of the lines is significant. "
            "Supply radial_velocity.",
        )
        pixel_count = segments.reduce_segments(np.count_nonzero(~fit.data.mask, axis=1))
        stride = settings.flux_test_stride
        signs = np.where(fit.data.mask[:, ::stride], 0, np.sign(fit.data.flux[:, ::stride]))
        # For pure noise, the sum of n signs has a standard deviation of sqrt(n).
        sign_sum, sign_sigma = (
            segments.reduce_segments(signs.sum(axis=1)),
            np.sqrt(pixel_count / stride),
        )
        too_few = pixel_count < settings.min_pixel_count
        no_flux = sign_sum <= settings.min_flux_significance * sign_sigma
        for star in np.flatnonzero(no_flux & ~too_few).tolist():
            failures.record(
                star,
                FailureCode.NO_FLUX,
                f"The flux is not significantly positive ({sign_sum[star] / sign_sigma[star]:.1f} "
                f"sigma by a sign test; limit {settings.min_flux_significance:g}), so no light is "
                "detected. Check the sky subtraction and the flux column.",
            )
        for star in np.flatnonzero(too_few).tolist():
            rows = segments.star == star
            valid = np.broadcast_to(batch.wavelength, batch.mask.shape)[rows][~batch.mask[rows]]
            failures.record(star, *self._diagnose_too_few_pixels(valid, pixel_count[star]))
        return failures

    def _diagnose_too_few_pixels(
        self, valid_wavelengths: Array, pixel_count: int
    ) -> tuple[FailureCode, str]:
        low, high = self.spectrum_model.grid[[0, -1]]
        overlap = (valid_wavelengths > low) & (valid_wavelengths < high)
        if len(overlap) > 1 and overlap.mean() < self.settings.min_overlap_fraction:
            return FailureCode.OUTSIDE_MODEL_RANGE, (
                f"The spectrum misses the model's range, {low:.0f} to {high:.0f} Angstrom: its "
                f"good pixels run from {valid_wavelengths.min():.6g} to "
                f"{valid_wavelengths.max():.6g}."
            )
        return FailureCode.TOO_FEW_PIXELS, (
            f"Only {pixel_count} pixels of the model's grid are usable (limit "
            f"{self.settings.min_pixel_count}), outside masks, telluric bands and excluded "
            "regions. Check the range, the mask and the errors."
        )


def prepare_observed(
    batch: Batch,
    observed_transforms: list[Plugin],
    restored_transforms: list[Plugin],
    settings: FitSettings,
) -> Batch:
    """Convert to Fλ, apply ``observed_transforms``, and add the annotations of the others."""
    batch = to_flambda(batch).replace(white=True)
    if observed_transforms:
        has_sigma = batch.sigma is not None
        batch = add_noise_estimate(batch, settings)
        for transform in observed_transforms:
            batch = transform.apply(batch)
        mask = batch.mask | ~np.isfinite(batch.flux)
        batch = batch.replace(mask=mask, sigma=batch.sigma if has_sigma else None)
    for transform in restored_transforms:
        batch = transform.annotate(batch)
    return batch


def _summarize_fit(
    fit: FitResult, velocities: Velocities, instrument_mismatch: Array, compares_subsets: bool
) -> FitSummary:
    quality = diagnose_fit(fit)
    # A supplied velocity is reported as it is, even if the lines are a little off it.
    line_velocity = velocities.velocity + np.where(
        velocities.is_measured, 0, np.nan_to_num(velocities.offset)
    )
    return FitSummary(
        labels=fit.labels,
        covariance=fit.covariance,
        secondary_mode_variance=fit.mode_variance,
        prior_offset=np.matvec(fit.covariance, fit.posterior.label_gradient),
        scores=fit.scores.astype(float),
        isolation=fit.model.emulator.compute_isolation(fit.labels),
        instrument_mismatch=instrument_mismatch,
        convergence=fit.convergence,
        velocities=velocities,
        secondary=SecondarySource.from_light(
            fit.secondary, line_velocity, fit.model.settings.secondary.min_log_odds
        ),
        consistency=measure_consistency(fit, compares_subsets),
        resolving_power=quality.resolving_power,
        snr=quality.snr,
        observed_snr=quality.observed_snr,
        chi2=quality.chi2,
        pixel_width=fit.segments.pixel_width[fit.segments.star_starts],
        coverage=quality.coverage,
        diagnostics=quality.diagnostics,
        diagnostic_wavelengths=quality.wavelengths,
    )


def _check_grid(batch: Batch, expected: Array) -> None:
    grid = batch.shared_grid("A model")
    tolerance = np.finfo(np.float32).eps * expected[0]
    if grid.shape != expected.shape or abs(grid - expected).max() > tolerance:
        raise InputError(
            f"The transforms give {len(grid)} pixels from {grid[0]:.2f} Angstrom, and the model's "
            f"grid has {len(expected)} from {expected[0]:.2f}. Add Rebin to its transforms."
        )


def _fill_bad_pixels(batch: Batch, settings: FitSettings) -> Batch:
    """Interpolate over the masked and non-finite pixels that a plugin may have left."""
    if not np.isfinite(batch.flux.sum()):
        batch = batch.replace(mask=batch.mask | ~np.isfinite(batch.flux))
    batch = add_noise_estimate(batch, settings)
    if not batch.mask.any():
        return batch
    assert batch.sigma is not None
    sigma = np.where(batch.mask, 0, batch.sigma)
    return batch.replace(flux=batch.filled(), sigma=sigma, mask=np.zeros(batch.mask.shape, bool))
