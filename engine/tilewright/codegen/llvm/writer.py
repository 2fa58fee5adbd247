"""Writing LLVM instructions into nested scopes.

A pure instruction is written once, in the outermost scope that has its operands. That does the work of common
subexpression elimination and of hoisting, so LLVM needs only a short list of passes.
"""

import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from tilewright.tensor import DType

_WEIGHTS = {
    None: "",
    True: ', !prof !{!"branch_weights", i32 8, i32 1}',
    False: ', !prof !{!"branch_weights", i32 1, i32 8}',
}
_FLOATS = {DType.FLOAT32: "float", DType.FLOAT64: "double"}


def element_type(dtype: DType) -> str:
    """Half-width floats travel as their bits."""
    return "i1" if dtype is DType.BOOL else _FLOATS.get(dtype, f"i{dtype.bits}")


def vector_type(element: str, lanes: int) -> str:
    return f"<{lanes} x {element}>" if lanes else element


class Value(NamedTuple):
    text: str
    element: str
    lanes: int = 0
    """Zero for a scalar."""
    depth: int = 0
    known: tuple[float, ...] | None = None
    """For a constant: its value, or one for each lane."""

    @property
    def type(self) -> str:
        return vector_type(self.element, self.lanes)

    @property
    def typed(self) -> str:
        return f"<{self.lanes} x {self.element}> {self.text}" if self.lanes else f"{self.element} {self.text}"

    @property
    def suffix(self) -> str:
        """The type as the names of overloaded intrinsics spell it."""
        element = {"float": "f32", "double": "f64", "ptr": "p0"}.get(self.element, self.element)
        return f"v{self.lanes}{element}" if self.lanes else element


def constant(element: str, *values: float) -> Value:
    """A scalar, or with several different values a vector."""
    if len(set(values)) == 1:
        return Value(_literal(element, values[0]), element, known=values[:1])
    listed = ", ".join(f"{element} {_literal(element, value)}" for value in values)
    return Value(f"<{listed}>", element, len(values), known=values)


def _literal(element: str, value: float) -> str:
    if element in ("float", "double"):
        return "0x" + struct.pack(">d", value).hex().upper()
    if element == "i1":
        return "true" if value else "false"
    half = 1 << int(element[1:]) - 1
    return str((int(value) + half) % (2 * half) - half)


@dataclass
class Module:
    declarations: dict[str, str] = field(default_factory=dict)
    functions: list[str] = field(default_factory=list)


@dataclass
class _Scope:
    label: str
    """The block that is being written."""
    lines: list[str] = field(default_factory=list)
    values: dict[object, Value] = field(default_factory=dict)
    carried: dict[tuple[Value, str], Value] = field(default_factory=dict)


