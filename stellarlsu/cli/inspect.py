"""``stellarlsu inspect``."""

from pathlib import Path
from typing import Any

import click

from stellarlsu.cli import options
from stellarlsu.cli.figures import FigureOutput
lazy from stellarlsu.io.description import describe_file
lazy from stellarlsu.io.reading import read_with_origins
lazy from stellarlsu.plots._raw_spectrum import plot_raw_spectrum


@click.command("inspect")
@click.argument("file")
@click.option("--plot", metavar="FIGURE", help="A PNG, PDF or SVG of the spectrum as read.")
@options.add_file_options
@options.add_overwrite_option
def inspect_file(
    file: str, plot: str | None, overwrite: bool, spectrum_columns: Any, **reader_keywords: Any
) -> None:
    """Print the metadata of a spectrum FILE, and the origin of each field."""
    figure_output = None
    if plot is not None:
        figure_output = FigureOutput(
            plot, overwrite=overwrite, inputs=[file], spectra=None, options=None
        )
    batch, origins = read_with_origins(
        Path(file).expanduser(), columns=spectrum_columns, **reader_keywords
    )
    fields = describe_file(batch, origins)
    name_width = max(len(name) for name, _, _ in fields)
    value_width = max(len(value) for _, value, _ in fields)
    for name, value, origin in fields:
        click.echo(f"{name:{name_width}}  {value:{value_width}}  {origin}".rstrip())
    if figure_output is not None:
        plot_raw_spectrum(batch, figure_output.figure)
        figure_output.write()
        click.echo(f"Wrote {plot}")
