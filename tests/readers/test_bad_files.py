import gzip
import lzma
import os
from unittest.mock import Mock

import numpy as np
import pytest
import survey_files as files
from astropy.io import fits
from numpy.testing import assert_array_equal

from stellarlsu.core import fits as core_fits
from stellarlsu.core.batch import Batch
from stellarlsu.errors import PluginError, ReadError
from stellarlsu.io import reading
from stellarlsu.io.reading import read_batch
from stellarlsu.plugins import Reader, registry, source
from stellarlsu.readers import _assembly

WAVELENGTH, FLUX = (
    files.make_log_wavelength(2000),
    np.random.default_rng(0).random(2000).astype("f4"),
)


@pytest.mark.parametrize("name", ["a.fits", "a.fits.gz", "a.fits.bz2"])
@pytest.mark.parametrize("write_file", [files.write_lamost, files.write_sdss])
def test_truncated_file_raises_read_error(tmp_path, write_file, name):
    path = write_file(tmp_path / name, WAVELENGTH, FLUX)
    content = path.read_bytes()
    for size in [*range(20, len(content) - 2880, 997), *range(2880, len(content), 2880)]:
        path.write_bytes(content[:size])
        with pytest.raises(ReadError, match=rf"{name}.*truncated.*again"):
            read_batch(path)


def test_corrupted_header_raises_only_read_error(tmp_path):
    path, rng = files.write_lamost(tmp_path / "a.fits", WAVELENGTH, FLUX), np.random.default_rng(1)
    content, failure_count = path.read_bytes(), 0
    for _ in range(200):
        corrupted = np.frombuffer(content, "u1").copy()
        corrupted[rng.integers(2880, 4400, 4)] = rng.integers(32, 127, 4)
        path.write_bytes(corrupted)
        try:
            read_batch(path, format="lamost")
        except ReadError:
            failure_count += 1
    assert 0 < failure_count < 200


def test_trailing_bytes_are_ignored(tmp_path):
    path = files.write_lamost(tmp_path / "a.fits", WAVELENGTH, FLUX)
    content = path.read_bytes()
    for padded_content in content + b"\n", content + b"junk" * 720:
        path.write_bytes(padded_content)
        assert_array_equal(read_batch(path).flux[0], FLUX)


@pytest.mark.parametrize("offset", [3000, -8, -4], ids=["payload", "crc", "length"])
def test_bit_flip_fails_gzip_checksum(tmp_path, offset):
    path = files.write_lamost(tmp_path / "a.fits.gz", WAVELENGTH, FLUX)
    corrupted = bytearray(path.read_bytes())
    corrupted[offset] ^= 1
    path.write_bytes(corrupted)
    with pytest.raises(ReadError, match="damaged"):
        read_batch(path)


@pytest.mark.parametrize("compress", [gzip.compress, lzma.compress])
def test_concatenated_streams_are_decompressed(tmp_path, monkeypatch, compress):
    content = files.write_lamost(tmp_path / "a.fits", WAVELENGTH, FLUX).read_bytes()
    (tmp_path / "b").write_bytes(
        compress(content[:9000]) + compress(b"") + compress(content[9000:])
    )
    monkeypatch.setattr(source, "_READ_SIZE_BYTES", 1000)
    assert source.Source(tmp_path / "b").data == content


@pytest.mark.parametrize("max_bytes", [10, 20_000, 2**22])
def test_gzip_content_is_independent_of_single_call_limit(tmp_path, monkeypatch, max_bytes):
    content = files.write_lamost(tmp_path / "a.fits", WAVELENGTH, FLUX).read_bytes()
    (tmp_path / "a.gz").write_bytes(gzip.compress(content))
    monkeypatch.setattr(source, "_MAX_SINGLE_CALL_BYTES", max_bytes)
    assert source.Source(tmp_path / "a.gz").data == content


def test_memory_mapped_files_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "_MMAP_THRESHOLD_BYTES", 10)
    np.savetxt(tmp_path / "a.txt", np.c_[WAVELENGTH, FLUX])
    for name in "a.fits", "a.fits.gz":
        files.write_sdss(tmp_path / name, WAVELENGTH, FLUX)
    for path in tmp_path.iterdir():
        assert_array_equal(read_batch(path).flux[0], FLUX)


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "empty"), (gzip.compress(b""), "empty"), (b"\x89PNG\r\n\0\0", "not a spectrum")],
    ids=["empty", "empty gzip", "png"],
)
def test_empty_or_binary_file_is_rejected(tmp_path, content, message):
    (tmp_path / "a.fits").write_bytes(content)
    with pytest.raises(ReadError, match=message):
        read_batch(tmp_path / "a.fits")


