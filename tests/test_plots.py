import ast
import io
import pkgutil
from pathlib import Path

import astropy.units as u
import numpy as np
import pytest
from astropy.table import QTable
from click.testing import CliRunner
from matplotlib.figure import Figure
from matplotlib.image import imread
from sklearn.neighbors import KNeighborsRegressor

import stellarlsu
from stellarlsu import Model, analysis, plots
from stellarlsu.cli import main
from stellarlsu.errors import InputError
from stellarlsu.simulate import simulate_spectra


@pytest.fixture
def ax():
    """Yield axes, and render them on teardown, so that any rendering warning fails the test."""
    figure = Figure((8, 4), dpi=30, layout="constrained")
    yield figure.subplots()
    figure.savefig(io.BytesIO(), format="raw")


@pytest.fixture(params=["paper_model", "default_model"])
def model(request):
    return request.getfixturevalue(request.param)


def get_texts(ax):
    return [text.get_text() for text in ax.texts]


def test_estimates_joins_by_id_and_draws_flagged_stars_separately(ax):
    table = QTable(
        {"id": list("abcd"), "teff": [5000, 6100, np.nan, 7000] * u.K, "flags": [0, 8, 1, 0]}
    )
    plots.estimates(table, {"id": list("cba"), "teff": [4000, 6000, 5020]}, "teff", ax)
    assert [points.get_offsets().tolist() for points in ax.collections] == [
        [[5020, 5000]],
        [[6000, 6100]],
    ]
    assert get_texts(ax) == ["ME = −40.0 K\nMAE = 60.0 K\nSD = 60.0 K\n2 spectra"]
    assert ax.get_xlim() == ax.get_ylim()
    assert ax.get_ylabel().endswith("(K)")
    with pytest.raises(InputError, match="not in both"):
        plots.estimates(table, {"id": ["a"], "teff": [5000]}, "feh", ax)


def test_residuals_running_median_follows_snr_trend(ax):
    snr = np.geomspace(5, 200, 100)
    table = QTable({"feh": -1 / snr, "snr": snr})
    plots.residuals(table, {"feh": 0 * snr}, "feh", ax, against="snr")
    x, median = ax.lines[-1].get_data()
    np.testing.assert_allclose(median, 1 / x)


def test_custom_label_is_not_parsed_as_mathtext(ax):
    table = QTable({r"$\oops$": [1.0, 2.0], r"$\oops$_err": [0.1, 0.1]})
    plots.estimates(table, {r"$\oops$": [1.1, 2.2]}, r"$\oops$", ax)
    assert ax.get_xlabel() == r"Reference \$\oops\$"


def test_running_total_spans_baseline_to_estimate(model, test_stars, ax):
    table = model.explain(test_stars[0], star=0)
    total = plots.contributions(table, ax).lines[0].get_ydata()
    np.testing.assert_allclose(
        total[[0, -1]], [table.meta[key].value for key in ("baseline", "estimate")]
    )
    assert ax.get_ylabel().endswith("(K)")
    assert 0 < len(get_texts(ax)) <= 12


def test_line_bars_sum_to_estimate_minus_baseline(model, test_stars, ax):
    table = model.explain(test_stars[0], star=0, by="line")
    bars = np.array(plots.contributions(table, ax).collections[0].get_segments())[:, 1]
    total_contribution = (table.meta["estimate"] - table.meta["baseline"]).value
    assert bars[:, 1].sum() == pytest.approx(total_contribution)
    annotations = {text.xy[0]: text.get_text().replace("−", "-").split("  ") for text in ax.texts}
    for position, height in bars:
        assert float(annotations[position][1].removesuffix(" K")) == pytest.approx(height, abs=0.5)
    assert annotations[table["wavelength"][0].value][0] == table["line"][0]
    assert [annotations[position][0] for position in bars[-2:, 0]] == ["other lines", "the rest"]
    assert [text.get_text().split()[0] for text in ax.get_legend().texts] == ["Raises", "Lowers"]


