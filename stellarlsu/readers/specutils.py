"""The fallback reader, which delegates to specutils."""

lazy from astropy.io.registry import identify_format
lazy from specutils import Spectrum

from stellarlsu.core.batch import Batch
from stellarlsu.core.fits import suppress_warnings
from stellarlsu.core.flux import to_flambda
from stellarlsu.errors import ReadError
from stellarlsu.plugins.reader import Reader
from stellarlsu.plugins.source import Source
from stellarlsu.readers._dispersion import find_spectral_axis
from stellarlsu.readers._errors import make_selection_error
from stellarlsu.readers._heuristics import is_index_sequence
lazy from stellarlsu.core.spectrum import to_batch

# For an image without a dispersion solution, these loaders return pixel indices as wavelengths.
_IMAGE_FORMATS = {"wcs1d-fits", "iraf"}
_ORIGIN_KEYS = ("wavelength", "flux", "errors", "mask", "medium", "velocity")


class SpecutilsReader(Reader):
    """Reads a file with specutils' registered loaders. It is the last reader to be tried."""

    priority = -100
    # With hdu or columns set, `read` reports that no other reader could apply them.
    follows_choices = True

    def identify(self, source: Source) -> bool:
        return True

    def read(self, source: Source) -> Batch:
        if source.hdu is not None or source.columns:
            raise _make_unknown_format_error(source)
        path = str(source.path.resolve())
        has_dispersion = any(hdu.is_image and find_spectral_axis(hdu) for hdu in source.fits)
        # Resolve the lazy import here, so that an import error is not attributed to the file.
        read_spectrum = Spectrum.read
        try:
            with suppress_warnings():
                formats = set(identify_format("read", Spectrum, path, None, (path,), {}))
                if not has_dispersion:
                    formats -= _IMAGE_FORMATS
                # With format=None, specutils selects among several matches by priority.
                format_name = next(iter(formats)) if len(formats) == 1 else None
                spectrum = read_spectrum(path, format=format_name) if formats else None
        except MemoryError:
            raise
        except Exception as error:
            raise _make_unknown_format_error(source) from error
        if spectrum is None or is_index_sequence(spectrum.spectral_axis.value):
            raise _make_unknown_format_error(source)
        origin = f"specutils' loader {format_name or ''}".strip()
        source.origins |= dict.fromkeys(_ORIGIN_KEYS, origin)
        return to_flambda(to_batch(spectrum))


def _make_unknown_format_error(source: Source) -> ReadError:
    prefix = "The file is not a spectrum in a supported format"
    if source.fits:
        return make_selection_error(source, f"{prefix}: it has no wavelength scale.")
    return ReadError(
        f"{prefix}: it is neither FITS nor a numeric table. If it contains a spectrum, save that "
        "as a table with the columns wavelength and flux."
    )
