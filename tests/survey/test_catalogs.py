import csv
import inspect
import json
import os
import shutil
from urllib.parse import unquote

import astropy.units as u
import numpy as np
import pytest
from astropy.io import fits, votable
from astropy.io.votable.ucd import check_ucd
from astropy.table import QTable, Table
from astropy.utils.exceptions import AstropyUserWarning
from click.testing import CliRunner

import stellarlsu as lsu
from stellarlsu.cli import main
from stellarlsu.errors import InputError, OutputExistsError
from stellarlsu.io.options import ReadKeywords
from stellarlsu.survey import run
from stellarlsu.survey.escaping import percent_encode

FORMATS = ["fits", "ecsv", "csv", "vot", "parquet"]
SPECIAL_NAMES = ["#1", "+x", '=HYPERLINK("x")', "@a, b", "a<b>&'c'", "αCen %41", "星 é"]


def read_catalog(path):
    if ".vot" not in path.suffixes:
        return QTable.read(path)
    # VOTable columns are always masked, and astropy has no masked dex quantity.
    with pytest.warns(AstropyUserWarning, match="kept as a MaskedColumn"):
        return QTable.read(path, format="votable", use_names_over_ids=True)


@pytest.fixture
def write_text_spectrum(survey):
    def write(path):
        np.savetxt(path, np.c_[survey.spectra.spectral_axis.value, survey.spectra.data[0]], "%.6f")

    return write


@pytest.mark.parametrize("extension", [*FORMATS, "FITS.gz", "vot.gz"])
def test_catalog_round_trips_exactly(
    survey, assert_catalog_equal, tmp_path, monkeypatch, extension
):
    monkeypatch.setattr(run, "ROWS_PER_TABLE", 30)
    path = tmp_path / f"stars.{extension}"
    summary = lsu.predict_survey(survey.directory, survey.model, path)
    assert [entry.name for entry in tmp_path.iterdir()] == [path.name]
    assert (summary.rows, summary.unreadable) == (len(survey.files), 1)
    table = QTable.read(path, format="fits") if extension == "FITS.gz" else read_catalog(path)
    assert_catalog_equal(table)
    if extension.startswith("vot"):
        table = Table.read(path, format="votable")
    if extension != "csv":
        for name in table.colnames:
            assert table[name].unit == survey.table[name].unit
        assert table["logg"].unit == u.dex(u.cm / u.s**2)
    result = CliRunner().invoke(main, ["evaluate", str(path), "--labels", str(survey.labels)])
    expected = lsu.evaluate(survey.table, survey.labels)
    assert expected.loc["teff"]["n"] == len(survey.files) - 1
    assert "\n".join(expected.pformat(max_width=-1)) in result.output


@pytest.mark.parametrize("extension", FORMATS)
def test_sparse_cards_and_coordinates_round_trip(
    survey, assert_catalog_equal, tmp_path, monkeypatch, extension
):
    monkeypatch.setattr(run, "ROWS_PER_TABLE", 8)
    files = [shutil.copy(file, tmp_path) for file in survey.files[:24]]
    for index, file in enumerate(files):
        with fits.open(file, mode="update") as hdus:
            hdus[0].header.update(
                {"NIGHT": 2**60 + index, "MIXED": index if index < 20 else f"night {index}"}
            )
            if index > 17:
                hdus[0].header.update({"RA": 10.0 + index, "DEC": -5.25, "2ND-FWHM": 1 / 3})
    keep, path = ["NIGHT", "MIXED", "2ND-FWHM"], tmp_path / f"stars.{extension}"
    lsu.predict_survey(files, survey.model, path, keep=keep)
    expected = survey.model.predict(files, keep=keep)
    assert expected["NIGHT"][3] == 2**60 + 3
    assert np.isnan(expected["2ND-FWHM"][0])
    assert_catalog_equal(read_catalog(path), expected)


def test_predict_survey_accepts_every_predict_keyword():
    accepted = {*inspect.signature(lsu.predict_survey).parameters, *ReadKeywords.__optional_keys__}
    assert set(inspect.signature(lsu.Model.predict).parameters) - accepted == {"self"}


