"""What lies in a vector's lanes where a softmax folds the columns of a product, as in attention.

With the product's rows in the lanes, the softmax never has to add up the lanes of a vector, or to mask a last one. If
the next product keeps them there too, a block of rows stays in cache while the keys and values pass by, an element at
a time. That takes the least traffic, but the values and the result must be transposed.
"""

from collections.abc import Sequence

from tilewright.rules.draft import Draft
from tilewright.rules.groups import Group, groups_of, often_single
from tilewright.schedule import LoopKind, State
from tilewright.schedule.nests import nests
from tilewright.tensor import is_heavy

ROWS, THROUGHOUT = "rows", "rows throughout"

Turned = frozenset[tuple[str, str]]
"""Stages, each with an axis that is not to lie in its lanes."""


def folded_columns(state: State, groups: Sequence[Group]) -> Turned:
    """Each product of two values whose columns a light reduction then folds, and that axis."""
    bound, found = nests(state), set()
    for group in groups:
        name, axes = group.head.name, [axis.name for axis in group.head.axes]
        if not is_heavy(group.work) or group.constants or state.is_output(name) or len({*group.vectors} & {*axes}) < 2:
            continue
        if any(map(often_single, group.head.axes)):
            continue
        for nest in (bound.stages[x] for x in state.readers[name] if not is_heavy(state[x].tensor)):
            folding = {loop.var for loop in nest.loops if loop.kind is LoopKind.REDUCE}
            indices = (
                x for access in nest.accesses if access.tensor == name for x in zip(axes, access.indices, strict=True)
            )
            found |= {(name, axis) for axis, x in indices if axis == group.vectors[0] and x and x.axes & folding}
    return frozenset(found)


def choose_lanes(draft: Draft, folded: Turned, left_alone: frozenset[str]) -> Turned:
    if not folded:
        return folded
    later = _later_columns(draft.state, groups_of(draft.state, draft.target.lanes(4), left_alone, folded), folded)
    ways = {"columns": Turned(), ROWS: folded} | ({THROUGHOUT: folded | later} if later else {})
    return ways[draft.choose("lanes", ways)]


def is_turned(group: Group, turned: Turned) -> bool:
    return any(name == group.head.name for name, _ in turned)


def _later_columns(state: State, groups: Sequence[Group], folded: Turned) -> Turned:
    """Each product that reads such scores, with its axes that do not move them."""
    shapes, found = [state[name].tensor.shape for name, _ in folded], set()
    for group in groups:
        scores = [x for x in group.operands if x.tensor.shape in shapes and state[x.tensor.name].has_loops]
        if is_heavy(group.work) and not group.constants and len(scores) == 1:
            columns = [axis for axis in group.vectors if not group.depends(scores[0], axis)]
            found |= {(group.head.name, axis) for axis in columns if len(columns) < len(group.vectors)}
    return frozenset(found)
