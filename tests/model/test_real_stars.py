"""The bundled models on real stars. The bounds are loose: benchmarks/accuracy.py measures."""

import runpy

import astropy.units as u
import numpy as np
import pytest
from astropy.nddata import InverseVariance
from astropy.table import QTable, Table
from click.testing import CliRunner
from specutils import Spectrum
from stacks import LABELS, assert_binomial, compute_fraction, compute_median_shift, get_label_values

from stellarlsu import Flag, Model
from stellarlsu.cli import main
from stellarlsu.model_file.file import BUNDLED_DIRECTORY

MODEL_NAMES = ("general", "lamost", "miles")
STAR_COUNT = 60
SUN = np.array([5772, 4.44, 0.0])
TOLERANCE = np.array([150, 0.3, 0.25])


def make_stack(stars, scale=1, gap=False, medium="vacuum"):
    return Spectrum(
        stars["flux"] * scale * u.one,
        stars["wavelength"] * u.AA,
        uncertainty=InverseVariance(stars["ivar"] / scale**2) if "ivar" in stars else None,
        mask=(stars["mask"] != 0) | gap if "mask" in stars else None,
        meta={"medium": medium},
    )


def load_sample(path):
    """Return test stars from 4000 to 9750 K, spread evenly through a set."""
    stars = dict(np.load(path))
    usable = (stars["teff"] >= 4000) & (stars["teff"] <= 9750) & stars.get("test", True)
    rows = np.flatnonzero(usable & np.isfinite(stars["logg"] + stars["feh"]))
    rows = rows[np.linspace(0, len(rows) - 1, STAR_COUNT).astype(int)]
    return {key: value if key == "wavelength" else value[rows] for key, value in stars.items()}


def compute_absolute_errors(table, stars):
    return abs(get_label_values(table) - np.column_stack([stars[name] for name in LABELS]))


def assert_accurate(table, stars, max_errors):
    """Bounds are about 1.5 times the MAE of a whole set, since that of 60 stars varies by 20%."""
    np.testing.assert_array_less(compute_absolute_errors(table, stars).mean(axis=0), max_errors)
    coverage = np.mean(
        compute_absolute_errors(table, stars) < get_label_values(table, "_err"), axis=0
    )
    assert coverage.min() > 0.45
    # Errors include the scale error of the labels, so they may cover more than 68%.
    assert_binomial(
        compute_absolute_errors(table, stars) < get_label_values(table, "_err"), 0.6, 0.85
    )
    assert np.mean(table["flags"] == 0) > 0.7


@pytest.fixture(scope="module")
def models():
    return {name: Model.read(name) for name in MODEL_NAMES}


@pytest.fixture(scope="module")
def lamost_stars(data):
    return load_sample(data / "lamost_test.npz")


@pytest.fixture(scope="module")
def table(models, lamost_stars):
    return models["lamost"].predict(make_stack(lamost_stars))


@pytest.fixture(scope="module")
def predict_telescope_file(models, data):
    def predict(name, model="general"):
        table = models[model].predict(data / "telescopes" / name)
        assert len(table) == 1
        return table

    return predict


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_bundled_models_are_small_and_have_stability(name, models):
    assert (BUNDLED_DIRECTORY / f"{name}.asdf").stat().st_size < 10e6
    assert models[name].features("feh")["stability"][:10].min() > 0.5


def test_lamost_model_is_accurate_on_lamost(table, lamost_stars):
    assert_accurate(table, lamost_stars, [135, 0.115, 0.09])
    assert np.median(abs(table["rv"].value - lamost_stars["rv"])) < 8


def test_general_model_is_accurate_on_lamost(models, lamost_stars):
    table = models["general"].predict(make_stack(lamost_stars))
    # The survey's pipeline labels B stars, which have no Ca II K, as metal-poor F stars.
    hot = (table["teff"].value > 11_000) & (lamost_stars["feh"] < -1)
    assert hot.sum() <= 1
    others = {name: lamost_stars[name][~hot] for name in LABELS}
    assert_accurate(table[~hot], others, [165, 0.16, 0.12])


def test_general_model_is_accurate_on_indous(models, data):
    stars = dict(np.load(data / "indous.npz"))
    # The model corrects the library's scale for giants and for cooler dwarfs.
    rows = stars["test"] & (stars["teff"] > 5600) & (stars["teff"] <= 9750) & (stars["logg"] > 3.2)
    stars = {key: value if key == "wavelength" else value[rows] for key, value in stars.items()}
    table = models["general"].predict(make_stack(stars, medium="air"))
    assert_accurate(table, stars, [70, 0.09, 0.05])


@pytest.mark.parametrize(
    "setup", ["as published", "4800-5400 A", "R = 500", "raw counts", "cosmic rays", "S/N 10"]
)
def test_miles_model_is_accurate_in_other_setups(setup, models, data):
    shared = runpy.run_path(str(data.parent / "setups.py"))
    stars = shared["observe"](load_sample(data / "miles.npz"), **shared["SETUPS"][setup])
    assert_accurate(
        models["miles"].predict(make_stack(stars, medium="air")), stars, [190, 0.38, 0.21]
    )


def test_reddening_tilt_and_gaps_shift_less_than_errors(models, table, lamost_stars):
    axis = lamost_stars["wavelength"]
    changes = [
        {"scale": 10 ** (-0.372 * 5500 / axis)},
        {"scale": np.linspace(0.95, 1.05, len(axis))},
    ]
    for change in changes + [{"gap": abs(axis - center) < 25} for center in (3950, 4862, 5175)]:
        assert (
            compute_median_shift(
                models["lamost"].predict(make_stack(lamost_stars, **change)), table
            ).max()
            < 1
        )


