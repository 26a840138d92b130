import csv
import subprocess
import sys

import numpy as np
import pytest
import survey_files as files
from astropy.io import fits
from astropy.table import Table
from numpy.testing import assert_allclose, assert_array_equal

import stellarlsu as lsu
from stellarlsu.core.conventions import compute_doppler_factor
from stellarlsu.errors import ReadError
from stellarlsu.io.reading import read_batch
from stellarlsu.plugins import Source
from stellarlsu.readers._fast_fits import open_survey_fits

WAVELENGTH = files.make_log_wavelength(300, 3.7)
FLUX = np.random.default_rng(0).uniform(1, 2, 300).astype("f4")


def compute_redshifts(batch):
    return compute_doppler_factor(batch.velocity) - 1


@pytest.mark.parametrize("layout", ["table", "image"])
@pytest.mark.parametrize("name", ["a.fits", "a.fits.gz", "a.fits.bz2"])
def test_lamost_arrays_and_metadata_are_read(tmp_path, layout, name):
    ivar, mask = np.full(300, 4.0), np.zeros(300)
    ivar[5], mask[9] = 0, 1
    path = tmp_path / name
    files.write_lamost(
        path,
        WAVELENGTH,
        FLUX,
        ivar,
        -2e-4,
        938601129,
        mask=mask,
        layout=layout,
        DESIG="LAMOST J01+02",
    )
    batch = read_batch(path)
    assert_allclose(batch.wavelength[0], WAVELENGTH, rtol=1e-12)
    assert_array_equal(batch.flux[0], FLUX)
    assert np.flatnonzero(batch.mask).tolist() == [5, 9]
    assert_allclose(compute_redshifts(batch), -2e-4)
    assert (batch.sigma[0, 0], batch.medium, batch.resolving_power[0]) == (0.5, "vacuum", 1800)
    ids = ["938601129"]
    assert batch.info == {
        "id": ids,
        "obsid": ids,
        "star": ["J01+02"],
        "file": [str(path)],
        "rv_frame": ["heliocentric"],
    }


def test_lamost_without_wavelength_row_or_obsid_is_read(tmp_path):
    path = files.write_lamost(
        tmp_path / "spec-1.fits", WAVELENGTH, FLUX, obsid=None, layout="image"
    )
    with fits.open(path, "update") as hdus:
        hdus[0].data[2] = FLUX - 1
    batch = read_batch(path)
    assert_allclose(batch.wavelength[0], WAVELENGTH)
    assert batch.info["id"] == ["spec-1"]


@pytest.mark.parametrize(
    ("redshift", "error"), [(-9999.0, -9999.0), (None, None), (0.0, 0.0), (-999, 1), (1.9, 1e-3)]
)
def test_invalid_redshift_yields_nan_velocity(tmp_path, redshift, error):
    path = files.write_lamost(tmp_path / "a.fits", WAVELENGTH, FLUX, redshift=redshift, Z_ERR=error)
    assert np.isnan(read_batch(path).velocity).all()


def test_table_wavelengths_override_inconsistent_header_grid(tmp_path):
    wavelength = np.linspace(4000, 5000, 300)
    assert_allclose(
        read_batch(files.write_lamost(tmp_path / "a.fits", wavelength, FLUX)).grid[0], wavelength
    )


def test_lamost_medium_resolution_masks_arm_gap(tmp_path):
    path = files.write_lamost_medium(
        tmp_path / "a.fits", [(WAVELENGTH, FLUX), (1.3 * WAVELENGTH, 2 * FLUX)]
    )
    batch = read_batch(path)
    assert_allclose(batch.grid[0], np.r_[WAVELENGTH, 1.3 * WAVELENGTH])
    assert_array_equal(batch.flux[0], np.r_[FLUX, 2 * FLUX])
    assert np.flatnonzero(batch.mask).tolist() == [299, 300]
    assert batch.resolving_power[0] == 7500


