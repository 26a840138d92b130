"""The typed state that loading attaches to batches, and read failures."""

import pickle
import subprocess
import sys

import astropy.units as u
import numpy as np
import pytest
from numpy import nan
from numpy.testing import assert_array_equal

from stellarlsu.core.batch import CHUNK_VALUES, Batch
from stellarlsu.core.failures import FailureCode, ReadFailure
from stellarlsu.core.rechunk import concatenate
from stellarlsu.errors import LabelError, ReadError
from stellarlsu.io import file_groups
from stellarlsu.io.labels import Labels
from stellarlsu.io.loader import SpectrumLoader
from stellarlsu.io.options import ReadOptions
from stellarlsu.io.star_selection import select_star


def make_batch(row_count, pixel_count=10, **info):
    return Batch.create(5000 + np.arange(pixel_count), np.ones((row_count, pixel_count)), info=info)


def load_results(spectra, **keywords):
    loader = SpectrumLoader(ReadOptions.from_keywords(**keywords))
    return [result for chunk in loader.iter_chunks(spectra) for result in loader.load_chunk(chunk)]


@pytest.fixture
def files(tmp_path):
    """Three spectrum files, of which the second is empty."""
    paths = [tmp_path / f"{name}.txt" for name in "abc"]
    for path in paths:
        np.savetxt(path, np.c_[5000 + np.arange(50), np.ones(50)])
    paths[1].write_text("")
    return paths


def test_context_follows_indexing_and_concatenation():
    first = make_batch(3).with_context(label_row=np.array([7, 8, 9]), prior_values=np.ones((3, 2)))
    second = make_batch(1, 20).with_context(pixel_count=np.array([15]))
    merged = concatenate([first[1:], second])
    assert merged.context.label_row.tolist() == [8, 9, -1]
    assert_array_equal(merged.context.prior_values, [[1, 1], [1, 1], [nan, nan]])
    assert merged.pixel_counts.tolist() == [20, 20, 15]
    assert (merged.context.input_index, merged.info) == (None, {})


def test_context_is_preserved_by_chunked_resampling():
    batch = make_batch(5, CHUNK_VALUES // 2).with_context(label_row=np.arange(5))
    assert batch.is_large
    assert batch.resampled(np.arange(5010.0, 5020)).context.label_row.tolist() == list(range(5))


def test_first_segments_give_one_row_per_star():
    batch = make_batch(3, id=list("aab"), piece=[0, 1, 0])
    batch = batch.with_context(label_row=np.array([4, 4, 2]), pixel_count=np.array([9, 8, 7]))
    info, context = batch.select_first_segments()
    assert info == {"id": ["a", "b"]}
    assert (context.label_row.tolist(), context.pixel_count) == ([4, 2], None)


def test_metadata_reflects_info_set_by_a_plugin():
    metadata = make_batch(2).replace(info={"ra": [1.5, None], "card:AIRMASS": [1.1, 1.2]}).metadata
    assert_array_equal(metadata.coordinates, [[1.5, nan], [nan, nan]])
    assert (metadata.ids, metadata.mjd, metadata.has_identifiers) == (None, None, False)
    assert metadata.get_card("AIRMASS") == [1.1, 1.2]


def test_loading_adds_no_internal_state_to_info():
    priors = {"logg": ([2.0, nan, 4.0], [0.1, 0.1, nan])}
    (batch,) = load_results(make_batch(3, id=list("abc")), priors=priors, combine=[1, 2, 1])
    assert batch.info.keys() == {"id", "piece"}
    assert batch.context.input_index.tolist() == [0, 2, 1]
    assert_array_equal(batch.context.prior_values.T, [[2, nan, nan]])
    assert_array_equal(batch.context.prior_errors.T, [[0.1, nan, nan]])


def test_selected_star_keeps_its_priors_when_loaded_again():
    options = ReadOptions.from_keywords(priors={"logg": ([2.0, 3.0], 0.1)})
    (batch,) = load_results([make_batch(1), select_star(options, make_batch(2), 1)])
    assert batch.context.prior_names == ("logg",)
    assert_array_equal(batch.context.prior_values, [[nan], [3]])


def test_read_failure_keeps_its_input_index(files):
    first, failure, last = load_results(files, radial_velocity=[1, 2, 3] * u.km / u.s)
    assert isinstance(failure, ReadFailure)
    assert (failure.id, failure.file) == ("b", str(files[1]))
    assert (failure.code, failure.is_transient) == (FailureCode.UNREADABLE_FILE, False)
    assert (first.velocity.tolist(), last.velocity.tolist()) == ([1], [3])


def test_memory_error_is_a_transient_failure(files, monkeypatch):
    def raise_memory_error(path, **keywords):
        raise MemoryError

    monkeypatch.setattr(file_groups, "read_batch", raise_memory_error)
    assert [failure.is_transient for failure in load_results(files)] == [True] * 3


def test_select_star_counts_a_failure_and_raises_only_if_it_is_selected(files):
    assert select_star(ReadOptions(), files, 2).metadata.ids == ["c"]
    with pytest.raises(ReadError, match="empty"):
        select_star(ReadOptions(), files, "b")


def test_unknown_keyword_raises_type_error():
    with pytest.raises(TypeError, match="'velocity'"):
        ReadOptions.from_keywords(velocity=1)


def test_ambiguous_column_advice_depends_on_the_table():
    table = {"teff_a": [5000], "teff_b": [5100]}
    with pytest.raises(LabelError, match=r"teff_a, teff_b\. Choose one with columns=") as raised:
        Labels.load(table)
    assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)
    with pytest.raises(LabelError, match=r"teff_a, teff_b\. Leave one in the table of priors"):
        ReadOptions.from_keywords(priors=table)


def test_loading_files_does_not_import_specutils(files):
    code = (
        "import sys; from stellarlsu.io.star_selection import ReadOptions, select_star; "
        "select_star(ReadOptions(), sys.argv[1]); print('specutils' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", code, files[0]], text=True)
    assert output.strip() == "False"
