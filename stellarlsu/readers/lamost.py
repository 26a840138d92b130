"""LAMOST spectra of every data release."""

from typing import Any, NamedTuple

import numpy as np

from stellarlsu.core.batch import Batch
from stellarlsu.core.fits import HDU, Fits
from stellarlsu.core.identifiers import strip_extensions
from stellarlsu.errors import ReadError
from stellarlsu.numerics import Array
from stellarlsu.plugins.reader import Reader
from stellarlsu.plugins.source import Source
from stellarlsu.readers._fast_fits import open_survey_fits
from stellarlsu.readers._segments import mark_as_single_star, stack_batches
from stellarlsu.readers._surveys import (
    Arm,
    build_info,
    convert_pipeline_redshift,
    make_header_grid,
    merge_arms,
)

_LOW_RESOLVING_POWER, _MEDIUM_RESOLVING_POWER = 1800, 7500
_LOW_RESOLUTION_HDU_NAMES = ("", "COADD")
_MEDIUM_RESOLUTION_HDU_PREFIXES = ("COADD_B", "COADD_R", "B-", "R-")
# In Å. The maximum difference between the header's grid and its float32 copy in the table.
_GRID_TOLERANCE = 0.01
_ORIGINS = {
    **dict.fromkeys(("wavelength", "unit", "flux", "errors", "pieces"), "LAMOST's data model"),
    "mask": "ANDMASK or PIXMASK, or zero inverse variance",
    "medium": "the card VACUUM",
    "velocity": "the card Z",
    "frame": "the card HELIO",
    "resolving power": "LAMOST's nominal value",
    "position": "the cards RA and DEC",
    "date": "the card MJD",
}


class _Segment(NamedTuple):
    """The arrays of one coadd or exposure. ``mask`` is nonzero for invalid pixels."""

    wavelength: Array
    flux: Array
    ivar: Array
    mask: Array


class LAMOSTReader(Reader):
    """Reads LAMOST's image layout (to DR7), its table layout, and medium-resolution files."""

    priority = 30

    def identify(self, source: Source) -> bool:
        if not (fits := open_survey_fits(source)):
            return False
        if (primary := fits[0]).get_text("TELESCOP").upper() != "LAMOST":
            return False
        # Files derived from survey products retain the header, so the layout is checked too.
        if primary.is_image:
            return len(primary.shape) == 2 and primary.shape[0] == 5
        table = fits[1]
        has_survey_name = table.name in _LOW_RESOLUTION_HDU_NAMES or table.name.startswith(
            _MEDIUM_RESOLUTION_HDU_PREFIXES
        )
        return has_survey_name and {"FLUX", "IVAR"} <= table.columns.keys()

    def read(self, source: Source) -> Batch:
        fits = open_survey_fits(source)
        primary, resolving_power = fits[0], _LOW_RESOLVING_POWER
        if primary.is_image:
            # In the oldest files, row 2 is not the wavelength.
            flux, ivar, _, mask, _ = primary.image()
            segments = [_Segment(make_header_grid(primary, len(flux)), flux, ivar, mask)]
        elif (table := fits[1]).name in _LOW_RESOLUTION_HDU_NAMES:
            wavelength, flux, ivar, mask = _read_table(table)
            segments = [_Segment(_restore_grid_precision(wavelength, primary), flux, ivar, mask)]
        else:
            resolving_power, segments = _MEDIUM_RESOLVING_POWER, _read_medium_resolution(fits)
        # HELIO_RV is a correction that is already applied, not the star's velocity.
        velocity = convert_pipeline_redshift(primary.get_number("Z"), primary.get_number("Z_ERR"))
        medium = "vacuum" if primary.get("VACUUM", True) else "air"
        info = _read_info(primary) | source.kept_cards(fits, 1)
        source.origins |= _ORIGINS
        batches = [
            Batch.create(
                segment.wavelength,
                segment.flux,
                ivar=segment.ivar,
                mask=segment.mask,
                velocity=velocity,
                resolving_power=resolving_power,
                medium=medium,
                info=info,
            )
            for segment in segments
        ]
        return batches[0] if len(batches) == 1 else mark_as_single_star(stack_batches(batches))


def _read_info(header: HDU) -> dict[str, list[Any]]:
    obsid, mjd = header.get_text("OBSID"), header.get_number("MJD")
    return build_info(
        id=obsid or strip_extensions(header.get_text("FILENAME")),
        obsid=obsid,
        star=header.get_text("DESIG").removeprefix("LAMOST").strip(),
        ra=header.get_number("RA"),
        dec=header.get_number("DEC"),
        # The oldest files swap MJD with the local LMJD, which is one day later.
        mjd=min(mjd, header.get_number("LMJD", mjd)),
        rv_frame="heliocentric" if header.get("HELIO", True) else "topocentric",
    )


def _read_table(hdu: HDU) -> _Segment:
    column_names = hdu.columns
    if "LOGLAM" in column_names:
        wavelength = 10 ** hdu.column("LOGLAM").astype(float)
    else:
        wavelength = hdu.column("WAVELENGTH")
    flux, ivar = hdu.column("FLUX").ravel(), hdu.column("IVAR").ravel()
    mask_names = [name for name in ("ANDMASK", "PIXMASK") if name in column_names]
    mask = hdu.column(mask_names[0]).ravel() if mask_names else np.zeros(len(flux), bool)
    return _Segment(wavelength.ravel(), flux, ivar, mask)


def _restore_grid_precision(wavelength: Array, header: HDU) -> Array:
    """Return the header's float64 grid if it matches the float32 ``wavelength``, else the input."""
    try:
        grid = make_header_grid(header, len(wavelength))
    except ReadError:
        return wavelength
    for index in 0, len(wavelength) // 2, -1:
        if not abs(grid.item(index) - wavelength.item(index)) < _GRID_TOLERANCE:
            return wavelength
    return grid


def _read_medium_resolution(fits: Fits) -> list[_Segment]:
    """Return the coadded arms merged into one segment or, without coadds, each exposure."""
    arms = []
    for hdu in filter(None, map(fits.get, ("COADD_B", "COADD_R"))):
        wavelength, flux, ivar, mask = _read_table(hdu)
        arms.append(Arm(wavelength.astype(float), flux[None], np.where(mask == 0, ivar, 0)[None]))
    if not arms:
        exposures = (hdu for hdu in fits if hdu.name.startswith(_MEDIUM_RESOLUTION_HDU_PREFIXES))
        return list(map(_read_table, exposures))
    wavelength, flux, ivar = merge_arms(arms)
    return [_Segment(wavelength, flux, ivar, ivar == 0)]
