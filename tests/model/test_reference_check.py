"""The check against `general`, on noisy spectra that it synthesizes for known labels."""

import pickle
import re
import warnings

import astropy.units as u
import numpy as np
import pytest
from astropy.nddata import StdDevUncertainty
from specutils import Spectrum
from stacks import LABELS, NARROW, get_label_values, rebuild_stack

from stellarlsu import Flag, Model
from stellarlsu.io.options import ReadOptions
from stellarlsu.model import Predictor, reference
from stellarlsu.model.reference import BundledReference
from stellarlsu.simulate import simulate_spectra

REASON_PATTERN = re.compile(
    r"The model 'general' gives teff = (\d+) K, logg = (\S+) dex, feh = (\S+) dex, "
    r"which differs by (\S+) sigma in \w+ \(limit 3\)\."
)
# The lowest and highest Teff, log g and [Fe/H].
DWARFS = (5000, 4.1, -0.6), (6400, 4.6, 0.3)
GIANTS = (4600, 2.0, -0.4), (5000, 2.8, 0.1)
B_STARS = (14_000, 3.6, -0.2), (18_000, 4.0, 0.1)
NOISE = 1 / 80
SCALE_OFFSET = np.array([500, 0.4, 0.5])


@pytest.fixture(scope="module")
def general():
    return Model.read("general")


@pytest.fixture(scope="module")
def lamost():
    return Model.read("lamost")


def build_spectra(flux, axis):
    noise = StdDevUncertainty(np.full(flux.shape, NOISE))
    meta = {"medium": "vacuum"}
    return Spectrum(flux << u.one, axis, spectral_axis_index=1, uncertainty=noise, meta=meta)


def draw_stars(model, bounds, count, seed=0, wavelength_range=(3900, 7400)):
    """Return a model's spectra with noise, and their labels, which are uniform within bounds."""
    rng = np.random.default_rng(seed)
    labels = rng.uniform(*bounds, (count, 3))
    with warnings.catch_warnings(action="ignore"):
        clean = model.synthesize(**dict(zip(LABELS, labels.T, strict=True)))
    pixels = slice(*np.searchsorted(clean.spectral_axis.value, wavelength_range))
    flux = rng.normal(clean.flux.value[:, pixels], NOISE)
    return build_spectra(flux, clean.spectral_axis[pixels]), labels


def find_contradicted(table):
    return np.array([bool(REASON_PATTERN.search(reason)) for reason in table["reason"]])


@pytest.fixture(scope="module")
def b_stars(general):
    return draw_stars(general, B_STARS, 12, wavelength_range=(5800, 7400))


@pytest.fixture(scope="module")
def offset_dwarf_model(general):
    spectra, labels = draw_stars(general, DWARFS, 80)
    labels = np.random.default_rng(1).normal(labels + SCALE_OFFSET, (30, 0.04, 0.03))
    return Model(NARROW).fit(spectra, dict(zip(LABELS, labels.T, strict=True)), synthetic=False)


def test_reason_gives_reference_labels(general, lamost, b_stars):
    table = lamost.predict(b_stars[0])
    is_contradicted = find_contradicted(table)
    assert is_contradicted.sum() >= 11
    assert (table["flags"][is_contradicted] & Flag.OUTSIDE_LABELS).all()
    reasons = table["reason"][is_contradicted]
    quoted = np.array([REASON_PATTERN.search(reason).groups() for reason in reasons], float)
    expected = get_label_values(general.predict(b_stars[0]))[is_contradicted]
    assert (abs(quoted[:, :3] - expected) <= (0.6, 0.006, 0.006)).all()
    assert (quoted[:, 3] >= 3).all()
    assert table.meta["reference_model"] == general.name


def test_check_changes_no_label_or_error(lamost, b_stars, monkeypatch):
    checked = lamost.predict(b_stars[0])
    monkeypatch.setattr(BundledReference, "select_for_model", lambda *_: None)
    unchecked = lamost.predict(b_stars[0])
    assert not find_contradicted(unchecked).any()
    for suffix in "", "_err":
        assert np.array_equal(
            get_label_values(checked, suffix), get_label_values(unchecked, suffix)
        )


