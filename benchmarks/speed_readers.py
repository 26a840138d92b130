"""Each reader beside the usual way to get the same arrays, in seconds for one file.

The files are synthetic, with the sizes and header lengths of real ones. If STELLARLSU_DATA names
the directory of real spectra, the surveys' own files are used where it has them.
"""

import os
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from astropy.io import fits
from astropy.table import Table, join
from isal import igzip
from specutils import Spectrum, SpectrumList
from timing import Comparison, measure_seconds

from stellarlsu.io.labels import Labels
from stellarlsu.io.reading import read_batch

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import survey_files as files


def read_lamost_with_astropy(path):
    with fits.open(path) as hdus:
        data = hdus[1].data[0] if len(hdus) > 1 else hdus[0].data
        return hdus[0].header["Z"], [np.array(data[index]) for index in range(4)]


def make_specutils_peer(format, container_type=Spectrum):
    return f"specutils, format={format!r}", partial(container_type.read, format=format)


def write_spectrum_files(directory):
    """Yield a name, a file, the pattern of a real one, and the peer's name and function."""
    rng = np.random.default_rng(0)
    wavelength, stack = files.make_log_wavelength(), rng.normal(100, 5, (100, 3900)).astype("f4")
    flux, ivar = stack[0], stack[1] / 2500
    cards = {f"KEY{index}": index / 7 for index in range(110)}
    for layout, real_pattern in ("table", "../lamost_files/*"), ("image", "*_dr7.fits.gz"):
        path = directory / f"{layout}.fits.gz"
        files.write_lamost(path, wavelength, flux, ivar, layout=layout, **cards)
        yield (
            f"LAMOST {layout}, gzipped",
            path,
            real_pattern,
            "astropy.io.fits",
            read_lamost_with_astropy,
        )
    path = files.write_sdss(directory / "spec.fits", wavelength, flux, ivar)
    yield "SDSS spec", path, "spec-0266-*", "astropy.io.fits", read_sdss_with_astropy
    path = files.write_sp_spec(directory / "spSpec.fit", wavelength, flux, 5)
    yield (
        "SDSS spSpec",
        path,
        "spSpec-*",
        "astropy.io.fits",
        partial(read_images_with_astropy, hdu_count=1),
    )
    path = files.write_sp_plate(directory / "spPlate.fits", wavelength, stack, 0.04)
    fits.setval(path, "BUNIT", value="1E-17 erg/cm^2/s/Ang")
    for key, value in {"CRVAL1": 3.5682, "CD1_1": 1e-4, "CRPIX1": 1, "DC-FLAG": 1}.items():
        fits.setval(path, key, value=value)
    yield "SDSS spPlate, 100 fibers", path, None, *make_specutils_peer("SDSS spPlate")
    grid = 3600 + 0.8 * np.arange(7781)
    arms = [
        (arm, stack[:5, : len(arm)], 1, 0) for arm in (grid[:2751], grid[2700:5026], grid[4900:])
    ]
    path = files.write_desi(directory / "coadd.fits", arms, np.arange(5))
    peer = make_specutils_peer("DESI coadd", SpectrumList)
    if not find_real_file("coadd-*"):
        peer = "astropy.io.fits", read_images_with_astropy
    yield "DESI coadd, 5 targets", path, "coadd-*", *peer
    cards = {"CRVAL1": 4e3, "CDELT1": 1.0, "CRPIX1": 1, "CUNIT1": "Angstrom", "BUNIT": "ct"}
    fits.writeto(directory / "image.fits", flux, fits.Header(cards))
    yield "FITS image", directory / "image.fits", None, *make_specutils_peer("wcs1d-fits")
    table = Table(
        {"wavelength": wavelength, "flux": flux}, units={"wavelength": "AA", "flux": "ct"}
    )
    for name in "table.fits", "a.ecsv", "a.csv":
        table.write(directory / name)
    yield "FITS table", directory / "table.fits", None, *make_specutils_peer("tabular-fits")
    yield "ECSV", directory / "a.ecsv", None, *make_specutils_peer("ECSV")
    table.write(directory / "a.dat", format="ascii.basic")
    yield "CSV", directory / "a.csv", None, "astropy Table.read", Table.read
    yield (
        "Text",
        directory / "a.dat",
        None,
        "astropy Table.read",
        partial(Table.read, format="ascii"),
    )
    cards |= {"CDELT1": 0.01}
    echelle = rng.normal(100, 5, 300_000).astype("f4")
    for card_count, real_pattern in (0, None), (3000, "../telescopes/harps_38vir.fits"):
        header = fits.Header(
            cards | {f"HIERARCH ESO KEY{index}": index / 7 for index in range(card_count)}
        )
        fits.writeto(path := directory / f"s1d-{card_count}.fits", echelle, header)
        name = f"Echelle, 300,000 pixels, {'long' if card_count else 'short'} header"
        yield name, path, real_pattern, "astropy.io.fits", read_echelle_with_astropy
    wavelength = 4000 + 0.01 * np.arange(len(echelle))
    vector_table = Table(
        {"WAVE": [wavelength], "FLUX": [echelle], "ERR": [echelle / 20]}, units={"WAVE": "AA"}
    )
    vector_table.write(path := directory / "phase3.fits")
    yield (
        "Echelle, 300,000 pixels, ESO table",
        path,
        None,
        "astropy.io.fits",
        read_vector_table_with_astropy,
    )


