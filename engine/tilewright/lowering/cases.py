"""The cases into which the conditions of a block fall, and the block as it is in each."""

import itertools
import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial

from tilewright.lowering import ir
from tilewright.lowering.arithmetic import fold_conditions, holds
from tilewright.lowering.editing import descended
from tilewright.schedule import Affine, atom_axes, atom_bounds, parameters_in
from tilewright.targets import Target
from tilewright.tensor import Axis, Const, Expr, rewrite

_MOST_CUTS = 4
"""Where a condition turns over more slowly than this, it is tested as the code runs."""
_MOST_VALUES = 1 << 16

Range = tuple[int, int]
"""Both ends included."""


@dataclass(frozen=True)
class Condition:
    """`scale * subject + rest >= 0`, where `rest` depends only on loops that are written out."""

    subject: Affine
    scale: int
    rest: Affine

    @property
    def varies(self) -> bool:
        return bool(parameters_in(self.subject.axes))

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


def _condition(static: Set[Axis], affine: Affine) -> Condition | None:
    running = {atom: n for atom, n in affine.terms.items() if not atom_axes(atom) <= static}
    if not running or any(atom_axes(atom) & static for atom in running):
        return None
    scale = math.gcd(*running.values()) * (1 if max(running.values(), key=abs) > 0 else -1)
    subject = Affine({atom: n // scale for atom, n in running.items()})
    return Condition(subject, scale, affine - subject * scale)


class Cases:
    def __init__(self, function: ir.Function, target: Target) -> None:
        static = {loop.var for loop in ir.every(ir.For, function.body) if loop.annotation.is_static}
        self._parse, self.lanes = cache(partial(_condition, static)), target.lanes(4)
        self.room = 400 if target.backend.scarce_code else 800 if function.sizes else 2400
        """Roughly, the instructions to which a kernel may grow for cases that it can do without.

        Where sizes vary, the cases of fixed borders and those of remainders multiply, so each has less.
        """

    def cases(self, block: ir.Block, subject: Affine, span: Range, room: int, most_cuts: int = 0) -> list[Range]:
        """Given `most_cuts`, a select that turns over more slowly still has cases for where it is decided."""
        values = _values(subject)
        values = values[bisect_left(values, span[0]) : bisect_left(values, span[1] + 1)]
        cuts: dict[bool, set[int]] = {True: set(), False: set()}  # places in `values`
        for condition, is_guard in self.conditions(block):
            if condition.subject == subject:
                first, last = (bisect_left(values, condition.cuts()[end]) for end in (0, -1))
                within = range(max(first, 1), min(last + 1, len(values)))
                ends = (*within[:1], *within[-1:]) * (is_guard or most_cuts > 0)
                cuts[is_guard].update(within if len(within) <= (most_cuts or _MOST_CUTS) else ends)
        both = cuts[True] | cuts[False]
        starts = [0, *sorted(both if self.weight(block) * (len(both) + 1) <= room else cuts[True])]
        return [(values[a], values[b - 1]) for a, b in zip(starts, [*starts[1:], len(values)], strict=True)]

    def assuming(self, block: ir.Block, subject: Affine, case: Range) -> ir.Block:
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

    def conditions(self, block: ir.Block) -> Iterator[tuple[Condition, bool]]:
        """Each condition that has a subject, and whether it guards a statement."""
        for statement in ir.statements(block):
            if isinstance(statement, ir.If):
                if not statement.otherwise and (condition := self._parse(statement.condition)):
                    yield condition, True
            elif isinstance(statement, ir.Store):
                for node in statement.nodes:
                    if isinstance(node, ir.Holds) and (condition := self._parse(node.affine)):
                        yield condition, False

    def copies(self, statement: ir.Statement) -> int:
        return statement.copies(self.lanes) if isinstance(statement, ir.For) else 1

    def weight(self, block: ir.Block) -> int:
        """Roughly, the instructions that the block becomes."""
        total = 0
        for statement in block:
            if isinstance(statement, ir.Store):
                total += sum(not isinstance(node, Const | ir.Holds) for node in statement.nodes) * 2 // 3
            else:
                total += self.copies(statement) * self.weight(ir.inside(statement))
        return total


def chain(subject: Affine, cases: Sequence[Range], versions: Sequence[ir.Block], common: int | None = None) -> ir.Block:
    """A branch to the version for each case."""
    block = versions[-1]
    for n in reversed(range(len(cases) - 1)):
        usually = None if common is None or n > common else n == common
        block = (ir.If(subject * -1 + cases[n][1], versions[n], block, usually),)
    return block


@lru_cache(maxsize=64)
def _values(subject: Affine) -> Sequence[int]:
    """In order, every value that the subject takes, and perhaps others."""
    ends = {atom: atom_bounds(atom) for atom in subject.terms}
    steps = [range(ends[atom][0] * n, (ends[atom][1] + 1) * n, n) for atom, n in subject.terms.items()]
    if len(steps) == 1 or math.prod(map(len, steps)) > _MOST_VALUES:
        return range(subject.bounds[0], subject.bounds[1] + 1)
    return sorted(set(map(sum, itertools.product(*steps))))
