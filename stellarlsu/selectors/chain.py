"""Sequential composition of selectors."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.base import clone

from stellarlsu.errors import InputError
from stellarlsu.numerics import Array
from stellarlsu.plugins.introspection import call_with_keywords
from stellarlsu.plugins.registry import create
from stellarlsu.plugins.selector import Selector
from stellarlsu.plugins.settings import set_feature_count
from stellarlsu.selectors._pls_base import compute_default_count


class Chain(Selector):
    """Apply selectors in sequence, each to the features that the previous one selected.

    Stages with neither ``n_features_to_select`` nor ``threshold`` are assigned counts that reduce
    the features by equal factors. The chain accepts several labels if all its stages do.

    Parameters
    ----------
    selectors : list, optional
        Plugin names, mappings of ``name`` and parameters, or scikit-learn selectors.
    n_features_to_select : int, optional
        Overrides the count of the last stage. If neither is set, 100, or fewer for a small ``X``.

    Attributes
    ----------
    selectors_ : list
        The fitted stages. The column indices of each refer to its own input.
    scores_ : ndarray
        The number of stages that selected each feature.
    history_ : dict of ndarray
        The ``n_features`` after each stage.

    Examples
    --------
    >>> X = np.random.default_rng(0).normal(size=(100, 32))
    >>> chain = Chain(["vip", "cars"], 2).fit(X, X[:, 3] - X[:, 11])
    >>> chain.history_["n_features"], chain.get_support(indices=True)
    (array([8, 2]), array([ 3, 11]))
    """

    def __init__(
        self, selectors: Sequence[Any] = ("vip", "spa"), n_features_to_select: int | None = None
    ) -> None:
        self.selectors = selectors
        self.n_features_to_select = n_features_to_select

    @property
    def joint(self) -> bool:  # type: ignore[override]
        """Whether every stage accepts several labels."""
        return all(getattr(stage, "joint", False) for stage in self._create_stages())

    def select(self, X: Array, y: Array, groups: Array | None) -> Array:
        stages = self._configure_stages(X)
        final_count = getattr(stages[-1], "n_features_to_select", None)
        if not isinstance(final_count, Integral):
            final_count = self.count(X, compute_default_count(X))
        columns, feature_counts = np.arange(X.shape[1]), []
        self.scores_ = np.zeros(X.shape[1])
        for index, stage in enumerate(stages):
            if _needs_feature_count(stage):
                remaining_stages = len(stages) - index
                reduction_factor = min(1, int(final_count) / len(columns)) ** (1 / remaining_stages)
                stage.set_params(n_features_to_select=round(len(columns) * reduction_factor))
            call_with_keywords(stage.fit, X[:, columns] if index else X, y, groups=groups)
            columns = columns[stage.get_support()]
            if not len(columns):
                raise InputError(
                    f"Chain stage {index}, {stage!r}, selected no feature. Relax its parameters."
                )
            self.scores_[columns] += 1
            feature_counts.append(len(columns))
        self.selectors_, self.history_ = stages, {"n_features": np.array(feature_counts)}
        return columns

    def _create_stages(self) -> list[Any]:
        if isinstance(self.selectors, str) or not (
            isinstance(self.selectors, Sequence) and self.selectors
        ):
            raise InputError(
                "selectors must be a non-empty list, such as ['vip', 'spa'], "
                f"not {self.selectors!r}."
            )
        return [create("selectors", spec) for spec in self.selectors]

    def _configure_stages(self, X: Array) -> list[Any]:
        stages = clone(self._create_stages())
        if self.n_features_to_select is not None:
            set_feature_count(stages[-1], self.count(X))
        return stages


def _needs_feature_count(stage: Any) -> bool:
    params = stage.get_params()
    return params.get("n_features_to_select", 0) is None and params.get("threshold") is None
