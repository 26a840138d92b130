import os
import pickle
import shutil
import subprocess
import sys
import threading
from itertools import count, islice

import psutil
import pytest

import stellarlsu as lsu
from stellarlsu.core.failures import FailureCode
from stellarlsu.errors import InputError
from stellarlsu.io.loader import SpectrumLoader
from stellarlsu.io.options import ReadOptions
from stellarlsu.simulate import simulate_spectra
from stellarlsu.workers import mapping, open_workers


def list_worker_processes():
    return [child for child in psutil.Process().children() if "--process-name" in child.cmdline()]


def test_process_workers_give_the_same_catalog(
    survey, assert_catalog_equal, tmp_path, worker_results
):
    lsu.predict_survey(survey.directory, survey.model, tmp_path / "a.fits", n_jobs=2)
    assert worker_results
    assert_catalog_equal(tmp_path / "a.fits")


def test_few_files_and_arrays_start_no_process(survey, assert_catalog_equal, monkeypatch):
    monkeypatch.setattr(mapping, "map_on_processes", None)
    assert_catalog_equal(survey.model.predict(survey.directory, n_jobs=2))
    assert len(survey.model.predict(survey.spectra, n_jobs=2)) == survey.spectra.shape[0]


def test_items_of_a_crashed_worker_are_retried(worker_results):
    parent_pid, initial_workers = os.getpid(), list_worker_processes()

    def exit_in_worker(item):
        if os.getpid() != parent_pid and item > 10:
            os._exit(1)
        return item

    source = count()
    with open_workers(2) as workers:
        assert list(islice(workers.map(exit_in_worker, source, lambda item: 9), 40)) == list(
            range(40)
        )
    assert worker_results
    assert next(source) < 50
    assert list_worker_processes() == initial_workers


def test_worker_exception_type_is_preserved(worker_results):
    with open_workers(2) as workers, pytest.raises(ZeroDivisionError):
        list(workers.map(lambda item: 1 / (item < 1), range(9), lambda item: 9))


def test_unpicklable_function_runs_on_threads(worker_results):
    lock = threading.Lock()
    with open_workers(2) as workers:
        results = workers.map(lambda item: lock and item, range(9), lambda item: 9)
        assert list(results) == list(range(9))
    assert not worker_results


def test_script_without_main_guard_runs_once(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import os, time, itertools\n"
        "from stellarlsu.workers import open_workers\n"
        "print('started')\n"
        "def get_pid(item):\n"
        "    time.sleep(0.01)\n"
        "    return os.getpid()\n"
        "with open_workers(2) as workers:\n"
        "    pids = workers.map(get_pid, range(5000), lambda item: 5000)\n"
        "    print(any(pid != os.getpid() for pid in pids))\n"
    )
    process = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    assert (process.stdout, process.stderr) == ("started\nTrue\n", "")


def test_pickled_chunk_excludes_the_rest_of_its_stack():
    stack = simulate_spectra(1800)[0]
    chunk = next(SpectrumLoader(ReadOptions()).iter_chunks(stack, shuffle=True))
    payload = pickle.dumps(chunk)
    assert len(payload) < stack.data.nbytes / 2
    assert (pickle.loads(payload).load()[0].flux == stack.data[chunk.input_indices]).all()


def test_missing_file_is_transient_and_missing_group_raises(survey, tmp_path):
    (directory := tmp_path / "disk").mkdir()
    for file in survey.files[:2]:
        shutil.copy(file, directory)
    chunk = next(SpectrumLoader(ReadOptions()).iter_chunks(directory))
    (directory / survey.files[0].name).unlink()
    failure, batch = chunk.load()
    assert failure.code == FailureCode.TRANSIENT_READ_ERROR
    assert batch.metadata.files == [str(directory / survey.files[1].name)]
    shutil.rmtree(directory)
    with pytest.raises(InputError, match="same path on every machine"):
        list(chunk.load())


@pytest.mark.parametrize("n_jobs", [0, 1.5, "all"])
def test_invalid_n_jobs_raises_input_error(survey, n_jobs):
    with pytest.raises(InputError, match="number of cores"):
        survey.model.predict(survey.files[0], n_jobs=n_jobs)
