"""Fitting of the cascade by iteratively reweighted ridge regression."""

from typing import NamedTuple

import numpy as np

from stellarlsu.numerics import Array
from stellarlsu.numerics.gates import Gate
from stellarlsu.numerics.ridge import compute_held_out_residuals, fit_ridge, solve_ridge
from stellarlsu.regressors.local.cascade import Stage, predict_labels, stack_gate_inputs


class _StageSettings(NamedTuple):
    max_terms: int
    n_gate_functions: int
    max_iterations: int
    gate_score_scale: float


# These hyperparameters were chosen by cross-validation on training stars. No prediction reads them.
_STAGE_SETTINGS = (
    _StageSettings(max_terms=256, n_gate_functions=1, max_iterations=8, gate_score_scale=0.0),
    _StageSettings(max_terms=500, n_gate_functions=64, max_iterations=4, gate_score_scale=0.5),
    _StageSettings(max_terms=1000, n_gate_functions=64, max_iterations=6, gate_score_scale=0.0),
)
_MAX_TERMS_PER_STAR = 4
# The number of leading scores among a gate's inputs, and the scale of its noise input.
_GATE_SCORE_COUNT, _GATE_NOISE_SCALE = 4, 0.5
# Penalties are scaled together between these gate function indices, and component indices.
_FUNCTION_FAMILY_EDGES = (1, 5, 16, 40)
_COMPONENT_FAMILY_EDGES = (1, 5, 10, 15, 20, 40, 80, 160)
# About the magnitude of a leading score, so that one initial penalty suits both.
_CONSTANT_COMPONENT = 0.3
_INITIAL_PENALTY = 0.01
# A stage that multiplies the held-out error by more than this is dropped, with its successors.
_MAX_ERROR_RATIO = 1.25
# A label is downweighted beyond this many median absolute residuals.
_OUTLIER_THRESHOLD = 3.5
# The threshold on a star's RMS residual over all labels is lower by this factor.
_JOINT_OUTLIER_FACTOR = 1.8
_MAX_SCATTER_FUNCTIONS = 24
# In median absolute residuals. It bounds the logarithm of a residual near zero.
_LOG_RESIDUAL_OFFSET = 0.3


def fit_stages(
    scores: Array, noise: Array, y: Array, weight: Array, outlier_weight: Array, groups: Array
) -> tuple[list[Stage], Array]:
    """Fit the stages in order, each gated on the held-out estimates of its predecessor.

    For each label, a stage minimizes Σᵢ wᵢ (yᵢ − ŷᵢ)² + Σ_t penalty_t coef_t², where w is
    ``weight`` times the predecessor's `_compute_robust_weights`.

    Parameters
    ----------
    scores : ndarray, (n_stars, n_scores)
        Principal component scores, with a total variance of 1.
    noise : ndarray, (n_stars,)
        Relative to the median training star's.
    y, weight, outlier_weight : ndarray, (n_stars, n_labels)
        Standardized labels, NaN if missing; their fixed weights; and initial outlier weights.
    groups : ndarray of int, (n_stars,)
        Each row's group index, from 0.

    Returns
    -------
    stages : list of Stage
    held_out : ndarray, (n_stars, n_labels)
        Each row's estimates from fits without its group.
    """
    stages: list[Stage] = []
    n_labels, estimates, scatter_weight = y.shape[1], np.zeros(y.shape), np.ones(y.shape)
    for settings in _STAGE_SETTINGS:
        # Held-out estimates have the same errors as the gate's inputs at prediction time.
        inputs = stack_gate_inputs(estimates, scores[:, :_GATE_SCORE_COUNT], noise)
        previous_error, previous_estimates = np.nanmean(abs(estimates - y)), estimates.copy()
        metric = _build_gate_metric(scores, n_labels, settings.gate_score_scale)
        gate = Gate.fit(inputs, metric, settings.n_gate_functions)
        gate_values = gate(inputs)
        max_terms = min(settings.max_terms, _MAX_TERMS_PER_STAR * len(y))
        terms = _select_terms(gate_values.shape[1], 1 + scores.shape[1], max_terms)
        partitions = [
            np.digitize(terms[1], _COMPONENT_FAMILY_EDGES),
            np.digitize(terms[0], _FUNCTION_FAMILY_EDGES),
        ]
        coef = np.zeros((n_labels, terms.shape[1]))
        penalty = _initialize_penalties(stages, terms, n_labels)
        stage = Stage(gate, terms, coef, penalty, coef[:, :0], _CONSTANT_COMPONENT)
        design = stage.build_design_matrix(gate_values, scores)
        studentized = np.full(y.shape, np.nan)
        for label, valid in enumerate(np.isfinite(y).T):
            sqrt_weight = np.sqrt((weight * outlier_weight * scatter_weight)[valid, label])
            rows, target = design[valid], y[valid, label] * sqrt_weight
            rows *= sqrt_weight[:, None]
            n_groups = len(np.unique(groups[valid]))
            solution = fit_ridge(
                rows, target, n_groups, penalty[label], partitions, settings.max_iterations
            )
            residual, leverage = compute_held_out_residuals(rows, target, solution, groups[valid])
            residual /= sqrt_weight
            coef[label], penalty[label] = solution.coef, solution.penalty
            estimates[:, label] = design @ solution.coef
            estimates[valid, label] = y[valid, label] - residual
            # A high-leverage star has a large held-out residual even if its label is correct.
            variance_inflation = 1 + leverage / (1 - leverage) / outlier_weight[valid, label]
            studentized[valid, label] = residual / np.sqrt(variance_inflation)
        if stages and np.nanmean(abs(estimates - y)) > _MAX_ERROR_RATIO * previous_error:
            return stages, previous_estimates
        stage = stage._replace(log_scatter_coef=_fit_log_scatter(gate_values, studentized))
        stages.append(stage)
        outlier_weight, scatter_weight = _compute_robust_weights(stage, gate_values, studentized)
    return stages, estimates


