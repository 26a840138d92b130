"""The Student t likelihood that training and calibration assume for residuals."""

from stellarlsu.numerics import Array

# Labels have outliers. Real residuals have the tails of about this many degrees of freedom.
DEGREES_OF_FREEDOM = 4.0
# The probability within one standard deviation of a Gaussian.
ONE_SIGMA_PROBABILITY = 0.6827


def compute_outlier_weight(squared_distance: Array, dimension: Array | int) -> Array:
    """Return the EM weight (ν + dimension) / (ν + squared Mahalanobis distance)."""
    return (DEGREES_OF_FREEDOM + dimension) / (DEGREES_OF_FREEDOM + squared_distance)
