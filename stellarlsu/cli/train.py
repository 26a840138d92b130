"""``stellarlsu train``."""

from typing import Any

import click

from stellarlsu.cli import options
from stellarlsu.cli.compilation import report_compilation
from stellarlsu.cli.model_output import fit_and_write_model
from stellarlsu.cli.recipes import build_recipe
lazy from stellarlsu.io.output import OutputFile
lazy from stellarlsu.model import Model


def _make_edit_option(name: str, help: str) -> options.Decorator:
    return click.option(
        name, multiple=True, callback=options.parse_pairs, metavar="STEP=PLUGIN", help=help
    )


@click.command("train")
@click.argument("spectra", nargs=-1, required=True)
@options.add_label_table_options
@options.add_model_output_option
@click.option(
    "--label",
    "label_names",
    multiple=True,
    help="A label to fit. Repeatable. [default: teff, logg, feh]",
)
@click.option(
    "--preset",
    type=click.Choice(["default", "sparse", "paper"], case_sensitive=False),
    default="default",
    help="The recipe to start from: the most accurate, one with few features, or that of "
    "Li et al. (2015).",
)
@click.option(
    "--recipe",
    type=click.Path(exists=True, dir_okay=False),
    help="A TOML file of steps that override the preset's.",
)
@click.option(
    "--transform",
    "transforms",
    multiple=True,
    help="A transform plugin. Repeat it to list them all, in order.",
)
@_make_edit_option("--before", "Insert a transform before another, such as rest_frame=despike.")
@_make_edit_option("--after", "Insert a transform after another.")
@_make_edit_option("--replace", "Replace one of the recipe's transforms; none removes it.")
@click.option("--selector", help="The selector plugin, or none.")
@click.option("--regressor", help="The regressor plugin.")
@click.option(
    "--set",
    "parameters",
    multiple=True,
    callback=options.parse_pairs,
    metavar="PLUGIN.PARAMETER=VALUE",
    help="Set a plugin's parameter, such as wavelet_packet.level=4. Repeatable.",
)
@click.option(
    "--resamples",
    type=click.IntRange(min=0),
    help="Repeat the selection this many times, to measure its stability.",
)
@click.option(
    "--sample-size",
    type=click.IntRange(min=1),
    help="The maximum number of stars in memory; the others enter only the "
    "regression. [default: 20000]",
)
@click.option(
    "--validation",
    multiple=True,
    metavar="SPECTRA",
    help="Spectra, with labels in the same table, that guide the selector.",
)
@click.option(
    "--synthetic/--real",
    default=None,
    help="Whether the spectra are models or stars. [default: real, unless they look synthetic]",
)
@click.option(
    "--synthetic-source",
    "synthetic_sources",
    multiple=True,
    metavar="NAME",
    help="A library in the table's source column whose spectra are models. Repeatable.",
)
@options.add_spectrum_options
@options.add_execution_options
@options.add_overwrite_option
@report_compilation()
def train_model(
    spectra: tuple[str, ...],
    labels: str,
    output: str,
    label_names: tuple[str, ...],
    preset: str,
    recipe: str | None,
    transforms: tuple[str, ...],
    before: dict[str, str],
    after: dict[str, str],
    replace: dict[str, str],
    selector: str | None,
    regressor: str | None,
    parameters: dict[str, str],
    resamples: int | None,
    sample_size: int | None,
    validation: tuple[str, ...],
    synthetic: bool | None,
    synthetic_sources: tuple[str, ...],
    overwrite: bool,
    **keywords: Any,
) -> None:
    """Train a model on SPECTRA (files, directories, patterns or @list) and their labels."""
    output_file = OutputFile(
        output,
        overwrite=overwrite,
        inputs=[labels, recipe],
        spectra=[*spectra, *validation],
        options=options.build_read_options(keywords),
    )
    overrides = {
        "transforms": list(transforms) or None,
        "before": before or None,
        "after": after or None,
        "replace": replace or None,
        "selector": selector,
        "regressor": regressor,
        "resamples": resamples,
        "sample_size": sample_size,
    }
    model = Model(**build_recipe(preset, recipe, overrides, parameters))
    validation_set = (list(validation), labels) if validation else None
    fit_and_write_model(
        lambda: model.fit(
            list(spectra),
            labels,
            names=label_names or None,
            validation=validation_set,
            synthetic=synthetic_sources or synthetic,
            **keywords,
        ),
        output_file,
    )
