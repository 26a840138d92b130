import gzip
import time
import tracemalloc
from contextlib import suppress

import astropy.units as u
import numpy as np
import pytest
from astropy.table import MaskedColumn, QTable, Table
from astropy.utils.masked import Masked
from numpy import nan
from numpy.testing import assert_allclose

import stellarlsu as lsu
from stellarlsu.errors import LabelError
from stellarlsu.io.labels import Labels, load_table, tables

FUZZ_CASE_COUNT = 300
IDS = [2**63 + 1, 3312431686641281025]
VALUES = [[5777, 4.438, -0.25], [6100.5, nan, 0.125]]
CSV = f"specobjid,teff,logg,feh\n{IDS[0]},5777,4.438,-0.25\n{IDS[1]},6100.5,-9999,0.125\n"
HEADER, _, BODY = CSV.partition("\n")
TEXT_VARIANTS = {
    "clean": CSV,
    "casjobs": "#Table1\nspecObjID,TEFFADOP,LOGGADOP,FEHADOP\n" + BODY,
    "pipes": CSV.replace(",", "|").replace("-9999", ""),
    "spaces": "# " + CSV.replace(",", "   ").replace("-9999", "--"),
    "web page": CSV.replace(",", " ").replace(" ", "\xa0", 6),
    "excel": "\ufeffMy stars;;;\r\n;;;\r\n" + CSV.replace(",", ";").replace(".", ",") + ";;;\r\n",
    "thousands": CSV.replace("5777", '"5,777"').replace("6100.5", '"6,100.5"'),
    "thousands' points": CSV.replace(",", ";").replace(".", ",").replace("5777", "5.777"),
    "typed": "SpecObjID, Teff (K), log(g), [Fe/H]\n\n" + BODY.replace("-0", "−0") + "(2 rows)\n",
    "unit row": f"{HEADER}\n,K,dex,dex\n---,---,---,---\n{BODY}",
    "concatenated": CSV.replace(f"\n{IDS[1]}", f"\n{HEADER}\n{IDS[1]}"),
    "line break": f"note,{HEADER}\n" + '"a\nb",' + BODY.replace("\n", "\nc,", 1),
    "trailing commas": f"{HEADER}\n" + BODY.replace("\n", ",\n"),
    "pipelines": "specobjid,teff_lasp,logg_lasp,fe_h_lasp\n" + BODY.replace("-9999", "NULL"),
}


def assert_expected_labels(source):
    labels = Labels.load(source)
    assert labels.names == ("teff", "logg", "feh")
    assert labels.units == ("K", "dex(cm / s2)", "dex")
    assert_allclose(labels.values, VALUES)
    assert labels.match({"specobjid": [IDS[1], IDS[0], IDS[0] + 1]}).tolist() == [1, 0, -1]


@pytest.fixture
def load_labels(tmp_path):
    def load_text(text, *options):
        (tmp_path / "a.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return Labels.load(tmp_path / "a.csv", *options)

    return load_text


@pytest.mark.parametrize("variant", TEXT_VARIANTS)
def test_text_variants_give_equal_labels(tmp_path, variant):
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(TEXT_VARIANTS[variant].encode()))
    assert_expected_labels(tmp_path / "a.csv.gz")


def make_table():
    teff, logg, feh = np.transpose(VALUES)
    logg = MaskedColumn(np.nan_to_num(logg), mask=np.isnan(logg))
    return Table({"SPECOBJID": list(map(str, IDS)), "TEFF": teff, "LOGG": logg, "FE_H": feh})


@pytest.mark.parametrize("format", ["fits", "votable", "ascii.ecsv", "ascii.ipac", "parquet"])
def test_format_is_detected_from_content(tmp_path, format):
    if format == "parquet":
        pytest.importorskip("pyarrow")
    make_table().write(tmp_path / "labels", format=format)
    assert_expected_labels(tmp_path / "labels")
    assert load_table(tmp_path / "labels").colnames == make_table().colnames


