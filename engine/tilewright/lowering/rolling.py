"""Turning unrolled loops back into running ones, around a tile that is too large to stay in registers.

unroll i in 6:                                  for j in 8:
  unroll j in 8:                                  unroll i in 6:
    vectorize c in 16:                  ->          vectorize c in 16:
      t[i, j, c] = pick(i, ...)                       t[i, j, c] = pick(i, ...)

Such a tile goes through memory either way. The shorter code runs no slower, and compiles several times as fast.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from tilewright.lowering.editing import descended, substituted
from tilewright.lowering.ir import SUMS, Block, For, Function, Holds, If, Index, Read, Statement, Store, statements
from tilewright.schedule import Affine, Annotation, atom_axes
from tilewright.targets import Target
from tilewright.tensor import Axis

_FEWEST_RESULTS = 2
"""A trip stores at least this many vectors, beside which the loop's own instructions are few."""


def roll_large_tiles(function: Function, target: Target) -> Function:
    if not target.backend.wide_vectors:
        return function
    return replace(function, body=descended(function.body, lambda statement: _rolled_tile(statement, target)))


def _rolled_tile(nest: Statement, target: Target) -> Block | None:
    """None, unless this is a nest of static loops around one store that gains."""
    if not isinstance(nest, For) or nest.annotation is not Annotation.UNROLL:
        return None
    *heads, store = statements((nest,))
    loops = [x for x in heads if isinstance(x, For) and x.annotation in (Annotation.UNROLL, Annotation.VECTORIZE)]
    guards = [x for x in heads if isinstance(x, If) and not x.otherwise]
    if len(loops) + len(guards) < len(heads) or not isinstance(store, Store) or store.fold:
        return None
    results, running = math.prod(loop.copies(target.lanes(4)) for loop in loops), set[Axis]()
    if results <= target.vector_registers or not _is_in_memory(store, target):
        return None
    needed = _needed_while_writing(store, loops, guards)
    for loop in loops:
        if loop.var not in needed and 2 < loop.trips <= results // _FEWEST_RESULTS:
            running.add(loop.var)
            results //= loop.trips
    outer: list[Statement] = [x for x in loops if x.var in running]
    outer += [x for x in guards if x.condition.axes & running]
    result: Statement = store
    for head in reversed([*outer, *(x for x in heads if x not in outer)]):
        if isinstance(head, If):
            result = If(head.condition, (result,))
        elif isinstance(head, For):
            result = replace(head, body=(result,))
            result = rolled(result) if head.var in running else result
    return (result,)


def _is_in_memory(store: Store, target: Target) -> bool:
    """Whether its elements may be stored in any order, and the registers could hold no buffer that it touches."""
    written, room = {x.buffer for x in store.targets}, target.vector_registers * target.vector_bits // 8
    return not any(
        read.dynamic is not None
        or read.buffer.role in SUMS
        or (read.buffer.role == "intermediate" and read.buffer.bytes <= room)
        or (read.buffer in written and read not in store.targets)
        for read in store.nodes
        if isinstance(read, Read)
    )


def _needed_while_writing(store: Store, loops: Sequence[For], guards: Sequence[If]) -> set[Axis]:
    """The indices that choose a formula, are divided, or meet lanes or other static indices in a condition."""
    static = {loop.var for loop in loops}
    lanes = {loop.var for loop in loops if loop.annotation is Annotation.VECTORIZE}
    groups = [lanes, *(x.condition.axes for x in guards if len(x.condition.axes & static) > 1)]
    for node in store.nodes:
        if isinstance(node, Index) or (isinstance(node, Holds) and node.affine.axes & lanes):
            groups.append(node.affine.axes)
        elif isinstance(node, Read):
            groups += [atom_axes(atom) for atom in node.offset.terms if not isinstance(atom, Axis)]
    return set().union(*groups)


def rolled(loop: For) -> For:
    """A loop that runs, which is less code. It takes a new variable, since the old one's value is known elsewhere."""
    var = Axis(f"{loop.var.name}'", loop.var.extent)
    return replace(loop, var=var, annotation=Annotation.NONE, body=substituted(loop.body, {loop.var: Affine.of(var)}))
