"""The errors that Li et al. (2015, arXiv:1504.02164) report, beside those of Model.paper().

    python benchmarks/reproduce_li2015.py --figures DIRECTORY
    python benchmarks/reproduce_li2015.py --segue SPECTRA --labels TABLE

The first form uses the LAMOST stars and the model grid in the directory that STELLARLSU_DATA
names; with --update it rewrites the tables and figures of docs/reproducing.rst.
The second runs the paper's own experiment on SDSS/SEGUE spectra with SSPP labels.
"""

from pathlib import Path
from typing import Any, NamedTuple

import astropy.units as u
import click
import numpy as np
from doc_tables import FIGURE_DIRECTORY, update_tables
from matplotlib.figure import Figure
from metrics import compute_mae
from report import Row, format_label_cells
from stars import LABELS, load_stars

from stellarlsu import Model, analysis, evaluate, plots, read_labels
from stellarlsu.analysis.evaluation import align_reference_labels
from stellarlsu.cli import options
from stellarlsu.cli.recipes import build_recipe
from stellarlsu.core.batch import Batch
from stellarlsu.errors import ReadError, StellarLSUError
from stellarlsu.io.finding import find_files
from stellarlsu.io.labels import Labels
from stellarlsu.io.output import OutputFile
from stellarlsu.io.reading import read_batch

# The paper's mean absolute errors: Teff in K and in dex, log g and [Fe/H].
METRIC_NAMES = ("teff", "log_teff", "logg", "feh")
PAPER_SEGUE = "Li et al.: 30,000 SEGUE spectra, SSPP labels", (83, 0.0062, 0.2345, 0.1564)
PAPER_GRID = "Li et al.: 8,500 NEWODF/SPECTRUM spectra", (32, 0.0022, 0.0337, 0.0268)
# The label ranges of the paper's SEGUE sample.
MIN_LABELS, MAX_LABELS = (4088, 1.015, -3.497), (9740, 4.998, 0.268)
# Chosen by cross-validation within the grid's training set.
GRID_OVERRIDES = (
    ("normalize.width", "50000"),
    ("normalize.clip", "none"),
    ("selector.n_candidates", "150"),
)
FIGURE_NAMES = ("accuracy", "features", "searches", "ranges")


class LabeledSpectra(NamedTuple):
    spectra: Any
    labels: Any
    velocity: Any = None


class Experiment(NamedTuple):
    name: str
    description: str
    paper: tuple
    train: LabeledSpectra
    test: LabeledSpectra
    validation: LabeledSpectra | None = None
    overrides: tuple = ()
    synthetic: bool = False

    def build_model(self, **arguments):
        """Return the paper's recipe, with this experiment's parameter overrides."""
        return Model(**(build_recipe("paper", None, {}, dict(self.overrides)) | arguments))


def build_labeled_spectra(data, rows=slice(None)):
    stars = {key: value[rows] for key, value in data.items() if key != "wavelength"}
    pixels = {key: stars.get(key) for key in ("ivar", "mask")}
    spectra = Batch.create(
        data["wavelength"], stars["flux"], velocity=stars.get("rv", 0), medium="vacuum", **pixels
    )
    return LabeledSpectra(spectra, {key: stars[key] for key in (*LABELS, "star") if key in stars})


def build_default_experiments():
    train, test, grid = map(load_stars, ("lamost_train", "lamost_test", "kurucz"))
    title = "LAMOST DR10 spectra, pipeline labels"
    yield Experiment(
        "LAMOST", title, PAPER_SEGUE, build_labeled_spectra(train), build_labeled_spectra(test)
    )
    subsets = build_labeled_spectra(grid, ~grid["test"]), build_labeled_spectra(grid, grid["test"])
    title = "spectra of our noise-free ATLAS9 grid"
    yield Experiment("Our grid", title, PAPER_GRID, *subsets, synthetic=True)
    yield Experiment(
        "Our grid, tuned",
        f"{title}, tuned for it",
        PAPER_GRID,
        *subsets,
        overrides=GRID_OVERRIDES,
        synthetic=True,
    )


