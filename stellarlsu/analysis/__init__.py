"""The analyses of Li et al. (2015), as tables. `stellarlsu.plots` draws each of them."""

lazy from stellarlsu.analysis.searches import (
    features_by_range,
    search_feature_count,
    search_wavelets,
)
lazy from stellarlsu.analysis.selection import rebuild_features, subband_usage

__all__ = [
    "features_by_range",
    "rebuild_features",
    "search_feature_count",
    "search_wavelets",
    "subband_usage",
]
