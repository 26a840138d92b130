"""The wavelet packet plugin: parameter validation, level selection and wavelength spans."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, Self

import numpy as np
lazy import astropy.units as u
lazy from specutils import Spectrum

from stellarlsu.core.batch import Batch
from stellarlsu.core.features import Features
from stellarlsu.errors import InputError
from stellarlsu.numerics import Array
from stellarlsu.numerics.folds import sample_trial_stars
from stellarlsu.numerics.resample import compute_bin_edges
from stellarlsu.numerics.threads import thread_map
from stellarlsu.plugins.contracts import FeatureTransform
from stellarlsu.transforms.wavelet_packet.filters import MODES
from stellarlsu.transforms.wavelet_packet.tree import PacketTree, get_packet_tree
lazy from stellarlsu.transforms.wavelet_packet.level_selection import compute_validation_error

MAX_LEVEL = 10
# Validation errors within this ratio of the minimum are statistically indistinguishable from it.
_MAX_ERROR_RATIO = 1.02


class WaveletPacket(FeatureTransform):
    """Decompose spectra into the wavelet packets of one level.

    The coefficients are ordered by sub-band frequency, and by wavelength within each sub-band. A
    coefficient's span contains 95% of its basis function's energy. Masked pixels are linearly
    interpolated first.

    Parameters
    ----------
    wavelet : str, optional
        Any of ``pywt.wavelist(kind="discrete")``.
    level : int or list of int, optional
        From 1 to 10; there are ``2**level`` sub-bands. From a list, training selects the first
        level at which a weighted ridge regression is within 2% of its minimum validation
        error, and records it as ``level_``.
    mode : str, optional
        The signal extension mode: "periodization", "symmetric", "reflect", "periodic",
        "constant", "antisymmetric" or "zero".

    Examples
    --------
    >>> import astropy.units as u
    >>> from specutils import Spectrum
    >>> star = Spectrum(np.ones(3821) * u.one, np.geomspace(3818, 9204, 3821) * u.AA)
    >>> packet = WaveletPacket("haar", level=5)
    >>> features = packet(star)
    >>> features.values.shape, int(features.subband.max())
    ((3840,), 31)
    >>> packet.reconstruct(features).shape
    (3821,)
    """

    def __init__(
        self, wavelet: str = "sym4", level: int | Sequence[int] = 5, mode: str = "periodization"
    ) -> None:
        self.wavelet = wavelet
        self.level = level
        self.mode = mode

    def fit(
        self, batches: Sequence[Batch], y: Array | None = None, groups: Array | None = None
    ) -> Self:
        """Select one of several levels. ``y`` has a column for each label."""
        if y is None or not isinstance(self.level, list | tuple) or not self.level:
            return self
        training_rows, validation_rows = sample_trial_stars(len(y), groups)
        rows = np.concatenate([training_rows, validation_rows])
        flux = np.concatenate([batch.filled() for batch in batches])[rows]
        split = np.split(np.arange(len(rows)), [len(training_rows)])

        def evaluate_level(level: int) -> float:
            coefficients = self._get_tree(flux.shape[1], level).decompose(flux)
            return compute_validation_error(coefficients, y[rows], *split)

        errors = np.array(list(thread_map(evaluate_level, self.level)))
        self.level_ = self.level[np.argmax(errors <= _MAX_ERROR_RATIO * errors.min())]
        return self

    def apply(self, batch: Batch) -> Features:
        grid = batch.shared_grid("WaveletPacket")
        tree, edges = self._get_tree(len(grid), self._get_level()), compute_bin_edges(grid)

        def decompose_chunk(chunk: Batch) -> Batch:
            return chunk.replace(flux=tree.decompose(chunk.filled()), sigma=None)

        result = batch.in_chunks(decompose_chunk) if batch.is_large else decompose_chunk(batch)
        low, high = edges[tree.first_sample], edges[tree.last_sample + 1]
        return Features(result.flux, low, high, tree.subband, grid)

    def reconstruct(self, features: Features, keep: Array | None = None) -> Spectrum:
        """Reconstruct spectra from their coefficients.

        Parameters
        ----------
        features : `~stellarlsu.plugins.Features`
            The output of this transform.
        keep : array of int or bool, optional
            The coefficients to keep; the others are set to zero.

        Returns
        -------
        `~specutils.Spectrum`
            On the original grid, without a flux unit.
        """
        grid, values = features.wavelength, np.atleast_2d(features.values)
        if grid is None:
            raise InputError("features.wavelength is None. Pass the output of this transform.")
        tree = self._get_tree(len(grid), self._get_level())
        if values.shape[1] != tree.n_coefficients:
            raise InputError(
                f"features has {values.shape[1]} coefficients; expected {tree.n_coefficients}. "
                "Pass the complete output of this transform, and select a subset with keep."
            )
        if keep is not None:
            selected = np.zeros_like(values)
            selected[:, keep] = values[:, keep]
            values = selected
        flux = tree.reconstruct(values).reshape(*features.values.shape[:-1], -1)
        return Spectrum(flux << u.one, grid * u.AA, spectral_axis_index=flux.ndim - 1)

    def pixel_weights(self, weights: Array, n_pixels: int) -> Array:
        """Apply the adjoint: map weights, (n_rows, n_coefficients), to (n_rows, n_pixels)."""
        return self._get_tree(n_pixels, self._get_level()).apply_adjoint(weights)

    def _get_level(self) -> Any:
        if not isinstance(self.level, list | tuple):
            return self.level
        if not hasattr(self, "level_"):
            raise InputError(
                f"level={self.level} lists candidates, which only fit with labels can select "
                "from. Pass a single level."
            )
        return self.level_

    def _get_tree(self, n_pixels: int, level: Any) -> PacketTree:
        if self.mode not in MODES:
            raise InputError(f"mode must be one of {', '.join(MODES)}, not {self.mode!r}.")
        max_level = min(MAX_LEVEL, n_pixels.bit_length() - 1)
        if not isinstance(level, Integral) or not 1 <= int(level) <= max_level:
            raise InputError(
                f"level must be an integer from 1 to {max_level} for {n_pixels} pixels, "
                f"not {level!r}."
            )
        return get_packet_tree(n_pixels, self.wavelet, int(level), self.mode)
