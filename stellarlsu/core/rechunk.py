"""Concatenating and splitting batches."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from stellarlsu.core.batch import CHUNK_VALUES, Batch
from stellarlsu.core.context import RowContext
from stellarlsu.errors import InputError


def concatenate(batches: Sequence[Batch]) -> Batch:
    """Concatenate batches of one medium, padding short spectra with masked pixels."""
    first = batches[0]
    if len(batches) == 1:
        return first
    row_counts = list(map(len, batches))
    row_count, width = sum(row_counts), max(batch.flux.shape[1] for batch in batches)
    has_shared_grid = all(len(b.grid) == 1 and np.array_equal(b.grid, first.grid) for b in batches)
    grid = first.grid if has_shared_grid else np.empty((row_count, width))
    flux = np.zeros((row_count, width), first.flux.dtype)
    mask = np.ones(flux.shape, bool)
    sigma = None if first.sigma is None else np.ones_like(flux)
    start = 0
    for batch, count in zip(batches, row_counts, strict=True):
        rows, pixel_count = slice(start, start + count), batch.flux.shape[1]
        start = rows.stop
        flux[rows, :pixel_count], mask[rows, :pixel_count] = batch.flux, batch.mask
        if sigma is not None:
            sigma[rows, :pixel_count] = batch.sigma
        if not has_shared_grid:
            grid[rows, :pixel_count] = batch.grid
            if pixel_count < width:
                last, step = batch.grid[:, -1:], batch.grid[:, -1:] - batch.grid[:, -2:-1]
                grid[rows, pixel_count:] = last + step * np.arange(1, width - pixel_count + 1)
    return first.replace(
        grid=grid,
        flux=flux,
        mask=mask,
        sigma=sigma,
        info=_concatenate_info(batches, row_counts),
        context=RowContext.concatenate([batch.context for batch in batches], row_counts),
        **{
            name: np.concatenate([getattr(batch, name) for batch in batches])
            for name in ("stretch", "velocity", "resolving_power")
        },
    )


def _concatenate_info(batches: Sequence[Batch], row_counts: list[int]) -> dict[str, list[Any]]:
    return {
        key: [
            value
            for batch, count in zip(batches, row_counts, strict=True)
            for value in batch.info.get(key, [None] * count)
        ]
        for key in dict.fromkeys(key for batch in batches for key in batch.info)
    }


def rechunk(batches: Iterable[Batch]) -> Iterator[Batch]:
    """Merge small batches and split large ones, preserving order and never splitting a star.

    A star's segments may arrive in several batches, if they have the same ID.
    """
    pending: list[Batch] = []
    row_count = width = 0
    for batch in _merge_split_stars(batches):
        batch_rows, pixel_count = batch.flux.shape
        is_full = (row_count + batch_rows) * max(width, pixel_count) > CHUNK_VALUES
        if pending and (is_full or _get_merge_key(batch) != _get_merge_key(pending[0])):
            yield concatenate(pending)
            pending, row_count, width = [], 0, 0
        max_rows = max(1, CHUNK_VALUES // pixel_count)
        if batch_rows > max_rows:
            yield from _split_between_stars(batch, max_rows)
        else:
            pending.append(batch)
            row_count, width = row_count + batch_rows, max(width, pixel_count)
    if pending:
        yield concatenate(pending)


def _get_merge_key(batch: Batch) -> tuple[Any, ...]:
    """Return the attributes that must be equal for batches to be concatenated."""
    return batch.medium, batch.sigma is None, batch.flux.dtype, batch.flux_unit, batch.shifted


def _split_between_stars(batch: Batch, max_rows: int) -> Iterator[Batch]:
    """Yield batches of at most ``max_rows`` rows, unless a single star has more."""
    bounds = np.append(batch.star_starts(), len(batch))
    star = 0
    while star < len(bounds) - 1:
        stop = max(star + 1, int(np.searchsorted(bounds, bounds[star] + max_rows, "right")) - 1)
        yield batch[bounds[star] : bounds[stop]]
        star = stop


def _merge_split_stars(batches: Iterable[Batch]) -> Iterator[Batch]:
    """Concatenate each batch with those that hold further segments of its last star."""
    pending: list[Batch] = []
    for batch in batches:
        if pending and not _continues_star(batch, pending[-1]):
            yield _concatenate_segments(pending)
            pending = []
        if batch.metadata.segment_indices:
            pending.append(batch)
        else:
            yield batch
    if pending:
        yield _concatenate_segments(pending)


def _continues_star(batch: Batch, previous_batch: Batch) -> bool:
    current, previous = batch.metadata, previous_batch.metadata
    if not (current.segment_indices and previous.segment_indices):
        return False
    segment, previous_segment = current.segment_indices[0], previous.segment_indices[-1]
    has_same_id = (current.ids or [None])[0] == (previous.ids or [None])[-1]
    return has_same_id and None not in (segment, previous_segment) and segment > previous_segment


def _concatenate_segments(batches: list[Batch]) -> Batch:
    if len({(batch.medium, batch.shifted) for batch in batches}) > 1:
        raise InputError(
            "The segments of one star differ in medium or frame. Convert them to the same one."
        )
    if any(batch.sigma is None for batch in batches):
        batches = [batch.replace(sigma=None) for batch in batches]
    merged = concatenate(batches)
    segments = merged.metadata.segment_indices
    if not (segments and segments[0]):
        return merged
    # A subset of a file's orders is a separate star, and does not continue the previous one.
    return merged.with_info(piece=[0, *segments[1:]])
