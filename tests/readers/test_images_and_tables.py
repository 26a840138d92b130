import astropy.units as u
import numpy as np
import pytest
from astropy.io import fits
from astropy.nddata import StdDevUncertainty
from astropy.table import Table
from astropy.wcs import WCS
from numpy.testing import assert_allclose, assert_array_equal
from specutils import Spectrum, SpectrumList
from specutils.io.registers import data_loader, io_registry

import stellarlsu as lsu
from stellarlsu.core.spectrum import to_batch
from stellarlsu.errors import ReadError
from stellarlsu.io.reading import read_batch
from stellarlsu.plugins.source import Source
from stellarlsu.transforms import RestFrame

PIXELS = np.arange(50)
WAVELENGTH = 5000 + 2.0 * PIXELS
FLUX = np.random.default_rng(1).uniform(1, 2, 50)
LINEAR_CARDS = {"CRVAL1": 5000.0, "CDELT1": 2.0, "CRPIX1": 1}
UNUSED_APERTURE = "9 1 0 7000. 1. 50 0. 1. 9."


def write_image(directory, cards, pixels=FLUX, *extensions):
    primary = fits.PrimaryHDU(np.asarray(pixels), fits.Header(cards))
    fits.HDUList([primary, *extensions]).writeto(directory / "a.fits", overwrite=True)
    return directory / "a.fits"


def make_multispec_cards(*apertures, **cards):
    text = "wtype=multispec " + " ".join(
        f'spec{number} = "{spec}"' for number, spec in enumerate(apertures, 1)
    )
    cards |= {
        f"WAT2_{offset // 68 + 1:03d}": text[offset : offset + 68]
        for offset in range(0, len(text), 68)
    }
    return {"CTYPE1": "MULTISPE", "WAT1_001": "wtype=multispec units=angstroms", **cards}


@pytest.mark.parametrize(
    ("cards", "expected"),
    [
        (LINEAR_CARDS, WAVELENGTH),
        ({"CRVAL1": 5020.0, "CD1_1": 2.0, "CDELT1": 1.0, "CRPIX1": 11}, WAVELENGTH),
        ({"CRVAL1": 499.8, "CDELT1": 1.0, "PC1_1": 0.2, "CUNIT1": "nm"}, WAVELENGTH),
        ({"CRVAL1": 4.998e-7, "CDELT1": 2e-10, "CTYPE1": "WAVE"}, WAVELENGTH),
        ({"W0": 5000.0, "WPC": 2.0}, WAVELENGTH),
        ({"CRVAL1": 3.7, "CD1_1": 1e-4, "CRPIX1": 1, "DC-FLAG": 1}, 10 ** (3.7 + 1e-4 * PIXELS)),
        ({"CRVAL1": 8.5, "CDELT1": 1e-4, "CTYPE1": "AWAV-LOG"}, np.exp(8.5 + 1e-4 * PIXELS)),
        (make_multispec_cards("1 1 0 5000. 2. 50 0. 1. 9."), WAVELENGTH),
        (make_multispec_cards("1 1 0 4990. 2. 50 0. 1. 9.", LTV1=-5), WAVELENGTH),
        (
            make_multispec_cards("1 1 1 3.7 1e-4 50 0.001 1. 9."),
            10 ** (3.7 + 1e-4 * PIXELS) / 1.001,
        ),
        (
            make_multispec_cards("1 1 2 1 1 50 0 1 9 1 0 1 3 1 50 5050 49 1"),
            WAVELENGTH + 2 * (PIXELS / 24.5 - 1) ** 2,
        ),
        (make_multispec_cards("1 1 2 1 1 50 0 1 9 1 0 2 2 1 50 5049 49"), WAVELENGTH),
        (
            make_multispec_cards("1 1 2 1 1 50 0 1 9 0.5 0 3 1 1 50 817 833 849 865"),
            4998 + PIXELS * 96 / 49,
        ),
        (
            make_multispec_cards("1 1 2 1 1 50 0 1 9 1 -3 2 2 1 50 5049 49 3 1 1 2 1 50 5049 49"),
            WAVELENGTH,
        ),
        (
            make_multispec_cards("1 1 2 1 1 50 0 1 9 1 0 5 50 " + " ".join(map(str, WAVELENGTH))),
            WAVELENGTH,
        ),
        (make_multispec_cards("1 1 2 1 1 50 0 1 9 1 0 6 6 0 1 5000 11 5020 50 5098"), WAVELENGTH),
        (
            make_multispec_cards(
                UNUSED_APERTURE, "2 1 0 5000. 2. 50 0. 1. 9.", UNUSED_APERTURE, WAXMAP01="1 0 0 1"
            ),
            WAVELENGTH,
        ),
        (
            make_multispec_cards(
                UNUSED_APERTURE, UNUSED_APERTURE, "3 1 0 5000. 2. 50 0. 1. 9.", LTV2=-2
            ),
            WAVELENGTH,
        ),
        ({**LINEAR_CARDS, "CTYPE1": "nm"}, 10 * WAVELENGTH),
        ({**LINEAR_CARDS, "CTYPE1": "Wavelength [nm]"}, 10 * WAVELENGTH),
        (make_multispec_cards("1 1 2 1 1 50 0 1 9 1 0 4 2 1 50 5000 5049 5098"), WAVELENGTH),
    ],
)
def test_dispersion_solutions_match_expected_grid(tmp_path, cards, expected):
    batch = read_batch(write_image(tmp_path, cards))
    assert_allclose(batch.grid[0], expected)
    assert_array_equal(batch.flux[0], FLUX)