def build_segue_experiment(spectra, source, columns, sizes, seed):
    """Draw the three sets at random, with one spectrum of each star in the paper's ranges."""
    labels, table = Labels.load(source, LABELS, columns), read_labels(source, LABELS, columns)
    in_range = ((labels.values >= MIN_LABELS) & (labels.values <= MAX_LABELS)).all(axis=1)
    files, selected_files, used_keys = sorted(find_files(spectra, exclude=[source])), [], set()
    for index in np.random.default_rng(seed).permutation(len(files)):
        try:
            metadata = read_batch(files[index]).metadata
        except ReadError as error:
            click.echo(f"Skipped: {error}", err=True)
            continue
        if len(rows := labels.match(metadata.identifiers)) > 1:
            raise click.UsageError(f"{files[index]} holds many spectra. Give one file for each.")
        star_keys = {
            ("row", rows[0]),
            *(("file", name) for name in metadata.star_names or () if name),
        }
        if labels.groups is not None:
            star_keys.add(("table", labels.groups[rows[0]]))
        if rows[0] >= 0 and in_range[rows[0]] and not star_keys & used_keys:
            used_keys |= star_keys
            selected_files.append(files[index])
        if len(selected_files) == sum(sizes):
            break
    else:
        raise click.UsageError(
            f"Of {len(files):,} files, {len(selected_files):,} are distinct stars within the "
            f"paper's ranges, and {sum(sizes):,} are needed. Add spectra, or lower --sizes."
        )
    velocity = table if "rv" in table.colnames else None
    train, validation, test = (
        LabeledSpectra(subset.tolist(), table, velocity)
        for subset in np.split(np.array(selected_files), np.cumsum(sizes[:2]))
    )
    title, overrides = "of the SDSS files given, with their labels", (("rebin.grid", "sdss"),)
    return Experiment("SEGUE", title, PAPER_SEGUE, train, test, validation, overrides)


def run_experiment(experiment):
    """Print the errors of both selectors; return the paper's model, its estimates and `Row`s."""
    train, test = experiment.train, experiment.test
    direct_selectors = {
        label: {"name": "lasso_lars", "n_features_to_select": step["n_features_to_select"]}
        for label, step in Model.paper().selector.items()
    }
    models = {
        "backward elimination": experiment.build_model(),
        "direct LARS": experiment.build_model(selector=direct_selectors),
    }
    click.echo(
        f"\n{'Mean absolute error':<48}{'Teff (K)':>10}{'(dex)':>9}{'log g':>9}{'[Fe/H]':>9}"
    )
    format_line = "{:<48}{:>10.0f}{:>9.4f}{:>9.4f}{:>9.4f}".format
    click.echo(format_line(experiment.paper[0], *experiment.paper[1]))
    click.echo(f"Ours: {len(test.spectra):,} {experiment.description}")
    tables = []
    for name, model in models.items():
        model.fit(
            *train[:2],
            validation=experiment.validation,
            radial_velocity=train.velocity,
            synthetic=experiment.synthetic,
        )
        tables.append(model.predict(test.spectra, radial_velocity=test.velocity))
        errors = evaluate(tables[-1], test.labels)
        click.echo(
            format_line(f"  {name}", *(errors.loc[column]["MAE"] for column in METRIC_NAMES))
        )
    no_estimate_count = errors.loc["teff"]["no_estimate"]
    click.echo(
        f"Trained on {model.summary['stars']:,}; {no_estimate_count} test spectra have no estimate."
    )
    reference = align_reference_labels(tables[0], test.labels)
    absolute_errors = [
        np.column_stack([abs(table[label].value - reference[label].value) for label in LABELS])
        for table in tables
    ]
    differences = np.subtract(*absolute_errors)
    for label, label_differences in zip(LABELS, differences.T, strict=True):
        click.echo(f"Backward minus direct, {label}: {format_difference(label_differences)}")
    sizes = {
        "Training spectra": f"{len(train.spectra):,}",
        "Test spectra": f"{len(test.spectra):,}",
    }
    rows = [
        Row(f"{experiment.name}: {name}", sizes | format_error_cells(errors))
        for name, errors in zip(models, absolute_errors, strict=True)
    ]
    rows.append(Row(experiment.name, format_error_cells(differences, teff_decimals=1)))
    return models["backward elimination"], tables[0], rows


def format_error_cells(errors, teff_decimals=0):
    return format_label_cells("{}", *compute_mae(errors), decimals=(teff_decimals, 4, 4))


def format_difference(differences):
    """Format the mean paired difference of absolute errors, and test it at two standard errors."""
    mean, error = compute_mae(differences)
    decimals = 1 if error > 0.5 else 4
    better_method = "backward elimination" if mean < 0 else "direct LARS"
    outcome = f"{better_method} is better" if abs(mean) > 2 * error else "not significant"
    return f"{mean:+.{decimals}f} +- {error:.{decimals}f}, {outcome}"


