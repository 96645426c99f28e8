"""The exponential and the logistic sigmoid of a SIMD vector."""

from .jit import inline_helper
from .simd import Vector, ldexp, maximum, minimum


@inline_helper
def exponential(x: Vector) -> Vector:
    """Computes e^x = 2^k e^r with |r| <= ln(2) / 2, to float32 precision. It is zero below -88, and finite above 88."""
    x = minimum(88.0, maximum(-88.0, x))
    # Adding and subtracting 1.5 * 2^23 rounds to the nearest integer.
    k = (maximum(x, -88.0) * 1.4426950408889634 + 12582912.0) - 12582912.0
    # ln(2) is split in two, so that k times the first part is exact.
    r = x - k * 0.693359375 + k * 2.1219444005469057e-4
    series = 1 + r * (1 + r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720 + r * (1 / 5040)))))))
    return ldexp(series, k)


@inline_helper
def logistic(logit: Vector) -> Vector:
    return 1 / (1 + exponential(0 - logit))


@inline_helper
def logistic_slope(logit: Vector) -> Vector:
    """Returns the sigmoid's derivative, in a form that keeps its precision where the gate saturates."""
    decay = exponential(minimum(logit, 0 - logit))
    return decay / ((1 + decay) * (1 + decay))
