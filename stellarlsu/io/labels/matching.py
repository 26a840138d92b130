"""Finding each spectrum's row of a table."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import takewhile
from operator import eq
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stellarlsu.core.identifiers import SURVEY_KEYS, strip_extensions
from stellarlsu.errors import LabelError
from stellarlsu.numerics import Array

type Identifiers = Mapping[str, Sequence[Any]]

_NO_MATCH, _CONFLICT = -1, -2
# An "id" up to this, or up to the number of rows, may be a row number. Surveys' IDs are longer.
_MAX_ROW_NUMBER_ID = 9999
_PLATE_MJD_FIBER = re.compile(r"(?:spec-)?0*(\d+)[-_ ](\d{5})[-_ ]0*(\d+)")
_PLAIN_NUMBERS = re.compile(r"(?:[1-9][0-9]*+,?+)*+")
# For each key of a table, the spectrum identifiers that are compared with it.
_COMPARABLE_KEYS = {
    **{key: (key, "id") for key in SURVEY_KEYS},
    "id": ("id", *SURVEY_KEYS, "file", "star", "object"),
    "file": ("file", "id"),
    "star": ("star", "object", "id", "file"),
}


class Duplicates(NamedTuple):
    """The rows of a table that name the same spectrum.

    ``merged`` counts the rows that only repeat another. ``conflicting`` counts the spectra whose
    rows disagree, which match no row; ``examples`` names a few of those.
    """

    merged: int = 0
    conflicting: int = 0
    examples: tuple[str, ...] = ()


def _normalize_identifier(key: str, value: Any) -> bytes:
    """Return the canonical form in which identifiers are compared."""
    text = "" if value is None else value.decode() if isinstance(value, bytes) else str(value)
    if not text.isdigit():
        text = strip_extensions(text.strip()) if key == "file" or "." in text else text.strip()
        text = unicodedata.normalize("NFKC", text).lower()
        if key == "star":
            text = text.removeprefix("lamost")
        if len(text) < 24 and (match := _PLATE_MJD_FIBER.fullmatch(text)):
            text = "-".join(match.groups())
        text = text.replace(" ", "")
    return ((text.lstrip("0") or "0") if text.isdigit() else text).encode(errors="replace")


def _normalize_identifiers(key: str, values: Sequence[Any]) -> Array:
    # Most IDs are plain numbers, which need no normalization.
    if set(map(type, values)) == {str} and _PLAIN_NUMBERS.fullmatch(",".join(values)):
        return np.array(values, bytes)
    return np.array([_normalize_identifier(key, value) for value in values], bytes)


class _KeyIndex:
    """One key's values in sorted order, with the table row of each."""

    def __init__(self, key: str, identifiers: Sequence[str], row_values: Array) -> None:
        normalized = _normalize_identifiers(key, identifiers)
        order = np.argsort(normalized, kind="stable")
        self.order = order = order[normalized[order] != b""]
        normalized = normalized[order]
        is_first = np.r_[True, normalized[1:] != normalized[:-1]][: len(order)]
        self.values, self.starts = normalized[is_first], np.r_[np.flatnonzero(is_first), len(order)]
        self.rows = order[is_first]
        repeats = np.flatnonzero(~is_first)
        is_equal = _are_rows_equal(row_values[order[repeats]], row_values[order[repeats - 1]])
        conflicts = repeats[~is_equal]
        self.rows[np.searchsorted(self.starts, conflicts, "right") - 1] = _CONFLICT

    def find_positions(self, queries: Array) -> Array:
        """Return the position of each value, or -1."""
        if not len(self.values):
            return np.full(len(queries), _NO_MATCH)
        # With another width, NumPy would copy the whole index for each search.
        positions = np.searchsorted(self.values, queries.astype(self.values.dtype))
        positions = positions.clip(max=len(self.values) - 1)
        return np.where(self.values[positions] == queries, positions, _NO_MATCH)

    def get_rows(self, position: int) -> list[int]:
        return self.order[self.starts[position] : self.starts[position + 1]].tolist()


def _are_rows_equal(a: Array, b: Array) -> Array:
    return ((a == b) | (np.isnan(a) & np.isnan(b))).all(axis=-1)


