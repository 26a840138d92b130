"""The command line. Library imports are lazy, so ``--help`` loads no scientific package."""

import atexit
import errno
import gc
import warnings
from functools import partial
from typing import Any

import click

from stellarlsu._version import __version__
from stellarlsu.cli.calibrate import calibrate_model
from stellarlsu.cli.demo import run_demo
from stellarlsu.cli.evaluate import evaluate_catalog
from stellarlsu.cli.explain import explain_estimates
from stellarlsu.cli.inspect import inspect_file
from stellarlsu.cli.plugins import list_plugins
from stellarlsu.cli.predict import predict_labels
from stellarlsu.cli.train import train_model
from stellarlsu.errors import StellarLSUError

_EXIT_INTERRUPTED = 130


def _print_warning_once(
    printed: set[str], message: Warning | str, *location: Any, **keywords: Any
) -> None:
    """Replace `warnings.showwarning`: print each message once, without its source location."""
    if str(message) not in printed:
        printed.add(str(message))
        click.echo(f"Warning: {message}", err=True)


class _CommandGroup(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        """Run a command, and report user errors as messages without a traceback."""
        try:
            with warnings.catch_warnings():
                warnings.showwarning = partial(_print_warning_once, set())
                return super().invoke(ctx)
        except StellarLSUError as error:
            raise click.ClickException(str(error)) from error
        except OSError as error:
            if error.errno == errno.EPIPE:
                raise
            is_disk_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            hint = (
                "Free disk space, or write to another disk." if is_disk_full else "Check the path."
            )
            raise click.ClickException(f"{error}. {hint}") from error
        except KeyboardInterrupt as interrupt:
            detail = str(interrupt) or "No partial output was written."
            click.echo(f"\nInterrupted. {detail}", err=True)
            ctx.exit(_EXIT_INTERRUPTED)


@click.group(
    cls=_CommandGroup,
    commands=[
        train_model,
        calibrate_model,
        predict_labels,
        evaluate_catalog,
        explain_estimates,
        inspect_file,
        list_plugins,
        run_demo,
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, prog_name="stellarlsu")
def main() -> None:
    """Estimate Teff, log g and [Fe/H] from stellar spectra."""
    # Frozen objects are skipped by the collections at interpreter exit, which would otherwise
    # traverse all of numba and astropy: about 8% of the time for one file.
    atexit.register(gc.freeze)
