"""Conversion of a batch's estimates to result rows."""

from collections.abc import Sequence
from copy import replace

import numpy as np

from stellarlsu.core.batch import Batch
from stellarlsu.core.failures import FailureCode
from stellarlsu.core.flags import Flag
from stellarlsu.numerics import Array
from stellarlsu.pipeline.covariance import compute_correlation, get_variances
from stellarlsu.pipeline.fitted import Estimates, FittedPipeline
from stellarlsu.pipeline.label_spec import LabelSpec
from stellarlsu.pipeline.preprocessing import Failures, PreprocessedSpectra
from stellarlsu.pipeline.priors import StarPriors
from stellarlsu.pipeline.results import ResultRows


def build_results(
    pipeline: FittedPipeline,
    observed: Batch,
    spectra: PreprocessedSpectra,
    estimates: Estimates,
    card_names: Sequence[str],
) -> ResultRows:
    """Assemble one row for each star. A failed star has NaN values and its failure message."""
    with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
        correlation = np.nan_to_num(compute_correlation(estimates.covariance))
        values, errors = convert_to_label_units(pipeline.labels, estimates)
    fit, failures = spectra.summary, Failures(*map(np.copy, spectra.failures))
    failures.record(
        ~np.isfinite(values + errors).all(axis=1) & ~failures.mask,
        FailureCode.UNPHYSICAL_ESTIMATE,
        "The regression gives a non-finite or unphysical value. Check the flux.",
    )
    failed = failures.mask

    def blank_failed(column: Array) -> Array:
        return np.where(failed, np.nan, column.T).T

    first_labels, second_labels = np.triu_indices(len(pipeline.labels), 1)
    velocity_measured = np.isnan(observed.velocity[observed.star_starts()]) & (not observed.shifted)
    rv = blank_failed(fit.velocities.velocity)
    return replace(
        ResultRows.from_metadata(spectra.batch.metadata, len(pipeline.labels), card_names),
        values=blank_failed(values),
        errors=blank_failed(errors),
        statistical_errors=blank_failed(errors * np.sqrt(1 - estimates.systematic_fraction)),
        systematic_errors=blank_failed(errors * np.sqrt(estimates.systematic_fraction)),
        correlations=blank_failed(correlation[:, first_labels, second_labels]),
        rv=rv,
        rv_err=blank_failed(fit.velocities.error),
        resolving_power=blank_failed(fit.resolving_power),
        snr=fit.snr,
        observed_snr=fit.observed_snr,
        secondary_fraction=blank_failed(fit.secondary.fraction),
        secondary_rv=blank_failed(fit.secondary.velocity),
        chi2=blank_failed(fit.chi2),
        novelty=blank_failed(pipeline.limits.compute_novelty(fit.diagnostics)),
        flags=np.where(failed, Flag.NO_ESTIMATE.value, estimates.flags.bits),
        reason=np.where(failed, failures.message, estimates.flags.reasons),
        failure_code=failures.code,
        assumed_vacuum=velocity_measured & np.isfinite(rv) & (not observed.medium),
    )


def convert_to_label_units(
    labels: Sequence[LabelSpec], estimates: Estimates
) -> tuple[Array, Array]:
    """Return the values and errors, shape (n_stars, n_labels), in each label's own unit."""
    values, errors = estimates.values.copy(), np.sqrt(get_variances(estimates.covariance))
    for label, value, error in zip(labels, values.T, errors.T, strict=True):
        value[:] = np.where(label.is_physical(value), label.from_fitted_scale(value), np.nan)
        error *= label.compute_scale_derivative(value)
    return values, errors


def record_priors(results: ResultRows, priors: StarPriors, label_names: list[str]) -> ResultRows:
    """Name the labels of each star that have a prior."""
    # A fixed label is returned as it was supplied, without the rounding of a logarithm.
    is_fixed = (priors.errors == 0) & np.isfinite(results.values)
    names = np.array(label_names)
    listed = [" ".join(names[has_prior]) for has_prior in np.isfinite(priors.values)]
    values = np.where(is_fixed, priors.values, results.values)
    return replace(results, values=values, priors=np.array(listed, object))
