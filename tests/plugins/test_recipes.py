import copy

import astropy.units as u
import pytest

from stellarlsu.cli.recipes import build_recipe
from stellarlsu.errors import StellarLSUError
from stellarlsu.model import PRESETS


@pytest.fixture
def load_recipe(tmp_path):
    def load(text=None, options=(), parameters=(), encoding="utf-8"):
        if text is not None:
            (tmp_path / "recipe.toml").write_text(text, encoding)
        path = None if text is None else str(tmp_path / "recipe.toml")
        return build_recipe("paper", path, dict(options), dict(parameters))

    return load


def test_options_override_file_and_file_overrides_preset(load_recipe):
    text = 'selector = "vip"\nregressor = "pls"\nresamples = 3'
    recipe = load_recipe(text, {"selector": "cars", "regressor": None}, {"cars.n_runs": "2"})
    assert recipe == {
        "transforms": PRESETS["paper"]["transforms"],
        "selector": {"name": "cars", "n_runs": 2},
        "regressor": "pls",
        "resamples": 3,
    }


@pytest.mark.parametrize(
    "step", ["selector", "lasso_lars_bs", "LassoLarsBS", "stellarlsu:lasso_lars_bs"]
)
def test_set_applies_to_every_label_without_mutating_the_preset(load_recipe, step):
    original_presets = copy.deepcopy(PRESETS)
    selector = load_recipe(parameters={f"{step}.n_candidates": "99"})["selector"]
    assert {spec["n_candidates"] for spec in selector.values()} == {99}
    assert selector["teff"]["n_features_to_select"] == 23
    assert original_presets == PRESETS


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("4", 4),
        ("1e-4", 1e-4),
        (".5", 0.5),
        ("4000.", 4000.0),
        ("True", True),
        ("None", None),
        ("bior2.2", "bior2.2"),
        ('"none"', "none"),
        ("[0, 1.5]", [0, 1.5]),
        ("400 nm", 400 * u.nm),
        ("4E3 Angstrom", 4000 * u.AA),
        ("-30 km / s", -30 * u.km / u.s),
        ("3 unknown units", "3 unknown units"),
    ],
)
def test_set_parses_typed_values(load_recipe, text, value):
    step = load_recipe(options={"transforms": ["rebin"]}, parameters={"rebin.x": text})[
        "transforms"
    ][0]
    assert step["x"] == value
    assert type(step["x"]) is type(value)


def test_recipe_file_accepts_bom_crlf_and_any_case(load_recipe):
    text = '# Mine\r\n[[Transforms]]\r\nname = "rebin"\r\nstart = "400 nm"\r\n\r\n[Selector]\r\n'
    recipe = load_recipe(
        text + 'Teff = "vip"\r\n"[Fe/H]" = "spa"\r\nDefault = "None"', encoding="utf-8-sig"
    )
    assert recipe["transforms"] == [{"name": "rebin", "start": 400 * u.nm}]
    assert recipe["selector"] == {"teff": "vip", "feh": "spa", "default": "None"}


@pytest.mark.parametrize(
    ("text", "parameters", "message"),
    [
        ("selector = vip", {}, "not a TOML recipe"),
        ("", {}, "is empty"),
        ('selectors = "vip"', {}, "may set: transforms, selector"),
        ('[transforms]\nname = "rebin"', {}, r"\[\[transforms\]\]"),
        ("[[transforms]]\nlevel = 4", {}, "is no step"),
        ('selector = ["vip", "spa"]', {}, "is no step"),
        ('resamples = "many"', {}, "must be an integer"),
        (None, {"level": "4"}, "PLUGIN.PARAMETER=VALUE"),
        (None, {"cars.n_runs": "4"}, "no step 'cars'"),
        ('selector = "None"', {"selector.k": "4"}, "no step 'selector'"),
    ],
)
def test_invalid_recipe_raises_a_specific_error(load_recipe, text, parameters, message):
    with pytest.raises(StellarLSUError, match=message):
        load_recipe(text, parameters=parameters)


def test_transform_edits_apply_from_file_then_options(load_recipe):
    text = '[After]\nrebin = { name = "rebin", start = "400 nm" }\n[replace]\nrebin = "none"'
    options = {"before": {"rest_frame": "normalize"}, "replace": {"match_resolution": "none"}}
    transforms = load_recipe(text, options)["transforms"]
    assert transforms[:3] == ["normalize", "rest_frame", {"name": "rebin", "start": 400 * u.nm}]
    assert transforms[3:] == PRESETS["paper"]["transforms"][3:]


@pytest.mark.parametrize("step", ["selector", "relevance"])
def test_set_applies_to_the_default_selector(step):
    recipe = build_recipe("default", None, {}, {f"{step}.n_features_to_select": "300"})
    assert recipe["selector"] == {"name": "relevance", "n_features_to_select": 300}


def test_set_changes_the_sparse_preset_feature_count():
    recipe = build_recipe("sparse", None, {}, {"selector.n_features_to_select": "40"})
    assert recipe["selector"] == {"name": "local_stepwise", "n_features_to_select": 40}
