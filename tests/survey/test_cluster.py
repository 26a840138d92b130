import logging
import os
import socket

import numpy as np
import psutil
import pytest
from click.testing import CliRunner

import stellarlsu as lsu
from stellarlsu.cli import main
from stellarlsu.errors import InputError, StellarLSUError
from stellarlsu.survey.journal import Journal
from stellarlsu.workers import cluster as cluster_module
from stellarlsu.workers import open_workers

dask = pytest.importorskip("dask")
distributed = pytest.importorskip("distributed")


LOCAL_CLUSTER_OPTIONS = {
    "threads_per_worker": 1,
    "host": "127.0.0.1",
    "dashboard_address": None,
    "scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    "silence_logs": logging.CRITICAL,
}


@pytest.fixture(scope="module")
def client():
    with (
        distributed.LocalCluster(n_workers=2, **LOCAL_CLUSTER_OPTIONS) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


def test_cluster_catalog_equals_local_catalog_for_relative_paths(
    survey, client, tmp_path, monkeypatch
):
    monkeypatch.chdir(survey.directory.parent)
    command = ["predict", "spectra", "--model", "model.asdf", "-o"]
    scheduler = ["--scheduler", client.scheduler.address]
    for name, options in ("one.fits", ["--jobs", "1"]), ("dask.fits", scheduler):
        assert CliRunner().invoke(main, [*command, str(tmp_path / name), *options]).exit_code == 3
    assert (tmp_path / "dask.fits").read_bytes() == (tmp_path / "one.fits").read_bytes()


def test_cluster_predicts_stack(survey, client, assert_catalog_equal):
    actual = survey.model.predict(survey.spectra, client=client)
    assert_catalog_equal(actual, survey.model.predict(survey.spectra))


def test_cluster_trains_identical_model(survey, client, tmp_path):
    command = ["train", str(survey.directory), "--labels", str(survey.labels), "--preset", "paper"]
    command += ["--label", "teff", "--sample-size", "80", "-o"]
    models = []
    for name, options in ("a.asdf", []), ("b.asdf", ["--scheduler", client.scheduler.address]):
        result = CliRunner().invoke(main, [*command, str(tmp_path / name), *options])
        assert result.exit_code == 0, result.output
        models.append(lsu.Model.read(tmp_path / name))
    assert models[1].summary["stars"] == 160
    np.testing.assert_array_equal(*(model.features()["coefficient"] for model in models))
    assert models[0].name == models[1].name


def test_run_survives_killed_worker(survey, client, assert_catalog_equal, tmp_path, monkeypatch):
    worker_process = psutil.Process(min(client.run(os.getpid).values()))

    def store_and_kill_worker(self, chunk_index, record, store_record=Journal.store_record):
        store_record(self, chunk_index, record)
        if chunk_index == 2:
            worker_process.kill()

    monkeypatch.setattr(Journal, "store_record", store_and_kill_worker)
    lsu.predict_survey(survey.directory, survey.model, tmp_path / "a.ecsv", client=client)
    assert worker_process.pid not in client.run(os.getpid, on_error="ignore").values()
    assert_catalog_equal(tmp_path / "a.ecsv")


def test_closed_client_raises_error(survey, client):
    (closed_client := distributed.Client(client.scheduler.address, set_as_default=False)).close()
    with pytest.raises(StellarLSUError, match="scheduler was lost"):
        survey.model.predict(survey.files[0], client=closed_client)


def test_unreachable_scheduler_raises_input_error(survey):
    with (
        socket.socket() as unlistening_socket,
        dask.config.set({"distributed.comm.timeouts.connect": "0.2s"}),
    ):
        unlistening_socket.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unlistening_socket.getsockname()[1]}"
        with pytest.raises(InputError, match="Cannot reach a Dask scheduler"):
            survey.model.predict(survey.files[0], client=address)
    with pytest.raises(InputError, match="address of a scheduler"):
        survey.model.predict(survey.files[0], client=8786)


def test_waiting_for_worker_is_logged_once(monkeypatch):
    monkeypatch.setattr(cluster_module, "WORKER_TIMEOUT_SECONDS", 0.05)
    messages = []
    with (
        distributed.LocalCluster(
            n_workers=0, processes=False, protocol="tcp", **LOCAL_CLUSTER_OPTIONS
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
        open_workers(client=client) as workers,
    ):

        def start_worker(message, *arguments):
            messages.append(message % arguments)
            cluster.scale(1)

        monkeypatch.setattr(logging.getLogger("stellarlsu"), "warning", start_worker)
        assert list(workers.map(abs, [-1, -2])) == [1, 2]
        assert messages == [messages[0]]
        assert f"for a worker: the Dask scheduler at {cluster.scheduler_address}" in messages[0]
