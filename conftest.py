"""Configuration shared by the doctests in docstrings and docs."""

import os

import pytest

os.environ["MPLBACKEND"] = "agg"


@pytest.fixture(autouse=True)
def run_doctests_in_temporary_directory(request):
    """Keep the files that examples write out of the source tree."""
    if isinstance(request.node, pytest.DoctestItem):
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
