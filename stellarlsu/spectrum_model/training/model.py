"""Training a spectrum model on normalized spectra."""

from dataclasses import replace

import numpy as np

from stellarlsu.core.conventions import C_KMS
from stellarlsu.numerics import Array
from stellarlsu.numerics.blur import FWHM_PER_SIGMA
from stellarlsu.spectrum_model.layout import BIN_PIXELS, GridLayout
from stellarlsu.spectrum_model.model import SpectrumModel
from stellarlsu.spectrum_model.settings import FitSettings
from stellarlsu.spectrum_model.training.components import (
    Components,
    build_continuum_basis,
    compute_components,
    compute_pixel_scale,
    compute_star_weights,
    get_component_limit,
)
from stellarlsu.spectrum_model.training.emulator import (
    SYNTHETIC_SCATTER,
    compute_region_weights,
    compute_relative_scatter,
    train_emulator,
)
from stellarlsu.spectrum_model.training.frames import TELLURIC_BANDS
from stellarlsu.spectrum_model.training.normalization import (
    MIN_MODEL_SIGMA,
    NormalizedSpectra,
    find_telluric_pixels,
)

# Weaker components are mostly sky lines and the noise of single stars. They cost time as their
# number squared, and gain under 2% on validation stars.
_NOISE_MARGIN = 5.5
# In a survey this noisy, further components gain nothing on validation stars, however strong.
_SURVEY_NOISE, _SURVEY_COMPONENTS = 0.008, 40
_MIN_COMPONENTS = 16
# More gain nothing on validation stars of a real library. Only a grid's labels can use them.
_MAX_REAL_COMPONENTS = 64