def compute_normal_equations(
    stages: list[Stage], scores: Array, noise: Array, y: Array, weight: Array
) -> tuple[Array, Array]:
    """Return the last stage's XᵀWX, (n_labels, n_terms, n_terms), and XᵀWy, (n_labels, n_terms).

    Both add over chunks of stars. The arguments are as in `fit_stages`.
    """
    *earlier, last = stages
    estimates = predict_labels(earlier, scores, noise) if earlier else np.zeros(y.shape)
    gate_values = last.gate(last.build_gate_inputs(estimates, scores, noise))
    design = last.build_design_matrix(gate_values, scores)
    residual = y - design @ last.coef.T
    outlier_weight, scatter_weight = _compute_robust_weights(last, gate_values, residual)
    sqrt_weights = np.sqrt(weight * outlier_weight * scatter_weight * np.isfinite(y)).T
    grams = [(rows := design * sqrt_weight[:, None]).T @ rows for sqrt_weight in sqrt_weights]
    return np.array(grams), (np.nan_to_num(y).T * sqrt_weights**2) @ design


def refit_last_stage(stages: list[Stage], grams: Array, moments: Array) -> list[Stage]:
    """Solve the last stage from the sums of `compute_normal_equations`, at fixed penalties."""
    solutions = map(solve_ridge, grams, moments, stages[-1].penalty, strict=True)
    coef = np.array([solution.coef for solution in solutions])
    return [*stages[:-1], stages[-1]._replace(coef=coef)]


def _compute_robust_weights(
    stage: Stage, gate_values: Array, residual: Array
) -> tuple[Array, Array]:
    """Return the outlier weights and the scatter weights, each (n_stars, n_labels).

    With e = |residual| / (threshold × local scatter), the outlier weight is
    1 / (max(e, 1) max(factor × RMS of e over labels, 1)). The scatter weight is proportional to
    1 / scatter, not its square, because the objective is the mean absolute error.
    """
    coef = stage.log_scatter_coef
    log_relative_scatter = gate_values[:, 1 : coef.shape[1]] @ coef[:, 1:].T
    deviation = abs(residual) / np.exp(coef[:, 0] + log_relative_scatter) / _OUTLIER_THRESHOLD
    # Gross errors are correlated between the labels of one star.
    n_valid = np.maximum(np.isfinite(deviation).sum(axis=1), 1)
    joint_deviation = _JOINT_OUTLIER_FACTOR * np.sqrt(np.nansum(deviation**2, axis=1) / n_valid)
    outlier_weight = 1 / (np.fmax(deviation, 1) * np.fmax(joint_deviation[:, None], 1))
    return outlier_weight, np.exp(-log_relative_scatter)


def _select_terms(n_functions: int, n_components: int, max_terms: int) -> Array:
    """Return the pairs (f, c), (2, n_terms), with the smallest (f + 1)(c + 1)."""
    pairs = np.indices((n_functions, n_components)).reshape(2, -1)
    return pairs[:, np.argsort((pairs + 1).prod(axis=0), kind="stable")[:max_terms]]


def _build_gate_metric(scores: Array, n_labels: int, score_scale: float) -> Array:
    """Return the diagonal scaling of a gate's inputs. The scores capture unlabeled variation."""
    deviation = scores[:, :_GATE_SCORE_COUNT].std(axis=0) + 1e-12
    score_factors = score_scale / np.sqrt(deviation * deviation.sum())
    return np.diag([*np.ones(n_labels), *score_factors, _GATE_NOISE_SCALE])


def _initialize_penalties(stages: list[Stage], terms: Array, n_labels: int) -> Array:
    """Return the penalties, (n_labels, n_terms), of the nearest terms of the previous stage."""
    if not stages:
        return np.full((n_labels, terms.shape[1]), _INITIAL_PENALTY)
    previous = stages[-1]
    distances = abs(np.log1p(terms)[:, :, None] - np.log1p(previous.terms)[:, None]).sum(axis=0)
    return previous.penalty[:, distances.argmin(axis=1)]


def _fit_log_scatter(gate_values: Array, residual: Array) -> Array:
    """Regress ln |residual| on the smoothest gate functions. Returns (n_labels, n_functions).

    The intercept is adjusted so that the fitted scatter is the median absolute residual.
    """
    gate_values = gate_values[:, : min(_MAX_SCATTER_FUNCTIONS, 1 + len(gate_values) // 20)]
    log_scatter_coef = np.zeros((residual.shape[1], gate_values.shape[1]))
    for coef, magnitude in zip(log_scatter_coef, abs(residual).T, strict=True):
        valid = np.isfinite(magnitude)
        magnitude, design = magnitude[valid] + 1e-12, gate_values[valid]
        target = np.log(magnitude + _LOG_RESIDUAL_OFFSET * np.median(magnitude))
        coef[:] = np.linalg.lstsq(design, target, rcond=1e-4)[0]
        coef[0] += np.log(np.median(magnitude / np.exp(design @ coef)))
    return log_scatter_coef
