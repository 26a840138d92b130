import subprocess
import sys
import zipfile

import numpy as np
import pytest
from click.testing import CliRunner

from stellarlsu import Model
from stellarlsu.cli import main
from stellarlsu.errors import PluginError
from stellarlsu.io.finding import find_files
from stellarlsu.plugins import available, create
from stellarlsu.plugins.registry import KINDS, find_entry
from stellarlsu.simulate import simulate_spectra
from stellarlsu.transforms import Rebin

PLUGIN_SOURCE = """
import numpy as np
from stellarlsu.plugins import Selector, Transform

class Scale(Transform):
    def __init__(self, factor=2.0):
        self.factor = factor
    def apply(self, batch):
        return batch.replace(flux=batch.flux * self.factor, sigma=batch.sigma * self.factor)

class HighestVariance(Selector):
    def select(self, X, y, groups):
        return np.argsort(-X.std(axis=0))[:5]
"""
BROKEN_SOURCE = "import a_library_that_is_missing"


@pytest.fixture(scope="module")
def stars():
    return simulate_spectra(60)


def list_plugins(*options):
    return CliRunner().invoke(main, ["plugins", *options])


def test_listing_imports_no_plugin_and_no_scientific_library():
    code = (
        "import sys; from stellarlsu.cli import main; main(['plugins'], standalone_mode=False);"
        "print(*sys.modules, file=sys.stderr)"
    )
    process = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert "wavelet_packet" in process.stdout
    forbidden_modules = {"numpy", "astropy", *(f"stellarlsu.{kind}" for kind in KINDS)}
    assert not forbidden_modules & set(process.stderr.split())


def test_third_party_plugin_is_imported_on_first_use(install_package):
    install_package("my_tools", "[stellarlsu.transforms]\nscale_up = my_tools:Scale", PLUGIN_SOURCE)
    assert ("scale_up", "my-tools", "1.2") in [entry[1:4] for entry in available("transforms")]
    assert "my-tools 1.2" in list_plugins().output
    assert "my_tools" not in sys.modules
    for name in ("scale_up", "Scale-Up", "ScaleUp", "My_Tools:scale_up"):
        assert create("transforms", {"name": name, "factor": 3}).factor == 3


