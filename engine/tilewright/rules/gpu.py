"""The default rule for GPUs. Each stage at the root is one launch, so it puts as few there as it can.

All stages but products are bound to threads here: a row goes to one thread, or to a team that shares its sums.
"""

import math
from collections.abc import Sequence, Set

from tilewright.rules.draft import Draft, Rule
from tilewright.rules.gpu_products import inline_operands, products_of, tile_product
from tilewright.rules.gpu_rows import RowGroup, follows, memory_order, row_groups
from tilewright.rules.inlining import inlined
from tilewright.schedule import Annotation, Site, State, bodies
from tilewright.schedule.steps import Pragma
from tilewright.targets import WARP
from tilewright.tensor import Axis, Scan, Tensor, axes_in, depth_of, is_constant, is_contiguous

_LONG_SUM = 16384
_MOST_PRIVATE = 32
"""The elements of a row that a thread may keep to itself."""
_MOST_UNROLLED = 8


def sketch(draft: Draft, threads: int, done: frozenset[str]) -> State:
    products = products_of(draft.state, done)
    inline_operands(draft, products, done)
    draft.state = inlined(draft.state, done)
    for name in products:
        done |= tile_product(draft, name, done)
    for stage in draft.state.stages:
        stepped = isinstance(stage.tensor.body, Scan) or draft.state.scan_around(stage.name)
        if stepped and stage.has_loops and stage.name not in done:
            _bind_scan_stage(draft, stage.name)
            done |= {stage.name}
    _split_long_sums(draft, done)
    groups = row_groups(draft.state, done, draft.gpu.multiprocessors, fused=True)
    if any(group.members for group in groups) and draft.choose("fusion", ["rows", "none"]) == "none":
        groups = row_groups(draft.state, done, draft.gpu.multiprocessors, fused=False)
    for group in groups:
        if group.head.size:
            _Binding(draft, group).run()
    return draft.state


RULE = Rule("gpu.tiling", sketch)


