"""The output handling that ``train`` and ``calibrate`` share."""

import warnings
from collections.abc import Callable

import click

lazy from stellarlsu.io.output import OutputFile
lazy from stellarlsu.model import Model


def fit_and_write_model(fit_model: Callable[[], Model], output: OutputFile) -> None:
    """Write the model that ``fit_model`` returns, then print its summary and its warnings."""
    with warnings.catch_warnings(record=True, action="default", category=UserWarning) as recorded:
        model = fit_model()
    model.write(output.path, overwrite=output.overwrite)
    click.echo(f"{model}\nWrote {output.path}")
    for warning in recorded:
        click.echo(f"Warning: {warning.message}", err=True)
