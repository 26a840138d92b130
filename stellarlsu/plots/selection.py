"""Figures of a trained model's features."""

from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.colors import ListedColormap, LogNorm
from matplotlib.ticker import MaxNLocator

from stellarlsu.analysis.selection import rebuild_features, subband_usage
from stellarlsu.model import LabelSpec, Model
from stellarlsu.plots._line_annotations import annotate_lines, set_wavelength_axis
from stellarlsu.plots._style import (
    BLUE,
    GRAY,
    RED,
    WIDE_FIGURE_SIZE,
    ensure_axes,
    format_axis_label,
    format_label,
)

# More markers would hide the stems.
_MAX_MARKERS = 200
# Darker is more important. The lightest colors are omitted, since they are invisible on white.
_IMPORTANCE_COLORMAP = ListedColormap(colormaps["Blues"](np.linspace(0.13, 1, 256)))


def importance(model: Model, label: str = "teff", ax: Axes | None = None) -> Axes:
    """Plot each feature's importance at its wavelength, and annotate the most important lines.

    Parameters
    ----------
    model : `~stellarlsu.Model`
        A trained model. If its regressor has no coefficients, all features have equal height.
    label : str, optional
        The label whose features are used.
    ax : `~matplotlib.axes.Axes`, optional
        The axes to draw on; by default those of a new figure.

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> importance(Model.read("lamost"), "feh", Figure().subplots()).get_ylabel()
    'Importance for [Fe/H] (dex)'
    """
    features, ax = model.features(label), ensure_axes(ax, WIDE_FIGURE_SIZE)
    centers = features["wavelength"].value
    height, title = _get_importance(model, label, features)
    ax.vlines(centers, 0, height, color=BLUE, linewidth=0.8)
    ax.plot(centers[:_MAX_MARKERS], height[:_MAX_MARKERS], ".", color=BLUE, markersize=4)
    ax.set(ylabel=title, ylim=(0, None))
    _set_model_wavelength_axis(ax, model)
    annotate_lines(ax, features, height)
    return ax


def rebuilt_features(
    model: Model,
    label: str = "teff",
    ax: Axes | None = None,
    *,
    spectrum: Any = None,
    n_features: int | None = 100,
    **keywords: Any,
) -> Axes:
    """Plot a spectrum, and its reconstruction from a label's most important features.

    Parameters
    ----------
    model, label, ax
        As in `importance`.
    spectrum, n_features, **keywords
        As in `~stellarlsu.analysis.rebuild_features`.

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> ax = rebuilt_features(Model.read("lamost"), "feh", Figure().subplots(), n_features=20)
    >>> ax.get_legend_handles_labels()[1]
    ['Mean training spectrum + ...', 'Rebuilt from 20 features of [Fe/H]']
    """
    table = rebuild_features(model, label, spectrum, n_features=n_features, **keywords)
    wavelength, feature_count = table["wavelength"].value, table.meta["n_features"]
    ax = ensure_axes(ax, WIDE_FIGURE_SIZE)
    spectrum_name = "Mean training spectrum" if spectrum is None else "Spectrum"
    offset = float(f"{1.05 * max(0, table['rebuilt'].max() - table['flux'].min()):.2g}")
    ax.plot(
        wavelength,
        table["flux"] + offset,
        color=GRAY,
        lw=0.6,
        label=f"{spectrum_name} + {offset:g}",
    )
    rebuilt_name = f"Rebuilt from {feature_count} features of {format_label(label)}"
    ax.plot(wavelength, table["rebuilt"], color=BLUE, linewidth=0.7, label=rebuilt_name)
    low, high = ax.get_ylim()
    ax.set(ylabel="Preprocessed flux", ylim=(low, high + 0.25 * (high - low)))
    ax.legend(loc="upper right", frameon=False, fontsize="small")
    _set_model_wavelength_axis(ax, model)
    features = model.features(label)[:feature_count]
    annotate_lines(ax, features, _get_importance(model, label, features)[0])
    return ax


def subband_map(model: Model, label: str = "teff", ax: Axes | None = None) -> Axes:
    """Plot the features by wavelength span and sub-band, colored by importance.

    Parameters
    ----------
    model, label, ax
        As in `importance`.

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> subband_map(Model.read("lamost"), "feh", Figure().subplots()).get_ylabel()
    'Sub-band'
    """
    subband_count, features = len(subband_usage(model, label)), model.features(label)[::-1]
    weight, title = _get_importance(model, label, features)
    ax = ensure_axes(ax, WIDE_FIGURE_SIZE)
    x = np.column_stack([features[f"wavelength_{end}"].value for end in ("min", "max")])
    y = np.asarray(features["subband"])[:, None] + [-0.5, -0.5, 0.5, 0.5]
    boxes = PolyCollection(list(np.dstack([x[:, [0, 1, 1, 0]], y])), linewidths=0.3)
    min_weight = max(0.99 * weight.min(), weight.max() / 100)
    color_norm = LogNorm(min_weight, weight.max())
    boxes.set(
        array=np.maximum(weight, min_weight),
        cmap=_IMPORTANCE_COLORMAP,
        norm=color_norm,
        edgecolor="face",
    )
    ax.add_collection(boxes)
    extend = "min" if weight.min() < min_weight else "neither"
    ax.figure.colorbar(boxes, ax=ax, label=title, pad=0.01, extend=extend)
    ax.set(ylabel="Sub-band", ylim=(-0.5 - 0.02 * subband_count, subband_count - 0.5))
    ax.yaxis.set_major_locator(MaxNLocator(integer=True))
    _set_model_wavelength_axis(ax, model)
    annotate_lines(ax, features, weight)
    return ax


def subband_shares(model: Model, label: str = "teff", ax: Axes | None = None) -> Axes:
    """Plot the fraction of each sub-band that is used, and its fraction of the importance.

    Parameters
    ----------
    model, label, ax
        As in `importance`.

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> subband_shares(Model.read("lamost"), "feh", Figure().subplots()).get_ylabel()
    'Fraction (%)'
    """
    table, ax = subband_usage(model, label), ensure_axes(ax, (5.0, 3.4))
    subband, used_percent = table["subband"], 100 * table["share_used"]
    ax.bar(subband, used_percent, color=BLUE, alpha=0.6, label="Coefficients used")
    title = f"Squared importance for {format_label(label)}"
    ax.plot(
        subband[used_percent > 0],
        100 * table["share_of_importance"][used_percent > 0],
        ".",
        c=RED,
        label=title,
    )
    ax.set(xlabel="Sub-band", ylabel="Fraction (%)", ylim=(0, 1.25 * ax.get_ylim()[1]))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.legend(loc="upper right", fontsize="small")
    return ax


def _get_importance(model: Model, label: str, features: Any) -> tuple[Any, str]:
    """Return the importance of each row of ``features``, and the axis label that describes it."""
    values = np.asarray(features["importance"], float)
    if np.isnan(values).any():
        return np.ones(len(values)), f"Selected for {format_label(label)}"
    if LabelSpec.from_name(label).logarithmic:
        return values, f"Importance for log {format_label(label)} (dex)"
    return values, format_axis_label(f"Importance for {format_label(label)}", model.units[label])


def _set_model_wavelength_axis(ax: Axes, model: Model) -> None:
    set_wavelength_axis(ax, model.wavelength.value, model.wavelength.value)
