"""Giving a tile that a size may cut short a version for when it is whole, and versions for what may be left of it.

for i.0 in 86:                           for i.0 in 86:
  unroll i.1 in 6:              ->         if n - i.0*6 >= 6: unroll i.1 in 6: ...
    if i.0*6 + i.1 < n: ...                elif n - i.0*6 == 5: unroll i.1 in 5: ...

Which loop's trip is the last is not known, so the choice is made at each tile, and only the tile is copied.
"""

import math
from collections.abc import Iterator, Sequence, Set
from dataclasses import replace
from functools import partial

from tilewright.lowering import ir
from tilewright.lowering.cases import Cases, Range, chain
from tilewright.lowering.editing import guarded
from tilewright.schedule import Affine, Annotation, parameters_in
from tilewright.targets import Target
from tilewright.tensor import Axis

_AMPLE = 1 << 30
_MOST_CUTS = 2
"""Any other tile is whole or not, and if not, it is tested or masked as it runs."""
_MOST_ROWS, _ROOM_FOR_ROWS, _LONG_SUM = 16, 2, 8
"""A long sum gets a tile for each number of rows, since a short sentence is little else than its last tile."""


def separate_remainders(function: ir.Function, target: Target) -> ir.Function:
    if not function.sizes:
        return function
    tiles = _Tiles(function, target)
    return replace(function, body=tiles.block(function.body, frozenset(function.sizes)))


class _Tiles(Cases):
    def block(self, block: ir.Block, bound: frozenset[Axis], own: Set[Axis] | None = None) -> ir.Block:
        """Inside a tile, only what the loops of its `own` move is left to decide: the remainders of its sums."""
        result: list[ir.Statement] = []
        for statement in block:
            if _is_tile(statement) and (own is None or own):
                result += self._separated((statement,), bound, own)
            else:
                moving = None if own is None else {*own, *_runs(statement)}
                result += ir.with_blocks(statement, partial(self.block, bound=bound | _runs(statement), own=moving))
        return tuple(result)

    def _separated(self, tile: ir.Block, bound: frozenset[Axis], own: Set[Axis] | None) -> ir.Block:
        """The subject that cuts it short has a version for each case. For all others there are only two: the
        interior, and one that tests them as it runs.
        """
        subjects: dict[Affine, tuple[bool, ...]] = {}
        for condition, is_guard in self.conditions(tile):
            subject = condition.subject
            if subject.axes <= bound and (own is None or subject.axes & own) and (condition.rest.terms or not is_guard):
                rank = condition.varies, is_guard, is_guard and self._cuts_rows_of_sum(tile, subject)
                subjects[subject] = max(subjects.get(subject, ()), rank)
        finished = partial(self.block, bound=bound, own=set())
        if not subjects:
            return finished(tile)
        first, *others = sorted(subjects, key=subjects.__getitem__, reverse=True)
        needed = [test for subject in others if subjects[subject][1] for test in self._tests_for_work(tile, subject)]
        along = first.axes - parameters_in(first.axes)
        outer_tests, inner = self._interior(tile, [x for x in others if x.axes.isdisjoint(along)])
        has_rows = subjects[first][-1] and self.weight(inner) <= _ROOM_FOR_ROWS * self.room
        cases = self.cases(inner, first, first.bounds, _AMPLE, _MOST_ROWS if has_rows else _MOST_CUTS)
        versions = [self.assuming(inner, first, case) for case in cases]
        common = _commonest(cases, versions)
        tests, interior = self._interior(versions[common], [x for x in others if x.axes & along])
        versions = list(map(finished, versions))
        versions[common] = guarded(tests, finished(interior), versions[common], usually=True)
        result = guarded(
            outer_tests, chain(first, cases, versions, common), finished(tile) if outer_tests else (), usually=True
        )
        return guarded(needed, result)

    def _tests_for_work(self, tile: ir.Block, subject: Affine) -> list[Affine]:
        """Where these fail, the subject leaves nothing of the tile."""
        cases = self.cases(tile, subject, subject.bounds, 0, _MOST_CUTS)
        working = [case for case in cases if self.assuming(tile, subject, case)] or cases
        return _within(subject, (working[0][0], working[-1][1]))

    def _interior(self, tile: ir.Block, subjects: Sequence[Affine]) -> tuple[list[Affine], ir.Block]:
        """The tests for every subject to be in its commonest case, and the tile there."""
        interior, tests = tile, list[Affine]()
        for subject in subjects:
            cases = self.cases(interior, subject, subject.bounds, _AMPLE, _MOST_CUTS)
            versions = [self.assuming(interior, subject, case) for case in cases]
            interior = versions[common := _commonest(cases, versions)]
            tests += _within(subject, cases[common])
        return tests, interior

    def _cuts_rows_of_sum(self, tile: ir.Block, subject: Affine) -> bool:
        loops = list(ir.every(ir.For, tile))
        rows = {loop.var for loop in loops if loop.annotation is Annotation.UNROLL}
        own = [x for x, is_guard in self.conditions(tile) if is_guard and x.subject == subject]
        ends = all(x.rest.axes <= rows and max(x.rest.terms.values(), default=0) <= 0 for x in own)
        return bool(own) and ends and math.prod(loop.trips for loop in loops if _runs(loop)) >= _LONG_SUM


def _within(subject: Affine, case: Range) -> list[Affine]:
    return [test for test in (subject - case[0], subject * -1 + case[1]) if test.bounds[0] < 0]


def _commonest(cases: Sequence[Range], versions: Sequence[ir.Block]) -> int:
    """The widest of those that read the most: beyond its data, a padded tensor only stores."""

    def rank(n: int) -> tuple[int, int]:
        return sum(1 + len(store.loads) for store in ir.every(ir.Store, versions[n])), cases[n][1] - cases[n][0]

    return max(range(len(cases)), key=rank)


def _runs(statement: ir.Statement) -> set[Axis]:
    """The index of a loop that is not written out."""
    return {statement.var} if isinstance(statement, ir.For) and not statement.annotation.is_static else set()


def _is_tile(statement: ir.Statement) -> bool:
    """Whether no loop runs in it, but around sums that stay in registers."""
    return not isinstance(statement, ir.If) and not any(map(_runs, _outside_sums(statement)))


def _outside_sums(statement: ir.Statement) -> Iterator[ir.Statement]:
    yield statement
    if not (isinstance(statement, ir.Allocate) and all(buffer.role in ir.SUMS for buffer in statement.buffers)):
        for inner in ir.inside(statement):
            yield from _outside_sums(inner)
