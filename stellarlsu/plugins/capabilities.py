"""The capabilities that a plugin declares. A model reads them here, and never inspects a plugin.

An object that declares nothing, such as a scikit-learn estimator, gets the contract's defaults.
"""

import inspect
from typing import Any, NamedTuple, Self

from stellarlsu.numerics import Array
from stellarlsu.plugins.introspection import accepts_keyword

_FALLBACK_SELECTOR = "lasso_lars"


class RegressorCapabilities(NamedTuple):
    """The valid declarations of a regressor. `~stellarlsu.plugins.Regressor` describes each."""

    joint: bool
    linear: bool
    chunked: bool
    default_selector: str | None
    needs_selector: bool
    takes_support: bool
    has_formula: bool
    has_errors: bool
    has_flags: bool

    @classmethod
    def from_regressor(cls, regressor: Any) -> Self:
        """Read a regressor's declarations."""
        needs_selector = getattr(regressor, "needs_selector", False)
        fallback = _FALLBACK_SELECTOR if needs_selector else None
        has_statistics = any(is_declared(regressor, name, "fit") for name in ("chunked", "tally"))
        return cls(
            joint=is_joint(regressor),
            linear=is_declared(regressor, "linear", "predict"),
            chunked=has_statistics and getattr(regressor, "chunked", None) is not False,
            default_selector=getattr(regressor, "default_selector", None) or fallback,
            needs_selector=needs_selector,
            takes_support=hasattr(regressor, "fit") and accepts_keyword(regressor.fit, "support"),
            has_formula=is_declared(regressor, "formula", "predict"),
            has_errors=is_declared(regressor, "predict_errors", "predict"),
            has_flags=hasattr(regressor, "predict_flags"),
        )


class SelectorAdvice(NamedTuple):
    """The optional outputs of a fitted selector. `~stellarlsu.plugins.Selector` describes each."""

    feature_weight: Array | None
    outlier_weight: Array | None
    stable: bool

    @classmethod
    def from_selector(cls, selector: Any) -> Self:
        """Read a fitted selector. None, which selects every feature, is stable."""
        return cls(
            getattr(selector, "feature_weight_", None),
            getattr(selector, "outlier_weight_", None),
            selector is None or getattr(selector, "stable_", False),
        )


def is_plugin(value: Any) -> bool:
    """Return whether ``value`` is an instance of a transform, a selector or a regressor."""
    return hasattr(value, "fit") and not inspect.isclass(value)


def is_joint(plugin: Any) -> bool:
    """Return whether a selector or a regressor accepts several labels at once."""
    return bool(getattr(plugin, "joint", False))


def is_linear_transform(transform: Any) -> bool:
    """Return whether a transform declares ``pixel_weights`` as the adjoint of its ``apply``."""
    return is_declared(transform, "pixel_weights", "apply")


def selects_feature_count(selector: Any) -> bool:
    """Return whether ``n_features_to_select`` exists and is None, and no ``threshold`` is set."""
    count_is_unset = getattr(selector, "n_features_to_select", 0) is None
    return count_is_unset and getattr(selector, "threshold", None) is None


def pop_held_out(regressor: Any) -> Array | None:
    """Remove ``held_out_`` from a regressor, and return it unless a subclass overrides ``predict``.

    It describes individual training stars, so it must not be saved in a model file.
    """
    held_out = vars(regressor).pop("held_out_", None)
    # The class whose fit set it is unknown, so it is valid only with a single concrete predict.
    methods = filter(None, (vars(cls).get("predict") for cls in type(regressor).__mro__))
    n_concrete = sum(not getattr(method, "__isabstractmethod__", False) for method in methods)
    return held_out if n_concrete == 1 else None


def is_declared(plugin: Any, capability: str, method: str) -> bool:
    """Return whether ``capability`` is set, and no more derived class overrides ``method``."""
    for namespace in (getattr(plugin, "__dict__", {}), *map(vars, type(plugin).__mro__)):
        if capability in namespace:
            return bool(getattr(plugin, capability))
        if method in namespace:
            return False
    return False
