"""PypeIt extracted spectra and coadds."""

from stellarlsu.core.batch import Batch
from stellarlsu.core.fits import HDU
from stellarlsu.plugins.reader import Reader
from stellarlsu.plugins.source import Source
from stellarlsu.readers._columns import Column, list_table_columns
from stellarlsu.readers._errors import make_selection_error
from stellarlsu.readers._metadata import ChainedHeader
from stellarlsu.readers._segments import drop_field_center, group_by_star, stack_batches
from stellarlsu.readers._selection import get_requested_hdu
from stellarlsu.readers._surveys import SURVEY_FLUX_UNIT
from stellarlsu.readers._tables import read_table_spectra

# In order of precedence: optimal before boxcar extraction, and calibrated flux before counts.
# FLUX is the name in a coadd.
_FLUX_COLUMNS = ("OPT_FLAM", "OPT_COUNTS", "BOX_FLAM", "BOX_COUNTS", "FLUX")
_FRAME_BY_VEL_TYPE = {
    "heliocentric": "heliocentric",
    "barycentric": "barycentric",
    "observed": "topocentric",
}


class PypeItReader(Reader):
    """Reads ``spec1d`` files, with one star per object, and one-dimensional coadds."""

    priority = -4
    follows_choices = True

    def identify(self, source: Source) -> bool:
        return bool(source.fits and _find_pypeit_tables(source))

    def read(self, source: Source) -> Batch:
        if not (tables := _find_pypeit_tables(source)):
            raise make_selection_error(source, "The file has no PypeIt spec1d or coadd table.")
        batches = [_read_spectrum(source, hdu) for hdu in tables]
        source.origins |= {"medium": "PypeIt's convention", "pieces": "the extensions' names"}
        # Echelle extensions are named OBJ0001-DET01-ORDER0042 or OBJ0001-MSC01-ORDER0042.
        star_keys = [hdu.name.split("-")[0] if "-ORDER" in hdu.name else None for hdu in tables]
        batch, _ = group_by_star(stack_batches(batches), star_keys)
        return drop_field_center(batch)


def _find_pypeit_tables(source: Source) -> list[HDU]:
    requested_hdu, primary = get_requested_hdu(source), source.fits[0]
    return [
        hdu
        for hdu in ([requested_hdu] if requested_hdu else source.fits)
        if hdu.columns.keys() & {"OPT_WAVE", "BOX_WAVE"}
        or ({"WAVE", "FLUX"} <= hdu.columns.keys() and _is_coadd(hdu, primary))
    ]


def _is_coadd(hdu: HDU, primary: HDU) -> bool:
    pypeit_cards = map(ChainedHeader(hdu, primary).get, ("PYP_SPEC", "VERSPYP", "DMODCLS"))
    return "WAVE_GRID_MID" in hdu.columns or any(pypeit_cards)


def _get_default_columns(source: Source, columns: list[Column]) -> dict[str, Column]:
    """Map roles to the flux column and to the wavelength and mask of the same extraction."""
    columns_by_name = {column.name.upper(): column for column in columns}
    flux_key = source.columns.get("flux")
    candidates = [column.name.upper() for column in columns if column.index == flux_key]
    candidates = candidates or [str(flux_key).upper(), *_FLUX_COLUMNS]
    flux_name = next((name for name in candidates if name in columns_by_name), "")
    prefix = flux_name[:4] if flux_name.startswith(("OPT_", "BOX_")) else ""
    names = {"flux": flux_name, "wavelength": f"{prefix}WAVE", "good": f"{prefix}MASK"}
    return {role: columns_by_name[name] for role, name in names.items() if name in columns_by_name}


def _read_spectrum(source: Source, hdu: HDU) -> Batch:
    columns, primary = list_table_columns(hdu), source.fits[0]
    for column in columns:
        is_calibrated = "FLAM" in column.name or hdu.get("FLUXED") is True
        if column.role == "wavelength":
            column.unit = column.unit or "Angstrom"
        elif is_calibrated and column.role in ("flux", "error"):
            column.unit = column.unit or SURVEY_FLUX_UNIT
    defaults = _get_default_columns(source, columns)
    batch = read_table_spectra(source, columns, ChainedHeader(hdu, primary), defaults)
    if frame := _FRAME_BY_VEL_TYPE.get(hdu.get_text("VEL_TYPE")):
        batch, source.origins["frame"] = batch.with_info(rv_frame=[frame]), "the card VEL_TYPE"
    if object_name := hdu.get_text("MASKDEF_OBJNAME") or primary.get_text("TARGET"):
        batch = batch.with_info(object=[object_name])
    return batch.replace(medium="vacuum")
