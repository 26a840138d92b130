"""The notice that explains the delay of the first run after installation."""

from collections.abc import Iterator
from contextlib import contextmanager

import click
lazy from numba.core import event

COMPILATION_NOTICE = "Compiling the numerical kernels. Later runs load them from the cache."


@contextmanager
def report_compilation() -> Iterator[None]:
    """Print `COMPILATION_NOTICE` to standard error when numba first compiles a kernel.

    numba emits ``numba:compile`` only on a cache miss. Worker processes need no listener: the
    parent evaluates the first chunk, and so compiles, before they receive any work.
    """

    # Defined here because a module-level subclass would import numba for ``--help``.
    class CompilationListener(event.Listener):
        has_reported = False

        def on_start(self, compile_event: event.Event) -> None:
            # Loading a cached kernel can compile numba's own helpers, which takes milliseconds.
            module_name = compile_event.data["dispatcher"].py_func.__module__ or ""
            if not self.has_reported and module_name.startswith("stellarlsu."):
                self.has_reported = True
                click.echo(COMPILATION_NOTICE, err=True)

        def on_end(self, compile_event: event.Event) -> None:
            pass

    with event.install_listener("numba:compile", CompilationListener()):
        yield
