"""The test harness of the conformance checks, and its comparisons."""

import copy
import dataclasses
import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from stellarlsu.core.features import Features
from stellarlsu.errors import PluginError
from stellarlsu.plugins import registry
from stellarlsu.plugins.introspection import call_with_keywords, get_fitted_state, get_parameters


class PluginHarness:
    """One plugin under test. The caller's object is never modified."""

    def __init__(self, kind: str, plugin: Any) -> None:
        self.name = getattr(plugin, "__name__", type(plugin).__name__)
        if inspect.isclass(plugin):
            with self.check_rule("be constructible without arguments, or be passed as an instance"):
                plugin = plugin()
        self._plugin = registry.create(kind, plugin)
        self.name = type(self._plugin).__name__

    @contextmanager
    def check_rule(self, rule: str) -> Iterator[None]:
        """Report any exception in the block as a violation of ``rule``, by a `PluginError`."""
        try:
            yield
        except _RuleViolation:
            raise PluginError(f"{self.name} must {rule}.") from None
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise PluginError(f"{self.name} must {rule}. It raised {cause}") from error

    def copy_plugin(self) -> Any:
        """Return a deep copy of the plugin."""
        with self.check_rule("support copy.deepcopy, because a model copies its steps"):
            return copy.deepcopy(self._plugin)

    def fit_copy(self, *args: Any, **keywords: Any) -> Any:
        """Fit a copy of the plugin, and check the rules that apply to every ``fit``."""
        plugin = self.copy_plugin()
        with self.check_rule("store each argument of __init__ in an attribute of the same name"):
            initial_parameters = repr(get_parameters(plugin))
        args_copy, keywords_copy = copy.deepcopy((args, keywords))
        with self.check_rule("fit the sample data"):
            result = call_with_keywords(plugin.fit, *args_copy, **keywords_copy)
        with self.check_rule("return self from fit"):
            expect(result is plugin)
        with self.check_rule("leave the input of fit unchanged"):
            expect(are_equal((args_copy, keywords_copy), (args, keywords)))
        with self.check_rule("leave its parameters unchanged in fit, and end fitted names in _"):
            expect(repr(get_parameters(plugin)) == initial_parameters)
        return plugin

    def rebuild_from_state(self, plugin: Any) -> Any:
        """Rebuild a fitted plugin from the values that a model file would store."""
        state = get_fitted_state(plugin)
        for name, value in (get_parameters(plugin) | state).items():
            with self.check_rule(f"store only serializable values, such as arrays, in {name}"):
                expect(_is_serializable(value))
        with self.check_rule("be constructible from its parameters"):
            rebuilt = type(plugin)(**copy.deepcopy(get_parameters(plugin)))
        vars(rebuilt).update(copy.deepcopy(state))
        return rebuilt


class _RuleViolation(Exception):
    pass


def expect(condition: Any) -> None:
    """Fail the enclosing `PluginHarness.check_rule` unless ``condition`` is true."""
    if not condition:
        raise _RuleViolation


def are_equal(first: Any, second: Any) -> bool:
    """Compare arrays, dataclasses and containers of them exactly. NaN equals NaN."""
    if dataclasses.is_dataclass(first):
        names = (field.name for field in dataclasses.fields(first))
        return all(are_equal(getattr(first, name), getattr(second, name)) for name in names)
    if isinstance(first, Mapping):
        return first.keys() == second.keys() and all(are_equal(first[k], second[k]) for k in first)
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(are_equal, first, second, strict=True))
    if isinstance(first, np.ndarray):
        return np.array_equal(first, second, equal_nan=first.dtype.kind == "f")
    return bool(first == second)


def are_close(actual: Any, expected: Any) -> bool:
    """Compare arrays within float32 rounding, relative to the largest expected magnitude."""
    return np.shape(actual) == np.shape(expected) and np.allclose(
        actual, expected, rtol=0, atol=2e-5 * np.max(np.abs(expected), initial=0)
    )


def _is_serializable(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biufU"
    if isinstance(value, list | tuple):
        return all(map(_is_serializable, value))
    if isinstance(value, Mapping):
        return all(isinstance(key, str) and _is_serializable(item) for key, item in value.items())
    is_scalar = value is None or type(value) in (bool, int, float, str)
    return is_scalar or isinstance(value, Features) or registry.find_entry(value) is not None
