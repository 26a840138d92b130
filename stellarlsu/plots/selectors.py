"""Figures of the table that `~stellarlsu.compare_selectors` returns."""

from itertools import cycle
from typing import Any

import astropy.units as u
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator, ScalarFormatter

from stellarlsu.core.features import Features
from stellarlsu.errors import InputError
from stellarlsu.numerics import Array
from stellarlsu.plots._style import (
    BLUE,
    GRAY,
    GREEN,
    RED,
    ensure_axes,
    escape_mathtext,
    format_axis_label,
)

_AXIS_LABELS = {
    "mae": "Mean absolute error",
    "rmse": "Root mean square error",
    "deng": "Stability (Deng)",
    "zucknick": "Stability (Zucknick)",
    "time": "Selection time",
}
_COLORS = (BLUE, RED, GREEN, "#CC79A7", "#E69F00", "#56B4E9", "black")
_MARKERS = "osDPX"


def selector_comparison(table: Any, column: str = "mae", ax: Axes | None = None) -> Axes:
    """Plot each selector's error, stability or time against the number of features.

    Parameters
    ----------
    table : `~astropy.table.QTable`
        From `~stellarlsu.compare_selectors`.
    column : {"mae", "rmse", "deng", "zucknick", "time"}, optional
        The column to plot. With ``mae``, a dashed line marks the error with all the features.
        The bars and the band are standard errors. The axis covers the lower errors, and an
        arrowhead at its top marks each error above that range.
    ax : `~matplotlib.axes.Axes`, optional
        The axes to draw on; by default those of a new figure.

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> from stellarlsu import compare_selectors
    >>> X = np.random.default_rng(0).normal(size=(100, 20))
    >>> table = compare_selectors(["vip", "mcuve"], X, X[:, 3] * u.K, [2, 4], splits=2)
    >>> selector_comparison(table, ax=Figure().subplots()).get_ylabel()
    'Mean absolute error (K)'
    """
    if column not in _AXIS_LABELS:
        raise InputError(f"Cannot plot column={column!r}. Choose from: {', '.join(_AXIS_LABELS)}.")
    ax = ensure_axes(ax, (6.0, 3.6))
    names = list(dict.fromkeys(table["selector"]))
    counts = np.unique(table["n_features"])
    # A horizontal offset keeps the error bars from overlapping.
    log_range = np.log(max(counts[-1] / counts[0], 1.2))
    max_log_offset = 0.12 * log_range / len(counts) if column == "mae" else 0
    offsets = np.exp(np.linspace(-max_log_offset, max_log_offset, len(names) + 2)[1:-1])
    y_max = _set_error_limits(ax, table) if column == "mae" else np.inf
    for name, offset, color, marker in zip(names, offsets, cycle(_COLORS), cycle(_MARKERS)):
        rows = table[table["selector"] == name]
        rows.sort("n_features")
        positions, values = np.asarray(rows["n_features"]) * offset, np.asarray(rows[column])
        ax.errorbar(
            positions,
            values,
            _get_finite_values(rows, "mae_err") * (values <= y_max) if column == "mae" else None,
            color=color,
            marker=marker,
            markersize=4,
            linewidth=1.2,
            elinewidth=0.6,
            label=escape_mathtext(name),
        )
        if (clipped_mask := values > y_max).any():
            clipped_values = np.full(clipped_mask.sum(), y_max)
            ax.plot(
                positions[clipped_mask],
                clipped_values,
                "^",
                color=color,
                markersize=6,
                clip_on=False,
            )
    ax.set(
        xscale="log",
        xlabel="Features",
        ylabel=format_axis_label(_AXIS_LABELS[column], table[column].unit),
    )
    ax.set_xticks(counts)
    ax.xaxis.set(major_formatter=ScalarFormatter(), minor_locator=NullLocator())
    if column == "time":
        ax.set_yscale("log")
    ax.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize="small")
    return ax


def _get_finite_values(table: Any, column: str) -> Array:
    """Return a column without its unit, and with 0 for NaN, which hides an unknown error bar."""
    return np.nan_to_num(np.asarray(table[column]))


