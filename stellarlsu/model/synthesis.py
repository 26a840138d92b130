"""The spectrum that a model expects of a star with given labels."""

import warnings
from collections.abc import Mapping
from typing import Any

import astropy.units as u
import numpy as np
from scipy.ndimage import gaussian_filter1d, maximum_filter1d, minimum_filter1d
from specutils import Spectrum

from stellarlsu.errors import InputError
from stellarlsu.io.label_units import convert_to_label_unit
from stellarlsu.io.labels.names import canonicalize_label
from stellarlsu.numerics import Array
from stellarlsu.numerics.resample import interpolate_gaps
from stellarlsu.pipeline.fitted import FittedPipeline
from stellarlsu.pipeline.label_spec import convert_to_fitted_scale
from stellarlsu.pipeline.settings import SynthesisSettings


def synthesize_spectrum(pipeline: FittedPipeline, supplied: Mapping[str, Any]) -> Spectrum:
    """Return one normalized spectrum, or a stack if any label is an array."""
    values, model = _parse_labels(pipeline, supplied), pipeline.preprocessor.spectrum_model
    fitted = pipeline.invert_corrections(convert_to_fitted_scale(pipeline.labels, values))
    if len(
        distant := values[pipeline.space.compute_anchor_distance(fitted) > pipeline.space.radius]
    ):
        pairs = zip(pipeline.label_names, distant[0], strict=True)
        example = ", ".join(f"{name} = {value:g}" for name, value in pairs)
        warnings.warn(
            f"No training star has labels near {example}, so that spectrum is an extrapolation.",
            stacklevel=3,
        )
    flux = model.synthesize(fitted)
    mask = np.tile(~model.usable_mask, (len(flux), 1))
    flux /= _compute_upper_envelope(
        interpolate_gaps(flux.copy(), mask), model.layout.pixel_kms, pipeline.synthesis_settings
    )
    flux[:, ~model.trained_mask] = 1
    is_stack = any(isinstance(each, list | tuple) or np.ndim(each) for each in supplied.values())
    rows = slice(None) if is_stack else 0
    meta: dict[str, Any] = {
        label.name: column[rows] * u.Unit(label.unit)
        for label, column in zip(pipeline.labels, values.T, strict=True)
    }
    meta["resolving_power"] = model.resolving_power
    if model.fits_velocity:
        meta |= {"medium": "vacuum", "rest_frame": True}
    return Spectrum(
        flux=flux[rows] << u.one,
        spectral_axis=model.grid * u.AA,
        spectral_axis_index=flux[rows].ndim - 1,
        mask=mask[rows],
        meta=meta,
    )


def _compute_upper_envelope(flux: Array, pixel_kms: float, settings: SynthesisSettings) -> Array:
    """Return the smoothed morphological closing of each row of ``flux``."""
    width = settings.envelope_width / pixel_kms
    window = 2 * int(width / 2) + 1
    smoothed = gaussian_filter1d(flux, settings.peak_smoothing, mode="nearest")
    closed = minimum_filter1d(maximum_filter1d(smoothed, window, mode="reflect"), window)
    return gaussian_filter1d(closed, width * settings.envelope_smoothing, mode="nearest")


def _parse_labels(pipeline: FittedPipeline, supplied: Mapping[str, Any]) -> Array:
    """Return a row of labels for each spectrum, in the model's order and units."""
    by_index = {
        pipeline.get_label_index(canonicalize_label(name)): value
        for name, value in supplied.items()
    }
    if missing := [
        name for index, name in enumerate(pipeline.label_names) if index not in by_index
    ]:
        raise InputError(f"A spectrum needs every label. Give {' and '.join(missing)} too.")
    columns = []
    for index, label in enumerate(pipeline.labels):
        values = convert_to_label_unit(by_index[index], label.unit, label.name)
        low, high = (pipeline.summary["labels"][label.name][key] for key in ("min", "max"))
        tolerance = pipeline.synthesis_settings.range_tolerance * max(abs(low), abs(high))
        if len(outside := values[~((low - tolerance <= values) & (values <= high + tolerance))]):
            raise InputError(
                f"{label.name} = {outside[0]:g} is outside the range of the training stars, "
                f"{low:.4g} to {label.format_value(high, '.5g')}."
            )
        columns.append(values)
    if len(lengths := set(map(len, columns)) - {1}) > 1:
        raise InputError(
            f"The labels have {' and '.join(map(str, sorted(lengths)))} values. "
            "Give each one value, or one for each spectrum."
        )
    return np.column_stack(np.broadcast_arrays(*columns))
