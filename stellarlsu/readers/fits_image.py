"""Spectra in FITS images."""

import re
from collections import Counter
from functools import partial
from pathlib import Path, PurePosixPath

import numpy as np

from stellarlsu.core.batch import Batch
from stellarlsu.core.fits import HDU
from stellarlsu.errors import ReadError
from stellarlsu.numerics import Array
from stellarlsu.plugins.reader import Reader
from stellarlsu.plugins.source import Source
from stellarlsu.readers._assembly import assemble_spectra, check_pixel_count
from stellarlsu.readers._columns import Column, list_table_columns, read_wavelength_file
from stellarlsu.readers._dispersion import compute_wavelengths, find_spectral_axis
from stellarlsu.readers._errors import make_selection_error
from stellarlsu.readers._heuristics import is_flux_error, is_index_sequence, is_nearly_monotonic
from stellarlsu.readers._iraf import is_single_line_section
from stellarlsu.readers._metadata import ChainedHeader, add_header_metadata
from stellarlsu.readers._name_parsing import AXIS_ROLES, parse_name
from stellarlsu.readers._segments import combine_extensions
from stellarlsu.readers._selection import (
    FluxRank,
    find_best_flux_columns,
    get_requested_hdu,
    rank_flux_column,
    select_columns,
)

# The keys are values of astropy's UTYPE and of ESO's HDUCLAS3.
_ROLE_BY_UNCERTAINTY_TYPE = {
    **dict.fromkeys(("StdDevUncertainty", "RMSE"), "error"),
    **dict.fromkeys(("VarianceUncertainty", "MSE"), "variance"),
    **dict.fromkeys(("InverseVariance", "INVMSE"), "ivar"),
}
# A band is a row or plane that holds one array of a spectrum, such as its flux or error.
_MAX_BANDS = 16
# Beyond this count, unnamed rows are more likely separate stars than bands of one spectrum.
_MAX_UNNAMED_BANDS = 5
_BAND_KEYWORD_PREFIXES = ("BANDID", "ARRAY", "ROW", "COL")


class FITSImageReader(Reader):
    """Reads images whose wavelengths are in the header, a row, an extension or another file."""

    priority = -20
    follows_choices = True

    def identify(self, source: Source) -> bool:
        return bool(source.fits and _find_flux_hdus(source))

    def read(self, source: Source) -> Batch:
        if not (flux_hdus := _find_flux_hdus(source)):
            raise make_selection_error(source, "The file has no image with a wavelength scale.")
        batches = [_read_image_spectra(source, hdu, flux_hdus) for hdu in flux_hdus]
        if (batch := combine_extensions(source, batches)) is not None:
            return batch
        if flux_hdus[0].index == 0:
            # Read it again, so that ``source.origins`` describes the primary HDU.
            return _read_image_spectra(source, flux_hdus[0], flux_hdus)
        raise make_selection_error(
            source, "Several extensions could be the spectrum.", suggested_hdu=flux_hdus[0]
        )


def _make_extension_column(hdu: HDU, spectral_axis: int = 1) -> Column:
    uncertainty_types = hdu.get_text("UTYPE"), hdu.get_text("HDUCLAS3")
    role = next(filter(None, map(_ROLE_BY_UNCERTAINTY_TYPE.get, uncertainty_types)), None)
    # Some pipelines label an extension only in BUNIT: "Flux error (10^-17 erg/s/cm^2/Ang)".
    bunit = hdu.get_text("BUNIT")
    label = bunit if hdu.index and parse_name(bunit).unit else ""
    name = f"{hdu.name} {role}" if role and parse_name(hdu.name).role != role else hdu.name or label
    unit = parse_name(label).unit if parse_name(label).role else bunit
    return Column(
        hdu.index, name, partial(_read_pixels, hdu, spectral_axis), unit, kind="extension"
    )


def _read_pixels(hdu: HDU, spectral_axis: int) -> Array:
    """Return the image with the one-based FITS axis ``spectral_axis`` as its last array axis."""
    pixels = hdu.image()
    return pixels if spectral_axis == 1 else np.moveaxis(pixels, len(hdu.shape) - spectral_axis, -1)


