"""Reading of small files in the layouts of instrument pipelines."""

import numpy as np
import pytest
from astropy.io import fits
from astropy.table import Table
from numpy.testing import assert_allclose

import stellarlsu as lsu
from stellarlsu.core.rechunk import rechunk
from stellarlsu.core.spectrum import to_batch
from stellarlsu.errors import ReadError
from stellarlsu.io.reading import read_batch
from stellarlsu.plugins import check_reader

PIXELS = np.arange(120)
WAVELENGTH = 5000 + 0.5 * PIXELS
FLUX = np.random.default_rng(0).normal(100, 2, 120)
SIGMA = 2 + PIXELS / 1000
SKY = np.random.default_rng(1).normal(30, 9, 120)
MASK = (PIXELS == 7).astype("i4")
LINEAR_CARDS = {"CRVAL1": 5000.0, "CDELT1": 0.5, "CRPIX1": 1}
ORDER_GRIDS = WAVELENGTH + 45 * np.arange(4)[:, None]


def make_image_hdu(pixels=None, name=None, **cards):
    return fits.ImageHDU(None if pixels is None else np.array(pixels), fits.Header(cards), name)


def make_table_hdu(name=None, cards=(), **columns):
    hdu = fits.BinTableHDU(Table(columns), name=name)
    hdu.header.update(cards)
    return hdu


def make_single_row_hdu(name=None, cards=(), **columns):
    return make_table_hdu(name, cards, **{key: [values] for key, values in columns.items()})


@pytest.fixture
def write_fits(tmp_path):
    def write_hdus(primary, *extensions, name="star.fits"):
        primary_hdu = fits.PrimaryHDU(primary.data, primary.header)
        fits.HDUList([primary_hdu, *extensions]).writeto(tmp_path / name, overwrite=True)
        return tmp_path / name

    return write_hdus


ESO_CARDS = {"ORIGIN": "ESO", "PRODCATG": "SCIENCE.SPECTRUM", "INSTRUME": "UVES"}
REDUCED_COLUMNS = {"FLUX_REDUCED": 9 * FLUX, "ERR_REDUCED": 9 * SIGMA, "BGFLUX_REDUCED": SKY}
UVES_COLUMNS = {
    "WAVE": WAVELENGTH,
    **REDUCED_COLUMNS,
    "FLUX": FLUX,
    "ERR": SIGMA,
    "QUAL_REDUCED": MASK,
}
MIKE_CARDS = {"BANDID1": "sky spectrum", "BANDID2": "object spectrum", "BANDID3": "noise spectrum"}
MIKE_CARDS |= {"BANDID4": "signal-to-noise spectrum"}
POPLER_CARDS = {"ARRAY1": "Normalized flux spectrum", "ARRAY2": "Normalized error"}
POPLER_CARDS |= {
    "ARRAY3": "Norm. expected fluctuation",
    "ARRAY4": "Continuum by which data are normalized",
}
COADD_COLUMNS = {
    "wave": WAVELENGTH,
    "wave_grid_mid": WAVELENGTH + 1,
    "flux": FLUX,
    "ivar": SIGMA**-2,
    "mask": 1 - MASK,
}
CALSPEC_COLUMNS = {
    "WAVELENGTH": WAVELENGTH,
    "FLUX": FLUX,
    "SYSERROR": FLUX / 99,
    "STATERROR": SIGMA,
}
ESPRESSO_COLUMNS = {
    "wavelength": WAVELENGTH,
    "wavelength_air": WAVELENGTH - 1.4,
    "flux": FLUX,
    "error": SIGMA,
}
ESPRESSO_COLUMNS |= {"quality": MASK, "flux_cal": 9 * FLUX, "error_cal": 9 * SIGMA}