def test_other_label_scale_is_not_flagged_but_giants_are(general, offset_dwarf_model):
    dwarfs, labels = draw_stars(general, DWARFS, 40, seed=2)
    table = offset_dwarf_model.predict(dwarfs)
    offset = np.median(get_label_values(table) - labels, axis=0)
    np.testing.assert_allclose(offset, SCALE_OFFSET, rtol=0.25)
    assert not find_contradicted(table).any()
    assert find_contradicted(offset_dwarf_model.predict(draw_stars(general, GIANTS, 20)[0])).all()


def test_calibrated_scale_is_not_flagged(lamost, general):
    spectra, labels = draw_stars(general, DWARFS, 30)
    model = lamost.calibrate(spectra, dict(zip(LABELS, (labels + SCALE_OFFSET).T, strict=True)))
    dwarfs, labels = draw_stars(general, DWARFS, 30, seed=2)
    table = model.predict(dwarfs)
    assert np.median(table["teff"].value - labels[:, 0]) == pytest.approx(500, abs=100)
    assert not find_contradicted(table).any()


def test_result_is_independent_of_batch_and_segments(general, offset_dwarf_model):
    dwarfs, giants = (draw_stars(general, bounds, 3)[0] for bounds in (DWARFS, GIANTS))
    flux = np.stack([dwarfs.flux.value, giants.flux.value], axis=1).reshape(6, -1)
    mixed = build_spectra(flux, dwarfs.spectral_axis)
    table = offset_dwarf_model.predict(mixed)
    assert find_contradicted(table).tolist() == [False, True] * 3
    assert offset_dwarf_model.predict(mixed[3])["reason"][0] == table["reason"][3]
    visits = build_spectra(flux[[0, 0, 1, 1, 1, 2]], dwarfs.spectral_axis)
    combined = offset_dwarf_model.predict(visits, combine=[0, 0, 1, 1, 1, 2])
    assert find_contradicted(combined).tolist() == [False, True, False]


def test_check_applies_to_best_fit_and_to_unpickled_predictor(general, offset_dwarf_model):
    giant = draw_stars(general, GIANTS, 1)[0]
    assert REASON_PATTERN.search(offset_dwarf_model.best_fit(giant[0]).meta["reason"])
    predictor = Predictor(offset_dwarf_model, ReadOptions.from_keywords())
    assert general.name in predictor.fingerprint
    (chunk,) = predictor.loader.iter_chunks(giant)
    (rows,) = pickle.loads(pickle.dumps(predictor))(chunk)
    assert REASON_PATTERN.search(rows.reason[0])


def test_general_and_its_calibrations_are_not_checked(general, monkeypatch):
    spectra, labels = draw_stars(general, DWARFS, 20)
    calibrated = general.calibrate(spectra, {"teff": labels[:, 0] + 500})
    monkeypatch.setattr(
        "stellarlsu.pipeline.reference_check.estimate_labels",
        lambda *_: pytest.fail("The reference was fitted."),
    )
    assert "reference_model" not in general.predict(spectra).meta
    assert np.isfinite(get_label_values(calibrated.predict(spectra))).all()


def test_model_of_other_labels_has_no_reference(training_stars):
    spectra, labels = rebuild_stack(training_stars[0], slice(60)), training_stars[1][:60]
    model = Model(NARROW).fit(spectra, {"heat": labels["teff"].value}, names=["heat"])
    assert "reference_model" not in model.predict(spectra[0]).meta


def test_simulated_stars_are_not_contradicted(default_model):
    spectra = simulate_spectra(40, seed=6)[0][:, 300:1800]
    assert not find_contradicted(default_model.predict(spectra)).any()


def test_ordinary_file_does_not_load_reference(lamost, data, monkeypatch):
    loads, load_pipeline = [], reference._read_pipeline
    monkeypatch.setattr(reference, "_read_pipeline", lambda: loads.append(1) or load_pipeline())
    for path in sorted((data / "lamost_files").iterdir())[:40]:
        lamost.predict(path)
    assert len(loads) <= 10
