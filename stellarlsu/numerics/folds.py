"""Cross-validation folds and validation subsets for grouped rows with missing labels."""

import numpy as np

from stellarlsu.numerics import Array
from stellarlsu.numerics.splits import shuffle_groups

# Below this number of stars, each influences the feature weights so much that only complete
# refits without it give unbiased residuals.
LARGE_SAMPLE_SIZE = 600
FOLD_COUNT = 5
# Enough to rank a few alternatives, and few enough that a kernel regression takes milliseconds.
_MAX_SUBSET_SIZE = 533


def assign_folds(y: Array, groups: Array) -> list[Array]:
    """Return a test mask, (n_rows,), for each fold, stratified by which labels are present.

    ``y`` is (n_rows, n_labels), NaN where missing. ``groups``, (n_rows,), holds group indices
    from 0 in a random order. Groups are assigned round-robin, sorted by their rarest labels.
    """
    has_label = np.array([np.bincount(groups, column) > 0 for column in np.isfinite(y).T])
    order = np.lexsort(has_label[np.argsort(-has_label.sum(axis=1))])
    fold_index = np.argsort(order)[groups] % FOLD_COUNT
    return [fold_index == fold for fold in range(FOLD_COUNT)]


def sample_trial_stars(n_rows: int, groups: Array | None) -> tuple[Array, Array]:
    """Return the row indices of small training and validation subsets, from a 2:1 group split."""
    group_index = shuffle_groups(n_rows, groups, np.random.default_rng(0))
    order = np.argsort(group_index, kind="stable")
    is_validation = group_index[order] % 3 == 1
    return order[~is_validation][:_MAX_SUBSET_SIZE], order[is_validation][:_MAX_SUBSET_SIZE]
