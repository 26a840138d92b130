"""Grouping spectra by star with `combine`, and merging them into segments."""

import pickle
import shutil
import tracemalloc

import astropy.units as u
import numpy as np
import pytest
from astropy.coordinates import SkyCoord
from astropy.table import MaskedColumn
from numpy.testing import assert_allclose
from specutils import Spectrum

from stellarlsu.core.batch import Batch
from stellarlsu.core.failures import FailureCode
from stellarlsu.errors import InputError, LabelError
from stellarlsu.io import combining, file_groups
from stellarlsu.io.loader import SpectrumLoader
from stellarlsu.io.options import ReadOptions

GRID = np.linspace(5000, 5100, 50)


def make_batch(flux_level, grid=GRID, row_count=1, info=None, **keywords):
    """Return a batch of constant flux, which identifies it."""
    return Batch.create(
        grid, np.full((row_count, len(grid)), flux_level, float), info=info, **keywords
    )


def make_loader(**keywords):
    return SpectrumLoader(ReadOptions.from_keywords(**keywords))


def load_batches(spectra, combine, **keywords):
    loader = make_loader(combine=combine, **keywords)
    chunks = pickle.loads(pickle.dumps(list(loader.iter_chunks(spectra))))
    return [batch for chunk in chunks for batch in loader.load_chunk(chunk)]


def load_stars(spectra, combine, column=None, **keywords):
    """List each star's ID, and its segments' fluxes or their values of ``column``."""
    results = []
    for batch in load_batches(spectra, combine, **keywords):
        values = batch.flux[:, 0].tolist() if column is None else batch.info[column]
        starts = batch.star_starts().tolist()
        for start, stop in zip(starts, [*starts[1:], len(batch)], strict=True):
            assert set(batch.info["id"][start:stop]) == {batch.info["id"][start]}
            results.append((batch.info["id"][start], values[start:stop]))
    return results


@pytest.fixture
def files(tmp_path):
    paths = [tmp_path / f"s{flux_level}.txt" for flux_level in range(1, 21)]
    for flux_level, path in enumerate(paths, 1):
        np.savetxt(path, np.c_[GRID, np.full(len(GRID), flux_level)][: 30 + flux_level])
    return paths


