import copy

import numpy as np
import pytest
from sklearn.linear_model import Ridge

from stellarlsu import Flag
from stellarlsu.core.batch import Batch
from stellarlsu.errors import InputError, PluginError
from stellarlsu.model import PRESETS, edit_transforms, get_preset, resolve_selector
from stellarlsu.pipeline.estimator import extract_features
from stellarlsu.plugins import Regressor, Selector
from stellarlsu.plugins.capabilities import RegressorCapabilities
from stellarlsu.regressors import OLS, LocalLinear, Piecewise
from stellarlsu.training.estimators import fit_estimator
from stellarlsu.training.labeled_spectra import LabeledSpectra
from stellarlsu.training.plans import build_plans
from stellarlsu.training.resampling import predict_held_out
from stellarlsu.training.statistics import compute_statistics, refit_regressor
from stellarlsu.transforms import Normalize, WaveletPacket

GRID = np.geomspace(4000, 5000, 64)
PACKET = {"name": "wavelet_packet", "level": 2}


def simulate_batch(star_count, seed=0):
    rng, position = np.random.default_rng(seed), np.linspace(0, 1, len(GRID))
    y = rng.uniform(-1, 1, (star_count, 2))
    flux = 3 + np.sin(9 * position + y[:, :1]) + np.exp(y[:, 1:]) * np.cos(40 * position) / 3
    return Batch.create(GRID, rng.normal(flux, 0.05).astype(np.float32)), y


def build_plan_and_stars(transforms, selector, regressor, star_count=200):
    batch, y = simulate_batch(star_count)
    plan = build_plans(transforms, selector, regressor, ["a", "b"])[1][0]
    features = extract_features(plan.transforms, batch)
    mean_features = features.with_values(features.values.mean(axis=0))
    indices = np.arange(star_count)
    stars = LabeledSpectra(
        ("a", "b"), y, np.ones(star_count), indices, indices, indices, np.zeros((star_count, 2))
    )
    return plan, mean_features, stars.with_features(features.values)


def fit_recipe(*recipe):
    return fit_estimator(*build_plan_and_stars(*recipe)).estimator


class NonlinearPacket(WaveletPacket):
    def apply(self, batch):
        features = super().apply(batch)
        return features.with_values(features.values + 0.1 * features.values**3)


class DoubledOLS(OLS):
    def predict(self, X):
        return 2 * super().predict(X)


class HalvedTargetOLS(OLS):
    def fit(self, X, y):
        return super().fit(X, y / 2)


class OLSWithErrors(OLS):
    def predict_errors(self, X, noise):
        return 0.1 * noise

    def predict_flags(self, X):
        return np.where(np.arange(len(X)) == 1, Flag.UNLIKE_TRAINING, 0)


class JointSelector(Selector):
    joint = True

    def __init__(self, n_features_to_select=30):
        self.n_features_to_select = n_features_to_select

    def select(self, X, y, groups):
        self.shape_ = y.shape
        return np.arange(self.count(X))


def test_piecewise_formula_reproduces_each_estimate():
    estimator, batch = (
        fit_recipe([], JointSelector(10), Piecewise(label="a", edges=[0])),
        simulate_batch(20, 1)[0],
    )
    intercepts, coefficients = estimator.compute_formula(batch.flux, np.ones(20))
    expected = estimator.predict(batch, np.ones(20))
    assert intercepts + np.matvec(coefficients, batch.flux) == pytest.approx(expected, abs=1e-5)
    assert len(np.unique(coefficients, axis=0)) == 2


def test_refit_updates_cached_pixel_weights():
    plan, mean_features, stars = build_plan_and_stars([PACKET], JointSelector(), "ols")
    fit, batch = fit_estimator(plan, mean_features, stars), simulate_batch(2, 1)[0]
    before = fit.estimator.predict(batch, np.ones(2))
    refit_regressor(fit, compute_statistics(fit, copy.replace(stars, labels=2 * stars.labels)))
    assert fit.estimator.predict(batch, np.ones(2)) == pytest.approx(2 * before)


@pytest.mark.parametrize(
    ("transform", "regressor"), [(NonlinearPacket(level=2), "ols"), (PACKET, DoubledOLS())]
)
def test_overridden_methods_disable_pixel_weight_folding(transform, regressor):
    estimator, batch = fit_recipe([transform], JointSelector(), regressor), simulate_batch(5, 1)[0]
    expected = estimator.regressor.predict(estimator.transforms[0].apply(batch).values[:, :30])
    assert estimator.predict(batch, np.ones(5))[:, 0] == pytest.approx(expected)


def test_overridden_apply_spectrum_is_called():
    class DoubledNormalize(Normalize):
        def apply_spectrum(self, spectrum):
            return super().apply_spectrum(spectrum) * 2

    batch = simulate_batch(2)[0]
    assert DoubledNormalize().apply(batch).flux == pytest.approx(2 * Normalize().apply(batch).flux)


