"""A minimal FITS parser for the fixed layouts of LAMOST and SDSS, several times astropy's speed.

It supports simple cards, unscaled images and unscaled columns, and delegates the rest to astropy.
"""

import math
import re
from collections.abc import Iterator
from functools import cached_property, lru_cache
from itertools import islice
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, proxy

import numpy as np

from stellarlsu.core.fits import BLOCK_BYTES, CARD_BYTES, HDU, Fits, check_size
from stellarlsu.numerics import Array
from stellarlsu.plugins.source import Source

_MAX_CARDS = 1800  # Several times the longest survey header.
_KEYWORD_BYTES = 8
_DTYPE_BY_BITPIX = {8: "u1", 16: ">i2", 32: ">i4", 64: ">i8", -32: ">f4", -64: ">f8"}
_DTYPE_BY_TYPE_CODE = {"B": "u1", "I": ">i2", "J": ">i4", "K": ">i8", "E": ">f4", "D": ">f8"}
_BYTES_BY_TYPE_CODE = dict(zip("LABIJKED", (1, 1, 1, 2, 4, 8, 4, 8), strict=True))
_CARD_VALUE_PATTERN = re.compile(r"= +(?:'([^'&]*)'|([TF])|([-+]?\d+)|([-+.\dEe]+)) *(?:/|$)")
_COLUMN_CARD_PATTERN = re.compile(rb"T(TYPE|FORM)(\d+) *= *'([^']*)'")
_TFORM_PATTERN = re.compile(r"(\d*)([LABIJKED])")
_UNSUPPORTED_KEYWORD_PATTERN = re.compile(rb"T(SCAL|ZERO|NULL)")
_FITS_CACHE: WeakKeyDictionary[Source, Fits] = WeakKeyDictionary()


class _FieldFormat(NamedTuple):
    """A binary table column's byte offset within a row, and its TFORM."""

    offset: int
    repeat: int
    type_code: str


class _TableSchema(NamedTuple):
    """The one-based number of every column, and the format of each supported one, by name."""

    column_numbers: dict[str, int]
    field_formats: dict[str, _FieldFormat]


def open_survey_fits(source: Source) -> Fits:
    """Return the equivalent of ``source.fits``, importing astropy only for unsupported features."""
    if not source.is_fits or len(source.data) % BLOCK_BYTES:
        return source.fits
    if (fits := _FITS_CACHE.get(source)) is None:
        # A strong reference from the value to the key would keep the entry alive.
        fits = _FITS_CACHE[source] = Fits(_iter_hdus(proxy(source)))
    return fits


def _iter_hdus(source: Source) -> Iterator[HDU]:
    offset = index = 0
    while offset < len(source.data):
        try:
            hdu = _FastHDU(source, offset, index)
        except KeyError, TypeError, ValueError:
            yield from islice(source.fits, index, None)
            return
        yield hdu
        offset, index = hdu.end_offset, index + 1


def _find_card_index(keywords: bytes, keyword: bytes) -> int:
    """Return the index of ``keyword`` among the concatenated 8-byte ``keywords``, or -1."""
    offset = keywords.find(keyword)
    while offset > 0 and offset % _KEYWORD_BYTES:
        offset = keywords.find(keyword, offset + 1)
    return offset // _KEYWORD_BYTES


@lru_cache(maxsize=64)
def _parse_table_schema(header: bytes) -> _TableSchema:
    cards = {
        (suffix, int(number)): value.decode("latin-1")
        for suffix, number, value in _COLUMN_CARD_PATTERN.findall(header)
    }
    schema = _TableSchema({}, {})
    offset, is_supported = 0, not _UNSUPPORTED_KEYWORD_PATTERN.search(header)
    for number in sorted(number for suffix, number in cards if suffix == b"FORM"):
        name = cards.get((b"TYPE", number), "").strip().upper() or f"COL{number}"
        match = _TFORM_PATTERN.fullmatch(cards[b"FORM", number].strip())
        # The offsets of all columns after an unsupported TFORM are unknown.
        is_supported = is_supported and match is not None
        if match and is_supported:
            repeat, type_code = int(match[1] or 1), match[2]
            if name not in schema.column_numbers and repeat and type_code != "L":
                schema.field_formats[name] = _FieldFormat(offset, repeat, type_code)
            offset += repeat * _BYTES_BY_TYPE_CODE[type_code]
        schema.column_numbers.setdefault(name, number)
    return schema


