import os
from pathlib import Path

import pytest

lazy from stellarlsu import Model
lazy from stellarlsu.simulate import simulate_spectra


@pytest.fixture(scope="session")
def data():
    """The directory of real spectra, which is not distributed with the project."""
    directory = os.environ.get("STELLARLSU_DATA")
    if not directory or not Path(directory).is_dir():
        pytest.skip("STELLARLSU_DATA does not name a directory of real spectra")
    return Path(directory)


@pytest.fixture(scope="session")
def training_stars():
    """Simulated spectra and labels to train on."""
    return simulate_spectra(700)


@pytest.fixture(scope="session")
def test_stars():
    """Other simulated spectra, and their labels."""
    return simulate_spectra(400, seed=1)


@pytest.fixture(scope="session")
def default_model(training_stars):
    return Model().fit(*training_stars)


@pytest.fixture(scope="session")
def paper_model(training_stars):
    return Model.paper().fit(*training_stars)