def test_package_installed_after_the_first_scan_is_found(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    available()
    (metadata := tmp_path / "late-1.0.dist-info").mkdir()
    entry = "[stellarlsu.regressors]\nridge = sklearn.linear_model:Ridge"
    (metadata / "entry_points.txt").write_text(entry)
    assert type(create("regressors", "ridge")).__name__ == "Ridge"


def test_ambiguous_name_error_lists_qualified_names(install_package):
    for package, name in (("one", "scale"), ("two", "Scale")):
        install_package(
            package, f"[stellarlsu.transforms]\n{name} = {package}:Scale", PLUGIN_SOURCE
        )
    with pytest.raises(
        PluginError,
        match=r"Several packages provide the transform 'scale'. Choose 'two:Scale' or 'one:scale'",
    ):
        create("transforms", "scale")
    assert type(create("transforms", "two:scale")).__module__ == "two"
    assert "name clash: use one:scale" in list_plugins().output


def test_third_party_package_cannot_shadow_a_built_in(install_package, stars, tmp_path):
    models = Model(), Model.paper(selector={"name": "chain", "n_features_to_select": 3})
    baselines = [model.fit(*stars, names=["teff"]).predict(stars[0])["teff"] for model in models]
    entries = "".join(
        f"[stellarlsu.{kind}]\n"
        + "".join(f"{e.name} = a_conflict:Scale\n" for e in available(kind))
        for kind in KINDS[:3]
    )
    install_package("a_conflict", entries, PLUGIN_SOURCE)
    for model, expected in zip(models, baselines, strict=True):
        model.fit(*stars, names=["teff"]).write(tmp_path / "model.asdf", overwrite=True)
        actual = Model.read(tmp_path / "model.asdf").predict(stars[0])["teff"]
        np.testing.assert_array_equal(actual, expected)
    assert Model.read("lamost").labels
    assert "a_conflict" not in sys.modules
    assert type(create("transforms", "a-conflict:rebin")).__name__ == "Scale"
    assert "name clash: use a-conflict:rebin" in list_plugins().output


def test_aliased_built_in_resolves_to_the_built_in_entry(install_package):
    install_package("alias", "[stellarlsu.transforms]\nbin = stellarlsu.transforms.rebin:Rebin")
    assert find_entry(Rebin()).qualified_name == "stellarlsu:rebin"


def test_import_failure_is_isolated_to_one_plugin(install_package):
    install_package("faulty", "[stellarlsu.transforms]\nscale = faulty:Scale", BROKEN_SOURCE)
    with pytest.raises(PluginError, match=r"package faulty .*a_library_that_is_missing"):
        create("transforms", "scale")
    assert isinstance(create("transforms", "rebin"), Rebin)
    assert list_plugins().exit_code == 0
    result = list_plugins("--check")
    assert result.exit_code == 1
    assert "Repair or reinstall faulty" in result.output


@pytest.mark.parametrize(
    "text",
    [
        "[console_scripts]\nrun = a:main\nrun = b:main\n",
        "[console_scripts]\nrun = a:main\n[console_scripts]\n",
        "no section [stellarlsu.transforms]\n",
    ],
)
def test_invalid_metadata_of_an_unrelated_package_is_ignored(install_package, text):
    expected = available()
    install_package("unrelated", text)
    assert available() == expected


def test_duplicate_keys_do_not_hide_plugins(install_package):
    entries = (
        "[console_scripts]\na = b:c\na = b:d\n[stellarlsu.transforms]\nscale = duplicate_keys:Scale"
    )
    install_package("duplicate_keys", entries, PLUGIN_SOURCE)
    assert create("transforms", "scale").factor == 2


def test_missing_plugin_error_names_the_package(install_package, stars, tmp_path):
    uninstall = install_package(
        "my_tools", "[stellarlsu.transforms]\nscale = my_tools:Scale", PLUGIN_SOURCE
    )
    model = Model(["scale", "rest_frame", "rebin", "normalize"], "lasso_lars", "ols")
    model.fit(*stars, names=["teff"]).write(tmp_path / "model.asdf")
    uninstall()
    install_package("other", "[stellarlsu.transforms]\nscale = other:Scale", PLUGIN_SOURCE)
    with pytest.raises(PluginError, match="Install my-tools"):
        Model.read(tmp_path / "model.asdf")


@pytest.mark.parametrize("as_object", [False, True])
def test_prediction_does_not_need_the_selector_package(install_package, stars, tmp_path, as_object):
    uninstall = install_package(
        "my_tools",
        "[stellarlsu.selectors]\nhighest_variance = my_tools:HighestVariance",
        PLUGIN_SOURCE,
    )
    selector = create("selectors", "highest_variance") if as_object else "highest_variance"
    model = Model(selector=selector, regressor="ols").fit(*stars, names=["teff"])
    model.write(tmp_path / "model.asdf")
    uninstall()
    loaded = Model.read(tmp_path / "model.asdf")
    np.testing.assert_array_equal(loaded.predict(stars[0])["teff"], model.predict(stars[0])["teff"])
    assert "highest_variance" in repr(loaded)
    assert len(loaded.explain(stars[0], star=0)) == 5


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("rebim", "Did you mean 'rebin'"),
        ({"step": 1}, "has no name"),
        ({"name": 3}, "must be a string"),
        ({"name": "rebin", "stepp": 1}, "stepp"),
    ],
)
def test_invalid_spec_raises_a_specific_error(spec, message):
    with pytest.raises(PluginError, match=message):
        create("transforms", spec)


def test_plugins_are_found_in_zip_archives(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "plugins.zip", "w") as archive:
        archive.writestr("zipped.py", "class Placeholder: pass")
        archive.writestr("plain-1.0.dist-info/METADATA", "")
        archive.writestr(
            "zipped-1.2.dist-info/entry_points.txt",
            "[stellarlsu.transforms]\nz = zipped:Placeholder\n",
        )
    (tmp_path / "broken.zip").write_text("no archive")
    for name in "plugins.zip", "broken.zip", "missing.zip":
        monkeypatch.syspath_prepend(tmp_path / name)
    assert find_entry(create("transforms", "z"))[2:4] == ("zipped", "1.2")
    del sys.modules["zipped"]


def test_directory_search_uses_third_party_readers(install_package, tmp_path):
    (directory := tmp_path / "in").mkdir()
    (directory / "star.json").write_text('{"flux": [1, 2, 3]}')
    (directory / "settings.json").write_text("{}")
    code = """
import json
from stellarlsu.plugins import Batch, Reader
class Json(Reader):
    def identify(self, source):
        return source.text.startswith('{"flux"')
    def read(self, source):
        return Batch.create([5000, 5001, 5002], json.loads(source.text)["flux"])
"""
    install_package("jsonreader", "[stellarlsu.readers]\njson = jsonreader:Json\n", code)
    assert [path.name for path in find_files(directory)] == ["star.json"]
