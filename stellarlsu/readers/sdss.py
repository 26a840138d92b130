"""SDSS and BOSS spectra: ``spec``, ``spSpec`` and ``spPlate`` files."""

from functools import partial
from typing import Any

import numpy as np

from stellarlsu.core.batch import Batch
from stellarlsu.core.fits import HDU, Fits
from stellarlsu.core.identifiers import format_sdss_id
from stellarlsu.numerics import Array
from stellarlsu.plugins.reader import Reader
from stellarlsu.plugins.source import Source
from stellarlsu.readers._fast_fits import open_survey_fits
from stellarlsu.readers._surveys import (
    BRIGHT_SKY_BIT,
    SURVEY_FLUX_UNIT,
    build_info,
    convert_pipeline_redshift,
    has_any_bit,
    make_header_grid,
    make_log_grid,
    open_redshift_file,
)

_LOG_STEP = 1e-4
# The only ZWARNING bit that leaves the redshift valid; bright stars often set it.
_MANY_OUTLIERS_BIT = 1 << 4
# Values of spSpec's Z_STATUS: not measured, failed, and inconsistent.
_FAILED_Z_STATUSES = (0, 1, 2)
# The header's RA and DEC are the plate center, so they are not listed.
_COORDINATE_KEYWORDS = ("PLUG_RA", "PLUG_DEC"), ("FIBER_RA", "FIBER_DEC"), ("RACAT", "DECCAT")
_ORIGINS = {
    **dict.fromkeys(
        ("wavelength", "unit", "flux", "errors", "medium", "frame"), "SDSS's data model"
    ),
    "mask": "the BRIGHTSKY bit, or zero inverse variance",
    "velocity": "the pipeline's Z",
    "resolving power": "SDSS's nominal value",
    "position": "the fiber's position",
    "date": "the card MJD",
}

_create_batch = partial(
    Batch.create, resolving_power=2000, medium="vacuum", flux_unit=SURVEY_FLUX_UNIT
)


class SDSSReader(Reader):
    """Reads SDSS and BOSS ``spec`` files (lite and full), ``spSpec`` and ``spPlate`` files."""

    priority = 20

    def identify(self, source: Source) -> bool:
        if not (fits := open_survey_fits(source)):
            return False
        if (primary := fits[0]).is_image:
            has_keywords = primary.get_number("PLATEID") + primary.get_number("COEFF0") > 0
            return len(primary.shape) == 2 and has_keywords
        table = fits[1] if primary.get("PLATEID") else fits.get(1)
        return table is not None and {"FLUX", "LOGLAM", "IVAR", "AND_MASK"} <= table.columns.keys()

    def read(self, source: Source) -> Batch:
        fits = open_survey_fits(source)
        if not (primary := fits[0]).is_image:
            batch = _read_spec(fits)
        elif primary.get("FIBERID") is not None:
            batch = _read_sp_spec(primary)
        else:
            batch = _read_sp_plate(source)
        source.origins |= _ORIGINS
        # The SDSS-V pipeline (version 6) corrects to the barycenter.
        frame = "barycentric" if primary.get_text("VERS2D").startswith("v6") else "heliocentric"
        info = build_info(len(batch), mjd=primary.get_number("MJD"), rv_frame=frame)
        return batch.replace(info=batch.info | info | source.kept_cards(fits, len(batch)))


def _build_id_info(plate: float, mjd: float, fibers: Any) -> dict[str, list[Any]]:
    """Return the plate-MJD-fiber IDs as batch info, which is empty if a component is missing."""
    if not np.isfinite([plate, mjd, *fibers]).all():
        return {}
    ids = [format_sdss_id(plate, mjd, fiber) for fiber in fibers]
    return {"id": ids, "plate_mjd_fiber": ids}


def _convert_loglam(loglam: Array) -> Array:
    """Return 10 ** loglam in Å, on the exact survey grid if ``loglam`` is its float32 copy."""
    log_start, pixel_count = round(float(loglam[0]), 4), len(loglam)
    end_residual = loglam[-1] - log_start - _LOG_STEP * (pixel_count - 1)
    # Rounding to float32 perturbs the grid by 0.2 km/s.
    if abs(loglam[0] - log_start) + abs(end_residual) < 1e-6:
        return make_log_grid(log_start, _LOG_STEP, pixel_count)
    return 10**loglam


