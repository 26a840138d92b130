"""Typed access to `Batch.info`, the metadata that a file gives for its spectra."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from stellarlsu.core.identifiers import IDENTIFIERS
from stellarlsu.numerics import Array

# The keys by which a spectrum is joined to a table row. "row" is set if its file has several stars.
_JOIN_KEYS = (*IDENTIFIERS, "object", "row")


def format_card_key(name: str) -> str:
    """Return the key in `Batch.info` of a header card that ``keep`` names."""
    return f"card:{name}"


@dataclass(frozen=True, slots=True)
class RowMetadata:
    """A read-only view of `Batch.info`, with one value per row in each field.

    A field is None if no row has it. Within a list, a missing value is None; within an array, NaN.
    """

    _info: Mapping[str, list[Any]]
    row_count: int

    @property
    def ids(self) -> list[Any] | None:
        """The spectrum IDs."""
        return self._info.get("id")

    @property
    def files(self) -> list[Any] | None:
        """The file names."""
        return self._info.get("file")

    @property
    def star_names(self) -> list[Any] | None:
        """The star identifiers, which repeat observations share."""
        return self._info.get("star")

    @property
    def target_ids(self) -> list[Any] | None:
        """DESI's ``TARGETID`` values."""
        return self._info.get("targetid")

    @property
    def object_names(self) -> list[Any] | None:
        """The values of the ``OBJECT`` card."""
        return self._info.get("object")

    @property
    def rv_frames(self) -> list[Any] | None:
        """The reference frames of the wavelengths, such as "barycentric"."""
        return self._info.get("rv_frame")

    @property
    def segment_indices(self) -> list[Any] | None:
        """Each row's index among the orders, arms or visits of its star."""
        return self._info.get("piece")

    @property
    def ra(self) -> Array | None:
        """Right ascension in degrees."""
        return self._get_floats("ra")

    @property
    def dec(self) -> Array | None:
        """Declination in degrees."""
        return self._get_floats("dec")

    @property
    def mjd(self) -> Array | None:
        """The modified Julian date of the observation."""
        return self._get_floats("mjd")

    @property
    def coordinates(self) -> Array:
        """Right ascension and declination in degrees, shape (row_count, 2); NaN if unknown."""
        missing = [None] * self.row_count
        return np.array([self._info.get(key, missing) for key in ("ra", "dec")], float).T

    @property
    def identifiers(self) -> dict[str, list[Any]]:
        """The columns by which `Labels.match` joins the rows to a table. "id" is always present."""
        columns = {key: self._info[key] for key in _JOIN_KEYS if key in self._info}
        return columns if "id" in columns else columns | {"id": [None] * self.row_count}

    @property
    def has_identifiers(self) -> bool:
        """Whether the rows have an ID, a file name, a survey key, or a star or object name."""
        return not self._info.keys().isdisjoint(_JOIN_KEYS)

    def get_card(self, name: str) -> list[Any] | None:
        """Return the values of a header card that ``keep`` names."""
        return self._info.get(format_card_key(name))

    def _get_floats(self, key: str) -> Array | None:
        return np.array(self._info[key], float) if key in self._info else None