def make_spec1d_hdu(name, wavelength=WAVELENGTH, **cards):
    columns = {
        "BOX_WAVE": wavelength + 1,
        "BOX_COUNTS": SKY,
        "OPT_WAVE": wavelength,
        "OPT_COUNTS": 9 * FLUX,
    }
    columns |= {"OPT_COUNTS_IVAR": (9 * SIGMA) ** -2, "OPT_FLAM": FLUX, "OPT_FLAM_IVAR": SIGMA**-2}
    return make_table_hdu(name, cards, **columns, OPT_COUNTS_SKY=SKY, OPT_MASK=MASK == 0)


# Each value holds the HDUs, the expected medium, and whether pixel 7 is masked.
SINGLE_SPECTRUM_LAYOUTS = {
    "eso, vacuum": (
        [
            make_image_hdu(**ESO_CARDS),
            make_single_row_hdu("SPECTRUM", {"TUCD1": "em.wl"}, **UVES_COLUMNS),
        ],
        "vacuum",
        True,
    ),
    "eso, air": (
        [
            make_image_hdu(**ESO_CARDS),
            make_single_row_hdu(None, {"TUCD1": "em.wl;obs.atmos"}, **UVES_COLUMNS),
        ],
        "air",
        True,
    ),
    "eso, no ucd": (
        [make_image_hdu(**ESO_CARDS), make_single_row_hdu(**UVES_COLUMNS)],
        "air",
        True,
    ),
    "eso, reduced only": (
        [
            make_image_hdu(),
            make_single_row_hdu(
                WAVE=WAVELENGTH, FLUX_REDUCED=FLUX, ERR_REDUCED=SIGMA, BGFLUX_REDUCED=SKY
            ),
        ],
        "",
        False,
    ),
    "ucds only": (
        [
            make_image_hdu(),
            make_table_hdu(
                None,
                {"TUCD1": "phot.flux.density", "TUCD2": "em.wl", "TUCD3": "stat.error"},
                a=FLUX,
                b=WAVELENGTH,
                c=SIGMA,
            ),
        ],
        "",
        False,
    ),
    "espresso s1d": (
        [make_image_hdu(INSTRUME="HARPS"), make_table_hdu(**ESPRESSO_COLUMNS)],
        "vacuum",
        True,
    ),
    "mike bands": (
        [make_image_hdu([[SKY], [FLUX], [SIGMA], [FLUX / SIGMA]], **LINEAR_CARDS, **MIKE_CARDS)],
        "",
        False,
    ),
    "bands of one aperture": (
        [make_image_hdu([SKY, FLUX, SIGMA, FLUX / SIGMA], **LINEAR_CARDS, **MIKE_CARDS)],
        "",
        False,
    ),
    "popler": (
        [make_image_hdu([FLUX, SIGMA, 2 * SIGMA, SKY], **LINEAR_CARDS, **POPLER_CARDS)],
        "",
        False,
    ),
    "spextool": ([make_image_hdu([WAVELENGTH / 1e4, FLUX, SIGMA], XUNITS="um")], "", False),
    "unnamed rows": ([make_image_hdu([WAVELENGTH, FLUX, SIGMA])], "", False),
    "unnamed columns": ([make_image_hdu(np.c_[WAVELENGTH, FLUX, SIGMA])], "", False),
    "flux and error rows": ([make_image_hdu([FLUX, SIGMA], **LINEAR_CARDS)], "", False),
    "cfht": (
        [
            make_image_hdu(
                [WAVELENGTH / 10, FLUX, SKY, SIGMA],
                COL1="Wavelength",
                COL2="Intensity",
                COL3="Stokes",
                COL4="ErrorBar",
            )
        ],
        "",
        False,
    ),
    "hires": ([make_image_hdu(FLUX), make_image_hdu(SIGMA), make_image_hdu(WAVELENGTH)], "", False),
    "wavelengths in a table": (
        [make_image_hdu(FLUX), make_image_hdu(SIGMA, "ERR"), make_table_hdu(wave=WAVELENGTH)],
        "",
        False,
    ),
    "uncert": (
        [
            make_image_hdu(FLUX, **LINEAR_CARDS),
            make_image_hdu(SIGMA, "UNCERT"),
            make_image_hdu(MASK, "MASK"),
        ],
        "",
        True,
    ),
    "uncert as variance": (
        [
            make_image_hdu(FLUX, **LINEAR_CARDS),
            make_image_hdu(SIGMA**2, "UNCERT", UTYPE="VarianceUncertainty"),
        ],
        "",
        False,
    ),
    "muse": (
        [
            make_image_hdu(),
            make_image_hdu(FLUX, "DATA", **LINEAR_CARDS),
            make_image_hdu(SIGMA**2, "STAT", **LINEAR_CARDS),
        ],
        "",
        False,
    ),
    "sky first": (
        [
            make_image_hdu(),
            *(
                make_image_hdu(pixels, name, **LINEAR_CARDS)
                for name, pixels in {"SKY": SKY, "SCI": FLUX, "ERRS": SIGMA}.items()
            ),
        ],
        "",
        False,
    ),
    "pypeit spec1d": (
        [make_image_hdu(), make_spec1d_hdu("SPAT0176-SLIT0175-DET01")],
        "vacuum",
        True,
    ),
    "pypeit coadd": (
        [make_image_hdu(), make_table_hdu("SPECTRUM", **COADD_COLUMNS)],
        "vacuum",
        True,
    ),
    "calspec": (
        [
            make_image_hdu(HISTORY="All wavelengths are in vacuum."),
            make_table_hdu(**CALSPEC_COLUMNS, DATAQUAL=1 - MASK),
        ],
        "vacuum",
        True,
    ),
    "empty first table": (
        [
            make_image_hdu(),
            make_table_hdu(wave=[], flux=[]),
            make_table_hdu(wave=WAVELENGTH, flux=FLUX, err=SIGMA),
        ],
        "",
        False,
    ),
}


