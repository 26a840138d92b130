"""Imputation of missing labels, so that a joint selector fits all labels on the same rows."""

import numpy as np

from stellarlsu.numerics import Array
from stellarlsu.numerics.pls.cross_validation import CrossValidator
from stellarlsu.numerics.pls.problem import PLSProblem
from stellarlsu.numerics.threads import limit_blas_threads
from stellarlsu.plugins.settings import compute_fold_weights, make_generator

# More PLS components seldom lower the error on spectra, and each costs a product per submodel.
MAX_COMPONENTS = 15


def impute_missing_labels(X: Array, y: Array, groups: Array | None) -> Array:
    """Replace each NaN of ``y``, (n_rows, n_labels), by a PLS prediction from the labeled rows.

    Mean imputation would bias the selection: a label is often missing for one type of star, and
    would then appear to depend on that type.
    """
    missing_mask = np.isnan(y)
    if not missing_mask.any():
        return y
    y = y.copy()
    for label in np.flatnonzero(missing_mask.any(axis=0)):
        valid_mask = ~missing_mask[:, label]
        valid_groups = None if groups is None else groups[valid_mask]
        with limit_blas_threads():
            y[~valid_mask, label] = _predict_label(
                X[valid_mask], y[valid_mask, label], valid_groups, X[~valid_mask]
            )
    return y


def _predict_label(X: Array, y: Array, groups: Array | None, X_unlabeled: Array) -> Array:
    problem = PLSProblem(X, y, scale=True)
    fold_weights = compute_fold_weights(5, X, y, groups, make_generator(0))
    max_components = min(MAX_COMPONENTS, len(X) - 1, X.shape[1])
    validator = CrossValidator(problem, *fold_weights, 1, max_components)
    coef = problem.fit_coefficients(np.arange(X.shape[1]), validator.select_component_count())
    return y.mean() + (X_unlabeled - problem.x_mean) @ problem.unscale_coefficients(coef)[0]
