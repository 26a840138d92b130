"""Grouping of a file's rows into stars and their segments (orders, arms or visits)."""

from collections.abc import Hashable, Sequence

import numpy as np

from stellarlsu.core.batch import Batch
from stellarlsu.core.fits import check_size
from stellarlsu.core.rechunk import concatenate
from stellarlsu.errors import ReadError
from stellarlsu.numerics import Array
from stellarlsu.plugins.source import Source

# Minimum offset between consecutive wavelength ranges, as a fraction of their width. Multi-slit
# spectra have small unordered offsets; echelle orders have monotonic offsets of 0.2 or more.
_MIN_ARM_OFFSET, _MIN_ORDER_OFFSET = 0.5, 0.15
# Limit on padded size / unpadded size, so that a small file cannot exhaust the memory.
_MAX_PADDING_RATIO = 50


def are_segment_ranges(lower_bounds: Array, upper_bounds: Array) -> bool:
    """Return whether wavelength ranges are offset like the orders or arms of one star."""
    if len(lower_bounds) < 2:
        return False
    centers, mean_width = (lower_bounds + upper_bounds) / 2, np.mean(upper_bounds - lower_bounds)
    offsets = np.diff(centers) / mean_width
    mean_offset = np.abs(np.diff(np.sort(centers))).mean() / mean_width
    # An image slicer duplicates each order, and a second detector restarts the sequence.
    monotonic_fraction = max(np.mean(offsets > -0.01), np.mean(offsets < 0.01))
    is_echelle = len(centers) > 3 and monotonic_fraction > 0.9
    return bool(mean_offset >= (_MIN_ORDER_OFFSET if is_echelle else _MIN_ARM_OFFSET))


def get_wavelength_bounds(batch: Batch) -> tuple[Array, Array]:
    """Return the first and the last wavelength of each row that has an unmasked pixel."""
    rows = np.flatnonzero(~batch.mask.all(axis=1))
    grid_rows = rows % len(batch.grid)
    return batch.grid[grid_rows, 0], batch.grid[grid_rows, batch.pixel_counts[rows] - 1]


def stack_batches(batches: Sequence[Batch]) -> Batch:
    """Concatenate a file's spectra, recording each row's pixel count if rows are padded."""
    if len({batch.medium for batch in batches}) > 1:
        raise ReadError(
            "The file mixes air and vacuum wavelengths. Select one extension with hdu (--hdu)."
        )
    if any(batch.sigma is None for batch in batches):
        batches = [batch.replace(sigma=None) for batch in batches]
    pixel_counts = np.concatenate([batch.pixel_counts for batch in batches])
    min_count, max_count = int(pixel_counts.min()), int(pixel_counts.max())
    padded_size = len(pixel_counts) * max_count
    check_size(padded_size)
    if padded_size > _MAX_PADDING_RATIO * pixel_counts.sum():
        raise ReadError(
            f"The spectra have {min_count:,} to {max_count:,} pixels, so padding would multiply "
            f"their size by more than {_MAX_PADDING_RATIO}. Save the longest in a separate file."
        )
    stacked = concatenate(batches)
    return stacked if min_count == max_count else stacked.with_context(pixel_count=pixel_counts)


def mark_as_single_star(batch: Batch) -> Batch:
    """Mark all rows as segments of one star."""
    return batch.with_info(piece=list(range(len(batch)))) if len(batch) > 1 else batch


def group_by_star(batch: Batch, star_keys: Sequence[Hashable]) -> tuple[Batch, Array]:
    """Make rows with equal ``star_keys`` consecutive segments. A key of None matches no other.

    Returns the grouped batch and, for each of its rows, the row index in ``batch``.
    """
    rows_by_star: dict[Hashable, list[int]] = {}
    for row, key in enumerate(star_keys):
        rows_by_star.setdefault(object() if key is None else key, []).append(row)
    if len(rows_by_star) == len(batch):
        return batch, np.arange(len(batch))
    permutation = np.concatenate(list(rows_by_star.values()))
    segment_indices = [index for rows in rows_by_star.values() for index in range(len(rows))]
    return batch[permutation].with_info(piece=segment_indices), permutation


def drop_field_center(batch: Batch) -> Batch:
    """Remove coordinates that are equal for several stars, since they are the telescope's."""
    coordinates = set(zip(batch.info.get("ra", ()), batch.info.get("dec", ()), strict=True))
    if len(coordinates) > 1 or len(batch.star_starts()) == 1:
        return batch
    info = {key: values for key, values in batch.info.items() if key not in ("ra", "dec")}
    return batch.replace(info=info)


def combine_extensions(source: Source, batches: Sequence[Batch]) -> Batch | None:
    """Stack one batch per extension, or return None if their relationship is ambiguous.

    The extensions must be arms or orders, or each must have a distinct OBJECT.
    """
    if len(batches) == 1:
        return batches[0]
    stacked = _stack_related_batches(batches)
    if stacked is not None:
        source.origins["pieces"] = "the extensions cover different wavelengths"
    return stacked


def _stack_related_batches(batches: Sequence[Batch]) -> Batch | None:
    object_names = {(batch.metadata.object_names or [None])[0] for batch in batches}
    if len(object_names) == len(batches) and None not in object_names:
        return drop_field_center(stack_batches(batches))
    row_bounds = map(get_wavelength_bounds, batches)
    bounds = [(lower.min(), upper.max()) for lower, upper in row_bounds if len(lower)]
    star_counts = {len(batch.star_starts()) for batch in batches}
    if len(star_counts) > 1 or not bounds or not are_segment_ranges(*np.transpose(bounds)):
        return None
    if star_counts == {1}:
        return mark_as_single_star(stack_batches(batches))
    star_keys = [row for batch in batches for row in range(len(batch))]
    return group_by_star(stack_batches(batches), star_keys)[0]
