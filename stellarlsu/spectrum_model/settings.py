"""Every constant that the fit of a spectrum reads. A model file saves them all.

The defaults apply only to newly trained models. Pixels are those of the model's grid, an LSF
variance is in pixels², and a flux is in units of the continuum. Unless another origin is given, a
value was chosen on validation stars. The records are named tuples so that kernels can read them.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from stellarlsu.numerics.noise import NoiseEstimatorSettings
from stellarlsu.spectrum_model.secondary_settings import SecondarySettings


class NoiseSettings(NamedTuple):
    """The weights and the robust loss of the likelihood."""

    outlier_onset: float = 3.5
    """The residual, in σ, from which a pixel loses weight."""
    outlier_cutoff: float = 7.0
    """The residual, in σ, from which it has none."""
    line_depth_tolerance: float = 0.07
    """The fraction of a line's depth that is added to σ in the outlier test."""
    smoothing_radius: int = 5
    """The half-width, in blocks, of the triangular window over which noise scales are averaged."""
    global_scale_weight: float = 1.5
    """The weight, in blocks, of the segment's mean noise scale in each local one."""
    min_scale: float = 0.5
    """The smallest factor on a supplied variance, and on the model variance."""
    min_estimated_scale: float = 0.03
    """The smallest factor on a variance estimated from the flux, which counts lines as noise."""
    min_residual_fraction: float = 0.25
    """The limit on the correction of the noise scale for the continuum's degrees of freedom."""
    correlation_length: float = 5.0
    """The distance over which noise can be correlated, in σ of the added LSF."""


class RegularizationSettings(NamedTuple):
    """The priors and bounds of the scores and the nuisance parameters."""

    score_degrees_of_freedom: float = 10.0
    """Of the scores' Student distribution, which keeps a peculiar star off the emulator."""
    max_scatter_scale: float = 10.0
    """The largest factor on the scores' covariance. Beyond it they would fit the noise."""
    knot_spacing_kms: float = 5000.0
    """Between continuum knots. Closer knots would take Balmer wings for continuum."""
    min_knot_intervals: int = 3
    """In a short segment, since a blaze function needs more than one cubic."""
    continuum_curvature: float = 0.5
    """The prior σ of the second differences of the log continuum's coefficients. It grows in
    inverse proportion to the knot spacing of a short segment."""
    shift_distortion: float = 0.1
    """The prior σ of each term of the wavelength distortion, in line widths."""
    lsf_gradient: float = 0.4
    """The prior σ of the linear term of the LSF variance, as a fraction of that variance."""
    distortion_length: float = 1500.0
    """The length, in pixels, below which those two priors shrink in proportion."""
    order_lsf_scatter: float = 0.1
    """The prior σ of an echelle order's LSF variance about the star's mean, as a fraction."""
    veiling_scale: float = 0.016
    """The scale of the veiling's heavy-tailed prior: a typical error of sky subtraction."""
    max_veiling: float = 0.4
    """The bound on the magnitude of the veiling."""
    max_lsf_variance: float = 950.0
    """The upper bound on the added LSF variance: R = 60 for pixels of 69 km/s."""
    max_sharpening: float = 1.9
    """The most variance that can be removed from the training LSF's, as a multiple of it. It
    exceeds 1 because rotation and rebinning also broaden the training spectra."""
    lsf_truncation: float = 3.7
    """The radius of the LSF kernel, in σ."""


