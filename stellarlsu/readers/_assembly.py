"""Conversion of the selected columns to a batch: units, uncertainties, masks and orientation."""

import numpy as np

from stellarlsu.core.batch import MAX_PIXELS, Batch
from stellarlsu.core.flux import F_NU, to_flambda
from stellarlsu.errors import ReadError
from stellarlsu.numerics import Array
from stellarlsu.plugins.source import Source
from stellarlsu.readers._columns import Column, SpectrumColumns
from stellarlsu.readers._heuristics import infer_mask_inversion
from stellarlsu.readers._splitting import (
    AssembledSpectra,
    PixelArrays,
    group_multiple_rows,
    split_single_row,
)
from stellarlsu.readers._units import (
    compute_conversion_factor,
    convert_to_angstroms,
    normalize_flux_unit,
)

# In Å, from gamma rays to radio waves.
_MIN_WAVELENGTH, _MAX_WAVELENGTH = 1e-6, 1e13
# In a column with one of these tokens, 0 always means valid. A plain "mask" has either polarity.
_QUALITY_FLAG_TOKENS = frozenset(("dq", "qual", "bad", "badpix", "bpm", "and"))


def check_pixel_count(pixel_count: int) -> None:
    """Raise a ReadError if ``pixel_count`` exceeds the limit, before any array is allocated."""
    if pixel_count > MAX_PIXELS:
        raise ReadError(f"The spectrum has more than {MAX_PIXELS:,} pixels. Trim or rebin it.")


def assemble_spectra(
    source: Source,
    columns: SpectrumColumns,
    header_wavelength: Array | None = None,
    star_ids: Array | None = None,
) -> AssembledSpectra:
    """Build a batch of flux per unit wavelength from ``columns``.

    ``header_wavelength`` is the header's dispersion solution in Å; it is one-dimensional if one
    formula applies to all rows. ``star_ids`` identifies the star of each table row.
    """
    if columns.wavelength is not None:
        wavelength = _read_wavelength(source, columns.wavelength)
    else:
        wavelength = np.asarray(header_wavelength)
    has_analytic_grid = columns.wavelength is None and wavelength.ndim == 1
    flux = _get_numeric_values(columns.flux)
    source.origins["flux"] = str(columns.flux)
    sigma = _read_sigma(source, columns, flux)
    pixels = PixelArrays(flux, sigma, _read_mask(source, columns, flux, sigma))
    # specutils writes a stack transposed: one row per pixel, and one cell element per star.
    is_transposed = (
        header_wavelength is None
        and (wavelength.ndim, flux.ndim) == (1, 2)
        and len(flux) == len(wavelength)
        and (columns.flux.kind == "column" or flux.shape[1] != len(wavelength))
    )
    if wavelength.shape == flux.shape == (len(wavelength), 1):
        wavelength, is_transposed = wavelength.T, True
    pixel_count = wavelength.shape[-1]
    check_pixel_count(pixel_count)
    if pixel_count < 2:
        raise ReadError("The file is not a spectrum: it has fewer than 2 pixels.")
    flux_pixel_count = flux.shape[0 if is_transposed else -1]
    if flux_pixel_count != pixel_count or wavelength.size not in (pixel_count, flux.size):
        raise ReadError(
            f"The flux shape {flux.shape} does not match the wavelength shape {wavelength.shape}."
        )
    pixels = pixels.map_arrays(
        lambda array: (array.T if is_transposed else array).reshape(-1, pixel_count)
    )
    if has_analytic_grid:
        spectra = AssembledSpectra(pixels.create_batch(wavelength))
    elif flux.size == pixel_count:
        spectra = split_single_row(source, wavelength.ravel(), pixels, columns.order, star_ids)
    else:
        wavelength = wavelength.reshape(-1, pixel_count)
        spectra = group_multiple_rows(source, wavelength, pixels, columns.order, star_ids)
    _check_wavelength_range(spectra.batch)
    return spectra._replace(batch=_convert_to_flambda(spectra.batch, columns.flux))


def _check_wavelength_range(batch: Batch) -> None:
    minimum, maximum = batch.grid[:, 0].min(), batch.grid[:, -1].max()
    if not _MIN_WAVELENGTH < minimum <= maximum < _MAX_WAVELENGTH:
        raise ReadError(
            f"Wavelength range {minimum:g} to {maximum:g} Å is invalid (limits "
            f"{_MIN_WAVELENGTH:g} to {_MAX_WAVELENGTH:g} Å). Check the file's wavelength scale "
            "and wavelength_unit."
        )


def _get_numeric_values(column: Column) -> Array:
    if column.values.dtype.kind not in "biuf":
        raise ReadError(f"The file is not a spectrum: {column} is not numeric.")
    return column.values


