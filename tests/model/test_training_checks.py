"""Training detects repeats, uninformative labels, and too few stars."""

import numpy as np
import pytest
from click.testing import CliRunner
from sklearn.base import clone
from sklearn.linear_model import Ridge
from stacks import LABELS, disable_imputation, get_label_values, rebuild_stack

from stellarlsu import Model
from stellarlsu.cli import main
from stellarlsu.errors import InputError
from stellarlsu.plugins import Batch, Features, FeatureTransform
from stellarlsu.training.checks import generate_training_warnings
from stellarlsu.training.repeats import count_ungrouped_repeats, group_repeats

COARSE_TRANSFORMS = ["rest_frame", {"name": "rebin", "step": 4e-4}, "normalize"]


def repeat_stars(stars, star_count, repeat_count, added_noise=0.0):
    spectra, labels = stars
    rows = np.repeat(np.arange(star_count), repeat_count)
    copies = rebuild_stack(spectra, rows)
    noise = (
        added_noise * copies.uncertainty.array * np.random.default_rng(0).normal(size=copies.shape)
    )
    return rebuild_stack(copies, flux=copies.flux.value + noise), labels[rows]


def simulate_flux(labels, noise, seed=0):
    """Spectra that depend smoothly, but not linearly, on three labels between 0 and 1."""
    depth = np.exp(2 * labels @ np.random.default_rng(1).normal(0, [[1], [0.2], [0.4]], (3, 600)))
    return np.exp(-0.1 * depth) + np.random.default_rng(seed).normal(0, noise, depth.shape)


def group_unnamed(labels, flux, positions=None):
    return group_repeats(np.arange(len(flux)), labels, flux, positions)


def is_same_partition(groups, truth):
    return np.array_equal(groups[:, None] == groups, truth[:, None] == truth)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("added_noise", [0, 1])
def test_unnamed_repeats_do_not_shrink_errors(training_stars, test_stars, added_noise):
    model = Model(COARSE_TRANSFORMS).fit(
        *repeat_stars(training_stars, 100, 3, added_noise), names=["teff"]
    )
    assert model.summary["repeats"] == 200
    assert "200 spectra" in repr(model)
    table = model.predict(test_stars[0])
    error = abs(table["teff"] - test_stars[1]["teff"])
    unrepeated = Model(COARSE_TRANSFORMS).fit(
        *repeat_stars(training_stars, 100, 1, added_noise), names=["teff"]
    )
    reported, unbiased = (
        each.summary["labels"]["teff"]["held_out_mae"] for each in (model, unrepeated)
    )
    # The mean error of 100 stars is itself uncertain by over a tenth.
    assert 0.7 < reported / error.mean().value < 1.5
    assert added_noise or 0.8 < reported / unbiased < 1.25
    assert 0.55 < np.mean(error < table["teff_err"]) < 0.85


def test_distinct_stars_are_not_grouped(default_model):
    assert default_model.summary["repeats"] == 0


@pytest.mark.parametrize("added_noise", [0, 0.005])
def test_copies_are_grouped_despite_different_labels(rng, added_noise):
    labels, star = rng.uniform(size=(400, 3)), rng.integers(0, 400, 900)
    flux = simulate_flux(labels, 0.01)[star] + rng.normal(0, added_noise, (900, 600))
    flux *= rng.uniform(1, 100, (900, 1))
    groups = group_unnamed(labels[star] + rng.normal(0, 0.02, (900, 3)), flux)
    assert len(set(zip(groups, star, strict=True))) == len(set(groups)), (
        "Different stars were joined"
    )
    assert len(set(groups)) <= (1.02 if added_noise else 1) * len(set(star))


def test_reobservations_are_grouped_by_labels(rng):
    labels, star = rng.uniform(size=(500, 3)).round(3), np.r_[:500, 7, 7, 100:150]
    labels[123, 1] = np.nan
    assert is_same_partition(
        group_unnamed(labels[star], simulate_flux(np.nan_to_num(labels[star]), 0.01)), star
    )


