"""The reference stars: the first of the sample, which train the preprocessor."""

from collections.abc import Sequence
from copy import replace
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from stellarlsu.core.batch import Batch
from stellarlsu.errors import InputError
from stellarlsu.numerics import Array
from stellarlsu.numerics.threads import thread_map
from stellarlsu.pipeline.preprocessing import Preprocessor, prepare_observed
from stellarlsu.pipeline.records import take_rows
from stellarlsu.spectrum_model.layout import BIN_PIXELS, GridLayout
from stellarlsu.spectrum_model.model import SpectrumModel
from stellarlsu.spectrum_model.observations import GridSpectra, add_noise_estimate
from stellarlsu.spectrum_model.settings import FitSettings
from stellarlsu.spectrum_model.templates import Templates
from stellarlsu.spectrum_model.training import frames
from stellarlsu.spectrum_model.training.model import train_spectrum_model
from stellarlsu.spectrum_model.training.normalization import NormalizedSpectra, normalize_spectra
from stellarlsu.training.checks import MIN_STAR_COUNT
from stellarlsu.training.pooling import PooledStars, ReferenceStars, build_grid_batch, pool_sources
from stellarlsu.training.repeats import group_repeats
from stellarlsu.training.training_set import TrainingSet

# With less of the range, a star would contribute mostly its own gaps to the components.
_MIN_COVERAGE = 0.3
# Fewer pixels constrain nothing beside the continuum.
_MIN_PIXEL_COUNT = 4 * BIN_PIXELS
# With more rejected velocities than this, all are measured again with the model's templates.
_MAX_REJECTED_FRACTION = 0.02


@dataclass
class PreprocessorFit:
    """A fitted preprocessor, with the data that its cross-validation needs.

    Attributes
    ----------
    preprocessor : Preprocessor
        Fitted to all the reference stars.
    batches : list of Batch
        Those stars as observed, numbered by ``context.sample_index``.
    used_indices : ndarray of int
        The numbers of those that the spectrum model has used.
    resampled, stars
        A row for each of those.
    pooled : PooledStars
        How the sources were put on one scale.
    rejected_velocity_count : int
        How many have lines that contradict their supplied velocity.
    """

    preprocessor: Preprocessor
    batches: list[Batch]
    used_indices: Array
    resampled: GridSpectra
    stars: ReferenceStars
    pooled: PooledStars
    rejected_velocity_count: int

    def refit_without(self, mask: Array) -> Preprocessor:
        """Fit the spectrum model again, without the used stars that are in ``mask``."""
        model = self.preprocessor.spectrum_model
        refitted = _train_on_distinct(
            model.layout, model.resolving_power, model.fits_velocity, model.settings,
            take_rows(self.stars, ~mask), like=model,
        )  # fmt: skip
        return replace(self.preprocessor, spectrum_model=refitted)


