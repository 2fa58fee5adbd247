"""The dot and matrix products of Arm's NEON. Without SDOT, products are formed in 16 bits and added in pairs."""

from tilewright.intrinsics.intrinsic import Intrinsic, accumulating, dot_product, product
from tilewright.targets import Target
from tilewright.tensor import DType, Tensor

_S8, _U8, _BF16 = DType.INT8, DType.UINT8, DType.BFLOAT16


def _pace(target: Target) -> float:
    """The cycles are those of a core with two vector units."""
    return max(target.fma_units / 2, 1.0)


def _aarch64(
    name: str, features: tuple[str, ...], pattern: Tensor, spelling: str, cycles: float, precision: str | None = None
) -> Intrinsic:
    needs = ("neon", *features)
    return Intrinsic(f"neon.{name}", needs, pattern, spelling, cycles, _pace, precision=precision, only_on="aarch64")


def _of_bytes(name: str, feature: str, pattern: Tensor) -> Intrinsic:
    return _aarch64(name, (feature,), pattern, accumulating(f"llvm.aarch64.neon.{name}.v4i32.v16i8"), 0.5)


def _matrices(left: DType, right: DType) -> Tensor:
    return product("ir,jr->ij", {"i": 2, "j": 2, "r": 8}, left, right)


def _widening(sign: str, dtype: DType) -> tuple[Intrinsic, Intrinsic]:
    """SMULL and SADALP, or with the sign "u" their unsigned twins; and 32-bit Arm's VMULL and VPADAL."""
    pattern = dot_product(4, 2, dtype, dtype)
    wide = f"""
        %products = call <8 x i16> @llvm.aarch64.neon.{sign}mull.v8i16($a %a, $b %b)
        %pairs = call $total @llvm.aarch64.neon.{sign}addlp.v4i32.v8i16(<8 x i16> %products)
        %sum = add $total %total, %pairs
    """
    narrow = f"""
        %products = call <8 x i16> @llvm.arm.neon.vmull{sign}.v8i16($a %a, $b %b)
        %sum = call $total @llvm.arm.neon.vpadal{sign}.v4i32.v8i16($total %total, <8 x i16> %products)
    """
    return (
        _aarch64(f"{sign}mull", (), pattern, wide, 1.0),
        Intrinsic(f"armv7.vmull.{sign}8", ("neon",), pattern, narrow, 2.0, only_on="armv7"),
    )


_BFDOT = accumulating("llvm.aarch64.neon.bfdot.v4f32.v8bf16", "<8 x bfloat>")

FAMILY = (
    _of_bytes("sdot", "dotprod", dot_product(4, 4, _S8, _S8)),
    _of_bytes("udot", "dotprod", dot_product(4, 4, _U8, _U8)),
    _of_bytes("usdot", "i8mm", dot_product(4, 4, _U8, _S8)),
    _of_bytes("smmla", "i8mm", _matrices(_S8, _S8)),
    _of_bytes("ummla", "i8mm", _matrices(_U8, _U8)),
    _of_bytes("usmmla", "i8mm", _matrices(_U8, _S8)),
    *_widening("s", _S8),
    *_widening("u", _U8),
    _aarch64("bfdot", ("bf16",), dot_product(4, 2, _BF16, _BF16), _BFDOT, 0.5, "bf16"),
)
