"""``stellarlsu evaluate``."""

import click

from stellarlsu.cli import options
from stellarlsu.cli.figures import FigureOutput
lazy from stellarlsu import plots
lazy from stellarlsu.analysis.evaluation import evaluate
lazy from stellarlsu.io.labels import load_table


@click.command("evaluate")
@click.argument("catalog", metavar="CATALOGUE")
@options.add_label_table_options
@click.option("--by", multiple=True, help="Also bin the errors by snr or a label. Repeatable.")
@click.option("--bins", type=click.IntRange(min=1), default=3, help="Bins for --by. [default: 3]")
@click.option(
    "--plot",
    metavar="FIGURE",
    help="A PNG, PDF or SVG to write: residuals, errors in units of sigma, and Kiel diagrams.",
)
@options.add_overwrite_option
def evaluate_catalog(
    catalog: str,
    labels: str,
    columns: dict[str, str],
    by: tuple[str, ...],
    bins: int,
    plot: str | None,
    overwrite: bool,
) -> None:
    """Compare a CATALOGUE with reference labels: ME, MAE and SD of reference minus estimate."""
    figure_output = None
    if plot is not None:
        figure_output = FigureOutput(
            plot, overwrite=overwrite, inputs=[catalog, labels], spectra=None, options=None
        )
    estimates, reference = load_table(catalog), load_table(labels)
    for bin_column in (None, *by):
        table = evaluate(estimates, reference, by=bin_column, bins=bins, columns=columns)
        click.echo("\n".join(table.pformat(max_lines=-1, max_width=-1)) + "\n")
    if unmatched_count := table.meta["unmatched"]:
        click.echo(f"{unmatched_count} of {len(estimates)} spectra match no row of the labels.")
    if "priors" in estimates.colnames:
        click.echo("These estimates had priors, so the errors are not those of the spectra alone.")
    if figure_output is not None:
        plots.evaluation(estimates, reference, figure_output.figure, columns=columns)
        figure_output.write()
        click.echo(f"Wrote {plot}")
