import astropy.units as u
import numpy as np
import pytest
import pywt
from scipy.ndimage import gaussian_filter1d
from sklearn.feature_selection import SelectKBest, f_regression
from sklearn.linear_model import LinearRegression
from sklearn.neighbors import KNeighborsRegressor
from specutils.utils.wcs_utils import vac_to_air
from stacks import (
    KMS,
    compute_median_shift,
    disable_imputation,
    get_label_values,
    rebuild_stack,
    select_pixels,
)

from stellarlsu import Flag, Model
from stellarlsu.errors import InputError, LabelError, ModelFileError, PluginError
from stellarlsu.plugins import Transform
from stellarlsu.regressors import Piecewise
from stellarlsu.selectors import LassoLars, LassoLarsBS
from stellarlsu.transforms import Normalize, Rebin, RestFrame, WaveletPacket

FAST_RECIPE = {"selector": {"name": "lasso_lars", "n_features_to_select": 25}, "regressor": "ols"}


@pytest.fixture(scope="module")
def small_sample(training_stars):
    """200 stars, over a third of their range."""
    return select_pixels(
        rebuild_stack(training_stars[0], slice(200)), slice(480, 1400)
    ), training_stars[1][:200]


def test_paper_preset_has_published_levels_and_counts(paper_model):
    for label, level, count in (("teff", 5, 23), ("logg", 6, 62), ("feh", 4, 68)):
        features = paper_model.features(label)
        assert len(features) == count
        assert features["wavelength"].unit == u.AA
        assert len(paper_model.selectors_[label].support_) == -(-2470 // 2**level) * 2**level
        assert features["subband"].max() < 2**level
    assert "Hβ" in " ".join(paper_model.features("teff")["lines"])


def test_model_equals_manually_applied_steps(small_sample):
    spectra, labels = rebuild_stack(small_sample[0], slice(50)), small_sample[1][:50]
    rebin = Rebin(start=4300 * u.AA, stop=5300 * u.AA)
    steps = [RestFrame(), rebin, Normalize("median"), WaveletPacket("db2", 3)]
    model = disable_imputation(
        Model(steps, LassoLars(10), "ols").fit(spectra, labels, names=["teff"])
    )
    stars = [model.rebuild(spectra, star=i)["flux"] for i in range(len(labels))]
    tree = pywt.WaveletPacket(np.array(stars, float), "db2", "periodization", 3)
    X, y = (
        np.hstack([node.data for node in tree.get_level(3, "freq")]),
        np.log10(labels["teff"].value),
    )
    features = model.features("teff")
    assert sorted(features["feature"]) == LassoLars(10).fit(X, y).get_support(True).tolist()
    X = X[:, features["feature"]]
    formula_teff = 10 ** (X @ features["coefficient"] + features.meta["intercept"])
    assert formula_teff == pytest.approx(10 ** LinearRegression().fit(X, y).predict(X), rel=1e-5)
    assert model.predict(spectra)["teff"].value == pytest.approx(formula_teff, rel=1e-5)
    assert not hasattr(rebin, "grid_")
    # Up to a continuum, the input of the packets equals the observed flux.
    observed = rebin(RestFrame()(rebuild_stack(spectra, 0))).flux.value
    ratio = (stars[0] / observed)[10:-10]
    assert np.median(abs(ratio / gaussian_filter1d(ratio, 10) - 1)) < 1e-3


def test_features_are_pixels_without_wavelet_packets(small_sample):
    features = (
        Model(["rest_frame", "rebin", "normalize"], **FAST_RECIPE)
        .fit(*small_sample)
        .features("feh")
    )
    assert "subband" not in features.colnames
    assert (features["wavelength_max"] - features["wavelength_min"]).max() < 2 * u.AA


def test_every_step_can_differ_by_label(small_sample, test_stars):
    steps = ["rest_frame", "rebin", {"teff": Normalize("median"), "default": "normalize"}]
    selector = {"teff": LassoLars(5), "default": LassoLars(20)}
    model = Model(steps, selector, {"feh": LinearRegression(), "default": "ols"}).fit(*small_sample)
    assert [len(model.features(name)) for name in model.labels] == [5, 20, 20]
    residual = abs(
        get_label_values(model.predict(test_stars[0])) - get_label_values(test_stars[1])
    ).mean(axis=0)
    assert (residual < 0.5 * get_label_values(test_stars[1]).std(axis=0)).all()


def test_scikit_learn_estimators_work_in_memory(small_sample, test_stars, tmp_path):
    model = Model(selector=SelectKBest(f_regression, k=20), regressor=KNeighborsRegressor()).fit(
        *small_sample
    )
    table = model.predict(test_stars[0])
    covered = abs(get_label_values(table) - get_label_values(test_stars[1])) < get_label_values(
        table, "_err"
    )
    assert covered.mean() == pytest.approx(0.68, abs=0.1)
    with pytest.raises(ModelFileError, match="KNeighborsRegressor"):
        model.write(tmp_path / "model.asdf")
    assert not list(tmp_path.iterdir())


def test_transform_with_apply_spectrum_is_used(small_sample):
    class Halve(Transform):
        def apply_spectrum(self, spectrum):
            return spectrum / 2

    steps, small_sample = (
        ["rest_frame", "rebin", "normalize"],
        (rebuild_stack(small_sample[0], slice(60)), small_sample[1][:60]),
    )
    baseline, halved = (
        Model(s, **FAST_RECIPE).fit(*small_sample, names=["feh"])
        for s in (steps, [*steps, Halve()])
    )
    assert halved.features("feh")["coefficient"] == pytest.approx(
        2 * baseline.features("feh")["coefficient"], rel=1e-3
    )


def test_piecewise_regressor_beats_single_linear_model(training_stars, test_stars, tmp_path):
    stars = (
        select_pixels(rebuild_stack(training_stars[0], slice(450)), slice(480, 1400)),
        training_stars[1][:450],
    )

    def compute_error(regressor):
        Model(**FAST_RECIPE | {"regressor": regressor}).fit(*stars).write(
            tmp_path / "m", overwrite=True
        )
        table = Model.read(tmp_path / "m").predict(test_stars[0])
        return abs(get_label_values(table) - get_label_values(test_stars[1])).mean(axis=0)

    baseline = compute_error("ols")
    for selector in (None, "lasso_lars"):
        assert (compute_error(Piecewise(selector=selector)) < baseline).all()


def test_paper_preset_works_with_piecewise_regressor(training_stars, test_stars, paper_model):
    piecewise_model = Model.paper(regressor="piecewise").fit(*training_stars)
    piecewise_error, baseline = (
        abs(get_label_values(m.predict(test_stars[0])) - get_label_values(test_stars[1])).mean(
            axis=0
        )
        for m in (piecewise_model, paper_model)
    )
    assert (piecewise_error < 1.1 * baseline).all()
    assert piecewise_error[0] < 0.85 * baseline[0]


def test_automatic_feature_count_is_capped_for_least_squares(small_sample):
    spectra, labels = (
        select_pixels(rebuild_stack(small_sample[0], slice(60)), slice(300, 600)),
        small_sample[1][:60],
    )
    model = Model(selector={"name": "cars", "n_runs": 1, "n_rounds": 5}, regressor="ols")
    assert len(model.fit(spectra, labels, names=["feh"]).features("feh")) <= 30


@pytest.mark.parametrize("recipe", [{}, FAST_RECIPE])
def test_missing_labels_are_counted_and_skipped(small_sample, test_stars, recipe):
    spectra, labels = small_sample
    labels = labels.copy()
    labels["[alpha/Fe]"] = -0.2 * labels["feh"].value
    labels["[alpha/Fe]"][:30], labels["teff"][20:60] = -9999, np.nan * u.K
    model = Model(**recipe).fit(spectra, labels, names=["teff", "alpha_fe"])
    counts = {
        name: (summary["stars"], summary["missing"])
        for name, summary in model.summary["labels"].items()
    }
    assert counts == {"teff": (160, 40), "alpha_fe": (170, 30)}
    estimates = np.asarray(model.predict(test_stars[0])["alpha_fe"])
    assert abs(estimates + 0.2 * test_stars[1]["feh"].value).mean() < 0.06


@pytest.mark.parametrize("recipe", [{}, FAST_RECIPE])
def test_label_errors_act_as_weights(small_sample, test_stars, recipe):
    spectra, labels = small_sample
    error = np.where(np.arange(200) % 3, 0.01, 1.0)
    noisy = {"feh": np.random.default_rng(0).normal(labels["feh"].value, error)}
    baseline, weighted = (
        abs(
            Model(**recipe).fit(spectra, table).predict(test_stars[0])["feh"] - test_stars[1]["feh"]
        ).mean()
        for table in (noisy, noisy | {"feh_err": error})
    )
    assert weighted < 0.9 * baseline


@pytest.mark.parametrize(
    "recipe", [{}, {"selector": "lasso_lars", "regressor": KNeighborsRegressor(1)}]
)
def test_repeat_observations_do_not_shrink_errors(small_sample, recipe):
    rows = np.repeat(np.arange(60), 4)
    random = {"feh": np.random.default_rng(0).normal(size=60)[rows], "star": rows.astype(str)}
    with pytest.warns(UserWarning, match="no skill"):
        model = Model(**recipe).fit(rebuild_stack(small_sample[0], rows), random)
    assert model.summary["labels"]["feh"]["held_out_mae"] > 0.6


def test_validation_stars_guide_backward_elimination(small_sample, test_stars):
    def fit_selector(labels):
        model = Model(selector=LassoLarsBS(5, 20), regressor="ols")
        return model.fit(
            *small_sample, names=["feh"], validation=(test_stars[0], labels)
        ).selectors_["feh"]

    unshifted, shifted = (
        fit_selector(test_stars[1]),
        fit_selector({"feh": test_stars[1]["feh"].value + 1.5}),
    )
    assert np.array_equal(unshifted.candidates_, shifted.candidates_)
    assert unshifted.validation_mae_[0] < 0.3 < 1.3 < shifted.validation_mae_[0]


def test_stability_is_fraction_of_resamples(small_sample):
    features = Model(**FAST_RECIPE, resamples=5).fit(*small_sample, names=["teff"]).features("teff")
    assert set(np.round(5 * features["stability"], 4)) <= {0, 1, 2, 3, 4, 5}
    assert features["stability"][:5].mean() > features["stability"][-10:].mean()


@pytest.fixture(scope="module")
def reference_table(small_sample, test_stars):
    return Model(**FAST_RECIPE).fit(*small_sample).predict(test_stars[0])


@pytest.mark.parametrize("frame", ["unknown velocity", "unstated air"])
def test_frame_of_training_spectra_is_measured(small_sample, test_stars, reference_table, frame):
    spectra, labels = small_sample
    if frame == "unknown velocity":
        spectra = rebuild_stack(spectra, meta={})
    else:
        air = vac_to_air(spectra.spectral_axis.value * u.AA)
        spectra = rebuild_stack(
            spectra, axis=air, meta={"radial_velocity": spectra.meta["radial_velocity"]}
        )
    model = Model(**FAST_RECIPE).fit(spectra, labels)
    table = model.predict(test_stars[0])
    assert not (table["flags"] & Flag.VELOCITY_MISMATCH).any()
    assert compute_median_shift(table, reference_table).max() < 1
    # The model's own frame is correct too.
    measured = model.predict(rebuild_stack(test_stars[0], meta={"medium": "vacuum"}))["rv"]
    assert abs(np.median(measured - reference_table["rv"])) < 10 * KMS


def test_contradicted_training_velocities_raise_warning(small_sample):
    with pytest.warns(UserWarning, match="contradict their supplied velocity"):
        Model(regressor="ols").fit(*small_sample, radial_velocity=150 * KMS)


def test_unmeasurable_training_velocities_raise_error(small_sample):
    noise = np.random.default_rng(0).normal(1, 0.01, small_sample[0].shape)
    spectra = rebuild_stack(small_sample[0], flux=noise, meta={})
    with pytest.raises(InputError, match=r"velocities.*unknown.*radial_velocity"):
        Model(**FAST_RECIPE).fit(spectra, small_sample[1])
    with pytest.warns(UserWarning, match="no skill"):
        model = Model(**FAST_RECIPE).fit(spectra, small_sample[1], radial_velocity=0 * KMS)
    assert model.summary["stars"] == 200


@pytest.mark.parametrize(
    ("model", "rows", "error", "message"),
    [
        (Model.paper(), 60, InputError, "logg: .*=62 requires more than 62"),
        (Model(), 10, InputError, "at least 20"),
        (Model(selector="lasso"), 60, PluginError, "lasso_lars"),
        (Model(["wavelet_packet", "rebin"]), 60, InputError, "last transform"),
        (Model(["rest_frame"]), 60, InputError, "Rebin"),
        (Model(selector={"teff": "vip"}), 60, InputError, "not for logg"),
    ],
)
def test_invalid_recipe_raises_with_cause(small_sample, model, rows, error, message):
    with pytest.raises(error, match=message):
        model.fit(rebuild_stack(small_sample[0], slice(rows)), small_sample[1][:rows])


def test_stack_requires_one_label_row_per_star(small_sample):
    with pytest.raises(LabelError, match="199 rows for 200 spectra"):
        Model().fit(small_sample[0], small_sample[1][1:])
