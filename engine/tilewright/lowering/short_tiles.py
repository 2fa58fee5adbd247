"""Summing the unrolled steps of a tile apart, where a size has left it too few sums to keep the multipliers busy.

for r.0 in 96:                             for r.0 in 96:
  unroll r.1 in 4:                ->         run = 0
    acc += a[r] * b[r]                       unroll r.1 in 4: run += a[r] * b[r]
                                             acc += run

A multiply-add waits for the one before it, so a tile of one row takes nearly as long as a whole one. Runs overlap.
"""

import itertools
from dataclasses import replace
from functools import cache

from tilewright.lowering.editing import mapped
from tilewright.lowering.ir import (
    SUMS,
    Allocate,
    Block,
    Buffer,
    For,
    Function,
    If,
    Read,
    Store,
    statements,
    with_blocks,
)
from tilewright.schedule import Annotation
from tilewright.targets import Target
from tilewright.tensor import DType, combined, rewrite

_FEW_SUMS = 4
"""Half of the vectors that a core can have in flight, and few enough that their runs fit in the registers too."""
_LEAST_STEPS = 4


def overlap_short_tiles(function: Function, target: Target) -> Function:
    if not function.sizes or not target.backend.wide_vectors:
        return function

    @cache  # Several branches may have the very same block, which is then written out once.
    def each(block: Block) -> Block:
        result: Block = ()
        for statement in block:
            store = _short_sum(statement, target.lanes(4)) if isinstance(statement, For) else None
            result += (
                _in_runs(statement, store) if isinstance(statement, For) and store else with_blocks(statement, each)
            )
        return result

    return replace(function, body=each(function.body))


def _short_sum(steps: For, lanes: int) -> Store | None:
    """The one statement of unrolled steps that add to only a few vectors."""
    if steps.annotation is not Annotation.UNROLL or steps.trips < _LEAST_STEPS:
        return None
    *heads, store = statements(steps.body)
    loops = [x for x in heads if isinstance(x, For) and x.annotation in (Annotation.UNROLL, Annotation.VECTORIZE)]
    guards = [x.condition for x in heads if isinstance(x, If) and not x.otherwise]
    if len(loops) + len(guards) < len(heads) or not isinstance(store, Store) or not store.fold:
        return None
    (sums, *others), own = store.targets, {loop.var for loop in loops}
    if others or sums.dtype is not DType.FLOAT32 or sums.buffer.role not in SUMS or sums.offset.axes != own:
        return None
    if not all(guard.axes <= own for guard in guards):
        return None
    firsts = (range(x.start, x.stop, 1 if x.annotation is Annotation.UNROLL else lanes) for x in loops)
    vectors = (dict(zip((x.var for x in loops), values, strict=True)) for values in itertools.product(*firsts))
    return store if sum(all(guard.at(x) >= 0 for guard in guards) for x in vectors) <= _FEW_SUMS else None


def _in_runs(steps: For, store: Store) -> Block:
    assert store.fold is not None
    (sums,) = store.targets
    run = Read.at(Buffer(f"{sums.buffer.name}.run", sums.dtype, sums.buffer.size, "partial"), sums.offset)
    added = rewrite(store.values, lambda node: run if isinstance(node, Read) and node.buffer is sums.buffer else node)

    def tile(new: Store) -> Block:
        return mapped(steps.body, Store, lambda _: (new,))

    start = tile(Store((run,), store.fold.identity, store.stage))
    work = replace(steps, body=tile(replace(store, targets=(run,), values=added)))
    end = tile(Store((sums,), combined(store.fold.combine, (sums,), (run,)), store.stage))
    return (Allocate((run.buffer,), (*start, work, *end)),)
