"""Reading a DAG for tiling: which stages share one tile, and what each axis is good for."""

import math
from collections.abc import Mapping, Sequence, Set
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from tilewright.rules.inlining import picked_axes, same_element
from tilewright.schedule import Affine, Quotient, Remainder, State
from tilewright.schedule.nests import Access, Nest, Nests, nests
from tilewright.schedule.regions import Storage, declared_storage
from tilewright.tensor import INDEX, Axis, Expr, Op, Reduce, Scan, Tensor
from tilewright.tensor.dag import axes_in, depth_of, is_heavy, points, tap_along
from tilewright.tensor.layout import Layout

_IN_STEPS = 1.5
"""Stands for the stride of an axis whose first neighbours read the same element."""


class Operand(NamedTuple):
    """A load in a group's innermost statement, with axes under the names that the working stage gives them."""

    tensor: Tensor
    strides: Mapping[str, float]
    """For each axis that it depends on, the elements between neighbours; infinite where that varies."""
    divisors: Mapping[str, int]
    """Axes that its index cuts into a quotient and a remainder."""


class Group(NamedTuple):
    """A stage, with the reduction and the small transforms that are computed for each of its tiles."""

    head: Tensor
    work: Tensor
    """The reduction that is fused into the head, or the head itself."""
    names: Mapping[str, str]
    """The working stage's name for each of the head's long axes."""
    transforms: Mapping[str, str]
    """Consumers first, each with the axis to vectorize."""
    operands: tuple[Operand, ...]
    order: tuple[str, ...]
    """The head's axes from the slowest in memory to the fastest."""
    unrolled: Mapping[str, int]
    """Head axes whose remainder by a small number selects a formula or a place."""
    vectors: tuple[str, ...]
    """The axes worth vectorizing, the best first: spatial ones of the head, or reducing ones of the work."""
    is_flat: bool
    """Whether the group only walks memory in order, so that all its axes can be fused into one."""

    @property
    def stages(self) -> list[str]:
        return list(dict.fromkeys([self.head.name, self.work.name, *self.transforms]))

    @property
    def constants(self) -> list[Tensor]:
        """Those that the innermost statement moves through."""
        return list(dict.fromkeys(x.tensor for x in self.operands if x.tensor.constant and x.strides))

    @property
    def taps(self) -> set[str]:
        """The reducing axes of its windows."""
        return {tap.name for axis in self.work.axes if (tap := tap_along(self.work, axis)) is not None}

    def depends(self, operand: Operand, axis: str) -> bool:
        return self.names.get(axis) in operand.strides

    def shares_rows(self, column: str) -> bool:
        """Whether some operand is the same in every column, as the left matrix of a product is."""
        return is_heavy(self.work) and any(x.strides and not self.depends(x, column) for x in self.operands)

    def run_of(self, column: str) -> int:
        """How many neighbouring columns read the same data, as the channels of one group of a convolution do."""
        name = self.names.get(column, "")
        stepping = [x for x in self.operands if x.strides.get(name) == _IN_STEPS and not x.tensor.constant]
        return min((x.divisors.get(name, 1) for x in stepping), default=1) if is_heavy(self.work) else 1

    def transposes(self, column: str) -> bool:
        """Whether a plain map takes each column from a cache line of its own, which the next rows will use again."""
        crossed = (x.strides for x in self.operands if 16 <= x.strides.get(self.names.get(column, ""), 0) < math.inf)
        return isinstance(self.work.body, Expr) and not self.transforms and any(1 in x.values() for x in crossed)

    def crosses(self, row: str, column: str) -> bool:
        """Whether it transposes words, all of which lie side by side along this row."""
        moving = [x for x in self.operands if row in x.strides]
        in_words = all(x.dtype.bytes == 4 for x in (self.head, *(x.tensor for x in moving)))
        return self.transposes(column) and in_words and {x.strides[row] for x in moving} == {1}

    def tap_along(self, axis: str) -> Axis | None:
        """The reducing axis of a window that slides along this axis of the head."""
        return next((tap_along(self.work, x) for x in self.work.axes if x.name == self.names.get(axis)), None)


