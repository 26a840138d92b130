"""Prediction a chunk at a time, which `Model.predict` and survey runs share."""

import hashlib
import warnings
from collections.abc import Iterable
from copy import replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
lazy import astropy
lazy import cloudpickle
lazy from astropy.table import QTable

from stellarlsu._version import __version__
from stellarlsu.core.batch import Batch
from stellarlsu.core.failures import ReadFailure
from stellarlsu.core.flags import Flag
from stellarlsu.core.progress import open_progress_bar
from stellarlsu.io.chunks import Chunk
from stellarlsu.io.finding import SKIPPED_FILES_KEY
from stellarlsu.io.loader import SpectrumLoader
from stellarlsu.io.options import ReadOptions
from stellarlsu.model.reference import BundledReference
from stellarlsu.model.result_table import ResultLayout
from stellarlsu.pipeline.fitted import FittedPipeline
from stellarlsu.pipeline.prediction import PredictionState, predict_batch
from stellarlsu.pipeline.results import ResultRows
from stellarlsu.workers import Workers

UNSAVED_NAME = "in memory only"
"""The name of a model that no file can hold."""


class TrainedModel(Protocol):
    """What a predictor needs of a `Model`."""

    @property
    def _pipeline(self) -> FittedPipeline: ...

    @property
    def name(self) -> str: ...


class Predictor:
    """A trained model with the options of one run. It can be pickled and sent to workers.

    Parameters
    ----------
    model : Model
        A trained model.
    options : ReadOptions
        What the user supplies about the spectra.
    """

    def __init__(self, model: TrainedModel, options: ReadOptions) -> None:
        self._pipeline, self._name = model._pipeline, model.name
        self._reference = BundledReference.select_for_model(self._pipeline, self._name)
        if options.priors is not None:
            units = {label.name: label.unit for label in self._pipeline.labels}
            options = replace(options, priors=options.priors.select_labels(units))
        self.options, self.loader = options, SpectrumLoader(options)
        grid_start, grid_stop = self._pipeline.grid[[0, -1]]
        low, high = options.exclude.T
        if len(low) and not ((low < grid_stop) & (high > grid_start)).any():
            warnings.warn(
                f"Nothing is excluded: {options.describe_keywords()['exclude']} lies outside the "
                f"model's range, {grid_start:.0f} to {grid_stop:.0f} Angstrom. Check the unit.",
                stacklevel=3,
            )

    def __call__(self, chunk: Chunk) -> list[ResultRows]:
        """Load a chunk of the input, and estimate its stars."""
        return [
            self.report_failure(loaded)
            if isinstance(loaded, ReadFailure)
            else self.predict_batch(loaded).results
            for loaded in self.loader.load_chunk(chunk)
        ]

    def predict_batch(self, batch: Batch) -> PredictionState:
        """Estimate a batch's stars, keeping every stage."""
        return predict_batch(self._pipeline, batch, self.options, self._reference)

    def report_failure(self, failure: ReadFailure) -> ResultRows:
        """Return the row of a file that could not be read."""
        return ResultRows.from_read_failure(failure, len(self._pipeline.labels), self.options.keep)

    def predict_table(self, spectra: Any, workers: Workers, progress: bool | None) -> QTable:
        """Estimate all the input, in memory."""
        results: list[ResultRows] = []
        skipped: list[Path] = []
        with open_progress_bar("Estimating", None, progress) as advance:
            chunks = self.loader.iter_chunks(spectra, workers=workers, on_skip=skipped.append)
            for chunk_results in workers.map(self, chunks, Chunk.count_files):
                results += chunk_results
                advance(sum(rows.row_count for rows in chunk_results))
        table = self.build_layout(results).build_table(results)
        if skipped:
            table.meta[SKIPPED_FILES_KEY] = list(map(str, skipped))
        return table

    def build_layout(self, results: Iterable[ResultRows]) -> ResultLayout:
        """Scan all of a run's results once, to determine the columns of its table."""
        provenance = {
            "model": self._name,
            "versions": {
                "stellarlsu": __version__,
                "astropy": astropy.__version__,
                "numpy": np.__version__,
            },
            "options": self.options.describe_keywords(),
            "flags": {str(flag.name): f"{flag.value}: {flag.meaning}" for flag in Flag},
        }
        if self._reference is not None:
            provenance["reference_model"] = self._reference.name
        labels = self._pipeline.labels
        return ResultLayout.from_results(results, labels, self.options.keep, provenance)

    @property
    def fingerprint(self) -> str:
        """Text that changes whenever the model's answers would."""
        if self._reference is None:
            return self._compute_model_digest()
        return f"{self._compute_model_digest()} {self._reference.name}"

    def _compute_model_digest(self) -> str:
        if self._name != UNSAVED_NAME:
            return self._name
        steps = [(each.transforms, each.regressor) for each in self._pipeline.estimators]
        return hashlib.sha256(cloudpickle.dumps((steps, self._pipeline.summary))).hexdigest()
