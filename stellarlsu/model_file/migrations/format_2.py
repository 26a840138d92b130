"""From format 2 to format 3, which stores the constants that format 2 left to the code."""

from typing import Any

import numpy as np

from stellarlsu.model_file.migrations.format_2_spectrum_model import migrate_spectrum_model

type Tree = dict[str, Any]

# The logarithm of a factor that stands for 0.
_LOG_ZERO = -690.0


def migrate_format_2(model: Tree) -> Tree:
    """Return the ``model`` entry of a format 2 file, in format 3."""
    old = model["trained"]
    restorer, space = old["restorer"], old["space"]
    trained = {
        "labels": [
            {"name": name, "unit": unit, "logarithmic": name == "teff"}
            for name, unit in zip(old["labels"], old["units"], strict=True)
        ],
        "preprocessor": {
            "observed_transforms": restorer["before"],
            "spectrum_model": migrate_spectrum_model(restorer["spectrum_model"]),
            "restored_transforms": restorer["after"],
            "resolving_power": restorer["resolving_power"],
            "settings": {
                "min_pixel_count": 24,
                "min_flux_significance": 2.0,
                "flux_test_stride": 4,
                "min_overlap_fraction": 0.5,
                "noise_sample_size": 250,
                "bin_pixels": 8,
                "native_fraction": 0.85,
                "imputed_fraction": 0.35,
            },
        },
        "estimators": [_migrate_head(head) for head in old["heads"]],
        "space": _rename_keys(space, centre="center", reach="radius"),
        "uncertainty": _migrate_uncertainty(old["uncertainty"]),
        "limits": _migrate_limits(old["limits"]),
        "summary": old["summary"],
        "corrections": [_migrate_correction(each) for each in old.get("corrections", [])],
        "prior_settings": {"conflict_sigmas": 3.0, "degrees_of_freedom": 4.0},
        "synthesis_settings": {
            "envelope_width": 8000.0,
            "envelope_smoothing": 0.25,
            "peak_smoothing": 0.6,
            "range_tolerance": 5e-4,
        },
    }
    return model | {"trained": trained}


def _rename_keys(tree: Tree, **new_names: str) -> Tree:
    return {new_names.get(key, key): value for key, value in tree.items()}


def _migrate_head(old: Tree) -> Tree:
    features = _rename_keys(
        old["features"],
        mean="values",
        wavelength_min="low",
        wavelength_max="high",
        grid="wavelength",
    )
    return _rename_keys(old | {"features": features}, features="mean_features", selected="support")


def _create_single_region(label_count: int) -> Tree:
    return {"centers": np.zeros((1, label_count)), "width": 1.0}


def _create_scale_errors(errors: Any) -> Tree:
    return {"regions": _create_single_region(len(errors)), "errors": np.array(errors)[None]}


def _migrate_label_uncertainty(old: Tree) -> Tree:
    terms = "constant pixel_noise formal disagreement imputation veiling isolation"
    log_factors = dict(zip(terms.split(), old["weights"], strict=True))
    # One factor multiplied all the terms of an imputed spectrum. The imputation term now carries
    # it, for the terms that are proportional to the formal variance.
    factor = old["foreign_factor"]
    formal, imputation, isolation = (
        np.exp(log_factors[name][0] + log_factors[name][1:])
        for name in ("formal", "imputation", "isolation")
    )
    imputed = np.log(factor * imputation + (factor - 1) * (formal + isolation))
    unit = np.zeros(1 + len(imputed))
    # The prior's term was a lower bound, and is now added, so half of it gives similar errors.
    zero, prior = np.r_[_LOG_ZERO, unit[1:]], np.r_[np.log(0.5), unit[1:]]
    log_factors |= {
        "imputation": np.r_[0, imputed],
        "unblended": zero,
        "tension": zero.copy(),
        "prior": prior,
    }
    log_factors |= {"secondary_mode": unit.copy(), "inconsistency": unit.copy()}
    return {
        "blend": {
            "imputation": float(old["blend"][0]),
            "isolation": float(old["blend"][1]),
            "regional": old["blend"][2:],
        },
        "variance": {
            "regions": _rename_keys(old["regions"], centres="centers"),
            "log_factors": log_factors,
        },
    }


