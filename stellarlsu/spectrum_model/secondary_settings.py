"""The constants of the search for a second source."""

from typing import NamedTuple


class SecondarySettings(NamedTuple):
    """The search for a second source: a companion, or moonlight."""

    prior_odds: float = 0.15
    """The odds of a second source, as of a binary. With 0 there is no search."""
    min_log_odds: float = 3.0
    """A star is fitted with two sources above this natural logarithm of the posterior odds."""
    min_resolved_fraction: float = 0.1
    """The fraction of the light from which that fit is a detection, if the source's lines are
    resolved from the star's. An asymmetric LSF mimics a fainter source."""
    min_blended_fraction: float = 0.145
    """The same for a source at the star's velocity, which a peculiar star mimics."""
    min_trial_fraction: float = 0.07
    """The smallest fraction that is tried."""
    max_fraction: float = 0.5
    """The largest, beyond which the second source would be the first."""
    max_offset_kms: float = 600.0
    """The search radius about the star's velocity."""
    moonlight_offset_kms: float = 50.0
    """The σ of moonlight's velocity offset: that of the stars of the Galactic disk."""
    halo_probability: float = 0.02
    """The probability that its offset is instead uniform within the radius, like a companion's."""
    max_lag_count: int = 24
    """The number of trial velocities above which they are more than one pixel apart."""
    template_count: int = 4
    """The number of types of companion."""
    min_teff: float = 3700.0
    """That of the coolest type, in K, for a model with the label ``teff``."""
    max_teff: float = 7500.0
    """That of the hottest type, in K. A hotter source has too few lines to show as the fainter."""
    solar_teff: float = 5772.0
    """That of moonlight, in K (IAU 2015 Resolution B3)."""
    solar_logg: float = 4.44
    """That of moonlight and of every type of companion. Their [Fe/H] is 0."""
    max_isolation: float = 2.0
    """A type that is more isolated from the training stars takes the labels of the nearest."""
    moonlight_probability: float = 0.5
    """The prior probability that a second source is moonlight."""
    moonlight_slope: float = 2.0
    """Moonlight is bluer than the Sun by about this power of the wavelength."""
    fraction_error: float = 0.01
    """The systematic error of the score test's fraction."""
    fraction_factor: float = 2.0
    """The true fraction of an injected source over the score test's, whose linear model and
    inflated variances lower it. The variance of the labels is evaluated at the true one."""
    blended_bias: float = -1.0
    """The mean of the score test, in σ, for a single star and a source at its velocity. The
    emulator averages unlike stars, and so is itself slightly composite."""
    sample_size: int = 480
    """The number of a star's pixels from which the variance of the score test is estimated."""
    resolved_variance_ratio: float = 0.6
    """The variance of the score test over the screen's power, for a source with resolved lines."""
    blended_variance_slope: float = 3.0
    """That ratio for a source at the star's velocity, over the noise of a pixel. The less noise,
    the more of the source the scores absorb."""
    screen_log_odds: float = -2.0
    """The score test is applied to the stars whose screen exceeds these log odds."""
    candidate_count: int = 8
    """The number of the screen's best types and velocities that the score test gets."""
    max_refits: int = 6
    """The limit on the Gauss–Newton steps in a detected source's parameters."""
    refit_tolerance: float = 1.5
    """They stop when a step would lower χ² by less than this."""
    min_growth: float = 1.1
    """They also stop when a source is too faint for detection, and grows by less than this."""
    fraction_step: float = 0.15
    """The σ of the damping of such a step in the fraction."""
    slope_sigma: float = 1.0
    """The prior σ of the source's spectral slope about its type's, as a power of the wavelength."""
    label_sigma: float = 0.5
    """The prior σ of its labels about its type's, in standard deviations of the training labels."""
