"""The spectrum model of format 2, in format 3, with the settings of its fit."""

from typing import Any

import numpy as np

type Tree = dict[str, Any]


def migrate_spectrum_model(old: Tree) -> Tree:
    """Return the ``spectrum_model`` entry of a format 2 file, in format 3."""
    surface, limits, instrument = old["surface"], old["usual"], old["instrument"]
    emulator = {
        "warp": dict(
            zip(("mean", "std", "length_scale", "curvature"), surface["shape"], strict=True)
        ),
        "centers": surface["centres"],
        "weights": surface["weights"],
        "region_centers": surface["regions"],
        "region_widths": surface["widths"],
        "score_covariances": surface["scatter"],
        "label_means": surface["label_means"],
        "label_covariances": surface["label_covariances"],
        "candidates": surface["candidates"],
        "neighbor_count": 6,
    }
    return {
        "grid": old["grid"],
        "block_pixels": 8 * max(4, -(-len(old["grid"]) // 512)),
        "trained_mask": old["known"],
        "mean": old["mean"],
        "basis": old["basis"],
        "emulator": emulator,
        "model_variance": old["floor"],
        "variance_profile": old["floor_shape"],
        "resolving_power": old["resolving_power"],
        "fits_velocity": old["shifts"],
        "telluric_bands": old["telluric_bands"],
        "settings": _build_settings(
            old["knot_spacing"], limits, 1.0 if _is_noise_free_grid(surface) else 0.1
        ),
        "is_pooled": False,
        "instrument_limits": {
            "variance_ratio": limits["variance"],
            "noise_scale": limits["chi2"],
            "lsf_variance": limits["blur"],
            "pixel_widths": limits["sampling"],
            "wavelength_range": np.array([0, np.inf]),
            "throughput": None,
        },
        "instrument_correction": instrument
        and {
            "lsf_variance": instrument["blur"],
            "shift": instrument["shift"],
            "residual": instrument["residual"],
        },
    }


def _is_noise_free_grid(surface: Tree) -> bool:
    """Apply format 2's test: the three leading scores scatter by under 1% of their range."""
    mean, std, length_scale, curvature = surface["shape"]
    standardized = (surface["candidates"] - mean) / std
    warped = -np.expm1(-curvature * standardized) / np.where(curvature, curvature, 1)
    coordinates = np.where(curvature, warped, standardized) / length_scale
    distance = np.sqrt(5 * ((coordinates[..., None] - surface["centres"]) ** 2).sum(axis=1))
    kernel = (1 + distance + distance**2 / 3) * np.exp(-distance)
    scores = np.hstack([coordinates, kernel]) @ surface["weights"][1:, :3]
    scatter = np.median(np.linalg.trace(surface["scatter"][:, :3, :3]))
    return bool(scatter < 0.01**2 * scores.var(axis=0).sum())


def _build_settings(knot_spacing_kms: float, limits: Tree, lsf_mismatch_weight: float) -> Tree:
    return {
        "noise": {
            "outlier_onset": 3.5,
            "outlier_cutoff": 7.0,
            "line_depth_tolerance": 0.07,
            "smoothing_radius": 5,
            "global_scale_weight": 1.5,
            "min_scale": 0.5,
            "min_estimated_scale": 0.03,
            "min_residual_fraction": 0.25,
            "correlation_length": 5.0,
        },
        "noise_estimator": {
            "window_pixels": 256,
            "clip_factor": 2.5,
            "clipped_mean": 1.691,
            "fourth_difference_factor": 1.2,
            "min_second_difference_factor": 0.6,
        },
        "prior": {
            "score_degrees_of_freedom": 10.0,
            "max_scatter_scale": 10.0,
            "knot_spacing_kms": knot_spacing_kms,
            "min_knot_intervals": 3,
            "continuum_curvature": 0.5,
            "shift_distortion": 0.1,
            "lsf_gradient": 0.4,
            "distortion_length": 1500.0,
            "order_lsf_scatter": 0.1,
            "veiling_scale": 0.012,
            "max_veiling": 0.4,
            "max_lsf_variance": 950.0,
            "max_sharpening": 1.9,
            "lsf_truncation": 3.7,
        },
        "continuum": {
            "min_knot_spacing_kms": 1100.0,
            "min_knot_line_widths": 8.0,
            "min_evidence": 20.0,
            "max_normalized_scatter": 0.025,
            "max_flattening": 0.2,
            "flattening_significance": 2.0,
            "min_bin_error": 0.005,
            "ripple_tolerance": 0.02,
            "max_residual": 0.3,
            "screening_chi2": 140.0,
        },
        "nebula": {
            "max_velocity_kms": 300.0,
            "min_significance": 4.0,
            "max_line_significance": 3.5,
            "flux_tolerance": 0.02,
            "mask_radius_kms": 240.0,
        },
        "solver": {
            "label_tolerance": 0.08,
            "decrement_tolerance": 0.02,
            "max_contraction": 0.9,
            "max_iterations": 40,
            "coarse_components": 16,
            "max_label_iterations": 6,
            "damping": 1.0,
            "max_continuum_step": 0.7,
            "hessian_tolerance": 0.4,
            "hessian_flux_tolerance": 0.005,
            "lsf_level_ratio": 1.35,
            "mode_separation": 2.5,
            "max_mode_chi2": 20.0,
            "evidence_weight": 0.25,
        },
        "search": {
            "template_count": 12,
            "template_iterations": 4,
            "template_rank": 4,
            "max_velocity_kms": 1200.0,
            "max_lag_count": 48,
            "level_radius_kms": 2800.0,
            "template_error": 0.03,
            "depth_clip": 7.0,
            "min_significance": 6.0,
            "separate_velocity_chi2": 54.0,
            "width_count": 12,
        },
        "resampling": {
            "max_shift": 0.35,
            "shift_tolerance": 0.02,
            "smoothing_tolerance": 1.0,
            "min_smoothing": 0.55,
            "max_model_sharpening": 0.75,
            "max_transient_sharpening": 1.25,
            "oversampling": 3,
            "fine_pixel_width": 0.55,
            "resolved_pixel_width": 0.7,
            "wide_pixel_width": 1.15,
            "coarse_pixel_width": 1.6,
            "coarse_pixel_smoothing": 0.45,
            "spike_height": 0.25,
            "spike_significance": 4.5,
            "min_segment_length_kms": 1800.0,
            "max_order_length_kms": 30000.0,
            "order_edge_level": 0.6,
            "blaze_degree": 5,
        },
        "secondary": {
            "prior_odds": 0.0,
            "min_log_odds": 3.0,
            "min_resolved_fraction": 0.1,
            "min_blended_fraction": 0.145,
            "min_trial_fraction": 0.07,
            "max_fraction": 0.5,
            "max_offset_kms": 600.0,
            "moonlight_offset_kms": 50.0,
            "halo_probability": 0.02,
            "max_lag_count": 24,
            "template_count": 4,
            "min_teff": 3700.0,
            "max_teff": 7500.0,
            "solar_teff": 5772.0,
            "solar_logg": 4.44,
            "max_isolation": 2.0,
            "moonlight_probability": 0.5,
            "moonlight_slope": 2.0,
            "fraction_error": 0.01,
            "fraction_factor": 2.0,
            "blended_bias": -1.0,
            "sample_size": 480,
            "resolved_variance_ratio": 0.6,
            "blended_variance_slope": 3.0,
            "screen_log_odds": -2.0,
            "candidate_count": 8,
            "max_refits": 6,
            "refit_tolerance": 1.5,
            "min_growth": 1.1,
            "fraction_step": 0.15,
            "slope_sigma": 1.0,
            "label_sigma": 0.5,
        },
        "diagnostics": {
            "continuum_tolerance": 0.012,
            "response_tolerance": 0.018,
            "response_feature_radius": 2,
            "depth_tolerance": 0.15,
            "noise_tolerance": 0.5,
            "max_noise_correlation": 2.0,
            "snr_sample_size": 256,
            "absorption_significance": 4.0,
            "balmer_core_tolerance": 1.7,
            "core_depth_tolerance": 0.04,
            "line_window_kms": 1700.0,
            "chromospheric_emission": 1.0,
            "min_dwarf_contrast": 0.25,
            "full_dwarf_contrast": 0.4,
            "balmer_wing_radius": 80.0,
            "balmer_wing_tolerance": 0.02,
            "resolution_tolerance": 1.3,
            "min_resolved_width": 1.5,
            "lag_ratio": 1.25,
            "max_relative_flux": 2.0,
            "min_structure_significance": 10.0,
            "velocity_tolerance_kms": 35.0,
            "velocity_significance": 4.0,
            "centroid_error": 0.02,
        },
        "consistency": {
            "region_count": 3,
            "max_deviation": 5.0,
            "expected_deviation": 2.5,
            "screening_drift": 1.65,
            "screening_scatter_scale": 8.0,
            "label_tolerance": 0.5,
            "decrement_tolerance": 0.1,
            "max_iterations": 8,
            "flattening_error": 2.0,
        },
        "restoration": {
            "max_retained_veiling": limits["veiling"],
            "max_retained_ripple": limits["ripple"],
            "ripple_scale_kms": 10000.0,
            "min_continuum_coverage": 0.7,
            "lsf_mismatch_weight": lsf_mismatch_weight,
        },
    }
