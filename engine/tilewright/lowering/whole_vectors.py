"""Letting a stage fill the whole of a last vector that a size cuts short, where it writes a buffer of the kernel's own.

vectorize v in 16:                               if j*16 < n:
  if j*16 + v < n:                      ->         vectorize v in 16:
    t[j*16 + v] = exp(x[j*16 + v])                   t[j*16 + v] = exp(select(j*16 + v < n, x[j*16 + v], 0))

Masked stores are slow, and the stages that read `t` then need no mask at all. Nothing uses the lanes past the size.
They start from zeros, since whatever the memory held might be subnormal, which is slow too.
"""

from collections.abc import Mapping
from typing import NamedTuple

from tilewright.schedule import Affine, Annotation, LoopKind, Nest, Nests, below
from tilewright.schedule.nests import Access
from tilewright.tensor import Axis, Expr, Load, Op, Opcode, Reduce, is_heavy


class Filling(NamedTuple):
    lane: Axis
    dimension: int
    guard: Affine
    """The stage's test of the size, which only the first lane need pass."""
    masked: frozenset[Load]
    """The loads that have nothing to read in the lanes that fail it."""

    def loosened(self, guard: Affine) -> Affine:
        return guard.substituted({self.lane: Affine()}) if guard == self.guard else guard


def fillings(bound: Nests) -> dict[str, Filling]:
    """By the names of the stages that can."""
    found: dict[str, Filling] = {}
    for name, nest in bound.stages.items():
        if filling := _filling(bound, nest, found):
            found[name] = filling
    return found


def _filling(bound: Nests, nest: Nest, earlier: Mapping[str, Filling]) -> Filling | None:
    tensor, last = nest.stage.tensor, nest.loops[-1] if nest.loops else None
    if last is None or last.annotation is not Annotation.VECTORIZE or last.kind is not LoopKind.SPATIAL:
        return None
    places = [place for place, index in enumerate(nest.index) if last.var in index.axes]
    if len(places) != 1 or not _is_plain(bound, nest) or (size := tensor.axes[places[0]].size) is None:
        return None
    index = nest.index[places[0]]
    start, guard = index - Affine.of(last.var), below(index, size)
    span = next(x for x in nest.spans if places[0] in x.dimensions)
    has_room = len(span.dimensions) == 1 and span.extent % last.extent == 0 and span.start % last.extent == Affine()
    is_aligned = last.var not in start.axes and start % last.extent == Affine()
    if not has_room or not is_aligned or {x for x in nest.guards if last.var in x.axes} != {guard}:
        return None

    def is_filled(access: Access) -> bool:
        source = earlier.get(access.tensor)
        along = {place: x for place, x in enumerate(access.indices) if x is not None and last.var in x.axes}
        if source is None or along != {source.dimension: index} or source.lane.extent % last.extent:
            return False
        return access.load.tensor.axes[source.dimension].size == size

    moving = (x for x in nest.accesses if any(last.var in each.axes for each in x.indices if each is not None))
    masked = frozenset(access.load for access in moving if not is_filled(access))
    return None if masked and is_heavy(tensor) else Filling(last.var, places[0], guard, masked)


def _is_plain(bound: Nests, nest: Nest) -> bool:
    """Whether its buffer has a place for each lane, and no lane's value can decide an address or a status."""
    tensor = nest.stage.tensor
    return (
        isinstance(tensor.body, Expr | Reduce)
        and not bound.state.is_output(tensor.name)
        and not bound.storage[tensor.name].dense
        and not any(loop.kind is LoopKind.MIXED for loop in nest.loops)
        and all(None not in access.indices for access in nest.accesses)
        and not any(isinstance(node, Op) and node.code is Opcode.CHECKED for node in nest.body.nodes)
    )
