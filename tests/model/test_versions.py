"""A file of each released format must open, and give the estimates that it always gave."""

from pathlib import Path

import astropy.units as u
import numpy as np
import pytest
from astropy.nddata import StdDevUncertainty
from astropy.table import QTable
from specutils import Spectrum
from stacks import compute_standardized_residuals, get_label_values, select_pixels

from stellarlsu import Model

VERSIONS_DIRECTORY = Path(__file__).parent / "versions"
MODEL_PATHS = sorted(VERSIONS_DIRECTORY.glob("*.asdf"))
# By format: the median and the largest shift, in errors, and the relative change of the errors.
TOLERANCES = {"1": (0.25, 0.5, 0.1), "2": (0.25, 1.0, 0.1)}


def load_spectra(path):
    if path.stem == "1":
        return VERSIONS_DIRECTORY / "star.txt"
    stars = np.load(VERSIONS_DIRECTORY / "stars.npz")
    return Spectrum(
        stars["flux"] * u.one,
        stars["wavelength"] * u.AA,
        spectral_axis_index=1,
        uncertainty=StdDevUncertainty(stars["sigma"].astype(np.float32)),
        meta={"medium": "vacuum", "radial_velocity": stars["velocity"] * u.km / u.s},
    )


@pytest.mark.parametrize("path", MODEL_PATHS, ids=lambda path: path.stem)
def test_released_format_reproduces_stored_estimates(path):
    model = Model.read(path)
    table, expected = model.predict(load_spectra(path)), QTable.read(path.with_suffix(".ecsv"))
    # Formats 1 and 2 stopped their fit after a fixed number of steps, so their estimates are
    # reproduced only to a fraction of an error. Later formats must repeat themselves.
    max_median_shift, max_shift, max_error_change = TOLERANCES.get(path.stem[0], (0.01, 0.03, 0.01))
    is_clean = expected["flags"] == 0 if path.stem[0] == "2" else slice(None)
    table, expected = table[is_clean], expected[is_clean]
    for label in model.labels:
        error = expected[f"{label}_err"].value
        change = abs(table[label].value - expected[label].value) / error
        assert np.median(change) < max_median_shift or len(change) == 1
        # Format 2's unconverged fit left a single star further than that from the minimum.
        assert np.sum(change >= max_shift) <= (path.stem == "2-paper-calibrated")
        assert abs(np.median(table[f"{label}_err"].value / error) - 1) < max_error_change
        assert len(model.features(label))
    assert table["flags"].tolist() == expected["flags"].tolist()
    assert model.name == expected.meta["model"]
    assert f"trained on {model.summary['stars']} spectra" in repr(model)


@pytest.mark.parametrize("path", MODEL_PATHS, ids=lambda path: path.stem)
def test_released_format_keeps_name_and_answers_when_resaved(path, tmp_path):
    model = Model.read(path)
    model.write(tmp_path / "again.asdf")
    resaved = Model.read(tmp_path / "again.asdf")
    assert (resaved.name, repr(resaved)) == (model.name, repr(model))
    before, after = (each.predict(load_spectra(path)) for each in (model, resaved))
    for key in before.colnames:
        np.testing.assert_array_equal(before[key], after[key])


@pytest.mark.parametrize("recipe", ["paper", "pls", "piecewise", "default"])
def test_format_1_model_supports_partial_spectra_and_synthesis(recipe):
    path = VERSIONS_DIRECTORY / f"1-{recipe}.asdf"
    model, stars, expected = (
        Model.read(path),
        load_spectra(path),
        QTable.read(path.with_suffix(".ecsv")),
    )
    axis = stars.spectral_axis.value
    short = model.predict(select_pixels(stars, (axis > 4780) & (axis < 5230)))
    assert np.median(compute_standardized_residuals(short, expected)) < 1
    assert np.all(
        np.median(get_label_values(short, "_err") / get_label_values(expected, "_err"), axis=0) > 1
    )
    assert np.isfinite(model.best_fit(stars).flux.value[:, 200:-200]).all()
    warm, cool = (model.synthesize(teff=t * u.K, logg=4, feh=-0.5) for t in (7000, 5000))
    beta = abs(warm.spectral_axis.value - 4862.7).argmin()
    assert warm.flux[beta] < cool.flux[beta]
