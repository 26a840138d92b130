"""The Markov chain of Random Frog (Li, Xu & Liang 2012), over columns or windows of columns."""

from collections.abc import Iterator

import numpy as np

from stellarlsu.numerics import Array
from stellarlsu.numerics.pls.problem import compute_column_norms
from stellarlsu.plugins.settings import check_integer
from stellarlsu.selectors._intervals import sum_over_windows
from stellarlsu.selectors._pls_base import SearchContext, build_history

# The values of the paper.
_RELATIVE_SIZE_STD, _POOL_FACTOR, _ACCEPTANCE_FACTOR = 0.3, 3, 0.1
# New windows are proposed in proportion to the subset size, so a lower cap mixes slowly.
_MIN_DEFAULT_WINDOW_CAP = 20


def _sample_indefinitely(values: Array, rng: np.random.Generator) -> Iterator[int]:
    """Sample with replacement, in blocks: one call to ``rng`` costs as much as a small fit."""
    while True:
        yield from values[rng.integers(0, len(values), 1024)].tolist()


class RandomFrogSampler:
    """A Markov chain on subsets of windows. A subset is an ascending array of start columns.

    From a subset of size Q it proposes one of size Q* ~ Normal(Q, 0.3 Q). A proposal with a lower
    error is accepted, and any other with probability 0.1 × RMSECV / RMSECV*.
    """

    def __init__(self, context: SearchContext, width: int, max_features: int | None) -> None:
        self._context, self._width = context, width
        self._windows = np.flatnonzero(sum_over_windows(context.problem.varying_mask, width))
        if max_features is None:
            # With many rows a larger subset nearly always scores better, so an uncapped chain
            # would select every window.
            max_features = max(2 * context.feature_count, _MIN_DEFAULT_WINDOW_CAP * width)
        max_features = check_integer("max_features", max_features, context.feature_count)
        self._max_size = min(-(-max_features // width), len(self._windows))
        self._random_windows = _sample_indefinitely(self._windows, context.rng)

    def run_chain(self, n_iterations: int) -> tuple[Array, dict[str, Array]]:
        """Return each window's selection frequency, (n_columns − width + 1,), and the history."""
        context, rng = self._context, self._context.rng
        n_iterations = check_integer("n_iterations", n_iterations)
        score_submodel = context.validator.score_submodel
        size = min(-(-context.feature_count // self._width), self._max_size)
        current = np.sort(rng.permutation(self._windows)[:size])
        (error, n_components), current_ranking = score_submodel(self._get_columns(current)), None
        subsets, steps = [], []
        size_factors = rng.normal(1, _RELATIVE_SIZE_STD, n_iterations).tolist()
        uniforms = rng.random(n_iterations).tolist()
        for size_factor, uniform in zip(size_factors, uniforms, strict=True):
            size = min(max(round(size_factor * len(current)), 1), self._max_size)
            if size != len(current):
                if size > len(current):
                    pool = self._extend_randomly(current, _POOL_FACTOR * (size - len(current)))
                    ranking = self._rank_windows(pool, n_components)
                else:
                    if current_ranking is None:
                        current_ranking = self._rank_windows(current, n_components)
                    ranking = current_ranking
                proposal = np.sort(ranking[:size])
                new_error, new_components = score_submodel(self._get_columns(proposal))
                if new_error <= error or uniform * new_error < _ACCEPTANCE_FACTOR * error:
                    current, error, n_components = proposal, new_error, new_components
                    current_ranking = None
            subsets.append(current)
            steps.append({"size": len(current), "rmsecv": error, "n_components": n_components})
        window_count = context.column_count - self._width + 1
        selection_counts = np.bincount(np.concatenate(subsets), minlength=window_count)
        return selection_counts / n_iterations, build_history(steps)

    def _extend_randomly(self, windows: Array, added_count: int) -> Array:
        """Return ``windows`` and up to ``added_count`` other windows, drawn at random."""
        pool = set(windows.tolist())
        size = min(len(pool) + added_count, len(self._windows))
        while len(pool) < size:
            pool.add(next(self._random_windows))
        return np.array(sorted(pool))

    def _rank_windows(self, windows: Array, n_components: int) -> Array:
        """Sort ``windows`` by the sum of their absolute PLS coefficients, descending."""
        columns, validator = self._get_columns(windows), self._context.validator
        # With more components than the current subset supports, the coefficients would fit noise.
        coef = validator.fit_coefficients(columns, max(n_components, validator.min_components))
        weights = compute_column_norms(coef)
        if self._width > 1:
            indices = columns.searchsorted(windows)[:, None] + np.arange(self._width)
            weights = weights[indices].sum(axis=1)
        return windows[(-weights).argsort(kind="stable")]

    def _get_columns(self, windows: Array) -> Array:
        """Return the columns that ``windows`` cover, in ascending order."""
        if self._width == 1:
            return windows
        return np.unique(windows[:, None] + np.arange(self._width))
