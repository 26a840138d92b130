import numpy as np
import pytest
from astropy.table import QTable
from click.testing import CliRunner
from matplotlib.image import imread

from stellarlsu import Model
from stellarlsu.cli import main
from stellarlsu.cli.terminal import format_results


def run_command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(scope="module")
def spectrum_directory(tmp_path_factory):
    spectrum_directory = tmp_path_factory.mktemp("observed")
    stars = Model.read("general").synthesize(teff=[5800, 6300], logg=4.3, feh=0)
    for name, flux in zip(("sun", "warm"), stars.flux.value, strict=True):
        noisy_flux = np.random.default_rng(0).normal(flux, 0.01)
        np.savetxt(
            spectrum_directory / f"{name}.txt", np.c_[stars.wavelength.value, noisy_flux][900:2000]
        )
    return spectrum_directory


def test_single_star_is_printed_and_plotted(spectrum_directory, tmp_path):
    options = "--prior", "logg=4.3+-0", "--exclude", "486-487nm", "--medium", "vacuum"
    result = run_command(
        "predict", spectrum_directory / "sun.txt", "--plot", tmp_path / "fit.png", *options
    )
    fields = {line.split()[0]: line.split()[1:] for line in result.stdout.splitlines()}
    assert float(fields["teff"][0]) == pytest.approx(5800, abs=100)
    assert fields["logg"] == ["4.300", "±", "0.000", "dex"]
    assert imread(tmp_path / "fit.png").std() > 0


def test_star_table_fits_terminal_width_and_lists_reasons(spectrum_directory):
    lines = run_command(
        "predict", spectrum_directory, "--prior", "teff=5800 K,10"
    ).stdout.splitlines()
    assert max(map(len, lines)) <= 100
    assert lines[3].endswith("[1]")
    assert lines[5].startswith("[1] warm: PRIOR_CONFLICT. The spectrum alone gives teff = 6")


def test_many_labels_are_printed_in_blocks():
    labels = [f"element{index}" for index in range(15)]
    columns = {name + suffix: [0.123, 0.2] for name in labels for suffix in ("", "_err")}
    table = QTable({"id": ["a" * 80, "b"], **columns, "flags": [0, 0], "reason": ["", ""]})
    text = format_results(table, labels)
    assert max(map(len, text.splitlines())) <= 100
    assert text.count("0.12 ± 0.12") == 15


def test_prior_and_exclude_options_apply_to_catalog(spectrum_directory, tmp_path):
    (prior_table := tmp_path / "known.csv").write_text("file,logg,logg_err\nwarm.txt,4.25,0\n")
    options = "--prior", prior_table, "--exclude", "4850-4870", "--exclude", "5880:5900 A"
    assert (
        run_command(
            "predict", spectrum_directory, "-o", tmp_path / "stars.ecsv", *options
        ).exit_code
        == 0
    )
    table = QTable.read(tmp_path / "stars.ecsv")
    assert (table["logg"].value == 4.25).tolist() == [False, True]
    assert "4850-4870 Angstrom, 5880-5900 Angstrom" in str(table.meta)
    (reference_table := tmp_path / "truth.csv").write_text(
        "file,logg,rv\nsun.txt,9,0\nwarm.txt,4.25,0\n"
    )
    lines = run_command(
        "evaluate", tmp_path / "stars.ecsv", "--labels", reference_table
    ).stdout.splitlines()
    assert dict(zip(lines[0].split(), lines[2].split(), strict=True))["coverage"] == "0"
    assert lines[3:] == ["", lines[-1]]
    assert "had priors" in lines[-1]


def test_explain_defaults_to_general_model(spectrum_directory, tmp_path):
    options = "--label", "feh", "--prior", "teff=5850,20", "--exclude", "5160-5190"
    result = run_command(
        "explain", spectrum_directory / "sun.txt", "-o", tmp_path / "fit.svg", *options
    )
    for fragment in "from the fit", "from the priors", "observed":
        assert fragment in result.stdout
    for fragment in "Observed wavelength", "Contribution to":
        assert fragment in (tmp_path / "fit.svg").read_text()


def test_explain_accepts_model_without_spectrum(tmp_path):
    result = run_command("explain", "lamost", "--label", "teff", "-o", tmp_path / "model.svg")
    assert "features" in result.stdout


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--exclude", "6563"], "as one range"),
        (["--exclude", "1-2K"], "as one range"),
        (["--prior", "logg=2.4"], "value and error"),
        (["--prior", "missing.csv"], "neither a table file"),
        (["--prior", "teff=5800m,50"], "is in m"),
        (["--prior", "age=4,1"], "does not estimate"),
        (["--plot", "fit.png"], "--plot draws one star"),
    ],
)
def test_invalid_options_are_reported(spectrum_directory, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    result = run_command("predict", spectrum_directory, *options)
    assert result.exit_code
    assert message in result.stderr
    assert not list(tmp_path.iterdir())
