"""Calibration on a few LAMOST stars: its errors, and their dependence on the number of stars.

    general  `general`, calibrated on 50 stars
    grid     a model of the noise-free grid, before and after calibration on 100 stars
    curves   the MAE against the number of stars, beside a new model, the SVR and The Cannon;
             with --update, docs/figures/calibration.png

STELLARLSU_DATA names the directory of spectra; its parent holds baselines.py. With --validation,
a quarter of the training stars replace the test stars: use that to choose settings.
"""

from pathlib import Path

import numpy as np
from doc_tables import FIGURE_DIRECTORY
from joblib import Memory
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator
from metrics import Evaluation, format_coverage_cells, format_mae_cells
from peers import compute_peer_errors
from report import Row, build_parser, format_label_cells, format_labels, run_parts
from stars import build_stack, get_label_table, iter_splits, select_stars, train_model
from threadpoolctl import threadpool_limits

from stellarlsu import Model

DRAW_COUNT = 10
DRAWS_BY_STAR_COUNT = {10: 5, 20: 3, 50: 3, 100: 2, 300: 1, 1550: 1}
# Training rejects fewer stars, and The Cannon has ten coefficients per pixel.
MIN_TRAINING_STAR_COUNT = 20
AXIS_TITLES = ("Teff (K)", "log g (dex)", "[Fe/H] (dex)")


def draw_stars(stars, star_count, seed):
    """Draw spectra at random, using repeat observations only after every distinct star."""
    order = np.random.default_rng(seed).permutation(len(stars["flux"]))
    first_indices = np.unique(stars["star"][order], return_index=True)[1]
    is_first = np.isin(np.arange(len(order)), first_indices)
    return select_stars(stars, np.concatenate([order[is_first], order[~is_first]])[:star_count])


def evaluate_model(model, test):
    return Evaluation.from_predictions([(model, test)], "lamost")


def calibrate_model(model, stars):
    return model.calibrate(build_stack(stars, "lamost"), get_label_table(stars), progress=False)


def measure_calibration(model, star_count, max_mae, train, test, options):
    yield Row("Uncalibrated", evaluate_model(model, test).format_cells())
    draws = [
        evaluate_model(calibrate_model(model, draw_stars(train, star_count, seed)), test)
        for seed in range(1 if options.quick else DRAW_COUNT)
    ]
    # The draws share their test stars, so the standard error is over stars, of the mean over draws.
    errors = np.nanmean([draw.absolute_errors for draw in draws], axis=0)
    coverages = zip(*(draw.compute_unflagged_coverage() for draw in draws), strict=True)
    cells = {
        **format_mae_cells(errors),
        **format_label_cells("Worst MAE {}", np.max([draw.mae for draw in draws], axis=0)),
        **format_coverage_cells(*(np.mean(values, axis=0) for values in coverages)),
    }
    targets = {f"MAE of {format_labels(max_mae)}": (np.nanmean(errors, axis=0) <= max_mae).all()}
    yield Row(f"Calibrated on {star_count}", cells, targets)


def measure_general(train, test, options):
    model = Model.read("general")
    yield from measure_calibration(model, 50, (105, 0.095, 0.072), train, test, options)


def measure_grid(train, test, options):
    model = train_model(Model(), next(iter_splits("kurucz", quick=options.quick))[0], "kurucz")
    yield from measure_calibration(model, 100, (123, 0.12, 0.11), train, test, options)


def measure_curves(train, test, options):
    general = Model.read("general")
    compute_cached_errors = Memory(options.cache, verbose=0).cache(compute_peer_errors)
    methods = {
        "general, calibrated": lambda stars: (
            evaluate_model(calibrate_model(general, stars), test).mae
        ),
        "new model": lambda stars: evaluate_model(train_model(Model(), stars, "lamost"), test).mae,
        "PCA + SVR": lambda stars: compute_cached_errors("pca_svr", stars, test).mean(axis=0),
        "The Cannon": lambda stars: compute_cached_errors("cannon", stars, test).mean(axis=0),
    }
    draws_by_star_count = {MIN_TRAINING_STAR_COUNT: 1} if options.quick else DRAWS_BY_STAR_COUNT
    curves = {name: {} for name in methods}
    for name, compute_mae in methods.items():
        for star_count, draw_count in draws_by_star_count.items():
            if star_count < MIN_TRAINING_STAR_COUNT and name in ("new model", "The Cannon"):
                continue
            seeds = range(1 if name == "The Cannon" else draw_count)
            mae = np.mean([compute_mae(draw_stars(train, star_count, seed)) for seed in seeds], 0)
            curves[name][min(star_count, len(train["flux"]))] = mae
            yield Row(f"{name}, {star_count} stars", format_label_cells("MAE {}", mae))
    if path := FIGURE_DIRECTORY / "calibration.png" if options.update else options.plot:
        plot_curves(curves, evaluate_model(general, test).mae, path)


def plot_curves(curves, uncalibrated_mae, path):
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    for index, (ax, title) in enumerate(zip(figure.subplots(1, 3), AXIS_TITLES, strict=True)):
        for (name, curve), marker in zip(curves.items(), "os^v", strict=True):
            ax.loglog(
                list(curve), [mae[index] for mae in curve.values()], marker=marker, label=name
            )
        ax.axhline(uncalibrated_mae[index], color="0.4", linestyle=":", label="general, as bundled")
        ax.set(xlabel="Labelled stars", ylabel=f"Mean absolute error in {title}")
        ax.yaxis.set_major_locator(LogLocator(subs=(1, 1.5, 2, 3, 5, 7)))
        for axis in (ax.xaxis, ax.yaxis):
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter("")
    figure.legend(*ax.get_legend_handles_labels(), loc="outside upper center", ncols=5)
    figure.savefig(path, dpi=110)


PARTS = {"general": measure_general, "grid": measure_grid, "curves": measure_curves}


def main(arguments=None):
    parser = build_parser(__doc__, PARTS)
    parser.add_argument("--plot", type=Path, metavar="FIGURE", help="where to save the curves")
    parser.add_argument("--cache", metavar="DIRECTORY", help="where to cache the peers' errors")
    parser.trial_options.add_argument("--validation", action="store_true")
    options = parser.parse_args(arguments)
    train, test = next(iter_splits("lamost", 4 * options.validation, options.quick))
    parts = {name: PARTS[name](train, test, options) for name in options.parts or PARTS}
    with threadpool_limits(1):
        run_parts("calibration", parts, options)


if __name__ == "__main__":
    main()
