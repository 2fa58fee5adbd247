"""Taking remainders and borders out of the innermost loops, by giving each case of a condition its own code.

for i.0 in 17:                          for i.0 in 0..16:
  unroll i.1 in 6:              ->        unroll i.1 in 6: ...
    if i.0*6 + i.1 < 100: ...           for i.0 in 16..17:
                                          unroll i.1 in 6:
                                            if i.1 < 4: ...      # decided while the code is written
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from tilewright.lowering import ir
from tilewright.lowering.cases import Cases, chain
from tilewright.lowering.editing import descended
from tilewright.schedule import Affine, Annotation
from tilewright.targets import Target
from tilewright.tensor import Axis


def specialise(function: ir.Function, target: Target) -> ir.Function:
    """Guards are always taken apart; selects only while the code stays small."""
    peeling = _Peeling(function, target)
    return replace(function, body=peeling.block(function.body, frozenset(), peeling.room))


class _Peeling(Cases):
    def __init__(self, function: ir.Function, target: Target) -> None:
        super().__init__(function, target)
        self.switches_selects = not target.backend.scarce_code  # `separate_borders` does it in less

    def block(self, block: ir.Block, bound: frozenset[Axis], room: int) -> ir.Block:
        result: list[ir.Statement] = []
        for statement in block:
            if isinstance(statement, ir.For) and not statement.annotation.is_static:
                result += self._loop(statement, bound | {statement.var}, room)
            else:
                result += ir.with_blocks(
                    statement, partial(self.block, bound=bound, room=room // self.copies(statement))
                )
        return tuple(result)

    def _loop(self, loop: ir.For, bound: frozenset[Axis], room: int) -> ir.Block:
        own = Affine.of(loop.var)
        subjects: dict[Affine, bool] = {}
        for condition, is_guard in self.conditions(loop.body):
            if loop.var in condition.subject.axes and condition.subject.axes <= bound:
                subjects[condition.subject] = subjects.get(condition.subject, False) or is_guard
        peeled = loop.annotation is Annotation.NONE and own in subjects and (subjects[own] or self._is_whole(loop, own))
        cases = [(loop.start, loop.stop - 1)]
        if peeled:
            cases = self.cases(loop.body, own, cases[0], room)
            del subjects[own]
        loops = []
        for case in cases:
            body, share = self.assuming(loop.body, own, case) if peeled else loop.body, room // len(cases)
            for subject in sorted(subjects, key=subjects.__getitem__, reverse=True):
                body, copies = self._switched(body, subject, share * self.switches_selects, whole=subjects[subject])
                share //= copies
            if body := self.block(body, bound, share):
                loops.append(replace(loop, start=case[0], stop=case[1] + 1, body=body))
        return tuple(loops)

    def _is_whole(self, loop: ir.For, subject: Affine) -> bool:
        """Whether most of the loop's code depends on the subject, so that copying all of it wastes little."""
        parts = list(_parts(loop.body))
        involved = [p for p in parts if any(c.subject == subject for c, _ in self.conditions((p,)))]
        return 2 * self.weight(tuple(involved)) >= self.weight(tuple(parts))

    def _switched(self, block: ir.Block, subject: Affine, room: int, *, whole: bool) -> tuple[ir.Block, int]:
        """The block with a branch for each case of the subject, and the number of cases.

        Guards switch the whole block: a register tile must have one shape from its first store to its last load.
        """
        if whole:
            cases = self.cases(block, subject, subject.bounds, room)
            versions = [self.assuming(block, subject, case) for case in cases]
            return chain(subject, cases, versions), max(sum(map(bool, versions)), 1)
        counts = [1]

        def each(statement: ir.Statement) -> ir.Block | None:
            if isinstance(statement, ir.Allocate | ir.If):
                return None
            versions, count = self._switched((statement,), subject, room, whole=True)
            counts.append(count)
            return versions

        return descended(block, each), max(counts)


def _parts(block: ir.Block) -> Iterator[ir.Statement]:
    for statement in block:
        if isinstance(statement, ir.Allocate):
            yield from _parts(statement.body)
        else:
            yield statement
