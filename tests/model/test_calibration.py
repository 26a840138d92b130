"""Model.calibrate, on simulated stars whose instrument and label scale are known exactly."""

import copy

import astropy.units as u
import numpy as np
import pytest
from astropy.table import QTable
from click.testing import CliRunner
from scipy.ndimage import gaussian_filter1d
from specutils import Spectrum
from stacks import LABELS, compute_fraction, get_label_values, rebuild_stack

from stellarlsu import Flag, Model
from stellarlsu.cli import main
from stellarlsu.core.batch import Batch
from stellarlsu.errors import InputError, LabelError
from stellarlsu.simulate import simulate_spectra


def convert_to_user_scale(labels):
    teff, logg, feh = get_label_values(labels).T
    return QTable({"teff": teff + 150, "logg": logg + 0.1 * (logg - 3), "feh": feh - 0.2})


def simulate_instrument(n_stars, seed):
    """Return stars observed at lower resolution, with a bump at 5000 Å and a dip."""
    spectra, labels = simulate_spectra(n_stars, seed=seed)
    smooth = gaussian_filter1d(spectra.flux.value, 1.0, axis=1)
    # The fit allows for one narrow feature in the response, so there are two.
    offsets = spectra.spectral_axis.value[:, None] - [5000, 5400]
    bump = np.exp(-0.5 * (offsets / 10) ** 2) @ [0.15, -0.16]
    return rebuild_stack(spectra, flux=smooth * (1 + bump)), convert_to_user_scale(labels)


@pytest.fixture(scope="module")
def calibration_stars():
    return simulate_instrument(50, seed=2)


@pytest.fixture(scope="module")
def evaluation_stars():
    return simulate_instrument(200, seed=3)


@pytest.fixture(scope="module")
def calibrated_model(default_model, calibration_stars):
    return default_model.calibrate(*calibration_stars)


def test_calibration_fits_offsets_trends_and_errors(
    default_model, calibrated_model, evaluation_stars
):
    spectra, labels = evaluation_stars
    before = abs(get_label_values(default_model.predict(spectra)) - get_label_values(labels))
    table = calibrated_model.predict(spectra)
    after = abs(get_label_values(table) - get_label_values(labels))
    assert (after.mean(axis=0) < 0.5 * before.mean(axis=0)).all()
    covered = (after < get_label_values(table, "_err")).mean(axis=0)
    assert ((covered > 0.5) & (covered < 0.88)).all()
    reported = calibrated_model.summary["calibration"]["labels"]
    for key, errors in {"mae_before": before, "mae_after": after}.items():
        assert [reported[name][key] for name in LABELS] == pytest.approx(errors.mean(0), rel=0.45)
    assert "left-out MAE" in repr(calibrated_model)


def test_limits_pass_ordinary_stars_and_flag_peculiar_ones(
    default_model, calibrated_model, evaluation_stars
):
    def compute_flagged_fraction(model, spectra):
        return compute_fraction(model.predict(spectra), Flag.UNLIKE_TRAINING)

    spectra = evaluation_stars[0]
    assert compute_flagged_fraction(default_model, spectra) > 0.5
    assert compute_flagged_fraction(calibrated_model, spectra) < 0.1
    band = 0.4 * np.exp(-0.5 * ((spectra.spectral_axis.value - 5600) / 10) ** 2)
    assert (
        compute_flagged_fraction(
            calibrated_model, rebuild_stack(spectra, flux=spectra.flux.value * (1 - band))
        )
        > 0.9
    )


def test_instrument_model_finds_systematic_residual(calibrated_model):
    model = calibrated_model._pipeline.preprocessor.spectrum_model
    assert model.grid[model.instrument_correction.residual.argmax()] == pytest.approx(5000, abs=10)


def test_calibrate_returns_new_model_that_round_trips(default_model, calibration_stars, tmp_path):
    spectra, labels = calibration_stars
    summary, first = copy.deepcopy(default_model.summary), default_model.predict(spectra)
    model = default_model.calibrate(spectra, labels)
    assert default_model.summary == summary
    np.testing.assert_array_equal(
        get_label_values(default_model.predict(spectra)), get_label_values(first)
    )
    model.write(tmp_path / "calibrated.asdf")
    loaded = Model.read(tmp_path / "calibrated.asdf")
    assert loaded.name == model.name != default_model.name
    assert loaded.summary == model.summary
    tables = loaded.predict(spectra), model.predict(spectra)
    for suffix in ("", "_err"):
        np.testing.assert_array_equal(*(get_label_values(table, suffix) for table in tables))


def test_instrument_model_excludes_single_star_features(default_model, calibration_stars):
    spectra, labels = calibration_stars
    flux, spike = spectra.flux.value.copy(), abs(spectra.spectral_axis.value - 5600) < 3
    flux[0, spike] *= 3
    model = default_model.calibrate(
        rebuild_stack(spectra, flux=flux), labels
    )._pipeline.preprocessor.spectrum_model
    assert (
        abs(
            model.instrument_correction.residual[: len(model.grid)][abs(model.grid - 5600) < 3]
        ).max()
        < 0.01
    )


