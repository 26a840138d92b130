import astropy.units as u
import numpy as np
import pytest
from astropy.io import fits
from astropy.table import QTable
from sklearn.feature_selection import SelectKBest
from sklearn.linear_model import Ridge
from survey_files import make_log_wavelength, write_desi, write_lamost, write_sdss

from stellarlsu.errors import PluginError, ReadError
from stellarlsu.plugins import (
    Batch,
    Features,
    FeatureTransform,
    Reader,
    Selector,
    Transform,
    available,
    check_reader,
    check_regressor,
    check_selector,
    check_transform,
    create,
)
from stellarlsu.regressors.ols import OLS

# The checks do not depend on the number of iterations.
FAST_PARAMETERS = {
    "n_iterations": 30,
    "n_runs": 1,
    "n_submodels": 40,
    "max_iter": 3,
    "n_subsets": 20,
}


def list_built_in_names(kind):
    return [entry.name for entry in available(kind) if entry.package == "stellarlsu"]


@pytest.mark.parametrize("name", list_built_in_names("transforms"))
def test_built_in_transforms_conform(name):
    check_transform(name)


@pytest.mark.parametrize("name", list_built_in_names("selectors"))
def test_built_in_selectors_conform(name):
    selector = create("selectors", name)
    overrides = {k: v for k, v in FAST_PARAMETERS.items() if k in selector.get_params()}
    check_selector(selector.set_params(**overrides))


@pytest.mark.parametrize("name", list_built_in_names("regressors"))
def test_built_in_regressors_conform(name):
    check_regressor(name)


def write_sample_file(reader, directory):
    wavelength, path = make_log_wavelength(), directory / "star.fits"
    flux = np.random.default_rng(0).normal(10, 1, len(wavelength))
    if reader in ("sdss", "lamost"):
        return {"sdss": write_sdss, "lamost": write_lamost}[reader](path, wavelength, flux)
    if reader == "desi":
        arms = [np.arange(start, start + 1800, 0.8) for start in (3600, 5360, 7120)]
        return write_desi(path, [(w, np.ones((2, len(w))), 1, 0) for w in arms], [11, 12])
    if reader == "fits_image":
        cards = {"CRVAL1": 4000.0, "CDELT1": 1.0, "CRPIX1": 1.0, "CUNIT1": "Angstrom"}
        fits.writeto(path, flux, fits.Header(cards))
    elif reader == "text":
        np.savetxt(path := directory / "star.txt", np.column_stack([wavelength, flux]))
    else:
        QTable({"wavelength": wavelength * u.AA, "flux": flux * u.Jy}).write(path)
    return path


# The other three are checked in tests/readers, which builds their files.
@pytest.mark.parametrize(
    "name", sorted(set(list_built_in_names("readers")) - {"apogee", "mwm", "pypeit"})
)
def test_built_in_readers_conform(name, tmp_path):
    check_reader(name, write_sample_file(name, tmp_path))


def test_scikit_learn_estimators_conform():
    check_selector(SelectKBest(lambda X, y: abs((y - y.mean()) @ X), k=3))
    check_regressor(Ridge())


def make_subclass(base, **methods):
    return type("Faulty", (base,), methods)


def make_fit_that_sets(name, value):
    def fit(self, *args):
        setattr(self, name, value)
        return self

    return fit


def apply_in_place(self, batch):
    batch.flux[:] *= 1.01
    return batch


def raise_if_fully_masked(self, batch):
    if batch.mask.all(axis=1).any():
        raise ValueError("empty")
    return batch


def make_offset_apply(offset):
    return lambda self, batch: batch.replace(flux=batch.flux + offset(self, batch))