class Writer:
    """One function's body."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self._scopes = [_Scope("entry")]
        self._allocas: list[str] = []
        self._numbers = itertools.count()
        self._spread: dict[Value, Value] = {}
        self._floor = 0
        """The scope above which nothing is hoisted."""

    @property
    def place(self) -> object:
        """Equal only between instructions that no branch or loop parts."""
        return self._scopes[-1].label

    def finish(self, heading: str) -> None:
        lines = [f"{heading} {{", "entry:", *self._allocas, *self._scopes[0].lines, "}"]
        self.module.functions.append("\n".join(lines))

    def pure(self, element: str, lanes: int, text: str, *operands: Value) -> Value:
        """An instruction that may run anywhere, any number of times."""
        depth = 0
        for operand in operands:
            depth = operand.depth if operand.depth > depth else depth
        if depth < self._floor:
            return self._scopes[depth].values.get(text) or self._write(self._floor, element, lanes, text, text)
        return self._write(depth, element, lanes, text, text)

    @contextmanager
    def seldom(self) -> Iterator[None]:
        """What is written in this scope seldom runs, so none of it is hoisted to where it always would."""
        outer = self._floor, dict(self._spread)
        self._floor = len(self._scopes) - 1
        yield
        self._floor, self._spread = outer

    def here(self, element: str, lanes: int, text: str, version: object = None) -> Value:
        """An instruction that stays in place. It is shared only with an equal one of the same `version`."""
        return self._write(len(self._scopes) - 1, element, lanes, text, (text, version or object()))

    def do(self, text: str) -> None:
        self._scopes[-1].lines.append(f"  {text}")

    def load(self, element: str, pointer: Value) -> Value:
        return self.here(element, 0, f"load {element}, {pointer.typed}")

    def store(self, value: Value, pointer: Value, alignment: int = 0) -> None:
        self.do(f"store {value.typed}, {pointer.typed}{f', align {alignment}' if alignment else ''}")

    def is_set(self, value: Value) -> Value:
        return self.binary("icmp ne", value, constant(value.element, 0), "i1")

    def _write(self, depth: int, element: str, lanes: int, text: str, key: object) -> Value:
        scope = self._scopes[depth]
        value = scope.values.get(key)
        if value is None:
            value = scope.values[key] = Value(f"%v{next(self._numbers)}", element, lanes, depth)
            scope.lines.append(f"  {value.text} = {text}")
        return value

    def alloca(self, size: int, alignment: int) -> Value:
        value = Value(f"%v{next(self._numbers)}", "ptr")
        self._allocas.append(f"  {value.text} = alloca [{size} x i8], align {alignment}")
        return value

    def call_text(self, result: str, name: str, arguments: Sequence[Value], attributes: Sequence[str] = ()) -> str:
        """A call of an intrinsic, which is declared on first use. `attributes` go with the leading arguments."""
        self.module.declarations[name] = f"declare {result} @{name}({', '.join(a.type for a in arguments)})"
        extras = itertools.chain(attributes, itertools.repeat(""))
        listed = (f"{a.type} {extra}{a.text}" for a, extra in zip(arguments, extras, strict=False))
        return f"call {result} @{name}({', '.join(listed)})"

    def call(self, element: str, lanes: int, name: str, *arguments: Value) -> Value:
        return self.pure(element, lanes, self.call_text(vector_type(element, lanes), name, arguments), *arguments)

    def opaque(self, a: Value) -> Value:
        return self.call(a.element, a.lanes, f"llvm.arithmetic.fence.{a.suffix}", a)

    def binary(self, instruction: str, a: Value, b: Value, result: str | None = None) -> Value:
        if a.lanes != b.lanes:
            a, b = self.spread(a, b.lanes), self.spread(b, a.lanes)
        return self.pure(result or a.element, a.lanes, f"{instruction} {a.typed}, {b.text}", a, b)

    def convert(self, instruction: str, a: Value, element: str, lanes: int | None = None) -> Value:
        lanes = a.lanes if lanes is None else lanes
        if (element, lanes) == (a.element, a.lanes):
            return a
        return self.pure(element, lanes, f"{instruction} {a.typed} to {vector_type(element, lanes)}", a)

    def resize(self, a: Value, element: str, *, signed: bool) -> Value:
        """An integer at another width."""
        widening = "sext" if signed else "zext"
        return self.convert("trunc" if int(element[1:]) < int(a.element[1:]) else widening, a, element)

    def select(self, condition: Value, a: Value, b: Value) -> Value:
        lanes = condition.lanes or a.lanes or b.lanes
        a, b = self.spread(a, lanes), self.spread(b, lanes)
        return self.pure(a.element, lanes, f"select {condition.typed}, {a.typed}, {b.typed}", condition, a, b)

    def spread(self, a: Value, lanes: int) -> Value:
        """A scalar in every lane; a vector as it is."""
        if a.lanes or not lanes:
            return a
        if a.known is not None:
            return Value(f"splat ({a.typed})", a.element, lanes, known=a.known)
        wide = self._spread.get(a)
        if wide is not None and wide.lanes == lanes:
            return wide
        if wide is not None and wide.lanes > lanes and a.element == "float":
            # The low half of a register is free, but LLVM would spread the scalar again unless it cannot see it.
            return self.shuffle(self.opaque(wide), range(lanes))
        self._spread[a] = self.shuffle(self.gathered([a]), [0] * lanes)
        return self._spread[a]

    def gathered(self, scalars: Sequence[Value | None]) -> Value:
        """A vector of the scalars, with zero for None."""
        vector = Value("zeroinitializer", next(s.element for s in scalars if s is not None), len(scalars))
        for lane, scalar in enumerate(scalars):
            if scalar is not None:
                text = f"insertelement {vector.typed}, {scalar.typed}, i32 {lane}"
                vector = self.pure(vector.element, vector.lanes, text, vector, scalar)
        return vector

    def lane(self, a: Value, lane: int) -> Value:
        return self.pure(a.element, 0, f"extractelement {a.typed}, i32 {lane}", a) if a.lanes else a

    def shuffle(self, a: Value, picks: Sequence[int], b: Value | None = None) -> Value:
        """Lanes of `a`, then of `b`, which is zero unless given."""
        if list(picks) == list(range(a.lanes)):
            return a
        b = b or Value("zeroinitializer", a.element, a.lanes)
        mask = f"<{len(picks)} x i32> <{', '.join(f'i32 {pick}' for pick in picks)}>"
        return self.pure(a.element, len(picks), f"shufflevector {a.typed}, {b.typed}, {mask}", a, b)

    def joined(self, parts: Sequence[Value]) -> Value:
        """Vectors of one length, end to end."""
        if len(parts) == 1:
            return parts[0]
        half = (len(parts) + 1) // 2
        first, second = self.joined(parts[:half]), self.joined(parts[half:])
        padded = self.shuffle(second, [min(lane, second.lanes) for lane in range(first.lanes)])
        return self.shuffle(first, range(first.lanes + second.lanes), padded)

    def _label(self, name: str) -> str:
        return f'"{name}#{next(self._numbers)}"'

    @contextmanager
    def loop(self, start: Value, stop: Value, name: str, *, counted_down: bool = False) -> Iterator[Value]:
        """A loop that runs at least once. It yields its index, which a loop that is `counted_down` may not need."""
        outer, head, after = self._scopes[-1], self._label(name), self._label("after")
        index = Value(f"%v{next(self._numbers)}", start.element, depth=len(self._scopes))
        self._scopes.append(inner := _Scope(head))
        yield index
        following = self.here(index.element, 0, f"add nuw nsw {index.typed}, 1")
        if counted_down:
            left = self.carried(self.binary("sub", stop, start), f"add nsw {index.type} {{}}, -1", index.depth)
            again = self.here("i1", 0, f"icmp ne {self.binary('add nsw', left, constant(left.element, -1)).typed}, 0")
        else:
            again = self.here("i1", 0, f"icmp ult {following.typed}, {stop.text}")
        turns = [(index, start, following)]
        for (first, step), x in inner.carried.items():
            turns.append((x, first, self.pure(x.element, 0, step.format(x.text), x)))
        self._scopes.pop()
        outer.lines += [f"  br label %{head}", f"{head}:"]
        for x, a, b in turns:
            outer.lines.append(f"  {x.text} = phi {x.type} [{a.text}, %{outer.label}], [{b.text}, %{inner.label}]")
        outer.lines += [*inner.lines, f"  br {again.typed}, label %{head}, label %{after}", f"{after}:"]
        outer.label = after

    def carried(self, first: Value, step: str, depth: int) -> Value:
        """A scalar of the loop at `depth`. The instruction `step`, with it in place of {}, makes the next trip's."""
        fresh = Value(f"%v{next(self._numbers)}", first.element, depth=depth)
        return self._scopes[depth].carried.setdefault((first, step), fresh)

    def branch(
        self,
        condition: Value,
        then: Callable[[], None],
        otherwise: Callable[[], None] = lambda: None,
        usually: bool | None = None,
    ) -> None:
        """What each function writes runs in its case."""
        outer, after = self._scopes[-1], self._label("after")
        labels = self._label("then"), self._label("else")
        lines = [f"  br {condition.typed}, label %{labels[0]}, label %{labels[1]}{_WEIGHTS[usually]}"]
        for label, write in zip(labels, (then, otherwise), strict=True):
            self._scopes.append(_Scope(label))
            write()
            lines += [f"{label}:", *self._scopes.pop().lines, f"  br label %{after}"]
        outer.lines += [*lines, f"{after}:"]
        outer.label = after
