"""Selection of a spectrum's HDU and columns: by the read options, by name, or by value."""

import re
from collections.abc import Mapping, Sequence
from enum import IntEnum
from pathlib import Path

import numpy as np

from stellarlsu.core.fits import HDU
from stellarlsu.errors import ReadError
from stellarlsu.numerics import Array
from stellarlsu.plugins.source import Source
from stellarlsu.readers._columns import Column, SpectrumColumns, read_wavelength_file
from stellarlsu.readers._errors import make_selection_error
from stellarlsu.readers._heuristics import (
    is_flux_error,
    is_index_sequence,
    is_nearly_monotonic,
    is_order_number,
)
from stellarlsu.readers._name_parsing import (
    AXIS_ROLES,
    FLUX_VARIANT_TOKENS,
    UNCERTAINTY_ROLES,
    parse_name,
)
from stellarlsu.readers._units import is_flux_density_unit, is_spectral_unit

_ROLES = ("wavelength", "flux", *UNCERTAINTY_ROLES, "mask", "good", "order")
# The columns associated with a flux. The roles within a group are alternatives.
_AUXILIARY_ROLE_GROUPS: tuple[tuple[str, ...], ...] = (
    UNCERTAINTY_ROLES,
    ("mask", "good"),
    ("order",),
)
_AMBIGUOUS_FLUX_MESSAGE = "Several columns could be the flux."


class FluxRank(IntEnum):
    """The precedence of a flux column; the lowest value is selected."""

    MAIN_UCD = 0
    STANDARD_NAME = 1
    VARIANT_NAME = 2
    AMBIGUOUS_NAME = 3


def get_requested_hdu(source: Source) -> HDU | None:
    """Return the HDU that ``source.hdu`` selects, or None if the option is unset.

    Raises a ReadError if the file is not FITS, or the HDU is missing or empty.
    """
    if source.hdu is None:
        return None
    if not source.is_fits:
        raise ReadError(f"Got hdu={source.hdu!r}, but the file is not FITS. Omit hdu.")
    hdu = source.fits.get(source.hdu)
    if hdu is None or not (hdu.is_image or hdu.columns):
        raise make_selection_error(
            source,
            f"Extension {source.hdu!r} is missing or empty.",
            suggested_hdu=next((hdu for hdu in source.fits if hdu.is_image or hdu.columns), None),
        )
    return hdu


def select_columns(
    source: Source,
    columns: Sequence[Column],
    defaults: Mapping[str, Column] | None = None,
    header_wavelength: Array | None = None,
) -> SpectrumColumns:
    """Assign ``columns`` to roles, or raise a ReadError that lists them.

    ``defaults`` maps roles to the columns that the format defines; ``source.columns`` overrides
    them. ``header_wavelength`` is the axis in Å, if the header defines it.
    """
    requested = _resolve_requested_columns(source, columns)
    overridden_roles = {
        role for group in _AUXILIARY_ROLE_GROUPS if requested.keys() & group for role in group
    }
    assigned = {
        role: column for role, column in (defaults or {}).items() if role not in overridden_roles
    }
    assigned = {
        role: column for role, column in (assigned | requested).items() if column is not None
    }
    unassigned = [column for column in columns if column not in assigned.values()]
    if "flux" not in assigned and (candidates := find_best_flux_columns(unassigned)):
        if len(candidates) > 1 and rank_flux_column(candidates[0]) is FluxRank.AMBIGUOUS_NAME:
            raise make_selection_error(
                source, _AMBIGUOUS_FLUX_MESSAGE, columns, suggested_flux=candidates[0]
            )
        assigned["flux"] = candidates[0]
    flux = assigned.get("flux")
    if "wavelength" not in assigned and (axis_column := _find_axis_by_name(unassigned, flux)):
        assigned["wavelength"] = axis_column
    unrecognized = [column for column in unassigned if not column.role]
    if "wavelength" not in assigned and header_wavelength is None:
        assigned["wavelength"], order = _infer_axis_and_order(source, columns, unrecognized, flux)
        if order is not None:
            assigned.setdefault("order", order)
    wavelength = assigned["wavelength"].values if "wavelength" in assigned else header_wavelength
    unrecognized = [column for column in unrecognized if column not in assigned.values()]
    if flux is None:
        flux = assigned["flux"] = _infer_flux(source, columns, unrecognized, wavelength)
        unrecognized.remove(flux)
    for group in _AUXILIARY_ROLE_GROUPS:
        if (requested.keys() | assigned.keys()).isdisjoint(group):
            assigned |= _find_auxiliary_columns(flux, columns, group)
    if (requested.keys() | assigned.keys()).isdisjoint(UNCERTAINTY_ROLES) and (
        error := _infer_error(flux, columns, unrecognized, wavelength)
    ):
        assigned["error"] = error
    return SpectrumColumns(**assigned)


