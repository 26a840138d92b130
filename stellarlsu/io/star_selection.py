"""Selecting one star from the input."""

from collections.abc import Iterator
from itertools import pairwise
from numbers import Integral
from typing import Any, NamedTuple

from stellarlsu.core.batch import Batch
from stellarlsu.core.failures import ReadFailure
from stellarlsu.errors import InputError, ReadError
from stellarlsu.io.chunks import ReadResult
from stellarlsu.io.loader import SpectrumLoader
from stellarlsu.io.options import ReadOptions


class MultipleStarsError(InputError):
    """The input has several stars, and none was selected."""


class _Candidate(NamedTuple):
    """A star's ID (by default its result row), and the rows of a batch that hold its segments."""

    id: str
    source: ReadResult
    rows: slice

    def to_batch(self) -> Batch:
        if isinstance(self.source, ReadFailure):
            raise ReadError(self.source.message)
        segments = self.source[self.rows]
        return segments.with_info(id=[self.id] * len(segments))


def select_star(options: ReadOptions, spectra: Any, star: int | str | None = None) -> Batch:
    """Load all segments of one star, selected by result row or ID, or as the only star.

    Raises `ReadError` if the selected star's file is unreadable.
    """
    is_row, first, count = isinstance(star, Integral), None, 0
    for row, candidate in enumerate(_iter_candidates(SpectrumLoader(options), spectra)):
        if star is None and first is not None:
            raise MultipleStarsError(
                "There are several spectra, but one is expected. "
                f"Choose it by ID, such as star={first.id!r} (--star {first.id})."
            )
        if star == (row if is_row else candidate.id):
            return candidate.to_batch()
        first, count = first or candidate, row + 1
    if first is None:
        raise InputError("There are no spectra. Give one.")
    if star is not None:
        raise InputError(
            f"None of the {count} spectra has the {'row' if is_row else 'ID'} {star!r}. "
            f"Give a zero-based row index, or an ID as a string, such as {first.id!r}."
        )
    return first.to_batch()


def _iter_candidates(loader: SpectrumLoader, spectra: Any) -> Iterator[_Candidate]:
    result_row = 0
    for chunk in loader.iter_chunks(spectra):
        for result in loader.load_chunk(chunk):
            metadata = result.metadata
            ids = metadata.ids or [None] * metadata.row_count
            starts = result.star_starts().tolist() if isinstance(result, Batch) else [0]
            for start, stop in pairwise([*starts, metadata.row_count]):
                star_id = result_row if ids[start] is None else ids[start]
                yield _Candidate(str(star_id), result, slice(start, stop))
                result_row += 1
