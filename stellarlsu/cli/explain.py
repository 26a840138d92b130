"""``stellarlsu explain``."""

from typing import Any

import click
lazy from astropy.table import QTable
lazy from matplotlib.figure import Figure

from stellarlsu.cli import options
from stellarlsu.cli.compilation import report_compilation
from stellarlsu.cli.figures import FigureOutput
lazy from stellarlsu import plots
lazy from stellarlsu.io.labels.names import canonicalize_label
lazy from stellarlsu.model import Model, is_model, locate_model

_MAX_PRINTED_ROWS = 8
_PRINTED_COLUMNS = (
    "line",
    "wavelength",
    "subband",
    "n_features",
    "importance",
    "contribution",
    "observed",
    "covered",
    "lines",
)
_CORRECTION_SOURCES = {
    "from_fit": "the fit",
    "from_calibration": "calibration",
    "from_priors": "the priors",
}
_SUBFIGURE_WIDTH_INCHES, _MARGIN_INCHES, _LABEL_HEIGHT_INCHES = 11, 2.4, 3.3


@click.command("explain")
@click.argument("first_argument", metavar="[MODEL]", required=False)
@click.argument("second_argument", metavar="[SPECTRUM]", required=False)
@click.option("--model", "-m", "model_option", help="An alternative to MODEL. [default: general]")
@click.option("--output", "-o", required=True, metavar="FIGURE", help="A PNG, PDF or SVG to write.")
@click.option(
    "--label", "label_names", multiple=True, help="A label to show. Repeatable. [default: all]"
)
@click.option("--star", metavar="ID", help="The star to select, if SPECTRUM holds several.")
@click.option(
    "--by",
    type=click.Choice(["line", "feature"]),
    default="line",
    help="How to group the contributions. [default: line]",
)
@click.option(
    "--show",
    type=click.Choice(["both", "fit", "contributions"]),
    default="both",
    help="What to draw of a SPECTRUM. [default: both]",
)
@options.add_prior_option
@options.add_spectrum_options
@options.add_overwrite_option
@report_compilation()
def explain_estimates(
    first_argument: str | None,
    second_argument: str | None,
    model_option: str | None,
    output: str,
    label_names: tuple[str, ...],
    star: str | None,
    by: str,
    show: str,
    overwrite: bool,
    **keywords: Any,
) -> None:
    """Plot the fit to one SPECTRUM, and the contribution of its lines to each estimate.

    MODEL is a model file or a bundled model's name. Without a SPECTRUM, the figure shows the
    lines that the model uses.
    """
    model_source, spectrum = _resolve_arguments(first_argument, second_argument, model_option)
    has_star_options = star or keywords["priors"] or keywords["exclude"] is not None
    if spectrum is None and (has_star_options or show == "fit"):
        raise click.UsageError("--star, --show fit, --prior and --exclude need a SPECTRUM.")
    figure_output = FigureOutput(
        output,
        overwrite=overwrite,
        inputs=[locate_model(model_source)],
        spectra=spectrum,
        options=options.build_read_options(keywords),
    )
    figure, model = figure_output.figure, Model.read(model_source)
    labels = list(dict.fromkeys(map(canonicalize_label, label_names))) or list(model.labels)
    paragraphs = []
    if spectrum is None:
        plots.explanation(model, None, labels, figure)
        paragraphs = [_format_model_features(model, label, by) for label in labels]
    else:
        keywords["star"] = star
        fit_figure, contribution_figure = (
            _split_figure(figure, len(labels)) if show == "both" else (figure, figure)
        )
        if show != "contributions":
            plots.fit(model, spectrum, fit_figure, **keywords)
        if show != "fit":
            plots.explanation(model, spectrum, labels, contribution_figure, by=by, **keywords)
            paragraphs = _format_contributions(
                [model.explain(spectrum, label, by=by, **keywords) for label in labels]
            )
    figure_output.write()
    click.echo("\n\n".join([*paragraphs, f"Wrote {output}"]))


def _resolve_arguments(
    first_argument: str | None, second_argument: str | None, model_option: str | None
) -> tuple[str, str | None]:
    """Return the model source and the spectrum. A single positional argument may be either."""
    if model_option is not None:
        if second_argument is not None:
            raise click.UsageError("With --model, give only the SPECTRUM.")
        return model_option, first_argument
    if first_argument is None:
        raise click.UsageError("Give a SPECTRUM, a MODEL, or both.")
    if second_argument is not None or is_model(first_argument):
        return first_argument, second_argument
    return options.DEFAULT_MODEL, first_argument


def _split_figure(figure: Figure, label_count: int) -> Any:
    """Return two subfigures side by side: one for the fit, one for the contributions."""
    height = _MARGIN_INCHES + _LABEL_HEIGHT_INCHES * max(label_count, 2)
    figure.set_size_inches(2 * _SUBFIGURE_WIDTH_INCHES, height)
    return figure.subfigures(1, 2, wspace=0.02)


def _format_model_features(model: Model, label: str, by: str) -> str:
    table = model.features(label, by=by)
    title = f"{table.meta['label']}: {len(model.features(label))} features"
    return "\n".join([title, *_format_top_rows(table)])


def _format_contributions(tables: list[QTable]) -> list[str]:
    """Return one paragraph per label, then a legend of the columns and the star's flags."""
    paragraphs = []
    for table in tables:
        meta, unit = table.meta, table.meta["error"].unit
        mean_value, formula_value, estimate = (
            meta[key].value for key in ("mean_spectrum", "formula", "estimate")
        )
        terms = [f"{formula_value - mean_value:+.3g} from the rows below"]
        terms += [
            f"{meta[key].value:+.3g} from {source}"
            for key, source in _CORRECTION_SOURCES.items()
            if meta[key].value
        ]
        title = (
            f"{meta['label']}: from {mean_value:.4g} for the mean spectrum to {estimate:.4g} {unit}"
        )
        paragraphs.append(
            "\n".join([title.rstrip(), f"  {', '.join(terms)}", *_format_top_rows(table)])
        )
    paragraphs.append(
        "observed: the fraction kept as observed; the spectrum model imputes the remainder.\n"
        "covered: the fraction that the model was fitted to."
    )
    if meta["flags"]:
        paragraphs.append(f"This star is flagged: {', '.join(meta['flags'])}. {meta['reason']}")
    return paragraphs


def _format_top_rows(table: QTable) -> list[str]:
    """Format the first rows and, for a table by line, the final row "the rest"."""
    row_indices = list(range(len(table)))
    remainder_indices = [row_indices.pop()] if "line" in table.colnames else []
    column_names = [name for name in _PRINTED_COLUMNS if name in table.colnames]
    top_rows = table[row_indices[:_MAX_PRINTED_ROWS] + remainder_indices][column_names]
    lines = [line.replace(" nan ", "     ") for line in top_rows.pformat(max_width=-1)]
    if omitted_count := len(row_indices[_MAX_PRINTED_ROWS:]):
        lines.insert(len(lines) - len(remainder_indices), f"... and {omitted_count} smaller")
    return lines
