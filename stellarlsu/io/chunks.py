"""Chunks of the input, each of which can be loaded independently in any process."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple, cast

from stellarlsu.core.batch import CHUNK_VALUES, Batch
from stellarlsu.core.failures import ReadFailure
from stellarlsu.core.rechunk import rechunk
from stellarlsu.io.paths import is_path
lazy from stellarlsu.core.spectrum import Stack

type ReadResult = Batch | ReadFailure
type LoadFunction = Callable[[], Iterable[ReadResult]]
# A dataclass evaluates its annotations, which would import specutils. An alias defers that.
type _LazyStack = Stack


class Chunk(NamedTuple):
    """Spectra that are not yet loaded.

    Attributes
    ----------
    load : callable
        Returns the batches, with a `ReadFailure` for each unreadable file.
    input_indices : sequence of int or None
        The index in the input of each spectrum, if known. A spectrum's orders or arms count once.
    file_count : int
        The number of files that ``load`` reads.
    digest : bytes
        A hash that identifies what ``load`` reads from files.
    """

    load: LoadFunction
    input_indices: Sequence[int] | None
    file_count: int = 0
    digest: bytes = b""

    def count_files(self) -> int:
        """Return ``file_count``; `Workers.map` takes this as its cost function."""
        return self.file_count

    def select_rows(self, start: int, stop: int) -> LoadFunction:
        """Return a function that loads only some rows of an in-memory chunk."""
        if isinstance(self.load, _StackSlice):
            offset = self.load.rows.start
            return replace(self.load, rows=slice(offset + start, offset + stop))
        (result,) = self.load()
        return partial(list, [result[start:stop] if isinstance(result, Batch) else result])


@dataclass(frozen=True)
class _StackSlice:
    """Rows of a stack, converted by the thread that loads them, and pickled without the rest."""

    stack: _LazyStack
    rows: slice

    def __call__(self) -> list[Batch]:
        return [self.stack.to_batch(self.rows)]

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (list, self())


def iter_input_items(spectra: Any) -> Iterable[Any]:
    """Return the input as an iterable of paths, batches and specutils objects."""
    # The input cannot be a specutils object unless specutils has been imported.
    specutils = sys.modules.get("specutils")
    types = (Batch, *((specutils.Spectrum, specutils.SpectrumCollection) if specutils else ()))
    is_single = is_path(spectra) or isinstance(spectra, types) or not isinstance(spectra, Iterable)
    return [spectra] if is_single else spectra


def count_spectra(result: ReadResult) -> int:
    """Count a batch's spectra, with orders or arms as one. An unreadable file counts as one."""
    return len(result.star_starts()) if isinstance(result, Batch) else 1


def rechunk_results(results: Iterable[ReadResult]) -> Iterator[ReadResult]:
    """Apply `rechunk` to the batches between read failures, preserving order."""
    for is_batch, run in groupby(results, lambda result: isinstance(result, Batch)):
        if is_batch:
            yield from rechunk(cast("Iterable[Batch]", run))
        else:
            yield from run


def chunk_results(results: Iterable[ReadResult], start_index: int) -> Iterator[Chunk]:
    """Wrap loaded spectra in chunks, numbering them from ``start_index``."""
    for result in rechunk_results(results):
        indices = range(start_index, start_index + count_spectra(result))
        yield Chunk(partial(list, [result]), indices)
        start_index = indices.stop


def chunk_memory_items(
    items: Iterable[Any], start_index: int, interleave: bool, keep: tuple[str, ...]
) -> Iterator[Chunk]:
    """Chunk batches and specutils objects. With ``interleave``, a large stack is strided."""
    sources = (
        item if isinstance(item, Batch | ReadFailure) else Stack(item, keep) for item in items
    )
    for is_large, run in groupby(sources, _is_large_stack):
        if is_large:
            chunks = _chunk_stacks(cast("Iterable[Stack]", run), start_index, interleave)
        else:
            chunks = chunk_results(_convert_stacks(run), start_index)
        for chunk in chunks:
            start_index += len(chunk.input_indices or ())
            yield chunk


def _is_large_stack(source: Stack | ReadResult) -> bool:
    if isinstance(source, Batch | ReadFailure):
        return False
    # A stack of segments goes through rechunk, which splits only between stars.
    return source.flux.size > CHUNK_VALUES and source.metadata.segment_indices is None


def _convert_stacks(sources: Iterable[Stack | ReadResult]) -> Iterator[ReadResult]:
    for source in sources:
        if isinstance(source, ReadFailure):
            yield source
        elif len(source.flux):
            yield source if isinstance(source, Batch) else source.to_batch()


def _chunk_stacks(stacks: Iterable[Stack], start_index: int, interleave: bool) -> Iterator[Chunk]:
    for stack in stacks:
        star_count, pixel_count = stack.flux.shape
        indices = range(start_index, start_index + star_count)
        chunk_rows = max(1, CHUNK_VALUES // pixel_count)
        chunk_count = -(-star_count // chunk_rows)
        for i in range(chunk_count):
            consecutive = slice(i * chunk_rows, (i + 1) * chunk_rows)
            rows = slice(i, None, chunk_count) if interleave else consecutive
            yield Chunk(_StackSlice(stack, rows), indices[rows])
        start_index = indices.stop
