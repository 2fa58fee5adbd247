"""exp, log, reciprocals and sigmoids of int32 fractions, rounded step by step as TFLite Micro's kernels round them.

Qn is a number with n whole bits and 31 - n fractional ones. The product of a Qm and a Qn is a Q(m + n).
"""

import math

from tilewright.graph.operators.fixed_point import multiply, rounding_shift, saturating_shift
from tilewright.tensor import te
from tilewright.tensor.dtype import DType
from tilewright.tensor.expr import Expr

ONE = 2**31 - 1
"""As near as Q0 comes."""


def _fixed(real: float, whole_bits: int = 0) -> int:
    return round(real * 2.0 ** (31 - whole_bits))


def exp_of_negative(x: Expr, whole_bits: int) -> Expr:
    """In Q0: a Taylor series round -1/8 within a quarter, times a factor for each higher bit."""
    quarter = _fixed(0.25, whole_bits)
    within = (x & quarter - 1) - quarter
    t = (within << whole_bits) + _fixed(0.125)
    square = multiply(t, t)
    higher = multiply(rounding_shift(multiply(square, square), 2) + multiply(square, t), _fixed(1 / 3))
    centre = _fixed(math.exp(-0.125))
    result = multiply(t + rounding_shift(higher + square, 1), centre) + centre
    for bit in range(whole_bits + 2):
        factor = _fixed(math.exp(-(2.0**bit) / 4))
        result = te.select((within - x & quarter << bit).equal(0), result, multiply(result, factor))
    return te.select(x.equal(0), ONE, result)


def _two_over_one_plus(x: Expr) -> Expr:
    """In Q2, of a Q0, by three Newton steps."""
    half = (x >> 1) + _fixed(0.5)
    result = multiply(half, _fixed(-32 / 17, 2)) + _fixed(48 / 17, 2)
    for _ in range(3):
        result += multiply(result, _fixed(1, 2) - multiply(half, result)) << 2
    return result


def _one_over_one_plus(x: Expr) -> Expr:
    return saturating_shift(_two_over_one_plus(x), 1)


def reciprocal(x: Expr) -> tuple[Expr, Expr]:
    """For a positive integer: a Q0 and n, such that 1/x is that fraction divided by 2**n."""
    zeros = te.leading_zeros(x | 1)
    return _one_over_one_plus((x << zeros) ^ -(2**31)), 31 - zeros


def inverse_square_root(x: Expr) -> tuple[Expr, Expr]:
    """For an integer: a Q0 and n, such that 1/√x is that fraction divided by 2**n. Zero counts as one."""
    pairs = (te.leading_zeros(x | 1) - 1 >> 1) - 1
    normal = te.select(pairs < 0, x >> 2, x << 2 * te.maximum(pairs, 0))
    half = rounding_shift(normal >> 1, 1)
    root: Expr = te.const(_fixed(1, 3), DType.INT32)
    for _ in range(5):
        cube = saturating_shift(multiply(multiply(root, root), root), 6)
        root = saturating_shift(multiply(root, _fixed(1.5, 3)) - multiply(half, cube), 3)
    fraction = multiply(root, _fixed(math.sqrt(0.5))) << te.maximum(pairs - 11, 0)
    return te.select(x > 1, fraction, ONE), te.maximum(11 - pairs, 0)


def logistic(x: Expr) -> Expr:
    """In Q0, of a Q4."""
    upper = _one_over_one_plus(exp_of_negative(-abs(x), 4))
    return te.select(x > 0, upper, te.select(x < 0, ONE - upper, _fixed(0.5)))


def tanh(x: Expr) -> Expr:
    """In Q0, of a Q4."""
    size = saturating_shift(_two_over_one_plus(exp_of_negative(-abs(x), 5)) - _fixed(1, 2), 2)
    return te.select(x > 0, size, te.select(x < 0, -size, 0))


def log(x: Expr) -> Expr:
    """In Q5, of a Q12 that is at least 1: a whole number of half octaves, and a Padé approximant round 2**-¼."""
    root_half, fourth_root = _fixed(math.sqrt(0.5)), 2**0.25
    zeros, lower_zeros = te.leading_zeros(x | 1), te.leading_zeros(multiply(x, root_half) | 1) - 1
    first = saturating_shift(multiply(saturating_shift(x, zeros - 1), root_half), 1)
    r = te.minimum(first, saturating_shift(x, lower_zeros))
    octaves = te.maximum((12 - zeros << 25) + _fixed(0.25, 6), (12 - lower_zeros << 25) - _fixed(0.25, 6))
    difference = r - _fixed(1 / fourth_root)
    middle, q = (difference + 1 >> 1) + _fixed(1 / fourth_root), difference * 2
    square = multiply(q, q)
    above = multiply(q, r) + multiply(multiply(q, square), _fixed(11 / 240 * fourth_root))
    series = q + _fixed(2 / fourth_root - fourth_root) + multiply(square, _fixed(fourth_root / 20))
    below = multiply(middle, series) + multiply(q, _fixed(fourth_root / 4))
    fraction = multiply(rounding_shift(above, 6), _one_over_one_plus(below))
    return saturating_shift(multiply(octaves, _fixed(math.log(2))) + fraction, 1)
