"""Each PLS selector inside a model."""

import astropy.units as u
import numpy as np
import pytest
from astropy.table import Table
from click.testing import CliRunner
from pls_oracles import FAST_PARAMETERS

from stellarlsu import Model
from stellarlsu.cli import main
from stellarlsu.selectors import CARS, VIP, Chain
from stellarlsu.simulate import simulate_spectra
from stellarlsu.transforms import Normalize, Rebin, RestFrame, WaveletPacket

PIXEL_TRANSFORMS = [RestFrame(), Rebin(step=8e-4, start=3900 * u.AA, stop=4400 * u.AA), Normalize()]


@pytest.fixture(scope="module")
def datasets():
    return simulate_spectra(100), simulate_spectra(50, seed=1)


@pytest.mark.parametrize(
    "transforms", [PIXEL_TRANSFORMS, [*PIXEL_TRANSFORMS, WaveletPacket(level=2)]], ids=len
)
@pytest.mark.parametrize("name", FAST_PARAMETERS)
def test_model_predicts_teff_from_pixels_and_wavelets(datasets, name, transforms):
    training, (spectra, labels) = datasets
    model = Model(transforms, {"name": name, **FAST_PARAMETERS[name]}, "pls").fit(
        *training, names=["teff"]
    )
    error = np.abs(model.predict(spectra)["teff"] - labels["teff"]).mean()
    assert error < 0.4 * labels["teff"].std()
    assert len(model.features("teff")) == model.selectors_["teff"].support_.sum() < 100


def test_chain_of_selector_instances_round_trips_through_model_file(datasets, tmp_path):
    training, (spectra, _) = datasets
    chain = Chain([VIP(threshold=0.5), CARS(10, n_runs=2, n_rounds=5)])
    model = Model(transforms=PIXEL_TRANSFORMS, selector=chain, regressor="pls").fit(*training)
    model.write(tmp_path / "model.asdf")
    reloaded = Model.read(tmp_path / "model.asdf").predict(spectra)
    assert (reloaded["feh"] == model.predict(spectra)["feh"]).all()


def test_cli_sets_selector_parameters(datasets, tmp_path):
    (spectra, labels), _ = datasets
    files = [f"star{i}.ecsv" for i in range(40)]
    for name, flux in zip(files, spectra.flux[:40], strict=True):
        spectrum_table = Table(
            {"wavelength": u.Quantity(spectra.spectral_axis)[:300], "flux": flux[:300]}
        )
        spectrum_table.write(tmp_path / name)
    Table({"file": files, "teff": labels["teff"][:40], "rv": np.zeros(40)}).write(
        tmp_path / "labels.csv"
    )
    arguments = [
        *("train", str(tmp_path / "*.ecsv"), "--labels", str(tmp_path / "labels.csv")),
        *("--label", "teff", "--medium", "vacuum", "-o", str(tmp_path / "model.asdf")),
        *("--selector", "cars", "--set", "cars.n_features_to_select=7", "--regressor", "pls"),
        *("--set", "cars.n_runs=1", "--set", "cars.n_rounds=5"),
    ]
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code == 0, result.output
    assert len(Model.read(tmp_path / "model.asdf").features("teff")) == 7
