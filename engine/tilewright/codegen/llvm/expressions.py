"""Expressions as LLVM values. A value that is the same in every lane stays scalar until a vector needs it."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from tilewright.codegen.llvm.memory import Memory
from tilewright.codegen.llvm.writer import Value, constant, element_type
from tilewright.lowering.ir import Holds, Index, Read, Store, may_fail
from tilewright.tensor import COMPARISONS, Const, DType, Expr, Op, Opcode, Partial

# For floats, signed integers, and unsigned integers or bool. `contract` allows fused multiply-adds and nothing else.
_INSTRUCTIONS = {
    Opcode.ADD: ("fadd contract", "add", "add"),
    Opcode.SUB: ("fsub contract", "sub", "sub"),
    Opcode.MUL: ("fmul contract", "mul", "mul"),
    Opcode.DIV: ("fdiv", "sdiv", "udiv"),
    Opcode.REM: ("frem", "srem", "urem"),
    Opcode.AND: ("", "and", "and"),
    Opcode.OR: ("", "or", "or"),
    Opcode.XOR: ("", "xor", "xor"),
    Opcode.SHL: ("", "shl", "shl"),
    Opcode.SHR: ("", "ashr", "lshr"),
    Opcode.LT: ("fcmp olt", "icmp slt", "icmp ult"),
    Opcode.LE: ("fcmp ole", "icmp sle", "icmp ule"),
    Opcode.EQ: ("fcmp oeq", "icmp eq", "icmp eq"),
    Opcode.NE: ("fcmp une", "icmp ne", "icmp ne"),
}
_INTRINSICS = {
    Opcode.MIN: ("minimum", "smin", "umin"),
    Opcode.MAX: ("maximum", "smax", "umax"),
    Opcode.ABS: ("fabs", "abs", ""),
    Opcode.CLZ: ("", "ctlz", "ctlz"),
    Opcode.SQRT: ("sqrt", "", ""),
    Opcode.FLOOR: ("floor", "", ""),
    Opcode.CEIL: ("ceil", "", ""),
    Opcode.ROUND: ("rint", "", ""),
    Opcode.TRUNC: ("trunc", "", ""),
}
_LAZY = frozenset({Opcode.SELECT, Opcode.PICK})
_ZEROS = ("0", constant("float", 0.0).text)
_FALSE, _TRUE = constant("i1", False), constant("i1", True)


@lru_cache(maxsize=1024)
def _constant(node: Const) -> Value:
    bits = int(np.asarray(node.value, node.dtype.numpy).view(np.uint16)) if node.dtype.is_half else node.value
    return constant(element_type(node.dtype), bits)


class Expressions:
    def __init__(self, memory: Memory) -> None:
        self.writer, self.indices, self.memory, self.target = memory.writer, memory.indices, memory, memory.target
        self.status = self.writer.alloca(4, 4)
        self.writer.store(constant("i32", 0), self.status)
        self._known: dict[tuple[Expr, Value | None], Value] = {}
        self._harmless: set[Expr] = set()
        self._partials: Sequence[Sequence[Value]] = ()

    def values(self, nodes: Sequence[Expr], mask: Value | None) -> list[Value]:
        """The expressions at the present indices. They touch memory only where `mask` allows."""
        self._known, self._harmless = {}, set()
        return [self._value(node, mask) for node in nodes]

    def assign(self, store: Store, mask: Value | None) -> None:
        values = self.values(store.computed, mask)
        offsets = iter(values[len(store.values) :])
        for target, value in zip(store.targets, values, strict=False):
            self.memory.store(target, None if target.dynamic is None else next(offsets), value, mask)

    def combined(self, combine: Sequence[Expr], left: Sequence[Value], right: Sequence[Value]) -> list[Value]:
        self._partials = left, right
        return self.values(combine, None)

    def report(self, status: Value) -> None:
        self.writer.store(self.writer.binary("or", self.writer.load("i32", self.status), status), self.status)

    def both(self, a: Value | None, b: Value) -> Value:
        return b if a is None else self._logical(Opcode.AND, a, b)

    def negated(self, a: Value) -> Value:
        return self.writer.binary("xor", a, _TRUE) if a.known is None else constant("i1", *(not x for x in a.known))

    def _value(self, node: Expr, mask: Value | None) -> Value:
        value = self._known.get((node, mask)) or self._known.get((node, None))
        if value is None:
            value = self._known[node, mask] = self._compute(node, mask)
        return value

    def _compute(self, node: Expr, mask: Value | None) -> Value:
        if type(node) is Read:
            return self.memory.load(node, None if node.dynamic is None else self._value(node.dynamic, mask), mask)
        if type(node) is Op:
            if node.code not in _LAZY:
                return self._operation(node, [self._value(arg, mask) for arg in node.args], mask)
            if node.code is Opcode.SELECT:
                return self._select(*node.args, mask=mask)
            return self._pick(node.args[0], node.args[1:], mask)
        match node:
            case Const():
                return _constant(node)
            case Partial(side, field):
                return self._partials[side][field]
            case Holds(affine):
                return self.indices.holds(affine)
            case Index(affine):
                index = self.indices.value(affine)
                return constant("i32", *index.known) if index.known else self.writer.resize(index, "i32", signed=True)
        raise TypeError(f"{node!r} is not loop IR")

    def _select(self, *args: Expr, mask: Value | None) -> Value:
        condition = self._value(args[0], mask)
        if condition.known is not None and not condition.lanes:
            return self._value(args[1 if condition.known[0] else 2], mask)
        if not any(self._needs_mask(side, mask) for side in args[1:]):
            return self.writer.select(condition, self._value(args[1], mask), self._value(args[2], mask))
        masks = self.both(mask, condition), self.both(mask, self.negated(condition))
        for side, other in ((0, 1), (1, 0)):
            if masks[other].known == (False,):
                return self._value(args[1 + side], mask)
        chosen, otherwise = (self._value(arg, side) for arg, side in zip(args[1:], masks, strict=True))
        gated = isinstance(args[1], Read) and (args[1], None) not in self._known and not masks[0].lanes
        if gated and otherwise.text in _ZEROS:  # behind a closed gate, the load has given zero
            return chosen
        return self.writer.select(condition, chosen, otherwise)

    def _needs_mask(self, node: Expr, mask: Value | None) -> bool:
        """Whether computing the node where it is not wanted might fault or fail."""
        if (node, mask) in self._known or (node, None) in self._known:
            return False
        if node not in self._harmless:
            if may_fail(node) or any(self._needs_mask(child, mask) for child in node.children()):
                return True
            self._harmless.add(node)
        return False

    def _pick(self, index: Expr, options: Sequence[Expr], mask: Value | None) -> Value:
        position = self._value(index, mask)
        if position.known is not None and not position.lanes and 0 <= position.known[0] < len(options):
            return self._value(options[int(position.known[0])], mask)
        result = self._value(options[-1], mask)
        for number, option in enumerate(options[:-1]):
            here = self.writer.binary("icmp eq", position, constant(position.element, number), "i1")
            result = self.writer.select(here, self._value(option, mask), result)
        return result

    def _operation(self, node: Op, args: Sequence[Value], mask: Value | None) -> Value:
        writer, code, source, a = self.writer, node.code, node.args[0].dtype, args[0]
        family = 0 if source.is_float else 1 if source.is_signed else 2
        if source is DType.BOOL and code in (Opcode.AND, Opcode.OR):
            return self._logical(code, *args)
        if code in COMPARISONS and source.is_float:
            return self._compared(_INSTRUCTIONS[code][family], *args)
        if code in _INSTRUCTIONS:
            return writer.binary(_INSTRUCTIONS[code][family], a, args[1], "i1" if code in COMPARISONS else None)
        match code:
            case Opcode.ROUNDED_MUL:  # PTX heeds only the missing flag, and Arm only the fence
                return writer.opaque(writer.binary("fmul", a, args[1]))
            case Opcode.MIN | Opcode.MAX if source.is_float and self.target.architecture != "aarch64":
                return self._extreme("fcmp olt" if code is Opcode.MIN else "fcmp ogt", *args)
            case Opcode.NEG if source.is_float:
                return writer.pure(a.element, a.lanes, f"fneg {a.typed}", a)
            case Opcode.NEG:
                return writer.binary("sub", constant(a.element, 0), a)
            case Opcode.NOT:
                return self.negated(a) if source is DType.BOOL else writer.binary("xor", a, constant(a.element, -1))
            case Opcode.CAST:
                return self._cast(a, source, node.dtype)
            case Opcode.BITCAST:
                return writer.convert("bitcast", a, element_type(node.dtype))
            case Opcode.CHECKED:
                index = writer.resize(a, "i64" if source.bits > 32 else "i32", signed=family == 1)
                return self._checked(index, args[1], mask)
        name = _INTRINSICS[code][family]
        if not name:
            return a
        lanes = max(arg.lanes for arg in args)
        spread = [writer.spread(arg, lanes) for arg in args]
        flags = [_FALSE] if name in ("abs", "ctlz") else []
        return writer.call(a.element, lanes, f"llvm.{name}.{spread[0].suffix}", *spread, *flags)

    def _logical(self, code: Opcode, a: Value, b: Value) -> Value:
        neutral = (code is Opcode.AND,)
        for known, other in ((a, b), (b, a)):
            if known.known is not None and not known.lanes:
                return other if known.known == neutral else known
        if a.known is not None and b.known is not None:
            return constant("i1", *map(min if code is Opcode.AND else max, a.known, b.known))
        return self.writer.binary(code, a, b)

    def _extreme(self, comparison: str, a: Value, b: Value) -> Value:
        """A compare and select gives its second operand if either is NaN, and is one instruction on x86."""
        if b.known is not None:
            a, b = b, a
        result = self.writer.select(self._compared(comparison, a, b), a, b)
        if a.known is not None and not math.isnan(a.known[0]):
            return result
        return self.writer.select(self._compared("fcmp uno", a, a), a, result)

    def _compared(self, comparison: str, a: Value, b: Value) -> Value:
        """Helium's "less" holds for a NaN, yet LLVM swaps "greater" for it where it sees a scalar or a zero."""
        writer, lanes = self.writer, max(a.lanes, b.lanes)
        if self.target.has("mve") and lanes:
            a, b = (writer.spread(x, lanes) for x in (a, b))
            # LLVM would compare a value with zero, in place of itself.
            a, b = (a, writer.opaque(a)) if a == b else (writer.opaque(a), writer.opaque(b))
        return writer.binary(comparison, a, b, "i1")

    def _cast(self, a: Value, source: DType, goal: DType) -> Value:
        writer, element = self.writer, element_type(goal)
        if source is DType.FLOAT16:
            return writer.convert("fpext", writer.convert("bitcast", a, "half"), element)
        if goal is DType.FLOAT16:
            return writer.convert("bitcast", writer.convert("fptrunc", a, "half"), element)
        if goal is DType.BOOL:
            return writer.binary("fcmp une" if source.is_float else "icmp ne", a, constant(a.element, 0), "i1")
        if source.is_float and goal.is_float:
            return writer.convert("fpext" if goal.bits > source.bits else "fptrunc", a, element)
        if goal.is_float:
            return self._unscaled(writer.convert("sitofp" if source.is_signed else "uitofp", a, element))
        if source.is_float:
            signed = goal.is_signed or goal.bits < 32
            whole = writer.convert("fptosi" if signed else "fptoui", self._unscaled(a), f"i{max(goal.bits, 32)}")
            a = writer.pure(whole.element, whole.lanes, f"freeze {whole.typed}", whole)
        return writer.resize(a, element, signed=source.is_signed)

    def _unscaled(self, a: Value) -> Value:
        """LLVM folds a power of two into Helium's conversions, and aborts if a register holds its exponent too."""
        return self.writer.opaque(a) if self.target.has("mve") and a.lanes else a

    def _checked(self, index: Value, extent: Value, mask: Value | None) -> Value:
        writer = self.writer
        extent = (
            extent._replace(element=index.element)
            if extent.known
            else writer.resize(extent, index.element, signed=False)
        )
        inside = writer.binary("icmp ult", index, extent, "i1")
        failed = self.both(mask, self.negated(inside))
        if failed.lanes:
            failed = writer.call("i1", 0, f"llvm.vector.reduce.or.{failed.suffix}", failed)
        self.report(writer.convert("zext", failed, "i32"))
        return writer.resize(writer.select(inside, index, constant(index.element, 0)), "i32", signed=False)
