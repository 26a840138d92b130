import copy
import subprocess
import sys
from pathlib import Path

import asdf
import numpy as np
import pytest
from stacks import NARROW, rebuild_stack

from stellarlsu import Model
from stellarlsu.errors import ModelFileError, OutputExistsError
from stellarlsu.model_file import storage
from stellarlsu.model_file.plain_data import decode_value, encode_value
from stellarlsu.regressors import OLS


@pytest.fixture(scope="module")
def model_path(paper_model, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "paper.asdf"
    paper_model.write(path)
    return path


@pytest.mark.parametrize("name", ["default_model", "paper_model"])
def test_model_round_trips_through_file(name, request, test_stars, tmp_path):
    model = request.getfixturevalue(name)
    model.write(tmp_path / "model.asdf")
    loaded = Model.read(tmp_path / "model.asdf")
    (tmp_path / "model.asdf").unlink()
    before, after = (
        each.predict(rebuild_stack(test_stars[0], slice(60))) for each in (model, loaded)
    )
    for key in before.colnames:
        np.testing.assert_array_equal(before[key], after[key])
    assert before.meta == after.meta
    assert np.array_equal(
        model.features("feh")["coefficient"], loaded.features("feh")["coefficient"]
    )
    assert repr(loaded) == repr(model)
    loaded.write(tmp_path / "again.asdf")
    assert Model.read(tmp_path / "again.asdf").name == model.name


def test_loaded_model_can_be_retrained(training_stars, tmp_path):
    stars = rebuild_stack(training_stars[0], slice(40)), training_stars[1][:40]
    model = Model(NARROW, {"name": "lasso_lars", "n_features_to_select": 5}, "ols")
    model.fit(*stars, names=["teff"]).write(tmp_path / "model.asdf")
    assert Model.read(tmp_path / "model.asdf").fit(*stars, names=["teff"]).name == model.name


def test_write_overwrites_only_on_request(paper_model, tmp_path):
    path = tmp_path / "model.asdf"
    path.write_text("existing content")
    with pytest.raises(OutputExistsError, match="overwrite"):
        paper_model.write(path)
    assert path.read_text() == "existing content"
    paper_model.write(path, overwrite=True)
    assert [Model.read(file).name for file in tmp_path.iterdir()] == [paper_model.name]


def test_file_opens_in_plain_asdf_and_matches_schema(model_path):
    with asdf.config_context() as config:
        config.add_resource_mapping({storage.SCHEMA_URI: storage.SCHEMA_PATH.read_bytes()})
        asdf.schema.check_schema(asdf.schema.load_schema(storage.SCHEMA_URI))
        with asdf.open(model_path, custom_schema=storage.SCHEMA_URI) as file:
            del file["stellarlsu"]["model"]["trained"]["estimators"][0]["support"]
            with pytest.raises(asdf.ValidationError, match="support"):
                file.validate()


@pytest.mark.parametrize(
    "setting",
    [
        {"array_inline_threshold": 10**6},
        {"all_array_storage": "inline"},
        {"all_array_storage": "external"},
        {"all_array_compression": "zlib"},
        {"lazy_tree": True},
        {"default_version": "1.2.0"},
    ],
    ids=str,
)
def test_file_is_independent_of_asdf_configuration(setting, model_path, paper_model, tmp_path):
    with asdf.config_context() as config:
        ((name, value),) = setting.items()
        setattr(config, name, value)
        paper_model.write(tmp_path / "model.asdf")
        assert Model.read(tmp_path / "model.asdf").name == paper_model.name
        assert getattr(asdf.get_config(), name) == value
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [model_path.read_bytes()]


def test_compressed_file_is_read(tmp_path):
    original = Path(__file__).parent / "versions" / "1.asdf"
    # An older asdf warns that a newer one wrote the file.
    with asdf.open(original, ignore_missing_extensions=True) as file:
        file.write_to(tmp_path / "packed.asdf", all_array_compression="zlib")
    assert Model.read(tmp_path / "packed.asdf").name == Model.read(original).name


def test_plugin_upgrades_older_state_and_rejects_newer(monkeypatch):
    older_tree = encode_value(OLS().fit(np.eye(3)[:, :1], np.array([2.0, 0, 0])))
    version = OLS.state_version
    monkeypatch.setattr(OLS, "state_version", version + 1)
    monkeypatch.setattr(
        OLS, "upgrade_state", classmethod(lambda cls, state, old: state | {"from_": old})
    )
    upgraded = decode_value(older_tree)
    assert (upgraded.from_, upgraded.coef_[0]) == (version, pytest.approx(2))
    newer_tree = encode_value(upgraded)
    monkeypatch.undo()
    with pytest.raises(ModelFileError, match=r"newer.*Upgrade stellarlsu"):
        decode_value(newer_tree)


def test_plain_values_round_trip(paper_model, tmp_path):
    values = {
        "is": ("yes", "1e3", "null", "Å", "", -0.0, 1e-320, np.inf),
        "arrays": [np.array(["Hα", "b"]), np.zeros((0, 3)), np.eye(2, dtype=bool), np.eye(3).T[1:]],
    }
    model = copy.deepcopy(paper_model)
    model._name, model._pipeline.estimators[0].regressor.values_ = "", values
    model.write(tmp_path / "model.asdf")
    loaded = Model.read(tmp_path / "model.asdf")._pipeline.estimators[0].regressor.values_
    np.testing.assert_equal(loaded, values)


def flip_bit(raw, offset):
    return raw[:offset] + bytes([raw[offset] ^ 1]) + raw[offset + 1 :]


def enlarge_block(raw):
    size_offset = raw.index(b"\xd3BLK") + 30
    return raw[:size_offset] + (2**31).to_bytes(8) + raw[size_offset + 8 :]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda raw: b"", "not an ASDF"),
        (lambda raw: raw[:500], "damaged|no stellarlsu model"),
        (lambda raw: raw[: len(raw) // 2], "damaged"),
        (lambda raw: flip_bit(raw, len(raw) // 2), "checksum"),
        (lambda raw: raw.replace(b"level: 5", b"level: 4"), "checksum"),
        (lambda raw: raw.replace(b"format_version: 3", b"format_version: 9"), "newer.*Upgrade"),
        (lambda raw: raw.replace(b"source: 0", b"source: other.asdf"), "another file"),
        (
            lambda raw: raw.replace(b"written_by: ", b"written_by: &a [*a] #"),
            "damaged",
        ),
        (lambda raw: raw.replace(b"written_by:", b"written_by: !!python/name:print"), "damaged"),
        (lambda raw: raw.replace(b"written_by: ", b"written_by: {$ref: a.asdf} #"), "another file"),
        (lambda raw: raw.replace(b"written_by:", b"written_by: !unit/unit-1.0.0"), "foreign"),
        (lambda raw: raw.replace(b"shape: [", b"shape: [99999999, ", 1), "over 1 GiB"),
        (enlarge_block, "over 1 GiB"),
    ],
)
def test_damaged_and_newer_files_are_rejected(model_path, tmp_path, damage, message):
    (tmp_path / "bad.asdf").write_bytes(damage(model_path.read_bytes()))
    with pytest.raises(ModelFileError, match=message):
        Model.read(tmp_path / "bad.asdf")


def test_read_imports_no_selector_or_asdf_extension(model_path):
    code = (
        f"import sys, stellarlsu; stellarlsu.Model.read({str(model_path)!r}); print(*sys.modules)"
    )
    modules = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    slow_modules = {
        "sklearn",
        "stellarlsu.selectors",
        "specutils",
        "asdf_astropy.extensions",
        "gwcs",
    }
    assert not slow_modules & set(modules.stdout.split())
