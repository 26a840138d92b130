"""Figures. Each function draws on the ``ax`` or ``figure`` given, or a new one, and returns it."""

lazy from stellarlsu.plots.accuracy import error_distribution, estimates, evaluation, residuals
lazy from stellarlsu.plots.attribution import contributions, explanation
lazy from stellarlsu.plots.best_fit import fit, fitted_spectrum
lazy from stellarlsu.plots.catalog import kiel
lazy from stellarlsu.plots.searches import feature_count_search, range_features, wavelet_search
lazy from stellarlsu.plots.selection import (
    importance,
    rebuilt_features,
    subband_map,
    subband_shares,
)
lazy from stellarlsu.plots.selectors import selector_comparison, selector_wavelengths

__all__ = [
    "contributions",
    "error_distribution",
    "estimates",
    "evaluation",
    "explanation",
    "feature_count_search",
    "fit",
    "fitted_spectrum",
    "importance",
    "kiel",
    "range_features",
    "rebuilt_features",
    "residuals",
    "selector_comparison",
    "selector_wavelengths",
    "subband_map",
    "subband_shares",
    "wavelet_search",
]