def rank_flux_column(column: Column) -> FluxRank:
    """Rank a column with the role "flux" by its UCD and name."""
    tokens, tags = column.parsed_name.tokens, column.parsed_name.tags
    if "meta.main" in column.ucd:
        return FluxRank.MAIN_UCD
    if tokens & {"flux", "fluxes", "flam", "fnu"} and tags <= {"flam", "fnu"}:
        return FluxRank.STANDARD_NAME
    return FluxRank.VARIANT_NAME if tags <= FLUX_VARIANT_TOKENS else FluxRank.AMBIGUOUS_NAME


def find_best_flux_columns(columns: Sequence[Column]) -> list[Column]:
    """Return the columns with the role "flux" that tie for the best rank."""
    flux_columns = [column for column in columns if column.role == "flux"]
    best_rank = min(map(rank_flux_column, flux_columns), default=None)
    return [column for column in flux_columns if rank_flux_column(column) is best_rank]


def _resolve_requested_columns(
    source: Source, columns: Sequence[Column]
) -> dict[str, Column | None]:
    """Map each role in ``source.columns`` to its column, or to None if the role is disabled."""
    requested: dict[str, Column | None] = {}
    for role_name, key in source.columns.items():
        role = "error" if parse_name(role_name).role == "error" else role_name.lower()
        if role not in _ROLES:
            raise ReadError(f"Invalid role {role_name!r} in columns. Use {', '.join(_ROLES)}.")
        if matches := _match_columns(columns, key):
            requested[role] = matches[0]
        elif key is None or str(key).lower() in ("", "none"):
            requested[role] = None
        elif role == "wavelength" and (path := _resolve_path(source, str(key))):
            requested[role] = read_wavelength_file(path)
        else:
            reason = f"The file has no column {key!r} for the role {role!r}."
            raise make_selection_error(source, reason, columns)
    return requested


def _match_columns(columns: Sequence[Column], key: int | str | None) -> list[Column]:
    """Match ``key`` by index, by exact name, or else by name without case and unit."""
    if not isinstance(key, str):
        return [column for column in columns if column.index == key]
    if not key:
        return []
    exact_matches = [column for column in columns if column.name == key]
    pattern = re.compile(re.escape(key) + r"\s*([(\[].*)?", re.IGNORECASE)
    return exact_matches or [column for column in columns if pattern.fullmatch(column.name)]


def _resolve_path(source: Source, filename: str) -> Path | None:
    """Resolve ``filename`` against the source's directory, then the working directory."""
    paths = source.path.parent / filename, Path(filename).expanduser()
    return next((path for path in paths if path.is_file()), None)


def _find_axis_by_name(columns: Sequence[Column], flux: Column | None) -> Column | None:
    """Return the spectral axis whose tags best match the flux's, preferring linear wavelength."""
    flux_tags = flux.parsed_name.tags if flux else frozenset()

    def compute_sort_key(column: Column) -> tuple[int, ...]:
        tags = column.parsed_name.tags
        unmatched_tags = tags - flux_tags - {"air", "vac", "obs", "rest", "log", "ln"}
        is_frequency = column.role == "frequency"
        return len(unmatched_tags), -len(tags & flux_tags), is_frequency, "log" in tags

    candidates = (column for column in columns if column.role in AXIS_ROLES)
    return min(candidates, key=compute_sort_key, default=None)


