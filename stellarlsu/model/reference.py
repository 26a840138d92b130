"""The bundled model against which other models are checked. A process loads it at most once."""

import re
import threading
from functools import cache
from typing import Self

from stellarlsu.errors import ModelFileError
from stellarlsu.model_file.file import BUNDLED_DIRECTORY, read_model
from stellarlsu.pipeline.fitted import FittedPipeline

_TITLE = "general"
_PATH = BUNDLED_DIRECTORY / f"{_TITLE}.asdf"
_LABEL_NAMES = frozenset({"teff", "logg", "feh"})
_NAME_PATTERN = re.compile(rb"  sha256: '?([0-9a-f]{16})")
# The chunks of one prediction run on several threads.
_lock = threading.Lock()


class BundledReference:
    """The model "general" as a reference. It holds no data, so workers load their own copies."""

    title = _TITLE

    @classmethod
    def select_for_model(cls, pipeline: FittedPipeline, model_name: str) -> Self | None:
        """Return the reference of a model, or None if it is known without loading not to apply."""
        is_comparable = pipeline.preprocessor.spectrum_model.fits_velocity and (
            not _LABEL_NAMES.isdisjoint(pipeline.label_names)
        )
        return cls() if is_comparable and model_name != _read_name() else None

    @property
    def name(self) -> str:
        """Its `Model.name`."""
        return _read_name()

    def load_pipeline(self) -> FittedPipeline:
        """Return the reference model."""
        with _lock:
            return _read_pipeline()


@cache
def _read_pipeline() -> FittedPipeline:
    return read_model(_PATH).pipeline


@cache
def _read_name() -> str:
    """Find the checksum in the file's YAML header, which is far faster than parsing it."""
    with _PATH.open("rb") as file:
        for line in file:
            if match := _NAME_PATTERN.match(line):
                return match[1].decode()
    raise ModelFileError(f"The bundled model {_PATH} has no checksum. Reinstall stellarlsu.")