def _find_flux_hdus(source: Source) -> list[HDU]:
    """Return the flux images that have wavelengths: one, or one per arm."""
    if (requested_hdu := get_requested_hdu(source)) is not None:
        return [requested_hdu] if requested_hdu.is_image else []
    images = [hdu for hdu in source.fits if hdu.is_image]
    if len(images) > 1 and (flux_key := source.columns.get("flux")) is not None:
        return [hdu for hdu in images if hdu is source.fits.get(flux_key)] or images[:1]
    if "wavelength" in source.columns or len(images) < 2:
        return [
            hdu for hdu in images[:1] if source.columns or _has_wavelengths(source, hdu, images)
        ]
    columns = {hdu: _make_extension_column(hdu) for hdu in images}
    candidates = [hdu for hdu in images if _has_wavelengths(source, hdu, images)]
    flux_columns = find_best_flux_columns([columns[hdu] for hdu in candidates])
    unrecognized = [hdu for hdu in candidates if columns[hdu].role in ("", "order")]
    has_primary_spectrum = any(hdu.index == 0 and find_spectral_axis(hdu) for hdu in unrecognized)
    if flux_columns and not (
        has_primary_spectrum and rank_flux_column(flux_columns[0]) > FluxRank.STANDARD_NAME
    ):
        return [hdu for hdu in candidates if columns[hdu] in flux_columns]
    # An unnamed image with an earlier image's dispersion solution is auxiliary (error or sky).
    first_hdu_by_dispersion = {_get_dispersion_key(hdu): hdu for hdu in reversed(unrecognized)}
    arms = [
        hdu
        for hdu in unrecognized
        if hdu in first_hdu_by_dispersion.values()
        or (columns[hdu].name and not has_primary_spectrum)
    ]
    return [hdu for hdu in arms if len(hdu.shape) == len(arms[0].shape)]


def _get_dispersion_key(hdu: HDU) -> tuple[object, ...]:
    return (hdu.get("CRVAL1"), hdu.get("WAT2_001")) if find_spectral_axis(hdu) else ()


def _has_wavelengths(source: Source, hdu: HDU, images: list[HDU]) -> bool:
    if (
        find_spectral_axis(hdu)
        or hdu.get_text("WAVE")
        or _find_bands_with_wavelength(hdu) is not None
    ):
        return True
    candidates = [
        _make_extension_column(other)
        for other in images
        if other is not hdu and _has_compatible_shape(other, hdu)
    ]
    candidates += _find_table_axis_columns(source, hdu)
    return any(
        column.role in AXIS_ROLES or (column.is_unnamed and _is_wavelength_array(column.values))
        for column in candidates
    )


def _find_table_axis_columns(source: Source, hdu: HDU) -> list[Column]:
    """Return the spectral axis columns of the tables that have one row per pixel of ``hdu``."""
    return [
        column
        for table in source.fits
        if table.columns and table.shape[0] == hdu.shape[-1]
        for column in list_table_columns(table)
        if column.role in AXIS_ROLES
    ]


def _has_compatible_shape(hdu: HDU, flux_hdu: HDU) -> bool:
    """Return whether ``hdu`` has the shape of ``flux_hdu`` or of one of its rows."""
    return hdu.shape in (flux_hdu.shape, flux_hdu.shape[-1:], (1, flux_hdu.shape[-1]))


def _is_wavelength_array(values: Array) -> bool:
    row = values.reshape(-1, values.shape[-1])[0]
    return len(row) > _MAX_BANDS and is_nearly_monotonic(row) and not is_index_sequence(row)


def _find_bands_with_wavelength(hdu: HDU) -> Array | None:
    """Return the image with its band axis first if band 0 holds wavelengths, or else None."""
    if len(hdu.shape) not in (2, 3):
        return None
    band_axes = [axis for axis, length in enumerate(hdu.shape) if 1 < length <= _MAX_BANDS]
    if not band_axes and len(hdu.shape) == 2 and hdu.shape[0] > 1:
        band_axes = [0]
    for axis in band_axes:
        bands = np.moveaxis(hdu.image(), axis, 0)
        # Band 0 must be monotonic in every order, and band 1 must not be wavelengths too.
        if (
            _is_wavelength_array(bands[0])
            and is_nearly_monotonic(bands[0])
            and not _is_similar_wavelength_array(bands[1], bands[0])
        ):
            return bands
    return None


def _is_similar_wavelength_array(values: Array, wavelength: Array) -> bool:
    """Return whether ``values`` are wavelengths within a factor of 2 of ``wavelength``."""
    return _is_wavelength_array(values) and 0.5 < np.nanmax(values) / np.nanmax(wavelength) < 2


def _read_image_spectra(source: Source, hdu: HDU, flux_hdus: list[HDU]) -> Batch:
    axis = find_spectral_axis(hdu)
    check_pixel_count(hdu.shape[-(axis or 1)])
    header_wavelength = compute_wavelengths(source, hdu, axis) if axis else None
    columns, defaults = _split_into_bands(source, hdu, axis), {}
    if not columns:
        related_hdus = _find_related_hdus(source, hdu, flux_hdus)
        columns = [_make_extension_column(related, axis or 1) for related in related_hdus]
        defaults["flux"] = next(column for column in columns if column.index == hdu.index)
        columns += [] if axis else _find_table_axis_columns(source, hdu)
    elif axis and not find_best_flux_columns(columns):
        defaults["flux"] = next((column for column in columns if not column.role), columns[0])
    if not axis and (wave_card := hdu.get_text("WAVE")) and "wavelength" not in source.columns:
        defaults["wavelength"] = read_wavelength_file(_find_wavelength_file(source, wave_card))
    selected = select_columns(source, columns, defaults, header_wavelength)
    if sum(length > 1 for length in selected.flux.values.shape) > 2:
        raise ReadError(
            f"The flux is a data cube of shape {selected.flux.values.shape}. "
            "Extract the star's one-dimensional spectrum."
        )
    batch = assemble_spectra(source, selected, header_wavelength).batch
    header = ChainedHeader(hdu, source.fits[0])
    return add_header_metadata(source, batch, header, selected.wavelength, columns)


