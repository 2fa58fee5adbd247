"""Reading a DAG for a GPU: stages share a launch if each row of one needs only the same row of the others."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from tilewright.schedule import Affine, AffineForms, Role, State, reads_of
from tilewright.tensor import Axis, Expr, Load, Reduce, Tensor, depth_of, fastest_dimension, is_heavy, points

_MOST_ROW_BYTES = 16 << 10
_MOST_ROW_POINTS = 32768
"""More work than this in one block takes longer than another launch, unless there are rows for every multiprocessor."""


@dataclass
class RowGroup:
    """A stage at the root, and those that are computed for each of its rows. A row may be a single element."""

    head: Tensor
    rows: list[str]
    """Axes of the head."""
    dimensions: dict[str, dict[str, Axis]]
    """For the head and the members, consumers first: the stage's own axis for each of the rows."""
    members: list[Tensor] = field(default_factory=list)
    inner: dict[str, Tensor] = field(default_factory=dict)
    """For some of these stages, a reduction of which each of their elements needs one, and which nothing else reads."""

    @property
    def count(self) -> int:
        return math.prod(axis.extent for axis in self.head.axes if axis.name in self.rows)

    def columns(self, stage: Tensor) -> list[Axis]:
        own = [self.dimensions[stage.name][row] for row in self.rows]
        return [axis for axis in stage.axes if axis.extent > 1 and axis not in own]

    def width(self, stage: Tensor) -> int:
        return math.prod(axis.extent for axis in self.columns(stage))


def memory_order(state: State, name: str) -> list[str]:
    """The stage's axes from the slowest to the fastest. An intermediate is stored along what it reads in order."""
    tensor = state[name].tensor
    order = list(tensor.storage.order)
    fastest = tensor.storage.blocked if state.is_output(name) else fastest_dimension(tensor)
    order.sort(key=lambda d: (tensor.bounds[d] > 1, d == fastest))
    return [tensor.axes[d].name for d in order]


def row_groups(state: State, taken: frozenset[str], multiprocessors: int, *, fused: bool) -> list[RowGroup]:
    groups: list[RowGroup] = []
    owners: dict[str, RowGroup] = {}
    for stage in reversed(state.stages):
        if not stage.has_loops or stage.name in taken:
            continue
        tensor, readers = stage.tensor, state.readers[stage.name]
        group = owners.get(readers[0]) if readers and _is_movable(state, tensor) else None
        if group and all(owners.get(reader) is group and reader in group.dimensions for reader in readers):
            reads = reads_of(state, stage.name)
            if _joins_inside(group, tensor, reads) or (fused and _joins_rows(group, tensor, reads, multiprocessors)):
                owners[stage.name] = group
                continue
        long = {axis.name: axis for axis in tensor.axes if axis.extent > 1}
        groups.append(group := RowGroup(tensor, list(long), {stage.name: long}))
        if isinstance(tensor.body, Expr | Reduce) and tensor.rank and tensor.size:
            owners[stage.name] = group
    return groups


def _is_movable(state: State, tensor: Tensor) -> bool:
    """The parts of a split sum were made to have a launch of their own."""
    plain = isinstance(tensor.body, Expr | Reduce) and points(tensor) > 0
    return plain and not state.is_output(tensor.name) and state[tensor.name].role is not Role.PARTIALS


def _joins_inside(group: RowGroup, tensor: Tensor, reads: Sequence[tuple[Tensor, Load]]) -> bool:
    reader, places = reads[0][0], {_forms(load) for _, load in reads}
    single = len(places) == 1 and None not in places.pop() and all(other is reader for other, _ in reads)
    if not (single and isinstance(tensor.body, Reduce) and isinstance(reader.body, Expr)):
        return False
    if reader.name in group.inner or reader.size > tensor.size or (group.width(reader) > 1 and depth_of(tensor) > 64):
        return False
    group.inner[reader.name] = tensor
    if (own := _followed(group, tensor, reads)).keys() >= set(group.rows):
        group.dimensions[tensor.name] = own
    return True


def _joins_rows(group: RowGroup, tensor: Tensor, reads: Sequence[tuple[Tensor, Load]], multiprocessors: int) -> bool:
    stages, own = [group.head, *group.members, tensor], _followed(group, tensor, reads)
    everything, count = [*stages, *group.inner.values()], math.prod(axis.extent for axis in own.values())
    held = sum(stage.bytes for stage in stages[1:]) // count
    busy = count < multiprocessors and sum(map(points, everything)) > _MOST_ROW_POINTS * count
    if held > _MOST_ROW_BYTES or busy or any(map(is_heavy, everything)):
        return False
    group.rows, group.dimensions[tensor.name] = list(own), own
    group.members.append(tensor)
    return True


def _followed(group: RowGroup, tensor: Tensor, reads: Sequence[tuple[Tensor, Load]]) -> dict[str, Axis]:
    """The rows that every read passes on to one and the same axis of the tensor."""
    found: dict[str, Axis] = {}
    for row in group.rows:
        theirs = [(group.dimensions[reader.name][row], _forms(load)) for reader, load in reads]
        for d, axis in enumerate(tensor.axes):
            if all(index[d] == Affine.of(other) and other.extent == axis.extent for other, index in theirs):
                found[row] = axis
    return found


@lru_cache(maxsize=1024)
def _forms(load: Load) -> tuple[Affine | None, ...]:
    return tuple(map(AffineForms({}), load.indices))


def follows(group: RowGroup, state: State, row: str) -> bool:
    """Whether neighbours along a row of a narrow group need only neighbours of each inner reduction."""
    for reader, tensor in group.inner.items():
        axis = group.dimensions[reader][row]
        load = reads_of(state, tensor.name)[0][1]
        moved = [index for index in _forms(load) if index and axis in index.axes]
        if len(moved) != 1 or axis in (moved[0] - Affine.of(axis)).axes:
            return False
    return True
