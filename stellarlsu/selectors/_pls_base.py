"""The base class of the PLS selectors, and the state of one search."""

import copy
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any

import numpy as np

from stellarlsu.errors import InputError
from stellarlsu.numerics import Array
from stellarlsu.numerics.pls.cross_validation import CrossValidator
from stellarlsu.numerics.pls.problem import PLSProblem
from stellarlsu.numerics.splits import shuffle_groups
from stellarlsu.numerics.threads import limit_blas_threads
from stellarlsu.plugins.selector import Selector
from stellarlsu.plugins.settings import check_integer, compute_fold_weights, make_generator
from stellarlsu.selectors._imputation import MAX_COMPONENTS, impute_missing_labels

# A smaller relative decrease of RMSECV is rounding error.
MIN_RELATIVE_IMPROVEMENT = 1e-9

_SHARED_PARAMETERS = """\
n_components : int, optional
    The number of PLS components. By default cross-validation selects it, up to 15.
scale : bool or None, optional
    Whether to standardize the columns after centering them. None runs the search with and without,
    and keeps the selection with the lower cross-validated error; ``scale_`` records which.
cv : int, splitter or list of (train, test), optional
    An integer gives that many shuffled folds, which never split one of ``fit``'s ``groups``.
random_state : int, optional
    The seed. It gives the same selection for any number of threads.
n_jobs : int, optional
    The number of threads; all cores by default."""


def compute_default_count(X: Array) -> int:
    """Return the default number of features: min(100, n_rows / 4, n_columns / 2)."""
    return min(100, X.shape[0] // 4, X.shape[1] // 2)


class SearchContext:
    """The data, folds and random number generator of one fit of a selector."""

    def __init__(self, selector: PLSSelector, X: Array, y: Array, groups: Array | None) -> None:
        self.feature_count = selector.count(X, compute_default_count(X))
        self.column_count = X.shape[1]
        self._seed = selector.random_state
        self._X, self._y, self._groups, self._cv = X, y, groups, selector.cv
        if selector.n_jobs is not None and selector.n_jobs != -1:
            check_integer("n_jobs", selector.n_jobs)
        self._has_fixed_components = selector.n_components is not None
        requested = selector.n_components if self._has_fixed_components else MAX_COMPONENTS
        self._max_components = min(check_integer("n_components", requested), len(X) - 1, X.shape[1])
        self.problem = PLSProblem(X, y, selector.scale is None or selector.scale, selector.n_jobs)
        if not self.problem.varying_mask.any():
            raise InputError(
                f"Every feature is constant over the {len(X)} rows of X, so none can be selected. "
                "Check the spectra."
            )

    @cached_property
    def rng(self) -> np.random.Generator:
        """The generator of all random numbers in the search."""
        return make_generator(self._seed)

    @cached_property
    def _fold_weights(self) -> tuple[Array, Array]:
        return compute_fold_weights(self._cv, self._X, self._y, self._groups, self.rng)

    @cached_property
    def validator(self) -> CrossValidator:
        """The cross-validation that scores all submodels."""
        max_components = self._max_components
        min_components = max_components if self._has_fixed_components else 1
        return CrossValidator(self.problem, *self._fold_weights, min_components, max_components)

    def disable_scaling(self) -> None:
        """Switch to centered, unscaled columns, on the same folds."""
        # Freeing the scaled arrays first halves the peak memory.
        n_jobs = self.problem.n_jobs
        del self.validator, self.problem
        self.problem = PLSProblem(self._X, self._y, False, n_jobs)

    def select_component_count(self) -> int:
        """Return the number of components for a fit of all the columns."""
        if self._has_fixed_components:
            return self._max_components
        return self.validator.select_component_count()

    def iter_row_subsets(self, fraction: float) -> Iterator[Array]:
        """Yield row weights, (n_rows,): 1 for a random ``fraction`` of the groups, otherwise 0.

        Consecutive subsets exclude disjoint groups, so that few subsets exclude every group once.
        """
        while True:
            group_indices = shuffle_groups(self.problem.row_count, self._groups, self.rng)
            if (group_count := group_indices.max() + 1) < 2:
                raise InputError(
                    f"Subsampling rows requires at least two groups, but groups has {group_count} "
                    "distinct value. Give each star its own group, or omit groups."
                )
            excluded_count = np.clip(round((1 - fraction) * group_count), 1, group_count - 1)
            for block in range(group_count // excluded_count):
                yield (group_indices // excluded_count != block).astype(float)

    def select_top_columns(self, scores: Array, *tie_breakers: Array) -> Array:
        """Return the ``feature_count`` columns with the highest ``scores``, (n_columns,).

        Ties are broken by ``tie_breakers`` in order, then by correlation with the targets. Constant
        columns rank last.
        """
        count = self.feature_count
        primary_key = np.where(self.problem.varying_mask, -scores.astype(float), np.inf)
        candidates = np.flatnonzero(primary_key <= np.partition(primary_key, count - 1)[count - 1])
        if len(candidates) == count:
            return candidates
        secondary_keys = [-key for key in (*tie_breakers, self.problem.compute_correlation())]
        keys = [key[candidates] for key in (primary_key, *secondary_keys)]
        return candidates[np.lexsort(keys[::-1])[:count]]


# scikit-learn supplies the repr, and compares estimators by identity.
@dataclass(repr=False, eq=False)
class PLSSelector(Selector):
    """A selector that scores columns by PLS, or PLS2 for several labels. Implement `search`."""

    joint = True

    n_features_to_select: int | None = None
    _: KW_ONLY
    n_components: int | None = None
    scale: bool | None = True
    cv: Any = 5
    random_state: Any = 0
    n_jobs: int | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        prefix, placeholder, suffix = (cls.__doc__ or "").partition("{shared}")
        if placeholder:
            indent = "\n" + prefix.rpartition("\n")[2]
            cls.__doc__ = prefix + _SHARED_PARAMETERS.replace("\n", indent) + suffix

    @abstractmethod
    def search(self, search: SearchContext) -> Array:
        """Set ``scores_`` and ``history_``, and return the indices of the selected columns."""

    def select(self, X: Array, y: Array, groups: Array | None) -> Array:
        with limit_blas_threads():
            context = SearchContext(self, X, impute_missing_labels(X, y, groups), groups)
            columns, self.scale_ = self.search(context), context.problem.scale
            if self.scale is not None:
                return columns
            # The RMSECV of all the columns does not predict which scaling selects better.
            scaled_error, _ = context.validator.score_submodel(np.sort(columns))
            unscaled_selector = copy.copy(self)
            context.disable_scaling()
            unscaled_columns = unscaled_selector.search(context)
            unscaled_error, _ = context.validator.score_submodel(np.sort(unscaled_columns))
            if unscaled_error >= (1 - MIN_RELATIVE_IMPROVEMENT) * scaled_error:
                return columns
            self.__dict__.update(vars(unscaled_selector), scale_=False)
            return unscaled_columns


def build_history(steps: Sequence[Mapping[str, Any]]) -> dict[str, Array]:
    """Transpose the records of one or more steps into a ``history_``: one array per field."""
    return {name: np.array([step[name] for step in steps]) for name in steps[0]}
