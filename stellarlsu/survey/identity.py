"""The identity of a run. Only a run with an equal identity may resume a journal."""

import hashlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import joblib
import numpy as np

from stellarlsu._version import __version__
from stellarlsu.model import Predictor

_DIFFERENCE_DESCRIPTIONS = {
    "model": "another model",
    "options": "other options",
    "files": "other files (their names, sizes or times differ)",
    "version": "another version of stellarlsu",
}


class RunIdentity(NamedTuple):
    """Hashes of everything that determines a catalogue's rows."""

    model: str
    options: str
    files: str
    version: str

    def describe_differences(self, stored_fields: Mapping[str, str]) -> list[str]:
        """Return a phrase for each field whose value differs in ``stored_fields``."""
        return [
            _DIFFERENCE_DESCRIPTIONS[name]
            for name, value in self._asdict().items()
            if stored_fields.get(name) != value
        ]


def compute_run_identity(
    predictor: Predictor, keywords: Mapping[str, Any], files_digest: str
) -> RunIdentity:
    """Return the identity of a run with these read ``keywords`` and input files."""
    supplied_keywords = {
        name: _normalize_keyword(value)
        for name, value in keywords.items()
        if not _is_default(value)
    }
    options_digest = joblib.hash((supplied_keywords, predictor.options.describe_keywords()))
    return RunIdentity(predictor.fingerprint, options_digest, files_digest, __version__)


def _is_default(value: Any) -> bool:
    """Return whether a keyword is unset: None, False or an empty collection."""
    return not value if isinstance(value, tuple | list | dict | bool) else value is None


def _normalize_keyword(value: Any) -> Any:
    """Return a hashable form of a keyword's value; a file contributes its content's digest."""
    if isinstance(value, str | os.PathLike) and Path(value).expanduser().is_file():
        with Path(value).expanduser().open("rb") as file:
            return os.fspath(value), hashlib.file_digest(file, "sha256").digest()
    return _to_plain_data(value)


def _to_plain_data(value: Any) -> Any:
    """Reduce a keyword's value to plain data, excluding its object's cached attributes."""
    if isinstance(value, str | os.PathLike):
        return os.fspath(value)
    if hasattr(value, "to_records"):
        value = value.to_records()
    if hasattr(value, "colnames"):
        value = value.columns
    if isinstance(value, Mapping):
        return [(str(name), _to_plain_data(item)) for name, item in value.items()]
    if isinstance(value, np.ndarray):
        array = np.asarray(getattr(value, "unmasked", value))
        mask = np.asarray(getattr(value, "mask", False))
        hashable_values = repr(array.tolist()) if array.dtype.hasobject else array
        return hashable_values, mask, str(getattr(value, "unit", None))
    return list(map(_to_plain_data, value)) if isinstance(value, Iterable) else repr(value)
