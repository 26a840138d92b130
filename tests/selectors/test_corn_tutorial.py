"""The corn tutorial needs a file that cannot be redistributed, so it cannot be a doctest."""

import re
import textwrap
from pathlib import Path

import numpy as np
import pytest
from matplotlib import pyplot
from scipy.io import savemat

PAGE_PATH = Path(__file__).parents[2] / "docs/tutorials/corn.rst"
NUMBER_PATTERN = r"\d+\.\d+"


def extract_code_blocks(language):
    matches = re.findall(
        rf"code-block:: {language}\n((?:\n|    .*\n)+)", PAGE_PATH.read_text("utf-8")
    )
    return textwrap.dedent("".join(matches))


# chemotools has an invalid escape sequence in a docstring.
@pytest.mark.filterwarnings("ignore:.*invalid escape sequence")
def test_corn_tutorial_output_matches_page(data, tmp_path, monkeypatch, capsys):
    pytest.importorskip("chemotools")
    corn = np.load(data / "nir/corn.npz")
    monkeypatch.chdir(tmp_path)
    savemat("corn.mat", {"m5spec": {"data": corn["X"]}, "propvals": {"data": corn["Y"]}})
    exec(extract_code_blocks("python"), {})
    pyplot.close("all")
    actual, expected = capsys.readouterr().out, extract_code_blocks("text")
    assert (
        re.sub(NUMBER_PATTERN, " ", actual).split() == re.sub(NUMBER_PATTERN, " ", expected).split()
    )
    errors = [np.array(re.findall(NUMBER_PATTERN, text), float) for text in (actual, expected)]
    np.testing.assert_allclose(*errors, atol=0.002)
