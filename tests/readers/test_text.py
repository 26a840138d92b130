import astropy.units as u
import numpy as np
import pytest
from astropy.table import QTable
from numpy.testing import assert_allclose

from stellarlsu import Model
from stellarlsu.errors import InputError, ReadError
from stellarlsu.io.reading import read_batch

WAVELENGTH = 5000 + 1.25 * np.arange(200)
FLUX = np.random.default_rng(0).normal(1000, 20, 200).round(2)
SIGMA = np.full(200, 20.5)


def format_rows(row_format, *columns):
    return "".join(
        row_format.format(*row) + "\n"
        for row in zip(*columns or (WAVELENGTH, FLUX, SIGMA), strict=True)
    )


@pytest.fixture
def read_text(tmp_path):
    def write_and_read(text, **options):
        (tmp_path / "a.txt").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_batch(tmp_path / "a.txt", **options)

    return write_and_read


TEXT_LAYOUTS = {
    "headerless": format_rows("  {}   {}\t{}"),
    "csv": "wavelength,flux,error\n" + format_rows("{},{},{}"),
    "windows": "\ufeffWAVE,FLUX,ERR\r\n" + format_rows("{},{},{}\r"),
    "carriage returns": format_rows("{} {} {}").replace("\n", "\r"),
    "reordered": "n,err,flux,lambda\n" + format_rows("7,{2},{1},{0}"),
    "title": "Vega, 2024, by night\n\nwave,flux,err\n,,\n"
    + format_rows("{},{},{}")
    + ",,\nThe end\n",
    "long comment": "# exposure 1 2\n" * 900 + format_rows("{} {} {}"),
    "comment header": "# Wavelength (nm) Flux (Jim) Error\n"
    + format_rows("{} {} {}", WAVELENGTH / 10, FLUX, SIGMA),
    "unit row": "wave flux err\num counts counts\n"
    + format_rows("{} {} {}", WAVELENGTH / 1e4, FLUX, SIGMA),
    "decimal comma": "wave;flux;err\n" + format_rows("{};{};{}").replace(".", ","),
    "decimal comma, spaces": format_rows("{} {} {}").replace(".", ","),
    "thousands": "wave,flux,err\n" + format_rows('"{:,}","{:,}","{}"'),
    "fortran": format_rows("{:.8E} {:.8E} {:.8E}").replace("E", "D"),
    "descending": format_rows("{} {} {}", WAVELENGTH[::-1], FLUX[::-1], SIGMA),
    "variance": "wave|flux|var\n" + format_rows("{}|{}|{}", WAVELENGTH, FLUX, SIGMA**2),
    "utf-16": ("wave (Å)\tflux\terr\n" + format_rows("{}\t{}\t{}\r")).encode("utf-16"),
    "empty brackets": "#Wave (Angstrom)\tFlux ()\tUncertainty ()\n" + format_rows("{}\t{}\t{}"),
    "row numbers": format_rows("{} {} {} {}", np.arange(200), WAVELENGTH, FLUX, SIGMA),
    "title only": "Vega\t\t\n" + format_rows("{}\t{}\t{}"),
    "title of three words": "Vega blue spectrum\n" + format_rows("{} {} {}"),
    "title with column keywords": "# Flux against wavelength\n" + format_rows("{} {} {}"),
    "empty mask": "wave,flux,err,mask\n" + format_rows("{},{},{},"),
    "arbitrary names": "x,y,dy\n" + format_rows("{},{},{}"),
    "sky first": "wave,sky_flux,sky_err,obj_flux,obj_err\n" + format_rows("{},5,1,{},{}"),
    "latin-1": ("wave (Å),flux,err\n" + format_rows("{},{},{}")).encode("latin-1"),
    "repeated and padded": format_rows("{} {} {}") + f"{WAVELENGTH[-1]} 1 20\n0 0 0\n",
}


