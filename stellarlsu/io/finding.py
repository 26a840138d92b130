"""Expanding paths, directories, patterns and list files into a stream of files."""

import glob
import heapq
import os
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path

from stellarlsu.errors import InputError, ReadError
from stellarlsu.io.paths import PathLike, is_directory, is_path
from stellarlsu.io.reading import ReaderKeywords, read_batch
from stellarlsu.plugins import registry

# The key, in a result table's meta, of the files that were skipped.
SKIPPED_FILES_KEY = "skipped_files"

# Backups and partial downloads, which may be readable but would duplicate a star.
_BACKUP_NAME = re.compile(r"^~\$|(~|\.(bak|tmp|part|crdownload))$", re.IGNORECASE)
# No built-in reader accepts these, so they are opened only if a reader plugin is installed.
_PLUGIN_ONLY_NAME = re.compile(
    r"\.(md|rst|pdf|ps|eps|tex|docx?|html?|png|jpe?g|gif|svg|tiff?|py|pyc|ipynb|sh|log|json|ya?ml"
    r"|toml|cfg|ini|db|md5|sha\d*(sum)?|npz|npy|pkl|zip|tar|tgz|tar\.gz)$",
    re.IGNORECASE,
)
# Files that usually accompany spectra, such as the tables of DESI's and SDSS's pipelines.
_AUXILIARY_NAME = re.compile(
    r"^(readme|licen[cs]e|changelog|citation|makefile|(md5|sha\d*)sums?)(\.|$)"
    r"|^(redrock|rrdetails|emline|qso_\w+|spZ(best|all|line))-|\.(asdf|xlsx?)$",
    re.IGNORECASE,
)
# In a list, brackets alone are part of a name, such as star[1].fits, unless they hold a range.
_LISTED_PATTERN = re.compile(r"[*?]|\[(!|[^]]*\w-\w)")
_SORT_RUN_LENGTH = 100_000


def find_files(
    paths: PathLike | Iterable[PathLike],
    *,
    exclude: Iterable[PathLike | None] = (),
    reader_keywords: ReaderKeywords | None = None,
    on_skip: Callable[[Path], None] | None = None,
) -> Iterator[Path]:
    """Yield the spectrum files that ``paths`` name, in a deterministic order.

    Parameters
    ----------
    paths : path-like, or an iterable of them
        Each is a file, a directory, a glob pattern, or a list file with one of those per line.
        ``@name`` is always a list file. A directory is searched recursively, without its hidden
        files, lists and backups. A file with a name such as README or x.json counts only
        if it reads as a spectrum.
    exclude : iterable of path-like, optional
        Files or directories to exclude from directories and patterns, such as the label table.
    reader_keywords : ReaderKeywords, optional
        The keywords of ``read_batch`` for such files.
    on_skip : callable, optional
        Called with each skipped file that is neither hidden nor excluded.

    Raises
    ------
    InputError
        If a path does not exist, or a directory, pattern or list gives no file. A missing file
        that a list names is yielded, so that it fails alone when it is read.
    """
    excluded = {Path(path).expanduser().resolve() for path in exclude if path is not None}
    finder = _FileFinder(excluded, reader_keywords or {}, on_skip)
    for item in [paths] if is_path(paths) else paths:
        if not is_path(item):
            raise InputError(f"Expected a file name, not {type(item).__name__}. Give paths only.")
        files = finder.expand_name(os.fspath(item))
        if (first := next(files, None)) is None:
            raise InputError(f"No spectrum files were found in {item}. Check the name or pattern.")
        yield first
        yield from files


