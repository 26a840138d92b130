"""Intervals of adjacent columns, for the interval selectors."""

import numpy as np

from stellarlsu.numerics import Array
from stellarlsu.plugins.settings import check_integer
from stellarlsu.selectors._pls_base import SearchContext, build_history


def resolve_interval_width(requested_width: int | None, context: SearchContext) -> int:
    """Validate the width. The default is a tenth of the selection, for 400 intervals at most."""
    if requested_width is None:
        width = max(2, context.feature_count // 10, -(-context.column_count // 400))
        return min(context.feature_count, width)
    return min(check_integer("interval_width", requested_width), context.column_count)


class IntervalPartition:
    """A partition of the columns into intervals of equal width. The last may be shorter.

    Attributes
    ----------
    sizes : ndarray of int, (n_intervals,)
        The number of columns in each interval.
    varying_intervals : ndarray of int
        The indices of the intervals that contain a non-constant column.
    """

    def __init__(self, requested_width: int | None, context: SearchContext) -> None:
        self.width = resolve_interval_width(requested_width, context)
        self._interval_indices = np.arange(context.column_count) // self.width
        self.sizes = np.bincount(self._interval_indices)
        self.varying_intervals = np.unique(self._interval_indices[context.problem.varying_mask])

    def get_columns(self, intervals: Array) -> Array:
        """Return the columns of ``intervals``, in ascending order."""
        interval_mask = np.zeros(len(self.sizes), bool)
        interval_mask[intervals] = True
        return np.flatnonzero(interval_mask[self._interval_indices])


def add_intervals(starts: Array, width: int, context: SearchContext) -> dict[str, Array]:
    """Greedily add the interval that minimizes RMSECV, until ``context.feature_count`` is reached.

    ``starts`` holds the first column of each candidate. Returns the ``start`` of each interval
    added, and the ``rmsecv`` and ``n_components`` after adding it.
    """
    selected_mask, steps = np.zeros(context.column_count, bool), []

    def extend_selection(start: int) -> Array:
        mask = selected_mask.copy()
        mask[start : start + width] = True
        return mask

    candidates = starts.tolist()
    while candidates and selected_mask.sum() < context.feature_count:
        submodels = [extend_selection(start).nonzero()[0] for start in candidates]
        errors, component_counts = context.validator.score_submodels(submodels)
        index = errors.argmin()
        start = candidates.pop(index)
        steps.append(
            {"start": start, "rmsecv": errors[index], "n_components": component_counts[index]}
        )
        selected_mask = extend_selection(start)
    return build_history(steps)


def select_interval_columns(starts: Array, width: int, context: SearchContext) -> Array:
    """Return the first ``context.feature_count`` distinct columns of the ranked intervals."""
    columns = (starts[:, None] + np.arange(width)).ravel()
    columns = columns[columns < context.column_count]
    ranks = np.full(context.column_count, len(columns))
    np.minimum.at(ranks, columns, np.arange(len(columns)))
    return context.select_top_columns(-ranks)


def sum_over_windows(values: Array, width: int) -> Array:
    """Sum ``values``, (n_columns,), over each sliding window; (n_columns − width + 1,)."""
    return np.convolve(values, np.ones(width), "valid")


def compute_column_scores(window_scores: Array, width: int) -> Array:
    """Return the maximum score of the sliding windows that contain each column, (n_columns,)."""
    padded = np.pad(window_scores, width - 1, constant_values=-np.inf)
    return np.lib.stride_tricks.sliding_window_view(padded, width).max(axis=1)
