import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from astropy.table import Table
from click.testing import CliRunner
from survey_files import write_lamost

from stellarlsu import Model
from stellarlsu.cli import main
from stellarlsu.core.conventions import compute_doppler_factor
from stellarlsu.plugins import available, check_regressor, check_selector, check_transform
from stellarlsu.simulate import simulate_spectra

RECIPE = Path(__file__).parents[2] / "examples" / "stellarlsu-example" / "recipe.toml"
pytestmark = pytest.mark.skipif(
    "stellarlsu-example" not in {entry.package for entry in available()},
    reason="needs the example plugins: pip install ./examples/stellarlsu-example",
)


@pytest.fixture(scope="module")
def survey_directory(tmp_path_factory):
    directory, (spectra, labels) = tmp_path_factory.mktemp("survey"), simulate_spectra(70)
    redshift = compute_doppler_factor(spectra.meta["radial_velocity"].value) - 1
    labels["obsid"] = 101001 + np.arange(len(labels))
    for i, obsid in enumerate(labels["obsid"]):
        flux, ivar = spectra.flux.value[i], spectra.uncertainty.array[i] ** -2
        write_lamost(
            directory / f"{obsid}.fits", spectra.spectral_axis.value, flux, ivar, redshift[i], obsid
        )
    labels.write(directory / "labels.ecsv")
    return directory


def run_cli(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def train_model(survey_directory, output, *options):
    run_cli(
        "train",
        survey_directory,
        "--labels",
        survey_directory / "labels.ecsv",
        "-o",
        output,
        *options,
    )
    return Model.read(output)


def test_example_plugins_are_listed_and_conform():
    lines = [line.split() for line in run_cli("plugins").splitlines()]
    assert ["despike", "stellarlsu-example", "0.1.0"] in lines
    assert ["mrmr", "stellarlsu-example", "0.1.0"] in lines
    check_transform("despike")
    check_selector("mrmr")
    check_regressor("bayes_linear")


def test_command_line_options_set_plugin_parameters(survey_directory, tmp_path):
    options = ["--before=rest_frame=despike", "--replace=wavelet_packet=none"]
    options += ["--selector=mrmr", "--regressor=ols", "--label=teff"]
    options += ["--set=despike.window=9", "--set=mrmr.n_features_to_select=7"]
    model = train_model(survey_directory, tmp_path / "model.asdf", *options)
    assert model._pipeline.preprocessor.observed_transforms[0].window == 9
    assert len(model.features("teff")) == 7


def test_model_from_recipe_file_predicts_in_a_new_process(survey_directory, tmp_path):
    model = train_model(survey_directory, tmp_path / "model.asdf", "--recipe", RECIPE)
    assert model._pipeline.preprocessor.observed_transforms[0].threshold == 4
    assert [len(model.features(label)) for label in model.labels] == [15, 25, 25]
    code = (
        "import sys, stellarlsu as lsu;"
        "lsu.Model.read('model.asdf').predict(sys.argv[1]).write('stars.ecsv');"
        "print(*sys.modules)"
    )
    command = [sys.executable, "-c", code, str(survey_directory / "*.fits")]
    modules = subprocess.check_output(command, cwd=tmp_path, text=True).split()
    assert "stellarlsu_example.despike" in modules
    assert "stellarlsu_example.mrmr" not in modules
    actual = Table.read(tmp_path / "stars.ecsv")["teff"].value
    np.testing.assert_allclose(
        actual, model.predict(survey_directory / "*.fits")["teff"].value, rtol=1e-6
    )
    assert abs(actual - Table.read(survey_directory / "labels.ecsv")["teff"].value).mean() < 150
