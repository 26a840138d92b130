"""Conversion between specutils objects and batches.

Fields that a `~specutils.Spectrum` lacks are stored in its ``meta``: "medium", "rest_frame",
"resolving_power", "radial_velocity" (one for each star of a stack), identifiers, "piece", "ra",
"dec", "mjd", "rv_frame", and the header cards that were kept, as "card:NAME".
"""

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any

import astropy.units as u
import numpy as np
from astropy.io import fits
from astropy.nddata import InverseVariance, StdDevUncertainty, VarianceUncertainty
from specutils import Spectrum, SpectrumCollection, SpectrumList

from stellarlsu.core.batch import Batch
from stellarlsu.core.conventions import convert_to_unit, parse_frame, parse_medium
from stellarlsu.core.identifiers import IDENTIFIERS
from stellarlsu.core.metadata import RowMetadata, format_card_key
from stellarlsu.core.rechunk import concatenate
from stellarlsu.errors import InputError
from stellarlsu.numerics import Array

_KMS = u.km / u.s
_INFO_KEYS = (*IDENTIFIERS, "object", "piece", "ra", "dec", "mjd", "rv_frame")
_SIGMA_EXPONENTS = {StdDevUncertainty: 1, VarianceUncertainty: 2, InverseVariance: -2}


def is_spectrum(value: object) -> bool:
    """Return whether a value is one specutils object with a flux array."""
    return isinstance(value, Spectrum | SpectrumCollection)


def to_batch(spectrum: Spectrum | SpectrumCollection) -> Batch:
    """Convert a spectrum, a stack or a collection to a batch, without unnecessary copies."""
    return Stack(spectrum).to_batch()


class Stack:
    """Views of a specutils object's arrays, with one spectrum to a row.

    ``keep`` names what to take from ``meta``, or from the FITS header that specutils leaves there.
    """

    def __init__(self, spectrum: Spectrum | SpectrumCollection, keep: Iterable[str] = ()) -> None:
        if not is_spectrum(spectrum):
            raise InputError(
                f"Expected a specutils Spectrum, not {type(spectrum).__name__}. "
                "Build one with Spectrum(flux=..., spectral_axis=...)."
            )
        flux, uncertainty = spectrum.flux, spectrum.uncertainty
        if flux.ndim > 2:
            raise InputError(f"The flux has {flux.ndim} axes. Reshape it to one star to a row.")
        # A collection reports the spectral axis of its members, and always stacks them as rows.
        is_stack = flux.ndim == 2 and isinstance(spectrum, Spectrum)
        is_transposed = is_stack and spectrum.spectral_axis_index == 0

        def to_rows(array: Any) -> Array:
            broadcast = np.broadcast_to(array, flux.shape) if np.ndim(array) < flux.ndim else array
            return np.atleast_2d(broadcast.T if is_transposed else broadcast)

        self.flux, self.flux_unit = to_rows(flux.value), flux.unit.to_string()
        self.mask = None if spectrum.mask is None else to_rows(np.asarray(spectrum.mask))
        self.noise, self.exponent, self.noise_scale = None, 1, 1.0
        if uncertainty is not None and uncertainty.array is not None:
            self.noise, self.exponent = to_rows(uncertainty.array), _get_sigma_exponent(uncertainty)
            if uncertainty.unit is not None:
                self.noise_scale = _exponentiate_unit(uncertainty.unit, 1 / self.exponent).to(
                    flux.unit
                )
        self.wavelength = np.atleast_2d(_convert_to_angstroms(spectrum.spectral_axis))
        star_count = len(self.flux)
        metas = spectrum.meta if isinstance(spectrum.meta, list) else [spectrum.meta or {}]
        axis_velocity = _get_axis_velocity(spectrum)
        self.shifted = (
            all(meta.get("rest_frame") for meta in metas) and np.isnan(axis_velocity).all()
        )
        meta_velocities = [_get_meta_velocity(meta) for meta in metas]
        velocity = np.where(np.isnan(axis_velocity), np.concatenate(meta_velocities), axis_velocity)
        self.velocity = _broadcast_or_discard(velocity, star_count)
        resolving_powers = np.hstack([meta.get("resolving_power", np.nan) for meta in metas])
        self.resolving_power = _broadcast_or_discard(resolving_powers.astype(float), star_count)
        media = {_get_meta_medium(meta) or _get_wcs_medium(spectrum) for meta in metas}
        if len(media) > 1:
            raise InputError("The collection mixes air and vacuum. Pass its spectra as a list.")
        self.medium = media.pop()
        self.info = _extract_info(metas, keep, star_count)

    @property
    def metadata(self) -> RowMetadata:
        """A typed view of ``info``."""
        return RowMetadata(self.info, len(self.flux))

    def to_batch(self, rows: slice = slice(None)) -> Batch:
        """Validate and convert some of the rows."""
        noise: dict[str, Any] = {}
        if self.noise is not None:
            values = self.noise[rows]
            if self.exponent == 2:
                values = np.sqrt(np.maximum(values, 0))
            noise = {"ivar" if self.exponent == -2 else "sigma": values}
        batch = Batch.create(
            self.wavelength if len(self.wavelength) == 1 else self.wavelength[rows],
            self.flux[rows],
            mask=None if self.mask is None else self.mask[rows],
            velocity=self.velocity[rows],
            resolving_power=self.resolving_power[rows],
            medium=self.medium,
            flux_unit=self.flux_unit,
            info={key: values[rows] for key, values in self.info.items()},
            **noise,
        )
        if batch.sigma is not None and self.noise_scale != 1:
            batch = batch.replace(sigma=batch.sigma * batch.sigma.dtype.type(self.noise_scale))
        return batch.replace(shifted=bool(self.shifted))


