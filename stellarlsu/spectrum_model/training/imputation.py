"""Filling the wide gaps of training spectra, from the stars that have none there."""

import numpy as np

from stellarlsu.numerics import Array
from stellarlsu.spectrum_model.layout import GridLayout
from stellarlsu.spectrum_model.training.components import (
    INTRINSIC_SCATTER,
    compute_components,
    get_component_limit,
)

# More gain nothing on validation stars.
_MAX_COMPONENTS = 40
# A star that lacks this fraction of the blocks has e⁻¹ of its weight in the components.
_GAP_SCALE = 0.04
# The prior σ of the flux's ratio to its true continuum, which is uncertain beside a gap.
_CONTINUUM_ERROR = 0.05


def impute_gaps(
    layout: GridLayout, flux: Array, gap_mask: Array, weight: Array, pixel_scale: Array,
    splines: Array,
) -> Array:  # fmt: skip
    """Return ``flux``, (n_stars, n_pixels), with its conditional mean in the pixels of a gap.

    This is probabilistic PCA, with components from the most complete stars. Each star's scores and
    continuum are fitted to the blocks that it covers, with their distribution as the prior.
    """
    is_gap = layout.average_blocks(gap_mask) > 1 / 4
    missing = is_gap.mean(axis=1)
    missing -= np.quantile(missing, 0.1)
    if not len(rows := np.flatnonzero(missing > _GAP_SCALE)):
        return flux
    weight = weight * np.exp(-(np.clip(missing / _GAP_SCALE, 0, 4) ** 2))
    count = min(_MAX_COMPONENTS, get_component_limit(round(weight.sum() ** 2 / (weight @ weight))))
    mean, basis, scores = compute_components(flux, weight, pixel_scale, splines, count)
    basis = basis * np.sqrt(weight @ scores**2 / weight.sum(), dtype=np.float32)[:, None]
    continuum = splines.T * np.float32(_CONTINUUM_ERROR * np.sqrt(len(splines) / splines.shape[1]))
    # Adjacent pixels share the error of the components, so each counts for less.
    scale = pixel_scale / np.float32(3 * INTRINSIC_SCATTER)
    design = np.vstack([basis, continuum]) * scale
    blocks = design.reshape(len(design), layout.block_count, -1).swapaxes(0, 1)
    normal = np.tensordot(~is_gap[rows] * 1.0, blocks @ blocks.mT, 1) + np.eye(len(design))
    deviation = (flux[rows] - mean) * scale * ~is_gap[rows].repeat(layout.block_pixels, axis=1)
    solution = np.linalg.solve(normal, (deviation @ design.T)[..., None])[:, :count, 0]
    imputed = flux.copy()
    imputed[rows] = np.where(gap_mask[rows], mean + solution @ basis, flux[rows])
    return imputed
