"""Wall times through Python and the command line, each beside its target.

These parts measure the speed targets, and run by default:

    predict     prediction on the training instrument and on another, beside The Cannon;
                and two threads against one
    training    each preset on LAMOST, beside a tuned SVR and The Cannon; and calibration
    file        one file by command line, echelle files, and the first run after installing
    survey      10,000 LAMOST files, beside a loop that only reads them with astropy
    memory      the peak memory of training on 200,000 files

These run only when named:

    commands    the other commands, on the files in lamost_files
    python      predict, best_fit, combine, priors, the sparse preset and calibrate, at each size
    shell       the same by command line, on files
    growth      the same with ten times the stars, and with ten times the pixels
    paper       the paper's experiment, beside a direct implementation
    transforms  each transform, beside specutils, spectres, SciPy or PyWavelets
    selectors   the least-squares selectors, beside scikit-learn
    readers     each reader, beside astropy or specutils

It needs STELLARLSU_DATA, the benchmarks extra and an idle machine; paper and transforms need
12 GB of memory. survey.py times larger surveys, and selectors_peer.py the PLS selectors.
"""

from functools import partial

import numpy as np
from peers import measure_cannon_seconds_per_star, run_peer
from report import build_parser, run_parts
from stars import QUICK_TRAINING_STAR_COUNT, load_stars, select_stars, subsample_stars, train_model
from timing import Comparison, build_lamost_stack, build_time_row, measure_seconds
lazy import speed_commands
lazy import speed_features
lazy import speed_paper
lazy import speed_readers
lazy import speed_selectors
lazy import speed_survey
lazy import speed_transforms

from stellarlsu import Model

CANNON_STAR_COUNT = 300
DEFAULT_PARTS = ("predict", "training", "file", "survey", "memory")


def measure_prediction(options):
    count = options.spectra or (4 if options.quick else 5000)
    stack = build_lamost_stack(count, with_velocities=False)[0]
    cannon_rows = slice(20 if options.quick else CANNON_STAR_COUNT)
    cannon_stars = select_stars(load_stars("lamost_train"), cannon_rows)
    cannon_seconds = count * measure_cannon_seconds_per_star(cannon_stars)
    for name, instrument, min_speedup in ("lamost", "its own", 15), ("general", "another", 8):
        predict = partial(Model.read(name).predict, stack, progress=False)
        # Interleaved, so that a change in the machine's load affects both thread counts.
        times = [
            [measure_seconds(predict, n_jobs=thread_count) for thread_count in (1, 2)]
            for _ in range(1 if options.quick else 3)
        ]
        one_thread, two_threads = np.min(times, axis=0)
        title = f"``{name}`` on {instrument} instrument"
        yield Comparison(title, two_threads, "The Cannon", cannon_seconds, min_speedup).to_row(
            count
        )
        title = f"``{name}``, two threads against one"
        yield Comparison(title, two_threads, "one thread", one_thread, 1.8).to_row(count)


def measure_training(options):
    stars = subsample_stars(load_stars("lamost_train"), options.quick, QUICK_TRAINING_STAR_COUNT)
    count = len(stars["flux"])
    if not options.quick:  # Loads the compiled kernels.
        train_model(Model(), select_stars(stars, slice(100)), "lamost")
    seconds = measure_seconds(train_model, Model(), stars, "lamost")
    # A peer trains and predicts in one call. Two test stars make the prediction negligible.
    time_peer = partial(measure_seconds, run_peer, train=stars, test=select_stars(stars, slice(2)))
    title = "Training on LAMOST stars"
    yield Comparison(title, seconds, "The Cannon", time_peer("cannon")).to_row(count, 10)
    title = f"{title}, against the SVR"
    yield Comparison(title, seconds, "a tuned SVR", time_peer("pca_svr")).to_row(count)
    for preset, max_seconds in ("sparse", 30), ("paper", None):
        seconds = measure_seconds(train_model, getattr(Model, preset)(), stars, "lamost")
        yield build_time_row(f"Training the {preset} preset", seconds, count, max_seconds)
    yield speed_features.measure_calibration(20 if options.quick else 100)


# The lambdas defer each import, so that a part needs only its own peers.
PARTS = {
    "predict": measure_prediction,
    "training": measure_training,
    "file": lambda options: speed_commands.measure_single_file(options),
    "survey": lambda options: speed_survey.measure_throughput(options),
    "memory": lambda options: speed_survey.measure_training_memory(options),
    "commands": lambda options: speed_commands.measure_other_commands(options),
    "python": lambda options: speed_features.measure_python_calls(options),
    "shell": lambda options: speed_features.measure_commands(options),
    "growth": lambda options: speed_features.measure_growth(options),
    "paper": lambda options: map(Comparison.to_row, speed_paper.compare_recipe(options)),
    "transforms": lambda options: map(
        Comparison.to_row, speed_transforms.compare_transforms(options)
    ),
    "selectors": lambda options: map(Comparison.to_row, speed_selectors.compare_selectors(options)),
    "readers": lambda options: map(Comparison.to_row, speed_readers.compare_readers(options)),
}


def main(arguments=None):
    parser = build_parser(__doc__, PARTS)
    parser.add_argument("--spectra", type=int, help="for predict; by default 5,000")
    parser.add_argument("--files", type=int, help="for survey, and 20 times it for memory")
    parser.add_argument("--presets", nargs="+", default=["default"], help="for memory")
    parser.add_argument("--sizes", nargs="+", type=int, help="by default 1, 1000 and 50000")
    options = parser.parse_args(arguments)
    options.sizes = options.sizes or ([2] if options.quick else [1, 1000, 50_000])
    parts = {name: PARTS[name](options) for name in options.parts or DEFAULT_PARTS}
    run_parts("speed", parts, options)


if __name__ == "__main__":
    main()
