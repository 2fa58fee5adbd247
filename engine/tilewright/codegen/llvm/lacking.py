"""Rounding and float16 where a CPU has no instruction for them. LLVM would call a library, one lane at a time."""

from tilewright.codegen.llvm.expressions import Expressions
from tilewright.codegen.llvm.writer import Value
from tilewright.lowering.elementary.floats import FORMATS, times_sign
from tilewright.targets import Target
from tilewright.tensor import DType, Expr, Op, Opcode, te


class SelfContained(Expressions):
    def _compute(self, node: Expr, mask: Value | None) -> Value:
        match node:
            case Op(Opcode.ROUND | Opcode.FLOOR | Opcode.CEIL | Opcode.TRUNC as code, (x,)) if not _rounds(self.target):
                return self._value(whole_number(code, x), mask)
            case Op(Opcode.CAST, (x,), dtype) if DType.FLOAT16 in (x.dtype, dtype) and not _has_halves(self.target):
                return self._value(_to_half(x) if dtype is DType.FLOAT16 else _from_half(x), mask)
        return super()._compute(node, mask)


def _rounds(target: Target) -> bool:
    return {"x86_64": target.has("sse4.1"), "armv7": False}.get(target.architecture, True)


def _has_halves(target: Target) -> bool:
    return {"x86_64": target.has("f16c"), "armv7": target.has("vfp4"), "wasm32": False}.get(target.architecture, True)


def whole_number(code: Opcode, x: Expr) -> Expr:
    if code is Opcode.TRUNC:
        return times_sign(whole_number(Opcode.FLOOR, abs(x)), x)
    if code is Opcode.CEIL:
        return -whole_number(Opcode.FLOOR, -x)
    nearest = _nearest_even(x)
    return nearest if code is Opcode.ROUND else te.select(x < nearest, nearest - 1.0, nearest)


def _nearest_even(x: Expr) -> Expr:
    """A sum that leaves no bits for a fraction is rounded by the addition itself."""
    whole, size = 2.0 ** FORMATS[x.dtype].fraction_bits, abs(x)
    return times_sign(te.select(size < whole, size + whole - whole, size), x)


def _from_half(half: Expr) -> Expr:
    """A small one is the difference of two normal floats, since subnormal ones are slow, and zero to NEON."""
    bits = half.bitcast(DType.UINT16).astype(DType.INT32)
    size = bits & 0x7FFF
    small = ((size | 0x3F00_0000).bitcast(DType.FLOAT32) - 0.5).bitcast(DType.INT32)
    normal = (size << 13) + te.select(size < 0x7C00, te.const(112 << 23, DType.INT32), 224 << 23)
    return (te.select(size < 0x400, small, normal) | (bits ^ size) << 16).bitcast(DType.FLOAT32)


def _to_half(single: Expr) -> Expr:
    """To the nearest, with ties to even. Adding a half rounds a small one to the steps of a subnormal."""
    bits = single.bitcast(DType.INT32)
    size = bits & 0x7FFF_FFFF
    small = (size.bitcast(DType.FLOAT32) + 0.5).bitcast(DType.INT32) - 0x3F00_0000
    normal = te.minimum((size - (112 << 23) + 0xFFF + ((size >> 13) & 1)) >> 13, 0x7C00)
    unsigned = te.select(size < 113 << 23, small, te.select(size <= 0x7F80_0000, normal, 0x7E00))
    return (unsigned | (bits >> 16) & 0x8000).astype(DType.UINT16).bitcast(DType.FLOAT16)
