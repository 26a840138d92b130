"""Mapping a catalog's column names to labels, errors, keys and velocities."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress

from stellarlsu.errors import LabelError
from stellarlsu.io.column_names import normalize_name, split_unit

DEFAULT_LABELS = ("teff", "logg", "feh")

# In order of preference, normalized by `normalize_name`.
_LOG_TEFF_ALIASES = ("logteff", "log10teff", "lgteff", "logt", "logte", "logteffk")
_ALIASES = {
    "teff": (
        "teff",
        "teffadop",
        "teffk",
        "effectivetemperature",
        "temperature",
        *_LOG_TEFF_ALIASES,
    ),
    "logg": ("logg", "loggadop", "log10g", "lgg", "surfacegravity", "gravity"),
    "feh": ("feh", "fehadop", "feonh", "metallicity"),
    "alphafe": ("alphafe", "afe"),
    "rv": ("rv", "radialvelocity", "vrad", "vhelio", "vhelioavg", "hrv", "rvadop", "elodiervfinal"),
    "redshift": ("redshift", "z"),
    "id": ("id", "specid", "spectrumid", "identifier"),
    "file": ("file", "filename", "path", "filepath", "fname", "fitsfile", "specfile", "spectrum"),
    "star": (
        *("star", "designation", "desig", "uid", "starid", "starname", "sourceid", "gaiasourceid"),
        *("bestobjid", "objid", "apogeeid", "catalogid", "sdssid", "mangaid"),
        *("object", "objectid", "objname", "target", "name"),
    ),
    "obsid": ("obsid",),
    "specobjid": ("specobjid",),
    "targetid": ("targetid",),
    "plate_mjd_fiber": ("platemjdfiber", "platemjdfibre", "platemjdfiberid", "pmf"),
    "plate": ("plate", "plateid"),
    "mjd": ("mjd",),
    "fiber": ("fiberid", "fiber", "fibre", "fibreid"),
    "lmjd": ("lmjd",),
    "planid": ("planid",),
    "spid": ("spid",),
}
_IDENTIFIER_ROLES = (
    "id",
    "file",
    "star",
    "obsid",
    "specobjid",
    "targetid",
    "plate_mjd_fiber",
    "planid",
)
KEY_ROLES = (*_IDENTIFIER_ROLES, "plate", "mjd", "fiber", "lmjd", "spid")
_ERROR_NAME_TEMPLATES = (
    "{}err",
    "{}error",
    "e{}",
    "{}unc",
    "{}e",
    "err{}",
    "{}sigma",
    "sigma{}",
    "sig{}",
)
_NOT_A_VALUE = re.compile(r"err|unc|sig|std|flag|ivar|lower|upper|min|max|_[enf]$|_(lo|hi|p?\d+)$")


def _normalize_without_unit(name: str) -> str:
    return normalize_name(split_unit(name)[0])


def is_known_column(name: str) -> bool:
    """Return whether a column name is one that label tables use."""
    return any(_normalize_without_unit(name) in aliases for aliases in _ALIASES.values())


def is_identifier_column(name: str) -> bool:
    """Return whether a column holds identifiers, which stay strings even if numeric."""
    return any(_normalize_without_unit(name) in _ALIASES[role] for role in _IDENTIFIER_ROLES)


def is_log_teff(name: str) -> bool:
    """Return whether a column is named as the logarithm of Teff."""
    return (
        any(alias in _normalize_without_unit(name) for alias in _LOG_TEFF_ALIASES[:3])
        or _normalize_without_unit(name) in _LOG_TEFF_ALIASES
    )


def canonicalize_label(name: str) -> str:
    """Return "teff", "logg" or "feh" for any of their spellings, and other names as they are."""
    return next((label for label in DEFAULT_LABELS if normalize_name(name) == label), name)


def assign_columns(
    available: Sequence[str], names: Sequence[str] | None, columns: Mapping[str, str]
) -> tuple[tuple[str, ...], dict[str, str]]:
    """Return the labels' names, and the column for each label, error, key and velocity."""
    listing = ", ".join(available[:40]) + (", ..." if len(available) > 40 else "")
    roles = {}
    for role, column in columns.items():
        match = column if column in available else _find_column(available, [normalize_name(column)])
        if match is None:
            raise LabelError(f"The table has no column {column!r} for {role}. It has: {listing}.")
        roles[canonicalize_label(role)] = match
    unassigned = [name for name in available if name not in roles.values()]
    for name in DEFAULT_LABELS if names is None else names:
        if name in roles:
            continue
        aliases = _ALIASES.get(
            normalize_name(name), (normalize_name(name), _normalize_without_unit(name))
        )
        match = (
            name
            if name in unassigned
            else _find_column(unassigned, aliases) or _find_suffixed_column(unassigned, name)
        )
        if match is not None:
            roles[name] = match
        elif names is not None:
            raise LabelError(
                f"The table has no column for {name}. It has: {listing}. "
                f'Name the right one with columns={{"{name}": ...}} (--column {name}=...).'
            )
    labels = tuple(n for n in DEFAULT_LABELS if n in roles) if names is None else tuple(names)
    if names is None and not labels:
        raise LabelError(
            f"The table has no column for teff, logg or feh. It has: {listing}. "
            'Name the right ones with columns={"teff": ...} (--column teff=...).'
        )
    unassigned = [name for name in unassigned if name not in {roles[label] for label in labels}]
    for label in labels:
        stems = [_normalize_without_unit(roles[label])]
        stems += (
            [normalize_name(label)]
            if stems[0] in _ALIASES.get(normalize_name(label), ())[:2]
            else []
        )
        # Surveys also put "err" in the middle, as in teff_err_lasp.
        error_names = [
            template.format(stem) for stem in stems for template in _ERROR_NAME_TEMPLATES
        ]
        error_names.append(
            stems[0].replace(normalize_name(label), normalize_name(label) + "err", 1)
        )
        if f"{label}_err" not in roles and (match := _find_column(unassigned, error_names)):
            roles[f"{label}_err"] = match
        if match := _find_column(unassigned, [f"{stem}errsys" for stem in stems]):
            roles.setdefault(f"{label}_err_sys", match)
    if labels and "teff" not in roles:
        # Teff shows which rows are placeholders, even when it is not a label.
        with suppress(LabelError):
            if match := _find_column(unassigned, _ALIASES["teff"]):
                roles["teff"] = match
    has_velocity_column = {"rv", "redshift"} & roles.keys()
    for role in KEY_ROLES if has_velocity_column else (*KEY_ROLES, "rv", "redshift"):
        if role not in roles and (match := _find_column(available, _ALIASES[role])):
            roles[role] = match
    if labels and (match := _find_column(unassigned, ["source"])):
        roles.setdefault("source", match)
    allowed = {*KEY_ROLES, "source", "rv", "redshift", *DEFAULT_LABELS, *labels}
    if unknown := [role for role in roles if re.sub("_err(_sys)?$", "", role) not in allowed]:
        raise LabelError(
            f"The column mapping names {unknown[0]!r}, which is not a label being read. Use one of "
            f"{', '.join(labels)}, id, file, star, source, rv, or ask for it as a label."
        )
    return labels, roles


