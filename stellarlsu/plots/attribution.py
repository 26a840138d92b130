"""Figures that attribute a star's estimates to features and spectral lines."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Unpack

import numpy as np
from astropy.table import QTable
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from stellarlsu.core.lines import OTHER_LINES
from stellarlsu.errors import InputError
from stellarlsu.io.options import ReadKeywords, ReadOptions
from stellarlsu.io.star_selection import select_star
from stellarlsu.model import Model, Predictor
from stellarlsu.plots._line_annotations import (
    annotate_lines,
    draw_annotations,
    select_annotated_lines,
    set_wavelength_axis,
)
from stellarlsu.plots._style import (
    BLUE,
    GRAY,
    RED,
    WIDE_FIGURE_SIZE,
    count_decimals,
    ensure_axes,
    escape_mathtext,
    format_axis_label,
    format_label,
    format_number,
    format_unit,
    prepare_figure,
)
from stellarlsu.plots.selection import importance, subband_map

# The fraction of the axis width added on the right for the two bars that have no wavelength.
_MARGIN_FRACTION = 0.07


def contributions(table: QTable, ax: Axes | None = None) -> Axes:
    """Plot the contributions to a star's estimate minus its baseline: red if positive, else blue.

    A table by line gives a labeled bar for each of the largest lines, one for the other lines and
    one for the rest. A table by feature gives a running total, with a step for each feature.

    Parameters
    ----------
    table : `~astropy.table.QTable`
        The result of `Model.explain <stellarlsu.Model.explain>`.
    ax : `~matplotlib.axes.Axes`, optional
        The axes to draw on; by default those of a new figure.

    Examples
    --------
    >>> from stellarlsu.simulate import simulate_spectra
    >>> model = Model.paper().fit(*simulate_spectra(200), names=["feh"])
    >>> table = model.explain(simulate_spectra(1, seed=1)[0], "feh", by="line")
    >>> contributions(table, Figure().subplots()).get_ylabel()
    'Contribution to [Fe/H] (dex)'
    """
    ax, by_line = ensure_axes(ax, (WIDE_FIGURE_SIZE[0], 4.0)), "line" in table.colnames
    if ax.get_autoscalex_on() and np.isfinite(table["wavelength"]).any():
        set_wavelength_axis(ax, table["wavelength_min"].value, table["wavelength_max"].value)
    unit, label = table["contribution"].unit, format_label(table.meta["label"])
    baseline_value, estimate_value, error = _get_estimate_summary(table)
    decimals = count_decimals(error, 2)
    baseline = f"Baseline {format_number(baseline_value, decimals)} {format_unit(unit)}"
    interval = f"{format_number(estimate_value, decimals)} ± {format_number(error, decimals)}"
    estimate = f"Estimate {interval} {format_unit(unit)}"
    if by_line:
        _draw_line_bars(ax, table, decimals)
        ax.set_ylabel(format_axis_label(f"Contribution to {label}", unit))
    else:
        _draw_running_total(ax, table, baseline, estimate)
        ax.set_ylabel(format_axis_label(f"Running total of {label}", unit))
    color_handles = [
        Line2D([], [], color=color, linewidth=4, label=f"{verb} {label}")
        for color, verb in ((RED, "Raises"), (BLUE, "Lowers"))
    ]
    ax.legend(
        handles=[*ax.get_legend_handles_labels()[0], *color_handles],
        title=f"{baseline}\n{estimate}" if by_line else None,
        loc="best",
        bbox_to_anchor=(0, 0, 1 - _MARGIN_FRACTION, 1),
        alignment="left",
        framealpha=0.8,
        edgecolor="none",
        fontsize="small",
        title_fontsize="small",
    )
    return ax


def explanation(
    model: Model,
    spectrum: Any = None,
    labels: Sequence[str] | None = None,
    figure: Figure | None = None,
    *,
    by: str = "line",
    star: int | str | None = None,
    **keywords: Unpack[ReadKeywords],
) -> Figure:
    """Draw the complete figure of ``stellarlsu explain``, with a row for each label.

    Parameters
    ----------
    model : `~stellarlsu.Model`
        A trained model.
    spectrum : spectra or path-like, optional
        With one, the rows show it and its `contributions`; without, `importance` and `subband_map`.
    labels : sequence of str, optional
        By default all the model's.
    figure : `~matplotlib.figure.Figure`, optional
        An empty figure to fill and resize.
    by : {"line", "feature"}, optional
        How to group a spectrum's contributions.
    star, **keywords
        As in `Model.explain <stellarlsu.Model.explain>`.

    Examples
    --------
    >>> len(explanation(Model.read("lamost"), labels=["teff"], figure=Figure()).axes)
    3
    """
    labels = [labels] if isinstance(labels, str) else list(labels or model.labels)
    if spectrum is None:
        return _plot_model_importance(model, labels, figure)
    options = Predictor(model, ReadOptions.from_keywords(**keywords)).options
    star_batch = select_star(options, spectrum, star)
    exclude = keywords.get("exclude")
    tables = [model.explain(star_batch, label, by=by, exclude=exclude) for label in labels]
    figure = prepare_figure(figure, (11, 2.4 + 3.3 * len(labels)))
    spectrum_ax, *label_axes = figure.subplots(1 + len(labels), 1)
    preprocessed, meta = model.rebuild(star_batch, labels[0], exclude=exclude), tables[0].meta
    grid = preprocessed["wavelength"].value
    spectrum_ax.plot(grid, preprocessed["flux"], color="black", linewidth=0.5, label="Observed")
    with suppress(InputError):  # Not every transform can be inverted.
        mean_flux = model.rebuild(None, labels[0])["flux"]
        spectrum_ax.plot(
            grid, mean_flux, color="0.7", linewidth=0.8, zorder=1, label="Mean training spectrum"
        )
    spectrum_ax.legend(loc="lower right", frameon=False, fontsize="small", ncols=2)
    flags = f" (flagged: {', '.join(meta['flags'])})" if meta["flags"] else ""
    spectrum_ax.set(
        ylabel="Preprocessed flux", title=f"Spectrum {escape_mathtext(meta['id'])}{flags}"
    )
    for ax, table in zip(label_axes, tables, strict=True):
        set_wavelength_axis(ax, grid, grid)
        contributions(table, ax)
    spectrum_ax.set_xticks(label_axes[0].get_xticks())
    spectrum_ax.set_xlim(label_axes[0].get_xlim())
    for ax in label_axes[:-1]:
        ax.set_xlabel("")
    return figure


def _plot_model_importance(model: Model, labels: list[str], figure: Figure | None) -> Figure:
    has_subbands = ["subband" in model.features(label).colnames for label in labels]
    figure = prepare_figure(figure, (14 if any(has_subbands) else 9, 3.4 * len(labels)))
    rows = figure.subplots(len(labels), 1 + any(has_subbands), squeeze=False)
    for row, label, label_has_subbands in zip(rows, labels, has_subbands, strict=True):
        importance(model, label, row[0])
        if label_has_subbands:
            subband_map(model, label, row[1])
        elif any(has_subbands):
            row[1].set_visible(False)
    return figure


def _get_estimate_summary(table: QTable) -> list[float]:
    """Return the baseline, the estimate and its error, in the label's unit."""
    return [table.meta[key].value for key in ("baseline", "estimate", "error")]


