import runpy
from pathlib import Path

import numpy as np
import pytest
from astropy.table import Table
from click.testing import CliRunner
from survey_files import make_log_wavelength, write_sdss

from stellarlsu.core.conventions import compute_doppler_factor
from stellarlsu.simulate import simulate_spectra

BENCHMARK_DIRECTORY = Path(__file__).parents[1] / "benchmarks"
with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(BENCHMARK_DIRECTORY)
    SCRIPT = runpy.run_path(str(BENCHMARK_DIRECTORY / "reproduce_li2015.py"))
FILE_COUNT = 200


@pytest.fixture(scope="module")
def segue(tmp_path_factory):
    """SDSS files of simulated stars, and an SSPP table in which the last ten repeat a star."""
    directory, (spectra, labels) = tmp_path_factory.mktemp("segue"), simulate_spectra(FILE_COUNT)
    grid, velocity = make_log_wavelength(3850, 3.58), spectra.meta["radial_velocity"].value
    for index, flux in enumerate(spectra.flux.value):
        padded = np.interp(grid, spectra.spectral_axis.value, flux)
        padded += np.random.default_rng(index).normal(0, 0.02, len(grid))
        redshift = compute_doppler_factor(velocity[index]) - 1
        write_sdss(
            directory / f"spec-2942-54521-{index + 1:04}.fits",
            grid,
            padded,
            2500,
            redshift,
            fiber=index + 1,
        )
    fiber = np.arange(1, FILE_COUNT + 1)
    table = Table({"PLATE": 0 * fiber + 2942, "MJD": 0 * fiber + 54521, "FIBER": fiber})
    for name in labels.colnames:
        table[f"{name.upper()}_ADOP"] = labels[name].value
    table["RV_ADOP"], table["BESTOBJID"] = velocity, 1000 + np.minimum(fiber, FILE_COUNT - 9)
    table["TEFF_ADOP"][0] = -9999
    table.write(directory / "sspp.csv")
    return directory, directory / "sspp.csv"


def test_splits_hold_distinct_stars_within_label_ranges(segue):
    table = Table.read(segue[1])
    in_range = (
        (table["TEFF_ADOP"] > 0) & (table["FEH_ADOP"] <= 0.268) & (table["LOGG_ADOP"] <= 4.998)
    )
    star_count = len(set(table["BESTOBJID"][in_range]))
    experiment = SCRIPT["build_segue_experiment"](*segue, {}, (100, 30, star_count - 130), 0)
    subsets = experiment.train, experiment.validation, experiment.test
    assert [len(subset.spectra) for subset in subsets] == [100, 30, star_count - 130]
    rows = [int(path.stem[-4:]) - 1 for subset in subsets for path in subset.spectra]
    assert in_range[rows].all()
    assert len(set(table["BESTOBJID"][rows])) == star_count


def run_script(segue, *extra_arguments):
    arguments = ["--segue", str(segue[0]), "--labels", str(segue[1]), *extra_arguments]
    return CliRunner().invoke(SCRIPT["main"], arguments, catch_exceptions=False)


def test_segue_experiment_reports_errors(segue):
    result = run_script(segue, "--sizes", "120", "25", "25")
    assert result.exit_code == 0, result.output
    assert "Ours: 25 " in result.output
    assert "Trained on 120;" in result.output
    result_line = next(line for line in result.output.splitlines() if line.startswith("  backward"))
    assert 0 < float(result_line.split()[2]) < 200
    assert result.output.count("Backward minus direct") == 3


def test_insufficient_spectra_raise_usage_error(segue):
    result = run_script(segue)
    assert result.exit_code == 2
    assert "50,000 are needed" in result.output


def test_significance_requires_two_standard_errors():
    noise = np.tile([-1.0, 1.0], 50)
    assert "not significant" in SCRIPT["format_difference"](noise - 0.15)
    assert "backward elimination is better" in SCRIPT["format_difference"](noise - 0.25)
    assert "direct LARS is better" in SCRIPT["format_difference"](noise + 0.25)
