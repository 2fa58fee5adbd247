"""Giving a tile that a size may cut short a version for when it is whole, and versions for what may be left of it.

for i.0 in 86:                           for i.0 in 86:
  unroll i.1 in 6:              ->         if n - i.0*6 >= 6: unroll i.1 in 6: ...
    if i.0*6 + i.1 < n: ...                elif n - i.0*6 == 5: unroll i.1 in 5: ...

Which loop's trip is the last is not known, so the choice is made at each tile, and only the tile is copied.
"""

from collections.abc import Iterator, Set
from dataclasses import replace
from functools import partial

from tilewright.lowering import ir
from tilewright.lowering.cases import Cases
from tilewright.schedule import Affine, Annotation
from tilewright.targets import Target
from tilewright.tensor import Axis

_MOST_CUTS = 2
"""Any other tile is whole or not, and if not, it is tested or masked as it runs."""
_MOST_ROWS, _ROOM_FOR_ROWS = 16, 4
"""A long sum gets a tile for each number of rows, since a short sentence is little else than its last tile."""


def separate_remainders(function: ir.Function, target: Target) -> ir.Function:
    if not function.sizes:
        return function
    tiles = _Tiles(function, target)
    return replace(function, body=tiles.block(function.body, frozenset(function.sizes), tiles.room))


class _Tiles(Cases):
    def block(self, block: ir.Block, bound: frozenset[Axis], room: int, own: Set[Axis] | None = None) -> ir.Block:
        """Inside a tile, only what the loops of its `own` move is left to decide: the remainders of its sums."""
        result: list[ir.Statement] = []
        for statement in block:
            moving = None if own is None else {*own, *_runs(statement)}
            if _is_tile(statement) and (own is None or own):
                cases = self._separated(statement, bound, room, own)
                share = room * self.weight((statement,)) // max(self.weight(cases), 1)
                result += self.block(cases, bound, share, set())
            else:
                inner = partial(
                    self.block, bound=bound | _runs(statement), room=room // self.copies(statement), own=moving
                )
                result += ir.with_blocks(statement, inner)
        return tuple(result)

    def _separated(self, tile: ir.Statement, bound: Set[Axis], room: int, own: Set[Axis] | None) -> ir.Block:
        subjects: dict[Affine, bool] = {}
        for condition, is_guard in self.conditions((tile,)):
            axes = condition.subject.axes
            is_open = condition.varies and axes <= bound and (own is None or not axes.isdisjoint(own))
            if is_open and (condition.rest.terms or not is_guard):
                subjects[condition.subject] = subjects.get(condition.subject, False) or is_guard
        block: ir.Block = (tile,)
        for subject in sorted(subjects, key=subjects.__getitem__, reverse=True):
            cases = self.cases(block, subject, subject.bounds, room, _MOST_CUTS)
            if self._cuts_rows_of_sum(tile, subject):
                each = self.cases(block, subject, subject.bounds, room, _MOST_ROWS)
                cases = each if self.weight(block) * len(each) <= _ROOM_FOR_ROWS * room else cases
            block = self.chain(block, subject, cases)
        return block

    def _cuts_rows_of_sum(self, tile: ir.Statement, subject: Affine) -> bool:
        loops = list(ir.every(ir.For, (tile,)))
        rows = {loop.var for loop in loops if loop.annotation is Annotation.UNROLL}
        own = [x for x, is_guard in self.conditions((tile,)) if is_guard and x.subject == subject]
        return any(map(_runs, loops)) and bool(own) and all(x.rest.axes <= rows for x in own)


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
