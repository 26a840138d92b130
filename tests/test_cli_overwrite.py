"""No command or function replaces one of its own inputs, even with ``--overwrite``."""

import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

import stellarlsu as lsu
from stellarlsu.cli import main
from stellarlsu.errors import InputError
from stellarlsu.model import locate_model

REFUSAL = "both an input and the output"
INPUT_CONTENTS = {
    "spectra/star.txt": "4000 1.0\n4001 1.1\n4002 0.9\n",
    "validation.txt": "4000 1.1\n4001 1.0\n4002 0.9\n",
    "spectra.list": "spectra/star.txt\n",
    "labels.csv": "file,teff\nstar.txt,5000\n",
    "catalog.csv": "file,teff\nstar.txt,5100\n",
    "priors.csv": "file,logg,logg_err\nstar.txt,4.4,0.1\n",
    "rv.csv": "file,rv\nstar.txt,10\n",
    "groups.csv": "file,star\nstar.txt,1\n",
    "recipe.toml": 'regressor = "ols"\n',
    "model.asdf": "#ASDF 1.0.0\n",
}
TRAIN = "train spectra --labels labels.csv --rv rv.csv --recipe recipe.toml"
CALIBRATE = "calibrate @spectra.list --labels labels.csv --rv rv.csv -m model.asdf"
PREDICT = "predict spectra/*.txt -m model.asdf --rv rv.csv --prior priors.csv --combine groups.csv"
PREDICT_INPUTS = ("spectra/star.txt", "model.asdf", "rv.csv", "priors.csv", "groups.csv")
# Each command ends in its output option.
COMMAND_INPUTS = {
    f"{TRAIN} --validation validation.txt -o": (
        "spectra/star.txt",
        "validation.txt",
        "labels.csv",
        "rv.csv",
        "recipe.toml",
    ),
    f"{CALIBRATE} -o": ("spectra.list", "spectra/star.txt", "labels.csv", "rv.csv", "model.asdf"),
    f"{PREDICT} -o": PREDICT_INPUTS,
    f"{PREDICT} --plot": PREDICT_INPUTS,
    f"{PREDICT} --plot fit.png -o": ("spectra/star.txt",),
    "evaluate catalog.csv --labels labels.csv --plot": ("catalog.csv", "labels.csv"),
    "explain model.asdf spectra/star.txt --rv rv.csv --prior priors.csv -o": (
        "spectra/star.txt",
        "model.asdf",
        "rv.csv",
        "priors.csv",
    ),
    "explain model.asdf -o": ("model.asdf",),
    "inspect spectra/star.txt --plot": ("spectra/star.txt",),
}
WORK_ENTRY_POINTS = (
    "stellarlsu.model.Model.read",
    "stellarlsu.model.Model.fit",
    "stellarlsu.cli.train.build_recipe",
    "stellarlsu.cli.predict.select_star",
    "stellarlsu.cli.evaluate.load_table",
    "stellarlsu.cli.inspect.read_with_origins",
)


def read_directory_tree():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture(autouse=True)
def create_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("spectra").mkdir()
    for name, content in INPUT_CONTENTS.items():
        Path(name).write_text(content)


@pytest.fixture
def forbid_work(monkeypatch):
    for target in WORK_ENTRY_POINTS:
        monkeypatch.setattr(
            target, lambda *_, name=target, **__: pytest.fail(f"{name} ran before the refusal")
        )


@pytest.fixture(params=["same path", "symbolic link", "hard link"])
def make_alias(request):
    """Return a function that gives an output path which refers to an input file."""

    def create_link(input_name, link_name):
        if request.param == "same path":
            return input_name
        link = Path(link_name)
        (link.symlink_to if request.param == "symbolic link" else link.hardlink_to)(input_name)
        return link_name

    return create_link


@pytest.mark.usefixtures("forbid_work")
@pytest.mark.parametrize(
    ("command", "input_name"),
    [(command, name) for command, names in COMMAND_INPUTS.items() for name in names],
)
def test_command_refuses_to_overwrite_input(command, input_name, make_alias):
    output = make_alias(input_name, "link.png" if command.endswith("--plot") else "link.csv")
    original_tree = read_directory_tree()
    result = CliRunner().invoke(main, [*command.split(), output, "--overwrite"])
    assert result.exit_code == 1
    assert REFUSAL in result.stderr
    assert read_directory_tree() == original_tree


@pytest.mark.usefixtures("forbid_work")
@pytest.mark.parametrize("input_name", PREDICT_INPUTS)
def test_predict_survey_refuses_to_overwrite_input(input_name, make_alias):
    output = make_alias(input_name, "link.csv")
    original_tree = read_directory_tree()
    with pytest.raises(InputError, match=REFUSAL):
        lsu.predict_survey(
            Path("spectra").glob("*.txt"),
            Path("model.asdf"),
            output,
            radial_velocity="rv.csv",
            priors="priors.csv",
            combine="groups.csv",
            overwrite=True,
        )
    assert read_directory_tree() == original_tree


@pytest.mark.usefixtures("forbid_work")
def test_calibrate_refuses_to_overwrite_bundled_model():
    bundled_path = locate_model("miles")
    original_content = bundled_path.read_bytes()
    arguments = ["calibrate", "spectra", "--labels", "labels.csv", "-m", "miles", "--overwrite"]
    result = CliRunner().invoke(main, [*arguments, "-o", str(bundled_path)])
    assert REFUSAL in result.stderr
    assert bundled_path.read_bytes() == original_content


def test_overwrite_replaces_copy_of_input():
    shutil.copy("spectra/star.txt", "copy.png")
    arguments = ["inspect", "spectra/star.txt", "--plot", "copy.png", "--overwrite"]
    assert CliRunner().invoke(main, arguments).exit_code == 0
    assert Path("copy.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.usefixtures("forbid_work")
def test_demo_preserves_existing_output():
    result = CliRunner().invoke(main, ["demo", "-o", "."])
    assert "--overwrite" in result.stderr
    assert Path("model.asdf").read_text() == INPUT_CONTENTS["model.asdf"]
