"""One star's estimate, decomposed by feature or by line."""

import numpy as np
lazy import astropy.units as u
lazy from astropy.table import QTable

from stellarlsu.core.features import Features
from stellarlsu.core.flags import Flag
from stellarlsu.core.lines import (
    OTHER_LINES,
    TeffRange,
    compute_line_fractions,
    find_overlapping_lines,
)
from stellarlsu.errors import InputError, PluginError
from stellarlsu.model.feature_tables import check_grouping, create_line_table, get_teff_range
from stellarlsu.numerics import Array
from stellarlsu.numerics.resample import compute_bin_edges
from stellarlsu.pipeline.estimator import LabelEstimator, extract_features
from stellarlsu.pipeline.fitted import FittedPipeline
from stellarlsu.pipeline.prediction import PredictionState
from stellarlsu.pipeline.preprocessing import PreprocessedSpectra
from stellarlsu.pipeline.results import ResultRows
from stellarlsu.plugins.capabilities import is_linear_transform
from stellarlsu.plugins.contracts import FeatureTransform

# The meta keys of the changes from the regression's value to the estimate.
_STAGE_KEYS = ("from_fit", "from_calibration", "from_priors")


def explain_estimate(
    pipeline: FittedPipeline, state: PredictionState, name: str, by: str
) -> QTable:
    """Tabulate what each feature or line adds to one star's estimate, the largest first."""
    check_grouping(by)
    estimator, estimator_index = pipeline.get_estimator(name)
    index, results = pipeline.get_label_index(name), state.results
    _check_has_estimate(results)
    blended = pipeline.uncertainty.blend_estimates(state.raw, pipeline.space)
    stages = state.raw.regressed, blended, state.before_priors.values, state.estimates.values
    stage_values = np.vstack(stages)[:, index].astype(float)
    coefficients, features = _compute_formula(
        estimator, estimator_index, state.spectra, stage_values[0]
    )
    teff_range = get_teff_range(pipeline)
    if "teff" in pipeline.label_names:
        teff_range = (float(results.values[0, pipeline.get_label_index("teff")]),) * 2
    tabulate = _tabulate_by_line if by == "line" else _tabulate_by_feature
    table, contributions = tabulate(estimator, coefficients, features, teff_range)
    # The value for the mean spectrum absorbs the rounding error of the value for the star.
    mean_value, label = stage_values[0] - contributions.sum(), pipeline.labels[index]
    unit = u.Unit(label.unit)
    difference_unit = getattr(unit, "function_unit", unit)
    table.meta = {"id": results.id[0], "label": name, "teff_range": list(map(float, teff_range))}
    if label.logarithmic:
        _insert_column(table, "log_contribution", contributions * u.dex, ".4g")
        table.meta["log_baseline"] = (stage_values[-1] - contributions.sum()) * u.dex
        table.meta["log_estimate"] = stage_values[-1] * u.dex
    # One factor for all rows, so that they still add up.
    contributions = contributions * label.compute_secant_slope(mean_value, contributions.sum())
    stage_values = label.from_fitted_scale(stage_values)
    _insert_column(table, "contribution", contributions * difference_unit, ".4g")
    for column, fractions in _compute_fractions(table, state.spectra, pipeline.grid).items():
        _insert_column(table, column, fractions, ".2f")
    table.meta |= {
        "mean_spectrum": label.from_fitted_scale(mean_value) * unit,
        "formula": stage_values[0] * unit,
        **dict(zip(_STAGE_KEYS, np.diff(stage_values) * difference_unit, strict=True)),
        "baseline": (results.values[0, index] - contributions.sum()) * unit,
        "estimate": results.values[0, index] * unit,
        "error": results.errors[0, index] * difference_unit,
        "flags": [flag.name for flag in Flag(int(results.flags[0]))],
        "reason": results.reason[0],
    }
    return table


def rebuild_flux(
    pipeline: FittedPipeline, state: PredictionState | None, name: str, keep: Array | None
) -> QTable:
    """Turn the features ``keep`` of a star, or of the training stars' mean, back into flux."""
    estimator, _ = pipeline.get_estimator(name)
    features = estimator.mean_features
    if state is not None:
        _check_has_estimate(state.results)
        features = extract_features(estimator.transforms, state.spectra.batch).first_star()
    wavelength, flux = features.wavelength, _invert_transform(estimator, features, keep)
    if flux is None:
        if state is None or keep is not None:
            raise InputError(
                f"{type(estimator.transforms[-1]).__name__} cannot rebuild spectra. "
                "Use a model of wavelet packets."
            )
        wavelength, flux = state.spectra.batch.wavelength[0], state.spectra.batch.flux[0]
    return QTable({"wavelength": wavelength * u.AA, "flux": flux})


def _check_has_estimate(results: ResultRows) -> None:
    if results.flags[0] & Flag.NO_ESTIMATE:
        raise InputError(f"{results.id[0]} has no estimate to explain. {results.reason[0]}")


