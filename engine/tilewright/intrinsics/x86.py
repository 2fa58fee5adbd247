"""The dot products of x86.

`pmaddubsw` saturates at 16 bits, and its pattern says so: it never stands for a plain sum of products.
"""

from tilewright.intrinsics.intrinsic import Intrinsic, accumulating, dot_product
from tilewright.targets import Target
from tilewright.tensor import DType, Expr, Tensor, te

_BYTES = (4, DType.UINT8, DType.INT8)
_WORDS = (2, DType.INT16, DType.INT16)


def _bfloat_pace(target: Target) -> float:
    """Intel's cores take two cycles, in which they could do twice as many products in float32."""
    return target.fma_units if target.cpu.startswith("znver") else 0.5


def saturated_pair(unsigned: Expr, signed: Expr) -> Expr:
    """The sum of the products of the bytes of a uint16 and an int16, held within 16 bits, as int32."""
    a, b = unsigned.astype(DType.INT32), signed.astype(DType.INT32)
    return te.clip((a & 0xFF) * (b << 24 >> 24) + (a >> 8) * (b >> 8), -(2**15), 2**15 - 1)


def saturated_pairs(lanes: int) -> Tensor:
    a, b = te.placeholder((lanes, 2), DType.UINT16, "a"), te.placeholder((lanes, 2), DType.INT16, "b")
    r = te.axis(2)
    return te.compute((lanes,), lambda i: te.sum(saturated_pair(a[i, r], b[i, r]), r), "dot")


def _added(function: str, a: str = "$a %a", b: str = "$b %b") -> str:
    return f"""
        %products = call $total @llvm.x86.{function}({a}, {b})
        %sum = add $total %total, %products
    """


def _saturating(lanes: int, of_bytes: str, of_words: str) -> str:
    """The pairs' sums are multiplied by one, which adds them in pairs again."""
    return f"""
        %left = bitcast $a %a to <{4 * lanes} x i8>
        %right = bitcast $b %b to <{4 * lanes} x i8>
        %pairs = call $a @llvm.x86.{of_bytes}(<{4 * lanes} x i8> %left, <{4 * lanes} x i8> %right)
    """ + _added(of_words, "$a %pairs", "$a splat (i16 1)")


def _vnni(family: str, instruction: str, features: tuple[str, ...], lanes: int) -> Intrinsic:
    pattern = dot_product(lanes, *(_BYTES if instruction == "vpdpbusd" else _WORDS))
    spelling = accumulating(f"llvm.x86.avx512.{instruction}.{32 * lanes}")
    if lanes == 16:
        return Intrinsic(f"{family}.{instruction}", features, pattern, spelling, 1.0, lambda target: target.fma_units)
    return Intrinsic(f"{family}.{instruction}", features, pattern, spelling, 0.55)


FAMILY = (
    _vnni("avx512", "vpdpbusd", ("avx512vnni", "avx512bw"), 16),
    _vnni("avx512", "vpdpwssd", ("avx512vnni", "avx512bw"), 16),
    Intrinsic("avx512.pmaddwd", ("avx512bw",), dot_product(16, *_WORDS), _added("avx512.pmaddw.d.512"), 1.2),
    Intrinsic(
        "avx512.pmaddubsw",
        ("avx512bw",),
        saturated_pairs(16),
        _saturating(16, "avx512.pmaddubs.w.512", "avx512.pmaddw.d.512"),
        1.8,
    ),
    Intrinsic(
        "avx512.vdpbf16ps",
        ("avx512bf16", "avx512bw"),
        dot_product(16, 2, DType.BFLOAT16, DType.BFLOAT16),
        accumulating("llvm.x86.avx512bf16.dpbf16ps.512", "<32 x bfloat>"),
        1.0,
        _bfloat_pace,
        precision="bf16",
    ),
    _vnni("avx512vl", "vpdpbusd", ("avx512vnni", "avx512vl"), 8),
    _vnni("avxvnni", "vpdpbusd", ("avxvnni",), 8),
    _vnni("avxvnni", "vpdpwssd", ("avxvnni",), 8),
    Intrinsic("avx2.pmaddwd", ("avx2",), dot_product(8, *_WORDS), _added("avx2.pmadd.wd"), 0.65, width_cost=0.02),
    Intrinsic("avx2.pmaddubsw", ("avx2",), saturated_pairs(8), _saturating(8, "avx2.pmadd.ub.sw", "avx2.pmadd.wd"), 1),
    Intrinsic("sse2.pmaddwd", ("sse2",), dot_product(4, *_WORDS), _added("sse2.pmadd.wd"), 0.65),
)
