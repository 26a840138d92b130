"""The one record of training, validation and calibration stars."""

from collections.abc import Iterable, Sequence
from copy import replace
from dataclasses import dataclass
from itertools import chain
from typing import Self

import numpy as np

from stellarlsu.core.batch import Batch
from stellarlsu.core.rechunk import concatenate
from stellarlsu.numerics import Array
from stellarlsu.pipeline.records import concatenate_rows, take_rows


@dataclass(frozen=True)
class LabeledSpectra:
    """Preprocessed spectra, or their features, with their labels. Arrays have a row for each.

    Attributes
    ----------
    label_names : tuple of str
        The columns of ``labels`` and ``weights``.
    labels : ndarray, (n_spectra, n_labels)
        On the fitted scale; NaN where missing.
    noise : ndarray
        The median standard deviation of a pixel.
    groups : ndarray
        The name of each spectrum's star, which keeps its repeats on one side of every split.
    table_rows : ndarray of int
        The index in the label table.
    reference_index : ndarray of int
        The index among the stars from which the spectrum model is learned, or -1.
    coordinates : ndarray, (n_spectra, 2)
        Right ascension and declination in degrees; NaN where unknown.
    weights : ndarray, (n_spectra, n_labels), or None
        From the labels' errors, if the table has any.
    batch : Batch or None
        The spectra, until ``features`` replace them.
    features : ndarray, (n_spectra, n_features), or None
        The output of one estimator's transforms.
    """

    label_names: tuple[str, ...]
    labels: Array
    noise: Array
    groups: Array
    table_rows: Array
    reference_index: Array
    coordinates: Array
    weights: Array | None = None
    batch: Batch | None = None
    features: Array | None = None

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def spectra(self) -> Batch:
        """`batch`, which must be present."""
        assert self.batch is not None
        return self.batch

    @property
    def X(self) -> Array:
        """`features`, which must be present."""
        assert self.features is not None
        return self.features

    def get_labels(self, names: str | Sequence[str]) -> Array:
        """Return one label, shape (n_spectra,), or several, shape (n_spectra, len(names))."""
        return self._get_columns(self.labels, names)

    def get_weights(self, names: str | Sequence[str]) -> Array | None:
        """Return the weights that go with `get_labels`, or None."""
        return None if self.weights is None else self._get_columns(self.weights, names)

    def _get_columns(self, values: Array, names: str | Sequence[str]) -> Array:
        if isinstance(names, str):
            return values[:, self.label_names.index(names)]
        return values.take([self.label_names.index(name) for name in names], axis=1)

    def has_any_label(self, names: str | Sequence[str]) -> Array:
        """Return a mask of the spectra that have at least one of some labels."""
        columns = self.get_labels([names] if isinstance(names, str) else names)
        return np.isfinite(columns).sum(axis=1) > 0

    def select(self, mask: Array) -> Self:
        """Return the spectra in a boolean mask, without a copy if that is all of them."""
        return self if mask.all() else take_rows(self, mask)

    def with_features(self, features: Array) -> LabeledSpectra:
        """Return the same stars with these features, and without a reference to their spectra."""
        return replace(self, batch=None, features=features)


def concatenate_spectra(chunks: Iterable[LabeledSpectra]) -> LabeledSpectra:
    """Join one or more chunks of spectra as they arrive, so that no pixel is held twice."""
    chunks = iter(chunks)
    first = next(chunks)
    grid, dtype = first.spectra.wavelength, first.spectra.flux.dtype
    names = ["flux"] if first.spectra.sigma is None else ["flux", "sigma"]
    pixels = {name: np.empty((0, grid.shape[1]), dtype) for name in names}
    records, empty_batches = [], []
    for chunk in chain([first], chunks):
        batch = chunk.spectra
        for name, buffer in pixels.items():
            buffer.resize((len(buffer) + len(batch), grid.shape[1]), refcheck=False)
            buffer[-len(batch) :] = getattr(batch, name)
        empty, stretch = np.empty((len(batch), 0), bool), np.ones(len(batch))
        empty_batches.append(
            batch.replace(grid=grid, stretch=stretch, flux=empty, mask=empty, sigma=None)
        )
        records.append(replace(chunk, batch=None))
    # Preprocessed spectra have no masked pixels.
    batch = concatenate(empty_batches).replace(**pixels, mask=np.zeros(pixels["flux"].shape, bool))
    return replace(concatenate_rows(records), batch=batch)
