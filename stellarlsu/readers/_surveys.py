"""Utilities of the survey readers: logarithmic grids, redshifts and the merging of arms."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from stellarlsu.core.conventions import redshift_to_velocity
from stellarlsu.core.fits import HDU
from stellarlsu.errors import ReadError
from stellarlsu.numerics import Array
from stellarlsu.plugins.source import Source

SURVEY_FLUX_UNIT = "1e-17 erg / (Angstrom s cm2)"
# In SDSS, worse conditions already have zero inverse variance; most other bits describe the fiber.
BRIGHT_SKY_BIT = 1 << 23
# 3,000 km/s, which exceeds any Galactic star's velocity and so indicates a template mismatch.
_MAX_REDSHIFT = 0.01
# In Å. Pixels of overlapping arms that are closer than this are the same pixel.
_WAVELENGTH_TOLERANCE = 1e-3


class Arm(NamedTuple):
    """One arm: ``wavelength`` (n_pixels,) in Å; ``flux``, ``ivar`` (n_rows, n_pixels)."""

    wavelength: Array
    flux: Array
    ivar: Array


def make_log_grid(log_start: float, log_step: float, pixel_count: int) -> Array:
    """Return the wavelengths 10 ** (log_start + log_step × i) in Å, for zero-based pixels i."""
    # The copy protects the cached array from modification by the caller.
    return _compute_log_grid(log_start, log_step, pixel_count).copy()


@lru_cache(maxsize=256)
def _compute_log_grid(log_start: float, log_step: float, pixel_count: int) -> Array:
    if not (0 < log_start < 9 and 0 < abs(log_step) * pixel_count < 9):
        raise ReadError(
            f"The log10 wavelength scale is missing or invalid (start {log_start:g}, step "
            f"{log_step:g}, {pixel_count} pixels). Download the file again."
        )
    return 10 ** (log_start + log_step * np.arange(pixel_count))


def make_header_grid(header: HDU, pixel_count: int) -> Array:
    """Return the logarithmic grid that COEFF0 and COEFF1 define."""
    return make_log_grid(header.get_number("COEFF0"), header.get_number("COEFF1"), pixel_count)


def has_any_bit(flags: Array, bitmask: int) -> Array:
    """Return, for each element of ``flags``, whether any bit of ``bitmask`` is set."""
    return flags.astype(np.int64, copy=False) & bitmask != 0


def convert_pipeline_redshift(
    redshift: Any, error: float | Array = np.nan, is_reliable: bool | Array = True
) -> Array:
    """Convert ``redshift`` to km/s, with NaN for a failed fit (a sentinel, or 0 without error)."""
    is_valid = is_reliable & (abs(redshift) < _MAX_REDSHIFT) & ((redshift != 0) | (error > 0))
    if isinstance(redshift, float):
        return redshift_to_velocity(redshift if is_valid else np.nan)
    return redshift_to_velocity(np.where(is_valid, redshift, np.nan))


def build_info(row_count: int = 1, **fields: Any) -> dict[str, list[Any]]:
    """Repeat ``fields`` for each row as batch info, omitting NaN and empty strings."""
    return {key: [value] * row_count for key, value in fields.items() if value == value != ""}


def open_redshift_file(source: Source, *patterns: str) -> Source | None:
    """Open the unique match of the first of ``patterns`` that has one in the source's directory."""
    for pattern in patterns:
        if len(paths := list(source.path.parent.glob(pattern))) == 1:
            try:
                return Source(paths[0])
            except ReadError as error:
                raise ReadError(f"Failed to read the redshift file {paths[0]}. {error}") from error
    return None


def merge_arms(arms: Sequence[Arm]) -> Arm:
    """Merge ``arms``, sorted by wavelength, onto one grid.

    Overlapping arms must share their pixels, which are averaged with inverse-variance weights:
    flux = Σ ivar × flux / Σ ivar.
    """
    grid = arms[0].wavelength
    for arm in arms[1:]:
        is_new = arm.wavelength > grid[-1] + _WAVELENGTH_TOLERANCE
        grid = np.concatenate([grid, arm.wavelength[is_new]])
    flux, ivar = np.zeros((2, len(arms[0].flux), len(grid)), np.float32)
    previous_stop = 0
    for arm in arms:
        start = int(np.searchsorted(grid, arm.wavelength[0] - _WAVELENGTH_TOLERANCE))
        stop = start + len(arm.wavelength)
        if (
            stop > len(grid)
            or np.abs(grid[start:stop] - arm.wavelength).max() > _WAVELENGTH_TOLERANCE
        ):
            raise ReadError(
                f"The arm that starts at {arm.wavelength[0]:g} Å overlaps the previous arm on a "
                "different grid. Resample the arms to one grid."
            )
        overlap, overlap_count = slice(start, previous_stop), previous_stop - start
        flux[:, previous_stop:stop] = arm.flux[:, overlap_count:]
        ivar[:, previous_stop:stop] = arm.ivar[:, overlap_count:]
        weights = np.stack([ivar[:, overlap], arm.ivar[:, :overlap_count]])
        values = np.stack([flux[:, overlap], arm.flux[:, :overlap_count]])
        valid_mask = (weights > 0) & np.isfinite(weights) & np.isfinite(values)
        weights, values = np.where(valid_mask, weights, 0), np.where(valid_mask, values, 0)
        ivar[:, overlap] = total_weight = weights.sum(0)
        flux[:, overlap] = (weights * values).sum(0) / np.where(total_weight > 0, total_weight, 1)
        if previous_stop and not overlap_count:
            # Mask the edge pixels, which resampling would extend across the gap between arms.
            ivar[:, previous_stop - 1 : previous_stop + 1] = 0
        previous_stop = stop
    return Arm(grid, flux, ivar)
