"""The rules by which ``combine`` decides which spectra belong to one star."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, override

import numpy as np
lazy from scipy.sparse import coo_array
lazy from scipy.sparse.csgraph import connected_components
lazy from scipy.spatial import KDTree

from stellarlsu.core.metadata import RowMetadata
from stellarlsu.errors import InputError, LabelError
from stellarlsu.io.delimited import MISSING_TOKENS
from stellarlsu.io.labels import Labels
from stellarlsu.io.paths import is_path
from stellarlsu.numerics import Array

# Headers give a target's catalog position, which repeats to a few tenths of an arcsecond. Fibers
# are 1.5 to 3.3 arcseconds wide, so two stars closer than this are blended anyway.
MATCH_RADIUS_ARCSEC = 1.0
# Positions are rounded to this fraction of the radius, so that n visits do not give n² pairs.
_CELL_SIZE = 0.05
_MISSING_NAMES = MISSING_TOKENS | {"unknown", "undefined"}

type MatchFunction = Callable[[Labels, RowMetadata], Array]


class StarRule(ABC):
    """A rule that groups spectra by star. A file's orders or arms count as one spectrum.

    Attributes
    ----------
    description : str
        The rule as text, for a result table's metadata.
    table : Labels or None
        The table that is joined to the spectra by ID or file name.
    file : pathlib.Path or None
        The file that the rule was read from.
    """

    description = ""
    table: Labels | None = None
    file: Path | None = None

    def extract_keys(self, metadata: RowMetadata, match_rows: MatchFunction) -> Array:
        """Return the grouping key of each row."""
        return np.zeros(metadata.row_count, bool)

    @abstractmethod
    def assign_stars(self, grouping_keys: Array) -> Array:
        """Return a star number for each spectrum, or -1 for one that is not grouped."""

    def get_star_name(self, spectrum_index: int, grouping_keys: Array) -> Any:
        """Return the name of a spectrum's star, or None to use the ID of its first spectrum."""
        return None


class AllOneStar(StarRule):
    """All spectra belong to one star."""

    description = "all"

    @override
    def assign_stars(self, grouping_keys: Array) -> Array:
        return np.zeros(len(grouping_keys), int)


class ByPosition(StarRule):
    """Spectra are grouped by `group_by_position`."""

    description = "position"

    @override
    def extract_keys(self, metadata: RowMetadata, match_rows: MatchFunction) -> Array:
        return metadata.coordinates

    @override
    def assign_stars(self, grouping_keys: Array) -> Array:
        star_numbers = group_by_position(grouping_keys)
        if (star_numbers < 0).all():
            raise InputError(
                "No spectrum has a position to combine by. Give combine one key for each "
                "spectrum, or a table with the columns file and star."
            )
        return star_numbers


class ByName(StarRule):
    """Spectra belong to one star if their star names are equal, ignoring case and spaces."""

    description = "star"

    @override
    def extract_keys(self, metadata: RowMetadata, match_rows: MatchFunction) -> Array:
        names = [""] * metadata.row_count
        # Later columns take precedence.
        for column in metadata.object_names, metadata.target_ids, metadata.star_names:
            for row, name in enumerate(column or ()):
                if not _is_missing(name):
                    names[row] = str(name).strip()
        return np.array(names, np.dtypes.StringDType())

    @override
    def assign_stars(self, grouping_keys: Array) -> Array:
        if not (has_name := grouping_keys != "").any():
            raise InputError(
                'No spectrum names its star. Combine by "position", or give one key for each '
                "spectrum, or a table with the columns file and star."
            )
        normalized = np.strings.lower(np.strings.replace(grouping_keys, " ", ""))
        return np.where(has_name, np.unique(normalized, return_inverse=True)[1], -1)

    @override
    def get_star_name(self, spectrum_index: int, grouping_keys: Array) -> Any:
        return str(grouping_keys[spectrum_index]) or None


class ByTable(StarRule):
    """Spectra belong to one star if their rows of a table have the same ``star`` value."""

    description = "from a table"
    table: Labels

    def __init__(self, table: Labels) -> None:
        self.table, self.file = table, table.file

    @override
    def extract_keys(self, metadata: RowMetadata, match_rows: MatchFunction) -> Array:
        return match_rows(self.table, metadata)

    @override
    def assign_stars(self, grouping_keys: Array) -> Array:
        return np.where(grouping_keys < 0, -1, _factorize(self.table.keys["star"])[grouping_keys])

    @override
    def get_star_name(self, spectrum_index: int, grouping_keys: Array) -> Any:
        row = grouping_keys[spectrum_index]
        return (row >= 0 and self.table.keys["star"][row]) or None


