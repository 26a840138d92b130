"""Tables of the features that a label's estimate rests on."""

from collections.abc import Sequence

import numpy as np
lazy import astropy.units as u
lazy from astropy.table import QTable

from stellarlsu.core.lines import (
    ANY_TEFF,
    OTHER_LINES,
    TeffRange,
    find_dominant_line,
    find_overlapping_lines,
    get_line_extent,
)
from stellarlsu.errors import InputError
from stellarlsu.pipeline.estimator import LabelEstimator
from stellarlsu.pipeline.fitted import FittedPipeline


def get_teff_range(pipeline: FittedPipeline) -> TeffRange:
    """Return the training stars' range of Teff, which determines the lines that they show."""
    teff = pipeline.summary["labels"].get("teff")
    return ANY_TEFF if teff is None else (teff["min"], teff["max"])


def check_grouping(by: str) -> None:
    """Raise an `InputError` for an unknown value of ``by``."""
    if by not in ("feature", "line"):
        raise InputError(f"Cannot group by {by!r}. Use by='feature' or by='line'.")


def build_feature_table(pipeline: FittedPipeline, label: str, by: str) -> QTable:
    """Tabulate a label's features, or the lines that they lie on, the most important first."""
    check_grouping(by)
    (estimator, index), teff_range = pipeline.get_estimator(label), get_teff_range(pipeline)
    table = tabulate_features(estimator, index, teff_range)
    if by == "line":
        table = _group_by_line(table, teff_range)
    table.meta["label"] = pipeline.labels[pipeline.get_label_index(label)].fitted_name
    if by == "feature" and (subband := estimator.mean_features.subband) is not None:
        table.meta["subband_sizes"] = np.bincount(subband).tolist()
    if estimator.capabilities.linear and np.size(estimator.regressor.intercept_) == 1:
        table.meta["intercept"] = float(np.ravel(estimator.regressor.intercept_)[0])
    return table


def tabulate_features(estimator: LabelEstimator, index: int, teff_range: TeffRange) -> QTable:
    """Tabulate the features of an estimator's label at ``index``, the most important first."""
    features, active = estimator.mean_features, np.flatnonzero(estimator.active_mask[index])
    active = active[np.argsort(-estimator.importance[index, active], kind="stable")]
    table = features.table()[active]
    for name, values, format_spec in (
        ("coefficient", estimator.mean_coefficient, ".4g"),
        ("importance", estimator.importance, ".3g"),
        ("stability", estimator.stability, ".2f"),
    ):
        table[name] = values[index, active]
        table[name].info.format = format_spec
    table["lines"] = find_overlapping_lines(features.low[active], features.high[active], teff_range)
    table.meta["teff_range"] = [float(limit) for limit in teff_range]
    return table


def create_line_table(names: Sequence[str], teff_range: TeffRange) -> QTable:
    """Return a table with a row for each line: its name, wavelength and extent."""
    table = QTable({"line": list(names)})
    extents = np.array([get_line_extent(name, teff_range) for name in names]).T
    for name, values in zip(
        ("wavelength", "wavelength_min", "wavelength_max"), extents, strict=True
    ):
        table[name] = values * u.AA
        table[name].info.format = ".1f"
    return table


def _group_by_line(features: QTable, teff_range: TeffRange) -> QTable:
    low, high = features["wavelength_min"].value, features["wavelength_max"].value
    line = find_dominant_line(low, high, teff_range)
    squared = np.asarray(features["importance"], float) ** 2
    named = list(dict.fromkeys(line[line != OTHER_LINES].tolist()))
    importance = {name: np.sqrt(squared[line == name].sum()) for name in (*named, OTHER_LINES)}
    names = [*sorted(named, key=lambda name: -importance[name]), OTHER_LINES]
    table = create_line_table(names, teff_range)
    table["n_features"] = [(line == name).sum() for name in names]
    table["importance"] = [importance[name] for name in names]
    table["importance"].info.format = ".3g"
    return table
