"""A selector, implemented on plain arrays."""

import numpy as np

from stellarlsu.plugins import Selector


class MRMR(Selector):
    """Minimum redundancy, maximum relevance (mRMR) feature selection.

    Each iteration adds the feature whose absolute correlation with the label, minus its mean
    absolute correlation with those already selected, is highest.

    Parameters
    ----------
    n_features_to_select : int, optional
        By default 30.
    redundancy : float, optional
        The weight of the second term; at 0 the features are ranked by correlation alone.
    """

    def __init__(self, n_features_to_select: int | None = None, redundancy: float = 1.0) -> None:
        self.n_features_to_select = n_features_to_select
        self.redundancy = redundancy

    def select(self, X: np.ndarray, y: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
        varies = np.ptp(X, axis=0) > 0
        columns = X - X.mean(axis=0, dtype=float)
        columns /= np.where(varies, np.linalg.norm(columns, axis=0), np.inf)
        target = y - y.mean()
        self.scores_ = abs(target @ columns) / np.linalg.norm(target)
        correlation_sum = np.zeros(X.shape[1])
        selected: list[int] = []
        for _ in range(self.count(X, default=30)):
            objective = self.scores_ - self.redundancy * correlation_sum / max(1, len(selected))
            remaining = np.setdiff1d(np.arange(X.shape[1]), selected)
            # A constant column has zero redundancy, but must still rank last.
            selected.append(remaining[np.where(varies, objective, -np.inf)[remaining].argmax()])
            correlation_sum += abs(columns[:, selected[-1]] @ columns)
        return np.array(selected)
