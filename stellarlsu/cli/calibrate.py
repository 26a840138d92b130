"""``stellarlsu calibrate``."""

from typing import Any

import click

from stellarlsu.cli import options
from stellarlsu.cli.compilation import report_compilation
from stellarlsu.cli.model_output import fit_and_write_model
lazy from stellarlsu.io.output import OutputFile
lazy from stellarlsu.model import Model, locate_model


@click.command("calibrate")
@click.argument("spectra", nargs=-1, required=True)
@options.add_label_table_options
@options.add_model_output_option
@click.option(
    "--model",
    "-m",
    "model_source",
    default=options.DEFAULT_MODEL,
    show_default=True,
    help="The model to calibrate: a file, or a bundled model's name.",
)
@click.option(
    "--label",
    "label_names",
    multiple=True,
    help="A label to calibrate. Repeatable. [default: those of the model that the table has]",
)
@options.add_spectrum_options
@options.add_execution_options
@options.add_overwrite_option
@report_compilation()
def calibrate_model(
    spectra: tuple[str, ...],
    labels: str,
    output: str,
    model_source: str,
    label_names: tuple[str, ...],
    overwrite: bool,
    **keywords: Any,
) -> None:
    """Adapt a model to the instrument and label scale of ten or more labelled SPECTRA."""
    output_file = OutputFile(
        output,
        overwrite=overwrite,
        inputs=[labels, locate_model(model_source)],
        spectra=spectra,
        options=options.build_read_options(keywords),
    )
    model = Model.read(model_source)
    fit_and_write_model(
        lambda: model.calibrate(list(spectra), labels, names=label_names or None, **keywords),
        output_file,
    )
