"""Conformance checks, for the test suite of a plugin package.

Each takes a plugin's class, instance or name, and raises `~stellarlsu.errors.PluginError` for
the first rule that the plugin violates.
"""

import copy
import os
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
lazy from sklearn.base import clone

from stellarlsu.core.batch import Batch
from stellarlsu.core.features import Features
from stellarlsu.core.flags import Flag
from stellarlsu.errors import InputError, StellarLSUError
from stellarlsu.numerics import Array
from stellarlsu.plugins import registry
from stellarlsu.plugins._harness import PluginHarness, are_close, are_equal, expect
from stellarlsu.plugins._sample_data import make_sample_batch, make_sample_features
from stellarlsu.plugins.capabilities import (
    RegressorCapabilities,
    SelectorAdvice,
    is_declared,
    is_joint,
    is_linear_transform,
)
from stellarlsu.plugins.contracts import FeatureTransform, Transform
from stellarlsu.plugins.introspection import call_with_keywords, get_parameters
from stellarlsu.plugins.reader import Reader
from stellarlsu.plugins.source import Source
lazy from stellarlsu.core.spectrum import to_spectrum

_SERIALIZATION_RULE = (
    "depend only on its parameters and its attributes that end in _, which a model file stores"
)
_NON_SPECTRUM_FILES = frozendict(
    {"notes.txt": b"Clouds all night.\n", "picture.png": b"\x89PNG" + bytes(range(256))}
)


def check_transform(plugin: Any) -> None:
    """Check a transform on synthetic spectra from 3,200 to 10,000 Å.

    It must leave its input unchanged, process each star independently, ignore masked pixels, scale
    the errors with the flux, accept a fully masked spectrum, and be restorable from a model file.

    Parameters
    ----------
    plugin : class, object, str or dict
        A `Transform` or `FeatureTransform`, or its name.

    Examples
    --------
    >>> class ScaleFlux(Transform):
    ...     def apply(self, batch):
    ...         return batch.replace(flux=batch.flux / 1000)
    >>> check_transform(ScaleFlux)
    Traceback (most recent call last):
    stellarlsu.errors.PluginError: ScaleFlux must scale the errors with the flux, or drop them.
    """
    harness, batch = PluginHarness("transforms", plugin), make_sample_batch()
    with harness.check_rule("subclass Transform or FeatureTransform"):
        expect(isinstance(harness.copy_plugin(), Transform | FeatureTransform))
    transform, batch_copy = harness.fit_copy([batch]), copy.deepcopy(batch)
    result_type = Batch if isinstance(transform, Transform) else Features
    with harness.check_rule(f"return a {result_type.__name__} with a row for each star"):
        expect(isinstance(result := transform.apply(batch_copy), result_type))
        expect(len(expected := _get_unmasked_values(result)) == len(batch))
    with harness.check_rule("leave its input unchanged"):
        expect(are_equal(batch_copy, batch))
    with harness.check_rule("return finite values, or mask those that are not"):
        expect(np.isfinite(expected).all())
    with harness.check_rule("be deterministic"):
        expect(are_close(_get_unmasked_values(transform.apply(batch)), expected))
    with harness.check_rule("process each star independently, and pool stars only in fit"):
        expect(are_close(_get_unmasked_values(transform.apply(batch[2:3])), expected[2:3]))
    with harness.check_rule("ignore the flux of masked pixels, and keep them masked or fill them"):
        for fill_value in (1e6, np.nan):
            corrupted = batch.replace(flux=np.where(batch.mask, np.float32(fill_value), batch.flux))
            expect(are_close(_get_unmasked_values(transform.apply(corrupted)), expected))
    with harness.check_rule("accept a fully masked spectrum without affecting the others"):
        first_masked = batch.replace(mask=batch.mask | (np.arange(len(batch)) == 0)[:, None])
        expect(are_close(_get_unmasked_values(transform.apply(first_masked))[1:], expected[1:]))
    with harness.check_rule("accept spectra without errors"):
        transform.apply(batch.replace(sigma=None))
    with harness.check_rule("be callable on a Spectrum"):
        transform(to_spectrum(batch[:1]))
    check_output = _check_output_batch if result_type is Batch else _check_output_features
    check_output(harness, transform, batch, result)
    rebuilt = harness.rebuild_from_state(transform)
    with harness.check_rule(_SERIALIZATION_RULE):
        expect(are_close(_get_unmasked_values(rebuilt.apply(batch)), expected))


def _get_unmasked_values(result: Any) -> Array:
    return result.values if isinstance(result, Features) else np.where(result.mask, 0, result.flux)