@pytest.mark.parametrize("kind", ["list", "generator", "stack", "files", "mixed"])
def test_keys_group_any_input_in_order_of_first_appearance(kind, files):
    count = 260 if kind == "stack" else len(files)
    flux_levels, keys = (
        np.arange(1, count + 1),
        np.random.default_rng(0).integers(100, 100 + count // 3, count),
    )
    batch_list = [
        make_batch(flux_level, GRID[: 30 + flux_level]) for flux_level in flux_levels[:20]
    ]
    spectra = {
        "list": batch_list,
        "generator": iter(batch_list),
        "stack": Spectrum(
            flux=np.tile(flux_levels, (4000, 1)).T * u.one,
            spectral_axis=np.linspace(4000, 6000, 4000) * u.AA,
        ),
        "files": files,
        "mixed": files[:7] + batch_list[7:15] + files[15:],
    }[kind]
    expected = [(str(key), flux_levels[keys == key].tolist()) for key in dict.fromkeys(keys)]
    assert [(str(name), segments) for name, segments in load_stars(spectra, keys)] == expected


def test_true_groups_all_spectra_and_missing_keys_stay_ungrouped():
    spectra = [make_batch(flux_level) for flux_level in (1, 2, 3, 4)]
    assert load_stars(spectra, True) == [(0, [1, 2, 3, 4])]
    expected = [("a", [1, 4]), (1, [2]), (2, [3])]
    for missing_key in None, "", np.nan:
        assert load_stars(spectra, ["a", missing_key, missing_key, "a "]) == expected
    assert load_stars(spectra, MaskedColumn([b"a"] * 4, mask=[0, 1, 1, 0])) == expected
    assert "piece" not in load_batches(spectra, False)[0].info


def test_orders_count_as_one_spectrum():
    orders = make_batch(1, row_count=3, info={"piece": [0, 1, 2], "id": ["e"] * 3})
    keywords = {"radial_velocity": [10, 20, 30] * u.km / u.s}
    (batch,) = load_batches([orders, make_batch(2), orders], ["a", "b", "a"], **keywords)
    assert batch.info["piece"] == [0, 1, 2, 3, 4, 5, 0]
    assert batch.velocity.tolist() == [10, 10, 10, 30, 30, 30, 20]


def test_position_groups_match_astropy_separations():
    rng = np.random.default_rng(1)
    centers = SkyCoord([0, 359.99999, 10, 200, 200.001], [5, -30, 89.9999, 0, 0], unit="deg")
    coordinates = centers[rng.integers(5, size=60)].directional_offset_by(
        rng.uniform(0, 360, 60) * u.deg, rng.choice([0.2, 0.4, 30], 60) * u.arcsec
    )
    adjacency = coordinates[:, None].separation(coordinates) < 1 * u.arcsec
    connected = np.linalg.matrix_power(adjacency.astype(float), 10) > 0
    expected = list(dict.fromkeys(tuple(np.flatnonzero(row) + 1) for row in connected))
    positions = [
        *zip(coordinates.ra.deg, coordinates.dec.deg, strict=True),
        *[(None, None), (0.0, 0.0)] * 2,
    ]
    spectra = [make_batch(i, info={"ra": [a], "dec": [d]}) for i, (a, d) in enumerate(positions, 1)]
    actual = [tuple(segments) for _, segments in load_stars(spectra, "position")]
    assert actual == [*expected, (61,), (62,), (63,), (64,)]
    assert 5 < len(expected) < 40


def test_position_and_name_rules_agree_on_lamost_repeats(data):
    files = sorted((data / "lamost_files").iterdir())
    files += files[:30]
    by_position, by_name = (
        [segments for _, segments in load_stars(files, rule, "file")]
        for rule in ("position", "star")
    )
    assert by_position == by_name
    assert by_position[0] == [str(files[0])] * 2


def test_star_rule_groups_by_normalized_name():
    infos = [{"star": ["HD 1"]}, {"object": ["Unknown"]}, {"object": ["hd1"]}] * 2
    spectra = [make_batch(i, info=info) for i, info in enumerate(infos, 1)]
    assert load_stars(spectra, "star") == [("HD 1", [1, 3, 4, 6]), (1, [2]), (4, [5])]


def test_table_rule_excludes_its_file_from_the_input_directory(files, tmp_path):
    (table := tmp_path / "stars.csv").write_text("file,star\ns12.txt,Vega\ns1.txt,Vega\ns10.txt,\n")
    actual = load_stars(tmp_path, table)
    assert actual[:3] == [("Vega", [1, 12]), ("s10", [10]), ("s11", [11])]
    assert len(actual) == 19


def test_segments_are_converted_to_common_medium_frame_and_unit():
    noisy = 1 + np.random.default_rng(0).normal(0, 0.02, 2000)
    blue = Batch.create(GRID, np.ones(50, "f4"), sigma=np.full(50, 0.1), medium="air")
    red = Batch.create(np.linspace(6000, 7000, 2000), noisy, medium="vacuum", flux_unit="Jy")
    (batch,) = load_batches([blue, red.replace(shifted=True)], True)
    assert (batch.medium, batch.shifted, batch.info["piece"]) == ("vacuum", False, [0, 1])
    # Morton (2000): 5000 Å in air is 5001.39 Å in vacuum.
    assert_allclose(batch.wavelength[:, 0], [5001.39, 6000], atol=0.01)
    assert (~batch.mask).sum(axis=1).tolist() == [50, 2000]
    assert_allclose(batch.flux[1] / noisy * batch.wavelength[1] ** 2, 2.998e-5, rtol=1e-3)
    assert_allclose(batch.sigma[0, :50], 0.1)
    assert_allclose(np.median(batch.sigma[1] / batch.flux[1]), 0.02, rtol=0.15)
    assert_allclose(batch.velocity, [np.nan, 0])


def test_one_unknown_medium_makes_the_merged_medium_unknown():
    pair = [make_batch(1, medium="air"), make_batch(2)]
    (batch,) = load_batches(pair, True)
    assert batch.medium == ""
    assert_allclose(batch.wavelength[:, 0], [5001.39, 5000], atol=0.01)
    (batch,) = load_batches(pair, True, medium="air")
    assert (batch.medium, batch.wavelength[0, 0]) == ("air", 5000)


@pytest.mark.parametrize("scenario", ["before", "between the passes", "with velocities"])
def test_star_is_loaded_without_its_unreadable_segment(files, scenario):
    velocities = [1, 2, 3, 4] * u.km / u.s if scenario == "with velocities" else None
    loader = make_loader(radial_velocity=velocities, combine=list("aaba"))
    if scenario != "between the passes":
        files[1].write_text("")
    chunks = list(loader.iter_chunks(files[:4]))
    files[1].write_text("")
    first, failure, second = (result for chunk in chunks for result in loader.load_chunk(chunk))
    assert (first.metadata.ids, failure.id, second.metadata.ids) == (["a", "a"], "s2", ["b"])
    assert [batch.flux[:, 0].tolist() for batch in (first, second)] == [[1, 4], [3]]
    assert failure.code == FailureCode.UNREADABLE_FILE
    assert "empty" in failure.message
    if velocities is not None:
        assert [batch.velocity.tolist() for batch in (first, second)] == [[1, 4], [3]]


def test_read_failure_follows_its_star_when_it_is_the_first_spectrum(files):
    files[1].write_text("")
    results = load_batches(files[:3], list("abb"))
    assert [name for result in results for name in result.metadata.ids] == ["a", "b", "s2"]


def test_scan_pass_retains_no_flux(files, monkeypatch):
    long_grid = np.linspace(4000, 6000, 20_000)
    monkeypatch.setattr(
        file_groups, "read_batch", lambda path, **_: make_batch(1, long_grid.copy())
    )
    loader = make_loader(combine=np.arange(1000) % 500)
    tracemalloc.start()
    row_count = sum(len(b) for c in loader.iter_chunks(files * 50) for b in loader.load_chunk(c))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert row_count == 1000
    assert peak < 0.05 * row_count * 2 * long_grid.nbytes


@pytest.mark.parametrize(
    ("combine", "message"),
    [
        ([1, 2], "2 keys for 3 spectra"),
        ("position", "No spectrum has a position"),
        ("star", "No spectrum names its star"),
        ("postion", "combine cannot be"),
        (2.5, "combine cannot be"),
        ({"file": ["s1.txt"], "group": [1]}, "no column of stars"),
        ({"file": ["x.txt"], "star": ["a"]}, "table for combine matches no spectrum"),
        (True, "more than 80 pixels"),
    ],
)
def test_invalid_combine_raises_input_error(files, monkeypatch, combine, message):
    monkeypatch.setattr(combining, "MAX_STAR_PIXELS", 80)
    with pytest.raises(InputError, match=message):
        load_batches(files[:3], combine)


def test_velocity_table_must_match_a_spectrum(survey, files, tmp_path):
    table = {"file": ["s20.txt"], "rv": [5.0]}
    assert load_batches(files, None, radial_velocity=table)[-1].velocity[-1] == 5
    with pytest.raises(LabelError, match=r"radial_velocity matches no.*s20.txt.*such as s1\b"):
        load_batches(files[:-1], None, radial_velocity=table)
    with pytest.raises(LabelError, match="have no IDs"):
        survey.model.predict(survey.spectra, radial_velocity=table)
    with pytest.raises(InputError, match="Cannot read"):
        survey.model.predict(shutil.copy(survey.files[51], tmp_path), radial_velocity=table)
