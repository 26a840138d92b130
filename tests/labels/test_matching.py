import pickle

import numpy as np
import pytest
from survey_files import make_specobjid

from stellarlsu.core.rechunk import concatenate
from stellarlsu.errors import LabelError
from stellarlsu.io.finding import find_files
from stellarlsu.io.labels import Labels
from stellarlsu.io.reading import read_batch


def make_labels(**keys):
    row_count = len(next(iter(keys.values())))
    return Labels.load({"teff": 5000 + np.arange(row_count), **keys})


SDSS = {"id": ["0266-51602-0031"], "plate_mjd_fiber": ["0266-51602-0031"], "file": ["x.fits"]}
LAMOST = {"id": ["101001"], "obsid": ["101001"], "file": ["d/spec-55859-F59_sp01-001.fits.gz"]}


@pytest.mark.parametrize(
    ("keys", "identifiers"),
    [
        ({"plate": [1, 266], "MJD": [51602] * 2, "fiberID": [31, 31]}, SDSS),
        ({"specobjid": [5, make_specobjid(266, 51602, 31, run2d=700)]}, SDSS),
        ({"specobjid": [5, 266 << 48 | 51602 << 32 | 31 << 22]}, SDSS),
        ({"id": ["a", "266-51602-31"]}, SDSS),
        ({"obsid": [1.0, 101001.0]}, LAMOST),
        ({"obsid": [1, 101001]}, {"id": [101001]}),
        ({"id": [b"1", b"101001 "]}, LAMOST),
        ({"lmjd": [55859] * 2, "planid": ["F59"] * 2, "spid": [2, 1], "fiberid": [1, 1]}, LAMOST),
        ({"filename": ["a", "spec-55859-F59_sp01-001"]}, LAMOST),
        ({"file": ["a", "C:\\old\\SPEC-55859-F59_sp01-001.FITS"]}, LAMOST),
        ({"file": ["J04.1.fits", "J04.2.fits"]}, {"id": ["J04.2"], "file": ["J04.2.txt"]}),
        ({"file": ["n1/a.fits", "n2/a.fits"]}, {"id": ["a"], "file": ["/d/n2/a.fits"]}),
        ({"id": [2, 1], "file": ["1.fits", "2.fits"]}, {"id": ["2"], "file": ["2.fits"]}),
        ({"name": ["Vega", "hd 1"]}, {"id": ["x"], "object": ["HD1"]}),
        ({"file": ["a.txt", "Boötes 1.txt"]}, {"id": ["x"], "file": ["Boo\u0308tes\xa01.txt"]}),
        ({"designation": ["J2", "LAMOST J1"]}, {**LAMOST, "star": ["J1"]}),
    ],
)
def test_each_key_type_matches_its_row(keys, identifiers):
    assert make_labels(**keys).match(identifiers).tolist() == [1]


@pytest.mark.parametrize(
    ("keys", "identifiers"),
    [
        ({"obsid": [5], "id": [101001]}, LAMOST),
        ({"file": ["other.fits"], "id": [101001]}, LAMOST),
        ({"obsid": [5], "designation": ["J1"]}, {**LAMOST, "star": ["J1"]}),
        ({"obsid": [10100]}, LAMOST),
        ({"id": ["", "a"]}, {"id": [""]}),
        ({"file": ["n1/a.fits", "n2/a.fits"]}, {"id": ["a"], "file": ["n3/a.fits"]}),
    ],
)
def test_unlisted_spectrum_matches_no_row(keys, identifiers):
    assert make_labels(**keys).match(identifiers).tolist() == [-1]


FILE = LAMOST["file"][0]
TEXT = {"id": ["vega"], "file": ["vega.txt"]}


@pytest.mark.parametrize(
    ("keys", "identifiers"),
    [
        ({"obsid": [101001, 5], "file": ["other.fits", FILE]}, LAMOST),
        ({"obsid": [7, 5], "file": ["other.fits", FILE]}, LAMOST),
        ({"id": [101001, 101002], "file": ["other.fits", FILE]}, LAMOST),
        ({"id": ["vega", "deneb"], "file": ["deneb.txt", "vega.txt"]}, TEXT),
        ({"specobjid": [5, make_specobjid(266, 51602, 32)], "file": ["y.fits", "x.fits"]}, SDSS),
    ],
)
def test_contradicting_id_and_file_raise_label_error(keys, identifiers):
    with pytest.raises(LabelError, match="file columns name different spectra: row 2 gives"):
        make_labels(**keys).match(identifiers)


