"""SLAM (Zhang et al. 2020, ApJS 246, 9) on the LAMOST test stars: its errors and time per star.

SLAM needs an old Python and NumPy, so it gets an environment of its own:

    python3.9 -m venv slam-env
    slam-env/bin/pip install astroslam==1.2022.1228.1 "numpy==1.23.*"
    STELLARLSU_DATA=... slam-env/bin/python benchmarks/slam.py results.csv [--quick]

It takes about ten minutes on one core. Each star's estimates are appended to the CSV file,
and a second run resumes from there.

SLAM spends its time calling one support vector machine for each pixel. Every 25th star is estimated
that way, and timed. For the others the same sums are taken as one matrix product, which saves an
hour; the timed stars are estimated both ways, to show that the results agree.
"""

import argparse
import contextlib
import io
import os
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from unittest.mock import patch

import numpy as np
from scipy.ndimage import gaussian_filter1d

LABELS = ("teff", "logg", "feh")
SPEED_OF_LIGHT = 299792.458
# The blue arm, which holds most of the lines, at LAMOST's own step.
GRID = 10 ** np.arange(np.log10(3850), np.log10(5800), 1e-4)
CONTINUUM_SIGMA_PIXELS = 60
SVR_SETTINGS = {"C": 10, "epsilon": 0.05, "gamma": 0.1}
TIMING_INTERVAL = 25


def load_stars(split: str, count: int | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the flux and inverse variance, at rest and over a smooth continuum, and the labels."""
    stars = dict(np.load(Path(os.environ["STELLARLSU_DATA"]) / f"lamost_{split}.npz"))
    # The continuum is found on a longer grid, so that it has no edge at the red end.
    grid = 10 ** (np.log10(GRID[0]) + 1e-4 * np.arange(len(GRID) + 4 * CONTINUUM_SIGMA_PIXELS))
    flux, ivar = [], []
    for index in range(len(stars["flux"][:count])):
        valid_mask = (stars["ivar"][index] > 0) & (stars["mask"][index] == 0)
        observed = grid * (1 + stars["rv"][index] / SPEED_OF_LIGHT)
        rest_flux = np.interp(
            observed, stars["wavelength"][valid_mask], stars["flux"][index, valid_mask]
        )
        continuum = gaussian_filter1d(rest_flux, CONTINUUM_SIGMA_PIXELS)
        flux.append(np.clip(rest_flux / continuum, 0, 2))
        ivar.append(
            np.interp(observed, stars["wavelength"], stars["ivar"][index] * valid_mask)
            * continuum**2
        )
    labels = np.column_stack([stars[name][:count] for name in LABELS]).astype(float)
    return np.array(flux)[:, : len(GRID)], np.array(ivar)[:, : len(GRID)], labels


def train_slam(flux: np.ndarray, ivar: np.ndarray, labels: np.ndarray) -> object:
    """Fit SLAM's support vector regression to each pixel."""
    sys.path.remove(str(Path(__file__).resolve().parent))  # This file would shadow the package.
    from slam import Slam
    from slam.model import SlamModel

    # SLAM calls this diagnostic with one argument too many, and no estimate depends on it.
    SlamModel.cross_val_score = lambda *arguments: 0.0
    model = Slam(GRID, flux, ivar, labels)
    model.train_pixels(method="simple", n_jobs=1, verbose=0, **SVR_SETTINGS)
    # SLAM caches this, and would otherwise add it to the first star's time.
    model.training_nmse(1, False)
    return model


def vectorize_prediction(model: object) -> Callable[..., np.ndarray]:
    """Return an equivalent of SLAM's ``predict_spectrum``: all its pixels share one kernel."""
    training_labels = model.tr_labels_scaled
    regressors = [pixel.regressor for pixel in model.sms]
    weights = np.zeros((len(training_labels), len(regressors)))
    for pixel, regressor in enumerate(regressors):
        support = np.flatnonzero(model.sample_weight[:, pixel] > 0)[regressor.support_]
        weights[support, pixel] = regressor.dual_coef_[0]
    intercepts = np.concatenate([regressor.intercept_ for regressor in regressors])

    def predict_spectrum(_: object, labels: np.ndarray, mask: np.ndarray) -> np.ndarray:
        kernel = np.exp(-SVR_SETTINGS["gamma"] * ((training_labels - labels) ** 2).sum(axis=1))
        return np.where(mask, kernel @ weights + intercepts, np.nan)

    return predict_spectrum


def estimate_labels(model: object, flux: np.ndarray, ivar: np.ndarray) -> np.ndarray:
    """Fit one star's labels, starting from those of the nearest training star."""
    with contextlib.redirect_stdout(io.StringIO()):
        initial_labels = model.predict_labels_quick(flux[None], ivar[None])
        return model.predict_labels_multi(initial_labels, flux[None], ivar[None], ivar_eps=1e-6)[0][
            "x"
        ]


def main() -> None:
    """Train, estimate the stars that the results file lacks, and print a summary."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", type=Path, help="the CSV file to write, or to resume")
    parser.add_argument("--quick", action="store_true", help="100 training and 3 test stars")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    flux, ivar, labels = load_stars("test", 3 if options.quick else None)
    if not options.results.exists():
        options.results.write_text(
            ",".join([*LABELS, *(f"timed_{label}" for label in LABELS), "cpu_seconds"]) + "\n"
        )
    completed_count = len(options.results.read_text().splitlines()) - 1
    if completed_count < len(flux):
        start = time.process_time()
        with contextlib.redirect_stdout(io.StringIO()):
            model = train_slam(*load_stars("train", 100 if options.quick else None))
        print(f"Training took {time.process_time() - start:.0f} CPU seconds", flush=True)
        predict_vectorized = vectorize_prediction(model)
    for index in range(completed_count, len(flux)):
        with patch("slam.predict.predict_spectrum", predict_vectorized):
            estimate = estimate_labels(model, flux[index], ivar[index])
        timed_results, start = [np.nan] * 4, time.process_time()
        if index % TIMING_INTERVAL == 0:
            timed_results = [
                *estimate_labels(model, flux[index], ivar[index]),
                time.process_time() - start,
            ]
        with options.results.open("a") as file:
            print(*estimate, *timed_results, sep=",", file=file)
    results = np.loadtxt(options.results, delimiter=",", skiprows=1)
    errors = np.abs(results[:, :3] - labels)
    standard_errors = errors.std(axis=0, ddof=1) / np.sqrt(len(errors))
    timed_results = results[::TIMING_INTERVAL]
    differences = np.abs(timed_results[:, :3] - timed_results[:, 3:6]).max(axis=0)
    for index, label in enumerate(LABELS):
        print(
            f"{label}: MAE {errors[:, index].mean():.4g} +- {standard_errors[index]:.2g} on "
            f"{len(errors)} stars; the two methods differ by at most {differences[index]:.2g}"
        )
    print(f"{timed_results[:, 6].mean():.2f} CPU seconds per star, over {len(timed_results)} stars")


if __name__ == "__main__":
    main()
