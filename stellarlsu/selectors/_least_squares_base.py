"""The base class of the least-squares forward selectors."""

from stellarlsu.errors import InputError
from stellarlsu.numerics import Array
from stellarlsu.plugins.selector import Selector

_DEFAULT_FEATURE_COUNT = 50


class ForwardSelector(Selector):
    """A selector of features for least squares, which needs more rows than features."""

    def _resolve_feature_count(self, X: Array, row_count: int) -> int:
        """Return the number of features to select, given ``row_count`` training rows."""
        default = min(_DEFAULT_FEATURE_COUNT, row_count // 4, X.shape[1] // 2)
        feature_count = self.count(X, default)
        if feature_count >= row_count:
            raise InputError(
                f"n_features_to_select={feature_count} requires more than {feature_count} training "
                f"stars, but there are {row_count}. Add stars, or lower n_features_to_select."
            )
        return feature_count
