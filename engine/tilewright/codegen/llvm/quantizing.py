"""Recognising a quantisation in loop IR, and dividing by its scale without a divider. Both change no result."""

import math
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tilewright.tensor import Const, DType, Expr, Op, Opcode, walk
from tilewright.tensor.intervals import spans_of

_BITS = 24
_NEAREST = 32
"""A quotient that is further than this from the middle between two floats, in units of 2**-49, is rounded safely."""


class Quantization(NamedTuple):
    """`round(steps) + zero`, held within the limits, which the result's type holds. NaN gives the lower."""

    steps: Expr
    zero: int
    limits: tuple[int, int]


def quantization_in(node: Expr) -> Quantization | None:
    """If the node is one, as `operators.quantize` writes it for float32 and for a constant zero point."""
    if not (isinstance(node, Op) and node.code is Opcode.CAST and node.dtype.is_integer and node.dtype.bytes <= 2):
        return None
    (whole,), origin = node.args, Const(0, DType.INT32)
    match whole:
        case Op(Opcode.ADD, (first, second), DType.INT32):
            whole, origin = first, second  # type: ignore[assignment]
    match whole:
        case Op(Opcode.CAST, (Op(Opcode.ROUND, (Op(Opcode.SELECT, (below, raised, most)),), DType.FLOAT32),)):
            match below, raised:
                case Op(Opcode.LT, upper), Op(Opcode.SELECT, (Op(Opcode.LT, lower), steps, least)):
                    if all(a is b for a, b in zip((*upper, *lower), (raised, most, least, steps), strict=True)):
                        return _within(node.dtype, steps, integer_in(origin), integer_in(least), integer_in(most))
    return None


def _within(dtype: DType, steps: Expr, zero: int | None, least: int | None, most: int | None) -> Quantization | None:
    if zero is None or least is None or most is None or not dtype.lowest <= zero <= dtype.highest:
        return None
    low, high = least + zero, most + zero
    return Quantization(steps, zero, (low, high)) if dtype.lowest <= low <= high <= dtype.highest else None


@lru_cache(maxsize=256)
def integer_in(node: Expr) -> int | None:
    if not all(isinstance(x, Const | Op) for x in walk([node])):
        return None
    value = float(spans_of([node], {}, {})[node][0])
    return int(value) if value.is_integer() else None


@lru_cache(maxsize=256)
def split_reciprocal(scale: float) -> tuple[float, float] | None:
    """Two float32s, such that `fma(x, high, x * low)` is the float32 `x / scale` wherever that is at least 1/4 in size.

    Before its last rounding it is within 2**-45 of the quotient. So only an `x` whose quotient is about that near the
    middle between two floats can go wrong. Those few solve a congruence, and each is tried. None if one fails.
    """
    if not 2.0**-60 < scale < 2.0**60:
        return None
    exact, high = 1 / Fraction(scale), np.float32(1 / scale)
    high = high if Fraction(float(high)) < exact else np.nextafter(high, np.float32(0))  # or an infinity gives NaN
    low, divisor = np.float32(float(exact - Fraction(float(high)))), int(math.frexp(scale)[0] * 2**_BITS)
    for x in _near_middles(divisor):
        found = x * Fraction(float(high)) + Fraction(float(np.float32(x) * low))
        if _rounded(found) != _rounded(x * exact):
            return None
    return float(high), float(low)


def _near_middles(divisor: int) -> list[int]:
    """The significands whose quotient by this one is near a multiple of 2**-25, as every middle is."""
    common = math.gcd(divisor, 2 ** (_BITS + 1))
    odd = divisor // common
    inverse = pow(2 ** (_BITS + 1) // common, -1, odd)
    residues = [k * inverse % odd for k in range(-(_NEAREST // common), _NEAREST // common + 1) if k]
    return [x for residue in residues for x in range(residue, 2**_BITS, odd) if x >= 2 ** (_BITS - 1)]


def _rounded(value: Fraction) -> Fraction:
    """To float32's significant bits, with ties to even."""
    exponent = value.numerator.bit_length() - value.denominator.bit_length()
    unit = Fraction(2) ** (exponent - (value < Fraction(2) ** exponent) + 1 - _BITS)
    return round(value / unit) * unit
