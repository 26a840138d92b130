"""The metadata that a reader extracted from a file, as text."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from stellarlsu.core.batch import Batch
from stellarlsu.numerics import Array


class MetadataField(NamedTuple):
    """One line of ``stellarlsu inspect``."""

    name: str
    value: str
    origin: str


def describe_file(batch: Batch, origins: Mapping[str, str]) -> list[MetadataField]:
    """List a file's metadata fields, with the origins that its reader recorded."""

    def get_origin(name: str) -> str:
        return "".join(filter(str.isprintable, origins.get(name, "")))

    def make_field(name: str, value: str | None, default: str = "not given") -> MetadataField:
        return MetadataField(name, value or default, get_origin(name) if value else "")

    metadata, pixel_counts = batch.metadata, batch.pixel_counts
    is_unpadded = np.arange(batch.flux.shape[1]) < pixel_counts[:, None]
    wavelength = np.broadcast_to(batch.wavelength, is_unpadded.shape)[is_unpadded]
    star_count, masked_fraction = len(batch.star_starts()), batch.mask[is_unpadded].mean()
    ra, dec = _format_range(metadata.ra, ".5f"), _format_range(metadata.dec, ".5f")
    mjd = _format_range(metadata.mjd, ".4f")
    velocity = _format_range(batch.velocity, ".2f", "km/s")
    resolving_power = _format_range(batch.resolving_power, ",.0f")
    segment_count = f"{len(batch):,}" if len(batch) > star_count else None
    mask_origin = get_origin("mask") or "pixels with no usable flux or error"
    return [
        MetadataField("reader", origins["reader"], ""),
        make_field("stars", f"{star_count:,}"),
        make_field("pieces", segment_count, "1 for each star"),
        make_field("pixels", _format_range(pixel_counts, ",d") + " in each" * (len(batch) > 1)),
        make_field("wavelength", _format_range(wavelength, ".2f", "Å")),
        make_field("unit", "converted to Å"),
        make_field("medium", batch.medium),
        make_field("velocity", velocity, "not given; a model measures it"),
        make_field("frame", ", ".join(sorted(set(filter(None, metadata.rv_frames or ()))))),
        make_field("resolving power", resolving_power, "not given; a model fits it"),
        make_field("flux", batch.flux_unit or "no unit"),
        make_field("errors", _format_median_snr(batch), "none; a model estimates them"),
        MetadataField("mask", f"{masked_fraction:.1%} of pixels", mask_origin),
        make_field("position", ra and f"RA {ra}, Dec {dec}"),
        make_field("date", mjd and f"MJD {mjd}"),
    ]


def _format_range(values: Array | None, format_spec: str, unit: str = "") -> str:
    """Format the single value or the range of the finite values; empty if there is none."""
    if values is None or not len(finite := values[np.isfinite(values)]):
        return ""
    bounds = dict.fromkeys(format(bound, format_spec) for bound in (finite.min(), finite.max()))
    return f"{' to '.join(bounds)} {unit}".strip()


def _format_median_snr(batch: Batch) -> str | None:
    if batch.sigma is None:
        return None
    snr = batch.flux[~batch.mask] / batch.sigma[~batch.mask]
    return f"median S/N {np.median(snr):,.1f}" if len(snr) else "no usable pixel"
