"""Metadata from headers: medium, frame, velocity, resolving power, object, position and date."""

import re
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any

import numpy as np
lazy from astropy.coordinates import SkyCoord

from stellarlsu.core.batch import Batch
from stellarlsu.core.conventions import parse_frame, parse_medium
from stellarlsu.core.fits import Header, suppress_warnings
from stellarlsu.plugins.source import Source
from stellarlsu.readers._columns import Column
from stellarlsu.readers._dispersion import find_drs_prefix
from stellarlsu.readers._surveys import convert_pipeline_redshift

_AIR_INSTRUMENTS = ("XSHOOTER", "UVES", "FEROS", "HARPS", "HARPN", "GIRAFFE", "FORS1", "FORS2")
_VACUUM_TELESCOPES = ("HST", "JWST", "LAMOST", "SDSS 2.5-M")
_MEDIUM_COMMENT_PATTERN = re.compile(
    r"(?i)(?:wavelengths? (?:are |is )?in|converted(?: to)?) (vacuum|air)\b"
)
_RESOLVING_POWER_KEYWORDS = (
    *("SPEC_RES", "SPEC_RP", "RESOLVIN"),
    *("BSS_ESRP", "SPE_RPOW", "BSS_ITRP", "AAV_ITRP"),
)
_RESOLVING_POWER_RANGE = (10, 1e7)
# Target coordinates take precedence over the telescope pointing.
_COORDINATE_KEYWORDS = (
    *(("RA_TARG", "DEC_TARG"), ("TARG_RA", "TARG_DEC"), ("PLUG_RA", "PLUG_DEC")),
    *(("OBJRA", "OBJDEC"), ("BSS_RA", "BSS_DEC"), ("RA", "DEC"), ("RA_DEG", "DEC_DEG")),
    *(("OBJCTRA", "OBJCTDEC"), ("ALPHA", "DELTA")),
)
_SEXAGESIMAL_PATTERN = re.compile(
    r"([-+]?) ?(\d+)[: hd]+(\d+(?:\.\d*)?)(?:[: m]+(\d+(?:\.\d*)?)s?)?"
)
_MJD_EPOCH, _JD_MINUS_MJD = datetime(1858, 11, 17), 2400000.5
# The years 1900 to 2100. A value outside this range is a sentinel.
_MJD_RANGE = (15020, 88069)
_JD_RANGE = (_MJD_RANGE[0] + _JD_MINUS_MJD, _MJD_RANGE[1] + _JD_MINUS_MJD)


class ChainedHeader(Header):
    """A view of several headers, in which the first that has a keyword supplies its value."""

    def __init__(self, *headers: Header) -> None:
        self._headers = list(dict.fromkeys(headers))

    def get(self, keyword: str, default: Any = None) -> Any:
        for header in self._headers:
            if (value := header.get(keyword)) is not None:
                return value
        return default


def add_header_metadata(
    source: Source,
    batch: Batch,
    header: Header,
    axis_column: Column | None = None,
    columns: Sequence[Column] = (),
) -> Batch:
    """Add the metadata of ``header`` and ``axis_column``. Existing info takes precedence."""
    origins, row_count = source.origins, len(batch)
    medium, origins["medium"] = _infer_medium(header, axis_column, columns)
    frame, origins["frame"] = _infer_frame(header, axis_column)
    velocity, origins["velocity"] = _read_velocity(header, frame)
    resolving_power, origins["resolving power"] = _find_number_in_range(
        header, _RESOLVING_POWER_KEYWORDS, *_RESOLVING_POWER_RANGE
    )
    mjd = None
    if batch.metadata.mjd is None:
        mjd, origins["date"] = _read_mjd(header)
    # OBJECT may name a field, so using it as the "star" key would merge distinct stars.
    object_name = (
        header.get_text("OBJECT") or header.get_text("OBJNAME") or header.get_text("TARGNAME")
    )
    fields = {"object": object_name or None, "rv_frame": frame, "mjd": mjd}
    # In a file of several stars, the header's coordinates are the field center.
    if len(batch.star_starts()) == 1 and batch.metadata.ra is None:
        fields["ra"], fields["dec"], origins["position"] = _read_coordinates(header)
        if header.get_text("TELESCOP").upper() == "LAMOST":
            fields["obsid"] = header.get_text("OBSID") or None
        fields["star"] = header.get_text("CATALOGID") or header.get_text("MANGAID") or None
    info = {key: [value] * row_count for key, value in fields.items() if value is not None}
    return batch.replace(
        medium=medium,
        velocity=np.full(row_count, velocity),
        resolving_power=np.full(row_count, np.nan if resolving_power is None else resolving_power),
        info=info | source.kept_cards([header], row_count) | batch.info,
    )


