"""The values of loop indices while code is being written: running, fixed by unrolling, or one for each lane."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from tilewright.codegen.llvm.writer import Value, Writer, constant
from tilewright.schedule import Affine, Atom, Product, Quotient, Remainder, atom_axes
from tilewright.tensor import Axis

Positions = tuple[tuple[Affine, ...], Sequence[int]]
"""An affine value in each lane: a base that only running loops change and that has no constant, plus a number.

Either has one entry if all lanes agree on it.
"""


class _Parts(NamedTuple):
    running: Affine
    static: tuple[tuple[Axis, int], ...]
    tangled: Affine
    """Quotients, remainders and products that involve static indices."""


class Indices:
    def __init__(self, writer: Writer, integer: str) -> None:
        self.writer, self.integer = writer, integer
        self.running: dict[Axis, Value] = {}
        self.fixed: dict[Axis, int] = {}
        self.laned: Mapping[Axis, Sequence[int]] = {}
        self.lanes = 0
        self.row = 0
        """If the lanes are several rows that lie apart in memory, the length of one."""
        self._parts: dict[Affine, _Parts] = {}
        self._untangled: dict[tuple[object, ...], Affine] = {}

    @contextmanager
    def in_lanes(self, values: Mapping[Axis, Sequence[int]], row: int = 0) -> Iterator[None]:
        before = self.laned, self.lanes, self.row
        count = len(next(iter(values.values()), ()))
        self.laned, self.lanes, self.row = values, count if count > 1 else 0, row
        yield
        self.laned, self.lanes, self.row = before

    def each_row(self) -> Iterator[range]:
        """Narrows the lanes to one row at a time, and yields which they were."""
        for row in [range(start, start + self.row) for start in range(0, self.lanes, self.row)]:
            with self.in_lanes({axis: values[row.start : row.stop] for axis, values in self.laned.items()}):
                yield row

    def positions(self, affine: Affine) -> Positions:
        running, static, tangled = self._parts.get(affine) or self._split(affine)
        first, laned = affine.const, []
        for axis, factor in static:
            if axis in self.laned:
                laned.append((self.laned[axis], factor))
            else:
                first += self.fixed[axis] * factor
        bases: tuple[Affine, ...] = (running,)
        if not tangled.terms:  # Nearly every address is one of these two, and the search waits on each.
            if not laned:
                return bases, (first,)
            values, n = laned[0]
            if len(laned) == 1 and type(values) is range:
                return bases, range(first + values.start * n, first + values.stop * n, values.step * n)
        varying = [[value * factor for value in values] for values, factor in laned]
        if tangled.terms:
            count = 1 if tangled.axes.isdisjoint(self.laned) else max(self.lanes, 1)
            each = [self._untangle(tangled, lane) for lane in range(count)]
            same = all(x.terms == each[0].terms for x in each)
            # A quotient may meet its remainder in this sum, and together they give back a constant.
            sums = [running + Affine(x.terms) for x in (each[:1] if same else each)]
            bases = tuple(Affine(x.terms) for x in sums)
            for parts in (each, sums):
                varying.append([x.const for x in parts] * (max(self.lanes, 1) // len(parts)))
        steps = varying[0] if len(varying) == 1 else map(sum, zip(*varying, strict=True))
        numbers = tuple([first + step for step in steps]) or (first,)
        return bases, numbers if len(set(numbers)) > 1 else numbers[:1]

    def _split(self, affine: Affine) -> _Parts:
        running = {atom: n for atom, n in affine.terms.items() if atom_axes(atom) <= self.running.keys()}
        static = tuple((a, n) for a, n in affine.terms.items() if a not in running and isinstance(a, Axis))
        tangled: dict[Atom, int] = {a: n for a, n in affine.terms.items() if a not in running and type(a) is not Axis}
        self._parts[affine] = _Parts(Affine(running), static, Affine(tangled))
        return self._parts[affine]

    def _untangle(self, tangled: Affine, lane: int) -> Affine:
        axes = [axis for axis in tangled.axes if axis not in self.running]
        values = [self.laned[axis][lane] if axis in self.laned else self.fixed[axis] for axis in axes]
        key = tangled, *axes, *values
        if key not in self._untangled:
            self._untangled[key] = tangled.substituted({a: Affine(const=n) for a, n in zip(axes, values, strict=True)})
        return self._untangled[key]

    def value(self, affine: Affine) -> Value:
        bases, numbers = self.positions(affine)
        if len(bases) > 1:
            return self._plus(self.writer.gathered([self._sum(base) for base in bases]), numbers)
        return self._plus(self._sum(bases[0]), numbers) if bases[0].terms else constant(self.integer, *numbers)

    def holds(self, affine: Affine) -> Value:
        """Whether `affine >= 0`."""
        bases, numbers = self.positions(affine)
        if len(bases) > 1:
            return self.writer.binary("icmp sge", self.value(affine), constant(self.integer, 0), "i1")
        low, high = bases[0].bounds
        if all(low + number >= 0 or high + number < 0 for number in numbers):
            return constant("i1", *(low + number >= 0 for number in numbers))
        base, least = self._sum(bases[0]), constant(self.integer, *(-number for number in numbers))
        if least.lanes and max(-low, high, *map(abs, numbers)) < 1 << 31:  # narrower lanes compare faster
            base, least = self.writer.resize(base, "i32", signed=True), constant("i32", *(-n for n in numbers))
        return self.writer.binary("icmp sge", base, least, "i1")

    def terms(self, base: Affine) -> list[Value]:
        """The terms of a base, those of outer loops first."""
        scaled = [
            self._atom(atom) if n == 1 else self.writer.binary("mul nsw", self._atom(atom), constant(self.integer, n))
            for atom, n in base.terms.items()
        ]
        return sorted(scaled, key=lambda value: value.depth)

    def _plus(self, value: Value, numbers: Sequence[int]) -> Value:
        return self.writer.binary("add nsw", value, constant(self.integer, *numbers)) if any(numbers) else value

    def _sum(self, base: Affine) -> Value:
        total, *rest = self.terms(base) or [constant(self.integer, 0)]
        for term in rest:
            total = self.writer.binary("add nsw", total, term)
        return total

    def _whole(self, affine: Affine) -> Value:
        return self._plus(self._sum(affine), [affine.const])

    def _by_size(self, atom: Quotient | Remainder, top: Value, size: Value) -> Value:
        """In 32 bits, which divide several times as fast. It may be hoisted to where the size is 0."""
        writer, one = self.writer, constant("i32", 1)
        top, size = (writer.resize(x, "i32", signed=True) for x in (top, size))
        size = writer.call("i32", 0, "llvm.smax.i32", size, one)
        if atom.inner.bounds[0] >= 0:
            quotient = writer.binary("udiv", top, size)
        else:  # The complement of a negative number is not, and its quotient is the complement of the floor.
            sign = writer.binary("ashr", top, constant("i32", 31))
            quotient = writer.binary("xor", writer.binary("udiv", writer.binary("xor", top, sign), size), sign)
        rest = writer.binary("sub", top, writer.binary("mul", quotient, size))
        return writer.resize(quotient if isinstance(atom, Quotient) else rest, self.integer, signed=True)

    def _atom(self, atom: Atom) -> Value:
        if isinstance(atom, Axis):
            return self.running[atom]
        if isinstance(atom, Product):
            return self.writer.binary("mul nsw", self._whole(atom.inner), self.running[atom.by])
        if not isinstance(atom.divisor, int):
            return self._by_size(atom, self._whole(atom.inner), self.running[atom.divisor])
        lift = max(-(atom.inner.bounds[0] // atom.divisor), 0)  # makes the dividend unsigned
        inner = self._plus(self._sum(atom.inner), [atom.inner.const + lift * atom.divisor])
        if isinstance(atom, Quotient):
            return self._plus(self.writer.binary("udiv", inner, constant(self.integer, atom.divisor)), [-lift])
        return self.writer.binary("urem", inner, constant(self.integer, atom.divisor))
