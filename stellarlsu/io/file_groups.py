"""Groups of files that can be read in any process, on any machine that mounts them."""

import errno
import hashlib
import os
import platform
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from stellarlsu.core.failures import FailureCode, ReadFailure
from stellarlsu.errors import InputError, ReadError
from stellarlsu.io.chunks import Chunk, ReadResult
from stellarlsu.io.paths import resolve_relative_names
from stellarlsu.io.reading import ReaderKeywords, read_batch

FILES_PER_GROUP = 120
_BYTES_PER_GROUP = 32 * 2**20
_RETRY_ADVICE = "It may be readable later."


class MissingFilesError(InputError):
    """Every file of a group disappeared after it was listed, as when a disk is unmounted."""


@dataclass(frozen=True)
class FileGroup:
    """Files that are read when the group is called.

    Attributes
    ----------
    names : list of str
        The file names, as the user gave them.
    base_directory : str
        The directory that relative names refer to.
    missing_names : frozenset of str
        The files that did not exist when they were listed.
    reader_keywords : ReaderKeywords
        The keywords of ``read_batch``.
    """

    names: list[str]
    base_directory: str
    missing_names: frozenset[str]
    reader_keywords: ReaderKeywords

    def __call__(self) -> Iterator[ReadResult]:
        """Yield one batch or one `ReadFailure` per file."""
        paths = resolve_relative_names(self.names, self.base_directory)
        expected_paths = [
            path
            for name, path in zip(self.names, paths, strict=True)
            if name not in self.missing_names
        ]
        if expected_paths and not any(map(os.path.exists, expected_paths)):
            raise MissingFilesError(
                f"{expected_paths[0]} existed when the run began, but the machine "
                f"{platform.node()} cannot find it. Mount the files under the same path on every "
                "machine."
            )
        return map(self._read_file, self.names, paths, strict=True)

    def _read_file(self, name: str, path: str) -> ReadResult:
        try:
            batch = read_batch(path, **self.reader_keywords)
        except (ReadError, MemoryError) as error:
            return self._classify_error(error, name, path)
        return batch if path == name else batch.with_info(file=[name] * len(batch))

    def _classify_error(self, error: Exception, name: str, path: str) -> ReadFailure:
        causes = list(_iter_causes(error))
        if any(isinstance(cause, MemoryError) for cause in causes):
            message, is_transient = f"Cannot read {name}. Out of memory.", True
        else:
            message = str(error).replace(path, name, 1)
            is_system_fault = any(map(_is_system_error, causes)) or not Path(path).exists()
            is_transient = is_system_fault and name not in self.missing_names
        if is_transient:
            return ReadFailure(name, FailureCode.TRANSIENT_READ_ERROR, f"{message} {_RETRY_ADVICE}")
        return ReadFailure(name, FailureCode.UNREADABLE_FILE, message)


def _iter_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _is_system_error(error: BaseException) -> bool:
    # Libraries also raise OSError for corrupt content: without errno, or EINVAL from a bad seek.
    return isinstance(error, OSError) and error.errno not in (None, errno.EINVAL)


def group_files(paths: Iterable[Path], reader_keywords: ReaderKeywords) -> Iterator[Chunk]:
    """Group consecutive files deterministically, by count and total size.

    A chunk's digest covers the name, size and modification time of each file.
    """
    base_directory, paths = str(Path.cwd()), iter(paths)
    while True:
        names, missing_names, total_bytes, digest = [], set(), 0, hashlib.sha256()
        for path in paths:
            names.append(name := str(path))
            try:
                status = path.stat()
                size, modification_time = status.st_size, status.st_mtime_ns
            except OSError, ValueError:  # The read reports the error.
                size = modification_time = 0
                missing_names.add(name)
            total_bytes += size
            digest.update(ascii((name, (size, modification_time))).encode())
            if len(names) == FILES_PER_GROUP or total_bytes > _BYTES_PER_GROUP:
                break
        if not names:
            return
        group = FileGroup(names, base_directory, frozenset(missing_names), reader_keywords)
        yield Chunk(group, None, len(names), digest.digest())