def _check_output_batch(
    harness: PluginHarness, transform: Any, batch: Batch, result: Batch
) -> None:
    with harness.check_rule("return increasing wavelengths, one for each pixel"):
        grid = result.wavelength
        expect(grid.shape[1] == result.flux.shape[1] and (np.diff(grid) > 0).all())
    with harness.check_rule("preserve each star's ID, velocity and medium; use Batch.replace"):
        expect(result.metadata.ids == batch.metadata.ids and result.medium)
        expect(np.isfinite(result.velocity).all())
    with harness.check_rule("scale the errors with the flux, or drop them"):
        if result.sigma is not None:
            repeat = transform.apply(make_sample_batch(seed=1))
            valid = ~(result.mask | repeat.mask)
            # For correct errors this is near 1; the limits allow for smoothing.
            expect(0.1 < np.median(abs(result.flux - repeat.flux)[valid] / result.sigma[valid]) < 3)


def _check_output_features(
    harness: PluginHarness, transform: Any, batch: Batch, result: Features
) -> None:
    with harness.check_rule("give each feature a span in Å, with low <= high"):
        expect(result.low.shape == result.high.shape == result.values.shape[1:])
        expect((result.low <= result.high).all() and result.low.min() > 0.9 * batch.grid.min())
    if is_linear_transform(transform):
        with harness.check_rule("implement pixel_weights as the adjoint of apply"):
            weights = np.random.default_rng(0).normal(size=(2, result.values.shape[1]))
            pixel_weights = transform.pixel_weights(weights, batch.flux.shape[1])
            expect(are_close(batch.filled() @ pixel_weights.T, result.values @ weights.T))


def check_selector(plugin: Any) -> None:
    """Check a selector on 120 rows of 40 synthetic features, one of them constant.

    It must follow scikit-learn's conventions, leave its input unchanged, be deterministic, and
    select ``n_features_to_select`` features at any scale of the flux. A joint selector must also
    accept several labels with missing values. Any weights must be finite and non-negative.

    Parameters
    ----------
    plugin : class, object, str or dict
        A scikit-learn selector, or its name. The check sets ``n_features_to_select`` and
        ``random_state``.

    Examples
    --------
    >>> check_selector("lasso_lars")
    """
    harness, (X, labels, groups) = PluginHarness("selectors", plugin), make_sample_features(120, 40)
    X[:, 7], y, n_selected = 1, labels[:, 1], 6
    with harness.check_rule("be a scikit-learn estimator that supports sklearn.base.clone"):
        selector = clone(harness.copy_plugin())
        parameters = get_parameters(selector)
        overrides = {"n_features_to_select": n_selected, "random_state": 0}
        selector.set_params(**{k: v for k, v in overrides.items() if k in parameters})

    def fit_selector(selector: Any, X: Array, y: Array) -> Any:
        return call_with_keywords(selector.fit, X, y, groups=groups)

    def has_expected_count(mask: Array) -> bool:
        return bool(
            mask.sum() == n_selected if "n_features_to_select" in parameters else mask.any()
        )

    harness = PluginHarness("selectors", selector)
    selector = harness.fit_copy(X, y, groups=groups)
    with harness.check_rule("return a boolean mask with one or more columns set from get_support"):
        support = selector.get_support().copy()
        expect(support.dtype == bool and support.shape == X.shape[1:] and support.any())
    with harness.check_rule("select n_features_to_select distinct features"):
        expect(has_expected_count(support))
    with harness.check_rule("return the selected columns from transform"):
        expect(are_equal(selector.transform(X), X[:, support]))
    with harness.check_rule("be deterministic, and independent of any earlier fit"):
        reused = fit_selector(harness.copy_plugin(), X[:, ::2], labels[:, 2])
        expect(are_equal(fit_selector(reused, X, y).get_support(), support))
    with harness.check_rule("select as many features when the flux is near 1e-17"):
        rescaled = fit_selector(harness.copy_plugin(), X.astype(float) * 1e-17, y)
        expect(has_expected_count(rescaled.get_support()))
    advice = SelectorAdvice.from_selector(selector)
    with harness.check_rule(
        "have one finite weight >= 0 for each column or row, if it has weights"
    ):
        for weight, size in ((advice.feature_weight, X.shape[1]), (advice.outlier_weight, len(X))):
            expect(weight is None or _is_finite_nonnegative(weight, (size,)))
    if is_joint(selector):
        labels[::20, 2] = np.nan
        with harness.check_rule(
            "select one set for several labels with NaN, because joint is True"
        ):
            joint_support = fit_selector(harness.copy_plugin(), X, labels).get_support()
            expect(joint_support.shape == support.shape and has_expected_count(joint_support))