def test_second_calibration_preserves_other_labels(
    calibrated_model, calibration_stars, evaluation_stars
):
    model = calibrated_model.calibrate(
        calibration_stars[0], {"feh": calibration_stars[1]["feh"] + 0.15}
    )
    first, second = (
        get_label_values(each_model.predict(evaluation_stars[0]))
        for each_model in (calibrated_model, model)
    )
    assert (np.median(abs(second - first - [0, 0, 0.15]), axis=0) < [10, 0.02, 0.02]).all()
    assert list(model.summary["calibration"]["labels"]) == ["feh"]


def test_correction_vanishes_far_from_calibration_stars(default_model, test_stars):
    spectra, labels = test_stars
    hot = np.flatnonzero(labels["teff"] > 7000 * u.K)[:50]
    model = default_model.calibrate(rebuild_stack(spectra, hot), convert_to_user_scale(labels[hot]))
    cool = rebuild_stack(spectra, np.flatnonzero(labels["teff"] < 5000 * u.K))
    before, after = default_model.predict(cool), model.predict(cool)
    shift = abs(get_label_values(after) - get_label_values(before)) / get_label_values(
        before, "_err"
    )
    assert (np.median(shift, axis=0) < 0.3).all()
    # The scale's offset is unknown there, and the error says so.
    assert np.median(get_label_values(after, "_err")[:, 2]) == pytest.approx(0.2, rel=0.2)


def test_ten_unbiased_stars_do_not_increase_error(default_model, test_stars):
    spectra, labels = test_stars
    test_spectra, truth = rebuild_stack(spectra, slice(200, None)), get_label_values(labels)[200:]
    before, ratios = (
        abs(get_label_values(default_model.predict(test_spectra)) - truth).mean(axis=0),
        [],
    )
    for start in range(0, 50, 10):
        rows = slice(start, start + 10)
        noisy = (
            get_label_values(labels)[rows]
            + np.random.default_rng(start).normal(size=(10, 3)) * before
        )
        model = default_model.calibrate(rebuild_stack(spectra, rows), QTable(noisy, names=LABELS))
        label_summaries = model.summary["calibration"]["labels"].values()
        assert all(label["mae_after"] <= label["mae_before"] for label in label_summaries)
        ratios.append(
            abs(get_label_values(model.predict(test_spectra)) - truth).mean(axis=0) / before
        )
    assert np.mean(ratios) < 1.05


def test_calibration_is_robust_to_wrong_and_missing_labels(
    default_model, calibrated_model, calibration_stars, evaluation_stars
):
    labels = calibration_stars[1].copy()
    labels["teff"][:4] = labels["teff"][:4] + np.array([900, 1200, 1000, 800])
    labels["feh"][::4], labels["logg"][5:] = np.nan, np.nan
    with pytest.warns(UserWarning, match="Too few stars have logg"):
        model = default_model.calibrate(calibration_stars[0], labels)
    clean, corrupted = (
        abs(
            get_label_values(each_model.predict(evaluation_stars[0]))
            - get_label_values(evaluation_stars[1])
        ).mean(axis=0)
        for each_model in (calibrated_model, model)
    )
    assert (corrupted < 1.5 * clean)[[0, 2]].all()


def test_repeats_count_as_one_star(default_model, calibration_stars):
    rows = np.tile(np.arange(12), 4)
    labels = calibration_stars[1].copy()
    labels["feh"] += np.random.default_rng(0).normal(0.2, 0.2, len(labels))
    summary = default_model.calibrate(
        rebuild_stack(calibration_stars[0], rows), labels[rows]
    ).summary["calibration"]
    assert (summary["stars"], summary["spectra"]) == (12, 48)
    # A star's other spectra would leak the error of its label.
    assert summary["labels"]["feh"]["mae_after"] > 0.7 * summary["labels"]["feh"]["mae_before"]
    with pytest.raises(InputError, match=r"Only 6 stars .*repeats"):
        default_model.calibrate(rebuild_stack(calibration_stars[0], rows % 6), labels[rows % 6])


def test_explanation_sums_to_calibrated_estimate(calibrated_model, evaluation_stars):
    table = calibrated_model.explain(evaluation_stars[0], "feh", star=0)
    total = table.meta["baseline"] + table["contribution"].sum()
    assert total.value == pytest.approx(
        get_label_values(calibrated_model.predict(evaluation_stars[0]))[0, 2], abs=1e-4
    )


def test_invert_corrections_recovers_training_scale(calibrated_model):
    teff, logg, feh = calibrated_model._pipeline.invert_corrections(
        np.array([[np.log10(6150), 4.1, -0.7]])
    )[0]
    assert (abs(np.array([10**teff - 6000, logg - 4, feh + 0.5])) < [40, 0.08, 0.05]).all()


