"""A result table's content beside the labels: positions, cards, frames, UCDs and options."""

from pathlib import Path

import astropy.units as u
import numpy as np
import pytest
from astropy.io import fits
from astropy.io.votable import parse_single_table
from astropy.io.votable.ucd import check_ucd
from astropy.table import Table
from click.testing import CliRunner

import stellarlsu as lsu
from stellarlsu.cli import main
from stellarlsu.errors import InputError, LabelError
from stellarlsu.pipeline.columns import list_result_columns

VERSIONS_DIRECTORY = Path(__file__).parent / "versions"
MODEL_PATH = VERSIONS_DIRECTORY / "1-paper.asdf"
STARS = np.load(VERSIONS_DIRECTORY / "stars.npz")


@pytest.fixture(scope="module")
def model():
    return lsu.Model.read(MODEL_PATH)


def write_fits(path, *stars, names=("WAVE", "FLUX"), **cards):
    """Write a FITS file with a table for each of some stars."""
    hdus = [fits.PrimaryHDU(header=fits.Header(cards))]
    for star in stars:
        columns = STARS["wavelength"] * u.AA, STARS["flux"][star]
        hdus.append(fits.table_to_hdu(Table(columns, names=names)))
    fits.HDUList(hdus).writeto(path)
    return path


def test_position_and_date_columns_appear_only_if_supplied(model, tmp_path):
    with_position = write_fits(tmp_path / "a.fits", 0, RA=10.5, DEC=-20.25, **{"MJD-OBS": 59000.5})
    without_position = write_fits(tmp_path / "b.fits", 1)
    assert not {"ra", "dec", "mjd", "rv_frame"} & set(model.predict(without_position).colnames)
    table = model.predict([without_position, with_position])
    for name, value in {"ra": 10.5 * u.deg, "dec": -20.25 * u.deg, "mjd": 59000.5 * u.d}.items():
        assert np.isnan(table[name][0])
        assert table[name][1] == value


@pytest.mark.parametrize(
    ("cards", "expected"),
    [
        ((1, 2), [1, 2]),
        ((2**62 + 1, 2), [2**62 + 1, 2]),
        ((1, 2.5), [1.0, 2.5]),
        ((1, None), [1.0, np.nan]),
        ((2**62 + 1, None), [str(2**62 + 1), ""]),
        (("007", 7), ["007", "7"]),
    ],
    ids=str,
)
def test_kept_card_preserves_values(model, tmp_path, cards, expected):
    files = [
        write_fits(tmp_path / f"{i}.fits", i, **({} if value is None else {"PLANID": value}))
        for i, value in enumerate(cards)
    ]
    column = model.predict(files, keep="PLANID")["PLANID"]
    np.testing.assert_array_equal(np.asarray(column), np.array(expected), strict=True)


def test_kept_card_does_not_replace_result_column(model, tmp_path):
    file = write_fits(tmp_path / "a.fits", 0, TEFF=1234.0)
    table = model.predict(file, keep=["teff", "TEFF"])
    assert table["card_teff"][0] == 1234
    assert table["teff"][0] == model.predict(file)["teff"][0]


def test_missing_card_raises_warning(model, tmp_path):
    file = write_fits(tmp_path / "a.fits", 0)
    with pytest.warns(UserWarning, match="No spectrum has the header card PLANDI"):
        model.predict(file, keep=["PLANDI"])
    with pytest.raises(InputError, match="names of header cards"):
        model.predict(file, keep=[3])


def test_table_reports_velocity_frame(model, tmp_path):
    frames = ("BARYCENT", "TOPOCENT")
    files = [write_fits(tmp_path / f"{frame}.fits", 0, SPECSYS=frame) for frame in frames]
    single_frame, mixed_frames = (
        model.predict(files[0]),
        model.predict([*files, write_fits(tmp_path / "c.fits", 0)]),
    )
    assert (single_frame.meta["rv_frame"], "rv_frame" in single_frame.colnames) == (
        "barycentric",
        False,
    )
    assert mixed_frames["rv_frame"].tolist() == ["barycentric", "topocentric", "unknown"]
    assert "column rv_frame" in mixed_frames.meta["rv_frame"]


def test_hdu_and_spectrum_columns_are_applied_and_recorded(model, tmp_path):
    nonstandard = write_fits(tmp_path / "odd.fits", 0, 1, names=("P", "Q"), PLANID="north")
    standard = model.predict(write_fits(tmp_path / "plain.fits", 1), radial_velocity=5 * u.km / u.s)
    table = model.predict(
        nonstandard,
        hdu=2,
        spectrum_columns={"wavelength": 0, "flux": "Q"},
        radial_velocity=5e3 * u.m / u.s,
    )
    assert table["teff"] == standard["teff"]
    assert table.meta["options"] == {
        "radial_velocity": "5 km/s",
        "hdu": "2",
        "spectrum_columns": "wavelength=0, flux=Q",
    }
    options = "--hdu 2 --spectrum-column wavelength=0 --spectrum-column flux=Q --rv 5 --keep PLANID"
    result = CliRunner().invoke(
        main, ["predict", str(nonstandard), "-m", str(MODEL_PATH), *options.split()]
    )
    assert f"{standard['teff'][0].value:.0f} ± " in result.output
    assert "north" in result.output


def test_fit_accepts_hdu_and_spectrum_columns(training_stars, tmp_path):
    spectra, labels = training_stars[0], training_stars[1][:40].copy()
    labels["rv"], labels["file"] = (
        spectra.meta["radial_velocity"][:40],
        [f"{i}.fits" for i in range(40)],
    )
    for name, flux in zip(labels["file"], spectra.data, strict=False):
        table = fits.table_to_hdu(Table({"P": spectra.wavelength.value, "Q": flux}))
        fits.HDUList([fits.PrimaryHDU(), fits.ImageHDU(flux * 0), table]).writeto(tmp_path / name)
    columns = {"wavelength": "P", "flux": "Q"}
    model = lsu.Model(regressor="pls").fit(
        tmp_path, labels, names=["teff"], hdu=2, spectrum_columns=columns, medium="vacuum"
    )
    assert model.summary["stars"] == 40


def test_every_column_has_description_and_valid_ucd(model, tmp_path):
    columns = list_result_columns(model._pipeline.labels)
    assert [name for name in columns if name.endswith("_corr")] == [
        "teff_logg_corr",
        "teff_feh_corr",
        "logg_feh_corr",
    ]
    for column in columns.values():
        assert column.description
        assert check_ucd(column.ucd, check_controlled_vocabulary=True)
    table = model.predict(write_fits(tmp_path / "a.fits", 0, RA=1.0, DEC=2.0))["teff", "ra"]
    table.write(tmp_path / "stars.vot", format="votable")
    ucds = [field.ucd for field in parse_single_table(tmp_path / "stars.vot").fields]
    assert ucds == ["phys.temperature.effective", "pos.eq.ra;meta.main"]


@pytest.mark.parametrize("name", ["ra", "chi2", "teff_err"])
def test_label_cannot_use_reserved_column_name(name):
    with pytest.raises(LabelError, match=name):
        lsu.Model().fit([], {"teff": [5000], "x": [1]}, names=["teff", name], columns={name: "x"})
