"""Real spectra with injected faults, which must give a correct estimate or a flag."""

import astropy.units as u
import numpy as np
import pytest
from scipy.ndimage import gaussian_filter1d
from stacks import (
    C_KMS,
    LABELS,
    NARROW,
    assert_binomial,
    compute_fraction,
    compute_median_shift,
    compute_standardized_residuals,
    get_label_values,
    stack_to_batch,
)

from stellarlsu import Flag, Model
from stellarlsu.plugins import Batch

H_GAMMA, MG_B = 4341.7, 5174.1


def load_stars(data, name, rows):
    stars = np.load(data / f"{name}.npz")
    return {key: stars[key] if key == "wavelength" else stars[key][rows] for key in stars}


def make_batch(stars, **changes):
    arguments = {key: stars.get(key) for key in ("wavelength", "flux", "ivar", "mask")}
    return Batch.create(
        **arguments | {"velocity": stars.get("rv", 0), "medium": "vacuum"} | changes
    )


@pytest.fixture(scope="module")
def lamost_model():
    return Model.read("lamost")


@pytest.fixture(scope="module")
def stars(data):
    loaded = load_stars(data, "lamost_test", slice(None, None, 5))
    loaded["rest_wavelength"] = loaded["wavelength"] / (1 + loaded["rv"][:, None] / C_KMS)
    loaded["continuum"] = gaussian_filter1d(loaded["flux"], 60, axis=1)
    return loaded


@pytest.fixture(scope="module")
def clean_table(lamost_model, stars):
    return lamost_model.predict(make_batch(stars))


def compute_unflagged_outlier_fraction(table, expected):
    """Return the fraction of stars that are unflagged, and over 3σ from ``expected``."""
    is_outlier = abs(get_label_values(table) - expected) > 3 * get_label_values(table, "_err")
    return np.mean(is_outlier.any(axis=1) & (table["flags"] == 0))


def build_pixel_mask(stars, wavelength, count):
    first = abs(stars["rest_wavelength"] - wavelength).argmin(axis=1)[:, None] - count // 2
    pixels = np.arange(len(stars["wavelength"]))
    return (pixels >= first) & (pixels < first + count)


@pytest.mark.parametrize("line", [H_GAMMA, MG_B])
@pytest.mark.parametrize(
    ("count", "factor", "offset"),
    [(1, 1, 1), (3, 0, 0), (5, 0.5, 0), (4, 0, -1)],
    ids=["cosmic ray", "zeros", "halved", "negative"],
)
def test_bad_pixels_in_line_are_rejected(
    lamost_model, stars, clean_table, line, count, factor, offset
):
    affected = build_pixel_mask(stars, line, count)
    flux = np.where(affected, factor * stars["flux"] + offset * stars["continuum"], stars["flux"])
    table = lamost_model.predict(make_batch(stars, flux=flux))
    assert np.all(compute_median_shift(table, clean_table) < 0.3)
    assert compute_unflagged_outlier_fraction(table, get_label_values(clean_table)) == 0
    assert compute_fraction(table, 255) < compute_fraction(clean_table, 255) + 0.05
    assert lamost_model.best_fit(make_batch(stars, flux=flux), star=0).mask[affected[0]].any()


def test_sky_pedestal_is_fitted_or_reflected_in_errors(lamost_model, stars, clean_table):
    table = lamost_model.predict(make_batch(stars, flux=stars["flux"] + 0.1 * stars["continuum"]))
    assert compute_unflagged_outlier_fraction(table, get_label_values(clean_table)) <= 0.05
    # A flag on every star would satisfy that alone.
    assert_binomial(compute_standardized_residuals(table, clean_table) < 3, 0.97, 1)


@pytest.mark.parametrize(
    "bands",
    [[(4660, 4738, 0.25), (5090, 5166, 0.25), (5560, 5636, 0.25)], [(4285, 4315, 0.3)]],
    ids=["Swan bands", "G band"],
)
def test_carbon_bands_raise_novelty_and_flags(lamost_model, stars, clean_table, bands):
    depth = sum(
        band_depth * ((stars["rest_wavelength"] > low) & (stars["rest_wavelength"] < high))
        for low, high, band_depth in bands
    )
    table = lamost_model.predict(make_batch(stars, flux=stars["flux"] * (1 - depth)))
    assert compute_unflagged_outlier_fraction(table, get_label_values(clean_table)) <= 0.02
    assert np.median(table["novelty"]) > max(1, 3 * np.median(clean_table["novelty"]))
    assert "band" in " ".join(table["reason"])


