"""APOGEE combined spectra and visits, and SDSS-V Milky Way Mapper files."""

import numpy as np

from stellarlsu.core.batch import Batch
from stellarlsu.core.fits import HDU
from stellarlsu.errors import ReadError
from stellarlsu.numerics import Array
from stellarlsu.plugins.reader import Reader
from stellarlsu.plugins.source import Source
from stellarlsu.readers._metadata import add_header_metadata
from stellarlsu.readers._segments import mark_as_single_star, stack_batches
from stellarlsu.readers._surveys import BRIGHT_SKY_BIT, SURVEY_FLUX_UNIT, has_any_bit, make_log_grid

# APOGEE_PIXMASK bits 0 to 7 (bad pixel or calibration), 12 (sky line) and 14 (insufficient PSF
# coverage). The other bits, such as persistence, leave the pixel usable.
_INVALID_PIXEL_BITS = 0xFF | 1 << 12 | 1 << 14
_APOGEE_RESOLVING_POWER, _BOSS_RESOLVING_POWER = 22500, 2000
# The log10 wavelength step of every combined spectrum.
_COMBINED_LOG_STEP = 6e-6
_ORIGINS = dict.fromkeys(
    (
        *("wavelength", "unit", "flux", "errors", "mask", "medium"),
        *("resolving power", "pieces", "velocity", "frame"),
    ),
    "the survey's data model",
)


class APOGEEReader(Reader):
    """Reads ``apStar``, ``aspcapStar`` and ``apVisit`` files, each as one star."""

    priority = -2

    def identify(self, source: Source) -> bool:
        flux_hdu, error_hdu = source.fits.get(1), source.fits.get(2)
        if not (flux_hdu and error_hdu and flux_hdu.is_image and error_hdu.shape == flux_hdu.shape):
            return False
        log_start, log_step = flux_hdu.get_number("CRVAL1"), flux_hdu.get_number("CDELT1")
        if abs(log_step - _COMBINED_LOG_STEP) < 1e-12 and 4 < log_start < 4.3:
            return True
        primary = source.fits[0]
        provenance = f"{primary.get('HISTORY')} {primary.get('SURVEY')} {primary.get('INSTRUME')}"
        is_apogee = "APOGEE" in provenance.upper() or any(map(primary.get, ("APRED", "NVISITS")))
        return is_apogee and (log_start < 5 or _is_visit_file(source))

    def read(self, source: Source) -> Batch:
        fits, is_visit = source.fits, _is_visit_file(source)
        flux, sigma = (np.atleast_2d(fits[index].image()) for index in (1, 2))
        # HDU 3 is an integer mask, except in aspcapStar, where it is the floating-point best fit.
        mask_hdu = fits.get(3)
        if mask_hdu and mask_hdu.shape == fits[1].shape and mask_hdu.get_number("BITPIX") > 0:
            mask = has_any_bit(np.atleast_2d(mask_hdu.image()), _INVALID_PIXEL_BITS)
        else:
            mask = np.zeros(flux.shape, bool)
        # In apStar, row 0 is the combination of the visits in the later rows.
        rows = slice(None) if is_visit else slice(1)
        batch = Batch.create(
            fits[4].image() if is_visit else _make_wcs_grid(fits[1], "1", flux.shape[1]),
            flux[rows],
            sigma=sigma[rows],
            mask=mask[rows],
            resolving_power=_APOGEE_RESOLVING_POWER,
            flux_unit=SURVEY_FLUX_UNIT if "erg" in fits[1].get_text("BUNIT") else "",
        )
        return _add_survey_metadata(
            source, batch, fits[0].get_text("OBJID"), is_at_rest=not is_visit
        )


class MWMReader(Reader):
    """Reads ``mwmStar`` and ``mwmVisit`` files, with one segment per spectrograph and visit."""

    priority = -3

    def identify(self, source: Source) -> bool:
        tables = [hdu for hdu in source.fits if {"FLUX", "IVAR"} <= hdu.columns.keys()]
        has_mwm_name = any(hdu.name.startswith(("BOSS/", "APOGEE/")) for hdu in tables)
        return bool(tables) and (has_mwm_name or source.fits[0].get("V_ASTRA") is not None)

    def read(self, source: Source) -> Batch:
        tables = [hdu for hdu in source.fits if "FLUX" in hdu.columns and hdu.shape[0]]
        if not tables:
            raise ReadError("The file contains no spectrum: every FLUX table is empty.")
        primary = source.fits[0]
        star_id = primary.get_text("SDSS_ID") or primary.get_text("CATALOGID")
        batch = stack_batches([_read_mwm_table(hdu) for hdu in tables])
        return _add_survey_metadata(source, batch, star_id, is_at_rest=True)


def _is_visit_file(source: Source) -> bool:
    """Return whether HDU 4 is a wavelength image, as in ``apVisit``."""
    hdu = source.fits.get(4)
    return bool(hdu and hdu.is_image and hdu.get_text("BUNIT").lower().startswith("wave"))


def _make_wcs_grid(hdu: HDU, suffix: str, pixel_count: int) -> Array:
    """Return the logarithmic grid of the keywords CRVAL, CDELT and CRPIX with ``suffix``."""
    log_step = hdu.get_number(f"CDELT{suffix}")
    log_start = hdu.get_number(f"CRVAL{suffix}") + log_step * (
        1 - hdu.get_number(f"CRPIX{suffix}", 1)
    )
    return make_log_grid(log_start, log_step, pixel_count)


def _read_mwm_table(hdu: HDU) -> Batch:
    flux, ivar = (np.atleast_2d(hdu.column(name)) for name in ("FLUX", "IVAR"))
    if "WAVELENGTH" in hdu.columns:
        wavelength = np.atleast_2d(hdu.column("WAVELENGTH"))[0]
    else:
        wavelength = _make_wcs_grid(hdu, "", flux.shape[1])
    is_apogee = wavelength[0] > 15000
    mask = np.zeros(flux.shape, bool)
    if "PIXEL_FLAGS" in hdu.columns:
        bitmask = _INVALID_PIXEL_BITS if is_apogee else BRIGHT_SKY_BIT
        mask |= has_any_bit(hdu.column("PIXEL_FLAGS"), bitmask)
    # The pipeline excludes a visit from its stack if it could not shift it to the rest frame.
    if "IN_STACK" in hdu.columns and (is_stacked := hdu.column("IN_STACK").astype(bool)).any():
        mask[~is_stacked] = True
    return Batch.create(
        wavelength,
        flux,
        ivar=ivar,
        mask=mask,
        resolving_power=_APOGEE_RESOLVING_POWER if is_apogee else _BOSS_RESOLVING_POWER,
        flux_unit=SURVEY_FLUX_UNIT,
    )


def _add_survey_metadata(source: Source, batch: Batch, star_id: str, *, is_at_rest: bool) -> Batch:
    """Mark ``batch`` as one star, with header metadata except where the data model defines it."""
    row_count, resolving_power = len(batch), batch.resolving_power
    frame = "source" if is_at_rest else "topocentric"
    batch = mark_as_single_star(batch).with_info(rv_frame=[frame] * row_count)
    if star_id:
        batch = batch.with_info(star=[star_id] * row_count)
    batch = add_header_metadata(source, batch, source.fits[0])
    source.origins |= _ORIGINS
    velocity = np.full(row_count, 0.0 if is_at_rest else np.nan)
    return batch.replace(medium="vacuum", velocity=velocity, resolving_power=resolving_power)