def _extract_info(
    metas: list[dict[str, Any]], keep: Iterable[str], row_count: int
) -> dict[str, list[Any]]:
    info = {}
    # A shifted spectrum keeps the frame of the velocity that was removed.
    frames = [None if meta.get("rest_frame") else parse_frame(_get_header(meta)) for meta in metas]
    if any(frames):
        info["rv_frame"] = frames if len(frames) == row_count else frames[:1] * row_count
    for key in _INFO_KEYS:
        if any(key in meta for meta in metas):
            values = _flatten_values([_strip_unit(key, meta.get(key)) for meta in metas])
            if len(values) == row_count:
                info[key] = values
    for name in keep:
        values = _flatten_values([_get_card(meta, name) for meta in metas])
        info[format_card_key(name)] = values if len(values) == row_count else values[:1] * row_count
    return info


def _strip_unit(key: str, value: Any) -> Any:
    """Convert a coordinate to degrees or a date to MJD; None if that is not possible."""
    if key not in ("ra", "dec", "mjd") or value is None:
        return value
    try:
        return u.Quantity(getattr(value, "mjd", value), u.day if key == "mjd" else u.deg).value
    except TypeError, ValueError:
        return None


def _get_card(meta: dict[str, Any], name: str) -> Any:
    return meta.get(format_card_key(name), meta.get(name, _get_header(meta).get(name)))


def _get_header(meta: dict[str, Any]) -> Any:
    """Return the FITS header that specutils reads into meta, and writes from it."""
    return header if hasattr(header := meta.get("header"), "get") else {}


def _get_meta_medium(meta: dict[str, Any]) -> str:
    return meta.get("medium") or parse_medium(_get_header(meta))[0]


def _flatten_values(values: list[Any]) -> list[Any]:
    return np.concatenate([np.atleast_1d(np.asarray(value, object)) for value in values]).tolist()


def _broadcast_or_discard(values: Array, star_count: int) -> Array:
    # Slicing a stack copies its meta unsliced, so the values no longer correspond to rows.
    has_valid_length = len(values) in (1, star_count)
    return np.broadcast_to(values, star_count) if has_valid_length else np.full(star_count, np.nan)


def _get_sigma_exponent(uncertainty: Any) -> int:
    for uncertainty_type, exponent in _SIGMA_EXPONENTS.items():
        if isinstance(uncertainty, uncertainty_type):
            return exponent
    raise InputError(
        "The uncertainty has no known type. Wrap it in StdDevUncertainty, "
        "VarianceUncertainty or InverseVariance."
    )