@pytest.mark.parametrize(
    ("methods", "rule"),
    [
        ({}, "must define apply"),
        ({"apply": lambda self, b: b.flux}, "return a Batch"),
        ({"apply": lambda self, b: b[:1]}, "a row for each star"),
        ({"apply": apply_in_place}, "input unchanged"),
        ({"apply": make_offset_apply(lambda self, b: np.nan)}, "finite"),
        (
            {"apply": make_offset_apply(lambda self, b: 99 * np.random.default_rng().random())},
            "deterministic",
        ),
        (
            {"apply": make_offset_apply(lambda self, b: b.filled().mean())},
            "each star independently",
        ),
        (
            {"apply": make_offset_apply(lambda self, b: b.flux.mean(axis=1)[:, None])},
            "masked pixels",
        ),
        ({"apply": lambda self, b: b.replace(mask=b.mask & False)}, "masked pixels"),
        ({"apply": raise_if_fully_masked}, "fully masked"),
        ({"apply": lambda self, b: b.replace(sigma=1.0 * b.sigma)}, "without errors"),
        ({"apply": lambda self, b: b.replace(flux=b.flux * 10)}, "scale the errors"),
        ({"apply": lambda self, b: b.replace(info={})}, "ID"),
        ({"fit": lambda self, batches: None}, "return self"),
        ({"__init__": lambda self, width=3: None}, "attribute of the same name"),
        (
            {"fit": make_fit_that_sets("f_", len), "apply": lambda self, b: b},
            "serializable values.* in f_",
        ),
        (
            {"fit": make_fit_that_sets("f", 1), "apply": make_offset_apply(lambda self, b: self.f)},
            "a model file",
        ),
    ],
)
def test_check_transform_reports_the_violated_rule(methods, rule):
    with pytest.raises(PluginError, match=rule):
        check_transform(make_subclass(Transform, **methods))


def test_check_transform_validates_feature_spans_and_adjoint():
    def make_apply(scale):
        return lambda self, b: Features(b.filled(), b.grid[0] * scale, b.grid[0] * scale)

    check_transform(
        make_subclass(FeatureTransform, apply=make_apply(1), pixel_weights=lambda s, w, n: w)
    )
    with pytest.raises(PluginError, match="span in Å"):
        check_transform(make_subclass(FeatureTransform, apply=make_apply(0.1)))
    with pytest.raises(PluginError, match="pixel_weights"):
        check_transform(
            make_subclass(FeatureTransform, apply=make_apply(1), pixel_weights=lambda s, w, n: -w)
        )
    with pytest.raises(PluginError, match="subclass Transform"):
        check_transform(OLS)


class FirstColumns(Selector):
    def __init__(self, n_features_to_select=None):
        self.n_features_to_select = n_features_to_select

    def select(self, X, y, groups):
        return np.arange(self.count(X))


def select_after_centering_in_place(self, X, y, groups):
    X -= X.mean(axis=0)
    return np.arange(6)


def select_by_fit_count(self, X, y, groups):
    self.fit_count_ = getattr(self, "fit_count_", 0) + 1
    return np.arange(6) + self.fit_count_


@pytest.mark.parametrize(
    ("select", "rule"),
    [
        (lambda self, X, y, groups: [], "one or more"),
        (lambda self, X, y, groups: [0, 0, 1, 2, 3, 4], "n_features_to_select"),
        (select_after_centering_in_place, "input of fit unchanged"),
        (select_by_fit_count, "independent of any earlier fit"),
        (
            lambda self, X, y, g: np.random.default_rng().permutation(X.shape[1])[:6],
            "deterministic",
        ),
        (lambda self, X, y, groups: np.flatnonzero(X.std(axis=0) > 1e-8)[:6], "1e-17"),
    ],
)
def test_check_selector_reports_the_violated_rule(select, rule):
    check_selector(FirstColumns)
    with pytest.raises(PluginError, match=rule):
        check_selector(make_subclass(FirstColumns, select=select))


