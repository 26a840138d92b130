"""Annotations that name the most important spectral lines above a wavelength axis."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from stellarlsu.core.lines import OTHER_LINES, find_dominant_line, get_line_extent
from stellarlsu.numerics import Array
from stellarlsu.plots._style import GRAY

# The line height of x-small text, including padding.
_ANNOTATION_SPACING_INCHES = 0.16
# A higher density displaces the annotations far from their lines, which cluster in the blue.
_MAX_ANNOTATIONS_PER_INCH = 1.7
# A smaller fraction of the maximum weight is indistinguishable from zero in the plot.
_MIN_RELATIVE_WEIGHT = 0.02
# These orient the reader, so they are annotated whenever their weight is positive.
_REFERENCE_LINES = ("Hα", "Hβ")


def set_wavelength_axis(ax: Axes, lower_bounds: Any, upper_bounds: Any) -> None:
    """Label the x axis, and set its limits to contain the given wavelength intervals, in Å."""
    low, high = np.nanmin(lower_bounds), np.nanmax(upper_bounds)
    margin = 0.01 * (high - low)
    ax.set(xlim=(low - margin, high + margin), xlabel="Rest wavelength in vacuum (Å)")


def select_annotated_lines(ax: Axes, names: Sequence[str], weights: Array) -> list[int]:
    """Return the indices of the lines to annotate, by descending weight, as many as fit ``ax``."""
    order = np.argsort(-weights, kind="stable")
    ranking = [index for index in order if names[index] != OTHER_LINES and weights[index] > 0]
    max_count = int(_MAX_ANNOTATIONS_PER_INCH * _get_width_inches(ax))
    selected = {
        index
        for index in ranking[:max_count]
        if weights[index] >= _MIN_RELATIVE_WEIGHT * weights[ranking[0]]
    }
    return [index for index in ranking if index in selected or names[index] in _REFERENCE_LINES]


def annotate_lines(ax: Axes, features: Any, weights: Any) -> None:
    """Annotate the lines with the largest quadrature sum of ``weights``, one per feature row."""
    teff_range = features.meta["teff_range"]
    feature_lines = find_dominant_line(
        features["wavelength_min"].value, features["wavelength_max"].value, teff_range
    )
    names, line_indices = np.unique(feature_lines, return_inverse=True)
    line_weights = np.sqrt(np.bincount(line_indices, np.nan_to_num(np.asarray(weights)) ** 2))
    selected = names[select_annotated_lines(ax, names.tolist(), line_weights)].tolist()
    centers = np.array([get_line_extent(name, teff_range)[0] for name in selected])
    draw_annotations(ax, selected, centers)


def draw_annotations(ax: Axes, texts: Sequence[str], wavelengths: Array) -> None:
    """Draw ``texts`` above the axes without overlap, each with a leader line to its wavelength."""
    order, (left, right) = np.argsort(wavelengths), ax.get_xlim()
    spacing = _ANNOTATION_SPACING_INCHES / _get_width_inches(ax) * (right - left)
    offsets = spacing * np.arange(len(texts))
    # Texts do not overlap if position − offset is non-decreasing, so fit a monotonic sequence.
    targets = wavelengths[order] - offsets
    monotonic = (np.maximum.accumulate(targets) + np.minimum.accumulate(targets[::-1])[::-1]) / 2
    positions = np.clip(monotonic, left, right - offsets.max(initial=0)) + offsets
    leader_style = {"arrowstyle": "-", "color": GRAY, "linewidth": 0.5, "shrinkA": 0, "shrinkB": 0}
    for index, position in zip(order, positions, strict=True):
        ax.axvline(wavelengths[index], color="0.88", linewidth=0.6, zorder=0)
        ax.annotate(
            texts[index],
            (wavelengths[index], 1),
            (position, 1.1),
            xycoords=ax.get_xaxis_transform(),
            arrowprops=leader_style | {"relpos": (0.5, 0)},
            annotation_clip=False,
            rotation=90,
            ha="center",
            va="bottom",
            fontsize="x-small",
        )


def _get_width_inches(ax: Axes) -> float:
    return ax.get_position().width * ax.figure.bbox.width / ax.figure.dpi
