"""What the pools' limits leave for each kernel's schedule, once the activations and the bare weights are in."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

from tilewright.graph import KernelGraph
from tilewright.lowering.ir import Function
from tilewright.memory.accesses import shared_bytes
from tilewright.memory.lifetimes import Timeline
from tilewright.memory.placement import selections
from tilewright.memory.plan import MemoryPlan
from tilewright.memory.planning import NO_PINS, lay_out
from tilewright.memory.program import LoweredModel
from tilewright.memory.whole import spelt_out, within_whole
from tilewright.targets import PoolKind, Target
from tilewright.tensor import Workload


@dataclass(frozen=True)
class Room:
    """The workspace that is free during one call. Less than none means that a result must overlap an argument."""

    bytes: int
    handovers: tuple[tuple[int, tuple[int, ...]], ...] = ()
    """Each result that may overlap a buffer, with the arguments through which the call reads that."""


@dataclass(frozen=True)
class MemoryLimit:
    rooms: frozenset[Room] = frozenset()
    """Empty if the workspace has no limit."""
    constant_bytes: int | None = None

    def excess(self, function: Function, threads: int) -> int:
        """The bytes that a kernel takes beyond this."""
        scratch = function.scratch_for(threads)
        short = [(scratch - room.bytes, room) for room in self.rooms if scratch > room.bytes]
        workspace = max((missing - _shared(function, room, threads) for missing, room in short), default=0)
        constants = 0 if self.constant_bytes is None else packed_bytes(function) - self.constant_bytes
        return max(0, workspace) + max(0, constants)

    def need(self, function: Function, threads: int) -> int:
        """The same for the workspace alone, and less than none if the kernel leaves room."""
        scratch = function.scratch_for(threads)
        return max((scratch - room.bytes - _shared(function, room, threads) for room in self.rooms), default=0)

    def most_scratch(self, workload: Workload) -> int | None:
        """More than this is too much, however far the results overlap."""
        results = sum(tensor.bytes for tensor in workload.dag.outputs)
        return min((room.bytes + results * bool(room.handovers) for room in self.rooms), default=None)

    def less(self, margin: int) -> "MemoryLimit":
        """With so many bytes of workspace fewer."""
        return replace(self, rooms=frozenset(replace(room, bytes=room.bytes - margin) for room in self.rooms))

    def more(self, excess: int) -> "MemoryLimit":
        """One that a kernel with this excess keeps to, whichever pools it came from."""
        return MemoryLimit(self.less(-excess).rooms, self.constant_bytes and self.constant_bytes + excess)


def memory_limits(
    kernels: KernelGraph, target: Target, threads: int, pins: Mapping[str, str] = NO_PINS
) -> dict[Workload, MemoryLimit]:
    """Empty without limits. A plan can fit only if each kernel keeps to its own, and it then usually does."""
    graphs = {kernels.graph.name: kernels.graph}
    target, pins = within_whole(target, graphs, pins), spelt_out(pins, graphs)
    workspace, constants = (capacity(target, kind) for kind in ("workspace", "constant"))
    if math.isinf(workspace) and math.isinf(constants):
        return {}
    layout = lay_out([LoweredModel(kernels.graph.name, kernels, {})], target, threads, pins=pins)
    timeline = Timeline(layout.programs, threads, pins)
    rooms: dict[Workload, set[Room]] = {kernel.workload: set() for kernel in kernels.kernels}
    if math.isfinite(workspace):
        for time, (step, free) in enumerate(zip(timeline.steps, _free_bytes(layout.plan, target), strict=False)):
            if step.kernel:
                rooms[step.kernel.workload].add(Room(free, tuple(timeline.handovers(time))))
    spare = constants - sum(usage.bytes for usage in layout.plan.pools if usage.pool.kind == "constant")
    return {
        workload: MemoryLimit(frozenset(own), bare_bytes(workload) + int(max(0, spare)) if spare < math.inf else None)
        for workload, own in rooms.items()
    }


def packed_bytes(function: Function) -> int:
    return sum(buffer.bytes for buffer in function.parameters if buffer.role == "constant")


def bare_bytes(workload: Workload) -> int:
    return sum(tensor.bytes for tensor in workload.dag.inputs if tensor.constant)


def capacity(target: Target, kind: PoolKind) -> float:
    """Infinite if one of the pools has no limit."""
    pools = (pool for pool in target.complete_pools if pool.kind == kind and pool.access_by(target.names))
    return sum(math.inf if pool.limit is None else pool.limit for pool in pools)


def has_limit(target: Target, kind: PoolKind) -> bool:
    return any(pool.kind == kind and pool.limit is not None for pool in target.pools)


def with_fewer_pools(target: Target, kinds: Collection[PoolKind], kept: Collection[str]) -> Iterator[Target]:
    """The target as it would be without some pools of these kinds. Those that `kept` names stay."""
    pools = target.complete_pools
    groups = [[pool for pool in pools if pool.kind == kind and pool.access_by(target.names)] for kind in kinds]
    for chosen in itertools.product(*(selections(len(group)) for group in groups)):
        gone = {x.name for group, own in zip(groups, chosen, strict=True) for n, x in enumerate(group) if n not in own}
        if gone and gone.isdisjoint(kept):
            yield replace(target, pools=tuple(pool for pool in pools if pool.name not in gone))


def _free_bytes(plan: MemoryPlan, target: Target) -> list[int]:
    """At each step: what the emptiest pool has left, as scratch lies in one piece, less what the others lack."""
    pools = [u.pool for u in plan.pools if u.pool.kind == "workspace" and u.pool.access_by(target.names)]
    free = {pool.name: [pool.limit or 0] * max(1, len(plan.steps)) for pool in pools}
    for buffer in plan.buffers:
        for step in range(buffer.lower, buffer.upper) if buffer.pool in free else ():
            free[buffer.pool][step] -= buffer.bytes
    return [max(0, *left) + sum(min(0, bytes_) for bytes_ in left) for left in zip(*free.values(), strict=True)]


def _shared(function: Function, room: Room, threads: int) -> int:
    shares = (min(shared_bytes(function, read, write, threads) for read in reads) for write, reads in room.handovers)
    return max(shares, default=0)
