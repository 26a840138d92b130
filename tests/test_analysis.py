import astropy.units as u
import numpy as np
import pytest
import pywt
from scipy.stats import ttest_rel
from sklearn.linear_model import LinearRegression

from stellarlsu import Model, analysis
from stellarlsu.errors import InputError
from stellarlsu.model import Study
from stellarlsu.plugins import LinearRegressor
from stellarlsu.selectors import LassoLars, LassoLarsBS
from stellarlsu.simulate import simulate_spectra
from stellarlsu.transforms import Normalize

PIXEL_TRANSFORMS = ["rest_frame", "rebin", "normalize"]
SPARSE_SELECTOR = {"name": "lasso_lars", "n_features_to_select": 8}


@pytest.fixture(scope="module")
def dataset():
    return simulate_spectra(160)


def test_rebuilt_features_match_pywavelets(dataset):
    grid = np.geomspace(3900, 6700, 2048) * u.AA
    transforms = [
        {"name": "rebin", "grid": grid},
        "normalize",
        {"name": "wavelet_packet", "level": 3},
    ]
    model = Model(["rest_frame", *transforms], SPARSE_SELECTOR, "ols").fit(*dataset, names=["teff"])
    for source in ({}, {"spectrum": dataset[0], "star": 3}):
        table = analysis.rebuild_features(model, n_features=5, **source)
        tree = pywt.WaveletPacket(np.array(table["flux"], float), "sym4", "periodization")
        masks = np.isin(np.arange(2048), model.features()["feature"][:5]).reshape(8, -1)
        for node, mask in zip(tree.get_level(3, "freq"), masks, strict=True):
            node.data = node.data * mask
        np.testing.assert_allclose(table["rebuilt"], tree.reconstruct(), atol=1e-5)
        assert u.allclose(table["wavelength"], grid)
    assert abs(table["flux"] - analysis.rebuild_features(model)["flux"]).max() > 0.02


def test_pixel_model_supports_rebuild_but_not_subband_usage(dataset):
    model = Model(PIXEL_TRANSFORMS, SPARSE_SELECTOR, "ols").fit(*dataset, names=["teff"])
    table = analysis.rebuild_features(model)
    assert set(np.flatnonzero(table["rebuilt"])) == set(model.features()["feature"])
    with pytest.raises(InputError, match="no sub-bands"):
        analysis.subband_usage(model)


def test_subband_usage_matches_feature_table(paper_model):
    table, features = analysis.subband_usage(paper_model, "feh"), paper_model.features("feh")
    assert len(table) == 16
    for row in table:
        subband_features = features[features["subband"] == row["subband"]]
        assert row["share_used"] == len(subband_features) / row["n_coefficients"]
        fraction = (subband_features["importance"] ** 2).sum() / (features["importance"] ** 2).sum()
        assert row["share_of_importance"] == pytest.approx(fraction, rel=1e-5)


def test_subband_usage_excludes_zero_coefficients(dataset):
    class FirstFiveColumnsRegressor(LinearRegressor):
        def fit(self, X, y):
            self.coef_, self.intercept_ = 1e-3 * (np.arange(X.shape[1]) < 5), y.mean()
            return self

    with pytest.warns(UserWarning, match="no skill"):
        model = Model.paper(selector="none", regressor=FirstFiveColumnsRegressor()).fit(
            *dataset, names=["feh"]
        )
    assert analysis.subband_usage(model, "feh")["n_used"].tolist() == [5] + [0] * 15


def compute_reference_errors(dataset, recipe, selector):
    study = Study(*dataset, recipe, ["teff"])
    validation_mask, X, teff = (
        study.select_validation_stars(0.25, 0),
        study.compute_features("teff"),
        study.get_values("teff"),
    )
    y = np.log10(teff[~validation_mask])
    X = X[
        :, selector.fit(X[~validation_mask], y, groups=study.groups[~validation_mask]).get_support()
    ].astype(float)
    return abs(
        10 ** LinearRegression().fit(X[~validation_mask], y).predict(X[validation_mask])
        - teff[validation_mask]
    )


def compute_reference_mae(dataset, recipe, selector):
    return compute_reference_errors(dataset, recipe, selector).mean()


