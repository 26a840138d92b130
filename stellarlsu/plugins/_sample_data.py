"""Synthetic inputs for the conformance checks."""

import numpy as np

from stellarlsu.core.batch import Batch
from stellarlsu.core.lines import build_line_templates
from stellarlsu.numerics import Array


def make_sample_batch(seed: int = 0) -> Batch:
    """Make six spectra with S/N 50 and masked pixels. ``seed`` changes only the noise."""
    grid = 10 ** np.arange(3.5, 4.0, 1e-4)
    hot_fraction = np.linspace(0, 1, 6)[:, None]
    template_weights = np.hstack([hot_fraction, 1 - hot_fraction])
    true_flux = 500 * (1 + hot_fraction) * (template_weights @ build_line_templates(grid))
    mask = np.zeros(true_flux.shape, bool)
    mask[0, 1500:1530] = mask[1, :40] = mask[2, 2000] = True
    return Batch.create(
        grid,
        np.random.default_rng(seed).normal(true_flux, true_flux / 50).astype(np.float32),
        sigma=true_flux / 50,
        mask=mask,
        velocity=np.linspace(-60, 90, 6),
        resolving_power=2000,
        medium="vacuum",
        info={"id": list("abcdef")},
    )


def make_sample_features(n_rows: int, n_features: int) -> tuple[Array, Array, Array]:
    """Make correlated features, labels (log Teff, log g, [Fe/H]), and groups of two rows."""
    rng = np.random.default_rng(0)
    latent = rng.normal(size=(n_rows, 3))
    X = latent @ rng.normal(size=(3, n_features)) + rng.normal(1, 0.5, (n_rows, n_features))
    y = [3.78, 4.0, -0.5] + latent * [0.08, 0.5, 0.5]
    return X.astype(np.float32), y, np.array([f"star {row // 2}" for row in range(n_rows)])