def test_invalid_input_raises_with_cause(default_model, calibration_stars):
    spectra, labels = calibration_stars
    with pytest.raises(InputError, match=r"Only 9 stars .* at least 10"):
        default_model.calibrate(rebuild_stack(spectra, slice(9)), labels[:9])
    with pytest.raises(InputError, match=r"teff .* outside the model's range"):
        default_model.calibrate(spectra, {"teff": 2 * labels["teff"]})
    infrared = Spectrum(spectra.flux, spectra.spectral_axis.quantity * 4, spectral_axis_index=1)
    with pytest.raises(InputError, match="misses the model's range"):
        default_model.calibrate(infrared, labels)
    with pytest.raises(LabelError, match="no label 'age'"):
        default_model.calibrate(spectra, {"age": labels["feh"]}, names=["age"])
    with pytest.raises(LabelError, match="no column for teff"):
        default_model.calibrate(spectra, {"age": labels["feh"]})
    with pytest.raises(InputError, match="not trained"):
        Model().calibrate(spectra, labels)


def test_stars_outside_range_are_rejected_with_warning(default_model, calibration_stars):
    labels = calibration_stars[1].copy()
    labels["teff"][:2] = 20_000
    with pytest.warns(UserWarning, match="2 have labels outside the model's range"):
        assert (
            default_model.calibrate(calibration_stars[0], labels).summary["calibration"]["stars"]
            == 48
        )


def test_permuted_labels_raise_warning(default_model, calibration_stars):
    with pytest.warns(UserWarning, match="teff does not correlate with the model's estimates"):
        default_model.calibrate(
            calibration_stars[0], calibration_stars[1][np.roll(np.arange(50), 1)], names=["teff"]
        )


def test_two_segment_star_counts_once(default_model, calibration_stars):
    spectra, rows = calibration_stars[0], np.repeat(np.arange(15), 2)
    wavelength = spectra.spectral_axis.value
    arms = np.array([wavelength > 5300, wavelength <= 5300] * 15)
    batch = Batch.create(
        wavelength, spectra.flux.value[rows], mask=arms, info={"piece": [0, 1] * 15}
    )
    summary = default_model.calibrate(batch, calibration_stars[1][:15]).summary["calibration"]
    assert (summary["stars"], summary["spectra"]) == (15, 15)
    assert summary["labels"]["feh"]["mae_after"] < summary["labels"]["feh"]["mae_before"] / 2


def test_calibrate_command_writes_model(default_model, calibration_stars, tmp_path):
    spectra, labels = calibration_stars[0], calibration_stars[1][:15]
    default_model.write(tmp_path / "base.asdf")
    (directory := tmp_path / "spectra").mkdir()
    labels["file"] = [f"star{i}.txt" for i in range(len(labels))]
    for name, flux in zip(labels["file"], spectra.flux.value, strict=False):
        np.savetxt(directory / name, np.column_stack([spectra.spectral_axis.value, flux]))
    labels.write(tmp_path / "labels.csv")
    arguments = ["calibrate", directory, "--labels", tmp_path / "labels.csv", "--jobs", 1]
    arguments += ["-m", tmp_path / "base.asdf", "-o", tmp_path / "calibrated.asdf", "--overwrite"]
    result = CliRunner().invoke(main, list(map(str, arguments)))
    assert result.exit_code == 0, result.output
    assert "before" in result.output
    assert Model.read(tmp_path / "calibrated.asdf").summary["calibration"]["stars"] == 15
    labels["file"] = [f"other{i}.txt" for i in range(len(labels))]
    labels.write(tmp_path / "labels.csv", overwrite=True)
    result = CliRunner().invoke(main, list(map(str, arguments)))
    assert result.exit_code == 1
    assert "match no spectrum" in result.output


@pytest.mark.parametrize("index", range(3), ids=LABELS)
def test_narrow_range_calibrates_only_offset(default_model, index):
    spectra, labels = simulate_spectra(600, snr=(20, 40), seed=4)
    values, name = get_label_values(labels)[:, index], LABELS[index]
    rows = np.argsort(abs(values - np.median(values)))[:20]
    before = default_model.predict(spectra)
    error = before[f"{name}_err"].value
    offset = 2 * np.median(error[rows])
    # As in a cluster, every member is given the same value.
    table = {name: np.full(len(rows), values[rows].mean() + offset)}
    after = default_model.calibrate(rebuild_stack(spectra, rows), table).predict(spectra)
    shift = (after[name].value - before[name].value) / offset
    assert np.median(shift[rows]) == pytest.approx(1, abs=0.4)
    assert np.mean((shift > -0.5) & (shift < 2)) > 0.95
    assert np.median(after[f"{name}_err"].value / error) > 0.7


def test_bright_stars_do_not_shrink_errors_of_faint_ones(default_model):
    spectra = simulate_spectra(30, snr=150, seed=5)[0]
    # Labels that equal the estimates make the bright stars' errors as small as they can be.
    labels = default_model.predict(spectra)[LABELS]
    model, faint = default_model.calibrate(spectra, labels), simulate_spectra(50, snr=15, seed=6)[0]

    def compute_error_ratio(stars):
        before, after = (get_label_values(m.predict(stars), "_err") for m in (default_model, model))
        return np.median(after / before, axis=0)

    assert (compute_error_ratio(spectra) < 0.7).all()
    assert (compute_error_ratio(faint) > 0.95).all()
