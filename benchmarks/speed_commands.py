"""The wall time of single commands in a new process, start-up included."""

from pathlib import Path
from tempfile import TemporaryDirectory

from stars import get_data_directory
from timing import Comparison, build_time_row, run_command, run_python

from stellarlsu.cli.compilation import COMPILATION_NOTICE

BASELINE_STATEMENT = "import specutils"
ECHELLE_FILES = {
    "one HARPS file": "species_sun01_harps.fits",
    "one file of 72 orders": "harps_e2ds.fits",
    "one file of 107 orders": "evega.0039.rs.ec.dispcor.fits",
}


def measure_single_file(options):
    def measure_best_seconds(run, *arguments):
        return min(run(*arguments).seconds for _ in range(1 if options.quick else 5))

    path = min((get_data_directory() / "lamost_files").iterdir())
    seconds = measure_best_seconds(run_command, "predict", path)
    baseline = (
        f"``{BASELINE_STATEMENT}``",
        measure_best_seconds(run_python, "-c", BASELINE_STATEMENT),
    )
    yield Comparison("``predict``, one LAMOST file", seconds, *baseline, 1 / 1.5).to_row(1, 2)
    for title, name in ECHELLE_FILES.items():
        echelle_path = get_data_directory() / "telescopes" / name
        seconds = measure_best_seconds(run_command, "predict", echelle_path)
        yield build_time_row(f"``predict``, {title}", seconds, 1, max_seconds=2)
    with TemporaryDirectory() as empty_cache:
        usage = run_command("predict", path, environment={"NUMBA_CACHE_DIR": empty_cache})
    row = build_time_row("``predict``, the first run after installing", usage.seconds, 1, 20)
    row.targets["one compilation notice"] = usage.stderr.count(COMPILATION_NOTICE) == 1
    yield row


def measure_other_commands(options):
    directory = get_data_directory() / "lamost_files"
    path, labels = min(directory.iterdir()), directory.with_suffix(".csv")
    with TemporaryDirectory() as name:
        output_directory = Path(name)
        catalog = output_directory / "stars.fits"
        commands = {
            "--help": (),
            "plugins": (),
            "inspect": (path,),
            "predict": (directory, "-o", catalog),
            "evaluate": (catalog, "--labels", labels),
            "train": (directory, "--labels", labels, "-o", output_directory / "model.asdf"),
            "explain": ("general", path, "-o", output_directory / "star.png"),
            "demo": ("-o", output_directory / "demo"),
        }
        if options.quick:  # The demo's input has a fixed size, and figures are slow to draw.
            del commands["demo"]
            commands["explain"] += ("--show", "contributions", "--label", "teff")
        for command, arguments in commands.items():
            yield build_time_row(f"``{command}``", run_command(command, *arguments).seconds)
