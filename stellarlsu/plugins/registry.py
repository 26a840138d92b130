"""Plugin discovery through entry points. Listing plugins imports none of them."""

import configparser
import difflib
import importlib
import re
import sys
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import entrypoints

from stellarlsu.errors import PluginError, StellarLSUError

KINDS = ("transforms", "selectors", "regressors", "readers")
BUILT_IN = "stellarlsu"
_METADATA_SUFFIXES = (".dist-info", ".egg-info")


class PluginEntry(NamedTuple):
    """The entry point of a plugin in an installed package."""

    kind: str
    name: str
    package: str
    version: str
    target: str

    @property
    def qualified_name(self) -> str:
        """The unambiguous name, ``package:name``."""
        return f"{self.package}:{self.name}"

    def load(self) -> Any:
        """Import the plugin's class."""
        try:
            return entrypoints.EntryPoint.from_string(self.target, self.name).load()
        except Exception as error:
            raise PluginError(
                f"The {self.kind[:-1]} {self.name!r} of the package {self.package} failed to "
                f"import ({type(error).__name__}: {error}). Repair or reinstall {self.package}."
            ) from error


def _normalize_package_name(package: str) -> str:
    return re.sub(r"[-_.]+", "-", package).lower()


def _list_metadata_directories(location: str) -> list[Path | zipfile.Path]:
    """List the metadata directories of the packages in a directory or a zip file."""
    try:
        root = Path(location) if Path(location).is_dir() else zipfile.Path(location)
        directories = [path for path in root.iterdir() if path.name.endswith(_METADATA_SUFFIXES)]
    except OSError, ValueError, zipfile.BadZipFile:
        return []
    return sorted(directories, key=attrgetter("name"))


def _parse_entry_points(metadata: Path | zipfile.Path) -> Iterator[PluginEntry]:
    # The scan of entrypoints parses every package strictly, so one invalid file would abort it.
    parser = entrypoints.CaseSensitiveConfigParser(
        delimiters=("=",), strict=False, interpolation=None
    )
    try:
        text = (metadata / "entry_points.txt").read_text(encoding="utf-8")
        if "[stellarlsu." not in text:
            return
        parser.read_string(text)
    except OSError, KeyError, UnicodeError, zipfile.BadZipFile, configparser.Error:
        return
    package = entrypoints.Distribution.from_name_version(Path(metadata.name).stem)
    for kind in KINDS:
        if parser.has_section(group := f"stellarlsu.{kind}"):
            for name, target in parser.items(group):
                yield PluginEntry(
                    kind, name, _normalize_package_name(package.name), package.version or "", target
                )


@cache
def _scan_path(path: tuple[str, ...]) -> list[PluginEntry]:
    packages: dict[str, list[PluginEntry]] = {}
    for location in path:
        # As with imports, the first copy of a package on the path takes precedence.
        for metadata in _list_metadata_directories(location):
            if entries := list(_parse_entry_points(metadata)):
                packages.setdefault(entries[0].package, entries)
    return sorted(entry for entries in packages.values() for entry in entries)


def available(kind: str | None = None) -> list[PluginEntry]:
    """List the installed plugins, without importing any.

    Parameters
    ----------
    kind : {"transforms", "selectors", "regressors", "readers"}, optional
        All kinds by default.

    Returns
    -------
    list of candidates tuples
        Each has ``kind``, ``name``, ``package`` and ``version``.

    Examples
    --------
    >>> "ols" in [plugin.name for plugin in available("regressors")]
    True
    """
    if kind is not None and kind not in KINDS:
        raise PluginError(f"kind must be one of {', '.join(KINDS)}, not {kind!r}.")
    return [entry for entry in _scan_path(tuple(map(str, sys.path))) if kind in (None, entry.kind)]


def is_same_name(first: str, second: str) -> bool:
    """Compare plugin names, ignoring case and separators."""
    return re.sub(r"[-_ ]", "", first).lower() == re.sub(r"[-_ ]", "", second).lower()


def _find_matches(kind: str, package: str, name: str) -> list[PluginEntry]:
    candidates = [entry for entry in available(kind) if is_same_name(entry.name, name)]
    in_package = [
        entry
        for entry in candidates
        if entry.package == (_normalize_package_name(package) or BUILT_IN)
    ]
    # A bare name means the built-in, if there is one, so that no package can change a recipe.
    matches = in_package if in_package or package else candidates
    exact_matches = [entry for entry in in_package if entry.name == name]
    return exact_matches or matches


def find_plugin(kind: str, name: str) -> PluginEntry:
    """Find the entry point for ``name`` or ``package:name``, ignoring case and separators."""
    if not isinstance(name, str):
        raise PluginError(f"The name of a {kind[:-1]} must be a string, not {name!r}.")
    package, _, bare_name = name.strip().rpartition(":")
    if not (matches := _find_matches(kind, package, bare_name)):
        # It may have been installed since the last scan, as in a notebook.
        _scan_path.cache_clear()
        importlib.invalidate_caches()
        matches = _find_matches(kind, package, bare_name)
    if len(matches) > 1:
        choices = " or ".join(repr(entry.qualified_name) for entry in matches)
        raise PluginError(
            f"Several packages provide the {kind[:-1]} {bare_name!r}. Choose {choices}."
        )
    if matches:
        return matches[0]
    if package and _normalize_package_name(package) != BUILT_IN:
        raise PluginError(
            f"The {kind[:-1]} {bare_name!r} comes from the package {package}, which is not "
            f"installed or does not provide it. Install {package}."
        )
    names = sorted({entry.name for entry in available(kind)})
    suggestions = difflib.get_close_matches(bare_name.lower(), names, 1)
    hint = f" Did you mean {suggestions[0]!r}?" if suggestions else ""
    raise PluginError(f"Unknown {kind[:-1]} {bare_name!r}.{hint} Installed: {', '.join(names)}.")


def create(kind: str, spec: Any) -> Any:
    """Create a plugin from its name, or from a mapping of ``name`` and parameters.

    Parameters
    ----------
    kind : {"transforms", "selectors", "regressors", "readers"}
        The entry-point group.
    spec : str, mapping or object
        A name may be written ``package:name``; a bare one means the built-in, if there is one.
        An object is returned unchanged.

    Returns
    -------
    object
        The plugin.

    Examples
    --------
    >>> create("transforms", {"name": "wavelet_packet", "level": 4})
    WaveletPacket(level=4)
    """
    if isinstance(spec, str):
        spec = {"name": spec}
    if not isinstance(spec, Mapping):
        return spec
    params = dict(spec)
    if "name" not in params:
        raise PluginError(f"The {kind[:-1]} {params} has no name. Add a 'name' entry.")
    entry = find_plugin(kind, params.pop("name"))
    try:
        return entry.load()(**params)
    except StellarLSUError:
        raise
    except Exception as error:
        raise PluginError(
            f"The {kind[:-1]} {entry.name!r} of the package {entry.package} cannot be "
            f"created with {params}: {error}. Check the names and values of its parameters."
        ) from error


def find_entry(plugin: object) -> PluginEntry | None:
    """Find the entry point of the class of ``plugin``, if it has one."""
    # Built-ins come first, so that a model never depends on a package that only aliases one.
    for entry in sorted(available(), key=lambda entry: entry.package != BUILT_IN):
        module, _, name = entry.target.partition("[")[0].partition(":")
        # Only an imported module can define the class. Errors of other entry points are irrelevant.
        with suppress(Exception):
            if attrgetter(name.strip())(sys.modules[module.strip()]) is type(plugin):
                return entry
    return None
