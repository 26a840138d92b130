"""Regrouping the input so that all spectra of a star are in one chunk.

A first pass records the location and grouping key of each spectrum, and keeps no flux. The new
chunks read their spectra again.
"""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np

from stellarlsu.core.batch import CHUNK_VALUES, Batch
from stellarlsu.core.failures import ReadFailure
from stellarlsu.errors import InputError
from stellarlsu.io import file_groups
from stellarlsu.io.chunks import Chunk, LoadFunction, ReadResult
from stellarlsu.io.file_groups import FileGroup
from stellarlsu.io.star_keys import AllOneStar, MatchFunction, StarRule
from stellarlsu.numerics import Array
from stellarlsu.workers import Workers

# A star's segments are padded to the longest. This many pixels take 0.5 to 1.3 GB as one batch.
MAX_STAR_PIXELS = 50_000_000
# Enough for a DESI or SDSS plate, whose file would otherwise be read once per chunk.
_MAX_FILE_CHUNK_PIXELS = 10 * CHUNK_VALUES

# A spectrum is rows start:stop of batch number "batch", of shape (row_count, width), in a chunk.
_LOCATION_DTYPE = np.dtype(
    [(name, np.int32) for name in ("chunk", "batch", "start", "stop", "row_count", "width")]
)


class _ChunkScan(NamedTuple):
    """The locations and grouping keys of a chunk's spectra, and its failures by batch index."""

    locations: Array
    grouping_keys: Array
    failures: dict[int, ReadFailure]


class _Star(NamedTuple):
    """The input index of a star's first spectrum, and the name that the rule gives the star."""

    first_index: int
    name: Any


class _SpectrumReference(NamedTuple):
    """Rows of one of the batches that a `StarGroup` loads, and the star that they belong to."""

    batch_index: int
    rows: range
    expected_row_count: int
    star: _Star


@dataclass(frozen=True)
class StarGroup:
    """All spectra of some stars, which are loaded when the group is called.

    Attributes
    ----------
    files : FileGroup or None
        The files that hold the spectra, each listed once.
    load_functions : list of callables
        Each returns one further batch or failure.
    spectra : list
        Ordered by star.
    """

    files: FileGroup | None
    load_functions: list[LoadFunction]
    spectra: list[_SpectrumReference]

    def to_chunk(self, input_indices: list[int] | None) -> Chunk:
        """Wrap the group in a chunk, whose digest covers which rows belong to which star."""
        names = self.files.names if self.files else []
        digest = hashlib.sha256(ascii((names, self.spectra)).encode()).digest()
        return Chunk(self, input_indices, len(names), digest)

    def __call__(self) -> list[ReadResult]:
        """Return one batch per spectrum, with its star in the context."""
        spectra_by_batch: dict[int, list[int]] = {}
        for index, spectrum in enumerate(self.spectra):
            spectra_by_batch.setdefault(spectrum.batch_index, []).append(index)
        loaded: dict[int, ReadResult] = {}
        sources: list[LoadFunction] = [*filter(None, [self.files]), *self.load_functions]
        for batch_index, result in enumerate(chain.from_iterable(load() for load in sources)):
            indices = spectra_by_batch[batch_index]
            if isinstance(result, ReadFailure):  # One failure represents the whole file.
                star = self.spectra[indices[0]].star
                loaded[indices[0]] = replace(result, combined_star_index=star.first_index)
            else:
                loaded |= {i: _extract_spectrum(result, self.spectra[i]) for i in indices}
        return [loaded[index] for index in sorted(loaded)]


def _extract_spectrum(batch: Batch, spectrum: _SpectrumReference) -> Batch:
    if len(batch) != spectrum.expected_row_count:
        file = (batch.metadata.files or ["A file"])[0]
        raise InputError(
            f"{file} changed during the run: it had {spectrum.expected_row_count} rows, and has "
            f"{len(batch)}. Run it again."
        )
    # Index arrays copy the rows. A view would keep all of a large file in memory.
    selected = batch if len(spectrum.rows) == len(batch) else batch[np.array(spectrum.rows)]
    return selected.with_context(
        combined_star_index=np.full(len(selected), spectrum.star.first_index),
        combined_star_name=np.full(len(selected), spectrum.star.name, object),
    )


def regroup_by_star(
    chunks: Iterable[Chunk], rule: StarRule, match_rows: MatchFunction, workers: Workers | None
) -> Iterator[Chunk]:
    """Yield chunks of complete stars, in order of each star's first spectrum.

    The new chunks have input indices if all the original ones do.
    """
    sources, scans = _scan_chunks(chunks, rule, match_rows, workers)
    if not sources:
        return
    for chunk_index, scan in enumerate(scans):
        scan.locations["chunk"] = chunk_index
    locations = np.concatenate([scan.locations for scan in scans])
    grouping_keys = np.concatenate([scan.grouping_keys for scan in scans])
    failures = [scan.failures for scan in scans]
    del scans
    if len(locations) == sum(map(len, failures)):
        # No file is readable: report that, and not the rule's lack of keys.
        star_numbers = np.full(len(locations), -1)
    else:
        star_numbers = rule.assign_stars(grouping_keys)
    first_indices = _find_first_indices(star_numbers)
    has_input_indices = all(chunk.input_indices is not None for chunk in sources)
    has_files = any(chunk.file_count for chunk in sources)

    def make_star(first_index: int) -> _Star:
        name = rule.get_star_name(first_index, grouping_keys)
        # IDs from files are strings, so that 64-bit IDs stay exact in every output format.
        return _Star(first_index, str(name) if has_files and name is not None else name)

    for indices in _partition_stars(locations, first_indices, has_files):
        stars = list(map(make_star, first_indices[indices].tolist()))
        group = _build_star_group(locations[indices], stars, sources, failures)
        yield group.to_chunk(indices if has_input_indices else None)