def _convert_to_angstroms(axis: u.Quantity) -> Array:
    try:
        return axis.unit.to(u.AA, axis.value, u.spectral())
    except u.UnitsError:
        raise InputError(
            f"The spectral axis is in {axis.unit}. Give it a unit of wavelength or frequency."
        ) from None


def _get_axis_velocity(spectrum: Spectrum | SpectrumCollection) -> Array:
    quantity = getattr(spectrum.spectral_axis, "radial_velocity", None)
    if quantity is None:
        return np.full(1, np.nan)
    velocity = convert_to_unit(quantity, "km/s", "The radial velocity").ravel()
    # specutils reports an unknown velocity as zero.
    return np.where(velocity == 0, np.nan, velocity)


def _get_meta_velocity(meta: dict[str, Any]) -> Array:
    if meta.get("radial_velocity") is None:
        at_rest = meta.get("rest_frame") or parse_frame(_get_header(meta)) == "source"
        return np.full(1, 0.0 if at_rest else np.nan)
    return convert_to_unit(meta["radial_velocity"], "km/s", 'meta["radial_velocity"]').ravel()


def _get_wcs_medium(spectrum: Spectrum | SpectrumCollection) -> str:
    # Slicing a spectrum replaces its FITS WCS, and leaves the original in meta.
    original = spectrum.meta.get("original_wcs") if isinstance(spectrum.meta, dict) else None
    wcs_objects = [getattr(wcs, "wcs", None) for wcs in (spectrum.wcs, original)]
    axis_types = [name for wcs_object in wcs_objects for name in getattr(wcs_object, "ctype", ())]
    return "air" if any(name.startswith("AWAV") for name in axis_types) else ""


def to_spectra(batch: Batch) -> Spectrum | SpectrumList:
    """Build one spectrum, a stack of stars on one grid, or else a list with each row."""
    if len(batch.grid) == 1 and len(batch.star_starts()) == len(batch):
        return _to_spectrum_with_header(batch)
    return SpectrumList(
        _to_spectrum_with_header(_remove_padding(batch[row : row + 1])) for row in range(len(batch))
    )


def _to_spectrum_with_header(batch: Batch) -> Spectrum:
    spectrum = to_spectrum(batch)
    spectrum.meta["header"] = _add_frame_cards(fits.Header(), batch)
    return spectrum


def _add_frame_cards(header: fits.Header, batch: Batch) -> fits.Header:
    """Record the medium and the rest frame in a header, since specutils writes no other meta."""
    if batch.medium:
        header["AIRORVAC"] = batch.medium[:3]
    if batch.shifted or set(batch.metadata.rv_frames or ()) == {"source"}:
        header["SPECSYS"] = "SOURCE"
    return header


def _remove_padding(row: Batch) -> Batch:
    """Remove the padding of a one-row batch."""
    pixels = np.s_[:, : row.pixel_counts[0]]
    sigma = None if row.sigma is None else row.sigma[pixels]
    return row.replace(
        grid=row.grid[pixels], flux=row.flux[pixels], mask=row.mask[pixels], sigma=sigma
    )