def _split_long_sums(draft: Draft, taken: Set[str]) -> None:
    """A long sum with too few results to occupy the GPU becomes two launches."""
    multiprocessors = draft.gpu.multiprocessors
    for stage in draft.state.stages:
        tensor, depth = stage.tensor, depth_of(stage.tensor)
        if stage.has_loops and stage.name not in taken and depth >= _LONG_SUM and 0 < tensor.size < multiprocessors:
            wanted = min(depth // 2048, 4 * multiprocessors // tensor.size)
            if (parts := draft.choose((stage.name, "parts"), _powers(1, min(depth // 256, 1024), wanted))) > 1:
                outer, _ = draft.split(stage.name, _fused_sum(draft, tensor), -(-depth // parts))
                draft.rfactor(stage.name, outer)


def _bind_scan_stage(draft: Draft, name: str) -> None:
    """Blocks cannot wait for each other, so one block runs every step."""
    tensor = draft.state[name].tensor
    loops = [axis.name for axis in tensor.axes[isinstance(tensor.body, Scan) :]]
    if loops and (size := tensor.size // (tensor.bounds[0] or 1 if isinstance(tensor.body, Scan) else 1)) > 1:
        threads = draft.choose((name, "threads"), _powers(WARP, min(draft.gpu.max_threads, 512), size))
        draft.annotate(name, draft.split(name, draft.fused(name, loops), threads)[1], Annotation.THREAD_X)
    _sum_alone(draft, tensor, [])


class _Binding:
    def __init__(self, draft: Draft, group: RowGroup) -> None:
        self.draft, self.group, self.gpu, self.name = draft, group, draft.gpu, group.head.name
        self.stages = [group.head, *group.members]
        narrow = [stage for stage in self.stages if group.width(stage) == 1]
        sums = [x for stage in narrow for x in (stage, group.inner.get(stage.name)) if x and depth_of(x) > 1]
        self.is_narrow = len(narrow) == len(self.stages)
        self.team = draft.choose((self.name, "team"), self._teams(max(map(depth_of, sums), default=1)))
        self.along_x = self.team > 1 and (not self.is_narrow or all(map(_sums_in_order, sums)))
        """Whether a team's threads are neighbours. Otherwise, those of neighbouring rows are."""
        self.lanes = draft.choose((self.name, "lanes"), self._lanes())
        self.rows = draft.choose((self.name, "rows"), self._rows())

    def _teams(self, depth: int) -> list[int]:
        group, most = self.group, min(self.gpu.max_threads, 512)
        widths = [group.width(stage) for stage in self.stages]
        idle = 1024 * self.gpu.multiprocessors // group.count
        longest = max(depth, *widths)
        if self.is_narrow:
            wanted = min(idle, depth // 4) if depth > 32 else 1
            return _powers(1, min(most, max(depth, 1)), wanted)
        if sum(widths[1:]) + max(widths) <= _MOST_PRIVATE:
            return _powers(1, min(most, longest), 1 if longest <= 8 or idle < 8 else longest)
        return _powers(WARP, most, max(min(longest // 2, idle), longest // 16))

    def _lanes(self) -> list[int]:
        """Neighbouring elements that one thread computes, and moves as a vector."""
        head, last = self.group.head, memory_order(self.draft.state, self.name)[-1:]
        if self.team > 1 or not self.is_narrow or head.size == 1 or not follows(self.group, self.draft.state, last[0]):
            return [1]
        return _powers(1, math.gcd(head.extents[last[0]], 4), head.size // (256 * self.gpu.multiprocessors))

    def _rows(self) -> list[int]:
        """The rows of one block. Where a team shares a row of some member, the block is that team."""
        if self.team > 1 and any(self.group.width(stage) > 1 for stage in self.group.members):
            return [1]
        count, most = self.group.count // self.lanes, min(self.gpu.max_threads, 512) // self.team
        least = WARP // self.team if self.along_x or self.team == 1 else 8
        wanted = min(max(count // self.gpu.multiprocessors, least), max(256 // self.team, least))
        return _powers(min(max(WARP // self.team, 1), most), most, wanted)

    def run(self) -> None:
        draft, group = self.draft, self.group
        site, lanes = self._bind_rows()
        for stage in self.stages:
            inner = group.inner.get(stage.name)
            draft.attach([stage.name], site)
            if group.width(stage) > 1:
                own = self._bind_columns(stage)
                if inner:
                    draft.attach([inner.name], own)
                    _sum_alone(draft, inner, [])
                continue
            self._bind_sum(stage, lanes if stage is group.head else self._spatial(stage))
            if inner:
                draft.attach([inner.name], site)
                self._bind_sum(inner, self._spatial(inner))

    def _spatial(self, stage: Tensor) -> list[str]:
        return memory_order(self.draft.state, stage.name) if self.lanes > 1 else []

    def _bind_rows(self) -> tuple[Site | None, list[str]]:
        """Where a thread has its row, and the head's loop over that thread's lanes, if it has one."""
        draft, name, head = self.draft, self.name, self.group.head
        if not head.rank:
            return None, []
        across = {axis.name for axis in self.group.columns(head)}
        order = memory_order(draft.state, name)
        rows, lanes = [x for x in order if x not in across], list[str]()
        self.columns = [x for x in order if x in across]
        if not rows:
            whole, self.columns[0] = draft.split(name, self.columns[0], head.extents[self.columns[0]])
            rows = [whole]
        if self.lanes > 1:
            rows[-1], *lanes = draft.split(name, rows[-1], self.lanes)
        draft.reorder(name, [*rows, *self.columns, *(axis.name for axis in head.reduce_axes), *lanes])
        block, thread = draft.split(name, draft.fused(name, rows), self.rows)
        draft.annotate(name, block, Annotation.BLOCK_X)
        if self.rows > 1:
            draft.annotate(name, thread, Annotation.THREAD_Y if self.along_x else Annotation.THREAD_X)
        return Site(name, thread), lanes

    def _bind_columns(self, stage: Tensor) -> Site:
        """Returns where a thread has one element."""
        draft, name, across = self.draft, stage.name, {axis.name for axis in self.group.columns(stage)}
        columns = self.columns if name == self.name else [x for x in memory_order(draft.state, name) if x in across]
        draft.reorder(name, [*columns, *(axis.name for axis in stage.reduce_axes)])
        loop = draft.fused(name, columns)
        if self.team == 1:
            draft.unroll(name, [loop])
        else:
            loop = self._deal(name, loop, self.group.width(stage), 1)
        _sum_alone(draft, stage, [])
        return Site(name, loop)

    def _bind_sum(self, stage: Tensor, lanes: Sequence[str]) -> None:
        draft, depth = self.draft, depth_of(stage)
        if self.team == 1 or depth <= 1:
            _sum_alone(draft, stage, lanes)
        else:
            whole = self.along_x and self.is_narrow and _summing_order(stage)[-1].extent % 4 == 0
            self._deal(stage.name, _fused_sum(draft, stage), depth, 4 if whole and depth >= 4 * self.team else 1)
        if depth > 1 and (self.along_x or self.lanes > 1):
            loads = (load for load in bodies(draft.state)[stage.name].loads if load.tensor.constant)
            names = dict.fromkeys(x.tensor.name for x in loads if not axes_in(x).isdisjoint(stage.reduce_axes))
            draft.apply(*(Pragma(name, "pack") for name in names))

    def _deal(self, stage: str, loop: str, extent: int, run: int) -> str:
        """The team takes turns at the loop, `run` iterations each. Returns the bound loop."""
        turns = -(-extent // (self.team * run))
        _, turn, thread, inner = self.draft.split(stage, loop, turns if turns <= _MOST_UNROLLED else 4, self.team, run)
        self.draft.unroll(stage, [turn, inner])
        self.draft.annotate(stage, thread, Annotation.THREAD_X if self.along_x else Annotation.THREAD_Y)
        return thread


def _sum_alone(draft: Draft, stage: Tensor, lanes: Sequence[str]) -> None:
    """One thread runs the stage's reducing loops, around its `lanes`. Unrolling puts several loads in flight."""
    axes = _summing_order(stage)
    loops = [axis.name for axis in axes]
    if axes and axes[-1].extent > 2 * _MOST_UNROLLED:
        factor = next((n for n in range(_MOST_UNROLLED, 2, -1) if axes[-1].extent % n == 0), 4)
        loops[-1:] = draft.split(stage.name, loops[-1], factor)
    draft.reorder(stage.name, [*loops, *lanes])
    draft.unroll(stage.name, lanes[-1:], vectorize_last=True)
    if axes or lanes[1:]:
        draft.apply(Pragma(stage.name, "auto_unroll", 32))


def _fused_sum(draft: Draft, stage: Tensor) -> str:
    loops = [axis.name for axis in _summing_order(stage)]
    draft.reorder(stage.name, loops)
    return draft.fused(stage.name, loops)


def _summing_order(stage: Tensor) -> list[Axis]:
    data = [load for load in stage.loads() if not is_constant(load.tensor)]
    return sorted(stage.reduce_axes, key=lambda axis: (axis.extent > 1, any(is_contiguous(x, axis) for x in data)))


def _sums_in_order(stage: Tensor) -> bool:
    """Whether the largest operand that cannot be packed lies along the sum."""
    data = [load for load in stage.loads() if not is_constant(load.tensor)]
    largest = max(data, key=lambda load: load.tensor.size, default=None)
    return largest is None or stage.size < 8 or any(is_contiguous(largest, axis) for axis in stage.reduce_axes)


def _powers(least: int, most: int, wanted: int) -> list[int]:
    """Powers of two, the nearest to `wanted` first."""
    powers = [1 << n for n in range(most.bit_length()) if 1 << n >= min(least, (most + 1) // 2 + 1)] or [1]
    return sorted(powers, key=lambda power: abs(math.log(power / max(wanted, 1))))
