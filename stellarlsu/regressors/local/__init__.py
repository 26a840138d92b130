"""The default regressor: a linear model whose coefficients vary smoothly with the labels."""

from stellarlsu.regressors.local.regressor import LocalLinear

__all__ = ["LocalLinear"]