def test_sdss_masks_bright_sky_but_not_fiber_bits(tmp_path):
    mask, ivar = np.full(300, 1 << 9), np.ones(300)
    mask[7], ivar[3] = 1 << 23, 0
    batch = read_batch(
        files.write_sdss(tmp_path / "a.fits", WAVELENGTH, FLUX, ivar, plate=9000, mask=mask)
    )
    assert np.flatnonzero(batch.mask).tolist() == [3, 7]
    assert_allclose(batch.grid[0], WAVELENGTH, rtol=1e-12)
    assert batch.info["id"] == ["9000-54521-0124"]
    assert batch.info["specobjid"] == [str(files.make_specobjid(9000, 54521, 124))]


def test_sp_spec_starts_at_coeff0(tmp_path):
    batch = read_batch(files.write_sp_spec(tmp_path / "a.fit", WAVELENGTH, FLUX, 0.25, 3e-4))
    assert_allclose(batch.grid[0], WAVELENGTH)
    assert_array_equal(batch.flux[0], FLUX)
    assert_allclose([batch.sigma.max(), *compute_redshifts(batch)], [0.25, 3e-4])


def test_sp_plate_yields_one_row_per_fiber(tmp_path):
    path = files.write_sp_plate(
        tmp_path / "a.fits", WAVELENGTH, [FLUX, 2 * FLUX, 3 * FLUX], sky=[1]
    )
    batch = read_batch(path)
    assert batch.info["id"] == [f"4055-55359-000{fiber}" for fiber in (1, 2, 3)]
    assert batch.mask.mean(axis=1).tolist() == [0, 1, 0]
    assert np.isnan(batch.velocity).all()
    redshift_path = tmp_path / "spZbest-4055-55359.fits"
    files.write_redshifts(redshift_path, FIBERID=[3, 1], Z=[3e-4, 1e-4], Z_ERR=[1e-5, 1e-5])
    assert_allclose(compute_redshifts(read_batch(path)), [1e-4, np.nan, 3e-4])
    assert lsu.read(path).flux.shape == (3, 300)


def test_desi_arms_are_averaged_by_inverse_variance(tmp_path):
    grid, ones = 3600 + 0.8 * np.arange(26), np.ones((3, 10))
    mask = np.zeros((3, 10))
    mask[0, 0] = 1
    arms = [(grid[:10], ones, 1, 0), (grid[8:18], 5 * ones, 3, mask), (grid[16:], 5 * ones, 1, 0)]
    ids = [39627835576420141, 39627835576420143, -5]
    path = files.write_desi(tmp_path / "coadd-main-1.fits", arms, ids, sky=[2])
    redrock_path = tmp_path / "redrock-main-1.fits"
    files.write_redshifts(redrock_path, "REDSHIFTS", TARGETID=ids[1:2], Z=[2e-4], ZERR=[1e-6])
    batch = read_batch(path)
    assert_allclose(batch.grid[0], grid)
    assert batch.flux[:2, 7:11].tolist() == [[1, 1, 4, 5], [1, 4, 4, 5]]
    assert_allclose(batch.sigma[0, 8:10], [1, 0.5])
    assert batch.mask.mean(axis=1).tolist() == [0, 0, 1]
    assert batch.info["targetid"] == list(map(str, ids))
    assert_allclose(compute_redshifts(batch), [np.nan, 2e-4, np.nan])


def test_read_returns_spectrum_with_pipeline_redshift(tmp_path):
    spectrum = lsu.read(files.write_sdss(tmp_path / "a.fits", WAVELENGTH, FLUX, 4.0, 3e-4))
    assert_allclose(spectrum.redshift, 3e-4)
    assert_allclose(spectrum.spectral_axis.to_value("Angstrom"), WAVELENGTH)
    assert_allclose(spectrum.flux.to_value("erg / (s cm2 Angstrom)"), FLUX * 1e-17, rtol=1e-6)
    assert_allclose(spectrum.uncertainty.array, 0.5)
    assert (spectrum.meta["id"], spectrum.meta["medium"]) == ("2942-54521-0124", "vacuum")


