"""Recipes, plugins and whatever plugins hold, as plain data. No pickle, and no import path.

A type that YAML lacks is stored as a mapping whose ``is`` entry names the type.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
lazy import astropy.units as u

from stellarlsu.errors import ModelFileError
from stellarlsu.plugins import registry
from stellarlsu.plugins.introspection import get_fitted_state, get_parameters


def encode_value(value: Any, *, as_recipe: bool = False) -> Any:
    """Turn fitted state into a tree, or, with ``as_recipe``, a recipe that need not be exact."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray) and (unit := getattr(value, "unit", None)) is not None:
        return {"is": "quantity", "value": encode_value(value.view(np.ndarray)), "unit": str(unit)}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufU":
        # A copy, because ASDF would store all of the array that a view looks into.
        return value.copy() if value.ndim else value.item()
    if isinstance(value, list | tuple):
        items = [encode_value(item, as_recipe=as_recipe) for item in value]
        return items if isinstance(value, list) else {"is": "tuple", "items": items}
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        entries = {key: encode_value(item, as_recipe=as_recipe) for key, item in value.items()}
        return {"is": "mapping", "items": entries} if "is" in value else entries
    if entry := registry.find_entry(value):
        return _encode_plugin(value, entry, as_recipe)
    if as_recipe:
        return repr(value)
    raise ModelFileError(
        f"A model file cannot hold {type(value).__name__}, which is neither plain data nor an "
        "installed plugin. Use this model in memory, or register the class as an entry point."
    )


def _encode_plugin(plugin: Any, entry: registry.PluginEntry, as_recipe: bool) -> dict[str, Any]:
    if as_recipe or entry.kind == "selectors":
        # By name alone, so that reading it back imports nothing.
        return {"name": entry.qualified_name} | encode_value(get_parameters(plugin), as_recipe=True)
    return {
        "is": "plugin",
        "kind": entry.kind,
        "name": entry.qualified_name,
        "package_version": entry.version,
        "parameters": encode_value(get_parameters(plugin)),
        "state_version": getattr(plugin, "state_version", 1),
        "state": encode_value(get_fitted_state(plugin)),
    }


def decode_value(tree: Any) -> Any:
    """Invert `encode_value`."""
    if isinstance(tree, list):
        return [decode_value(item) for item in tree]
    if not isinstance(tree, dict):
        return tree
    match tree.get("is"):
        case None:
            return {key: decode_value(item) for key, item in tree.items()}
        case "mapping":
            return {key: decode_value(item) for key, item in tree["items"].items()}
        case "tuple":
            return tuple(decode_value(tree["items"]))
        case "quantity":
            return tree["value"] * u.Unit(tree["unit"])
        case "plugin":
            return _decode_plugin(tree)
    raise ValueError(f"it holds an unknown kind of value, {tree['is']!r}")


def _decode_plugin(tree: dict[str, Any]) -> Any:
    plugin = registry.create(
        tree["kind"], decode_value(tree["parameters"]) | {"name": tree["name"]}
    )
    state, version = decode_value(tree["state"]), tree["state_version"]
    current_version = getattr(plugin, "state_version", 1)
    if version > current_version:
        package = tree["name"].partition(":")[0]
        raise ModelFileError(
            f"The model's {tree['name']} was saved by {package} {tree['package_version']}, "
            f"which is newer than the one installed. Upgrade {package}."
        )
    if version < current_version:
        state = plugin.upgrade_state(state, version)
    vars(plugin).update(state)
    return plugin
