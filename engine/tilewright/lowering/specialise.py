"""Taking remainders and borders out of the innermost loops, by giving each case of a condition its own code.

for i.0 in 17:                          for i.0 in 0..16:
  unroll i.1 in 6:              ->        unroll i.1 in 6: ...
    if i.0*6 + i.1 < 100: ...           for i.0 in 16..17:
                                          unroll i.1 in 6:
                                            if i.1 < 4: ...      # decided while the code is written
"""

import itertools
import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial

from tilewright.lowering import ir
from tilewright.lowering.arithmetic import fold_conditions, holds
from tilewright.lowering.editing import descended
from tilewright.schedule import Affine, Annotation, atom_axes, atom_bounds, parameters_in
from tilewright.targets import Target
from tilewright.tensor import Axis, Const, Expr, rewrite

_MOST_CUTS = 4
"""Where a condition turns over more slowly than this, it is tested as the code runs."""
_MOST_ROWS, _ROOM_FOR_ROWS = 16, 4
"""Any number of rows may be left over from a size that varies, and while there is room each gets a tile of its own."""
_MOST_VALUES = 1 << 16

Range = tuple[int, int]
"""Both ends included."""


@dataclass(frozen=True)
class _Condition:
    """`scale * subject + rest >= 0`, where `rest` depends only on loops that are written out."""

    subject: Affine
    scale: int
    rest: Affine

    def cuts(self) -> range:
        """The values of the subject at which the condition differs from the value before."""
        low, high = self.rest.bounds
        if self.scale > 0:
            return range(-(high // self.scale), -(low // self.scale) + 1)
        return range(low // -self.scale + 1, high // -self.scale + 2)

    def within(self, case: Range) -> Affine | None:
        """An equivalent condition that is free of the subject, if there is one."""
        least, most = sorted(self.scale * end for end in case)
        low, high = self.rest.bounds
        return self.rest + least if least == most or least + low >= 0 or most + high < 0 else None


def _condition(static: Set[Axis], affine: Affine) -> _Condition | None:
    running = {atom: n for atom, n in affine.terms.items() if not atom_axes(atom) <= static}
    if not running or any(atom_axes(atom) & static for atom in running):
        return None
    scale = math.gcd(*running.values()) * (1 if max(running.values(), key=abs) > 0 else -1)
    subject = Affine({atom: n // scale for atom, n in running.items()})
    return _Condition(subject, scale, affine - subject * scale)


def specialise(function: ir.Function, target: Target) -> ir.Function:
    """Guards are always taken apart; selects only while the code stays small."""
    static = {loop.var for loop in ir.every(ir.For, function.body) if loop.annotation.is_static}
    unrolled = {loop.var for loop in ir.every(ir.For, function.body) if loop.annotation is Annotation.UNROLL}
    cases = _Cases(static, unrolled, target)
    room = 400 if target.backend.scarce_code else 2400
    return replace(function, body=cases.body(function.body, frozenset(function.sizes), room))


class _Cases:
    def __init__(self, static: Set[Axis], unrolled: Set[Axis], target: Target) -> None:
        self._unrolled = unrolled
        self._parse, self.lanes = cache(partial(_condition, static)), target.lanes(4)
        self.switches_selects = not target.backend.scarce_code  # `separate_borders` does it in less

    def body(self, block: ir.Block, sizes: frozenset[Axis], room: int) -> ir.Block:
        """A tile that no loop moves has its cases chosen by the sizes alone."""
        tiled = (x for x, is_guard in self._conditions(block if sizes else ()) if is_guard and x.rest.terms)
        for subject in dict.fromkeys(x.subject for x in tiled if x.subject.axes <= sizes):
            block, copies = self._switched(block, subject, room, whole=True)
            room //= copies
        return self.block(block, sizes, room)

    def block(self, block: ir.Block, bound: frozenset[Axis], room: int) -> ir.Block:
        result: list[ir.Statement] = []
        for statement in block:
            if isinstance(statement, ir.For) and not statement.annotation.is_static:
                result += self._loop(statement, bound | {statement.var}, room)
            else:
                result += ir.with_blocks(
                    statement, partial(self.block, bound=bound, room=room // self._copies(statement))
                )
        return tuple(result)

    def _loop(self, loop: ir.For, bound: frozenset[Axis], room: int) -> ir.Block:
        own = Affine.of(loop.var)
        subjects: dict[Affine, bool] = {}
        for condition, is_guard in self._conditions(loop.body):
            if loop.var in condition.subject.axes and condition.subject.axes <= bound:
                subjects[condition.subject] = subjects.get(condition.subject, False) or is_guard
        peeled = loop.annotation is Annotation.NONE and own in subjects and (subjects[own] or self._is_whole(loop, own))
        cases = [(loop.start, loop.stop - 1)]
        if peeled:
            cases = self._cases(loop.body, own, cases[0], room)
            del subjects[own]
        loops = []
        for case in cases:
            body, share = self._assuming(loop.body, own, case) if peeled else loop.body, room // len(cases)
            for subject in sorted(subjects, key=subjects.__getitem__, reverse=True):
                body, copies = self._switched(body, subject, share * self.switches_selects, whole=subjects[subject])
                share //= copies
            if body := self.block(body, bound, share):
                loops.append(replace(loop, start=case[0], stop=case[1] + 1, body=body))
        return tuple(loops)

    def _is_whole(self, loop: ir.For, subject: Affine) -> bool:
        """Whether most of the loop's code depends on the subject, so that copying all of it wastes little."""
        parts = list(_parts(loop.body))
        involved = [p for p in parts if any(c.subject == subject for c, _ in self._conditions((p,)))]
        return 2 * self._weight(tuple(involved)) >= self._weight(tuple(parts))

    def _switched(self, block: ir.Block, subject: Affine, room: int, *, whole: bool) -> tuple[ir.Block, int]:
        """The block with a branch for each case of the subject, and the number of cases.

        Guards switch the whole block: a register tile must have one shape from its first store to its last load.
        """
        if whole:
            cases = self._cases(block, subject, subject.bounds, room)
            chain = self._assuming(block, subject, cases[-1])
            for case in reversed(cases[:-1]):
                chain = (ir.If(subject * -1 + case[1], self._assuming(block, subject, case), chain),)
            return chain, len(cases)
        counts = [1]

        def each(statement: ir.Statement) -> ir.Block | None:
            if isinstance(statement, ir.Allocate | ir.If):
                return None
            chain, count = self._switched((statement,), subject, room, whole=True)
            counts.append(count)
            return chain

        return descended(block, each), max(counts)

    def _cases(self, block: ir.Block, subject: Affine, span: Range, room: int) -> list[Range]:
        values = _values(subject)
        values = values[bisect_left(values, span[0]) : bisect_left(values, span[1] + 1)]
        cuts: dict[bool, set[int]] = {True: set(), False: set()}  # places in `values`
        rows, varies = set[int](), bool(parameters_in(subject.axes))
        for condition, is_guard in self._conditions(block):
            if condition.subject == subject:
                first, last = (bisect_left(values, condition.cuts()[end]) for end in (0, -1))
                within = range(max(first, 1), min(last + 1, len(values)))
                cuts[is_guard].update(
                    within if len(within) <= _MOST_CUTS else (within[0], within[-1]) * (is_guard or varies)
                )
                if is_guard and varies and self._is_rows(condition):
                    rows.update(within[:_MOST_ROWS])
        weight, chosen = self._weight(block), cuts[True]
        if weight * (len(chosen | rows) + 1) <= _ROOM_FOR_ROWS * room:
            chosen, room = chosen | rows, room + weight * len(rows - chosen)
        starts = [0, *sorted(both if weight * (len(both := chosen | cuts[False]) + 1) <= room else chosen)]
        return [(values[a], values[b - 1]) for a, b in zip(starts, [*starts[1:], len(values)], strict=True)]

    def _is_rows(self, condition: _Condition) -> bool:
        """Whether it cuts a tile's unrolled rows short. Lanes are masked."""
        return condition.rest.axes <= self._unrolled

    def _assuming(self, block: ir.Block, subject: Affine, case: Range) -> ir.Block:
        def simpler(affine: Affine) -> Affine:
            condition = self._parse(affine)
            return (condition and condition.subject == subject and condition.within(case)) or affine

        def rule(node: Expr) -> Expr:
            return holds(simpler(node.affine)) if isinstance(node, ir.Holds) else fold_conditions(node)

        def change(statement: ir.Statement) -> ir.Block | None:
            if isinstance(statement, ir.If):
                if isinstance(known := holds(condition := simpler(statement.condition)), Const):
                    return descended(statement.then if known.value else statement.otherwise, change)
                return ir.with_blocks(replace(statement, condition=condition), partial(descended, change=change))
            if isinstance(statement, ir.Store) and any(isinstance(node, ir.Holds) for node in statement.nodes):
                return (replace(statement, values=rewrite(statement.values, rule)),)
            return None

        return descended(block, change)

    def _conditions(self, block: ir.Block) -> Iterator[tuple[_Condition, bool]]:
        """Each condition that has a subject, and whether it guards a statement."""
        for statement in ir.statements(block):
            if isinstance(statement, ir.If):
                if not statement.otherwise and (condition := self._parse(statement.condition)):
                    yield condition, True
            elif isinstance(statement, ir.Store):
                for node in statement.nodes:
                    if isinstance(node, ir.Holds) and (condition := self._parse(node.affine)):
                        yield condition, False

    def _copies(self, statement: ir.Statement) -> int:
        return statement.copies(self.lanes) if isinstance(statement, ir.For) else 1

    def _weight(self, block: ir.Block) -> int:
        """Roughly, the instructions that the block becomes."""
        total = 0
        for statement in block:
            if isinstance(statement, ir.Store):
                total += sum(not isinstance(node, Const | ir.Holds) for node in statement.nodes) * 2 // 3
            else:
                total += self._copies(statement) * self._weight(ir.inside(statement))
        return total


@lru_cache(maxsize=64)
def _values(subject: Affine) -> Sequence[int]:
    """In order, every value that the subject takes, and perhaps others."""
    ends = {atom: atom_bounds(atom) for atom in subject.terms}
    steps = [range(ends[atom][0] * n, (ends[atom][1] + 1) * n, n) for atom, n in subject.terms.items()]
    if len(steps) == 1 or math.prod(map(len, steps)) > _MOST_VALUES:
        return range(subject.bounds[0], subject.bounds[1] + 1)
    return sorted(set(map(sum, itertools.product(*steps))))


def _parts(block: ir.Block) -> Iterator[ir.Statement]:
    for statement in block:
        if isinstance(statement, ir.Allocate):
            yield from _parts(statement.body)
        else:
            yield statement
