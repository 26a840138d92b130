"""The rate of silent failures: estimates with no flag, and a label over 3σ from its reference.

    ordinary      `general` and `lamost` on unperturbed LAMOST stars
    contaminated  the same with a companion, moonlight, nebular lines or a flattened continuum
    unusual       B stars, M dwarfs, very metal-poor stars and RR Lyrae stars
    combined      spectra of several segments
    calibrated    `general`, calibrated on unrepresentative stars
    trained       models of unrepresentative training sets

The flagged fraction and the median Teff error show whether a low rate comes from flagging every
star, or from inflating every error. docs/failures.rst describes each scenario.

STELLARLSU_DATA names the directory of spectra. Choose settings with --validation, which uses
training stars in place of test stars and omits the M dwarfs, which are all test stars. The bundled
models were trained on some of those stars, so their rates are then optimistic.
"""

from collections.abc import Callable
from functools import cache, cached_property, partial
from typing import NamedTuple

import numpy as np
import perturbations
from astropy.table import Table, vstack
from report import Row, build_parser, format_number, run_parts
from stars import (
    LABELS,
    build_stack,
    get_label_array,
    iter_splits,
    load_stars,
    select_stars,
    subsample_stars,
)

from stellarlsu import Model

MODEL_NAMES = ("general", "lamost")
# The errors of the reference labels.
M_DWARF_LABEL_ERROR, GRID_LABEL_ERROR = (60, 0.07, 0.16), (150, 0.3, 0.15)
# No RR Lyrae star is hotter at any phase. The reference [Fe/H] is that of the SDSS pipeline.
RR_LYRAE_MAX_TEFF, RR_LYRAE_FEH_ERROR = 8000, 0.25
VALIDATION_FOLD_COUNT = 3
# The smallest selection, which matters only for the tiny input of --quick.
MIN_STAR_COUNT = 3

read_bundled_model = cache(Model.read)


class Outcome(NamedTuple):
    """A result table, and a mask of the rows whose labels are wrong."""

    table: Table
    is_wrong: np.ndarray

    @property
    def is_flagged(self):
        return np.asarray(self.table["flags"]) != 0

    @property
    def is_silent_failure(self):
        return self.is_wrong & ~self.is_flagged

    def exclude_failures(self, baseline):
        """Drop the stars that are silent failures in ``baseline`` already."""
        return Outcome(*(column[~baseline.is_silent_failure] for column in self))


class Scenario(NamedTuple):
    """``run`` maps a random generator to an `Outcome`. The limits are in percent."""

    title: str
    run: Callable
    max_silent: float = 5
    max_flagged: float | None = None


class DataSets:
    """The stars of one run, each set loaded on first use."""

    def __init__(self, validation=False, quick=False):
        self.validation, self.quick = validation, quick

    def load_split(self, name):
        """Return the (training, evaluation) stars of a data set, from 4000 to 9750 K."""
        return next(iter_splits(name, VALIDATION_FOLD_COUNT if self.validation else 0, self.quick))

    def load_evaluation_stars(self, name):
        stars = load_stars(name)
        return select_stars(stars, stars["test"] != self.validation)

    def select_below(self, stars, values, limit):
        """Return the stars whose ``values`` are below ``limit``."""
        rows = find_rows_below(values, limit, MIN_STAR_COUNT)
        return subsample_stars(select_stars(stars, rows), self.quick)

    def draw_pool_stars(self, rows, count, quick_count, rng):
        """Return a random sample of these ``rows`` of `pool`."""
        size = quick_count if self.quick else count
        return select_stars(self.pool, rng.choice(rows, size, replace=False))

    @cached_property
    def _lamost_split(self):
        return self.load_split("lamost")

    @property
    def pool(self):
        """The LAMOST stars that serve for training, for calibration and as contaminants."""
        return self._lamost_split[0]

    @property
    def lamost(self):
        """The LAMOST stars that are evaluated."""
        return self._lamost_split[1]


def find_rows_below(values, limit, min_count):
    """Return the rows with a value below ``limit``, or at least the ``min_count`` lowest."""
    return np.sort(np.argsort(values)[: max(np.count_nonzero(values < limit), min_count)])


def get_unnamed_labels(stars):
    return {label: stars[label] for label in LABELS}


def compare_labels(table, stars, reference_error=(0, 0, 0)):
    errors = np.hypot(get_label_array(table, "_err"), reference_error)
    absolute_errors = abs(get_label_array(table) - get_label_array(stars))
    return Outcome(table, (absolute_errors > 3 * errors).any(axis=1))


def evaluate_model(model, stars, name="lamost", reference_error=(0, 0, 0)):
    table = model.predict(build_stack(stars, name), progress=False)
    return compare_labels(table, stars, reference_error)


def fit_default_model(stars, **keywords):
    """Train the default recipe, given neither the stars' names nor their velocities."""
    stack = build_stack(stars, "lamost")
    return Model().fit(stack, get_unnamed_labels(stars), progress=False, **keywords)


def run_ordinary(data, model_name, rng):
    return evaluate_model(read_bundled_model(model_name), data.lamost)