def test_catalog_records_ucds_and_options(survey, tmp_path):
    for extension in "fits", "vot":
        lsu.predict_survey(survey.files[0], survey.model, tmp_path / f"a.{extension}", medium="air")
    header = fits.getheader(tmp_path / "a.fits", 1)
    column_numbers = range(1, header["TFIELDS"] + 1)
    ucds = {header[f"TTYPE{number}"]: header[f"TUCD{number}"] for number in column_numbers}
    document = votable.parse(tmp_path / "a.vot", verify="exception")
    assert ucds == {field.name: field.ucd for field in document.get_first_table().fields}
    assert ucds["teff_err"] == "stat.error;phys.temperature.effective"
    assert all(check_ucd(ucd, check_controlled_vocabulary=True) for ucd in ucds.values())
    infos = {info.name: info.value for info in document.resources[0].infos}
    assert json.loads(header["OPTIONS"]) == {"medium": infos["medium"]} == {"medium": "air"}
    assert header["RV_FRAME"] == infos["rv_frame"] == survey.table.meta["rv_frame"]


def test_skipped_files_are_counted(survey, tmp_path):
    shutil.copy(survey.files[0], tmp_path)
    for name in "README", "plot.png":
        (tmp_path / name).write_text("no spectrum")
    for output in [], ["-o", tmp_path / "a.fits"]:
        result = run_predict(survey, tmp_path, *output)
        assert result.exit_code == 0
        assert f"Skipped 2 files without a spectrum, such as {tmp_path / 'README'}" in result.output


def test_broken_links_give_one_row_each(survey, tmp_path):
    (directory := tmp_path / "in").mkdir()
    shutil.copy(survey.files[0], directory / "star1.fits")
    (directory / "loop.fits").symlink_to("loop.fits")
    (tmp_path / "list").write_text("in\nin/star[1].fits\n")
    summary = lsu.predict_survey(f"@{tmp_path / 'list'}", survey.model, tmp_path / "a.fits")
    assert (summary.rows, summary.unreadable, summary.to_retry) == (3, 2, 0)


def test_catalog_records_provenance(survey, tmp_path):
    for extension in FORMATS:
        lsu.predict_survey(survey.files[0], survey.model, tmp_path / f"a.{extension}")
    for extension in "ecsv", "parquet":
        assert dict(read_catalog(tmp_path / f"a.{extension}").meta) == survey.table.meta
    with fits.open(tmp_path / "a.fits") as hdus:
        hdus.verify("exception")
        header = hdus[1].header
    assert header["MODEL"] == survey.model.name
    assert f"stellarlsu {lsu.__version__}" in header["SOFTWARE"]
    assert header["FLAG128"] == f"UNREADABLE: {lsu.Flag.UNREADABLE.meaning}"
    assert (header["TUNIT3"], header["TCOMM7"]) == ("K", "Surface gravity [dex(cm / s2)]")
    infos = votable.parse(tmp_path / "a.vot", verify="exception").resources[0].infos
    assert {info.name: info.value for info in infos}["model"] == survey.model.name


@pytest.mark.parametrize("extension", FORMATS)
def test_special_characters_in_file_names_are_escaped(
    survey, write_text_spectrum, tmp_path, monkeypatch, extension
):
    monkeypatch.chdir(tmp_path)
    names = [f"{name}.txt" for name in SPECIAL_NAMES]
    unprintable_names = ["line\nbreak.txt", os.fsdecode(b"latin\xe9.txt")]
    for name in names + unprintable_names:
        write_text_spectrum(name)
    path = tmp_path / f"stars.{extension}"
    lsu.predict_survey(names + unprintable_names, survey.model, path)
    table = read_catalog(path)
    files = [str(name) for name in table["file"]]
    assert np.ptp(np.asarray(table["teff"])) < 0.01
    if extension == "fits":
        assert "".join(files).isascii()
        assert [
            unquote(name, errors="surrogateescape") for name in files
        ] == names + unprintable_names
        return
    assert [name.removeprefix("./") for name in files[:-2]] == names
    assert files[-2:] == [r"line\nbreak.txt", r"latin\udce9.txt"]
    labels = {"file": names, "teff": 5000.0 + np.arange(len(names))}
    assert lsu.evaluate(path, labels).loc["teff"]["n"] == len(names)
    if extension == "csv":
        with path.open(encoding="utf-8") as file:
            assert not [row for row in csv.reader(file) if {row[0][0], row[1][0]} & set("=+-@")]


def test_percent_encoding_is_reversible():
    rng = np.random.default_rng(0)
    for _ in range(500):
        text = "".join(rng.choice(list("%%%4aF g/é星\n"), 8))
        assert unquote(percent_encode(text)) == text
    assert percent_encode("100% of a/b.fits") == "100% of a/b.fits"