@pytest.mark.parametrize(("ctype", "medium"), [("AWAV-LOG", "air"), ("WAVE-F2W", "vacuum")])
def test_nonlinear_wcs_matches_wcslib(tmp_path, ctype, medium):
    cards = {**LINEAR_CARDS, "CRPIX1": 3, "CTYPE1": ctype, "CUNIT1": "Angstrom"}
    batch = read_batch(write_image(tmp_path, cards))
    assert_allclose(batch.grid[0], WCS(fits.Header(cards)).pixel_to_world_values(PIXELS) * 1e10)
    assert batch.medium == medium


@pytest.mark.parametrize(
    "cards",
    [
        {"CRVAL1": 5000.0, "CDELT1": 2.0, "CUNIT1": "Angstrom"},
        {**LINEAR_CARDS, "PC1_1": 0.5, "CD1_1": 7.0, "CUNIT1": "Angstrom"},
        {"CRVAL1": 5000.0, "PC1_1": 0.5, "CUNIT1": "Angstrom"},
        {**LINEAR_CARDS, "CUNIT1": "10**-10 m"},
        {**LINEAR_CARDS, "CUNIT1": "0.1 nm"},
    ],
)
@pytest.mark.filterwarnings("ignore::astropy.wcs.FITSFixedWarning")
def test_linear_wcs_variants_match_wcslib(tmp_path, cards):
    wcs = WCS(fits.Header(cards | {"CUNIT1": "Angstrom", "CTYPE1": "AWAV"}))
    batch = read_batch(write_image(tmp_path, cards | {"CTYPE1": "AWAV"}))
    assert_allclose(batch.grid[0], wcs.pixel_to_world_values(PIXELS) * 1e10)


def test_iraf_bands_are_read_as_one_air_spectrum(tmp_path):
    cards = {"BANDID1": "spectrum - background fit", "BANDID2": "raw", "BANDID3": "sigma - fit"}
    cards |= {**LINEAR_CARDS, "ORIGIN": "NOAO-IRAF", "DC-FLAG": 0, "OBJECT": "HD 1", "VHELIO": 20.0}
    batch = read_batch(write_image(tmp_path, cards, [[FLUX], [2 * FLUX], [FLUX / 10]]))
    assert_allclose([batch.flux[0], batch.sigma[0]], [FLUX, FLUX / 10])
    assert (len(batch), batch.medium, batch.info["object"]) == (1, "air", ["HD 1"])
    assert np.isnan(batch.velocity[0])


def test_multispec_apertures_have_separate_grids(tmp_path):
    cards = make_multispec_cards("1 1 0 5000. 2. 50 0. 1. 9.", "2 1 0 5010. 2. 50 0. 1. 9.")
    spectra = lsu.read(write_image(tmp_path, cards, [FLUX, FLUX]))
    assert isinstance(spectra, SpectrumList)
    assert [(spectrum.meta["id"], spectrum.spectral_axis[0].value) for spectrum in spectra] == [
        ("a[0]", 5000),
        ("a[1]", 5010),
    ]


def test_extension_names_assign_roles(tmp_path):
    pixels_by_name = {
        "WAVE": WAVELENGTH,
        "IVAR": np.full((2, 50), 4.0),
        "MASK": np.eye(2, 50, dtype="u2"),
    }
    hdus = [fits.ImageHDU(pixels, name=name) for name, pixels in pixels_by_name.items()]
    batch = read_batch(write_image(tmp_path, {}, [FLUX, FLUX], *hdus))
    assert_array_equal(batch.grid[0], WAVELENGTH)
    assert_array_equal(batch.mask, np.eye(2, 50))
    assert (batch.sigma == 0.5).all()


