"""The division of a model's grid into bins of eight pixels, and blocks of whole bins."""

from dataclasses import dataclass
from typing import Final, Self

import numpy as np

from stellarlsu.core.conventions import C_KMS
from stellarlsu.numerics import Array
from stellarlsu.numerics.compiled import inplace_kernel
from stellarlsu.numerics.resample import compute_bin_edges
from stellarlsu.numerics.simd import LANES

BIN_PIXELS: Final = LANES
"""A bin is one vector. It exceeds a resolution element, so adjacent bins have independent noise."""


@dataclass(frozen=True)
class GridLayout:
    """A wavelength grid, padded at its red end to a whole number of blocks.

    The noise scale, the line-spread function and the wavelength shift are constant in a block.

    Attributes
    ----------
    pixel_count : int
        The length of the grid without padding.
    wavelength, edges : ndarray
        The centers and edges of the padded pixels, in Å.
    block_pixels : int
        The number of pixels in a block.
    block_pixel_kms : ndarray, (n_blocks,)
        The width of a pixel in each block, in km/s.
    """

    pixel_count: int
    wavelength: Array
    edges: Array
    block_pixels: int
    block_pixel_kms: Array

    @classmethod
    def from_grid(cls, grid: Array, block_pixels: int) -> Self:
        """Pad ascending wavelengths with pixels of the last one's velocity width."""
        padding = np.arange(1, -len(grid) % block_pixels + 1)
        wavelength = np.append(grid, grid[-1] * (grid[-1] / grid[-2]) ** padding)
        edges = compute_bin_edges(wavelength)
        widths = C_KMS * np.diff(np.log(edges[::block_pixels])) / block_pixels
        return cls(len(grid), wavelength, edges, block_pixels, widths)

    @property
    def block_count(self) -> int:
        """The number of blocks."""
        return len(self.block_pixel_kms)

    @property
    def pixel_kms(self) -> float:
        """The width of the middle pixel, in km/s."""
        return float(self.block_pixel_kms[self.block_count // 2])

    def pad(self, values: Array) -> Array:
        """Repeat the last pixel of each row to the padded length, in single precision."""
        widths = [(0, 0)] * (values.ndim - 1) + [(0, len(self.wavelength) - values.shape[-1])]
        return np.ascontiguousarray(np.pad(values, widths, "edge"), np.float32)

    def average_blocks(self, values: Array) -> Array:
        """Average padded rows over each block."""
        return values.reshape(*values.shape[:-1], self.block_count, -1).mean(axis=-1)

    def mask_ranges(self, mask: Array, ranges: Array, velocity: Array, margin: Array) -> None:
        """Set the pixels of each row of ``mask`` that lie in ranges of observed wavelength.

        ``ranges`` is (n_ranges, 2), in Å. Each row is at rest for its ``velocity`` in km/s, and
        its ranges are widened by its ``margin`` in pixels.
        """
        widening = 1 + np.multiply.outer(margin, [-1, 1]) * self.pixel_kms / C_KMS
        factor = widening / (1 + velocity[:, None] / C_KMS)
        _fill_ranges(mask, np.searchsorted(self.wavelength, ranges * factor[:, None]))

    def find_pixels(self, ranges: Array, margin: float = 0.0) -> Array:
        """Return the mask of `mask_ranges` for one spectrum at rest."""
        mask = np.zeros((1, len(self.wavelength)), bool)
        self.mask_ranges(mask, ranges, np.zeros(1), np.full(1, margin))
        return mask[0]


@inplace_kernel
def _fill_ranges(mask: Array, bounds: Array) -> None:
    for row in range(len(mask)):
        for k in range(bounds.shape[1]):
            for pixel in range(np.uint64(bounds[row, k, 0]), np.uint64(bounds[row, k, 1])):
                mask[row, pixel] = True
