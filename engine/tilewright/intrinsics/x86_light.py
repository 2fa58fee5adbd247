"""Two `pmaddubsw`s whose results are added in 16 bits, so that one `pmaddwd` widens both.

That sum wraps, and the pattern says so. It is a plain sum of products only on weights that are light enough.
"""

from collections.abc import Sequence

from tilewright.intrinsics.intrinsic import Intrinsic
from tilewright.intrinsics.x86 import saturated_pair
from tilewright.tensor import DType, Expr, te


def wrapped_pairs(unsigned: Sequence[Expr], signed: Sequence[Expr]) -> Expr:
    """The `saturated_pair` of one word of each, or the 16-bit sum of those of two, as int32."""
    first, *second = map(saturated_pair, unsigned, signed)
    return (first + second[0]).astype(DType.INT16).astype(DType.INT32) if second else first


def _twice(feature: str, lanes: int, of_bytes: str, of_words: str, cycles: float) -> Intrinsic:
    a = [te.placeholder((lanes, 2), DType.UINT16, name) for name in "ac"]
    b = [te.placeholder((lanes, 2), DType.INT16, name) for name in "bd"]
    r, as_bytes = te.axis(2), f"<{4 * lanes} x i8>"
    pattern = te.compute(
        (lanes,), lambda i: te.sum(wrapped_pairs([x[i, r] for x in a], [x[i, r] for x in b]), r), "dot"
    )
    spelling = "".join(f"%{name}_bytes = bitcast $a %{name} to {as_bytes}\n" for name in "abcd")
    spelling += f"""
        %first = call $a @llvm.x86.{of_bytes}({as_bytes} %a_bytes, {as_bytes} %b_bytes)
        %second = call $a @llvm.x86.{of_bytes}({as_bytes} %c_bytes, {as_bytes} %d_bytes)
        %both = add $a %first, %second
        %products = call $total @llvm.x86.{of_words}($a %both, $a splat (i16 1))
        %sum = add $total %total, %products
    """
    return Intrinsic(f"{feature.removesuffix('bw')}.pmaddubsw.twice", (feature,), pattern, spelling, cycles)


FAMILY = (
    _twice("avx512bw", 16, "avx512.pmaddubs.w.512", "avx512.pmaddw.d.512", 3.0),
    _twice("avx2", 8, "avx2.pmadd.ub.sw", "avx2.pmadd.wd", 1.6),
)
