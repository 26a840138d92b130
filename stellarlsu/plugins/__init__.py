"""The plugin API: the contracts, the registry and the conformance checks."""

lazy from stellarlsu.plugins.checks import (
    check_reader,
    check_regressor,
    check_selector,
    check_transform,
)
lazy from stellarlsu.plugins.contracts import (
    Batch,
    Features,
    FeatureTransform,
    LinearRegressor,
    Regressor,
    Transform,
)
lazy from stellarlsu.plugins.reader import Reader
lazy from stellarlsu.plugins.registry import available, create
lazy from stellarlsu.plugins.selector import Selector
lazy from stellarlsu.plugins.source import Source

__all__ = [
    "Batch",
    "FeatureTransform",
    "Features",
    "LinearRegressor",
    "Reader",
    "Regressor",
    "Selector",
    "Source",
    "Transform",
    "available",
    "check_reader",
    "check_regressor",
    "check_selector",
    "check_transform",
    "create",
]