def test_reading_imports_only_required_libraries(tmp_path):
    paths = [files.write_sdss(tmp_path / "a.fits", WAVELENGTH, FLUX)]
    paths.append(files.write_lamost(tmp_path / "b.fits.gz", WAVELENGTH, FLUX))
    np.savetxt(tmp_path / "c.txt", np.c_[WAVELENGTH, FLUX])
    fits.writeto(tmp_path / "d.fits", FLUX, fits.Header({"CRVAL1": 4e3, "CDELT1": 1.5}))
    paths += [tmp_path / "c.txt", tmp_path / "d.fits"]
    script = (
        "import sys; from stellarlsu.io.reading import read_batch; "
        "libraries = {'astropy', 'specutils', 'numba', 'scipy'}\n"
        "for path in sys.argv[1:]:\n"
        "    read_batch(path, keep=['MJD', 'PLANID']); print(*libraries & set(sys.modules))"
    )
    imported = subprocess.check_output([sys.executable, "-c", script, *paths], text=True)
    assert imported.splitlines() == ["", "", "", "astropy"]


def test_lamost_coordinates_mjd_and_cards_are_read(tmp_path):
    cards = {"RA": 10.5, "DEC": -2.0, "MJD": 55858, "LMJD": 55859, "PLANID": "F5902"}
    path = files.write_lamost(tmp_path / "a.fits", WAVELENGTH, FLUX, **cards)
    meta = lsu.read(path, keep=["PLANID"]).meta
    assert [meta[key] for key in ("ra", "dec", "mjd", "card:PLANID")] == [10.5, -2, 55858, "F5902"]


def test_lamost_exposures_and_derived_tables_are_read(tmp_path):
    path = files.write_lamost_medium(
        tmp_path / "a.fits", [(WAVELENGTH, FLUX), (1.3 * WAVELENGTH, FLUX)]
    )
    for number, name in (1, "B-83604"), (2, "R-83604"):
        fits.setval(path, "EXTNAME", value=name, ext=number)
    assert read_batch(path).info["piece"] == [0, 1]
    fits.setval(
        path := files.write_lamost(path, WAVELENGTH, FLUX), "EXTNAME", value="SPECTRUM", ext=1
    )
    batch = read_batch(path)
    assert_array_equal(batch.flux[0], FLUX)
    assert (batch.medium, batch.info["obsid"]) == ("vacuum", ["101001"])


@pytest.mark.parametrize(
    ("warning", "redshift"), [(0, 1e-4), (16, 1e-4), (4, np.nan), (144, np.nan)]
)
def test_sdss_zwarning_coordinates_and_catalog_id_are_read(tmp_path, warning, redshift):
    summary_values = {"Z": 1e-4, "Z_ERR": 1e-5, "ZWARNING": warning, "CATALOGID": 27021597842679494}
    summary_values |= {"FIBER_RA": 10.5, "FIBER_DEC": -2.0}
    with fits.open(files.write_sdss(tmp_path / "a.fits", WAVELENGTH, FLUX)) as hdus:
        hdus[0].header.update(RA=11.0, DEC=-3.0, VERS2D="v6_1_3")
        hdus[2] = fits.BinTableHDU(Table([summary_values]), name="SPALL")
        hdus.writeto(tmp_path / "b.fits")
    batch = read_batch(tmp_path / "b.fits")
    assert_allclose(compute_redshifts(batch), redshift)
    actual = [batch.info[key][0] for key in ("star", "ra", "dec", "mjd", "rv_frame")]
    assert actual == ["27021597842679494", 10.5, -2, 54521, "barycentric"]


def test_desi_groups_exposures_and_applies_zwarn(tmp_path):
    arms = [(3600 + 10 * index + np.arange(10.0), np.ones((3, 10)), 1, 0) for index in range(3)]
    path = files.write_desi(tmp_path / "spectra-main-1.fits", arms, [7, 8, 7])
    redrock_columns = {"TARGETID": [7, 8], "Z": [2e-4] * 2, "ZERR": [1e-6] * 2, "ZWARN": [0, 4]}
    redrock_path = files.write_redshifts(
        tmp_path / "redrock-main-1.fits", "REDSHIFTS", **redrock_columns
    )
    batch = read_batch(path)
    assert (batch.info["id"], batch.info["piece"]) == (["7", "7", "8"], [0, 1, 0])
    assert_allclose(compute_redshifts(batch), [2e-4, 2e-4, np.nan])
    with pytest.raises(ReadError, match="not a spectrum"):
        read_batch(redrock_path)


