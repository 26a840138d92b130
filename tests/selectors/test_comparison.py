import astropy.units as u
import numpy as np
import pls_oracles as oracle
import pytest
from astropy.table import MaskedColumn, QTable
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from sklearn.feature_selection import SelectKBest, f_regression
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.model_selection import KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from specutils import Spectrum

import stellarlsu as lsu
from stellarlsu import plots
from stellarlsu.analysis._stability import compute_deng_score, compute_zucknick_score
from stellarlsu.core.features import Features
from stellarlsu.errors import InputError
from stellarlsu.regressors import PLS
from stellarlsu.selectors import VIP

X, Y = oracle.make_regression(noise=0.3)
GRID = np.linspace(4000, 5000, 40)


@pytest.fixture(scope="module")
def table():
    return lsu.compare_selectors(["vip", "mcuve"], X, Y * u.K, [8, 2], splits=3)


def make_masks(*subsets):
    return np.array([np.isin(np.arange(10), columns) for columns in subsets])


def test_deng_score_matches_closed_form_and_is_zero_for_random_masks():
    assert_allclose(
        compute_deng_score(make_masks([0, 1, 2, 3], [0, 1, 2, 9])), (3 - 1.6) / (4 - 1.6)
    )
    assert compute_deng_score(make_masks([0, 1], [0, 1], [0, 1])) == 1
    assert np.isnan(compute_deng_score(make_masks(range(10), range(10))))
    assert abs(compute_deng_score(np.random.default_rng(0).random((20, 500)) < 0.3)) < 0.02


def test_zucknick_score_counts_correlated_substitute():
    columns = np.random.default_rng(0).normal(size=(200, 10))
    assert_allclose(compute_zucknick_score(make_masks([0, 1], [0, 2]), columns, 0.8), 1 / 3)
    columns[:, 2] = 5 - 3 * columns[:, 1]
    assert_allclose(
        compute_zucknick_score(make_masks([0, 1], [0, 2]), columns, 0.8), (1 + 1 / 2 + 1 / 2) / 3
    )


def test_errors_match_cross_validated_pipeline():
    selector = SelectKBest(f_regression, k=5)
    pipeline = make_pipeline(selector, LinearRegression())
    mae = -cross_val_score(pipeline, X, Y, cv=KFold(4), scoring="neg_mean_absolute_error")
    (row,) = lsu.compare_selectors(selector, X, Y, 5, splits=KFold(4), regressor="ols")
    assert_allclose([row["mae"], row["mae_sd"]], [mae.mean(), mae.std(ddof=1)])
    assert_allclose(row["frequency"].sum(), 5)


@pytest.mark.parametrize(("regressor", "baseline"), [(Ridge(), Ridge()), ("ols", PLS())])
def test_baseline_uses_all_features(regressor, baseline):
    mae = -cross_val_score(baseline, X, Y, cv=KFold(4), scoring="neg_mean_absolute_error").mean()
    subset_row, full_row = lsu.compare_selectors(
        "vip", X, Y, [5, 40], splits=KFold(4), regressor=regressor
    )
    assert_allclose([subset_row["mae_all"], subset_row["ratio"]], [mae, subset_row["mae"] / mae])
    if regressor != "ols":
        assert_allclose([full_row["ratio"], full_row["ratio_err"]], [1, 0], atol=1e-12)


def test_standard_errors_match_std_over_independent_samples():
    rows = []
    for seed in range(30):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(80, 6))
        y = X[:, 0] + 0.4 * X[:, 1] + rng.normal(size=80)
        rows.append(lsu.compare_selectors("lasso_lars", X, y, 1, regressor=Ridge())[0])
    for value, error in [("mae", "mae_err"), ("mae_all", "mae_all_err"), ("ratio", "ratio_err")]:
        reported_error = np.sqrt(np.mean([row[error] ** 2 for row in rows]))
        assert 0.7 < reported_error / np.std([row[value] for row in rows]) < 1.5


def test_single_split_gives_nan_standard_error_and_finite_plot_limits():
    table = lsu.compare_selectors("vip", X, Y, 5, splits=1)
    assert np.isnan([table["mae_err"], table["ratio_err"]]).all()
    assert np.isfinite(plots.selector_comparison(table, ax=Figure().subplots()).get_ylim()).all()


