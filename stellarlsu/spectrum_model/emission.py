"""Emission in the cores of Hα, Hβ and Ca II K, beyond what is normal for the star."""

import numpy as np

from stellarlsu.core.conventions import C_KMS
from stellarlsu.core.lines import LINES
from stellarlsu.numerics import Array
from stellarlsu.spectrum_model.result import FitResult


def get_wavelengths(names: list[str]) -> Array:
    """Return the vacuum wavelengths of some lines, in Å."""
    return np.array([next(line.vacuum for line in LINES if line.name == name) for name in names])


def measure_core_emission(fit: FitResult, variance: Array) -> tuple[Array, Array]:
    """Return the third highest of six residuals in each core, in σ, and the cores' wavelengths.

    ``variance`` is (n_segments, n_blocks). To it are added a fraction of the line's depth, since
    rotation and activity change a core, and the chromospheric emission of a cool dwarf.
    """
    layout, settings = fit.model.layout, fit.model.settings.diagnostics
    factors = {
        "Hα": settings.balmer_core_tolerance,
        "Hβ": settings.balmer_core_tolerance,
        "Ca II K": 1,
    }
    wavelengths, excess = get_wavelengths(list(factors)), np.zeros((len(variance), len(factors)))
    activity = settings.chromospheric_emission * _measure_cool_dwarf_weight(fit)
    for line, (name, factor) in enumerate(factors.items()):
        pixel = np.searchsorted(layout.wavelength, wavelengths[line])
        if 2 < pixel < layout.pixel_count - 2:
            core = np.sort(fit.pixels.residual[:, pixel - 3 : pixel + 3], axis=1)[:, -3]
            allowance = np.hypot(
                settings.core_depth_tolerance * _measure_depth(fit, name), activity
            )
            excess[:, line] = np.maximum(core, 0) / np.sqrt(
                factor**2 * variance[:, pixel // layout.block_pixels]
                + fit.segments.expand_stars(np.nan_to_num(allowance)) ** 2
            )
    return excess, wavelengths


def _measure_depth(fit: FitResult, name: str) -> Array:
    """Return a line's relative depth in each star's model, or NaN if the grid lacks the line."""
    radius = fit.model.settings.diagnostics.line_window_kms
    velocity = C_KMS * abs(fit.model.grid / get_wavelengths([name]) - 1)
    if velocity.min() > fit.model.layout.pixel_kms:
        return np.full(len(fit.labels), np.nan)
    level = fit.rest_flux[:, np.flatnonzero(velocity <= max(radius, velocity.min()))].max(axis=1)
    return np.clip(1 - fit.rest_flux[:, velocity.argmin()] / np.maximum(level, 1e-30), 0, 1)


def _measure_cool_dwarf_weight(fit: FitResult) -> Array:
    """Return 1 for a late K or M dwarf, whose neutral metals are far deeper than its hydrogen.

    The weight falls to 0 for giants and for warmer stars. It needs no label to be a temperature.
    """
    settings = fit.model.settings.diagnostics
    contrast = np.fmin(
        _measure_depth(fit, "Na D") - _measure_depth(fit, "Hα"),
        _measure_depth(fit, "Ca I 4227") - _measure_depth(fit, "Hβ"),
    )
    limits = settings.min_dwarf_contrast, settings.full_dwarf_contrast
    return np.interp(np.nan_to_num(contrast), limits, (0, 1))
