"""The calibration stars' label table, in a model's labels, order and units."""

from collections.abc import Mapping, Sequence
from copy import replace
from typing import Any

import numpy as np
lazy import astropy.units as u

from stellarlsu.errors import InputError, LabelError
from stellarlsu.io.labels import Labels
from stellarlsu.io.labels.names import AmbiguousColumnError, assign_columns, canonicalize_label
from stellarlsu.io.labels.tables import load_table
from stellarlsu.io.loader import SpectrumLoader
from stellarlsu.io.options import ReadOptions
from stellarlsu.numerics import Array
from stellarlsu.pipeline.fitted import FittedPipeline
from stellarlsu.pipeline.label_spec import LabelSpec
from stellarlsu.training.training_set import TrainingSet

# Label scales differ, so a star may lie this many standard deviations outside the training range.
_RANGE_MARGIN = 0.5


def load_calibration_set(
    pipeline: FittedPipeline,
    source: Any,
    names: Sequence[str] | None,
    columns: Mapping[str, str] | None,
    options: ReadOptions,
) -> TrainingSet:
    """Read a table as the model's labels, with NaN for any label that it lacks."""
    model_names = pipeline.label_names
    if names is None:
        names = _find_available_labels(source, model_names, columns or {})
    table = Labels.load(source, names, columns)
    if unknown := [name for name in table.names if name not in model_names]:
        raise LabelError(
            f"The model has no label {unknown[0]!r} to calibrate. It has: {', '.join(model_names)}."
        )
    values, errors, systematic = np.full((3, len(table), len(model_names)), np.nan)
    for column, (name, unit) in enumerate(zip(table.names, table.units, strict=True)):
        index = model_names.index(name)
        factor = _compute_unit_factor(unit, pipeline.labels[index])
        values[:, index] = factor * table.values[:, column]
        errors[:, index] = factor * table.errors[:, column]
        systematic[:, index] = factor * table.systematic_errors[:, column]
    units = tuple(label.unit for label in pipeline.labels)
    table = replace(
        table,
        names=tuple(model_names),
        units=units,
        values=values,
        errors=errors,
        systematic_errors=systematic,
    )
    return TrainingSet(SpectrumLoader(options), table, pipeline.labels, keeps_sigma=False)


def find_within_range(pipeline: FittedPipeline, labels: Array) -> Array:
    """Return a mask of the rows of ``labels``, on the fitted scale, that the model can fit.

    Raises an `InputError` if most values of a label are outside the training range.
    """
    space = pipeline.space
    excess = np.fmax(space.low - labels, labels - space.high) / space.scale
    for index, label in enumerate(pipeline.labels):
        if (outside := excess[:, index] > 0).sum() > np.isfinite(labels[:, index]).sum() / 2:
            limits = pipeline.summary["labels"][label.name]
            values = label.from_fitted_scale(labels[outside, index])
            raise InputError(
                f"The {label.name} of {outside.sum()} calibration spectra, {values.min():.5g} to "
                f"{values.max():.5g}, lies outside the model's range, {limits['min']:.5g} to "
                f"{limits['max']:.5g}. Check the column and its unit, or use a model that "
                "covers them."
            )
    return ~(excess > _RANGE_MARGIN).any(axis=1)


def _find_available_labels(source: Any, names: list[str], columns: Mapping[str, str]) -> list[str]:
    """Return those of ``names`` that a table has a column for; or all, if it has none."""
    column_names: list[str] = []

    def select_first_column(available: list[str]) -> list[str]:
        column_names[:] = column_names or available
        return column_names[:1]

    def has_column(name: str) -> bool:
        try:
            assign_columns(column_names, [name], {})
        except AmbiguousColumnError:
            return True  # The ambiguity is reported when the table is read.
        except LabelError:
            return False
        return True

    load_table(source, select_first_column)
    mapped = set(map(canonicalize_label, columns))
    return [name for name in names if name in mapped or has_column(name)] or names


def _compute_unit_factor(table_unit: str, label: LabelSpec) -> float:
    if table_unit == label.unit or not table_unit or not label.unit:
        return 1.0
    try:
        return float(u.Unit(table_unit).to(label.unit))
    except u.UnitsError:
        raise LabelError(
            f"The table's {label.name} is in {table_unit}, and the model's in {label.unit}. "
            "Convert it."
        ) from None
