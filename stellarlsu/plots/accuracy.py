"""Figures that compare estimates with reference labels."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter

from stellarlsu.analysis.evaluation import (
    align_reference_labels,
    ensure_table,
    evaluate,
    get_label_errors,
    to_float_array,
)
from stellarlsu.errors import InputError
from stellarlsu.numerics import Array
from stellarlsu.plots._style import (
    BLUE,
    GRAY,
    RED,
    compute_scatter_style,
    count_decimals,
    ensure_axes,
    format_axis_label,
    format_label,
    format_unit,
    get_flagged_mask,
    prepare_figure,
)
from stellarlsu.plots.catalog import kiel

_MAX_BINS, _MIN_STARS_PER_BIN = 12, 25
# A Gaussian has a probability below 1e-6 beyond this, so the outermost bins contain only outliers.
_MAX_Z_SCORE = 5


def estimates(
    table: Any,
    labels: Any,
    label: str = "teff",
    ax: Axes | None = None,
    *,
    columns: Mapping[str, str] | None = None,
) -> Axes:
    """Plot estimates against reference labels, with their ME, MAE and SD.

    Parameters
    ----------
    table, labels
        The estimates and the reference labels, as in `~stellarlsu.evaluate`.
    label : str, optional
        The label to show.
    ax : `~matplotlib.axes.Axes`, optional
        The axes to draw on; by default those of a new figure.
    columns : dict, optional
        As in `~stellarlsu.evaluate`.

    Examples
    --------
    >>> from astropy.table import QTable
    >>> from matplotlib.figure import Figure
    >>> table = QTable({"feh": [-1.0, 0.1]})
    >>> estimates(table, {"feh": [-1.1, 0.0]}, "feh", Figure().subplots()).get_xlabel()
    'Reference [Fe/H] (dex)'
    """
    table, reference = _load_comparison(table, labels, label, columns)
    expected, estimated = to_float_array(reference[label]), to_float_array(table[label])
    unit = reference[label].unit
    ax = ensure_axes(ax, (4.2, 4.0))
    _draw_scatter(ax, expected, estimated, table)
    limits = min(ax.get_xlim() + ax.get_ylim()), max(ax.get_xlim() + ax.get_ylim())
    ax.plot(limits, limits, color=GRAY, linewidth=0.8, zorder=0)
    ax.set(xlim=limits, ylim=limits, box_aspect=1)
    ax.set_xlabel(format_axis_label(f"Reference {format_label(label)}", unit))
    ax.set_ylabel(format_axis_label(f"Estimated {format_label(label)}", unit))
    row = evaluate(table, labels, columns=columns).loc[label]
    decimals = count_decimals(row["MAE"], 3)
    metric_lines = [
        f"{name} = {row[name]:.{decimals}f} {format_unit(unit)}" for name in ("ME", "MAE", "SD")
    ]
    text = "\n".join([*metric_lines, f"{row['n']:,} spectra"]).replace("= -", "= −")
    ax.text(0.04, 0.96, text, transform=ax.transAxes, va="top", fontsize="small")
    if ax.get_legend_handles_labels()[0]:
        ax.legend(loc="lower right", fontsize="small")
    return ax


def residuals(
    table: Any,
    labels: Any,
    label: str = "teff",
    ax: Axes | None = None,
    *,
    against: str | None = None,
    columns: Mapping[str, str] | None = None,
) -> Axes:
    """Plot reference minus estimate, with its running median and central 68%.

    Parameters
    ----------
    table, labels, label, ax, columns
        As in `estimates`.
    against : str, optional
        "snr", or the label whose reference value is on the x axis; by default ``label``.

    Examples
    --------
    >>> from astropy.table import QTable
    >>> from matplotlib.figure import Figure
    >>> table, ax = QTable({"feh": [-1.0, 0.1], "snr": [20, 80]}), Figure().subplots()
    >>> residuals(table, {"feh": [-1.1, 0.0]}, "feh", ax, against="snr").get_xlabel()
    'S/N per pixel'
    """
    table, reference = _load_comparison(table, labels, label, columns)
    against = against or label
    source = table if against == "snr" else reference
    if against not in source.colnames:
        raise InputError(
            f"Cannot plot with against={against!r}. Use snr or one of {reference.colnames}."
        )
    x = to_float_array(source[against])
    residual = to_float_array(reference[label]) - to_float_array(table[label])
    ax = ensure_axes(ax, (5.0, 3.4))
    ax.axhline(0, color=GRAY, linewidth=0.8, zorder=0)
    _draw_scatter(ax, x, residual, table)
    valid_rows = np.flatnonzero(np.isfinite(x + residual))
    if (bin_count := min(_MAX_BINS, len(valid_rows) // _MIN_STARS_PER_BIN)) > 1:
        bins = np.array_split(valid_rows[np.argsort(x[valid_rows])], bin_count)
        centers = [np.median(x[rows]) for rows in bins]
        low, median, high = np.array(
            [np.percentile(residual[rows], [16, 50, 84]) for rows in bins]
        ).T
        ax.plot(centers, median, color="black", linewidth=1.2, label="Median")
        ax.fill_between(centers, low, high, color="black", alpha=0.15, lw=0, label="Central 68%")
    if against == "snr":
        ax.set(xscale="log", xlabel="S/N per pixel")
        ax.xaxis.set_major_formatter(LogFormatter())
        ax.xaxis.set_minor_formatter(LogFormatter(minor_thresholds=(2, 0.5)))
    else:
        ax.set_xlabel(
            format_axis_label(f"Reference {format_label(against)}", reference[against].unit)
        )
    ax.set_ylabel(
        format_axis_label(f"{format_label(label)}, reference − estimate", reference[label].unit)
    )
    if ax.get_legend_handles_labels()[0]:
        ax.legend(fontsize="small")
    return ax


def error_distribution(
    table: Any,
    labels: Any,
    label: str = "teff",
    ax: Axes | None = None,
    *,
    columns: Mapping[str, str] | None = None,
) -> Axes:
    """Plot reference minus estimate in units of each star's error, and a unit Gaussian.

    The two agree if the errors are calibrated and those of the reference are negligible. Stars
    beyond 5σ are counted in the outermost bins.

    Parameters
    ----------
    table, labels, label, ax, columns
        As in `estimates`.

    Examples
    --------
    >>> from astropy.table import QTable
    >>> table, ax = QTable({"feh": [-1.0, 0.1], "feh_err": [0.2, 0.05]}), Figure().subplots()
    >>> error_distribution(table, {"feh": [-1.1, 0.0]}, "feh", ax).texts[0].get_text()[:13]
    '50% within 1σ'
    """
    table, reference = _load_comparison(table, labels, label, columns)
    z_scores = _compute_z_scores(table, reference, label)
    if not (valid_mask := np.isfinite(z_scores)).any():
        raise InputError(f"The table has no errors of {label}. It needs a column {label}_err.")
    z_scores, flagged_mask = z_scores[valid_mask], get_flagged_mask(table)[valid_mask]
    ax = ensure_axes(ax, (5.0, 3.4))
    bin_width = 0.25 if len(z_scores) > 1000 else 0.5
    edges = np.arange(-_MAX_Z_SCORE - bin_width, _MAX_Z_SCORE + 1.5 * bin_width, bin_width)
    clipped = np.clip(z_scores, edges[0], edges[-1])
    unflagged_counts, _ = np.histogram(clipped[~flagged_mask], edges)
    bar_style: dict[str, Any] = {"width": bin_width, "align": "edge", "alpha": 0.7}
    ax.bar(edges[:-1], unflagged_counts, color=BLUE, label="Unflagged", **bar_style)
    if flagged_mask.any():
        flagged_counts, _ = np.histogram(clipped[flagged_mask], edges)
        ax.bar(
            edges[:-1],
            flagged_counts,
            bottom=unflagged_counts,
            color=RED,
            label="Flagged",
            **bar_style,
        )
    x = np.linspace(edges[0], edges[-1], 201)
    gaussian_counts = len(z_scores) * bin_width * np.exp(-0.5 * x**2) / np.sqrt(2 * np.pi)
    ax.plot(x, gaussian_counts, color="black", linewidth=1, label="Unit Gaussian")
    coverage, outlier_fraction = np.mean(abs(z_scores) <= 1), np.mean(abs(z_scores) > 3)
    text = f"{coverage:.0%} within 1σ\n{outlier_fraction:.1%} beyond 3σ"
    ax.text(0.03, 0.96, text, transform=ax.transAxes, va="top", fontsize="small")
    ax.set_xticks(
        [edges[0] + bin_width / 2, -3, -1, 0, 1, 3, edges[-1] - bin_width / 2],
        [f"< −{_MAX_Z_SCORE}", "−3", "−1", "0", "1", "3", f"> {_MAX_Z_SCORE}"],
    )
    ax.set(xlabel=f"{format_label(label)}, (reference − estimate) / σ", ylabel="Spectra")
    ax.set_ylim(0, 1.2 * ax.get_ylim()[1])
    ax.legend(loc="upper right", frameon=False, fontsize="small", handlelength=1)
    return ax


def evaluation(
    table: Any,
    labels: Any,
    figure: Figure | None = None,
    *,
    columns: Mapping[str, str] | None = None,
) -> Figure:
    """Draw the complete figure of ``stellarlsu evaluate --plot``, with a column for each label.

    The rows are `estimates`, `residuals` and `error_distribution`. With Teff and log g, `kiel`
    diagrams of the estimates and of the reference form an additional column.

    Parameters
    ----------
    table, labels, columns
        As in `estimates`.
    figure : `~matplotlib.figure.Figure`, optional
        An empty figure to fill and resize.

    Examples
    --------
    >>> from astropy.table import QTable
    >>> table = QTable({"feh": [-1.0, 0.1], "feh_err": [0.2, 0.05]})
    >>> len(evaluation(table, {"feh": [-1.1, 0.0]}, Figure()).axes)
    3
    """
    table, labels = ensure_table(table), ensure_table(labels)
    reference = align_reference_labels(table, labels, columns=columns)
    names = [name for name in reference.colnames if _has_comparable_rows(table, reference, name)]
    if not names:
        raise InputError(
            f"No star has both an estimate and a reference value of any of {reference.colnames}. "
            "Check the tables."
        )
    names_with_errors = [
        name for name in names if np.isfinite(_compute_z_scores(table, reference, name)).any()
    ]
    has_kiel = {"teff", "logg"} <= set(names)
    heights = [4, 2.8, 2.8][: 3 if names_with_errors else 2]
    widths = [4.0] * len(names) + [6.0] * has_kiel
    figure = prepare_figure(figure, (sum(widths), sum(heights)))
    grid = figure.add_gridspec(
        len(heights), len(widths), width_ratios=widths, height_ratios=heights
    )
    for column, name in enumerate(names):
        panels: list[Any] = [estimates, residuals] + [error_distribution] * (
            name in names_with_errors
        )
        for row, plot_panel in enumerate(panels):
            plot_panel(table, labels, name, figure.add_subplot(grid[row, column]), columns=columns)
    if has_kiel:
        kiel_grid = grid[:, -1].subgridspec(2, 1)
        upper, lower = figure.add_subplot(kiel_grid[0]), figure.add_subplot(kiel_grid[1])
        kiel(table, upper).set_title("Estimates")
        kiel(reference, lower).set_title("Reference")
        _synchronize_kiel_scales(upper, lower)
    return figure


def _synchronize_kiel_scales(first: Axes, second: Axes) -> None:
    """Give two Kiel diagrams the same axis and color limits."""
    x, y = first.get_xlim() + second.get_xlim(), first.get_ylim() + second.get_ylim()
    for ax in (first, second):
        ax.set(xlim=(max(x), min(x)), ylim=(max(y), min(y)))
    if all(ax.collections[0].colorbar for ax in (first, second)):
        second.collections[0].set_clim(*first.collections[0].get_clim())


def _compute_z_scores(table: Any, reference: Any, label: str) -> Array:
    """Return (reference − estimate) / error, or NaN where the error is not positive."""
    error = get_label_errors(table, label)
    residual = to_float_array(reference[label]) - to_float_array(table[label])
    return residual / np.where(error > 0, error, np.nan)


def _has_comparable_rows(table: Any, reference: Any, label: str) -> bool:
    return bool(np.isfinite(to_float_array(reference[label]) + to_float_array(table[label])).any())


def _load_comparison(
    table: Any, labels: Any, label: str, columns: Mapping[str, str] | None
) -> tuple[Any, Any]:
    table = ensure_table(table)
    reference = align_reference_labels(table, labels, columns=columns)
    if label not in reference.colnames:
        raise InputError(f"label={label!r} is not in both tables. Use one of {reference.colnames}.")
    if not _has_comparable_rows(table, reference, label):
        raise InputError(
            f"No star has both an estimate and a reference value of {label}. Check the tables."
        )
    return table, reference


def _draw_scatter(ax: Axes, x: Array, y: Array, table: Any) -> None:
    """Draw one point per row of ``table``, with crosses for the flagged rows."""
    valid_mask, has_flag = np.isfinite(x + y), get_flagged_mask(table)
    unflagged_mask, flagged_mask = valid_mask & ~has_flag, valid_mask & has_flag
    style = compute_scatter_style(len(x))
    ax.scatter(x[unflagged_mask], y[unflagged_mask], color=BLUE, linewidths=0, **style)
    if flagged_mask.any():
        style |= {"s": 1.5 * style["s"], "marker": "x", "linewidths": 0.8, "label": "Flagged"}
        ax.scatter(x[flagged_mask], y[flagged_mask], color=RED, **style)
