"""The figure of a spectrum as its reader returns it, before any preprocessing."""

import numpy as np
from matplotlib.figure import Figure

from stellarlsu.core.batch import Batch
from stellarlsu.plots._style import (
    BLUE,
    GRAY,
    GREEN,
    RED,
    WIDE_FIGURE_SIZE,
    escape_mathtext,
    format_axis_label,
)


def plot_raw_spectrum(batch: Batch, figure: Figure) -> Figure:
    """Plot the flux and uncertainty of the first star's segments, and mark the masked pixels."""
    figure.set_size_inches(WIDE_FIGURE_SIZE)
    ax, star_starts = figure.subplots(), batch.star_starts()
    star_count = len(star_starts)
    star = batch[: star_starts[1]] if star_count > 1 else batch
    wavelengths = np.broadcast_to(star.wavelength, star.flux.shape)
    for row, pixel_count in enumerate(star.pixel_counts):
        wavelength, mask = wavelengths[row, :pixel_count], star.mask[row, :pixel_count]
        flux = np.where(mask, np.nan, star.flux[row, :pixel_count])
        ax.plot(wavelength, flux, color=(BLUE, GREEN)[row % 2], lw=0.5, label="flux")
        if star.sigma is not None:
            sigma = np.where(mask, np.nan, star.sigma[row, :pixel_count])
            ax.plot(wavelength, sigma, color=GRAY, lw=0.5, label="error")
        if mask.any():
            markers = wavelength[mask], np.full(mask.sum(), 0.02)
            ax.plot(*markers, "|", color=RED, transform=ax.get_xaxis_transform(), label="masked")
    handles = {str(line.get_label()): line for line in reversed(ax.lines)}
    ax.legend(handles.values(), handles, loc="upper right")
    title_suffix = f", the first of {star_count:,} stars" if star_count > 1 else ""
    star_ids = star.metadata.ids or [0]
    ax.set(
        title=escape_mathtext(star_ids[0]) + title_suffix,
        xlabel=f"Wavelength in {batch.medium} (Å)" if batch.medium else "Wavelength (Å)",
        ylabel=format_axis_label("Flux", escape_mathtext(batch.flux_unit)),
    )
    return figure
