"""A model file must not contain a training spectrum.

Some stars are given fingerprints: random patterns that are unique to one star. A file that holds
a star's spectrum holds its fingerprint, and an average over many stars does not.
"""

from pathlib import Path
from typing import NamedTuple

import asdf
import numpy as np
import pytest
from scipy.ndimage import gaussian_filter1d
from stacks import C_KMS, get_label_values, stack_to_batch

from stellarlsu import Model
from stellarlsu.simulate import simulate_spectra

# Each marked star's fingerprint, as a fraction of its continuum. Its noise is 1%.
FINGERPRINT_AMPLITUDES = {
    "faint mark": 0.01,
    "strong mark": 0.04,
    "isolated, faint": 0.01,
    "isolated, strong": 0.04,
}
# A copy gives back all of a fingerprint's variance, or half where the noise is as strong.
MAX_RECOVERED_FRACTION = 0.25
PIXELS = slice(500, 1700)


class MarkedModel(NamedTuple):
    path: Path
    labels: np.ndarray
    fingerprints: np.ndarray
    unmarked_flux: np.ndarray
    marked_flux: np.ndarray


def extract_fine_structure(rows):
    """High-pass filter each row, and scale it to unit norm."""
    rows = rows - gaussian_filter1d(rows, 10, axis=-1)
    return rows / (np.linalg.norm(rows, axis=-1, keepdims=True) + 1e-300)


@pytest.fixture(scope="module")
def marked_model(tmp_path_factory):
    """A model's file, and the marked stars' labels, fingerprints and unmarked spectra."""
    (stack, labels), clean = simulate_spectra(500, snr=100), simulate_spectra(500, snr=1e7)[0]
    teff, logg, feh = get_label_values(labels).T
    typical_rows = np.flatnonzero((teff < 6500) & (feh > -1.3))
    rows = np.r_[
        typical_rows[:2], np.argmax(teff / 1e3 - feh + logg), np.argmax(teff / 1e3 + feh - logg)
    ]
    rows = np.r_[rows, typical_rows[2:]]
    axis, flux = stack.spectral_axis.value[PIXELS], stack.data[rows, PIXELS]
    rest = axis / (1 + stack.meta["radial_velocity"].value[rows, None] / C_KMS)
    fingerprints = gaussian_filter1d(np.random.default_rng(1).normal(size=(4, len(axis))), 1)
    fingerprints *= np.array([*FINGERPRINT_AMPLITUDES.values()])[:, None] / fingerprints.std()
    flux[:4] *= 1 + fingerprints
    spectra = stack_to_batch(
        stack,
        wavelength=axis,
        flux=flux,
        sigma=stack.uncertainty.array[rows, PIXELS],
        velocity=stack.meta["radial_velocity"].value[rows],
    )
    path = tmp_path_factory.mktemp("planted") / "model.asdf"
    (model := Model().fit(spectra, labels[rows])).write(path)

    def resample_to_grid(spectra):
        pairs = zip(rest[:4], spectra, strict=True)
        return np.array([np.interp(model.wavelength.value, *pair) for pair in pairs])

    unmarked = clean.data[rows[:4], PIXELS]
    marked = resample_to_grid(flux[:4])
    return MarkedModel(
        path,
        get_label_values(labels[rows[:4]]),
        resample_to_grid(fingerprints),
        resample_to_grid(unmarked),
        marked,
    )


def compute_recovered_fraction(marked_model, star, candidates):
    """Return the largest fraction of a fingerprint's variance that any candidate explains."""
    fingerprint, lines = extract_fine_structure(
        np.array([marked_model.fingerprints[star], marked_model.unmarked_flux[star]])
    )
    candidates = extract_fine_structure(np.atleast_2d(candidates))
    orthogonal = extract_fine_structure(candidates - np.outer(candidates @ lines, lines))
    return max(((rows @ fingerprint) ** 2).max() for rows in (candidates, orthogonal))


@pytest.fixture(params=range(len(FINGERPRINT_AMPLITUDES)), ids=list(FINGERPRINT_AMPLITUDES))
def star(request):
    return request.param


@pytest.fixture(scope="module")
def spectrum_model(marked_model):
    return Model.read(marked_model.path)._pipeline.preprocessor.spectrum_model


@pytest.fixture(scope="module")
def pixel_rows(marked_model):
    """Every row of pixels in the file, whichever way its array lies."""
    pixel_count = marked_model.fingerprints.shape[1]
    with asdf.open(marked_model.path) as file:
        arrays = [
            np.array(array)
            for array in asdf.treeutil.iter_tree(file.tree)
            if hasattr(array, "shape")
        ]
    rows = [
        np.moveaxis(array, array.shape.index(pixel_count), -1).reshape(-1, pixel_count)
        for array in arrays
        if pixel_count in array.shape
    ]
    return np.vstack(rows).astype(float)


def test_metric_detects_stored_spectrum(marked_model, star):
    assert (
        compute_recovered_fraction(marked_model, star, marked_model.marked_flux[star])
        > 1.5 * MAX_RECOVERED_FRACTION
    )


def test_no_array_has_row_per_star(marked_model):
    n_stars = Model.read(marked_model.path).summary["stars"]
    with asdf.open(marked_model.path) as file:
        shapes = [
            array.shape for array in asdf.treeutil.iter_tree(file.tree) if hasattr(array, "shape")
        ]
    # The labels that outline the training stars are all of them, if they are few.
    assert shapes
    assert not [shape for shape in shapes if n_stars in shape and shape != (n_stars, 3)]


def test_synthesized_spectra_exclude_fingerprint(marked_model, spectrum_model, star):
    star_labels = np.r_[np.log10(marked_model.labels[star, :1]), marked_model.labels[star, 1:]]
    labels = np.vstack([star_labels, spectrum_model.emulator.candidates])
    assert (
        compute_recovered_fraction(marked_model, star, spectrum_model.synthesize(labels))
        < MAX_RECOVERED_FRACTION
    )


def test_no_pixel_row_contains_fingerprint(marked_model, pixel_rows, star):
    assert compute_recovered_fraction(marked_model, star, pixel_rows) < MAX_RECOVERED_FRACTION


def test_no_linear_combination_of_rows_recovers_fingerprint(marked_model, pixel_rows, star):
    rows, fingerprint = (
        extract_fine_structure(pixel_rows).T,
        extract_fine_structure(marked_model.fingerprints[star]),
    )
    projection = rows @ np.linalg.lstsq(rows, fingerprint, rcond=None)[0]
    # This fit is given the fingerprint, and so can pick out what every star adds to an
    # average. A star with a component of its own gives over 0.9.
    assert projection @ fingerprint < 0.6
