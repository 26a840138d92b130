"""The exceptions that stellarlsu raises. Each message names the cause and the remedy."""

__all__ = [
    "InputError",
    "LabelError",
    "MissingExtraError",
    "ModelFileError",
    "OutputExistsError",
    "PluginError",
    "ReadError",
    "StellarLSUError",
]


class StellarLSUError(Exception):
    """The base of every error that the user can correct.

    Examples
    --------
    >>> import stellarlsu as lsu
    >>> try:
    ...     lsu.Model.read("missing.asdf")
    ... except StellarLSUError as error:
    ...     print(type(error).__name__)
    ModelFileError
    """


class InputError(StellarLSUError, ValueError):
    """Spectra or settings cannot be used as given."""


class ReadError(InputError):
    """A file cannot be read as a spectrum."""


class LabelError(InputError):
    """A label table cannot be read, or matched to the spectra."""


class ModelFileError(StellarLSUError, ValueError):
    """A model cannot be saved, or its file is missing, damaged or too new."""


class PluginError(StellarLSUError, ValueError):
    """A plugin is missing, ambiguous or broken."""


class OutputExistsError(StellarLSUError, FileExistsError):
    """An output file exists, and ``overwrite`` is false."""


class MissingExtraError(StellarLSUError, ImportError):
    """An optional library is not installed."""
