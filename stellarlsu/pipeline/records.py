"""Row operations on records: dataclasses and named tuples whose arrays have a row for each star."""

from collections.abc import Sequence
from copy import replace
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

from stellarlsu.core.batch import Batch
from stellarlsu.numerics import Array


def take_rows[R](record: R, rows: Array | slice) -> R:
    """Index every array and batch in a record, at any depth. Other fields are shared."""
    if isinstance(record, np.ndarray | Batch):
        return record[rows]  # type: ignore[return-value]
    changes = {name: take_rows(getattr(record, name), rows) for name in _get_field_names(record)}
    return replace(record, **changes) if changes else record  # type: ignore[arg-type]


def concatenate_rows[R](records: Sequence[R]) -> R:
    """Concatenate the arrays of records of one type. Other fields are the first record's."""
    first: Any = records[0]
    if isinstance(first, np.ndarray):
        return np.concatenate(records)  # type: ignore[arg-type,return-value]
    changes = {
        name: concatenate_rows([getattr(record, name) for record in records])
        for name in _get_field_names(first)
    }
    return replace(first, **changes) if changes else first


def _get_field_names(record: Any) -> Sequence[str]:
    if is_dataclass(record):
        return [field.name for field in fields(record)]
    return getattr(record, "_fields", ())