@pytest.mark.parametrize(("star_count", "visit_count"), [(60, 4), (150, 2), (30, 10)])
def test_visits_with_slightly_different_labels_are_grouped(rng, star_count, visit_count):
    labels, star = rng.uniform(size=(star_count, 3)), np.arange(star_count).repeat(visit_count)
    measured = rng.normal(labels[star], 0.004)
    groups = group_unnamed(measured, simulate_flux(labels[star], 0.03))
    # A few stars are by chance too similar to tell apart.
    assert len(set(zip(groups, star, strict=True))) <= 1.05 * star_count
    assert len(set(groups)) >= 0.95 * star_count
    assert count_ungrouped_repeats(measured, groups) <= 0.03 * len(star)


@pytest.mark.parametrize("noise", [0.01, 0.2])
def test_distinct_stars_on_a_sequence_are_not_grouped(rng, noise):
    position = rng.uniform(size=(600, 1))
    labels = np.hstack([position, position**2, rng.normal(0.5, 0.01, (600, 1)).round(2)])
    groups = group_unnamed(labels, simulate_flux(labels, noise))
    assert groups.max() + 1 == 600
    assert count_ungrouped_repeats(labels, groups) == 0


def test_visits_that_spectra_cannot_match_raise_warning(rng, default_model):
    star = np.arange(100).repeat(3)
    measured = rng.normal(rng.uniform(size=(100, 3))[star], 0.004)
    groups = group_unnamed(measured, simulate_flux(rng.uniform(size=(300, 3)), 0.003))
    assert count_ungrouped_repeats(measured, star) == 0
    fraction = count_ungrouped_repeats(measured, groups) / 300
    assert fraction > 0.9
    summary = default_model.summary | {"ungrouped_repeat_fraction": fraction}
    (message,) = generate_training_warnings(summary)
    assert "'star' column" in message


def test_unnamed_visits_do_not_shrink_errors(training_stars, test_stars, rng):
    spectra, labels = repeat_stars(training_stars, 60, 4, added_noise=4)
    measured = rng.normal(get_label_values(labels), (5, 0.01, 0.01))
    labels = dict(zip(LABELS, measured.T, strict=True))
    model = Model(COARSE_TRANSFORMS).fit(spectra, labels)
    assert model.summary["repeats"] == pytest.approx(180, abs=5)
    error = abs(model.predict(test_stars[0])["teff"] - test_stars[1]["teff"]).mean().value
    assert 0.6 < model.summary["labels"]["teff"]["held_out_mae"] / error < 2


def test_reobservations_are_grouped_by_position_but_not_by_pointing(rng):
    labels, star = rng.uniform(size=(300, 3)), np.r_[:300, :20]
    positions = np.where(star < 100, star, np.where(star < 200, 100, -1))
    measured = labels[star] + rng.normal(0, 0.03, (320, 3))
    assert is_same_partition(
        group_unnamed(measured, simulate_flux(labels[star], 0.01), positions), star
    )


@pytest.mark.parametrize("noise", [0, 0.01])
@pytest.mark.parametrize("label_count", [1, 3])
def test_fine_grid_neighbors_are_not_grouped(noise, label_count):
    nodes = np.geomspace(0.3, 1, 12), np.linspace(0, 1, 10), np.linspace(0, 1, 10)
    labels = np.stack(np.meshgrid(*nodes), -1).reshape(-1, 3)
    assert group_unnamed(labels[:, :label_count], simulate_flux(labels, noise)).max() + 1 == len(
        labels
    )


@pytest.mark.parametrize("decimals", [0, 1, 2])
def test_rounded_labels_are_not_grouped(rng, decimals):
    labels = rng.uniform(size=(2000, 3))
    assert group_unnamed(labels.round(decimals), simulate_flux(labels, 0.01)).max() + 1 == 2000


def test_named_groups_are_preserved(rng):
    labels, names = rng.uniform(size=(60, 3)), np.arange(60) // 2
    labels[2] = labels[1]
    groups = group_repeats(names, labels, simulate_flux(labels, 0.01), None)
    assert is_same_partition(groups, np.maximum(names, 1))