def test_excess_significance_matches_paired_t_test(dataset):
    recipe = Model(PIXEL_TRANSFORMS, SPARSE_SELECTOR, "ols")
    table = analysis.search_feature_count(*dataset, [2, 12], recipe=recipe, names=["teff"])
    best = table[table["MAE"].argmin()]
    assert (best["n_features"], best["excess"], best["excess_err"]) == (12, 0, 0)
    best_selector = LassoLars(12) if best["method"] == "direct" else LassoLarsBS(12, 18)
    paired = ttest_rel(
        *(
            compute_reference_errors(dataset, recipe, selector)
            for selector in (LassoLars(2), best_selector)
        )
    )
    assert table["excess"][0] == pytest.approx(table["MAE"][0] - best["MAE"])
    assert table["excess"][0] / table["excess_err"][0] == pytest.approx(paired.statistic, rel=1e-2)


def test_wavelet_search_preprocesses_once_and_matches_reference(dataset):
    class FitCountingNormalize(Normalize):
        fit_count = 0

        def fit(self, batches):
            FitCountingNormalize.fit_count += 1
            return self

    def make_recipe(**packet):
        return Model(
            [*PIXEL_TRANSFORMS[:2], FitCountingNormalize(), {"name": "wavelet_packet", **packet}],
            SPARSE_SELECTOR,
            "ols",
        )

    table = analysis.search_wavelets(
        *dataset, ["haar", "db2"], [3, 4], recipe=make_recipe(), names=["teff"]
    )
    assert FitCountingNormalize.fit_count == 1
    assert (table[2]["wavelet"], table[2]["level"], table[2]["unit"], table[2]["n"]) == (
        "db2",
        3,
        "K",
        40,
    )
    expected = compute_reference_mae(dataset, make_recipe(wavelet="db2", level=3), LassoLars(8))
    assert table[2]["MAE"] == pytest.approx(expected, rel=1e-3)
    assert len(set(table["MAE"])) == 4


def test_feature_count_search_matches_reference(dataset):
    table = analysis.search_feature_count(*dataset, [10, 4, 500], n_candidates=30, names=["teff"])
    assert table["n_features"].tolist() == [4, 4, 10, 10]
    expected = [
        compute_reference_mae(dataset, None, selector)
        for selector in (LassoLars(10), LassoLarsBS(10, 30))
    ]
    np.testing.assert_allclose(table["MAE"][2:], expected, rtol=1e-3)


def test_validation_split_respects_groups(dataset):
    labels = dataset[1].copy()
    labels["star"] = [f"star {row % 40}" for row in range(len(labels))]
    study = Study(dataset[0], labels, None)
    validation_mask, names = study.select_validation_stars(0.25, 0), labels["star"][study.rows]
    assert validation_mask.sum() == 40
    assert not set(names[validation_mask]) & set(names[~validation_mask])


def test_random_labels_give_chance_level_error(dataset):
    noise = np.random.default_rng(0).normal(size=160)
    table = analysis.search_feature_count(dataset[0], {"feh": noise / 3}, [30])
    assert (table["MAE"] > 0.8 * abs(noise / 3).mean()).all()


def test_features_by_range_selects_on_stars_of_each_range(dataset):
    recipe, teff = Model(PIXEL_TRANSFORMS, SPARSE_SELECTOR, "ols"), dataset[1]["teff"].value
    table = analysis.features_by_range(*dataset, "feh", [4600, 6000] * u.K, recipe=recipe)
    assert table.meta["n_spectra"] == np.histogram(teff, [0, 4600, 6000, 9999])[0].tolist()
    assert set(table["teff_min"].value) == {4600, 6000}
    study = Study(*dataset, recipe, ["feh"])
    hot_mask = teff[study.rows] >= 6000
    selector = LassoLars(8).fit(
        study.compute_features("feh")[hot_mask], study.get_values("feh")[hot_mask]
    )
    expected = selector.get_support(indices=True)
    assert sorted(table["feature"][table["teff_min"].value == 6000]) == expected.tolist()


def test_invalid_input_raises_descriptive_error(dataset):
    with pytest.raises(InputError, match="must be a WaveletPacket"):
        analysis.search_wavelets(*dataset, recipe=Model(PIXEL_TRANSFORMS, SPARSE_SELECTOR, "ols"))
    with pytest.raises(InputError, match="No range has the 186 spectra"):
        analysis.features_by_range(*dataset, "logg")
    with pytest.raises(InputError, match="edges needs a unit"):
        analysis.features_by_range(*dataset, edges=[6000])
