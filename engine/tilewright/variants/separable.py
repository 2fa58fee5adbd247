"""Pooling one dimension at a time: a window of k × k takes 2k operations, not k²."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from tilewright.graph.operators import put
from tilewright.targets import Target
from tilewright.tensor import Axis, Dag, Load, Opcode, Reduce, Tensor, axes_in, points, substitute, te

_MOST_WORK = 0.7
"""The share of the operations that may remain, if the extra pass is to pay."""


def separable_rewrites(dag: Dag, target: Target | None) -> Mapping[str, Callable[[], Dag]]:
    if target is not None and not target.backend.wide_vectors:
        return {}
    found = {stage: parts for stage in dag.stages if stage not in dag.within_scan and (parts := _separated(stage))}
    gains = [stage for stage, parts in found.items() if sum(map(points, parts)) <= _MOST_WORK * points(stage)]
    rewrite = partial(dag.rebuilt, lambda original, updated: _separated(updated)[-1] if original in gains else updated)
    return {"separable": rewrite} if gains else {}


def _separated(stage: Tensor) -> tuple[Tensor, ...]:
    """The fold along the first window alone, and then the rest of it. Nothing, if the stage is not a pooling."""
    match stage.body:
        case Reduce(axes=(tap, *others), values=(Load() as load,), code=Opcode.MAX | Opcode.MIN | Opcode.ADD) if others:
            body = stage.body
        case _:
            return ()
    along = [d for d, index in enumerate(load.indices) if tap in axes_in(index)]
    sliding = axes_in(load.indices[along[0]]) - {tap} if len(along) == 1 else set()
    if len(sliding) != 1 or not sliding.issubset(stage.axes) or math.prod(x.extent for x in others) == 1:
        return ()
    (place,), (axis,) = along, sliding

    def value(*index: Axis) -> Reduce:
        own = te.axis(tap.length, tap.name)
        (moved,) = substitute([load.indices[place]], {axis: index[place], tap: own})
        element = load.tensor.load(put(index, place, moved), load.field)
        return replace(body, axes=(own,), values=(element,))

    first = te.compute(put(load.tensor.shape, place, axis.length), value, stage.label)
    element = first[put(load.indices, place, axis)]
    return first, replace(stage, body=replace(body, axes=tuple(others), values=(element,)))