def read_echelle_with_astropy(path):
    with fits.open(path) as hdus:
        header, flux = hdus[0].header, hdus[0].data.astype("f4")
        pixels = np.arange(1, len(flux) + 1) - header["CRPIX1"]
        return header["CRVAL1"] + header["CDELT1"] * pixels, flux


def read_vector_table_with_astropy(path):
    with fits.open(path) as hdus:
        columns = (hdus[1].data[name][0] for name in ("WAVE", "FLUX", "ERR"))
        return [column.astype(column.dtype.newbyteorder("=")) for column in columns]


def read_sdss_with_astropy(path):
    with fits.open(path) as hdus:
        columns = [np.array(hdus[1].data[name]) for name in ("flux", "loglam", "ivar", "and_mask")]
        return hdus[2].data["Z"][0], columns


def read_images_with_astropy(path, hdu_count=None):
    with fits.open(path) as hdus:
        return [np.array(hdu.data) for hdu in hdus[:hdu_count] if hdu.is_image]


def find_real_file(pattern):
    directory = os.environ.get("STELLARLSU_DATA")
    return (
        min(Path(directory, "formats").glob(pattern), default=None)
        if directory and pattern
        else None
    )


def compare_label_join(directory, row_count):
    rng = np.random.default_rng(0)
    table = Table({"obsid": rng.permutation(row_count) + 10**8, "class": ["STAR"] * row_count})
    for name, minimum in {
        "teff": 5e3,
        "logg": 3,
        "feh": -1,
        **{f"x{index}": 0 for index in range(25)},
    }.items():
        table[name] = (minimum + rng.random(row_count)).round(4)
    table.write(path := directory / "labels.csv", delimiter="|")
    ids = table["obsid"][::2]
    identifiers = {"id": list(map(str, ids))}
    return Comparison(
        f"Labels, {row_count:,} rows read and joined",
        measure_seconds(lambda: Labels.load(path).match(identifiers)),
        "astropy Table.read and join",
        measure_seconds(lambda: join(Table([ids]), Table.read(path, delimiter="|"))),
    )


def compare_readers(options):
    with tempfile.TemporaryDirectory() as directory:
        for name, synthetic_path, pattern, peer_name, peer in write_spectrum_files(Path(directory)):
            path = find_real_file(pattern) or synthetic_path
            seconds = measure_seconds(read_batch, path)
            # An echelle file is one array, and reading it is a copy for any program.
            min_speedup = 1 / 1.5 if name.startswith("Echelle") else 2
            yield Comparison(
                name, seconds, peer_name, measure_seconds(peer, str(path)), min_speedup
            )
            if name.startswith("LAMOST table"):
                gunzip_seconds = measure_seconds(
                    lambda path: igzip.decompress(path.read_bytes()), path
                )
                yield Comparison(
                    f"{name}, against its lower bound",
                    seconds,
                    "decompression alone",
                    gunzip_seconds,
                    None,
                )
        yield compare_label_join(Path(directory), 100 if options.quick else 100_000)
