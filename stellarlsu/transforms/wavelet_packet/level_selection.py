"""The validation error by which a decomposition level is selected."""

import numpy as np
from sklearn.linear_model import RidgeCV

from stellarlsu.numerics import Array

# Relative to the features' total variance, from almost no shrinkage to almost complete shrinkage.
_PENALTIES = np.logspace(-5, 2, 8)


def compute_validation_error(
    X: Array, y: Array, training_rows: Array, validation_rows: Array
) -> float:
    """Return the mean absolute validation error in standard deviations, summed over the labels.

    ``X`` is (n_stars, n_coefficients), and ``y`` is (n_stars, n_labels) with NaN where missing.
    The model is ridge regression on standardized coefficients, each weighted by its correlation
    with the label. Unweighted ridge regression is invariant under a change of orthogonal basis.
    """
    X = X - X[training_rows].mean(axis=0, dtype=float)
    deviation, total_error = X[training_rows].std(axis=0), 0.0
    X /= np.where(deviation > 0, deviation, np.inf)
    for label in y.T:
        train, test = (rows[np.isfinite(label[rows])] for rows in (training_rows, validation_rows))
        if len(train) < 3 or not len(test) or not np.ptp(label[train]):
            continue
        target = (label - label[train].mean()) / label[train].std()
        weight = target[train] @ X[train]
        weight /= np.linalg.norm(weight) or 1
        ridge = RidgeCV(_PENALTIES).fit(X[train] * weight, target[train])
        total_error += abs(ridge.predict(X[test] * weight) - target[test]).mean()
    return total_error