def _find_related_hdus(source: Source, hdu: HDU, flux_hdus: list[HDU]) -> list[HDU]:
    """Return ``hdu`` and the images that may hold its wavelengths, uncertainty and mask."""
    images = [image for image in source.fits if image.is_image]
    if source.columns:
        return images
    name_counts = Counter(image.name for image in images)
    auxiliary_hdus = set(images) - set(flux_hdus)
    return [
        image
        for image in images
        if image is hdu
        or (
            image in auxiliary_hdus
            and _has_compatible_shape(image, hdu)
            and (name_counts[image.name] == 1 or image.get("EXTVER", 1) == hdu.get("EXTVER", 1))
        )
    ]


def _split_into_bands(source: Source, hdu: HDU, spectral_axis: int | None) -> list[Column]:
    """Return one column per band, or an empty list if the rows or planes are not bands."""
    if len(hdu.shape) < 2:
        return []
    bands = None if spectral_axis else _find_bands_with_wavelength(hdu)
    has_wavelength_band = bands is not None
    if bands is None:
        bands = _read_pixels(hdu, spectral_axis or 1)
    labels = _read_band_labels(hdu, bands)
    units = [hdu.get_text("YUNITS") or hdu.get_text("BUNIT")] * len(bands)
    if has_wavelength_band:
        units[0] = hdu.get_text("XUNITS")
        if hdu.get("XUNITS") and not labels:  # Spextool's layout.
            labels = ["wavelength", "flux", "error"][: len(bands)]
    names = labels + [""] * (len(bands) - len(labels))
    columns = [
        Column(index, name, partial(bands.__getitem__, index), unit, kind="row")
        for index, (name, unit) in enumerate(zip(names, units, strict=True))
    ]
    is_single_image = source.hdu is not None or sum(other.is_image for other in source.fits) == 1
    selects_by_index = any(isinstance(key, int) for key in source.columns.values())
    if labels or (is_single_image and selects_by_index):
        return columns
    if has_wavelength_band and bands.ndim == 2 and len(bands) > _MAX_UNNAMED_BANDS:
        raise make_selection_error(
            source, "Several rows could be the flux.", columns, suggested_flux=columns[1]
        )
    return columns if has_wavelength_band or _has_error_band(source, hdu, columns) else []


def _read_band_labels(hdu: HDU, bands: Array) -> list[str]:
    """Return the header's label for each band, or an empty list if it labels no bands."""
    for prefix in _BAND_KEYWORD_PREFIXES:
        if hdu.get(f"{prefix}1") is None:
            continue
        values = [
            hdu.get_text(f"{prefix}{index + 1}") for index in range(min(len(bands), _MAX_BANDS))
        ]
        # A description of the extraction may follow the label: "sigma - background fit, ...".
        labels = [re.split(r" - |[:,]", value)[0].strip() for value in values]
        if prefix != "BANDID":
            return labels if any(parse_name(label).role for label in labels) else []
        # IRAF stores bands on axis 3 and apertures on axis 2, unless a section removed that axis.
        has_apertures = hdu.get("APNUM2") is not None or hdu.get_text("CTYPE2") == "MULTISPE"
        if bands.ndim == 3 or is_single_line_section(hdu) or (all(labels) and not has_apertures):
            return labels
    return []


def _has_error_band(source: Source, hdu: HDU, rows: list[Column]) -> bool:
    """Return whether unnamed ``rows`` are a flux and its error, rather than separate stars."""
    if not 1 < len(rows) <= _MAX_UNNAMED_BANDS or hdu.get("APNUM2") or hdu.get("WAT2_002"):
        return False
    error_row = next((row for row in rows[1:] if is_flux_error(rows[0].values, row.values)), None)
    if error_row is not None and len(rows) > 2:
        reason = f"The header labels no rows, but {error_row} resembles the error of row 0."
        raise make_selection_error(source, reason, rows, suggested_flux=rows[0])
    return error_row is not None


def _find_wavelength_file(source: Source, wave_card: str) -> Path:
    """Search the path in ``wave_card``, then the source's directory and its two ancestors."""
    directory, filename = source.path.absolute().parent, PurePosixPath(wave_card).name
    search_directories = directory, *directory.parents[:2]
    for path in directory / wave_card, *(parent / filename for parent in search_directories):
        for candidate in path, Path(f"{path}.gz"):
            if candidate.is_file():
                return candidate
    raise ReadError(
        f"The file has no wavelength scale: its WAVE card names {filename}, which was not found. "
        'Copy that file to the same directory, or pass its path as columns={"wavelength": ...} '
        "(--spectrum-column wavelength=...)."
    )
