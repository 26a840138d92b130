"""Competitive adaptive reweighted sampling."""

from dataclasses import dataclass

import numpy as np

from stellarlsu.numerics import Array
from stellarlsu.numerics.pls.problem import PLSProblem, compute_column_norms
from stellarlsu.numerics.threads import thread_map
from stellarlsu.plugins.settings import check_integer
from stellarlsu.selectors._pls_base import PLSSelector, SearchContext, build_history

_ROW_FRACTION = 0.9


@dataclass(repr=False, eq=False, kw_only=True)
class CARS(PLSSelector):
    """Shrink the feature set in rounds, by sampling in proportion to the PLS coefficients.

    Round i of N fits a random 90% of the rows, and retains at most p (k / p)^(i / N) of the p
    features, where k is the requested number. The k largest absolute coefficients are always
    retained. The other features are sampled with replacement, weighted by absolute coefficient.
    The run with the lowest cross-validated error is selected.

    Parameters
    ----------
    n_features_to_select : int, optional
        By default the runs end at 2 features, and the best round of any run is selected.
    n_runs : int, optional
        The number of independent runs.
    n_rounds : int, optional
        The number of rounds in each run.
    {shared}

    Attributes
    ----------
    scores_ : ndarray
        The fraction of the rounds that retained each feature, over all runs.
    history_ : dict of ndarray
        The ``n_features``, ``rmsecv`` and ``n_components`` after each round, (n_rounds, n_runs).

    Examples
    --------
    >>> import numpy as np
    >>> X = np.random.default_rng(0).normal(size=(100, 20))
    >>> CARS(2).fit(X, X[:, 3] - X[:, 11]).get_support(indices=True)
    array([ 3, 11])
    """

    n_runs: int = 10
    n_rounds: int = 50

    def search(self, search: SearchContext) -> Array:
        n_runs = check_integer("n_runs", self.n_runs)
        n_rounds = check_integer("n_rounds", self.n_rounds)
        selects_size = self.n_features_to_select is None
        candidates = np.flatnonzero(search.problem.varying_mask)
        final_size = min(2 if selects_size else search.feature_count, len(candidates))
        subsets = [candidates] * n_runs
        component_counts = [search.select_component_count()] * n_runs
        retention_counts, steps, subsets_by_round = np.zeros(search.column_count), [], []
        row_subsets = search.iter_row_subsets(_ROW_FRACTION)
        schedule = np.geomspace(len(candidates), final_size, n_rounds + 1)[1:].round().astype(int)
        for max_size in schedule:
            row_weights = [next(row_subsets) for _ in subsets]
            norms = _fit_coefficient_norms(search.problem, subsets, component_counts, row_weights)
            subsets = [
                _resample_columns(columns, weights, final_size, max_size, search.rng)
                for columns, weights in zip(subsets, norms, strict=True)
            ]
            scores = search.validator.score_submodels(subsets)
            component_counts = scores.n_components.tolist()
            np.add.at(retention_counts, np.concatenate(subsets), 1)
            steps.append({"n_features": [len(columns) for columns in subsets], **scores._asdict()})
            subsets_by_round.append(subsets)
        self.scores_ = retention_counts / (n_runs * n_rounds)
        self.history_ = build_history(steps)
        if selects_size:
            # The errors of exact fits differ only by rounding, so their size breaks the tie.
            errors = np.maximum(self.history_["rmsecv"], 1e-6 * search.problem.error_unit)
            best_index = np.lexsort((self.history_["n_features"].ravel(), errors.ravel()))[0]
            return subsets_by_round[best_index // n_runs][best_index % n_runs]
        best_subset = subsets[scores.rmsecv.argmin()]
        return search.select_top_columns(np.isin(np.arange(search.column_count), best_subset))


def _fit_coefficient_norms(
    problem: PLSProblem, subsets: list[Array], component_counts: list[int], row_weights: list[Array]
) -> list[Array]:
    """Return the coefficient norms of each run's columns. Each list has one item per run."""

    def fit_run(run: int) -> Array:
        coef = problem.fit_coefficients(subsets[run], component_counts[run], row_weights[run])
        return compute_column_norms(coef)

    runs = range(len(subsets))
    # Only fits of about a millisecond or more offset the cost of starting threads.
    uses_threads = len(subsets) > 1 and problem.row_count * len(subsets[0]) > 1e5
    return list(thread_map(fit_run, runs, problem.n_jobs) if uses_threads else map(fit_run, runs))


def _resample_columns(
    columns: Array, weights: Array, min_size: int, max_size: int, rng: np.random.Generator
) -> Array:
    """Retain the top ``min_size`` by weight, and sample among the rest of the top ``max_size``."""
    ranking = np.argsort(-weights, kind="stable")[:max_size]
    retained, candidates = ranking[:min_size], ranking[min_size:]
    if (total := weights[candidates].sum()) > 0:
        sampled = rng.choice(candidates, max_size - min_size, p=weights[candidates] / total)
        retained = np.concatenate([retained, sampled])
    return columns[np.unique(retained)]
