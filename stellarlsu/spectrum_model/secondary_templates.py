"""The second sources that the search tries: a few types of star, each at many velocities.

Relative to a star's continuum, a source adds a exp(β ξ) y(λ; u), where y is its normalized
spectrum at the velocity offset u, and ξ = λ₀ / λ − 1 for the middle wavelength λ₀ of the grid. By
Wien's law, the slope β is the star's c₂ / (λ₀ T) less the source's.
"""

from collections.abc import Sequence
from typing import Final, Protocol

import numpy as np

from stellarlsu.core.conventions import C_KMS
from stellarlsu.numerics import Array
from stellarlsu.numerics.clustering import find_nearest_centers, fit_k_means
from stellarlsu.spectrum_model.model import SpectrumModel

SECOND_RADIATION_CONSTANT: Final = 1.438776877e8
"""c₂ = h c / k, in Å K."""


class LabelScale(Protocol):
    """A label's name, and its conversion to the scale on which it is fitted."""

    @property
    def name(self) -> str: ...

    def to_fitted_scale(self, values: Array) -> Array: ...

    def from_fitted_scale(self, values: Array) -> Array: ...


class SecondaryTemplates:
    """The trial sources of one model. A candidate is a type at a lag, in row-major order.

    With the label ``teff`` the types are the Sun, as moonlight, and dwarfs. Otherwise they are
    cluster centers of the training labels, and have the star's own slope.

    Attributes
    ----------
    labels : ndarray, (n_types, n_labels)
    slopes : ndarray, (n_types,)
        Each type's term of β.
    lags : ndarray, (n_lags,)
        The velocity offsets, in km/s.
    log_prior : ndarray, (n_types, n_lags)
        The logarithm of each candidate's prior odds against a single star.
    coordinate : ndarray, (n_pixels,)
        ξ
    colors : ndarray, (n_types, n_pixels)
        exp(``slopes`` ξ)
    depths : ndarray, (n_types, n_lags, n_pixels)
        ``colors`` × (y − 1)
    """

    def __init__(self, model: SpectrumModel, scales: Sequence[LabelScale]) -> None:
        self._model, self._scales = model, {each.name: each for each in scales}
        settings, layout = model.settings.secondary, model.layout
        self._middle = layout.wavelength[layout.pixel_count // 2]
        self.coordinate = (self._middle / layout.wavelength - 1).astype(np.float32)
        self.labels, self.slopes, type_prior = self._select_types()
        stride = np.ceil(2 * settings.max_offset_kms / layout.pixel_kms / settings.max_lag_count)
        lag_count = max(settings.max_offset_kms // (stride * layout.pixel_kms), 1)
        self.lags = stride * layout.pixel_kms * np.arange(-lag_count, lag_count + 1)
        lag_prior = np.full((len(self.labels), len(self.lags)), 1 / len(self.lags))
        if "teff" in self._scales:
            disk = np.exp(-((self.lags / settings.moonlight_offset_kms) ** 2) / 2)
            lag_prior[0] += (1 - settings.halo_probability) * (disk / disk.sum() - lag_prior[0])
        self.log_prior = np.log(settings.prior_odds * type_prior[:, None] * lag_prior)
        self.colors = np.exp(np.outer(self.slopes, self.coordinate), dtype=np.float32)
        # The types are broadened to the stride, so that no peak falls between two lags.
        flux = model.convolve_lsf(self.synthesize(self.labels), (stride**2 - 1) / 4, 0.0)
        shifted = np.stack([self.shift_flux(flux, lag) for lag in self.lags], axis=1)
        self.depths = self.colors[:, None] * (shifted - 1)

    def synthesize(self, labels: Array) -> Array:
        """Return y at rest on the padded grid, (n, n_pixels), for rows of labels."""
        scores = self._model.emulator.predict_scores(labels)
        return self._model.components.synthesize(scores.astype(np.float32))

    def shift_flux(self, flux: Array, velocity: float) -> Array:
        """Shift rows on the padded grid to the red by ``velocity``, in km/s."""
        wavelength = self._model.layout.wavelength
        pixels = np.arange(len(wavelength))
        position = np.interp(wavelength / (1 + velocity / C_KMS), wavelength, pixels)
        # Cubic convolution keeps the width of the lines, which linear interpolation would not.
        index = position.astype(int)
        t = (position - index).astype(np.float32)
        a, b, c, d = (flux.take(index + k, axis=1, mode="clip") for k in range(-1, 3))
        return b + t / 2 * (c - a + t * (2 * a - 5 * b + 4 * c - d + t * (3 * (b - c) + d - a)))

    def compute_star_slopes(self, labels: Array) -> Array:
        """Return c₂ / (λ₀ T) for rows of labels, or 0 without the label ``teff``."""
        if "teff" not in self._scales:
            return np.zeros(len(labels))
        index = list(self._scales).index("teff")
        limits = self._model.emulator.candidates[:, index]
        fitted = labels[:, index].clip(limits.min(), limits.max())
        teff = self._scales["teff"].from_fitted_scale(fitted)
        return SECOND_RADIATION_CONSTANT / self._middle / teff

    def _select_types(self) -> tuple[Array, Array, Array]:
        """Return the labels, slope and prior probability of each type."""
        emulator, settings = self._model.emulator, self._model.settings.secondary
        count, std = settings.template_count, emulator.warp.std
        if "teff" not in self._scales:
            labels = fit_k_means(emulator.candidates / std, count) * std
            return labels, np.zeros(len(labels)), np.full(len(labels), 1 / len(labels))
        teff = np.append(
            settings.solar_teff, np.geomspace(settings.min_teff, settings.max_teff, count)
        )
        dwarfs = {"teff": teff, "logg": np.full_like(teff, settings.solar_logg), "feh": 0 * teff}
        columns = [index for index, name in enumerate(self._scales) if name in dwarfs]
        requested = np.column_stack(
            [
                each.to_fitted_scale(dwarfs[name])
                for name, each in self._scales.items()
                if name in dwarfs
            ]
        )
        nearest = emulator.candidates[
            find_nearest_centers(requested / std[columns], (emulator.candidates / std)[:, columns])
        ]
        labels = nearest.copy()
        labels[:, columns] = requested
        is_isolated = emulator.compute_isolation(labels) > settings.max_isolation
        labels[is_isolated] = nearest[is_isolated]
        slopes, moon = -self.compute_star_slopes(labels), settings.moonlight_probability
        slopes[0] += settings.moonlight_slope
        return labels, slopes, np.append(moon, np.full(count, (1 - moon) / count))
