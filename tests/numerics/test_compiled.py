import errno
import runpy

from numba.core import caching

from stellarlsu.numerics.compiled import _hash_sources, kernel


def double_value(value):
    return 2 * value


def test_kernel_runs_without_writable_cache_directory(monkeypatch):
    assert kernel(double_value).stats.cache_path is not None

    def raise_read_only_error(self):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(caching._CacheLocator, "ensure_cache_path", raise_read_only_error)
    compiled = kernel(double_value)
    assert compiled.stats.cache_path is None
    assert compiled(4) == 8


def test_cache_name_depends_on_sibling_modules(tmp_path):
    (tmp_path / "kernels.py").write_text("def get_one():\n    return 1\n")

    def get_cache_name(sibling_source):
        (tmp_path / "sibling.py").write_text(sibling_source)
        # A process hashes each directory once.
        _hash_sources.cache_clear()
        compiled = kernel(runpy.run_path(str(tmp_path / "kernels.py"))["get_one"])
        return compiled._cache._impl.filename_base

    original = get_cache_name("SCALE = 1\n")
    assert get_cache_name("SCALE = 2\n") != original
    assert get_cache_name("SCALE = 1\n") == original
