"""Writing out each stage's loops around its statement, with attached stages inside them.

A reduction's innermost loops work on a tile of accumulators, which code generation keeps in registers:

    for r in 64:                       acc[i] = 0
      unroll i in 6:          ->       for r in 64:
        sum[i] += ...                    unroll i in 6: acc[i] += ...
                                       sum[i] = acc[i]
"""

import math
from collections.abc import Sequence

from tilewright.lowering.arithmetic import expand_arithmetic
from tilewright.lowering.flatten import Flattening
from tilewright.lowering.ir import Allocate, Block, Buffer, Fold, For, If, Read, Store
from tilewright.lowering.prefetch import prefetches
from tilewright.schedule.affine import Affine
from tilewright.schedule.loops import Annotation, LoopKind, joined
from tilewright.schedule.nests import Nest, NestLoop, Nests
from tilewright.schedule.stage import Site
from tilewright.targets.target import Target
from tilewright.tensor.expr import Axis, Expr, Reduce, Scatter, combined, rewrite

_MOST_ACCUMULATORS = 1024


def nested(bound: Nests, flat: Flattening, target: Target) -> Block:
    roots = [name for name, nest in bound.stages.items() if nest.stage.site is None]
    return _Nesting(bound, flat, target).stages(roots, ())


class _Nesting:
    def __init__(self, bound: Nests, flat: Flattening, target: Target) -> None:
        self.bound, self.flat, self.target = bound, flat, target

    def stages(self, names: Sequence[str], rest: Block) -> Block:
        """The stages one after another, and then `rest`, which may read them."""
        body = (*(statement for name in names for statement in self._stage(self.bound.stages[name])), *rest)
        buffers = tuple(b for name in names for b in self.flat.buffers[name] if b.role == "intermediate")
        return (Allocate(buffers, body),) if buffers else body

    def _stage(self, nest: Nest) -> Block:
        tensor, elements = nest.stage.tensor, self.flat.elements(nest)
        if tensor.size == 0:
            return ()
        values = self.flat.expressions(nest, nest.body.expressions)
        if isinstance(tensor.body, Reduce):
            block = self._reduction(nest, tensor.body, elements, values)
        else:
            store = Store(elements, values[: len(elements)], tensor.name)
            block = self._loops(nest, nest.loops, (store,), working=True)
        if isinstance(tensor.body, Scatter):
            block += self._updates(nest, tensor.body, values[1])
        own = {loop.var for loop in nest.loops}
        return _guarded(block, [guard for guard in nest.guards if guard.axes.isdisjoint(own)])

    def _loops(self, nest: Nest, loops: Sequence[NestLoop], body: Block, *, working: bool = False) -> Block:
        """`body` in these loops, under the guards that they decide. Only `working` loops host other stages."""
        running = [loop for loop in nest.loops if not loop.annotation.is_static and loop.extent > 1]
        for loop in reversed(loops):
            if working and running and loop is running[-1]:
                body = (*self._prefetches(nest), *body)
            if working:
                body = self.stages(self.bound.state.attached.get(Site(loop.stage, loop.name), ()), body)
            later = {x.var for x in nest.loops[nest.loops.index(loop) + 1 :]}
            body = _guarded(body, [g for g in nest.guards if loop.var in g.axes and g.axes.isdisjoint(later)])
            if loop.extent != 1 or loop.annotation is Annotation.TENSORIZED or loop.annotation.is_binding:
                loop_statement = For(loop.var, 0, loop.extent, loop.annotation, body, loop.stage, loop.name)
                body = (loop_statement,) if loop.extent else ()
        return body

    def _prefetches(self, nest: Nest) -> Block:
        reads = (
            read
            for (stage, load), read in self.flat.packed.items()
            if stage == nest.stage.name and self.bound.state[load.tensor.name].prefetched
        )
        return tuple(x for read in reads for x in prefetches(read, (*nest.outer, *nest.loops), self.target.cache_line))

    def _reduction(self, nest: Nest, body: Reduce, elements: tuple[Read, ...], values: Sequence[Expr]) -> Block:
        name, loops = nest.stage.name, nest.loops
        reducing = [n for n, loop in enumerate(loops) if loop.kind is not LoopKind.SPATIAL and loop.extent != 1]
        reducing = reducing or [n for n, loop in enumerate(loops) if loop.kind is not LoopKind.SPATIAL]
        instruction = [n for n, loop in enumerate(loops) if loop.annotation is Annotation.TENSORIZED]
        first = min([*reducing, *instruction], default=len(loops))
        held = _first_held_loop(loops, first)
        tile = [loop for loop in loops[held:] if loop.kind is LoopKind.SPATIAL]

        def update(partials: tuple[Read, ...]) -> Block:
            fold = Fold(tuple(values), body.identity, rewrite(body.combine, expand_arithmetic))
            return (Store(partials, combined(fold.combine, partials, values), name, nest.stage.intrinsic, fold),)

        if held < len(loops):
            extents = [loop.extent for loop in tile]
            offset = joined([Affine.of(loop.var) for loop in tile], extents)
            buffers = tuple(
                Buffer(f"{x.buffer.name}.acc", x.dtype, math.prod(extents), "accumulator") for x in elements
            )
            partials = tuple(Read.at(buffer, offset) for buffer in buffers)
            start = self._copy(nest, tile, partials, body.identity if held == first else elements)
            work = self._loops(nest, loops[held:], update(partials), working=True)
            inner: Block = (Allocate(buffers, (*start, *work, *self._copy(nest, tile, elements, partials))),)
        else:
            inner = update(elements)
        inner = self._loops(nest, loops[first:held], inner, working=True)
        if any(loop.kind is LoopKind.MIXED for loop in loops):
            return (*self._fill(nest, body), *self._loops(nest, loops[:first], inner, working=True))
        if held > first or held == len(loops):
            spatial = [loop for loop in loops[first:] if loop.kind is LoopKind.SPATIAL]
            inner = (*self._copy(nest, spatial, elements, body.identity), *inner)
        return self._loops(nest, loops[:first], inner, working=True)

    def _copy(self, nest: Nest, loops: Sequence[NestLoop], targets: tuple[Read, ...], values: Sequence[Expr]) -> Block:
        return self._loops(nest, loops, (Store(targets, tuple(values), nest.stage.name),))

    def _fill(self, nest: Nest, body: Reduce) -> Block:
        """Starts the whole buffer at once: no loop of the nest visits each element just once."""
        name, buffers = nest.stage.name, self.flat.buffers[nest.stage.name]
        place = Axis(f"{name}:fill", buffers[0].size)
        store = Store(tuple(Read.at(buffer, Affine.of(place)) for buffer in buffers), body.identity, name)
        return (For(place, 0, place.extent, Annotation.NONE, (store,), name, nest.loops[0].name),)

    def _updates(self, nest: Nest, body: Scatter, value: Expr) -> Block:
        tensor = nest.stage.tensor
        (element,) = self.flat.expressions(nest, [tensor.load(nest.body.expressions[2:])])
        assert isinstance(element, Read)
        merged = combined(rewrite([body.combine], expand_arithmetic), [element], [value])
        block: Block = (Store((element,), merged, tensor.name),)
        for axis in reversed(body.axes):
            block = (For(axis, 0, axis.extent, Annotation.NONE, block, tensor.name, axis.name),) if axis.extent else ()
        return block


def _first_held_loop(loops: Sequence[NestLoop], first_reducing: int) -> int:
    """The outermost reducing loop across which a tile of results can stay in registers, or `len(loops)`."""
    held, size = len(loops), 1
    if any(loop.kind is LoopKind.MIXED for loop in loops):
        return held
    for position in reversed(range(first_reducing, len(loops))):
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


def _guarded(body: Block, guards: Sequence[Affine]) -> Block:
    for guard in guards:
        body = (If(guard, body),) if body else ()
    return body
