"""The original spectral axis of each input spectrum, on which its best fit is returned."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple

import astropy.units as u
import numpy as np
from specutils import SpectrumCollection

from stellarlsu.core.batch import Batch
from stellarlsu.core.failures import ReadFailure
from stellarlsu.core.spectrum import Stack
from stellarlsu.io.chunks import ReadResult, iter_input_items
from stellarlsu.io.loader import SpectrumLoader
from stellarlsu.io.options import ReadOptions
from stellarlsu.io.paths import is_path


class AxisFormat(NamedTuple):
    """A spectral axis in its original unit and order, with the flux unit and medium."""

    axis: u.Quantity
    flux_unit: str
    medium: str
    stack_axis: int | None = None
    """The index of the flux array's spectral axis, if the spectrum is part of a stack."""

    @property
    def is_descending(self) -> bool:
        """Whether the wavelength decreases along the axis."""
        first, last = u.Quantity(self.axis[[0, -1]]).to_value(u.AA, u.spectral())
        return bool(first > last)


def load_with_axis_formats(
    spectra: Any, options: ReadOptions, formats: list[AxisFormat]
) -> Iterator[ReadResult]:
    """Load the input, appending to ``formats`` and setting ``context.axis_format_index``."""
    for item in _load_files(spectra, SpectrumLoader(options)):
        if isinstance(item, ReadFailure):
            yield item
            continue
        if isinstance(item, Batch):
            batch, new_formats = item, _get_batch_formats(item)
        elif len((stack := Stack(item, options.keep)).flux):
            batch, new_formats = stack.to_batch(), _get_spectrum_formats(item, stack)
        else:
            continue
        indices = len(formats) + np.arange(len(batch)) % len(new_formats)
        formats += new_formats
        yield batch.with_context(axis_format_index=indices)


def _load_files(spectra: Any, loader: SpectrumLoader) -> Iterator[Any]:
    """Yield the items of the input, with each file replaced by its batch or failure."""
    for are_paths, items in groupby(iter_input_items(spectra), is_path):
        if are_paths:
            for chunk in loader.iter_file_chunks(loader.find_files(items)):
                yield from chunk.load()
        else:
            yield from items


def _get_spectrum_formats(spectrum: Any, stack: Stack) -> list[AxisFormat]:
    axis = spectrum.spectral_axis
    if isinstance(spectrum, SpectrumCollection):
        return [AxisFormat(row, stack.flux_unit, stack.medium) for row in u.Quantity(axis, ndmin=2)]
    stack_axis = spectrum.spectral_axis_index if spectrum.flux.ndim == 2 else None
    return [AxisFormat(axis, stack.flux_unit, stack.medium, stack_axis)]


def _get_batch_formats(batch: Batch) -> list[AxisFormat]:
    """Return the formats of the spectra that `~stellarlsu.read` would build from a batch."""
    wavelength, unit, medium = batch.wavelength << u.AA, batch.flux_unit, batch.medium
    if len(wavelength) == 1 and len(batch.star_starts()) == len(batch):
        return [AxisFormat(wavelength[0], unit, medium, 1 if len(batch) > 1 else None)]
    return [
        AxisFormat(wavelength[row % len(wavelength), :pixel_count], unit, medium)
        for row, pixel_count in enumerate(batch.pixel_counts.tolist())
    ]