def test_h_alpha_is_annotated_despite_low_rank(ax):
    assert "Hα" in get_texts(plots.importance(Model.read("lamost"), "logg", ax))


def test_error_distribution_counts_outliers_in_outermost_bins(ax):
    z_scores = np.array([-40, -0.7, 0.2, 0.3, 2.2, 3.2, 9, np.nan])
    error = np.linspace(10, 80, 8)
    table = QTable({"teff": (6000 - z_scores * error) * u.K, "teff_err": error * u.K})
    plots.error_distribution(table, {"teff": np.full(8, 6000)}, "teff", ax)
    bars = {bar.get_x(): bar.get_height() for bar in ax.patches if bar.get_height()}
    assert bars == {-5.5: 1, -1: 1, 0: 2, 2: 1, 3: 1, 5: 1}
    assert get_texts(ax) == ["43% within 1σ\n42.9% beyond 3σ"]
    x, gaussian = ax.lines[0].get_data()
    assert gaussian.sum() * (x[1] - x[0]) == pytest.approx(7 * 0.5, rel=1e-3)
    with pytest.raises(InputError, match="needs a column teff_err"):
        plots.error_distribution(table[["teff"]], {"teff": np.full(8, 6000)}, "teff", ax)


def test_kiel_inverts_both_axes_and_draws_flagged_stars_separately(ax):
    table = QTable({"teff": [5772, 4286, 22000, np.nan] * u.K, "flags": [0, 0, 8, 1]})
    table["logg"], table["feh"] = u.Dex([4.4, 1.7, 3.8, np.nan], u.dex("cm/s2")), [0, -0.5, 0, 0]
    unflagged, flagged = plots.kiel(table, ax).collections
    assert unflagged.get_offsets().tolist() == [[5772, 4.4], [4286, 1.7]]
    assert unflagged.get_array().tolist() == [0, -0.5]
    assert flagged.get_offsets().tolist() == [[22000, 3.8]]
    sun, arcturus = ax.transData.transform(unflagged.get_offsets())
    assert (sun < arcturus).all()
    with pytest.raises(InputError, match="no column 'logg'"):
        plots.kiel(table[["teff"]], ax)


def test_cli_evaluate_replaces_existing_plot_only_with_overwrite(tmp_path):
    labels = QTable({"id": list("abc"), "teff": [5000, 6000, 7000], "logg": [2.0, 4.4, 4.1]})
    labels.write(tmp_path / "labels.csv")
    labels["teff"], labels["teff_err"] = labels["teff"] + 30, 50
    labels.write(tmp_path / "stars.ecsv")
    command = ["evaluate", tmp_path / "stars.ecsv", "--labels", tmp_path / "labels.csv"]
    command = list(map(str, [*command, "--plot", path := tmp_path / "errors.png"]))
    path.write_text("existing")
    assert "--overwrite" in CliRunner().invoke(main, command).output
    assert path.read_text() == "existing"
    result = CliRunner().invoke(main, [*command, "--overwrite"])
    assert result.exit_code == 0, result.output
    assert imread(path).std() > 0


def test_importance_annotates_balmer_lines_for_teff(model, ax):
    plots.importance(model, "teff", ax)
    stem_tops = np.array(ax.collections[0].get_segments())[:, 1]
    np.testing.assert_allclose(
        stem_tops[:, 1], model.features("teff")["importance"][: len(stem_tops)]
    )
    assert {"Hα", "Hβ", "Hγ", "Hδ"} & set(get_texts(ax))
    assert (np.diff([name.xyann[0] for name in ax.texts]) > 50).all()


def test_subband_map_draws_one_box_per_feature_interval(model, ax):
    boxes = plots.subband_map(model, "feh", ax).collections[0].get_paths()
    features = model.features("feh")
    assert len(boxes) == np.count_nonzero(features["importance"])
    top_feature, subband = features[0], features[0]["subband"]
    corners = [
        top_feature["wavelength_min"].value,
        subband - 0.5,
        top_feature["wavelength_max"].value,
        subband + 0.5,
    ]
    np.testing.assert_allclose(boxes[-1].get_extents().extents, corners)
    brightness = ax.collections[0].to_rgba(ax.collections[0].get_array())[:, :3].sum(axis=1)
    assert brightness[-1] == brightness.min() < brightness[0]