def test_scaled_and_tile_compressed_images_are_decoded(tmp_path):
    scaled = fits.PrimaryHDU(FLUX.copy(), fits.Header(LINEAR_CARDS))
    scaled.scale("int16", bscale=1e-3, bzero=1)
    scaled.writeto(tmp_path / "scaled.fits")
    fits.CompImageHDU(np.int32(PIXELS + 1), fits.Header(LINEAR_CARDS)).writeto(
        tmp_path / "tiled.fits"
    )
    assert_allclose(read_batch(tmp_path / "scaled.fits").flux[0], FLUX, atol=1e-3)
    assert_array_equal(read_batch(tmp_path / "tiled.fits").flux[0], PIXELS + 1)


@pytest.mark.parametrize(
    ("cards", "shape", "message"),
    [
        ({"CTYPE1": "RA---TAN", "CRVAL1": 350.0, "CDELT1": 1e-4}, (9, 9), "no wavelength scale"),
        ({}, 50, "no wavelength scale"),
        (
            {"CRVAL1": 1.0, "CDELT1": 1.0, "CRPIX1": 1, "CUNIT1": "Angstrom"},
            50,
            "no wavelength scale",
        ),
        ({"CRVAL1": 201.0, "CDELT1": 2.0, "CTYPE1": "LINEAR"}, 500, "no wavelength scale"),
        ({**LINEAR_CARDS, "DC-FLAG": -1}, 50, "no wavelength scale"),
        ({**LINEAR_CARDS, "CUNIT1": "pixel"}, 50, "no wavelength scale"),
        ({"WAVE": "../WAVE_GRID.fits"}, 50, "WAVE card names WAVE_GRID.fits"),
        ({"CTYPE3": "AWAV", "CRVAL3": 5e3, "CDELT3": 1.0}, (9, 3, 3), "data cube"),
    ],
)
def test_non_spectral_images_are_rejected(tmp_path, cards, shape, message):
    with pytest.raises(ReadError, match=message):
        read_batch(write_image(tmp_path, cards, np.ones(shape)))


@pytest.mark.parametrize("name", ["a.fits", "a.ecsv", "a.vot", "a.parquet", "a.tbl"])
def test_table_formats_round_trip(tmp_path, name):
    table = Table({"WAVE": WAVELENGTH / 10, "FLUX": FLUX, "ERR": FLUX / 9}, units={"WAVE": "nm"})
    format = {"a.vot": "votable", "a.tbl": "ipac"}.get(name)
    if name == "a.parquet":
        pytest.importorskip("pyarrow")
    table.write(tmp_path / name, format=format)
    batch = read_batch(tmp_path / name)
    assert_allclose([batch.grid[0], batch.flux[0], batch.sigma[0]], [WAVELENGTH, FLUX, FLUX / 9])


def test_array_cells_yield_one_spectrum_per_row(tmp_path):
    ids = np.array([2**63 + 1, 2**63 + 3], "u8")
    table = Table(
        {"id": ids, "loglam": np.log10([WAVELENGTH, WAVELENGTH + 1]), "flux": [FLUX, FLUX]}
    )
    table.meta |= {"SPECSYS": "SOURCE", "SPEC_RES": 9000.0, "INSTRUME": "XSHOOTER"}
    table.write(tmp_path / "a.fits")
    batch = read_batch(tmp_path / "a.fits")
    assert_allclose(batch.grid, [WAVELENGTH, WAVELENGTH + 1])
    assert batch.info["id"] == [str(2**63 + 1), str(2**63 + 3)]
    assert (batch.velocity[1], batch.resolving_power[1], batch.medium) == (0, 9000, "air")


def test_fnu_is_converted_to_flambda(tmp_path):
    flux = FLUX * u.Unit("erg / (s cm2 Angstrom)")
    jansky = flux.to(u.Jy, u.spectral_density(WAVELENGTH * u.AA))
    columns = {"freq": (WAVELENGTH * u.AA).to(u.THz, u.spectral()), "flux": jansky}
    Table({**columns, "flux_err": jansky.to(u.mJy) / 10}).write(tmp_path / "a.fits")
    batch = read_batch(tmp_path / "a.fits")
    assert_allclose([batch.grid[0], batch.flux[0], batch.sigma[0]], [WAVELENGTH, FLUX, FLUX / 10])
    assert u.Unit(batch.flux_unit) == flux.unit


