"""The input of readers: a file that is loaded and decompressed once, within size limits."""

import bz2
import lzma
import mmap
import os
import stat
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from io import BytesIO, FileIO
from pathlib import Path
from typing import Any

import webencodings
from isal import igzip, isal_zlib

from stellarlsu.core.fits import (
    SIGNATURE,
    Buffer,
    Fits,
    Header,
    make_corrupt_file_error,
    read_astropy_hdus,
)
from stellarlsu.core.metadata import format_card_key
from stellarlsu.errors import ReadError

MAX_FILE_BYTES = 8 * 2**30
MAX_DECOMPRESSED_BYTES = 2 * 2**30
# Larger files are memory-mapped, so that pages that no reader accesses are never loaded.
_MMAP_THRESHOLD_BYTES = 2**22
_READ_SIZE_BYTES = 2**17
_MAX_SINGLE_CALL_BYTES = 2**22
_GZIP_MAGIC, _GZIP_WBITS = b"\x1f\x8b\x08", 16 + isal_zlib.MAX_WBITS
_DECOMPRESSION_ERRORS: Any = EOFError, OSError, isal_zlib.error, lzma.LZMAError
_OPENERS_BY_MAGIC: Mapping[bytes, Callable[[Any], Any]] = {
    _GZIP_MAGIC: igzip.open,
    b"BZh": bz2.open,
    b"\xfd7z": lzma.open,
}


class Source:
    """A file's content and the read options, as passed to a `Reader`.

    Parameters
    ----------
    path : path-like
        The file, which may be compressed with gzip, bzip2 or xz.
    wavelength_unit : str or `~astropy.units.Unit`, optional
        The wavelength unit to use if the file declares none.
    hdu, columns, keep : optional
        The options of `stellarlsu.read`. Each is also an attribute.

    Attributes
    ----------
    wavelength_unit : str, `~astropy.units.Unit` or None
    data : bytes-like
        The decompressed content. Slice it, or pass it to `numpy.frombuffer`.
    origins : dict of str to str
        The provenance of each field, which the reader sets for ``stellarlsu inspect``. The keys
        are "wavelength", "unit", "flux", "errors", "mask", "medium", "velocity", "frame",
        "resolving power", "pieces", "position" and "date".

    Examples
    --------
    >>> import gzip, pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = pathlib.Path(directory, "star.txt.gz")
    ...     _ = path.write_bytes(gzip.compress(b"5000 1.0"))
    ...     source = Source(path)
    >>> source.text, bool(source.fits)
    ('5000 1.0', False)
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        wavelength_unit: Any = None,
        *,
        hdu: int | str | None = None,
        columns: Mapping[str, int | str | None] | None = None,
        keep: Iterable[str] = (),
    ) -> None:
        self._filename = os.fspath(path)
        self.wavelength_unit = wavelength_unit
        self.hdu, self.columns = hdu, dict(columns or {})
        self.keep = (keep,) if isinstance(keep, str) else tuple(keep)
        self.origins: dict[str, str] = {}
        self.data = _decompress_content(_load_content(self._filename))
        if not len(self.data):
            raise ReadError("The file is empty. Download or copy it again.")

    @cached_property
    def path(self) -> Path:
        """The file's path."""
        return Path(self._filename)

    @property
    def is_fits(self) -> bool:
        """Whether the content starts with the FITS signature."""
        return self.data[: len(SIGNATURE)] == SIGNATURE

    @cached_property
    def fits(self) -> Fits:
        """The HDUs, by index or name; falsy if the file is not FITS.

        Each has ``get(keyword)``, ``image()``, ``columns`` and ``column(NAME)``.
        """
        return Fits(read_astropy_hdus(self.data) if self.is_fits else ())

    @cached_property
    def text(self) -> str:
        """The content decoded as UTF-8, unless a byte order mark declares another encoding."""
        return webencodings.decode(bytes(self.data), "utf-8")[0]

    def kept_cards(self, headers: Iterable[Header], n_rows: int) -> dict[str, list[Any]]:
        """Return the cards in ``keep`` as batch info, each from the first header that has it."""
        info = {}
        for keyword in self.keep:
            values = (header.get(keyword.upper()) for header in headers)
            first_value = next((value for value in values if value is not None), None)
            info[format_card_key(keyword)] = [first_value] * n_rows
        return info


def _load_content(filename: str) -> Buffer:
    # Constructing a Path would add several percent to the read time of a survey file.
    try:
        stat_result = os.stat(filename)  # noqa: PTH116
        if not stat.S_ISREG(stat_result.st_mode):
            raise ReadError("The path is a directory or a device. Specify a regular file.")
        if stat_result.st_size > MAX_FILE_BYTES:
            raise _make_size_error(MAX_FILE_BYTES, "on disk")
        with FileIO(filename) as file:
            if stat_result.st_size > _MMAP_THRESHOLD_BYTES:
                return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            return file.readall()
    except OSError as error:
        raise ReadError(f"{error.strerror}. Check the file's name and permissions.") from error


def _make_size_error(max_bytes: int, stage: str) -> ReadError:
    return ReadError(
        f"The file exceeds the limit of {max_bytes / 2**30:g} GiB {stage}. "
        "If it contains spectra, split it into smaller files."
    )


def _decompress_content(content: Buffer) -> Buffer:
    """Decompress ``content`` if it starts with a known magic number."""
    magic = bytes(content[:3])
    if (open_stream := _OPENERS_BY_MAGIC.get(magic)) is None:
        return content
    try:
        if magic == _GZIP_MAGIC and (data := _decompress_small_gzip(content)) is not None:
            return data
        output = BytesIO()
        with open_stream(BytesIO(content)) as stream:
            while output.write(stream.read(_READ_SIZE_BYTES)):
                if output.tell() > MAX_DECOMPRESSED_BYTES:
                    raise _make_size_error(MAX_DECOMPRESSED_BYTES, "after decompression")
    except _DECOMPRESSION_ERRORS as error:
        raise make_corrupt_file_error(error) from error
    return output.getvalue()


def _decompress_small_gzip(content: Buffer) -> bytes | None:
    """Decompress a small, complete, single-member gzip file in one call; otherwise return None.

    For a survey file this is about 15% faster than reading through a stream object.
    """
    max_length = min(_MAX_SINGLE_CALL_BYTES, MAX_DECOMPRESSED_BYTES)
    if len(content) > max_length:
        return None
    decompressor = isal_zlib.decompressobj(_GZIP_WBITS)
    data = decompressor.decompress(content, max_length)
    return data if decompressor.eof and not decompressor.unused_data else None
