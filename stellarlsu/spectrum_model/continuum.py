"""Each segment's continuum: the exponential of a uniform cubic B-spline in pixel index.

Knots lie at multiples of the segment's ``knot_pixels``, so they do not depend on where its good
pixels begin. The coefficients a have the prior Σⱼ (aⱼ₋₁ − 2aⱼ + aⱼ₊₁)² ``continuum_precision``.
"""

from typing import Final, NamedTuple

from stellarlsu.numerics import Array
from stellarlsu.numerics.compiled import subroutine
from stellarlsu.numerics.simd import (
    LANES,
    broadcast,
    exp,
    get_lane_indices,
    load,
    maximum,
    minimum,
    store,
    sum_lanes,
)

SPLINE_ORDER: Final = 4


class PixelRange(NamedTuple):
    """The pixels of one segment, and its knots."""

    start: int
    stop: int
    knot_pixels: int
    first_knot: int
    """The pixel at which the interval of coefficient 0 begins."""
    spline_count: int


@subroutine
def locate_knots(start: int, stop: int, knot_pixels: int) -> PixelRange:
    """Return the knots that cover ``start:stop``. The arguments may also be arrays."""
    first_knot = start // knot_pixels * knot_pixels
    spline_count = (stop - 1 - first_knot) // knot_pixels + SPLINE_ORDER
    return PixelRange(start, stop, knot_pixels, first_knot, spline_count)


@subroutine
def write_splines(knot_pixels: int, splines: Array) -> None:
    """Write the B-splines of one interval into ``splines``, (4, knot_pixels)."""
    for offset in range(0, knot_pixels, LANES):
        t = (get_lane_indices() + (offset + 0.5)) / knot_pixels
        first, last = (1 - t) * (1 - t) * (1 - t) / 6, t * t * t / 6
        second = 2 / 3 - t * t * (1 - 0.5 * t)
        store(splines, 0, offset, first)
        store(splines, 1, offset, second)
        store(splines, 2, offset, 1 - first - second - last)
        store(splines, 3, offset, last)


@subroutine
def write_inverse_continuum(
    pixels: PixelRange, coefficients: Array, splines: Array, inverse: Array
) -> None:
    """Write 1 / continuum, and the result of `write_splines`."""
    write_splines(pixels.knot_pixels, splines)
    for j in range(pixels.spline_count - SPLINE_ORDER + 1):
        knot = pixels.first_knot + j * pixels.knot_pixels
        a, b = broadcast(-coefficients[j]), broadcast(-coefficients[j + 1])
        c, d = broadcast(-coefficients[j + 2]), broadcast(-coefficients[j + 3])
        for pixel in range(
            max(knot, pixels.start), min(knot + pixels.knot_pixels, pixels.stop), LANES
        ):
            offset = pixel - knot
            exponent = a * load(splines, 0, offset) + b * load(splines, 1, offset)
            exponent += c * load(splines, 2, offset) + d * load(splines, 3, offset)
            store(inverse, pixel, exp(minimum(maximum(exponent, -40), 40)))


@subroutine
def write_continuum_gradient(
    pixels: PixelRange, coefficients: Array, splines: Array, model: Array, weighted_residual: Array,
    precision: float, gradient: Array,
) -> None:  # fmt: skip
    """Write −½ ∂J/∂aⱼ = Σᵢ wᵢ rᵢ mᵢ Sⱼ(i), less the prior's term of this ``precision``."""
    for j in range(pixels.spline_count):
        gradient[j] = 0
    for j in range(pixels.spline_count - SPLINE_ORDER + 1):
        knot = pixels.first_knot + j * pixels.knot_pixels
        a = b = c = d = broadcast(0)
        for pixel in range(
            max(knot, pixels.start), min(knot + pixels.knot_pixels, pixels.stop), LANES
        ):
            product, offset = load(weighted_residual, pixel) * load(model, pixel), pixel - knot
            a += product * load(splines, 0, offset)
            b += product * load(splines, 1, offset)
            c += product * load(splines, 2, offset)
            d += product * load(splines, 3, offset)
        for k, total in enumerate((a, b, c, d)):
            gradient[j + k] += sum_lanes(total)
    for j in range(pixels.spline_count - 2):
        curvature = precision * (coefficients[j] - 2 * coefficients[j + 1] + coefficients[j + 2])
        gradient[j] -= curvature
        gradient[j + 1] += 2 * curvature
        gradient[j + 2] -= curvature
