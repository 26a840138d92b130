"""Figures of an observed spectrum and its best-fit model."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any, NamedTuple, Unpack

import astropy.units as u
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from stellarlsu.core.conventions import convert_to_unit
from stellarlsu.core.flags import Flag
from stellarlsu.errors import InputError
from stellarlsu.io.options import ReadKeywords, ReadOptions
from stellarlsu.io.star_selection import select_star
from stellarlsu.model import Model, Predictor
from stellarlsu.numerics import Array
from stellarlsu.plots._style import (
    BLUE,
    GRAY,
    RED,
    count_decimals,
    escape_mathtext,
    format_label,
    format_number,
    format_unit,
    prepare_figure,
)

# The approximate printed width of a row, in dots. More pixels are binned.
_POINTS_PER_ROW = 1500
# Four rows fill a page. At a resolution of a few Å, a narrower row shows no additional detail.
_MAX_ROWS, _MIN_ROW_WIDTH_ANGSTROM = 4, 400
# A wavelength step above this multiple of the median step is a gap, at which curves are split.
_GAP_STEP_RATIO = 10
_OBSERVED_COLOR, _MASKED_COLOR = "0.7", "#F6CDB0"


class _Segment(NamedTuple):
    """One order, arm or exposure, in ascending wavelength (Å). Every array is (n_pixels,).

    ``mask`` is True where a pixel is excluded from the fit; after binning, it is their fraction.
    """

    wavelength: Array
    observed: Array
    model: Array
    mask: Array

    def select_pixels(self, pixels: Array) -> _Segment:
        return _Segment._make(values[pixels] for values in self)


def fit(
    model: Model,
    spectrum: Any,
    figure: Figure | None = None,
    *,
    wavelength_range: Any = None,
    star: int | str | None = None,
    **keywords: Unpack[ReadKeywords],
) -> Figure:
    """Fit one star, and plot its spectrum, the model and the residual, as `fitted_spectrum` does.

    Parameters
    ----------
    model : `~stellarlsu.Model`
        A trained model.
    spectrum : spectra or path-like
        One star, which may be in orders or arms.
    figure, wavelength_range
        As in `fitted_spectrum`.
    star, **keywords
        As in `Model.best_fit <stellarlsu.Model.best_fit>`.

    Examples
    --------
    >>> model = Model.read("lamost")
    >>> spectrum = model.synthesize(teff=5800, logg=4.4, feh=0)
    >>> len(fit(model, spectrum, Figure(), wavelength_range=[5100, 5250] * u.AA).axes)
    2
    """
    options = Predictor(model, ReadOptions.from_keywords(**keywords)).options
    star_batch = select_star(options, spectrum, star)
    best_fit = model.best_fit(star_batch, exclude=keywords.get("exclude"), progress=False)
    return fitted_spectrum(best_fit, figure, wavelength_range=wavelength_range)


def fitted_spectrum(
    best_fit: Any, figure: Figure | None = None, *, wavelength_range: Any = None
) -> Figure:
    """Plot the observed spectrum, the model and the residual, and mark the masked pixels.

    A long spectrum is split into up to four rows, and its pixels are binned. The height of the
    shading behind the residual is the fraction of each bin that was excluded from the fit.

    Parameters
    ----------
    best_fit : `~specutils.Spectrum` or `~specutils.SpectrumList`
        The model, with the excluded pixels as its mask. Its ``meta`` holds the ``observed`` flux
        and, for the title, the star's row of results.
    figure : `~matplotlib.figure.Figure`, optional
        An empty figure to fill and resize.
    wavelength_range : `~astropy.units.Quantity`, optional
        The lower and upper observed wavelength to show; by default the fitted range.

    Examples
    --------
    >>> from specutils import Spectrum
    >>> wavelength = np.linspace(6500, 6630, 200)
    >>> flux = 1 - 0.5 * np.exp(-(((wavelength - 6563) / 4) ** 2))
    >>> model = Spectrum(flux * u.adu, wavelength * u.AA, meta={"observed": flux + 0.01})
    >>> [ax.get_ylabel() for ax in fitted_spectrum(model, Figure()).axes]
    ['Flux', 'Residual (%)']
    """
    spectra = [best_fit] if hasattr(best_fit, "flux") else list(best_fit)
    if not spectra or any("observed" not in spectrum.meta for spectrum in spectra):
        raise InputError("best_fit lacks meta['observed']. Pass the result of Model.best_fit.")
    # A segment index of 0 starts a new star.
    has_second_star = any(not spectrum.meta.get("piece", 1) for spectrum in spectra[1:])
    if has_second_star or any(spectrum.flux.ndim > 1 for spectrum in spectra):
        raise InputError("best_fit contains several stars. Select one with Model.best_fit(star=).")
    units = {spectrum.flux.unit for spectrum in spectra}
    segments = [_to_segment(spectrum, normalize=len(units) > 1) for spectrum in spectra]
    # A subfigure cannot be resized, so the maximum number of rows fills it.
    rows = _compute_row_limits(segments, wavelength_range, isinstance(figure, SubFigure))
    figure = prepare_figure(figure, (11, 1.3 + 2.7 * len(rows)))
    panels = figure.subplots(2 * len(rows), 1, height_ratios=[2.5, 1] * len(rows)).reshape(-1, 2)
    for (flux_ax, residual_ax), (low, high) in zip(panels, rows, strict=True):
        flux_ax.sharex(residual_ax)
        flux_ax.tick_params(labelbottom=False)
        _draw_row(flux_ax, residual_ax, segments, low, high)
    residual_ax.set_xlabel("Observed wavelength (Å)")
    figure.align_ylabels()
    _add_title(figure, spectra[0].meta)
    _add_legend(figure, units)
    return figure


def _to_segment(spectrum: Any, normalize: bool) -> _Segment:
    """Extract the arrays of a best fit. ``normalize`` divides by the median model flux."""
    model = np.asarray(spectrum.flux.value, float)
    observed = u.Quantity(spectrum.meta["observed"], spectrum.flux.unit, float).value
    mask = ~np.isfinite(model + observed)
    if spectrum.mask is not None:
        mask |= np.asarray(spectrum.mask, bool)
    if normalize and not mask.all():
        median_flux = np.median(model[~mask])
        model, observed = model / median_flux, observed / median_flux
    wavelength = u.Quantity(spectrum.spectral_axis).to_value(u.AA, u.spectral())
    return _Segment(wavelength, observed, model, mask).select_pixels(np.argsort(wavelength))


def _select_wavelengths(segments: list[_Segment], wavelength_range: Any) -> Array:
    """Return the sorted wavelengths within ``wavelength_range``, or for None the unmasked ones."""
    if wavelength_range is None:
        wavelengths = np.concatenate([segment.wavelength[~segment.mask] for segment in segments])
    else:
        limits = np.sort(convert_to_unit(wavelength_range, "AA", "wavelength_range").ravel())
        if len(limits) != 2:
            raise InputError(
                f"wavelength_range must have 2 values, such as [6500, 6630] * u.AA, "
                f"not {len(limits)}."
            )
        wavelengths = np.concatenate([segment.wavelength for segment in segments])
        wavelengths = wavelengths[(limits[0] <= wavelengths) & (wavelengths <= limits[1])]
    if len(wavelengths) < 2:
        raise InputError(
            f"There are no fitted pixels to plot with wavelength_range={wavelength_range}. "
            "Check the range and the star's flags."
        )
    return np.sort(wavelengths)


def _compute_row_limits(
    segments: list[_Segment], wavelength_range: Any, use_max_rows: bool
) -> list[tuple[float, float]]:
    """Return the wavelength limits of each row, in Å, omitting wide gaps between arms."""
    wavelengths = _select_wavelengths(segments, wavelength_range)
    steps = np.diff(wavelengths)
    largest_steps = np.sort(np.argsort(steps)[1 - _MAX_ROWS :])
    min_gap = max(np.ptp(wavelengths) / _MAX_ROWS, _GAP_STEP_RATIO * np.median(steps))
    gaps = largest_steps[steps[largest_steps] > min_gap]
    arms = [arm for arm in np.split(wavelengths, gaps + 1) if len(arm) > 1]
    widths, row_counts = np.array([np.ptp(arm) for arm in arms]), np.ones(len(arms), int)
    useful_rows = min(len(wavelengths) / _POINTS_PER_ROW, widths.sum() / _MIN_ROW_WIDTH_ANGSTROM)
    while row_counts.sum() < (_MAX_ROWS if use_max_rows else min(useful_rows, _MAX_ROWS)):
        row_counts[np.argmax(widths / row_counts)] += 1
    return [
        limits
        for arm, row_count in zip(arms, row_counts, strict=True)
        for limits in pairwise(np.linspace(arm[0], arm[-1], row_count + 1).tolist())
    ]


def _draw_row(
    flux_ax: Axes, residual_ax: Axes, segments: list[_Segment], low: float, high: float
) -> None:
    """Draw the pixels from ``low`` to ``high`` Å."""
    fluxes, residuals, masked_points = [], [], []
    shading: dict[str, Any] = {"color": _MASKED_COLOR, "lw": 0, "step": "mid", "zorder": 0}
    for segment in segments:
        visible = segment.select_pixels((low <= segment.wavelength) & (segment.wavelength <= high))
        if len(visible.wavelength) < 2:
            continue
        for contiguous in _split_at_gaps(visible):
            fitted, masked = _bin_pixels(contiguous, (high - low) / _POINTS_PER_ROW)
            positive_model = np.where(fitted.model > 0, fitted.model, np.nan)
            residual = 100 * (fitted.observed / positive_model - 1)
            model = np.where(np.isnan(fitted.model), masked.model, fitted.model)
            flux_ax.plot(fitted.wavelength, fitted.observed, color=_OBSERVED_COLOR, linewidth=1.5)
            flux_ax.plot(fitted.wavelength, model, color=BLUE, linewidth=0.6, zorder=2.1)
            residual_ax.plot(fitted.wavelength, residual, color="black", linewidth=0.5)
            transform = residual_ax.get_xaxis_transform()
            residual_ax.fill_between(fitted.wavelength, fitted.mask, transform=transform, **shading)
            fluxes += [fitted.observed, fitted.model]
            residuals.append(residual)
            masked_points.append(masked.select_pixels(masked.mask > 0.5))
    # Only the fitted pixels set the limits, so that a cosmic ray does not compress the spectrum.
    if len(flux := _concatenate_finite(fluxes)) and np.ptp(flux):
        bottom, top = np.percentile(flux, [0.05, 99.8])
        flux_ax.set_ylim(bottom - 0.1 * (top - bottom), top + 0.15 * (top - bottom))
    residual = _concatenate_finite(residuals)
    if len(residual) and (limit := 1.8 * np.percentile(abs(residual), 98)):
        residual_ax.set_ylim(-limit, limit)
    flux_ax.set_ylim(flux_ax.get_ylim())
    marker_style: dict[str, Any] = {"ms": 4, "clip_on": False, "in_layout": False, "zorder": 3}
    for points in masked_points:
        clipped = np.clip(points.observed, *flux_ax.get_ylim())
        flux_ax.plot(points.wavelength, clipped, ".", color=RED, **marker_style)
    residual_ax.axhline(0, color=GRAY, linewidth=0.6, zorder=1)
    flux_ax.set(xlim=(low, high), ylabel="Flux")
    residual_ax.set_ylabel("Residual (%)", fontsize="small")


def _split_at_gaps(segment: _Segment) -> list[_Segment]:
    steps = np.diff(segment.wavelength)
    gaps = np.flatnonzero(steps > _GAP_STEP_RATIO * np.median(steps)) + 1
    return [segment.select_pixels(pixels) for pixels in np.split(np.arange(len(steps) + 1), gaps)]


def _bin_pixels(segment: _Segment, width: float) -> tuple[_Segment, _Segment]:
    """Return the means of the fitted and of the masked pixels, in bins about ``width`` Å wide."""
    step = np.ptp(segment.wavelength) / len(segment.wavelength)
    bin_indices = np.arange(len(segment.wavelength)) // max(1, round(width / (step or width)))

    def compute_means(values: Array, include_mask: Array | bool = True) -> Array:
        valid_mask = include_mask & np.isfinite(values)
        counts = np.bincount(bin_indices, valid_mask)
        sums = np.bincount(bin_indices, np.where(valid_mask, values, 0))
        return sums / np.where(counts, counts, np.nan)

    wavelength, masked_fraction = compute_means(segment.wavelength), compute_means(segment.mask)

    def average_pixels(include_mask: Array) -> _Segment:
        observed = compute_means(segment.observed, include_mask)
        model = compute_means(segment.model, include_mask)
        return _Segment(wavelength, observed, model, masked_fraction)

    return average_pixels(~segment.mask), average_pixels(segment.mask)


def _concatenate_finite(arrays: list[Array]) -> Array:
    values = np.concatenate([[], *arrays])
    return values[np.isfinite(values)]


def _add_title(figure: Figure, row: Mapping[str, Any]) -> None:
    """Add a title with the ID, flags, estimates and reduced χ² of a result ``row``."""
    entries = []
    for name in (name for name in row if f"{name}_err" in row):
        value, error = (getattr(row[key], "value", row[key]) for key in (name, f"{name}_err"))
        if np.isfinite(value + error):
            unit = format_unit(getattr(row[name], "unit", ""))
            unit, decimals = unit.replace("dex", "").replace(" / ", "/"), count_decimals(error, 2)
            estimate = f"{format_number(value, decimals)} ± {error:.{decimals}f}"
            entries.append(f"{format_label(name)} = {estimate} {unit}")
    if "chi2" in row:
        entries.append(rf"$\chi^2_\nu$ = {float(row['chi2']):.2f}")
    heading = f"Spectrum {escape_mathtext(row['id'])}" if row.get("id") is not None else ""
    if flags := [str(flag.name) for flag in Flag(int(row.get("flags", 0)))]:
        heading += f" (flagged: {', '.join(flags)})"
    lines = [heading.strip(), ",   ".join(entry.strip() for entry in entries)]
    figure.suptitle("\n".join(filter(None, lines)), fontsize="medium")


def _add_legend(figure: Figure, flux_units: set[u.UnitBase]) -> None:
    unit, *other_units = flux_units
    if other_units:
        label = "Observed, in units of each segment's median"
    else:
        label = f"Observed, in units of {unit:latex_inline}" if str(unit) else "Observed"
    handles = [
        Line2D([], [], color=_OBSERVED_COLOR, linewidth=2, label=label),
        Line2D([], [], color=BLUE, linewidth=1, label="Model"),
        Line2D([], [], color=RED, marker=".", linestyle="none", label="Excluded from the fit"),
        Patch(color=_MASKED_COLOR, label="Fraction of pixels excluded"),
    ]
    figure.legend(handles=handles, loc="outside lower center", ncols=4, frameon=False)
