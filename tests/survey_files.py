"""Writers of small files in the surveys' data models. A path ending in .gz is compressed."""

import numpy as np
from astropy.io import fits
from astropy.table import Table


def make_log_wavelength(size=3900, start=3.5682):
    """Return the wavelength grid of LAMOST and SDSS, with a step of 1e-4 in log10."""
    return 10 ** (start + 1e-4 * np.arange(size))


def _make_header(wavelength=None, **cards):
    if wavelength is not None:
        loglam = np.log10(wavelength)
        log_start, log_step = loglam[0], (loglam[-1] - loglam[0]) / (len(loglam) - 1)
        grid_cards = {"COEFF0": round(log_start, 12), "COEFF1": round(log_step, 15)}
        cards = {**grid_cards, "VACUUM": True, **cards}
    return fits.Header([(key, value) for key, value in cards.items() if value is not None])


def _make_table_hdu(name, **columns):
    return fits.BinTableHDU(Table(columns), name=name)


def _broadcast_pixels(values, template, default, dtype="f4"):
    return np.broadcast_to(default if values is None else values, np.shape(template)).astype(dtype)


def _write_hdus(path, *hdus):
    fits.HDUList(list(hdus)).writeto(path, overwrite=True)
    return path


def write_lamost(
    path, wavelength, flux, ivar=None, redshift=1e-4, obsid=101001, *, mask=None, layout="table",
    **cards,
):  # fmt: skip
    """Write the "table" layout (from DR8) or the "image" layout (logarithmic grids only)."""
    cards = {"OBSID": obsid, "Z": redshift, "Z_ERR": 1e-5, "HELIO_RV": 25.0, **cards}
    header = _make_header(wavelength, TELESCOP="LAMOST", **cards)
    rows = {
        "FLUX": np.float32(flux),
        "IVAR": _broadcast_pixels(ivar, flux, 1),
        "WAVELENGTH": np.float32(wavelength),
        "ANDMASK": _broadcast_pixels(mask, flux, 0),
        "ORMASK": _broadcast_pixels(mask, flux, 0),
    }
    if layout == "image":
        return _write_hdus(path, fits.PrimaryHDU(np.array(list(rows.values())), header))
    coadd = _make_table_hdu("COADD", **{name: row[None] for name, row in rows.items()})
    return _write_hdus(path, fits.PrimaryHDU(header=header), coadd)


def write_lamost_medium(path, arms, obsid=588902003):
    """Write a medium-resolution file from the wavelength and flux of the blue and red arms."""
    tables = [
        _make_table_hdu(
            name,
            FLUX=np.float32(flux),
            IVAR=_broadcast_pixels(1, flux, 1),
            LOGLAM=np.log10(wavelength),
            PIXMASK=0 * flux,
        )
        for name, (wavelength, flux) in zip(("COADD_B", "COADD_R"), arms, strict=True)
    ]
    return _write_hdus(
        path, fits.PrimaryHDU(header=_make_header(TELESCOP="LAMOST", OBSID=obsid)), *tables
    )


def make_specobjid(plate, mjd, fiber, run2d=26):
    return plate << 50 | fiber << 38 | (mjd - 50000) << 24 | run2d << 10


def write_sdss(
    path, wavelength, flux, ivar=None, redshift=1e-4, plate=2942, mjd=54521, fiber=124, *, mask=None
):
    """Write a lite ``spec`` file."""
    header = _make_header(TELESCOP="SDSS 2.5-M", PLATEID=plate, MJD=mjd, FIBERID=fiber)
    coadd = _make_table_hdu(
        "COADD",
        flux=np.float32(flux),
        loglam=np.float32(np.log10(wavelength)),
        ivar=_broadcast_pixels(ivar, flux, 1),
        and_mask=_broadcast_pixels(mask, flux, 0, "i4"),
    )
    summary_values = {"PLATE": plate, "MJD": mjd, "FIBERID": fiber, "Z": redshift, "Z_ERR": 1e-5}
    summary_values |= {
        "SPECOBJID": f"{make_specobjid(plate, mjd, fiber):22d}",
        "ELODIE_TEFF": 5000.0,
    }
    summary = _make_table_hdu(
        "SPECOBJ", **{name: [value] for name, value in summary_values.items()}
    )
    return _write_hdus(path, fits.PrimaryHDU(header=header), coadd, summary)


def write_sp_spec(path, wavelength, flux, sigma, redshift=1e-4, plate=1070, mjd=52591, fiber=72):
    header = _make_header(wavelength, PLATEID=plate, MJD=mjd, FIBERID=fiber, Z=redshift)
    rows = np.float32([flux, flux - 1, _broadcast_pixels(sigma, flux, 1), 0 * flux])
    return _write_hdus(path, fits.PrimaryHDU(rows, header))


def write_sp_plate(path, wavelength, flux, ivar=None, plate=4055, mjd=55359, *, sky=()):
    """Write a plate; ``sky`` lists the rows that are sky fibers."""
    rows = np.arange(len(flux))
    images = [
        _broadcast_pixels(ivar, flux, 1),
        *[_broadcast_pixels(0, flux, 0, "i4")] * 2,
        _broadcast_pixels(1, flux, 1),
    ]
    return _write_hdus(
        path,
        fits.PrimaryHDU(np.float32(flux), _make_header(wavelength, PLATEID=plate, MJD=mjd)),
        *map(fits.ImageHDU, images),
        _make_table_hdu(
            "PLUGMAP", FIBERID=rows + 1, OBJTYPE=np.where(np.isin(rows, sky), "SKY", "STAR")
        ),
    )


def write_desi(path, arms, targetids, *, sky=()):
    """Write a coadd from the wavelength, flux, inverse variance and mask of its three arms."""
    object_types = np.where(np.isin(np.arange(len(targetids)), sky), "SKY", "TGT")
    hdus = [
        fits.PrimaryHDU(),
        _make_table_hdu("FIBERMAP", TARGETID=targetids, OBJTYPE=object_types),
    ]
    for arm, (wavelength, flux, ivar, mask) in zip("BRZ", arms, strict=True):
        hdus += [
            fits.ImageHDU(wavelength, name=f"{arm}_WAVELENGTH"),
            fits.ImageHDU(np.float32(flux), name=f"{arm}_FLUX"),
            fits.ImageHDU(_broadcast_pixels(ivar, flux, 1), name=f"{arm}_IVAR"),
            fits.ImageHDU(_broadcast_pixels(mask, flux, 0, "u4"), name=f"{arm}_MASK"),
        ]
    return _write_hdus(path, *hdus)


def write_redshifts(path, name="", **columns):
    """Write a redrock or spZbest file."""
    return _write_hdus(path, fits.PrimaryHDU(), _make_table_hdu(name, **columns))
