"""Comparison of selectors by error, stability and time."""

import time
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import astropy.units as u
import numpy as np
from astropy.table import QTable
from sklearn.base import clone

from stellarlsu.analysis._stability import compute_deng_score, compute_zucknick_score
from stellarlsu.errors import InputError
from stellarlsu.numerics import Array
from stellarlsu.numerics.splits import select_holdout
from stellarlsu.plugins.capabilities import RegressorCapabilities
from stellarlsu.plugins.introspection import call_with_keywords
from stellarlsu.plugins.registry import create
from stellarlsu.plugins.settings import (
    check_integer,
    compute_fold_weights,
    make_generator,
    set_feature_count,
)
lazy from stellarlsu.core.spectrum import to_batch

_TEST_FRACTION = 0.25
# A feature counts as a substitute for another if it explains about two thirds of its variance.
_SUBSTITUTE_CORRELATION = 0.8
_ERROR_COLUMNS = ("mae", "mae_err", "mae_sd", "mae_all", "mae_all_err", "rmse")


def compare_selectors(
    selectors: Any,
    X: Any,
    y: Any,
    n_features: Any = (25, 50, 100),
    *,
    splits: Any = 5,
    groups: Any = None,
    regressor: Any = "pls",
    random_state: Any = 0,
) -> QTable:
    """Evaluate each selector at each feature count, on the same repeated splits of the stars.

    Selection and regression use only the training rows of a split. The baseline is the same
    regressor on all the features, or PLS in place of one that needs a selector, as OLS does.

    Parameters
    ----------
    selectors : list or dict
        Plugin names or scikit-learn selectors; a dict gives each a custom name.
    X : array-like, `~stellarlsu.plugins.Features` or `~specutils.Spectrum`
        A row for each star. A stack of spectra gives its pixels, with masked ones interpolated.
    y : array-like or `~astropy.units.Quantity`
        One label. The errors have its unit.
    n_features : int, None or list of them, optional
        The counts to evaluate. None keeps each selector's parameter.
    splits : int, splitter or list of (train, test), optional
        An integer gives that many random splits, each testing on a quarter of the groups.
    groups : array-like, optional
        Each row's star, so that a split never separates repeat observations.
    regressor : str or object, optional
        The regressor to fit to the selected features.
    random_state : int, optional
        Seeds the splits, and gives the selectors a new seed for each, so that the stability scores
        include their randomness.

    Returns
    -------
    `~astropy.table.QTable`
        A row for each ``selector`` and ``n_features`` (the mean number selected), with:

        ``mae``, ``rmse``
            The test errors, as means over the splits.
        ``mae_err``, ``mae_sd``
            The standard error of ``mae``, and its standard deviation over the splits. The former is
            corrected for overlapping splits (Nadeau & Bengio 2003). One split gives NaN.
        ``mae_all``, ``mae_all_err``
            The baseline's error and its standard error, the same in every row.
        ``ratio``, ``ratio_err``
            ``mae`` divided by the baseline's, and its standard error from paired differences.
        ``deng``, ``zucknick``
            The overlap of the selections, corrected for chance; and their Jaccard index, adjusted
            for substitutes that correlate at 0.8 or more.
        ``time``, ``frequency``
            The median duration of a selection, and the fraction of splits that select each feature.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(200, 30))
    >>> teff = (5000 + 300 * X[:, 3] - 200 * X[:, 11] + rng.normal(0, 20, 200)) * u.K
    >>> table = compare_selectors(["vip", "cars"], X, teff, n_features=2)
    >>> table["mae"].unit, bool(table["mae"].max() < 20 * u.K), table["deng"].tolist()
    (Unit("K"), True, [1.0, 1.0])
    >>> bool(table["ratio"].max() < 1)  # The other 28 features only add noise.
    True
    """
    X, y, unit, groups = _validate_arrays(X, y, groups)
    rng = make_generator(random_state)
    split_indices = _make_split_indices(splits, X, y, groups, rng)
    seeds = rng.integers(2**31, size=len(split_indices)).tolist()
    data_splits = [
        _Split(X, y, groups, train, test, seed)
        for (train, test), seed in zip(split_indices, seeds, strict=True)
    ]
    regressor = create("regressors", regressor)
    # Validate every selector and count before the first fit.
    configurations = [
        (name, _clone_with_feature_count(selector, count, X.shape[1]))
        for name, selector in _create_named_selectors(selectors).items()
        for count in _to_nonempty_list(n_features, "n_features")
    ]
    baseline = regressor
    if RegressorCapabilities.from_regressor(regressor).needs_selector:
        baseline = create("regressors", "pls")
    full_mask = np.ones(X.shape[1], bool)
    mae_all = np.array(
        [np.abs(split.compute_residuals(baseline, full_mask)).mean() for split in data_splits]
    )
    rows = [
        {"selector": name, **_evaluate_selector(selector, regressor, data_splits, mae_all)}
        for name, selector in configurations
    ]
    table = QTable(rows, units={"time": u.s} | dict.fromkeys(_ERROR_COLUMNS if unit else (), unit))
    for name in table.colnames[2:]:
        table[name].info.format = ".4g" if name in _ERROR_COLUMNS else ".2f"
    return table