def _migrate_uncertainty(old: Tree) -> Tree:
    error, variance_factor = old["instrument_error"]
    return {
        "labels": [_migrate_label_uncertainty(label) for label in old["labels"]],
        "blends_native": old["blends_own"],
        "regions": _rename_keys(old["regions"], centres="centers"),
        "correlations": old["correlations"],
        "formal_weight": old["formal_share"],
        "scale_errors": _create_scale_errors(old["scale_error"]),
        # This includes the mismatch of a synthetic training set, which format 2 did not separate.
        "instrument": {"error": error, "variance_factor": variance_factor},
        "held_out_mismatch": 0.0,
        "synthetic": {"error": np.zeros(len(error)), "variance_factor": np.zeros(len(error))},
        "max_synthetic_misfit": 0.1,
        "settings": {
            "blend_ramp_slope": 1.5,
            "isolation_onset": 1.0,
            "isolation_exponent": 3,
            "max_misfit": 6.0,
            "max_scatter_scale": 3.0,
        },
    }


def _migrate_limits(old: Tree) -> Tree:
    names = "misfit distance band absorption emission outliers veiling broadening distortion"
    return {
        "diagnostics": dict(zip(names.split(), old["oddity"].tolist(), strict=True)),
        "min_resolving_power": old["resolving_power"],
        "settings": {
            "min_snr": old["snr"],
            "max_velocity": 1200.0,
            "max_isolation": old["lonely"],
            "max_edge_isolation": old["apart"],
            "max_edge_offset": 0.35,
            "max_relative_error": 0.7,
            "max_error_ratio": 4.0,
            "min_coverage": 0.5,
            "reference": {
                "max_sigmas": 3.0,
                "min_edge_margin": 1.25,
                "max_relative_error": 0.6,
                "max_misfit": 1.3,
                "max_isolation": 1.3,
                "max_instrument_mismatch": 0.5,
                "min_coverage": 0.8,
                "min_log_span": 0.3,
                "synthesis_fraction": 0.5,
                "synthesis_snr": 100.0,
            },
        },
    }


def _migrate_correction(old: Tree) -> Tree:
    domain = old["domain"]
    label_count = len(domain["centre"])

    def split_covariates(values: Any) -> Tree:
        return {
            "disagreement": values[:label_count],
            "log_snr": values[label_count : label_count + 1],
            "scores": values[label_count + 1 :],
        }

    def convert_factors(uncorrected: float, constant: float, distance: float) -> Tree:
        factors = dict.fromkeys(("noise", "scatter", "systematic"), uncorrected)
        factors |= {"constant": constant, "distance": distance}
        return {
            "regions": _create_single_region(label_count),
            "log_factors": {
                name: np.array([np.log(factor) if factor else _LOG_ZERO, 0.0])
                for name, factor in factors.items()
            },
        }

    return {
        "basis": {
            "center": domain["centre"],
            "length_scales": domain["lengths"],
            "anchors": domain["anchors"],
            "kernel_count": domain["n_centres"],
            "covariate_mean": split_covariates(domain["trait_centre"]),
            "covariate_scale": split_covariates(domain["trait_scale"]),
            "settings": {
                "taper_start": domain["near"],
                "taper_end": domain["far"],
                "max_covariate": 4.0,
                "inversion_steps": 40,
                "inversion_step_size": 0.5,
            },
        },
        "weights": old["weights"],
        "variances": [
            convert_factors(*factors) for factors in np.transpose(old["variance_factors"])
        ],
        "reference_snr": 1.0,
        "scale_errors": _create_scale_errors(np.zeros(label_count)),
        "missing_variance": old["far_variance"],
        "correlation": old["correlation"],
        "correlation_weight": old["correlation_share"],
    }
