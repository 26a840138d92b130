"""Training spectra without their continua, wavelength errors, gaps and outliers."""

from typing import NamedTuple

import numpy as np
lazy from scipy.ndimage import gaussian_filter1d

from stellarlsu.numerics import Array
from stellarlsu.numerics.continuum import smooth_continuum
from stellarlsu.numerics.resample import interpolate_gaps
from stellarlsu.spectrum_model.layout import GridLayout
from stellarlsu.spectrum_model.lsf import convolve_lsf
from stellarlsu.spectrum_model.observations import GridSpectra
from stellarlsu.spectrum_model.settings import FitSettings
from stellarlsu.spectrum_model.training.components import (
    INTRINSIC_SCATTER,
    average_valid,
    build_continuum_basis,
    compute_components,
    compute_pixel_scale,
    compute_star_weights,
    get_component_limit,
)
from stellarlsu.spectrum_model.training.frames import TELLURIC_BANDS
from stellarlsu.spectrum_model.training.imputation import impute_gaps

MIN_MODEL_SIGMA = 0.0015
"""No real spectrum is known to better than this fraction of its continuum."""
# The first few components are the labels' alone, and wavelength errors vary over some blocks.
_ALIGNMENT_COMPONENTS, _ALIGNMENT_BLOCKS = 6, 3.0
_IMPUTATION_COMPONENTS = 16
# A few components miss real lines by many σ, but seldom by this fraction of the continuum.
_OUTLIER_SIGMAS, _MIN_OUTLIER_FLUX = 5.0, 0.25


class NormalizedSpectra(NamedTuple):
    """Training spectra over their continua, with gaps and outliers imputed, on the padded grid."""

    flux: Array
    variance: Array
    valid_mask: Array
    """False for the imputed pixels."""


def find_telluric_pixels(layout: GridLayout) -> Array:
    """Mark the pixels that telluric bands can reach in a star at rest."""
    return layout.find_pixels(TELLURIC_BANDS, margin=1)


def normalize_spectra(
    layout: GridLayout, spectra: GridSpectra, settings: FitSettings
) -> NormalizedSpectra:
    """Divide by a continuum that the fit's spline can follow, and impute from a few components."""
    knot_spacing, telluric_mask = settings.prior.knot_spacing_kms, find_telluric_pixels(layout)
    observed = interpolate_gaps(spectra.flux.copy(), spectra.mask)
    # A spline can follow a Gaussian smoothing whose σ is two of its intervals.
    level = smooth_continuum(observed, 2 * knot_spacing / layout.pixel_kms)
    unmasked = ~spectra.mask & (level > 0)
    level[level <= 0] = 1
    observed = np.clip(observed / level, -1, 3)
    variance = np.where(unmasked, np.minimum(spectra.sigma / level, 10) ** 2, 1).astype(np.float32)
    splines, weight = (
        build_continuum_basis(layout, knot_spacing),
        compute_star_weights(variance, unmasked),
    )
    observed = _remove_shifts(
        layout,
        NormalizedSpectra(observed, variance, unmasked & ~telluric_mask),
        weight,
        splines,
        settings,
    )
    count = min(_IMPUTATION_COMPONENTS, get_component_limit(len(observed)))
    flux, valid_mask = observed, unmasked
    for _ in range(2):
        pixel_scale = compute_pixel_scale(variance, unmasked, telluric_mask)
        flux = impute_gaps(layout, flux, ~unmasked, weight, pixel_scale, splines)
        model = np.maximum(
            compute_components(flux, weight, pixel_scale, splines, count).reconstruct(), 0.02
        )
        ratio = np.clip(np.where(valid_mask & ~telluric_mask, observed, flux) / model, 0.3, 3)
        continuum = np.clip(ratio @ splines @ splines.T, 0.3, 3)
        observed /= continuum
        variance /= continuum**2
        chi2 = (observed - model) ** 2
        chi2 /= variance + np.maximum(
            average_valid(chi2 - variance, valid_mask, 0), MIN_MODEL_SIGMA**2
        )
        scale = np.maximum(average_valid(np.minimum(chi2, _OUTLIER_SIGMAS**2), valid_mask, 1), 1)[
            :, None
        ]
        valid_mask = unmasked & (
            (chi2 < _OUTLIER_SIGMAS**2 * scale) | (abs(observed - model) < _MIN_OUTLIER_FLUX)
        )
        flux = np.where(valid_mask, observed, model)
    flux = impute_gaps(layout, flux, ~unmasked, weight, pixel_scale, splines)
    return NormalizedSpectra(flux, variance, valid_mask)


def _remove_shifts(
    layout: GridLayout,
    spectra: NormalizedSpectra,
    weight: Array,
    splines: Array,
    settings: FitSettings,
) -> Array:
    """Remove each star's small wavelength errors, or a component would mimic a velocity."""
    flux, variance, valid_mask = spectra
    count = min(_ALIGNMENT_COMPONENTS, get_component_limit(len(flux)))
    pixel_scale = compute_pixel_scale(variance, valid_mask, ~valid_mask.any(axis=0))
    model = compute_components(flux, weight, pixel_scale, splines, count).reconstruct()

    def shift_model(shift: Array | float) -> Array:
        return convolve_lsf(model, 0.0, shift, settings.prior.lsf_truncation)

    slope = (shift_model(0.05) - shift_model(-0.05)) * np.float32(10)
    weighted_slope = slope * valid_mask / (variance + np.float32(INTRINSIC_SCATTER**2))
    gradient, information = (
        gaussian_filter1d(
            layout.average_blocks(weighted_slope * values) * layout.block_pixels,
            _ALIGNMENT_BLOCKS,
            axis=1,
        )
        for values in (np.clip(flux - model, -_MIN_OUTLIER_FLUX, _MIN_OUTLIER_FLUX), slope)
    )
    # Shifting the model's lines, and not the flux itself, leaves the noise as it is.
    return flux - (shift_model(np.clip(gradient / (information + 1), -0.5, 0.5)) - model)
