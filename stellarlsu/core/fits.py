"""FITS access for readers: astropy's HDUs with size limits, raising `ReadError`."""

import io
import math
import re
import threading
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from mmap import mmap
from typing import Any

import numpy as np
lazy from astropy.io import fits

from stellarlsu.errors import ReadError
from stellarlsu.numerics import Array

# The size limit of one image or column, which may hold many spectra.
MAX_VALUES = 200_000_000
BLOCK_BYTES, CARD_BYTES = 2880, 80
SIGNATURE = b"SIMPLE  ="

Buffer = bytes | bytearray | mmap

# The standard allows 999 axes and columns. astropy would iterate up to any count in a header.
_EXCESSIVE_COUNT = re.compile(rb"(?:NAXIS|TFIELDS) *= *\+?0*[1-9]\d{3}")
_DOWNLOAD_ADVICE = "Download or copy it again."
# Warning filters are process-wide, so changes to them are serialized.
_WARNING_FILTER_LOCK = threading.RLock()


@contextmanager
def suppress_warnings() -> Iterator[None]:
    """Suppress warnings, which report violations of standards that do not affect the data."""
    with _WARNING_FILTER_LOCK, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


class Header(ABC):
    """Keywords and their values."""

    @abstractmethod
    def get(self, keyword: str, default: Any = None) -> Any:
        """Return the value of a keyword, given in upper case: a string, a number or a bool."""

    def get_text(self, keyword: str) -> str:
        """Return a keyword's value as text, which is empty if there is none."""
        return str(self.get(keyword, "")).strip()

    def get_number(self, keyword: str, default: float = math.nan) -> float:
        """Return a keyword's value as a number, even if the file quotes it."""
        try:
            return float(self.get(keyword, default))
        except TypeError, ValueError:
            return default


class PlainHeader(Header):
    """The keywords of a file that is not FITS."""

    def __init__(self, values: Mapping[Any, Any]) -> None:
        self._values = {str(keyword).upper(): value for keyword, value in values.items()}

    def get(self, keyword: str, default: Any = None) -> Any:
        return self._values.get(keyword, default)


class HDU(Header):
    """One header of a FITS file, and its image or table.

    Attributes
    ----------
    index : int
        The zero-based index in the file.
    shape : tuple of int
        An image's shape, or a table's rows and bytes in a row.
    is_image : bool
        Whether there are pixels.
    """

    index: int
    shape: tuple[int, ...]
    is_image: bool

    @cached_property
    def name(self) -> str:
        """EXTNAME, in upper case."""
        return self.get_text("EXTNAME").upper()

    @property
    @abstractmethod
    def columns(self) -> Mapping[str, int]:
        """The one-based column numbers of a table, by upper-case name."""

    @abstractmethod
    def image(self) -> Array:
        """Return the pixels, scaled as the header says."""

    @abstractmethod
    def column(self, name: str) -> Array:
        """Return a column, with more axes if its cells are arrays."""

    def get_column_keyword(self, name: str, prefix: str = "TUNIT") -> str:
        """Return a column's unit, or another of its keywords."""
        return self.get_text(f"{prefix}{self.columns[name]}")


class AstropyHDU(HDU):
    """An HDU that astropy reads. ``hdu`` is astropy's own object, and ``hdus`` its list."""

    def __init__(self, hdus: Any, index: int) -> None:
        self.hdus, self.hdu, self.index = hdus, hdus[index], index
        self._header = self.hdu.header
        # Readers query a hundred cards, most of them absent, and astropy's misses are slow.
        self._keywords = frozenset(map(str.upper, self._header))
        self._values: dict[str, Any] = {}
        self._arrays: dict[str, Array] = {}
        axes = range(self.get("NAXIS", 0), 0, -1)
        self.shape = tuple(int(self.get(f"NAXIS{axis}")) for axis in axes)
        self.is_image = self.hdu.is_image and bool(self.shape) and 0 not in self.shape
        if min(self.shape, default=0) < 0:
            raise ValueError("a header gives an impossible size")

    def get(self, keyword: str, default: Any = None) -> Any:
        if (keyword := keyword.upper().removeprefix("HIERARCH ")) not in self._keywords:
            return default
        if keyword not in self._values:
            self._values[keyword] = self._parse_card(keyword)
        return default if (value := self._values[keyword]) is None else value

    def _parse_card(self, keyword: str) -> Any:
        try:
            return self._header[keyword]
        except fits.VerifyError:
            with suppress_warnings():
                self._header.cards[keyword].verify("silentfix+ignore")
                return self._header[keyword]

    @cached_property
    def columns(self) -> dict[str, int]:
        numbers: dict[str, int] = {}
        for number in range(1, self.get("TFIELDS", 0) + 1):
            numbers.setdefault(self.get_text(f"TTYPE{number}").upper() or f"COL{number}", number)
        return numbers

    def image(self) -> Array:
        return self._get_cached_array("", self._read_image)

    def column(self, name: str) -> Array:
        return self._get_cached_array(name, lambda: self._read_column(name))

    def _get_cached_array(self, name: str, load: Callable[[], Array]) -> Array:
        """Load an array once, and convert it to native byte order in place."""
        if name not in self._arrays:
            array = load()
            if not array.dtype.isnative and array.flags.carray:
                array = array.byteswap(inplace=True).view(array.dtype.newbyteorder())
            self._arrays[name] = array
        return self._arrays[name]

    def _read_image(self) -> Array:
        check_size(math.prod(self.shape))
        # astropy drops these cards as it scales, and applies no BLANK to unsigned integers.
        blank = self.get_number("BLANK") + self.get_number("BZERO", 0)
        with _translate_astropy_errors():
            pixels = self.hdu.data
        return _replace_null_with_nan(pixels, blank) if pixels.dtype.kind == "u" else pixels

    def _read_column(self, name: str) -> Array:
        column_number = self.columns[name]
        with _translate_astropy_errors():
            definition = self.hdu.columns[column_number - 1]
            check_size(self.shape[0] * getattr(definition.format, "repeat", 1))
            definition.name = definition.name or name
            cells = np.asarray(self.hdu.data.field(column_number - 1))
            if cells.dtype.kind in "SU":
                return np.char.strip(cells.astype(str))
            if cells.dtype.kind == "O":
                return _stack_ragged_cells(cells)
        if not isinstance(definition.null, int):
            return cells
        return _replace_null_with_nan(
            cells, definition.null * (definition.bscale or 1) + (definition.bzero or 0)
        )


