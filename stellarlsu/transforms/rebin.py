"""Resampling onto a logarithmic grid."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from stellarlsu.core.batch import MAX_PIXELS, Batch
from stellarlsu.core.conventions import convert_to_unit
from stellarlsu.errors import InputError
from stellarlsu.numerics import Array
from stellarlsu.plugins.contracts import Transform

# The first log10(λ / Å), the step and the number of bins.
_NAMED_GRIDS = frozendict(sdss=(3.581862, 1e-4, 3821))
# At each end, this fraction of the spectra may stop early without shrinking the common range.
_TRIMMED_FRACTION = 0.1
# A spectrum that ends farther than this inside the median end, in log10 λ, is ignored.
_MAX_LOG_DEVIATION = 0.01
# In bins. It keeps a limit that lies on a bin center from being lost to rounding.
_ROUNDING_TOLERANCE = 1e-3


class Rebin(Transform):
    """Resample onto a grid that is uniform in log wavelength, conserving flux.

    A bin's flux is Σ wᵢfᵢ / Σ wᵢ, where wᵢ is its overlap with unmasked pixel i, and variances are
    propagated. A bin is masked if those pixels cover less than half of it.

    Parameters
    ----------
    grid : "sdss" or `~astropy.units.Quantity`, optional
        The 3,821 pixels of Li et al. (2015), or any increasing bin centers. By default the common
        range of the spectra (in a model, the training spectra), ignoring a few truncated ones.
    step : float, optional
        The step in log10 wavelength. The default is that of SDSS and LAMOST, 69 km/s.
    start, stop : `~astropy.units.Quantity`, optional
        The first and last wavelength, which override the common range.

    Attributes
    ----------
    grid_ : ndarray
        The bin centers in Å, after ``fit``.

    Examples
    --------
    >>> import astropy.units as u
    >>> from specutils import Spectrum
    >>> star = Spectrum(np.ones(6000) * u.Jy, np.arange(3500, 9500) * u.AA)
    >>> Rebin("sdss")(star).shape
    (3821,)
    >>> Rebin(start=400 * u.nm, stop=500 * u.nm, step=1e-3)(star).shape
    (97,)
    """

    restored_input = True

    def __init__(
        self, grid: Any = None, step: float = 1e-4, start: Any = None, stop: Any = None
    ) -> None:
        self.grid = grid
        self.step = step
        self.start = start
        self.stop = stop

    def fit(self, batches: Sequence[Batch]) -> Self:
        self.grid_ = self._build_grid(batches)
        return self

    def apply(self, batch: Batch) -> Batch:
        if hasattr(self, "grid_"):
            if not batch.mask.any() and np.array_equal(batch.wavelength, self.grid_[None]):
                return batch
            # In a model, a spectrum outside the grid must not fail the whole batch.
            return batch.resampled(self.grid_)
        grid = self._build_grid([batch])
        result = batch.resampled(grid)
        if result.mask.all():
            raise InputError(
                f"No unmasked pixel overlaps the grid, {grid[0]:.0f} to {grid[-1]:.0f} Å. "
                "Check the wavelength unit and the mask, or choose another grid."
            )
        return result

    def _build_grid(self, batches: Sequence[Batch]) -> Array:
        """Return the bin centers in Å, (n_bins,)."""
        if isinstance(self.grid, str):
            if self.grid.lower() not in _NAMED_GRIDS:
                raise InputError(f'grid must be "sdss" or wavelengths, not {self.grid!r}.')
            log_start, step, n_bins = _NAMED_GRIDS[self.grid.lower()]
            return 10 ** (log_start + step * np.arange(n_bins))
        if self.grid is not None:
            centers = convert_to_unit(self.grid, "Angstrom", "grid")
            if centers.ndim != 1 or len(centers) < 2 or not (np.diff(centers) > 0).all():
                raise InputError(
                    "grid must be a 1-D array of at least 2 strictly increasing wavelengths; "
                    f"got shape {centers.shape}."
                )
            return centers
        if not self.step > 0:
            raise InputError(f"step must be positive, not {self.step}.")
        log_start, log_stop = (
            _find_common_range(batches) if self.start is None or self.stop is None else (0.0, 0.0)
        )
        if self.start is None:
            log_start = np.ceil(log_start / self.step - _ROUNDING_TOLERANCE) * self.step
        else:
            log_start = np.log10(convert_to_unit(self.start, "Angstrom", "start").item())
        if self.stop is not None:
            log_stop = np.log10(convert_to_unit(self.stop, "Angstrom", "stop").item())
        n_bins = np.floor((log_stop - log_start) / self.step + _ROUNDING_TOLERANCE) + 1
        if not 2 <= n_bins <= MAX_PIXELS:
            raise InputError(
                f"The range {10**log_start:.0f} to {10**log_stop:.0f} Å gives no grid of 2 to "
                f"{MAX_PIXELS:,} pixels at step={self.step}. Check that the spectra overlap, "
                "or set start, stop and step."
            )
        return 10 ** (log_start + self.step * np.arange(n_bins))


def _find_common_range(batches: Sequence[Batch]) -> tuple[float, float]:
    """Return the range of log10(λ / Å) that nearly all spectra cover."""
    limits = []
    for batch in batches:
        rows = np.flatnonzero(~batch.mask.all(axis=1))
        end_pixels = batch.mask.argmin(axis=1), -1 - batch.mask[:, ::-1].argmin(axis=1)
        grid = np.broadcast_to(batch.grid, batch.mask.shape)
        limits.append([grid[rows, pixel[rows]] * batch.stretch[rows] for pixel in end_pixels])
    log_starts, log_stops = np.log10(np.hstack(limits))
    if not len(log_starts):
        raise InputError("Every pixel of every spectrum is masked. Check masks and variances.")
    return _compute_robust_maximum(log_starts), -_compute_robust_maximum(-log_stops)


def _compute_robust_maximum(log_wavelengths: Array) -> float:
    """Return an upper quantile of the values that are not far above the median."""
    median = np.quantile(log_wavelengths, 0.5, method="lower")
    inliers = log_wavelengths[log_wavelengths <= median + _MAX_LOG_DEVIATION]
    return float(np.quantile(inliers, 1 - _TRIMMED_FRACTION, method="higher"))