def assert_fast_parser_matches_astropy(path):
    source = Source(path)
    with fits.open(path) as hdus:
        for actual_hdu, expected_hdu in zip(open_survey_fits(source), hdus, strict=True):
            for keyword in set(expected_hdu.header) - {"", "COMMENT", "HISTORY"}:
                assert actual_hdu.get(keyword) == source.fits[actual_hdu.index].get(keyword), (
                    keyword
                )
            if actual_hdu.is_image:
                assert_array_equal(actual_hdu.image(), expected_hdu.data)
            for name in list(actual_hdu.columns)[:40]:
                expected = np.asarray(expected_hdu.data[name])
                expected = np.char.strip(expected) if expected.dtype.kind == "U" else expected
                assert_array_equal(np.ravel(actual_hdu.column(name)), np.ravel(expected))


def test_fast_parser_matches_astropy(tmp_path):
    rng = np.random.default_rng(2)
    unscaled_table = Table(
        {"yes": [True, False], "name": ["it's", "b"], "cells": rng.random((2, 3))}
    )
    for dtype in "u1", "i2", "i4", "i8", "f4":
        unscaled_table[dtype] = rng.integers(0, 250, 2).astype(dtype)
    scaled_table = Table({"u2": np.uint16([1, 60000]), "f8": [1.0, 2.0]})
    cards = {"A": "it's / so", "B": -1.5e-30, "C": False, "D": 2**62, "E": "END     ", "F": None}
    cards |= {"LONG": "word " * 30 + "z", "HIERARCH ESO X": 2, "G": 1e20}
    hdus = [fits.PrimaryHDU(np.uint16([[1, 60000]]), fits.Header(cards)), fits.ImageHDU(FLUX)]
    hdus += [
        fits.BinTableHDU(unscaled_table),
        fits.BinTableHDU(scaled_table),
        fits.CompImageHDU(np.int32([1, 2])),
    ]
    fits.HDUList(hdus).writeto(tmp_path / "a.fits")
    assert_fast_parser_matches_astropy(tmp_path / "a.fits")


@pytest.mark.filterwarnings("ignore::astropy.io.fits.verify.VerifyWarning")
@pytest.mark.parametrize("pattern", ["spec-0266*", "spec-4068*", "*_dr7*", "*_dr8*", "spSpec*"])
def test_fast_parser_matches_astropy_on_real_files(data, pattern):
    assert_fast_parser_matches_astropy(next((data / "formats").glob(pattern)))


def test_real_files_match_manifest(data):
    with (data / "formats.csv").open() as table:
        rows = list(csv.DictReader(table))
    for row in rows:
        path = data / "formats" / row["file"]
        if not row["spectra"]:
            with pytest.raises(ReadError, match="not a spectrum"):
                read_batch(path)
            continue
        batch = read_batch(path)
        assert batch.flux.shape == (int(row["spectra"]), int(row["pixels"])), path
        expected_range = [float(row["first_angstrom"]), float(row["last_angstrom"])]
        assert_allclose(batch.grid[0, [0, -1]], expected_range, atol=0.015, err_msg=path.name)
        assert row["medium"] in ("", batch.medium)
        if row["redshift"]:
            assert_allclose(compute_redshifts(batch), float(row["redshift"]), atol=1e-7)
            assert batch.mask.mean() < 0.1
        assert lsu.read(path).flux.shape[-1] == int(row["pixels"])


def test_real_lamost_files_match_astropy(data):
    for path in sorted((data / "lamost_files").iterdir())[:10]:
        batch, expected = read_batch(path), fits.getdata(path, 1)[0]
        assert_array_equal(batch.flux[0], expected["FLUX"])
        assert_allclose(batch.grid[0], expected["WAVELENGTH"], rtol=1e-6)
        assert_array_equal(batch.mask[0], (expected["IVAR"] <= 0) | (expected["ANDMASK"] != 0))
