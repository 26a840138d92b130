"""The quality flags of an estimate. Each reason gives the measured value and its limit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from stellarlsu.core.flags import Flag
from stellarlsu.core.lines import LINES
from stellarlsu.numerics import Array
from stellarlsu.pipeline.fit_summary import FitSummary
from stellarlsu.pipeline.flag_settings import FlagSettings
from stellarlsu.pipeline.label_space import LabelSpace
from stellarlsu.pipeline.label_spec import LabelSpec
from stellarlsu.pipeline.preprocessing import PreprocessedSpectra
from stellarlsu.spectrum_model.diagnostics import Diagnostics
from stellarlsu.spectrum_model.settings import SolverSettings

# Reasons go into FITS tables, so they are ASCII.
_DIAGNOSTIC_REASONS = Diagnostics(
    misfit="The misfit of the best-fitting spectrum is {value} (limit {limit}), "
    "and largest near {location}.",
    distance="The score distance from the training spectra is {value} (limit {limit}).",
    band="A band or broad residual of {value} sigma (limit {limit}) is strongest near {location}.",
    absorption=(
        "Absorption lines that the model lacks number {value} (limit {limit}); "
        "the strongest is near {location}."
    ),
    emission="Line-core emission is {value} sigma (limit {limit}) at {location}.",
    outliers="The fraction of pixels rejected as outliers is {value} (limit {limit}), "
    "most near {location}.",
    veiling="Veiling, as by sky or a companion, is {value} of the continuum (limit {limit}).",
    broadening=(
        "Line broadening beyond the resolving power is {value} km/s in FWHM (limit {limit})."
    ),
    distortion="The wavelength scale is distorted by {value} line widths (limit {limit}).",
)
_EMISSION_LINE_NAMES = frozendict({"Hα": "H-alpha", "Hβ": "H-beta", "Ca II K": "Ca II K"})


@dataclass(frozen=True)
class FlagLimits:
    """The values beyond which a star is flagged.

    Attributes
    ----------
    diagnostics : Diagnostics of float
        The upper limits, fitted to held-out training stars.
    min_resolving_power : float
        The lowest unflagged resolving power.
    """

    diagnostics: Diagnostics[float]
    min_resolving_power: float
    settings: FlagSettings = field(default_factory=FlagSettings)

    def compute_novelty(self, diagnostics: Diagnostics[Array]) -> Array:
        """Return each star's largest ratio of a diagnostic to its limit."""
        return (np.column_stack(diagnostics) / self.diagnostics).max(axis=1)


class QualityFlags:
    """The flag bits of some stars, and the text of their reasons."""

    def __init__(self, star_count: int) -> None:
        self.bits = np.zeros(star_count, np.int32)
        self.reasons = np.full(star_count, "", object)

    def add(self, flag: Flag, mask: Array, reason: str | Callable[[int], str]) -> None:
        """Flag the stars in ``mask``. A callable ``reason`` gets each one's index."""
        for star in np.flatnonzero(mask).tolist():
            self.bits[star] |= flag
            text = reason if isinstance(reason, str) else reason(star)
            self.reasons[star] = f"{self.reasons[star]} {text}".lstrip()


def compute_flags(
    spectra: PreprocessedSpectra,
    estimates: Array,
    tolerance: Array,
    labels: Sequence[LabelSpec],
    space: LabelSpace,
    limits: FlagLimits,
) -> QualityFlags:
    """Test a batch's fits, and the range of its estimates.

    ``estimates`` are on the training stars' fitted scale, and ``tolerance`` is by how much each
    may exceed the training range. Both have shape (n_stars, n_labels).
    """
    flags = QualityFlags(len(estimates))
    _flag_label_range(flags, spectra.summary, estimates, tolerance, labels, space)
    for name, values, limit in zip(
        Diagnostics._fields, spectra.summary.diagnostics, limits.diagnostics, strict=True
    ):
        describe = partial(_describe_diagnostic, spectra, name, limit)
        flags.add(Flag.UNLIKE_TRAINING, (values > limit) & ~spectra.failures.mask, describe)
    _flag_observation(flags, spectra.summary, limits)
    _flag_convergence(flags, spectra.summary, spectra.fit.model.settings.solver)
    secondary, consistency = spectra.summary.secondary, spectra.summary.consistency
    flags.add(Flag.COMPOSITE, secondary.is_detected, secondary.describe)
    flags.add(Flag.INCONSISTENT, consistency.is_inconsistent, consistency.describe)
    return flags


