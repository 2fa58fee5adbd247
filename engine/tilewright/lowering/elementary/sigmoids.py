"""tanh, erf and erfc.

In float32, tanh and erf are x · P(x²) / Q(x²). The coefficients minimise the largest relative error up to the point
where the function is within 6e-7 of 1: least squares on P - Q · f(x) / x at 3,000 Chebyshev points, divided by the
previous Q (Sanathanan and Koerner) and reweighted by the previous error (Lawson), with P(0) held at the slope at zero.
"""

import math
from collections.abc import Sequence
from decimal import Decimal

from tilewright.lowering.elementary.exponential import exp, expm1
from tilewright.lowering.elementary.floats import times_sign
from tilewright.lowering.elementary.polynomials import Fit, horner, scaled_pi, series
from tilewright.tensor import te
from tilewright.tensor.dtype import DType
from tilewright.tensor.expr import Expr

_TANH_NUMERATOR = (1.0, 0.12972929, 0.0030021595, 1.1993571e-05)
_TANH_DENOMINATOR = (1.0, 0.46306214, 0.024023674, 0.00024596334, 2.6429547e-07)
_ERF_NUMERATOR = (1.1283792, 0.25743714, 0.05911812, 0.006067089, 0.00022955502)
_ERF_DENOMINATOR = (1.0, 0.5614786, 0.13956691, 0.01952739, 0.0015317001, 1.4334792e-05)
_ERFC_ROOT = (1, 0.070523776, 0.042273976, 0.009297942, 1.1822092e-4, 2.820366e-4, 6.1716e-5, -1.304466e-5, 2.534035e-6)
"""erfc(x) to the power -1/16, fitted up to 4.5 for an error of erfc that is small both absolutely and relatively."""


def _rational(x: Expr, numerator: Sequence[float], denominator: Sequence[float], end: float) -> Expr:
    """Past `end` the ratio stays as it is, so the factor x soon takes the result to its limit of ±1."""
    square = te.minimum(x * x, end * end)
    return te.clip(x * horner(numerator, square) / horner(denominator, square), -1.0, 1.0)


def tanh(x: Expr) -> Expr:
    if x.dtype is DType.FLOAT32:
        return _rational(x, _TANH_NUMERATOR, _TANH_DENOMINATOR, 7.5)
    grown = expm1(te.minimum(abs(x) * 2.0, 64.0))
    return times_sign(grown / (grown + 2.0), x)


def _erf_scale() -> Decimal:
    return 2 / (Decimal(scaled_pi(256)) / 2**256).sqrt()


def _erf_slope(square: Decimal) -> Decimal:
    """erf(x) / x, of x²."""
    return _erf_scale() * series(lambda n: 1, lambda n: math.factorial(n) * (2 * n + 1))(-square)


def _scaled_erfc(place: Decimal) -> Decimal:
    """exp(x²) · erfc(x), of (x - 2.5) / (x + 2.5)."""
    x = Decimal("2.5") * (1 + place) / (1 - place)
    term, total = x, Decimal(0)
    for n in range(200):
        total, term = total + term, term * 2 * x * x / (2 * n + 3)
    return (x * x).exp() - _erf_scale() * total


_ERF_NEAR = Fit(_erf_slope, 0, 1, terms64=12)
_ERF_FAR = Fit(_scaled_erfc, -0.43, 0.412, terms64=16)


def erf(x: Expr) -> Expr:
    if x.dtype is DType.FLOAT32:
        return _rational(x, _ERF_NUMERATOR, _ERF_DENOMINATOR, 3.625)
    size = te.minimum(abs(x), 6.0)
    return times_sign(te.select(size < 1.0, size * _ERF_NEAR(size * size), 1.0 - _far_erfc(size)), x)


def _far_erfc(x: Expr) -> Expr:
    held = te.minimum(x, 6.0)
    return exp(-x * x) * _ERF_FAR((held - 2.5) / (held + 2.5))


def erfc(x: Expr) -> Expr:
    size = abs(x)
    if x.dtype is DType.FLOAT32:
        inverse = horner(_ERFC_ROOT, size)
        for _ in range(4):
            inverse *= inverse
        tail = 1.0 / inverse
    else:
        tail = te.select(size < 1.0, 1.0 - size * _ERF_NEAR(size * size), _far_erfc(size))
    return te.select(x < 0.0, 2.0 - tail, tail)
