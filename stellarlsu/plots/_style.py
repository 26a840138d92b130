"""Colors, figure creation and text formatting that all the figures share."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
lazy import matplotlib.pyplot as pyplot

from stellarlsu.numerics import Array

# From Okabe and Ito's colorblind-safe palette.
BLUE, RED, GREEN, GRAY = "#0072B2", "#D55E00", "#009E73", "0.45"
WIDE_FIGURE_SIZE = (8.0, 3.4)
# More points make a vector file slow to render.
_MAX_VECTOR_POINTS = 5000
_LABEL_SYMBOLS = {"teff": r"$T_\mathrm{eff}$", "logg": r"$\log g$", "feh": "[Fe/H]"}


def ensure_axes(ax: Axes | None, size: tuple[float, float] = (5.0, 4.0)) -> Axes:
    """Return ``ax``, or for None the axes of a new figure of ``size`` inches."""
    return pyplot.subplots(figsize=size, layout="constrained")[1] if ax is None else ax


def prepare_figure(figure: Figure | None, size: tuple[float, float]) -> Figure:
    """Resize ``figure``, or a new one, to ``size`` inches, and give it a layout engine.

    A subfigure is returned unchanged, since its parent determines its size.
    """
    if isinstance(figure, SubFigure):
        return figure
    if figure is None:
        figure = pyplot.figure()
    figure.set_size_inches(size)
    if figure.get_layout_engine() is None:
        figure.set_layout_engine("constrained")
    return figure


def compute_scatter_style(point_count: int) -> dict[str, Any]:
    """Return keywords of ``scatter`` whose size and opacity decrease with ``point_count``."""
    density_factor = max(1, point_count / 500) ** 0.5
    return {
        "s": 9 / density_factor,
        "alpha": 0.6 / density_factor**0.5,
        "rasterized": point_count > _MAX_VECTOR_POINTS,
    }


def get_flagged_mask(table: Any) -> Array:
    """Return the mask of the rows of a result table that have any flag."""
    if "flags" not in table.colnames:
        return np.zeros(len(table), bool)
    return np.asarray(table["flags"]) != 0


def format_number(value: float, decimals: int, sign: str = "") -> str:
    """Format ``value`` with a Unicode minus sign. ``sign`` is the sign option of a format spec."""
    return f"{value:{sign}z.{decimals}f}".replace("-", "−")


def escape_mathtext(text: object) -> str:
    """Escape dollar signs, so that Matplotlib does not parse user-supplied text as mathtext."""
    return str(text).replace("$", r"\$")


def format_label(label: str) -> str:
    """Return the conventional symbol of ``label``, or its escaped name."""
    return _LABEL_SYMBOLS.get(label) or escape_mathtext(label)


def format_unit(unit: Any) -> str:
    """Format ``unit``, abbreviating a function unit such as dex(cm / s2) to dex."""
    text = str(unit or "")
    return "dex" if text.startswith("dex") else text


def format_axis_label(name: str, unit: Any) -> str:
    """Return "name (unit)", or only the name if there is no unit."""
    return f"{name} ({text})" if (text := format_unit(unit)) else name


def count_decimals(magnitude: float, significant_digits: int) -> int:
    """Return the number of decimals that shows ``significant_digits`` of ``magnitude``."""
    exponent = int(np.floor(np.log10(magnitude if 0 < magnitude < np.inf else 1)))
    return max(0, significant_digits - 1 - exponent)
