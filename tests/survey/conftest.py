from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
from astropy.table import QTable
from survey_files import write_lamost

import stellarlsu as lsu
from stellarlsu.core.conventions import compute_doppler_factor
from stellarlsu.io import file_groups
from stellarlsu.simulate import simulate_spectra
from stellarlsu.workers import mapping, processes

STAR_COUNT = 160
# Consecutive IDs from here are indistinguishable as float64.
FIRST_ID = 2**62 + 1


@pytest.fixture(scope="session")
def survey(tmp_path_factory):
    """LAMOST files of simulated stars, a truncated one among them, with labels and a model."""
    base_directory = tmp_path_factory.mktemp("survey")
    (directory := base_directory / "spectra").mkdir()
    spectra, labels = simulate_spectra(STAR_COUNT)
    redshift = compute_doppler_factor(spectra.meta["radial_velocity"].value) - 1
    wavelength, ivar = spectra.spectral_axis.value, spectra.uncertainty.array**-2
    for index, flux in enumerate(spectra.data):
        path = directory / f"spec-{index:03d}.fits"
        write_lamost(
            path, wavelength, flux, ivar[index], redshift[index], FIRST_ID + index, layout="image"
        )
    (directory / "spec-050b.fits").write_bytes(path.read_bytes()[:9000])
    labels["obsid"] = FIRST_ID + np.arange(STAR_COUNT)
    labels.write(base_directory / "labels.ecsv")
    selector = {"name": "lasso_lars", "n_features_to_select": 12}
    model = lsu.Model.paper(selector=selector).fit(spectra, labels[:]["teff", "logg", "feh"])
    model.write(base_directory / "model.asdf")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(file_groups, "FILES_PER_GROUP", 8)
        table = model.predict(directory, n_jobs=1)
    return SimpleNamespace(
        directory=directory,
        files=sorted(directory.iterdir()),
        labels=base_directory / "labels.ecsv",
        model=model,
        model_file=base_directory / "model.asdf",
        table=table,
        spectra=spectra,
        stack_labels=labels["teff", "logg", "feh"],
    )


@pytest.fixture(autouse=True)
def use_small_chunks(monkeypatch):
    monkeypatch.setattr(file_groups, "FILES_PER_GROUP", 8)


@pytest.fixture
def assert_catalog_equal(survey):
    """Assert that a catalogue holds exactly the rows that one process predicts in memory."""

    def assert_equal(catalog, expected=survey.table):
        actual = catalog if isinstance(catalog, QTable) else QTable.read(catalog)
        assert actual.colnames == expected.colnames
        for name in actual.colnames:
            column, is_text = actual[name], expected[name].dtype.kind == "U"
            if np.any(getattr(column, "mask", False)):
                column = column.astype(str).filled("") if is_text else column.filled(np.nan)
            values = np.asarray(column).astype(str) if is_text else np.asarray(column)
            np.testing.assert_array_equal(values, np.asarray(expected[name]), name)

    return assert_equal


@pytest.fixture
def worker_results(monkeypatch):
    """Make even a short run wait for its worker processes, and collect their results."""
    results, real_submit = [], processes._run_on_worker

    def record_result(worker, item):
        results.append(result := real_submit(worker, item))
        return result

    synchronous_executor = SimpleNamespace(submit=lambda function, *arguments: function(*arguments))
    monkeypatch.setattr(mapping, "FILES_PER_PROCESS", 10)
    monkeypatch.setattr(
        processes, "ThreadPoolExecutor", lambda size: nullcontext(synchronous_executor)
    )
    monkeypatch.setattr(processes, "_run_on_worker", record_result)
    return results