def _infer_medium(
    header: Header, axis_column: Column | None, columns: Sequence[Column]
) -> tuple[str, str]:
    """Return the medium and its origin. Explicit declarations override format conventions."""
    # Line positions in these two libraries contradict their labels (AWAV and em.wl).
    if header.get("PHXTEFF") is not None and header.get("AIRORVAC") is None:
        return "vacuum", "the PHOENIX library's convention"
    if header.get("XSL_ID") is not None and header.get("AIRORVAC") is None:
        return "air", "the X-shooter Spectral Library's convention"
    if axis_column is not None:
        if tokens := axis_column.parsed_name.tokens & {"air", "awav", "vac"}:
            return "vacuum" if "vac" in tokens else "air", f"the name of {axis_column}"
        if "obs.atmos" in axis_column.ucd:
            return "air", f"the UCD {axis_column.ucd}"
        if any(
            column.role == "wavelength" and "air" in column.parsed_name.tokens for column in columns
        ):
            return "vacuum", "another column holds the wavelengths in air"
    medium, keyword = parse_medium(header)
    if medium:
        return medium, f"the card {keyword}"
    is_eso = (
        header.get_text("ORIGIN") == "ESO"
        or "ESO" in header.get_text("VOPUB")
        or header.get("PRODCATG")
    )
    if axis_column is not None and axis_column.ucd.startswith("em.wl") and is_eso:
        return "vacuum", f"the UCD {axis_column.ucd} in an ESO product"
    comments = f"{header.get('HISTORY', '')} {header.get('COMMENT', '')}"
    if match := _MEDIUM_COMMENT_PATTERN.search(comments):
        return match[1].lower(), f'the comment "{match[0]}"'
    if (telescope := header.get_text("TELESCOP").upper()) in _VACUUM_TELESCOPES:
        return "vacuum", f"the convention of {telescope}"
    if any(column.name.upper() == "MANGAID" for column in columns):
        return "vacuum", "MaStar's convention"
    if (instrument := header.get_text("INSTRUME")) in _AIR_INSTRUMENTS or find_drs_prefix(header):
        return "air", f"the convention of {instrument or 'the HARPS pipeline'}"
    if header.get("BSS_INST") is not None or header.get("BSS_VHEL") is not None:
        return "air", "the BeSS convention"
    if (
        "IRAF" in header.get_text("ORIGIN")
        and header.get("DC-FLAG", header.get("WAT2_001")) is not None
    ):
        return "air", "IRAF's line lists are in air"
    return "", ""


def _infer_frame(header: Header, axis_column: Column | None) -> tuple[str | None, str]:
    """Return the reference frame of the wavelengths and its origin."""
    if frame := parse_frame(header):
        return frame, "the card SPECSYS"
    if axis_column is not None and "bary" in axis_column.parsed_name.tokens:
        return "barycentric", f"the name of {axis_column}"
    # IRAF's dopcor shifts the wavelengths without recording the target frame.
    if header.get("DOPCOR") is not None or header.get("DOPCOR01") is not None:
        return None, ""
    if np.isfinite(applied_correction := header.get_number("BSS_VHEL")):
        return "heliocentric" if applied_correction else "topocentric", "the card BSS_VHEL"
    if header.get("HELIO") is True:
        return "heliocentric", "the card HELIO"
    if axis_column is None and find_drs_prefix(header):
        is_merged = header.get("NAXIS") == 1
        return "barycentric" if is_merged else "topocentric", "the HARPS pipeline's convention"
    return None, ""


