"""The comparison of a model's estimates with those of a reference model of wider range.

A model gives a star outside its training set the labels of the most similar training stars, and
its own diagnostics often cannot tell. Only suspects are fitted again, which keeps the cost low.
"""

from typing import Protocol

import numpy as np

from stellarlsu.core.batch import Batch
from stellarlsu.core.conventions import C_KMS
from stellarlsu.core.flags import Flag
from stellarlsu.numerics import Array
from stellarlsu.pipeline.estimation import Estimation, estimate_labels
from stellarlsu.pipeline.fitted import FittedPipeline
from stellarlsu.pipeline.flags import QualityFlags
from stellarlsu.pipeline.label_spec import LabelSpec
from stellarlsu.pipeline.preprocessing import prepare_observed


class Reference(Protocol):
    """A reference model that is loaded on first use."""

    @property
    def title(self) -> str:
        """Its name in a flag's reason."""

    def load_pipeline(self) -> FittedPipeline:
        """Return the reference model."""


def find_suspects(pipeline: FittedPipeline, estimation: Estimation) -> Array:
    """Return a mask of the stars that might lie outside a model's training set.

    Such a star's estimate is near the boundary of the training labels, or its spectrum fits
    poorly. That shows only in a long, complete and informative spectrum of the training
    spectrograph, so every other spectrum is a suspect.
    """
    fit, space, model = estimation.raw.fit, pipeline.space, pipeline.preprocessor.spectrum_model
    settings = pipeline.limits.settings.reference
    unconstrained = estimation.uncalibrated + fit.prior_offset
    margin = np.minimum(unconstrained - space.low, space.high - unconstrained)
    is_marginal = margin < settings.min_edge_margin * estimation.errors
    is_marginal |= estimation.errors > settings.max_relative_error * space.scale
    span = fit.coverage * model.usable_mask.sum() * model.layout.pixel_kms / C_KMS
    is_unusual = fit.isolation > settings.max_isolation
    is_unusual |= fit.diagnostics.misfit > settings.max_misfit
    # A star that is flagged for another cause is slow to fit, and seldom outside the training set.
    is_unusual &= np.isin(estimation.estimates.flags.bits, [0, Flag.OUTSIDE_LABELS])
    return estimation.valid_mask & (
        is_marginal.any(axis=1)
        | is_unusual
        | (fit.instrument_mismatch > settings.max_instrument_mismatch)
        | (fit.coverage < settings.min_coverage)
        | (span < settings.min_log_span)
    )


def check_against_reference(
    pipeline: FittedPipeline,
    reference: Reference,
    batch: Batch,
    exclude: Array,
    estimation: Estimation,
) -> Array:
    """Flag the suspects that the reference contradicts, in place.

    An estimate has three versions: calibrated, uncalibrated, and moved to the reference's label
    scale by `_measure_scale_offsets`. With d the distance of the reference's estimate from the
    interval that they span, a star is contradicted if, in any label that both models have,

        d² > max_sigmas² (error² + reference's error²).

    It is confirmed if one version is within that limit in all of them, with the reference's error
    capped at the model's.

    Returns
    -------
    ndarray of bool, (n_stars,)
        True for the stars that are contradicted or confirmed.
    """
    is_suspect = find_suspects(pipeline, estimation)
    is_decided = np.zeros(len(is_suspect), bool)
    if not is_suspect.any() or not _is_comparable(pipeline, other := reference.load_pipeline()):
        return is_decided
    stars, flags = np.flatnonzero(is_suspect), estimation.estimates.flags
    refit = estimate_labels(
        other, _select_stars(pipeline, batch, is_suspect), exclude, tests_alternatives=False
    )
    names = [name for name in other.label_names if name in pipeline.label_names]
    max_sigmas = pipeline.limits.settings.reference.max_sigmas
    calibrated, uncalibrated, errors = (
        _select_labels(pipeline, each[stars], names)
        for each in (estimation.estimates.values, estimation.uncalibrated, estimation.errors)
    )
    versions = np.array([calibrated, uncalibrated, uncalibrated])
    expected = _select_labels(other, refit.estimates.values, names)
    joint_errors = np.hypot(errors, _select_labels(other, refit.errors, names))

    def compute_sigmas() -> Array:
        nearest = np.clip(expected, versions.min(axis=0), versions.max(axis=0))
        return abs(expected - nearest) / joint_errors

    is_unlike = _find_unlike_training(refit.estimates.flags)
    # A model may have been trained on a kind of spectrum that the reference cannot fit.
    is_unfamiliar = refit.raw.fit.diagnostics.misfit > other.limits.diagnostics.misfit
    is_usable = refit.valid_mask & ~(is_unfamiliar & ~_find_unlike_training(flags)[stars])
    if len(rows := np.flatnonzero(is_usable & (compute_sigmas() > max_sigmas).any(axis=1))):
        offsets, is_usable[rows] = _measure_scale_offsets(
            pipeline, other, estimation.uncalibrated[stars[rows]], names, exclude
        )
        versions[-1, rows] += offsets
    sigmas = compute_sigmas()

    def describe_difference(star: int) -> str:
        row = np.searchsorted(stars, star)
        listed = map(_format_label, other.labels, refit.estimates.values[row], strict=True)
        index = sigmas[row].argmax()
        return (
            f"The model '{reference.title}' gives {', '.join(listed)}, which differs by "
            f"{sigmas[row, index]:.1f} sigma in {names[index]} (limit {max_sigmas:g})."
        )

    is_decided[stars] = is_usable & (sigmas > max_sigmas).any(axis=1)
    flags.add(Flag.OUTSIDE_LABELS, is_decided, describe_difference)
    # An imprecise reference agrees with any estimate, so its error counts only up to the model's.
    tolerance = max_sigmas * np.minimum(joint_errors, np.hypot(errors, errors))
    is_close = (abs(versions - expected) <= tolerance).all(axis=2).any(axis=0)
    is_decided[stars] |= is_usable & ~is_unlike & is_close
    return is_decided


