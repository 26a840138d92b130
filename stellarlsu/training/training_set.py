"""Loading spectra, joining them to a label table, and preprocessing them."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import replace
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from stellarlsu.core.batch import Batch
from stellarlsu.core.context import RowContext
from stellarlsu.core.failures import ReadFailure
from stellarlsu.errors import InputError, LabelError
from stellarlsu.io.chunks import Chunk
from stellarlsu.io.labels import Labels
from stellarlsu.io.loader import SpectrumLoader
from stellarlsu.io.options import ReadOptions
from stellarlsu.io.star_keys import group_by_position
from stellarlsu.numerics import Array
from stellarlsu.pipeline.columns import get_reserved_names
from stellarlsu.pipeline.label_spec import LabelSpec, convert_to_fitted_scale
from stellarlsu.pipeline.preprocessing import PreprocessedSpectra, Preprocessor
from stellarlsu.training.labeled_spectra import LabeledSpectra
from stellarlsu.training.rejections import Rejections
from stellarlsu.training.repeats import group_repeats
from stellarlsu.training.sources import Sources, SyntheticKeyword


@dataclass
class TrainingSet:
    """A label table, and the loader of the spectra that are joined to it.

    Attributes
    ----------
    specs : list of LabelSpec
        One for each column of the table's values.
    keeps_sigma : bool
        Whether preprocessed spectra keep their ``sigma``, which doubles their memory.
    synthetic
        As in ``Model.fit``.
    labels, errors, systematic_errors, weights : ndarray, (n_rows, n_labels)
        The table's values and their errors (NaN if unknown) on the fitted scale, and the values'
        weights or None. Training moves the labels of several sources to one scale.
    sources : Sources
        The library of each row.
    excluded_rows : ndarray of bool, (n_rows,)
        The rows whose spectra `load_labeled` passes over.
    """

    loader: SpectrumLoader
    table: Labels
    specs: list[LabelSpec]
    keeps_sigma: bool = True
    synthetic: SyntheticKeyword = None

    def __post_init__(self) -> None:
        self.labels = convert_to_fitted_scale(self.specs, self.table.values)
        self.sources = Sources.from_table(self.table, self.synthetic)
        self.errors = self._convert_errors(
            np.where(self.table.errors > 0, self.table.errors, np.nan)
        )
        self.weights = self._compute_weights()
        self.excluded_rows = np.zeros(len(self.table), bool)
        self.systematic_errors = self._convert_errors(self.table.systematic_errors)

    @classmethod
    def load(
        cls,
        labels: Any,
        options: ReadOptions,
        names: Sequence[str] | None = None,
        columns: Mapping[str, str] | None = None,
        synthetic: SyntheticKeyword = None,
    ) -> Self:
        """Read the label table, whose labels must not be named as other result columns are."""
        table = Labels.load(labels, names, columns)
        if clashes := set(table.names) & get_reserved_names(table.names):
            raise LabelError(
                f"A label cannot be named {min(clashes)!r}, which is a result column. "
                "Rename it with columns=."
            )
        specs = list(map(LabelSpec.from_name, table.names, table.units, strict=True))
        return cls(SpectrumLoader(options), table, specs, synthetic=synthetic)

    def load_validation(
        self, validation: tuple[Any, ...], columns: Mapping[str, str] | None
    ) -> tuple[TrainingSet, list[Chunk]]:
        """Return the set and the chunks of ``validation``: spectra, labels and any velocities."""
        spectra, labels, *velocity = validation
        options = self.loader.options
        # One velocity for each training star does not apply to the validation stars.
        if velocity or (isinstance(options.velocity, np.ndarray) and len(options.velocity) > 1):
            supplied = ReadOptions.from_keywords(radial_velocity=velocity[0] if velocity else None)
            options = replace(
                options, velocity=supplied.velocity, velocity_file=supplied.velocity_file
            )
        # The training stars' table of velocities need not list the validation stars.
        loader = SpectrumLoader(options, require_matches=bool(velocity))
        table = Labels.load(labels, self.table.names, columns)
        validation_set = TrainingSet(loader, table, self.specs)
        return validation_set, validation_set.list_chunks(spectra, labels)

    def list_chunks(self, spectra: Any, label_source: Any) -> list[Chunk]:
        """Split the input into shuffled chunks, skipping the label table if it is among them."""
        exclude = [label_source] if isinstance(label_source, str | os.PathLike) else []
        chunks = list(self.loader.iter_chunks(spectra, shuffle=True, exclude=exclude))
        if chunks and all(chunk.input_indices is not None for chunk in chunks):
            count = sum(len(chunk.input_indices or ()) for chunk in chunks)
            if count != len(self.table) and not self._joins_by_key(next(iter(chunks[0].load()))):
                raise LabelError(
                    f"The label table has {len(self.table)} rows for {count} spectra. "
                    "Spectra without IDs are matched by row, so give one row for each."
                )
        return chunks

    def load_labeled(self, chunk: Chunk, rejections: Rejections) -> Iterator[Batch]:
        """Yield the observed spectra that have a label, with ``context.label_row`` set."""
        for batch in self.loader.load_chunk(chunk):
            if isinstance(batch, ReadFailure):
                rejections.record("unreadable", [batch.message])
                continue
            rows, ids = self._match_rows(batch), batch.metadata.ids
            labeled = np.isfinite(self.labels[rows]).any(axis=1) & (rows >= 0)
            names = np.array(batch.context.input_index if ids is None else ids, object)
            is_first = np.isin(np.arange(len(batch)), batch.star_starts())
            rejections.record("unmatched", names[is_first & (rows < 0)].tolist())
            rejections.record("unlabelled", names[is_first & (rows >= 0) & ~labeled].tolist())
            if self.loader.options.velocity is None:
                batch = batch.with_velocity(np.where(rows < 0, np.nan, self.table.velocity[rows]))
            labeled &= ~self.excluded_rows[rows]
            if labeled.any():
                batch = batch.with_context(label_row=rows)
                yield batch if labeled.all() else batch[labeled]

    def load_preprocessed(
        self, preprocessor: Preprocessor, *chunks: Chunk
    ) -> tuple[list[LabeledSpectra], Rejections]:
        """Load and preprocess the labeled spectra of some chunks, and count the others."""
        rejections = Rejections()
        batches = (batch for chunk in chunks for batch in self.load_labeled(chunk, rejections))
        return self.preprocess(preprocessor, batches, rejections), rejections

    def preprocess(
        self, preprocessor: Preprocessor, batches: Iterable[Batch], rejections: Rejections
    ) -> list[LabeledSpectra]:
        """Preprocess the output of `load_labeled`, and reject the spectra that fail."""
        chunks = (self.attach_labels(preprocessor.apply(batch), rejections) for batch in batches)
        return [chunk for chunk in chunks if len(chunk)]

    def attach_labels(self, spectra: PreprocessedSpectra, rejections: Rejections) -> LabeledSpectra:
        """Return the preprocessed spectra that have not failed, with their labels."""
        batch, failures = spectra.batch, spectra.failures
        rows, reference_index = batch.context.label_row, batch.context.sample_index
        assert rows is not None
        names = batch.metadata.ids or rows
        failed = np.flatnonzero(failures.mask)
        rejections.record("unusable", [f"{names[i]}: {failures.message[i]}" for i in failed])
        return LabeledSpectra(
            label_names=self.table.names,
            labels=self.labels[rows],
            noise=spectra.noise,
            groups=self._name_stars(rows, batch.metadata.star_names),
            table_rows=rows,
            reference_index=np.full(len(rows), -1) if reference_index is None else reference_index,
            coordinates=batch.metadata.coordinates,
            weights=None if self.weights is None else self.weights[rows],
            batch=batch.replace(
                flux=batch.flux.astype(np.float32, copy=False),
                sigma=batch.sigma if self.keeps_sigma else None,
                info={},
                context=RowContext(),
            ),
        ).select(~failures.mask)

    def merge_repeats(self, stars: LabeledSpectra) -> LabeledSpectra:
        """Give the spectra that prove to be of one star the same name in ``groups``."""
        values, positions = (
            self.table.values[stars.table_rows],
            group_by_position(stars.coordinates),
        )
        star_index = group_repeats(stars.groups, values, stars.spectra.flux, positions)
        first_rows = np.unique(star_index, return_index=True)[1]
        return replace(stars, groups=stars.groups[first_rows[star_index]])

    def build_empty_error(self, rejections: Rejections) -> InputError:
        """Return the error that explains, from the rejections, why no spectrum is left."""
        examples = rejections.examples
        if "unusable" in examples:
            return InputError(f"No spectrum can be used. For example, {examples['unusable'][0]}")
        if "unlabelled" in examples:
            return LabelError(
                "Every matched spectrum lacks all its labels. Check the label columns."
            )
        if "unmatched" in examples:
            return LabelError(
                f"The {len(self.table)} rows of labels match no spectrum. The spectra have IDs "
                f"such as {', '.join(examples['unmatched'])}. Check that the table is for "
                "these files, or name its ID column with columns={'id': ...} (--column id=...)."
            )
        detail = examples.get("unreadable", ["Give at least one."])[0]
        return InputError(f"There is no spectrum to train on. {detail}")

    def _joins_by_key(self, loaded: Batch | ReadFailure) -> bool:
        # A star's name alone only marks repeat observations.
        columns = (values for key, values in loaded.metadata.identifiers.items() if key != "star")
        return self.table.has_keys and any(key is not None for keys in columns for key in keys)

    def _match_rows(self, batch: Batch) -> Array:
        if self._joins_by_key(batch):
            return self.loader.match_rows(self.table, batch.metadata)
        indices = batch.context.input_index
        if indices is None or indices.max() >= len(self.table):
            raise LabelError(
                "The label table has no column to join files by. Add one such as obsid, specobjid "
                "or filename, or name yours with columns={'id': ...} (--column id=...)."
            )
        return indices

    def _name_stars(self, rows: Array, file_names: Sequence[Any] | None) -> Array:
        """Name each spectrum's star: by the table, else by its file, else by its table row."""
        file_names = file_names or [None] * len(rows)
        table_names = file_names if self.table.groups is None else self.table.groups[rows].tolist()
        candidates = zip(table_names, file_names, rows, strict=True)
        return np.array([str(first or second or f"row {row}") for first, second, row in candidates])

    def _convert_errors(self, errors: Array) -> Array:
        return convert_to_fitted_scale(self.specs, self.table.values + errors) - self.labels

    def _compute_weights(self) -> Array | None:
        """Return 2 / (1 + (error / median error)²): the median error stands for the model's own."""
        if np.isnan(errors := self.errors).all():
            return None
        weights = np.ones_like(errors)
        for weight, error in zip(weights.T, errors.T, strict=True):
            if (valid := np.isfinite(error)).any():
                weight[valid] = 2 / (1 + (error[valid] / np.median(error[valid])) ** 2)
        return weights
