import subprocess
import sys

import numpy as np
import pytest

from stellarlsu.errors import InputError
from stellarlsu.plugins import check_regressor
from stellarlsu.regressors import OLS, LocalLinear
from stellarlsu.regressors.local import training


def make_dataset(n, seed=0, noise=0.05, n_features=120):
    """Make features that are nonlinear in two labels, with an interaction between them."""
    rng, position = np.random.default_rng(seed), np.linspace(0, 1, n_features)
    y = rng.uniform(-1, 1, (n, 2))
    temperature, metallicity = y[:, :1], y[:, 1:]
    X = (
        np.sin(9 * position + temperature)
        + np.exp(metallicity - temperature) * np.cos(40 * position) / 3
    )
    return X + noise * rng.normal(size=X.shape), y


def compute_mae(regressor, X, y):
    return abs(regressor.predict(X) - y).mean(axis=0)


@pytest.fixture(scope="module")
def fitted_regressor():
    return LocalLinear().fit(*make_dataset(650))


def test_passes_the_conformance_check():
    check_regressor("local")


def test_outperforms_ols_on_nonlinear_features(fitted_regressor):
    (X, y), (X_test, y_test) = make_dataset(650), make_dataset(500, 1)
    assert compute_mae(fitted_regressor, X_test, y_test)[1] < 0.4 * compute_mae(
        OLS().fit(X, y[:, 1]), X_test, y_test[:, 1]
    )


def test_recovers_linear_coefficients():
    X, slope = np.random.default_rng(0).normal(size=(60, 4)), np.array([1, -2, 0.5, 0])
    intercepts, coefficients = LocalLinear().fit(X, X @ slope + 3).formula(X[:5])
    assert intercepts == pytest.approx(3, abs=0.01)
    assert coefficients == pytest.approx(np.tile(slope, (5, 1)), abs=0.01)


def test_formula_matches_finite_differences(fitted_regressor):
    X = make_dataset(20, 1)[0]
    step = 0.003 * np.random.default_rng(0).normal(size=X.shape)
    intercepts, coefficients = fitted_regressor.formula(X)
    assert intercepts + np.einsum("slf,sf->sl", coefficients, X) == pytest.approx(
        fitted_regressor.predict(X)
    )
    difference = (fitted_regressor.predict(X + step) - fitted_regressor.predict(X - step)) / 2
    assert np.einsum("slf,sf->sl", coefficients, step) == pytest.approx(difference, abs=5e-6)


@pytest.mark.parametrize(("n", "repeats", "scatter"), [(100, 2, 0.2), (610, 2, 0.2), (610, 1, 5)])
def test_held_out_residuals_have_nominal_coverage(n, repeats, scatter):
    rng = np.random.default_rng(2)
    (X, y), (X_test, y_test) = (
        make_dataset(n, n_features=400),
        make_dataset(2000, 1, n_features=400),
    )
    y, y_test = (labels + scatter * rng.normal(size=labels.shape) for labels in (y, y_test))
    groups = np.tile(np.arange(n), repeats)
    regressor = LocalLinear().fit(X[groups], y[groups], groups=groups)
    sigma = np.quantile(abs(regressor.held_out_ - y[groups]), 0.68, axis=0)
    assert (abs(regressor.predict(X_test) - y_test) < sigma).mean() == pytest.approx(0.68, abs=0.05)


def test_is_robust_to_outlying_labels(fitted_regressor):
    (X, y), test_set = make_dataset(650), make_dataset(500, 1)
    y[::20] = -y[::20] + 1
    assert (
        compute_mae(LocalLinear().fit(X, y), *test_set)
        < 1.5 * compute_mae(fitted_regressor, *test_set)
    ).all()


