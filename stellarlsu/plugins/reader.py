"""The interface of reader plugins."""

from abc import ABC, abstractmethod
from typing import ClassVar

from stellarlsu.core.batch import Batch
from stellarlsu.plugins.contracts import Plugin
from stellarlsu.plugins.source import Source


class Reader(Plugin, ABC):
    """Parses a file into spectra. One instance, constructed without arguments, reads all files.

    A file is passed to the first reader that identifies it: the built-in survey readers, then
    third-party readers, then the built-in generic ones. `read` returns wavelengths in Å and flux
    per unit wavelength, and leaves unset any metadata that the file lacks. For an invalid file it
    raises `~stellarlsu.errors.ReadError` with the cause and the fix; the caller adds the path.

    The batch's ``info`` may hold, as one string per spectrum, an "id" (default: the file name),
    the "star" that repeated observations share, and the join keys for labels: "obsid",
    "specobjid", "plate_mjd_fiber" and "targetid". It may also hold "ra" and "dec" in degrees,
    "mjd", and the "rv_frame" of the wavelengths, such as "barycentric". If consecutive rows are
    segments of one star (orders, arms or visits), "piece" is the zero-based segment index.

    Attributes
    ----------
    priority : int
        Third-party readers are tried in descending order of priority.
    follows_choices : bool
        Whether `read` supports the source's ``hdu`` and ``columns``. If either is set, only
        readers that support them are tried.

    Examples
    --------
    >>> import numpy as np
    >>> class PairsReader(Reader):
    ...     def identify(self, source):
    ...         return source.data[:5] == b"PAIRS"
    ...     def read(self, source):
    ...         wavelength, flux = np.frombuffer(source.data, "<f8", offset=5).reshape(-1, 2).T
    ...         return Batch.create(wavelength, flux, medium="air")
    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = pathlib.Path(directory, "star.pairs")
    ...     _ = path.write_bytes(b"PAIRS" + np.array([5000, 1, 5001, 2], "<f8").tobytes())
    ...     source = Source(path)
    >>> PairsReader().identify(source), PairsReader().read(source).flux
    (True, array([[1., 2.]]))
    """

    priority: ClassVar[int] = 0
    follows_choices: ClassVar[bool] = False

    @abstractmethod
    def identify(self, source: Source) -> bool:
        """Return whether ``source`` has this reader's format. The check should be cheap."""

    @abstractmethod
    def read(self, source: Source) -> Batch:
        """Return all spectra in ``source``."""
