"""Figures of the searches in `stellarlsu.analysis`."""

from itertools import pairwise
from typing import Any

import numpy as np
from astropy.table import QTable
from matplotlib.axes import Axes
from matplotlib.colors import BoundaryNorm, ListedColormap
from matplotlib.ticker import ScalarFormatter, StrMethodFormatter

from stellarlsu.errors import InputError
from stellarlsu.plots._line_annotations import annotate_lines, set_wavelength_axis
from stellarlsu.plots._style import (
    BLUE,
    RED,
    WIDE_FIGURE_SIZE,
    count_decimals,
    ensure_axes,
    format_axis_label,
    format_label,
    format_unit,
)

_METHOD_STYLES = {
    "direct": ("Direct LARS", BLUE, "o--"),
    "backward": ("Backward elimination", RED, "s-"),
}
# In standard errors. An excess below 2 is not significant, and has a dark color.
_SIGNIFICANCE_EDGES = (0, 1, 2, 3)
_SIGNIFICANCE_COLORS = ("#08519c", "#4292c6", "#c6dbef", "#f7fbff")


def wavelet_search(table: QTable, label: str = "teff", ax: Axes | None = None) -> Axes:
    """Plot the excess MAE of each basis and level, colored by its significance.

    The best setting shows its validation MAE in bold, and the others their excess over it.

    Parameters
    ----------
    table : `~astropy.table.QTable`
        The result of `~stellarlsu.analysis.search_wavelets`.
    label : str, optional
        The label whose errors are shown.
    ax : `~matplotlib.axes.Axes`, optional
        The axes to draw on; by default those of a new figure.

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> from stellarlsu.analysis import search_wavelets
    >>> from stellarlsu.simulate import simulate_spectra
    >>> table = search_wavelets(*simulate_spectra(200), ["haar"], [4, 5], names=["teff"])
    >>> wavelet_search(table, "teff", Figure().subplots()).get_xlabel()
    'Level'
    """
    rows, ax = _select_label_rows(table, label), ensure_axes(ax)
    wavelets, levels = list(dict.fromkeys(rows["wavelet"])), sorted(set(rows["level"]))
    significance = np.full((len(wavelets), len(levels)), np.nan)
    best_index, decimals = rows["MAE"].argmin(), count_decimals(rows["MAE"].min(), 3)
    for row in rows:
        wavelet_index, level_index = wavelets.index(row["wavelet"]), levels.index(row["level"])
        significance[wavelet_index, level_index] = (
            row["excess"] / row["excess_err"] if row["excess_err"] else 0
        )
        excess = f"+{row['excess']:.{decimals}f}\n±{row['excess_err']:.{decimals}f}"
        ax.text(
            level_index,
            wavelet_index,
            f"{row['MAE']:.{decimals}f}" if row.index == best_index else excess,
            color="white" if significance[wavelet_index, level_index] < 2 else "black",
            fontweight="bold" if row.index == best_index else "normal",
            fontsize="x-small",
            ha="center",
            va="center",
        )
    color_norm = BoundaryNorm(_SIGNIFICANCE_EDGES, len(_SIGNIFICANCE_COLORS), extend="max")
    image = ax.imshow(
        significance, cmap=ListedColormap(_SIGNIFICANCE_COLORS), norm=color_norm, aspect="auto"
    )
    ax.set_xticks(range(len(levels)), map(str, levels))
    ax.set_yticks(range(len(wavelets)), wavelets)
    ax.set(xlabel="Level", ylabel="Wavelet basis")
    title = format_axis_label(f"Validation MAE of {format_label(label)}", rows["unit"][0])
    ax.set_title(title, fontsize="medium")
    ax.figure.colorbar(image, ax=ax, label="Excess MAE / standard error", pad=0.02)
    return ax


