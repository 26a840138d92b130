"""The libraries that a label table's ``source`` column names, and which of them are synthetic."""

import math
import warnings
from collections.abc import Collection
from typing import NamedTuple, Self

import numpy as np

from stellarlsu.errors import LabelError
from stellarlsu.io.labels import Labels
from stellarlsu.io.labels.keys import fold_source_name
from stellarlsu.numerics import Array
from stellarlsu.spectrum_model.model import SpectrumModel
from stellarlsu.spectrum_model.training.emulator import (
    NOISE_FREE_SCATTER,
    SYNTHETIC_SCATTER,
    compute_relative_scatter,
)

type SyntheticKeyword = bool | str | Collection[str] | None

# A grid repeats each value of each label at least this often. Measured labels seldom recur.
_MIN_GRID_REPEATS = 8
# Real stars with rounded labels would share nodes long before they filled this fraction of them.
_MIN_LATTICE_FILL = 0.2


class Sources(NamedTuple):
    """The sources of a table's rows. The first, the largest real one, sets the model's scale.

    Attributes
    ----------
    names : list of str
        A table without a ``source`` column has one, whose name is empty.
    row_source : ndarray of int, (n_rows,)
        Each row's source.
    is_synthetic : ndarray of bool, (n_sources,)
        As declared.
    is_declared : bool
        False if the caller has not said whether the spectra are synthetic.
    """

    names: list[str]
    row_source: Array
    is_synthetic: Array
    is_declared: bool

    @classmethod
    def from_table(cls, table: Labels, synthetic: SyntheticKeyword = None) -> Self:
        """Number the sources."""
        if table.sources is None:
            names, index = np.array([""]), np.zeros(len(table), np.intp)
        else:
            names, index = np.unique(table.sources, return_inverse=True)
        is_synthetic = _find_synthetic(names, synthetic)
        order = np.lexsort([-np.bincount(index), is_synthetic])
        return cls(
            names[order].tolist(),
            order.argsort()[index],
            is_synthetic[order],
            synthetic is not None,
        )

    @property
    def is_tied(self) -> Array:
        """True for each synthetic source, if there is a real one."""
        return self.is_synthetic & ~self.is_synthetic[0]


def _find_synthetic(names: Array, synthetic: SyntheticKeyword) -> Array:
    if synthetic is None or isinstance(synthetic, bool | np.bool_):
        return np.full(len(names), bool(synthetic))
    folded = list(map(fold_source_name, names))
    declared = [synthetic] if isinstance(synthetic, str) else list(synthetic)
    if unknown := [name for name in declared if fold_source_name(name) not in folded]:
        available = f"Its sources are: {', '.join(names)}." if names.any() else "It has none."
        raise LabelError(
            f"synthetic names {unknown[0]!r}, which is not in the table's source column. "
            f"{available} To declare every spectrum, pass synthetic=True (--synthetic)."
        )
    return np.isin(folded, list(map(fold_source_name, declared)))


def resolve_synthetic(sources: Sources, model: SpectrumModel, labels: Array) -> Sources:
    """Take undeclared spectra that look synthetic to be so, with a warning that asks.

    They do if their ``labels``, (n_stars, n_labels), determine them almost exactly. Noise hides
    that, so labels of a few values each also count if they fill their lattice once, or determine
    the spectra closely.
    """
    if sources.is_declared:
        return sources
    value_counts = [len(np.unique(column)) for column in labels.T]
    node_count = len(np.unique(labels, axis=0))
    is_discrete = max(value_counts) <= len(labels) / _MIN_GRID_REPEATS
    fills_lattice = len(labels) == node_count >= _MIN_LATTICE_FILL * math.prod(value_counts)
    limit = SYNTHETIC_SCATTER if is_discrete else NOISE_FREE_SCATTER
    if (scatter := compute_relative_scatter(model.emulator)) < limit:
        evidence = f"their labels determine them to {scatter:.1%} (limit {limit:.0%})"
    elif is_discrete and fills_lattice:
        evidence = f"their labels lie on a {' x '.join(map(str, value_counts))} lattice"
    else:
        return sources
    warnings.warn(
        f"The spectra look synthetic: {evidence}. So the errors include the mismatch of models to "
        "real stars. Declare it with synthetic=True (--synthetic), or pass synthetic=False "
        "(--real) for real stars.",
        stacklevel=4,
    )
    return sources._replace(is_synthetic=np.ones(len(sources.names), bool))
