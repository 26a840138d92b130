"""``stellarlsu demo``."""

from pathlib import Path

import click
lazy from matplotlib.figure import Figure

from stellarlsu.cli import options
from stellarlsu.cli.compilation import report_compilation
lazy from stellarlsu import plots
lazy from stellarlsu.analysis.evaluation import evaluate
lazy from stellarlsu.io.output import OutputFile
lazy from stellarlsu.model import Model
lazy from stellarlsu.simulate import simulate_spectra

_OUTPUT_NAMES = ("model.asdf", "stars.ecsv", "estimates.png")


@click.command("demo")
@click.option(
    "--output",
    "-o",
    type=click.Path(file_okay=False, path_type=Path),
    help="The output directory. [default: a new directory named stellarlsu-demo]",
)
@options.add_overwrite_option
@report_compilation()
def run_demo(output: Path | None, overwrite: bool) -> None:
    """Train, predict, evaluate and plot, offline, on simulated spectra."""
    output_directory = output or _find_unused_directory()
    output_directory.mkdir(parents=True, exist_ok=True)
    model_file, catalog_file, figure_file = (
        OutputFile(
            output_directory / name, overwrite=overwrite, inputs=[], spectra=None, options=None
        )
        for name in _OUTPUT_NAMES
    )
    click.echo("These spectra are simulated: the errors below do not apply to real stars.\n")
    model = Model().fit(*simulate_spectra(600))
    click.echo(f"{model}\n")
    spectra, labels = simulate_spectra(200, seed=1)
    table = model.predict(spectra)
    table.meta["simulated"] = True
    click.echo("\n".join(evaluate(table, labels).pformat(max_width=-1)))
    model.write(model_file.path, overwrite=overwrite)
    with catalog_file.write_atomically() as temporary_path:
        table.write(temporary_path)
    figure = Figure(figsize=(12, 4.2), layout="constrained")
    figure.suptitle("Simulated spectra")
    for ax, label in zip(figure.subplots(1, 3), model.labels, strict=True):
        plots.estimates(table, labels, label, ax=ax)
    with figure_file.write_atomically() as temporary_path:
        figure.savefig(temporary_path, dpi=120)
    click.echo(f"\nWrote {', '.join(_OUTPUT_NAMES)} in {output_directory}")


def _find_unused_directory() -> Path:
    directory, suffix = Path("stellarlsu-demo"), 1
    while directory.exists():
        suffix += 1
        directory = Path(f"stellarlsu-demo-{suffix}")
    return directory
