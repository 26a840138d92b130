"""Expected read results for each real file in ``telescopes.csv``."""

import csv

import numpy as np
import pytest
from astropy.io import fits
from numpy.testing import assert_allclose, assert_array_equal

import stellarlsu as lsu
from stellarlsu.core.rechunk import rechunk
from stellarlsu.core.spectrum import to_batch
from stellarlsu.errors import ReadError
from stellarlsu.io.reading import read_batch

MODEL_GRID_FILE = "kurucz_kp00_5750.fits.gz"
# Segment count, pixels per segment, wavelength range in Å, medium, and presence of errors.
EXPECTED_BY_FILE = {
    "species_sun01_harps.fits": (1, 313198, 3780.45, 6912.42, "air", False),
    "ceres_sun_spec.txt": (12, 4096, 4830.1, 6587.1, "", False),
    "hd122563.fits": (1, 174892, 3400.03, 9164.0, "", False),
    "handy_exstar.fits": (1, 56000, 4000, 6799.95, "air", True),
    "phoenix_lte05800.fits": (1, 212027, 3000, 24999.9, "vacuum", False),
    "vega_tspectool_vacuum.dat": (1, 21617, 900.09, 65008.12, "vacuum", False),
    "evega.0039.rs.ec.dispcor.fits": (107, 2048, 3466.4, 10290.6, "air", False),
    "calspec_bd17d4708.fits.gz": (1, 3159, 1710.6, 24787.4, "vacuum", True),
    "harps_38vir.fits": (1, 313236, 3781.27, 6913.7, "air", False),
    "fos_p330e_001.fits": (1, 7680, 2222.3, 26950, "", False),
    "harps_e2ds.fits": (72, 4096, 3779.57, 6912.9, "air", False),
    "pypeit_spec1d_b27.fits": (1, 2048, 3428.1, 5515.3, "vacuum", True),
    "spex_prism_hd89744b.fits": (1, 563, 6518, 25610.9, "", True),
    "kast_g233-42.txt": (1, 2725, 5811.76, 9294.40, "", True),
    "eso_fltt1020.dat": (1, 137, 3300, 10100, "", False),
    "isis_hd8538.fits": (1, 560, 5991.16, 7389.56, "air", False),
    "gaia_dr3_xp_datalink.csv": (1, 343, 3360, 10200, "", True),
    "popler_sample.fits": (1, 10, 3045.49, 3045.72, "", True),
    "XShooter_XQ100.fits.gz": (1, 9771, 9817.5, 18235.0, "vacuum", True),
}


@pytest.fixture
def directory(data):
    return data / "telescopes"


def test_expectations_cover_every_listed_file(data):
    with (data / "telescopes.csv").open() as table:
        assert {row["file"] for row in csv.DictReader(table)} == {
            *EXPECTED_BY_FILE,
            MODEL_GRID_FILE,
        }


@pytest.mark.parametrize("name", EXPECTED_BY_FILE)
def test_file_is_read_as_one_star(directory, name):
    segment_count, pixel_count, min_wavelength, max_wavelength, medium, has_errors = (
        EXPECTED_BY_FILE[name]
    )
    batch = read_batch(directory / name)
    assert (batch.flux.shape, len(batch.star_starts())) == ((segment_count, pixel_count), 1)
    assert_allclose(
        [batch.grid.min(), batch.grid.max()], [min_wavelength, max_wavelength], atol=0.06, rtol=0
    )
    assert (batch.medium, batch.sigma is not None) == (medium, has_errors)
    assert np.isnan(batch.velocity).all()
    assert batch.mask.mean() < 0.05 or name == "popler_sample.fits"


def test_masks_resolving_power_and_orders_match_files(directory):
    assert not read_batch(directory / "vega_tspectool_vacuum.dat").mask.any()
    assert read_batch(directory / "isis_hd8538.fits").resolving_power[0] == 200
    expected_mask = fits.getdata(path := directory / "calspec_bd17d4708.fits.gz")["DATAQUAL"] == 0
    assert_array_equal(read_batch(path).mask[0], expected_mask)
    assert expected_mask.sum() == 18
    (orders,) = rechunk(map(to_batch, lsu.read(directory / "ceres_sun_spec.txt")))
    assert (len(orders), len(orders.star_starts())) == (12, 1)


def test_model_grid_requires_flux_column_selection(directory):
    with pytest.raises(ReadError, match=r"g00, .* g50\..*columns="):
        read_batch(directory / MODEL_GRID_FILE)
    spectrum = lsu.read(directory / MODEL_GRID_FILE, columns={"flux": "g45"})
    assert_array_equal(spectrum.flux.value, fits.getdata(directory / MODEL_GRID_FILE)["g45"])


@pytest.mark.parametrize(
    "name", ["telescopes/phoenix_lte05800.fits", "formats/xsl_spectrum_X0360_uvb.fits"]
)
def test_hbeta_position_confirms_overridden_medium(data, name):
    batch = read_batch(data / name)
    window = np.abs(batch.grid[0] - 4862) < 5
    line_center = batch.grid[0, window][batch.flux[0, window].argmin()]
    assert line_center == pytest.approx({"air": 4861.33, "vacuum": 4862.68}[batch.medium], abs=0.1)
