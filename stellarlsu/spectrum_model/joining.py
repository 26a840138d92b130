"""Joining adjacent segments that are too short to have a continuum and a velocity of their own."""

import numpy as np

from stellarlsu.core.batch import Batch
from stellarlsu.core.conventions import C_KMS
from stellarlsu.numerics import Array


def join_short_segments(batch: Batch, min_length_kms: float) -> tuple[Batch, Array]:
    """Return the joined batch, and the row in it of each row of ``batch``.

    A segment continues the one before it if they are of one star, its first pixel is the next of
    that one's, and either is shorter than ``min_length_kms``.
    """
    rows, star_starts = np.arange(len(batch)), batch.star_starts()
    if len(star_starts) == len(batch) or len(batch.grid) == 1:
        return batch, rows
    wavelength, counts = batch.wavelength, batch.pixel_counts
    first, last = np.log(wavelength[:, 0]), np.log(wavelength[rows, counts - 1])
    step = (last - first) / np.maximum(counts - 1, 1)
    is_short = (last - first + step) * C_KMS < min_length_kms
    is_start = np.isin(rows, star_starts)
    is_start[1:] |= ~(is_short[1:] | is_short[:-1])
    is_start[1:] |= abs(first[1:] - last[:-1] - step[:-1]) > step[:-1] / 2
    if is_start.all():
        return batch, rows
    starts = np.flatnonzero(is_start)
    joined_counts = np.add.reduceat(counts, starts)
    has_pixel = np.arange(batch.flux.shape[1]) < counts[:, None]
    columns = np.arange(joined_counts.max())
    is_filled = columns < joined_counts[:, None]

    def join(values: Array, fill_value: float) -> Array:
        result = np.full(is_filled.shape, fill_value, values.dtype)
        result[is_filled] = values[has_pixel]
        return result

    # The padding continues the wavelengths at the last step.
    ends = np.append(starts[1:], len(batch)) - 1
    padding = np.exp(last[ends, None] + step[ends, None] * (columns - joined_counts[:, None] + 1))
    joined = batch[starts].replace(
        grid=np.where(is_filled, join(wavelength, 0), padding),
        stretch=np.ones(len(starts)),
        flux=join(batch.flux, 0),
        mask=join(batch.mask, True),
        sigma=None if batch.sigma is None else join(batch.sigma, 1),
    )
    return joined.with_context(pixel_count=joined_counts), np.cumsum(is_start) - 1
