"""The built-in regressors."""

lazy from stellarlsu.regressors.local import LocalLinear
lazy from stellarlsu.regressors.ols import OLS
lazy from stellarlsu.regressors.piecewise import Piecewise
lazy from stellarlsu.regressors.pls import PLS

__all__ = ["OLS", "PLS", "LocalLinear", "Piecewise"]
