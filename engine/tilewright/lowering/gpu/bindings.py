"""What one launch's bindings mean: its grid, which buffers its threads share, and which bindings cannot work.

Every thread runs the whole launch. A stage that is not shared is computed by each thread for itself.
"""

import math
from collections.abc import Set
from dataclasses import dataclass
from functools import cached_property

from tilewright.errors import IllegalStep
from tilewright.lowering import ir
from tilewright.schedule import Affine, Annotation, LoopKind, Nest, NestLoop, Nests, Scope, parameters_in
from tilewright.targets import WARP, Gpu
from tilewright.tensor import Axis, Scan

BLOCKS = (Annotation.BLOCK_X, Annotation.BLOCK_Y, Annotation.BLOCK_Z)
THREADS = (Annotation.THREAD_X, Annotation.THREAD_Y, Annotation.THREAD_Z)
_MOST_BLOCKS = ((1 << 31) - 1, 65535, 65535)
_DEEPEST_BLOCK = 64
SPARE_REGISTERS = 24
"""What a thread needs besides its arrays, for addresses and operands."""


def thread_loops(nest: Nest, kind: LoopKind) -> list[NestLoop]:
    return [loop for loop in nest.loops if loop.annotation in THREADS and loop.kind is kind]


def is_shared(nest: Nest) -> bool:
    """Whether one copy of an attached stage serves the block. So it must if threads each compute a part."""
    parted = bool(thread_loops(nest, LoopKind.SPATIAL)) or nest.stage.intrinsic is not None
    return nest.stage.site is not None and (nest.stage.scope is Scope.SHARED or parted)


def grid_of(nests: list[Nest]) -> dict[Annotation, int]:
    """The size of each dimension that these stages bind. A tensor-core instruction takes a warp along thread.x."""
    sizes = dict.fromkeys((*BLOCKS, *THREADS), 1)
    for nest in nests:
        bound = [(loop.annotation, loop.extent) for loop in nest.loops if loop.annotation in sizes]
        for dimension, extent in bound + [(Annotation.THREAD_X, WARP)] * (nest.stage.intrinsic is not None):
            sizes[dimension] = max(sizes[dimension], extent)
    return sizes


@dataclass(frozen=True, eq=False)
class Bindings:
    bound: Nests
    statement: ir.Statement
    """All that the launch does."""
    owners: dict[ir.Buffer, Nest]
    """The stage of each output and intermediate buffer."""
    gpu: Gpu

    @cached_property
    def axes(self) -> dict[Annotation, Axis]:
        """The index of a thread's block, and of the thread in it, along each dimension."""
        loops = {loop.var: loop.stage for loop in ir.every(ir.For, (self.statement,))}
        nests = [self.bound.stages[name] for name in set(loops.values())]
        sizes = grid_of([nest for nest in nests if any(loop.var in loops for loop in nest.loops)])
        return {dimension: Axis(dimension.value, size) for dimension, size in sizes.items()}

    @cached_property
    def varying(self) -> frozenset[Axis]:
        """The indices that differ between the threads of a block, real or virtual."""
        bound = (x.var for x in ir.every(ir.For, (self.statement,)) if x.annotation in (*THREADS, Annotation.VTHREAD))
        return frozenset((*bound, *(self.axes[dimension] for dimension in THREADS)))

    @cached_property
    def steps(self) -> frozenset[Axis]:
        """The indices of scans."""
        loops = (loop for nest in self.bound.stages.values() for loop in nest.loops)
        return frozenset(loop.var for loop in loops if loop.kind is LoopKind.SPECIAL)

    def ends_scan(self, condition: Affine) -> bool:
        """Whether it is the guard of a scan whose number of steps varies."""
        indices = condition.axes - parameters_in(condition.axes)
        return bool(indices) and indices < condition.axes and indices <= self.steps

    def is_common(self, buffer: ir.Buffer) -> bool:
        """Whether all of a block's threads see the same buffer."""
        nest = self.owners.get(buffer)
        return buffer.scope is Scope.SHARED if nest is None else nest.stage.site is None or is_shared(nest)

    def meets(self, statement: ir.Statement) -> bool:
        """Whether threads work together somewhere in the statement, so that none may skip it."""
        shares = (any(map(self.is_common, x.buffers)) or self.crossing(x) for x in ir.every(ir.Allocate, (statement,)))
        return any(x.annotation is Annotation.TENSORIZED for x in ir.every(ir.For, (statement,))) or any(shares)

    def crossing(self, allocation: ir.Allocate) -> list[NestLoop]:
        """If these are a stage's accumulators, its reducing loops that are bound to threads."""
        if allocation.buffers[0].role != "accumulator":
            return []
        name = allocation.buffers[0].name
        nest = next(nest for buffer, nest in self.owners.items() if name == f"{buffer.name}.acc")
        return thread_loops(nest, LoopKind.REDUCE)