@pytest.mark.parametrize(
    ("keys", "identifiers"),
    [
        ({"obsid": [5, 101001], "file": ["other.fits", "renamed.fits"]}, LAMOST),
        ({"obsid": ["5", ""], "file": ["other.fits", FILE]}, LAMOST),
        ({"id": ["HD 197345", "HD 172167"], "file": ["deneb.txt", "vega.txt"]}, TEXT),
        (
            {
                "specobjid": [5, make_specobjid(266, 51602, 31, run2d=700)],
                "file": ["y.fits", "x.fits"],
            },
            SDSS | {"specobjid": [make_specobjid(266, 51602, 31, run2d=26)]},
        ),
    ],
)
def test_renamed_id_or_file_still_matches(keys, identifiers):
    assert make_labels(**keys).match(identifiers).tolist() == [1]


def test_same_file_name_in_another_directory_does_not_match(tmp_path):
    paths = [tmp_path / night / "a.fits" for night in ("n1", "n2")]
    for path in paths:
        path.parent.mkdir()
        path.touch()
    (tmp_path / "labels.csv").write_text("file,teff\nn1/a.fits,5000\n")
    identifiers = {"id": ["a", "a"], "file": paths}
    assert Labels.load(tmp_path / "labels.csv").match(identifiers).tolist() == [0, -1]


def test_file_name_does_not_match_in_a_multi_spectrum_file():
    table = make_labels(id=["a[1]"], file=["a.fits"])
    assert table.match({"id": ["a[0]", "a[1]"], "file": ["a.fits"] * 2}).tolist() == [-1, 0]
    assert table.match({"id": ["a[0]"], "file": ["a.fits"], "row": [0]}).tolist() == [-1]


def test_pickled_table_matches_mixed_surveys():
    table = make_labels(obsid=["", "101001"], plate=[266, 0], mjd=[51602, 0], fiber=[31, 0])
    identifiers = {key: [*LAMOST.get(key, [None]), *SDSS.get(key, [None])] for key in LAMOST | SDSS}
    assert pickle.loads(pickle.dumps(table)).match(identifiers).tolist() == [1, 0]


def test_duplicates_merge_or_conflict():
    table = make_labels(obsid=[1, 2, 1, 2, 2, 3], teff=[5e3, 6e3, 5e3, 6e3, 7e3, 8e3])
    assert table.match({"obsid": ["1", "2", "3"]}).tolist() == [0, -1, 5]
    assert table.duplicates == (1, 1, ("2",))
    assert make_labels(file=["n1/a.fits", "n2/a.fits"]).duplicates == (0, 0, ())
    assert make_labels(id=[1, 2], file=["a.fits", "a.fits.gz"]).duplicates.conflicting == 1


def test_matching_equals_linear_search():
    rng = np.random.default_rng(0)
    ids, teff = rng.integers(1, 300, 400), rng.choice([5e3, 6e3], 400)
    rows = make_labels(obsid=ids, teff=teff).match({"id": list(map(str, range(320)))})
    for obsid, row in enumerate(rows):
        assert row == (np.argmax(ids == obsid) if len(set(teff[ids == obsid])) == 1 else -1)


def test_unnamed_rows_are_separate_groups():
    groups = make_labels(source_id=[7, 0, 7, 0]).groups
    assert groups[0] == groups[2]
    assert len(set(groups)) == 3
    assert make_labels(obsid=[1]).groups is None


def test_lamost_tables_load_and_match_their_files(data):
    identifiers = concatenate([read_batch(path) for path in find_files(data / "lamost_files")]).info
    table = Labels.load(data / "lamost_files.csv")
    assert sorted(table.match(identifiers)) == list(range(200))
    assert (table.match({"file": identifiers["file"]}) == table.match(identifiers)).all()
    catalog = Labels.load(next((data / "formats").glob("*catalog*.csv")))
    assert [*catalog.values[0], catalog.velocity[0]] == [6285.58, 4.104, -0.551, 2.63]
