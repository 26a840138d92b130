"""Introspection of a plugin: the keywords that its methods accept, and its serialized state."""

import inspect
from collections.abc import Callable
from typing import Any


def accepts_keyword(method: Callable[..., Any], keyword: str) -> bool:
    """Return whether the signature of ``method`` has a parameter named ``keyword``."""
    return keyword in inspect.signature(method).parameters


def call_with_keywords(method: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    """Call ``method`` with those ``keywords`` that are in its signature and are not None."""
    parameters = inspect.signature(method).parameters
    accepted = {k: v for k, v in keywords.items() if k in parameters and v is not None}
    return method(*args, **accepted)


def get_parameters(plugin: Any) -> dict[str, Any]:
    """Return the arguments of a plugin's constructor."""
    return {name: getattr(plugin, name) for name in inspect.signature(type(plugin)).parameters}


def get_fitted_state(plugin: Any) -> dict[str, Any]:
    """Return the fitted state: the public attributes that end in an underscore."""
    return {k: v for k, v in vars(plugin).items() if k.endswith("_") and not k.startswith("_")}
