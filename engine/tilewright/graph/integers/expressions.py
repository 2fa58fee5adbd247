"""An integer expression that has floats inside, as one that has none.

A function of one byte is looked up, and so is exact. Anything else is first read as a `Linear`.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

import numpy as np

from tilewright.graph.integers import curves
from tilewright.graph.integers.known import (
    NeedsFloats,
    Table,
    is_data,
    is_known,
    joined,
    known,
    number,
    operands_of,
    replaced,
)
from tilewright.graph.integers.linear import (
    USUAL_ROOM,
    WORD,
    Linear,
    Whole,
    chosen,
    extreme,
    product,
    quotient,
    rounded,
)
from tilewright.graph.integers.ranges import Ranges
from tilewright.graph.pruning import dag_of
from tilewright.tensor import (
    COMPARISONS,
    TRANSCENDENTALS,
    Array,
    Axis,
    DType,
    Expr,
    Load,
    Op,
    Opcode,
    Tensor,
    apply,
    substitute,
    te,
    walk,
)
from tilewright.tensor.evaluate import evaluate

_CURVED = TRANSCENDENTALS | {Opcode.SQRT}
_FLOAT32_ERROR = 2.0**-22
_MOST_CASES = 64


def has_floats(roots: Iterable[Expr]) -> bool:
    return any(node.dtype.is_float for node in walk(roots))


class Rewriting:
    """Of expressions in which equal nodes are one object, and whose loads are of integers and constants alone.

    Without `may_round`, only what is exact will do.
    """

    def __init__(self, ranges: Ranges, shared: Callable[[Expr], Expr], *, may_round: bool) -> None:
        self.ranges, self.shared, self.may_round = ranges, shared, may_round
        self._reals: dict[Expr, Linear] = {}
        self._cases = 0

    def integral(self, node: Expr) -> Expr:
        if not has_floats([node]):
            return node
        if isinstance(node, Load):
            return node.with_children(tuple(map(self.integral, node.indices)))
        if is_known(node):
            return known(node).stored(node.dtype)
        if (byte := lone_byte(node)) is not None:
            return _looked_up(node, byte)
        if self._cases < _MOST_CASES and (test := _test_of_place(node)) is not None:
            self._cases += 1
            return te.select(test, *(self.integral(self.shared(_assuming(node, test, side))) for side in (1, 2)))
        match node:
            case Op(Opcode.ADD, (Op(Opcode.CAST, (Op(Opcode.ROUND, (real,)),)), zero), DType.INT32) if is_known(zero):
                origin = known(zero)
                steps = self._rounded(real, int(origin.scalar or 0))
                return steps + origin.stored(WORD) if origin.places else steps
            case Op(Opcode.CAST, (Op(Opcode.ROUND, (real,)),), dtype) if dtype.is_integer:
                return self._rounded(real, 0).astype(dtype)
            case Op(code, (a, b)) if code in COMPARISONS and a.dtype.is_float:
                return _compared(code, self.real(a).minus(self.real(b)), exactly=not self.may_round)
            case Op(_, args) if not any(arg.dtype.is_float for arg in args):
                return node.with_children(tuple(map(self.integral, args)))
        raise NeedsFloats("it converts a float without quantising it")

    def _rounded(self, real: Expr, zero: int) -> Expr:
        if not self.may_round:
            raise NeedsFloats("it rounds a float without quantising it")
        low, high, inner = _unclamped(real)
        limits = (low, high) if math.isfinite(high - low) else None
        x = (self._curve(inner, limits) or self.real(inner)).clamped(low, high)
        if x.room >= USUAL_ROOM:
            x = replace(x, terms=tuple(term._replace(whole=self.ranges.tightened(term.whole)) for term in x.terms))
        return rounded(x, zero)

    def real(self, node: Expr) -> Linear:
        if node not in self._reals:
            self._reals[node] = Linear((), known(node)) if is_known(node) else self._curve(node) or self._real(node)
        return self._reals[node]

    def _real(self, node: Expr) -> Linear:
        low, high, inner = _unclamped(node)
        if inner is not node:
            return self.real(inner).clamped(low, high)
        match node:
            case Op(Opcode.CAST, (source,), DType.FLOAT32 | DType.FLOAT64):
                return self.real(source) if source.dtype.is_float else self._integer(self.integral(source))
            case Op(Opcode.ADD, (a, b)):
                return self.real(a).plus(self.real(b))
            case Op(Opcode.SUB, (a, b)):
                return self.real(a).minus(self.real(b))
            case Op(Opcode.NEG, (a,)):
                return self.real(a).times(number(-1))
            case Op(Opcode.MUL | Opcode.ROUNDED_MUL, (a, b)):
                x, y = sorted((self.real(a), self.real(b)), key=lambda x: not x.terms)
                return product(x, y) if y.terms else x.times(y.settled().offset)
            case Op(Opcode.DIV, (a, b)):
                x, y = self.real(a), self.real(b)
                return quotient(x, y) if y.terms else x.times(number(1) / y.settled().offset)
            case Op(Opcode.MAX | Opcode.MIN as code, (a, b)):
                return extreme(self.real(a), self.real(b), larger=code is Opcode.MAX)
            case Op(Opcode.ABS, (a,)):
                return extreme(self.real(a), self.real(a).times(number(-1)), larger=True).clamped(0, math.inf)
            case Op(Opcode.SELECT, (test, a, b)):
                return chosen(self.integral(test), self.real(a), self.real(b))
            case Op(code):
                raise NeedsFloats(f"it takes the {code} of a float")
        raise NeedsFloats("it reads a float")

    def _integer(self, node: Expr) -> Linear:
        """What is known of it goes into the offset, as the share of a zero point in a sum of products does."""
        if is_known(node):
            return Linear((), known(node))
        match node:
            case Op(Opcode.CAST, (source,), dtype) if dtype.holds(source.dtype):
                return self._integer(source)
            case Op(Opcode.ADD | Opcode.SUB as code, (a, b), dtype) if is_known(b) or is_known(a):
                x = (Linear.plus if code is Opcode.ADD else Linear.minus)(self._integer(a), self._integer(b))
                if dtype.lowest <= x.span[0] and x.span[1] <= dtype.highest:
                    return x
            case Load(Tensor(body=Expr() as body) as stage, indices, dtype=DType.INT32) if (
                stage not in self.ranges.stated
            ):
                return self._integer(self.shared(substitute([body], dict(zip(stage.axes, indices, strict=True)))[0]))
        whole = self.ranges.of(node)
        if whole.bits < 32:
            return Linear.of(whole if node.dtype.is_integer and node.dtype.bytes < 4 else _narrowed(whole, 0))
        return Linear.of(_narrowed(whole, whole.bits - 31), number(2.0 ** (whole.bits - 31)))

    def _curve(self, node: Expr, limits: curves.Limits | None = None) -> Linear | None:
        """If the node is a function of one number that takes more than arithmetic."""
        nodes = operands_of(node)
        if not any(map(_is_curved, nodes)) or _unclamped(node)[2] is not node:
            return None
        inner = (x for x in reversed(nodes[:-1]) if x.dtype.is_float and not is_known(x) and _decides(x, node))
        below = [x for x in inner if any(getattr(y, "code", None) in _CURVED for y in _above(x, node))]
        if (argument := next((x for x in below if not any(map(_is_curved, operands_of(x)))), None)) is None:
            return None if not below else curves.curve(partial(_at, node, below[-1]), self.real(below[-1]), limits)
        if isinstance(node, Op) and node.code is Opcode.EXP and node.args[0] is argument:
            return curves.exponential(self.real(argument), limits)
        return curves.curve(partial(_at, node, argument), self.real(argument), limits)


def _narrowed(whole: Whole, shift: int) -> Whole:
    value = (whole.value >> shift if shift else whole.value).astype(WORD)
    return Whole(value, whole.low >> shift, whole.high >> shift, whole.slack / 2**shift + bool(shift))


def _is_curved(node: Expr) -> bool:
    return isinstance(node, Op) and node.code in _CURVED and not is_known(node)


def _is_scalar(node: Expr) -> bool:
    """Whether the node, taken alone, is the same everywhere."""
    return not is_data(node) and not isinstance(node, Axis) and not (isinstance(node, Load) and node.tensor.size > 1)


def _above(part: Expr, node: Expr) -> list[Expr]:
    return operands_of(replaced(node, lambda x: te.const(0, x.dtype) if x is part else x))


def _decides(part: Expr, node: Expr) -> bool:
    return all(map(_is_scalar, _above(part, node)))


def lone_byte(node: Expr) -> Load | None:
    """The load of 8 bits of which the node is a function, if it is."""
    match [x for x in operands_of(node) if not _is_scalar(x)]:
        case [Load(dtype=DType.INT8 | DType.UINT8) as byte]:
            return byte
    return None


def _at(node: Expr, part: Expr, points: Array) -> Array:
    """The node, for each of these values of a part of it: in its own arithmetic for integers, or else in float64."""
    table = Table.of(points.astype(part.dtype.numpy) if part.dtype.is_integer else points)
    as_is = te.placeholder(points.shape, part.dtype)

    def value(i: Expr) -> Expr:
        def change(x: Expr) -> Expr:
            return as_is[i] if x is part else known(x).stored(x.dtype) if isinstance(x, Load) else x

        return replaced(node, change)

    dag = dag_of([te.compute(points.shape, value)])
    return evaluate(dag, [table.data], in_float64=part.dtype.is_float)[0]


def _looked_up(node: Expr, byte: Load) -> Expr:
    every = np.arange(256, dtype=np.uint8).view(byte.dtype.numpy)
    table = _at(node, byte, every)
    low, high = int(table.min()), int(table.max())
    shifts = (table.astype(np.int64) - every)[(table > low) & (table < high)]
    if node.dtype.bytes > 2 or not shifts.size or not np.array_equal(np.clip(every + shifts[:1], low, high), table):
        return Table.of(table)[te.checked(byte.bitcast(DType.UINT8), 256)]
    shift = int(shifts[0])
    value = byte.astype(WORD) + shift if shift or table.dtype != every.dtype else byte
    value = te.maximum(value, low) if low > byte.dtype.lowest + shift else value
    value = te.minimum(value, high) if high < byte.dtype.highest + shift else value
    return value.astype(node.dtype)


def _test_of_place(node: Expr) -> Expr | None:
    """The outermost test by which a join or a padding picks the data. Each of its cases is rounded on its own."""
    for x in reversed(operands_of(node)):
        if isinstance(x, Op) and x.code is Opcode.SELECT and not is_known(x):
            tested = operands_of(x.args[0])
            if x.dtype.is_float and not any(y.dtype.is_float or isinstance(y, Load) for y in tested):
                return x.args[0]
    return None


def _assuming(node: Expr, test: Expr, side: int) -> Expr:
    def change(x: Expr) -> Expr:
        is_decided = isinstance(x, Op) and x.code is Opcode.SELECT and x.args[0] is test
        return _assuming(x.children()[side], test, side) if is_decided else x

    return replaced(node, change)


def _unclamped(node: Expr) -> tuple[float, float, Expr]:
    """The limits that the node's last operations hold a value within, and that value."""
    match node:
        case Op(Opcode.MAX | Opcode.MIN as code, (a, b)):
            is_larger = code is Opcode.MAX
        case Op(Opcode.SELECT, (Op(Opcode.LT | Opcode.LE, (a, b)), x, y)) if {a, b} == {x, y}:
            is_larger = x is b
        case _:
            return -math.inf, math.inf, node
    for value, other in ((a, b), (b, a)):
        if is_known(other) and (limit := known(other).scalar) is not None and not math.isnan(limit):
            low, high, inner = _unclamped(value)
            held = max if is_larger else min
            return held(low, limit), held(high, limit), inner
    return -math.inf, math.inf, node


def _compared(code: Opcode, difference: Linear, *, exactly: bool) -> Expr:
    """With zero, as surely as float32 can. `exactly`, no value may lie where float32's rounding would decide."""
    if not difference.terms:
        return apply(code, joined(np.sign, difference.settled().offset).stored(WORD), 0)
    x = difference.single()
    if not (x.terms[0].factor.numbers > 0).all():
        x = x.fixed()
    ((whole, factor),) = x.terms
    edge = joined(lambda at: np.clip(np.round(-at, 9), -(2**31), 2**31 - 1), x.offset / factor)
    gaps, doubt = np.abs((edge - edge.rounded()).numbers), _FLOAT32_ERROR * whole.reach
    if whole.slack > doubt or (exactly and (whole.slack or doubt > 0.25 or ((gaps > 0) & (gaps < doubt)).any())):
        raise NeedsFloats("it compares floats that are not on one scale")
    below, above = (joined(end, edge).stored(WORD) for end in (np.floor, np.ceil))
    if code in (Opcode.LT, Opcode.LE):
        return apply(code, whole.word, above if code is Opcode.LT else below)
    is_equal = (whole.word <= below) & (whole.word >= above)
    return is_equal if code is Opcode.EQ else ~is_equal
