"""Failure codes, and the record of a file that could not be read."""

from dataclasses import dataclass
from enum import IntEnum

from stellarlsu.core.identifiers import strip_extensions
from stellarlsu.core.metadata import RowMetadata


class FailureCode(IntEnum):
    """Why a spectrum has no estimate. Control flow reads this code, never the message."""

    NONE = 0
    UNREADABLE_FILE = 1
    """The file's content is invalid, or the file never existed."""
    TRANSIENT_READ_ERROR = 2
    """A disk, memory or permission error, after which a retry may succeed."""
    OUTSIDE_MODEL_RANGE = 3
    """The spectrum does not overlap the model's wavelength range."""
    TOO_FEW_PIXELS = 4
    """Too few pixels of the model's grid are usable."""
    NO_FLUX = 5
    """The flux is not significantly positive."""
    UNKNOWN_VELOCITY = 6
    """No velocity was supplied, and none can be measured."""
    UNPHYSICAL_ESTIMATE = 7
    """The estimate or its error is not finite, or is impossible."""


@dataclass(frozen=True)
class ReadFailure:
    """A file that could not be read. It counts as one spectrum in a stream of batches.

    Attributes
    ----------
    file : str
        The file name, as the user gave it.
    code : FailureCode
        ``UNREADABLE_FILE`` or ``TRANSIENT_READ_ERROR``.
    message : str
        The cause and the fix, for the ``reason`` column.
    combined_star_index : int
        Under ``combine``, the file's star, as in `RowContext`; otherwise -1.
    """

    file: str
    code: FailureCode
    message: str
    combined_star_index: int = -1

    @property
    def id(self) -> str:
        """The default ID of the file's spectrum."""
        return strip_extensions(self.file)

    @property
    def is_transient(self) -> bool:
        """Whether a retry may succeed."""
        return self.code is FailureCode.TRANSIENT_READ_ERROR

    @property
    def metadata(self) -> RowMetadata:
        """The ID and file name as one row of metadata."""
        return RowMetadata({"id": [self.id], "file": [self.file]}, 1)