def iter_figures(experiment, model, table):
    """Yield the figures of `FIGURE_NAMES`. The searches use only training stars."""

    def make_axes(size, *shape):
        figure = Figure(size, layout="constrained")
        return figure, figure.subplots(*shape, squeeze=False)

    train, labels = experiment.train, experiment.test.labels
    figure, axes = make_axes((11, 9.5), 3, 3)
    for label, column in zip(LABELS, axes.T, strict=True):
        plots.estimates(table, labels, label, column[0])
        plots.residuals(table, labels, label, column[1])
        plots.residuals(table, labels, label, column[2], against="snr")
    yield figure
    figure, axes = make_axes((15, 9), 3, 3)
    for label, row in zip(LABELS, axes, strict=True):
        plots.rebuilt_features(model, label, row[0])
        plots.subband_map(model, label, row[1])
        plots.subband_shares(model, label, row[2])
    yield figure
    settings = {"recipe": experiment.build_model(), "radial_velocity": train.velocity}
    wavelets = analysis.search_wavelets(*train[:2], **settings)
    counts = analysis.search_feature_count(*train[:2], **settings)
    figure, axes = make_axes((12, 6.5), 2, 3)
    for label, column in zip(LABELS, axes.T, strict=True):
        plots.wavelet_search(wavelets, label, column[0])
        plots.feature_count_search(counts, label, column[1])
    yield figure
    figure, axes = make_axes((8, 4), 1, 1)
    edges = [5200, 6000, 7500] * u.K
    plots.range_features(
        analysis.features_by_range(*train[:2], "teff", edges, **settings), axes[0, 0]
    )
    yield figure


def write_figures(outputs, figures):
    for output, figure in zip(outputs, figures, strict=True):
        with output.write_atomically() as temporary_path:
            figure.savefig(temporary_path, dpi=90)
        click.echo(f"Wrote {output.path}")


@click.command(help=__doc__)
@click.option(
    "--segue", multiple=True, metavar="SPECTRA", help="SDSS files, directories or patterns."
)
@click.option(
    "--labels", metavar="TABLE", help="Their SSPP labels and, if it has them, velocities."
)
@click.option(
    "--column", "columns", multiple=True, callback=options.parse_pairs, metavar="NAME=COLUMN",
    help="The table's column for a label or rv, if its name is unusual. Repeatable.",
)  # fmt: skip
@click.option(
    "--sizes", nargs=3, type=click.IntRange(min=2), default=(10_000, 10_000, 30_000),
    show_default=True, help="The training, validation and test spectra to draw.",
)  # fmt: skip
@click.option("--seed", type=click.IntRange(min=0), default=0, help="The seed of that draw.")
@click.option(
    "--figures", type=click.Path(file_okay=False, path_type=Path),
    help="A directory in which to plot the paper's analyses of the real stars.",
)  # fmt: skip
@click.option("--update", is_flag=True, help="Write the tables and figures into the manual.")
@options.add_overwrite_option
def main(segue, labels, columns, sizes, seed, figures, update, overwrite):
    if bool(segue) != bool(labels):
        raise click.UsageError("--segue and --labels require each other. Give both.")
    if update and (segue or figures):
        raise click.UsageError("--update excludes --segue and --figures.")
    if update:
        figures, overwrite = FIGURE_DIRECTORY, True
    try:
        outputs, all_rows = [], []
        if figures:
            figures.mkdir(parents=True, exist_ok=True)
            keywords = {"inputs": [labels], "spectra": segue or None, "options": None}
            names = (f"{'segue' if segue else 'lamost'}-{name}.png" for name in FIGURE_NAMES)
            outputs = [
                OutputFile(figures / name, overwrite=overwrite, **keywords) for name in names
            ]
        if segue:
            experiments = [build_segue_experiment(segue, labels, columns, sizes, seed)]
        else:
            experiments = build_default_experiments()
        for index, experiment in enumerate(experiments):
            model, table, rows = run_experiment(experiment)
            all_rows += rows
            # Only the first experiment is on real stars.
            if outputs and index == 0:
                write_figures(outputs, iter_figures(experiment, model, table))
    except StellarLSUError as error:
        raise click.ClickException(str(error)) from error
    if update:
        update_tables("li2015", {"errors": all_rows}, write=True)


if __name__ == "__main__":
    main()
