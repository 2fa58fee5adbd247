"""The largest or smallest elements along an axis, in order. Of equal ones, the earlier comes first.

A long axis is first narrowed to its best blocks. Then a few elements are picked one by one, and many are sorted.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilewright.errors import UserError
from tilewright.graph.operators.indexing import dimension, put
from tilewright.graph.operators.movement import filled
from tilewright.graph.operators.reduction import beats, extreme
from tilewright.tensor import INDEX, Axis, DType, Expr, Reduce, Shape, Size, Tensor, require_at_least, te

Entry = tuple[Expr, Expr]
"""A value, and its position in the operator's input."""

_FEW_COMPARISONS = 1 << 16
_EXCHANGE_COST = 4
"""In comparisons of neighbouring elements."""


@dataclass(frozen=True)
class _Entries:
    """`at(*outer index, k)` is the k-th of `length` entries."""

    outer: Shape
    length: int
    at: Callable[..., Entry]

    def fields(self) -> list[Tensor]:
        """The values and the positions."""
        return [te.compute((*self.outer, self.length), lambda *i, k=k: self.at(*i)[k], "entries") for k in (0, 1)]


def top_k(x: Tensor, axis: int, count: int, positions: DType, *, largest: bool = True) -> list[Tensor]:
    """The values, and where they lie."""
    axis = dimension(axis, x.rank)
    extent, shape = x.shape[axis], put(x.shape, axis, count)
    if not require_at_least(count, 0) or not require_at_least(extent, count):
        raise UserError(f"cannot take {count} of {extent} elements")
    entries = _Entries(put(x.shape, axis), extent, lambda *i: (x[*i[:axis], i[-1], *i[axis:-1]], i[-1]))
    ranking = _Ranking(count, largest)
    varies = isinstance(extent, Size)
    if not varies and extent >= 16 * count and extent * count > _FEW_COMPARISONS:
        entries = ranking.narrowed(entries)
    best = ranking.picked(entries) if varies else ranking.best(entries)

    def place(i: Sequence[Expr]) -> Expr:
        return best.at(*put(i, axis), i[axis])[1]

    values = te.compute(shape, lambda *i: x[put(i, axis, te.checked(place(i), extent))], "top")
    return [values, te.compute(shape, lambda *i: place(i).astype(positions), "position")]


@dataclass(frozen=True)
class _Ranking:
    count: int
    largest: bool

    def narrowed(self, entries: _Entries) -> _Entries:
        """The blocks whose leaders are the best, since no other can hold a winner."""
        size = math.isqrt(entries.length // self.count)
        blocks = -(-entries.length // size)

        def leader(*i: Expr) -> Reduce:
            r = te.axis(size)
            k = r * blocks + i[-1]
            return extreme(*self._only(k < entries.length, entries.at(*i[:-1], k)), [r], largest=self.largest)

        leaders = te.compute((*entries.outer, blocks), leader, "leaders")
        chosen = self.best(_Entries(entries.outer, blocks, lambda *i: (leaders.load(i, 0), leaders.load(i, 1))))

        def member(*i: Expr) -> Entry:
            k = i[-1] % size * blocks + chosen.at(*i[:-1], i[-1] // size)[1] % blocks
            return self._only(k < entries.length, entries.at(*i[:-1], te.checked(k, entries.length)))

        values, places = _Entries(entries.outer, self.count * size, member).fields()
        return _Entries(entries.outer, self.count * size, lambda *i: (values[i], places[i]))

    def best(self, entries: _Entries) -> _Entries:
        levels = (entries.length - 1).bit_length()
        sorting = _EXCHANGE_COST * levels * (levels + 1) // 2 << levels
        return self._sorted(entries, levels) if 0 < sorting < entries.length * self.count else self.picked(entries)

    def picked(self, entries: _Entries) -> _Entries:
        """Each step takes the best entry that the one before it beats."""

        def advance(step: Axis, bar: Sequence[Tensor]) -> list[Tensor]:
            def next_best(*i: Expr) -> Reduce:
                r = te.axis(entries.length)
                entry = entries.at(*i, r)
                remains = (step < 1) | self._beats((bar[0][i], bar[1][i]), entry)
                return extreme(*self._only(remains, entry), [r], largest=self.largest)

            best = te.compute(entries.outer, next_best, "best")
            return [te.compute(entries.outer, lambda *i, k=k: best.load(i, k).astype(bar[k].dtype)) for k in (0, 1)]

        rows = te.scan(self.count, [filled(entries.outer, 0, field.dtype) for field in entries.fields()], advance)
        return _Entries(entries.outer, self.count, lambda *i: _row(rows, i[-1], *i[:-1]))

    def _sorted(self, entries: _Entries, levels: int) -> _Entries:
        """A bitonic network, with a scan for each level, whose steps exchange ever nearer entries."""
        given = entries
        entries = _Entries(given.outer, 1 << levels, lambda *i: self._only(i[-1] < given.length, given.at(*i)))
        for level in range(levels):
            entries = self._merged(entries, level)
        return entries

    def _merged(self, entries: _Entries, level: int) -> _Entries:
        def advance(step: Axis, states: Sequence[Tensor]) -> list[Tensor]:
            distance = te.const(1 << level, INDEX) >> step

            def kept(*i: Expr) -> Entry:
                partner = (*i[:-1], te.checked(i[-1] ^ distance, entries.length))
                own, other = ((states[0][j], states[1][j]) for j in (i, partner))
                wants_better = (i[-1] & distance).equal(0) ^ (i[-1] & 2 << level).not_equal(0)
                stays = self._beats(own, other).equal(wants_better)
                return te.select(stays, own[0], other[0]), te.select(stays, own[1], other[1])

            return _Entries(entries.outer, entries.length, kept).fields()

        rows = te.scan(level + 1, entries.fields(), advance)
        return _Entries(entries.outer, entries.length, lambda *i: _row(rows, te.const(level, INDEX), *i))

    def _beats(self, a: Entry, b: Entry) -> Expr:
        return beats(a[0], b[0], a[1] < b[1], largest=self.largest)

    def _only(self, condition: Expr, entry: Entry) -> Entry:
        """The entry, or one that every other beats."""
        worst = entry[0].dtype.lowest if self.largest else entry[0].dtype.highest
        return te.select(condition, entry[0], worst), te.select(condition, entry[1], INDEX.highest)


def _row(rows: Tensor, *index: Expr) -> Entry:
    return rows.load(index, 0), rows.load(index, 1)
