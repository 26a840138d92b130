import astropy.units as u
import numpy as np
import pytest
from astropy.nddata import StdDevUncertainty
from specutils import Spectrum, SpectrumCollection, SpectrumList
from specutils.utils.wcs_utils import vac_to_air
from stacks import KMS, compute_median_shift, get_label_values, rebuild_stack

from stellarlsu import Flag, Model
from stellarlsu.errors import InputError
from stellarlsu.simulate import simulate_spectra

FIRST_ROWS = slice(60)


@pytest.fixture(params=["default_model", "paper_model"])
def model(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def stack(test_stars):
    return rebuild_stack(test_stars[0], FIRST_ROWS)


def test_table_has_units_and_provenance(model, stack):
    table = model.predict(stack)
    assert table["id"].tolist() == list(range(60))
    assert [table[name].unit for name in ("teff", "logg", "feh", "logg_err", "rv")] == [
        u.K, u.dex(u.cm / u.s**2), u.dex, u.dex, KMS
    ]  # fmt: skip
    assert table.meta["model"] == model.name
    assert table.meta["flags"]["LOW_SNR"].startswith("8: ")
    assert u.allclose(table["rv"], stack.meta["radial_velocity"])


def test_labels_are_recovered_with_calibrated_errors(model, test_stars):
    table = model.predict(test_stars[0])
    residual = abs(get_label_values(table) - get_label_values(test_stars[1]))
    assert (residual.mean(axis=0) < 0.3 * get_label_values(test_stars[1]).std(axis=0)).all()
    # The errors come from 200 to 600 left-out stars, so their coverage scatters by about 4%.
    assert (residual < get_label_values(table, "_err")).mean(axis=0) == pytest.approx(
        0.68, abs=0.12
    )
    assert (table["flags"] > 0).mean() < 0.15


def test_errors_scale_with_noise(default_model):
    errors = []
    for snr in (30, 150):
        spectra, labels = simulate_spectra(300, snr=snr, seed=2)
        table = default_model.predict(spectra)
        errors.append(np.median(get_label_values(table, "_err"), axis=0))
        covered = abs(get_label_values(table) - get_label_values(labels)) < get_label_values(
            table, "_err"
        )
        assert covered.mean() == pytest.approx(0.68, abs=0.1)
        assert np.median(table["snr"]) == pytest.approx(snr, rel=0.05)
    assert (errors[0] > 1.5 * errors[1]).all()


def test_noise_is_estimated_without_variances(default_model):
    spectra = simulate_spectra(60, snr=30, seed=2)[0]
    with_errors, stripped = (
        default_model.predict(each) for each in (spectra, rebuild_stack(spectra, uncertainty=None))
    )
    assert np.median(stripped["snr"] / with_errors["snr"]) == pytest.approx(1, abs=0.2)
    assert (
        0.95
        < np.median(get_label_values(stripped, "_err") / get_label_values(with_errors, "_err"))
        < 1.4
    )


def test_all_input_types_give_same_rows(model, stack):
    expected = get_label_values(model.predict(stack))[:4]
    stars = [rebuild_stack(stack, i) for i in range(4)]
    collection = SpectrumCollection(
        stack.flux[:4],
        np.tile(stack.spectral_axis.value, (4, 1)) * u.AA,
        uncertainty=StdDevUncertainty(stack.uncertainty.array[:4]),
        meta=[star.meta for star in stars],
    )
    mixed = [stars[0], rebuild_stack(stack, slice(1, 4))]
    for spectra in (stars, iter(stars), SpectrumList(stars), collection, mixed):
        np.testing.assert_allclose(
            get_label_values(model.predict(spectra)), expected, rtol=1e-5, atol=1e-4
        )


def test_results_are_independent_of_core_count(model, test_stars):
    spectra = test_stars[0]
    stripped, velocity = rebuild_stack(spectra, meta={}), spectra.meta["radial_velocity"]
    serial, parallel = (
        model.predict(stripped, radial_velocity=velocity, medium="vacuum", n_jobs=n) for n in (1, 2)
    )
    assert np.array_equal(get_label_values(serial), get_label_values(parallel))
    last = get_label_values(model.predict(rebuild_stack(spectra, -1)))
    np.testing.assert_allclose(get_label_values(serial)[-1:], last, rtol=1e-5, atol=1e-4)
    with pytest.raises(InputError, match="one for each"):
        model.predict(stripped, radial_velocity=velocity[:-1])


def test_flux_per_frequency_is_converted(model, stack):
    in_jansky = rebuild_stack(stack, scale=stack.spectral_axis.value**2, unit=u.Jy)
    assert compute_median_shift(model.predict(in_jansky), model.predict(stack)).max() < 1e-3


def test_masked_gap_shifts_estimates_less_than_errors(model, stack):
    gap = np.tile(abs(stack.spectral_axis.value - 5175) < 25, (60, 1))
    changed = rebuild_stack(stack, flux=np.where(gap, 1e6, stack.flux.value), mask=gap)
    assert compute_median_shift(model.predict(changed), model.predict(stack)).max() < 1


def test_unknown_velocities_are_measured(model):
    spectra = simulate_spectra(60, seed=3)[0]
    expected = model.predict(spectra)
    for offset in (0, 600):
        axis = spectra.spectral_axis.value * (1 + offset / 299792.458) * u.AA
        table = model.predict(rebuild_stack(spectra, axis=axis, meta={}))
        assert np.median(abs(table["rv"] - expected["rv"] - offset * KMS)) < 4 * KMS
        assert compute_median_shift(table, expected).max() < 0.6


@pytest.mark.parametrize("supplied", ["medium", "velocity", "nothing"])
def test_air_wavelengths_give_same_labels(model, stack, supplied):
    meta = {} if supplied == "nothing" else {"radial_velocity": stack.meta["radial_velocity"]}
    air = rebuild_stack(stack, axis=vac_to_air(stack.spectral_axis.value * u.AA), meta=meta)
    table = model.predict(air, medium="air" if supplied == "medium" else None)
    assert compute_median_shift(table, model.predict(stack)).max() < (
        0.05 if supplied == "medium" else 0.5
    )
    assert not (table["flags"] & Flag.VELOCITY_MISMATCH).any()


def test_out_of_range_spectrum_raises_alone_and_is_flagged_among_others(model, stack):
    infrared = Spectrum(np.ones(500) * u.one, np.linspace(15000, 17000, 500) * u.AA)
    with pytest.raises(InputError, match=r"misses the model's range.*15000 to 17000"):
        model.predict(infrared)
    table = model.predict([infrared, rebuild_stack(stack, 0)])
    assert np.isnan(get_label_values(table)).all(axis=1).tolist() == [True, False]
    assert table["flags"][0] & Flag.NO_ESTIMATE


def test_predict_does_not_modify_input(model, stack):
    stack.flux.value[:, 100:110] = np.nan
    before = stack.flux.value.copy(), stack.uncertainty.array.copy()
    model.predict(rebuild_stack(stack, meta={}))
    model.predict(stack)
    np.testing.assert_array_equal(before, (stack.flux.value, stack.uncertainty.array))


@pytest.mark.parametrize("spectra", [[], np.ones((2, 100)), None])
def test_non_spectrum_input_is_rejected(paper_model, spectra):
    with pytest.raises(InputError, match=r"[Ss]pectr"):
        paper_model.predict(spectra)


def test_untrained_model_raises_error(stack):
    with pytest.raises(InputError, match="not trained"):
        Model().predict(stack)