def _scan_chunks(
    chunks: Iterable[Chunk], rule: StarRule, match_rows: MatchFunction, workers: Workers | None
) -> tuple[list[Chunk], list[_ChunkScan]]:
    sources: list[Chunk] = []

    def record_chunk(chunk: Chunk) -> Chunk:
        sources.append(chunk)
        return chunk

    scan_chunk, recorded = partial(_scan_chunk, rule, match_rows), map(record_chunk, chunks)
    scans, pixel_count = [], 0
    for scan in (
        workers.map(scan_chunk, recorded, Chunk.count_files)
        if workers
        else map(scan_chunk, recorded)
    ):
        scans.append(scan)
        if isinstance(rule, AllOneStar):  # Fail before reading a whole survey.
            pixel_count += _count_padded_pixels(scan.locations)
            _check_star_size(pixel_count)
    for index, scan in enumerate(scans):
        if any(failure.is_transient for failure in scan.failures.values()):
            scans[index] = scan_chunk(sources[index])
    return sources, scans


def _scan_chunk(rule: StarRule, match_rows: MatchFunction, chunk: Chunk) -> _ChunkScan:
    locations, grouping_keys, failures = [], [], {}
    for index, result in enumerate(chunk.load()):
        if isinstance(result, ReadFailure):
            failures[index] = result
            starts, row_count, width = [0], 1, 0
        else:
            starts, (row_count, width) = result.star_starts().tolist(), result.flux.shape
        locations += [
            (0, index, start, stop, row_count, width)
            for start, stop in pairwise([*starts, row_count])
        ]
        grouping_keys.append(rule.extract_keys(result.metadata, match_rows)[starts])
    return _ChunkScan(np.array(locations, _LOCATION_DTYPE), np.concatenate(grouping_keys), failures)


def _find_first_indices(star_numbers: Array) -> Array:
    """Return, for each spectrum, the index of the first spectrum of its star."""
    _, first_index, inverse = np.unique(star_numbers, return_index=True, return_inverse=True)
    return np.where(star_numbers < 0, np.arange(len(star_numbers)), first_index[inverse])


def _count_padded_pixels(locations: Array) -> int:
    return int((locations["stop"] - locations["start"]).sum()) * int(locations["width"].max())


def _check_star_size(pixel_count: int) -> None:
    if pixel_count > MAX_STAR_PIXELS:
        raise InputError(
            f"combine would give one star more than {MAX_STAR_PIXELS:,} pixels. Check that the "
            "spectra are all of the same star, or give fewer of them."
        )


def _partition_stars(
    locations: Array, first_indices: Array, has_files: bool
) -> Iterator[list[int]]:
    """Yield the spectrum indices of groups of complete stars, bounded in files and pixels."""
    order = np.argsort(first_indices, kind="stable")
    ordered = locations[order]
    starts = np.flatnonzero(np.diff(first_indices[order], prepend=-1))
    stops = np.r_[starts[1:], len(order)]
    row_counts = np.add.reduceat(ordered["stop"] - ordered["start"], starts, dtype=np.int64)
    star_sizes = row_counts * np.maximum.reduceat(ordered["width"], starts)
    _check_star_size(star_sizes.max())
    file_keys = ordered["chunk"].astype(np.int64) << 32 | ordered["batch"]
    max_pixels = _MAX_FILE_CHUNK_PIXELS if has_files else CHUNK_VALUES
    group_file_keys: set[int] = set()
    group_start = pixel_count = 0
    for start, stop, star_size in zip(starts, stops, star_sizes, strict=True):
        pixel_count += star_size
        group_file_keys.update(file_keys[start:stop].tolist())
        is_full = pixel_count >= max_pixels or len(group_file_keys) >= file_groups.FILES_PER_GROUP
        if is_full or stop == len(order):
            yield order[group_start:stop].tolist()
            group_start, pixel_count, group_file_keys = stop, 0, set()


def _build_star_group(
    locations: Array,
    stars: list[_Star],
    sources: list[Chunk],
    failures: list[dict[int, ReadFailure]],
) -> StarGroup:
    """Build the group that loads the spectra at ``locations``."""
    file_indices: dict[tuple[int, int], int] = {}
    names: list[str] = []
    files = None
    for chunk, batch in dict.fromkeys(locations[["chunk", "batch"]].tolist()):
        if isinstance(source := sources[chunk].load, FileGroup) and batch not in failures[chunk]:
            file_indices[chunk, batch] = len(names)
            names.append(source.names[batch])
            files = source
    load_functions: list[LoadFunction] = []
    spectra = []
    for location, star in zip(locations.tolist(), stars, strict=True):
        chunk, batch, start, stop, row_count, _ = location
        if (index := file_indices.get((chunk, batch))) is not None:
            spectra.append(_SpectrumReference(index, range(start, stop), row_count, star))
            continue
        index = len(names) + len(load_functions)
        spectra.append(_SpectrumReference(index, range(stop - start), stop - start, star))
        if failure := failures[chunk].get(batch):
            load_functions.append(partial(list, [failure]))
        else:
            load_functions.append(sources[chunk].select_rows(start, stop))
    if files is not None:
        files = replace(files, names=names, missing_names=frozenset())
    return StarGroup(files, load_functions, spectra)
