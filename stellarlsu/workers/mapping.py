"""Selecting threads, processes or a cluster for a run."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import chain
from numbers import Integral
from typing import Any

from stellarlsu.errors import InputError
from stellarlsu.numerics.threads import count_available_cores, limit_cores, thread_map
from stellarlsu.workers.cluster import map_on_cluster, open_client
from stellarlsu.workers.processes import map_on_processes

# A process takes about as long to start as this many files take to read.
FILES_PER_PROCESS = 1250


class Workers:
    """The cores or the cluster of one run. Get them from `open_workers`."""

    def __init__(self, n_jobs: int, client: Any, exit_stack: ExitStack) -> None:
        self.n_jobs, self._client, self._exit_stack = n_jobs, client, exit_stack

    def map[Item, Result](
        self,
        function: Callable[[Item], Result],
        items: Iterable[Item],
        count_files: Callable[[Item], int] = lambda item: 0,
    ) -> Iterator[Result]:
        """Yield results in order, with a bounded read-ahead of items.

        The function may be large: it is sent once to each worker. ``count_files`` counts the files
        that an item reads. Reading holds the GIL, so many files are mapped on processes, and arrays
        in memory on threads.
        """
        results = self._iter_results(function, iter(items), count_files)
        return self._exit_stack.enter_context(closing(results))

    def _iter_results[Item, Result](
        self,
        function: Callable[[Item], Result],
        items: Iterator[Item],
        count_files: Callable[[Item], int],
    ) -> Generator[Result]:
        if self._client is not None:
            yield from map_on_cluster(self._client, function, items)
            return
        head, file_count = [], 0
        for item in items if self.n_jobs > 1 else ():
            head.append(item)
            file_count += count_files(item)
            if not count_files(item) or file_count >= FILES_PER_PROCESS * self.n_jobs:
                break
        process_count = min(self.n_jobs, file_count // FILES_PER_PROCESS)
        if process_count > 1:
            yield from map_on_processes(function, chain(head, items), process_count)
        else:
            yield from thread_map(function, chain(head, items), self.n_jobs)


@contextmanager
def open_workers(n_jobs: int | None = None, client: Any = None) -> Iterator[Workers]:
    """Yield workers, and cancel their remaining tasks when the block ends.

    ``n_jobs`` is the number of local cores for everything in the block, by default all.
    ``client`` is a Dask client, which stays open, or a scheduler's address.
    """
    if n_jobs is not None and (not isinstance(n_jobs, Integral) or n_jobs == 0):
        raise InputError(f"n_jobs cannot be {n_jobs!r}. Give a number of cores, or None for all.")
    with ExitStack() as exit_stack:
        if client is not None:
            client = exit_stack.enter_context(open_client(client))
        core_count = count_available_cores() if n_jobs is None or n_jobs < 0 else int(n_jobs)
        exit_stack.enter_context(limit_cores(core_count))
        yield Workers(core_count, client, exit_stack)