@pytest.mark.parametrize("change", ["blurred", "resampled"])
def test_correlated_noise_does_not_inflate_snr(lamost_model, stars, clean_table, change):
    wavelength, flux, mask = stars["wavelength"], stars["flux"], stars["ivar"] == 0
    if change == "blurred":
        flux, mask = (gaussian_filter1d(rows * 1.0, 2, axis=1) for rows in (flux, mask))
    else:
        wavelength = np.geomspace(wavelength[0], wavelength[-1], 3 * len(wavelength))
        flux, mask = (
            np.array([np.interp(wavelength, stars["wavelength"], row) for row in rows])
            for rows in (flux, mask * 1.0)
        )
    table = lamost_model.predict(
        make_batch(stars, wavelength=wavelength, flux=flux, ivar=None, mask=mask > 0.01)
    )
    assert 0.6 < np.nanmedian(table["snr"] / clean_table["snr"]) < 1.5
    assert np.all(
        np.nanmedian(
            get_label_values(table, "_err") / get_label_values(clean_table, "_err"), axis=0
        )
        > 1
    )


@pytest.mark.parametrize("name", ["miles", "general", "lamost"])
def test_hot_stars_are_accurate_or_flagged(data, name):
    library = np.load(data / "miles.npz")
    hot = load_stars(
        data, "miles", (library["teff"] > 11_000) & (library["test"] | (name != "miles"))
    )
    table = Model.read(name).predict(make_batch(hot, medium="air"))
    error = abs(table["teff"].value - hot["teff"])
    is_outlier = (error > 3 * table["teff_err"].value) & (error > 0.25 * hot["teff"])
    # The library's own labels of supergiants are that far from other scales.
    is_outlier &= hot["logg"] > 3
    assert np.mean(is_outlier & (table["flags"] == 0)) <= 0.05


def test_giants_in_dwarf_model_are_accurate_or_flagged(data):
    dwarfs = load_stars(
        data, "lamost_train", np.flatnonzero(np.load(data / "lamost_train.npz")["logg"] > 3.7)[::3]
    )
    model = Model().fit(make_batch(dwarfs), {name: dwarfs[name] for name in LABELS})
    giants = load_stars(data, "lamost_test", np.load(data / "lamost_test.npz")["logg"] < 3.2)
    table = model.predict(make_batch(giants))
    # A subgiant just beyond the edge looks like the last dwarf, and 2 of these 27 pass for one.
    assert (
        compute_unflagged_outlier_fraction(
            table, np.column_stack([giants[name] for name in LABELS])
        )
        <= 0.1
    )


def test_estimates_clamped_at_range_edge_are_flagged(training_stars, test_stars):
    (spectra, labels), (test_spectra, truth) = training_stars, test_stars
    dwarfs, giants = labels["logg"].value > 3.7, truth["logg"].value < 3
    model = Model(NARROW).fit(stack_to_batch(spectra)[dwarfs], labels[dwarfs])
    table = model.predict(stack_to_batch(test_spectra)[giants])
    assert compute_fraction(table, Flag.OUTSIDE_LABELS) > 0.9
    assert compute_fraction(table, Flag.OUTSIDE_LABELS | Flag.UNLIKE_TRAINING) > 0.97


def test_velocity_error_includes_air_offset_for_unknown_medium(default_model, test_stars):
    spectra = stack_to_batch(test_stars[0])[:30]
    air = spectra.replace(grid=spectra.grid / 1.000279, velocity=np.full(30, np.nan), medium="")
    table = default_model.predict(air)
    assert np.median(abs(table["rv"].value - spectra.velocity) / table["rv_err"].value) < 1.1
    supplied = default_model.predict(air, medium="air")
    assert np.median(abs(supplied["rv"].value - spectra.velocity)) < 4
    assert np.median(supplied["rv_err"]) < 8 * u.km / u.s


def test_region_masked_in_all_training_stars_raises_no_flag(training_stars, test_stars):
    def mask_gap(stack):
        gap = abs(stack.spectral_axis.value - 4600) < 150
        return stack_to_batch(stack, mask=np.broadcast_to(gap, stack.shape))

    model = Model(NARROW).fit(mask_gap(training_stars[0])[:200], training_stars[1][:200])
    table = model.predict(mask_gap(test_stars[0])[:60])
    assert compute_fraction(table, Flag.GAPS) == 0
    assert compute_fraction(table, 255) < 0.15


def test_cosmic_rays_on_coarse_pixels_are_rejected(default_model, test_stars):
    fine, rng = stack_to_batch(test_stars[0])[:40], np.random.default_rng(0)
    blurred = fine.replace(flux=gaussian_filter1d(fine.flux, 4, axis=1), white=True)
    coarse = blurred.resampled(fine.grid[0, 20:-20:4]).replace(velocity=np.full(40, np.nan))
    flux = coarse.flux.copy()
    for row in flux:
        row[5 + 5 * rng.choice(len(row) // 5 - 2, 10, replace=False)] *= rng.choice(
            [0.2, 2, 50], 10
        )
    clean_table, affected = (
        default_model.predict(each) for each in (coarse, coarse.replace(flux=flux))
    )
    assert np.all(compute_median_shift(affected, clean_table) < 0.3)
    assert compute_fraction(affected, 255) <= compute_fraction(clean_table, 255) + 0.05