def test_parquet_without_astropy_metadata_keeps_exact_ids(tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    columns = {"targetid": [IDS[1], None], "teff": [None, 5000.0], "name": ["a", "b"]}
    parquet.write_table(arrow.table(columns), tmp_path / "a.parquet")
    labels = Labels.load(tmp_path / "a.parquet")
    assert labels.keys == {"targetid": [str(IDS[1]), ""], "star": ["a", "b"]}
    assert_allclose(labels.values[:, 0], [nan, 5000])


def test_excel_sheet_with_label_header_is_selected(tmp_path):
    workbook = pytest.importorskip("openpyxl").Workbook()
    for row in ["My stars"], [], HEADER.split(","), *make_table().filled(-9999).as_array().tolist():
        workbook.active.append(row)
    workbook.create_sheet("Notes", 0).append(["Teff", "is from the infrared flux method"])
    workbook.save(tmp_path / "a.xlsx")
    assert_expected_labels(tmp_path / "a.xlsx")


def test_in_memory_tables_load_without_mutation():
    original = make_table()
    for source in original, original.filled(nan).as_array(), lsu.read_labels(original):
        assert_expected_labels(source)
    assert_expected_labels(
        {"specobjid": IDS, "teff": [5777, 6100.5], "logg": [4.438, None], "feh": [-0.25, 0.125]}
    )
    assert original.colnames == make_table().colnames


@pytest.mark.parametrize(
    "columns",
    [
        {"teff": [5.0, -9999] * u.kK, "e_Teff": [100, 1] * u.K},
        {"Teff [kK]": [5.0, 0], "teff_err": [0.1, 1]},
        {"log_Teff": [np.log10(5000), -99], "e_logTeff": [0.02 / np.log(10), 1]},
        {"teff": Masked([5000, 7000] * u.K, [False, True]), "teffunc": [100, 100]},
        {"teff": [np.log10(5000), nan] * u.dex(u.K), "teff_error": [100, 1] * u.K},
    ],
)
def test_teff_is_converted_to_kelvin(columns):
    labels = Labels.load(QTable(columns))
    assert_allclose([labels.values[:, 0], labels.errors[:, 0]], [[5000, nan], [100, nan]])


@pytest.mark.parametrize("sentinel", [-9999, 9999, 99999, -999, -99.99, -9.999, nan, np.inf])
def test_sentinels_are_missing(sentinel):
    names = ["teff", "logg", "feh", "alpha_fe"]
    columns = {name: np.float32([sentinel, 4000 if name == "teff" else 0]) for name in names}
    assert np.isnan(Labels.load(columns, names).values).tolist() == [[True] * 4, [False] * 4]


def test_custom_labels_and_column_mapping_are_read():
    source = {"T": [5e3], "dT": [50], "[alpha/Fe]": [0.2], "Age": [2] * u.Gyr, "n": ["a"], "v": [3]}
    mapping = {"teff": "T", "teff_err": "dT", "star": "n", "rv": "v"}
    labels = lsu.read_labels(source, ["Teff", "alpha_fe", "age"], mapping)
    assert dict(labels[0]) == {
        "star": "a",
        "teff": 5000 * u.K,
        "teff_err": 50 * u.K,
        "alpha_fe": 0.2 * u.dex,
        "age": 2 * u.Gyr,
        "rv": 3 * u.km / u.s,
    }


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"RV": [30e3, -9999] * (u.m / u.s)}, [30, nan]),
        ({"rv": [12, -9999], "z": [0, 1e-4]}, [12, 29.9777]),
        ({"z": [14.2, 0.5]}, [nan, nan]),
        ({"HELIO_RV": [14.2, 0.5]}, [nan, nan]),
    ],
)
def test_velocity_columns_are_converted_to_km_per_second(columns, expected):
    labels = Labels.load({"id": ["a", "b"], **columns}, names=())
    assert labels.values.shape == (2, 0)
    assert_allclose(labels.velocity, expected, rtol=1e-5)


@pytest.mark.parametrize("row", ["0,0,0", "-1,-1,-1", "1,1,1", ",0,0", "-1,0,0", "-9999,-1,-1"])
@pytest.mark.parametrize("names", [None, ["logg", "feh"]])
def test_placeholder_rows_are_missing(load_labels, row, names):
    labels = load_labels(
        f"id,teff,logg,feh,feh_err\na,{row},0.1\nb,4000,0,0,0.1\nc,,4.5,0,0.1\n", names
    )
    assert_allclose(labels.values[:, -2:], [[nan, nan], [0, 0], [4.5, 0]])
    assert_allclose(labels.errors[:, -1], [nan, 0.1, 0.1])


def test_placeholders_are_detected_with_one_label_or_without_teff(load_labels):
    assert_allclose(load_labels("teff,feh\n0,0\n5000,0\n,0\n", ["feh"]).values.T, [[nan, 0, 0]])
    assert_allclose(load_labels("logg,feh\n-1,-1\n0,-1\n4,0\n").values[:, 1], [nan, -1, 0])
    assert load_labels("id,teff,feh\na,hot,0\n", ["feh"]).values == 0


def test_velocities_in_meters_per_second_require_a_unit(load_labels):
    rows = "a,5000,12500\nb,5000,-400\nc,5000,0\nd,5000,-350000\n"
    with pytest.raises(LabelError, match=r"probably in m/s.*'rv \(m/s\)'"):
        load_labels("id,teff,rv\n" + rows)
    assert load_labels("id,teff,rv (m/s)\n" + rows).velocity.tolist() == [12.5, -0.4, 0, -350]
    assert load_labels("id,teff,rv\na,5000,1017\nb,5000,-300\nc,5000,20\n").velocity[0] == 1017


