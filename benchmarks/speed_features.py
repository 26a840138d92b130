"""Each feature at several input sizes, on a simulated spectrograph that no model was tuned for."""

from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from astropy.table import Table
from instruments import Instrument, load_indous, observe_stars
from report import Row
from stars import build_stack, get_label_table, select_stars, train_model
from timing import build_time_row, format_duration, measure_seconds, run_command

from stellarlsu import Model

INSTRUMENT = Instrument(
    4330, 6070, resolving_power=1450, snr=40, response_depth=1, cosmic_ray_count=2
)
VISITS_PER_STAR = 2
# Calibration needs several stars, so its smallest input has this size.
MIN_CALIBRATION_STAR_COUNT = 20
# Further spectra are new exposures of these stars, and further files are hard links.
MAX_LIBRARY_SIZE = 400
MAX_TIME_RATIO = 12


@cache
def load_library():
    stars = load_indous(test=False)
    rows = np.flatnonzero((stars["teff"] > 4000) & (stars["teff"] < 9750))
    return select_stars(stars, np.random.default_rng(0).permutation(rows)[:MAX_LIBRARY_SIZE])


def get_library_size():
    return len(load_library()["flux"])


def observe_library(count, instrument=INSTRUMENT):
    return observe_stars(load_library(), instrument, np.random.default_rng(0), count)


@cache
def train_sparse_model():
    return train_model(Model.sparse(), observe_library(get_library_size()), "indous")


read_general_model = cache(partial(Model.read, "general"))


def make_visit_keys(count):
    """Return a key for each spectrum that groups it with another exposure of its star."""
    exposure_index, star_index = np.divmod(np.arange(count), get_library_size())
    # In a table, an ID of 0 means missing.
    return exposure_index // VISITS_PER_STAR * count + star_index + 1


def build_calibration_call(count, instrument=INSTRUMENT):
    stars = observe_library(max(count, MIN_CALIBRATION_STAR_COUNT), instrument)
    calibrate = read_general_model().calibrate
    return partial(calibrate, build_stack(stars, "indous"), get_label_table(stars))


def build_calls(count, instrument=INSTRUMENT):
    """Return each feature as a function without arguments."""
    general, stars = read_general_model(), observe_library(count, instrument)
    stack = build_stack(select_stars(stars, 0) if count == 1 else stars, "indous")
    return {
        "predict": partial(general.predict, stack),
        "best_fit": partial(general.best_fit, stack),
        "combine": partial(general.predict, stack, combine=make_visit_keys(count)),
        "priors": partial(general.predict, stack, priors={"logg": (stars["logg"], 0.1)}),
        "sparse": partial(train_sparse_model().predict, stack),
        "calibrate": build_calibration_call(count, instrument),
    }


def format_title(feature, count):
    count = max(count, MIN_CALIBRATION_STAR_COUNT) if feature == "calibrate" else count
    return f"{feature}, {count:,} {'spectrum' if count == 1 else 'spectra'}"


def measure_calibration(count):
    seconds = measure_seconds(build_calibration_call(count))
    return build_time_row("``Model.calibrate``", seconds, count, max_seconds=5)


def measure_python_calls(options):
    for count in options.sizes:
        for feature, call in build_calls(count).items():
            yield build_time_row(format_title(feature, count), measure_seconds(call))


def write_files(directory, count):
    """Write FITS tables into ``directory``, and tables of labels and of visits beside it."""
    directory.mkdir()
    stars = observe_library(unique_count := min(count, get_library_size()))
    paths = [directory / f"{index:06d}.fits" for index in range(count)]
    for path, flux, ivar in zip(paths[:unique_count], stars["flux"], stars["ivar"], strict=True):
        columns = {"WAVE_AIR": stars["wavelength"], "FLUX": flux, "IVAR": ivar}
        Table(columns, units={"WAVE_AIR": "AA"}).write(path)
    for index in range(unique_count, count):
        paths[index].hardlink_to(paths[index % unique_count])
    names = {"file": [path.name for path in paths]}
    labels = select_stars(get_label_table(stars), np.arange(count) % unique_count)
    Table(names | labels).write(directory.with_suffix(".labels.csv"))
    Table(names | {"star": make_visit_keys(count)}).write(directory.with_suffix(".visits.csv"))
    return directory


def measure_commands(options):
    with TemporaryDirectory() as name:
        base_directory = Path(name)
        train_sparse_model().write(sparse_path := base_directory / "sparse.asdf")
        get_directory = cache(lambda count: write_files(base_directory / str(count), count))
        for count in options.sizes:
            directory = get_directory(count)
            standards = get_directory(max(count, MIN_CALIBRATION_STAR_COUNT))
            predict = "predict", directory, "-o", base_directory / "stars.fits"
            calibrate = "calibrate", standards, "-o", base_directory / "calibrated.asdf"
            commands = {
                "predict": predict,
                "combine": (*predict, "--combine", directory.with_suffix(".visits.csv")),
                "priors": (*predict, "--prior", "logg=3.5,1"),
                "sparse": (*predict, "--model", sparse_path),
                "calibrate": (*calibrate, "--labels", standards.with_suffix(".labels.csv")),
            }
            if count == 1:  # The command line plots the fit of one star only.
                commands["best_fit"] = *predict, "--plot", base_directory / "fit.png"
            for feature, arguments in commands.items():
                seconds = run_command(*arguments, "--overwrite").seconds
                yield build_time_row(format_title(feature, count), seconds)


def measure_growth(options):
    """Time ten times the stars, and ten times the pixels over the same wavelength range."""
    count = 2 if options.quick else 300
    oversampled = INSTRUMENT._replace(pixels_per_fwhm=10 * INSTRUMENT.pixels_per_fwhm)
    base_seconds = {feature: measure_seconds(call) for feature, call in build_calls(count).items()}
    for dimension, arguments in {"stars": (10 * count,), "pixels": (count, oversampled)}.items():
        for feature, call in build_calls(*arguments).items():
            ratio = measure_seconds(call) / base_seconds[feature]
            yield Row(
                f"{format_title(feature, count)}, then ten times the {dimension}",
                {"Base time": format_duration(base_seconds[feature]), "Ratio": f"{ratio:.1f}"},
                {f"{MAX_TIME_RATIO} times the time": ratio <= MAX_TIME_RATIO},
            )
