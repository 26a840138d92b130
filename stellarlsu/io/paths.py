"""Path types, tests and conversions."""

import os
from pathlib import Path
from typing import Any, TypeIs

type PathLike = str | os.PathLike[str]


def is_path(value: Any) -> TypeIs[PathLike]:
    """Return whether a value is a string or a path object."""
    return isinstance(value, str | os.PathLike)


def is_directory(path: Path | os.DirEntry[str]) -> bool:
    """Return whether a path is a directory; False if it cannot be examined."""
    try:
        return path.is_dir()
    except OSError:
        return False


def resolve_relative_names(names: list[str], base_directory: str) -> list[str]:
    """Return paths valid in this process, whose working directory may not be ``base_directory``."""
    if str(Path.cwd()) == base_directory:
        return names
    return [name and str(Path(base_directory, name)) for name in names]