class Matcher:
    """Joins spectra to rows, by the most specific key that both have.

    ``row_values`` distinguishes duplicate rows from conflicts. ``directory`` contains the table.
    """

    def __init__(self, keys: Mapping[str, list[str]], row_values: Array, directory: Path) -> None:
        self._keys, self._row_values, self._directory = keys, row_values, directory
        self._indexes: dict[str, _KeyIndex] = {}

    def _get_index(self, key: str) -> _KeyIndex:
        if key not in self._indexes:
            self._indexes[key] = _KeyIndex(key, self._keys[key], self._row_values)
        return self._indexes[key]

    def count_duplicates(self) -> Duplicates:
        """Count the rows that share their most specific key."""
        keys = [key for key in (*SURVEY_KEYS, "file", "id") if key in self._keys]
        keys = keys or list(self._keys)
        if not keys:
            return Duplicates()
        index, merged, conflicts = self._get_index(keys[0]), 0, []
        for position in np.flatnonzero(np.diff(index.starts) > 1).tolist():
            # Rows that differ in directory or ID are not duplicates.
            groups: dict[tuple[Any, ...], list[int]] = {}
            for row in index.get_rows(position):
                name = self._keys["file"][row] if keys[0] == "file" else ""
                spectrum_id = self._keys["id"][row] if name and "id" in self._keys else ""
                # Ignore an ID that is only a row number.
                spectrum_id = "" if spectrum_id.isdigit() and len(spectrum_id) < 10 else spectrum_id
                groups.setdefault((Path(name).parent, spectrum_id), []).append(row)
            for rows in groups.values():
                if self._resolve_duplicates(rows) == _CONFLICT:
                    conflicts.append(self._keys[keys[0]][rows[0]])
                else:
                    merged += len(rows) - 1
        return Duplicates(merged, len(conflicts), tuple(conflicts[:5]))

    def _resolve_duplicates(self, rows: list[int]) -> int:
        values = self._row_values[rows]
        return rows[0] if _are_rows_equal(values, values[0]).all() else _CONFLICT

    def match(self, identifiers: Identifiers) -> Array:
        """Return each spectrum's row, or -1. Raise if a row's ID and file contradict."""
        spectrum_count = len(next(iter(identifiers.values()), ()))
        rows = np.full(spectrum_count, _NO_MATCH)
        # A spectrum whose survey key is absent from the table is not matched by star name.
        has_survey_key = np.zeros(spectrum_count, bool)
        survey_keys = [key for key in SURVEY_KEYS if key in self._keys]
        for key in survey_keys:
            rows = _fill_unmatched(rows, self._look_up_key(key, identifiers, rows == _NO_MATCH))
            has_survey_key |= _has_value(identifiers, key)
        is_matched_by_file = _has_value(identifiers, "file")
        file_rows = np.full(spectrum_count, _NO_MATCH)
        if "file" in self._keys:
            # A file name does not identify a spectrum in a multi-spectrum file.
            shares_file = _is_in_multi_spectrum_file(identifiers)
            shares_file &= has_survey_key | ("id" in self._keys)
            file_rows = self._look_up_key("file", identifiers, ~shares_file)
            self._check_survey_keys(survey_keys, identifiers, rows, file_rows)
            rows = _fill_unmatched(rows, file_rows)
            is_matched_by_file &= ~shares_file
        if "id" in self._keys:
            id_rows = self._look_up_key("id", identifiers, np.ones(spectrum_count, bool))
            self._check_ids(identifiers, id_rows, file_rows)
            # An "id" may be a row number, so it does not override a row's other keys.
            for key in self._keys.keys() & {*SURVEY_KEYS, "file"}:
                has_key = is_matched_by_file if key == "file" else _has_value(identifiers, key)
                candidates = np.flatnonzero(has_key & (id_rows >= 0))
                id_rows[[i for i in candidates if self._keys[key][id_rows[i]]]] = _NO_MATCH
            rows = _fill_unmatched(rows, id_rows)
        if "star" in self._keys and "file" not in self._keys:
            is_pending = ~has_survey_key & (rows == _NO_MATCH)
            rows = _fill_unmatched(rows, self._look_up_key("star", identifiers, is_pending))
        return np.maximum(rows, _NO_MATCH)

    def _look_up_key(self, key: str, identifiers: Identifiers, selection: Array) -> Array:
        """Return the rows that one of the table's keys gives some of the spectra."""
        rows = np.full(len(selection), _NO_MATCH)
        for spectrum_key in filter(identifiers.__contains__, _COMPARABLE_KEYS[key]):
            is_pending = selection & (rows == _NO_MATCH) & _has_value(identifiers, spectrum_key)
            if pending := np.flatnonzero(is_pending).tolist():
                values = [identifiers[spectrum_key][i] for i in pending]
                rows[pending] = self._find_rows(key, spectrum_key, values)
        return rows

    def _check_survey_keys(
        self, keys: list[str], identifiers: Identifiers, key_rows: Array, file_rows: Array
    ) -> None:
        """Raise `LabelError` if a row matches a spectrum's file but none of its survey keys."""
        for spectrum in np.flatnonzero((file_rows >= 0) & (file_rows != key_rows)).tolist():
            row = file_rows[spectrum]
            is_equal = {
                key: _normalize_identifier(key, self._keys[key][row])
                == _normalize_identifier(key, identifiers[key][spectrum])
                for key in keys
                if key in identifiers
                and identifiers[key][spectrum] not in (None, "")
                and self._keys[key][row]
            }
            # One is enough, since a specobjid changes from release to release.
            if is_equal and not any(is_equal.values()):
                key = next(iter(is_equal))
                raise self._make_mismatch_error(key, row, identifiers[key][spectrum])

    def _check_ids(self, identifiers: Identifiers, id_rows: Array, file_rows: Array) -> None:
        """Raise `LabelError` if a spectrum's ID and file name match different rows."""
        ids = self._keys["id"]
        for spectrum in np.flatnonzero((id_rows >= 0) & (file_rows >= 0)).tolist():
            spectrum_id, table_id = ids[id_rows[spectrum]], ids[file_rows[spectrum]]
            is_row_number = (
                spectrum_id.isdecimal()
                and len(spectrum_id) < 10
                and int(spectrum_id) <= max(len(ids), _MAX_ROW_NUMBER_ID)
            )
            if (
                table_id
                and not is_row_number
                and _normalize_identifier("id", spectrum_id)
                != _normalize_identifier("id", table_id)
            ):
                raise self._make_mismatch_error("id", file_rows[spectrum], spectrum_id)

    def _make_mismatch_error(self, key: str, row: int, spectrum_value: Any) -> LabelError:
        return LabelError(
            f"The table's {key} and file columns name different spectra: row {row + 1} gives "
            f"{self._keys['file'][row]} the {key} {self._keys[key][row]}, but that file holds "
            f"{spectrum_value}. One column may have been sorted without the other. Correct it, "
            "or remove it."
        )

    def _find_rows(self, key: str, spectrum_key: str, values: list[Any]) -> Array:
        index = self._get_index(key)
        names = (
            [strip_extensions(str(value)) for value in values]
            if spectrum_key == "file" != key
            else values
        )
        positions = index.find_positions(_normalize_identifiers(key, names))
        rows = np.full(len(values), _NO_MATCH)
        matched = np.flatnonzero(positions >= 0)
        rows[matched] = index.rows[positions[matched]]
        if key == spectrum_key == "file":
            rows[matched] = [
                self._select_by_directory(str(values[i]), index.get_rows(positions[i]))
                for i in matched
            ]
        return rows

    def _select_by_directory(self, file: str, candidates: list[int]) -> int:
        """Select among the rows with a file's name by comparing their directories."""
        names = self._keys["file"]
        directories = {row: _split_directories(names[row]) for row in candidates}
        if len(candidates) == 1 and not directories[candidates[0]]:
            return candidates[0]
        actual_directories = _split_directories(os.path.abspath(file))  # noqa: PTH100
        suffix_lengths = {
            row: _count_common_suffix(components, actual_directories)
            for row, components in directories.items()
        }
        # Files may have moved since the table was made, unless the row's path still exists.
        compatible = [
            row
            for row in candidates
            if suffix_lengths[row] == len(directories[row])
            or not self._is_different_file(names[row], file)
        ]
        if not compatible:
            return _CONFLICT
        max_length = max(suffix_lengths[row] for row in compatible)
        return self._resolve_duplicates(
            [row for row in compatible if suffix_lengths[row] == max_length]
        )

    def _is_different_file(self, name: str, file: str) -> bool:
        existing = [path for path in (Path(name), self._directory / name) if os.path.isfile(path)]  # noqa: PTH113
        return bool(existing) and Path(file).resolve() not in map(Path.resolve, existing)


def _has_value(identifiers: Identifiers, key: str) -> Array:
    if key not in identifiers:
        return np.zeros(len(next(iter(identifiers.values()), ())), bool)
    return np.array([value is not None and value != "" for value in identifiers[key]], bool)


def _fill_unmatched(rows: Array, fallback_rows: Array) -> Array:
    return np.where(rows == _NO_MATCH, fallback_rows, rows)


def _is_in_multi_spectrum_file(identifiers: Identifiers) -> Array:
    has_row_index = _has_value(identifiers, "row")
    if "file" not in identifiers or "id" not in identifiers:
        return has_row_index
    files = identifiers["file"]
    id_counts = Counter(file for file, _ in set(zip(files, identifiers["id"], strict=True)))
    return has_row_index | np.array([id_counts[file] > 1 for file in files], bool)


def _split_directories(path: str) -> list[str]:
    return [name for name in re.split(r"[/\\]", path)[:-1] if name not in ("", ".", "..")]


def _count_common_suffix(a: list[str], b: list[str]) -> int:
    return len(list(takewhile(bool, map(eq, reversed(a), reversed(b), strict=False))))
