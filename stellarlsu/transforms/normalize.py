"""Flux normalization."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from stellarlsu.core.batch import Batch
from stellarlsu.core.conventions import C_KMS
from stellarlsu.errors import InputError
from stellarlsu.numerics import Array
from stellarlsu.numerics.continuum import (
    ContinuumSettings,
    compute_masked_median,
    divide_by_continuum,
    smooth_continuum,
)
from stellarlsu.plugins.contracts import Transform

# The lower bound of the width in pixels, and its rounding, which lets spectra with nearly equal
# pixel scales use the same cached weights.
_WIDTH_SETTINGS = frozendict(min_pixels=1, decimals=3)


class Normalize(Transform):
    """Divide each spectrum by its median, or by a pseudo-continuum.

    The pseudo-continuum is a local linear regression with Gaussian weights. It is a mean, not an
    upper envelope, so it does not depend on S/N. It follows a slope to both ends, so dividing by
    it removes nearly all reddening and flux calibration errors. Pixels whose divisor is not
    positive are masked.

    Parameters
    ----------
    method : {"continuum", "median"}, optional
        The divisor.
    width : float, optional
        The standard deviation of the Gaussian weights, in km/s.
    clip : pair of float, optional
        The minimum and maximum normalized flux, which limit the effect of cosmic rays.

    Attributes
    ----------
    continuum_settings_, width_settings_ : dict
        The discretization and the lower bounds of the pseudo-continuum and of its width in
        pixels, which ``fit`` records for the model file.

    Examples
    --------
    >>> import astropy.units as u
    >>> from specutils import Spectrum
    >>> star = Spectrum([4, 2, 4] * u.Jy, [5000, 5001, 5002] * u.AA)
    >>> Normalize("median")(star).flux
    <Quantity [1. , 0.5, 1. ]>
    """

    state_version = 2

    def __init__(
        self,
        method: str = "continuum",
        width: float = 4000.0,
        clip: tuple[float, float] | None = None,
    ) -> None:
        self.method = method
        self.width = width
        self.clip = clip

    def fit(self, batches: Sequence[Batch]) -> Self:
        self.continuum_settings_ = ContinuumSettings()._asdict()
        self.width_settings_ = dict(_WIDTH_SETTINGS)
        return self

    @classmethod
    def upgrade_state(cls, state: dict[str, Any], version: int) -> dict[str, Any]:
        """Add the settings that version 1 implied."""
        return {
            "continuum_settings_": {
                "blocks_per_sigma": 4.0,
                "truncation_sigmas": 4.0,
                "min_mean_fraction": 0.3,
            },
            "width_settings_": {"min_pixels": 1, "decimals": 3},
        } | state

    def apply(self, batch: Batch) -> Batch:
        if batch.is_large:
            return batch.in_chunks(self.apply)
        flux = batch.filled()
        if self.method == "median":
            divisor = np.empty(flux.shape, flux.dtype)
            divisor[:] = compute_masked_median(flux, batch.mask)[:, None]
        elif self.method == "continuum":
            divisor = self._estimate_continuum(flux, batch.sampling())
        else:
            raise InputError(f'method must be "continuum" or "median", not {self.method!r}.')
        limits = np.array((-np.inf, np.inf) if self.clip is None else self.clip, flux.dtype)
        if limits.shape != (2,) or not limits[0] < limits[1]:
            raise InputError(f"clip must be (minimum, maximum), in that order, not {self.clip}.")
        flux, sigma, mask = divide_by_continuum(flux, batch.sigma, batch.mask, divisor, limits)
        return batch.replace(flux=flux, sigma=sigma, mask=mask, flux_unit="")

    def _estimate_continuum(self, flux: Array, log_step: Array) -> Array:
        """Smooth ``flux``, (n_stars, n_pixels), given each row's pixel step in ln λ."""
        if not self.width > 0:
            raise InputError(f"width must be positive, not {self.width} km/s.")
        settings = ContinuumSettings(**getattr(self, "continuum_settings_", {}))
        width_settings = getattr(self, "width_settings_", _WIDTH_SETTINGS)
        widths = np.maximum(self.width / C_KMS / log_step, width_settings["min_pixels"])
        widths = widths.round(width_settings["decimals"])
        if (widths == widths[0]).all():
            return smooth_continuum(flux, widths[0], settings)
        rows = zip(flux, widths, strict=True)
        return np.vstack([smooth_continuum(row[None], width, settings) for row, width in rows])
