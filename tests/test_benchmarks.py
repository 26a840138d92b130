"""Every benchmark and script runs on a tiny input, and fills the manual's tables."""

import runpy
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from stellarlsu import Model
from stellarlsu.cli import main

PROJECT_DIRECTORY = Path(__file__).parents[1]
BENCHMARK_DIRECTORY = PROJECT_DIRECTORY / "benchmarks"
STAR_COUNTS = {
    "lamost_train": 120,
    "lamost_test": 6,
    "miles": 40,
    "kurucz": 40,
    "indous": 50,
    "sdss_stacks": 4,
    "lamost_m_dwarfs": 4,
    "sdss_rr_lyrae": 12,
}
FILE_COUNT = 24
# Each command line, with the optional packages that it needs.
BENCHMARK_COMMANDS = {
    "accuracy --quick --rst": [],
    "accuracy peers --peers ridge --quick": [],
    "calibration general grid --quick --rst": [],
    "calibration curves --quick --plot curves.png": ["TheCannon"],
    "challenges --quick --rst": [],
    "challenges ordinary unusual --only general --validation --seed 1 --quick": [],
    "priors --quick": [],
    "references --quick --rst": [],
    "repeats --quick": [],
    "sparse miles --quick --figure sparse.png": [],
    "speed predict training file survey memory --quick --rst": ["TheCannon"],
    "speed commands python shell growth --quick": [],
    "speed paper transforms --quick": ["spectres"],
    "speed selectors readers --quick": [],
    "survey scale combine --quick --rst": [],
    "survey determinism formats --quick": ["distributed", "pyarrow"],
    "selectors_choice miles wavelets --only vip --count 5 --splits 2": [],
    "selectors_joint --quick --only VIP MultiTaskLasso": [],
    "selectors_peer errors --quick --only VIP": ["n4m"],
    "selectors_peer speed --quick --only VIP": ["n4m"],
    "selectors_scale lasso_lars --shape 50 100": [],
}


@pytest.fixture(scope="module", autouse=True)
def add_benchmarks_to_path():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(BENCHMARK_DIRECTORY)
        yield


@pytest.fixture(scope="module")
def tiny_data_directory(data, tmp_path_factory):
    """A copy of the real data with a few evenly spaced stars of each data set."""
    directory = tmp_path_factory.mktemp("benchmarks") / "data"
    (directory / "lamost_files").mkdir(parents=True)
    for name in "baselines.py", "setups.py":
        if not (data.parent / name).exists():
            pytest.skip(f"{name} is not beside STELLARLSU_DATA")
        shutil.copy(data.parent / name, directory.parent)
    for name in "telescopes", "telescopes.csv", "nir", "literature.csv", "apf.npz":
        (directory / name).symlink_to((data / name).resolve())
    for name, star_count in STAR_COUNTS.items():
        with np.load(data / f"{name}.npz") as archive:
            rows = np.linspace(0, len(archive["feh"]) - 1, star_count, dtype=int)
            stars = {key: archive[key][... if key == "wavelength" else rows] for key in archive}
        np.savez(directory / f"{name}.npz", **stars)
    header, *lines = (data / "lamost_files.csv").read_text().splitlines()[: FILE_COUNT + 1]
    (directory / "lamost_files.csv").write_text("\n".join([header, *lines]))
    for line in lines:
        name = line.split(",")[header.split(",").index("filename")]
        shutil.copy(data / "lamost_files" / name, directory / "lamost_files")
    return directory