def test_cards_and_columns_match_astropy(tmp_path):
    rng = np.random.default_rng(2)
    table = Table({"yes": [True, False], "name": ["it's", "b"], "cells": rng.random((2, 3))})
    for dtype in "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f4":
        table[dtype] = rng.integers(0, 250, 2).astype(dtype)
    table.meta = {"A": "it's / so", "B": -1.5e-30, "C": False, "D": 2**62, "E": "END     "}
    table.write(tmp_path / "a.fits")
    hdu = Source(tmp_path / "a.fits").fits[1]
    assert [hdu.get(key) for key in "ABCDEF"] == ["it's / so", -1.5e-30, False, 2**62, "END", None]
    for name in table.colnames:
        assert_array_equal(hdu.column(name.upper()), table[name])


def test_long_cards_and_blank_pixels_are_decoded(tmp_path):
    cards = {**LINEAR_CARDS, "OBJECT": "a long name " * 9 + "z", "HIERARCH ESO TEL AIRM": 1.25}
    for bzero in 0, 100, 32768:
        hdu = fits.PrimaryHDU(np.int16(PIXELS), fits.Header(cards))
        hdu.header.update(BZERO=bzero, BSCALE=1, BLANK=3)
        hdu.writeto(tmp_path / "a.fits", overwrite=True)
        batch = read_batch(tmp_path / "a.fits", keep=["ESO TEL AIRM", "absent"])
        assert np.flatnonzero(batch.mask).tolist() == [3]
        assert batch.flux[0, 4] == bzero + 4
    assert batch.info["object"] == [cards["OBJECT"]]
    assert (batch.info["card:ESO TEL AIRM"], batch.info["card:absent"]) == ([1.25], [None])


def test_multidimensional_and_variable_length_cells_yield_segments(tmp_path):
    Table({"wave": [[WAVELENGTH, WAVELENGTH + 90]], "flux": [[FLUX, FLUX]]}).write(
        tmp_path / "tdim.fits"
    )
    cells = {"wave": [WAVELENGTH, WAVELENGTH[:30] + 90], "flux": [FLUX, FLUX[:30]]}
    ragged = [
        fits.Column(name, "PD()", array=np.array(values, object)) for name, values in cells.items()
    ]
    fits.BinTableHDU.from_columns(ragged).writeto(tmp_path / "ragged.fits")
    for name, length in ("tdim.fits", 50), ("ragged.fits", 30):
        first, second = lsu.read(tmp_path / name)
        assert (first.meta["piece"], second.meta["piece"]) == (0, 1)
        assert_allclose(second.spectral_axis.value, WAVELENGTH[:length] + 90)
        assert_allclose(second.flux.value, FLUX[:length])


@pytest.mark.parametrize(
    ("bunit", "unit"),
    [
        ("ERG/CM2/S/HZ", "erg / (cm2 s Hz)"),
        ("erg/cm2/sec/Hz", "erg / (cm2 s Hz)"),
        ("10**(-26) erg s-1 cm-2 Hz-1", "mJy"),
        ("W m-2 Hz-1", "W / (m2 Hz)"),
        ("microJy", "uJy"),
        ("mJy", "mJy"),
        ("MJy", "MJy"),
        ("JANSKY", "Jy"),
        ("PHOTLAM", "ph / (s cm2 AA)"),
        ("Wm-2um-1", "W / (m2 um)"),
        ("ergss-1cm-2A-1", "erg / (s cm2 AA)"),
        ("1E-17 erg/cm^2/s/Ang", "1e-17 erg / (s cm2 AA)"),
    ],
)
def test_nonstandard_flux_units_are_parsed(tmp_path, bunit, unit):
    batch = read_batch(write_image(tmp_path, {**LINEAR_CARDS, "BUNIT": bunit}))
    expected = (FLUX * u.Unit(unit)).to_value(
        "erg / (s cm2 AA)", u.spectral_density(WAVELENGTH * u.AA)
    )
    assert_allclose(
        (batch.flux[0] * u.Unit(batch.flux_unit)).to_value("erg / (s cm2 AA)"), expected
    )


@pytest.mark.parametrize("star_count", [3, 50])
def test_transposed_specutils_stack_is_read(tmp_path, star_count):
    flux = np.outer(1 + np.arange(star_count), FLUX)
    errors = StdDevUncertainty(flux / 9)
    stack = Spectrum(flux * u.ct, WAVELENGTH * u.AA, uncertainty=errors, spectral_axis_index=1)
    stack.write(tmp_path / "a.fits", format="tabular-fits")
    batch = read_batch(tmp_path / "a.fits")
    assert_allclose([batch.flux, batch.sigma], [flux, flux / 9])
    assert len(batch.star_starts()) == star_count