def _draw_line_bars(ax: Axes, table: QTable, decimals: int) -> None:
    """Draw annotated bars whose heights sum to the total contribution."""
    names, values = table["line"].tolist(), table["contribution"].value
    annotated = select_annotated_lines(ax, names, abs(values))
    remainder = values[table["line"] == OTHER_LINES].sum()
    left, right = ax.get_xlim()
    margin = _MARGIN_FRACTION * (right - left)
    ax.set_xticks([tick for tick in ax.get_xticks() if left <= tick <= right])
    ax.axvspan(right, right + margin, color="0.95", linewidth=0, zorder=-1)
    ax.set_xlim(left, right + margin)
    centers = np.array(
        [*table["wavelength"].value[annotated], *(right + margin * np.array([0.3, 0.7]))]
    )
    heights = np.array(
        [*values[annotated], values.sum() - values[annotated].sum() - remainder, remainder]
    )
    # A fixed width in points keeps the bars of narrow lines visible.
    ax.vlines(centers, 0, heights, colors=np.where(heights > 0, RED, BLUE).tolist(), linewidth=3.5)
    ax.axhline(0, color="black", linewidth=0.6)
    unit = " K" if table["contribution"].unit == "K" else ""
    bar_names = [*(names[index] for index in annotated), "other lines", OTHER_LINES]
    texts = [
        f"{name}  {format_number(height, decimals, '+')}{unit}"
        for name, height in zip(bar_names, heights, strict=True)
    ]
    draw_annotations(ax, texts, centers)


def _draw_running_total(ax: Axes, table: QTable, baseline: str, estimate: str) -> None:
    baseline_value, estimate_value, error = _get_estimate_summary(table)
    # Coefficients of different sub-bands at the same wavelength form one step.
    centers, center_indices = np.unique(table["wavelength"].value, return_inverse=True)
    step = np.bincount(center_indices, table["contribution"].value)
    total = baseline_value + np.concatenate([[0], np.cumsum(step)])
    left, right = ax.get_xlim()
    ax.step([left, *centers, right], [*total, total[-1]], "k", where="post", lw=0.6, zorder=1)
    ax.vlines(centers, total[:-1], total[1:], colors=np.where(step > 0, RED, BLUE).tolist(), lw=1.4)
    ax.axhline(baseline_value, color=GRAY, linewidth=0.8, linestyle="--", label=baseline)
    marker_position = right - 0.012 * (right - left)
    ax.errorbar(
        marker_position,
        estimate_value,
        error,
        fmt="ko",
        markersize=4,
        elinewidth=1,
        capsize=2,
        label=estimate,
    )
    annotate_lines(ax, table, table["contribution"].value)
