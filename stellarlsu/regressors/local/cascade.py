"""Evaluation of a cascade of varying-coefficient linear models, and of its Jacobian.

Stage k estimates the standardized labels from principal component scores z and relative noise r:

    ŷᵏ_l = Σ_t coef_lt · g_f(t)(uᵏ) · z̃_c(t),    uᵏ = (ŷᵏ⁻¹, leading scores, ln(1 + r²))

where g is the stage's gate, z̃ = (constant, z), ŷ⁰ = 0, and term t pairs gate function f(t) with
component c(t). Every number in these equations is part of the fitted state.
"""

from typing import Any, NamedTuple, Self

import numpy as np

from stellarlsu.numerics import Array
from stellarlsu.numerics.compiled import kernel
from stellarlsu.numerics.gates import Gate


class Stage(NamedTuple):
    """One varying-coefficient model.

    Attributes
    ----------
    gate : Gate
        g, a function of the previous estimates, the leading scores and the noise.
    terms : ndarray of int, (2, n_terms)
        Each term's gate function and component. Component 0 is the constant.
    coef, penalty : ndarray, (n_labels, n_terms)
        The ridge coefficients and penalties.
    log_scatter_coef : ndarray, (n_labels, n_scatter_functions)
        The logarithm of the median absolute residual, as weights on the first gate functions.
    constant : float
        The value of component 0.
    """

    gate: Gate
    terms: Array
    coef: Array
    penalty: Array
    log_scatter_coef: Array
    constant: float

    @classmethod
    def from_dict(cls, arrays: dict[str, Any]) -> Self:
        """Invert `to_dict`."""
        gate = Gate(*(arrays[f"gate_{name}"] for name in Gate._fields))
        return cls(gate, *(arrays[name] for name in cls._fields[1:]))

    def to_dict(self) -> dict[str, Any]:
        """Return the stage as a flat dict of arrays, which a model file can store."""
        arrays = self._asdict()
        gate_arrays = arrays.pop("gate")._asdict()
        return {f"gate_{name}": array for name, array in gate_arrays.items()} | arrays

    def build_gate_inputs(self, estimates: Array, scores: Array, noise: Array) -> Array:
        """Return u, (n_stars, n_inputs), with as many scores as the gate was fitted to."""
        n_scores = len(self.gate.metric) - estimates.shape[1] - 1
        return stack_gate_inputs(estimates, scores[:, :n_scores], noise)

    def build_components(self, scores: Array) -> Array:
        """Return z̃, (n_stars, 1 + n_scores)."""
        return np.column_stack([np.full(len(scores), self.constant), scores])

    def build_design_matrix(self, gate_values: Array, scores: Array) -> Array:
        """Return the value of each term, (n_stars, n_terms)."""
        design = self.build_components(scores).take(self.terms[1], axis=1)
        design *= gate_values.take(self.terms[0], axis=1)
        return design


def stack_gate_inputs(estimates: Array, leading_scores: Array, noise: Array) -> Array:
    """Return u, (n_stars, n_labels + n_leading_scores + 1)."""
    return np.column_stack([estimates, leading_scores, np.log1p(noise**2)])


@kernel
def _accumulate_terms(
    terms: Array, coef: Array, gate_values: Array, components: Array, estimates: Array
) -> None:
    """Add the terms to ``estimates``. The last three arrays have the stars on their last axis.

    About a tenth of the (function, component) pairs are terms, so this beats a matrix product.
    """
    for term in range(terms.shape[1]):
        function, component = terms[0, term], terms[1, term]
        for label in range(len(coef)):
            weight = coef[label, term]
            for i in range(estimates.shape[1]):
                estimates[label, i] += weight * gate_values[function, i] * components[component, i]


def predict_labels(stages: list[Stage], scores: Array, noise: Array) -> Array:
    """Return ŷ, (n_stars, n_labels), from ``scores``, (n_stars, n_scores), and relative noise."""
    estimates = np.zeros((len(scores), len(stages[0].coef)))
    components = np.empty((1 + scores.shape[1], len(scores)))
    components[1:] = scores.T
    for stage in stages:
        gate_values = stage.gate(stage.build_gate_inputs(estimates, scores, noise)).T.copy()
        components[0], sums = stage.constant, np.zeros(estimates.shape[::-1])
        _accumulate_terms(stage.terms, stage.coef, gate_values, components, sums)
        estimates = sums.T
    return np.ascontiguousarray(estimates)


def predict_with_jacobian(stages: list[Stage], scores: Array, noise: Array) -> tuple[Array, Array]:
    """Return ŷ, (n_stars, n_labels), and ∂ŷ/∂z, (n_stars, n_labels, n_scores)."""
    (n_stars, n_scores), n_labels = scores.shape, len(stages[0].coef)
    estimates, jacobian = np.zeros((n_stars, n_labels)), np.zeros((n_stars, n_labels, n_scores))
    for stage in stages:
        inputs = stage.build_gate_inputs(estimates, scores, noise)
        gate_values = stage.gate(inputs)
        dense_coef = np.zeros((n_labels, gate_values.shape[1], 1 + n_scores))
        dense_coef[:, stage.terms[0], stage.terms[1]] = stage.coef
        gate_weights = np.tensordot(stage.build_components(scores), dense_coef, (1, 2))
        estimates = np.matvec(gate_weights, gate_values)
        input_gradient = stage.gate.compute_gradient(inputs, gate_weights)
        score_gradient = input_gradient[..., n_labels:-1]
        jacobian = input_gradient[..., :n_labels] @ jacobian
        jacobian[..., : score_gradient.shape[2]] += score_gradient
        jacobian += np.tensordot(gate_values, dense_coef[..., 1:], (1, 1))
    return estimates, jacobian