def feature_count_search(table: QTable, label: str = "teff", ax: Axes | None = None) -> Axes:
    """Plot the excess MAE over the lowest against the number of features, with standard errors.

    An error bar that reaches zero is within one standard error of the lowest MAE. The axis is
    linear near zero and logarithmic above, so that both small and large differences are visible.

    Parameters
    ----------
    table : `~astropy.table.QTable`
        The result of `~stellarlsu.analysis.search_feature_count`.
    label, ax
        As in `wavelet_search`.

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> from stellarlsu.analysis import search_feature_count
    >>> from stellarlsu.simulate import simulate_spectra
    >>> table = search_feature_count(*simulate_spectra(200), [5, 20], names=["teff"])
    >>> feature_count_search(table, "teff", Figure().subplots()).get_legend_handles_labels()[1]
    ['Direct LARS', 'Backward elimination']
    """
    rows, ax = _select_label_rows(table, label), ensure_axes(ax, (5.0, 3.6))
    for method, (name, color, line_format) in _METHOD_STYLES.items():
        method_rows = rows[rows["method"] == method]
        # A horizontal offset keeps the two methods' error bars from overlapping.
        count = method_rows["n_features"] * (0.98 if method == "direct" else 1.02)
        line_style: dict[str, Any] = {
            "color": color,
            "markersize": 3.5,
            "linewidth": 1,
            "capsize": 2,
            "label": name,
        }
        ax.errorbar(
            count, method_rows["excess"], method_rows["excess_err"], fmt=line_format, **line_style
        )
    ax.axhline(0, color="black", linewidth=0.6, zorder=0)
    min_mae, unit = rows["MAE"].min(), rows["unit"][0]
    linear_threshold = 10 ** np.ceil(np.log10(np.median(rows["excess_err"]) or min_mae or 1))
    ax.set_yscale("symlog", linthresh=linear_threshold)
    ax.autoscale(axis="y")
    ax.set_yticks([0, *_compute_log_ticks(linear_threshold / 2, ax.get_ylim()[1])])
    ax.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    title = f"Lowest validation MAE: {min_mae:.{count_decimals(min_mae, 3)}f} {format_unit(unit)}"
    ax.set_title(title, fontsize="medium")
    ax.set_ylabel(format_axis_label(f"MAE of {format_label(label)} above the lowest", unit))
    ax.set(xscale="log", xlabel="Number of features")
    ax.set_xticks(_compute_log_ticks(*ax.get_xlim()))
    ax.xaxis.set_major_formatter(ScalarFormatter())
    ax.tick_params(axis="x", which="minor", labelbottom=False)
    ax.legend(frameon=False, fontsize="small")
    return ax


def range_features(table: QTable, ax: Axes | None = None) -> Axes:
    """Plot the features of each range of Teff, with heights that show their importance in it.

    Parameters
    ----------
    table : `~astropy.table.QTable`
        The result of `~stellarlsu.analysis.features_by_range`.
    ax : `~matplotlib.axes.Axes`, optional
        The axes to draw on; by default those of a new figure.

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> from stellarlsu.analysis import features_by_range
    >>> from stellarlsu.simulate import simulate_spectra
    >>> table = features_by_range(*simulate_spectra(300))
    >>> len(range_features(table, Figure().subplots()).get_yticks())
    4
    """
    ax, edges = ensure_axes(ax, (WIDE_FIGURE_SIZE[0], 4.0)), table.meta["edges"].value
    range_indices = np.digitize(table["teff_min"].value, edges)
    height = np.nan_to_num(np.asarray(table["importance"], float), nan=1.0)
    inner_names = [f"{low:.0f}–{high:.0f} K" for low, high in pairwise(edges)]
    names = [f"< {edges[0]:.0f} K", *inner_names, f"≥ {edges[-1]:.0f} K"]
    set_wavelength_axis(ax, table["wavelength_min"].value, table["wavelength_max"].value)
    for row in range(len(names)):
        ax.axhline(row, color="black", linewidth=0.5)
        if not (range_mask := range_indices == row).any():
            text_style: dict[str, Any] = {
                "transform": ax.get_yaxis_transform(),
                "ha": "center",
                "va": "center",
            }
            ax.text(0.5, row + 0.45, "Too few stars", fontsize="small", **text_style)
            continue
        height[range_mask] /= height[range_mask].max()
        ax.vlines(
            table["wavelength"].value[range_mask],
            row,
            row + 0.85 * height[range_mask],
            color=BLUE,
            lw=1.2,
        )
    counts = table.meta["n_spectra"]
    tick_labels = [f"{name}\n{count:,} spectra" for name, count in zip(names, counts, strict=True)]
    ax.set_yticks(np.arange(len(names)) + 0.5, tick_labels, fontsize="small")
    ax.tick_params(axis="y", length=0)
    ax.set(
        ylim=(0, len(names)), ylabel=f"Relative importance for {format_label(table.meta['label'])}"
    )
    annotate_lines(ax, table, height)
    return ax


def _compute_log_ticks(low: float, high: float) -> list[float]:
    """Return the values 1, 2 and 5 × 10ⁿ from ``low`` to ``high``."""
    exponents = range(int(np.floor(np.log10(low))), int(np.log10(max(high, 1))) + 1)
    return [
        mantissa * 10.0**exponent
        for exponent in exponents
        for mantissa in (1, 2, 5)
        if low <= mantissa * 10.0**exponent <= high
    ]


def _select_label_rows(table: QTable, label: str) -> QTable:
    if label not in table["label"]:
        available = ", ".join(dict.fromkeys(table["label"]))
        raise InputError(f"The search did not include {label!r}. Use one of: {available}.")
    return table[table["label"] == label]
