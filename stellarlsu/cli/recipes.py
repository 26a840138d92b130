"""A recipe from a preset, a TOML file and options, each overriding the one before."""

import inspect
import re
import tomllib
from pathlib import Path
from typing import Any

lazy import astropy.units as u

from stellarlsu.errors import InputError
lazy from stellarlsu.io.labels.names import canonicalize_label
lazy from stellarlsu.model import (
    NO_SELECTOR,
    Model,
    edit_transforms,
    get_preset,
    is_per_label,
    resolve_selector,
)
lazy from stellarlsu.plugins.registry import find_plugin, is_same_name
lazy from stellarlsu.plugins.settings import check_integer

_PLUGIN_KINDS = {"transforms": "transforms", "selector": "selectors", "regressor": "regressors"}
_EDIT_KEYS = ("before", "after", "replace")
_DECIMAL_PATTERN = re.compile(r"[-+]?(\d+\.\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_QUANTITY_PATTERN = re.compile(r"[-+]?[\d.]+(e[-+]?\d+)? +[^\W\d].*", re.IGNORECASE)


def build_recipe(
    preset: str, path: str | None, overrides: dict[str, Any], parameters: dict[str, str]
) -> dict[str, Any]:
    """Return the arguments of ``Model``."""
    recipe = get_preset(preset)
    supplied_overrides = {key: value for key, value in overrides.items() if value is not None}
    for layer in (_read_recipe(path) if path else {}, supplied_overrides):
        edits = {key: layer.pop(key) for key in _EDIT_KEYS if key in layer}
        recipe |= layer
        recipe["transforms"] = edit_transforms(recipe["transforms"], **edits)
    allowed_keys = [*inspect.signature(Model).parameters, *_EDIT_KEYS]
    if unknown_keys := recipe.keys() - allowed_keys:
        raise InputError(
            f"{path} sets {min(unknown_keys)!r}. A recipe may set: {', '.join(allowed_keys)}."
        )
    if parameters:
        recipe["selector"] = resolve_selector(recipe["selector"], recipe["regressor"])
    for target, text in parameters.items():
        plugin_name, _, parameter = target.rpartition(".")
        matched_plugins: list[str] = []
        for key in _PLUGIN_KINDS:
            recipe[key] = _apply_parameter(
                recipe[key], key, plugin_name, {parameter: _parse_value(text)}, matched_plugins
            )
        if not matched_plugins:
            raise InputError(
                f"--set {target}: the recipe has no step {plugin_name!r}. Write "
                "PLUGIN.PARAMETER=VALUE, where PLUGIN is one of its plugins, selector or regressor."
            )
    return recipe


def _read_recipe(path: str) -> dict[str, Any]:
    try:
        content = tomllib.loads(Path(path).read_text("utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeError) as error:
        raise InputError(f"{path} is not a TOML recipe in UTF-8: {error}.") from error
    recipe = {key.lower(): _parse_quantities(value) for key, value in content.items()}
    if not recipe:
        raise InputError(f"{path} is empty. A recipe may set: {', '.join(_PLUGIN_KINDS)}.")
    if "transforms" in recipe:
        if not isinstance(recipe["transforms"], list):
            raise InputError(f"In {path}, transforms must be a list. Write each as [[transforms]].")
        recipe["transforms"] = [_normalize_step(step, path) for step in recipe["transforms"]]
    for key in recipe.keys() & {"selector", "regressor"}:
        recipe[key] = _normalize_step(recipe[key], path)
    for key in recipe.keys() & _EDIT_KEYS:
        if not isinstance(recipe[key], dict):
            raise InputError(f'In {path}, write [{key}], then a line such as rebin = "normalize".')
        recipe[key] = {
            name: [
                _normalize_step(step, path)
                for step in (new_steps if isinstance(new_steps, list) else [new_steps])
            ]
            for name, new_steps in recipe[key].items()
        }
    for key in recipe.keys() & {"resamples", "sample_size"}:
        check_integer(f"In {path}, {key}", recipe[key], int(key == "sample_size"))
    return recipe


def _normalize_step(step: Any, path: str) -> Any:
    """Validate a step, and canonicalize the label names of a per-label step."""
    if isinstance(step, str) or (isinstance(step, dict) and "name" in step):
        return step
    if not (
        isinstance(step, dict)
        and all(isinstance(label_step, str | dict) for label_step in step.values())
    ):
        raise InputError(
            f"In {path}, {step!r} is no step specification. Write a plugin's name, a table of "
            "its name and parameters, or a table from labels to those."
        )
    return {
        "default" if label.lower() == "default" else canonicalize_label(label): _normalize_step(
            label_step, path
        )
        for label, label_step in step.items()
    }


def _parse_value(text: str) -> Any:
    if text.lower() in ("none", "true", "false"):
        return {"true": True, "false": False}.get(text.lower())
    try:
        return _parse_quantities(tomllib.loads(f"value = {text}")["value"])
    except tomllib.TOMLDecodeError:
        # TOML rejects decimals such as ".5" and "4000.".
        return float(text) if _DECIMAL_PATTERN.fullmatch(text) else _parse_quantities(text)


def _parse_quantities(value: Any) -> Any:
    """Convert strings such as "4000 Angstrom" to quantities, recursively."""
    if isinstance(value, dict):
        return {key: _parse_quantities(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_parse_quantities(item) for item in value]
    if isinstance(value, str) and _QUANTITY_PATTERN.fullmatch(value):
        try:
            return u.Quantity(value)
        except TypeError, ValueError:
            return value
    return value


def _apply_parameter(
    step: Any, key: str, plugin_name: str, update: dict[str, Any], matched_plugins: list[str]
) -> Any:
    """Return ``step`` with ``update`` applied where it matches; append to ``matched_plugins``."""
    if isinstance(step, list):
        return [_apply_parameter(item, key, plugin_name, update, matched_plugins) for item in step]
    if is_per_label(step):
        return {
            label: _apply_parameter(label_step, key, plugin_name, update, matched_plugins)
            for label, label_step in step.items()
        }
    spec = {"name": step} if isinstance(step, str) else step
    if spec is None or str(spec["name"]).lower() == NO_SELECTOR:
        return step
    entry = find_plugin(_PLUGIN_KINDS[key], spec["name"])
    if not any(is_same_name(plugin_name, name) for name in (key, entry.name, entry.qualified_name)):
        return step
    matched_plugins.append(entry.name)
    return spec | update