def test_missing_path_or_directory_is_rejected(tmp_path):
    with pytest.raises(ReadError, match="No such file"):
        read_batch(tmp_path / "a.fits")
    with pytest.raises(ReadError, match="directory"):
        read_batch(tmp_path)


def test_size_limits_are_enforced(tmp_path, monkeypatch):
    (tmp_path / "oversized").touch()
    os.truncate(tmp_path / "oversized", 5001)
    (tmp_path / "a.gz").write_bytes(gzip.compress(bytes(100_000)))
    np.savetxt(tmp_path / "a.txt", np.c_[np.arange(4000, 7000), np.ones(3000)])
    fits.writeto(tmp_path / "a.fits", FLUX, fits.Header({"CRVAL1": 4e3, "CDELT1": 1.0}))
    for module, constant_name, limit, name, message in [
        (source, "MAX_FILE_BYTES", 5000, "oversized", "on disk"),
        (source, "MAX_DECOMPRESSED_BYTES", 5000, "a.gz", "after decompression"),
        (core_fits, "MAX_VALUES", 500, "a.fits", "above the limit of 500"),
        (_assembly, "MAX_PIXELS", 500, "a.fits", "more than 500 pixels"),
        (_assembly, "MAX_PIXELS", 500, "a.txt", "more than 500 pixels"),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(module, constant_name, limit)
            with pytest.raises(ReadError, match=message):
                read_batch(tmp_path / name)


class CatchAllReader(Reader):
    priority = 1000

    def identify(self, source):
        return True

    def read(self, source):
        return Batch.create([1.0, 2.0], [7.0, 7.0])


class FailingIdentifyReader(CatchAllReader):
    def identify(self, source):
        raise RuntimeError("identify failed")


class NoneReturningReader(CatchAllReader):
    def read(self, source):
        return None


class LocalPluginEntry(registry.PluginEntry):
    def load(self):
        return globals()[self.target]


@pytest.fixture
def register_reader(monkeypatch):
    def register(target):
        entries = [
            *registry.available("readers"),
            LocalPluginEntry("readers", "x", "other", "1", target),
        ]
        monkeypatch.setattr(registry, "available", lambda kind: entries)

    yield register
    reading._log_warning_once.cache_clear()


@pytest.mark.parametrize(
    "target", ["FailingIdentifyReader", "NoneReturningReader", "UndefinedReader"]
)
def test_broken_plugin_is_skipped_and_logged_once(tmp_path, register_reader, caplog, target):
    register_reader(target)
    np.savetxt(tmp_path / "a.txt", np.c_[WAVELENGTH, FLUX])
    for _ in range(2):
        assert_array_equal(read_batch(tmp_path / "a.txt").flux[0], FLUX)
    assert caplog.text.count("other:x") == 1


def test_plugin_ranks_below_survey_readers_and_shadowing_is_logged(
    tmp_path, register_reader, caplog
):
    register_reader("CatchAllReader")
    (tmp_path / "custom").write_bytes(b"\0")
    np.savetxt(tmp_path / "a.txt", np.c_[WAVELENGTH, FLUX])
    assert read_batch(files.write_sdss(tmp_path / "a.fits", WAVELENGTH, FLUX)).flux.size == 2000
    assert read_batch(tmp_path / "custom").info["id"] == ["custom"]
    assert not caplog.text
    assert read_batch(tmp_path / "a.txt").flux.size == 2
    assert "other:x is taking files" in caplog.text
    assert read_batch(tmp_path / "a.txt", format="text").flux.size == 2000


def test_os_error_is_chained_and_memory_error_propagates(tmp_path, register_reader, monkeypatch):
    register_reader("CatchAllReader")
    (tmp_path / "custom").write_bytes(b"\0")
    for error, expected_type in (OSError(5, "I/O error"), ReadError), (MemoryError(), MemoryError):
        monkeypatch.setattr(CatchAllReader, "read", Mock(side_effect=error))
        with pytest.raises(expected_type) as exception_info:
            read_batch(tmp_path / "custom")
        assert error in (exception_info.value, exception_info.value.__cause__)


def test_readers_without_column_support_are_skipped(tmp_path, register_reader):
    register_reader("CatchAllReader")
    path = files.write_lamost(tmp_path / "a.fits", WAVELENGTH, FLUX, 4.0)
    assert (read_batch(path, columns={"flux": "IVAR"}).flux == 4).all()
    with pytest.raises(ReadError, match="fixed layout"):
        read_batch(path, format="lamost", hdu=1)


def test_unknown_format_raises_plugin_error(tmp_path):
    with pytest.raises(PluginError, match="Did you mean 'lamost'"):
        read_batch(tmp_path / "a.fits", format="lamosd")
