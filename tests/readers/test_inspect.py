import re

import numpy as np
import pytest
import survey_files as files
from click.testing import CliRunner
from matplotlib.figure import Figure

from stellarlsu.cli import main
from stellarlsu.io.reading import read_batch
from stellarlsu.plots._raw_spectrum import plot_raw_spectrum

WAVELENGTH, FLUX = files.make_log_wavelength(200, 3.7), np.random.default_rng(0).normal(100, 2, 200)


def run_inspect(*arguments):
    result = CliRunner().invoke(main, ["inspect", *map(str, arguments)], catch_exceptions=False)
    lines = [re.split(r"  +", line) for line in result.output.splitlines()]
    return {name: values for name, *values in lines}


@pytest.fixture
def echelle_path(tmp_path):
    wavelength = np.r_[WAVELENGTH / 10, WAVELENGTH[:150] / 10 + 20]
    columns = np.c_[wavelength, np.resize(FLUX, 350), np.full(350, 2), np.arange(350) < 35]
    np.savetxt(tmp_path / "a$.txt", columns, header="wave_air a b dq")
    return tmp_path / "a$.txt"


def test_inspect_reports_survey_metadata(tmp_path):
    fields = run_inspect(
        files.write_lamost(tmp_path / "a.fits", WAVELENGTH, FLUX, RA=10.5, DEC=-2.0)
    )
    assert fields["reader"] == ["lamost"]
    assert fields["velocity"] == ["29.98 km/s", "the card Z"]
    assert fields["position"][0] == "RA 10.50000, Dec -2.00000"
    assert fields["date"] == ["not given"]


def test_inspect_reports_and_plots_selected_columns(echelle_path, tmp_path):
    options = "--spectrum-column", "flux=a", "--spectrum-column", "error=2"
    fields = run_inspect(echelle_path, *options, "--plot", tmp_path / "a.png")
    assert (fields["stars"], fields["pieces"][0], fields["pixels"]) == (
        ["1"],
        "2",
        ["150 to 200 in each"],
    )
    assert fields["unit"][1] == "nm, inferred from the wavelength range"
    assert fields["medium"] == ["air", "the name of column wave_air"]
    assert fields["mask"] == ["10.0% of pixels", "column dq, in which 0 is good"]
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    (ax,) = plot_raw_spectrum(read_batch(echelle_path, columns={"flux": "a"}), Figure()).axes
    assert [(line.get_label(), len(line.get_xdata())) for line in ax.lines] == [
        ("flux", 200),
        ("masked", 35),
        ("flux", 150),
    ]
