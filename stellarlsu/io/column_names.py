"""Parsing column names, for both spectra and label tables."""

import re

_NAME_WITH_UNIT = re.compile(r"(.*\S)\s*[(\[]((?:[^()\[\]]|\([^()]*\))*)[)\]]\s*$")
# Bounds the time of the search for a unit, which is quadratic in the name's length.
_MAX_NAME_LENGTH = 200


def normalize_name(name: str) -> str:
    """Drop a name's case and punctuation, so that "[Fe/H]" and "FE_H" compare equal."""
    return re.sub(r"[\W_]", "", name.lower().replace("α", "alpha"))


def split_unit(name: str) -> tuple[str, str]:
    """Separate "Teff (K)" into name and unit. "log(g)" and "e_[Fe/H]" are names."""
    match = _NAME_WITH_UNIT.match(name) if len(name) <= _MAX_NAME_LENGTH else None
    if not match or re.fullmatch(r"(?i)l(o?g|n)(10)?|.*_", match[1]) or "Fe" in match[2]:
        return name, ""
    return match[1], match[2]