def test_table_has_one_row_per_configuration_and_round_trips_through_fits(table, tmp_path):
    assert table["selector"].tolist() == ["VIP", "VIP", "MCUVE", "MCUVE"]
    assert table["n_features"].tolist() == [8, 2, 8, 2]
    table.write(tmp_path / "table.fits")
    reloaded = QTable.read(tmp_path / "table.fits")
    assert (reloaded["mae"].unit, reloaded["time"].unit, reloaded["frequency"].shape) == (
        u.K,
        u.s,
        (4, 40),
    )


def test_accepts_spectrum_features_and_logarithmic_labels(table):
    stack = Spectrum(flux=X * u.Jy, spectral_axis=GRID * u.AA, spectral_axis_index=1)
    for features in (stack, Features(X, GRID - 5, GRID + 5)):
        actual = lsu.compare_selectors(
            {"custom": VIP(8)}, features, Y * u.dex(u.cm / u.s**2), None, splits=3
        )
        assert (actual["selector"][0], actual["mae"].unit) == ("custom", u.dex)
        assert_allclose(actual["mae"][0].value, table["mae"][0].value, rtol=1e-4)


def test_groups_prevent_leakage_of_repeat_observations():
    rows = np.repeat(np.arange(15), 4)
    noise = np.random.default_rng(0).normal(size=15)[rows]
    ungrouped_mae, grouped_mae = (
        lsu.compare_selectors("vip", X[rows], noise, 30, splits=2, groups=groups)["mae"][0]
        for groups in (None, rows)
    )
    assert ungrouped_mae < 0.2 * grouped_mae


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"n_features": [2, 41]}, "Use 1 to 40"),
        ({"selectors": []}, "selectors is empty"),
        ({"selectors": ["vip", VIP(scale=False)]}, "Pass a dict"),
        ({"y": Y[1:]}, "for each star"),
        ({"y": Y * np.nan}, "NaN"),
        ({"y": MaskedColumn(Y, mask=Y.mean() < Y)}, "masked"),
        ({"splits": 0}, "splits"),
    ],
)
def test_invalid_input_raises_descriptive_error(overrides, message):
    with pytest.raises(InputError, match=message):
        lsu.compare_selectors(**{"selectors": "vip", "X": X, "y": Y, "n_features": 2} | overrides)


@pytest.mark.parametrize("column", ["mae", "rmse", "deng", "zucknick", "time"])
def test_comparison_plot_draws_requested_column(table, column):
    ax = plots.selector_comparison(table, column, Figure().subplots())
    assert_allclose(ax.containers[1][0].get_ydata(), np.asarray(table[column])[[3, 2]])
    assert ax.get_legend_handles_labels()[1][-2:] == ["VIP", "MCUVE"]


def test_comparison_plot_limits_include_baseline_and_clip_outlier(table):
    table = table.copy()
    table["mae"], table["mae_err"] = [1.1, 50, 1.2, 1.3] * u.K, 0.05 * u.K
    table["mae_all"], table["mae_all_err"] = 1 * u.K, 0.03 * u.K
    ax = plots.selector_comparison(table, ax=Figure().subplots())
    low, high = ax.get_ylim()
    assert 0.9 < low < 1 < 1.35 < high < 1.5
    assert (ax.lines[0].get_label(), ax.lines[0].get_ydata()[0]) == ("All features", 1)
    assert [line.get_ydata().tolist() for line in ax.lines if line.get_marker() == "^"] == [[high]]
    assert_allclose(ax.containers[1][2][0].get_segments()[0][:, 1], [1.25, 1.35])


def test_wavelength_plot_marks_selected_features(table):
    for wavelength in (GRID * u.AA, Features(X, GRID - 5, GRID + 5)):
        ax = plots.selector_wavelengths(table, wavelength, Figure().subplots())
        positions = [segment[0, 0] for segment in ax.collections[3].get_segments()]
        assert_allclose(positions, GRID[table["frequency"][3] > 0])
        assert ax.get_xlabel() == "Wavelength (Å)"
    for wavelength, message in [(GRID, "unit"), (GRID[1:] * u.AA, "39 wavelengths")]:
        with pytest.raises(InputError, match=message):
            plots.selector_wavelengths(table, wavelength)
