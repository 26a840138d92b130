"""Random splits of rows that keep each group, such as one star's repeat observations, together."""

import numpy as np

from stellarlsu.numerics import Array


def shuffle_groups(n_rows: int, groups: Array | None, rng: np.random.Generator) -> Array:
    """Return each row's group index, (n_rows,), in a random permutation of the groups."""
    codes = np.arange(n_rows) if groups is None else np.unique(groups, return_inverse=True)[1]
    return rng.permutation(codes.max() + 1)[codes]


def select_holdout(
    n_rows: int, fraction: float, groups: Array | None, rng: np.random.Generator
) -> Array:
    """Return the mask, (n_rows,), of a random ``fraction`` of the groups, and at least one."""
    group_index = shuffle_groups(n_rows, groups, rng)
    return group_index < max(1, round(fraction * (group_index.max() + 1)))