def _find_column(available: Sequence[str], aliases: Sequence[str]) -> str | None:
    normalized = [
        (name, (normalize_name(name), _normalize_without_unit(name))) for name in available
    ]
    for alias in aliases:
        matches = [name for name, variants in normalized if alias in variants]
        if len(set(matches)) > 1 and alias in matches:
            return alias
        if len(set(matches)) > 1 and any(alias in _ALIASES[label] for label in DEFAULT_LABELS):
            raise AmbiguousColumnError(matches, alias)
        if matches:
            return matches[0]
    return None


def _find_suffixed_column(available: Sequence[str], label: str) -> str | None:
    """Find a column such as teff_gspphot, which names its pipeline."""
    if label not in DEFAULT_LABELS:
        return None
    pattern = re.compile(r"\W*" + r"[\W_]*".join(label) + r"[\W_]+\w")
    matches = [
        n for n in available if pattern.match(n.lower()) and not _NOT_A_VALUE.search(n.lower())
    ]
    if len(matches) > 1:
        raise AmbiguousColumnError(matches, label)
    return matches[0] if matches else None


class AmbiguousColumnError(LabelError):
    """Several columns could hold one label. ``args`` are the columns and the label."""

    @property
    def problem(self) -> str:
        """The message without its advice."""
        columns, label = self.args
        return f"Several columns could be {label}: {', '.join(columns)}."

    def __str__(self) -> str:
        (first, *_), label = self.args
        advice = f'Choose one with columns={{"{label}": "{first}"}} (--column {label}={first}).'
        return f"{self.problem} {advice}"