def test_output_is_validated_before_model_is_read(survey, tmp_path):
    (invalid_model := tmp_path / "model.asdf").write_text("not a model")
    with pytest.raises(InputError, match=r"End it in \.fits"):
        lsu.predict_survey(survey.directory, invalid_model, tmp_path / "stars.txt")
    with pytest.raises(InputError, match=r"Cannot write.*too long"):
        lsu.predict_survey(survey.directory, invalid_model, tmp_path / f"{'x' * 245}.fits")
    (path := tmp_path / "stars.csv").write_text("existing content")
    with pytest.raises(OutputExistsError):
        lsu.predict_survey(survey.directory, survey.model, path)
    assert path.read_text() == "existing content"
    assert lsu.predict_survey(survey.files[0], survey.model, path, overwrite=True).rows == 1


def test_catalog_in_input_directory_is_replaced_but_spectrum_is_not(survey, tmp_path):
    star = shutil.copy(survey.files[0], tmp_path)
    for _ in range(2):
        summary = lsu.predict_survey(tmp_path, survey.model, tmp_path / "a.fits", overwrite=True)
        assert summary.rows == 1
    with pytest.raises(InputError, match="both an input and the output"):
        lsu.predict_survey(star, survey.model, star, overwrite=True)
    assert lsu.read(star).shape == survey.spectra.shape[1:]


def test_velocity_table_is_joined_by_id(survey, tmp_path):
    ids = survey.table["id"][:2]
    # Close to the true values, since a velocity inconsistent with the lines is ignored.
    supplied = (survey.table["rv"][:2].value.round() + 2).tolist()
    options = {"radial_velocity": {"obsid": ids[::-1], "rv": supplied[::-1]}}
    lsu.predict_survey(survey.files[:2], survey.model, tmp_path / "a.ecsv", **options)
    assert read_catalog(tmp_path / "a.ecsv")["rv"].value.tolist() == supplied
    with pytest.raises(InputError, match="by row"):
        lsu.predict_survey(
            survey.files[:2], survey.model, tmp_path / "b.ecsv", radial_velocity=[1, 2] * u.km / u.s
        )


def run_predict(survey, *arguments):
    return CliRunner().invoke(main, ["predict", *map(str, arguments), "--model", survey.model_file])


def test_command_prints_table(survey):
    result = run_predict(survey, survey.files[0])
    assert result.exit_code == 0
    assert result.stdout.startswith(str(survey.table["id"][0]))
    assert f"{survey.table['teff'][0].value:.0f} ± " in result.stdout
    result = run_predict(survey, *survey.files[50:52])
    assert result.exit_code == 3
    assert "NO_ESTIMATE, UNREADABLE" in result.stdout


def test_command_combines_spectra(survey, tmp_path):
    files, output = survey.files[:2], tmp_path / "a.ecsv"
    assert run_predict(survey, *files, "-o", output, "--combine").exit_code == 0
    assert list(read_catalog(output)["id"]) == [survey.table["id"][0]]
    assert read_catalog(output).meta["options"] == {"combine": "all"}
    assert 'give "all" instead' in run_predict(survey, "--combine", *files).stderr


def test_command_reports_unreadable_files(survey, assert_catalog_equal, tmp_path):
    result = run_predict(survey, survey.directory, "-o", tmp_path / "a.ecsv", "--progress")
    assert result.exit_code == 3
    assert "161 rows, 160 with an estimate" in result.stdout
    assert "1 UNREADABLE" in result.stdout
    assert "spec-050b.fits" in result.stdout
    assert_catalog_equal(tmp_path / "a.ecsv")


@pytest.mark.parametrize("content", [b"", b"SIMPLE  =  T", b"Dear colleague,\nhello.\n"])
def test_command_fails_without_readable_file(survey, tmp_path, content):
    (tmp_path / "bad.fits").write_bytes(content)
    result = run_predict(survey, tmp_path / "bad.fits", "-o", tmp_path / "a.fits")
    assert result.exit_code == 1
    assert "Cannot read" in result.stderr
    assert [entry.name for entry in tmp_path.iterdir()] == ["bad.fits"]


def test_summary_reports_assumed_vacuum(survey, write_text_spectrum, tmp_path):
    write_text_spectrum(star := tmp_path / "star.txt")
    assert "83 km/s" in run_predict(survey, star).stderr
    files, path = [star, survey.files[0]], tmp_path / "a.fits"
    assert lsu.predict_survey(files, survey.model, path).assumed_vacuum == 1
    for supplied in {"medium": "vacuum"}, {"radial_velocity": 5 * u.km / u.s}:
        summary = lsu.predict_survey(files, survey.model, path, overwrite=True, **supplied)
        assert summary.assumed_vacuum == 0
