"""The effect of priors on accuracy, coverage and CPU time, and the joint coverage of the errors.

STELLARLSU_DATA names the directory of spectra. The figures are those of the bundled models on their
test stars. With --validation, a model is trained on three quarters of LAMOST's training stars and
evaluated on the remainder: use that, never the test stars, to choose settings.
"""

from functools import partial

import numpy as np
from metrics import Evaluation, format_mae_cells
from report import Row, build_parser, format_ratio_cells, run_parts
from scipy.stats import chi2
from stars import LABELS, build_stack, get_label_array, iter_splits, train_model
from threadpoolctl import threadpool_limits
from timing import measure_cpu_seconds

from stellarlsu import Flag, Model

ONE_SIGMA_PROBABILITY = 0.6827
# The errors of a photometric Teff and of an asteroseismic log g.
TYPICAL_PRIOR_ERRORS = {"teff": 80.0, "logg": 0.03}


def compute_joint_coverage(evaluation):
    """Return the fraction of stars inside the 68% ellipsoid of all three labels."""
    table = evaluation.table
    residuals = evaluation.residuals / get_label_array(table, "_err")
    correlation = np.tile(np.eye(3), (len(table), 1, 1))
    for i, j in zip(*np.triu_indices(3, 1), strict=True):
        correlation[:, i, j] = correlation[:, j, i] = table[f"{LABELS[i]}_{LABELS[j]}_corr"]
    valid_mask = np.isfinite(residuals).all(axis=1)
    residuals, correlation = residuals[valid_mask], correlation[valid_mask]
    distance = np.vecdot(residuals, np.linalg.solve(correlation, residuals[..., None])[..., 0])
    return np.mean(distance < chi2.ppf(ONE_SIGMA_PROBABILITY, 3))


def compute_coverage(evaluation):
    """Return each label's 1σ coverage among the stars with an estimate."""
    return evaluation.select_rows(np.isfinite(evaluation.residuals).all(axis=1)).compute_coverage(1)


def format_cells(evaluation):
    conflict_fraction = np.mean(evaluation.table["flags"] & Flag.PRIOR_CONFLICT > 0)
    return {
        **format_mae_cells(evaluation.absolute_errors),
        **format_ratio_cells("{} within 1σ (%)", 100 * compute_coverage(evaluation), 1),
        "PRIOR_CONFLICT": f"{conflict_fraction:.1%}",
    }


def measure_priors(model, stars, name, min_gain=None):
    evaluate = partial(Evaluation.from_predictions, [(model, stars)], name)
    baseline, rng = evaluate(), np.random.default_rng(0)
    joint_coverage = compute_joint_coverage(baseline)
    cells = format_cells(baseline) | {"Joint 68% coverage": f"{joint_coverage:.1%}"}
    yield Row(
        "No prior", cells, {"a joint coverage of 68 ± 7%": abs(joint_coverage - 0.68) <= 0.07}
    )
    fixed = evaluate(priors={"teff": (stars["teff"], 0)})
    gain = 1 - fixed.mae[2] / baseline.mae[2]
    targets = min_gain and {
        f"a reduction of {min_gain:.0%}": gain >= min_gain,
        "68 ± 7% of [Fe/H] within 1σ": abs(compute_coverage(fixed)[2] - 0.68) <= 0.07,
    }
    yield Row("Teff fixed", format_cells(fixed) | {"MAE [Fe/H] reduced by": f"{gain:.1%}"}, targets)
    for label, error in TYPICAL_PRIOR_ERRORS.items():
        evaluation = evaluate(priors={label: (rng.normal(stars[label], error), error)})
        yield Row(f"{label} ± {error:g}", format_cells(evaluation))


def measure_overhead(model, stars):
    predict = partial(model.predict, build_stack(stars, "lamost"), n_jobs=1)
    calls = predict, partial(predict, priors={"teff": (stars["teff"], 0)})
    times = [[measure_cpu_seconds(call)[0] for call in calls] for _ in range(3)]
    seconds_without, seconds_with = np.min(times, axis=0)
    overhead = seconds_with / seconds_without - 1
    yield Row("Teff fixed", {"Added CPU time": f"{overhead:.1%}"}, {"under 10%": overhead < 0.1})


def main(arguments=None):
    parser = build_parser(__doc__)
    parser.trial_options.add_argument("--validation", action="store_true")
    options = parser.parse_args(arguments)
    train, test = next(iter_splits("lamost", 4 * options.validation, options.quick))
    if options.validation:
        model, parts = train_model(Model(), train, "lamost"), {}
    else:
        model, miles_test = Model.read("lamost"), next(iter_splits("miles", quick=options.quick))[1]
        parts = {
            "miles": measure_priors(Model.read("miles"), miles_test, "miles"),
            "general, on LAMOST": measure_priors(Model.read("general"), test, "lamost"),
        }
    parts["lamost"] = measure_priors(model, test, "lamost", min_gain=0.25)
    parts["overhead"] = measure_overhead(model, test)
    with threadpool_limits(1):
        run_parts("priors", parts, options)


if __name__ == "__main__":
    main()
