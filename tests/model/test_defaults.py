"""The model file determines the answers: no default in the code may change a saved model's.

Every numeric module constant, class attribute, record default and argument default is found by
introspection and perturbed. Compiled kernels cannot be perturbed, so they may read no constant.
"""

import importlib
import inspect
import pkgutil
from collections.abc import Mapping
from enum import Enum
from itertools import chain
from pathlib import Path

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter1d

import stellarlsu
from stellarlsu import Model
from stellarlsu.pipeline.flag_settings import FlagSettings
from stellarlsu.plugins import Batch
from stellarlsu.training import limits

VERSIONS_DIRECTORY = Path(__file__).parent / "versions"
PACKAGES = [module.name for module in pkgutil.iter_modules(stellarlsu.__path__) if module.ispkg]
# These only call a model, except the selectors, which a saved model never loads.
PACKAGES = sorted(set(PACKAGES) - {"analysis", "cli", "plots", "selectors", "survey"})
# Physical and mathematical constants, and version numbers. None of them is a choice.
EXEMPT_NAMES = {
    "C_KMS",
    "FWHM_PER_SIGMA",
    "LINES",
    "AIR_VELOCITY_KMS",
    "FORMAT_VERSION",
    "state_version",
}
# The extents of named lines only label the rows of an explanation.
EXEMPT_NAMES |= {"WINDOWS", "MEAN_ROOT_DEVIATE"}
# Vector widths and indices into arrays. They fix the shapes of the model, and cannot be tuned.
EXEMPT_NAMES |= {"LANES", "BIN_PIXELS", "SPLINE_ORDER", "NUISANCE_COUNT", "SHIFT", "LSF", "VEILING"}
EXEMPT_NAMES |= {"VALUE", "SHIFT_DERIVATIVE", "VARIANCE_DERIVATIVE", "_ROWS_PER_PASS", "_PADDING"}


def perturb(value):
    """Return a value with every number changed, or the same object if it holds none."""
    if isinstance(value, bool | Enum):
        return value
    if isinstance(value, int | np.integer):
        return 2 * int(value) + 1
    if isinstance(value, float | np.floating):
        return 1.37 * float(value) + 0.01
    if isinstance(value, np.ndarray) and value.dtype.kind in "if" and value.size:
        return 2 * value + 1
    if isinstance(value, Mapping | tuple | list):
        items = list(value.values() if isinstance(value, Mapping) else value)
        changed = list(map(perturb, items))
        if all(new is old for new, old in zip(changed, items, strict=True)):
            return value
        if isinstance(value, Mapping):
            return dict(zip(value, changed, strict=True))
        return type(value)(*changed) if hasattr(value, "_fields") else type(value)(changed)
    return value


def import_modules(package):
    root = importlib.import_module(f"stellarlsu.{package}")
    names = (module.name for module in pkgutil.walk_packages(root.__path__, f"{root.__name__}."))
    # Partial least squares only selects and trains; its regressor predicts with saved coefficients.
    return [
        root,
        *(importlib.import_module(name) for name in names if ".numerics.pls." not in name),
    ]


def find_defaults(owner, module_name, label):
    """Yield the label, owner and attribute name of each numeric default in a module or class."""
    for name, value in list(vars(owner).items()):
        member = getattr(value, "__func__", value)
        if name in EXEMPT_NAMES:
            continue
        if inspect.isfunction(member) and (
            inspect.isclass(owner) or member.__module__ == module_name
        ):
            for attribute in "__defaults__", "__kwdefaults__":
                if perturb(defaults := getattr(member, attribute)) is not defaults:
                    yield f"{label}.{name}", member, attribute
        elif inspect.isclass(value):
            if value.__module__ == module_name and not issubclass(value, Enum):
                yield from find_defaults(value, module_name, f"{label}.{name}")
        elif not name.startswith("__") and perturb(value) is not value:
            yield f"{label}.{name}", owner, name


def list_defaults(package):
    modules = import_modules(package)
    return [each for module in modules for each in find_defaults(module, *[module.__name__] * 2)]


