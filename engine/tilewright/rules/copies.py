"""Copying the operands of a product that arrive at run time, are much reused, and lie badly."""

from collections.abc import Sequence

from tilewright.rules.draft import Draft
from tilewright.rules.groups import Group, Operand, often_single
from tilewright.rules.lanes import Turned, is_turned
from tilewright.schedule import State
from tilewright.schedule.steps import CacheRead
from tilewright.schedule.steps.cache import cache_of
from tilewright.tensor import Load, axes_in, is_heavy, points

_FAR = 256
"""Rows this many elements apart crowd into a few sets of the first cache."""
_LARGE = 1 << 15
"""Fewer elements stay in the second cache, however they lie."""


def copy_operands(draft: Draft, groups: Sequence[Group], turned: Turned) -> Turned:
    """A copy lies along the product's vectors. A turned product also copies what it takes an element at a time.

    That copy lies along the sum, so its other axes join `turned`.
    """
    for group in groups:
        column, summed = group.names.get(group.vectors[0], "") if group.vectors else "", group.work.reduce_axes
        for load, operand in _reused(draft.state, group):
            name, strides = load.tensor.name, operand.strides
            if draft.state[name].has_loops if is_turned(group, turned) else column not in strides:
                continue
            if column in strides:
                lies_badly = strides[column] > 1 or any(strides.get(axis.name, 0) >= _FAR for axis in summed)
            else:
                lies_badly = strides.get(summed[-1].name) != 1 or _is_scattered(group, operand)
            if draft.choose.flag((group.work.name, "copies", name), lies_badly):
                draft.apply(CacheRead(name, (group.work.name,)))
                axes = zip(draft.state[cache_of(name)].tensor.axes, load.indices, strict=True)
                others = [axis.name for axis, index in axes if axes_in(index).isdisjoint(summed)]
                turned |= {(cache_of(name), axis) for axis in others if column not in strides}
    return turned


def _is_scattered(group: Group, operand: Operand) -> bool:
    """Whether it has many rows, between which lie those of other heads."""
    rows = [axis for axis in operand.strides if not all(axis in x.strides for x in group.operands)]
    depth = group.work.reduce_axes[-1].extent
    return any(operand.strides[axis] > depth and group.work.extents[axis] * depth >= _LARGE for axis in rows)


def _reused(state: State, group: Group) -> list[tuple[Load, Operand]]:
    loads = group.work.loads()
    if not is_heavy(group.work) or len(loads) != len(group.operands) or any(map(often_single, group.work.axes)):
        return []
    return [
        (load, operand)
        for load, operand in zip(loads, group.operands, strict=True)
        if not operand.tensor.constant
        and len(load.tensor.dtypes) == 1
        and state.scan_around(load.tensor.name) is None
        and sum(other.tensor is load.tensor for other in loads) == 1
        and cache_of(load.tensor.name) not in state
        and points(group.work) >= 16 * operand.tensor.size
        and len(operand.strides) < sum(a.extent > 1 for a in (*group.work.axes, *group.work.reduce_axes))
    ]
