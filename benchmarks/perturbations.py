"""Contamination and processing that real spectra undergo. Each function returns a new data set."""

import numpy as np
from scipy.constants import speed_of_light
from scipy.ndimage import gaussian_filter1d, median_filter
from stars import LABELS, select_stars

C_KMS = speed_of_light / 1000
# The band in which a second source's fraction of the light is defined, in Å.
BAND_CENTER, BAND_HALF_WIDTH = 5500, 300
# On the main sequence, the luminosity in that band is about proportional to this power of Teff.
LUMINOSITY_EXPONENT = 9
# The vacuum wavelengths of Hβ, [O III], [N II], Hα and [S II], and their peaks relative to Hα.
NEBULAR_WAVELENGTHS = np.array([4862.7, 5008.2, 6549.9, 6564.6, 6585.3, 6718.3, 6732.7])
NEBULAR_PEAKS = np.array([0.3, 0.5, 0.13, 1.0, 0.4, 0.25, 0.2])
NEBULAR_SIGMA_KMS = 75
CONTINUUM_SIGMA_PIXELS = 50


def crop_wavelengths(stars, low, high):
    axis = stars["wavelength"]
    pixels = slice(np.searchsorted(axis, low), np.searchsorted(axis, high, "right"))
    cropped = {key: stars[key][:, pixels] for key in stars.keys() & {"flux", "ivar", "mask"}}
    return stars | cropped | {"wavelength": axis[pixels]}


def estimate_continuum(stars):
    return gaussian_filter1d(abs(stars["flux"]), CONTINUUM_SIGMA_PIXELS)


def add_second_source(stars, sources, fraction, velocity, color_exponent=0):
    """Add each row of ``sources`` to that of ``stars``, at ``velocity`` (km/s) relative to it.

    The source is multiplied by wavelength ** ``color_exponent``, and has ``fraction`` of the total.
    """
    axis = stars["wavelength"]
    doppler_factors = 1 + (stars["rv"] - sources["rv"] + velocity) / C_KMS
    rows = zip(sources["flux"], sources["ivar"] > 0, doppler_factors, strict=True)
    added = np.array([np.interp(axis / z, axis[valid], flux[valid]) for flux, valid, z in rows])
    added *= (axis / BAND_CENTER) ** color_exponent
    band = abs(axis - BAND_CENTER) < BAND_HALF_WIDTH
    star_level, added_level = (np.median(each[:, band], axis=1) for each in (stars["flux"], added))
    scale = star_level / added_level * fraction / (1 - fraction)
    return stars | {"flux": (stars["flux"] + scale[:, None] * added).astype(stars["flux"].dtype)}


def add_companions(stars, pool, fraction, velocity):
    """Add the dwarf of ``pool`` that best matches a coeval companion with that light fraction."""
    dwarfs = select_stars(pool, (pool["logg"] > 4) & (pool["snr"] > 40))
    teff_ratio = (fraction / (1 - fraction)) ** (1 / LUMINOSITY_EXPONENT)
    teff_offset = np.subtract.outer(teff_ratio * stars["teff"], dwarfs["teff"]) / 100
    feh_offset = np.subtract.outer(stars["feh"], dwarfs["feh"]) / 0.1
    companions = select_stars(dwarfs, np.argmin(teff_offset**2 + feh_offset**2, axis=1))
    return add_second_source(stars, companions, fraction, velocity)


def add_moonlight(stars, pool, fraction):
    """Add the best solar analog of ``pool``, made bluer by scattering and offset by 30 km/s."""
    bright = select_stars(pool, pool["snr"] > 100)
    mismatch = np.hypot((bright["teff"] - 5772) / 100, bright["feh"] / 0.1)
    mismatch += abs(bright["logg"] - 4.44) / 0.2
    analogs = select_stars(bright, np.repeat(mismatch.argmin(), len(stars["flux"])))
    return add_second_source(stars, analogs, fraction, velocity=30, color_exponent=-2)


def add_nebular_lines(stars, halpha_peak):
    """Add the emission of an H II region; ``halpha_peak`` is in units of the continuum."""
    offsets = C_KMS * (stars["wavelength"][:, None] / NEBULAR_WAVELENGTHS - 1) / NEBULAR_SIGMA_KMS
    emission = halpha_peak * np.exp(-(offsets**2) / 2) @ NEBULAR_PEAKS
    return stars | {"flux": stars["flux"] + emission * estimate_continuum(stars)}


def normalize_by_running_median(stars, pixel_count):
    median = median_filter(stars["flux"], pixel_count, axes=1).clip(min=1e-9)
    return stars | {"flux": stars["flux"] / median, "ivar": stars["ivar"] * median**2}


def add_noise(stars, sigma, rng):
    """Add Gaussian noise, shape (n_stars, n_pixels), and include it in the inverse variance."""
    with np.errstate(divide="ignore"):
        variance = sigma**2 + 1 / stars.get("ivar", np.inf)
    return stars | {"flux": rng.normal(stars["flux"], sigma), "ivar": 1 / variance}


def simulate_visits(stars, visit_count, rng, relative_noise=0.03, label_scatter=(5, 0.01, 0.01)):
    """Repeat each star with further noise and slightly different labels, and drop its name."""
    visits = select_stars(stars, np.arange(len(stars["flux"])).repeat(visit_count))
    visits = add_noise(visits, relative_noise * estimate_continuum(visits) + 1e-9, rng)
    for label, scatter in zip(LABELS, label_scatter, strict=True):
        visits[label] = rng.normal(visits[label], scatter)
    return {key: value for key, value in visits.items() if key != "star"}
