"""Operations that machines lack, or that trap on them, rewritten with those that they have.

After this, a divisor is never zero, and the only conversions of half-width floats are float16 to and from float32.
"""

from tilewright.lowering.elementary import expand_elementary
from tilewright.tensor import te
from tilewright.tensor.dtype import DType
from tilewright.tensor.expr import Const, Expr, Op, Opcode


def expand_arithmetic(node: Expr) -> Expr:
    """A rule for `rewrite`."""
    match node:
        case Op(Opcode.DIV | Opcode.REM as code, (a, b), dtype) if dtype.is_integer:
            return _truncated(code, a, b)
        case Op(Opcode.FLOORDIV | Opcode.FLOORMOD as code, (a, b), dtype) if dtype.is_integer:
            return _floored(code, a, b)
        case Op(Opcode.FLOORDIV, (a, b)):
            return te.floor(a / b)
        case Op(Opcode.FLOORMOD, (a, b)):
            rest = expand_elementary(te.remainder(a, b))
            return te.select(rest.not_equal(0) & ((rest < 0) ^ (b < 0)), rest + b, rest)
        case Op(Opcode.POW, (base, exponent), dtype) if dtype.is_integer:
            return _whole_power(base, exponent)
        case Op(Opcode.CAST, (source,), dtype) if source.dtype.is_half or dtype.is_half:
            return _from_single(_to_single(source, dtype), dtype)
    return expand_elementary(node)


def _truncated(code: Opcode, a: Expr, b: Expr) -> Expr:
    if isinstance(b, Const) and b.value not in (0, -1):
        return Op(code, (a, b), a.dtype)
    awkward = b.equal(0) | b.equal(-1) if a.dtype.is_signed else b.equal(0)
    result = Op(code, (a, te.select(awkward, 1, b)), a.dtype)
    return te.select(awkward, a * b, result) if code is Opcode.DIV else result


def _floored(code: Opcode, a: Expr, b: Expr) -> Expr:
    rest = _truncated(Opcode.REM, a, b)
    short = rest.not_equal(0) & ((rest < 0) ^ (b < 0))
    if code is Opcode.FLOORMOD:
        return te.select(short, rest + b, rest)
    return _truncated(Opcode.DIV, a, b) - short.astype(a.dtype)


def _whole_power(base: Expr, exponent: Expr) -> Expr:
    result: Expr = te.const(1, base.dtype)
    for bit in range(base.dtype.bits - base.dtype.is_signed):
        result = result * te.select(((exponent >> bit) & 1).equal(1), base, 1)
        base = base * base
    return result


def _to_single(source: Expr, goal: DType) -> Expr:
    if source.dtype is DType.BFLOAT16:
        return (source.bitcast(DType.UINT16).astype(DType.UINT32) << 16).bitcast(DType.FLOAT32)
    single = source.astype(DType.FLOAT32)
    if source.dtype is not DType.FLOAT64 or goal is not DType.FLOAT16:
        return single
    # Rounding to odd on the way keeps two roundings equal to one.
    back, bits = single.astype(DType.FLOAT64), single.bitcast(DType.UINT32)
    odd = (bits - (abs(back) > abs(source)).astype(DType.UINT32)) | 1
    return te.select((back < source) | (back > source), odd, bits).bitcast(DType.FLOAT32)


def _from_single(single: Expr, goal: DType) -> Expr:
    if goal is not DType.BFLOAT16:
        return single.astype(goal)
    bits = single.bitcast(DType.UINT32)
    nearest = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return te.select(single.equal(single), nearest, (bits >> 16) | 0x40).astype(DType.UINT16).bitcast(goal)
