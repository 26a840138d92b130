import astropy.units as u
import numpy as np
import pytest
from astropy.table import QTable
from click.testing import CliRunner
from matplotlib.image import imread
from sklearn.neighbors import KNeighborsRegressor
from specutils import Spectrum
from stacks import rebuild_stack
from survey_files import write_lamost

from stellarlsu import Model
from stellarlsu.cli import main
from stellarlsu.core.batch import Batch
from stellarlsu.errors import InputError, PluginError
from stellarlsu.io.options import ReadOptions
from stellarlsu.io.star_selection import select_star
from stellarlsu.numerics.resample import compute_bin_edges
from stellarlsu.regressors import OLS
from stellarlsu.simulate import simulate_spectra
from stellarlsu.transforms import WaveletPacket

PIXEL_TRANSFORMS = ["rest_frame", "rebin", "normalize"]
SPARSE_SELECTOR = {"name": "lasso_lars", "n_features_to_select": 10}


@pytest.fixture(scope="module")
def stack():
    return simulate_spectra(4, seed=5)[0]


@pytest.fixture(scope="module")
def piecewise_model(training_stars):
    stars = rebuild_stack(training_stars[0], slice(300)), training_stars[1][:300]
    return Model(
        PIXEL_TRANSFORMS, SPARSE_SELECTOR, {"name": "piecewise", "selector": SPARSE_SELECTOR}
    ).fit(*stars)


@pytest.fixture(scope="module")
def spectrum_directory(stack, tmp_path_factory):
    directory = tmp_path_factory.mktemp("files")
    for i, flux in enumerate(stack.flux.value):
        write_lamost(
            directory / f"{i}.fits", stack.spectral_axis.value, flux, 2500, -9999, 101001 + i
        )
    return directory


def make_spectrum(stack, flux):
    return Spectrum(flux * u.one, stack.spectral_axis.value * u.AA, meta={"medium": "vacuum"})


@pytest.mark.parametrize("recipe", ["paper_model", "default_model", "piecewise_model"])
def test_contributions_sum_to_prediction(request, recipe, stack):
    model = request.getfixturevalue(recipe)
    predicted = model.predict(stack)
    for label in model.labels:
        for star in (0, 3):
            table = model.explain(stack, label, star=star)
            total = table.meta["baseline"] + table["contribution"].sum()
            assert total.unit == predicted[label].unit
            assert total.value == pytest.approx(table.meta["estimate"].value, rel=1e-12)
            assert total.value == pytest.approx(predicted[label][star].value, rel=2e-5, abs=2e-4)
            fitted = table["log_contribution" if label == "teff" else "contribution"].value
            product = table["coefficient"] * (table["value"] - table["mean"])
            np.testing.assert_allclose(fitted, product)
            assert (np.diff(abs(fitted)) <= 0).all()


def test_teff_contributions_sum_in_dex_and_are_proportional_in_kelvin(paper_model, stack):
    table = paper_model.explain(stack, star=1)
    total = (table.meta["log_baseline"] + table["log_contribution"].sum()).value
    assert 10**total == pytest.approx(table.meta["estimate"].value, rel=1e-12)
    ratio = (table["contribution"] / table["log_contribution"]).value
    np.testing.assert_allclose(ratio, abs(ratio[0]))


def test_least_squares_baseline_is_mean_label(paper_model, training_stars, stack):
    baseline = paper_model.explain(stack, "feh", star=2).meta["baseline"].value
    assert baseline == pytest.approx(training_stars[1]["feh"].value.mean(), abs=1e-4)


def test_deepened_line_changes_overlapping_feature_most(paper_model, stack):
    flux, at_rest = stack.flux.value[0], {"radial_velocity": 0 * u.km / u.s}
    first = paper_model.explain(make_spectrum(stack, flux), **at_rest)
    line_center = paper_model.features()["wavelength"][0].value
    absorption = 1 - 0.3 * np.exp(-0.5 * ((stack.spectral_axis.value - line_center) / 4) ** 2)
    second = paper_model.explain(make_spectrum(stack, flux * absorption), **at_rest)
    first.sort("feature")
    second.sort("feature")
    most_affected_feature = first[
        abs(second["log_contribution"] - first["log_contribution"]).argmax()
    ]
    assert (
        most_affected_feature["wavelength_min"].value
        < line_center
        < most_affected_feature["wavelength_max"].value
    )


@pytest.mark.parametrize("recipe", ["paper_model", "default_model", "piecewise_model"])
def test_line_contributions_sum_to_estimate(request, recipe, stack):
    model = request.getfixturevalue(recipe)
    for label in model.labels:
        table, features = (model.explain(stack, label, star=2, by=by) for by in ("line", "feature"))
        total = table.meta["baseline"] + table["contribution"].sum()
        assert total.value == pytest.approx(table.meta["estimate"].value, rel=1e-12)
        assert table.meta["baseline"].value == pytest.approx(features.meta["baseline"].value)
        assert table["line"][-1] == "the rest"
        assert len(set(table["line"])) == len(table)
        assert (np.diff(abs(table["contribution"].value[:-1])) <= 0).all()