def perturb_defaults(patch, defaults):
    for _, owner, name in defaults:
        patch.setattr(owner, name, perturb(getattr(owner, name)))


@pytest.fixture(scope="module")
def batches():
    """Spectra that reach every branch: clean, noisy, partial, blurred, peculiar and unusable."""
    stars, rng = np.load(VERSIONS_DIRECTORY / "stars.npz"), np.random.default_rng(0)
    wavelength, flux, sigma = stars["wavelength"], stars["flux"][:6], stars["sigma"][:6]
    defaults = {"flux": flux, "sigma": sigma, "velocity": stars["velocity"][:6], "medium": "vacuum"}
    changes = [
        {},
        {"flux": rng.normal(flux, 0.15), "sigma": np.full(flux.shape, 0.15)},
        {"mask": abs(wavelength - 4900) > np.array([[3], [30], [80], [150], [250], [350]])},
        {"flux": gaussian_filter1d(flux, 3), "sigma": None, "velocity": np.nan, "medium": None},
        {"flux": flux * (1 + np.exp(-0.5 * ((wavelength - 4862.7) / 3) ** 2)) + 0.2},
        {"velocity": 300.0, "resolving_power": 5000.0},
    ]
    return [Batch.create(wavelength, **defaults | change) for change in changes]


@pytest.fixture(scope="module")
def model_paths(tmp_path_factory):
    """A file of each released format, and a calibrated one in the current format."""
    current = tmp_path_factory.mktemp("defaults") / "current.asdf"
    Model.read(VERSIONS_DIRECTORY / "2-paper-calibrated.asdf").write(current)
    return [*sorted(VERSIONS_DIRECTORY.glob("*-default.asdf")), current]


def compute_answers(model_paths, batches):
    answers = []
    for model in map(Model.read, model_paths):
        tables = [model.predict(batch, n_jobs=1) for batch in batches]
        tables.append(model.predict(batches[0], priors={"logg": (4.0, 0.1)}, n_jobs=1))
        tables.append(model.explain(batches[0], star=0))
        answers += [np.asarray(column) for table in tables for column in table.itercols()]
        answers.append(model.synthesize(teff=6000, logg=4, feh=-0.5).flux.value)
        answers.append(model.best_fit(batches[3], n_jobs=1).flux.value)
    return [answer.tobytes() for answer in answers]


@pytest.fixture(scope="module")
def expected_answers(model_paths, batches):
    """Computing these also compiles every kernel, before any constant is perturbed."""
    return compute_answers(model_paths, batches)


def test_changing_defaults_changes_no_answer(model_paths, batches, expected_answers):
    def changes_answers(defaults):
        with pytest.MonkeyPatch.context() as patch:
            perturb_defaults(patch, defaults)
            try:
                return compute_answers(model_paths, batches) != expected_answers
            except Exception:
                return True

    defaults_by_package = list(map(list_defaults, PACKAGES))
    if changes_answers(list(chain(*defaults_by_package))):
        defaults = chain(*filter(changes_answers, defaults_by_package))
        labels = [default[0] for default in defaults if changes_answers([default])]
        pytest.fail(f"A saved model's answers depend on: {', '.join(labels)}")


@pytest.mark.parametrize("package", PACKAGES)
def test_kernels_read_no_numeric_constant(package):
    constants = [
        f"{module.__name__}.{name}"
        for module in import_modules(package)
        for kernel in list(vars(module).values())
        if inspect.isfunction(function := getattr(kernel, "py_func", None))
        for name in set(function.__code__.co_names) - EXEMPT_NAMES
        if perturb(value := function.__globals__.get(name)) is not value
    ]
    assert sorted(set(constants)) == []


def test_perturbation_reaches_settings_and_constants(monkeypatch):
    settings, max_anchors = FlagSettings(), limits._MAX_ANCHORS
    perturb_defaults(monkeypatch, list_defaults("pipeline") + list_defaults("training"))
    assert all(value != getattr(settings, name) for name, value in vars(FlagSettings()).items())
    assert max_anchors != limits._MAX_ANCHORS
