"""A small seeded simulator, for demonstrations and tests. It is not a model atmosphere."""

import astropy.units as u
import numpy as np
from astropy.nddata import StdDevUncertainty
from astropy.table import QTable
from specutils import Spectrum

from stellarlsu.core.conventions import compute_doppler_factor
from stellarlsu.core.lines import LINES
from stellarlsu.numerics import Array

__all__ = ["simulate_spectra"]

# d ln(line strength) / d(standardized Teff, log g, [Fe/H]).
_LABEL_SENSITIVITY = {
    "H I": (0.8, 0.0, 0.0),
    "Ca II": (-0.6, -0.15, 0.4),
    "Fe I": (-0.8, 0.0, 0.8),
    "neutral": (-0.9, 0.35, 0.6),
    "ion": (0.1, -0.4, 0.7),
    "molecule": (-1.5, 0.1, 0.7),
}
_WEAK_LINE_COUNT = 300


def simulate_spectra(
    n_stars: int, *, snr: float | tuple[float, float] = (30, 150), seed: int = 0
) -> tuple[Spectrum, QTable]:
    """Make toy spectra: a black body with lines that respond to the labels, and noise.

    Errors measured on them do not apply to real stars.

    Parameters
    ----------
    n_stars : int
        The number of stars.
    snr : float or pair of float, optional
        The signal-to-noise ratio per pixel, or a range to draw it from.
    seed : int, optional
        The random seed of the labels, velocities and noise.

    Returns
    -------
    spectra : `~specutils.Spectrum`
        A stack from 3850 to 6800 Å in vacuum, with each star's velocity in its ``meta``.
    labels : `~astropy.table.QTable`
        ``teff``, ``logg`` and ``feh``.

    Examples
    --------
    >>> spectra, labels = simulate_spectra(5)
    >>> spectra.shape, labels.colnames
    ((5, 2471), ['teff', 'logg', 'feh'])
    """
    rng = np.random.default_rng(seed)
    teff, logg, feh = rng.uniform([4500, 1.5, -2.0], [8000, 5.0, 0.4], (n_stars, 3)).T
    velocity = rng.normal(0, 50, n_stars)
    wavelength = 10 ** np.arange(np.log10(3850), np.log10(6800), 1e-4)
    labels = np.column_stack([np.log(teff / 6000) / 0.25, logg - 4, feh])
    flux = np.exp(-_compute_optical_depth(wavelength, compute_doppler_factor(velocity), labels))
    flux *= (wavelength / 5500) ** -5 / np.expm1(1.4388e8 / wavelength / teff[:, None])
    flux /= flux.mean(axis=1, keepdims=True)
    pixel_snr = np.exp(rng.uniform(np.log(np.min(snr)), np.log(np.max(snr)), (n_stars, 1)))
    sigma = np.sqrt(flux) / pixel_snr
    spectra = Spectrum(
        rng.normal(flux, sigma) * u.one,
        wavelength * u.AA,
        spectral_axis_index=1,
        uncertainty=StdDevUncertainty(sigma),
        meta={"radial_velocity": velocity * u.km / u.s, "medium": "vacuum", "simulated": True},
    )
    columns = {"teff": teff * u.K, "logg": logg * u.dex(u.cm / u.s**2), "feh": feh * u.dex}
    return spectra, QTable(columns, meta={"simulated": True})


def _compute_optical_depth(wavelength: Array, doppler_factor: Array, labels: Array) -> Array:
    """Return the sum of Gaussian line opacities, shape (n_stars, n_pixels).

    ``wavelength`` (n_pixels,) is in Å, ``doppler_factor`` has shape (n_stars,), and ``labels``
    (n_stars, 3) are standardized. A line's strength is ``depth * exp(labels @ sensitivity)``.
    """
    # A fixed seed gives every sample the same weak lines.
    rng = np.random.default_rng(2015)
    weak_lines = [
        (3850 + 2950 * rng.uniform() ** 2, 1.2, rng.uniform(0.02, 0.12), species)
        for species in rng.choice(["Fe I", "Fe I", "neutral", "ion"], _WEAK_LINE_COUNT)
    ]
    named_lines = [(line.vacuum, line.width, line.depth, line.species) for line in LINES]
    depth = np.zeros((len(labels), len(wavelength)))
    for center, width, strength, species in named_lines + weak_lines:
        window = slice(*np.searchsorted(wavelength, [center - 12 * width, center + 12 * width]))
        offset = (wavelength[window] / doppler_factor[:, None] - center) / width
        profile = np.exp(-0.5 * offset**2)
        if species == "H I":
            profile += 0.4 * np.exp(0.2 * labels[:, 1:2] - 0.5 * (offset / 3) ** 2)
        depth[:, window] += (
            strength * np.exp(labels @ _LABEL_SENSITIVITY[species])[:, None] * profile
        )
    return depth