def fit_preprocessor(
    transforms: list[Any], batches: Sequence[Batch], training_set: TrainingSet
) -> PreprocessorFit:
    """Fit the shared transforms and the spectrum model.

    The batches' ``context.label_row`` indexes the table of ``training_set``.
    """
    numbered, settings = _number_stars(batches), FitSettings()
    observed = [frames.merge_segments(batch, settings) for batch in numbered]
    observed_transforms, restored_transforms = _fit_observed_transforms(
        transforms, observed, settings
    )
    fits_velocity = any(transform.shifts_to_rest for transform in transforms)
    observed = [
        prepare_observed(b, observed_transforms, restored_transforms, settings) for b in observed
    ]
    label_rows: list[Any] = [batch.context.label_row for batch in numbered]
    starts = (batch.star_starts() for batch in numbered)
    table_rows = np.concatenate(list(map(np.take, label_rows, starts, strict=True)))
    exclude = training_set.loader.options.exclude
    aligned, rejected_count = observed, 0
    if fits_velocity:
        aligned, rejected_count = _determine_frames(
            observed, frames.build_line_list_templates(settings), settings
        )
    grid, resolving_power = _fit_restored_transforms(
        restored_transforms, aligned, fits_velocity, settings
    )
    layout = frames.build_layout(grid)

    def fit_aligned(aligned: list[Batch], rejected_count: int) -> PreprocessorFit:
        resampled = frames.resample_to_rest(
            layout, aligned, resolving_power, fits_velocity, exclude, settings
        )
        used = _find_well_covered(resampled.mask[:, : len(grid)], grid)
        resampled = take_rows(resampled, used)
        stars = _label_stars(
            normalize_spectra(layout, resampled, settings), training_set, table_rows[used]
        )
        train = partial(_train_on_distinct, layout, resolving_power, fits_velocity, settings)
        pooled = pool_sources(stars, training_set.sources, train)
        is_tied = training_set.sources.is_tied[stars.source]
        batches = _replace_synthetic(numbered, aligned, grid, pooled, used, is_tied)
        if not (is_kept := pooled.is_kept).all():
            used, resampled = used[is_kept], take_rows(resampled, is_kept)
            stars = take_rows(stars, is_kept)
        preprocessor = Preprocessor(
            observed_transforms, train(stars), restored_transforms, resolving_power
        )
        return PreprocessorFit(
            preprocessor, batches, used, resampled, stars, pooled, rejected_count
        )

    fit = fit_aligned(aligned, rejected_count)
    any_unknown = any(_has_unknown_velocity(batch).any() for batch in observed)
    if not (
        fits_velocity and (any_unknown or rejected_count > _MAX_REJECTED_FRACTION * len(table_rows))
    ):
        return fit
    # The model's templates give better velocities than those built from the line list.
    templates = fit.preprocessor.spectrum_model.templates
    del fit
    return fit_aligned(*_determine_frames(observed, templates, settings))


def _label_stars(
    spectra: NormalizedSpectra, training_set: TrainingSet, rows: Array
) -> ReferenceStars:
    weights, names = training_set.weights, training_set.table.groups
    return ReferenceStars(
        spectra=spectra,
        labels=training_set.labels[rows],
        errors=training_set.errors[rows],
        weight=np.ones(len(rows)) if weights is None else weights[rows].mean(axis=1),
        table_rows=rows,
        source=training_set.sources.row_source[rows],
        star=np.unique(rows if names is None else names[rows], return_inverse=True)[1],
        is_independent=np.ones(len(rows), bool),
    )


def _train_on_distinct(
    layout: GridLayout, resolving_power: float, fits_velocity: bool, settings: FitSettings,
    stars: ReferenceStars, like: SpectrumModel | None = None,
) -> SpectrumModel:  # fmt: skip
    """Train on each star's least noisy spectrum in each source: repeats would pass for signal."""
    spectra = stars.spectra
    star_index = group_repeats(np.arange(len(stars.labels)), stars.labels, spectra.flux, None)
    order = np.argsort(spectra.variance.mean(axis=1), kind="stable")
    keys = np.column_stack([star_index, stars.source])[order]
    rows = np.sort(order[np.unique(keys, axis=0, return_index=True)[1]])
    # `check_stars` rejects so few stars later, with the cause.
    if MIN_STAR_COUNT // 2 <= len(rows) < len(order):
        stars = take_rows(stars, rows)
    model = train_spectrum_model(
        layout, stars.spectra, stars.labels, resolving_power, fits_velocity, settings, like,
        stars.weight,
    )  # fmt: skip
    model.is_pooled = bool(np.ptp(stars.source)) if like is None else like.is_pooled
    return model


def _replace_synthetic(
    batches: list[Batch], merged: list[Batch], grid: Array, pooled: PooledStars, used: Array,
    is_tied: Array,
) -> list[Batch]:  # fmt: skip
    """Give the regression the tied synthetic spectra that are kept, in place of all the originals.

    ``merged`` has one row for each star of ``batches``. ``used`` numbers those of ``pooled``.
    """
    if not is_tied.any():
        return batches
    real, tied = [], []
    for batch, stars in zip(batches, merged, strict=True):
        real.append(batch[~np.isin(np.asarray(batch.context.sample_index), used[is_tied])])
        numbers = np.asarray(stars.context.sample_index)
        if (is_kept := np.isin(numbers, used[is_tied & pooled.is_kept])).any():
            spectra = take_rows(pooled.stars.spectra, np.searchsorted(used, numbers[is_kept]))
            context = replace(stars.context[is_kept], pixel_count=None)
            tied.append(build_grid_batch(grid, spectra).replace(context=context))
    return [batch for batch in real if len(batch)] + tied