@pytest.mark.parametrize("layout", TEXT_LAYOUTS)
def test_text_layouts_yield_identical_spectrum(read_text, layout):
    batch = read_text(TEXT_LAYOUTS[layout])
    assert_allclose([batch.grid[0], batch.flux[0], batch.sigma[0]], [WAVELENGTH, FLUX, SIGMA])
    assert not batch.mask.any()


@pytest.mark.parametrize("unit", [1, 10, 1e4, 1e10])
def test_unambiguous_wavelength_unit_is_inferred(read_text, unit):
    assert_allclose(read_text(format_rows("{} {}", WAVELENGTH / unit, FLUX)).grid[0], WAVELENGTH)


def test_ambiguous_range_requires_wavelength_unit(read_text):
    text = format_rows("{} {}", WAVELENGTH / 3, FLUX)
    with pytest.raises(ReadError, match=r"could be Å or nm.*wavelength_unit"):
        read_text(text)
    assert_allclose(read_text(text, wavelength_unit="nm").grid[0], WAVELENGTH / 0.3)
    assert_allclose(read_text("wave_A flux\n" + text, wavelength_unit="nm").grid[0], WAVELENGTH / 3)
    with pytest.raises(ReadError, match="not a unit of wavelength"):
        read_text(text, wavelength_unit="kg")


NON_ERROR_COLUMNS = {
    "weight": SIGMA**-2,
    "variance": SIGMA**2,
    "continuum": SIGMA * 50,
    "zeros": SIGMA * 0,
    "ones": SIGMA * 0 + 1,
    "residual": FLUX - 1000,
    "flux per frequency": FLUX * WAVELENGTH**2 / 1.3e9,
    "noisy sky": np.random.default_rng(1).uniform(5, 40, 200),
}


@pytest.mark.parametrize("third_column", NON_ERROR_COLUMNS.values(), ids=NON_ERROR_COLUMNS)
def test_unnamed_non_error_column_is_ignored(read_text, third_column):
    batch = read_text(format_rows("{} {} {}", WAVELENGTH, FLUX, third_column))
    assert batch.sigma is None
    assert not batch.mask.any()


def test_missing_values_flags_and_gaps_are_masked(read_text):
    wavelength, flux = WAVELENGTH + 100 * (np.arange(200) > 99), ["", "INDEF", *FLUX[2:]]
    batch = read_text(
        "wave_air,flux,bad\n" + format_rows("{},{},{}", wavelength, flux, np.arange(200) == 5)
    )
    assert np.flatnonzero(batch.mask).tolist() == [0, 1, 5, 99, 100]
    assert batch.medium == "air"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (format_rows("{} {} {}") + "6000 1o0 3\n", "Line 201 contains the non-numeric value '1o0'"),
        (format_rows("{} {} {}") + "6000 1", "Line 201 has 2 values"),
        (format_rows("{} {} {}") * 2, "several spectra"),
        (format_rows("{1} {0} {2}"), "not monotonic"),
        ("file,teff,logg\n" + format_rows("a.fits,{},{}"), "not a spectrum"),
        ("teff,logg,feh\n" + format_rows("{},{},{}"), "not a spectrum"),
        ("time,flux\n" + format_rows("{},{}"), "not a spectrum"),
        ("wave,mag\n" + format_rows("{},{}"), "not a spectrum"),
        (format_rows("{} {}", np.arange(200), FLUX), "is a pixel index"),
        ("<html><body>404, not found</body></html>", "not a spectrum"),
        (format_rows("{0} {0} {1}"), "duplicates the wavelengths"),
    ],
    ids=range(11),
)
def test_read_error_names_cause(read_text, text, message):
    with pytest.raises(ReadError, match=message):
        read_text(text)


@pytest.mark.parametrize("number_format", ["{!r}", "{:.18e}", "{:+.3E}", "{:.30f}"])
def test_parsed_numbers_match_python_float(read_text, number_format):
    rng = np.random.default_rng(0)
    cells = list(
        map(
            number_format.format,
            (rng.normal(size=200) * 10.0 ** rng.integers(-25, 25, 200)).tolist(),
        )
    )
    assert read_text(format_rows("{} {}", WAVELENGTH, cells)).flux[0].tolist() == list(
        map(float, cells)
    )


