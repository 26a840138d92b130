"""Validation of the arguments that selectors and regressors have in common."""

from collections.abc import Iterable
from itertools import islice
from numbers import Integral, Real
from typing import Any

import numpy as np

from stellarlsu.errors import InputError
from stellarlsu.numerics import Array
from stellarlsu.numerics.splits import shuffle_groups

_MAX_FOLDS = 2000


def check_integer(name: str, value: Any, minimum: int = 1) -> int:
    """Validate that the parameter ``name`` is an integer of at least ``minimum``, and return it."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(f"{name} must be an integer of at least {minimum}, not {value!r}.")
    return int(value)


def check_fraction(name: str, value: Any) -> float:
    """Validate that the parameter ``name`` lies strictly between 0 and 1, and return it."""
    if not isinstance(value, Real) or not 0 < float(value) < 1:
        raise InputError(f"{name} must be a number between 0 and 1, not {value!r}.")
    return float(value)


def make_generator(random_state: Any) -> np.random.Generator:
    """Make a generator from a seed, None, or either kind of NumPy generator."""
    if isinstance(random_state, np.random.RandomState):
        random_state = random_state.randint(2**31 - 1)
    elif not (random_state is None or isinstance(random_state, np.random.Generator)):
        random_state = check_integer("random_state", random_state, 0)
    return np.random.default_rng(random_state)


def compute_fold_weights(
    cv: Any, X: Array, y: Array, groups: Array | None, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Return each row's multiplicity in the training and test sets, each (n_folds, n_rows).

    ``cv`` is a number of shuffled folds of whole groups, a scikit-learn splitter, or pairs of
    training and test rows.
    """
    rows = np.arange(len(y))
    if isinstance(cv, str) or not (hasattr(cv, "split") or isinstance(cv, Iterable)):
        group_index = shuffle_groups(len(y), groups, rng)
        n_folds = min(check_integer("cv", cv, 2), group_index.max() + 1)
        fold_index = group_index % n_folds
        split_iterator = ((fold_index != fold, fold_index == fold) for fold in range(n_folds))
    else:
        split_iterator = cv.split(X, y, groups) if hasattr(cv, "split") else cv
    splits = list(islice(split_iterator, _MAX_FOLDS + 1))
    if len(splits) > _MAX_FOLDS:
        raise InputError(f"cv gives more than {_MAX_FOLDS:,} folds. Use fewer, such as cv=5.")
    try:
        multiplicity = np.array(
            [[np.bincount(rows[subset], minlength=len(y)) for subset in split] for split in splits],
            float,
        )
    except IndexError as error:
        raise InputError(
            f"cv must index the {len(y)} rows that have a label, but: {error}."
        ) from error
    if not splits or not multiplicity.any(axis=2).all():
        raise InputError(
            "Cross-validation needs training and test rows in every fold. Pass at least two "
            "groups of rows, and a cv that is neither empty nor an exhausted iterator."
        )
    return multiplicity[:, 0].copy(), multiplicity[:, 1].copy()


def set_feature_count(selector: Any, count: int) -> None:
    """Set a selector's ``n_features_to_select``, or the ``k`` of a scikit-learn selector."""
    params = selector.get_params()
    name = next((name for name in ("n_features_to_select", "k") if name in params), None)
    if name is None:
        raise InputError(
            f"{type(selector).__name__} has no n_features_to_select, so its feature count "
            f"cannot be set to {count}. Omit the count."
        )
    selector.set_params(**{name: count})


def check_finite(name: str, *arrays: Any) -> None:
    """Raise `InputError` if any of the arrays, which ``name`` describes, has a non-finite value."""
    if not all(np.isfinite(array).all() for array in arrays):
        raise InputError(f"{name} contains NaN or infinity. Remove those rows.")
