"""Editing a recipe's list of transforms by their names."""

from collections.abc import Mapping, Sequence
from typing import Any

from stellarlsu.errors import InputError
from stellarlsu.plugins import registry
from stellarlsu.training.plans import is_empty_step, is_per_label


def edit_transforms(
    transforms: Sequence[Any],
    *,
    before: Mapping[str, Any] | None = None,
    after: Mapping[str, Any] | None = None,
    replace: Mapping[str, Any] | None = None,
) -> list[Any]:
    """Return the transforms with steps inserted or replaced. Names refer to the unedited list."""
    inserted, replaced, appended = (
        _index_edits(edits, transforms) for edits in (before, replace, after)
    )
    edited = []
    for index, step in enumerate(transforms):
        for steps in inserted.get(index), replaced.get(index, step), appended.get(index):
            edited += list(steps) if isinstance(steps, list | tuple) else [steps]
    return [step for step in edited if not is_empty_step(step)]


def _index_edits(edits: Mapping[str, Any] | None, transforms: Sequence[Any]) -> dict[int, Any]:
    if not isinstance(edits, Mapping | None):
        raise InputError(
            f"{edits!r} does not name a position. Give a dict from a transform's name to "
            "the new step, such as {'rebin': 'normalize'}."
        )
    return {_find_transform(name, transforms): steps for name, steps in (edits or {}).items()}


def _list_plugin_names(step: Any) -> list[str]:
    """Return the name of a step's plugin, or of each label's."""
    if is_per_label(step):
        return [name for label_step in step.values() for name in _list_plugin_names(label_step)]
    if isinstance(step, str | Mapping):
        return [(step if isinstance(step, str) else step["name"]).rpartition(":")[2]]
    return [getattr(step, "__name__", type(step).__name__)]


def _find_transform(name: str, transforms: Sequence[Any]) -> int:
    unqualified = name.rpartition(":")[2]
    indices = [
        index
        for index, step in enumerate(transforms)
        if any(registry.is_same_name(other, unqualified) for other in _list_plugin_names(step))
    ]
    if len(indices) > 1:
        raise InputError(f"The recipe has {name!r} {len(indices)} times. List all its transforms.")
    if not indices:
        present = ", ".join(_list_plugin_names(step)[0] for step in transforms)
        raise InputError(f"The recipe has no transform {name!r}. It has: {present}.")
    return indices[0]
