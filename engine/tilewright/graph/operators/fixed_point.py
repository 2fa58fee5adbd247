"""Scaling integers by real numbers without floats, rounded as TFLite Micro and CMSIS-NN round.

The product with a 31-bit significand is rounded half up, and the shift that follows is rounded half away from zero.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tilewright.errors import UserError
from tilewright.tensor import te
from tilewright.tensor.dtype import DType
from tilewright.tensor.expr import Expr, Operand, as_expr

Lookup: TypeAlias = Callable[[Sequence[int], DType], Expr]
"""Given a number for each channel, and the type to store them in: the present channel's."""


@dataclass(frozen=True)
class Multiplier:
    """`significand * 2**(shift - 31)`."""

    significand: int
    shift: int

    @staticmethod
    def of(real: float) -> "Multiplier":
        if not abs(real) < 2**30:
            raise UserError(f"its scales give the multiplier {real:g}, which is out of range; quantise the model again")
        fraction, shift = math.frexp(real)
        significand = int(fraction * 2**31 + math.copysign(0.5, fraction))
        if significand == 2**31:
            significand, shift = 2**30, shift + 1
        # A shift by 32 gives zero, and lets a dead channel share the others' code.
        return Multiplier(significand, shift) if significand and shift >= -31 else Multiplier(2**30, -32)


def rescale(x: Expr, multiplier: Multiplier) -> Expr:
    """`x` times the multiplier, as int32."""
    return _rescaled(x, [multiplier], None, 0, negatives=True)


def requantize(
    x: Expr, multipliers: Sequence[Multiplier], zero_point: int, limits: tuple[int, int], lookup: Lookup | None = None
) -> Expr:
    """`x` times one multiplier, or its channel's, plus the zero point and within the limits, as int32."""
    return te.clip(_rescaled(x, multipliers, lookup, zero_point, negatives=limits[0] < zero_point), *limits)


def _rescaled(
    x: Expr, multipliers: Sequence[Multiplier], lookup: Lookup | None, offset: int, *, negatives: bool
) -> Expr:
    """Without `negatives`, a result below the offset may be one too high."""

    def column(number: Callable[[Multiplier], int], dtype: DType = DType.INT32) -> Expr:
        numbers = [number(multiplier) for multiplier in multipliers]
        return (
            lookup(numbers, dtype).astype(x.dtype)
            if lookup and len(set(numbers)) > 1
            else te.const(numbers[0], x.dtype)
        )

    if x.dtype is DType.INT64:  # sums of 16-bit activations take a 15-bit significand, and are rounded once
        x = x * column(lambda m: min(m.significand + (1 << 15) >> 16, 0x7FFF), DType.INT16)
        return ((x >> column(lambda m: max(14 - m.shift, 0), DType.INT8)) + 1 >> 1).astype(DType.INT32) + offset
    x, shifts = x.astype(DType.INT32), [multiplier.shift for multiplier in multipliers]
    if min(shifts) > 0 and all(multiplier.significand == 2**30 for multiplier in multipliers):
        return (x << column(lambda m: m.shift - 1, DType.INT8)) + offset
    if max(shifts) > 0:
        x = x << column(lambda m: max(m.shift, 0), DType.INT8)
    if all(multiplier.significand >= 2**30 for multiplier in multipliers):
        # Only the upper word of the product is needed: on Arm, this line is one SMMLAR.
        high = x + _rounded_product(x, column(lambda m: 2 * m.significand - 2**32), 32)
    else:
        high = multiply(x, column(lambda m: m.significand))
    if min(shifts) >= 0:
        return high + offset
    if max(shifts) >= 0:
        return rounding_shift(high, column(lambda m: max(-m.shift, 0), DType.INT8)) + offset
    if negatives:
        high = high + (high >> 31)
    return (high >> column(lambda m: -m.shift - 1, DType.INT8)) + (2 * offset + 1) >> 1


def _rounded_product(a: Expr, b: Expr, shift: int) -> Expr:
    return (a.astype(DType.INT64) * b.astype(DType.INT64) + (1 << shift - 1) >> shift).astype(DType.INT32)


def multiply(a: Expr, b: Operand) -> Expr:
    """`a * b / 2**31`, rounded half up."""
    return _rounded_product(a, as_expr(b, DType.INT32), 31)


def rounding_shift(x: Expr, amount: Operand) -> Expr:
    """`x / 2**amount`, rounded half away from zero, for an amount from 0 to 32."""
    if not isinstance(amount, Expr):
        return (x + (x >> 31) >> min(amount - 1, 31)) + 1 >> 1 if amount else x
    return te.select(amount < 1, x, (x + (x >> 31) >> te.clip(amount - 1, 0, 31)) + 1 >> 1)


def saturating_shift(x: Expr, amount: Operand) -> Expr:
    """`x * 2**amount`, held within int32."""
    limit = 2**31 - 1 >> amount if isinstance(amount, Expr) else 2**31 - 1 >> int(amount)
    return te.select(x > limit, 2**31 - 1, te.select(x < -limit, -(2**31), x << amount))


def rounded_away(x: Expr, low: float, high: float) -> Expr:
    """A float32 held within whole limits and rounded half away from zero, as int32."""
    x = te.clip(x, low, high)
    almost_half = 0.5 - 2.0**-25  # a whole half would carry the float just below it up to 1
    return (x + te.select(x < 0, -almost_half, almost_half)).astype(DType.INT32)
