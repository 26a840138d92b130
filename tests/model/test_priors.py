import astropy.units as u
import numpy as np
import pytest
from astropy.table import MaskedColumn, QTable, Table
from scipy import stats
from specutils import Spectrum
from stacks import LABELS

from stellarlsu import Flag, predict_survey
from stellarlsu.errors import InputError, LabelError
from stellarlsu.pipeline.priors import condition_on_priors
from stellarlsu.simulate import simulate_spectra


@pytest.fixture(scope="module")
def stars():
    return simulate_spectra(4, seed=5)


@pytest.fixture(scope="module")
def prior_free(default_model, stars):
    return default_model.predict(stars[0])


@pytest.fixture(scope="module")
def files(stars, tmp_path_factory):
    directory = tmp_path_factory.mktemp("priors")
    for name, flux in zip("abcd", stars[0].flux.value, strict=True):
        np.savetxt(directory / f"{name}.txt", np.c_[stars[0].wavelength.value, flux])
    return directory


def test_conditioning_equals_product_of_gaussians():
    rng = np.random.default_rng(0)
    roots = rng.normal(size=(50, 4, 6))
    covariance = roots @ roots.swapaxes(1, 2)
    mean, values = rng.normal(size=(2, 50, 4))
    errors = rng.uniform(0.1, 3, (50, 4))
    values[rng.uniform(size=values.shape) < 0.5] = np.nan
    precision = np.where(np.isnan(values), 0, errors**-2)
    inverse = np.linalg.inv(covariance)
    expected = np.linalg.inv(inverse + precision[:, None] * np.eye(4))
    information = inverse @ mean[..., None] + (precision * np.nan_to_num(values))[..., None]
    posterior = condition_on_priors(mean, covariance, values, errors, 4.0)
    np.testing.assert_allclose(posterior[0], (expected @ information)[..., 0], atol=1e-9)
    np.testing.assert_allclose(posterior[1], expected, atol=1e-9)


def test_student_t_errors_cover_with_and_without_tension():
    shape = np.array([[1, 0.6], [0.6, 1]])
    truth = stats.multivariate_t(shape=shape, df=4, seed=0).rvs(40_000)
    covariance = np.tile(shape * stats.t.ppf(stats.norm.cdf(1), 4) ** 2, (len(truth), 1, 1))
    values = truth * [1, np.nan]
    mean, covariance, factor = condition_on_priors(0 * truth, covariance, values, 0 * values, 4.0)
    covered = abs(mean - truth)[:, 1] < np.sqrt(covariance[:, 1, 1] * factor)
    for group in (abs(truth[:, 0]) < 0.5, abs(truth[:, 0]) > 2.5):
        assert covered[group].mean() == pytest.approx(0.683, abs=0.025)


def test_fixed_label_shifts_others_by_correlation(default_model, stars, prior_free):
    teff = prior_free["teff"] + prior_free["teff_err"]
    table = default_model.predict(stars[0], priors={"Teff": (teff.to(u.K), 0)})
    assert (table["teff"] == teff).all()
    assert not table["teff_err"].value.any()
    assert not table["teff_feh_corr"].any()
    shift = (table["feh"] - prior_free["feh"]) / prior_free["feh_err"]
    np.testing.assert_allclose(shift, prior_free["teff_feh_corr"], rtol=0.02)
    assert (table["feh_err"] <= prior_free["feh_err"] * (1 + 1e-9)).all()
    assert table.meta["options"]["priors"] == "teff for each spectrum"


def test_equal_precision_prior_gives_midpoint(default_model, stars, prior_free):
    error = prior_free["teff_err"]
    priors = {"teff": ((prior_free["teff"] + error).to(u.kK), error)}
    table = default_model.predict(stars[0], priors=priors)
    np.testing.assert_allclose((table["teff"] - prior_free["teff"]) / error, 0.5, rtol=0.02)
    np.testing.assert_allclose(table["teff_err"] / error, 0.5**0.5, rtol=0.02)


def test_broad_prior_changes_nothing(default_model, stars, prior_free):
    table = default_model.predict(stars[0], priors={"logg": (3, 1e4)})
    for name in (*LABELS, "logg_err", "feh_err", "flags"):
        np.testing.assert_allclose(table[name].value, prior_free[name].value, rtol=1e-6)
    assert table.meta["options"]["priors"] == "logg = 3 +/- 10000 dex"


def test_every_label_can_be_fixed(default_model, stars):
    table = default_model.predict(stars[0], priors={name: (stars[1][name], 0) for name in LABELS})
    for name in LABELS:
        assert (table[name] == stars[1][name]).all()


def test_only_conflicting_prior_is_flagged(default_model, stars, prior_free):
    logg = prior_free["logg"].value + [0, 1, 8, np.nan] * prior_free["logg_err"].value
    table = default_model.predict(stars[0], priors={"logg": (logg, 0)})
    assert (table["flags"] & Flag.PRIOR_CONFLICT > 0).tolist() == [False, False, True, False]
    assert "8.0 sigma from the prior" in table["reason"][2]
    assert table["logg"][3] == prior_free["logg"][3]


