import numpy as np
import pytest
from scipy.constants import Rydberg, m_e, m_p

from stellarlsu.core.lines import (
    WINDOWS,
    compute_line_fractions,
    find_dominant_line,
    get_line_extent,
    get_visible_windows,
)
from stellarlsu.numerics.air import air_to_vacuum

HYDROGEN = {"Hα": (2, 3), "Hβ": (2, 4), "Hγ": (2, 5), "Hδ": (2, 6), "Hε": (2, 7), "H10": (2, 10)}
HYDROGEN |= {f"Pa{upper}": (3, upper) for upper in range(9, 13)}
HELIUM = {"He II 4686": (3, 4), "He II 5412": (4, 7), "He II 4542": (4, 9), "He II 4200": (4, 11)}


@pytest.mark.parametrize(("series", "charge", "mass"), [(HYDROGEN, 1, 1), (HELIUM, 2, 3.973)])
def test_hydrogenic_wavelengths_match_rydberg_formula(series, charge, mass):
    constant = charge**2 * Rydberg / (1 + m_e / (mass * m_p))
    for name, (lower, upper) in series.items():
        expected = 1e10 / constant / (lower**-2 - upper**-2)
        assert get_line_extent(name)[0] == pytest.approx(expected, abs=0.3), name


@pytest.mark.parametrize(
    ("air", "teff", "name"),
    [
        (5875.6, 22_000, "He I 5876"),
        (5875.6, 5800, "the rest"),
        (5875.6, 3300, "TiO 5847"),
        (5890, 3300, "Na D"),
        (4686, 40_000, "He II 4686"),
        (3700, 9500, "Balmer jump"),
        (4305, 5800, "G band"),
        (4305, 9500, "Hγ"),
        (5120, 4300, "MgH 5211"),
        (6850, 3400, "CaH 6908"),
        (8545, 5000, "Ca II triplet"),
        (8545, 15_000, "Pa13–17"),
    ],
)
def test_dominant_line_depends_on_teff(air, teff, name):
    wavelength = air_to_vacuum(np.array([air], float))
    assert find_dominant_line(wavelength - 0.5, wavelength + 0.5, (teff, teff)).tolist() == [name]


@pytest.mark.parametrize("teff", [3100, 4500, 6200, 9000, 35_000])
def test_line_fractions_match_dense_sampling(teff):
    rng = np.random.default_rng(teff)
    low = rng.uniform(3465, 9400, 40)
    high = low + rng.uniform(1, 100, 40)
    samples = low[:, None] + (high - low)[:, None] * (np.arange(2000) + 0.5) / 2000
    line_names, min_width = np.full(samples.shape, "", object), np.full(samples.shape, np.inf)
    for window in get_visible_windows((teff, teff)):
        width = window.high - window.low
        is_narrowest = (window.low < samples) & (samples < window.high) & (width <= min_width)
        line_names[is_narrowest], min_width[is_narrowest] = window.name, width
    fractions = dict(compute_line_fractions(low, high, (teff, teff)))
    assert fractions.keys() == set(line_names.ravel()) - {""}
    for name, fraction in fractions.items():
        np.testing.assert_allclose(fraction, (line_names == name).mean(axis=1), atol=2e-3)


def test_atomic_lines_show_absorption_in_their_teff_range(data):
    stars = np.load(data / "indous.npz")
    wavelength, flux, teff = air_to_vacuum(stars["wavelength"]), stars["flux"], stars["teff"]
    undetected = []
    for window in (window for window in WINDOWS if window.high - window.low < 9):
        selected_flux = flux[(window.min_teff <= teff) & (teff < window.max_teff)]
        distance = abs(wavelength - (window.low + window.high) / 2)
        core, continuum = (np.nanmedian(selected_flux[:, distance < radius]) for radius in (0.5, 6))
        if not core < continuum:
            undetected.append(window.name)
    assert not undetected