@pytest.mark.parametrize("layout", SINGLE_SPECTRUM_LAYOUTS)
def test_layout_yields_matching_flux_error_and_mask(write_fits, layout):
    hdus, medium, has_mask = SINGLE_SPECTRUM_LAYOUTS[layout]
    batch = read_batch(write_fits(*hdus))
    assert (len(batch), batch.medium) == (1, medium)
    assert_allclose([batch.grid[0], batch.flux[0], batch.sigma[0]], [WAVELENGTH, FLUX, SIGMA])
    assert np.flatnonzero(batch.mask).tolist() == [7] * has_mask


def make_multispec_cards(starts, lengths, **cards):
    specs = enumerate(zip(starts, lengths, strict=True), 1)
    text = " ".join(
        f'spec{line} = "{line} {line} 0 {start} 0.5 {length} 0. 1. 9."'
        for line, (start, length) in specs
    )
    cards |= {
        f"WAT2_{offset // 68 + 1:03d}": text[offset : offset + 68]
        for offset in range(0, len(text), 68)
    }
    return {"CTYPE1": "MULTISPE", "CTYPE2": "MULTISPE", **cards}


FLUX_STACK = np.array([FLUX] * 4)
E2DS_CARDS = {
    f"HIERARCH ESO DRS CAL TH COEFF LL{index}": coefficient
    for index, coefficient in enumerate(np.c_[ORDER_GRIDS[:, 0], [0.5] * 4].flat)
}
ECHELLE_LAYOUTS = {
    "iraf": [make_image_hdu(FLUX_STACK, **make_multispec_cards(ORDER_GRIDS[:, 0], [120] * 4))],
    "iraf bands": [
        make_image_hdu(
            [0 * FLUX_STACK, FLUX_STACK, FLUX_STACK / 50],
            **make_multispec_cards(ORDER_GRIDS[:, 0], [120] * 4),
            **MIKE_CARDS,
        )
    ],
    "harps e2ds": [
        make_image_hdu(FLUX_STACK, **E2DS_CARDS, **{"HIERARCH ESO DRS CAL TH DEG LL": 1})
    ],
    "espresso s2d": [
        make_image_hdu(),
        *(
            make_image_hdu(pixels, name)
            for name, pixels in {
                "SCIDATA": FLUX_STACK,
                "ERRDATA": FLUX_STACK / 50,
                "WAVEDATA_VAC_BARY": ORDER_GRIDS,
            }.items()
        ),
        make_image_hdu(ORDER_GRIDS - 1.4, "WAVEDATA_AIR_BARY"),
        make_image_hdu(0 * FLUX_STACK + 0.5, "DLLDATA_VAC_BARY"),
    ],
    "hires": [make_image_hdu(FLUX_STACK), make_image_hdu([SIGMA] * 4), make_image_hdu(ORDER_GRIDS)],
    "ceres": [make_image_hdu([ORDER_GRIDS, FLUX_STACK, FLUX_STACK * 0 + 0.25])],
    "spextool": [make_image_hdu([[order, FLUX, SIGMA] for order in ORDER_GRIDS], XUNITS="A")],
    "row per order": [make_image_hdu(), make_table_hdu(WAVELENGTH=ORDER_GRIDS, FLUX=FLUX_STACK)],
    "table per order": [
        make_image_hdu(),
        *(make_table_hdu(wave=order, flux=FLUX) for order in ORDER_GRIDS),
    ],
    "image per order": [
        make_image_hdu(),
        *(
            make_image_hdu(FLUX, f"ORDER{index}", **LINEAR_CARDS | {"CRVAL1": start})
            for index, start in enumerate(ORDER_GRIDS[:, 0])
        ),
    ],
    "gemini": [
        make_image_hdu(),
        *(
            make_image_hdu(pixels, name, EXTVER=index + 1, **LINEAR_CARDS | {"CRVAL1": start})
            for index, start in enumerate(ORDER_GRIDS[:, 0])
            for name, pixels in (("SCI", FLUX), ("VAR", SIGMA**2))
        ),
    ],
    "pypeit": [
        make_image_hdu(),
        *(
            make_spec1d_hdu(f"OBJ0001-DET01-ORDER00{index}", grid)
            for index, grid in enumerate(ORDER_GRIDS)
        ),
    ],
}