def run_contaminated(data, model_name, perturb, rng, dwarfs_only=False):
    model, stars = read_bundled_model(model_name), data.lamost
    if dwarfs_only:
        teff_offset = np.where(stars["logg"] > 3.9, abs(stars["teff"] - 6300), np.inf)
        stars = data.select_below(stars, teff_offset, 700)
    return evaluate_model(model, perturb(stars)).exclude_failures(evaluate_model(model, stars))


def run_b_stars(data, wavelength_range, rng):
    stars = data.load_evaluation_stars("indous")
    stars = data.select_below(stars, -stars["teff"], -10_500)
    stars = perturbations.crop_wavelengths(stars, *wavelength_range)
    return evaluate_model(read_bundled_model("lamost"), stars, "indous")


def run_m_dwarfs(data, wavelength_range, rng):
    stars = subsample_stars(load_stars("lamost_m_dwarfs"), data.quick)
    stars = perturbations.crop_wavelengths(stars, *wavelength_range)
    return evaluate_model(read_bundled_model("general"), stars, "lamost", M_DWARF_LABEL_ERROR)


def run_metal_poor_grid(data, rng):
    stars = data.load_split("kurucz50")[1]
    stars = data.select_below(stars, np.where(stars["teff"] <= 6750, stars["feh"], np.inf), -3.2)
    return evaluate_model(read_bundled_model("general"), stars, "kurucz", GRID_LABEL_ERROR)


def run_rr_lyrae(data, rng):
    stars = subsample_stars(data.load_evaluation_stars("sdss_rr_lyrae"), data.quick)
    table = read_bundled_model("general").predict(build_stack(stars, "sdss"), progress=False)
    is_too_hot = table["teff"].value - 3 * table["teff_err"].value > RR_LYRAE_MAX_TEFF
    feh_error = np.hypot(np.asarray(table["feh_err"]), RR_LYRAE_FEH_ERROR)
    is_wrong_feh = abs(np.asarray(table["feh"]) - stars["feh"]) > 3 * feh_error
    return Outcome(table, is_too_hot | is_wrong_feh)


def run_mismatched_pairs(data, rng):
    """Combine pairs of stars that differ by over 600 K. No single set of labels is then right."""
    teff = data.lamost["teff"]
    candidates = np.argwhere(np.subtract.outer(teff, teff) > 600)
    pairs = rng.permuted(rng.choice(candidates, 3 if data.quick else 40), axis=1)
    table = read_bundled_model("general").predict(
        build_stack(select_stars(data.lamost, pairs.ravel()), "lamost"),
        combine=np.arange(len(pairs)).repeat(2),
        progress=False,
    )
    return Outcome(table, np.ones(len(table), bool))


def run_short_segments(data, rng):
    """Split pixels 400 to 1599 of each star into segments of 10 pixels."""
    rows = rng.permutation(len(data.lamost["flux"]))[: 1 if data.quick else 20]
    stars, starts = select_stars(data.lamost, rows), range(400, 1600, 10)
    stack = build_stack(stars, "lamost")
    table = read_bundled_model("general").predict(
        [stack[:, start : start + 10] for start in starts],
        combine=np.tile(np.arange(len(rows)), len(starts)),
        progress=False,
    )
    return compare_labels(table, stars)


def evaluate_calibrations(data, pool_values, limit, stars, rng, assigned_feh=None):
    """Calibrate `general` on four samples of the pool's stars with a value below ``limit``."""
    general, rows = read_bundled_model("general"), find_rows_below(pool_values, limit, 30)
    baseline, outcomes = evaluate_model(general, stars), []
    for _ in range(1 if data.quick else 4):
        standards = data.draw_pool_stars(rows, 30, 12, rng)
        labels = get_unnamed_labels(standards)
        if assigned_feh is not None:
            labels["feh"] = np.full_like(labels["feh"], assigned_feh)
        model = general.calibrate(build_stack(standards, "lamost"), labels, progress=False)
        outcomes.append(evaluate_model(model, stars).exclude_failures(baseline))
    tables, masks = zip(*outcomes, strict=True)
    return Outcome(vstack(tables, metadata_conflicts="silent"), np.concatenate(masks))


def run_solar_calibration(data, max_abs_feh, assigned_feh, rng):
    abs_feh = abs(data.pool["feh"])
    return evaluate_calibrations(data, abs_feh, max_abs_feh, data.lamost, rng, assigned_feh)


def run_bright_calibration(data, rng):
    faint, snr = data.select_below(data.lamost, data.lamost["snr"], 25), data.pool["snr"]
    return evaluate_calibrations(data, -snr, -np.quantile(snr, 0.95), faint, rng)


def run_dwarf_model(data, rng):
    dwarfs = data.draw_pool_stars(np.flatnonzero(data.pool["logg"] > 3.9), 250, 25, rng)
    giants = data.select_below(data.lamost, data.lamost["logg"], 3.2)
    return evaluate_model(fit_default_model(dwarfs), giants)


def run_unnamed_visits(data, rng):
    stars = data.draw_pool_stars(len(data.pool["flux"]), 60, 25, rng)
    visits = perturbations.simulate_visits(stars, 2 if data.quick else 4, rng)
    return evaluate_model(fit_default_model(visits), data.lamost)