def _set_error_limits(ax: Axes, table: Any) -> float:
    """Draw the baseline, set the y limits to include it and the low errors, and return the top."""
    mae, mae_err = _get_finite_values(table, "mae"), _get_finite_values(table, "mae_err")
    baseline = _get_finite_values(table, "mae_all")[0]
    baseline_err = _get_finite_values(table, "mae_all_err")[0]
    ax.axhspan(
        baseline - baseline_err, baseline + baseline_err, color=GRAY, alpha=0.15, linewidth=0
    )
    ax.axhline(baseline, color=GRAY, linestyle="--", linewidth=1, label="All features")
    min_mae = min(mae.min(), baseline)
    if min_mae <= 0 or min_mae == max(mae.max(), baseline):
        return np.inf
    # Include each error that is near or below the median, near the minimum, or lowest at its count.
    median = np.median(mae)
    visible_mask = mae <= max(median * np.sqrt(median / min_mae), 1.25 * min_mae)
    counts = np.asarray(table["n_features"])
    visible_mask |= mae == [mae[counts == count].min() for count in counts]
    low = max(min((mae - mae_err)[visible_mask].min(), baseline - baseline_err), min_mae / 2)
    high = max((mae + mae_err)[visible_mask].max(), baseline + baseline_err)
    margin = (high / low) ** 0.05
    ax.set(yscale="log", ylim=(low / margin, high * margin))
    locator = LogLocator(subs=(1, 2, 5)) if high > 5 * low else MaxNLocator(6)
    ax.yaxis.set(major_locator=locator, minor_locator=NullLocator())
    ax.yaxis.set_major_formatter("{x:g}")
    return high * margin


def selector_wavelengths(table: Any, wavelength: Any, ax: Axes | None = None) -> Axes:
    """Plot each feature's selection frequency over the splits against its wavelength.

    Parameters
    ----------
    table : `~astropy.table.QTable`
        From `~stellarlsu.compare_selectors`, or some of its rows. Each row gets a strip.
    wavelength : `~astropy.units.Quantity` or `~stellarlsu.plugins.Features`
        The position of each feature, such as the spectral axis.
    ax : `~matplotlib.axes.Axes`, optional
        The axes to draw on; by default those of a new figure.

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> from stellarlsu import compare_selectors
    >>> X = np.random.default_rng(0).normal(size=(100, 20))
    >>> table = compare_selectors(["vip", "mcuve"], X, X[:, 3], 2, splits=2)
    >>> grid = np.linspace(400, 900, 20) * u.nm
    >>> selector_wavelengths(table, grid, Figure().subplots()).get_xlabel()
    'Wavelength (nm)'
    """
    if isinstance(wavelength, Features):
        positions, title = (wavelength.low + wavelength.high) / 2, "Wavelength (Å)"
    elif isinstance(wavelength, u.Quantity):
        axis_name = str(wavelength.unit.physical_type).replace("length", "wavelength").capitalize()
        positions = wavelength.value
        title = format_axis_label(axis_name, wavelength.unit.to_string("unicode"))
    else:
        raise InputError(
            f"wavelength must be a Quantity or Features, not {type(wavelength).__name__}. "
            "Multiply it by a unit, such as u.AA."
        )
    frequency = np.asarray(table["frequency"])
    if positions.shape != frequency.shape[1:]:
        raise InputError(
            f"Got {positions.size} wavelengths for {frequency.shape[-1]} features. "
            "Pass those of the features that were compared."
        )
    ax = ensure_axes(ax, (8.0, 1.0 + 0.35 * len(table)))
    y_offsets = np.arange(len(table))[::-1]
    for y_offset, frequencies in zip(y_offsets, frequency, strict=True):
        ax.axhline(y_offset, color=GRAY, linewidth=0.4)
        ax.vlines(
            positions[frequencies > 0],
            y_offset,
            y_offset + 0.85 * frequencies[frequencies > 0],
            BLUE,
            linewidth=0.7,
        )
    names = [f"{escape_mathtext(row['selector'])} ({row['n_features']})" for row in table]
    ax.set_yticks(y_offsets + 0.4, names)
    ax.tick_params(axis="y", length=0)
    margin = 0.01 * np.ptp(positions)
    ax.set(xlim=(positions.min() - margin, positions.max() + margin), ylim=(0, len(table)))
    ax.set(xlabel=title, ylabel="Selection frequency, 0 to 1")
    return ax
