"""The results of one batch, as a record of plain arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np

from stellarlsu.core.failures import FailureCode, ReadFailure
from stellarlsu.core.flags import Flag
from stellarlsu.core.metadata import RowMetadata
from stellarlsu.numerics import Array


@dataclass(frozen=True)
class ResultRows:
    """Rows of the result table. A field without an entry below is the column of its name.

    Attributes
    ----------
    values, errors, statistical_errors, systematic_errors : ndarray, (n_stars, n_labels)
        In the labels' units; NaN for a star without an estimate.
    correlations : ndarray, (n_stars, n_pairs)
        Of the errors, for each pair of labels in the order of `itertools.combinations`.
    failure_code : ndarray of int
        A `FailureCode` for each star.
    assumed_vacuum : ndarray of bool
        Whether ``rv`` was measured on wavelengths of an unknown medium.
    cards : ndarray of object, (n_stars, n_cards)
        The header cards that ``keep`` names; None where a file lacks one.
    priors : ndarray of object, or None
        None if the run has no priors.
    """

    id: Array
    file: Array
    ra: Array
    dec: Array
    mjd: Array
    rv_frame: Array
    cards: Array
    values: Array
    errors: Array
    statistical_errors: Array
    systematic_errors: Array
    correlations: Array
    rv: Array
    rv_err: Array
    resolving_power: Array
    snr: Array
    observed_snr: Array
    secondary_fraction: Array
    secondary_rv: Array
    chi2: Array
    novelty: Array
    flags: Array
    reason: Array
    failure_code: Array
    assumed_vacuum: Array
    priors: Array | None = None

    @classmethod
    def from_metadata(
        cls, metadata: RowMetadata, label_count: int, card_names: Sequence[str]
    ) -> Self:
        """Return unflagged rows that hold the files' metadata, and NaN for every measurement."""
        row_count = metadata.row_count

        def create_nans(*column_count: int) -> Array:
            return np.full((row_count, *column_count), np.nan)

        def to_objects(values: Sequence[Any] | None) -> Array:
            return np.fromiter([None] * row_count if values is None else values, object, row_count)

        cards = np.empty((row_count, len(card_names)), object)
        for index, name in enumerate(card_names):
            cards[:, index] = to_objects(metadata.get_card(name))
        return cls(
            id=to_objects(metadata.ids),
            file=to_objects(metadata.files),
            ra=create_nans() if metadata.ra is None else metadata.ra,
            dec=create_nans() if metadata.dec is None else metadata.dec,
            mjd=create_nans() if metadata.mjd is None else metadata.mjd,
            rv_frame=to_objects(metadata.rv_frames),
            cards=cards,
            values=create_nans(label_count),
            errors=create_nans(label_count),
            statistical_errors=create_nans(label_count),
            systematic_errors=create_nans(label_count),
            correlations=create_nans(label_count * (label_count - 1) // 2),
            rv=create_nans(),
            rv_err=create_nans(),
            resolving_power=create_nans(),
            snr=create_nans(),
            observed_snr=create_nans(),
            secondary_fraction=create_nans(),
            secondary_rv=create_nans(),
            chi2=create_nans(),
            novelty=create_nans(),
            flags=np.zeros(row_count, np.int32),
            reason=np.full(row_count, "", object),
            failure_code=np.full(row_count, FailureCode.NONE, np.int8),
            assumed_vacuum=np.zeros(row_count, bool),
        )

    @classmethod
    def from_read_failure(
        cls, failure: ReadFailure, label_count: int, card_names: Sequence[str]
    ) -> Self:
        """Return the one row of a file that could not be read."""
        rows = cls.from_metadata(failure.metadata, label_count, card_names)
        rows.flags[:] = Flag.NO_ESTIMATE | Flag.UNREADABLE
        rows.reason[:], rows.failure_code[:] = failure.message, failure.code
        return rows

    @classmethod
    def from_columns(cls, columns: Mapping[str, Array]) -> Self:
        """Invert `to_columns`."""
        return cls(**columns)

    def to_columns(self) -> dict[str, Array]:
        """Return the arrays by field name, for storage."""
        columns = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: values for name, values in columns.items() if values is not None}

    @property
    def row_count(self) -> int:
        """The number of stars."""
        return len(self.flags)

    @property
    def transient_failure_count(self) -> int:
        """The number of files that may be readable on another attempt."""
        return int(np.count_nonzero(self.failure_code == FailureCode.TRANSIENT_READ_ERROR))
