"""Comparison of estimates with reference labels."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple
from urllib.parse import unquote

import astropy.units as u
import numpy as np
from astropy.table import QTable

from stellarlsu.errors import InputError, LabelError
from stellarlsu.io.labels import Labels, load_table
from stellarlsu.io.paths import is_path
from stellarlsu.model import STACK_SIZE, LabelSpec
from stellarlsu.numerics import Array

_STANDARD_LABELS = ("teff", "logg", "feh")
_METRICS = ("ME", "MAE", "SD", "coverage")


class _Bin(NamedTuple):
    """The columns that state a bin's limits, and the table rows within them."""

    limits: dict[str, float]
    rows: Array | slice


def evaluate(
    table: Any,
    labels: Any,
    *,
    by: str | None = None,
    bins: int | Sequence[float] = 3,
    columns: Mapping[str, str] | None = None,
) -> QTable:
    """Measure the errors of estimates, as Li et al. (2015) do.

    Every star that has both an estimate and a label is included, flagged or not.

    Parameters
    ----------
    table : table or path-like
        The result of `Model.predict`, or a catalogue file.
    labels : table or path-like
        The reference labels, joined by ID or file name; the results of a stack match by row.
    by : str, optional
        Bin the errors by "snr", or by a label's reference value.
    bins : int or sequence of float, optional
        The number of equally populated bins, or their edges.
    columns : dict, optional
        The label table's column for a label, or for "id" or "file".

    Returns
    -------
    `~astropy.table.QTable`
        A row for each label, with ``teff`` in K and ``log_teff`` in dex; get one with
        ``.loc["teff"]``. ``ME``, ``MAE`` and ``SD`` are the mean, mean absolute value and standard
        deviation of reference minus estimate. ``coverage`` is the fraction within their 1σ error,
        excluding labels that a prior fixed. ``n`` counts the compared stars, and ``no_estimate``
        the labeled ones without an estimate.

    Examples
    --------
    >>> estimates = QTable({"id": [0, 1], "teff": [5000, 6100] * u.K})
    >>> print(evaluate(estimates, {"teff": [5020, 6000]}).loc["teff"]["MAE"])
    60.0
    """
    table = ensure_table(table)
    reference = align_reference_labels(table, labels, columns=columns)
    names = reference.colnames
    row_bins = [_Bin({}, slice(None))]
    if by is not None:
        if by not in (*names, "snr") or by not in table.colnames:
            raise InputError(f"Cannot bin the errors with by={by!r}. Use snr or one of {names}.")
        row_bins = _make_bins(by, to_float_array(table[by] if by == "snr" else reference[by]), bins)
    rows = []
    for name in names:
        label = LabelSpec.from_name(name, str(reference[name].unit))
        expected, estimated = to_float_array(reference[name]), to_float_array(table[name])
        errors = get_label_errors(table, name)
        scales = [(name, label.error_unit, expected, estimated, errors)]
        if label.logarithmic:
            log_values = label.to_fitted_scale(expected), label.to_fitted_scale(estimated)
            log_errors = errors / label.compute_scale_derivative(estimated)
            scales.append((f"log_{name}", "dex", *log_values, log_errors))
        for row_name, unit, *arrays in scales:
            for row_bin in row_bins:
                metrics = _compute_metrics(*(array[row_bin.rows] for array in arrays))
                rows.append({"label": row_name, "unit": unit, **row_bin.limits, **metrics})
    result = QTable(rows, meta=reference.meta)
    for name in result.colnames[2:]:
        result[name].info.format = ".4g" if name in _METRICS else ".7g"
    result.add_index("label")
    return result


def align_reference_labels(
    table: Any, labels: Any, *, columns: Mapping[str, str] | None = None
) -> QTable:
    """Return the reference labels of each row of a result table, with NaN for an unmatched row."""
    # rv has an error column, but is not a label.
    estimated_names = [
        name
        for name in table.colnames
        if name in _STANDARD_LABELS or (f"{name}_err" in table.colnames and name != "rv")
    ]
    source, loaded_labels = ensure_table(labels), {}
    last_error = LabelError(
        f"The table of estimates has no label among its columns {table.colnames}. "
        "Pass the result of predict."
    )
    for name in estimated_names:
        label_columns = {
            key: column
            for key, column in (columns or {}).items()
            if key == name or key.removesuffix("_err") not in estimated_names
        }
        try:
            loaded_labels[name] = Labels.load(source, [name], label_columns)
        except LabelError as error:
            if name in label_columns:
                raise
            last_error = error
    if not loaded_labels:
        raise last_error
    rows = _match_rows(table, next(iter(loaded_labels.values())))
    reference = QTable(meta={"unmatched": int((rows < 0).sum())})
    for name, loaded in loaded_labels.items():
        (unit,) = loaded.units
        reference[name] = np.where(rows < 0, np.nan, loaded.values[rows, 0]) << u.Unit(unit)
        if name not in _STANDARD_LABELS and unit and table[name].unit:
            reference[name] = reference[name].to(table[name].unit)
    return reference