def describe_range(label: LabelSpec, value: float, low: float, high: float) -> str:
    """Format a label's value beside its training range. All three are on the fitted scale."""
    with np.errstate(over="ignore"):
        value, low, high = label.from_fitted_scale(np.array([value, low, high]))
    limits = f"{low:.5g} to {label.format_value(high, '.5g')}"
    return f"{label.name} = {label.format_value(value, '.4g')} (training range {limits})"


def describe_first_label(
    labels: Sequence[LabelSpec], space: LabelSpace, values: Array, label_mask: Array
) -> str:
    """Apply `describe_range` to the first of one star's ``values`` that ``label_mask`` selects."""
    index = int(label_mask.argmax())
    return describe_range(labels[index], values[index], space.low[index], space.high[index])


def _flag_label_range(
    flags: QualityFlags,
    fit: FitSummary,
    estimates: Array,
    tolerance: Array,
    labels: Sequence[LabelSpec],
    space: LabelSpace,
) -> None:
    # The prior stops an estimate at the edge of the range, so it is also tested without the prior.
    unconstrained = estimates + fit.prior_offset
    low, high = space.low - tolerance, space.high + tolerance
    estimate_outside = (estimates < low) | (estimates > high)
    outside = estimate_outside | (unconstrained < low) | (unconstrained > high)
    tested = np.where(estimate_outside, estimates, unconstrained)
    flags.add(
        Flag.OUTSIDE_LABELS,
        outside.any(axis=1),
        lambda star: (
            "The spectrum indicates "
            f"{describe_first_label(labels, space, tested[star], outside[star])}."
        ),
    )


def _describe_diagnostic(spectra: PreprocessedSpectra, name: str, limit: float, star: int) -> str:
    wavelength = getattr(spectra.summary.diagnostic_wavelengths, name)[star]
    location = f"{wavelength:.0f} Angstrom"
    if name == "emission":
        line_name = next(line.name for line in LINES if line.vacuum == wavelength)
        location = f"{_EMISSION_LINE_NAMES[line_name]}, {location}"
    value = getattr(spectra.summary.diagnostics, name)[star]
    return getattr(_DIAGNOSTIC_REASONS, name).format(
        value=_format_number(value), limit=_format_number(limit), location=location
    )


def _format_number(value: float) -> str:
    """Round to three significant digits, without an exponent."""
    return np.format_float_positional(value, 3, fractional=False, trim="-")


def _flag_convergence(flags: QualityFlags, fit: FitSummary, settings: SolverSettings) -> None:
    state = fit.convergence
    flags.add(
        Flag.NOT_CONVERGED,
        ~state.converged,
        lambda star: (
            f"The fit stopped after {state.iteration_count[star]} iterations, with "
            f"{state.label_step[star]:.2g} sigma left to move in the labels "
            f"(limit {settings.label_tolerance:g}) "
            f"and a step of {state.decrement[star]:.2g} in chi2 per parameter "
            f"(limit {settings.decrement_tolerance:g})."
        ),
    )


def _flag_observation(flags: QualityFlags, fit: FitSummary, limits: FlagLimits) -> None:
    settings, velocities = limits.settings, fit.velocities
    flags.add(
        Flag.UNLIKE_TRAINING,
        abs(velocities.velocity) > settings.max_velocity,
        lambda star: (
            f"The radial velocity is {velocities.velocity[star]:.0f} km/s "
            f"(limit {settings.max_velocity:.0f} in either direction)."
        ),
    )
    # A coarse spectrum is tested per observed pixel, which is wider than the grid's.
    snr = fit.snr * np.sqrt(np.maximum(fit.pixel_width, 1))
    flags.add(
        Flag.LOW_SNR,
        snr < settings.min_snr,
        lambda star: f"The S/N is {snr[star]:.1f} (limit {settings.min_snr:g}).",
    )
    flags.add(
        Flag.VELOCITY_MISMATCH,
        velocities.is_refuted,
        lambda star: (
            f"The lines give {velocities.velocity[star]:.0f} km/s, which replaces the supplied "
            f"velocity: they differ by {abs(velocities.offset[star]):.0f} km/s "
            f"(limit {velocities.max_offset[star]:.0f})."
        ),
    )
    flags.add(
        Flag.LOW_RESOLUTION,
        fit.resolving_power < limits.min_resolving_power,
        lambda star: (
            f"The resolving power is {fit.resolving_power[star]:.0f} "
            f"(limit {limits.min_resolving_power:.0f})."
        ),
    )
