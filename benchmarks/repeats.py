"""Time the search for unnamed repeat observations, and count those that it detects."""

import time

import numpy as np
from report import Row, build_parser, run_parts

from stellarlsu.training.repeats import group_repeats

PIXEL_COUNT = 1000


def simulate_repeats(spectrum_count):
    """Return labels and flux, of which a tenth are noisier copies with labels of their own."""
    rng, star_count = np.random.default_rng(0), 9 * spectrum_count // 10
    labels = rng.uniform(size=(spectrum_count, 3)).astype(np.float32)
    flux = labels @ rng.normal(0, 0.1, (3, PIXEL_COUNT)).astype(np.float32) + 1
    for row in flux:
        row += rng.normal(0, 0.02, PIXEL_COUNT)
    flux[star_count:] = flux[: spectrum_count - star_count]
    for row in flux[star_count:]:
        row += rng.normal(0, 0.005, PIXEL_COUNT)
    return labels, flux


def measure_search(spectrum_counts):
    for count in spectrum_counts:
        labels, flux = simulate_repeats(count)
        start = time.process_time()
        detected_count = count - 1 - group_repeats(np.arange(count), labels, flux, None).max()
        cells = {"Repeats": count // 10, "Detected": detected_count}
        yield Row(f"{count:,} spectra", cells | {"CPU (s)": f"{time.process_time() - start:.2f}"})


def main(arguments=None):
    options = build_parser(__doc__).parse_args(arguments)
    counts = [200] if options.quick else [2_000, 20_000, 200_000]
    run_parts("repeats", {"search": measure_search(counts)}, options)


if __name__ == "__main__":
    main()
