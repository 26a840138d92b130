"""The accuracy of the bundled models, the presets and the peers, each figure beside its target.

Our models are given neither the velocity nor the resolution. Each MAE has its standard error.

    native      the bundled models and the presets on their training instrument
    setups      `miles` on its test stars, through simulated instruments
    general     `general` on Indo-US, on random setups of it, on LAMOST, SDSS and M dwarfs
    telescopes  `general` on observers' files with reference labels
    grid        a model of the noise-free grid, given noise and reddening
    segments    spectra split into arms or orders, against the unsplit spectra
    velocities  measured radial velocities
    convergence the labels' dependence on the solver's starting templates and damping
    headline    the README's table, and with --update docs/figures/default-lamost.png
    peers       ridge, a tuned SVR, a neural network and The Cannon; runs only when named

STELLARLSU_DATA names the directory of spectra; its parent holds baselines.py and setups.py.
With --folds, native, setups, grid and peers retrain and cross-validate on the training stars:
use that, never the test stars, to choose settings.
"""

from dataclasses import replace
from functools import cache

import numpy as np
from astropy.table import Table
from doc_tables import FIGURE_DIRECTORY
from instruments import (
    compute_extinction,
    draw_instrument,
    load_indous,
    observe_stars,
    split_into_segments,
)
from matplotlib.figure import Figure
from metrics import Evaluation, format_mae_cells
from peers import PEER_TITLES, compute_peer_errors
from report import (
    Row,
    build_parser,
    format_label_cells,
    format_labels,
    format_number,
    format_ratio_cells,
    run_parts,
)
from stars import (
    LABELS,
    build_stack,
    get_data_directory,
    get_label_array,
    iter_splits,
    load_reference_script,
    load_stars,
    select_stars,
    subsample_stars,
    train_model,
)

from stellarlsu import Model, plots

DATA_SET_TITLES = {"lamost": "LAMOST", "miles": "MILES", "kurucz50": "Grid at S/N 50"}
# The errors of the reference labels. docs/accuracy.rst gives their sources.
SDSS_LABEL_ERROR = (117, 0.26, np.hypot(0.22, 0.5 / np.sqrt(12)))
M_DWARF_LABEL_ERROR = (51, 0.07, 0.16)
EXPOSURES_PER_STAR, STARS_PER_SETUP = 4, 7
SEGMENTED_STAR_COUNT = 150
CROSS_VALIDATED_PARTS = ("native", "setups", "grid", "peers")

read_bundled_model = cache(Model.read)


def iter_cases(name, options, preset=None):
    """Yield (model, evaluation stars): the data set's bundled model, or a newly trained preset."""
    for train, test in iter_splits(name, options.folds, options.quick):
        if preset or options.folds:
            yield train_model((preset or Model)(), train, name), test
        else:
            yield read_bundled_model(name), test


@cache
def evaluate_on_lamost(model_name, quick):
    stars = subsample_stars(load_stars("lamost_test"), quick)
    return Evaluation.from_predictions([(read_bundled_model(model_name), stars)], "lamost"), stars