def test_capabilities_are_inherited_only_while_valid():
    class RedeclaredOLS(HalvedTargetOLS):
        chunked = True

    class Undeclared(Regressor):
        fit = predict = tally = refit = formula = lambda self, X: X

    class UnchunkedOLS(OLS):
        chunked = False

    expected = {
        OLS: (True, True, True),
        DoubledOLS: (False, True, False),
        HalvedTargetOLS: (True, False, True),
        RedeclaredOLS: (True, True, True),
        UnchunkedOLS: (True, False, True),
        Undeclared: (False, True, True),
        Piecewise: (False, True, True),
        Ridge: (False, False, False),
    }
    for cls, declared in expected.items():
        capabilities = RegressorCapabilities.from_regressor(cls())
        assert (capabilities.linear, capabilities.chunked, capabilities.has_formula) == declared, (
            cls
        )


def test_regressor_errors_and_flags_are_returned():
    batch, noise = simulate_batch(3, 1)[0], np.array([1.0, 2.0, 3.0])
    assert fit_recipe([], "none", "ols").predict_errors_and_flags(batch, noise) == (None, None)
    estimator = fit_recipe([], "none", OLSWithErrors())
    errors, flags = estimator.predict_errors_and_flags(batch, noise)
    assert errors == pytest.approx(0.1 * noise[:, None])
    assert flags.tolist() == [0, Flag.UNLIKE_TRAINING, 0]
    with pytest.raises(PluginError, match=r"OLSWithErrors\.predict_errors"):
        estimator.predict_errors_and_flags(batch, -noise)


@pytest.mark.parametrize(("regressor", "shape"), [("local", (200, 2)), ("ols", (200,))])
def test_only_joint_regressor_shares_selector(regressor, shape):
    plan, mean_features, stars = build_plan_and_stars([PACKET], JointSelector(), regressor)
    fit_estimator(plan, mean_features, stars)
    assert {selector.shape_ for selector in plan.selectors} == {shape}


def test_equivalent_recipes_give_equal_plans():
    labels = ["a", "b", "c"]
    regressor = {"a": "local", "b": {"name": "Local"}, "c": LocalLinear()}
    packet = {"a": PACKET, "b": dict(PACKET), "c": WaveletPacket(level=2)}
    selector = {"a": JointSelector(), "b": JointSelector, "c": JointSelector(5)}
    (plan,) = build_plans([packet], selector, regressor, labels)[1]
    assert plan.selectors[0] is plan.selectors[1] is not plan.selectors[2]
    plans = build_plans([packet | {"c": WaveletPacket(level=3)}], None, regressor, labels)[1]
    assert [plan.labels for plan in plans] == [["a", "b"], ["c"]]


def test_regressor_supplies_default_selector():
    regressors = {"a": "local", "b": "pls", "default": "ols"}
    expected = {"a": "relevance", "b": None, "default": "lasso_lars"}
    assert resolve_selector(None, regressors) == expected
    assert resolve_selector("none", "local") == "none"


@pytest.mark.parametrize("selector", [None, "none", JointSelector()])
def test_held_out_estimate_is_independent_of_own_label(selector):
    plan, mean_features, stars = build_plan_and_stars([PACKET], selector, "local", 60)
    unfitted = copy.deepcopy(plan)

    def predict_with_labels(labels):
        relabeled = copy.replace(stars, labels=labels)
        fit = fit_estimator(copy.deepcopy(unfitted), mean_features, relabeled)
        assert not hasattr(fit.estimator.regressor, "held_out_")
        return predict_held_out(fit, unfitted, relabeled)

    changed = stars.labels.copy()
    changed[5] += 1
    first, second = predict_with_labels(stars.labels), predict_with_labels(changed)
    assert np.isfinite(first).all()
    assert (second[5] == first[5]).all()
    assert (second != first).any()


def test_get_preset_returns_independent_copy():
    before = copy.deepcopy(PRESETS)
    get_preset("default")["transforms"][3]["width"] = 1
    assert before == PRESETS


def test_edit_transforms_inserts_and_replaces_steps():
    steps = edit_transforms(
        get_preset("paper")["transforms"],
        before={"Rest-Frame": "first"},
        after={"rebin": ["second", "third"]},
        replace={"match_resolution": "None", "rebin": "grid", "WaveletPacket": PACKET},
    )
    normalize = PRESETS["paper"]["transforms"][3]
    assert steps == ["first", "rest_frame", "grid", "second", "third", normalize, PACKET]
    assert edit_transforms([Normalize()], replace={"normalize": "x"}) == ["x"]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"nope": "x"}, "It has: rebin, rebin"),
        ({"rebin": "x"}, "2 times"),
        ("x", "name a position"),
    ],
)
def test_edit_transforms_rejects_missing_or_ambiguous_position(edit, message):
    with pytest.raises(InputError, match=message):
        edit_transforms(["rebin", "rebin"], after=edit)