def _is_finite_nonnegative(values: Any, shape: tuple[int, ...]) -> bool:
    return np.shape(values) == shape and bool(np.isfinite(values).all() and np.min(values) >= 0)


def check_regressor(plugin: Any) -> None:
    """Check a regressor on 400 synthetic stars, with every keyword that a model passes.

    It must leave its input unchanged, process each star independently, and be restorable from a
    model file. Each declared capability is tested: ``linear``, ``chunked``, and any formula,
    slopes, errors, flags and held-out estimates.

    Parameters
    ----------
    plugin : class, object, str or dict
        A `Regressor`, or its name.

    Examples
    --------
    >>> check_regressor("ols")
    """
    harness, (X, y, groups) = PluginHarness("regressors", plugin), make_sample_features(400, 12)
    capabilities = RegressorCapabilities.from_regressor(harness.copy_plugin())
    y[::20, 2] = np.nan
    y, edges = y if capabilities.joint else y[:, 0], np.linspace(4000, 7000, X.shape[1] + 1)
    noise = np.linspace(0.4, 0.6, len(X))
    row_keywords = {
        "groups": groups,
        "noise": noise,
        "labels": np.rec.fromarrays([y.reshape(len(y), -1)[:, 0]], [("teff", float)]),
        "sample_weight": np.ones(y.shape),
        "outlier_weight": np.ones(len(X)),
    }
    global_keywords = {
        "support": np.ones((*y.shape[1:], X.shape[1]), bool),
        "features": Features(X[:0], edges[:-1], edges[1:]),
        "feature_weight": np.ones(X.shape[1]),
        "cross_validate": False,
    }
    regressor, X_copy = harness.fit_copy(X, y, **row_keywords, **global_keywords), X.copy()

    def predict_rows(fitted: Any, rows: slice = slice(None)) -> Array:
        return call_with_keywords(fitted.predict, X_copy[rows], noise=noise[rows])

    def compute_statistics(rows: slice) -> list[Any]:
        keywords = {name: values[rows] for name, values in row_keywords.items()}
        return call_with_keywords(regressor.tally, X[rows], y[rows], **keywords, **global_keywords)

    with harness.check_rule("return finite estimates shaped like y, even if a joint y has NaN"):
        expect((expected := np.array(predict_rows(regressor))).shape == y.shape)
        expect(np.isfinite(expected).all())
    with harness.check_rule("leave the input of predict unchanged"):
        expect(are_equal(X_copy, X))
    with harness.check_rule("process each star independently"):
        expect(are_close(predict_rows(regressor, slice(5, 6)), expected[5:6]))
    with harness.check_rule("be deterministic"):
        refitted = harness.fit_copy(X, y, **row_keywords, **global_keywords)
        expect(are_close(predict_rows(refitted), expected))
    rebuilt = harness.rebuild_from_state(regressor)
    with harness.check_rule(_SERIALIZATION_RULE):
        expect(are_close(predict_rows(rebuilt), expected))
    _check_capabilities(harness, rebuilt, X, noise, expected)
    if hasattr(regressor, "held_out_"):
        with harness.check_rule("have held_out_ shaped like y"):
            expect(np.shape(regressor.held_out_) == y.shape)
    if capabilities.chunked:
        with harness.check_rule("return statistics from tally that are additive over chunks"):
            total, *chunks = map(compute_statistics, (slice(None), slice(150), slice(150, None)))
            pairs = zip(*chunks, strict=True)
            summed = [b if a is None else a if b is None else a + b for a, b in pairs]
            from_total, from_chunks = copy.deepcopy(regressor), copy.deepcopy(regressor)
            from_total.refit(total)
            from_chunks.refit(summed)
            expect(are_close(predict_rows(from_chunks), predict_rows(from_total)))


