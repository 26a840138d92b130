"""Compilation is reported once, only on a cache miss, and the cache changes no result."""

import os
import subprocess
import sys

import numba
import numpy as np
from astropy.table import Table

from stellarlsu import Model
from stellarlsu.cli.compilation import COMPILATION_NOTICE, report_compilation

# Lowers the thresholds, so that four files start a worker process.
COMMAND_WITH_WORKER = """
from stellarlsu.cli import main
from stellarlsu.io import file_groups
from stellarlsu.workers import mapping

file_groups.FILES_PER_GROUP = mapping.FILES_PER_PROCESS = 1
main()
"""


def test_only_first_run_compiles_and_results_are_identical(tmp_path):
    spectrum = Model.read("lamost").synthesize(teff=5800, logg=4.3, feh=0)
    (directory := tmp_path / "spectra").mkdir()
    for index in range(4):
        flux = np.random.default_rng(index).normal(spectrum.flux.value, 0.01)
        np.savetxt(directory / f"{index}.txt", np.c_[spectrum.wavelength.value, flux])
    arguments = ["predict", directory, "-m", "lamost", "-j", "2", "-o"]
    paths = tmp_path / "first.fits", tmp_path / "second.fits"
    first_run, second_run = (
        subprocess.run(
            [sys.executable, "-c", COMMAND_WITH_WORKER, *arguments, path],
            env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")},
            capture_output=True,
            text=True,
            check=True,
        )
        for path in paths
    )
    assert first_run.stderr == f"{COMPILATION_NOTICE}\n"
    assert second_run.stderr == ""
    compiled, cached = map(Table.read, paths)
    assert np.isfinite(compiled["teff"]).all()
    for name in "teff", "logg", "feh", "teff_err", "chi2":
        np.testing.assert_array_equal(compiled[name], cached[name])


def test_compilation_of_other_packages_is_not_reported(capsys):
    with report_compilation():
        assert numba.njit(lambda value: value + 1)(1) == 2
    assert capsys.readouterr().err == ""