def _infer_axis_and_order(
    source: Source, columns: Sequence[Column], unrecognized: list[Column], flux: Column | None
) -> tuple[Column, Column | None]:
    """Infer by value the wavelength column, and any order-number column that precedes it."""
    candidates = [
        column
        for column in unrecognized
        if column.is_unnamed or is_spectral_unit(column.declared_unit)
    ]
    # Two or three columns with arbitrary names, such as x and y, are assigned by position.
    if not candidates and len(columns) <= 3 and columns[0] in unrecognized:
        candidates = [columns[0]]
    order, reason = None, ""
    for column in candidates:
        if not column.is_numeric or (flux and _is_error_column(flux, column, None)):
            continue
        if flux is None and column.values.ndim == 1 and is_order_number(column.values):
            order = column
        elif is_index_sequence(column.values) and source.wavelength_unit is None:
            reason = f"The file has no wavelength scale: {column} is a pixel index."
        elif is_nearly_monotonic(column.values):
            return column, order
        elif flux is None and column.kind == "column":
            reason = reason or f"The file is not a spectrum: {column} is not monotonic."
            break
    reason = reason or "The file is not a spectrum, or its wavelength column is not recognized."
    raise make_selection_error(source, reason, columns)


def _infer_flux(
    source: Source, columns: Sequence[Column], unrecognized: list[Column], wavelength: Array | None
) -> Column:
    """Return the only candidate for the flux or, if all are unnamed, the first numeric one."""
    candidates = [column for column in unrecognized if is_flux_density_unit(column.declared_unit)]
    candidates = candidates or unrecognized
    if all(column.is_unnamed for column in candidates):
        candidates = [
            column
            for column in candidates
            if column.is_numeric and not is_index_sequence(column.values)
        ][:1]
    elif len(candidates) == 2 and _is_error_column(candidates[0], candidates[1], wavelength):
        candidates = candidates[:1]
    if len(candidates) > 1:
        raise make_selection_error(
            source, _AMBIGUOUS_FLUX_MESSAGE, columns, suggested_flux=candidates[0]
        )
    if not candidates or not (flux := candidates[0]).is_numeric:
        reason = "The file is not a spectrum, or its flux column is not recognized."
        raise make_selection_error(source, reason, columns)
    # The tolerance covers the relative difference of 3e-4 between air and vacuum wavelengths.
    if (
        wavelength is not None
        and wavelength.shape == flux.values.shape
        and np.allclose(flux.values, wavelength, rtol=1e-3, atol=0)
    ):
        reason = f"The flux candidate, {flux}, duplicates the wavelengths."
        raise make_selection_error(source, reason, columns)
    return flux


def _infer_error(
    flux: Column, columns: Sequence[Column], unrecognized: list[Column], wavelength: Array | None
) -> Column | None:
    """Infer the error column by value: the only match, or the first candidate if it matches."""
    # A column with an unrecognized name is a candidate only in a three-column table.
    candidates = [
        column
        for column in unrecognized
        if column.is_unnamed or (len(columns) == 3 and column.kind == "column")
    ]
    matches = [column for column in candidates if _is_error_column(flux, column, wavelength)]
    return matches[0] if len(matches) == 1 or (matches and matches[0] is candidates[0]) else None


def _is_error_column(flux: Column, candidate: Column, wavelength: Array | None) -> bool:
    are_numeric = flux.is_numeric and candidate.is_numeric
    return are_numeric and is_flux_error(flux.values, candidate.values, wavelength)


def _find_auxiliary_columns(
    flux: Column, columns: Sequence[Column], roles: Sequence[str]
) -> dict[str, Column]:
    """Map each of ``roles`` to the column whose tags associate it most closely with ``flux``."""
    flux_tags = flux.parsed_name.tags
    other_flux_tags = {column.parsed_name.tags for column in columns if column.role == "flux"}
    other_flux_tags.discard(flux_tags)

    def is_associated(column: Column) -> bool:
        tags = column.parsed_name.tags
        if "meta.main" in flux.ucd and "meta.main" in column.ucd:
            return True
        # A mask applies to every variant of the flux; an uncertainty only to its own variant.
        is_transferable = tags not in other_flux_tags or column.role not in UNCERTAINTY_ROLES
        return tags - flux_tags <= FLUX_VARIANT_TOKENS and is_transferable

    def compute_tag_distance(column: Column) -> tuple[int, int]:
        tags = column.parsed_name.tags
        return len(tags - flux_tags), -len(tags & flux_tags)

    candidates = [
        column
        for column in columns
        if column.role in roles and column is not flux and is_associated(column)
    ]
    min_distance = min(map(compute_tag_distance, candidates), default=None)
    return {
        column.role: column
        for column in reversed(candidates)
        if compute_tag_distance(column) == min_distance
    }