@pytest.mark.filterwarnings("ignore::astropy.utils.exceptions.AstropyWarning")
def test_air_medium_is_preserved_by_slicing_and_writing(tmp_path):
    path = write_image(
        tmp_path, {**LINEAR_CARDS, "CTYPE1": "AWAV", "CUNIT1": "Angstrom", "BUNIT": "ct"}
    )
    specutils_spectrum = Spectrum.read(path, format="wcs1d-fits")
    wcs_spectrum = Spectrum(FLUX * u.ct, wcs=WCS(fits.getheader(path)))
    assert [
        to_batch(spectrum).medium
        for spectrum in (specutils_spectrum, specutils_spectrum[5:20], wcs_spectrum[5:20])
    ] == ["air"] * 3
    for spectrum, format in (
        (specutils_spectrum, "wcs1d-fits"),
        (specutils_spectrum, "tabular-fits"),
        (lsu.read(path), "tabular-fits"),
    ):
        spectrum.write(tmp_path / "b.fits", format=format, overwrite=True)
        round_tripped = read_batch(tmp_path / "b.fits")
        assert (
            round_tripped.medium
            == to_batch(Spectrum.read(tmp_path / "b.fits", format=format)).medium
            == "air"
        )
        assert_allclose(round_tripped.grid[0], WAVELENGTH)
    RestFrame(5 * u.km / u.s)(specutils_spectrum).write(tmp_path / "c.fits", format="tabular-fits")
    shifted = read_batch(tmp_path / "c.fits")
    assert (shifted.medium, shifted.velocity[0]) == ("vacuum", 0)


@pytest.mark.parametrize(
    ("specsys", "expected_frame", "expected_velocity"),
    [("TOPOCENT", "topocentric", 30), ("SOURCE", "source", 0)],
)
def test_specsys_sets_frame_and_rest_frame_ignores_velocity(
    tmp_path, specsys, expected_frame, expected_velocity
):
    path = write_image(tmp_path, {**LINEAR_CARDS, "SPECSYS": specsys})
    for batch in read_batch(path), to_batch(lsu.read(path)):
        assert batch.info["rv_frame"] == [expected_frame]
        assert batch.with_velocity(30).velocity[0] == expected_velocity


@pytest.mark.parametrize(
    ("cards", "ra", "dec", "mjd"),
    [
        ({"RA": 187.5, "DEC": -0.5, "MJD-OBS": 51544.5}, 187.5, -0.5, 51544.5),
        (
            {"RA": "12:30:00", "DEC": "-00:30:00", "DATE-OBS": "2000-01-01T12:00:00"},
            187.5,
            -0.5,
            51544.5,
        ),
        ({"OBJCTRA": "12 30 00", "OBJCTDEC": "-00 30 00", "JD": 2451545.0}, 187.5, -0.5, 51544.5),
        # 3C 273, in B1950 and in J2000.
        ({"RA": "12:26:33.246", "DEC": "+02:19:43.29", "EPOCH": 1950.0}, 187.27792, 2.05239, None),
        ({"RA": -999.0, "DEC": -999.0, "ALPHA": 0.4, "DELTA": 1, "MJD": 0}, None, None, None),
    ],
)
def test_coordinates_and_dates_are_parsed(tmp_path, cards, ra, dec, mjd):
    meta = lsu.read(write_image(tmp_path, LINEAR_CARDS | cards)).meta
    assert [meta.get(key) for key in ("ra", "dec", "mjd")] == pytest.approx(
        [ra, dec, mjd], abs=1e-4
    )


def test_unknown_format_falls_back_to_specutils(tmp_path):
    @data_loader(
        "custom", identifier=lambda _, path, *args, **kwargs: str(path).endswith(".custom")
    )
    def load_spectrum(path, **kwargs):
        return Spectrum(flux=FLUX * u.ct, spectral_axis=WAVELENGTH / 10 * u.nm, redshift=1e-3)

    (tmp_path / "a.custom").write_bytes(b"\0custom")
    try:
        spectrum = lsu.read(tmp_path / "a.custom")
    finally:
        for spectrum_type in Spectrum, SpectrumList:
            io_registry.unregister_identifier("custom", spectrum_type)
            io_registry.unregister_reader("custom", spectrum_type)
    assert_allclose([spectrum.spectral_axis.value, spectrum.flux.value], [WAVELENGTH, FLUX])
    assert_allclose(spectrum.redshift, 1e-3)
