"""Turning a recipe of names, parameters and objects into unfitted plugins for each label."""

import copy
import inspect
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from stellarlsu.errors import InputError
from stellarlsu.plugins import registry
from stellarlsu.plugins.capabilities import RegressorCapabilities, is_joint, is_plugin
from stellarlsu.plugins.contracts import FeatureTransform, Transform

NO_SELECTOR = "none"


class EstimatorPlan(NamedTuple):
    """The steps, after the shared transforms, of labels that are fitted together.

    There is a selector for each label. Labels that share a joint selector hold the same object.
    """

    labels: list[str]
    transforms: list[Any]
    selectors: list[Any]
    regressor: Any


def is_per_label(step: Any) -> bool:
    """Return whether a step maps labels to steps, and not a plugin's name and parameters."""
    return isinstance(step, Mapping) and "name" not in step


def is_empty_step(step: Any) -> bool:
    """Return whether a step is None or "none"."""
    return step is None or (isinstance(step, str) and step.lower() == NO_SELECTOR)


def build_plans(
    transforms: Sequence[Any], selector: Any, regressor: Any, labels: Sequence[str]
) -> tuple[list[Any], list[EstimatorPlan]]:
    """Return the transforms that all labels share, and the plans of the remaining steps."""
    shared_transforms: list[Any] = []
    for step in transforms:
        plugin = None if is_per_label(step) else _create_plugin("transforms", step)
        if not isinstance(plugin, Transform):
            break
        shared_transforms.append(plugin)
    label_steps = transforms[len(shared_transforms) :]
    label_groups: dict[Hashable, list[str]] = {}
    for label in labels:
        regressor_step = _get_label_step(regressor, label)
        keys = [_compute_key("transforms", _get_label_step(step, label)) for step in label_steps]
        key = (*keys, _compute_key("regressors", regressor_step))
        joint = is_joint(_create_plugin("regressors", regressor_step))
        label_groups.setdefault(key if joint else label, []).append(label)
    selector, plans = resolve_selector(selector, regressor, labels), []
    for names in label_groups.values():
        steps = [_get_label_step(step, names[0]) for step in label_steps]
        plugins = [_create_plugin("transforms", step) for step in steps if not is_empty_step(step)]
        regressor_plugin = _create_plugin("regressors", _get_label_step(regressor, names[0]))
        plans.append(
            EstimatorPlan(names, plugins, _create_selectors(selector, names), regressor_plugin)
        )
        _check_plan(plans[-1])
    return shared_transforms, plans


def resolve_selector(selector: Any, regressor: Any, labels: Sequence[str] = ()) -> Any:
    """Substitute the regressor's default selector wherever a recipe names none."""
    if not (is_per_label(selector) or is_per_label(regressor)):
        if selector is not None:
            return selector
        plugin = _create_plugin("regressors", regressor)
        return RegressorCapabilities.from_regressor(plugin).default_selector
    named = [label for step in (selector, regressor) if is_per_label(step) for label in step]
    return {
        label: resolve_selector(_get_label_step(selector, label), _get_label_step(regressor, label))
        for label in labels or named
    }


def allows_native_blend(plan: EstimatorPlan) -> bool:
    """Return whether a plan has a joint, nonlinear regressor with its default selector.

    With any other plan the user has asked for a particular formula, which must not be blended.
    """
    capabilities = RegressorCapabilities.from_regressor(plan.regressor)
    if capabilities.linear or not capabilities.joint or capabilities.default_selector is None:
        return False
    default_type = type(_create_plugin("selectors", capabilities.default_selector))
    return all(type(selector) is default_type for selector in plan.selectors)


def _get_label_step(step: Any, label: str) -> Any:
    if not is_per_label(step):
        return step
    if label not in step and "default" not in step:
        raise InputError(
            f"A step is given for {', '.join(step)} but not for {label}. Add an entry for "
            f"{label!r} or 'default'; or, if this is one plugin's parameters, its 'name'."
        )
    return step.get(label, step.get("default"))


def _resolve_plugin(kind: str, step: Any) -> Any:
    if is_empty_step(step):
        return None
    return step() if inspect.isclass(step) else registry.create(kind, step)


def _create_plugin(kind: str, step: Any) -> Any:
    """Return a plugin that fitting may modify without changing the user's object."""
    return copy.deepcopy(_resolve_plugin(kind, step))


def _create_selectors(selector: Any, labels: list[str]) -> list[Any]:
    """Return each label's selector; labels with equal joint selectors share one."""
    created: dict[Hashable, Any] = {}
    selectors = []
    for label in labels:
        plugin = _create_plugin("selectors", step := _get_label_step(selector, label))
        key = _compute_key("selectors", step) if is_joint(plugin) else label
        selectors.append(created.setdefault(key, plugin))
    return selectors


def _compute_key(kind: str, step: Any) -> Hashable:
    """Return a key that is equal for steps that create equal plugins, however they are written."""
    return _make_hashable(_resolve_plugin(kind, step))


def _make_hashable(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return str(getattr(value, "unit", "")), _make_hashable(np.asarray(value).tolist())
    if isinstance(value, list | tuple):
        return tuple(map(_make_hashable, value))
    if isinstance(value, Mapping):
        return frozendict({key: _make_hashable(item) for key, item in value.items()})
    if is_plugin(value):
        return type(value), _make_hashable(vars(value))
    return value if isinstance(value, Hashable) else id(value)


def _check_plan(plan: EstimatorPlan) -> None:
    for position, step in enumerate(plan.transforms, 1):
        if not isinstance(step, Transform | FeatureTransform):
            raise InputError(f"{step!r} is not a transform. Subclass stellarlsu.plugins.Transform.")
        if isinstance(step, FeatureTransform) and position < len(plan.transforms):
            raise InputError(f"{step!r} yields features, not spectra. Make it the last transform.")
    for selector in plan.selectors:
        if selector is not None and not hasattr(selector, "get_support"):
            raise InputError(f"{selector!r} is not a selector: it needs fit and get_support.")
    if not hasattr(plan.regressor, "predict"):
        raise InputError(f"{plan.regressor!r} is not a regressor: it needs fit and predict.")