def _read_spec(fits: Fits) -> Batch:
    primary, coadd = fits[0], fits[1]
    # A survey file without HDU 2, which holds the redshift, is truncated.
    summary = fits[2] if primary.get("PLATEID") else fits.get(2)

    def get_summary_value(column_name: str, default: Any) -> Any:
        if summary is None or column_name not in summary.columns or not summary.shape[0]:
            return default
        return summary.column(column_name)[0].tolist()

    wavelength = _convert_loglam(coadd.column("LOGLAM").astype(float))
    info = _build_id_info(
        get_summary_value("PLATE", primary.get_number("PLATEID")),
        get_summary_value("MJD", primary.get_number("MJD")),
        [get_summary_value("FIBERID", primary.get_number("FIBERID"))],
    )
    star_id = (
        get_summary_value("CATALOGID", None)
        or primary.get("CATALOGID")
        or get_summary_value("BESTOBJID", None)
        or get_summary_value("OBJID", "")
    )
    for key, value in ("specobjid", get_summary_value("SPECOBJID", "")), ("star", star_id):
        if str(value).isdigit() and int(value):
            info[key] = [str(value)]
    for keywords in _COORDINATE_KEYWORDS:
        ra, dec = (get_summary_value(keyword, primary.get_number(keyword)) for keyword in keywords)
        if coordinates := build_info(ra=ra, dec=dec):
            info |= coordinates
            break
    is_reliable = not get_summary_value("ZWARNING", 0) & ~_MANY_OUTLIERS_BIT
    redshift, redshift_error = (get_summary_value(name, np.nan) for name in ("Z", "Z_ERR"))
    return _create_batch(
        wavelength,
        coadd.column("FLUX"),
        ivar=coadd.column("IVAR"),
        mask=has_any_bit(coadd.column("AND_MASK"), BRIGHT_SKY_BIT),
        velocity=convert_pipeline_redshift(redshift, redshift_error, is_reliable),
        info=info,
    )


def _read_sp_spec(hdu: HDU) -> Batch:
    flux, _, sigma, flags = hdu.image()[:4]
    info = _build_id_info(
        hdu.get_number("PLATEID"), hdu.get_number("MJD"), [hdu.get_number("FIBERID")]
    )
    is_reliable = hdu.get("Z_STATUS") not in _FAILED_Z_STATUSES
    return _create_batch(
        make_header_grid(hdu, len(flux)),
        flux,
        sigma=sigma,
        mask=has_any_bit(flags, BRIGHT_SKY_BIT),
        velocity=convert_pipeline_redshift(
            hdu.get_number("Z"), hdu.get_number("Z_ERR"), is_reliable
        ),
        info=info | build_info(ra=hdu.get_number("RAOBJ"), dec=hdu.get_number("DECOBJ")),
    )


def _read_sp_plate(source: Source) -> Batch:
    fits = open_survey_fits(source)
    primary, (ivar_hdu, mask_hdu, plug_map) = fits[0], map(fits.get, (1, 2, 5))
    flux = primary.image()
    mask = has_any_bit(mask_hdu.image(), BRIGHT_SKY_BIT) if mask_hdu else np.zeros(flux.shape, bool)
    fibers = np.arange(1, len(flux) + 1)
    if plug_map and {"FIBERID", "OBJTYPE"} <= plug_map.columns.keys():
        mapped_fibers = plug_map.column("FIBERID")
        fibers = np.where(mapped_fibers > 0, mapped_fibers, fibers)
        mask[(plug_map.column("OBJTYPE") == "SKY") | (mapped_fibers <= 0)] = True
    coordinates = {}
    if plug_map and {"RA", "DEC"} <= plug_map.columns.keys():
        coordinates = {key: plug_map.column(key.upper()).tolist() for key in ("ra", "dec")}
    plate, mjd = int(primary.get_number("PLATEID")), int(primary.get_number("MJD", 0))
    velocity_by_fiber = _read_plate_velocities(source, plate, mjd)
    return _create_batch(
        make_header_grid(primary, flux.shape[1]),
        flux,
        ivar=ivar_hdu.image() if ivar_hdu else None,
        mask=mask,
        velocity=[velocity_by_fiber.get(fiber, np.nan) for fiber in fibers.tolist()],
        info=_build_id_info(plate, mjd, fibers) | coordinates,
    )


def _read_plate_velocities(source: Source, plate: int, mjd: int) -> dict[int, float]:
    """Return the velocities in km/s by fiber, from the plate's ``spZbest`` file if it exists."""
    pattern = f"spZbest-{plate:04d}-{mjd}.fits*"
    if (redshift_source := open_redshift_file(source, pattern, f"*/{pattern}")) is None:
        return {}
    table = open_survey_fits(redshift_source)[1]
    warning_flags = table.column("ZWARNING") if "ZWARNING" in table.columns else np.zeros(1)
    is_reliable = ~has_any_bit(warning_flags, ~_MANY_OUTLIERS_BIT)
    velocities = convert_pipeline_redshift(table.column("Z"), table.column("Z_ERR"), is_reliable)
    return dict(zip(table.column("FIBERID").tolist(), velocities, strict=True))
