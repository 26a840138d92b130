"""Output files, which are written atomically and never replace an input."""

import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from glob import escape
from itertools import chain
from pathlib import Path
from typing import Any

from stellarlsu.errors import InputError, OutputExistsError, StellarLSUError
from stellarlsu.io.paths import PathLike, is_directory, is_path
lazy from stellarlsu.io.chunks import iter_input_items
lazy from stellarlsu.io.labels.tables import load_table
lazy from stellarlsu.io.loader import SpectrumLoader
lazy from stellarlsu.io.options import ReadOptions

# Every result catalog has these columns, and no spectrum or label table does.
_CATALOG_COLUMNS = frozenset({"snr", "flags", "reason"})
_TOKEN_BYTES = 4


class OutputFile:
    """A validated output path. Create it before any work, so that a bad path fails early.

    Every keyword is required, so that a caller cannot omit its inputs by accident.

    Parameters
    ----------
    path : path-like
        The file to write.
    overwrite : bool
        Whether an existing file may be replaced. An input is never replaced.
    inputs : iterable
        The input files other than spectra, such as labels, a recipe and a model. Items that are
        not paths, such as None or a table in memory, are ignored.
    spectra : object or None
        The spectra as the user gave them: files, directories, patterns, list files or objects in
        memory. They are iterated over, so a one-shot iterator is not accepted.
    options : ReadOptions or None
        The options with which the spectra are read. Their tables are inputs too.

    Raises
    ------
    InputError
        If ``path`` is an input, directly or through a link, or cannot be written.
    OutputExistsError
        If ``path`` exists and ``overwrite`` is false.
    """

    def __init__(
        self,
        path: PathLike,
        *,
        overwrite: bool,
        inputs: Iterable[Any],
        spectra: Any,
        options: ReadOptions | None,
    ) -> None:
        if isinstance(spectra, Iterator):
            raise TypeError("spectra is an iterator, which this check would consume. Pass a list.")
        self.path, self.overwrite = Path(path).expanduser(), overwrite
        self.check_writable()
        if (identity := _get_file_identity(self.path)) is None:
            return
        files = chain(
            (Path(item).expanduser() for item in inputs if is_path(item)),
            (Path(file).expanduser() for file in (options.input_files if options else ())),
            () if spectra is None else self._find_spectrum_inputs(spectra, options),
        )
        for file in files:
            if _get_file_identity(file) == identity:
                alias = "" if file == self.path else f" (it is the same file as {file})"
                raise InputError(
                    f"{self.path} is both an input and the output{alias}. "
                    "Choose another output path."
                )

    def _find_spectrum_inputs(self, spectra: Any, options: ReadOptions | None) -> Iterator[Path]:
        """Yield the list files, and then every file that would be read as a spectrum."""
        names = [os.fspath(item) for item in iter_input_items(spectra) if is_path(item)]
        if not names:
            return
        for name in names:
            yield Path(name).expanduser()
            if name.startswith("@"):
                yield Path(name[1:]).expanduser()
        # The catalog of an earlier run may lie in a searched directory, and is not a spectrum.
        exclude = [self.path] if _is_result_catalog(self.path) else []
        yield from SpectrumLoader(options or ReadOptions()).find_files(names, exclude=exclude)

    def check_writable(self) -> None:
        """Raise an error if the path cannot be written, or exists without ``overwrite``."""
        path = self.path
        if is_directory(path):
            raise InputError(f"The output path {path} is a directory. Give a file name.")
        if path.exists() and not self.overwrite:
            raise OutputExistsError(
                f"{path} exists. Choose another name, or replace it with overwrite=True "
                "(--overwrite)."
            )
        if not is_directory(path.parent):
            raise InputError(f"The output directory {path.parent} does not exist. Create it first.")
        try:
            (probe := self._make_temporary_path()).touch()
            probe.unlink(missing_ok=True)
        except OSError as error:
            raise InputError(
                f"Cannot write {path}: {error.strerror}. Choose another directory or file name."
            ) from error

    @contextmanager
    def write_atomically(self) -> Iterator[Path]:
        """Yield a temporary path, which is renamed to the output path if the block succeeds."""
        self.check_writable()
        target, temporary_path = self.path.resolve(), self._make_temporary_path()
        try:
            yield temporary_path
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
            self.check_writable()
            temporary_path.replace(target)
        finally:
            temporary_path.unlink(missing_ok=True)

    def remove_stale_temporary_files(self) -> None:
        """Delete the temporary files of killed runs. The caller must hold a lock on the output."""
        target = self.path.resolve()
        for file in target.parent.glob(f".{'[0-9a-f]' * 2 * _TOKEN_BYTES}.{escape(target.name)}"):
            file.unlink(missing_ok=True)

    def _make_temporary_path(self) -> Path:
        target = self.path.resolve()
        # The suffix is preserved, because writers choose the format by it.
        return target.with_name(f".{secrets.token_hex(_TOKEN_BYTES)}.{target.name}")


def _get_file_identity(path: Path) -> tuple[int, int] | None:
    """Return the device and inode, which all links to a file share; None if it does not exist."""
    try:
        status = path.stat()
    except OSError, ValueError:
        return None
    return status.st_dev, status.st_ino


def _is_result_catalog(path: Path) -> bool:
    try:
        table = load_table(path, _CATALOG_COLUMNS.intersection)
    except StellarLSUError:
        return False
    return set(table.colnames) == _CATALOG_COLUMNS
