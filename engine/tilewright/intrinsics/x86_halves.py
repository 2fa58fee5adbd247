"""`pmaddubsw` with no widening: each word of the total holds two sums of 16 bits, which wrap.

The pattern says so. It is a sum of products only where the factors are small and few.
"""

from collections.abc import Sequence

from tilewright.intrinsics.intrinsic import Intrinsic
from tilewright.intrinsics.x86 import saturated_pair
from tilewright.tensor import Axis, DType, Expr, Reduce, te

_LOW, _HIGH = 0xFFFF, -0x10000


def sum_in_halves(unsigned: Expr, signed: Expr, over: Sequence[Axis]) -> Reduce:
    """Of words of four bytes. Each half of the result sums the products of the bytes in that half."""
    low, high = (
        saturated_pair(a.astype(DType.UINT16), b.astype(DType.INT16))
        for a, b in ((unsigned, signed), (unsigned >> 16, signed >> 16))
    )

    def added(a: Sequence[Expr], b: Sequence[Expr]) -> list[Expr]:
        return [(a[0] + b[0]) & _LOW | (a[0] & _HIGH) + (b[0] & _HIGH)]

    return te.reduce([low & _LOW | high << 16], over, [0], added)


def both_halves(word: Expr) -> Expr:
    """The sum of its two signed halves."""
    total: Expr = (word << 16 >> 16) + (word >> 16)
    return total


def _in_halves(feature: str, lanes: int, of_bytes: str, cycles: float) -> Intrinsic:
    (a, b), r = (te.placeholder((lanes, 1), DType.INT32, name) for name in "ab"), te.axis(1)
    pattern = te.compute((lanes,), lambda i: sum_in_halves(a[i, r], b[i, r], [r]), "dot")
    as_bytes, halves = f"<{4 * lanes} x i8>", f"<{2 * lanes} x i16>"
    spelling = f"""
        %left = bitcast $a %a to {as_bytes}
        %right = bitcast $b %b to {as_bytes}
        %pairs = call {halves} @llvm.x86.{of_bytes}({as_bytes} %left, {as_bytes} %right)
        %before = bitcast $total %total to {halves}
        %after = add {halves} %before, %pairs
        %sum = bitcast {halves} %after to $total
    """
    return Intrinsic(f"{feature.removesuffix('bw')}.pmaddubsw.halves", (feature,), pattern, spelling, cycles)


FAMILY = (
    _in_halves("avx512bw", 16, "avx512.pmaddubs.w.512", 1.2),
    _in_halves("avx2", 8, "avx2.pmadd.ub.sw", 0.65),
)
