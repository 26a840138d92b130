"""Mapping on loky processes, which neither fork a threaded process nor re-run ``__main__``."""

import os
import pickle
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from itertools import islice
from multiprocessing import Pipe
from queue import SimpleQueue
from typing import Any

lazy import cloudpickle
lazy from joblib.externals.loky import ProcessPoolExecutor

from stellarlsu.numerics.threads import limit_cores, thread_map

_WORKER_ENVIRONMENT = {
    **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"),
    # A user's file such as select.py must not shadow a module while a worker starts.
    "PYTHONSAFEPATH": "1",
}

# In a worker: the function that it runs, pickled until its first use.
_worker_function: Any = None


def map_on_processes(
    function: Callable[[Any], Any], items: Iterable[Any], n_jobs: int
) -> Iterator[Any]:
    """Yield results in order, from this process and ``n_jobs - 1`` others.

    A worker gets items once it is ready, so no item waits for one to start. An item that fails
    on a worker is retried in this process, where an error has its original traceback.
    """
    try:
        payload = cloudpickle.dumps(function)
    except pickle.PicklingError, TypeError:
        yield from thread_map(function, items, n_jobs)
        return
    idle_runners: SimpleQueue[Callable[[Any], Any]] = SimpleQueue()
    idle_runners.put(function)

    def register_worker(worker: Any) -> None:
        try:
            worker.submit(_load_function).result()
            idle_runners.put(partial(_run_on_worker, worker))
        except Exception:
            idle_runners.put(function)

    def run_item(item: Any) -> Any:
        runner = idle_runners.get()
        try:
            if runner is not function:
                with suppress(Exception):
                    return runner(item)
            return function(item)
        finally:
            idle_runners.put(runner)

    with ExitStack() as exit_stack:
        parent_pipe, _ = (exit_stack.enter_context(connection) for connection in Pipe(duplex=False))
        startup_pool = exit_stack.enter_context(ThreadPoolExecutor(n_jobs - 1))
        for _ in range(n_jobs - 1):
            # One pool per worker, since a process that dies breaks its whole pool.
            worker = ProcessPoolExecutor(
                1,
                initializer=_initialize_worker,
                initargs=(payload, parent_pipe),
                env=_WORKER_ENVIRONMENT,
            )
            exit_stack.callback(worker.shutdown, kill_workers=True)
            startup_pool.submit(register_worker, worker)
        items = iter(items)
        # While they start, the first item compiles the kernels that they will find in the cache.
        yield from thread_map(function, islice(items, 1), 1)
        yield from thread_map(run_item, items, n_jobs)


def _run_on_worker(worker: Any, item: Any) -> Any:
    return worker.submit(_call_function, item).result()


def _initialize_worker(payload: bytes, parent_pipe: Any) -> None:
    """Make a worker ignore SIGINT, and exit when its parent does."""
    global _worker_function
    _worker_function = payload
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def exit_with_parent() -> None:
        # The parent's end of the pipe closes however the parent exits.
        with suppress(EOFError, OSError):
            parent_pipe.recv_bytes()
        os._exit(0)

    threading.Thread(target=exit_with_parent, daemon=True).start()


def _load_function() -> None:
    global _worker_function
    if isinstance(_worker_function, bytes):
        _worker_function = pickle.loads(_worker_function)


def _call_function(item: Any) -> Any:
    _load_function()  # Loky replaces a worker whose memory has grown.
    with limit_cores(1):
        return _worker_function(item)