def ensure_table(table: Any) -> Any:
    """Load ``table`` if it is a path, and otherwise return it unchanged."""
    return load_table(table) if is_path(table) else table


def to_float_array(column: Any) -> Array:
    """Convert a table column to a float array without unit, with NaN where it is masked."""
    filled = column.filled(np.nan) if hasattr(column, "filled") else column
    return np.asarray(filled, float)


def get_label_errors(table: Any, label: str) -> Array:
    """Return the 1σ errors of ``label``, or NaN if ``table`` has no such column."""
    return to_float_array(table.columns.get(f"{label}_err", np.full(len(table), np.nan)))


def _match_rows(table: Any, labels: Labels) -> Array:
    """Return the row of ``labels`` for each row of ``table``, or -1 if there is none."""
    identifiers = {key: table[key].tolist() for key in ("id", "file") if key in table.colnames}
    if table.meta.get("ESCAPED") == "percent":  # FITS strings are ASCII.
        identifiers = {
            key: [unquote(str(value)) for value in values] for key, values in identifiers.items()
        }
    row_indices = list(range(len(table)))
    is_positional = "file" not in identifiers and identifiers.get("id", row_indices) == row_indices
    if stack_size := table.meta.get(STACK_SIZE):
        # The IDs of a stack are its row indices, which remain valid after sorting and filtering.
        if len(labels) == stack_size and "id" in identifiers:
            return np.array(identifiers["id"], int)
        is_positional = True
    if labels.has_keys and not is_positional:
        rows = labels.match(identifiers)
        if (rows < 0).all():
            example = next(iter(identifiers.values()))[0]
            raise LabelError(
                f"The labels match no spectrum; the first spectrum's ID is {example}. "
                "Check the table, or name its ID column with columns={'id': ...} (--column id=...)."
            )
        return rows
    if "file" in identifiers or len(labels) != len(table):
        raise LabelError(
            f"Cannot match {len(labels)} rows of labels to {len(table)} estimates. Results from "
            "files need an ID or file name column; those of a stack need one row for each star."
        )
    return np.array(row_indices)


def _make_bins(by: str, values: Array, bins: Any) -> list[_Bin]:
    """Bin ``values`` by quantiles or given edges. The last bin includes its maximum."""
    edges = np.nanquantile(values, np.linspace(0, 1, bins + 1)) if np.ndim(bins) == 0 else bins
    edges = np.unique(np.asarray(edges, float))
    if len(edges) < 2:
        raise InputError(
            f"bins={bins!r} gives {len(edges)} distinct edge(s) for {by}. Give two or more edges."
        )
    bin_numbers = np.where(values == edges[-1], len(edges) - 1, np.digitize(values, edges))
    return [
        _Bin({f"{by}_min": low, f"{by}_max": high}, bin_numbers == number)
        for number, (low, high) in enumerate(pairwise(edges), start=1)
    ]


def _compute_metrics(expected: Array, estimated: Array, errors: Array) -> dict[str, float]:
    """Return the metrics and counts of one row of the result. The arrays are (n_stars,)."""
    valid_mask = np.isfinite(expected + estimated)
    missing_mask = np.isfinite(expected) & ~valid_mask
    counts = {"n": int(valid_mask.sum()), "no_estimate": int(missing_mask.sum())}
    if not valid_mask.any():
        return dict.fromkeys(_METRICS, np.nan) | counts
    residuals, errors = (expected - estimated)[valid_mask], errors[valid_mask]
    # A label that a prior fixed has an error of zero, and is excluded from the coverage.
    is_covered = (abs(residuals) <= errors)[errors > 0]
    return {
        "ME": residuals.mean(),
        "MAE": abs(residuals).mean(),
        "SD": residuals.std(),
        "coverage": is_covered.mean() if len(is_covered) else np.nan,
    } | counts
