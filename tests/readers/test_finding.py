from pathlib import Path

import numpy as np
import pytest
from astropy.table import Table

from stellarlsu.errors import InputError
from stellarlsu.io import finding
from stellarlsu.io.finding import find_files

SPECTRUM_TEXT = "".join(f"{5000 + index} 1.{index}\n" for index in range(30))
SPECTRUM_PATHS = ["in/a.fits.gz", "in/b[1].fits", "in/c.txt", "in/night/d.fits"]
NON_SPECTRUM_NAMES = [
    "README",
    "notes.md",
    "m.asdf",
    "p.PNG",
    ".hidden.fits",
    ".git/x",
    "redrock-1.fits",
]


@pytest.fixture(autouse=True)
def input_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path in map(
        Path, [*reversed(SPECTRUM_PATHS), *(f"in/{name}" for name in NON_SPECTRUM_NAMES)]
    ):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(SPECTRUM_TEXT if path.as_posix() in SPECTRUM_PATHS else "Not a spectrum.")


def list_file_paths(spec, **options):
    return [path.as_posix() for path in find_files(spec, **options)]


@pytest.mark.parametrize("spec", ["in", Path("in"), "in/*", "in/**", "in/**/*", SPECTRUM_PATHS])
def test_directory_pattern_and_list_yield_same_files(spec, monkeypatch):
    monkeypatch.setattr(finding, "_SORT_RUN_LENGTH", 2)
    assert list_file_paths(spec) == SPECTRUM_PATHS


def test_input_order_and_explicit_paths_are_preserved():
    assert list_file_paths(iter(["in/night", "in/README", "in/*.gz"])) == [
        SPECTRUM_PATHS[3],
        "in/README",
        SPECTRUM_PATHS[0],
    ]


def test_directory_walk_skips_exclusions_lists_and_symlink_loops():
    Path("in/labels.csv").touch()
    Path("in/files.txt").write_text("a.fits.gz\n")
    Path("in/night/back").symlink_to("..")
    assert list_file_paths("in", exclude=[Path("in/labels.csv").resolve(), None]) == SPECTRUM_PATHS


@pytest.mark.parametrize("spec", ["@in/files.txt", "in/files.txt"])
@pytest.mark.parametrize("prefix", ["", "in/"])
def test_list_entries_resolve_against_list_or_working_directory(spec, prefix):
    lines = [
        "\ufeff# comment",
        f'"{prefix}c.txt"',
        "",
        f"{prefix}missing.fits ",
        f"{prefix}night/*.fits",
    ]
    Path("in/files.txt").write_text("\r\n".join(lines), "utf-8")
    assert list_file_paths(spec) == ["in/c.txt", "in/missing.fits", "in/night/d.fits"]


def test_ambiguous_filenames_are_classified_by_content():
    names = [
        "in/README.dat",
        "in/__night/a.txt",
        "in/__x.txt",
        "in/emline-a.txt",
        "in/qso_cand-1.txt",
    ]
    Path("in/__night").mkdir()
    for name in [*names, "in/c.txt~", "in/e.txt.part"]:
        Path(name).write_text(SPECTRUM_TEXT)
    skipped_paths = []
    assert list_file_paths("in", on_skip=skipped_paths.append) == sorted(names + SPECTRUM_PATHS)
    expected_names = {name for name in NON_SPECTRUM_NAMES if not name.startswith(".")}
    assert {path.name for path in skipped_paths} == expected_names | {"c.txt~", "e.txt.part"}


def test_pipeline_tables_are_skipped():
    rows = np.arange(50)
    table = Table({"TARGETID": 5000 + rows, "Z": rows * 1e-5, "OII_FLUX": 1.0 + rows})
    table["COEFF"], table["WAVEMIN"] = np.ones((50, 10)), 3800.0 + rows
    for name in "redrock-2.fits", "emline-2.fits", "spZbest-0266-51602.fits":
        table.write(f"in/{name}")
    assert list_file_paths("in") == SPECTRUM_PATHS


def test_list_brackets_are_literal_unless_range():
    Path("in/b1.fits").touch()
    Path("list").write_text("in/b[1].fits\nin/[a-c].txt\nin/[c].txt\nin/*.none\n")
    assert list_file_paths("@list") == ["in/b[1].fits", "in/c.txt", "in/[c].txt", "in/*.none"]


def test_files_are_yielded_lazily():
    assert next(find_files(["in", "missing"])).name == "a.fits.gz"


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("missing.fits", "does not exist"),
        ("in/*.dat", "No spectrum files"),
        ("empty", "No spectrum files"),
        ("@missing.txt", "Cannot read the list"),
        ("", "is empty"),
        ([3], "Expected a file name"),
    ],
)
def test_no_match_raises_input_error(spec, message):
    Path("empty").mkdir()
    with pytest.raises(InputError, match=message):
        list_file_paths(spec)
