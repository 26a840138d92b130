"""The flags of estimates that the training set, or the spectrum, does not support."""

from collections.abc import Callable

import numpy as np

from stellarlsu.core.flags import Flag
from stellarlsu.numerics import Array
from stellarlsu.pipeline.covariance import get_variances
from stellarlsu.pipeline.estimation import Estimation
from stellarlsu.pipeline.fitted import Estimates, FittedPipeline
from stellarlsu.pipeline.flags import describe_first_label
from stellarlsu.pipeline.result_rows import convert_to_label_units


def flag_sparse_labels(pipeline: FittedPipeline, estimation: Estimation, star_mask: Array) -> None:
    """Flag those of ``star_mask`` that stop at the edge of the training labels, or lie in a hole.

    These tests are indirect, so they are for the stars that no reference model has decided.
    """
    fit, space, settings = estimation.raw.fit, pipeline.space, pipeline.limits.settings
    flags, values = estimation.estimates.flags, estimation.uncalibrated

    def add_flag(mask: Array, describe: Callable[[int], str]) -> None:
        is_unflagged = flags.bits & Flag.OUTSIDE_LABELS == 0
        flags.add(Flag.OUTSIDE_LABELS, mask & star_mask & is_unflagged, describe)

    unconstrained, errors = values + fit.prior_offset, estimation.errors
    offset = fit.prior_offset / np.sqrt(get_variances(fit.covariance))
    at_edge = (unconstrained < space.low + errors) & (offset < -settings.max_edge_offset)
    at_edge |= (unconstrained > space.high - errors) & (offset > settings.max_edge_offset)
    # Any value is within such a large error of an edge.
    at_edge &= errors < space.scale
    add_flag(
        at_edge.any(axis=1) & (fit.isolation > settings.max_edge_isolation),
        lambda star: (
            "The estimate stops at the edge, "
            f"{describe_first_label(pipeline.labels, space, values[star], at_edge[star])}, with an "
            f"isolation of {fit.isolation[star]:.3g} (limit {settings.max_edge_isolation:g})."
        ),
    )
    distance = space.compute_anchor_distance(np.where(star_mask[:, None], values, space.center))
    add_flag(
        distance > space.radius,
        lambda star: (
            f"The nearest training labels are {distance[star]:.3g} standard deviations away "
            f"(limit {space.radius:.3g})."
        ),
    )
    add_flag(
        fit.isolation > settings.max_isolation,
        lambda star: (
            f"The distance to neighboring training labels is {fit.isolation[star]:.3g} times the "
            f"median (limit {settings.max_isolation:g})."
        ),
    )


def flag_unconstrained_labels(
    pipeline: FittedPipeline, estimates: Estimates, coverage: Array
) -> None:
    """Flag the stars whose final errors are no smaller than the spread of the training labels.

    One large error beside small ones still describes its label, and sets no flag. The exception
    is a logarithmic label, whose symmetric error is then meaningless.

    The flag is GAPS if the fit's ``coverage`` of the grid is low, and otherwise OUTSIDE_LABELS.
    """
    labels, settings = pipeline.labels, pipeline.limits.settings
    relative_errors = np.sqrt(get_variances(estimates.covariance)) / pipeline.space.scale
    with np.errstate(over="ignore", invalid="ignore"):
        errors = convert_to_label_units(labels, estimates)[1]
    typical_errors = [pipeline.summary["labels"][label.name]["held_out_mae"] for label in labels]
    is_large = (relative_errors > 1) & (errors / typical_errors > settings.max_error_ratio)
    is_imprecise = (relative_errors > settings.max_relative_error).all(axis=1)
    is_large &= is_imprecise[:, None] | [label.logarithmic for label in labels]
    is_short = coverage < settings.min_coverage
    is_uninformative = is_short & is_imprecise
    estimates.flags.add(
        Flag.GAPS,
        is_uninformative,
        lambda star: (
            f"The spectrum covers {coverage[star]:.0%} of the model's range "
            f"(limit {settings.min_coverage:.0%}), and constrains no label."
        ),
    )

    def describe_error(star: int) -> str:
        index = np.where(is_large[star], relative_errors[star], 0).argmax()
        label = labels[index]
        return (
            f"The spectrum does not constrain {label.name}: its error of "
            f"{label.format_value(errors[star, index], '.5g' if label.logarithmic else '.3g')} is "
            f"{relative_errors[star, index]:.2f} times the spread of the training labels (limit 1)."
        )

    is_unconstrained = is_large.any(axis=1) & ~is_uninformative
    estimates.flags.add(Flag.GAPS, is_unconstrained & is_short, describe_error)
    estimates.flags.add(Flag.OUTSIDE_LABELS, is_unconstrained & ~is_short, describe_error)