class _Split(NamedTuple):
    """The data, the indices of the training and test rows, and a seed for the selectors."""

    X: Array
    y: Array
    groups: Array | None
    train: Array
    test: Array
    seed: int

    def select_features(self, selector: Any) -> tuple[Array, float]:
        """Return the mask of the selected features, and the duration of the fit in seconds."""
        selector = clone(selector)
        if "random_state" in selector.get_params():
            selector.set_params(random_state=self.seed)
        X_train = self.X[self.train]
        start = time.perf_counter()
        mask = self._fit_plugin(selector, X_train).get_support()
        if not mask.any():
            raise InputError(f"{selector!r} selected no feature. Relax its parameters.")
        return mask, time.perf_counter() - start

    def compute_residuals(self, regressor: Any, mask: Array) -> Array:
        """Fit the features in ``mask``, and return prediction minus label on the test rows."""
        fitted = self._fit_plugin(clone(regressor), self.X[np.ix_(self.train, mask)])
        return np.ravel(fitted.predict(self.X[np.ix_(self.test, mask)])) - self.y[self.test]

    def _fit_plugin(self, plugin: Any, X_train: Array) -> Any:
        groups = None if self.groups is None else self.groups[self.train]
        return call_with_keywords(plugin.fit, X_train, self.y[self.train], groups=groups)


def _evaluate_selector(
    selector: Any, regressor: Any, data_splits: list[_Split], mae_all: Array
) -> dict[str, Any]:
    """Return one row of the table. ``mae_all``, (n_splits,), holds the baseline's errors."""
    masks, seconds = map(
        np.array, zip(*(split.select_features(selector) for split in data_splits), strict=True)
    )
    residuals = [
        split.compute_residuals(regressor, mask)
        for split, mask in zip(data_splits, masks, strict=True)
    ]
    mae = np.array([np.abs(residual).mean() for residual in residuals])
    # Splits overlap, so var(mean) = (1 / n_splits + n_test / n_train) × var(one split).
    test_train_ratio = np.mean([len(split.test) / len(split.train) for split in data_splits])
    standard_error_factor = np.sqrt(1 / len(data_splits) + test_train_ratio)
    baseline_mae = mae_all.mean() or np.nan
    ratio = mae.mean() / baseline_mae
    return {
        "n_features": round(masks.sum(axis=1).mean()),
        "mae": mae.mean(),
        "mae_err": _compute_sample_std(mae) * standard_error_factor,
        "mae_sd": _compute_sample_std(mae),
        "mae_all": mae_all.mean(),
        "mae_all_err": _compute_sample_std(mae_all) * standard_error_factor,
        "ratio": ratio,
        "ratio_err": _compute_sample_std(mae - ratio * mae_all)
        * standard_error_factor
        / baseline_mae,
        "rmse": np.mean([np.sqrt(np.mean(residual**2)) for residual in residuals]),
        "deng": compute_deng_score(masks),
        "zucknick": compute_zucknick_score(masks, data_splits[0].X, _SUBSTITUTE_CORRELATION),
        "time": np.median(seconds),
        "frequency": masks.mean(axis=0),
    }


def _compute_sample_std(values: Array) -> float:
    return float(np.std(values, ddof=1)) if len(values) > 1 else np.nan


def _validate_arrays(X: Any, y: Any, groups: Any) -> tuple[Array, Array, Any, Array | None]:
    if hasattr(X, "spectral_axis"):
        batch = to_batch(X)
        batch.shared_grid("compare_selectors")
        X = batch.filled()
    unit = getattr(y, "unit", None)
    if isinstance(unit, u.LogUnit):
        unit = unit.function_unit
    if masked_count := np.count_nonzero(getattr(y, "mask", False)):
        raise InputError(f"y has {masked_count} masked value(s). Remove those rows from X and y.")
    X, y = np.asarray(X), np.asarray(y, float)
    groups = None if groups is None else np.asarray(groups)
    if X.ndim != 2 or y.shape != X.shape[:1] or (groups is not None and groups.shape != y.shape):
        raise InputError(
            f"Inconsistent shapes: X {X.shape}, y {y.shape}, "
            f"groups {getattr(groups, 'shape', None)}. Give a row of features, one label "
            "and optionally one group for each star."
        )
    if not (np.isfinite(X).all() and np.isfinite(y).all()):
        raise InputError("X or y contains NaN or infinity. Remove those rows from both.")
    return X, y, unit, groups


def _make_split_indices(
    splits: Any, X: Array, y: Array, groups: Array | None, rng: np.random.Generator
) -> list[tuple[Array, ...]]:
    if np.isscalar(splits):
        n_splits = check_integer("splits", splits)
        test_masks = [select_holdout(len(y), _TEST_FRACTION, groups, rng) for _ in range(n_splits)]
        splits = [(~test, test) for test in test_masks]
    return [
        tuple(np.repeat(np.arange(len(y)), multiplicities.astype(int)) for multiplicities in split)
        for split in zip(*compute_fold_weights(splits, X, y, groups, rng), strict=True)
    ]


def _to_nonempty_list(value: Any, parameter_name: str) -> list[Any]:
    values = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not values:
        raise InputError(f"{parameter_name} is empty. Give at least one.")
    return values


def _create_named_selectors(selectors: Any) -> dict[str, Any]:
    specs = _to_nonempty_list(
        selectors.values() if isinstance(selectors, Mapping) else selectors, "selectors"
    )
    instances = [create("selectors", spec) for spec in specs]
    if isinstance(selectors, Mapping):
        return dict(zip(map(str, selectors), instances, strict=True))
    names = [type(selector).__name__ for selector in instances]
    if len(set(names)) < len(names):
        raise InputError(f"selectors has duplicate types: {names}. Pass a dict to name each one.")
    return dict(zip(names, instances, strict=True))


def _clone_with_feature_count(selector: Any, count: Any, column_count: int) -> Any:
    selector = clone(selector)
    if count is not None:
        if check_integer("n_features", count) > column_count:
            raise InputError(
                f"n_features={count} exceeds the {column_count} column(s) of X. "
                f"Use 1 to {column_count}."
            )
        set_feature_count(selector, int(count))
    return selector
