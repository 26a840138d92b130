"""A thread-pool map, and limits on the number of cores and of BLAS threads."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

# Just below the 32 MiB up to which glibc adapts its mmap threshold.
_MALLOC_THRESHOLD_BYTES = 30 * 2**20

_core_limit: ContextVar[int | None] = ContextVar("core_limit", default=None)


def count_available_cores() -> int:
    """Count the cores that this thread may use: the `limit_cores` value, or the process's."""
    return _core_limit.get() or os.process_cpu_count() or 1


@contextmanager
def limit_cores(n_cores: int) -> Iterator[None]:
    """Limit the default thread count of `thread_map` to ``n_cores``, and BLAS to one thread."""
    token = _core_limit.set(n_cores)
    try:
        with limit_blas_threads():
            yield
    finally:
        _core_limit.reset(token)


def limit_blas_threads() -> AbstractContextManager[None]:
    """Limit BLAS to one thread, so that its rounding does not depend on the number of cores."""
    return _get_blas_limiter().limit_threads()


def thread_map[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], n_jobs: int | None = None
) -> Iterator[Result]:
    """Yield ``function(item)`` in order, with bounded prefetch. ``n_jobs=None`` uses all cores."""
    _raise_malloc_thresholds()
    n_cores = count_available_cores()
    n_threads = n_cores if n_jobs is None or n_jobs < 0 else n_jobs
    with limit_blas_threads():
        if n_threads == 1:
            yield from map(function, items)
            return
        cores_per_thread = max(1, n_cores // n_threads)
        with ThreadPoolExecutor(
            n_threads, initializer=_initialize_thread, initargs=(cores_per_thread,)
        ) as pool:
            yield from pool.map(function, items, buffersize=2 * n_threads)


@cache
def _raise_malloc_thresholds() -> None:
    """Make glibc reuse the arrays of one chunk for the next, instead of unmapping them.

    Page faults on fresh arrays can cost several times the arithmetic on them. Freeing a mapped
    block raises the mmap threshold to its size, and the trim threshold to twice that (mallopt(3)).
    The block is never written, so it uses no physical memory.
    """
    np.empty(_MALLOC_THRESHOLD_BYTES, np.uint8)


def _initialize_thread(n_cores: int) -> None:
    _core_limit.set(n_cores)
    _set_thread_counts(_get_blas_limiter().thread_local_libraries)


class _BlasLimiter:
    """A limit on BLAS threads that any threads may acquire and release, in any order.

    MKL and OpenMP builds keep a thread-local limit. Other libraries have a process-wide limit,
    which is reference counted here.
    """

    def __init__(self) -> None:
        # SciPy bundles a second BLAS, which must be loaded to be found.
        import_module("scipy.linalg")
        libraries = ThreadpoolController().select(user_api="blas").lib_controllers
        self.thread_local_libraries = list(filter(_has_thread_local_limit, libraries))
        self._global_libraries = [
            library for library in libraries if library not in self.thread_local_libraries
        ]
        self._lock = threading.Lock()
        self._reference_count = 0
        self._original_counts: list[int] = []

    @contextmanager
    def limit_threads(self) -> Iterator[None]:
        """Limit every library to one thread inside the block."""
        thread_local_counts = _set_thread_counts(self.thread_local_libraries)
        with self._lock:
            if not self._reference_count:
                self._original_counts = _set_thread_counts(self._global_libraries)
            self._reference_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._reference_count -= 1
                if not self._reference_count:
                    _set_thread_counts(self._global_libraries, self._original_counts)
            _set_thread_counts(self.thread_local_libraries, thread_local_counts)


def _has_thread_local_limit(library: Any) -> bool:
    is_openmp = getattr(library, "threading_layer", None) == "openmp"
    return library.internal_api == "mkl" or (library.internal_api == "openblas" and is_openmp)


def _set_thread_counts(libraries: list[Any], counts: list[int] | None = None) -> list[int]:
    """Set each library's thread count, by default to 1, and return the previous counts."""
    previous_counts = [library.num_threads for library in libraries]
    for library, count in zip(libraries, counts or [1] * len(libraries), strict=True):
        library.set_num_threads(count)
        # Otherwise threadpoolctl lets no other thread restore the count.
        if hasattr(library, "clear_controlling_thread"):
            library.clear_controlling_thread()
    return previous_counts


_limiter_lock = threading.Lock()
_create_blas_limiter = cache(_BlasLimiter)


def _get_blas_limiter() -> _BlasLimiter:
    with _limiter_lock:
        return _create_blas_limiter()