@pytest.mark.parametrize("layout", ECHELLE_LAYOUTS)
def test_echelle_orders_round_trip_as_one_star(write_fits, layout):
    path = write_fits(*ECHELLE_LAYOUTS[layout])
    for batch in read_batch(path), *rechunk(map(to_batch, lsu.read(path))):
        assert (batch.star_starts().tolist(), set(batch.info["id"])) == ([0], {"star"})
        assert_allclose([batch.grid, batch.flux], [ORDER_GRIDS, FLUX_STACK])


def test_iraf_padding_is_trimmed(write_fits):
    spectra = lsu.read(
        write_fits(
            make_image_hdu(
                FLUX_STACK, **make_multispec_cards(ORDER_GRIDS[:, 0], [120, 100, 90, 120])
            )
        )
    )
    assert [len(spectrum.flux) for spectrum in spectra] == [120, 100, 90, 120]


MULTI_STAR_LAYOUTS = {
    "fibers": [make_image_hdu(FLUX_STACK, **LINEAR_CARDS)],
    "slits": [
        make_image_hdu(FLUX_STACK, **make_multispec_cards([5000, 5020, 4985, 5008], [120] * 4))
    ],
    "rows with ids": [
        make_image_hdu(),
        make_table_hdu(id=list("abcd"), wave=ORDER_GRIDS, flux=FLUX_STACK),
    ],
    "arms": [
        make_image_hdu(),
        *(make_image_hdu(FLUX_STACK, f"{arm}_FLUX") for arm in "BR"),
        *(
            make_image_hdu(wavelength, f"{arm}_WAVE")
            for arm, wavelength in zip("BR", (WAVELENGTH, WAVELENGTH + 55), strict=True)
        ),
    ],
    "named objects": [
        make_image_hdu(),
        *(make_table_hdu(None, {"OBJECT": name}, wave=WAVELENGTH, flux=FLUX) for name in "abcd"),
    ],
    "pypeit": [
        make_image_hdu(),
        *(make_spec1d_hdu(f"SPAT0{index}-SLIT0001-DET01") for index in range(4)),
    ],
}


