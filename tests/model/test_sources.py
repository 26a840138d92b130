"""Training on several libraries, synthetic spectra, and the identity of the spectrograph."""

import astropy.units as u
import numpy as np
import pytest
from astropy.nddata import StdDevUncertainty
from astropy.table import vstack
from click.testing import CliRunner
from scipy.ndimage import gaussian_filter1d
from stacks import LABELS, NARROW, get_label_values, rebuild_stack, stack_to_batch

import stellarlsu as lsu
from stellarlsu import Model
from stellarlsu.cli import main
from stellarlsu.errors import InputError, LabelError
from stellarlsu.io.labels import Labels
from stellarlsu.plugins import Batch
from stellarlsu.simulate import simulate_spectra
from stellarlsu.spectrum_model.instrument import compute_throughput_distance
from stellarlsu.spectrum_model.layout import GridLayout
from stellarlsu.spectrum_model.model import Throughput
from stellarlsu.spectrum_model.training.components import build_continuum_basis
from stellarlsu.spectrum_model.training.imputation import impute_gaps
from stellarlsu.training.sources import Sources

LOGG_OFFSET, FEH_OFFSET = 0.4, -0.3


def build_source(name, star_count, seed, select=None, **keywords):
    spectra, labels = simulate_spectra(star_count, seed=seed, **keywords)
    rows = slice(None) if select is None else select(labels["feh"].value)
    labels = labels[rows]
    labels["source"] = name
    return rebuild_stack(spectra, rows), labels


def fit_sources(*sources, sample_size=20_000, **keywords):
    spectra, tables = zip(*sources, strict=True)
    return Model(NARROW, sample_size=sample_size).fit(list(spectra), vstack(tables), **keywords)


def compute_bias(model, spectra, labels):
    return np.median(get_label_values(model.predict(spectra)) - get_label_values(labels), axis=0)


@pytest.fixture(scope="module")
def metal_rich():
    return build_source("rich", 400, 2, lambda feh: feh > -1)


@pytest.fixture(scope="module")
def metal_poor_test_stars():
    return build_source("", 200, 3, lambda feh: feh < -1.5)


@pytest.fixture(scope="module")
def shifted_source():
    """A library of any [Fe/H], with broader lines and on another label scale."""
    spectra, labels = build_source("shifted", 180, 4)
    labels["logg"] = (labels["logg"].value + LOGG_OFFSET) * labels["logg"].unit
    labels["feh"] += FEH_OFFSET * u.dex
    return rebuild_stack(spectra, flux=gaussian_filter1d(spectra.flux.value, 0.7, axis=1)), labels


@pytest.mark.parametrize("sample_size", [20_000, 100])
def test_second_source_extends_range_on_first_scale(
    metal_rich, shifted_source, metal_poor_test_stars, sample_size
):
    model = fit_sources(shifted_source, metal_rich, sample_size=sample_size)
    sources = model.summary["sources"]
    assert {name: source["stars"] for name, source in sources.items()} == {
        "rich": len(metal_rich[1]),
        "shifted": len(shifted_source[1]),
    }
    assert not any(sources["rich"]["offsets"].values())
    assert sources["shifted"]["offsets"]["logg"] == pytest.approx(-LOGG_OFFSET, abs=0.08)
    assert sources["shifted"]["offsets"]["feh"] == pytest.approx(-FEH_OFFSET, abs=0.05)
    assert (abs(compute_bias(model, *metal_poor_test_stars)) < (60, 0.12, 0.07)).all()
    assert "source shifted" in repr(model)


def test_shared_stars_give_exact_offsets(metal_rich):
    spectra, labels = metal_rich[0], metal_rich[1].copy()
    labels["star"] = np.arange(1, len(labels) + 1)
    repeated = labels[:30].copy()
    repeated["source"] = "copy"
    repeated["feh"] += FEH_OFFSET * u.dex
    model = fit_sources((spectra, labels), (rebuild_stack(spectra, slice(30)), repeated))
    expected = {"teff": 0, "logg": 0, "feh": -FEH_OFFSET}
    assert model.summary["sources"]["copy"]["offsets"] == pytest.approx(expected)


def test_grid_supplies_only_trend_beyond_real_stars(metal_rich, metal_poor_test_stars):
    spectra, labels = build_source("grid", 250, 5, snr=1000)
    # Models whose lines are all too strong imitate a metallicity that is 0.2 dex higher.
    labels["feh"] -= 0.2 * u.dex
    model = fit_sources(metal_rich, (spectra, labels), synthetic="GRID")
    assert model.summary["left_out"]["redundant"] > 100
    assert not model.summary["synthetic"]
    assert abs(compute_bias(model, *metal_poor_test_stars)[2]) < 0.1
    rich, poor = (model.predict(stars[0]) for stars in (metal_rich, metal_poor_test_stars))
    assert np.median(poor["feh_err_sys"]) > 2 * np.median(rich["feh_err_sys"])


def test_grid_without_overlap_is_rejected():
    real = build_source("real", 400, 2, lambda feh: feh > 0)
    grid = build_source("grid", 300, 5, lambda feh: feh < -1.7)
    with pytest.raises(InputError, match="Extend the grid"):
        fit_sources(real, grid, synthetic=["grid"])