def _compute_formula(
    estimator: LabelEstimator, index: int, spectra: PreprocessedSpectra, regressed: float
) -> tuple[Array, Array]:
    """Return a star's coefficients and features, after checking that they give ``regressed``."""
    X = extract_features(estimator.transforms, spectra.batch).values
    intercept, coefficients = (
        each[0, index] for each in estimator.compute_formula(X, spectra.noise)
    )
    features = X[0].astype(float)
    # Estimates are summed in single precision.
    tolerance = 1e-5 * (abs(intercept) + abs(coefficients) @ abs(features))
    if not abs((value := intercept + coefficients @ features) - regressed) <= tolerance:
        raise PluginError(
            f"The formula of {type(estimator.regressor).__name__} gives {value:.6g}, and its "
            f"predict {regressed:.6g}. Fix the regressor; "
            "stellarlsu.plugins.check_regressor tests this."
        )
    return coefficients, features


def _insert_column(table: QTable, name: str, values: Array, format_spec: str) -> None:
    table.add_column(values, name=name, index=len(table.colnames) - ("lines" in table.colnames))
    table[name].info.format = format_spec


def _compute_fractions(
    table: QTable, spectra: PreprocessedSpectra, grid: Array
) -> dict[str, Array]:
    """Return the fraction of each row's span that is observed, inferred, and used by the fit."""
    edges = compute_bin_edges(grid)
    pixel_weights = [spectra.observed_weight[0], spectra.compute_inlier_weight(0)]
    pixels = np.clip(pixel_weights, 0, 1).astype(float)
    if "line" in table.colnames:
        teff_range = tuple(table.meta["teff_range"])
        fractions = dict(compute_line_fractions(edges[:-1], edges[1:], teff_range))
        listed_fraction = sum(fractions.get(name, 0) for name in table["line"])
        fractions[OTHER_LINES] = np.ones(len(grid)) - listed_fraction
        rows = np.array([fractions.get(name, np.zeros(len(grid))) for name in table["line"]])
        sums, widths = pixels @ rows.T, rows.sum(axis=1)
    else:
        bounds = np.array([table["wavelength_min"].value, table["wavelength_max"].value], float)
        # A feature of zero width takes the pixel in which it lies.
        indices = np.arange(len(edges))
        positions = np.interp(bounds, edges, indices) + np.array([[-1e-6], [1e-6]])
        positions = positions.clip(0, len(grid))
        cumulative = np.cumulative_sum(pixels, axis=1, include_initial=True)
        sums = np.array([np.diff(np.interp(positions.T, indices, row))[:, 0] for row in cumulative])
        widths = positions[1] - positions[0]
    observed, covered = np.clip(sums / np.maximum(widths, 1e-12), 0, 1)
    return {"observed": observed, "inferred": 1 - observed, "covered": covered}


def _tabulate_by_feature(
    estimator: LabelEstimator, coefficients: Array, features: Array, teff_range: TeffRange
) -> tuple[QTable, Array]:
    mean = estimator.mean_features
    contributions, active = coefficients * (features - mean.values), np.flatnonzero(coefficients)
    active = active[np.argsort(-abs(contributions[active]), kind="stable")]
    table = mean.table()[active]
    for name, column in {
        "value": features,
        "mean": mean.values,
        "coefficient": coefficients,
    }.items():
        table[name] = column[active]
        table[name].info.format = ".4g"
    lines = find_overlapping_lines(mean.low[active], mean.high[active], teff_range)
    table["lines"] = np.array(lines, str)
    return table, contributions[active]


def _tabulate_by_line(
    estimator: LabelEstimator, coefficients: Array, features: Array, teff_range: TeffRange
) -> tuple[QTable, Array]:
    deviation = estimator.mean_features.with_values(features - estimator.mean_features.values)
    terms = _localize_terms(estimator, coefficients, deviation)
    sums = {
        name: fractions @ terms.values
        for name, fractions in compute_line_fractions(terms.low, terms.high, teff_range)
        if terms.values[fractions > 0].any()
    }
    names = [*sorted(sums, key=lambda name: -abs(sums[name])), OTHER_LINES]
    sums[OTHER_LINES] = coefficients @ deviation.values - sum(sums.values())
    return create_line_table(names, teff_range), np.array([sums[name] for name in names])


def _localize_terms(
    estimator: LabelEstimator, coefficients: Array, deviation: Features
) -> Features:
    """Return the terms of the formula's sum, each with the narrowest possible span.

    A wavelet coefficient spans several lines. A linear transform lets the same sum be written over
    pixels, so that a line is credited only with its own deviation from the mean spectrum.
    """
    transform = estimator.transforms[-1] if estimator.transforms else None
    grid, flux = deviation.wavelength, _invert_transform(estimator, deviation)
    if grid is None or flux is None or transform is None or not is_linear_transform(transform):
        return deviation.with_values(coefficients * deviation.values)
    edges, weights = compute_bin_edges(grid), transform.pixel_weights(coefficients[None], len(grid))
    return Features(weights[0] * flux, edges[:-1], edges[1:])


def _invert_transform(
    estimator: LabelEstimator, features: Features, keep: Array | None = None
) -> Array | None:
    """Invert an estimator's last transform, or return None if it has no inverse."""
    transform = estimator.transforms[-1] if estimator.transforms else None
    if isinstance(transform, FeatureTransform):
        if not hasattr(transform, "reconstruct"):
            return None
        return transform.reconstruct(features, keep).flux.value
    if keep is None:
        return features.values
    flux = np.zeros_like(features.values)
    flux[keep] = features.values[keep]
    return flux