class _FastHDU(HDU):
    """The HDU at byte ``offset``, whose arrays are views of ``source.data``."""

    def __init__(self, source: Source, offset: int, index: int) -> None:
        self._source, self._data, self.index = source, source.data, index
        # Searching the concatenated keywords scans a tenth of the header's bytes.
        for max_cards in _MAX_CARDS // 10, _MAX_CARDS:
            scan_count = min(max_cards, (len(self._data) - offset) // CARD_BYTES)
            keywords = np.ndarray(scan_count, "u8", self._data, offset, CARD_BYTES).tobytes()
            if (card_count := _find_card_index(keywords, b"END     ")) >= 0:
                break
        self._keywords = keywords[: _KEYWORD_BYTES * card_count]
        self._header = self._data[offset : offset + card_count * CARD_BYTES]
        self._data_offset = offset + (card_count * CARD_BYTES // BLOCK_BYTES + 1) * BLOCK_BYTES
        hdu_type = self.get("XTENSION") if index else "IMAGE"
        if card_count < 0 or hdu_type not in ("IMAGE", "BINTABLE") or b"ZIMAGE  " in self._keywords:
            raise ValueError(f"HDU {index} is not an uncompressed image or binary table")
        self._dtype = np.dtype(_DTYPE_BY_BITPIX[self.get("BITPIX")])
        axes = range(self.get("NAXIS"), 0, -1)
        self.shape = tuple([int(self.get(f"NAXIS{axis}")) for axis in axes])
        byte_count = math.prod(self.shape) * self._dtype.itemsize if self.shape else 0
        self.is_image = hdu_type == "IMAGE" and byte_count > 0
        byte_count += self.get("PCOUNT", 0) if index else 0
        self.end_offset = self._data_offset + -(-byte_count // BLOCK_BYTES) * BLOCK_BYTES
        if not self._data_offset <= self.end_offset <= len(self._data):
            raise ValueError(f"HDU {index} is truncated")

    @property
    def _astropy_hdu(self) -> HDU:
        return self._source.fits[self.index]

    def get(self, keyword: str, default: Any = None) -> Any:
        card_index = _find_card_index(self._keywords, keyword.ljust(_KEYWORD_BYTES).encode())
        if len(keyword) > _KEYWORD_BYTES or card_index < 0:
            is_hierarch = b"HIERARCH" in self._keywords and keyword.encode() in self._header.upper()
            return self._astropy_hdu.get(keyword, default) if is_hierarch else default
        offset = card_index * CARD_BYTES
        card_text = self._header[offset + _KEYWORD_BYTES : offset + CARD_BYTES].decode("latin-1")
        if (match := _CARD_VALUE_PATTERN.match(card_text)) is None:
            return self._astropy_hdu.get(keyword, default)
        string, logical, integer, real = match.groups()
        if string is not None:
            return string.rstrip()
        return logical == "T" if logical else int(integer) if integer else float(real)

    @cached_property
    def _schema(self) -> _TableSchema:
        if self.index and not self.is_image:
            return _parse_table_schema(bytes(self._header))
        return _TableSchema({}, {})

    @property
    def columns(self) -> dict[str, int]:
        return self._schema.column_numbers

    def image(self) -> Array:
        if (self.get("BSCALE", 1), self.get("BZERO", 0), self.get("BLANK")) != (1, 0, None):
            return self._astropy_hdu.image()
        check_size(math.prod(self.shape))
        return np.ndarray(self.shape, self._dtype, self._data, self._data_offset)

    def column(self, name: str) -> Array:
        if (field_format := self._schema.field_formats.get(name)) is None:
            return self._astropy_hdu.column(name)
        (offset, repeat, type_code), (row_count, row_bytes) = field_format, self.shape
        check_size(row_count * repeat)
        is_string = type_code == "A"
        dtype = np.dtype(f"S{repeat}" if is_string else _DTYPE_BY_TYPE_CODE[type_code])
        shape = (row_count,) if is_string or repeat == 1 else (row_count, repeat)
        strides = (row_bytes, dtype.itemsize)[: len(shape)]
        cells = np.ndarray(shape, dtype, self._data, self._data_offset + offset, strides)
        if is_string:
            return np.array([cell.decode("latin-1").strip() for cell in cells.tolist()])
        return cells
