"""Seeded mutation fuzzing of each file format that this package parses itself.

Set STELLARLSU_FUZZ_ROUNDS for a longer run.
"""

import os
import re
import time
import tracemalloc

import numpy as np
import pytest
import survey_files as files
from astropy.io import fits

from stellarlsu.errors import ReadError
from stellarlsu.io.reading import read_batch

ROUND_COUNT = int(os.environ.get("STELLARLSU_FUZZ_ROUNDS", 40))
MAX_SECONDS, MAX_BYTES = 5, 50 * 2**20
WAVELENGTH, FLUX = files.make_log_wavelength(60, 3.7), np.random.default_rng(0).normal(100, 2, 60)
NUMERIC_TOKENS = [
    b"0",
    b"-1",
    b"1",
    b"7",
    b"999999999",
    b"1E308",
    b"-1E99",
    b"nan",
    b"'x'",
    b"T",
    b"1.5",
]
TEXT_TOKENS = [
    b",",
    b";",
    b"\t",
    b" ",
    b'"',
    b"\n",
    b"\r",
    b"#",
    b"\xff",
    b"(",
    b"[",
    b"flux",
    b"e",
    b"=",
]


def make_text_writer(header, row_format):
    def write_file(path):
        rows = (
            row_format.format(index // 30, *pixel)
            for index, pixel in enumerate(zip(WAVELENGTH, FLUX, strict=True))
        )
        path.write_text("\n".join([*header, *rows]))

    return write_file


def make_image_writer(cards, pixels):
    return lambda path: fits.writeto(path, np.float32(pixels), fits.Header(cards))


WAT2_TEXT = (
    'spec1 = "1 1 2 1 1 60 0 1 9 1 0 3 1 1 60 817 833 849 865" spec2 = "2 2 0 5100 2 50 0 1 9"'
)
MULTISPEC_CARDS = {
    "CTYPE1": "MULTISPE",
    "WAT2_001": WAT2_TEXT[:68],
    "WAT2_002": WAT2_TEXT[68:],
    "LTV1": 0,
}
LINEAR_CARDS = {
    "CRVAL1": 5e3,
    "CDELT1": 1.5,
    "CRPIX1": 1,
    "BUNIT": "1e-17 erg/s/cm2/Hz",
    "BANDID1": "spectrum",
}
LINEAR_CARDS |= {
    "BANDID2": "sigma",
    "RA": "01:02:03",
    "DEC": "-04:05:06",
    "DATE-OBS": "2020-01-01T01:00:00",
}
E2DS_CARDS = {
    f"HIERARCH ESO DRS CAL TH COEFF LL{index}": value
    for index, value in enumerate([5e3, 1, 5050, 1])
}
E2DS_CARDS |= {"HIERARCH ESO DRS CAL TH DEG LL": 1}
SAMPLES = {
    "csv": (
        "text",
        make_text_writer(["Title", "order,wave (nm),flux,err,mask"], '{},{:.2f},"{:.2f}",2,0'),
    ),
    "headerless": (
        "text",
        make_text_writer(["# RA = 01:02:03", "# DEC = 4"], "{} {:.2f} {:.2f} 2"),
    ),
    "espadons": ("text", make_text_writer(["***Reduced", "60 2"], "{1:.2f} {2:.2f} 2")),
    "lamost": ("lamost", lambda path: files.write_lamost(path, WAVELENGTH, FLUX)),
    "lamost image": (
        "lamost",
        lambda path: files.write_lamost(path, WAVELENGTH, FLUX, layout="image"),
    ),
    "sdss": ("sdss", lambda path: files.write_sdss(path, WAVELENGTH, FLUX)),
    "multispec": ("fits_image", make_image_writer(MULTISPEC_CARDS, [FLUX, FLUX])),
    "bands": ("fits_image", make_image_writer(LINEAR_CARDS, [[FLUX], [FLUX / 50]])),
    "e2ds": ("fits_image", make_image_writer(E2DS_CARDS, [FLUX, FLUX])),
}


def mutate_content(content, rng):
    """Mutate a few numbers or bytes. FITS content keeps its length, so cards stay aligned."""
    is_fits, data = content.startswith(b"SIMPLE"), bytearray(content)
    for _ in range(rng.integers(1, 4)):
        number_matches = list(re.finditer(rb"(?<![A-Z_\d])-?\d[\d.E-]*", bytes(data)))
        printable_indices = np.flatnonzero(np.frombuffer(data, "u1") > 32)
        if rng.random() < 0.6:
            (start, stop), replacement = (
                number_matches[rng.integers(len(number_matches))].span(),
                bytes(rng.choice(NUMERIC_TOKENS)),
            )
        else:
            start = rng.choice(printable_indices)
            stop, replacement = (
                start + rng.integers(3),
                bytes(rng.choice(TEXT_TOKENS)) * int(rng.choice([1, 1, 3, 300])),
            )
        if is_fits:
            replacement = replacement[:20].rjust(stop - start)
            start = max(stop - len(replacement), 9)
            stop = start + len(replacement)
        data[start:stop] = replacement
    return data[: rng.integers(len(data))] if rng.random() < 0.05 else data


@pytest.mark.parametrize("sample", SAMPLES)
def test_mutated_file_yields_valid_batch_or_read_error(tmp_path, sample):
    reader_name, write_file = SAMPLES[sample]
    write_file(path := tmp_path / "a")
    content, rng, rejected_count = path.read_bytes(), np.random.default_rng(len(sample)), 0
    read_batch(path)
    tracemalloc.start()
    try:
        for _ in range(ROUND_COUNT):
            path.write_bytes(mutate_content(content, rng))
            start_time = time.process_time()
            try:
                batch = read_batch(path, format=reader_name)
                assert np.isfinite(batch.flux[~batch.mask]).all()
                assert (np.diff(batch.grid) > 0).all()
            except ReadError as error:
                rejected_count += 1
                assert len(str(error)) < 1500  # noqa: PT017
            assert time.process_time() - start_time < MAX_SECONDS
        assert tracemalloc.get_traced_memory()[1] < MAX_BYTES
    finally:
        tracemalloc.stop()
    assert 0 < rejected_count < ROUND_COUNT
