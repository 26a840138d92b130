"""Escaping of user-supplied strings for each output format."""

import re
from urllib.parse import quote

_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]")
_INVALID_IN_FITS = re.compile("[^ -~]|%(?=[0-9A-Fa-f]{2})")
_FORMULA_PREFIX = re.compile(r"(?!-\d+$)\s*[=+@#-]")


def escape_unprintable(text: str) -> str:
    """Backslash-escape control characters, and the bytes of a file name that is not UTF-8."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def percent_encode(text: str) -> str:
    """Encode ``text`` as printable ASCII; `urllib.parse.unquote` is the inverse."""
    return _INVALID_IN_FITS.sub(lambda match: quote(match[0], errors="surrogateescape"), text)


def escape_formula(text: str, is_path: bool) -> str:
    """Prefix a CSV cell that would be parsed as a spreadsheet formula or a comment.

    A path remains valid, and a negative integer is unchanged.
    """
    return ("./" if is_path else "'") + text if _FORMULA_PREFIX.match(text) else text
