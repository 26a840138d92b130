"""The per-row state that the pipeline attaches to a batch."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np

from stellarlsu.numerics import Array

# The value of an unset row, by the kind of the array's dtype.
_FILL_VALUES = frozendict({"i": -1, "f": np.nan, "U": "", "O": None})


@dataclass(frozen=True, eq=False)
class RowContext:
    """Internal state with one entry per row of a batch. A field is None until it is set.

    Attributes
    ----------
    pixel_count : ndarray of int
        The length of each row before padding. Read it through `Batch.pixel_counts`.
    input_index : ndarray of int
        The index of the row's spectrum in the input, shared by its orders or arms. It is None for
        files that are read lazily, because their spectrum counts are not known in advance.
    combined_star_index : ndarray of int
        Under ``combine``, the input index of the first spectrum of the row's star.
    combined_star_name : ndarray of object
        Under ``combine``, the name that the rule gives that star, or None.
    axis_format_index : ndarray of int
        The index of the row's `~stellarlsu.io.axis_formats.AxisFormat`.
    prior_values, prior_errors : ndarray, (n_rows, n_priors)
        Gaussian priors. Both are NaN where there is no prior.
    prior_names : tuple of str
        The label of each column of the priors. This is the only field that is not per row.
    label_row : ndarray of int
        In training, the row of the label table.
    sample_index : ndarray of int
        In training, the star's index in the reference sample.
    star_group : ndarray of str
        In training, a name that all spectra of one star share.
    """

    pixel_count: Array | None = None
    input_index: Array | None = None
    combined_star_index: Array | None = None
    combined_star_name: Array | None = None
    axis_format_index: Array | None = None
    prior_values: Array | None = None
    prior_errors: Array | None = None
    prior_names: tuple[str, ...] = ()
    label_row: Array | None = None
    sample_index: Array | None = None
    star_group: Array | None = None

    def __getitem__(self, rows: slice | Array) -> Self:
        columns: dict[str, Any] = {
            name: value[rows] for name, value in vars(self).items() if isinstance(value, np.ndarray)
        }
        return replace(self, **columns) if columns else self

    @classmethod
    def concatenate(cls, contexts: Sequence[Self], row_counts: Sequence[int]) -> Self:
        """Join contexts. Where only some have a field, the others get -1, NaN, "" or None."""
        columns: dict[str, Any] = {
            "prior_names": next(filter(None, (c.prior_names for c in contexts)), ())
        }
        for column in fields(cls):
            arrays = [getattr(context, column.name) for context in contexts]
            template = next((array for array in arrays if isinstance(array, np.ndarray)), None)
            if template is None:
                continue
            fill_value, shape = _FILL_VALUES[template.dtype.kind], template.shape[1:]
            columns[column.name] = np.concatenate(
                [
                    np.full((count, *shape), fill_value, template.dtype) if array is None else array
                    for array, count in zip(arrays, row_counts, strict=True)
                ]
            )
        return cls(**columns)
