"""The identifiers in a table's columns, as exact strings."""

import re
import unicodedata
from collections.abc import Mapping
from typing import Any

import numpy as np

from stellarlsu.core.identifiers import SURVEY_KEYS, format_lamost_name, format_sdss_id
from stellarlsu.errors import LabelError
from stellarlsu.io.delimited import MISSING_TOKENS
from stellarlsu.numerics import Array

_CHUNK_ROWS = 50_000
_MAX_SOURCES = 50
_MISSING_IDS = MISSING_TOKENS | {"-9999", "-999", "-1"}
_ROUNDED_ID = re.compile(r"\d([.,]\d+)?[eE]\+\d+|\d{16,}[.,]0*")
_FORMATTED_INTEGER = re.compile(r"(\d+)\.0+|(\d{1,3}([, \xa0\u202f]\d{3})+)")


def read_keys(columns: Mapping[str, Any]) -> dict[str, list[str]]:
    """Return each kind of key that the columns give, with "" where a row has none."""
    keys: dict[str, list[str]] = {}
    rounding_error = None
    for role in (*SURVEY_KEYS, "id", "file", "star"):
        if role in columns and np.ndim(columns[role]) == 1:
            try:
                keys[role] = _to_strings(columns[role], zero_is_unknown=role not in ("id", "file"))
            except LabelError as error:
                rounding_error = rounding_error or (error if role != "star" else None)
    for key, component_roles, format_key in (
        ("plate_mjd_fiber", ("plate", "mjd", "fiber"), _format_sdss_key),
        ("file", ("lmjd", "planid", "spid", "fiber"), _format_lamost_key),
    ):
        if key not in keys and all(component in columns for component in component_roles):
            keys[key] = []
            for start in range(0, len(columns[component_roles[0]]), _CHUNK_ROWS):
                chunks = (
                    _to_strings(columns[component][start : start + _CHUNK_ROWS])
                    for component in component_roles
                )
                keys[key].extend(map(format_key, *chunks, strict=True))
    if "specobjid" in keys and "plate_mjd_fiber" not in keys:
        keys["plate_mjd_fiber"] = list(map(_decode_specobjid, keys["specobjid"]))
    keys = {role: values for role, values in keys.items() if any(values)}
    if rounding_error and not keys.keys() - {"star"}:
        raise rounding_error
    return keys


def fold_source_name(name: str) -> str:
    """Return a library's name without the case and punctuation in which spellings differ."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", name).casefold()))


def read_sources(column: Any, is_requested: bool) -> Array | None:
    """Return each row's library in its first spelling, or None if the column names objects."""
    names = _to_strings(column) if np.ndim(column) == 1 else []
    first_spellings: dict[str, str] = {}
    spellings = {
        x: first_spellings.setdefault(fold_source_name(x), x) for x in dict.fromkeys(names)
    }
    if 0 < len(first_spellings) <= min(_MAX_SOURCES, max(len(names) / 2, 1)):
        return np.array([spellings[name] for name in names])
    if is_requested:
        raise LabelError(
            f"The source column has {len(first_spellings)} different values in {len(column)} rows "
            f"(limit {_MAX_SOURCES}, and half of the rows). It must name each spectrum's library."
        )
    return None


def _to_strings(column: Any, zero_is_unknown: bool = False) -> list[str]:
    cells = np.asarray(getattr(column, "unmasked", column))
    is_unmasked = ~np.broadcast_to(getattr(column, "mask", False), len(cells))
    if cells.dtype.kind == "f":
        max_exact_integer = 2.0 ** (np.finfo(cells.dtype).nmant + 1)
        if (is_rounded := is_unmasked & (np.abs(cells) >= max_exact_integer)).any():
            raise _make_rounding_error(column, cells[is_rounded][0])
    texts = list(map(str, cells.tolist()))
    if not "".join(texts).isdigit():
        texts = [
            text if text.isdigit() else _clean_identifier(text.strip(), column) for text in texts
        ]
    for row in np.flatnonzero(~is_unmasked):
        texts[row] = ""
    if zero_is_unknown and "0" in texts:
        return [text if text != "0" else "" for text in texts]
    return texts


def _clean_identifier(text: str, column: Any) -> str:
    if text.lower() in _MISSING_IDS:
        return ""
    # macOS stores file names in decomposed form (NFD).
    text = unicodedata.normalize("NFC", text)
    if not text[0].isdigit():
        # Spreadsheets need an apostrophe, or ="...", to keep a long number as text.
        return unquoted if (unquoted := text.strip("'=\"")).isdigit() else text
    if _ROUNDED_ID.fullmatch(text):
        raise _make_rounding_error(column, text)
    match = _FORMATTED_INTEGER.fullmatch(text)
    return re.sub(r"\D", "", match[1] or match[2]) if match else text


def _make_rounding_error(column: Any, value: Any) -> LabelError:
    return LabelError(
        f"The IDs in the column {column.info.name!r} were rounded to floats, such as {value}, and "
        "no longer name one spectrum. Export the table again with that column as text or integers."
    )


def _is_integer(text: str) -> bool:
    """Return whether a string is a decimal integer no longer than 2**64."""
    return text.isdecimal() and len(text) <= len(str(2**64))


def _format_sdss_key(*components: str) -> str:
    if not all(map(_is_integer, components)):
        return ""
    plate, mjd, fiber = map(int, components)
    # The SkyServer's plateID packs the plate as a specobjid does.
    return format_sdss_id(plate >> 50 or plate, mjd, fiber)


def _format_lamost_key(lmjd: str, plan: str, spectrograph: str, fiber: str) -> str:
    if not (plan and all(map(_is_integer, (lmjd, spectrograph, fiber)))):
        return ""
    return format_lamost_name(int(lmjd), plan, int(spectrograph), int(fiber))


def _decode_specobjid(specobjid: str) -> str:
    """Extract plate, MJD and fiber from a specobjid, whose other bits change with the release."""
    bits = int(specobjid) if _is_integer(specobjid) else 0
    if not 2**48 <= bits < 2**64:
        return ""
    if bits % 2**22 == 0 and 51000 < (bits >> 32) % 2**16 < 55000:  # DR7 and earlier
        return format_sdss_id(bits >> 48, (bits >> 32) % 2**16, (bits >> 22) % 2**10)
    return format_sdss_id(bits >> 50, 50000 + (bits >> 24) % 2**14, (bits >> 38) % 2**12)
