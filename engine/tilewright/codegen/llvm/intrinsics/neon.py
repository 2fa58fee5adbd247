"""The dot products of 64-bit Arm, in LLVM."""

from tilewright.codegen.llvm.intrinsics.spelling import Spelling, accumulating
from tilewright.codegen.llvm.writer import Value, Writer


def _multiply_add_pairs(sign: str) -> Spelling:
    """SMULL and SADALP, or with the sign "u" their unsigned twins."""

    def spell(writer: Writer, total: Value, a: Value, b: Value) -> Value:
        products = writer.call("i16", 8, f"llvm.aarch64.neon.{sign}mull.v8i16", a, b)
        return writer.binary(
            "add", total, writer.call("i32", 4, f"llvm.aarch64.neon.{sign}addlp.v4i32.v8i16", products)
        )

    return spell


SPELLINGS: dict[str, Spelling] = {
    "neon.sdot": accumulating("llvm.aarch64.neon.sdot.v4i32.v16i8"),
    "neon.udot": accumulating("llvm.aarch64.neon.udot.v4i32.v16i8"),
    "neon.usdot": accumulating("llvm.aarch64.neon.usdot.v4i32.v16i8"),
    "neon.smull": _multiply_add_pairs("s"),
    "neon.umull": _multiply_add_pairs("u"),
    "neon.bfdot": accumulating("llvm.aarch64.neon.bfdot.v4f32.v8bf16", "bfloat"),
}