def test_subband_shares_plots_percentages(paper_model, ax):
    heights = [bar.get_height() for bar in plots.subband_shares(paper_model, "feh", ax).patches]
    np.testing.assert_allclose(
        heights, 100 * analysis.subband_usage(paper_model, "feh")["share_used"]
    )


def test_rebuilt_features_are_offset_below_spectrum(model, test_stars, ax):
    spectrum_line, rebuilt_line = plots.rebuilt_features(
        model, "logg", ax, spectrum=test_stars[0], star=1
    ).lines[:2]
    assert rebuilt_line.get_ydata().max() < spectrum_line.get_ydata().min()
    assert rebuilt_line.get_ydata().std() > 0


def test_explanation_supports_pixel_model_without_coefficients():
    model = Model(["rest_frame", "rebin", "normalize"], "lasso_lars", KNeighborsRegressor())
    figure = plots.explanation(model.fit(*simulate_spectra(60), names=["feh"]), figure=Figure())
    assert [ax.get_ylabel() for ax in figure.axes] == ["Selected for [Fe/H]"]


def test_wavelet_search_highlights_lowest_mae(ax):
    table = QTable({"wavelet": ["haar", "haar", "db2"], "level": [4, 5, 5], "MAE": [90.0, 80, 85]})
    table["label"], table["unit"] = "teff", "K"
    table["excess"], table["excess_err"] = [10.0, 0, 5], [2.0, 0, 10]
    plots.wavelet_search(table, "teff", ax)
    assert ax.images[0].get_array().tolist() == [[5, 0], [None, 0.5]]
    assert "+10.0\n±2.0" in get_texts(ax)
    bold = [
        (text.get_text(), text.get_position())
        for text in ax.texts
        if text.get_fontweight() == "bold"
    ]
    assert bold == [("80.0", (1, 0))]
    with pytest.raises(InputError, match="did not include 'feh'"):
        plots.wavelet_search(table, "feh", ax)


def test_feature_count_search_draws_one_curve_per_method(ax):
    table = QTable({"method": ["direct", "backward"] * 2, "n_features": [5, 5, 9, 9]})
    table["MAE"], table["MAE_err"], table["label"], table["unit"] = [4, 3, 2, 1], 0.1, "feh", "dex"
    table["excess"], table["excess_err"] = [3, 2, 1, 0], [0.5, 0.25, 2, 0]
    plots.feature_count_search(table, "feh", ax)
    bars = {
        curve.get_label(): np.array(curve[2][0].get_segments())[..., 1].tolist()
        for curve in ax.containers
    }
    assert bars == {
        "Direct LARS": [[2.5, 3.5], [-1, 3]],
        "Backward elimination": [[1.75, 2.25], [0, 0]],
    }


def test_range_features_annotates_underpopulated_range(ax):
    table = analysis.features_by_range(*simulate_spectra(100), "teff", [4700] * u.K)
    plots.range_features(table, ax)
    assert get_texts(ax).count("Too few stars") == 1
    assert {segment[0, 1] for segment in ax.collections[0].get_segments()} == {1}


def test_no_submodule_shadows_a_lazily_imported_name():
    # Importing a submodule binds it on its package, which would replace a function of that name.
    root = Path(stellarlsu.__file__).parent
    for path in root.rglob("__init__.py"):
        package = ".".join(path.parent.relative_to(root.parent).parts)
        imported_names = {
            alias.asname or alias.name
            for node in ast.parse(path.read_text("utf-8")).body
            if isinstance(node, ast.ImportFrom) and node.is_lazy and node.module != package
            for alias in node.names
        }
        submodules = {module.name for module in pkgutil.iter_modules([path.parent])}
        assert not imported_names & submodules, package
