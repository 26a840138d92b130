"""Loading spectra: file discovery, chunking, and applying the user's options."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any

import numpy as np

from stellarlsu.core.batch import Batch
from stellarlsu.core.failures import ReadFailure
from stellarlsu.core.metadata import RowMetadata
from stellarlsu.errors import InputError
from stellarlsu.io.chunks import (
    Chunk,
    ReadResult,
    chunk_memory_items,
    chunk_results,
    count_spectra,
    iter_input_items,
    rechunk_results,
)
from stellarlsu.io.combining import regroup_by_star
from stellarlsu.io.file_groups import group_files
from stellarlsu.io.finding import find_files
from stellarlsu.io.join_checks import require_row_count, require_table_matches
from stellarlsu.io.labels import Labels
from stellarlsu.io.options import ReadOptions
from stellarlsu.io.paths import PathLike, is_path, resolve_relative_names
from stellarlsu.io.priors import Priors
from stellarlsu.io.segments import merge_star_segments
from stellarlsu.numerics import Array
from stellarlsu.workers import Workers


@dataclass(frozen=True)
class SpectrumLoader:
    """Splits an input into chunks, and loads them. It pickles, so workers can call it.

    Attributes
    ----------
    options : ReadOptions
        The user's options, which are applied to every batch.
    require_matches : bool
        Whether a table in ``options`` that matches no spectrum is an error.
    base_directory : str
        The directory that file names are relative to.
    """

    options: ReadOptions
    require_matches: bool = True
    base_directory: str = field(default_factory=os.getcwd)

    def find_files(
        self,
        paths: PathLike | Iterable[PathLike],
        *,
        exclude: Iterable[PathLike | None] = (),
        on_skip: Callable[[Path], None] | None = None,
    ) -> Iterator[Path]:
        """Call `~stellarlsu.io.finding.find_files`, excluding the options' own table files."""
        return find_files(
            paths,
            exclude=[*exclude, *self.options.input_files],
            reader_keywords=self.options.reader_keywords,
            on_skip=on_skip,
        )

    def iter_file_chunks(self, paths: Iterable[Path]) -> Iterator[Chunk]:
        """Group files into chunks of bounded size."""
        return group_files(paths, self.options.reader_keywords)

    def iter_chunks(
        self,
        spectra: Any,
        *,
        shuffle: bool = False,
        exclude: Iterable[PathLike | None] = (),
        workers: Workers | None = None,
        on_skip: Callable[[Path], None] | None = None,
    ) -> Iterator[Chunk]:
        """Split the input into chunks, in input order unless ``shuffle`` is set.

        With ``shuffle``, each chunk is a representative sample of the input. ``workers`` scan the
        input for ``combine``. ``exclude`` and ``on_skip`` are as in `find_files`.
        """
        find = partial(self.find_files, exclude=list(exclude), on_skip=on_skip)
        chunks = self._split_input(spectra, shuffle and not self.options.combine, find)
        return self.group_by_star(chunks, workers)

    def _split_input(
        self, spectra: Any, shuffle: bool, find: Callable[[Any], Iterator[Path]]
    ) -> Iterator[Chunk]:
        expected_counts, count = self.options.per_spectrum_lengths, 0
        for are_paths, items in groupby(iter_input_items(spectra), is_path):
            if not are_paths:
                chunks = chunk_memory_items(items, count, shuffle, self.options.keep)
            elif expected_counts:
                # Per-spectrum values need input indices, which are known only after reading.
                results = (chunk.load() for chunk in self.iter_file_chunks(find(items)))
                chunks = chunk_results(chain.from_iterable(results), count)
            else:
                paths = find(items)
                chunks = self.iter_file_chunks(_shuffle_paths(paths) if shuffle else paths)
            for chunk in chunks:
                count += len(chunk.input_indices or ())
                if expected_counts and count > min(expected_counts):
                    raise _make_count_error(min(expected_counts), "more")
                yield chunk
        if expected_counts - {count}:
            raise _make_count_error(max(expected_counts), count)

    def group_by_star(self, chunks: Iterable[Chunk], workers: Workers | None) -> Iterator[Chunk]:
        """Check that the options' tables match the chunks, and regroup them for ``combine``."""
        tables = self.options.keyed_tables if self.require_matches else {}
        if "priors" in tables:
            remaining = iter(chunks)
            head = list(islice(remaining, 1))
            chunks = chain(head, remaining)
            if head and _is_matched_by_index(head[0]):
                chunks = require_row_count(chunks, "priors", len(tables.pop("priors")))
        chunks = require_table_matches(chunks, tables, self.match_rows)
        if self.options.combine is None:
            return chunks
        return regroup_by_star(chunks, self.options.combine, self.match_rows, workers)

    def match_rows(self, table: Labels, metadata: RowMetadata) -> Array:
        """Return each spectrum's row in ``table``, or -1, in any working directory."""
        identifiers = metadata.identifiers
        if metadata.files is not None:
            identifiers["file"] = resolve_relative_names(metadata.files, self.base_directory)
        return table.match(identifiers)

    def load_chunk(self, chunk: Chunk) -> Iterator[ReadResult]:
        """Yield a chunk's batches with the options applied, and its read failures, in order."""
        results = self._load_with_options(chunk)
        return merge_star_segments(results) if self.options.combine else results

    def _load_with_options(self, chunk: Chunk) -> Iterator[ReadResult]:
        stop = 0
        for result in rechunk_results(chunk.load()):
            start, stop = stop, stop + count_spectra(result)
            if isinstance(result, ReadFailure):
                yield result
                continue
            indices = None
            if chunk.input_indices is not None:
                segment_counts = np.diff(result.star_starts(), append=len(result))
                indices = np.repeat(chunk.input_indices[start:stop], segment_counts)
            yield self._apply_options(result.with_context(input_index=indices))

    def _apply_options(self, batch: Batch) -> Batch:
        options = self.options
        if isinstance(options.velocity, Labels):
            rows = self.match_rows(options.velocity, batch.metadata)
            batch = batch.with_velocity(np.where(rows < 0, np.nan, options.velocity.velocity[rows]))
        elif options.velocity is not None:
            batch = batch.with_velocity(_select_values(options.velocity, batch))
        if options.resolving_power is not None:
            batch = batch.replace(resolving_power=_select_values(options.resolving_power, batch))
        if options.medium and not (batch.shifted and batch.medium):
            batch = batch.replace(medium=options.medium)
        if options.priors is not None:
            values, errors = options.priors.select_rows(self._match_priors(options.priors, batch))
            batch = batch.with_context(
                prior_values=values, prior_errors=errors, prior_names=options.priors.names
            )
        return batch

    def _match_priors(self, priors: Priors, batch: Batch) -> Array:
        """Return each spectrum's row in ``priors``, or -1."""
        indices, row_count = batch.context.input_index, len(priors.values)
        if priors.table is None:
            return np.zeros(len(batch), int) if row_count == 1 else np.asarray(indices)
        if indices is None or batch.metadata.has_identifiers:
            return self.match_rows(priors.table, batch.metadata)
        return np.where(indices < row_count, indices, -1)


def _is_matched_by_index(chunk: Chunk) -> bool:
    """Return whether a chunk's spectra have no identifiers, and so take table rows in order."""
    if chunk.input_indices is None:
        return False
    return not any(result.metadata.has_identifiers for result in chunk.load())


def _select_values(values: Array, batch: Batch) -> Array:
    """Broadcast a single value to the rows of a batch, or select theirs by input index."""
    return np.full(len(batch), values[0]) if len(values) == 1 else values[batch.context.input_index]


def _shuffle_paths(paths: Iterable[Path]) -> Iterator[Path]:
    names = sorted(map(str, paths))
    return (Path(names[i]) for i in np.random.default_rng(0).permutation(len(names)))


def _make_count_error(value_count: int, spectrum_count: int | str) -> InputError:
    return InputError(
        f"Got {value_count} values of radial_velocity, resolving_power or priors for "
        f"{spectrum_count} spectra. Give one value, or one for each spectrum."
    )