def test_line_contribution_equals_change_when_replaced_by_mean(paper_model, stack):
    table = paper_model.explain(stack, star=0, by="line")
    rebuilt, mean = paper_model.rebuild(stack, star=0), paper_model.rebuild()["flux"]
    features, packets = paper_model.features(), WaveletPacket(level=5)

    def evaluate_formula(flux):
        values = packets(Spectrum(np.array(flux) * u.one, rebuilt["wavelength"])).values
        return values[features["feature"]] @ features["coefficient"]

    # No other line's window lies inside those of Hα and Mg b.
    for row in table[np.isin(table["line"], ["Hα", "Mg b"])]:
        edges = compute_bin_edges(rebuilt["wavelength"].value)
        inside = np.clip(edges, row["wavelength_min"].value, row["wavelength_max"].value)
        averaged = rebuilt["flux"] + (mean - rebuilt["flux"]) * np.diff(inside) / np.diff(edges)
        change = evaluate_formula(rebuilt["flux"]) - evaluate_formula(averaged)
        assert row["log_contribution"].value == pytest.approx(change, rel=1e-2, abs=1e-6)
    assert {"Hα", "Mg b"} & set(table["line"])


def test_explanation_lists_only_lines_of_star_temperature(default_model, stack):
    names = " ".join(default_model.explain(stack, star=0, by="line")["line"])
    assert "Hβ" in names
    assert "He I" not in names
    assert "TiO" not in names


def test_features_by_line_count_each_feature_once(default_model):
    table, features = (default_model.features("teff", by=by) for by in ("line", "feature"))
    assert table["n_features"].sum() == len(features)
    assert np.linalg.norm(table["importance"]) == pytest.approx(
        np.linalg.norm(features["importance"]), rel=1e-5
    )
    assert {"Hα", "Hβ", "Hγ", "Hδ"} & set(table["line"][:2])
    assert table["line"][-1] == "the rest"


def test_select_star_returns_all_segments():
    info = {"piece": [0, 1, 0, 1, 2], "id": list("aabbb")}
    batch = Batch.create([5000, 5001], np.arange(1.0, 11).reshape(5, 2), info=info)
    for star in (1, "b"):
        assert select_star(ReadOptions.from_keywords(), batch, star).flux[:, 0].tolist() == [
            5,
            7,
            9,
        ]
    assert len(select_star(ReadOptions.from_keywords(), batch[:2])) == 2


def test_explain_selects_file_by_row_or_id(paper_model, spectrum_directory, tmp_path):
    expected = paper_model.predict(spectrum_directory)["logg"][2].value
    for source, star in (
        (spectrum_directory, 2),
        (spectrum_directory, np.int64(2)),
        (spectrum_directory, "101003"),
        (spectrum_directory / "2.fits", None),
    ):
        table = paper_model.explain(source, "logg", star=star)
        assert table.meta["id"] == "101003"
        assert table.meta["estimate"].value == pytest.approx(expected, abs=1e-3)
    table.write(tmp_path / "table.ecsv")
    assert QTable.read(tmp_path / "table.ecsv").meta == table.meta


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({}, "several spectra"),
        ({"star": 4}, "None of the 4 spectra has the row 4"),
        ({"star": "vega"}, "the ID 'vega'"),
        ({"star": 0, "label": "age"}, "no label 'age'"),
        ({"star": 0, "by": "lines"}, "by='line'"),
    ],
)
def test_explain_rejects_invalid_arguments(paper_model, stack, keywords, message):
    with pytest.raises(InputError, match=message):
        paper_model.explain(stack, **keywords)


def test_explain_without_estimate_raises_with_reason(paper_model, stack):
    with pytest.raises(InputError, match=r"no estimate to explain.*pixels.*usable"):
        paper_model.explain(make_spectrum(stack, stack.flux.value[0] * np.nan))


def test_missing_or_inconsistent_formula_is_rejected(stack):
    class Offset(OLS):
        def predict(self, X):
            return super().predict(X) + 0.01

        def formula(self, X):
            return super().formula(X)

    stars = simulate_spectra(60)
    for regressor, error in ((KNeighborsRegressor(), InputError), (Offset(), PluginError)):
        model = Model(PIXEL_TRANSFORMS, SPARSE_SELECTOR, regressor).fit(*stars, names=["feh"])
        with pytest.raises(error, match="formula"):
            model.explain(stack, "feh", star=0)


@pytest.fixture(scope="module")
def run_explain(paper_model, tmp_path_factory):
    paper_model.write(path := tmp_path_factory.mktemp("model") / "model.asdf")
    return lambda *arguments: CliRunner().invoke(main, ["explain", str(path), *map(str, arguments)])


def test_explain_command_draws_star(run_explain, paper_model, spectrum_directory, tmp_path):
    result = run_explain(
        spectrum_directory, "--star", "101002", "--label", "Teff", "-o", tmp_path / "star.PNG"
    )
    assert result.exit_code == 0, result.output
    assert f"to {paper_model.predict(spectrum_directory)['teff'][1].value:.4g} K" in result.output
    assert "the rest" in result.output
    assert imread(tmp_path / "star.PNG").std() > 0


def test_explain_command_overwrites_only_on_request(run_explain, tmp_path):
    (path := tmp_path / "model.pdf").write_text("mine")
    assert "--overwrite" in run_explain("-o", path).output
    assert run_explain("-o", path, "--overwrite", "--label", "age").exit_code == 1
    assert "no supported figure extension" in run_explain("-o", tmp_path / "model").output
    assert path.read_text() == "mine"
    assert "23 features" in run_explain("-o", path, "--overwrite", "--label", "teff").output
    assert path.read_bytes().startswith(b"%PDF")
    assert list(tmp_path.iterdir()) == [path]