class _FileFinder:
    def __init__(
        self,
        excluded: set[Path],
        reader_keywords: ReaderKeywords,
        on_skip: Callable[[Path], None] | None,
    ) -> None:
        self._excluded, self._reader_keywords, self._on_skip = excluded, reader_keywords, on_skip
        self._excluded_names = {path.name for path in excluded}

    def expand_name(self, name: str) -> Iterator[Path]:
        path = Path(name).expanduser()
        if not name.strip():
            raise InputError("A file name is empty. Give a file, a directory or a pattern.")
        if is_directory(path):
            return self._walk_directory(path)
        if os.path.lexists(path):
            return self._expand_list_file(path) if _is_list_file(path) else iter([path])
        if name.startswith("@"):
            return self._expand_list_file(Path(name[1:]).expanduser())
        if glob.has_magic(name):
            return self._expand_pattern(path)
        raise InputError(f"{name} does not exist. Check the name and the working directory.")

    def _is_excluded(self, path: Path) -> bool:
        return path.name in self._excluded_names and path.resolve() in self._excluded

    def _filter_spectrum(self, path: Path) -> Iterator[Path]:
        if self._may_be_spectrum(path):
            yield path
        elif self._on_skip:
            self._on_skip(path)

    def _may_be_spectrum(self, path: Path) -> bool:
        if _BACKUP_NAME.search(path.name) or _is_list_file(path):
            return False
        if _PLUGIN_ONLY_NAME.search(path.name):
            return self._has_reader_plugins and self._is_readable(path)
        return not _AUXILIARY_NAME.search(path.name) or self._is_readable(path)

    @cached_property
    def _has_reader_plugins(self) -> bool:
        return any(entry.package != registry.BUILT_IN for entry in registry.available("readers"))

    def _is_readable(self, path: Path) -> bool:
        try:
            read_batch(path, **self._reader_keywords)
        except ReadError, MemoryError:
            return False
        return True

    def _walk_directory(self, directory: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
        # A symbolic link may form a cycle.
        if (resolved := directory.resolve()) in ancestors:
            return
        try:
            with os.scandir(directory) as entries:
                names = _sort_packed(entry.name + "/" * is_directory(entry) for entry in entries)
        except OSError as error:
            raise InputError(
                f"Cannot list {directory}: {error.strerror}. Check its permissions."
            ) from error
        for name in names:
            if name.startswith(".") or self._is_excluded(path := directory / name):
                continue
            if name.endswith("/"):
                yield from self._walk_directory(path, (*ancestors, resolved))
            else:
                yield from self._filter_spectrum(path)

    def _expand_pattern(self, pattern: Path) -> Iterator[Path]:
        is_recursive = "**" in pattern.parts
        if pattern.name == "**":
            pattern /= "*"
        # A pattern that ends in "*" does not select a file type.
        is_any_type = str(pattern).endswith("*")
        for path in map(Path, _sort_packed(glob.iglob(str(pattern), recursive=True))):  # noqa: PTH207
            if self._is_excluded(path):
                continue
            if is_directory(path):
                yield from () if is_recursive else self._walk_directory(path)
            else:
                yield from self._filter_spectrum(path) if is_any_type else [path]

    def _expand_list_file(self, list_file: Path) -> Iterator[Path]:
        directory = None
        for name in _read_list_entries(list_file):
            # The first name that exists selects the base: the list's or the working directory.
            directory = directory or _find_base_directory(name, list_file)
            path = (directory or Path()) / Path(name).expanduser()
            if is_directory(path):
                yield from self._walk_directory(path)
            elif _LISTED_PATTERN.search(name) and not os.path.lexists(path):
                matches = self._expand_pattern(path)
                yield next(matches, path)
                yield from matches
            else:
                yield path


def _sort_packed(names: Iterator[str]) -> Iterator[str]:
    """Sort names in packed runs, which take a third of the memory of a list."""
    runs = []
    while run := sorted(islice(names, _SORT_RUN_LENGTH)):
        runs.append("\0".join(run))
    return heapq.merge(*((name[0] for name in re.finditer("[^\0]+", run)) for run in runs))


def _read_list_entries(list_file: Path) -> Iterator[str]:
    try:
        with list_file.open(encoding="utf-8-sig", errors="surrogateescape") as lines:
            for line in lines:
                if "\0" in line:
                    raise InputError(f"{list_file} is not a list of files. Save it as UTF-8 text.")
                if (name := line.strip().strip('"')) and not name.startswith("#"):
                    yield name
    except OSError as error:
        raise InputError(
            f"Cannot read the list {list_file}: {error.strerror}. Check its name."
        ) from error


def _find_base_directory(name: str, list_file: Path) -> Path | None:
    if Path(name).expanduser().is_absolute():
        return None
    for directory in list_file.parent, Path():
        if os.path.lexists(directory / name) or next(glob.iglob(name, root_dir=directory), None):  # noqa: PTH207
            return directory
    return None


def _is_list_file(path: Path) -> bool:
    """Return whether a file has a list suffix, or is text whose first entry is a file."""
    if (suffix := path.suffix.lower()) not in (".txt", ""):
        return suffix in (".lst", ".lis", ".list")
    try:
        if not path.is_file():
            return False
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            lines = map(str.strip, file.read(4096).splitlines())
        name = next((line.strip('"') for line in lines if line and line[0] != "#"), "")
        return any((directory / name).is_file() for directory in (Path(), path.parent))
    except OSError, ValueError:
        return False