ORDER_WAVELENGTH = np.concatenate([WAVELENGTH + 400, WAVELENGTH + 200, (WAVELENGTH + 0.3)[:150]])
ORDER_FLUX, ORDER_NUMBER = np.resize(FLUX, 550), np.repeat([7, 8, 9], [200, 200, 150])
ORDER_SIGMA = np.resize(SIGMA, 550)
ECHELLE_LAYOUTS = {
    "numbered": format_rows(
        "{:.3e} {} {} {}", ORDER_NUMBER, ORDER_WAVELENGTH, ORDER_FLUX, ORDER_SIGMA
    ),
    "named": "wave,flux,err,order\n"
    + format_rows("{1},{2},{3},{0}", ORDER_NUMBER, ORDER_WAVELENGTH, ORDER_FLUX, ORDER_SIGMA),
    "concatenated": format_rows("{} {} {}", ORDER_WAVELENGTH, ORDER_FLUX, ORDER_SIGMA),
    "espadons": "***Reduced spectrum of 'HD 1'\n 550 2\n"
    + format_rows(" {} {} {}", ORDER_WAVELENGTH / 10, ORDER_FLUX, ORDER_SIGMA),
    "espadons polarimetry": "***Reduced spectrum of 'HD 1'\n 550 5\n"
    + format_rows(" {} {} 1e-3 19 19 {}", ORDER_WAVELENGTH / 10, ORDER_FLUX, ORDER_SIGMA),
}


@pytest.mark.parametrize("layout", ECHELLE_LAYOUTS)
def test_orders_are_segments_of_one_star(read_text, layout):
    batch = read_text(ECHELLE_LAYOUTS[layout])
    assert (batch.info["piece"], batch.info["id"]) == ([0, 1, 2], ["a"] * 3)
    valid_mask = ~batch.mask
    assert_allclose(
        [batch.grid[valid_mask], batch.flux[valid_mask]], [ORDER_WAVELENGTH, ORDER_FLUX]
    )
    assert_allclose(batch.sigma[valid_mask], 20.5)


def test_source_id_column_separates_stars(read_text):
    ids = [5937083312263887616, 5937083312263887617]
    text = "".join(format_rows(f"{star},{index}.5,-3,{{}},{{}}") for index, star in enumerate(ids))
    batch = read_text("source_id,ra,dec,wavelength,flux\n" + text)
    assert (batch.info["id"], batch.info["ra"]) == (list(map(str, ids)), [0.5, 1.5])
    assert len(batch.star_starts()) == 2


@pytest.mark.parametrize(
    "header", ["source_id,ra,bp_coefficients,bp_errors", "source_id,ra,flux,flux_error"]
)
def test_raw_gaia_file_error_has_bounded_length(read_text, header):
    cell = '"(' + ", ".join(["1.2345e-17"] * 400) + ')"'
    with pytest.raises(
        ReadError, match=r"Gaia XP coefficients|wavelength column is not recognized"
    ) as exception_info:
        read_text(
            header + "\n" + "".join(f"{10**18 + index},1.5,{cell},{cell}\n" for index in range(3))
        )
    assert len(str(exception_info.value)) < 450


def test_columns_are_selected_by_name_or_index(read_text):
    text = "wave (nm),g40,g45 [counts],sd\n" + format_rows(
        "{},{},{},{}", WAVELENGTH / 10, FLUX, 2 * FLUX, SIGMA
    )
    with pytest.raises(ReadError, match=r'1 g40, 2 g45 .* columns=\{"flux": "g40"\}'):
        read_text(text)
    for columns in {"flux": "G45", "sigma": "sd"}, {"wavelength": 0, "flux": 2, "error": 3}:
        batch = read_text(text, columns=columns)
        assert_allclose(
            [batch.grid[0], batch.flux[0], batch.sigma[0]], [WAVELENGTH, 2 * FLUX, SIGMA]
        )
    assert read_text(TEXT_LAYOUTS["csv"], columns={"error": None}).sigma is None
    for options, message in [
        ({"columns": {"flux": "g50"}}, "no column 'g50'.* 1 g40"),
        ({"columns": {"invalid_role": 1}}, "Use wavelength, flux"),
        ({"hdu": 1}, "not FITS"),
    ]:
        with pytest.raises(ReadError, match=message):
            read_text(text, **options)


