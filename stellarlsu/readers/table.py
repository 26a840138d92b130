"""Spectra in FITS, ECSV, VOTable, IPAC and Parquet tables."""

from functools import partial
from typing import Any

import numpy as np

from stellarlsu.core.batch import Batch
from stellarlsu.core.fits import HDU, PlainHeader
from stellarlsu.io.table_formats import detect_table_format
from stellarlsu.numerics import Array
from stellarlsu.plugins.reader import Reader
from stellarlsu.plugins.source import Source
from stellarlsu.readers._columns import Column, list_table_columns
from stellarlsu.readers._errors import make_selection_error
from stellarlsu.readers._metadata import ChainedHeader
from stellarlsu.readers._name_parsing import AXIS_ROLES
from stellarlsu.readers._segments import combine_extensions
from stellarlsu.readers._selection import get_requested_hdu
from stellarlsu.readers._tables import read_table_spectra
from stellarlsu.readers._units import is_spectral_unit
lazy from stellarlsu.io.labels import load_table

# If one table has such a name, the others are its constituent exposures or orders.
_COADD_HDU_NAMES = ("COADD", "COMBINED", "MERGED", "SPECTRUM")


class TableReader(Reader):
    """Reads a table with one row per pixel or per spectrum."""

    priority = -15
    follows_choices = True

    def identify(self, source: Source) -> bool:
        if source.fits:
            return bool(_find_spectrum_tables(source))
        return detect_table_format(bytes(source.data[:4096])) is not None

    def read(self, source: Source) -> Batch:
        if not source.fits:
            return _read_astropy_table(source)
        if not (tables := _find_spectrum_tables(source)):
            raise make_selection_error(source, "No table has wavelength and flux columns.")
        batches = [
            read_table_spectra(source, list_table_columns(hdu), ChainedHeader(hdu, source.fits[0]))
            for hdu in tables
        ]
        if (batch := combine_extensions(source, batches)) is None:
            raise make_selection_error(
                source, "Several extensions could be the spectrum.", suggested_hdu=tables[0]
            )
        return batch


def _find_spectrum_tables(source: Source) -> list[HDU]:
    if (requested_hdu := get_requested_hdu(source)) is not None:
        return [requested_hdu] if requested_hdu.columns else []
    tables = {hdu: list_table_columns(hdu) for hdu in source.fits if hdu.columns and hdu.shape[0]}
    roles = {hdu: {column.role for column in columns} for hdu, columns in tables.items()}
    matches = [hdu for hdu in tables if "flux" in roles[hdu] and roles[hdu] & AXIS_ROLES]
    if isinstance(flux_name := source.columns.get("flux"), str):
        matches = [hdu for hdu in tables if flux_name.upper() in hdu.columns] or matches
    if not matches and not any(hdu.is_image for hdu in source.fits):
        # With no other candidate, the roles must come from the values or from ``source.columns``.
        matches = [
            hdu
            for hdu, columns in tables.items()
            if roles[hdu] & AXIS_ROLES or source.columns or _has_axis_candidate(columns)
        ][:1]
    coadds = [hdu for hdu in matches if hdu.name in _COADD_HDU_NAMES]
    return coadds if len(coadds) == 1 else matches


def _has_axis_candidate(columns: list[Column]) -> bool:
    are_unnamed = all(column.is_unnamed for column in columns)
    return are_unnamed or any(is_spectral_unit(column.unit) for column in columns)


def _read_astropy_table(source: Source) -> Batch:
    get_requested_hdu(source)  # Rejects the hdu option, since the file is not FITS.
    table = load_table(source.path)
    columns = [
        Column(
            index,
            name,
            partial(_convert_to_array, column),
            unit=str(column.unit or ""),
            ucd=str((column.info.meta or {}).get("ucd", "")),
        )
        for index, (name, column) in enumerate(table.columns.items())
    ]
    # astropy nests an IPAC table's cards as meta["keywords"][keyword]["value"].
    ipac_cards = {
        keyword: card.get("value")
        for keyword, card in table.meta.get("keywords", {}).items()
        if hasattr(card, "get")
    }
    return read_table_spectra(source, columns, PlainHeader(ipac_cards | table.meta))


def _convert_to_array(column: Any) -> Array:
    """Convert an astropy column to an ndarray, with NaN for masked numeric cells."""
    values = np.asarray(getattr(column, "unmasked", column))
    if values.dtype == object:  # Array-valued cells, or numbers with missing values.
        try:
            values = np.array([np.ma.filled(cell, np.nan) for cell in values.tolist()], float)
        except TypeError, ValueError:
            return values.astype(str)
    mask = np.asarray(getattr(column, "mask", False))
    if mask.any() and mask.shape == values.shape and values.dtype.kind in "biuf":
        return np.where(mask, np.nan, values)
    return values