def test_spectra_at_one_position_count_as_repeats(training_stars):
    spectra, labels = training_stars
    rows = np.r_[:60, :5]
    stack = rebuild_stack(spectra, rows)
    measured = labels[rows]
    measured["teff"][60:] *= 1.01
    flux = stack.flux.value.copy()
    flux[60:] += np.random.default_rng(0).normal(0, 0.05, flux[60:].shape)
    batch = Batch.create(
        stack.spectral_axis.value,
        flux,
        velocity=stack.meta["radial_velocity"].value,
        medium="vacuum",
        info={"ra": (rows + np.arange(65) * 1e-6).tolist(), "dec": [30.0] * 65},
    )
    assert Model(COARSE_TRANSFORMS).fit(batch, measured, names=["teff"]).summary["repeats"] == 5


@pytest.mark.parametrize("added_noise", [0, 1])
@pytest.mark.parametrize(("star_count", "repeat_count"), [(1, 100), (5, 20)])
def test_repeats_of_few_stars_raise_error(training_stars, star_count, repeat_count, added_noise):
    with pytest.raises(InputError, match=f"Too few stars: the 100 spectra .* only {star_count},"):
        Model(COARSE_TRANSFORMS).fit(
            *repeat_stars(training_stars, star_count, repeat_count, added_noise)
        )


def test_labels_without_skill_raise_warning(training_stars, rng):
    spectra, labels = rebuild_stack(training_stars[0], slice(150)), training_stars[1][:150].copy()
    labels["feh"], labels["noise"] = labels["feh"][rng.permutation(150)], rng.normal(size=150)
    with pytest.warns(UserWarning, match="no skill") as caught:
        Model(COARSE_TRANSFORMS).fit(spectra, labels, names=["teff", "feh", "noise"])
    assert [str(warning.message).split(":")[0].split()[-1] for warning in caught] == [
        "feh",
        "noise",
    ]


class FluxAndSigma(FeatureTransform):
    received_sigmas: list = []  # noqa: RUF012 (a model copies its steps, and they must all report here)

    def apply(self, batch):
        self.received_sigmas.append(batch.sigma)
        grid = batch.wavelength[0]
        return Features(batch.flux + 0 * batch.sigma, grid, grid + 1)


def test_feature_transform_gets_same_sigma_in_training_and_prediction(training_stars):
    spectra, labels = rebuild_stack(training_stars[0], slice(80)), training_stars[1][:80]
    model = Model([*COARSE_TRANSFORMS, FluxAndSigma()], "none", Ridge(0.1)).fit(
        spectra, labels, names=["teff"]
    )
    in_training = next(sigma for sigma in FluxAndSigma.received_sigmas if len(sigma) == 80)
    disable_imputation(model).predict(spectra)
    np.testing.assert_allclose(FluxAndSigma.received_sigmas[-1], in_training, 1e-5)


def test_clone_returns_untrained_recipe(paper_model, training_stars):
    assert clone(Model()).get_params() == Model().get_params()
    cloned = clone(paper_model)
    assert repr(cloned) == repr(Model.paper())
    cloned.selector["teff"]["n_features_to_select"] = 3
    assert paper_model.selector["teff"]["n_features_to_select"] == 23
    stars = rebuild_stack(training_stars[0], slice(80)), training_stars[1][:80]
    first = Model(COARSE_TRANSFORMS, "none", Ridge(0.01)).fit(*stars)
    second = clone(first).fit(*stars)
    assert second.regressor is not first.regressor
    assert np.array_equal(
        get_label_values(first.predict(stars[0])), get_label_values(second.predict(stars[0]))
    )


def test_models_do_not_share_recipe_state():
    Model().transforms[3]["width"] = 1
    assert Model().transforms[3]["width"] != 1


@pytest.mark.parametrize("output", ["missing/model.asdf", "file/model.asdf", "link.asdf"])
def test_unwritable_output_is_detected_before_training(output, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    (tmp_path / "link.asdf").symlink_to("unmounted/model.asdf")
    monkeypatch.setattr(Model, "fit", lambda *args, **keywords: pytest.fail("It trained."))
    result = CliRunner().invoke(main, ["train", ".", "--labels", "labels.csv", "-o", output])
    assert result.exit_code == 1
    assert "directory" in result.output
