import subprocess
import sys

import numpy as np
import pytest
from astropy.table import QTable
from click.testing import CliRunner
from survey_files import write_lamost

from stellarlsu import Model
from stellarlsu.cli import main


def run_command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(scope="module")
def spectrum_directory(training_stars, tmp_path_factory):
    """LAMOST files of simulated stars, with their label table among them."""
    spectrum_directory, (spectra, labels) = tmp_path_factory.mktemp("files"), training_stars
    axis, flux, ivar = spectra.spectral_axis.value, spectra.data, spectra.uncertainty.array**-2
    redshift = spectra.meta["radial_velocity"].value / 299792.458
    for index in range(160):
        write_lamost(
            spectrum_directory / f"{index}.fits.gz",
            axis,
            flux[index],
            ivar[index],
            redshift[index],
            1000 + index,
        )
    rows = [
        f"{1000 + index},{teff.value},{logg.value},{feh.value}"
        for index, (teff, logg, feh) in enumerate(labels[:170])
    ]
    rows[0], rows[1], rows[2] = "1000,-9999,4,0", "1003,5000,4,0", rows[4]
    (spectrum_directory / "labels.csv").write_text("\n".join(["obsid,teff,logg,feh", *rows[::-1]]))
    return spectrum_directory


def test_train_predict_evaluate_workflow(spectrum_directory, tmp_path):
    model, catalog, labels = (
        tmp_path / "m.asdf",
        tmp_path / "stars.ecsv",
        spectrum_directory / "labels.csv",
    )
    training_result = run_command(
        "train", spectrum_directory, "--labels", labels, "--preset", "paper", "-o", model
    )
    for fragment in ("157 spectra", "(1 lack it)", "3 match no row", "1 merged, 1 in conflict"):
        assert fragment in training_result.stdout
    files = spectrum_directory / "*.gz"
    assert run_command("predict", files, "--model", model, "-o", catalog).exit_code == 0
    expected = Model.read(model).predict(files)
    assert np.allclose(QTable.read(catalog)["teff"], expected["teff"], rtol=1e-6)
    report = run_command("evaluate", catalog, "--labels", labels, "--by", "snr").stdout
    teff_row = next(line.split() for line in report.splitlines() if line.split()[:1] == ["teff"])
    assert float(teff_row[3]) < 150
    assert "snr_min" in report
    assert "3 of 160 spectra match no row" in report


def test_train_preserves_existing_output(spectrum_directory, tmp_path):
    (model := tmp_path / "m.asdf").write_text("existing content")
    result = run_command(
        "train", spectrum_directory, "--labels", spectrum_directory / "labels.csv", "-o", model
    )
    assert (result.exit_code, model.read_text()) == (1, "existing content")
    assert "--overwrite" in result.stderr


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("obsid,teff\n1,5000\n2,6000", "match no spectrum"),
        ("teff\n5000\n6000", "no column to join"),
    ],
)
def test_train_rejects_unmatched_labels(spectrum_directory, tmp_path, table, message):
    (labels := tmp_path / "labels.csv").write_text(table)
    result = run_command(
        "train", spectrum_directory / "*.gz", "--labels", labels, "-o", tmp_path / "m.asdf"
    )
    assert result.exit_code == 1
    assert message in result.stderr
    assert list(tmp_path.iterdir()) == [labels]


def test_demo_marks_output_as_simulated(tmp_path):
    result = run_command("demo", "-o", tmp_path)
    assert "simulated" in result.stdout
    assert {path.name for path in tmp_path.iterdir()} == {
        "model.asdf",
        "stars.ecsv",
        "estimates.png",
    }
    assert QTable.read(tmp_path / "stars.ecsv").meta["simulated"]


def list_imported_modules(*arguments):
    code = (
        "import sys; from stellarlsu.cli import main\n"
        f"main({list(map(str, arguments))}, standalone_mode=False); print(*sys.modules)"
    )
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    return set(result.stdout.splitlines()[-1].split())


@pytest.mark.parametrize("command", ["--help", "plugins", "predict --help"])
def test_help_imports_no_scientific_library(command):
    assert not list_imported_modules(*command.split()) & {"numpy", "astropy", "scipy", "numba"}


def test_predict_skips_unneeded_imports(spectrum_directory):
    modules = list_imported_modules(
        "predict", spectrum_directory / "0.fits.gz", "--model", "lamost"
    )
    assert not modules & {"sklearn", "specutils", "matplotlib"}