def _read_velocity(header: Header, frame: str | None) -> tuple[float, str]:
    """Return the radial velocity in km/s (NaN if unknown) and its origin."""
    if frame == "source":
        return 0.0, "the card SPECSYS declares the rest frame"
    for keyword in "REDSHIFT", "Z":
        if isinstance(redshift := header.get(keyword), float):
            return float(convert_pipeline_redshift(redshift)), f"the card {keyword}"
    return np.nan, ""


def _find_number_in_range(
    header: Header, keywords: Sequence[str], minimum: float, maximum: float
) -> tuple[float | None, str]:
    """Return the first value of ``keywords`` in the open interval, and its origin."""
    for keyword in keywords:
        if minimum < (value := header.get_number(keyword)) < maximum:
            return value, f"the card {keyword}"
    return None, ""


def _read_mjd(header: Header) -> tuple[float | None, str]:
    """Return the modified Julian date of the observation and its origin."""
    keywords = "MJD-OBS", "MJD_OBS", "MJD", "EXPSTART"
    mjd, origin = _find_number_in_range(header, keywords, *_MJD_RANGE)
    if mjd is not None:
        return mjd, origin
    iso_date = header.get_text("DATE-OBS")
    if "T" not in iso_date:
        julian_date, origin = _find_number_in_range(header, ("JD-OBS", "JD"), *_JD_RANGE)
        if julian_date is not None:
            return julian_date - _JD_MINUS_MJD, origin
    try:
        timestamp = datetime.fromisoformat(iso_date).replace(tzinfo=None)
    except ValueError:
        return None, ""
    return (timestamp - _MJD_EPOCH) / timedelta(days=1), "the card DATE-OBS"


def _read_coordinates(header: Header) -> tuple[float | None, float | None, str]:
    """Return the ICRS right ascension and declination in degrees, and their origin."""
    for ra_keyword, dec_keyword in _COORDINATE_KEYWORDS:
        if header.get(ra_keyword) is None:
            continue
        ra, is_sexagesimal = _parse_angle(header, ra_keyword)
        dec, _ = _parse_angle(header, dec_keyword)
        ra *= 15 if is_sexagesimal else 1
        # A decimal ALPHA is a model's alpha abundance, and (0, 0) is a sentinel.
        if (ra_keyword == "ALPHA" and not is_sexagesimal) or ra == dec == 0:
            continue
        if 0 <= ra <= 360 and abs(dec) <= 90:
            # EPOCH is the deprecated name of EQUINOX, but with decimal degrees may be Gaia's epoch.
            default_equinox = header.get_number("EPOCH", 2000) if is_sexagesimal else 2000
            equinox = header.get_number("EQUINOX", default_equinox)
            if equinox != 2000 and 1800 < equinox < 2100 and header.get_text("RADESYS") != "ICRS":
                ra, dec = _precess_to_icrs(ra, dec, equinox)
            return ra, dec, f"the cards {ra_keyword} and {dec_keyword}"
    return None, None, ""


def _parse_angle(header: Header, keyword: str) -> tuple[float, bool]:
    """Return a card's angle in hours or degrees, and whether its notation is sexagesimal."""
    if (match := _SEXAGESIMAL_PATTERN.fullmatch(header.get_text(keyword))) is None:
        return header.get_number(keyword), False
    magnitude = float(match[2]) + float(match[3]) / 60 + float(match[4] or 0) / 3600
    return -magnitude if match[1] == "-" else magnitude, True


def _precess_to_icrs(ra: float, dec: float, equinox: float) -> tuple[float, float]:
    # The FITS standard's default frame is FK4 before 1984, and FK5 from then on.
    frame, prefix = ("fk4", "B") if equinox < 1984 else ("fk5", "J")
    with suppress_warnings():
        position = SkyCoord(ra, dec, unit="deg", frame=frame, equinox=f"{prefix}{equinox}").icrs
    return float(position.ra.deg), float(position.dec.deg)