def test_zero_weight_is_equivalent_to_a_missing_label():
    (X, y), weight = make_dataset(100), np.ones((100, 2))
    weight[::2, 1] = 0
    missing = LocalLinear().fit(X, np.where(weight > 0, y, np.nan))
    ignored = LocalLinear().fit(X, np.where(weight > 0, y, 99), sample_weight=weight)
    assert ignored.predict(X) == pytest.approx(missing.predict(X))
    assert (compute_mae(missing, *make_dataset(200, 1)) < 0.2 * y.std(axis=0)).all()


def test_sample_weight_determines_the_zero_point():
    (X, y), (X_test, y_test) = make_dataset(120), make_dataset(200, 1)
    is_offset = np.arange(120) % 2 == 1
    regressor = LocalLinear().fit(X, y[:, 0] + 0.3 * is_offset, np.where(is_offset, 1, 0.02))
    assert (regressor.predict(X_test) - y_test[:, 0]).mean() == pytest.approx(0.3, abs=0.05)


def test_is_invariant_to_feature_and_label_units():
    X, y = make_dataset(60)
    original, rescaled = LocalLinear().fit(X, y), LocalLinear().fit(X * 2.0**-56, 1024 * y + 5)
    assert (rescaled.predict(X * 2.0**-56) - 5) / 1024 == pytest.approx(
        original.predict(X), abs=1e-3
    )


def test_refit_on_more_stars_reduces_the_error():
    (X, y), test_set = make_dataset(3000), make_dataset(500, 1)
    y += 0.1 * np.random.default_rng(3).normal(size=y.shape)
    y[::7, 1] = np.nan
    regressor = LocalLinear().fit(X[:150], y[:150])
    initial_error = compute_mae(regressor, *test_set)
    assert (
        compute_mae(regressor.refit(regressor.tally(X, y)), *test_set).sum()
        < 0.85 * initial_error.sum()
    )


def test_constant_features_predict_the_mean_label():
    y = np.random.default_rng(0).normal(5, 1, 40)
    assert LocalLinear().fit(np.ones((40, 3)), y).predict(np.ones((1, 3))) == pytest.approx(5, 0.1)


def test_fitted_model_is_independent_of_training_constants(fitted_regressor, monkeypatch):
    X = make_dataset(5, 1)[0]
    original = fitted_regressor.formula(X)
    for name in ("_CONSTANT_COMPONENT", "_GATE_SCORE_COUNT", "_GATE_NOISE_SCALE"):
        monkeypatch.setattr(training, name, 2)
    for expected, actual in zip(original, fitted_regressor.formula(X), strict=True):
        assert (actual == expected).all()


def test_accepts_zero_outlier_weights():
    X, y = make_dataset(40)
    weights = {"feature_weight": np.ones(120), "outlier_weight": np.arange(40) % 7}
    assert np.isfinite(LocalLinear().fit(X, y, **weights).held_out_).all()


def test_accepts_a_sparsely_available_label():
    X, y = make_dataset(100)
    y[10:, 1] = np.nan
    assert np.isfinite(LocalLinear().fit(X, y).held_out_).all()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"groups": np.arange(40) % 3}, "Only 3 different stars"),
        ({"X": np.full((40, 2), np.nan)}, "NaN or infinity"),
        ({"X": np.ones((39, 2))}, r"X has shape \(39, 2\)"),
        ({"feature_weight": np.ones(3)}, r"feature_weight .* expected \(120,\)"),
        ({"outlier_weight": -np.ones(40)}, "outlier_weight must be finite and non-negative"),
    ],
)
def test_invalid_input_raises_a_specific_error(overrides, message):
    X, y = make_dataset(40)
    with pytest.raises(InputError, match=message):
        LocalLinear().fit(**{"X": X, "y": y} | overrides)


def test_import_loads_neither_scipy_nor_scikit_learn():
    # numba imports the scipy package for its version, which loads no subpackage.
    forbidden_modules = {"scipy.linalg", "scipy.ndimage", "sklearn"}
    code = f"import sys, stellarlsu.regressors.local; print({forbidden_modules} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