def to_spectrum(batch: Batch, like: Spectrum | None = None) -> Spectrum:
    """Build a spectrum or a stack, with the metadata and kind of uncertainty of ``like``."""
    batch = _resample_to_shared_axis(batch)
    is_single = len(batch) == 1 and (like is None or like.data.ndim == 1)
    rows = 0 if is_single else slice(None)
    meta = dict(like.meta) if like is not None and isinstance(like.meta, dict) else {}
    for key in ("medium", "rest_frame", "radial_velocity", "resolving_power"):
        meta.pop(key, None)
    meta = {key: values[rows] for key, values in batch.info.items()} | meta
    if isinstance(meta.get("header"), fits.Header):
        meta["header"] = _add_frame_cards(meta["header"].copy(), batch)
    velocity = None
    if batch.shifted:
        meta |= {"rest_frame": True, "radial_velocity": batch.velocity[rows] * _KMS}
    elif (batch.velocity == batch.velocity[0]).all() and batch.velocity[0] != 0:
        velocity = batch.velocity[0] * _KMS
    elif np.isfinite(batch.velocity).any():
        meta["radial_velocity"] = batch.velocity[rows] * _KMS
    if batch.medium:
        meta["medium"] = batch.medium
    if np.isfinite(batch.resolving_power).any():
        meta["resolving_power"] = batch.resolving_power[rows]
    unit, uncertainty = u.Unit(batch.flux_unit), None
    if batch.sigma is not None:
        uncertainty_type: Any = type(getattr(like, "uncertainty", None))
        uncertainty_type = (
            uncertainty_type if uncertainty_type in _SIGMA_EXPONENTS else StdDevUncertainty
        )
        exponent = _SIGMA_EXPONENTS[uncertainty_type]
        values = batch.sigma[rows]
        if exponent != 1:
            # Use the input's precision, since the square of a flux in cgs overflows float32.
            dtype = np.result_type(like.uncertainty.array, values)  # type: ignore[union-attr]
            with np.errstate(divide="ignore"):
                values = (np.square if exponent == 2 else np.reciprocal)(values, dtype=dtype)
            values = values if exponent == 2 else np.square(values, out=values)
        uncertainty = uncertainty_type(
            _copy_if_shared(values, like), unit=_exponentiate_unit(unit, exponent), copy=False
        )
    axis = {"spectral_axis": batch.wavelength[0] << u.AA, "radial_velocity": velocity}
    if like is not None and _has_same_axis(like, batch, velocity):
        # Building the WCS again would be most of the cost of one star.
        axis = {"spectral_axis": like.spectral_axis.copy(), "wcs": like.wcs}
    return Spectrum(
        flux=_copy_if_shared(batch.flux[rows], like) << unit,
        spectral_axis_index=0 if is_single else 1,
        **axis,
        uncertainty=uncertainty,
        mask=batch.mask[rows].copy(),
        meta=meta,
    )


def _copy_if_shared(values: Array, like: Spectrum | None) -> Array:
    """Copy an array if it may share memory with the flux or uncertainty of ``like``."""
    sources = () if like is None else (like.data, getattr(like.uncertainty, "array", None))
    return (
        values.copy() if any(np.may_share_memory(values, source) for source in sources) else values
    )


@lru_cache(maxsize=64)
def _exponentiate_unit(unit: u.UnitBase, exponent: float) -> u.UnitBase:
    return unit**exponent


def _has_same_axis(like: Spectrum, batch: Batch, velocity: u.Quantity | None) -> bool:
    axis, axis_velocity = like.spectral_axis, _get_axis_velocity(like)[0]
    return bool(
        axis.unit == u.AA
        and like.spectral_axis_index == like.data.ndim - 1
        and not _get_wcs_medium(like)
        and (np.isnan(axis_velocity) if velocity is None else axis_velocity == velocity.value)
        and np.array_equal(axis.value, batch.wavelength[0])
    )


def _resample_to_shared_axis(batch: Batch) -> Batch:
    """Resample stars whose wavelengths differ, since a stack has one spectral axis."""
    if len(batch.grid) == 1 and (batch.stretch == batch.stretch[0]).all():
        return batch
    return batch.resampled(batch.grid[0])


def map_spectra(function: Callable[[Spectrum], Spectrum], batch: Batch) -> Batch:
    """Apply a function of one spectrum to each star, restoring the metadata that it drops."""
    results = [to_batch(function(to_spectrum(batch[i : i + 1]))) for i in range(len(batch))]
    mapped = concatenate(results)
    resolving_power = mapped.resolving_power
    return mapped.replace(
        flux=mapped.flux.astype(batch.flux.dtype, copy=False),
        sigma=None if mapped.sigma is None else mapped.sigma.astype(batch.flux.dtype, copy=False),
        velocity=np.where(np.isnan(mapped.velocity), batch.velocity, mapped.velocity),
        resolving_power=np.where(np.isnan(resolving_power), batch.resolving_power, resolving_power),
        medium=mapped.medium or batch.medium,
        shifted=mapped.shifted or batch.shifted,
        white=batch.white,
        info=batch.info,
        context=batch.context,
    )
