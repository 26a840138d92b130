import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from threadpoolctl import ThreadpoolController, threadpool_limits

import stellarlsu as lsu
from stellarlsu.numerics import threads
from stellarlsu.regressors.ols import OLS
from stellarlsu.simulate import simulate_spectra


@pytest.fixture
def get_blas_thread_counts():
    """Set BLAS to two threads, and yield a function that returns the current thread counts."""
    threads._get_blas_limiter()
    libraries = ThreadpoolController().select(user_api="blas").lib_controllers
    original_counts = threads._set_thread_counts(libraries, [2] * len(libraries))
    yield lambda _=None: {library.num_threads for library in libraries}
    threads._set_thread_counts(libraries, original_counts)


def test_thread_map_limits_blas_from_any_calling_thread(get_blas_thread_counts):
    def run_map(n_jobs):
        with threadpool_limits(2):
            return list(
                threads.thread_map(get_blas_thread_counts, range(3), n_jobs)
            ), get_blas_thread_counts()

    assert run_map(2) == ([{1}] * 3, {2})
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(run_map, 1).result() == ([{1}] * 3, {2})


def test_blas_limit_is_restored_after_interleaved_release(get_blas_thread_counts):
    first, second = threads.limit_blas_threads(), threads.limit_blas_threads()
    with ThreadPoolExecutor(1) as first_pool, ThreadPoolExecutor(1) as second_pool:
        first_pool.submit(first.__enter__).result()
        second_pool.submit(second.__enter__).result()
        first_pool.submit(first.__exit__, None, None, None).result()
        assert second_pool.submit(get_blas_thread_counts).result() == {1}
        second_pool.submit(second.__exit__, None, None, None).result()
        assert first_pool.submit(get_blas_thread_counts).result() == get_blas_thread_counts() == {2}


def test_thread_map_divides_cores_among_threads():
    def count_cores(_):
        return threads.count_available_cores()

    with threads.limit_cores(6):
        assert set(threads.thread_map(count_cores, range(4), 2)) == {3}
        assert set(threads.thread_map(count_cores, range(4))) == {1}


def test_thread_map_preserves_order_and_bounds_prefetch():
    items = iter(range(100))
    results = threads.thread_map(str, items, 2)
    assert next(results) == "0"
    assert next(items) == 5
    assert list(results) == [str(item) for item in range(1, 100) if item != 5]


def test_single_job_training_uses_one_thread(get_blas_thread_counts, monkeypatch):
    observed = set()

    class Spy(OLS):
        def fit(self, X, y):
            worker_threads = threads.thread_map(lambda _: threading.current_thread(), range(4))
            observed.update(get_blas_thread_counts(), worker_threads)
            return super().fit(X, y)

    monkeypatch.setattr(threads, "ThreadPoolExecutor", None)
    selector = {"name": "lasso_lars", "n_features_to_select": 5}
    model = lsu.Model.paper(selector=selector, regressor=Spy())
    model.fit(*simulate_spectra(60), names=["teff"], n_jobs=1)
    assert observed == {1, threading.current_thread()}
    assert get_blas_thread_counts() == {2}
