"""The fitted model of each spectrum, on the axis and in the unit in which it was supplied."""

from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import astropy.units as u
import numpy as np
from astropy.table import QTable
from specutils import Spectrum, SpectrumList

from stellarlsu.core.batch import Batch
from stellarlsu.core.failures import ReadFailure
from stellarlsu.core.flags import Flag
from stellarlsu.core.flux import to_flambda
from stellarlsu.core.progress import open_progress_bar
from stellarlsu.errors import InputError
from stellarlsu.io.axis_formats import AxisFormat, load_with_axis_formats
from stellarlsu.io.star_selection import select_star
from stellarlsu.model.predictor import Predictor
from stellarlsu.numerics import Array
from stellarlsu.pipeline.results import ResultRows
from stellarlsu.spectrum_model.observed_frame import FittedSegment, iter_fitted_segments
from stellarlsu.workers import Workers


class _Segment(NamedTuple):
    """One observed row's fit, its position in its star, and the index of its axis format."""

    fit: FittedSegment
    position: int
    format_index: int | None
    """None for a file that could not be read."""


def compute_best_fit(
    predictor: Predictor,
    spectra: Any,
    star: int | str | None,
    workers: Workers,
    progress: bool | None,
) -> Spectrum | SpectrumList:
    """Fit spectra, or the one among them that ``star`` selects."""
    loader = predictor.loader
    formats: list[AxisFormat] = []
    supplied = load_with_axis_formats(spectra, predictor.options, formats)
    batches: Iterable[Batch | ReadFailure]
    if star is None:
        chunks = loader.iter_chunks(supplied)
        batches = (batch for chunk in chunks for batch in loader.load_chunk(chunk))
    else:
        batches = [select_star(predictor.options, supplied, star)]
    results, segments = [], []
    with open_progress_bar("Fitting", None, progress) as advance:
        for rows, batch_segments in workers.map(partial(_fit_batch, predictor), batches):
            results.append(rows)
            segments += batch_segments
            advance(rows.row_count)
    table = predictor.build_layout(results).build_table(results)
    if len(table) == 1 and table["flags"][0] & Flag.NO_ESTIMATE:
        raise InputError(f"Spectrum {table['id'][0]} has no fit. {table['reason'][0]}")
    return _build_spectra(segments, formats, table, allow_stack=star is None)


def _fit_batch(
    predictor: Predictor, batch: Batch | ReadFailure
) -> tuple[ResultRows, list[_Segment]]:
    if isinstance(batch, ReadFailure):
        empty = FittedSegment(np.full(2, np.nan), np.full(2, np.nan), np.ones(2, bool))
        return predictor.report_failure(batch), [_Segment(empty, 0, None)]
    state = predictor.predict_batch(batch)
    starts, format_indices = batch.star_starts(), batch.context.axis_format_index
    assert format_indices is not None
    stars = np.repeat(np.arange(len(starts)), np.diff(starts, append=len(batch)))
    segments = []
    for row, fit in enumerate(iter_fitted_segments(state.spectra.fit, to_flambda(batch))):
        if state.results.flags[stars[row]] & Flag.NO_ESTIMATE:
            fit = fit._replace(model=fit.model * np.nan, mask=fit.mask | True)
        segments.append(_Segment(fit, int(row - starts[stars[row]]), int(format_indices[row])))
    return state.results, segments


def _build_spectra(
    segments: list[_Segment], formats: list[AxisFormat], table: QTable, allow_stack: bool
) -> Spectrum | SpectrumList:
    def get_format(segment: _Segment) -> AxisFormat:
        if segment.format_index is None:
            # An unreadable file has no axis, and keeps its position in the list on a nominal one.
            return AxisFormat([1, 2] * u.AA, "", "")
        return formats[segment.format_index]

    columns = {
        name: column if isinstance(column, u.Quantity) else column.tolist()
        for name, column in table.columns.items()
    }
    is_uniform = len({each.format_index for each in segments}) == 1 and len(segments) == len(table)
    if allow_stack and is_uniform and get_format(segments[0]).stack_axis is not None:
        return _build_spectrum(get_format(segments[0]), [each.fit for each in segments], columns)
    spectra, star = [], -1
    for segment in segments:
        star += segment.position == 0
        meta = {name: column[star] for name, column in columns.items()}
        if len(segments) > 1:
            meta["piece"] = segment.position
        axis_format = get_format(segment)._replace(stack_axis=None)
        spectra.append(_build_spectrum(axis_format, [segment.fit], meta))
    return spectra[0] if len(spectra) == 1 else SpectrumList(spectra)


def _build_spectrum(
    axis_format: AxisFormat, rows: list[FittedSegment], meta: dict[str, Any]
) -> Spectrum:
    """Build one spectrum or a stack from padded rows in Fλ and in ascending wavelength."""
    axis, stack_axis = axis_format.axis, axis_format.stack_axis
    order = slice(None, None, -1 if axis_format.is_descending else 1)
    model, observed, mask = (
        np.array([values[: len(axis)][order] for values in field])
        for field in zip(*rows, strict=True)
    )
    # The conversion of a flux of 1 gives the factor that undoes `to_flambda`.
    wavelength = u.Quantity(axis).to_value(u.AA, u.spectral())
    ones = Batch.create(wavelength, np.ones(len(wavelength)), flux_unit=axis_format.flux_unit)
    factor, unit = to_flambda(ones).flux[0, order], u.Unit(axis_format.flux_unit)

    def restore_shape(values: Array) -> Array:
        return values[0] if stack_axis is None else np.moveaxis(values, 1, stack_axis)

    meta = meta | {"observed": restore_shape(observed / factor << unit)}
    return Spectrum(
        flux=restore_shape(model / factor << unit),
        spectral_axis=axis.copy(),
        spectral_axis_index=stack_axis or 0,
        mask=restore_shape(mask),
        meta=meta | ({"medium": axis_format.medium} if axis_format.medium else {}),
    )