def test_prior_table_is_joined_by_name(default_model, files, tmp_path):
    prior_free_table = default_model.predict(files)
    (path := tmp_path / "known.csv").write_text(
        "file,parallax,parallax_err,logg,e_logg\nd.txt,1,1,3.25,0\nx.txt,1,1,2,0.1\nb.txt,1,1,3,\n"
    )
    predict_survey(files, default_model, tmp_path / "stars.ecsv", priors=path, n_jobs=1)
    for table in default_model.predict(files, priors=path), QTable.read(tmp_path / "stars.ecsv"):
        assert table["logg"].value == pytest.approx(
            [*prior_free_table["logg"].value[:3], 3.25], abs=1e-4
        )
        assert "logg from known.csv" in str(table.meta)
        assert [bool(names) for names in table["priors"].tolist()] == [False, False, False, True]
    with pytest.raises(LabelError, match="priors matches no spectrum"):
        default_model.predict(files / "a.txt", priors=path)


@pytest.mark.parametrize("names", [{}, {"star": list("wxyz")}])
def test_unnamed_spectra_match_prior_table_by_row(default_model, stars, prior_free, names):
    errors = MaskedColumn([0, 0, 0, 0.0], mask=[False, True, False, False])
    prior_table = Table({"feh": [-0.5, -0.5, np.nan, 0], "feh_err": errors, **names})
    table = default_model.predict(stars[0], priors=prior_table)
    assert table["feh"].value == pytest.approx([-0.5, *prior_free["feh"].value[1:3], 0])


def test_prior_outside_training_range_is_flagged(default_model, stars):
    table = default_model.predict(stars[0], priors={"teff": (12000, 0)})
    assert (table["flags"] & Flag.OUTSIDE_LABELS).all()


def test_prior_column_without_error_raises_warning(default_model, stars, prior_free):
    prior_table = {"teff": [5000] * 4, "logg": prior_free["logg"], "logg_err": [0.1] * 4}
    with pytest.warns(UserWarning, match="no teff_err"):
        table = default_model.predict(stars[0], priors=prior_table)
    assert u.allclose(table["teff"], prior_free["teff"])


def test_combined_star_applies_prior_once(default_model, stars):
    axis, flux = stars[0].spectral_axis, stars[0].flux[0]
    arms = [Spectrum(flux[pixels], axis[pixels]) for pixels in (slice(1200), slice(1200, None))]
    (unconstrained,) = default_model.predict(arms, combine=True)
    logg, error = unconstrained["logg"].value, unconstrained["logg_err"].value
    for values in logg, [np.nan, logg]:
        (row,) = default_model.predict(arms, combine=True, priors={"logg": (values, error)})
        assert row["logg_err"].value == pytest.approx(error / 2**0.5)


@pytest.mark.parametrize(
    ("priors", "message"),
    [
        ({"teff": (5000 * u.m, 50)}, "prior on teff is in m. Give it in K"),
        ({"teff": (5000, 0.01 * u.dex)}, "error of the prior on teff is in dex"),
        ({"teff": (3.76, 0.01)}, "3.76, which no star has. Give it in K"),
        ({"logg": (2.4 * u.K, 0.1)}, "prior on logg is in K"),
        ({"logg": (2.4, -0.1)}, "negative"),
        ({"logg": 2.4}, "a value and an error"),
        ({"logg": [(2.4, 0.1), (3.0, 0.1)]}, "a value and an error"),
        ({"logg": ("high", 0.1)}, "must be a number"),
        ({"logg": ([2, 3], 0.1)}, "Got 2 values"),
        ({"logg": ([2, 3], [1, 1, 1])}, "2 and 3 values"),
        ({"age": (4.5, 1)}, "'age', which the model does not estimate"),
        ((2.4, 0.1), "a dict such as"),
        (QTable({"logg": [2.4] * 4}), "no label with an error"),
        (QTable({"logg": [2.4] * 4 * u.K, "logg_err": [0.1] * 4}), "'logg' of the priors is in K"),
        ({"id": ["vega"], "logg": [4.0], "logg_err": [0.1]}, "1 rows for 4 spectra"),
    ],
)
def test_invalid_priors_are_rejected(default_model, stars, priors, message):
    with pytest.raises((InputError, LabelError), match=message):
        default_model.predict(stars[0], priors=priors)


@pytest.mark.parametrize("by", ["feature", "line"])
def test_explain_accounts_for_every_stage(default_model, stars, prior_free, by):
    priors = {"teff": (prior_free["teff"] + prior_free["teff_err"], 0)}
    expected = default_model.predict(stars[0], priors=priors)[2]
    for label in "teff", "feh":
        table = default_model.explain(stars[0], label, by=by, star=2, priors=priors)
        meta = {key: getattr(item, "value", item) for key, item in table.meta.items()}
        total = table["contribution"].value.sum()
        steps = meta["from_fit"] + meta["from_calibration"] + meta["from_priors"]
        assert meta["mean_spectrum"] + total == pytest.approx(meta["formula"], rel=1e-12)
        assert meta["mean_spectrum"] + steps == pytest.approx(meta["baseline"], rel=1e-9)
        assert meta["estimate"] == pytest.approx(expected[label].value, rel=1e-4, abs=1e-3)
        shift = (expected[label] - prior_free[label][2]).value
        assert meta["from_priors"] == pytest.approx(shift, rel=0.02, abs=1e-3)
