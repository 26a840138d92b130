"""Spectrum identifiers, formatted identically for files and label tables."""

import re

# The keys of `Batch.info` that identify a spectrum or its star. The survey keys are in the order
# in which labels are joined by them.
SURVEY_KEYS = ("obsid", "plate_mjd_fiber", "specobjid", "targetid")
IDENTIFIERS = ("id", "file", "star", *SURVEY_KEYS)

_EXTENSIONS = re.compile(
    r"(\.(fits?|fts|txt|dat|[ect]?csv|tsv|tab|tbl|asc(ii)?|s|spec|vot|xml|asdf|parquet))?"
    r"(\.(gz|bz2|xz|fz))?$",
    re.IGNORECASE,
)


def strip_extensions(path: str) -> str:
    """Return a file's name without its directory and extensions. Other dots are preserved."""
    name = path.rpartition("/")[2].rpartition("\\")[2]
    dot_index = name.find(".", max(len(name) - 12, 0))
    return name if dot_index < 0 else name[:dot_index] + _EXTENSIONS.sub("", name[dot_index:], 1)


def format_sdss_id(plate: float, mjd: float, fiber: float) -> str:
    """Return the plate-MJD-fiber ID that SDSS file names use."""
    return f"{int(plate):04d}-{int(mjd)}-{int(fiber):04d}"


def format_lamost_name(lmjd: float, plan: str, spectrograph: float, fiber: float) -> str:
    """Return the stem of a LAMOST spectrum's file name."""
    return f"spec-{int(lmjd)}-{plan}_sp{int(spectrograph):02d}-{int(fiber):03d}"