@lru_cache(maxsize=256)
def groups_of(
    state: State, lanes: int, left_alone: frozenset[str], turned: frozenset[tuple[str, str]] = frozenset()
) -> tuple[Group, ...]:
    """Producers first. Each intermediate is taken to be stored along the axis that its own group favours.

    `turned` holds heads, each with an axis that it is not to favour.
    """
    bound = nests(state)
    free = [nest for name, nest in bound.stages.items() if name not in left_alone]
    fused: dict[str, tuple[Nest, dict[str, str]]] = {}
    transforms: dict[str, tuple[str, ...]] = {}
    absorbed: set[str] = set()
    for nest in sorted(free, key=lambda nest: -points(nest.stage.tensor)):
        reader, loads = _only_reader(bound, nest.stage.name, left_alone)
        if reader and isinstance(nest.stage.tensor.body, Reduce) and reader.stage.name not in fused:
            names = same_element(reader.stage.tensor, loads[0].load)
            one_place = len({load.indices for load in loads}) == 1
            if names is not None and one_place and not picked_axes(reader.stage.tensor):
                fused[reader.stage.name] = nest, names
                absorbed.add(nest.stage.name)
    for nest in free:
        reader, loads = _only_reader(bound, nest.stage.name, left_alone)
        is_transform = isinstance(nest.stage.tensor.body, Expr) and picked_axes(nest.stage.tensor)
        if reader and reader.stage.name not in fused and is_transform and _by_whole_tiles(nest, loads):
            transforms[reader.stage.name] = (nest.stage.name, *transforms.get(nest.stage.name, ()))
            absorbed.add(nest.stage.name)
    storage, groups = dict(bound.storage), []
    for nest in free:
        if nest.stage.name not in absorbed:
            own = {axis.name: axis.name for axis in nest.stage.tensor.axes if axis.extent > 1}
            work, names = fused.get(nest.stage.name, (nest, own))
            shunned = {axis for name, axis in turned if name == nest.stage.name}
            own_transforms = transforms.get(nest.stage.name, ())
            groups.append(_group(bound, storage, nest, work, names, own_transforms, lanes, shunned))
    return tuple(groups)


def often_single(axis: Axis) -> bool:
    """Whether it is as short as it can be in many calls, as a decoder's new tokens are."""
    return axis.size is not None and all(symbol.is_often_least for symbol in axis.size.symbols)


def _only_reader(bound: Nests, name: str, left_alone: Set[str]) -> tuple[Nest | None, list[Access]]:
    """The one stage that reads this one, if it is a plain map in the same scan, and its loads of it."""
    state, only = bound.state, bound.state.only_reader(name)
    if only is None or only in left_alone:
        return None, []
    reader = bound.stages[only]
    if not isinstance(reader.stage.tensor.body, Expr) or state.scan_around(name) != state.scan_around(only):
        return None, []
    return reader, [access for access in reader.accesses if access.tensor == name]


def _by_whole_tiles(transform: Nest, loads: Sequence[Access]) -> bool:
    """Whether unrolling one of the reader's axes, or its remainder, takes it through all the transform's formulas."""
    tensor = transform.stage.tensor
    places = [tensor.axes.index(axis) for axis in picked_axes(tensor)]
    indices = [load.indices[d] for load in loads for d in places]
    atoms = [atom for index in indices if index is not None for atom in index.terms]
    return all(
        isinstance(atom, Axis) or (isinstance(atom, Remainder) and all(isinstance(x, Axis) for x in atom.inner.terms))
        for atom in atoms
    )


def _group(
    bound: Nests,
    storage: dict[str, Storage],
    head: Nest,
    work: Nest,
    names: Mapping[str, str],
    transforms: tuple[str, ...],
    lanes: int,
    shunned: Set[str],
) -> Group:
    tensor, is_output = head.stage.tensor, bound.state.is_output(head.stage.name)
    columns = dict.fromkeys(transforms, "")
    for name in transforms[::-1]:  # a transform is stored along whatever it reads in order
        inner = bound.stages[name]
        columns[name] = _ranked(inner, _operands(inner, storage), [], lanes)[0]
        storage[name] = _stored_along(inner.stage.tensor, columns[name])
    operands = _operands(work, storage)
    others = [x for x in _operands(head, storage) if work is not head and x.tensor.name != work.stage.name]
    written = [_operand(head, tensor, head.index, storage[tensor.name])] if is_output else []
    reverse = {theirs: mine for mine, theirs in names.items()}
    around = [
        Operand(x.tensor, {names[a]: n for a, n in x.strides.items() if a in names}, {}) for x in others + written
    ]
    ranked = _copied_along(bound, tensor, shunned) or _ranked(work, operands, around, lanes)
    reducing = {axis.name for axis in work.stage.tensor.reduce_axes}
    vectors = tuple(name if name in reducing else reverse.get(name, "") for name in ranked)
    vectors = tuple(name for name in vectors if name not in shunned)
    order = [tensor.axes[d].name for d in tensor.storage.order]
    if not is_output:
        storage[tensor.name] = _stored_along(tensor, next((name for name in vectors if name in order), ""))
    picking = [tensor, *(bound.state[name].tensor for name in transforms if picked_axes(tensor))]
    unrolled = {axis.name: axis.extent for stage in picking for axis in picked_axes(stage)}
    if work is head and not isinstance(tensor.body, Reduce):
        small = [(a, n) for x in operands for a, n in x.divisors.items() if n <= 8 and a in order]
        unrolled |= {axis: divisor for axis, divisor in small if axis not in vectors[:1] or transforms}
    own = _operand(head, tensor, head.index, storage[tensor.name])
    is_flat = work is head and isinstance(tensor.body, Expr) and not unrolled and not own.divisors
    is_flat = is_flat and not _uses_position(work)
    is_flat = is_flat and all(x.strides == own.strides or not x.strides for x in operands)
    if is_flat:
        order.sort(key=lambda name: -own.strides.get(name, math.inf))
    vectors = tuple(name for name in vectors if name and name not in unrolled)[: 1 if transforms else None]
    return Group(tensor, work.stage.tensor, names, columns, operands, tuple(order), unrolled, vectors, is_flat)