def test_largest_real_source_comes_first():
    table = {
        "teff": np.arange(5000, 5060),
        "Source": ["b"] * 10 + ["grid"] * 35 + ["A", "a.", "\uff41"] * 5,
    }
    sources = Sources.from_table(Labels.load(table), "Grid")
    assert sources.names == ["A", "b", "grid"]
    assert np.bincount(sources.row_source).tolist() == [15, 10, 35]
    assert sources.is_tied.tolist() == [False, False, True]
    assert lsu.read_labels(table)["source"][0] == "b"
    with pytest.raises(LabelError, match=r"'kurucz'.*A, b, grid"):
        Sources.from_table(Labels.load(table), "kurucz")


def test_source_column_of_object_names_is_not_a_library():
    table = {"teff": np.arange(5000, 5060), "source": [f"HD {n}" for n in range(60)]}
    assert Labels.load(table).sources is None
    with pytest.raises(LabelError, match="60 different values"):
        Labels.load(table, columns={"source": "source"})


@pytest.fixture(scope="module")
def noisy_grid(default_model):
    """Synthesized spectra on a lattice of labels, at S/N 30."""
    axes = np.linspace(5000, 7500, 6), np.linspace(2, 4.5, 5), np.linspace(-1.5, 0, 5)
    labels = dict(zip(LABELS, np.reshape(np.meshgrid(*axes), (3, -1)), strict=True))
    grid = default_model.synthesize(**labels)
    flux = np.random.default_rng(0).normal(grid.flux.value, 1 / 30)
    return Batch.create(grid.spectral_axis.value, flux, velocity=0, medium="vacuum"), labels


def test_undeclared_grid_is_detected_with_warning(noisy_grid):
    with pytest.warns(UserWarning, match="synthetic=True"):
        assert Model(NARROW).fit(*noisy_grid).summary["synthetic"]
    assert not Model(NARROW).fit(*noisy_grid, synthetic=False).summary["synthetic"]


def test_command_line_declares_synthetic_spectra(tmp_path):
    spectra, labels = simulate_spectra(40)
    labels["file"] = [f"{row}.txt" for row in range(40)]
    for name, flux in zip(labels["file"], spectra.flux.value, strict=True):
        np.savetxt(tmp_path / name, np.column_stack([spectra.spectral_axis.value, flux])[:900])
    labels.write(tmp_path / "labels.ecsv")
    arguments = ["train", f"{tmp_path}/*.txt", "--labels", f"{tmp_path}/labels.ecsv", "-o"]
    result = CliRunner().invoke(main, [*arguments, f"{tmp_path}/a.asdf", "--synthetic"])
    assert result.exit_code == 0, result.output
    assert Model.read(tmp_path / "a.asdf").summary["synthetic"]
    result = CliRunner().invoke(main, [*arguments, f"{tmp_path}/b.asdf", "--synthetic-source", "x"])
    assert "synthetic names 'x'" in result.output


def test_imputation_recovers_gap_of_low_rank_spectra():
    rng, layout = np.random.default_rng(0), GridLayout.from_grid(np.geomspace(4e3, 5e3, 960), 32)
    truth = (1 + 0.05 * rng.normal(size=(200, 3)) @ rng.normal(size=(3, 960))).astype(np.float32)
    gap_mask = (np.arange(200)[:, None] < 60) & (np.arange(960) > 500)
    splines = build_continuum_basis(layout, 5000)
    flux = np.where(gap_mask, 1, truth).astype(np.float32)
    imputed = impute_gaps(layout, flux, gap_mask, np.ones(200), np.ones(960, np.float32), splines)
    np.testing.assert_array_equal(imputed[~gap_mask], truth[~gap_mask])
    assert (imputed - truth)[gap_mask].std() < 0.03 * truth.std()


def test_throughput_distance_equals_dense_mahalanobis():
    rng = np.random.default_rng(0)
    mean, basis, scatter = rng.normal(size=20), rng.normal(size=(3, 20)), rng.uniform(0.5, 1, 20)
    log_noise = np.where(rng.random((8, 20)) < 0.2, np.nan, rng.normal(size=(8, 20)))
    log_noise[0, 5:] = np.nan
    distance = compute_throughput_distance(log_noise, Throughput(mean, basis, scatter, 10, 1.0))
    assert np.isnan(distance[0])
    covariance = basis.T @ basis + np.diag(scatter**2)
    for deviation, actual in zip((log_noise - mean)[1:], distance[1:], strict=True):
        valid = np.isfinite(deviation)
        solution = np.linalg.solve(covariance[np.ix_(valid, valid)], deviation[valid])
        assert actual == pytest.approx(deviation[valid] @ solution / valid.sum())


def test_spectrograph_is_recognized_by_throughput_not_pixel_width(default_model, test_stars):
    def measure_mismatch(batch):
        summary = default_model._pipeline.preprocessor.apply(batch).summary
        return np.median(summary.instrument_mismatch)

    spectra = rebuild_stack(test_stars[0], slice(40))
    batch = stack_to_batch(spectra).replace(white=True)
    assert measure_mismatch(batch) == 0
    assert measure_mismatch(batch.resampled(np.arange(3860, 6790, 0.9))) < 0.1
    # The same pixels, from a spectrograph with a dichroic at 5300 Å.
    dichroic = 1 + 1.5 * np.exp(-(((spectra.spectral_axis.value - 5300) / 150) ** 2))
    other = rebuild_stack(spectra, uncertainty=StdDevUncertainty(batch.sigma * dichroic))
    assert measure_mismatch(stack_to_batch(other)) == 1