def _is_comparable(pipeline: FittedPipeline, other: FittedPipeline) -> bool:
    """Return whether two models share wavelengths, and are not calibrations of one model."""
    first, second = (each.preprocessor.spectrum_model.emulator for each in (pipeline, other))
    has_overlap = pipeline.grid[0] < other.grid[-1] and other.grid[0] < pipeline.grid[-1]
    return bool(has_overlap) and not np.array_equal(first.weights, second.weights)


def _find_unlike_training(flags: QualityFlags) -> Array:
    return flags.bits & Flag.UNLIKE_TRAINING > 0


def _format_label(label: LabelSpec, fitted_value: Array) -> str:
    value = float(label.from_fitted_scale(fitted_value))
    return f"{label.name} = {label.format_value(value, '.0f' if label.logarithmic else 'z.2f')}"


def _measure_scale_offsets(
    pipeline: FittedPipeline, other: FittedPipeline, values: Array, names: list[str], exclude: Array
) -> tuple[Array, Array]:
    """Have the other model estimate spectra that a model synthesizes near some of its estimates.

    Returns
    -------
    offsets : ndarray, (n_stars, n_names)
        The other model's estimates minus the labels of the synthesis, on the fitted scale.
    is_fitted : ndarray of bool, (n_stars,)
        False where the other model cannot fit the synthesized spectrum.
    """
    model, space = pipeline.preprocessor.spectrum_model, pipeline.space
    settings = pipeline.limits.settings.reference
    labels = space.center + settings.synthesis_fraction * space.scale * space.standardize(values)
    flux = model.synthesize(labels)
    batch = Batch.create(
        model.grid,
        flux,
        sigma=np.full(flux.shape, 1 / settings.synthesis_snr),
        mask=np.broadcast_to(~model.usable_mask, flux.shape),
        velocity=0,
        medium="vacuum",
    )
    probe = estimate_labels(other, batch, exclude, tests_alternatives=False)
    offsets = _select_labels(other, probe.estimates.values, names)
    offsets -= _select_labels(pipeline, labels, names)
    return offsets, probe.valid_mask & ~_find_unlike_training(probe.estimates.flags)


def _select_labels(pipeline: FittedPipeline, values: Array, names: list[str]) -> Array:
    return values[:, list(map(pipeline.get_label_index, names))]


def _select_stars(pipeline: FittedPipeline, batch: Batch, star_mask: Array) -> Batch:
    """Return all the segments of some stars, after the model's transforms of observed pixels."""
    segment_counts = np.diff(batch.star_starts(), append=len(batch))
    selected, preprocessor = batch[np.repeat(star_mask, segment_counts)], pipeline.preprocessor
    return prepare_observed(
        selected, preprocessor.observed_transforms, [], preprocessor.spectrum_model.settings
    )
