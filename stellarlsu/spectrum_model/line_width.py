"""The width of lines that are too narrow for the model's grid, from a spectrum's own pixels.

For Gaussian lines of standard deviation σ at random positions, the mean squared difference between
pixels τ apart is S(τ) = 2 noise + A (1 − exp(−τ² / 4σ²)), which is steepest at τ = √2 σ.
"""

import numpy as np

from stellarlsu.numerics import Array
from stellarlsu.numerics.blur import FWHM_PER_SIGMA
from stellarlsu.spectrum_model.settings import DiagnosticSettings


def measure_line_fwhm(
    flux: Array, mask: Array, max_fwhm: float, settings: DiagnosticSettings
) -> float:
    """Return the typical FWHM of the lines in one spectrum, in its pixels.

    It is NaN unless S(τ) is steepest at a width below ``max_fwhm`` pixels, and rises significantly.
    """
    max_lag = max_fwhm / FWHM_PER_SIGMA * np.sqrt(2)
    if np.count_nonzero(~mask) < 4 * max_lag or not (level := np.median(flux[~mask])) > 0:
        return np.nan
    exponents = np.arange(np.log(max_lag) / np.log(settings.lag_ratio) + 2)
    lags = np.unique(np.rint(settings.lag_ratio**exponents)).astype(int)
    if len(lags) < 3:
        return np.nan
    is_valid = ~mask
    flux = np.clip(np.where(mask, 0, flux) / level, 0, settings.max_relative_flux)
    structure = np.empty(len(lags))
    for index, lag in enumerate(lags):
        is_pair = is_valid[lag:] & is_valid[:-lag]
        difference = (flux[lag:] - flux[:-lag]) * is_pair
        structure[index] = difference @ difference / max(np.count_nonzero(is_pair), 1)
    slope, centers = np.diff(structure) / np.diff(lags), (lags[1:] + lags[:-1]) / 2
    peak = int(slope.argmax())
    rise, noise = structure[-1] - structure[0], structure[0] / np.sqrt(np.count_nonzero(is_valid))
    if peak == len(slope) - 1 or rise < settings.min_structure_significance * noise:
        return np.nan
    lag = centers[peak]
    if peak:
        window = slice(peak - 1, peak + 2)
        _, linear, quadratic = np.polynomial.polynomial.polyfit(centers[window], slope[window], 2)
        lag = -linear / (2 * quadratic)
    return float(FWHM_PER_SIGMA * lag / np.sqrt(2))
