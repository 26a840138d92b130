"""The first pass of training: a random sample of the stars, which is held in memory."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from math import ceil
from typing import Any

import numpy as np

from stellarlsu.core.batch import Batch
from stellarlsu.core.progress import open_progress_bar
from stellarlsu.io.chunks import Chunk
from stellarlsu.numerics.threads import thread_map
from stellarlsu.pipeline.preprocessing import Preprocessor
from stellarlsu.training.labeled_spectra import LabeledSpectra, concatenate_spectra
from stellarlsu.training.pooling import PooledStars
from stellarlsu.training.reference import PreprocessorFit, fit_preprocessor
from stellarlsu.training.rejections import Rejections
from stellarlsu.training.repeats import count_ungrouped_repeats
from stellarlsu.training.training_set import TrainingSet
from stellarlsu.workers import Workers

type Loaded[T] = tuple[list[T], Rejections]

# Enough for the spectrum model, and quick to fit.
_REFERENCE_STAR_COUNT = 2000
# The most that one round multiplies the chunks loaded: a few predict the others' sizes poorly.
_MAX_GROWTH_FACTOR = 16


class Sampler:
    """Loads chunks of the input in a random order that is independent of the workers' timing.

    Attributes
    ----------
    rejections : Rejections
        The spectra that were left out so far.
    repeat_count : int
        How many of the sample's spectra repeat another's star without having its name.
    ungrouped_fraction : float
        The estimated fraction of them that do so, and were not recognized.
    """

    def __init__(self, training_set: TrainingSet, chunks: list[Chunk], workers: Workers) -> None:
        self._training_set, self._workers = training_set, workers
        self._chunks = [chunks[i] for i in np.random.default_rng(0).permutation(len(chunks))]
        self._loaded_chunk_count = self._star_count = self.repeat_count = 0
        self.rejections, self.ungrouped_fraction = Rejections(), 0.0

    @property
    def remaining_chunks(self) -> list[Chunk]:
        """The chunks that are not in the sample."""
        return self._chunks[self._loaded_chunk_count :]

    def draw_sample(
        self, transforms: list[Any], sample_size: int, progress: bool | None
    ) -> tuple[PreprocessorFit, LabeledSpectra]:
        """Fit the preprocessor to the first stars, then preprocess about ``sample_size`` in all."""
        training_set = self._training_set
        with open_progress_bar("Reading spectra", None, progress) as advance:
            reference_count = min(_REFERENCE_STAR_COUNT, sample_size)
            load_observed = partial(_load_observed, training_set)
            if len(training_set.sources.names) == 1:
                observed = list(self._load_until(reference_count, load_observed, advance))
            else:
                observed = self._load_each_source(reference_count, load_observed, advance)
            if not observed:
                raise training_set.build_empty_error(self.rejections)
            fit = fit_preprocessor(transforms, observed, training_set)
            self._apply_pooling(fit.pooled)
            preprocess = partial(_preprocess_batch, training_set, fit.preprocessor)
            reference_stars = thread_map(preprocess, fit.batches, self._workers.n_jobs)
            load_others = partial(training_set.load_preprocessed, fit.preprocessor)
            chunks = chain(
                _merge_rejections(reference_stars, self.rejections),
                self._load_until(sample_size, load_others, advance),
            )
            stars = _concatenate_nonempty(chunks, training_set, self.rejections)
        merged = training_set.merge_repeats(stars)
        self.repeat_count = int((merged.groups != stars.groups).sum())
        labels = training_set.table.values[merged.table_rows]
        self.ungrouped_fraction = count_ungrouped_repeats(labels, merged.groups) / len(labels)
        return fit, merged

    def _load_each_source(
        self,
        star_count: int,
        load: Callable[[Chunk], Loaded[Batch]],
        advance: Callable[[int], None],
    ) -> list[Batch]:
        """Scan all the input for up to ``star_count`` stars of each source.

        The chunks with other stars remain to be loaded, without the rows that were taken.
        """
        training_set, chunks = self._training_set, self._chunks
        sources, counts = training_set.sources, np.zeros(len(training_set.sources.names), int)
        taken, remaining = [], []
        for chunk, (batches, rejections) in zip(
            chunks, self._workers.map(load, chunks, Chunk.count_files), strict=True
        ):
            is_complete = True
            for batch in batches:
                source = sources.row_source[batch.context.label_row]
                is_needed = counts[source] < star_count
                is_complete &= bool(is_needed.all())
                starts = batch.star_starts()
                np.add.at(counts, source[starts], is_needed[starts])
                taken += [batch[is_needed]] if is_needed.any() else []
                advance(int(is_needed[starts].sum()))
            if is_complete:
                self.rejections.merge(rejections)
            else:
                remaining.append(chunk)
        for batch in taken:
            training_set.excluded_rows[batch.context.label_row] = True
        # A synthetic spectrum can be tied to real stars only among the reference stars.
        training_set.excluded_rows |= sources.is_tied[sources.row_source]
        self._loaded_chunk_count, self._star_count = len(chunks) - len(remaining), int(counts.sum())
        self._chunks = [*chunks[: self._loaded_chunk_count], *remaining]
        return taken

    def _apply_pooling(self, pooled: PooledStars) -> None:
        """Put the table's labels on the first source's scale."""
        training_set, rows = self._training_set, pooled.stars.table_rows
        source, errors = training_set.sources.row_source, training_set.systematic_errors
        training_set.labels = training_set.labels + pooled.offsets[source]
        training_set.labels[rows] = pooled.stars.labels
        # An unknown error is interpolated from the known ones, but must not be from a grid's alone.
        unknown = np.where(np.isnan(errors).all(axis=0), 0, np.nan)
        if training_set.sources.is_tied.any():
            defaults = np.where(np.isnan(pooled.scale_errors), unknown, pooled.scale_errors)
            training_set.systematic_errors = np.where(np.isnan(errors), defaults[source], errors)
        self.rejections.record("redundant", [f"row {row}" for row in rows[~pooled.is_kept]])

    def _load_until[T: (Batch, LabeledSpectra)](
        self, star_count: int, load: Callable[[Chunk], Loaded[T]], advance: Callable[[int], None]
    ) -> Iterator[T]:
        """Load rounds of chunks until there are ``star_count`` stars, or no more chunks."""
        while self._star_count < star_count and (remaining := self.remaining_chunks):
            loaded_count = self._loaded_chunk_count
            needed = (star_count - self._star_count) * loaded_count / max(self._star_count, 1)
            chunks = remaining[: max(1, min(ceil(needed), _MAX_GROWTH_FACTOR * loaded_count))]
            self._loaded_chunk_count += len(chunks)
            results = self._workers.map(load, chunks, Chunk.count_files)
            for stars in _merge_rejections(results, self.rejections):
                count = len(stars.star_starts() if isinstance(stars, Batch) else stars)
                self._star_count += count
                advance(count)
                yield stars


def load_all_spectra(
    training_set: TrainingSet, chunks: list[Chunk], preprocessor: Preprocessor, workers: Workers
) -> LabeledSpectra:
    """Preprocess every labeled star of some chunks."""
    load, rejections = partial(training_set.load_preprocessed, preprocessor), Rejections()
    results = workers.map(load, chunks, Chunk.count_files)
    return _concatenate_nonempty(_merge_rejections(results, rejections), training_set, rejections)


def _merge_rejections[T](results: Iterable[Loaded[T]], total: Rejections) -> Iterator[T]:
    """Yield the loaded items, and add each result's rejections to ``total``."""
    for items, rejections in results:
        total.merge(rejections)
        yield from items


def _concatenate_nonempty(
    chunks: Iterator[LabeledSpectra], training_set: TrainingSet, rejections: Rejections
) -> LabeledSpectra:
    if (first := next(chunks, None)) is None:
        raise training_set.build_empty_error(rejections)
    return concatenate_spectra(chain([first], chunks))


def _load_observed(training_set: TrainingSet, chunk: Chunk) -> Loaded[Batch]:
    return list(training_set.load_labeled(chunk, rejections := Rejections())), rejections


def _preprocess_batch(
    training_set: TrainingSet, preprocessor: Preprocessor, batch: Batch
) -> Loaded[LabeledSpectra]:
    return training_set.preprocess(preprocessor, [batch], rejections := Rejections()), rejections
