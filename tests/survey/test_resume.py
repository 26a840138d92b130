import errno
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager
lazy import resource

import astropy.units as u
import numpy as np
import psutil
import pytest
from astropy.table import QTable
from sklearn.linear_model import Ridge

import stellarlsu as lsu
from stellarlsu.errors import InputError, OutputExistsError, ReadError, StellarLSUError
from stellarlsu.io import file_groups
from stellarlsu.io.loader import SpectrumLoader
from stellarlsu.io.options import ReadOptions
from stellarlsu.model import Predictor
from stellarlsu.survey.journal import Journal

requires_posix = pytest.mark.skipif(os.name != "posix", reason="needs signals and resource limits")

# The real command, in small chunks, which blocks after five. It has no __main__ guard.
BLOCKING_SCRIPT = """
import signal, time
from stellarlsu.cli import main
from stellarlsu.io import file_groups
from stellarlsu.survey.journal import Journal
from stellarlsu.workers import mapping

def store_and_block(self, chunk_index, record, store_record=Journal.store_record):
    store_record(self, chunk_index, record)
    if chunk_index == 4:
        print("blocked", flush=True)
        time.sleep(100)

signal.signal(signal.SIGINT, signal.default_int_handler)
file_groups.FILES_PER_GROUP, mapping.FILES_PER_PROCESS = 8, 10
Journal.store_record = store_and_block
main()
"""