@pytest.mark.parametrize("layout", MULTI_STAR_LAYOUTS)
def test_multi_object_files_yield_separate_stars(write_fits, layout):
    primary, *extensions = MULTI_STAR_LAYOUTS[layout]
    primary.header.update(RA=10.0, DEC=20.0)
    batch = read_batch(write_fits(primary, *extensions))
    assert "ra" not in batch.info  # The header's coordinates are the field center.
    assert len(batch.star_starts()) == len(set(batch.info["id"])) == 4


def test_mastar_visits_are_grouped_by_mangaid(write_fits):
    ids = ["3-1", "3-2", "3-1", "3-3"]
    hdu = make_table_hdu(
        MANGAID=ids,
        WAVE=[WAVELENGTH] * 4,
        FLUX=FLUX_STACK * np.c_[1:5],
        OBJRA=[1.0, 2, 1, 3],
        MJD=PIXELS[:4],
    )
    batch = read_batch(write_fits(make_image_hdu(), hdu))
    assert (batch.info["star"], batch.info["piece"]) == (sorted(ids), [0, 1, 0, 0])
    assert (batch.info["ra"], batch.medium) == ([1, 1, 2, 3], "vacuum")
    assert_allclose(batch.flux[:, 0] / FLUX[0], [1, 3, 2, 4])


def test_ambiguous_file_lists_contents_and_accepts_selection(write_fits):
    path = write_fits(
        make_image_hdu(),
        make_table_hdu("A", wave=WAVELENGTH, flux=SKY),
        make_table_hdu("B", wave=WAVELENGTH, flux=FLUX),
    )
    with pytest.raises(ReadError, match=r"1 A \(table of WAVE, FLUX\), 2 B .*hdu=1 \(--hdu 1\)"):
        read_batch(path)
    for hdu in 2, "b":
        assert_allclose(lsu.read(path, hdu=hdu).flux.value, FLUX)
    for hdu in 0, 3, "C":
        with pytest.raises(ReadError, match="is missing or empty"):
            read_batch(path, hdu=hdu)
    path = write_fits(make_image_hdu([FLUX, SIGMA, SKY], **LINEAR_CARDS))
    with pytest.raises(ReadError, match=r"resembles the error.*columns="):
        read_batch(path)
    batch = read_batch(path, columns={"flux": 0, "error": 1})
    assert_allclose([batch.flux[0], batch.sigma[0]], [FLUX, SIGMA])
    path = write_fits(
        make_image_hdu(SKY),
        make_image_hdu(SIGMA**2),
        make_image_hdu(WAVELENGTH),
        make_image_hdu(FLUX),
    )
    batch = read_batch(path, columns={"flux": 3, "variance": 1})
    assert_allclose([batch.grid[0], batch.flux[0], batch.sigma[0]], [WAVELENGTH, FLUX, SIGMA])


def test_selected_pypeit_flux_uses_associated_error_and_mask(write_fits):
    check_reader("pypeit", path := write_fits(*MULTI_STAR_LAYOUTS["pypeit"]))
    batch = read_batch(path, hdu=2, columns={"wavelength": 2, "flux": "OPT_COUNTS"})
    assert_allclose([batch.flux[0], batch.sigma[0]], [9 * FLUX, 9 * SIGMA])
    assert (len(batch), batch.mask.sum(), batch.medium) == (1, 1, "vacuum")


def test_wave_card_loads_external_wavelength_file(write_fits, tmp_path):
    (tmp_path / "Z-0.0").mkdir()
    write_fits(make_image_hdu(WAVELENGTH), name="WAVE_GRID.fits")
    path = write_fits(
        make_image_hdu(FLUX, WAVE="../../WAVE_GRID.fits", PHXTEFF=5800.0), name="Z-0.0/lte.fits"
    )
    batch = read_batch(path)
    assert_allclose([batch.grid[0], batch.flux[0]], [WAVELENGTH, FLUX])
    assert batch.medium == "vacuum"
    write_fits(make_image_hdu(WAVELENGTH[:50]), name="WAVE_GRID.fits")
    with pytest.raises(ReadError, match=r"does not match the wavelength shape \(50,\)"):
        read_batch(path)