def _check_capabilities(
    harness: PluginHarness, regressor: Any, X: Array, noise: Array, expected: Array
) -> None:
    """Check a fitted regressor's declarations against its predictions, ``expected``."""
    capabilities = RegressorCapabilities.from_regressor(regressor)
    if capabilities.default_selector is not None:
        with harness.check_rule("name an installed selector as its default_selector"):
            registry.find_plugin("selectors", capabilities.default_selector)
    if capabilities.linear:
        with harness.check_rule("predict X @ coef_.T + intercept_, because linear is True"):
            expect(are_close(X @ np.transpose(regressor.coef_) + regressor.intercept_, expected))
    if capabilities.has_formula:
        with harness.check_rule("return a formula that reproduces each star's estimate"):
            intercept, coefficients = call_with_keywords(regressor.formula, X, noise=noise)
            expect(are_close(intercept + np.einsum("i...j,ij->i...", coefficients, X), expected))
    if is_declared(regressor, "slopes_along", "predict"):
        with harness.check_rule("return its estimates and their derivatives from slopes_along"):
            _check_slopes(regressor, X, noise, expected)
    if capabilities.has_errors:
        with harness.check_rule("return finite, non-negative predict_errors shaped like y"):
            errors = call_with_keywords(regressor.predict_errors, X, noise=noise)
            expect(_is_finite_nonnegative(errors, expected.shape))
    if capabilities.has_flags:
        with harness.check_rule("return one integer of Flag bits for each star from predict_flags"):
            flags = np.asarray(call_with_keywords(regressor.predict_flags, X, noise=noise))
            expect(flags.shape == (len(X),) and flags.dtype.kind in "iu")
            expect(not (flags.astype(int) & ~sum(flag.value for flag in Flag)).any())


def _check_slopes(regressor: Any, X: Array, noise: Array, expected: Array) -> None:
    """Compare ``slopes_along`` with central differences in one random direction."""
    direction, step = np.random.default_rng(0).normal(size=(1, X.shape[1])), 0.01
    estimates, slopes = call_with_keywords(regressor.slopes_along(direction), X, noise=noise)
    expect(are_close(estimates, expected) and np.shape(slopes) == (*expected.shape, 1))
    forward, backward = (
        call_with_keywords(regressor.predict, X + offset * direction, noise=noise)
        for offset in (step, -step)
    )
    # The median ignores the few stars for which the step crosses a discontinuity.
    error = np.median(abs(slopes[..., 0] - (forward - backward) / (2 * step)), axis=0)
    expect((error <= 0.05 * abs(slopes[..., 0]).mean(axis=0)).all())


def check_reader(plugin: Any, files: str | os.PathLike[str] | Iterable[Any]) -> None:
    """Check a reader on valid files, on truncated copies, and on files that are not spectra.

    It must identify and read the valid files, with wavelengths in Å. For the others it must
    return ``False`` from ``identify``, or raise `~stellarlsu.errors.ReadError`.

    Parameters
    ----------
    plugin : class, object or str
        A `Reader`, or its name.
    files : path-like or list of path-like
        One or more valid files.

    Examples
    --------
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = Path(directory, "star.txt")
    ...     np.savetxt(path, np.column_stack([np.arange(4000, 4100), np.ones(100)]))
    ...     check_reader("text", path)
    """
    paths = [files] if isinstance(files, str | os.PathLike) else list(files)
    if not (sources := [Source(path) for path in paths]):
        raise InputError("files is empty. Pass check_reader at least one valid file.")
    harness = PluginHarness("readers", plugin)
    with harness.check_rule("subclass Reader, and be constructible without arguments"):
        expect(isinstance(reader := type(harness.copy_plugin())(), Reader))
    for source in sources:
        with harness.check_rule(f"identify {source.path.name}"):
            expect(reader.identify(source))
        with harness.check_rule(f"read {source.path.name} as a Batch of one or more spectra"):
            expect(isinstance(batch := reader.read(source), Batch) and len(batch))
        with harness.check_rule("return wavelengths in Å"):
            expect(1000 < batch.wavelength.max() < 1e6)
        with harness.check_rule("map each key of info to a list with a value for each spectrum"):
            expect(all(isinstance(v, list) and len(v) == len(batch) for v in batch.info.values()))
        with harness.check_rule("mask pixels whose flux is not finite, as Batch.create does"):
            expect(np.isfinite(_get_unmasked_values(batch)).all())
        with harness.check_rule("be stateless, because one instance reads all files"):
            expect(are_equal(batch, reader.read(Source(source.path))))
    truncated_files = {
        f"truncated-{source.path.name}": bytes(source.data[: len(source.data) // 2 + 1])
        for source in sources
    }
    with tempfile.TemporaryDirectory() as directory:
        for name, content in (_NON_SPECTRUM_FILES | truncated_files).items():
            (path := Path(directory, name)).write_bytes(content)
            is_truncated = name in truncated_files
            description = "a truncated file" if is_truncated else "a file that has no spectrum"
            rule = f"reject {description} in identify, or raise ReadError"
            with harness.check_rule(rule), suppress(StellarLSUError):
                if reader.identify(source := Source(path)):
                    reader.read(source)
                    # A truncated text file can be a valid, shorter spectrum.
                    expect(is_truncated)
