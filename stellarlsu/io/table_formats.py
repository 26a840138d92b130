"""Detecting the format of a table from its content."""

import re

_SIGNATURES = {
    "fits": rb"\A\nSIMPLE  =",
    "parquet": rb"\A\nPAR1",
    "xlsx": rb"\A\nPK\x03\x04",
    "ascii.ecsv": rb"\A\n(\xef\xbb\xbf)?# %ECSV",
    "votable": rb"(?s)\A\W*<.*VOTABLE",
    "ascii.mrt": rb"\nByte-by-byte Description",
    "ascii.ipac": rb"\n\|.*\|\s*\n\|\s*(char|int|long|double|real|float|[cildrf])\s*\|",
}


def detect_table_format(header_bytes: bytes) -> str | None:
    """Return a table's format from its first bytes; None for plain text or unknown content."""
    return next(
        (name for name, pattern in _SIGNATURES.items() if re.search(pattern, b"\n" + header_bytes)),
        None,
    )
