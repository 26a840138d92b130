"""Training stars as random other spectrographs would have recorded them."""

import numpy as np
lazy from scipy.ndimage import gaussian_filter1d

from stellarlsu.core.batch import Batch
from stellarlsu.core.conventions import C_KMS
from stellarlsu.numerics import Array
from stellarlsu.spectrum_model.layout import BIN_PIXELS
from stellarlsu.spectrum_model.model import SpectrumModel
from stellarlsu.spectrum_model.observations import GridSpectra

# The fit promises nothing on a shorter range (300 Å in the green), or at a lower S/N.
_MIN_LENGTH_KMS, _MIN_SNR, _MAX_SNR = 17_000.0, 5.0, 200.0
# The σ of the widest added LSF: R = 300.
_MAX_LSF_KMS = 420.0
# Each kind of change is made to this fraction of the stars.
_PROBABILITY = 0.55


def simulate_instruments(
    model: SpectrumModel, spectra: GridSpectra, rng: np.random.Generator
) -> Batch:
    """Crop, broaden, distort and add noise to each star in its own way, and declare none of it."""
    layout, star_count = model.layout, len(spectra.flux)
    pixel_count = layout.pixel_count

    def apply_at_random(values: Array, default: float = 0.0) -> Array:
        return np.where(rng.random(star_count) < _PROBABILITY, values, default)[:, None]

    def draw_log_uniform(low: float, high: float) -> Array:
        return np.exp(rng.uniform(np.log(low), np.log(high), star_count))

    def draw_cosine_series(term_count: int, length: int) -> Array:
        terms = np.cos(np.pi * np.outer(np.arange(1, term_count + 1), np.linspace(0, 1, length)))
        return rng.normal(size=(star_count, term_count)) @ terms * np.sqrt(2 / term_count)

    level = gaussian_filter1d(abs(spectra.flux[:, ::BIN_PIXELS]).clip(0, 1e30), 10, mode="nearest")
    level = np.maximum(level, 1e-30).repeat(BIN_PIXELS, axis=1)
    width = (
        apply_at_random(draw_log_uniform(layout.pixel_kms / 2, max(_MAX_LSF_KMS, layout.pixel_kms)))
        / layout.pixel_kms
    )
    variance = width**2 * np.exp(0.3 * draw_cosine_series(3, layout.block_count))
    shift = (
        0.1
        * np.sqrt(1 + width**2)
        * draw_cosine_series(3, layout.block_count)
        * model.fits_velocity
    )
    # A real LSF has wider wings than a Gaussian.
    flux = 0.9 * model.convolve_lsf(spectra.flux, 0.8 * variance, shift) + 0.1 * model.convolve_lsf(
        spectra.flux, 3 * variance, shift
    )
    flux += level * apply_at_random(rng.normal(0, 0.02, star_count)).astype(np.float32)
    added_sigma = level * apply_at_random(1 / draw_log_uniform(_MIN_SNR, _MAX_SNR)).astype(
        np.float32
    )
    flux += added_sigma * rng.standard_normal(flux.shape, np.float32)
    response = np.exp(
        apply_at_random(draw_log_uniform(0.01, 0.1)) * draw_cosine_series(12, flux.shape[1])
    ).astype(np.float32)
    min_length = min(_MIN_LENGTH_KMS / layout.pixel_kms, pixel_count / 2)
    length = apply_at_random(draw_log_uniform(min_length, pixel_count), pixel_count)
    first, pixels = rng.random((star_count, 1)) * (pixel_count - length), np.arange(pixel_count)
    batch = Batch.create(
        model.grid,
        (flux * response)[:, :pixel_count],
        sigma=(np.hypot(spectra.sigma, added_sigma) * response)[:, :pixel_count],
        mask=spectra.mask[:, :pixel_count] | (pixels < first) | (pixels >= first + length),
        medium="vacuum",
    )
    return batch.replace(stretch=1 + rng.normal(0, 50 / C_KMS, star_count) * model.fits_velocity)
