"""The constants that a prediction reads. A model file stores each, so no default reaches it.

Each docstring gives the unit and the origin of the default. The others are dimensionless.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class PreprocessingSettings:
    """The constants of the checks on a fitted spectrum, and of its noise summary.

    Attributes
    ----------
    min_pixel_count : int
        Usable grid pixels below which a star has no estimate. Fewer cannot constrain anything
        beside the continuum.
    min_flux_significance : float
        In standard deviations of a sign test: how clearly the flux must be positive.
    flux_test_stride : int
        In pixels, between the samples of that test. Wider than a resolution element, so that the
        samples are independent.
    min_overlap_fraction : float
        If a spectrum has too few usable pixels and less than this fraction of its good pixels lies
        within the grid, the failure is attributed to its wavelength range.
    noise_sample_size : int
        In pixels: the most from which the median noise is taken. Good to about 8%.
    bin_pixels : int
        In pixels: the width of the bins over which pixel variances and squared regression weights
        are averaged. About the width of a broad line.
    native_fraction, imputed_fraction : float
        The observed fraction of a spectrum above which its imputation weight is 0, and below which
        it is 1. The first allows for the masks of an ordinary survey spectrum.
    """

    min_pixel_count: int = 24
    min_flux_significance: float = 2.0
    flux_test_stride: int = 4
    min_overlap_fraction: float = 0.5
    noise_sample_size: int = 250
    bin_pixels: int = 8
    native_fraction: float = 0.85
    imputed_fraction: float = 0.35


@dataclass(frozen=True)
class UncertaintySettings:
    """The constants of the blend and of the variance model.

    Attributes
    ----------
    blend_ramp_slope : float
        Without ``blends_native``, the blend is scaled by clip(1 - slope (1 - imputation weight),
        0, 1), so that a spectrum with a few gaps is left to the regression alone.
    isolation_onset : float
        In median neighbor distances: the isolation at which the blend starts to favor the fit,
        which extrapolates better than the regression. The effect is complete one unit further.
    isolation_exponent : int
        The power of the isolation in its variance term. Empirical.
    max_misfit, max_scatter_scale : float
        The caps on the two diagnostics that scale the instrument error. A star beyond either is
        usually flagged, and a larger error would add no information.
    """

    blend_ramp_slope: float = 1.5
    isolation_onset: float = 1.0
    isolation_exponent: int = 3
    max_misfit: float = 6.0
    max_scatter_scale: float = 3.0


@dataclass(frozen=True)
class PriorSettings:
    """The constants with which a user's priors are applied.

    Attributes
    ----------
    conflict_sigmas : float
        In joint errors: the difference at which a prior contradicts the spectrum. Conventional.
    degrees_of_freedom : float
        Of the Student t distribution whose tails match the residuals of real stars.
    """

    conflict_sigmas: float = 3.0
    degrees_of_freedom: float = 4.0


@dataclass(frozen=True)
class CorrectionSettings:
    """The constants with which a calibration's correction is applied and inverted.

    Attributes
    ----------
    taper_start, taper_end : float
        In length scales from the calibration stars: the correction applies in full up to the
        first, and vanishes at the second. Empirical.
    max_covariate : float
        In standard deviations: the clip on each covariate, which protects peculiar stars.
    inversion_steps : int
        The iterations that invert a correction. With the step size, they converge to a thousandth
        even if the correction shrinks a label's range threefold.
    inversion_step_size : float
        The relaxation factor of those iterations.
    """

    taper_start: float = 1.5
    taper_end: float = 3.5
    max_covariate: float = 4.0
    inversion_steps: int = 40
    inversion_step_size: float = 0.5


@dataclass(frozen=True)
class SynthesisSettings:
    """The constants of `Model.synthesize`.

    Attributes
    ----------
    envelope_width : float
        In km/s: the continuum bridges any narrower dip, such as an A star's Balmer line.
    envelope_smoothing : float
        In envelope widths: the Gaussian σ that rounds the envelope's corners.
    peak_smoothing : float
        In pixels: the Gaussian σ that keeps the model's own noise from setting the envelope.
    range_tolerance : float
        Relative: by how much a label may exceed its range, whose limits are printed to four digits.
    """

    envelope_width: float = 8000.0
    envelope_smoothing: float = 0.25
    peak_smoothing: float = 0.6
    range_tolerance: float = 5e-4
