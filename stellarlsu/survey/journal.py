"""The partial results of a run, stored in an SQLite file beside the output for resumption."""

import json
import sqlite3
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from filelock import FileLock, Timeout

from stellarlsu.errors import InputError, OutputExistsError
from stellarlsu.model import ResultRows
from stellarlsu.survey.identity import RunIdentity

# Stored in the SQLite header, where it distinguishes a journal from any other database.
_APPLICATION_ID = int.from_bytes(b"SLSU")
_CREATE_CHUNK_TABLE = """
    CREATE TABLE chunks
    (chunk_index INTEGER PRIMARY KEY, digest BLOB, retry_count INTEGER, payload BLOB)
"""
_SCHEMA = f"""
    BEGIN;
    PRAGMA application_id = {_APPLICATION_ID};
    CREATE TABLE run (identity TEXT, published INTEGER);
    {_CREATE_CHUNK_TABLE};
    COMMIT;
"""


class ChunkRecord(NamedTuple):
    """The serialized results of one chunk, and its number of transient read failures."""

    retry_count: int
    payload: bytes

    @classmethod
    def from_results(cls, results: list[ResultRows]) -> Self:
        """Serialize results losslessly as compressed JSON, which executes no code when read."""
        retry_count = sum(rows.transient_failure_count for rows in results)
        batches = [
            {
                name: (values.dtype.str, values.tolist())
                for name, values in rows.to_columns().items()
            }
            for rows in results
        ]
        text = json.dumps(batches, default=_encode_scalar)
        return cls(retry_count, zlib.compress(text.encode(), 1))


def _encode_scalar(value: object) -> object:
    return value.item() if isinstance(value, np.generic) else str(value)


class Journal:
    """The journal of one catalogue.

    Attributes
    ----------
    output_path, path : pathlib.Path
        The catalogue, and the journal file.
    has_results : bool
        Whether the journal holds results that a later run can reuse.
    """

    def __init__(self, output_path: Path) -> None:
        self.output_path = output_path
        self.path = output_path.with_name(f"{output_path.name}.part")
        self.has_results = False

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Lock the output against other runs. The OS releases the lock of a killed process."""
        lock_path = self.output_path.with_name(f".{self.output_path.name}.lock")
        try:
            lock = FileLock(lock_path).acquire(blocking=False)
        except Timeout:
            raise OutputExistsError(
                f"Another run is writing {self.output_path}. Wait for it, or choose another output."
            ) from None
        with lock:
            try:
                yield
            finally:
                with suppress(OSError):
                    lock_path.unlink()

    @contextmanager
    def open(self, identity: RunIdentity, chunk_digests: Sequence[bytes]) -> Iterator[None]:
        """Resume the run with this ``identity``, or start one. Requires `acquire_lock`.

        ``chunk_digests`` holds a hash of each chunk's inputs.
        """
        self._chunk_digests = chunk_digests
        # SQLite's locks are redundant here, and fail on some network file systems.
        uri = f"{self.path.as_uri()}?nolock=1"
        with closing(sqlite3.connect(uri, uri=True)) as self._database:
            self._initialize_database()
            with self._database:
                self._check_identity(identity)
                self._delete_invalid_records()
            yield

    def _initialize_database(self) -> None:
        """Create the schema in an empty file, and reject a file that is not a journal."""
        try:
            (application_id,) = self._database.execute("PRAGMA application_id").fetchone()
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_NOTADB:
                raise
            application_id = None
        if not self.path.stat().st_size:
            self._database.executescript(_SCHEMA)
        elif application_id != _APPLICATION_ID:
            raise OutputExistsError(
                f"{self.path} exists and is not a journal, but the run stores its progress at "
                "that path. Move the file, or choose another output."
            )

    def _check_identity(self, identity: RunIdentity) -> None:
        """Reject an unfinished run with another identity; reset a published or empty one."""
        execute = self._database.execute
        stored_json, is_published = execute("SELECT * FROM run").fetchone() or ("{}", False)
        if not (differences := identity.describe_differences(json.loads(stored_json))):
            return
        if not is_published and execute("SELECT 1 FROM chunks").fetchone():
            raise InputError(
                f"Cannot resume the unfinished run in {self.path}: it had "
                f"{' and '.join(differences)}. Repeat its command exactly, with all its disks "
                "mounted, or delete that file to start again."
            )
        execute("DELETE FROM run")
        execute("INSERT INTO run VALUES (?, 0)", [json.dumps(identity._asdict())])
        # Recreated, since another version's table may have other columns.
        execute("DROP TABLE chunks")
        execute(_CREATE_CHUNK_TABLE)

    def _delete_invalid_records(self) -> None:
        """Delete records that are corrupt, or whose digest is that of other inputs."""
        invalid_indices = []
        digests = self._chunk_digests
        records = self._database.execute("SELECT chunk_index, digest, payload FROM chunks")
        for index, digest, payload in records:
            if index < len(digests) and digest == digests[index] and _is_intact(payload):
                self.has_results = True
            else:
                invalid_indices.append([index])
        self._database.executemany("DELETE FROM chunks WHERE chunk_index = ?", invalid_indices)

    def list_pending_chunks(self) -> list[int]:
        """List the indices of the chunks that have no record, or have files to retry."""
        rows = self._database.execute("SELECT chunk_index FROM chunks WHERE retry_count = 0")
        completed_indices = {index for (index,) in rows}
        return [
            index for index in range(len(self._chunk_digests)) if index not in completed_indices
        ]

    def count_retryable_files(self) -> int:
        """Count the files that failed with a transient read error."""
        return int(self._database.execute("SELECT total(retry_count) FROM chunks").fetchone()[0])

    def store_record(self, chunk_index: int, record: ChunkRecord) -> None:
        """Insert or replace the record of one chunk."""
        with self._database:
            row = chunk_index, self._chunk_digests[chunk_index], *record
            self._database.execute("REPLACE INTO chunks VALUES (?, ?, ?, ?)", row)
        self.has_results = True

    def iter_results(self) -> Iterator[ResultRows]:
        """Yield the results of every batch, in input order."""
        for (payload,) in self._database.execute("SELECT payload FROM chunks ORDER BY chunk_index"):
            for batch in json.loads(zlib.decompress(payload)):
                yield ResultRows.from_columns(
                    {name: np.array(values, dtype) for name, (dtype, values) in batch.items()}
                )

    def mark_published(self) -> None:
        """Record that the catalogue is written, so that another run may reset this journal."""
        with self._database:
            self._database.execute("UPDATE run SET published = 1")

    def delete(self) -> None:
        """Close and remove the journal file."""
        self._database.close()
        self.path.unlink()
        self.has_results = False


def _is_intact(payload: bytes) -> bool:
    """Return whether ``payload`` passes zlib's checksum."""
    try:
        zlib.decompress(payload)
    except zlib.error:
        return False
    return True