def _number_stars(batches: Sequence[Batch]) -> list[Batch]:
    numbered, start = [], 0
    for batch in batches:
        segment_counts = np.diff(batch.star_starts(), append=len(batch))
        indices = np.arange(start, start := start + len(segment_counts))
        numbered.append(batch.with_context(sample_index=np.repeat(indices, segment_counts)))
    return numbered


def _has_unknown_velocity(batch: Batch) -> Array:
    return np.isnan(batch.velocity) & (not batch.shifted)


def _fit_observed_transforms(
    transforms: list[Any], batches: list[Batch], settings: FitSettings
) -> tuple[list[Any], list[Any]]:
    """Fit the transforms that precede the spectrum model; return those, and the others."""
    # If no transform declares that it takes restored spectra, the spectrum model comes first.
    count = next((index for index, step in enumerate(transforms) if step.restored_input), 0)
    for index, step in enumerate(transforms[:count]):
        step.fit(
            [
                add_noise_estimate(
                    prepare_observed(batch, transforms[:index], [], settings), settings
                )
                for batch in batches
            ]
        )
    return transforms[:count], transforms[count:]


def _determine_frames(
    batches: list[Batch], templates: Templates, settings: FitSettings
) -> tuple[list[Batch], int]:
    """Return the batches with velocities and media, and the number of rejected velocities."""
    aligned, rejected = zip(
        *thread_map(lambda batch: frames.determine_frames(batch, templates, settings), batches),
        strict=True,
    )
    if all(_has_unknown_velocity(batch).all() for batch in aligned):
        raise InputError(
            "The velocities of the training spectra are unknown, and cannot be measured from "
            "their lines. Pass radial_velocity (--radial-velocity), which is 0 km/s for spectra "
            "at rest, or add an rv column to the labels."
        )
    return list(aligned), int(sum(map(np.sum, rejected)))


def _fit_restored_transforms(
    transforms: list[Any], batches: list[Batch], fits_velocity: bool, settings: FitSettings
) -> tuple[Array, float]:
    """Fit the transforms in order; return the grid and the resolving power of their output."""
    unknown_masks = [_has_unknown_velocity(batch) & fits_velocity for batch in batches]
    batches = [
        add_noise_estimate(batch[~unknown] if unknown.any() else batch, settings)
        for batch, unknown in zip(batches, unknown_masks, strict=True)
        if not unknown.all()
    ]
    for transform in transforms:
        transform.fit(batches)
        batches = list(thread_map(transform.apply, batches))
    grid = batches[0].shared_grid("A model")
    if any(not np.array_equal(batch.shared_grid("A model"), grid) for batch in batches):
        raise InputError(
            "The spectra are not all on one grid. Add Rebin to the model's transforms."
        )
    if len(grid) < _MIN_PIXEL_COUNT:
        raise InputError(
            f"The grid has {len(grid)} pixels, and a model needs {_MIN_PIXEL_COUNT}. "
            "Widen the range."
        )
    supplied = np.concatenate([batch.resolving_power for batch in batches])
    return grid, float(np.nanmedian(supplied)) if np.isfinite(supplied).any() else np.nan


def _find_well_covered(mask: Array, grid: Array) -> Array:
    """Return the indices of the stars with enough of the pixels that any star has."""
    min_count = max(_MIN_COVERAGE * np.count_nonzero(~mask.all(axis=0)), _MIN_PIXEL_COUNT - 1)
    indices = np.flatnonzero((~mask).sum(axis=1) > min_count)
    if not len(indices):
        raise InputError(
            f"No training spectrum covers {_MIN_COVERAGE:.0%} of {grid[0]:.0f} to {grid[-1]:.0f} Å "
            "with good pixels. Check their range and masks, or set Rebin's range."
        )
    return indices
