"""Time each selector at its defaults on 10,000 x 3,821 simulated spectra, with its peak memory.

Each runs in a new process, whose peak includes the data and the libraries.
"""

import argparse
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np

from stellarlsu.plugins import available, create


def simulate_features(star_count, pixel_count):
    """Make lines whose depths follow 20 latent parameters, at S/N 50, and a label among those."""
    rng = np.random.default_rng(0)
    centers = rng.uniform(0, pixel_count, (600, 1))
    lines = np.exp(-0.5 * ((np.arange(pixel_count) - centers) / rng.uniform(1, 6, (600, 1))) ** 2)
    latent = rng.normal(size=(star_count, 20))
    depths = 0.05 * np.tanh(latent @ (rng.normal(size=(20, 600)) * 0.8 ** np.arange(20)[:, None]))
    X = rng.normal(1, 0.02, (star_count, pixel_count))
    X -= depths @ lines
    return X, latent[:, 5] + rng.normal(0, 0.1, star_count)


def measure_selector(name, shape):
    X, y = simulate_features(*shape)
    start, cpu_seconds = time.perf_counter(), time.process_time()
    feature_count = create("selectors", name).fit(X, y).get_support().sum()
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_seconds
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    return f"{name:22}{feature_count:9}{seconds:10.1f}{cpu_seconds:9.1f}{peak_gb:11.2f}"


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="plugin names; all by default")
    parser.add_argument("--shape", type=int, nargs=2, default=(10_000, 3821))
    options = parser.parse_args(arguments)
    print(f"{'':22} features  wall (s)  CPU (s)  peak (GB)")
    for name in options.names or [entry.name for entry in available("selectors")]:
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            print(pool.submit(measure_selector, name, options.shape).result(), flush=True)


if __name__ == "__main__":
    main()