def train_spectrum_model(
    layout: GridLayout,
    spectra: NormalizedSpectra,
    labels: Array,
    resolving_power: float,
    fits_velocity: bool,
    settings: FitSettings,
    like: SpectrumModel | None = None,
    label_weight: Array | float = 1.0,
) -> SpectrumModel:
    """Find the components, the emulator and the model variance. Missing labels are NaN.

    With ``like``, the number of components and the emulator's warp are that model's. An unknown
    ``resolving_power`` is NaN, and is estimated from the lines. ``label_weight`` is each star's,
    from the errors of its labels.
    """
    star_count, pixel_count = len(labels), layout.pixel_count
    weight = compute_star_weights(spectra.variance, spectra.valid_mask)
    splines = build_continuum_basis(layout, settings.prior.knot_spacing_kms)
    pixel_scale = compute_pixel_scale(
        spectra.variance, spectra.valid_mask, find_telluric_pixels(layout)
    )
    count = (
        min(get_component_limit(star_count), pixel_count // BIN_PIXELS)
        if like is None
        else len(like.basis)
    )
    components = compute_components(
        spectra.flux, weight, pixel_scale, splines, count, limit_leverage=True
    )
    if like is None:
        count = _count_significant_components(spectra, components, weight, pixel_scale)
    mean, basis, scores = components = Components(
        components.mean, components.basis[:count], components.scores[:, :count]
    )
    label_weight = label_weight * weight * np.where(np.isfinite(labels).all(axis=1), 1, 0.1)
    labels = _impute_labels(labels, scores.astype(float))
    emulator = train_emulator(
        labels, scores.astype(float), label_weight, None if like is None else like.emulator.warp
    )
    if like is None and compute_relative_scatter(emulator) > SYNTHETIC_SCATTER:
        count = min(count, _MAX_REAL_COMPONENTS)
        mean, basis, scores = components = Components(mean, basis[:count], scores[:, :count])
        emulator = replace(
            emulator,
            weights=emulator.weights[:, :count].copy(),
            score_covariances=emulator.score_covariances[:, :count, :count].copy(),
        )
    residual = spectra.flux - components.reconstruct()
    residual -= residual @ splines @ splines.T
    # Components fit their own stars better than new ones.
    residual *= spectra.valid_mask * np.float32(
        np.sqrt((star_count + count) / (star_count - count))
    )
    region_weights = compute_region_weights(emulator, labels) * weight**2
    if not np.isfinite(resolving_power):
        resolving_power = estimate_resolving_power(layout, components)
    return SpectrumModel(
        grid=layout.wavelength[:pixel_count],
        block_pixels=layout.block_pixels,
        trained_mask=spectra.valid_mask.sum(axis=0)[:pixel_count] >= max(3, 0.05 * star_count),
        mean=mean[:pixel_count],
        basis=basis[:, :pixel_count].copy(),
        emulator=emulator,
        model_variance=_estimate_model_variance(layout, residual, spectra, region_weights),
        variance_profile=_estimate_variance_profile(layout, residual, spectra, weight**2)[
            :pixel_count
        ],
        resolving_power=float(resolving_power),
        fits_velocity=fits_velocity,
        telluric_bands=TELLURIC_BANDS,
        settings=settings,
    )


def estimate_resolving_power(layout: GridLayout, components: Components) -> float:
    """Estimate the resolving power from how fast the power spectrum of the lines falls.

    Unresolved lines at random wavelengths have a flat power spectrum, which an LSF of variance σ²
    multiplies by exp(−σ²ω²).
    """
    spectra = np.vstack(
        [
            components.mean,
            components.basis[:3] * components.scores[:, :3].std(axis=0, dtype=float)[:, None],
        ]
    )
    power = (abs(np.fft.rfft(np.diff(spectra) * np.hanning(spectra.shape[1] - 1))) ** 2).sum(axis=0)
    frequency = np.pi * np.arange(1, len(power)) / (len(power) - 1)
    log_power, variance = np.log(power[1:] / np.sin(frequency / 2) ** 2 + 1e-30), 1.0
    for _ in range(5):
        # Below these frequencies lie the broad lines, and above them the noise.
        band = (frequency**2 * variance > 0.4) & (frequency**2 * variance < 4)
        if band.sum() > 4:
            variance = max(-np.polyfit(frequency[band] ** 2, log_power[band], 1)[0], 0.25)
    return float(C_KMS / (FWHM_PER_SIGMA * np.sqrt(variance) * layout.pixel_kms))


def _count_significant_components(
    spectra: NormalizedSpectra, components: Components, weight: Array, pixel_scale: Array
) -> int:
    """Count the components whose variance is well above the Marchenko–Pastur edge of the noise."""
    rows, pixel_weight = (
        slice(None, None, 1 + len(weight) // 300),
        pixel_scale**2 / len(pixel_scale),
    )
    supplied = (spectra.variance[rows] * spectra.valid_mask[rows]) @ pixel_weight
    # A noise that was estimated from the flux counts lines too, which the residuals reveal.
    residual = (
        spectra.flux[rows] - components._replace(scores=components.scores[rows]).reconstruct()
    )
    # The median ignores a few unusual stars, whose residuals are not noise.
    noise = float(np.median(np.minimum(supplied, residual**2 @ pixel_weight)))
    edge = noise * (1 + np.sqrt(len(pixel_scale) / len(weight))) ** 2
    count = np.count_nonzero(weight @ components.scores**2 / weight.sum() > _NOISE_MARGIN * edge)
    max_count = (
        min(len(components.basis), _SURVEY_COMPONENTS)
        if noise > _SURVEY_NOISE**2
        else len(components.basis)
    )
    return int(np.clip(-(-count // 8) * 8, _MIN_COMPONENTS, max_count))


def _impute_labels(labels: Array, scores: Array) -> Array:
    """Replace missing labels by a linear regression on the leading scores."""
    labels, design = labels.copy(), np.column_stack([np.ones(len(scores)), scores])
    for column in labels.T:
        if not (is_valid := np.isfinite(column)).all():
            leading = design[:, : 1 + is_valid.sum() // 8]
            estimates = leading[~is_valid] @ np.linalg.lstsq(leading[is_valid], column[is_valid])[0]
            column[~is_valid] = np.clip(estimates, column[is_valid].min(), column[is_valid].max())
    return labels


def _estimate_model_variance(
    layout: GridLayout, residual: Array, spectra: NormalizedSpectra, region_weights: Array
) -> Array:
    """Return the variance of binned residuals beyond the noise, (n_regions, n_blocks)."""
    coverage = np.maximum(layout.average_blocks(spectra.valid_mask), 1e-6)
    noise = coverage / np.maximum(
        layout.average_blocks(spectra.valid_mask / spectra.variance), 1e-12
    )
    bin_sums = residual.reshape(len(residual), -1, BIN_PIXELS).sum(axis=2)
    total = (
        np.maximum(
            layout.average_blocks(bin_sums**2) / BIN_PIXELS, layout.average_blocks(residual**2)
        )
        / coverage
    )

    def average_regions(values: Array) -> Array:
        is_covered = coverage > 0.5
        return (
            region_weights @ (is_covered * values) / np.maximum(region_weights @ is_covered, 1e-300)
        )

    # Where noise hides the model variance, it cannot be told from a tenth of the noise.
    variance = np.maximum(
        average_regions(total - noise), 0.1 * average_regions(np.minimum(total, 1))
    )
    return (variance + MIN_MODEL_SIGMA**2).astype(np.float32)


def _estimate_variance_profile(
    layout: GridLayout, residual: Array, spectra: NormalizedSpectra, weight: Array
) -> Array:
    """Return each pixel's mean squared residual over its block's."""
    weight = weight.astype(np.float32)
    variance = (
        weight @ residual**2 / np.maximum(weight @ spectra.valid_mask, 1e-30) + MIN_MODEL_SIGMA**2
    )
    return (variance / np.repeat(layout.average_blocks(variance), layout.block_pixels)).astype(
        np.float32
    )
