"""Figures of a catalog that need no reference labels."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FixedLocator, NullLocator, StrMethodFormatter

from stellarlsu.analysis.evaluation import ensure_table, to_float_array
from stellarlsu.errors import InputError
from stellarlsu.plots._style import (
    BLUE,
    GRAY,
    compute_scatter_style,
    ensure_axes,
    format_axis_label,
    format_label,
    get_flagged_mask,
)

# Beyond this ratio of temperatures, a linear axis would compress the cool stars.
_MAX_LINEAR_RATIO = 3
_LOG_TEFF_TICKS = (2000, 3000, 4000, 6000, 10_000, 20_000, 40_000, 100_000)


def kiel(table: Any, ax: Axes | None = None, *, color: str | None = "feh") -> Axes:
    """Plot a Kiel diagram: log g against Teff, with hot stars on the left and giants on top.

    Flagged stars are gray crosses. An error bar shows the median errors of the unflagged stars.

    Parameters
    ----------
    table : table or path-like
        The result of `Model.predict <stellarlsu.Model.predict>`, or a catalogue file.
    ax : `~matplotlib.axes.Axes`, optional
        The axes to draw on; by default those of a new figure.
    color : str or None, optional
        The column to color the stars by; by default [Fe/H], if the table has it.

    Examples
    --------
    >>> from astropy.table import QTable
    >>> from matplotlib.figure import Figure
    >>> table = QTable({"teff": [5772, 4286], "logg": [4.44, 1.66], "feh": [0.0, -0.52]})
    >>> ax = kiel(table, Figure().subplots())
    >>> bool(ax.xaxis_inverted() and ax.yaxis_inverted())
    True
    """
    table = ensure_table(table)
    color = None if color == "feh" and color not in table.colnames else color
    if missing := [name for name in ("teff", "logg", color) if name and name not in table.colnames]:
        raise InputError(f"The table has no column {missing[0]!r}. It has: {table.colnames}.")
    teff, logg = to_float_array(table["teff"]), to_float_array(table["logg"])
    if not (valid_mask := np.isfinite(teff + logg)).any():
        raise InputError(
            f"None of the {len(table)} rows has finite teff and logg. Check the table."
        )
    has_flag = get_flagged_mask(table)
    unflagged_mask, flagged_mask = valid_mask & ~has_flag, valid_mask & has_flag
    ax, style = ensure_axes(ax, (5.4, 4.4)), compute_scatter_style(valid_mask.sum())
    style |= {"s": 1.5 * style["s"], "alpha": min(1, 1.5 * style["alpha"])}
    values = to_float_array(table[color])[unflagged_mask] if color else np.array([])
    if color and np.isfinite(values).any():
        # Percentile limits keep outliers from setting the color scale.
        low, high = np.nanpercentile(values, [1, 99])
        points = ax.scatter(
            teff[unflagged_mask], logg[unflagged_mask], c=values, lw=0, plotnonfinite=True, **style
        )
        points.set(clim=(low, high), cmap=points.get_cmap().with_extremes(bad=GRAY))
        colorbar_label = format_axis_label(format_label(color), getattr(table[color], "unit", None))
        colorbar = ax.figure.colorbar(points, ax=ax, label=colorbar_label, pad=0.02, extend="both")
        colorbar.set_alpha(1)
    else:
        ax.scatter(teff[unflagged_mask], logg[unflagged_mask], color=BLUE, linewidths=0, **style)
    if flagged_mask.any():
        style.update(marker="x", linewidths=0.6, zorder=0.5, label="Flagged")
        ax.scatter(teff[flagged_mask], logg[flagged_mask], color=GRAY, **style)
        ax.legend(loc="lower left", frameon=False, fontsize="small", handletextpad=0)
    if teff[valid_mask].max() > _MAX_LINEAR_RATIO * teff[valid_mask].min():
        ax.set_xscale("log")
        ax.xaxis.set(
            major_locator=FixedLocator(_LOG_TEFF_TICKS),
            minor_locator=NullLocator(),
            major_formatter=StrMethodFormatter("{x:.0f}"),
        )
    ax.set(xlim=sorted(ax.get_xlim(), reverse=True), ylim=sorted(ax.get_ylim(), reverse=True))
    if unflagged_mask.any() and {"teff_err", "logg_err"} <= set(table.colnames):
        _draw_median_errors(ax, table[unflagged_mask])
    ax.set(
        xlabel=format_axis_label(format_label("teff"), "K"),
        ylabel=format_axis_label(format_label("logg"), "dex"),
    )
    return ax


def _draw_median_errors(ax: Axes, table: Any) -> None:
    """Draw the median errors in the upper left corner, which is sparsely populated."""
    errors = np.array([to_float_array(table[name]) for name in ("teff_err", "logg_err", "teff")])
    if not (valid_mask := np.isfinite(errors).all(axis=0)).any():
        return
    teff_err, logg_err, star_teff = errors[:, valid_mask]
    teff, logg = (ax.transAxes + ax.transData.inverted()).transform((0.08, 0.9))
    x_error = np.median(teff_err * teff / star_teff if ax.get_xscale() == "log" else teff_err)
    ax.errorbar(teff, logg, np.median(logg_err), x_error, "none", ecolor="black", elinewidth=0.8)
    text_style: dict[str, Any] = {"xytext": (5, 0), "textcoords": "offset points", "va": "center"}
    ax.annotate("Median error", (teff - x_error, logg), fontsize="small", **text_style)
