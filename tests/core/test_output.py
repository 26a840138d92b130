"""Output files are written atomically, and never replace an input."""

from pathlib import Path

import numpy as np
import pytest
from astropy.table import Table

from stellarlsu.errors import InputError, OutputExistsError
from stellarlsu.io import output as output_module
from stellarlsu.io.options import ReadOptions
from stellarlsu.io.output import OutputFile

IS_INPUT = "both an input and the output"


def make_output(path, *, overwrite=True, inputs=(), spectra=None, options=None):
    return OutputFile(path, overwrite=overwrite, inputs=inputs, spectra=spectra, options=options)


@pytest.fixture(autouse=True)
def spectrum_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("night/deep").mkdir(parents=True)
    for name in "night/a.csv", "night/deep/b.csv":
        np.savetxt(name, np.c_[np.arange(5000, 5050), np.ones(50)], delimiter=",")
    Path("files.lst").write_text("night/a.csv\nnight/deep\n")


@pytest.fixture(params=["absolute", "symbolic link", "hard link", "linked directory"])
def make_alias(request):
    """Return a function that gives another path to the same file."""

    def create_alias(name):
        path, alias = Path(name).absolute(), Path("alias")
        match request.param:
            case "absolute":
                return path
            case "symbolic link":
                alias.symlink_to(path)
            case "hard link":
                alias.hardlink_to(path)
            case "linked directory":
                alias.symlink_to(path.parent)
                return alias / path.name
        return alias

    return create_alias


@pytest.mark.parametrize(
    "spectra",
    ["night/deep/b.csv", "night", "night/**/*.csv", "night/*", "files.lst", "@files.lst"],
)
def test_spectrum_is_rejected_as_output(spectra, make_alias):
    with pytest.raises(InputError, match=IS_INPUT):
        make_output(make_alias("night/deep/b.csv"), spectra=["night/a.csv", spectra])


@pytest.mark.parametrize("spectra", ["files.lst", "@files.lst"])
def test_list_file_is_rejected_as_output(spectra):
    with pytest.raises(InputError, match=IS_INPUT):
        make_output("files.lst", spectra=spectra)


def test_unreadable_spectrum_in_directory_is_rejected_as_output():
    Path("night/truncated.fits").write_bytes(b"SIMPLE  =")
    with pytest.raises(InputError, match=IS_INPUT):
        make_output("night/truncated.fits", spectra="night")


def test_plain_input_is_rejected_through_an_alias_on_either_side(make_alias):
    Path("model.asdf").touch()
    alias = make_alias("model.asdf")
    for output, source in (alias, "model.asdf"), ("model.asdf", alias):
        with pytest.raises(InputError, match=IS_INPUT):
            make_output(output, inputs=[None, {"teff": [1]}, "missing.csv", source])


@pytest.mark.parametrize("has_file_column", [True, False])
@pytest.mark.parametrize("keyword", ["radial_velocity", "priors", "combine"])
def test_option_table_is_rejected_as_output(keyword, has_file_column):
    columns = {"radial_velocity": {"rv": [1.0]}, "priors": {"logg": [2.0], "logg_err": [0.1]}}
    file_column = {"file": ["a.csv"]} if has_file_column else {}
    Table(columns.get(keyword, {"star": ["Vega"]}) | file_column).write("table.ecsv")
    options = ReadOptions.from_keywords(**{keyword: "table.ecsv"})
    with pytest.raises(InputError, match=IS_INPUT):
        make_output("table.ecsv", spectra="night", options=options)


@pytest.mark.parametrize("name", ["night/stars.csv", "night/stars.fits"])
def test_earlier_catalog_in_input_directory_is_replaceable_unless_named(name):
    Table({"id": ["a"], "snr": [50.0], "flags": [0], "reason": ["-"]}).write(name)
    assert make_output(name, spectra="night").path == Path(name)
    with pytest.raises(InputError, match=IS_INPUT):
        make_output(name, spectra=["night", name])


@pytest.mark.parametrize("name", ["night/model.asdf", "night/fit.png", "other.csv"])
def test_file_that_is_not_read_is_replaceable(name):
    Path(name).write_text("old")
    with make_output(name, spectra="night").write_atomically() as temporary_path:
        temporary_path.write_text("new")
    assert Path(name).read_text() == "new"


def test_inputs_are_not_listed_for_a_new_output(monkeypatch):
    monkeypatch.setattr(output_module, "SpectrumLoader", None)
    assert make_output("new.fits", spectra="night").path == Path("new.fits")


def test_iterator_of_spectra_is_rejected():
    with pytest.raises(TypeError, match="iterator"):
        make_output("new.fits", spectra=iter(["night"]))


def test_existing_file_requires_overwrite():
    with pytest.raises(OutputExistsError, match="--overwrite"):
        make_output("files.lst", overwrite=False)


@pytest.mark.parametrize(
    ("path", "message"), [("night", "is a directory"), ("absent/a.csv", "does not exist")]
)
def test_unwritable_path_is_rejected(path, message):
    with pytest.raises(InputError, match=message):
        make_output(path)


def test_failed_write_preserves_the_old_file():
    def write_partially():
        with make_output("files.lst").write_atomically() as temporary_path:
            temporary_path.write_text("partial")
            raise KeyboardInterrupt

    expected_files = sorted(Path().iterdir())
    with pytest.raises(KeyboardInterrupt):
        write_partially()
    assert Path("files.lst").read_text().startswith("night/a.csv")
    assert sorted(Path().iterdir()) == expected_files


def test_only_stale_temporary_files_are_removed():
    stale, unrelated = Path(".0123abcd.out[1].csv"), Path(".notes.out[1].csv")
    stale.touch()
    unrelated.touch()
    make_output("out[1].csv").remove_stale_temporary_files()
    assert (stale.exists(), unrelated.exists()) == (False, True)
