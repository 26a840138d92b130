"""What the spectrum model's fit gives for each star, in the form that the later steps read."""

from typing import NamedTuple

from stellarlsu.numerics import Array
from stellarlsu.spectrum_model.consistency import Consistency
from stellarlsu.spectrum_model.convergence import Convergence
from stellarlsu.spectrum_model.diagnostics import Diagnostics
from stellarlsu.spectrum_model.kinematics import Velocities
from stellarlsu.spectrum_model.secondary import SecondarySource


class FitSummary(NamedTuple):
    """The fit's results, with a row for each star. Labels are on the fitted scale.

    Attributes
    ----------
    labels : ndarray, (n_stars, n_labels)
        The posterior mode.
    covariance : ndarray, (n_stars, n_labels, n_labels)
        Its formal covariance.
    secondary_mode_variance : ndarray, (n_stars, n_labels)
        The variance that a secondary mode adds.
    prior_offset : ndarray, (n_stars, n_labels)
        The covariance times the likelihood's gradient: how much further the spectrum would move
        the labels without the prior of the training stars.
    scores : ndarray, (n_stars, n_components)
        The coefficients of the spectrum model's components.
    isolation : ndarray
        The distance from the nearest training labels, over its median among the training stars.
    instrument_mismatch : ndarray
        From 0 for the training spectrograph to 1 for certainly another.
    convergence : Convergence
        Whether the stopping rule was met, and the last step.
    velocities : Velocities
        The radial velocity and its tests.
    secondary : SecondarySource
        Any second source of light.
    consistency : Consistency
        How well the star's segments and wavelength regions agree.
    resolving_power, snr, observed_snr, chi2 : ndarray
        As in the result table.
    pixel_width : ndarray
        The width of the observed pixels, in grid pixels.
    coverage : ndarray
        The fraction of the model's usable pixels that the fit used.
    diagnostics : Diagnostics
        The statistics behind the flag UNLIKE_TRAINING.
    diagnostic_wavelengths : Diagnostics
        The rest wavelength, in Å, at which each peaks; NaN if it is not local.
    """

    labels: Array
    covariance: Array
    secondary_mode_variance: Array
    prior_offset: Array
    scores: Array
    isolation: Array
    instrument_mismatch: Array
    convergence: Convergence
    velocities: Velocities
    secondary: SecondarySource
    consistency: Consistency
    resolving_power: Array
    snr: Array
    observed_snr: Array
    chi2: Array
    pixel_width: Array
    coverage: Array
    diagnostics: Diagnostics[Array]
    diagnostic_wavelengths: Diagnostics[Array]