class ContinuumSettings(NamedTuple):
    """When a segment's continuum gets closer knots than the default."""

    min_knot_spacing_kms: float = 1100.0
    """The closest spacing. It is two bins, which leaves every other bin to measure the noise."""
    min_knot_line_widths: float = 8.0
    """The same in line widths, since closer knots would follow the lines."""
    min_evidence: float = 20.0
    """Twice the log Bayes factor that each halving of the spacing must bring."""
    max_normalized_scatter: float = 0.025
    """A segment starts with the closest knots if its log flux level has a smaller median absolute
    deviation, since it may have been normalized."""
    max_flattening: float = 0.2
    """It keeps close knots unless it has lost less than this fraction of its broad features."""
    flattening_significance: float = 2.0
    """The margin, in σ, by which that must be shown."""
    min_bin_error: float = 0.005
    """An error that every bin has besides its noise, so that no few bins decide those tests."""
    ripple_tolerance: float = 0.02
    """The error of the continuum in a bin that does the labels no harm, and is no evidence."""
    max_residual: float = 0.3
    """Residuals are clipped at this value, against cosmic rays and emission lines."""
    screening_chi2: float = 140.0
    """The evidence is computed only if the products of adjacent bins' residuals, in σ, sum to more.
    A smaller ripple only adds to the noise scale, and does not bias the labels."""


class NebulaSettings(NamedTuple):
    """The search for nebular emission lines, which are then masked."""

    max_velocity_kms: float = 300.0
    """The search radius about the star's velocity."""
    min_significance: float = 4.0
    """That of the forbidden lines together, in σ."""
    max_line_significance: float = 3.5
    """The most that one line counts, so that a cosmic ray is no detection."""
    flux_tolerance: float = 0.02
    """The model's error in the sum of two pixels."""
    mask_radius_kms: float = 240.0
    """Three σ of an unresolved line at R = 1800. The mask widens with the fitted lines."""


class SolverSettings(NamedTuple):
    """The iteration and its stopping rule."""

    label_tolerance: float = 0.08
    """Convergence requires that the labels have less than this many formal σ left to move."""
    decrement_tolerance: float = 0.02
    """Convergence also requires that χ² falls by less than this for each parameter."""
    max_contraction: float = 0.9
    """The cap on the ratio of successive steps, from which the remaining distance is estimated."""
    max_iterations: int = 40
    """A fit that needs more is flagged ``NOT_CONVERGED``."""
    coarse_components: int = 16
    """The number of components in the global search; a multiple of 8."""
    max_label_iterations: int = 6
    """The limit on the inner iterations, which maximize the label posterior."""
    damping: float = 1.0
    """The initial factor on each step. Aitken's relaxation then adapts it, up to 1."""
    max_continuum_step: float = 0.7
    """The limit on a step in the log continuum."""
    hessian_tolerance: float = 0.4
    """The relative error of the weights that the approximate Hessian may have."""
    hessian_flux_tolerance: float = 0.005
    """The root mean square change in the model flux after which the Hessian is rebuilt."""
    lsf_level_ratio: float = 1.35
    """The ratio of successive LSF variances, plus 1, at which Gram matrices are tabulated."""
    mode_separation: float = 2.5
    """A secondary mode is sought this many σ of the local label prior from the solution."""
    max_mode_chi2: float = 20.0
    """A secondary mode must be within this χ² of the best candidate in the global search."""
    evidence_weight: float = 0.25
    """The factor on the log evidence between two modes, since residuals are not Gaussian."""


class SearchSettings(NamedTuple):
    """The cross-correlation that starts the fit."""

    template_count: int = 12
    """Enough for a hot, a warm and a cool star of each metallicity."""
    template_iterations: int = 4
    """The iterations of k-means that find them among the candidates."""
    template_rank: int = 4
    """The number of principal components that stand for the templates."""
    max_velocity_kms: float = 1200.0
    """The search radius. No star of the Milky Way's halo is much faster."""
    max_lag_count: int = 48
    """The number of trial velocities above which a fine grid is searched with a stride."""
    level_radius_kms: float = 2800.0
    """The half-width of the running mean that is taken for the continuum."""
    template_error: float = 0.03
    """The typical difference in flux between a template and a real star."""
    depth_clip: float = 7.0
    """Depths are clipped at this multiple of their mean, and peaks at half, against cosmic rays."""
    min_significance: float = 6.0
    """The peak, in σ, that gives a velocity. Noise alone reaches about 4."""
    separate_velocity_chi2: float = 54.0
    """The χ² that a segment must gain to take a velocity of its own, and not its star's."""
    width_count: int = 12
    """The number of trial line widths."""


