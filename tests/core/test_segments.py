import astropy.units as u
import numpy as np
import pytest
from specutils import Spectrum, SpectrumCollection

from stellarlsu.core.batch import CHUNK_VALUES, Batch
from stellarlsu.core.flux import F_LAMBDA, to_flambda
from stellarlsu.core.rechunk import rechunk
from stellarlsu.core.spectrum import Stack, to_batch, to_spectra


def make_star(name, segment_count, pixel_count=50, **info):
    grid = 5000 + 100 * np.arange(segment_count)[:, None] + np.linspace(0, 90, pixel_count)
    info = {key: [value] * segment_count for key, value in (info | {"id": name}).items()}
    flux, info["piece"] = np.ones(grid.shape), list(range(segment_count))
    return Batch.create(grid, flux, sigma=flux, info=info)


def get_star_ids(batches):
    return [[batch.info["id"][row] for row in batch.star_starts()] for batch in batches]


@pytest.mark.parametrize("seed", range(5))
def test_rechunk_never_splits_a_star(seed):
    rng = np.random.default_rng(seed)
    counts = rng.integers(1, 14, 8)
    stars = [make_star(f"s{i}", count, CHUNK_VALUES // 10) for i, count in enumerate(counts)]
    rows = [star[i : i + 1] for star in stars for i in range(len(star))]
    for source in stars, rows:
        chunks = list(rechunk(source))
        assert np.concatenate(get_star_ids(chunks)).tolist() == [f"s{i}" for i in range(8)]
        sizes = [np.diff([*chunk.star_starts(), len(chunk)]) for chunk in chunks]
        assert np.concatenate(sizes).tolist() == counts.tolist()
        assert all(len(chunk) <= 10 or len(chunk.star_starts()) == 1 for chunk in chunks)


def test_order_subsets_of_two_files_remain_two_stars():
    assert get_star_ids(rechunk([make_star("a", 5)[:2], make_star("b", 5)[3:]])) == [["a", "b"]]


def test_segments_round_trip_through_specutils():
    spectra = to_spectra(make_star("a", 3, ra=10.5, rv_frame="barycentric"))
    for source in spectra, [SpectrumCollection.from_spectra(spectra)]:
        (batch,) = rechunk(map(to_batch, source))
        assert (len(batch), get_star_ids([batch])) == (3, [["a"]])
        assert (batch.info["ra"][0], batch.info["rv_frame"][0]) == (10.5, "barycentric")


def test_stack_extracts_coordinates_and_cards_from_meta():
    meta = {"ra": 1 * u.hourangle, "dec": "north", "header": {"PLANID": "F5902"}}
    info = Stack(Spectrum([1, 2] * u.ct, [5000, 5001] * u.AA, meta=meta), ["PLANID"]).info
    assert info == {"ra": [pytest.approx(15)], "dec": [None], "card:PLANID": ["F5902"]}


@pytest.mark.parametrize("unit", ["mJy", "mag(AB)", "W / m2", "photon / (s m2 nm)", "W / (m2 Hz)"])
def test_flambda_conversion_matches_astropy(unit):
    wavelength, flux = np.array([4000.0, 8000.0]), np.array([12.0, 13.0])
    batch = to_flambda(Batch.create(wavelength, flux, sigma=flux * 1e-6, flux_unit=unit))
    expected, perturbed = (
        (f * u.Unit(unit)).to_value(F_LAMBDA, u.spectral_density(wavelength * u.AA))
        for f in (flux, flux * (1 + 1e-6))
    )
    np.testing.assert_allclose(batch.flux[0], expected, rtol=1e-9)
    np.testing.assert_allclose(batch.sigma[0], abs(perturbed - expected), rtol=1e-4)
