"""Selecting the reader for a file, and adding default metadata to its batch."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any, TypedDict, Unpack

import numpy as np
lazy from specutils import Spectrum, SpectrumList

from stellarlsu.core.batch import Batch
from stellarlsu.core.identifiers import strip_extensions
from stellarlsu.core.metadata import format_card_key
from stellarlsu.errors import MissingExtraError, PluginError, ReadError, StellarLSUError
from stellarlsu.plugins import registry
from stellarlsu.plugins.reader import Reader
from stellarlsu.plugins.source import Source
lazy from stellarlsu.core.spectrum import to_spectra

_MAX_CAUSE_LENGTH = 200


class ReaderKeywords(TypedDict, total=False):
    """The keywords of `read`."""

    wavelength_unit: Any
    format: str | None
    hdu: int | str | None
    columns: Mapping[str, int | str | None] | None
    keep: Iterable[str]


def read(
    path: str | os.PathLike[str],
    *,
    wavelength_unit: Any = None,
    format: str | None = None,
    hdu: int | str | None = None,
    columns: Mapping[str, int | str | None] | None = None,
    keep: Iterable[str] = (),
) -> Spectrum | SpectrumList:
    r"""Read a file's spectrum, with its redshift, uncertainty and mask.

    Parameters
    ----------
    path : path-like
        A FITS, text or table file, compressed or not.
    wavelength_unit : str or `~astropy.units.Unit`, optional
        The unit of the wavelengths, if the file does not state it and their values allow several.
    format : str, optional
        The name of a reader plugin. By default the file's content decides.
    hdu : int or str, optional
        The number, from 0, or the name of the FITS extension that holds the spectrum.
    columns : dict, optional
        The column for any of "wavelength", "flux", "error", "variance", "ivar", "mask" (not zero
        where bad), "good" (zero where bad) and "order": its name, its number from 0, or None for
        no column. In a file of images, these choose rows or extensions.
    keep : list of str, optional
        Header cards to put in ``meta``, as "card:NAME".

    Returns
    -------
    `~specutils.Spectrum` or `~specutils.SpectrumList`
        In Å, with "id", "file" and "medium" in ``meta``, and "ra", "dec", "mjd" and "rv_frame"
        where the file has them. A file of many stars gives a stack, or a list if their
        wavelengths differ. One star's orders, arms or visits give a list in which "piece" counts
        them, and which a model takes as one star.

    Raises
    ------
    ReadError
        If the file is missing, damaged, too large, ambiguous or not a spectrum.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = pathlib.Path(directory, "vega.csv")
    ...     _ = path.write_text("wavelength (nm),flux\n500.0,1.1\n500.1,0.9\n500.2,1.0\n")
    ...     spectrum = read(path)
    >>> spectrum.meta["id"], spectrum.spectral_axis.value
    ('vega', array([5000., 5001., 5002.]))
    """
    keywords = ReaderKeywords(
        wavelength_unit=wavelength_unit, format=format, hdu=hdu, columns=columns, keep=keep
    )
    return to_spectra(read_batch(Path(path).expanduser(), **keywords))


def read_batch(path: str | os.PathLike[str], **keywords: Unpack[ReaderKeywords]) -> Batch:
    """Read all of a file's spectra as arrays, with the options of `read`.

    Every error in the file raises `ReadError`. An `OSError` is chained as its cause.
    """
    return read_with_origins(path, **keywords)[0]


def read_with_origins(
    path: str | os.PathLike[str], *, format: str | None = None, **keywords: Any
) -> tuple[Batch, dict[str, str]]:
    """Return `read_batch`'s batch, and the source's ``origins`` with the "reader" added."""
    reader = None if format is None else _get_reader(format)
    try:
        source = Source(path, **keywords)
        # Overflows and NaNs are masked or rejected later.
        with np.errstate(all="ignore"):
            name, batch = (
                (format, _read_with_reader(reader, source)) if reader else _detect_and_read(source)
            )
        batch = _add_default_info(batch, source, os.fspath(path))
    except (ReadError, MissingExtraError) as error:
        raise ReadError(f"Cannot read {path}. {error}") from error
    except MemoryError:
        raise
    except Exception as error:
        # A damaged file can break a reader, or a library under it, in any way.
        advice = "Check that it is a complete spectrum file in a supported format."
        generic_message = f"{type(error).__name__}: {str(error)[:_MAX_CAUSE_LENGTH]}. {advice}"
        cause = error if isinstance(error, StellarLSUError) else generic_message
        raise ReadError(f"Cannot read {path}. {cause}") from error
    return batch, source.origins | {"reader": str(name)}


def _add_default_info(batch: Batch, source: Source, file: str) -> Batch:
    """Add the "id", "file", "row" and kept cards that a reader omitted."""
    info = {"id": batch.info.get("id"), **batch.info, "file": [file] * len(batch)}
    star_indices = [0] if len(batch) == 1 else _compute_star_indices(batch)
    if star_indices[-1]:
        info["row"] = star_indices
    if (ids := info["id"]) is not None:
        info["id"] = list(map(str, ids))
    else:
        info["id"] = [
            strip_extensions(file) + (f"[{index}]" if star_indices[-1] else "")
            for index in star_indices
        ]
    if any(format_card_key(name) not in info for name in source.keep):
        info = source.kept_cards(source.fits, len(batch)) | info
    return batch.replace(info=info)


def _compute_star_indices(batch: Batch) -> list[int]:
    return (np.searchsorted(batch.star_starts(), np.arange(len(batch)), "right") - 1).tolist()


def _supports_options(reader: Reader, source: Source) -> bool:
    return (source.hdu is None and not source.columns) or getattr(reader, "follows_choices", False)


def _read_with_reader(reader: Reader, source: Source) -> Batch:
    if not _supports_options(reader, source):
        raise ReadError("The requested format has a fixed layout. Omit format, or hdu and columns.")
    return _validate_batch(reader.read(source))


def _detect_and_read(source: Source) -> tuple[str, Batch]:
    survey_readers, general_readers = _load_built_in_readers()
    for name, reader in survey_readers:
        if _supports_options(reader, source) and reader.identify(source):
            return name, reader.read(source)
    failure = None
    for name, reader in _iter_plugin_readers():
        try:
            is_identified = _supports_options(reader, source) and reader.identify(source)
        except Exception as error:
            _log_warning_once(
                f"The reader {name} fails with {type(error).__name__}. Repair or remove it."
            )
            continue
        if is_identified:
            try:
                batch = _validate_batch(reader.read(source))
            except Exception as error:
                if isinstance(error, MemoryError) or getattr(error, "errno", None):
                    raise
                failure = ReadError(f"The reader {name} failed: {error}")
                _log_warning_once(
                    f"The reader {name} failed on a file, so the built-in ones were tried."
                )
                continue
            if any(other.identify(source) for _, other in general_readers[:-1]):
                _log_warning_once(
                    f"The reader {name} is taking files that a built-in reader also knows."
                )
            return name, batch
    try:
        name, reader = next(
            (name, reader)
            for name, reader in general_readers
            if _supports_options(reader, source) and reader.identify(source)
        )
        return name, reader.read(source)
    except ReadError as error:
        raise failure or error from error.__cause__


def _validate_batch(batch: Any) -> Batch:
    if not isinstance(batch, Batch) or any(len(v) != len(batch) for v in batch.info.values()):
        raise PluginError("A reader must return a Batch, with info for each spectrum. Repair it.")
    return batch


@cache
def _get_reader(format: str) -> Reader:
    return registry.create("readers", format)


@cache
def _load_built_in_readers() -> tuple[list[tuple[str, Reader]], list[tuple[str, Reader]]]:
    """Return the survey readers, which precede other packages', and the general readers."""
    entries = [e for e in registry.available("readers") if e.package == registry.BUILT_IN]
    readers = sorted(((e.name, e.load()()) for e in entries), key=lambda pair: -pair[1].priority)
    survey_readers = [(name, reader) for name, reader in readers if reader.priority > 0]
    return survey_readers, readers[len(survey_readers) :]


def _iter_plugin_readers() -> Iterator[tuple[str, Reader]]:
    entries = [e for e in registry.available("readers") if e.package != registry.BUILT_IN]
    for _, name, reader in sorted(filter(None, map(_load_plugin_reader, entries))):
        yield name, reader


@cache
def _load_plugin_reader(entry: registry.PluginEntry) -> tuple[float, str, Reader] | None:
    try:
        reader = entry.load()()
        return -float(getattr(reader, "priority", 0)), entry.qualified_name, reader
    except Exception as error:
        _log_warning_once(f"The reader {entry.qualified_name} is left out. {error}")
        return None


@cache
def _log_warning_once(message: str) -> None:
    # Logged, because a warning filter could raise an error and so fail a valid file.
    logging.getLogger("stellarlsu").warning(message)
