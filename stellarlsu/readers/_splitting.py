"""Splitting of pixel arrays into stars and segments, each on a strictly monotonic grid."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from stellarlsu.core.batch import Batch
from stellarlsu.errors import ReadError
from stellarlsu.numerics import Array
from stellarlsu.plugins.source import Source
from stellarlsu.readers._columns import Column
from stellarlsu.readers._segments import (
    are_segment_ranges,
    get_wavelength_bounds,
    group_by_star,
    mark_as_single_star,
    stack_batches,
)

# A shorter monotonic run indicates unsorted rows rather than an echelle order.
_MIN_ORDER_PIXELS = 16
# A wavelength step that exceeds its neighbors by this factor is a gap.
_GAP_STEP_RATIO = 10
# The wavelength steps of a block of this size fit in the CPU cache.
_BLOCK_PIXELS = 30_000
# A lower fraction of distinct wavelengths indicates several concatenated spectra.
_MIN_UNIQUE_FRACTION = 0.6
_STAR_ID_ORIGIN = "the star ID column"


@dataclass(frozen=True)
class PixelArrays:
    """The flux, with its optional standard deviation and mask of the same shape."""

    flux: Array
    sigma: Array | None
    mask: Array | None

    def map_arrays(self, function: Callable[[Array], Array]) -> Self:
        """Apply ``function`` to each array that is not None."""
        sigma, mask = (
            None if array is None else function(array) for array in (self.sigma, self.mask)
        )
        return type(self)(function(self.flux), sigma, mask)

    def __getitem__(self, index: slice | tuple[slice, Array]) -> Self:
        return self.map_arrays(lambda array: array[index])

    def create_batch(self, wavelength: Array) -> Batch:
        """Return the arrays as a batch on ``wavelength``, in Å."""
        return Batch.create(wavelength, self.flux, sigma=self.sigma, mask=self.mask)


class AssembledSpectra(NamedTuple):
    """A batch and, if it was split by star ID, the first table row of each of its spectra."""

    batch: Batch
    table_rows: Array | None = None


def split_single_row(
    source: Source,
    wavelength: Array,
    pixels: PixelArrays,
    order: Column | None,
    star_ids: Array | None,
) -> AssembledSpectra:
    """Split one row of pixels where the star or the order changes, or the wavelengths restart.

    ``wavelength`` has shape (n_pixels,), and ``pixels`` has shape (1, n_pixels).
    """
    if star_ids is not None:
        star_ids = star_ids.ravel() if star_ids.size == len(wavelength) else None
    grouping_keys = [] if star_ids is None else [star_ids]
    if order is not None and order.values.size == len(wavelength):
        grouping_keys.append(order.values.ravel())
    if not grouping_keys and _is_regular_grid(wavelength):
        return AssembledSpectra(pixels.create_batch(wavelength))
    valid_indices = _find_valid_indices(wavelength)
    runs = _split_by_keys(valid_indices, grouping_keys) if grouping_keys else [valid_indices]
    if len(runs) > 1:
        source.origins["pieces"] = str(order or _STAR_ID_ORIGIN)
    else:
        runs = _split_at_restarts(wavelength, valid_indices)
        source.origins["pieces"] = "the wavelengths restart for each order"
    batch = stack_batches([_create_sorted_batch(wavelength[run], pixels[:, run]) for run in runs])
    if star_ids is None:
        return AssembledSpectra(mark_as_single_star(batch))
    first_rows = np.array([run[0] for run in runs])
    batch, permutation = group_by_star(batch, _format_star_keys(star_ids[first_rows]))
    return AssembledSpectra(batch, first_rows[permutation])


def group_multiple_rows(
    source: Source,
    wavelength: Array,
    pixels: PixelArrays,
    order: Column | None,
    star_ids: Array | None,
) -> AssembledSpectra:
    """Group rows into stars by ID, by order number or by wavelength range.

    ``pixels`` has shape (n_rows, n_pixels), and ``wavelength`` that shape or (1, n_pixels).
    """
    batch = _create_multirow_batch(wavelength, pixels)
    if star_ids is not None and np.shape(star_ids) == (len(batch),):
        source.origins["pieces"] = _STAR_ID_ORIGIN
        return AssembledSpectra(*group_by_star(batch, _format_star_keys(star_ids)))
    # Aperture numbers also enumerate fibers, so they do not imply a single star.
    if order is not None and order.parsed_name.tokens != {"aperture"}:
        source.origins["pieces"] = str(order)
        batch = mark_as_single_star(batch)
    elif are_segment_ranges(*get_wavelength_bounds(batch)):
        source.origins["pieces"] = "the rows cover different wavelengths, as orders or arms do"
        batch = mark_as_single_star(batch)
    return AssembledSpectra(batch)


def _create_multirow_batch(wavelength: Array, pixels: PixelArrays) -> Batch:
    if (wavelength == wavelength[0]).all():
        return _create_sorted_batch(wavelength[0], pixels)
    if _is_valid_grid(wavelength):
        return _mask_gap_edges(pixels.create_batch(wavelength))
    # A row without wavelengths is retained, fully masked, so that row indices are preserved.
    is_empty = np.count_nonzero(wavelength > 0, axis=1) < 2
    pixels = replace(pixels, flux=np.where(is_empty[:, None], np.nan, pixels.flux))
    wavelength = np.where(is_empty[:, None], wavelength[is_empty.argmin()], wavelength)
    return stack_batches(
        [_create_sorted_batch(grid, pixels[row : row + 1]) for row, grid in enumerate(wavelength)]
    )


def _format_star_keys(star_ids: Array) -> list[str | None]:
    """Convert ``star_ids`` to strings, with None for the sentinel values of unassigned fibers."""
    keys = [str(star_id).strip() for star_id in star_ids.tolist()]
    return [None if key in ("", "0", "nan") or key[0] == "-" else key for key in keys]


def _find_valid_indices(wavelength: Array) -> Array:
    return np.flatnonzero((wavelength > 0) & (wavelength < np.inf))


def _split_by_keys(indices: Array, grouping_keys: list[Array]) -> list[Array]:
    """Group ``indices`` by equality in all ``grouping_keys``, in order of first occurrence."""
    group_ids = np.zeros(len(indices), int)
    for keys in grouping_keys:
        group_ids = group_ids * len(indices) + np.unique(keys[indices], return_inverse=True)[1]
    permutation = np.argsort(group_ids, kind="stable")
    runs = np.split(indices[permutation], np.flatnonzero(np.diff(group_ids[permutation])) + 1)
    return sorted(runs, key=lambda run: run[:1].tolist())


def _split_at_restarts(wavelength: Array, indices: Array) -> list[Array]:
    """Split ``indices`` into monotonic runs of ``wavelength``, if those are overlapping orders."""
    steps = np.diff(wavelength[indices])
    is_ascending = np.count_nonzero(steps > 0) >= np.count_nonzero(steps < 0)
    restarts = np.flatnonzero(steps < 0 if is_ascending else steps > 0) + 1
    boundaries = np.r_[0, restarts, len(indices)]
    if not len(restarts) or np.diff(boundaries).min() < _MIN_ORDER_PIXELS:
        return [indices]
    runs = [indices[start:stop] for start, stop in pairwise(boundaries)]
    lower_bounds, upper_bounds = np.sort([wavelength[run[[0, -1]]] for run in runs]).T
    if (np.sort(lower_bounds)[1:] > np.sort(upper_bounds)[:-1]).all():
        return [indices]
    if not are_segment_ranges(lower_bounds, upper_bounds):
        raise _make_duplicate_wavelength_error()
    return runs


def _make_duplicate_wavelength_error() -> ReadError:
    return ReadError(
        "The wavelengths repeat, which indicates several spectra. Save each in a separate file "
        'or, if they belong to one star, number them in a column named "order".'
    )


def _is_regular_grid(wavelength: Array) -> bool:
    """Return whether ``wavelength`` is positive, monotonic and without gaps (the fast path)."""
    step_blocks = (
        np.diff(wavelength[start : start + _BLOCK_PIXELS + 1])
        for start in range(0, len(wavelength) - 1, _BLOCK_PIXELS)
    )
    extrema = np.array([(steps.min(), steps.max()) for steps in step_blocks])
    min_step, max_step = sorted((extrema.min(), extrema.max()), key=abs)
    return bool(
        min_step * max_step > 0
        and abs(max_step) < _GAP_STEP_RATIO * abs(min_step)
        and min(wavelength[0], wavelength[-1]) > 0
    )


def _is_valid_grid(wavelength: Array) -> bool:
    """Return whether all rows are positive, finite and strictly monotonic in one direction."""
    left, right = wavelength[..., :-1], wavelength[..., 1:]
    endpoints = wavelength[..., [0, -1]]
    is_monotonic = (right > left).all() or (right < left).all()
    return bool(is_monotonic and ((endpoints > 0) & (endpoints < np.inf)).all())


def _create_sorted_batch(wavelength: Array, pixels: PixelArrays) -> Batch:
    """Create a batch on one sorted grid, without padding or duplicate wavelengths."""
    if len(wavelength) < 2 or not _is_valid_grid(wavelength):
        valid_indices = _find_valid_indices(wavelength)
        wavelength, first_indices = np.unique(wavelength[valid_indices], return_index=True)
        if len(wavelength) < _MIN_UNIQUE_FRACTION * len(valid_indices):
            raise _make_duplicate_wavelength_error()
        if len(wavelength) < 2:
            raise ReadError(
                "The file is not a spectrum: a segment has fewer than 2 valid wavelengths."
            )
        pixels = pixels[:, valid_indices[first_indices]]
    return _mask_gap_edges(pixels.create_batch(wavelength))


def _mask_gap_edges(batch: Batch) -> Batch:
    """Mask the pixels adjacent to a gap, which resampling would otherwise extend across it."""
    steps = np.diff(batch.grid)
    if steps.shape[1] < 3 or steps.max() < _GAP_STEP_RATIO * steps.min():
        return batch
    is_gap = steps[:, 1:-1] > _GAP_STEP_RATIO * np.maximum(steps[:, :-2], steps[:, 2:])
    mask = batch.mask.copy()
    mask[:, 1:-2] |= is_gap
    mask[:, 2:-1] |= is_gap
    return batch.replace(mask=mask)