class ByKeys(StarRule):
    """Spectra belong to one star if the keys at their input indices are equal."""

    description = "one key for each spectrum"

    def __init__(self, keys: Sequence[Any], file: Path | None = None) -> None:
        self.keys, self.file = keys, file

    @override
    def assign_stars(self, grouping_keys: Array) -> Array:
        if len(grouping_keys) != len(self.keys):
            raise InputError(
                f"combine has {len(self.keys)} keys for {len(grouping_keys)} spectra. Give one for "
                "each: the orders or arms in a file count as one, and so does an unreadable file."
            )
        return _factorize(self.keys)

    @override
    def get_star_name(self, spectrum_index: int, grouping_keys: Array) -> Any:
        key = self.keys[spectrum_index]
        return None if _is_missing(key) else key if isinstance(key, int | str) else str(key)


_RULES_BY_NAME: dict[str, Callable[[], StarRule]] = {
    rule.description: rule for rule in (AllOneStar, ByPosition, ByName)
}


def parse_star_rule(combine: Any) -> StarRule | None:
    """Validate the ``combine`` keyword, and return its rule."""
    if combine is None or isinstance(combine, bool | np.bool_):
        return AllOneStar() if combine else None
    if isinstance(combine, str) and combine.lower() in _RULES_BY_NAME:
        return _RULES_BY_NAME[combine.lower()]()
    is_file = is_path(combine) and Path(combine).expanduser().is_file()
    if is_file or isinstance(combine, Mapping) or hasattr(combine, "columns"):
        return _load_table_rule(combine)
    if is_path(combine) or not isinstance(combine, Iterable):
        raise InputError(
            f'combine cannot be {combine!r}. Give True ("all"), "position", "star", a table, or '
            "one key for each spectrum."
        )
    return ByKeys([_to_hashable(key) for key in combine])


def group_by_position(coordinates: Array) -> Array:
    """Group positions by single linkage within `MATCH_RADIUS_ARCSEC`.

    ``coordinates`` has shape (n_spectra, 2): right ascension and declination in degrees. Returns
    a group number for each spectrum, or -1 where the position is unknown.
    """
    star_numbers = np.full(len(coordinates), -1)
    # Telescopes write exactly (0, 0) for an unknown position.
    is_valid = np.isfinite(coordinates).all(axis=1) & coordinates.any(axis=1)
    if not is_valid.any():
        return star_numbers
    ra, dec = np.radians(coordinates[is_valid].T)
    unit_vectors = np.c_[np.cos(dec) * np.cos(ra), np.cos(dec) * np.sin(ra), np.sin(dec)]
    points = unit_vectors / np.radians(MATCH_RADIUS_ARCSEC / 3600)
    cells = np.rint(points / _CELL_SIZE).astype(np.int64)
    _, first_index, cell_index = np.unique(cells, return_index=True, return_inverse=True, axis=0)
    pairs = KDTree(points[first_index]).query_pairs(1.0, output_type="ndarray")
    graph = coo_array((np.ones(len(pairs), bool), tuple(pairs.T)), shape=(len(first_index),) * 2)
    star_numbers[is_valid] = connected_components(graph, directed=False)[1][cell_index.ravel()]
    return star_numbers


def _load_table_rule(source: Any) -> StarRule:
    # On the command line, a spectrum that follows a bare --combine is parsed as the table.
    advice = 'To fit all the spectra as one star, give "all" instead.'
    try:
        table = Labels.load(source, names=())
    except LabelError as error:
        raise LabelError(f"Cannot use the table for combine. {error} {advice}") from error
    if "star" not in table.keys:
        raise LabelError(f"The table for combine has no column of stars. Name it star. {advice}")
    return ByTable(table) if len(table.keys) > 1 else ByKeys(table.keys["star"], table.file)


def _to_hashable(key: Any) -> Any:
    if np.any(getattr(key, "mask", False)):
        return None
    key = key.tolist() if isinstance(key, np.generic | np.ndarray) else key
    if isinstance(key, bytes):
        key = key.decode(errors="replace")
    return key.strip() if isinstance(key, str) else tuple(key) if isinstance(key, list) else key


def _is_missing(key: Any) -> bool:
    return str(key).strip().lower() in _MISSING_NAMES


def _factorize(keys: Sequence[Any]) -> Array:
    """Number the distinct keys in order of appearance. A missing key gets -1."""
    codes: dict[Any, int] = {}
    return np.array([-1 if _is_missing(k) else codes.setdefault(k, len(codes)) for k in keys], int)
