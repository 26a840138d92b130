"""Imports of optional libraries."""

from importlib import import_module
from types import ModuleType

from stellarlsu.errors import MissingExtraError


def import_optional(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional module, or raise an error that names the extra to install."""
    try:
        return import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"{purpose} needs the {module} package. Install the stellarlsu[{extra}] extra: "
            f'in the stellarlsu source directory, run pip install ".[{extra}]".'
        ) from error