def _uses_position(nest: Nest) -> bool:
    """Whether an index decides a value, as in a join. Once the axes are fused, every lane would divide to find it."""
    indices = (arg for x in nest.body.nodes if isinstance(x, Op) and x.dtype is not INDEX for arg in x.args)
    return any(form is not None and form.terms for form in map(nest.forms, indices))


def _copied_along(bound: Nests, tensor: Tensor, shunned: Set[str]) -> list[str]:
    """A cache exists to be read in order: this is its axis that follows its reader's last, or else its reader's sum."""
    if not bound.state[tensor.name].is_cache or not (only := bound.state.only_reader(tensor.name)):
        return []
    reader = bound.stages[only]
    indices = next(access.indices for access in reader.accesses if access.tensor == tensor.name)
    rank = reader.stage.tensor.rank
    for loop in reversed((*reader.loops[rank:], *reader.loops[:rank])):
        for axis, index in zip(tensor.axes, indices, strict=True):
            if index is not None and loop.var in index.axes and axis.name not in shunned:
                return [axis.name]
    return []


def _stored_along(tensor: Tensor, axis: str) -> Storage:
    order = sorted(range(tensor.rank), key=lambda d: tensor.axes[d].name == axis)
    return declared_storage(replace(tensor, layout=Layout(tuple(order))))


def _operands(nest: Nest, storage: Mapping[str, Storage]) -> tuple[Operand, ...]:
    return tuple(_operand(nest, x.load.tensor, x.indices, storage[x.tensor], x) for x in nest.accesses)


def _operand(
    nest: Nest, tensor: Tensor, indices: Sequence[Affine | None], storage: Storage, access: Access | None = None
) -> Operand:
    offset, loops = storage.offset(indices), {loop.var: loop.name for loop in nest.loops}
    strides: dict[str, float] = {}
    for var in offset.axes & loops.keys():
        # The step between the first neighbours stands for all: a block's inner index moves by one.
        strides[loops[var]] = abs(offset.at({var: 1}) - offset.at({})) or _IN_STEPS
    divisors = {
        loops[var]: atom.divisor
        for index in (offset, *filter(None, indices))
        for atom in index.terms
        if isinstance(atom, Quotient | Remainder)
        and isinstance(atom.divisor, int)
        and list(atom.inner.terms.values()) == [1]
        for var in loops.keys() & atom.inner.terms.keys()
    }
    if access is not None:
        for index, form in zip(access.load.indices, indices, strict=True):
            if form is None:
                moving = {var for axis in axes_in(index) if axis in nest.axes for var in nest.axes[axis].axes}
                strides.update({loops[var]: math.inf for var in moving & loops.keys()})
    return Operand(tensor, strides, divisors)


def _ranked(nest: Nest, operands: Sequence[Operand], around: Sequence[Operand], lanes: int) -> list[str]:
    """The stage's axes by the cycles that one point takes when they are vectorized; those far behind are left out."""
    tensor = nest.stage.tensor
    depth = max(depth_of(tensor), 1)
    heavy, picked = is_heavy(tensor), picked_axes(tensor)

    def loading(operand: Operand, axis: str, reused: bool) -> float:
        stride = operand.strides.get(axis, 0)
        if stride <= 1 or (operand.tensor.constant and stride < math.inf):
            return 0.0
        gathering = lanes * (2.5 if operand.tensor.dtype.bytes == 1 else 1.0)
        return (1.0 if stride <= 2 else gathering) * (
            min(1.0, 4 * operand.tensor.size / max(points(tensor), 1)) + 0.1 if reused else 1.0
        )

    def cost(axis: str, extent: int, reduces: bool) -> float:
        each = (
            1.0 + sum(loading(x, axis, heavy) for x in operands) + sum(loading(x, axis, False) for x in around) / depth
        )
        if heavy:
            moving = [x for x in operands if axis in x.strides]
            each += 0.5 * (len(moving) > 1) + 0.2 * (not any(x.tensor.constant for x in moving))
        if reduces:
            each += 0.3 + 2.0 * lanes * min(extent, lanes) / depth
        return each * -(-extent // lanes) / extent

    spatial = tensor.axes[1:] if isinstance(tensor.body, Scan) else tensor.axes
    spatial = tuple(axis for axis in spatial if not often_single(axis))
    costs = {a.name: cost(a.name, a.extent, False) for a in spatial[::-1] if a.extent > 1 and a not in picked}
    costs |= {a.name: cost(a.name, a.extent, True) for a in tensor.reduce_axes if a.extent >= lanes > 1}
    ranked = sorted(costs, key=costs.__getitem__)
    return [name for name in ranked if costs[name] <= 2.5 * costs[ranked[0]]][:3] or [""]
