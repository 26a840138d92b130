"""Library stars as other spectrographs would record them. It shares no code with the package."""

from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter1d, percentile_filter
from stars import load_stars, select_stars

SPEED_OF_LIGHT = 299792.458
INDOUS_FWHM = 1.3
FWHM_PER_SIGMA = 2.355


class Instrument(NamedTuple):
    """A grating spectrograph, whose LSF width and pixel size are constant in Å."""

    start: float
    stop: float
    resolving_power: float
    snr: float  # The median over the pixels of the continuum.
    pixels_per_fwhm: float = 2.5
    response_depth: float = 0.0  # The drop in ln(throughput) from the center to the ends.
    ripple_amplitude: float = 0.0
    cosmic_ray_count: int = 0
    has_variances: bool = True


def compute_extinction(wavelength, color_excess):
    """Return the transmission for E(B−V), by Cardelli, Clayton & Mathis (1989), with R_V = 3.1."""
    y = 1e4 / wavelength - 1.82
    a = np.polyval([0.32999, -0.7753, 0.01979, 0.72085, -0.02427, -0.50447, 0.17699, 1], y)
    b = np.polyval([-2.09002, 5.3026, -0.62251, -5.38434, 1.07233, 2.28305, 1.41338, 0], y)
    return 10 ** (-0.4 * color_excess * (3.1 * a + b))


@cache
def load_indous(test=True):
    """Return Indo-US stars without their continuum, which came from templates and reveals Teff."""
    library = load_stars("indous")
    stars = select_stars(library, library["test"] == test)
    step = np.diff(stars["wavelength"]).mean()
    for row in stars["flux"]:
        # The 90th percentile over 140 Å, smoothed.
        upper_envelope = percentile_filter(_interpolate_gaps(row), 90, size=round(140 / step))
        row /= gaussian_filter1d(upper_envelope, 35 / step)
    return stars


def draw_instrument(rng):
    """Draw 600 to 5000 Å of the optical, R of 500 to 3000, S/N of 10 to 200, and some defects."""

    def draw_log_uniform(low, high):
        return np.exp(rng.uniform(np.log(low), np.log(high)))

    width = draw_log_uniform(600, 5000)
    start = rng.uniform(3700, min(6000, 9000 - width))
    return Instrument(
        start,
        start + width,
        resolving_power=draw_log_uniform(500, 3000),
        snr=draw_log_uniform(10, 200),
        pixels_per_fwhm=rng.uniform(2, 4),
        response_depth=rng.uniform(0, 2),
        ripple_amplitude=rng.choice([0, 0.03, 0.08]),
        cosmic_ray_count=rng.choice([0, 3, 10]),
        has_variances=rng.random() < 0.7,
    )


def observe_stars(stars, instrument, rng, count=None):
    """Simulate Indo-US stars at random velocities, repeating them up to ``count`` spectra."""
    library_wavelength, center = stars["wavelength"], (instrument.start + instrument.stop) / 2
    fwhm = max(center / instrument.resolving_power, 1.05 * INDOUS_FWHM)
    sigma = np.sqrt(fwhm**2 - INDOUS_FWHM**2) / FWHM_PER_SIGMA / np.diff(library_wavelength).mean()
    convolved = [gaussian_filter1d(_interpolate_gaps(row), sigma) for row in stars["flux"]]
    for row, original_flux in zip(convolved, stars["flux"], strict=True):
        row[np.isnan(original_flux)] = np.nan
    wavelength = np.arange(instrument.start, instrument.stop, fwhm / instrument.pixels_per_fwhm)
    rows = np.arange(count or len(convolved)) % len(convolved)
    velocities = rng.normal(0, 80, len(rows))
    flux, ivar = np.empty((2, len(rows), len(wavelength)), np.float32)
    for index, (row, velocity) in enumerate(zip(rows, velocities, strict=True)):
        rest_wavelength = wavelength / (1 + velocity / SPEED_OF_LIGHT)
        flux[index], ivar[index] = _simulate_exposure(
            np.interp(rest_wavelength, library_wavelength, convolved[row]), instrument, rng
        )
    observed = {key: stars[key][rows] for key in ("teff", "logg", "feh", "star")}
    observed |= {"wavelength": wavelength, "flux": flux, "rv": velocities}
    return observed | ({"ivar": ivar} if instrument.has_variances else {})


def _simulate_exposure(flux, instrument, rng):
    """Return the counts, with photon noise and cosmic rays, and their inverse variance."""
    coordinate = np.linspace(-1, 1, len(flux))
    ripples = instrument.ripple_amplitude * np.sin(
        rng.uniform(3, 15) * coordinate + rng.uniform(0, 2 * np.pi)
    )
    throughput = np.exp(ripples - instrument.response_depth * coordinate**2)
    continuum_counts = instrument.snr**2 * throughput / np.median(throughput)
    variance = continuum_counts * np.maximum(flux, 0.1)
    counts = continuum_counts * flux + np.sqrt(variance) * rng.standard_normal(len(flux))
    hit_pixels = rng.integers(len(flux), size=instrument.cosmic_ray_count)
    counts[hit_pixels] += continuum_counts[hit_pixels] * rng.uniform(0.5, 20, len(hit_pixels))
    return counts, np.nan_to_num(1 / variance)


def _interpolate_gaps(flux):
    valid_indices = np.flatnonzero(np.isfinite(flux))
    return np.interp(np.arange(len(flux)), valid_indices, flux[valid_indices])


def split_into_segments(stars, segment_count, rng):
    """Split spectra into arms or orders that do not overlap, each with its own scale and blaze."""
    segments = []
    for pixels in np.array_split(np.arange(len(stars["wavelength"])), segment_count):
        blaze = rng.uniform(0.5, 2) * (1 - 0.5 * np.linspace(-1, 1, len(pixels)) ** 2)
        segments.append(
            {
                "wavelength": stars["wavelength"][pixels],
                "flux": stars["flux"][:, pixels] * blaze,
                "ivar": stars["ivar"][:, pixels] / blaze**2,
                "mask": stars["mask"][:, pixels],
            }
        )
    return segments