class ResamplingSettings(NamedTuple):
    """How observations are put on the model's grid."""

    max_shift: float = 0.35
    """The shift, in line widths, above which a segment leaves its supplied velocity."""
    shift_tolerance: float = 0.02
    """The shift, in line widths, above which any other segment is resampled."""
    smoothing_tolerance: float = 1.0
    """The mean change in LSF variance above which a segment is smoothed again, in units of the
    formal error of its shift in pixels, which is about that of its LSF variance."""
    min_smoothing: float = 0.55
    """The deficit of LSF variance from which a spectrum that is known to be sharper is smoothed."""
    max_model_sharpening: float = 0.75
    """The deficit beyond which any other is. Slow rotators of the training set have less."""
    max_transient_sharpening: float = 1.25
    """The same before the fit has converged."""
    oversampling: int = 3
    """Sharp lines are smoothed on pixels this many times finer than the grid, against aliasing."""
    fine_pixel_width: float = 0.55
    """Narrower pixels imply a sharper spectrograph than the training one."""
    resolved_pixel_width: float = 0.7
    """Narrower pixels show detail that the grid averages away, so ``best_fit`` smooths them."""
    wide_pixel_width: float = 1.15
    """From this width on, one pixel and its noise spread over three of the grid."""
    coarse_pixel_width: float = 1.6
    """Wider pixels would show as steps on the grid, and are smoothed."""
    coarse_pixel_smoothing: float = 0.45
    """The σ of the Gaussian that smooths wide pixels, as a fraction of their width."""
    spike_height: float = 0.25
    """A wide pixel is masked if it rises by this fraction of the flux, or falls by twice it."""
    spike_significance: float = 4.5
    """A masked spike must also exceed this multiple of its σ and of its neighbours' slopes."""
    min_segment_length_kms: float = 1800.0
    """A shorter segment is joined to any that it adjoins. No echelle order is as short."""
    max_order_length_kms: float = 30_000.0
    """A shorter one of several segments is an echelle order: it has a blaze, and few lines."""
    order_edge_level: float = 0.6
    """The ends of an order are masked where they fall below this fraction of its median."""
    blaze_degree: int = 5
    """The degree of the polynomial that first estimates an order's log blaze function."""


class DiagnosticSettings(NamedTuple):
    """The scales against which residuals and velocities are judged."""

    continuum_tolerance: float = 0.012
    """The difference in flux between two good spectrographs, in the continuum."""
    response_tolerance: float = 0.018
    """The height of a narrow feature in a spectrograph's response, as at a join of two arms."""
    response_feature_radius: int = 2
    """The number of blocks to each side over which the continuum rings about such a feature."""
    depth_tolerance: float = 0.15
    """The additional difference in a line, as a fraction of its depth."""
    noise_tolerance: float = 0.5
    """The fraction of the noise variance by which a good fit's residuals may exceed it."""
    max_noise_correlation: float = 2.0
    """The most by which resampling makes differences of pixels understate the noise variance."""
    snr_sample_size: int = 256
    """The number of a segment's own pixels from which their median S/N is taken."""
    absorption_significance: float = 4.0
    """The depth over three pixels, in σ, of a line that the model lacks."""
    balmer_core_tolerance: float = 1.7
    """The extra allowance for Balmer cores, which vary with activity and rotation."""
    core_depth_tolerance: float = 0.04
    """The fraction of its depth by which a normal star's core may differ from the model's."""
    line_window_kms: float = 1700.0
    """The distance from a line within which the highest flux is taken for its continuum."""
    chromospheric_emission: float = 1.0
    """The typical height of an active M dwarf's emission. The fit rejects it, and is unharmed."""
    min_dwarf_contrast: float = 0.25
    """The depth of Na D or Ca I 4227, less a Balmer line's, from which that is allowed: K2 V."""
    full_dwarf_contrast: float = 0.4
    """The same, from which it is allowed in full: K5 V."""
    balmer_wing_radius: float = 80.0
    """The distance, in Å, within which an A star's Balmer wings end."""
    balmer_wing_tolerance: float = 0.02
    """The dip of an A star's fitted continuum inside those wings."""
    resolution_tolerance: float = 1.3
    """The factor by which lines may be broader than a supplied resolving power implies."""
    min_resolved_width: float = 1.5
    """The FWHM, in pixels, below which a supplied resolving power is reported. Without one,
    narrower lines are measured on the spectrum's own pixels."""
    lag_ratio: float = 1.25
    """The ratio of successive lags in that measurement."""
    max_relative_flux: float = 2.0
    """It clips the flux at this multiple of the median, against cosmic rays."""
    min_structure_significance: float = 10.0
    """The rise of the mean squared difference with the lag, in σ, that it needs."""
    velocity_tolerance_kms: float = 35.0
    """Half a pixel of SDSS or LAMOST: a smaller error in a supplied velocity does no harm."""
    velocity_significance: float = 4.0
    """The offset, in σ, that refutes a supplied velocity."""
    centroid_error: float = 0.02
    """The systematic error of a velocity, as a fraction of the lines' FWHM."""


