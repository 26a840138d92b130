"""Slow reference implementations of the PLS selectors, on PLSRegression or textbook PLS2.

Each consumes random numbers in the same order as its selector, so the two agree at every step.
"""

from itertools import islice

import numpy as np
from sklearn.cross_decomposition import PLSRegression
from sklearn.model_selection import KFold

# Every PLS selector, with parameters that make a fit fast.
FAST_PARAMETERS = {
    "vip": {},
    "mcuve": {"n_subsets": 10},
    "random_frog": {"n_iterations": 60},
    "cars": {"n_runs": 2, "n_rounds": 5},
    "spa": {},
    "vissa": {"n_submodels": 40, "max_iter": 4},
    "ipls": {},
    "forward_ipls": {},
    "backward_ipls": {},
    "interval_random_frog": {"n_iterations": 60},
    "chain": {},
}


def make_regression(n_rows=60, n_columns=40, planted=(7, 29), seed=0, noise=0.02):
    """Return collinear features (broad bands plus noise), and a target of the planted columns."""
    rng = np.random.default_rng(seed)
    positions = np.linspace(0, 1, n_columns)
    bands = np.exp(-0.5 * ((positions - np.linspace(0, 1, 5)[:, None]) / 0.15) ** 2)
    X = 10 + rng.normal(size=(n_rows, 5)) @ bands + 0.4 * rng.normal(size=(n_rows, n_columns))
    X *= rng.uniform(0.8, 1.25, n_columns)
    signs = np.where(np.array(planted) < n_columns // 2, 1, -1)
    return X, X[:, list(planted)] @ signs + rng.normal(0, noise, n_rows)


def make_three_label_regression(n_rows=60, n_columns=40, planted=(7, 18, 29), seed=0, noise=0.05):
    """Return features, and labels of very different scales that each depend on one column."""
    X = make_regression(n_rows, n_columns, seed=seed)[0]
    Y = X[:, list(planted)] + np.random.default_rng(seed + 1).normal(0, noise, (n_rows, 3))
    return X, Y * [1000, -1, 0.01]


def fit_pls2(X, Y, n_components, scale=True):
    """Fit by deflation and SVD. Return coefficients, intercepts, weights and explained variance."""
    scales = X.std(axis=0) if scale else np.ones(X.shape[1])
    X_residual, Y_centered = (X - X.mean(axis=0)) / scales, Y - Y.mean(axis=0)
    components = []
    for _ in range(min(n_components, X.shape[1])):
        weight = np.linalg.svd(X_residual.T @ Y_centered, full_matrices=False)[0][:, 0]
        score = X_residual @ weight
        loading, slope = score @ X_residual / (score @ score), score @ Y_centered / (score @ score)
        X_residual = X_residual - np.outer(score, loading)
        components.append((weight, loading, slope, slope @ slope * (score @ score)))
    W, P, Q, explained = map(np.array, zip(*components, strict=True))
    coef = (W.T @ np.linalg.solve(P @ W.T, Q)).T / scales
    return coef, Y.mean(axis=0) - coef @ X.mean(axis=0), W, explained


def standardize(Y):
    return (Y - Y.mean(axis=0)) / Y.std(axis=0)


def make_splits(X):
    return list(KFold(3).split(X))


def fit_pls(X, y, n_components, scale=True):
    return PLSRegression(min(n_components, X.shape[1]), scale=scale).fit(X, y)


def compute_rmsecv(X, y, columns, n_components, scale=True, splits=None):
    X, y = X[:, columns], y if y.ndim == 1 else standardize(y)

    def predict_fold(train, test):
        if y.ndim == 1:
            return fit_pls(X[train], y[train], n_components, scale).predict(X[test])
        coef, intercept = fit_pls2(X[train], y[train], n_components, scale)[:2]
        return X[test] @ coef.T + intercept

    residuals = [predict_fold(train, test) - y[test] for train, test in splits or make_splits(X)]
    return np.sqrt(np.mean(np.concatenate(residuals) ** 2))


def compute_coefficient_norms(X, y, columns, n_components, rows=slice(None)):
    if y.ndim == 2:
        coef = fit_pls2(X[rows][:, columns], standardize(y)[rows], n_components)[0]
        return np.linalg.norm(coef, axis=0) * X[:, columns].std(0)
    return np.abs(fit_pls(X[rows][:, columns], y[rows], n_components).coef_[0]) * X[:, columns].std(
        0
    )


def iter_row_subsets(n_rows, block_count, rng):
    while True:
        order = rng.permutation(n_rows)
        for excluded_rows in np.split(np.arange(n_rows), block_count):
            yield ~np.isin(order, excluded_rows)


def compute_vip_scores(X, y, n_components, scale):
    model = fit_pls(X, y, n_components, scale)
    explained = model.y_loadings_[0] ** 2 * (model.x_scores_**2).sum(axis=0)
    return np.sqrt(X.shape[1] * model.x_weights_**2 @ explained / explained.sum())


def compute_mcuve_scores(X, y, n_components, n_subsets, rng):
    row_masks = islice(iter_row_subsets(len(y), 5, rng), n_subsets)
    coef = np.array([fit_pls(X[rows], y[rows], n_components).coef_[0] for rows in row_masks])
    return np.abs(coef.mean(axis=0) / coef.std(axis=0))


def run_cars(X, y, feature_count, n_components, n_runs, n_rounds, rng):
    """Return the subsets after each round, and their errors."""
    column_count = X.shape[1]
    subsets, history = [np.arange(column_count)] * n_runs, []
    row_subsets = iter_row_subsets(len(y), 10, rng)
    for round_number in range(1, n_rounds + 1):
        max_size = round(column_count * (feature_count / column_count) ** (round_number / n_rounds))
        row_masks = [next(row_subsets) for _ in subsets]
        next_subsets = []
        for columns, rows in zip(subsets, row_masks, strict=True):
            weight = compute_coefficient_norms(X, y, columns, n_components, rows)
            order = np.argsort(-weight)[:max_size]
            retained, candidates = set(order[:feature_count]), order[feature_count:]
            if len(candidates):
                probabilities = weight[candidates] / weight[candidates].sum()
                retained |= set(rng.choice(candidates, max_size - feature_count, p=probabilities))
            next_subsets.append(columns[sorted(retained)])
        history.append(subsets := next_subsets)
    return history, np.array(
        [
            [compute_rmsecv(X, y, columns, n_components) for columns in subsets]
            for subsets in history
        ]
    )


def compute_projection_chain(X, start, feature_count):
    X, chain = X.copy(), [start]
    while len(chain) < feature_count:
        pivot_column = X[:, chain[-1]].copy()
        X -= np.outer(pivot_column, pivot_column @ X) / (pivot_column @ pivot_column)
        chain.append(int(np.argmax((X**2).sum(axis=0))))
    return chain


def run_random_frog(X, y, size, max_size, width, n_components, n_iterations, rng):
    """Return each window's selection frequency."""
    n_windows = X.shape[1] - width + 1

    def get_columns(windows):
        return sorted({start + i for start in windows for i in range(width)})

    def select_top_windows(windows, count):
        covered = get_columns(windows)
        weight = dict(
            zip(covered, compute_coefficient_norms(X, y, covered, n_components), strict=True)
        )
        return sorted(windows, key=lambda w: -sum(weight[w + i] for i in range(width)))[:count]

    current, selection_counts = list(rng.permutation(n_windows)[:size]), np.zeros(n_windows)
    error = compute_rmsecv(X, y, get_columns(current), n_components)
    size_factors, uniforms = rng.normal(1, 0.3, n_iterations), rng.random(n_iterations)
    for size_factor, uniform in zip(size_factors, uniforms, strict=True):
        size = int(np.clip(round(size_factor * len(current)), 1, max_size))
        pool = set(current)
        pool_size = min(len(current) + 3 * (size - len(current)), n_windows)
        while len(pool) < pool_size:
            pool |= set(rng.integers(0, n_windows, pool_size - len(pool)))
        candidate = select_top_windows(pool, size)
        new_error = compute_rmsecv(X, y, get_columns(candidate), n_components)
        if new_error <= error or uniform < 0.1 * error / new_error:
            current, error = candidate, new_error
        selection_counts[current] += 1
    return selection_counts / n_iterations


def run_vissa(X, y, feature_count, n_components, n_submodels, best_count, rng):
    """Return the weights after every iteration of every pass."""
    candidate_mask, history = np.ones(X.shape[1], bool), []
    while True:
        weight, min_error = 0.5 * candidate_mask, np.inf
        while True:
            masks = np.array([np.arange(n_submodels) < round(w * n_submodels) for w in weight])
            for row in masks:
                if 0 < row.sum() < n_submodels:
                    rng.shuffle(row)
            models = [model for model in masks.T if model.any()]
            errors = np.array([compute_rmsecv(X, y, model, n_components) for model in models])
            best_indices = np.argsort(errors, kind="stable")[:best_count]
            history.append(np.mean([models[i] for i in best_indices], axis=0))
            if errors[best_indices].mean() >= min_error:
                break
            weight, min_error = history[-1], errors[best_indices].mean()
            if (weight == 1).sum() >= feature_count or set(weight) <= {0, 1}:
                break
        if not feature_count < (weight > 0.5).sum() < candidate_mask.sum():
            return np.array(history)
        candidate_mask = weight > 0.5
