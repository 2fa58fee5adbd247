"""Writing out each stage's loops around its statement, with attached stages inside them.

A reduction's innermost loops work on a tile of accumulators, which code generation keeps in registers:

    for r in 64:                       acc[i] = 0
      unroll i in 6:          ->       for r in 64:
        sum[i] += ...                    unroll i in 6: acc[i] += ...
                                       sum[i] = acc[i]
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tilewright.lowering.arithmetic import expand_arithmetic
from tilewright.lowering.editing import guarded
from tilewright.lowering.fetching import block_hints, running_loops
from tilewright.lowering.flatten import Flattening
from tilewright.lowering.ir import Allocate, Block, Buffer, Fold, For, Prefetch, Read, Role, Store
from tilewright.schedule import (
    Affine,
    Annotation,
    LoopKind,
    Nest,
    NestLoop,
    Site,
    atom_axes,
    below,
    joined,
    parameters_in,
)
from tilewright.targets import Target
from tilewright.tensor import Axis, Expr, Reduce, Scatter, bounds_of, combined, greatest_of, least_of, rewrite

_MOST_ACCUMULATORS = 1024
_MOST_HINTS = 8
_LEAD_BYTES = 2048
"""How far hints run ahead of loads that go in order. Further than this, a core draws less from memory."""
_FEW_TRIPS = 2
"""Where the rows vary, there are hints enough to fetch a whole panel during this many tiles."""
_LEAST_PREFETCHED_BYTES = 3
"""A panel that needs less for each iteration is reused so often that the hints cost more than the wait."""


def nested(flat: Flattening, target: Target) -> Block:
    roots = [name for name, nest in flat.bound.stages.items() if nest.stage.site is None]
    return _Nesting(flat, target).stages(roots, ())


class _Nesting:
    def __init__(self, flat: Flattening, target: Target) -> None:
        self.bound, self.flat, self.target = flat.bound, flat, target
        self._block_hints = block_hints(flat, target.cache_line) if target.backend.wide_vectors else {}

    def stages(self, names: Sequence[str], rest: Block) -> Block:
        """The stages one after another, and then `rest`, which may read them."""
        body = (*(statement for name in names for statement in self._stage(self.bound.stages[name])), *rest)
        return self._allocated([name for name in names if not self.bound.stages[name].slide], body)

    def _allocated(self, names: Sequence[str], body: Block) -> Block:
        buffers = tuple(b for name in names for b in self.flat.buffers[name] if b.role == "intermediate")
        return (Allocate(buffers, body),) if buffers else body

    def _stage(self, nest: Nest) -> Block:
        tensor, elements = nest.stage.tensor, self.flat.elements(nest)
        if tensor.size == 0:
            return ()
        values = self.flat.expressions(nest, nest.body.expressions)
        if isinstance(tensor.body, Reduce):
            block = _Reduction(self, nest, tensor.body, values).into(elements)
        elif tensor.is_in_place:
            block = ()
        else:
            store = Store(elements, values[: len(elements)], tensor.name)
            block = self.loops(nest, nest.loops, (store,), working=True)
        if isinstance(tensor.body, Scatter):
            block += self._updates(nest, tensor.body, values[1])
        if not running_loops(nest.loops):
            block = (*self._streams(nest), *block)
        own = {loop.var for loop in nest.loops}
        return guarded([guard for guard in reversed(self.flat.guards(nest)) if guard.axes.isdisjoint(own)], block)

    def loops(self, nest: Nest, loops: Sequence[NestLoop], body: Block, *, working: bool = False) -> Block:
        """`body` in these loops, under the guards that they decide. Only `working` loops host other stages."""
        running = running_loops(nest.loops)
        guards = self.flat.guards(nest)[::-1]
        for loop in reversed(loops):
            if working and running and loop is running[-1]:
                body = (*self._prefetches(nest), *self._streams(nest), *body)
            hosts = working and not loop.over_blocks
            guests = self.bound.state.attached.get(Site(loop.stage, loop.name), ()) if hosts else ()
            body = self.stages(guests, body)
            body = (*self._block_hints.get(loop, ()), *body) if working else body
            later = {x.var for x in nest.loops[nest.loops.index(loop) + 1 :]}
            body = guarded([g for g in guards if loop.var in g.axes and g.axes.isdisjoint(later)], body)
            if loop.extent != 1 or loop.annotation is Annotation.TENSORIZED or loop.annotation.is_binding:
                loop_statement = For(loop.var, 0, loop.extent, loop.annotation, body, loop.stage, loop.name)
                body = (loop_statement,) if loop.extent else ()
            body = self._allocated([name for name in guests if self.bound.stages[name].slide], body)
        return body

    def _prefetches(self, nest: Nest) -> Block:
        hints: Block = ()
        for (stage, load), read in self.flat.packed.items():
            if stage == nest.stage.name and self.bound.state[load.tensor.name].prefetched:
                hints += _panel_hints(read, (*nest.outer, *nest.loops), self.target.cache_line)
        return _unless_empty(nest, hints)

    def _streams(self, nest: Nest) -> Block:
        hints: Block = ()
        for access in nest.accesses:
            stage = self.bound.state[access.tensor]
            if stage.streamed and not stage.packed and None not in access.indices and stage.tensor.size:
                read = Read.at(self.flat.buffers[stage.name][0], self.bound.storage[stage.name].offset(access.indices))
                hints += _stream_hints(read, (*nest.outer, *nest.loops), self.target.cache_line)
        return _unless_empty(nest, hints)

    def _updates(self, nest: Nest, body: Scatter, value: Expr) -> Block:
        tensor = nest.stage.tensor
        element = self.flat.element(nest, tensor.load(nest.body.expressions[2:]))
        merged = combined(rewrite([body.combine], expand_arithmetic), [element], [value])
        block: Block = (Store((element,), merged, tensor.name),)
        for axis in reversed(body.axes):
            block = guarded([below(Affine.of(axis), axis.size)] if axis.size is not None else [], block)
            block = (For(axis, 0, axis.extent, Annotation.NONE, block, tensor.name, axis.name),) if axis.extent else ()
        return guarded([Affine.of_size(tensor.count) - 1] * (bounds_of(tensor.count)[0] < 1), block)


class _Reduction:
    def __init__(self, nesting: _Nesting, nest: Nest, body: Reduce, terms: Sequence[Expr]) -> None:
        self.nest, self.name, self.loops = nest, nest.stage.name, partial(nesting.loops, nest)
        self.fold = Fold(tuple(terms), body.identity, rewrite(body.combine, expand_arithmetic))

    def into(self, elements: tuple[Read, ...]) -> Block:
        loops = self.nest.loops
        if any(loop.kind is LoopKind.MIXED for loop in loops):
            return (*self._fill(elements), *self._added(loops, elements))
        reducing = [n for n, loop in enumerate(loops) if loop.kind is not LoopKind.SPATIAL and loop.extent != 1]
        reducing = reducing or [n for n, loop in enumerate(loops) if loop.kind is not LoopKind.SPATIAL]
        instruction = [n for n, loop in enumerate(loops) if loop.annotation is Annotation.TENSORIZED]
        first = min([*reducing, *instruction], default=len(loops))
        return self.loops(loops[:first], self._summed(loops[first:], elements), working=True)

    def _summed(self, loops: Sequence[NestLoop], targets: tuple[Read, ...]) -> Block:
        """Sets the targets to the sums over these loops."""
        held, identity = _first_held_loop(loops), self.fold.identity
        if held == len(loops) or any(loop.over_blocks for loop in loops[:held]):
            return (*self._copy(loops, targets, identity), *self._added(loops, targets, in_memory=True))
        tile = loops[held:]
        sums = self._tile(tile, targets, "acc", "accumulator")
        start = self._copy(tile, sums, targets if held else identity)
        work = (*start, *self._added(tile, sums), *self._copy(tile, targets, sums))
        inner = self.loops(loops[:held], (Allocate(tuple(x.buffer for x in sums), work),), working=True)
        return (*self._copy(loops, targets, identity), *inner) if held else inner

    def _added(self, loops: Sequence[NestLoop], targets: tuple[Read, ...], *, in_memory: bool = False) -> Block:
        """Adds the sums over these loops to the targets."""
        cut = next((n + 1 for n, loop in enumerate(loops) if loop.over_blocks), None)
        if cut is None:
            return self.loops(loops, self._update(targets, self.fold), working=True)
        block = loops[cut:]
        parts = self._tile(block, targets, "part", "intermediate" if in_memory else "partial")
        if in_memory:
            work = self._summed(block, parts)
        else:
            work = (*self._copy(block, parts, self.fold.identity), *self._added(block, parts))
        merge = self.loops(_spatial(block), self._update(targets, replace(self.fold, terms=parts)))
        return self.loops(loops[:cut], (Allocate(tuple(x.buffer for x in parts), (*work, *merge)),), working=True)

    def _update(self, targets: tuple[Read, ...], fold: Fold) -> Block:
        values = combined(fold.combine, targets, fold.terms)
        return (Store(targets, values, self.name, self.nest.stage.intrinsic, fold),)

    def _tile(self, loops: Sequence[NestLoop], like: tuple[Read, ...], suffix: str, role: Role) -> tuple[Read, ...]:
        """In new buffers, the element for each trip of the spatial loops. Each thread of a GPU has its own buffers."""
        own = [x for x in _spatial(loops) if not x.annotation.is_binding or x.annotation is Annotation.VTHREAD]
        extents = [loop.extent for loop in own]
        offset = joined([Affine.of(loop.var) for loop in own], extents)
        buffers = (Buffer(f"{x.buffer.name}.{suffix}", x.dtype, math.prod(extents), role) for x in like)
        return tuple(Read.at(buffer, offset) for buffer in buffers)

    def _copy(self, loops: Sequence[NestLoop], targets: tuple[Read, ...], values: Sequence[Expr]) -> Block:
        return self.loops(_spatial(loops), (Store(targets, tuple(values), self.name),))

    def _fill(self, elements: tuple[Read, ...]) -> Block:
        """Starts the whole buffer at once: no loop of the nest visits each element just once."""
        place = Axis(f"{self.name}:fill", elements[0].buffer.size)
        store = Store(tuple(Read.at(x.buffer, Affine.of(place)) for x in elements), self.fold.identity, self.name)
        length = elements[0].buffer.length
        body = guarded([] if length is None else [below(Affine.of(place), length)], (store,))
        return (For(place, 0, place.extent, Annotation.NONE, body, self.name, self.nest.loops[0].name),)


def _spatial(loops: Sequence[NestLoop]) -> list[NestLoop]:
    return [loop for loop in loops if loop.kind is LoopKind.SPATIAL]


def _first_held_loop(loops: Sequence[NestLoop]) -> int:
    """The outermost reducing loop across which a tile of results can stay in registers, or `len(loops)`."""
    held, size = len(loops), 1
    for position in reversed(range(len(loops))):
        loop = loops[position]
        if loop.kind is LoopKind.REDUCE:
            held = position
            continue
        if loop.annotation is Annotation.TENSORIZED:  # one instruction, which nothing may come inside
            held = position
        size *= loop.extent
        if size > _MOST_ACCUMULATORS or not (loop.annotation.is_static or loop.extent == 1):
            break
    return held


def _unless_empty(nest: Nest, hints: Block) -> Block:
    """A tile that a size leaves empty must not run its loops for the hints alone."""
    first = {loop.var: Affine() for loop in nest.loops if loop.annotation.is_static}
    ends = (x for x in nest.guards if parameters_in(x.axes) and all(x.terms.get(var, 0) <= 0 for var in first))
    return guarded([x.substituted(first) for x in ends if not x.axes.isdisjoint(first)], hints)


def _stream_hints(read: Read, loops: Sequence[NestLoop], line_bytes: int) -> Block:
    """Hints that pass evenly through a constant, up to a trip of its outermost loop ahead, however often it is reread.

    A core that computes between its loads does not run far enough ahead to keep memory busy by itself.
    """
    moving = [loop for loop in running_loops(loops) if loop.var in read.offset.axes]
    if not moving:
        return ()
    extents = [loop.extent for loop in moving]
    step = -(-read.buffer.bytes // math.prod(extents))
    panel, in_order = step * math.prod(extents[1:]), read.offset.terms.get(moving[-1].var, 0) * read.dtype.bytes == step
    lead = min(panel // 2, _LEAD_BYTES) if in_order else panel
    ahead = joined([Affine.of(loop.var) for loop in moving], extents) * step + lead
    return tuple(Prefetch(read.buffer, ahead + n * line_bytes) for n in range(min(-(-step // line_bytes), _MOST_HINTS)))


def _panel_hints(read: Read, loops: Sequence[NestLoop], line_bytes: int) -> Block:
    """Hints that fetch the next panel of a packed constant, a little in each trip of the innermost loop that runs.

    Without them, the first pass over each panel waits for memory and the later passes leave memory idle.
    """
    running = running_loops(loops)
    reuses = [loop.var not in read.offset.axes and loop.annotation is Annotation.NONE for loop in running]
    if not any(reuses):
        return ()
    first = max(place for place, reused in enumerate(reuses) if reused)
    while first > 0 and reuses[first - 1]:
        first -= 1
    outside = {loop.var for loop in loops[: loops.index(running[first])]}
    start = Affine({atom: n for atom, n in read.offset.terms.items() if atom_axes(atom) <= outside})
    low, high = (read.offset - start).bounds
    panel = (high - low + 1) * read.dtype.bytes
    extents = [loop.extent for loop in running[first:]]
    step = -(-panel // math.prod(extents))
    if step < _LEAST_PREFETCHED_BYTES:
        return ()
    lines = -(-step // line_bytes)
    if any(loop.busy is not None for loop in running[first:]):  # Fewer rows leave fewer trips to fetch it in.
        extents = [loop.extent if loop.busy is None else loop.busy for loop in running[first:]]
        trips = [x.extent if x.busy is None else min(x.extent, _FEW_TRIPS) for x in running[first:]]
        lines = min(-(-panel // math.prod(trips) // line_bytes), _MOST_HINTS)
        step = least_of(panel // greatest_of(math.prod(extents), 1) + 1, lines * line_bytes)
    iteration = joined([Affine.of(loop.var) for loop in running[first:]], extents)
    ahead = (start + low) * read.dtype.bytes + panel + iteration * step
    return tuple(Prefetch(read.buffer, ahead + n * line_bytes) for n in range(lines if lines <= _MOST_HINTS else 0))