def run_noisy_grid(data, rng, **keywords):
    grid = subsample_stars(data.load_split("kurucz")[0], data.quick, count=25)
    noisy = perturbations.add_noise(grid, grid["flux"].astype(float) / 100, rng)
    return evaluate_model(fit_default_model(noisy, **keywords), data.lamost)


def iter_ordinary(data):
    for name in MODEL_NAMES:
        yield Scenario(f"``{name}``: unperturbed", partial(run_ordinary, data, name), max_flagged=6)


def iter_contaminated(data):
    add_companions = partial(
        perturbations.add_companions, pool=data.pool, fraction=0.35, velocity=150
    )
    add_moonlight = partial(perturbations.add_moonlight, pool=data.pool, fraction=0.2)
    add_emission = partial(perturbations.add_nebular_lines, halpha_peak=0.3)
    normalize = partial(perturbations.normalize_by_running_median, pixel_count=31)
    for name in MODEL_NAMES:
        run = partial(run_contaminated, data, name)
        yield Scenario(f"``{name}``: companion", partial(run, add_companions, dwarfs_only=True), 15)
        yield Scenario(f"``{name}``: moonlight", partial(run, add_moonlight), 15)
        yield Scenario(f"``{name}``: nebular emission", partial(run, add_emission))
        yield Scenario(f"``{name}``: running median", partial(run, normalize))


def iter_unusual(data):
    for low, high in (3700, 9000), (4000, 5500), (5800, 7400):
        run = partial(run_b_stars, data, (low, high))
        yield Scenario(f"``lamost``: B stars, {low} to {high} Å", run)
    for low, high in [] if data.validation else [(3700, 9000), (7000, 9000), (8400, 8800)]:
        run = partial(run_m_dwarfs, data, (low, high))
        yield Scenario(f"``general``: M dwarfs, {low} to {high} Å", run, max_flagged=20)
    yield Scenario("``general``: models of [Fe/H] = −3.5", partial(run_metal_poor_grid, data))
    yield Scenario("``general``: RR Lyrae stars", partial(run_rr_lyrae, data), max_flagged=20)


def iter_combined(data):
    yield Scenario("``general``: two stars combined", partial(run_mismatched_pairs, data))
    yield Scenario("``general``: segments of 10 pixels", partial(run_short_segments, data))


def iter_calibrated(data):
    yield Scenario("Calibrated on solar [Fe/H]", partial(run_solar_calibration, data, 0.08, None))
    yield Scenario("Calibrated on one cluster", partial(run_solar_calibration, data, 0.05, 0))
    yield Scenario("Calibrated on bright stars", partial(run_bright_calibration, data))


def iter_trained(data):
    yield Scenario("Trained on dwarfs: giants", partial(run_dwarf_model, data))
    yield Scenario("Trained on unnamed visits", partial(run_unnamed_visits, data))
    yield Scenario("Trained on a noisy grid", partial(run_noisy_grid, data))
    run = partial(run_noisy_grid, data, synthetic=True)
    yield Scenario("Trained on a noisy grid, declared synthetic", run)


PARTS = {
    "ordinary": iter_ordinary,
    "contaminated": iter_contaminated,
    "unusual": iter_unusual,
    "combined": iter_combined,
    "calibrated": iter_calibrated,
    "trained": iter_trained,
}


def measure_scenario(scenario, seed):
    outcome = scenario.run(np.random.default_rng(seed))
    silent, flagged = 100 * outcome.is_silent_failure.mean(), 100 * outcome.is_flagged.mean()
    cells = {
        "Stars": f"{len(outcome.table):,}",
        "Silent (%)": format_number(silent, 1),
        "Flagged (%)": format_number(flagged, 1),
        "Median Teff error (K)": format_number(np.nanmedian(outcome.table["teff_err"].value), 0),
    }
    targets = {f"at most {scenario.max_silent}% silent": silent <= scenario.max_silent}
    if scenario.max_flagged is not None:
        targets[f"at most {scenario.max_flagged}% flagged"] = flagged <= scenario.max_flagged
    return Row(scenario.title, cells, targets)


def measure_part(name, data, options):
    for scenario in PARTS[name](data):
        if all(word.lower() in scenario.title.lower() for word in options.only):
            yield measure_scenario(scenario, options.seed)


def main(arguments=None):
    parser = build_parser(__doc__, PARTS)
    parser.add_argument("--seed", type=int, default=0, help="of the random samples and the noise")
    parser.add_argument("--validation", action="store_true", help="evaluate on training stars")
    parser.add_argument(
        "--only", nargs="+", default=[], metavar="WORD", help="run the titles with all these words"
    )
    options = parser.parse_args(arguments)
    if options.update and (options.validation or options.seed):
        parser.error("--update excludes --validation and --seed")
    data = DataSets(options.validation, options.quick)
    parts = {name: measure_part(name, data, options) for name in options.parts or PARTS}
    run_parts("challenges", parts, options)


if __name__ == "__main__":
    main()