@pytest.mark.parametrize(
    ("cards", "medium", "resolving_power", "frame"),
    [
        ({}, "", np.nan, None),
        ({"BSS_VHEL": 0, "SPE_RPOW": 200, "CTYPE1": "Wavelength"}, "air", 200, "topocentric"),
        ({"BSS_VHEL": -12.5, "BSS_ITRP": "11000"}, "air", 11000, "heliocentric"),
        ({"HIERARCH ESO DRS BERV": 20.0}, "air", np.nan, "barycentric"),
        ({"INSTRUME": "UVES", "CTYPE1": "WAVE"}, "vacuum", np.nan, None),
    ],
)
def test_metadata_is_set_only_from_header(write_fits, cards, medium, resolving_power, frame):
    batch = read_batch(write_fits(make_image_hdu(FLUX, **LINEAR_CARDS, **cards)))
    assert (batch.medium, batch.info.get("rv_frame", [None])[0]) == (medium, frame)
    assert_allclose([batch.resolving_power[0], batch.velocity[0]], [resolving_power, np.nan])


def test_apogee_file_is_read_as_one_star(write_fits):
    grid = {"CRVAL1": 4.179, "CDELT1": 6e-6, "CRPIX1": 1, "CTYPE1": "LOG-LINEAR", "DC-FLAG": 1}
    primary, persistence = make_image_hdu(NVISITS=2, OBJID="2M01+02"), (PIXELS == 9) << 9
    images = [FLUX_STACK * np.c_[1:5], [SIGMA] * 4, np.int16([MASK | persistence] * 4)]
    batch = read_batch(write_fits(primary, *(make_image_hdu(pixels, **grid) for pixels in images)))
    expected = [10 ** (4.179 + 6e-6 * PIXELS), FLUX, SIGMA]
    assert_allclose([batch.grid[0], batch.flux[0], batch.sigma[0]], expected)
    assert (len(batch), np.flatnonzero(batch.mask).tolist(), batch.velocity[0]) == (1, [7], 0)
    assert (batch.medium, batch.info["star"]) == ("vacuum", ["2M01+02"])
    chips = make_image_hdu(3 * ORDER_GRIDS[:, ::-1], BUNIT="Wavelength (Ang)")
    batch = read_batch(
        write_fits(make_image_hdu(SURVEY="apogee2"), *map(make_image_hdu, images), chips)
    )
    assert (batch.info["piece"], np.isnan(batch.velocity[0])) == ([0, 1, 2, 3], True)
    assert_allclose(batch.grid, 3 * ORDER_GRIDS)
    check_reader("apogee", batch.info["file"][:1])


def test_mwm_file_is_read_as_one_star(write_fits):
    empty = make_table_hdu("BOSS/APO", wavelength=[], flux=[], ivar=[])
    boss = make_single_row_hdu(
        "BOSS/LCO", wavelength=WAVELENGTH, flux=FLUX, ivar=SIGMA**-2, pixel_flags=MASK << 23
    )
    cards = {"CRVAL": 4.179, "CDELT": 6e-6}
    visits = make_table_hdu("APOGEE/APO", cards, flux=FLUX_STACK[:2, :90], ivar=FLUX_STACK[:2, :90])
    primary = make_image_hdu(V_ASTRA="0.6.0", SDSS_ID=54459273)
    spectrum = lsu.read(write_fits(primary, empty, boss))
    assert_allclose([spectrum.spectral_axis.value, spectrum.flux.value], [WAVELENGTH, FLUX])
    assert (spectrum.mask.sum(), spectrum.meta["star"]) == (1, "54459273")
    check_reader("mwm", path := write_fits(primary, empty, boss, visits))
    batch = read_batch(path)
    assert (batch.info["piece"], batch.resolving_power.tolist()) == (
        [0, 1, 2],
        [2000, 22500, 22500],
    )