def test_wavelength_role_accepts_external_file(read_text, tmp_path):
    np.savetxt(tmp_path / "grid.txt", WAVELENGTH)
    for text in format_rows("{1}"), format_rows("{1} 1100"):
        batch = read_text(text, columns={"wavelength": "grid.txt"})
        assert_allclose([batch.grid[0], batch.flux[0]], [WAVELENGTH, FLUX])


@pytest.mark.parametrize(
    ("name", "set_count", "expected_masked_count"),
    [("flag", 200, 0), ("mask", 195, 5), ("mask", 20, 20), ("good", 20, 180), ("dq", 195, 195)],
)
def test_mask_polarity_is_inferred(read_text, name, set_count, expected_masked_count):
    flags = (np.arange(200) < set_count).astype(int)
    assert (
        read_text(
            f"wave flux {name}\n" + format_rows("{} {} {}", WAVELENGTH, FLUX, flags)
        ).mask.sum()
        == expected_masked_count
    )


def test_ambiguous_mask_polarity_is_rejected(read_text):
    text = "wave flux mask\n" + format_rows(
        "{} {} {}", WAVELENGTH, FLUX, (np.arange(200) < 140).astype(int)
    )
    with pytest.raises(ReadError, match="polarity of column mask is ambiguous"):
        read_text(text)
    assert [read_text(text, columns={role: "mask"}).mask.sum() for role in ("good", "mask")] == [
        60,
        140,
    ]


def test_standard_star_magnitudes_require_header(read_text):
    text = format_rows("{} {} 50", 3300 + 50 * np.arange(200), FLUX / 100)
    with pytest.raises(ReadError, match="magnitudes"):
        read_text(text)
    batch = read_text("wavelength abmag width\n" + text)
    expected = (FLUX / 100 * u.ABmag).to(batch.flux_unit, u.spectral_density(batch.grid[0] * u.AA))
    assert_allclose(batch.flux[0], expected.value)
    assert batch.sigma is None


def test_header_cards_before_table_are_parsed(read_text):
    cards = "# OBJECT  = 'HD 1  ' / name\n#RA = 01:00:00\n#DEC = -00:30:00\n#EXPTIME = 60\n"
    batch = read_text(
        cards + "# Wavelengths are in air\n" + TEXT_LAYOUTS["headerless"], keep=["EXPTIME"]
    )
    values = [batch.info[key][0] for key in ("object", "ra", "dec", "card:EXPTIME")]
    assert (values, batch.medium) == (["HD 1", 15, -0.5, 60], "air")


def test_ecsv_preserves_units_and_medium(tmp_path):
    table = QTable({"wave": WAVELENGTH / 3 * u.nm, "flux": FLUX * u.Unit("1e-17 erg / (s cm2 AA)")})
    for medium in "", "air":
        table.meta = {"medium": medium} if medium else {}
        table.write(tmp_path / "a.ecsv", overwrite=True)
        batch = read_batch(tmp_path / "a.ecsv")
        assert_allclose(batch.grid[0], WAVELENGTH / 0.3)
        assert (u.Unit(batch.flux_unit), batch.medium) == (table["flux"].unit, medium)


def test_range_error_omits_unit_hint_when_unit_is_declared(tmp_path):
    (tmp_path / "a.txt").write_text(
        "wave (nm),flux\n" + format_rows("{},{}", WAVELENGTH / 20, FLUX)
    )
    with pytest.raises(InputError, match="misses the model's range") as exception_info:
        Model.read("miles").predict(tmp_path / "a.txt")
    assert "unit" not in str(exception_info.value)
