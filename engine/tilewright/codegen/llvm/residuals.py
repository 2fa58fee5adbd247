"""The quantised sum of two 8-bit tensors, with its three scales in two factors. That changes no result.

round((x * a + y * b) / c)   ->   round(fma(x, p, y * q))

The two differ in their last bits, but there are only 65,536 pairs of operands, so every pair is tried.
"""

import itertools
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tilewright.codegen.llvm.quantizing import Quantization, integer_in
from tilewright.tensor import Const, DType, Expr, Op, Opcode

_NUDGES = (0, -1, 1, -2, 2)
_WIDEST_RATIO = 2.0**8
"""Between any two of the scales. Within it, float64 holds a fused multiply-add exactly, and int32 its result."""


class Term(NamedTuple):
    """`(stored - zero) * factor`, of which `real` is the difference as float32."""

    real: Expr
    stored: Expr
    zero: int
    factor: float

    @property
    def values(self) -> range:
        return range(int(self.stored.dtype.lowest) - self.zero, int(self.stored.dtype.highest) - self.zero + 1)


def residual_in(quantization: Quantization) -> tuple[Term, Term] | None:
    """If it is of such a sum, the terms with their new factors. The second is rounded before it is added."""
    match quantization.steps:
        case Op(Opcode.DIV, (Op(Opcode.ADD, (left, right)), Const(scale))) if (x := _term(left)) and (
            y := _term(right)
        ):
            low, high = (limit - quantization.zero for limit in quantization.limits)
            for a, b in ((x, y), (y, x)):
                if found := _factors(a.values, b.values, (a.factor, b.factor, scale), (low, high)):
                    return a._replace(factor=found[0]), b._replace(factor=found[1])
    return None


def _term(node: Expr) -> Term | None:
    match node:
        case Op(Opcode.ROUNDED_MUL, (Op(Opcode.CAST, (stored,), DType.FLOAT32) as real, Const(scale))):
            zero: int | None = 0
            match stored:
                case Op(Opcode.SUB, (Op(Opcode.CAST, (narrow,)), origin), DType.INT32):
                    stored, zero = narrow, integer_in(origin)
            if stored.dtype in (DType.INT8, DType.UINT8) and zero is not None and abs(zero) < 256:
                return Term(real, stored, zero, scale)
    return None


@lru_cache(maxsize=256)
def _factors(
    xs: range, ys: range, scales: tuple[float, float, float], limits: tuple[int, int]
) -> tuple[float, float] | None:
    if not all(2.0**-60 < scale <= min(_WIDEST_RATIO * min(scales), 2.0**60) for scale in scales):
        return None
    x, y, (a, b, c) = np.array(xs, np.float32)[:, None], np.array(ys, np.float32), np.array(scales, np.float32)
    expected = np.rint((x * a + y * b) / c).clip(*limits)
    near = ((np.array(_NUDGES, np.int32) + ratio.view(np.int32)).view(np.float32) for ratio in (a / c, b / c))
    for p, q in itertools.product(*near):
        fused = (x.astype(np.float64) * p + y * q).astype(np.float32)
        if np.array_equal(np.rint(fused).clip(*limits), expected):
            return float(p), float(q)
    return None
