"""The named recipes, written as a user's recipe file would be."""

import copy
from typing import Any

# Each label's packet level and feature count in Li et al. (2015); other labels take the middle.
_PAPER_LEVELS_AND_COUNTS = {"teff": (5, 23), "logg": (6, 62), "feh": (4, 68), "default": (5, 50)}

_NORMALIZING_STEPS = [
    "rest_frame",
    "match_resolution",
    "rebin",
    {"name": "normalize", "width": 10000.0, "clip": [0.0, 2.0]},
]

PRESETS: dict[str, dict[str, Any]] = {
    "default": {
        # In cross-validation, levels 2 to 4 differ by about 2%, and 2 is the quickest.
        "transforms": [*_NORMALIZING_STEPS, {"name": "wavelet_packet", "level": 2}],
        # The regressor's default selector applies: "relevance", unless the regressor is replaced.
        "selector": None,
        "regressor": "local",
    },
    "sparse": {
        # The level is by cross-validation. The count is that of the paper's three labels together.
        "transforms": [*_NORMALIZING_STEPS, {"name": "wavelet_packet", "level": 3}],
        "selector": {"name": "local_stepwise", "n_features_to_select": 153},
        "regressor": "local",
    },
    # The basis, the candidates and the normalisation are our choices, by cross-validation.
    "paper": {
        "transforms": [
            "rest_frame",
            "match_resolution",
            "rebin",
            {"name": "normalize", "method": "continuum", "width": 4000.0, "clip": [0.0, 1.25]},
            {
                label: {"name": "wavelet_packet", "wavelet": "sym4", "level": level}
                for label, (level, _) in _PAPER_LEVELS_AND_COUNTS.items()
            },
        ],
        "selector": {
            label: {
                "name": "lasso_lars_bs",
                "n_features_to_select": count,
                "n_candidates": 3 * count // 2,
            }
            for label, (_, count) in _PAPER_LEVELS_AND_COUNTS.items()
        },
        "regressor": "ols",
    },
}


def get_preset(name: str) -> dict[str, Any]:
    """Return a preset's arguments of ``Model``, as a copy that the caller may change."""
    return copy.deepcopy(PRESETS[name])
