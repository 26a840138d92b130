"""Masking the emission lines of a nebula in the slit, which fill a star's Balmer cores.

The cores alone cannot show it, since a cooler star has shallower ones. Forbidden lines can, since
no photosphere emits them. At each trial velocity, with the residual zₖ at line k in σ, the
significance of n lines is Σₖ min(zₖ, ``max_line_significance``) / √n.
"""

import numpy as np

from stellarlsu.core.conventions import C_KMS, compute_doppler_factor
from stellarlsu.numerics import Array
from stellarlsu.spectrum_model.likelihood import BlockFit, PixelFit
from stellarlsu.spectrum_model.model import SpectrumModel

FORBIDDEN_LINES = np.array([5008.24, 6585.27, 6718.29, 6732.67])
"""The strongest of [O III], [N II] and [S II], in vacuum, in Å."""
NEBULAR_LINES = np.append(
    FORBIDDEN_LINES, [3727.09, 3729.88, 4960.30, 6549.86, 4102.89, 4341.68, 4862.68, 6564.61]
)
"""With [O II], the weaker lines of those doublets, and Hδ to Hα."""


def find_nebular_velocity(
    model: SpectrumModel, rows: Array, pixels: PixelFit, blocks: BlockFit
) -> Array:
    """Return the velocity of a nebula relative to each row's star, in km/s, or NaN for none."""
    layout, settings = model.layout, model.settings.nebula
    radius = int(settings.max_velocity_kms / layout.pixel_kms)
    velocities = layout.pixel_kms * np.arange(-radius, radius + 1)
    wavelength = np.outer(compute_doppler_factor(velocities), FORBIDDEN_LINES)
    # A line lies between these two pixels, which have most of its flux.
    red = np.searchsorted(layout.wavelength, wavelength)
    is_inside = (red > 0) & (red < layout.pixel_count)
    red, rows = np.where(is_inside, red, 1), rows[:, None, None]
    block = red // layout.block_pixels
    variance = blocks.noise_variance[rows, block] + blocks.model_variance[rows, block]
    variance *= np.maximum(blocks.outlier_scale[rows, block], 1)
    is_used = is_inside & (blocks.inlier_fraction[rows, block] > 0)
    excess = (pixels.residual[rows, red - 1] + pixels.residual[rows, red]) * is_used
    z = excess / np.sqrt(2 * variance + settings.flux_tolerance**2)
    line_count = np.maximum(np.count_nonzero(is_used, axis=2), 1)
    significance = np.minimum(z, settings.max_line_significance).sum(axis=2) / np.sqrt(line_count)
    is_detected = significance > settings.min_significance
    best = np.where(is_detected, z.sum(axis=2), -np.inf).argmax(axis=1)
    return np.where(is_detected.any(axis=1), velocities[best], np.nan)


def list_nebular_ranges(model: SpectrumModel) -> Array:
    """Return the wavelengths to mask in the nebula's frame, (n_lines, 2), in Å."""
    radius = model.settings.nebula.mask_radius_kms / C_KMS
    return np.outer(NEBULAR_LINES, [1 - radius, 1 + radius])