class ConsistencySettings(NamedTuple):
    """The comparison of the labels that a star's segments or wavelength regions give alone."""

    region_count: int = 3
    """The number of wavelength regions into which a single spectrum is divided."""
    max_deviation: float = 5.0
    """The difference, in σ, beyond which a star is flagged ``INCONSISTENT``."""
    expected_deviation: float = 2.5
    """The difference, in σ, from which its errors grow."""
    screening_drift: float = 1.65
    """A single spectrum is divided only if `measure_label_drift` exceeds this."""
    screening_scatter_scale: float = 8.0
    """It is also divided if its scatter scale exceeds this, since the scores can hide a drift."""
    label_tolerance: float = 0.5
    """The solver's setting for a subset, whose labels are only compared."""
    decrement_tolerance: float = 0.1
    """The same."""
    max_iterations: int = 8
    """The same."""
    flattening_error: float = 2.0
    """The error, in formal σ, from a normalization that removes all the broad features."""


class RestorationSettings(NamedTuple):
    """Which observed pixels the regression gets."""

    max_retained_veiling: float = 0.015
    """Less veiling than this is mostly the noise of its own measurement, and is not removed."""
    max_retained_ripple: float = 0.0
    """The transforms get the observed continuum too if its relative ripple is below this. That is
    for a regression that was trained on spectra with their continua, so it is 0 by default."""
    ripple_scale_kms: float = 10_000.0
    """The σ of the smoothing against which that ripple is measured."""
    min_continuum_coverage: float = 0.7
    """The fraction of a spectrum that must be retained for its continuum to be."""
    lsf_mismatch_weight: float = 0.1
    """The weight of an unusual line width as evidence of another instrument. Training sets it to
    1 for a noise-free grid, where it marks a real star."""


@dataclass(frozen=True)
class FitSettings:
    """The settings of each stage of the fit.

    Attributes
    ----------
    noise, noise_estimator, prior, continuum, nebula
        Those of the objective.
    solver, search, resampling
        Those of its minimization.
    secondary, diagnostics, consistency, restoration
        Those of what follows from the solution.
    """

    noise: NoiseSettings = field(default_factory=NoiseSettings)
    noise_estimator: NoiseEstimatorSettings = field(default_factory=NoiseEstimatorSettings)
    prior: RegularizationSettings = field(default_factory=RegularizationSettings)
    continuum: ContinuumSettings = field(default_factory=ContinuumSettings)
    nebula: NebulaSettings = field(default_factory=NebulaSettings)
    solver: SolverSettings = field(default_factory=SolverSettings)
    search: SearchSettings = field(default_factory=SearchSettings)
    resampling: ResamplingSettings = field(default_factory=ResamplingSettings)
    secondary: SecondarySettings = field(default_factory=SecondarySettings)
    diagnostics: DiagnosticSettings = field(default_factory=DiagnosticSettings)
    consistency: ConsistencySettings = field(default_factory=ConsistencySettings)
    restoration: RestorationSettings = field(default_factory=RestorationSettings)
