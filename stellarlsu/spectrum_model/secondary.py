"""The records of a second source of light in a star's spectrum."""

from typing import NamedTuple, Self

import numpy as np

from stellarlsu.numerics import Array


class SecondaryLight(NamedTuple):
    """What each star's fit adds to its rest-frame spectrum, before the LSF."""

    flux: Array
    """(n_stars, n_pixels): in units of the star's continuum; 0 without a second source."""
    fraction: Array
    """The mean fraction of the light in the fitted pixels; NaN without a second source."""
    velocity_offset: Array
    """The source's velocity less the star's, in km/s; NaN without a second source."""
    log_odds: Array
    """The natural logarithm of the posterior odds of a second source; NaN if not tested."""

    @classmethod
    def allocate(cls, star_count: int, pixel_count: int) -> Self:
        """Return the record of single stars."""
        flux = np.zeros((star_count, pixel_count), np.float32)
        return cls(flux, *np.full((3, star_count), np.nan))

    @property
    def is_present(self) -> Array:
        """True for each star with a second source."""
        return np.isfinite(self.fraction)


class SecondarySource(NamedTuple):
    """Each star's detected second source. The fields are those of `SecondaryLight`."""

    fraction: Array
    velocity: Array
    """In the frame of the star's reported velocity, in km/s."""
    velocity_offset: Array
    log_odds: Array
    min_log_odds: Array
    """The limit above which a source is detected."""

    @classmethod
    def from_light(cls, light: SecondaryLight, velocity: Array, min_log_odds: float) -> Self:
        """Summarize the second sources of stars whose lines have ``velocity``, in km/s."""
        offset, limit = light.velocity_offset, np.full(len(velocity), min_log_odds)
        return cls(light.fraction, velocity + offset, offset, light.log_odds, limit)

    @property
    def is_detected(self) -> Array:
        """True for each star with a second source."""
        return np.isfinite(self.fraction)

    def describe(self, star: int) -> str:
        """Return the reason of the flag."""
        return (
            f"A second source has {self.fraction[star]:.0%} of the light, at "
            f"{self.velocity_offset[star]:+.0f} km/s from the star (log odds "
            f"{self.log_odds[star]:.1f}; limit {self.min_log_odds[star]:g})."
        )
