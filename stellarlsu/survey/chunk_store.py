"""The chunks of a run, enumerated once and spooled to disk."""

import pickle
import zlib
from collections.abc import Iterable
from typing import IO

from stellarlsu.io.chunks import Chunk


class ChunkStore:
    """A snapshot of a run's chunks, pickled into the anonymous temporary file ``spool``.

    Attributes
    ----------
    file_counts : list of int
        The number of files in each chunk.
    digests : list of bytes
        A hash of each chunk's inputs.
    """

    def __init__(self, chunks: Iterable[Chunk], spool: IO[bytes]) -> None:
        self._spool, self._offsets = spool, [0]
        self.file_counts: list[int] = []
        self.digests: list[bytes] = []
        for chunk in chunks:
            spool.write(zlib.compress(pickle.dumps(chunk), 1))
            self._offsets.append(spool.tell())
            self.file_counts.append(chunk.count_files())
            self.digests.append(chunk.digest)

    def read_chunk(self, chunk_index: int) -> Chunk:
        """Return the chunk at ``chunk_index``."""
        start, stop = self._offsets[chunk_index : chunk_index + 2]
        self._spool.seek(start)
        return pickle.loads(zlib.decompress(self._spool.read(stop - start)))

    def count_files_except(self, chunk_indices: Iterable[int]) -> int:
        """Count the files of all chunks but those at ``chunk_indices``."""
        return sum(self.file_counts) - sum(self.file_counts[index] for index in chunk_indices)
