"""Combining a spectrum's estimates with independent priors on the labels."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from stellarlsu.core.batch import Batch
from stellarlsu.core.flags import Flag
from stellarlsu.numerics import Array
from stellarlsu.pipeline.covariance import compute_covariance, get_variances
from stellarlsu.pipeline.fitted import Estimates, FittedPipeline
from stellarlsu.pipeline.flags import describe_range
from stellarlsu.pipeline.label_spec import LabelSpec, convert_to_fitted_scale
from stellarlsu.pipeline.variance import Variances


class StarPriors(NamedTuple):
    """Gaussian priors in the labels' units, shape (n_stars, n_labels); NaN where there is none."""

    values: Array
    errors: Array

    @classmethod
    def from_batch(cls, batch: Batch, label_names: Sequence[str]) -> Self | None:
        """Collect a batch's priors, or return None if it has none.

        A star of several segments has the priors of its first segment with any.
        """
        row_values, row_errors = batch.context.prior_values, batch.context.prior_errors
        if row_values is None or row_errors is None:
            return None
        starts, last_row = batch.star_starts(), len(batch) - 1
        has_prior = np.isfinite(row_values).any(axis=1)
        first_rows = np.minimum.reduceat(
            np.where(has_prior, np.arange(len(batch)), last_row), starts
        )
        rows = np.where(np.logical_or.reduceat(has_prior, starts), first_rows, starts)
        values, errors = np.full((2, len(starts), len(label_names)), np.nan)
        columns = [label_names.index(name) for name in batch.context.prior_names]
        values[:, columns], errors[:, columns] = row_values[rows], row_errors[rows]
        return cls(values, errors)

    def to_fitted_scale(self, labels: Sequence[LabelSpec]) -> StarPriors:
        """Convert the values, and propagate the errors to first order."""
        columns = zip(labels, self.values.T, strict=True)
        derivatives = [label.compute_scale_derivative(values) for label, values in columns]
        errors = self.errors / np.column_stack(derivatives)
        return StarPriors(convert_to_fitted_scale(labels, self.values), errors)


def apply_priors(pipeline: FittedPipeline, estimates: Estimates, priors: StarPriors) -> Estimates:
    """Return estimates that are conditioned on their priors. The flags are updated in place."""
    labels, space, settings = pipeline.labels, pipeline.space, pipeline.prior_settings
    values, errors = priors.to_fitted_scale(labels)
    flags, variance = estimates.flags, get_variances(estimates.covariance)
    tension = abs(values - estimates.values) / np.sqrt(variance + errors**2)
    conflicts = tension > settings.conflict_sigmas

    def describe_conflicts(star: int) -> str:
        return " ".join(
            f"The spectrum alone gives {label.name} = "
            f"{label.from_fitted_scale(estimates.values[star, index]):.4g}, "
            f"{tension[star, index]:.1f} sigma from the prior of {priors.values[star, index]:.4g} "
            f"(limit {settings.conflict_sigmas:g})."
            for index, label in enumerate(labels)
            if conflicts[star, index]
        )

    flags.add(Flag.PRIOR_CONFLICT, conflicts.any(axis=1), describe_conflicts)
    posterior, covariance, variance_factor = condition_on_priors(
        estimates.values, estimates.covariance, values, errors, settings.degrees_of_freedom
    )
    # Only a conflict may leave an error larger than it was without the priors.
    with np.errstate(divide="ignore"):
        max_factor = variance / get_variances(covariance)
    max_factor[conflicts.any(axis=1)] = np.inf
    factor = np.where(np.isnan(values), np.minimum(variance_factor[:, None], max_factor), 1)
    # An estimate that was outside the range before the priors has been tested already.
    low = np.minimum(space.low, estimates.values) - np.sqrt(variance)
    high = np.maximum(space.high, estimates.values) + np.sqrt(variance)
    outside = (posterior < low) | (posterior > high)

    def describe_outside(star: int) -> str:
        index = outside[star].argmax()
        limits = space.low[index], space.high[index]
        return f"With the prior, {describe_range(labels[index], posterior[star, index], *limits)}."

    flags.add(Flag.OUTSIDE_LABELS, outside.any(axis=1), describe_outside)
    fraction = _propagate_systematic_fraction(estimates, covariance, ~np.isnan(values + errors))
    return Estimates(posterior, compute_covariance(covariance, np.sqrt(factor)), flags, fraction)


