"""The error of Model.sparse() against its number of features, beside the default model's.

STELLARLSU_DATA names the directory of spectra, as for accuracy.py. With --folds, the figures come
from cross-validation on the training stars: use that, never the test stars, to choose settings.
Times are CPU seconds on one thread. --update redraws docs/figures/sparse-features.png.
"""

import time
from typing import NamedTuple

import numpy as np
from doc_tables import FIGURE_DIRECTORY
from matplotlib.figure import Figure
from matplotlib.ticker import ScalarFormatter
from metrics import Evaluation, compute_mae, format_mae_cells
from report import Row, build_parser, format_ratio_cells, run_parts
from stars import LABELS, iter_splits, train_model
from threadpoolctl import threadpool_limits

from stellarlsu import Model

DATA_SET_TITLES = {"lamost": "LAMOST", "miles": "MILES"}
PRESET_FEATURE_COUNT = 153
FEATURE_COUNTS = (10, 20, 40, 80, PRESET_FEATURE_COUNT, 300, 600, 1200, "all")
MAX_MAE_RATIO, MAX_TRAINING_SECONDS = 1.15, 30
AXIS_TITLES = (r"MAE in $T_\mathrm{eff}$ (K)", r"MAE in $\log g$ (dex)", "MAE in [Fe/H] (dex)")
CURVE_COLOR, PRESET_COLOR = "#0072B2", "#D55E00"


class Measurement(NamedTuple):
    feature_count: int
    absolute_errors: np.ndarray
    training_seconds: float

    @property
    def mae(self):
        return compute_mae(self.absolute_errors)[0]


def build_sparse_model(feature_count):
    if feature_count == "all":
        return Model.sparse(selector="none")
    return Model.sparse(selector={"name": "local_stepwise", "n_features_to_select": feature_count})


def measure_model(model, name, splits):
    errors, seconds = [], []
    for train, test in splits:
        start = time.process_time()
        train_model(model, train, name, n_jobs=1)
        seconds.append(time.process_time() - start)
        errors.append(Evaluation.from_predictions([(model, test)], name).absolute_errors)
    features = {feature for label in LABELS for feature in model.features(label)["feature"]}
    return Measurement(len(features), np.concatenate(errors), np.mean(seconds))


def measure_data_set(name, options, curves):
    """Yield a data set's rows, and store the default's and each count's results in ``curves``."""
    splits = list(iter_splits(name, options.folds, options.quick))
    default, measurements = measure_model(Model(), name, splits), {}
    curves[name] = default, measurements
    title = f"Model(), {default.feature_count} features"
    yield Row(title, format_mae_cells(default.absolute_errors))
    for count in [PRESET_FEATURE_COUNT] if options.quick else FEATURE_COUNTS:
        measurements[count] = result = measure_model(build_sparse_model(count), name, splits)
        ratio = result.mae / default.mae
        cells = format_mae_cells(result.absolute_errors) | format_ratio_cells("MAE ratio {}", ratio)
        cells["Training (s)"] = f"{result.training_seconds:.1f}"
        targets = {
            f"{MAX_MAE_RATIO} times the default's MAE": (ratio <= MAX_MAE_RATIO).all(),
            f"{MAX_TRAINING_SECONDS} s": result.training_seconds <= MAX_TRAINING_SECONDS,
        }
        title = f"Model.sparse(), {result.feature_count} features"
        yield Row(title, cells, targets if count == PRESET_FEATURE_COUNT else None)


def plot_curves(curves, path):
    figure = Figure(figsize=(9, 0.4 + 2.5 * len(curves)), layout="constrained")
    axes = figure.subplots(len(curves), len(LABELS), sharex=True, squeeze=False)
    for row_axes, (name, (default, measurements)) in zip(axes, curves.items(), strict=True):
        results, preset = measurements.values(), measurements[PRESET_FEATURE_COUNT]
        counts = [result.feature_count for result in results]
        mae, error = np.stack([compute_mae(result.absolute_errors) for result in results], axis=-1)
        for index, ax in enumerate(row_axes):
            ax.errorbar(
                counts,
                mae[index],
                error[index],
                fmt="o-",
                ms=4,
                color=CURVE_COLOR,
                label="Selected",
            )
            style = {"ms": 13, "color": PRESET_COLOR, "zorder": 3}
            ax.plot(preset.feature_count, preset.mae[index], "*", label="Model.sparse()", **style)
            ax.axhline(default.mae[index], color="0.4", ls="--", label="Model()")
            ax.set(xscale="log", ylabel=AXIS_TITLES[index], title=DATA_SET_TITLES[name])
            ax.xaxis.set_major_formatter(ScalarFormatter())
    for ax in axes[-1]:
        ax.set_xlabel("Features, for all three labels")
    axes[0, -1].legend(frameon=False)
    figure.savefig(path, dpi=110)


def main(arguments=None):
    parser = build_parser(__doc__, DATA_SET_TITLES)
    parser.trial_options.add_argument("--folds", type=int, default=0)
    parser.add_argument("--figure", metavar="FILE", help="where to save the figure")
    options = parser.parse_args(arguments)
    if options.update and options.parts:
        parser.error("--update draws all the data sets: name no PART")
    curves = {}
    names = options.parts or DATA_SET_TITLES
    with threadpool_limits(1):
        parts = {name: measure_data_set(name, options, curves) for name in names}
        run_parts("sparse", parts, options)
    if path := FIGURE_DIRECTORY / "sparse-features.png" if options.update else options.figure:
        plot_curves(curves, path)


if __name__ == "__main__":
    main()
