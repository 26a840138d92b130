"""Convolution to a lower resolving power."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from stellarlsu.core.batch import Batch
from stellarlsu.errors import InputError
from stellarlsu.numerics.blur import FWHM_PER_SIGMA, ConvolutionSettings, convolve_lsf
from stellarlsu.plugins.contracts import Transform


class MatchResolution(Transform):
    """Convolve spectra with a Gaussian, down to a target resolving power.

    The FWHM of the Gaussian in ln λ is √(R_target⁻² − R⁻²). Spectra with a lower or an unknown
    resolving power R are unchanged; a model measures an unknown one from the lines.

    Parameters
    ----------
    resolving_power : float, optional
        The target λ / FWHM. In a model, by default, the median of the training spectra.
    original : float, optional
        The resolving power of spectra that lack ``meta["resolving_power"]``.

    Attributes
    ----------
    resolving_power_ : float
        The target after ``fit``, or NaN if no training spectrum has a resolving power.
    convolution_settings_ : dict
        The discretization of the Gaussian, which ``fit`` records for the model file.

    Examples
    --------
    >>> import astropy.units as u
    >>> from specutils import Spectrum
    >>> wavelength = np.linspace(4990, 5010, 401)
    >>> line = Spectrum((1 - np.exp(-8 * (wavelength - 5000) ** 2)) * u.one, wavelength * u.AA)
    >>> smoothed = MatchResolution(2000, original=8500)(line)
    >>> print(smoothed.flux.min().round(2), smoothed.meta["resolving_power"])
    0.76 2000.0
    """

    restored_input = True
    state_version = 2

    def __init__(self, resolving_power: float | None = None, original: float | None = None) -> None:
        self.resolving_power = resolving_power
        self.original = original

    def fit(self, batches: Sequence[Batch]) -> Self:
        supplied = np.concatenate([batch.resolving_power for batch in batches])
        supplied = supplied[np.isfinite(supplied)]
        median = np.median(supplied) if len(supplied) else self.original or np.nan
        self.resolving_power_ = float(self.resolving_power or median)
        self.convolution_settings_ = ConvolutionSettings()._asdict()
        return self

    @classmethod
    def upgrade_state(cls, state: dict[str, Any], version: int) -> dict[str, Any]:
        """Add the settings that version 1 implied."""
        settings = {
            "truncation_sigmas": 4.0,
            "min_sampled_sigma": 0.6,
            "segment_pixels": 64,
            "sigma_tolerance": 0.001,
        }
        return {"convolution_settings_": settings} | state

    def annotate(self, batch: Batch) -> Batch:
        resolving_power = np.nan_to_num(batch.resolving_power, nan=self.original or np.nan)
        return batch.replace(resolving_power=resolving_power)

    def apply(self, batch: Batch) -> Batch:
        target = getattr(self, "resolving_power_", self.resolving_power)
        if target is None or target <= 0:
            raise InputError(f"MatchResolution needs a positive resolving_power, not {target}.")
        batch = self.annotate(batch)
        original = batch.resolving_power
        if not hasattr(self, "resolving_power_") and np.isnan(original).any():
            raise InputError(
                f"The resolving power of {np.isnan(original).sum()} of {len(batch)} spectra is "
                'unknown. Pass original=..., or set meta["resolving_power"].'
            )
        exceeds_target = original > target
        if not exceeds_target.any():
            return batch
        if batch.is_large:
            return batch.in_chunks(self.apply)
        log_fwhm = np.sqrt(np.where(exceeds_target, target**-2.0 - original**-2.0, 0))
        flux, sigma = convolve_lsf(
            batch.flux,
            batch.sigma,
            batch.mask,
            log_sigma=log_fwhm / FWHM_PER_SIGMA,
            pixel_density=batch.grid / np.gradient(batch.grid, axis=1),
            settings=ConvolutionSettings(**getattr(self, "convolution_settings_", {})),
        )
        return batch.replace(
            flux=flux,
            sigma=batch.sigma if batch.white else sigma,
            resolving_power=np.where(exceeds_target, target, original),
        )
