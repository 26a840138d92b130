"""Arrays that are derived once from a spectrum model, and that the solver's kernels read.

The components are padded with zeros to a multiple of eight, and the padding has a unit prior.
"""

from math import log
from typing import NamedTuple, Self

import numpy as np

from stellarlsu.numerics import Array
from stellarlsu.numerics.simd import LANES, pad_to_lanes
from stellarlsu.spectrum_model.emulator import LabelWarp, ScoreEmulator
from stellarlsu.spectrum_model.layout import BIN_PIXELS, GridLayout
from stellarlsu.spectrum_model.lsf import convolve_lsf
from stellarlsu.spectrum_model.settings import FitSettings


def pad_components(values: Array) -> Array:
    """Append zeros to the last axis, up to a multiple of eight."""
    widths = [(0, 0)] * (values.ndim - 1) + [(0, -values.shape[-1] % LANES)]
    return np.ascontiguousarray(np.pad(values, widths))


class BroadenedBasis(NamedTuple):
    """The components at each tabulated LSF variance, from which Hessians are assembled.

    They are zero in the pixels that the fit never uses.
    """

    columns: Array
    """(n_levels, n_blocks, n_components / 8, block_pixels, 8): in the order that they are read."""
    bin_sums: Array
    """(n_levels, n_bins, n_components): their sums over each bin."""
    grams: Array
    """(n_levels, n_blocks, n): each block's Gram matrix, as the upper tiles of each group."""
    usable: Array
    """(n_pixels,): 1 for the pixels that the fit can use, and otherwise 0."""


class ComponentTables:
    """The mean and the components on the padded grid, in single precision.

    Attributes
    ----------
    mean : ndarray, (n_pixels,)
    basis : ndarray, (n_components, n_pixels)
    lsf_levels : ndarray, (n_levels,)
        The added LSF variances at which the components are tabulated, in pixels².
    broadened : BroadenedBasis
        Only the levels that were passed to `tabulate` hold values.
    """

    def __init__(
        self, layout: GridLayout, mean: Array, basis: Array, usable: Array, settings: FitSettings
    ) -> None:
        self._layout, self._truncation = layout, settings.prior.lsf_truncation
        self.mean, self.basis = layout.pad(mean), layout.pad(pad_components(basis.T).T)
        ratio = settings.solver.lsf_level_ratio
        sharpest = log(1 - min(settings.resampling.max_model_sharpening, 1 - ratio**-4), ratio)
        exponents = np.arange(round(sharpest), log(1 + settings.prior.max_lsf_variance, ratio) + 1)
        self.lsf_levels = ratio**exponents - 1
        self.level_bounds = ratio ** (exponents + 1 / 2) - 1
        (count, pixel_count), level_count = self.basis.shape, len(exponents)
        # Memory that is never written is never committed, so unused levels cost nothing.
        self.broadened = BroadenedBasis(
            np.empty(
                (level_count, layout.block_count, count // LANES, layout.block_pixels, LANES),
                np.float32,
            ),
            np.empty((level_count, pixel_count // BIN_PIXELS, count), np.float32),
            np.empty((level_count, layout.block_count, count * (count + LANES) // 2), np.float32),
            np.pad(usable, (0, pixel_count - len(usable))).astype(np.float32),
        )
        self._is_tabulated = np.zeros(level_count, bool)

    def synthesize(self, scores: Array) -> Array:
        """Return mean + scores @ basis for rows of leading scores."""
        flux = scores @ self.basis[: scores.shape[1]]
        flux += self.mean
        return flux

    def tabulate(self, is_required: Array) -> None:
        """Fill the marked levels of `broadened`. Threads that race write the same values."""
        for level in np.flatnonzero(is_required & ~self._is_tabulated):
            tables, count = self.broadened, len(self.basis)
            basis = convolve_lsf(self.basis, self.lsf_levels[level], 0.0, self._truncation)
            basis = np.ascontiguousarray((basis * tables.usable).T)
            tables.bin_sums[level] = basis.reshape(-1, BIN_PIXELS, count).sum(axis=1)
            blocks = basis.reshape(self._layout.block_count, -1, count)
            tables.columns[level] = blocks.reshape(*blocks.shape[:2], -1, LANES).swapaxes(1, 2)
            tiles = [
                blocks[..., :stop].mT @ blocks[..., stop - LANES : stop]
                for stop in range(LANES, count + 1, LANES)
            ]
            tables.grams[level] = np.concatenate(tiles, axis=1).reshape(len(blocks), -1)
            self._is_tabulated[level] = True


class PriorTables(NamedTuple):
    """A `ScoreEmulator`, whose fields of the same names these are, with its derived arrays."""

    warp: LabelWarp
    centers: Array
    weights: Array
    region_centers: Array
    region_widths: Array
    label_means: Array
    label_covariances: Array
    candidates: Array
    precisions: Array
    """(n_regions, n_components, n_components): the inverse of each region's score covariance."""
    pivots: Array
    """(n_regions, n_components): the squared diagonal of its Cholesky factor."""
    candidate_scores: Array
    """(n_coarse_components, n_candidates): the leading scores of each candidate, padded."""
    coarse_precision: Array
    """(n_coarse_components, n_coarse_components): the inverse of their typical covariance."""

    @classmethod
    def from_emulator(cls, emulator: ScoreEmulator, coarse_count: int) -> Self:
        """Derive the tables, with ``coarse_count`` components in the global search."""
        covariances = emulator.score_covariances.astype(float)
        precisions = _pad_precision(np.linalg.inv(covariances))
        leading = covariances[:, :coarse_count, :coarse_count]
        traces = np.linalg.trace(leading)
        typical = (leading / traces[:, None, None]).mean(axis=0) * np.median(traces)
        scores = pad_components(emulator.predict_scores(emulator.candidates)[:, :coarse_count])
        return cls(
            emulator.warp,
            emulator.centers,
            pad_components(emulator.weights),
            emulator.region_centers,
            emulator.region_widths,
            emulator.label_means,
            emulator.label_covariances,
            emulator.candidates,
            precisions.astype(np.float32),
            (np.linalg.diagonal(np.linalg.cholesky(precisions)) ** 2).astype(np.float32),
            np.ascontiguousarray(pad_components(scores.T), np.float32),
            _pad_precision(np.linalg.inv(typical)).astype(np.float32),
        )


def _pad_precision(precision: Array) -> Array:
    count = precision.shape[-1]
    padded = np.tile(np.eye(pad_to_lanes(count)), (*precision.shape[:-2], 1, 1))
    padded[..., :count, :count] = precision
    return padded
