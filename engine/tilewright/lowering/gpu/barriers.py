"""Putting a barrier wherever a thread may touch what another has touched, and one of the two writes.

for r:                                for r:
  a.shared[t] = ...          ->         barrier
  acc += a.shared[...]                  a.shared[t] = ...
                                        barrier
                                        acc += a.shared[...]
"""

from dataclasses import replace
from typing import NamedTuple

from tilewright.lowering.editing import written
from tilewright.lowering.gpu.bindings import BLOCKS, THREADS, Bindings
from tilewright.lowering.ir import Allocate, Barrier, Block, Buffer, For, If, Statement, Store, every
from tilewright.tensor import Scatter


class _Touch(NamedTuple):
    buffer: Buffer
    writes: bool
    party: object
    """Touches of one party never race: in one stage, an element always belongs to the same thread."""


def insert_barriers(block: Block, launch: Bindings) -> Block:
    if all(launch.axes[dimension].extent == 1 for dimension in THREADS):
        return block
    return _Barriers(launch, {b for b in written(block) if launch.is_common(b)}).block(block, frozenset())[0]


class _Barriers:
    def __init__(self, launch: Bindings, common: set[Buffer]) -> None:
        self.launch, self.common = launch, common

    def block(self, block: Block, pending: frozenset[_Touch]) -> tuple[Block, frozenset[_Touch]]:
        """The block with its barriers, and all that has been touched since the last one."""
        result: list[Statement] = []
        for statement in block:
            if isinstance(statement, Barrier):
                pending = frozenset()
            elif isinstance(statement, Allocate):
                body, pending = self.block(statement.body, pending)
                statement = replace(statement, body=body)
            elif touches := self._touches(statement):
                if any(_races(a, b) for a in pending for b in touches):
                    result.append(Barrier())
                    pending = frozenset()
                statement, pending = self._inside(statement, pending, touches)
            result.append(statement)
        return tuple(result), pending

    def _inside(
        self, statement: Statement, pending: frozenset[_Touch], touches: frozenset[_Touch]
    ) -> tuple[Statement, frozenset[_Touch]]:
        if isinstance(statement, If):
            then, after = self.block(statement.then, pending)
            return replace(statement, then=then), pending | after
        if not isinstance(statement, For):
            return statement, pending | touches
        body, after = self.block(statement.body, pending)
        if statement.var in self.launch.steps:
            match body:
                case (If(condition, then, ()),) if self.launch.ends_scan(condition):
                    return replace(statement, body=(If(condition, (*then, Barrier())),)), pending
            return replace(statement, body=(*body, Barrier())), frozenset()
        if statement.annotation not in (*BLOCKS, *THREADS) and not after <= pending:
            body, after = self.block(body, pending | after)  # as a later iteration finds things
        return replace(statement, body=body), after

    def _touches(self, statement: Statement) -> frozenset[_Touch]:
        found = set()
        for store in every(Store, (statement,)):
            scatters = isinstance(self.launch.bound.stages[store.stage].stage.tensor.body, Scatter)
            party = store if scatters else store.stage
            found |= {_Touch(target.buffer, True, party) for target in store.targets}
            found |= {_Touch(read.buffer, False, party) for read in store.loads}
        return frozenset(touch for touch in found if touch.buffer in self.common)


def _races(a: _Touch, b: _Touch) -> bool:
    return a.buffer is b.buffer and (a.writes or b.writes) and a.party != b.party
