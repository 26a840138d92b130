"""The accuracy of `general` against labels that are independent of its training libraries.

    benchmark   the Gaia benchmark stars in Indo-US, cross-validated
    apf         APF's echelle spectra of warm and of cool stars, cross-validated
    rr_lyrae    the [Fe/H] of SDSS's RR Lyrae test stars

Many of those stars, or their reference labels, train the bundled model. So the first two parts
rebuild it --folds times, each time without a part of the stars, which takes a minute a fold.
"""

import sys
from functools import cache

import astropy.units as u
import numpy as np
from astropy.table import vstack
from doc_tables import PROJECT_DIRECTORY
from metrics import Evaluation
from report import Row, build_parser, format_number, run_parts
from specutils import Spectrum
from stars import LABELS, build_stack, get_label_array, load_stars, select_stars, subsample_stars

from stellarlsu import Model

sys.path.append(str(PROJECT_DIRECTORY / "scripts"))
lazy import general_library

# The catalog gives no error of [Fe/H].
BENCHMARK_FEH_ERROR = 0.04
MAX_COOL_TEFF = 4500


@cache
def load_reference_stars(quick):
    """Return the benchmark stars with their benchmark labels, and APF's stars."""
    stars = general_library.load_library("indous")
    stars = select_stars(stars, np.isfinite(stars["benchmark_teff"]))
    stars["benchmark_feh_err"] = np.full(len(stars["flux"]), BENCHMARK_FEH_ERROR)
    for name in (*LABELS, *(f"{label}_err" for label in LABELS)):
        stars[name] = stars[f"benchmark_{name}"]
    return subsample_stars(stars, quick), subsample_stars(load_stars("apf"), quick, count=6)


@cache
def train_folds(fold_count, quick):
    """Return (model, names of the stars that it was trained without) for each fold."""
    names = np.unique(np.concatenate([stars["star"] for stars in load_reference_stars(quick)]))
    if quick:
        return [(Model.read("general"), names)]
    folds = np.array_split(np.random.default_rng(0).permutation(names), fold_count)
    return [(general_library.train_general(held_out=fold), fold) for fold in folds]


def cross_validate(stars, predict, options):
    """Estimate each star with the model that has not seen it."""
    folds = [
        (model, select_stars(stars, np.isin(stars["star"], names)))
        for model, names in train_folds(options.folds, options.quick)
        if np.isin(stars["star"], names).any()
    ]
    reference, errors = (
        np.vstack([np.column_stack([fold[x + suffix] for x in LABELS]) for _, fold in folds])
        for suffix in ("", "_err")
    )
    table = vstack([predict(*fold) for fold in folds], metadata_conflicts="silent")
    return Evaluation(table, reference, errors)


def predict_orders(model, stars):
    spectra = [
        Spectrum(flux * u.ct, wavelength * u.AA)
        for orders in stars["flux"]
        for flux, wavelength in zip(orders, stars["wavelength"], strict=True)
    ]
    keys = np.repeat(stars["star"], len(stars["wavelength"])).tolist()
    return model.predict(spectra, combine=keys, medium="vacuum")


def build_row(title, evaluation, targets):
    """Return a row with the fraction of unflagged stars that miss by 3σ in any label."""
    errors = np.hypot(get_label_array(evaluation.table, "_err"), evaluation.reference_error)
    is_outlier = (evaluation.absolute_errors > 3 * errors).any(axis=1)
    fraction = is_outlier[evaluation.unflagged_mask].mean()
    cells = evaluation.format_cells() | {"Any beyond 3σ (%)": format_number(100 * fraction, 1)}
    return Row(title, cells, targets | {"at most 5% beyond 3σ in any label": fraction <= 0.05})


def measure_benchmark(options):
    stars = load_reference_stars(options.quick)[0]
    evaluation = cross_validate(
        stars, lambda model, fold: model.predict(build_stack(fold, "indous")), options
    )
    targets = evaluation.check_mae((70, 0.09, 0.05)) | evaluation.check_coverage()
    yield build_row("Gaia benchmark stars", evaluation, targets)


def measure_apf(options):
    evaluation = cross_validate(load_reference_stars(options.quick)[1], predict_orders, options)
    is_warm = evaluation.reference[:, 0] > MAX_COOL_TEFF
    warm, cool = evaluation.select_rows(is_warm), evaluation.select_rows(~is_warm)
    targets = warm.check_mae((70, 0.08, 0.05)) | warm.check_coverage()
    yield build_row("APF, above 4500 K", warm, targets)
    yield build_row("APF, cooler", cool, {"MAE of 0.15 in [Fe/H]": cool.mae[2] <= 0.15})


def measure_rr_lyrae(options):
    stars = load_stars("sdss_rr_lyrae")
    stars = subsample_stars(select_stars(stars, stars["test"]), options.quick)
    table = Model.read("general").predict(build_stack(stars, "sdss_rr_lyrae"))
    residuals = table["feh"].value - stars["feh"]
    offset = np.nanmedian(residuals)
    scatter = np.nanmedian(abs(residuals - offset))
    cells = {
        "Stars": len(table),
        "Median offset in [Fe/H]": format_number(offset, 2),
        "Median absolute deviation about it": format_number(scatter, 2),
        "Above 8500 K (%)": format_number(100 * np.mean(table["teff"] > 8500 * u.K), 1),
    }
    yield Row("SDSS RR Lyrae stars", cells, {"a scatter of 0.17": scatter <= 0.17})


PARTS = {"benchmark": measure_benchmark, "apf": measure_apf, "rr_lyrae": measure_rr_lyrae}


def main(arguments=None):
    parser = build_parser(__doc__, PARTS)
    parser.add_argument("--folds", type=int, default=5)
    options = parser.parse_args(arguments)
    run_parts("references", {x: PARTS[x](options) for x in options.parts or PARTS}, options)


if __name__ == "__main__":
    main()
