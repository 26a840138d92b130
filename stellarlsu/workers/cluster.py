"""Mapping a function over items on a Dask cluster."""

import logging
import os
import pickle
import secrets
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from typing import Any

lazy import cloudpickle
lazy import dask
lazy from distributed import KilledWorker

from stellarlsu._version import __version__
from stellarlsu.core.optional import import_optional
from stellarlsu.errors import InputError, StellarLSUError
from stellarlsu.numerics.threads import limit_cores

# Results are consumed in order, so each thread needs queued tasks while a slow one is awaited.
_TASKS_PER_THREAD = 4
# Longer than Dask takes to restart a worker that died.
WORKER_TIMEOUT_SECONDS = 10.0


@contextmanager
def open_client(client: Any) -> Iterator[Any]:
    """Yield the user's Dask client, or one that is connected to an address for this block."""
    distributed = import_optional("distributed", "dask", "Running on a cluster")
    if isinstance(client, distributed.Client):
        yield client
        return
    if not (isinstance(client, str | os.PathLike) and str(client).strip()):
        raise InputError(
            f"client cannot be {client!r}. Give a dask.distributed.Client, or the address of a "
            "scheduler, such as tcp://127.0.0.1:8786."
        )
    try:
        new_client = distributed.Client(str(client), set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot reach a Dask scheduler at {client}: {error}. Check the address, and that "
            "'dask scheduler' is running there."
        ) from error
    with new_client:
        yield new_client


def map_on_cluster(
    client: Any, function: Callable[[Any], Any], items: Iterable[Any]
) -> Iterator[Any]:
    """Yield results in order. Dask reschedules the tasks of a lost worker."""
    key_prefix = f"stellarlsu-{secrets.token_hex(8)}"

    def submit_task(key: str, *call: Any, priority: int = 0) -> Any:
        # The large payload is sent once, so Dask's advice to scatter it does not apply.
        with dask.config.set({"distributed.admin.large-graph-warning-threshold": "4 GiB"}):
            return client.submit(*call, key=key, priority=priority)

    pending: deque[Any] = deque()
    try:
        # Unlike scattered data, a task's result is recomputed if all its workers are lost.
        payload = cloudpickle.dumps(function)
        serialized = submit_task(f"{key_prefix}-state", _SerializedFunction, payload, __version__)
        max_pending = next_refresh_index = 0
        for index, item in enumerate(items):
            if index == next_refresh_index:  # The number of workers can change.
                max_pending = _TASKS_PER_THREAD * max(2, sum(client.nthreads().values()))
                next_refresh_index += max_pending
            pending.append(
                submit_task(
                    f"{key_prefix}-{index}",
                    _run_task,
                    serialized,
                    pickle.dumps(item),
                    priority=-index,
                )
            )
            # The first task runs alone, so that workers that share a cache compile kernels once.
            while len(pending) > (max_pending if index else 0):
                yield _wait_for_result(client, pending.popleft())
        while pending:
            yield _wait_for_result(client, pending.popleft())
    except KilledWorker as error:
        raise StellarLSUError(
            "Several Dask workers died on the same spectra. Look in their logs; if they ran out "
            "of memory, raise --memory-limit."
        ) from error
    except Exception as error:
        if client.status == "running" and not isinstance(error, CancelledError):
            raise
        raise StellarLSUError(
            "The Dask scheduler was lost, or cancelled the work. Check it, and run again."
        ) from error
    finally:
        for future in pending:
            future.release()


def _wait_for_result(client: Any, future: Any) -> Any:
    """Wait for a task, and log a warning if there is no worker to run it."""
    has_warned = False
    while True:
        try:
            return future.result(timeout=WORKER_TIMEOUT_SECONDS)
        except TimeoutError:
            if future.done():  # The task raised it, or finished after the timeout.
                return future.result()
        has_no_workers = not client.nthreads()
        if has_no_workers and not has_warned:
            logging.getLogger("stellarlsu").warning(
                "Waiting for a worker: the Dask scheduler at %s has none. Start one with "
                "'dask worker', or stop this run with Ctrl-C.",
                client.scheduler.address,
            )
        has_warned = has_no_workers


class _SerializedFunction:
    """A function that is transferred as bytes, and unpickled once per worker."""

    def __init__(self, payload: bytes, version: str) -> None:
        self.payload, self.version = payload, version
        self.function: Callable[[Any], Any] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _SerializedFunction, (self.payload, self.version)


def _run_task(serialized: _SerializedFunction, item: bytes) -> Any:
    if serialized.version != __version__:
        raise InputError(
            f"A Dask worker has stellarlsu {__version__}, and this machine has "
            f"{serialized.version}. Install the same version on all of them."
        )
    if serialized.function is None:
        serialized.function = pickle.loads(serialized.payload)
    with limit_cores(1):
        return serialized.function(pickle.loads(item))