@pytest.mark.parametrize("max_fraction", [1e-4, 0.002, 0.04])
def test_metal_fraction_is_not_read_as_redshift(max_fraction):
    z = np.geomspace(max_fraction / 100, max_fraction, 30)
    table = {"id": np.arange(30), "teff": np.full(30, 5000), "Z": z}
    assert np.isnan(Labels.load(table).velocity).all()
    explicit = Labels.load(table, columns={"redshift": "Z"})
    assert_allclose(explicit.velocity, z * 299792.458, rtol=0.03)
    signed = Labels.load(table | {"Z": (z / max_fraction - 0.5) * 1e-4})
    assert_allclose(signed.velocity[-1], 14.99, atol=0.01)


def test_fuzzed_tables_load_or_raise_label_error(load_labels):
    rng = np.random.default_rng(0)
    tokens = [
        *'\n\r\t ,;|"#.-+e0²',
        "1e999",
        "nan",
        "9" * 5000,
        "(m/s)",
        "[K]",
        "rv",
        "z",
        "file",
        "\0",
    ]
    seeds = [
        *TEXT_VARIANTS.values(),
        "file,id,log_teff,e_teff,z\na.fits,7,3.7,0.1,1e-4\nb.fits,a,3.8,,0\n",
    ]
    seeds.append("plate mjd fiberid teff rv\n266 51602 31 5000 12\n266 51602 32 6000 -3\n")
    loaded_count, start = 0, time.process_time()
    tracemalloc.start()
    for _ in range(FUZZ_CASE_COUNT):
        text = seeds[rng.integers(len(seeds))]
        for offset in rng.integers(len(text), size=rng.integers(1, 5)):
            text = (
                text[:offset] + tokens[rng.integers(len(tokens))] + text[offset + rng.integers(3) :]
            )
        with suppress(LabelError):
            labels = load_labels(text)
            labels.match({"id": ["a", "7"], "file": ["a.fits", "b.fits"], "specobjid": IDS})
            assert labels.duplicates.merged < len(labels)
            assert not np.isinf(labels.values).any()
            loaded_count += 1
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 0.1 < loaded_count / FUZZ_CASE_COUNT < 0.9
    assert peak < 50e6
    assert time.process_time() - start < 0.1 * FUZZ_CASE_COUNT


def test_thousands_separators_are_removed_from_ids(load_labels):
    for text in "obsid;logg\n101.001;4,5\n", 'obsid,logg\n"101,001",4.5\n':
        assert load_labels(text).keys == {"obsid": ["101001"]}


def test_irregular_rows_after_the_first_chunk_are_parsed(load_labels):
    text = "id,note,teff\n" + "".join(f"{n},x,{4000 + n}\n" for n in range(2500))
    assert load_labels(text + '2500,"a,b",6500\n').values[:, 0].tolist() == list(range(4000, 6501))
    with pytest.raises(LabelError, match="Line 2502 has 4 values"):
        load_labels(text + "2500,a,7,6500\n")


def test_rows_with_missing_values_keep_their_index(load_labels):
    labels = load_labels("file,teff\na.fits,\nb.fits,n/a\nc.fits,5000\n")
    assert_allclose(labels.values[:, 0], [nan, nan, 5000])
    assert load_labels("# n T\na 5000\n", None, {"teff": "T"}).values == 5000
    assert not load_labels("teff\n5000\n6000\n").has_keys


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        (HEADER, "no rows"),
        (BODY, "Add a header"),
        ("id,ELODIE_TEFF,ELODIE_LOGG\n1,5000,4\n", "no column for teff, logg or feh"),
        ("id,teff_a,teff_b\n1,5000,5100\n", "Several columns could be teff"),
        ("id,teff,teff\n1,5000,5100\n", "Several columns are called"),
        ("id,teff\n1,3.76\n", "is a possible teff"),
        ("id,teff\na,about 5000\nb,5000\n", "'about 5000', which is not a number"),
        (CSV + "1,5000\n", "Line 4 has 2 values"),
        ("specobjid,teff\n3.31243E+18,5000\n", "rounded"),
        (CSV.encode("utf-16"), "UTF-8"),
        (b"SIMPLE  = T", "complete CSV"),
    ],
)
def test_invalid_text_raises_label_error(load_labels, text, message):
    with pytest.raises(LabelError, match=message):
        load_labels(text)


def test_invalid_arguments_and_row_limit_raise_label_error(load_labels, monkeypatch):
    for arguments, message in [
        (("lost.csv",), "does not exist"),
        ((np.ones((3, 3)),), "no names"),
        (({"specobjid": [3.3e18], "teff": [5000]},), "rounded"),
        ((make_table(), ["age"]), "no column for age"),
        ((make_table(), None, {"teff": "T"}), "no column 'T'"),
        ((make_table(), None, {"tef": "LOGG"}), "names 'tef'"),
    ]:
        with pytest.raises(LabelError, match=message):
            Labels.load(*arguments)
    monkeypatch.setattr(tables, "MAX_TEXT_ROWS", 1)
    with pytest.raises(LabelError, match="over 1 rows"):
        load_labels(CSV)