@cache
def evaluate_random_setups(quick):
    """Evaluate `general` on Indo-US stars through random instruments; also return velocities."""
    stars, rng = subsample_stars(load_indous(), quick), np.random.default_rng(0)
    star_count = len(stars["flux"])
    setup_count = max(star_count // STARS_PER_SETUP, 1)
    row_groups = [
        rows
        for _ in range(EXPOSURES_PER_STAR)
        for rows in np.array_split(rng.permutation(star_count), setup_count)
    ]
    observations = [
        observe_stars(select_stars(stars, rows), draw_instrument(rng), rng) for rows in row_groups
    ]
    cases = ((read_bundled_model("general"), observed) for observed in observations)
    velocities = np.concatenate([observed["rv"] for observed in observations])
    return Evaluation.from_predictions(cases, "indous"), velocities


def measure_native(options):
    for title, name, preset, max_mae in (
        ("``lamost``", "lamost", None, (90, 0.076, 0.061)),
        ("``Model.sparse()`` on LAMOST", "lamost", Model.sparse, None),
        ("``Model.paper()`` on LAMOST", "lamost", Model.paper, (144, 0.163, 0.126)),
        ("``miles``", "miles", None, (119, 0.243, 0.135)),
        ("``Model.sparse()`` on MILES", "miles", Model.sparse, None),
    ):
        evaluation = Evaluation.from_predictions(iter_cases(name, options, preset), name)
        if preset is None:
            default_mae = evaluation.mae
        cells = evaluation.format_cells()
        if max_mae:
            targets = evaluation.check_mae(max_mae, " (version 0.1.0)")
        else:
            ratio = evaluation.mae / default_mae
            cells |= format_ratio_cells("MAE ratio {}", ratio)
            targets = {"1.15 times the default's MAE": (ratio <= 1.15).all()}
        yield Row(title, cells, targets)
        if (name, preset) == ("lamost", None):
            terciles = np.array_split(np.argsort(evaluation.table["snr"]), 3)
            for rank, rows in zip(("lowest", "middle", "highest"), terciles, strict=True):
                cells = evaluation.select_rows(rows).format_cells()
                yield Row(f"{title}, {rank} third in S/N", cells)


def measure_setups(options):
    script, cases = load_reference_script("setups"), list(iter_cases("miles", options))
    for title, setup in script["SETUPS"].items():
        evaluation = Evaluation.from_predictions(
            (model, script["observe"](stars, **setup)) for model, stars in cases
        )
        if not setup:
            unaltered_mae = evaluation.mae
        ratio, max_ratio = evaluation.mae / unaltered_mae, 1.25 if "snr" in setup else 1.15
        coverage = evaluation.compute_coverage(1)
        targets = {
            "an estimate for every star": not evaluation.no_estimate_count,
            f"{max_ratio} times the MAE as published": (ratio <= max_ratio).all(),
            "68 ± 8% of all stars within 1σ": (abs(coverage - 0.68) <= 0.08).all(),
        }
        cells = evaluation.format_cells() | format_ratio_cells("MAE ratio {}", ratio)
        cells |= format_ratio_cells("{} within 1σ, all stars (%)", 100 * coverage, 0)
        yield Row(title.replace(" A", " Å"), cells, targets)


def measure_general(options):
    model = read_bundled_model("general")
    stars = subsample_stars(load_indous(), options.quick, count=24)
    evaluation = Evaluation.from_predictions([(model, stars)], "indous")
    in_range = (stars["teff"] >= 4000) & (stars["teff"] <= 9750)
    subset = evaluation.select_rows(in_range)
    yield Row("Indo-US, 4000 to 9750 K", subset.format_cells())
    subset = evaluation.select_rows(~in_range)
    relative_error = np.median(subset.absolute_errors[:, 0] / subset.reference[:, 0])
    cells = subset.format_cells() | {"Median relative error in Teff": f"{relative_error:.1%}"}
    yield Row("Indo-US, cooler and hotter", cells, {"3% in Teff": relative_error <= 0.03})
    evaluation = evaluate_random_setups(options.quick)[0]
    yield Row("Indo-US, random setups", evaluation.format_cells(), evaluation.check_coverage())
    evaluation = evaluate_on_lamost("general", options.quick)[0]
    largest_term = np.nanmax(evaluation.absolute_errors[:, 0]) / len(evaluation.reference)
    cells = evaluation.format_cells() | {"Largest term of MAE Teff (K)": f"{largest_term:.0f}"}
    targets = evaluation.check_mae((110, 0.105, 0.075)) | evaluation.check_coverage()
    yield Row("LAMOST", cells, targets)
    for title, name, label_error in (
        ("SDSS stacks", "sdss_stacks", SDSS_LABEL_ERROR),
        ("LAMOST M dwarfs", "lamost_m_dwarfs", M_DWARF_LABEL_ERROR),
    ):
        stars = subsample_stars(load_stars(name), options.quick)
        evaluation = Evaluation.from_predictions([(model, stars)], name)
        evaluation = evaluation._replace(reference_error=label_error)
        _, _, beyond_three_sigma = evaluation.compute_unflagged_coverage()
        target = f"all beyond 3σ flagged, given reference errors of {format_labels(label_error)}"
        targets = {target: not (beyond_three_sigma > 0).any()}
        if name == "lamost_m_dwarfs":
            targets["MAE of 0.15 in [Fe/H]"] = evaluation.mae[2] <= 0.15
        yield Row(title, evaluation.format_cells(), targets)


def measure_telescopes(options):
    files = Table.read(get_data_directory() / "telescopes.csv")
    for file in files[~files["teff"].mask]:
        path = get_data_directory() / "telescopes" / file["file"]
        table = read_bundled_model("general").predict(path)
        reference, estimate = np.array([file[label] for label in LABELS]), get_label_array(table)[0]
        tolerance = (0.05 * reference[0] if reference[0] > 10_000 else 150, 0.3, 0.25)
        cells = {
            **format_label_cells("Reference {}", reference, decimals=(0, 2, 2)),
            **format_label_cells("{}", estimate, get_label_array(table, "_err")[0]),
            "Flags": table["flags"][0],
        }
        is_met = len(table) == 1 and (abs(estimate - reference) <= tolerance).all()
        yield Row(file["what"], cells, {f"one row, within {format_labels(tolerance)}": is_met})


def measure_grid(options):
    cases = []
    for (train, _), (_, test) in zip(
        iter_splits("kurucz", options.folds, options.quick),
        iter_splits("kurucz50", options.folds, options.quick),
        strict=True,
    ):
        transmission = compute_extinction(test["wavelength"], 0.3)
        reddened = {"flux": test["flux"] * transmission, "ivar": test["ivar"] / transmission**2}
        cases.append((train_model(Model(), train, "kurucz"), test | reddened))
    evaluation = Evaluation.from_predictions(cases, "kurucz")
    targets = evaluation.check_mae((25, 0.045, 0.052))
    yield Row("S/N 50, E(B−V) = 0.3", evaluation.format_cells(), targets)


def measure_segments(options):
    for name in "general", "lamost":
        evaluation, stars = evaluate_on_lamost(name, options.quick)
        unsplit = evaluation.table[:SEGMENTED_STAR_COUNT]
        stars = select_stars(stars, slice(SEGMENTED_STAR_COUNT))
        for title, segment_count in ("two arms", 2), ("ten orders", 10):
            segments = split_into_segments(stars, segment_count, np.random.default_rng(0))
            table = read_bundled_model(name).predict(
                [build_stack(segment, "lamost") for segment in segments],
                combine=np.tile(np.arange(len(unsplit)), segment_count),
            )
            shifts = abs(get_label_array(table) - get_label_array(unsplit))
            shifts /= get_label_array(unsplit, "_err")
            median = np.median(shifts, axis=0)
            cells = format_ratio_cells("Median shift {} (σ)", median)
            cells |= format_ratio_cells("{} within 0.5σ (%)", 100 * (shifts <= 0.5).mean(axis=0), 0)
            yield Row(f"``{name}``, {title}", cells, {"a median of 0.5σ": (median <= 0.5).all()})


def build_velocity_row(title, evaluation, reference, max_error=None):
    residuals = evaluation.table["rv"].value - reference
    median_error = np.nanmedian(abs(residuals))
    coverage = np.mean(abs(residuals) <= evaluation.table["rv_err"].value)
    cells = {
        "Median absolute error (km/s)": format_number(median_error, 1),
        "Bias (km/s)": format_number(np.nanmedian(residuals), 1),
        "Within 1σ (%)": format_number(100 * coverage, 0),
    }
    target = f"{max_error} km/s (version 0.1.0)"
    return Row(title, cells, max_error and {target: round(median_error, 1) <= max_error})


def measure_velocities(options):
    for name, max_error in ("lamost", 3.0), ("general", None):
        evaluation, stars = evaluate_on_lamost(name, options.quick)
        yield build_velocity_row(f"``{name}`` on LAMOST", evaluation, stars["rv"], max_error)
    evaluation = Evaluation.from_predictions(iter_cases("miles", options), "miles")
    yield build_velocity_row("``miles`` on MILES", evaluation, 0, 2.9)
    title = "``general`` on Indo-US, random setups"
    yield build_velocity_row(title, *evaluate_random_setups(options.quick))


def measure_convergence(options):
    for name in "lamost", "general":
        evaluation, stars = evaluate_on_lamost(name, options.quick)
        for title, group, change in (
            ("6 starting templates", "search", {"template_count": 6}),
            ("damping 0.7", "solver", {"damping": 0.7}),
        ):
            model = Model.read(name)
            spectrum_model = model._pipeline.preprocessor.spectrum_model
            changed = getattr(spectrum_model.settings, group)._replace(**change)
            spectrum_model.settings = replace(spectrum_model.settings, **{group: changed})
            table = Evaluation.from_predictions([(model, stars)], "lamost").table
            shifts = abs(get_label_array(table) - get_label_array(evaluation.table))
            shifts = (shifts / get_label_array(evaluation.table, "_err")).max(axis=1)
            fraction = np.mean(shifts < 0.1)
            cells = {
                "Under 0.1σ (%)": format_number(100 * fraction, 1),
                "Median shift (σ)": format_number(np.nanmedian(shifts), 3),
            }
            yield Row(f"``{name}``, {title}", cells, {"99% under 0.1σ": fraction >= 0.99})


def measure_headline(options):
    for name, title, star_count in (
        ("general", "``general``, the default", "none"),
        ("lamost", "``lamost``", f"{read_bundled_model('lamost').summary['stars']:,}"),
    ):
        evaluation, stars = evaluate_on_lamost(name, options.quick)
        cells = format_label_cells("{}", evaluation.mae)
        yield Row(title, {"LAMOST training stars": star_count} | cells)
    figure = Figure(figsize=(11, 3.7), layout="constrained")
    for label, ax in zip(LABELS, figure.subplots(1, len(LABELS)), strict=True):
        plots.estimates(evaluation.table, {key: stars[key] for key in LABELS}, label, ax)
    if options.update:
        figure.savefig(FIGURE_DIRECTORY / "default-lamost.png", dpi=110)


def measure_peers(options):
    for name, data_set_title in DATA_SET_TITLES.items():
        splits = list(iter_splits(name, options.folds, options.quick))
        for peer in options.peers:
            errors = np.vstack([compute_peer_errors(peer, *split) for split in splits])
            yield Row(f"{data_set_title}: {PEER_TITLES[peer]}", format_mae_cells(errors))


PARTS = {
    "native": measure_native,
    "setups": measure_setups,
    "general": measure_general,
    "telescopes": measure_telescopes,
    "grid": measure_grid,
    "segments": measure_segments,
    "velocities": measure_velocities,
    "convergence": measure_convergence,
    "headline": measure_headline,
    "peers": measure_peers,
}


def main(arguments=None):
    parser = build_parser(__doc__, PARTS)
    parser.add_argument("--peers", nargs="+", choices=PEER_TITLES, default=list(PEER_TITLES))
    parser.add_argument("--folds", type=int, default=0)
    options = parser.parse_args(arguments)
    allowed_parts = CROSS_VALIDATED_PARTS if options.folds else PARTS
    if options.folds and (options.update or set(options.parts) - set(allowed_parts)):
        parser.error(f"--folds applies only to {', '.join(allowed_parts)}, and excludes --update")
    names = options.parts or [name for name in allowed_parts if name != "peers"]
    run_parts("accuracy", {name: PARTS[name](options) for name in names}, options)


if __name__ == "__main__":
    main()
