"""A transform, implemented on one star's Spectrum."""

import numpy as np
from astropy.nddata import StdDevUncertainty
from astropy.stats import mad_std
from scipy.ndimage import median_filter
from specutils import Spectrum

from stellarlsu.plugins import Transform


class Despike(Transform):
    """Mask cosmic rays: pixels that exceed the running median.

    Parameters
    ----------
    threshold : float, optional
        The minimum excess, in standard deviations.
    window : int, optional
        The number of pixels in the running median.
    """

    def __init__(self, threshold: float = 5.0, window: int = 7) -> None:
        self.threshold = threshold
        self.window = window

    def apply_spectrum(self, spectrum: Spectrum) -> Spectrum:
        valid = ~spectrum.mask
        if not valid.any():
            return spectrum
        flux = spectrum.flux.value[valid]
        excess = flux - median_filter(flux, self.window, mode="mirror")
        if spectrum.uncertainty is None:
            sigma = mad_std(np.diff(flux)) / np.sqrt(2)
        else:
            sigma = spectrum.uncertainty.represent_as(StdDevUncertainty).array[valid]
        mask = spectrum.mask.copy()
        mask[valid] = excess > self.threshold * sigma
        return Spectrum(
            spectrum.flux,
            spectrum.spectral_axis,
            uncertainty=spectrum.uncertainty,
            mask=mask,
            meta=spectrum.meta,
        )
