"""The paper's recipe, beside the same steps in specutils, PyWavelets and scikit-learn."""

import resource
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import astropy.units as u
import numpy as np
import pywt
from scipy.ndimage import gaussian_filter1d
from sklearn.linear_model import LinearRegression
from specutils.manipulation import FluxConservingResampler
from speed_selectors import compute_coefficients, measure_lars_path_seconds
from speed_transforms import shift_with_specutils
from stars import LABELS
from timing import Comparison, build_lamost_stack, measure_seconds

from stellarlsu import Model
from stellarlsu.selectors import LassoLarsBS

GRID = 10 ** (3.581862 + 1e-4 * np.arange(3821)) * u.AA
LEVELS, FEATURE_COUNTS, CANDIDATE_COUNT = (5, 6, 4), (23, 62, 68), 150


def predict_directly(spectra):
    """Predict one star with specutils, PyWavelets and three linear formulas; no errors or flags."""
    flux = FluxConservingResampler()(shift_with_specutils(spectra), GRID).flux.value
    tree = pywt.WaveletPacket(flux / gaussian_filter1d(flux, 60), "sym4", "periodization", 6)
    packets = (np.hstack([node.data for node in tree.get_level(level, "freq")]) for level in LEVELS)
    return [
        values[:count] @ np.ones(count)
        for values, count in zip(packets, FEATURE_COUNTS, strict=True)
    ]


def estimate_direct_selection_seconds(star_count):
    """Time lars_path, and OLS refits at four sizes; sum the refits that elimination would make."""
    X, y = compute_coefficients(star_count)
    sizes = 23, 60, 100, CANDIDATE_COUNT
    times = [measure_seconds(LinearRegression().fit, X[:, :size].copy(), y) for size in sizes]
    round_sizes = np.concatenate(
        [np.arange(count + 1, CANDIDATE_COUNT + 1) for count in FEATURE_COUNTS]
    )
    return 3 * measure_lars_path_seconds(X, y, CANDIDATE_COUNT) + round_sizes @ np.interp(
        round_sizes - 1, sizes, times
    )


def build_paper_model():
    """Return the paper's recipe with `CANDIDATE_COUNT` lasso candidates for every label."""
    selectors = {
        name: LassoLarsBS(count, CANDIDATE_COUNT)
        for name, count in zip(LABELS, FEATURE_COUNTS, strict=True)
    }
    return Model.paper(selector=selectors)


def run_experiment(training_count, warm_up):
    """Train, validate and test in the paper's ratio of 1:1:3. Return seconds and peak GB."""
    train, validation, test = (
        build_lamost_stack(factor * training_count, name="lamost_train", add_noise=True)
        for factor in (1, 1, 3)
    )
    if warm_up:  # Loads the compiled kernels.
        Model.paper().fit(*build_lamost_stack(400))
    start = time.perf_counter()
    build_paper_model().fit(*train, validation=validation).predict(test[0])
    return time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def compare_recipe(options):
    large_count, small_count = (200, 200) if options.quick else (10_000, 1000)
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        seconds, peak_gb = executor.submit(run_experiment, large_count, not options.quick).result()
    title = f"The paper's experiment, {5 * large_count:,} spectra ({peak_gb:.1f} GB with its input)"
    selection_seconds = estimate_direct_selection_seconds(large_count)
    yield Comparison(title, seconds, "direct selection alone", selection_seconds, 100)
    training_set = build_lamost_stack(small_count, name="lamost_train")
    seconds_per_star = measure_seconds(predict_directly, build_lamost_stack(1)[0])
    direct_seconds = small_count * seconds_per_star + estimate_direct_selection_seconds(small_count)
    model = build_paper_model()
    seconds = measure_seconds(model.fit, *training_set)
    yield Comparison(f"Paper fit, {small_count:,}", seconds, "direct", direct_seconds)
    for count in 1, small_count:
        seconds = measure_seconds(model.predict, build_lamost_stack(count)[0])
        yield Comparison(f"Paper predict, {count:,}", seconds, "direct", count * seconds_per_star)
