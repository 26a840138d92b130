"""Inference of an array's role from its name and its IVOA Unified Content Descriptor (UCD)."""

import re
from functools import lru_cache
from typing import NamedTuple

from stellarlsu.io.column_names import normalize_name, split_unit

AXIS_ROLES = frozenset(("wavelength", "frequency"))
UNCERTAINTY_ROLES = ("ivar", "variance", "error")
# Tokens that distinguish representations of the same star's flux.
FLUX_VARIANT_TOKENS = frozenset(("flam", "fnu", "counts", "norm", "reduced", "obs", "rel", "cal"))
# Rows with equal values in one of these columns belong to the same star.
STAR_ID_COLUMNS = ("mangaid", "catalogid", "sdssid", "apogeeid", "sourceid", "targetid")

# In order of precedence: FLUX_ERR has the role "error", and SKY_FLUX the role "other".
_TOKENS_BY_ROLE = {
    "other": "sky bg bkg background back blaze snr sn s2n sys mag teff id file fwhm weight lamp "
    "ra dec mjd jd bjd hjd time",
    "ivar": "ivar invvar inversevariance",
    "variance": "var variance",
    "error": "e err errs error errors errorbar sig sigma unc uncert uncertainty uncertainties "
    "noise std stdev stddev dflux eflux",
    "good": "good gpm valid dataqual",
    "mask": "mask dq qual quality flag flags bad badpix bpm",
    "wavelength": "wavelength wavelengths wave waves wavel wlen wav wvl wl lambda lam awav "
    "spectralaxis",
    "frequency": "freq frequency nu wavenumber energy",
    "flux": "flux fluxes flam fnu abmag f spec spectrum intensity count counts data sci science",
    "order": "order ord orders aperture arm segment",
    "continuum": "continuum cont",
}
_ROLE_BY_TOKEN = {
    token: role for role, tokens in _TOKENS_BY_ROLE.items() for token in tokens.split()
}
_STOP_WORDS = (
    *("stat", "density", "axis", "and", "pix", "pixel"),
    *("object", "ech", "echelle", "number"),
)
_QUALIFIER_TOKENS = (*FLUX_VARIANT_TOKENS, "air", "vac", "rest", "log", "ln")
_SINGLE_LETTER_TOKENS = frozenset("ef")
_MULTI_LETTER_TOKENS = {*_ROLE_BY_TOKEN, *_STOP_WORDS, *_QUALIFIER_TOKENS} - _SINGLE_LETTER_TOKENS
# Longest match first, to split compound names such as STATERROR and WAVEDATA.
_TOKEN_PATTERN = re.compile("|".join(sorted(_MULTI_LETTER_TOKENS, key=len, reverse=True)))
_CANONICAL_TOKEN_BY_PATTERN = {
    r"λ": "lambda",
    r"(?<![a-z])f[\W_]?lam(bda)?": "flam",
    r"(?<![a-z])f[\W_]nu": "fnu",
    r"inv(erse)?[\W_]?var(iance)?": "ivar",
    r"spectral[\W_]axis": "spectralaxis",
    r"normali[sz]ed|normed": "norm",
    r"calib(rated)?": "cal",
    r"observed": "obs",
    r"relative": "rel",
    r"vacuum": "vac",
    r"log10|(?<![a-z])lg": "log",
    r"ab[\W_]?mag|mag[\W_]?ab": "abmag",
    r"data[\W_]qual(?!ity)": "dataqual",
    r"error[\W_]bar": "errorbar",
    r"signal[\W_]to[\W_]noise|s/n": "snr",
}
_BARE_UNIT_PATTERN = re.compile(r"ang(stroms?)?|nm|um|microns?")
_UNIT_SUFFIX_PATTERN = re.compile(
    r"(.+?)[_ /](?:in )?(nm|[uµμ]m|microns?|a+|å|ang\w*|[mu]?jy)", re.IGNORECASE
)
_ROLE_BY_UCD_PATTERN = {
    r".*(continuum|background|obs\.calib|stat\.snr|^stat\.error;em\.wl$)": "other",
    r"stat\.(error|stdev)": "error",
    r"stat\.variance": "variance",
    r"meta\.code\.qual": "mask",
    r"em\.wl(;|$)": "wavelength",
    r"em\.(freq|wavenumber|energy)": "frequency",
    r"phot\.(flux|count)": "flux",
}
_MAX_NAME_LENGTH = 120


class ParsedName(NamedTuple):
    """The result of `parse_name`.

    Attributes
    ----------
    role : str
        Empty if unknown.
    tokens : frozenset of str
        The canonical tokens of the name.
    tags : frozenset of str
        The tokens that associate columns, as "reduced" does FLUX_REDUCED and ERR_REDUCED.
    unit : str
        The unit embedded in the name, if any.
    """

    role: str
    tokens: frozenset[str] = frozenset()
    tags: frozenset[str] = frozenset()
    unit: str = ""


@lru_cache(maxsize=1024)
def parse_name(name: str, ucd: str = "") -> ParsedName:
    """Parse the ``name`` and optional ``ucd`` of a column, band or extension."""
    stem, unit = split_unit(name.strip()[:_MAX_NAME_LENGTH])
    if not unit and (match := _UNIT_SUFFIX_PATTERN.fullmatch(stem)):
        stem, unit = match.groups()
    if _BARE_UNIT_PATTERN.fullmatch(normalize_name(stem)):
        return ParsedName("wavelength", unit=normalize_name(stem))
    tokens = _tokenize_name(stem)
    token_roles = {_ROLE_BY_TOKEN.get(token) for token in tokens}
    role = next((role for role in _TOKENS_BY_ROLE if role in token_roles), "")
    if role in UNCERTAINTY_ROLES and token_roles & AXIS_ROLES:
        role = "other"
    elif tokens == {"stat"}:  # MUSE's name for the variance.
        role = "variance"
    tags = {
        token
        for token in tokens
        if token in FLUX_VARIANT_TOKENS or _ROLE_BY_TOKEN.get(token, "") in ("", "continuum")
    }
    # UCDs distinguish neither an inverse variance from an error, nor sky flux from stellar flux.
    if ucd and role not in ("other", "ivar", "variance"):
        ucd_role = _match_ucd(ucd) or role
        # An unrecognized name does not associate an error or a mask with a specific flux.
        role, tags = ucd_role, tags if role or ucd_role == "flux" else set()
    return ParsedName(role, tokens, frozenset(tags.difference(_STOP_WORDS)), unit)


def _match_ucd(ucd: str) -> str:
    """Return the role that ``ucd`` implies, or "" if none."""
    rules = _ROLE_BY_UCD_PATTERN.items()
    return next((role for pattern, role in rules if re.match(pattern, ucd.lower())), "")


def _tokenize_name(name: str) -> frozenset[str]:
    text = name.lower()
    for pattern, canonical_token in _CANONICAL_TOKEN_BY_PATTERN.items():
        text = re.sub(pattern, canonical_token, text)
    tokens = []
    for word in re.findall(r"s2n|[^\W\d_]+|\d+", text):
        subtokens = _TOKEN_PATTERN.findall(word)
        tokens += subtokens if "".join(subtokens) == word else [word]
    # A single letter denotes flux or error only if all tokens are known: e_flux, but not e_bv.
    if not all(token in _ROLE_BY_TOKEN or token in _QUALIFIER_TOKENS for token in tokens):
        tokens = [f"{token}_" if token in _SINGLE_LETTER_TOKENS else token for token in tokens]
    return frozenset(tokens)