def check_size(value_count: int) -> None:
    """Raise `ReadError` before an array of more than `MAX_VALUES` values is allocated."""
    if value_count > MAX_VALUES:
        raise ReadError(
            f"It has an array of {value_count:,} values, above the limit of {MAX_VALUES:,}. "
            "If it holds spectra, split it into smaller files."
        )


def _replace_null_with_nan(values: Array, null: float) -> Array:
    # 64-bit integers are IDs, which floats would round.
    is_id = values.dtype.kind in "iu" and values.itemsize == 8
    return values if is_id or null not in values else np.where(values == null, np.nan, values)


def _stack_ragged_cells(cells: Array) -> Array:
    """Stack arrays of unequal length, with NaN after the shorter ones."""
    width = max(map(np.size, cells), default=0)
    check_size(len(cells) * width)
    rows = np.full((len(cells), width), np.nan)
    for row, cell in zip(rows, cells, strict=True):
        row[: np.size(cell)] = np.ravel(cell)
    return rows


@contextmanager
def _translate_astropy_errors() -> Iterator[None]:
    try:
        with suppress_warnings():
            yield
    except ReadError, MemoryError:
        raise
    except Exception as error:
        raise make_corrupt_file_error(error) from error


def make_corrupt_file_error(cause: object) -> ReadError:
    """Return the error for a truncated or corrupt file."""
    return ReadError(
        f"The file is truncated or damaged ({str(cause)[:120].strip()}). {_DOWNLOAD_ADVICE}"
    )


class _BufferFile(io.RawIOBase):
    """A file object over a buffer, which copies only what is read and validates header blocks."""

    def __init__(self, data: Buffer) -> None:
        self._data, self._position = data, 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, len(self._data))[whence]
        return self._position

    def read(self, size: int = -1) -> Any:
        view = memoryview(self._data)[self._position : None if size < 0 else self._position + size]
        self._position += len(view)
        block = bytes(view).upper() if size == BLOCK_BYTES else b""
        has_count = b"NAXIS" in block or b"TFIELDS" in block
        if has_count and any(
            match.start() % CARD_BYTES < 2 for match in _EXCESSIVE_COUNT.finditer(block)
        ):
            raise ValueError("a header gives an impossible size")
        # A read longer than a block is an array, which astropy copies itself.
        return view if size > BLOCK_BYTES else bytes(view)


def read_astropy_hdus(data: Buffer) -> list[AstropyHDU]:
    """Read all the headers of a FITS file's content. The data are read on demand."""
    parsed_hdus: list[AstropyHDU] = []
    with _translate_astropy_errors():
        hdus = fits.open(_BufferFile(data), "readonly", memmap=False)
        for index, hdu in enumerate(hdus):
            parsed_hdus.append(AstropyHDU(hdus, index))
            file_info = hdu.fileinfo()
            stop = file_info["datLoc"] + file_info["datSpan"]
            if file_info["datSpan"] < 0 or (
                file_info["datSpan"] and stop - BLOCK_BYTES >= len(data)
            ):
                raise EOFError(f"it has {len(data):,} bytes of {stop:,}")
            # Trailing bytes after the last HDU are ignored.
            if data[stop : stop + 8] != b"XTENSION":
                break
        if (trailing_bytes := data[stop : stop + 8]) and b"XTENSION".startswith(trailing_bytes):
            raise EOFError(f"the header of HDU {len(parsed_hdus)} cannot be read")
    return parsed_hdus


class Fits:
    """The HDUs of a file, each located when first needed. It has none if the file is not FITS."""

    def __init__(self, hdus: Iterable[HDU]) -> None:
        self._remaining = iter(hdus)
        self._loaded: list[HDU] = []

    def __bool__(self) -> bool:
        return self.get(0) is not None

    def __iter__(self) -> Iterator[HDU]:
        index = 0
        while (hdu := self.get(index)) is not None:
            yield hdu
            index += 1

    def get(self, key: int | str) -> HDU | None:
        """Return the HDU with this index or name, if there is one."""
        if isinstance(key, str):
            return next((hdu for hdu in self if hdu.name == key.upper()), None)
        while key >= len(self._loaded) and (hdu := next(self._remaining, None)) is not None:
            self._loaded.append(hdu)
        return self._loaded[key] if 0 <= key < len(self._loaded) else None

    def __getitem__(self, key: int | str) -> HDU:
        if (hdu := self.get(key)) is None:
            raise ReadError(
                f"The file is truncated or incomplete: HDU {key} is missing. {_DOWNLOAD_ADVICE}"
            )
        return hdu
