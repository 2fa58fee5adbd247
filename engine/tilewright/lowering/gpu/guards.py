"""Placing conditions so that every thread reaches every barrier, and each element has one writer.

if t < 100:                           allocate a.shared
  allocate a.shared          ->       a.shared[...] = ...       # all threads help
  a.shared[...] = ...                 if t < 100: out[t] = ...
  out[t] = ...
"""

import math
from dataclasses import replace
from functools import partial

from tilewright.lowering.arithmetic import fold_conditions
from tilewright.lowering.editing import descended, guarded, mapped, rewritten
from tilewright.lowering.gpu.bindings import THREADS, Bindings, thread_loops
from tilewright.lowering.ir import Block, For, Holds, If, Statement, Store, every, may_fail
from tilewright.schedule import Affine, Annotation, LoopKind
from tilewright.tensor import Expr, Scatter, walk


def sink_guards(block: Block, launch: Bindings) -> Block:
    """A stage's guard that differs between threads moves inwards, to where they work alone.

    For OpenCL every guard does, as PoCL miscompiles a barrier that may be skipped. One that ends a scan stays, since
    the stages inside have no guard of their own against a step too many.
    """

    def sunk(guard: Affine, statement: Statement) -> Block | None:
        if not any(guard in launch.bound.stages[store.stage].guards for store in every(Store, (statement,))):
            return (statement,)
        return None if launch.meets(statement) else (If(guard, (statement,)),)

    def rule(branch: If) -> Block:
        may_skip = launch.gpu.api == "opencl" or not branch.condition.axes.isdisjoint(launch.varying)
        if may_skip and not launch.ends_scan(branch.condition) and any(map(launch.meets, branch.then)):
            return descended(branch.then, partial(sunk, branch.condition))
        return (branch,)

    return mapped(block, If, rule)


def drop_guards(block: Block, launch: Bindings) -> Block:
    """Accumulators beyond the edge of a tensor are never stored, so they may as well be computed from anything."""

    def is_harmless(store: Store, guard: Affine) -> bool:
        summed = {loop.var for loop in launch.bound.stages[store.stage].loops if loop.kind is not LoopKind.SPATIAL}
        is_sum = store.targets[0].buffer.role in ("accumulator", "partial")
        return is_sum and guard.axes.isdisjoint(summed) and not any(map(may_fail, walk(store.values)))

    return mapped(
        block, If, lambda x: x.then if all(is_harmless(y, x.condition) for y in every(Store, x.then)) else (x,)
    )


def choose_writers(block: Block, launch: Bindings) -> Block:
    """Along a dimension that a stage does not spread its elements over, only the first thread stores them."""

    def rule(store: Store) -> Block:
        if not launch.is_common(store.targets[0].buffer):
            return (store,)
        nest = launch.bound.stages[store.stage]
        spread = {loop.annotation for loop in thread_loops(nest, LoopKind.SPATIAL)}
        spread |= {Annotation.THREAD_X} if nest.stage.intrinsic else set()
        if isinstance(nest.stage.tensor.body, Scatter) and store not in copies:
            spread = set()
        idle = [launch.axes[dimension] for dimension in reversed(THREADS) if dimension not in spread]
        return guarded([Affine.of(axis) * -1 for axis in idle if axis.extent > 1], (store,))

    copies = set(every(Store, [loop for loop in every(For, block) if loop.annotation in THREADS]))
    return mapped(block, Store, rule)


def idle_spare_threads(block: Block, launch: Bindings) -> Block:
    """A bound loop that is shorter than its dimension of the block leaves the other threads out."""

    def rule(loop: For) -> Block:
        if loop.annotation in THREADS and loop.stop < (index := launch.axes[loop.annotation]).extent:
            return (If(Affine.of(index) * -1 + (loop.stop - 1), (loop,)),)
        return (loop,)

    return mapped(block, For, rule)


def hoist_guards(block: Block, _: Bindings) -> Block:
    """A condition that is the same in all lanes of a vector leaves its loop, so that the lanes can move together."""

    def rule(loop: For) -> Block:
        def alike(node: Expr) -> Expr:
            return Holds(_for_all_lanes(node.affine, loop)) if isinstance(node, Holds) else fold_conditions(node)

        match loop.body if loop.annotation.is_static else ():
            case (If(condition, then, ()),) if loop.var not in (common := _for_all_lanes(condition, loop)).axes:
                return (If(common, rule(replace(loop, body=then))),)
            case (Store(),) if loop.annotation is Annotation.VECTORIZE:
                return rewritten((loop,), alike)
        return (loop,)

    return mapped(block, For, rule)


def _for_all_lanes(condition: Affine, loop: For) -> Affine:
    """The condition at the loop's first iteration, if the others cannot differ. Otherwise as it is."""
    rest = Affine({atom: n for atom, n in condition.terms.items() if atom is not loop.var})
    first, grain = condition.const, math.gcd(*rest.terms.values())
    last = first + condition.terms.get(loop.var, 0) * (loop.stop - 1)
    return rest + first if grain and loop.var not in rest.axes and first // grain == last // grain else condition