@pytest.fixture
def use_tiny_data(tiny_data_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("STELLARLSU_DATA", str(tiny_data_directory))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def reduce_overhead(monkeypatch):
    """Time each call once, start no process, and give the slowest peers few pixels."""
    timing, peers = import_module("timing"), import_module("peers")
    prepare_flux = peers.prepare_flux

    def run_in_process(*arguments, **keywords):
        if arguments[:2] == ("-m", "stellarlsu"):
            result = CliRunner().invoke(main, list(map(str, arguments[2:])), catch_exceptions=False)
            assert result.exit_code == 0, result.output
        return timing.ProcessUsage(seconds=1.0, peak_gb=0.1, stderr="")

    monkeypatch.setattr(peers, "prepare_flux", lambda stars: prepare_flux(stars)[:, ::40])
    monkeypatch.setattr(timing, "TIME_BUDGET_SECONDS", 0)
    monkeypatch.setattr(import_module("speed_commands"), "run_python", run_in_process)
    monkeypatch.setattr(timing, "run_python", run_in_process)
    monkeypatch.setattr("selectors_scale.ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    if find_spec("spectres"):
        monkeypatch.setattr("speed_paper.ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
        for module in map(import_module, ["speed_paper", "speed_transforms"]):
            monkeypatch.setattr(module, "GRID", module.GRID[1000:1200])
    if find_spec("distributed"):
        cluster = partial(
            import_module("distributed").LocalCluster, processes=False, protocol="tcp"
        )
        monkeypatch.setattr("survey.LocalCluster", cluster)


@pytest.fixture
def manual_copy(tmp_path, monkeypatch):
    """Redirect the table updates to an empty project directory."""
    (tmp_path / "docs").mkdir()
    monkeypatch.setattr(import_module("doc_tables"), "PROJECT_DIRECTORY", tmp_path)
    return tmp_path


@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("use_tiny_data", "reduce_overhead")
@pytest.mark.parametrize(
    ("command", "packages"), BENCHMARK_COMMANDS.items(), ids=BENCHMARK_COMMANDS
)
def test_benchmark_runs(command, packages, capsys):
    for package in packages:
        if find_spec(package) is None:
            pytest.skip(f"the peer {package} is not installed")
    name, *arguments = command.split()
    import_module(name).main(arguments)
    output = capsys.readouterr().out
    assert any(character.isdigit() for character in output)
    assert import_module("doc_tables").STALE_ROW_MESSAGE not in output, output
    assert ("csv-table" in output) == ("--rst" in arguments)
    assert all(Path(argument).exists() for argument in arguments if argument.endswith(".png"))


@pytest.mark.usefixtures("use_tiny_data")
def test_slam_benchmark_runs():
    if not any(metadata.distributions(name="astroslam")):
        pytest.skip("the peer astroslam is not installed")
    command = [sys.executable, BENCHMARK_DIRECTORY / "slam.py", "results.csv", "--quick"]
    assert "MAE" in subprocess.check_output(command, text=True)


def test_every_benchmark_has_a_smoke_test():
    paths = BENCHMARK_DIRECTORY.glob("*.py")
    scripts = {path.stem for path in paths if "__main__" in path.read_text(encoding="utf-8")}
    tested = {command.split()[0] for command in BENCHMARK_COMMANDS}
    assert scripts == tested | {"reproduce_li2015", "slam"}
    speed_commands = (command for command in BENCHMARK_COMMANDS if command.startswith("speed "))
    assert set(import_module("speed").PARTS) <= set(" ".join(speed_commands).split())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("use_tiny_data")
def test_scripts_write_model_and_figure(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(PROJECT_DIRECTORY / "scripts")

    def run_script(name, *arguments):
        runpy.run_path(str(PROJECT_DIRECTORY / "scripts" / name))["main"](list(arguments))

    run_script("build_bundled_models.py", "miles", "--resamples", "0", "--output", ".")
    assert Model.read(tmp_path / "miles.asdf").labels == ("teff", "logg", "feh")
    run_script("draw_sun.py", "--output", "sun.png")
    assert (tmp_path / "sun.png").read_bytes().startswith(b"\x89PNG")


def test_general_training_set_excludes_test_stars(data, monkeypatch):
    monkeypatch.syspath_prepend(PROJECT_DIRECTORY / "scripts")
    script = import_module("general_library")
    _, spectra, table = script.build_training_set(held_out=["HD10700"])
    assert sum(len(stack.flux) for stack in spectra) == len(table)
    for stars in map(script.load_library, ("indous", "miles")):
        assert not np.isin(table["star"], [*stars["star"][stars["test"]], "HD10700"]).any()


def test_label_scale_recovers_injected_trend_and_scatter(monkeypatch):
    monkeypatch.syspath_prepend(PROJECT_DIRECTORY / "scripts")
    script, rng = import_module("reference_labels"), np.random.default_rng(0)
    labels = rng.uniform([3.62, 1, -1], [3.68, 3, 0], (300, 3))
    trend, errors = np.outer(labels[:, 1] - 3, [0.004, 0.15, 0]), np.full((300, 3), 1e-3)
    references = dict.fromkeys(script.CATALOGS, np.full(labels.shape, np.nan))
    references["benchmark"] = rng.normal(labels + trend, script.CATALOGS["benchmark"].error)
    fitted = script.fit_corrections(labels, errors, references).trend
    assert ((fitted - trend).std(axis=0) < (0.0015, 0.02, 0.02)).all()
    residuals = rng.normal(0, 0.5, labels.shape)
    systematic = script.fit_systematic_errors(labels, labels, residuals, errors + 0.3)
    np.testing.assert_allclose(np.median(systematic, axis=0), 0.4, rtol=0.2)


def test_run_python_measures_time_and_memory():
    run_python = import_module("timing").run_python
    code = "import os, time; a = b'x' * 10**8; os.write(2, os.environb[b'A']); time.sleep(0.5)"
    usage = run_python("-c", code, sample_memory=True, environment={"A": "value"})
    assert usage.seconds > 0.5
    assert 0.1 < usage.peak_gb < 0.2
    assert usage.stderr == "value"
    with pytest.raises(RuntimeError, match="status 3"):
        run_python("-c", "raise SystemExit(3)")


def test_mae_standard_error_ignores_missing_estimates():
    errors = np.array([[1.0, 1], [3, 3], [np.nan, 5]])
    mae, standard_error = import_module("metrics").compute_mae(errors)
    np.testing.assert_allclose(mae, [2, 3])
    np.testing.assert_allclose(standard_error, [1, 2 / np.sqrt(3)])


def test_update_rewrites_matching_cells_and_reports_others(manual_copy, capsys):
    table = '.. csv-table::\n    :name: {}\n    :header: Model, "A, B", C\n\n{}\nText\n'
    rows = '    "``x``", "{}", "{}"\n    "y", "3", ""\n'
    other_table = table.format("demo-other", rows.format(1, 2))
    markdown = "<!-- table: demo -->\n| | C |\n|---|---|\n| `x` | {} |\n"
    (page := manual_copy / "docs" / "page.rst").write_text(
        table.format("demo-part-view", rows.format(1, 2)) + other_table
    )
    (readme := manual_copy / "README.md").write_text(markdown.format(2))
    row = import_module("report").Row("``x``", {"A, B": "1,000", "C": 7, "D": 0})
    import_module("doc_tables").update_tables("demo", {"part": [row]}, write=True)
    assert page.read_text() == table.format("demo-part-view", rows.format("1,000", 7)) + other_table
    assert readme.read_text() == markdown.format(7)
    assert "Not updated in demo-part-view: y\n" in capsys.readouterr().out
