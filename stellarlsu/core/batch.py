"""Spectra as plain arrays, with validated masks and uncertainties."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from stellarlsu.core.context import RowContext
from stellarlsu.core.conventions import broadcast_per_star, check_medium
from stellarlsu.core.metadata import RowMetadata
from stellarlsu.errors import InputError
from stellarlsu.numerics import Array
lazy from stellarlsu.numerics.resample import compute_bin_edges, interpolate_gaps, rebin
lazy from stellarlsu.numerics.threads import thread_map

MAX_PIXELS = 5_000_000
# Small enough for the cache, large enough to hide Python's overhead.
CHUNK_VALUES = 1_000_000
_EMPTY_CONTEXT = RowContext()


@dataclass(frozen=True)
class Batch:
    """Some spectra as arrays, one star to a row. Build one with `Batch.create`.

    Treat the arrays as read-only: they may be the user's own.

    Attributes
    ----------
    grid : ndarray, (1, n_pixels) or (n_stars, n_pixels)
        Ascending wavelengths in Å, before ``stretch``. See `wavelength`.
    flux : ndarray, (n_stars, n_pixels)
        Flux density, float32 or float64. Where ``mask`` is set it may hold anything.
    mask : ndarray of bool
        True for a bad pixel.
    sigma : ndarray or None
        Standard deviation of the flux, if known.
    stretch : ndarray, (n_stars,)
        The factor on ``grid`` for each star, so that a Doppler shift copies no array.
    velocity : ndarray, (n_stars,)
        The radial velocity in km/s, or NaN if unknown.
    resolving_power : ndarray, (n_stars,)
        λ / FWHM, or NaN if unknown.
    medium : {"vacuum", "air", ""}
        Empty if unknown.
    flux_unit : str
        In astropy's notation; empty for none.
    info : dict of str to list
        Each star's "id", and what else its file says of it, such as "file", "obsid", "ra" and
        "dec" (degrees), "mjd" and "rv_frame". "piece" counts 0, 1, 2, ... over consecutive rows
        that are one star: its orders, arms or visits. See `star_starts`.
    shifted : bool
        Whether the spectra have been shifted to rest, after which no velocity applies again.
    white : bool
        Resampling and smoothing lower each pixel's noise, but not a broad feature's. If this is
        set, as it is in a model, they keep ``sigma`` at that of independent pixels with the same
        noise on broad features.
    context : object
        Internal per-row state of the pipeline. Indexing and `replace` preserve it, so a plugin
        need not handle it.

    Examples
    --------
    >>> batch = Batch.create([5000, 5001, 5002], [1.0, float("nan"), 0.9], velocity=12.0)
    >>> batch.mask
    array([[False,  True, False]])
    """

    grid: Array
    flux: Array
    mask: Array
    sigma: Array | None
    stretch: Array
    velocity: Array
    resolving_power: Array
    medium: str = ""
    flux_unit: str = ""
    info: dict[str, list[Any]] = field(default_factory=dict)
    shifted: bool = False
    white: bool = False
    context: RowContext = field(default=_EMPTY_CONTEXT, repr=False, compare=False)

    @classmethod
    def create(
        cls,
        wavelength: ArrayLike,
        flux: ArrayLike,
        *,
        ivar: ArrayLike | None = None,
        sigma: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        velocity: ArrayLike = np.nan,
        resolving_power: ArrayLike = np.nan,
        medium: str | None = None,
        flux_unit: str = "",
        info: dict[str, list[Any]] | None = None,
    ) -> Self:
        """Validate and convert raw arrays: one spectrum, or a stack with one star to a row.

        Wavelengths are in Å, in either order, and velocities in km/s. A pixel is bad if its
        ``mask`` is not zero, its flux is not finite, or its ``ivar`` or ``sigma`` is not positive
        and finite. Without either of those, a run of exact zeros is padding, and bad too.
        """
        grid = np.atleast_2d(np.asarray(wavelength, float))
        values = np.atleast_2d(flux)
        _check_shapes(grid, values)
        dtype = np.float32 if values.dtype.str[1:] == "f4" else np.float64
        order = slice(None, None, -1 if grid[0, 0] > grid[0, -1] else 1)

        def to_ascending(array: ArrayLike, dtype: type) -> Array:
            shaped = np.asarray(array).reshape(-1, grid.shape[1])
            contiguous: Array = np.ascontiguousarray(shaped[:, order], dtype)
            return contiguous if contiguous.flags.behaved else contiguous.copy()

        grid, values = to_ascending(grid, float), to_ascending(values, dtype)
        if not ((grid[:, 1:] > grid[:, :-1]).all() and _has_valid_endpoints(grid)):
            raise InputError(
                "The wavelengths must be positive and strictly rising or falling. "
                "Sort them, and merge or drop repeated ones."
            )
        valid_mask, noise = np.isfinite(values), None
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            if ivar is not None:
                # Take the root before the cast: the ivar of a flux in cgs overflows float32.
                noise = to_ascending(np.sqrt(ivar), dtype)
                np.reciprocal(noise, out=noise)
            elif sigma is not None:
                noise = to_ascending(sigma, dtype)
        if noise is not None:
            valid_mask &= (noise > 0) & (noise < np.inf)
        else:
            valid_mask &= ~_find_zero_runs(values)
        if mask is not None:
            valid_mask &= ~to_ascending(mask, bool)
        return cls(
            grid,
            values,
            ~valid_mask,
            noise,
            np.ones(len(values)),
            broadcast_per_star(velocity, len(values), "radial velocity"),
            broadcast_per_star(resolving_power, len(values), "resolving power"),
            check_medium(medium),
            flux_unit,
            info or {},
        )

    def __len__(self) -> int:
        return len(self.flux)

    def __getitem__(self, rows: slice | Array) -> Self:
        indices = np.arange(len(self))[rows].tolist() if self.info else []
        arrays = {
            name: value if name == "grid" and len(value) == 1 else value[rows]
            for name, value in self._get_arrays().items()
        }
        info = {key: [column[i] for i in indices] for key, column in self.info.items()}
        return self.replace(info=info, context=self.context[rows], **arrays)

    def _get_arrays(self) -> dict[str, Array]:
        return {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}

    def replace(self, **changes: Any) -> Self:
        """Return a batch with some attributes changed."""
        return replace(self, **changes)

    def with_info(self, **columns: list[Any]) -> Self:
        """Return a batch with these columns added to ``info``.

        Examples
        --------
        >>> Batch.create([5000, 5001], [1.0, 0.9]).with_info(id=["vega"]).info
        {'id': ['vega']}
        """
        return replace(self, info=self.info | columns)

    def with_context(self, **fields: Any) -> Self:
        """Return a batch with these fields of ``context`` set."""
        return replace(self, context=replace(self.context, **fields))

    @property
    def metadata(self) -> RowMetadata:
        """A typed view of ``info``, with fields such as ``ids``, ``files`` and ``coordinates``."""
        return RowMetadata(self.info, len(self))

    @property
    def pixel_counts(self) -> Array:
        """The length of each row, without the masked pixels that pad it to the batch's width."""
        width, counts = self.flux.shape[1], self.context.pixel_count
        return np.full(len(self), width) if counts is None else np.where(counts < 0, width, counts)

    def select_first_segments(self) -> tuple[dict[str, list[Any]], RowContext]:
        """Return ``info`` and ``context`` with one row per star: that of its first segment."""
        starts = self.star_starts()
        indices = starts.tolist()
        info = {
            key: [column[i] for i in indices] for key, column in self.info.items() if key != "piece"
        }
        return info, replace(self.context[starts], pixel_count=None)

    @property
    def wavelength(self) -> Array:
        """Wavelengths in Å: one row if the stars share them, otherwise a row for each."""
        shared = (self.stretch == self.stretch[0]).all()
        return self.grid * (self.stretch[:1] if shared else self.stretch)[:, None]

    def star_starts(self) -> Array:
        """Return the first row of each star. A row whose "piece" is 1 or more continues a star.

        Examples
        --------
        >>> Batch.create([5000, 5001], np.ones((3, 2)), info={"piece": [0, 1, 0]}).star_starts()
        array([0, 2])
        """
        if (segments := self.metadata.segment_indices) is None:
            return np.arange(len(self))
        return np.array([row for row, segment in enumerate(segments) if not (segment and row)], int)

    def sampling(self) -> Array:
        """Return each star's step in natural log wavelength, at its middle pixel."""
        if len(self.grid) == 1:
            middle = np.full(len(self), self.grid.shape[1] // 2)
        else:  # Short spectra are padded with masked pixels.
            middle = (self.mask.shape[1] - self.mask[:, ::-1].argmin(axis=1)) // 2
        rows, middle = np.arange(len(self)) % len(self.grid), np.maximum(middle, 1)
        return np.log(self.grid[rows, middle] / self.grid[rows, middle - 1])

    def shared_grid(self, step: str) -> Array:
        """Return the wavelengths that all the stars share, which ``step`` needs."""
        if len(wavelength := self.wavelength) > 1:
            raise InputError(f"{step} needs all spectra on one grid. Put Rebin before it.")
        return wavelength[0]

    @property
    def is_large(self) -> bool:
        """Whether the batch is large enough for `in_chunks` to be faster."""
        return len(self) > 1 and self.flux.size > 2 * CHUNK_VALUES

    def in_chunks(self, function: Callable[[Self], Self]) -> Self:
        """Apply a function to chunks of rows that fit in the cache, on all cores.

        The result keeps this batch's grid.
        """
        chunk_rows = max(1, CHUNK_VALUES // self.flux.shape[1])
        first = function(self[:1])
        outputs = {
            name: np.empty((len(self), *value.shape[1:]), value.dtype)
            for name, value in first._get_arrays().items()
            if name != "grid"
        }

        def process_chunk(start: int) -> None:
            result = function(self[start : start + chunk_rows])
            for name, output in outputs.items():
                output[start : start + chunk_rows] = getattr(result, name)

        list(thread_map(process_chunk, range(0, len(self), chunk_rows)))
        return first.replace(grid=self.grid, info=self.info, context=self.context, **outputs)

    def resampled(self, grid: Array) -> Self:
        """Return the spectra on another grid, conserving flux."""
        if self.is_large:
            return self.in_chunks(lambda chunk: chunk.resampled(grid)).replace(grid=grid[None])
        flux, sigma, mask = rebin(
            self.grid,
            self.stretch,
            self.flux,
            self.sigma,
            self.mask,
            compute_bin_edges(grid),
            self.white,
        )
        return self.replace(
            grid=grid[None], stretch=np.ones(len(self)), flux=flux, sigma=sigma, mask=mask
        )

    def filled(self) -> Array:
        """Return the flux interpolated linearly across its masked pixels."""
        return interpolate_gaps(self.flux.copy(), self.mask) if self.mask.any() else self.flux

    def with_velocity(self, velocity: ArrayLike) -> Self:
        """Return a batch with these velocities in km/s, wherever they are known and can apply.

        A spectrum in the rest frame keeps its velocity.
        """
        supplied = broadcast_per_star(velocity, len(self), "radial velocity")
        if self.shifted:
            return self
        unchanged = np.isnan(supplied)
        if frames := self.metadata.rv_frames:
            unchanged |= [frame == "source" for frame in frames]
        return self.replace(velocity=np.where(unchanged, self.velocity, supplied))


def _check_shapes(grid: Array, flux: Array) -> None:
    if flux.ndim > 2 or grid.shape[1] != flux.shape[1] or len(grid) not in (1, len(flux)):
        raise InputError(
            f"Flux of shape {flux.shape} does not match {grid.shape[1]} wavelengths. "
            "Give one spectrum, or a 2-D stack with one star to a row."
        )
    if not 2 <= grid.shape[1] <= MAX_PIXELS:
        raise InputError(
            f"A spectrum must have 2 to {MAX_PIXELS:,} pixels; this one has {grid.shape[1]:,}."
        )


def _has_valid_endpoints(grid: Array) -> bool:
    return min(grid[:, 0].tolist()) > 0 and max(grid[:, -1].tolist()) < np.inf


def _find_zero_runs(flux: Array) -> Array:
    zero = flux == 0
    if zero.any():
        pair = zero[:, 1:] & zero[:, :-1]
        zero[:, 0] = False
        zero[:, 1:] = pair
        zero[:, :-1] |= pair
    return zero