def _read_wavelength(source: Source, column: Column) -> Array:
    """Return a linear or logarithmic spectral axis as wavelengths in Å."""
    values, unit = np.asarray(_get_numeric_values(column), float), column.declared_unit
    tokens = column.parsed_name.tokens if column.kind != "file" else frozenset()
    if tokens & {"log", "ln"} or unit.lower().startswith("log"):
        with np.errstate(over="ignore"):
            values = np.where(values == 0, np.nan, (np.e if "ln" in tokens else 10.0) ** values)
        unit = "" if unit.lower().startswith(("log", "ln")) else unit
    if column.role == "frequency" and not unit and source.wavelength_unit is None:
        raise ReadError(f"The frequency {column} has no unit. Specify wavelength_unit.")
    source.origins["wavelength"] = str(column)
    return convert_to_angstroms(source, values, unit)


def _read_sigma(source: Source, columns: SpectrumColumns, flux: Array) -> Array | None:
    """Return the standard deviation, in the flux's unit, from the first usable column."""
    for role, column, exponent in (
        ("ivar", columns.ivar, -0.5),
        ("variance", columns.variance, 0.5),
        ("error", columns.error, 1),
    ):
        if column is None or not _check_column_shape(source, role, column, flux):
            continue
        sigma = _get_numeric_values(column)
        if exponent != 1:
            with np.errstate(divide="ignore", invalid="ignore"):
                sigma = sigma.astype(float) ** exponent
        # An all-zero column is a placeholder. Testing the central pixel first avoids a full scan.
        if 0 < sigma.flat[sigma.size // 2] < np.inf or ((sigma > 0) & (sigma < np.inf)).any():
            is_inferred = not column.role and role not in source.columns
            reason = "is consistent with the flux noise" if is_inferred else f"holds the {role}"
            source.origins["errors"] = f"{column} {reason}"
            if exponent != 1:
                return sigma
            factor = compute_conversion_factor(column.declared_unit, columns.flux.declared_unit)
            return sigma if factor == 1 else sigma * factor
    # An inverse variance with no positive value masks every pixel.
    return np.zeros(flux.shape) if columns.ivar and not columns.error else None


def _check_column_shape(source: Source, role: str, column: Column, flux: Array) -> bool:
    """Return whether ``column`` has the flux's shape; raise if not and ``role`` was requested."""
    if column.values.shape != flux.shape and role in source.columns:
        raise ReadError(
            f"The {role} {column} has shape {column.values.shape}, but the flux has {flux.shape}."
        )
    return column.values.shape == flux.shape


def _read_mask(
    source: Source, columns: SpectrumColumns, flux: Array, sigma: Array | None
) -> Array | None:
    """Return the union of the flag columns, as a mask that is True for invalid pixels."""
    mask = None
    for role, column in ("good", columns.good), ("mask", columns.mask):
        if column is None or not _check_column_shape(source, role, column, flux):
            continue
        flags, is_inverted = _get_numeric_values(column), role == "good"
        if flags.dtype.kind == "f":  # An empty cell, parsed as NaN, is an unset flag.
            if np.isnan(flags).all():
                continue
            flags = np.nan_to_num(flags)
        has_known_polarity = (
            role == "good"
            or "mask" in source.columns
            or column.ucd
            or column.parsed_name.tokens & _QUALITY_FLAG_TOKENS
        )
        if not has_known_polarity:
            is_inverted = _is_mask_inverted(column, flags, flux, sigma)
        column_mask = flags <= 0 if is_inverted else flags != 0
        mask = column_mask if mask is None else mask | column_mask
        source.origins["mask"] = f"{column}, in which 0 is {'bad' if is_inverted else 'good'}"
    return mask


def _is_mask_inverted(column: Column, flags: Array, flux: Array, sigma: Array | None) -> bool:
    valid_mask = np.isfinite(flux) if sigma is None else np.isfinite(flux + sigma) & (sigma > 0)
    if (is_inverted := infer_mask_inversion(flags, ~valid_mask)) is None:
        raise ReadError(
            f"The polarity of {column} is ambiguous: {np.mean(flags != 0):.0%} of its values are "
            f'1. Pass columns={{"good": "{column.name}"}} if 1 marks valid pixels, or '
            f'columns={{"mask": "{column.name}"}} if not (--spectrum-column good={column.name}).'
        )
    return is_inverted


def _convert_to_flambda(batch: Batch, flux_column: Column) -> Batch:
    """Convert to flux per unit wavelength, by the column's unit or else its name."""
    unit, tokens = normalize_flux_unit(flux_column.declared_unit), flux_column.parsed_name.tokens
    if not unit and "fnu" in tokens:
        return to_flambda(batch.replace(flux_unit=F_NU)).replace(flux_unit="")
    return to_flambda(batch.replace(flux_unit=unit or ("mag(AB)" if "abmag" in tokens else "")))