def test_check_selector_validates_joint_and_weights():
    def select_for_single_label(self, X, y, groups):
        return np.argsort(-abs(np.dot(y, X)))[:6]

    with pytest.raises(PluginError, match="because joint is True"):
        check_selector(make_subclass(FirstColumns, joint=True, select=select_for_single_label))
    with pytest.raises(PluginError, match="finite weight"):
        check_selector(make_subclass(FirstColumns, feature_weight_=np.ones(3)))


def predict_with_offset(self, X):
    return OLS.predict(self, X) + 0.01


def fit_private_attribute(self, X, y):
    self._regressor = OLS().fit(X, y)
    return self


def fit_unserializable_attribute(self, X, y):
    self.ridge_ = Ridge().fit(X, y)
    return self


@pytest.mark.parametrize(
    ("methods", "rule"),
    [
        ({"predict": lambda self, X: OLS.predict(self, X)[:, None]}, "shaped like y"),
        ({"predict": lambda self, X: OLS.predict(self, X - X.mean(axis=0))}, "independently"),
        ({"predict": predict_with_offset, "formula": OLS.formula}, "formula"),
        ({"predict": predict_with_offset, "linear": True}, "because linear is True"),
        ({"slopes_along": lambda self, d: lambda X: (self.predict(X), X[:, :1])}, "derivatives"),
        ({"predict_errors": lambda self, X: -np.ones(len(X))}, "non-negative"),
        ({"predict_flags": lambda self, X: np.full(len(X), 2**29)}, "Flag bits"),
        ({"default_selector": "unknown_selector"}, "installed selector"),
        (
            {"fit": fit_private_attribute, "predict": lambda self, X: self._regressor.predict(X)},
            "a model file",
        ),
        (
            {
                "fit": fit_unserializable_attribute,
                "predict": lambda self, X: self.ridge_.predict(X),
            },
            "serializable values.* in ridge_",
        ),
        ({"tally": lambda self, X, y, w=None: OLS.tally(self, X[:100], y[:100])}, "additive"),
        ({"held_out_": np.zeros(3)}, "held_out_"),
    ],
)
def test_check_regressor_reports_the_violated_rule(methods, rule):
    with pytest.raises(PluginError, match=rule):
        check_regressor(make_subclass(OLS, **methods))


class PairsReader(Reader):
    scale = 1

    def identify(self, source):
        return source.data[:5] == b"PAIRS"

    def read(self, source):
        if len(source.data) % 16 != 5:
            raise ReadError("The file is truncated.")
        return self.parse(source)

    def parse(self, source):
        wavelength, flux = np.frombuffer(source.data, "<f8", offset=5).reshape(-1, 2).T
        return Batch.create(wavelength * self.scale, flux)


SINGLE_SPECTRUM = Batch.create([5000, 5001], [1.0, 2.0])


@pytest.mark.parametrize(
    ("methods", "rule"),
    [
        ({"identify": lambda self, source: False}, "identify star.pairs"),
        ({"identify": lambda self, source: source.data[:5].decode() == "PAIRS"}, "no spectrum"),
        (
            {"identify": lambda self, source: True, "read": lambda self, s: SINGLE_SPECTRUM},
            "no spectrum",
        ),
        ({"read": lambda self, source: SINGLE_SPECTRUM.flux}, "as a Batch"),
        ({"read": lambda self, source: SINGLE_SPECTRUM.replace(info={"id": "star"})}, "info"),
        ({"read": PairsReader.parse}, "truncated file"),
        ({"scale": 0.1}, "in Å"),
        ({"__init__": lambda self, path: None}, "without arguments"),
    ],
)
def test_check_reader_reports_the_violated_rule(methods, rule, tmp_path):
    path = tmp_path / "star.pairs"
    path.write_bytes(b"PAIRS" + np.array([5000, 1, 5001, 2, 5002, 1], "<f8").tobytes())
    check_reader(PairsReader, path)
    with pytest.raises(PluginError, match=rule):
        check_reader(make_subclass(PairsReader, **methods), [path])