def check_bindings(nest: Nest) -> None:
    name, own = nest.stage.name, [loop for loop in nest.loops if loop.annotation in (*BLOCKS, *THREADS)]
    around = [loop for loop in nest.outer if loop.annotation in THREADS]
    for loop in own:
        if any(other.kind is LoopKind.MIXED for other in nest.loops):
            raise IllegalStep(f"{name} fuses a reducing loop with a spatial one, so its loops cannot be bound")
        if loop.annotation in BLOCKS and nest.stage.site is not None:
            raise IllegalStep(f"{name} is computed inside one block, so {loop.name} cannot be bound to blocks")
        if loop.annotation in BLOCKS and isinstance(nest.stage.tensor.body, Scan):
            raise IllegalStep(f"blocks cannot wait for each other between the steps of {name}; bind only threads")
    if nest.stage.scope is Scope.SHARED:
        return
    for loop in around:
        if is_shared(nest) or any(other.annotation is loop.annotation for other in own):
            raise IllegalStep(
                f"each iteration of {loop.name} is a thread with its own {name}, so threads cannot share its work; "
                f"compute it outside that loop, or in a shared cache"
            )


def registers(launch: ir.Launch) -> int:
    """An estimate for one thread. The driver's compiler has the last word."""
    return SPARE_REGISTERS + _private_bytes(launch.body, {*launch.shared, *launch.placed}) // 4


def check_launch(launch: ir.Launch, gpu: Gpu, varying: Set[Axis]) -> None:
    """Refuses a launch that the device could not start, or in which threads would wait for ever."""
    name, threads = launch.stage, math.prod(launch.threads)
    if threads > gpu.max_threads or launch.threads[2] > _DEEPEST_BLOCK:
        raise IllegalStep(
            f"a block of {name} has {' × '.join(map(str, launch.threads))} threads, and the device "
            f"allows {gpu.max_threads}, at most {_DEEPEST_BLOCK} of them along z; split the bound loops further"
        )
    for axis, most in zip(launch.axes.values(), _MOST_BLOCKS, strict=False):
        if axis.extent > most:
            raise IllegalStep(f"{name} has {axis.extent} blocks along {axis.name}, beyond {most}; bind it to block.x")
    if launch.shared_bytes > gpu.shared_bytes:
        largest = max(launch.shared, key=lambda buffer: buffer.bytes)
        raise IllegalStep(
            f"a block of {name} needs {launch.shared_bytes} bytes of shared memory, and the device allows "
            f"{gpu.shared_bytes}; compute {largest.name} at an inner loop, or tile less"
        )
    if registers(launch) > gpu.registers_for(threads):
        raise IllegalStep(
            f"a thread of {name} needs about {registers(launch)} registers, and in a block of {threads} it can have "
            f"{gpu.registers_for(threads)}; use smaller tiles, a shared cache, or compute stages at the root"
        )
    for branch in ir.every(ir.If, launch.body):
        if not branch.condition.axes.isdisjoint(varying) and any(map(_is_meeting, ir.statements(branch.then))):
            raise IllegalStep(
                f"only threads with {branch.condition} >= 0 would reach a barrier; give all loops that are "
                f"bound to one dimension the same extent, or compute the shared stage outside them"
            )


def _is_meeting(x: ir.Statement) -> bool:
    return isinstance(x, ir.Barrier) or (isinstance(x, ir.Store) and isinstance(x.values[0], ir.Collective))


def _private_bytes(block: ir.Block, others: Set[object]) -> int:
    """The most that are in use at once. Accumulators lie idle while a partial sum stands in for them."""
    most = 0
    for statement in block:
        buffers = statement.buffers if isinstance(statement, ir.Allocate) else ()
        own = sum(buffer.bytes for buffer in buffers if buffer not in others and buffer.role != "partial")
        most = max(most, own + _private_bytes(ir.inside(statement), others))
    return most
