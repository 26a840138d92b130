"""Merging the spectra of one star into the segments of one batch."""

from collections.abc import Iterable, Iterator
from itertools import chain, groupby, pairwise
from operator import itemgetter

import numpy as np

from stellarlsu.core.batch import Batch
from stellarlsu.core.failures import ReadFailure
from stellarlsu.core.flux import to_flambda
from stellarlsu.core.rechunk import concatenate
from stellarlsu.io.chunks import ReadResult, rechunk_results
from stellarlsu.numerics.air import air_to_vacuum
lazy from stellarlsu.numerics.noise import NoiseEstimatorSettings, estimate_sigma

# The minimum of sigma / flux, which bounds the weight of a noise-free segment.
_MIN_RELATIVE_NOISE = 1e-3


def merge_star_segments(results: Iterable[ReadResult]) -> Iterator[ReadResult]:
    """Merge consecutive rows with equal ``context.combined_star_index`` into one star.

    A star's read failures are yielded after it.
    """
    runs = chain.from_iterable(map(_split_by_star, results))
    stars = (
        _merge_star(star_index, [result for _, result in star_runs])
        for star_index, star_runs in groupby(runs, itemgetter(0))
    )
    return rechunk_results(chain.from_iterable(stars))


def _split_by_star(result: ReadResult) -> Iterator[tuple[int, ReadResult]]:
    """Yield each run of rows of one star, with the star's index."""
    if isinstance(result, ReadFailure):
        yield result.combined_star_index, result
        return
    stars = np.asarray(result.context.combined_star_index)
    starts = np.flatnonzero(np.diff(stars, prepend=-1)).tolist()
    for start, stop in pairwise([*starts, len(result)]):
        yield int(stars[start]), result[start:stop]


def _merge_star(star_index: int, results: list[ReadResult]) -> Iterator[ReadResult]:
    if segments := [result for result in results if isinstance(result, Batch)]:
        yield _merge_segments(star_index, segments)
    yield from (result for result in results if isinstance(result, ReadFailure))


def _merge_segments(star_index: int, segments: list[Batch]) -> Batch:
    for unify in _unify_flux_units, _unify_frames, _unify_media, _fill_missing_sigma:
        segments = unify(segments)
    star = concatenate(segments)
    rule_name = np.asarray(star.context.combined_star_name)[0]
    candidates = rule_name, (star.metadata.ids or [None])[0], star_index
    name = next(name for name in candidates if name is not None)
    star = star.with_context(combined_star_index=None, combined_star_name=None)
    return star.with_info(id=[name] * len(star), piece=list(range(len(star))))


def _unify_flux_units(segments: list[Batch]) -> list[Batch]:
    """Convert to Fλ and one dtype. Scales may differ, since each segment has its own continuum."""
    if len({segment.flux_unit for segment in segments}) > 1:
        segments = [to_flambda(segment).replace(flux_unit="") for segment in segments]
    if len({segment.flux.dtype for segment in segments}) == 1:
        return segments
    return [
        segment.replace(
            flux=segment.flux.astype(float),
            sigma=None if segment.sigma is None else segment.sigma.astype(float),
        )
        for segment in segments
    ]


def _unify_frames(segments: list[Batch]) -> list[Batch]:
    """Among observed-frame segments, treat a rest-frame one as observed at zero velocity."""
    if all(segment.shifted for segment in segments):
        return segments
    return [_mark_as_observed(segment) if segment.shifted else segment for segment in segments]


def _mark_as_observed(segment: Batch) -> Batch:
    observed = segment.replace(shifted=False, velocity=np.zeros(len(segment)))
    return observed.with_info(rv_frame=["source"] * len(segment))


def _unify_media(segments: list[Batch]) -> list[Batch]:
    """Convert mixed media to vacuum. If any medium is unknown, the star's medium is unknown."""
    if len(media := {segment.medium for segment in segments}) == 1:
        return segments
    medium = "" if "" in media else "vacuum"
    return [
        segment.replace(
            medium=medium, grid=air_to_vacuum(segment.wavelength), stretch=np.ones(len(segment))
        )
        if segment.medium == "air"
        else segment.replace(medium=medium)
        for segment in segments
    ]


def _fill_missing_sigma(segments: list[Batch]) -> list[Batch]:
    """If only some segments have uncertainties, estimate the others' from their flux."""
    if len({segment.sigma is None for segment in segments}) == 1:
        return segments
    return [_add_sigma(segment) if segment.sigma is None else segment for segment in segments]


def _add_sigma(segment: Batch) -> Batch:
    min_sigma = _MIN_RELATIVE_NOISE * np.abs(segment.flux)
    sigma = np.fmax(estimate_sigma(segment.flux, segment.mask, NoiseEstimatorSettings()), min_sigma)
    return segment.replace(sigma=sigma, mask=segment.mask | ~(sigma > 0))
