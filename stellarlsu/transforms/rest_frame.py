"""The Doppler shift to the rest frame."""

from typing import Any

import numpy as np

from stellarlsu.core.batch import Batch
from stellarlsu.core.conventions import check_medium, compute_doppler_factor, convert_to_unit
from stellarlsu.errors import InputError
from stellarlsu.numerics.air import air_to_vacuum
from stellarlsu.plugins.contracts import Transform


class RestFrame(Transform):
    """Shift spectra to the rest frame, in vacuum wavelengths.

    λ_rest = λ_vacuum √((c − v) / (c + v)). A spectrum that is already shifted is unchanged. A stack
    has one spectral axis, so a stack with several velocities is resampled onto that axis.

    Parameters
    ----------
    radial_velocity : `~astropy.units.Quantity`, optional
        One velocity, or one for each star. By default that of the spectrum, where zero
        means unknown, as in specutils; ``0 * u.km / u.s`` here declares the rest frame.
    medium : {"vacuum", "air"}, optional
        The medium of the input. By default ``meta["medium"]``, air for an ``AWAV`` axis, and
        otherwise vacuum.

    Examples
    --------
    >>> import astropy.units as u
    >>> from specutils import Spectrum
    >>> star = Spectrum([1, 0.5, 1] * u.one, [6570, 6571, 6572] * u.AA)
    >>> RestFrame(radial_velocity=300 * u.km / u.s)(star).spectral_axis.value.round(1)
    array([6563.4, 6564.4, 6565.4])
    """

    restored_input = shifts_to_rest = True

    def __init__(self, radial_velocity: Any = None, medium: str | None = None) -> None:
        self.radial_velocity = radial_velocity
        self.medium = medium

    def annotate(self, batch: Batch) -> Batch:
        if batch.shifted and batch.medium == "vacuum":
            return batch
        if self.radial_velocity is not None:
            batch = batch.with_velocity(
                convert_to_unit(self.radial_velocity, "km/s", "radial_velocity")
            )
        return batch.replace(medium=check_medium(self.medium) or batch.medium)

    def apply(self, batch: Batch) -> Batch:
        if batch.shifted and batch.medium == "vacuum":
            return batch
        batch = self.annotate(batch)
        factor = np.ones(len(batch)) if batch.shifted else compute_doppler_factor(batch.velocity)
        if n_unknown := np.count_nonzero(np.isnan(factor)):
            raise InputError(
                f"The radial velocity of {n_unknown} of {len(batch)} spectra is unknown. Pass "
                "radial_velocity, which is 0 * u.km / u.s for spectra already at rest."
            )
        return batch.replace(
            grid=air_to_vacuum(batch.grid) if batch.medium == "air" else batch.grid,
            stretch=batch.stretch / factor,
            medium="vacuum",
            shifted=True,
        )
