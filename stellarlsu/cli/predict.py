"""``stellarlsu predict``."""

from typing import Any

import click

from stellarlsu.cli import options
from stellarlsu.cli.compilation import report_compilation
from stellarlsu.cli.figures import FigureOutput
from stellarlsu.cli.terminal import format_results
lazy from stellarlsu import plots
lazy from stellarlsu.io.options import ReadOptions
lazy from stellarlsu.io.output import OutputFile
lazy from stellarlsu.io.star_selection import MultipleStarsError, select_star
lazy from stellarlsu.model import Model, locate_model
lazy from stellarlsu.survey import Summary, predict_survey

EXIT_UNREADABLE_FILES = 3


@click.command("predict")
@click.argument("spectra", nargs=-1, required=True)
@click.option(
    "--model",
    "-m",
    "model_source",
    default=options.DEFAULT_MODEL,
    show_default=True,
    help="A model file, or the name of a bundled model: general, lamost or miles.",
)
@click.option(
    "--output",
    "-o",
    metavar="CATALOGUE",
    help="The .fits, .ecsv, .csv, .vot or .parquet file to write. [default: print the table]",
)
@click.option("--plot", metavar="FIGURE", help="A PNG, PDF or SVG of one star's fit to write.")
@click.option(
    "--keep", multiple=True, metavar="CARD", help="A header card to add as a column. Repeatable."
)
@click.option(
    "--combine",
    is_flag=False,
    flag_value="all",
    metavar="[all|position|star|TABLE]",
    help="Fit spectra together as one star: all of them, by position, by the star that each file "
    "names, or by a table's star column.",
)
@options.add_prior_option
@options.add_spectrum_options
@options.add_execution_options
@options.add_overwrite_option
@report_compilation()
def predict_labels(
    spectra: tuple[str, ...],
    model_source: str,
    output: str | None,
    plot: str | None,
    overwrite: bool,
    **keywords: Any,
) -> None:
    """Estimate the labels of SPECTRA (files, directories, patterns or @list).

    An interrupted run with --output resumes when the same command is repeated. An unreadable
    file gives a flagged row, and the exit status 3.
    """
    figure_output = None
    if plot is not None:
        read_options = options.build_read_options(keywords)
        guard_keywords: dict[str, Any] = {
            "overwrite": overwrite,
            "inputs": [locate_model(model_source)],
            "spectra": spectra,
            "options": read_options,
        }
        figure_output = FigureOutput(plot, **guard_keywords)
        if output is not None:
            # `predict_survey` validates it too, but only after the star is loaded.
            OutputFile(output, **guard_keywords)
        _check_single_star(spectra, read_options)
    if output is None:
        model = Model.read(model_source)
        table, summary = model.predict(list(spectra), **keywords), Summary()
        summary.add_table(table)
        click.echo(format_results(table, model.labels))
    else:
        summary = predict_survey(spectra, model_source, output, overwrite=overwrite, **keywords)
    # The listing of a single star already includes its flags.
    has_flag_counts = summary.flags and summary.rows > 1
    if output is not None or has_flag_counts or summary.skipped or summary.assumed_vacuum:
        click.echo(summary, err=output is None)
    if figure_output is not None:
        read_keywords = options.select_read_keywords(keywords)
        plots.fit(Model.read(model_source), list(spectra), figure_output.figure, **read_keywords)
        figure_output.write()
        click.echo(f"Wrote {plot}", err=output is None)
    if summary.unreadable:
        click.get_current_context().exit(EXIT_UNREADABLE_FILES)


def _check_single_star(spectra: tuple[str, ...], read_options: ReadOptions) -> None:
    """Reject several stars with ``--plot`` before the prediction starts."""
    try:
        select_star(read_options, list(spectra))
    except MultipleStarsError:
        raise click.UsageError(
            "--plot draws one star, but SPECTRA holds several. Give one file, add --combine if "
            "they are all of one star, or use: stellarlsu explain SPECTRA --star ID -o FIGURE"
        ) from None
