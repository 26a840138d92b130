"""Progress bars on standard error."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

lazy from rich.console import Console
lazy from rich.progress import MofNCompleteColumn, Progress


@contextmanager
def open_progress_bar(
    description: str, total: int | None, show: bool | None
) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances a bar. With ``show=None``, only a terminal shows it."""
    if not (sys.stderr.isatty() if show is None else show):
        yield lambda steps: None
        return
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(description, total=total)
        yield lambda steps: bar.advance(task, steps)