@contextmanager
def start_blocking_command(survey, output):
    arguments = ["predict", survey.directory, "--model", survey.model_file, "-o", output, "-j", "2"]
    with subprocess.Popen(
        [sys.executable, "-c", BLOCKING_SCRIPT, *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            assert process.stdout.readline() == "blocked\n", process.stderr.read()
            children = psutil.Process(process.pid).children()
            assert sum("--process-name" in child.cmdline() for child in children) == 1
            yield process
        finally:
            process.kill()


def run_until_interrupt(spectra, model, output, chunk_count=2, **options):
    def store_and_interrupt(self, chunk_index, record, store_record=Journal.store_record):
        store_record(self, chunk_index, record)
        if chunk_index + 1 == chunk_count:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Journal, "store_record", store_and_interrupt)
        with pytest.raises(KeyboardInterrupt, match="resumes"):
            lsu.predict_survey(spectra, model, output, **options)
    return output.with_name(f"{output.name}.part")


@requires_posix
def test_killed_run_resumes(survey, assert_catalog_equal, tmp_path):
    output = tmp_path / "stars.fits"
    with start_blocking_command(survey, output) as process:
        with pytest.raises(OutputExistsError, match="Another run"):
            lsu.predict_survey(survey.directory, survey.model, output, overwrite=True)
        process.kill()
        # The worker shares these pipes, so they close only when it too has ended.
        process.communicate(timeout=30)
    assert not output.exists()
    (tmp_path / ".0123abcd.stars.fits").write_text("the temporary file of a run that was killed")
    assert lsu.predict_survey(survey.directory, survey.model, output).resumed == 40
    assert_catalog_equal(output)
    assert [entry.name for entry in tmp_path.iterdir()] == ["stars.fits"]


@requires_posix
def test_sigint_leaves_resumable_journal(survey, assert_catalog_equal, tmp_path):
    output = tmp_path / "stars.ecsv"
    with start_blocking_command(survey, output) as process:
        os.killpg(process.pid, signal.SIGINT)
        message = process.communicate(timeout=30)[1]
    assert process.returncode == 130
    assert "the same command resumes" in message
    assert "Traceback" not in message
    assert [entry.name for entry in tmp_path.iterdir()] == ["stars.ecsv.part"]
    assert lsu.predict_survey(survey.directory, survey.model, output).resumed == 40
    assert_catalog_equal(output)


def test_corrupt_journal_records_are_recomputed(survey, assert_catalog_equal, tmp_path):
    files, output = survey.files[:32], tmp_path / "stars.ecsv"
    journal = run_until_interrupt(files, survey.model, output, chunk_count=4)
    intact = journal.read_bytes()
    for content, resumed in (intact, 32), (intact[:-300] + bytes(10) + intact[-290:], 24), (b"", 0):
        journal.write_bytes(content)
        assert lsu.predict_survey(files, survey.model, output, overwrite=True).resumed == resumed
        assert_catalog_equal(output, survey.table[:32])
    journal.write_bytes(intact[:5000])
    with pytest.raises(InputError, match=r"is corrupt.*Delete it"):
        lsu.predict_survey(files, survey.model, output, overwrite=True)


@pytest.fixture
def small_survey(survey, tmp_path):
    """A directory of three chunks, and the catalogue of an uninterrupted run."""
    (directory := tmp_path / "disk").mkdir()
    for file in survey.files[:24]:
        shutil.copy(file, directory)
    lsu.predict_survey(directory, survey.model, tmp_path / "expected.fits")
    return directory, (tmp_path / "expected.fits").read_bytes()


def patch_before_read(monkeypatch, name, action):
    def read_batch(path, real_read_batch=file_groups.read_batch, **keywords):
        if path.endswith(name):
            action()
        return real_read_batch(path, **keywords)

    monkeypatch.setattr(file_groups, "read_batch", read_batch)


@pytest.mark.parametrize("name", ["003.fits", "011.fits", "022.fits"])
def test_run_resumes_after_directory_is_restored(survey, small_survey, tmp_path, name):
    (directory, expected), output = small_survey, tmp_path / "stars.fits"
    with pytest.MonkeyPatch.context() as patch:
        patch_before_read(patch, name, lambda: directory.rename(tmp_path / "moved"))
        with pytest.raises(InputError, match=r"cannot find it.*resumes"):
            lsu.predict_survey(directory, survey.model, output, n_jobs=1)
    (tmp_path / "moved").rename(directory)
    summary = lsu.predict_survey(directory, survey.model, output)
    assert (summary.unreadable, summary.resumed) == (0, int(name[:3]) // 8 * 8)
    assert output.read_bytes() == expected


def raise_io_error():
    raise ReadError("Input/output error.") from OSError(errno.EIO, "Input/output error")


def raise_memory_error():
    raise MemoryError


@pytest.mark.parametrize("raise_failure", [raise_io_error, raise_memory_error])
def test_transient_failures_are_retried(survey, small_survey, tmp_path, raise_failure):
    (directory, expected), output = small_survey, tmp_path / "stars.fits"

    def run_survey(**options):
        return lsu.predict_survey(directory, survey.model, output, overwrite=True, **options)

    with pytest.MonkeyPatch.context() as patch:  # One failure: the second pass recovers.
        failures = [raise_failure]
        patch_before_read(patch, "003.fits", lambda: failures and failures.pop()())
        assert run_survey().unreadable == 0
    assert output.read_bytes() == expected
    with pytest.MonkeyPatch.context() as patch:  # Until the run is interrupted.
        patch_before_read(patch, "003.fits", raise_failure)
        run_until_interrupt(directory, survey.model, output, overwrite=True)
    assert run_survey().resumed == 8
    assert output.read_bytes() == expected
    with pytest.MonkeyPatch.context() as patch:  # Persistent failure: the run completes.
        patch_before_read(patch, "003.fits", raise_failure)
        assert run_survey(medium="air").to_retry == 1
        summary = run_survey()
    assert (summary.rows, summary.unreadable, summary.resumed) == (24, 1, 0)
    assert "1 file may be readable later" in str(summary)
    assert run_survey().resumed == 16
    assert output.read_bytes() == expected
    assert not output.with_name("stars.fits.part").exists()


@pytest.mark.parametrize("error", [OSError(errno.EIO, "Input/output error"), MemoryError()])
def test_system_errors_are_transient_read_failures(survey, monkeypatch, error):
    def load_failure(file):
        loader = SpectrumLoader(ReadOptions())
        (chunk,) = loader.iter_chunks([file])
        (failure,) = loader.load_chunk(chunk)
        return failure

    def raise_error(*arguments, **keywords):
        raise error

    assert not load_failure(survey.files[51]).is_transient
    monkeypatch.setattr("stellarlsu.plugins.source.FileIO", raise_error)
    assert load_failure(survey.files[0]).is_transient


def test_memory_error_in_fit_is_reported(survey, tmp_path, monkeypatch):
    monkeypatch.setattr(Predictor, "__call__", lambda self, chunk: raise_memory_error())
    with pytest.raises(StellarLSUError, match="Out of memory"):
        lsu.predict_survey(survey.files[0], survey.model, tmp_path / "a.fits")


def test_run_with_different_identity_is_not_resumed(survey, tmp_path):
    files = [shutil.copy(file, tmp_path) for file in survey.files[:24]]
    output, model = tmp_path / "stars.csv", survey.model
    journal = run_until_interrupt(files, model, output)
    journal_content = journal.read_bytes()
    other_model = lsu.Model.paper().fit(survey.spectra, survey.stack_labels, names=["teff"])

    def assert_refused(difference, files=files, model=model, **options):
        with pytest.raises(InputError, match=f"it had {difference}.*delete that file"):
            lsu.predict_survey(files, model, output, overwrite=True, **options)
        assert journal.read_bytes() == journal_content

    assert_refused("another model", model=other_model)
    assert_refused("other options", medium="air")
    assert_refused("other options", radial_velocity=0 * u.km / u.s)
    assert_refused("other options", radial_velocity={"obsid": survey.table["id"][:1], "rv": [3.0]})
    assert_refused("other options", hdu=0)
    assert_refused("other options", keep=["OBSID"])
    assert_refused("other options", spectrum_columns={"flux": 0})
    assert_refused("other options", combine=True)
    assert_refused("other files", files[::-1])
    assert_refused("other files", files[:-1])
    shutil.copy(survey.files[30], files[0])
    assert_refused("other files")


def test_run_with_combine_resumes(survey, assert_catalog_equal, tmp_path):
    files, keys = survey.files[30:60], np.arange(30) % 13
    lsu.predict_survey(files, survey.model, expected := tmp_path / "expected.fits", combine=keys)
    assert_catalog_equal(expected, survey.model.predict(files, combine=keys))
    run_until_interrupt(files, survey.model, output := tmp_path / "a.fits", combine=keys)
    with pytest.raises(InputError, match="other options"):
        lsu.predict_survey(files, survey.model, output, combine=keys[::-1])
    assert lsu.predict_survey(files, survey.model, output, combine=keys).resumed >= 16
    assert output.read_bytes() == expected.read_bytes()


def test_identity_depends_on_table_content(survey, tmp_path):
    files, output = survey.files[:24], tmp_path / "a.csv"

    def make_velocity_table(first_velocity):
        return QTable({"obsid": survey.table["id"][:2], "rv": [first_velocity, 2.0] * u.km / u.s})

    make_velocity_table(1).write(path := tmp_path / "rv.ecsv")
    for make_velocity, changed_velocity in (
        (lambda: make_velocity_table(1), make_velocity_table(5)),
        (lambda: path, path),
    ):
        run_until_interrupt(
            files, survey.model, output, radial_velocity=make_velocity(), overwrite=True
        )
        make_velocity_table(5).write(path, overwrite=True)
        with pytest.raises(InputError, match="other options"):
            lsu.predict_survey(
                files, survey.model, output, radial_velocity=changed_velocity, overwrite=True
            )
        make_velocity_table(1).write(path, overwrite=True)
        equivalent_keywords = {
            "radial_velocity": make_velocity(),
            "keep": (),
            "medium": None,
            "overwrite": True,
        }
        assert lsu.predict_survey(files, survey.model, output, **equivalent_keywords).resumed == 16


def test_run_with_unserializable_model_resumes(survey, tmp_path):
    first_model, second_model = (
        lsu.Model.paper(regressor=Ridge(alpha)).fit(
            survey.spectra, survey.stack_labels, names=["teff"]
        )
        for alpha in (1e-3, 1.0)
    )
    run_until_interrupt(survey.files[:24], first_model, tmp_path / "a.csv")
    with pytest.raises(InputError, match="another model"):
        lsu.predict_survey(survey.files[:24], second_model, tmp_path / "a.csv")
    assert (
        lsu.predict_survey(survey.files[:24], first_model, tmp_path / "a.csv", n_jobs=1).resumed
        == 16
    )


def test_published_journal_with_another_schema_is_reset(survey, assert_catalog_equal, tmp_path):
    files, output = survey.files[:24], tmp_path / "a.ecsv"
    journal = run_until_interrupt(files, survey.model, output)
    with closing(sqlite3.connect(journal)) as database, database:
        database.execute("ALTER TABLE chunks RENAME COLUMN payload TO results")
        database.execute("UPDATE run SET identity = '{}', published = 1")
    assert lsu.predict_survey(files, survey.model, output).resumed == 0
    assert_catalog_equal(output, survey.table[:24])


def test_unrelated_part_file_is_preserved(survey, tmp_path):
    (unrelated_file := tmp_path / "a.fits.part").write_text("half a download")
    with pytest.raises(OutputExistsError, match="is not a journal"):
        lsu.predict_survey(survey.files[0], survey.model, tmp_path / "a.fits")
    assert unrelated_file.read_text() == "half a download"


@contextmanager
def assert_disk_full_error(max_file_bytes):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, limits[1]))
    try:
        with pytest.raises(StellarLSUError, match=r"Free disk space.*resumes"):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@requires_posix
@pytest.mark.parametrize("extension", ["fits", "parquet"])
def test_run_resumes_after_disk_full_error(
    survey, assert_catalog_equal, tmp_path, capsys, extension
):
    output = tmp_path / f"stars.{extension}"
    with assert_disk_full_error(20_000):
        lsu.predict_survey(survey.directory, survey.model, output)
    assert [entry.name for entry in tmp_path.iterdir()] == [f"{output.name}.part"]
    run_until_interrupt(survey.directory, survey.model, output, chunk_count=21)
    output.write_text("the old catalogue")
    with assert_disk_full_error(12_000):
        lsu.predict_survey(survey.directory, survey.model, output, overwrite=True)
    assert output.read_text() == "the old catalogue"
    assert len(list(tmp_path.iterdir())) == 2
    assert lsu.predict_survey(survey.directory, survey.model, output, overwrite=True).resumed == 161
    assert_catalog_equal(output)