def test_files_and_arrays_give_same_estimates(models, table, lamost_stars, data):
    from_files = models["lamost"].predict(data / "lamost_files")
    _, files, arrays = np.intersect1d(
        from_files["id"].astype(int), lamost_stars["id"], return_indices=True
    )
    assert len(files) > 10
    assert compute_median_shift(from_files[files], table[arrays]).max() < 0.1


@pytest.mark.parametrize(
    "name",
    [
        "species_sun01_harps.fits",
        "ceres_sun_spec.txt",
        "hd122563.fits",
        "handy_exstar.fits",
        "phoenix_lte05800.fits",
    ],
)
def test_general_model_is_accurate_on_other_telescopes(name, predict_telescope_file, data):
    files = Table.read(data / "telescopes.csv")
    truth = np.array([files[files["file"] == name][label][0] for label in LABELS])
    max_errors = [0.05 * truth[0], *TOLERANCE[1:]] if truth[0] > 10_000 else TOLERANCE
    np.testing.assert_array_less(
        abs(get_label_values(predict_telescope_file(name))[0] - truth), max_errors
    )


def test_cool_star_model_flags_gamma_pegasi(predict_telescope_file):
    assert (
        compute_fraction(
            predict_telescope_file("handy_exstar.fits", "lamost"), Flag.UNLIKE_TRAINING
        )
        == 1
    )


def test_coarse_solar_analog_is_within_errors_or_flagged(predict_telescope_file):
    table = predict_telescope_file("fos_p330e_001.fits")
    # An analogue is not a twin: it may itself differ from the Sun by this much.
    errors = np.hypot(get_label_values(table, "_err"), [50, 0.05, 0.1])
    (is_consistent,) = abs(get_label_values(table) - SUN) < 3 * errors
    assert is_consistent[:2].all()
    assert is_consistent[2] or table["flags"][0]


def test_gaia_xp_gives_no_precise_velocity_or_gravity(predict_telescope_file):
    star = predict_telescope_file("gaia_dr3_xp_datalink.csv")[0]
    if star["flags"] & Flag.NO_ESTIMATE:
        assert "radial_velocity" in star["reason"]
    else:
        assert star["rv_err"].value >= 30
        assert star["flags"] & Flag.LOW_RESOLUTION or star["logg_err"].value >= 0.2


@pytest.mark.parametrize(
    ("name", "low", "high"),
    [("evega.0039.rs.ec.dispcor.fits", 8500, 11_000), ("harps_e2ds.fits", 2800, 4000)],
    ids=["Vega", "an M dwarf"],
)
def test_echelle_file_gives_one_star_of_correct_type(name, low, high, predict_telescope_file):
    assert low < predict_telescope_file(name)["teff"][0].value < high


@pytest.mark.parametrize("name", ["general", "lamost"])
def test_peculiar_objects_are_flagged_and_ordinary_sdss_stars_are_not(name, models, data):
    def predict(*names):
        return models[name].predict([data / "formats" / f"spec-{name}.fits" for name in names])

    galaxy, white_dwarf, m_dwarf = "1070-52591-0072", "0266-51602-0031", "1123-52882-0065"
    outliers = [galaxy, white_dwarf, m_dwarf] if name == "lamost" else [galaxy, white_dwarf]
    assert compute_fraction(predict(*outliers), Flag.UNLIKE_TRAINING) == 1
    ordinary = predict("2942-54521-0124", "3128-54776-0008", "7454-56751-0770")
    assert ordinary["reason"].tolist() == [""] * 3
    assert np.isfinite(get_label_values(ordinary)).all()


def test_simulated_model_flags_real_spectra(default_model, lamost_stars):
    assert (
        compute_fraction(default_model.predict(make_stack(lamost_stars)), Flag.UNLIKE_TRAINING)
        > 0.9
    )


def test_predict_command_recovers_sun(data, tmp_path):
    command = ["predict", str(data / "telescopes" / "species_sun01_harps.fits")]
    printed = CliRunner().invoke(main, command)
    assert printed.exit_code == 0, printed.output
    CliRunner().invoke(main, [*command, "-o", str(tmp_path / "sun.ecsv")])
    table = QTable.read(tmp_path / "sun.ecsv")
    assert f"{table['teff'][0].value:.0f}"[:3] in printed.output
    np.testing.assert_array_less(abs(get_label_values(table)[0] - SUN), TOLERANCE)
    assert table["flags"][0] == 0


def test_uncalibrated_grid_errors_cover_real_stars(data, lamost_stars):
    grid = dict(np.load(data / "kurucz.npz"))
    rows = np.flatnonzero(~grid["test"])[::3]
    grid = {key: value if key == "wavelength" else value[rows] for key, value in grid.items()}
    labels = Table({name: grid[name] for name in LABELS}, units={"teff": "K"})
    model = Model().fit(make_stack(grid), labels, radial_velocity=0 * u.km / u.s, synthetic=True)
    table = model.predict(make_stack(lamost_stars))
    standardized = compute_absolute_errors(table, lamost_stars) / get_label_values(table, "_err")
    assert np.mean(standardized < 1, axis=0).min() > 0.5
    assert_binomial(standardized < 1, 0.6, 0.85)
    assert np.mean(standardized > 3, axis=0).max() < 0.1