def _propagate_systematic_fraction(
    estimates: Estimates, posterior_covariance: Array, has_prior: Array
) -> Array:
    """Return the systematic fraction of each posterior variance. A prior's error is statistical.

    The posterior mean responds to the spectrum's estimates by A = P C⁻¹, for the covariances C
    before and P after the priors. Each part of C, with C's correlations, becomes A C_part Aᵀ, and
    the priors contribute P - A C Aᵀ.
    """
    fraction = estimates.systematic_fraction.copy()
    is_valid = (get_variances(estimates.covariance) > 0).all(axis=1)
    stars = has_prior.any(axis=1) & is_valid
    covariance, posterior = estimates.covariance[stars], posterior_covariance[stars]
    response = np.linalg.solve(covariance, posterior).mT

    def propagate(part: Array) -> Array:
        return get_variances(response @ compute_covariance(covariance, np.sqrt(part)) @ response.mT)

    part = fraction[stars]
    prior_variance = np.maximum(get_variances(posterior) - propagate(np.ones(part.shape)), 0)
    fraction[stars] = Variances(
        propagate(1 - part) + prior_variance, propagate(part)
    ).systematic_fraction
    return fraction


def condition_on_priors(
    mean: Array, covariance: Array, values: Array, errors: Array, degrees_of_freedom: float
) -> tuple[Array, Array, Array]:
    """Multiply each star's Gaussian by independent Gaussian priors, one Kalman update a label.

    For label i, with gain K = C[:, i] / (C[i, i] + error²): m += K (value - m[i]), C -= K C[i, :].

    Parameters
    ----------
    mean, values, errors : ndarray, (n_stars, n_labels)
        The last two are NaN where there is no prior.
    covariance : ndarray, (n_stars, n_labels, n_labels)
    degrees_of_freedom : float
        Of the Student t distribution that the residuals follow.

    Returns
    -------
    mean, covariance : ndarray
        Of the product.
    variance_factor : ndarray, (n_stars,)
        For the labels without a prior. With heavy tails, a spectrum that misses one label tends
        to miss the others too.
    """
    mean, covariance = mean.copy(), covariance.copy()
    constraint_count, chi2 = np.zeros((2, len(mean)))
    for index, has_prior in enumerate(np.isfinite(values + errors).T):
        stars = np.flatnonzero(has_prior)
        column, prior_variance = covariance[stars, :, index], errors[stars, index, None] ** 2
        total_variance = column[:, index, None] + prior_variance
        innovation, gain = values[stars, index] - mean[stars, index], column / total_variance
        mean[stars] += gain * innovation[:, None]
        covariance[stars] -= gain[:, :, None] * column[:, None]
        # The subtraction would leave only rounding errors where a prior is sharp.
        covariance[stars, index] = covariance[stars, :, index] = gain * prior_variance
        # A broad prior does not test the spectrum, so each counts by its gain.
        constraint_count[stars] += gain[:, index]
        chi2[stars] += gain[:, index] * innovation**2 / total_variance[:, 0]
    return mean, covariance, _compute_student_factor(degrees_of_freedom, constraint_count, chi2)


def _compute_student_factor(prior_dof: float, constraint_count: Array, chi2: Array) -> Array:
    """Return a conditional Student t variance over the Gaussian one, both from 68% intervals."""
    posterior_dof = prior_dof + constraint_count
    # The half-width of such an interval, in scales, is 1 / (1 - 1 / 2ν) to a part in a thousand.
    prior_width, posterior_width = 1 / (1 - 0.5 / prior_dof), 1 / (1 - 0.5 / posterior_dof)
    squared_scale = (prior_dof + chi2 * prior_width**2) / posterior_dof
    return squared_scale * (posterior_width / prior_width) ** 2
