"""A schedule as the views show it: its loops, the part of each tensor that each touches, and the cache for that."""

import math
from collections.abc import Mapping, Set
from dataclasses import dataclass

from tilewright.api.legend import Legend
from tilewright.graph import Graph, Kernel
from tilewright.schedule import Line, Schedule, Site, State, lines
from tilewright.schedule.affine import Parameter
from tilewright.schedule.nests import Nests, nests
from tilewright.schedule.regions import Indices
from tilewright.targets import Target
from tilewright.tensor import Axis, Shape, Workload, is_heavy, points


@dataclass(frozen=True)
class Footprint:
    tensor: str
    shape: Shape
    box: Shape
    """The extent, in each dimension, of the box round the elements that are touched."""
    bytes: int
    written: bool


@dataclass(frozen=True, eq=False)
class Inspection:
    schedule: Schedule
    nests: Nests
    lines: list[Line]
    working_sets: Mapping[Site, int]
    kernel: Kernel
    legend: Legend

    @property
    def workload(self) -> Workload:
        return self.kernel.workload

    @property
    def state(self) -> State:
        return self.nests.state

    @property
    def hottest(self) -> Site | None:
        """The loop round the tile that does most of the arithmetic."""
        nest = max(self.nests.stages.values(), key=lambda n: points(n.stage.tensor) * (1 + is_heavy(n.stage.tensor)))
        loops = [loop for loop in (*nest.outer, *nest.loops) if loop.extent > 1]
        real = [loop for loop in loops if not loop.annotation.is_static] or loops[:1]
        return Site(real[-1].stage, real[-1].name) if real else None

    def stage_of(self, node: str | None) -> str | None:
        """The stage that does most of a node's work."""
        stages = reversed(self.legend.stages_of(node or ""))
        return max(stages, key=lambda name: points(self.state[name].tensor), default=None)

    def host(self, stage: str) -> str:
        """The stage itself, or the first with loops that reads it, directly or through others."""
        while not self.state[stage].has_loops and (readers := [x for x in self.state.stages if stage in x.sources]):
            stage = readers[0].name
        return stage

    def heir(self, stage: str, loop: str) -> str | None:
        """The loop itself, or the first that an edit has made of it."""
        loops = self.state[stage].loops if self.state[stage].has_loops else ()
        return next((x.name for x in loops if loop in (x.name, *x.origins)), None)

    def tiles(self, site: Site) -> list[tuple[Footprint, Footprint]]:
        """For each tensor, what one iteration of the loop touches, and what all of them do."""
        return list(zip(_footprints(self.nests, site, one_iteration=True), _footprints(self.nests, site), strict=True))

    @staticmethod
    def of(graph: Graph, kernel: Kernel, schedule: Schedule) -> "Inspection":
        bound = nests(schedule.state(kernel.workload))
        text = lines(bound)
        sites = (Site(line.stage, line.loop) for line in text if line.loop)
        working_sets = {site: sum(x.bytes for x in _footprints(bound, site)) for site in sites}
        return Inspection(schedule, bound, text, working_sets, kernel, Legend.of(graph, kernel, schedule, bound.state))


def loop_lines(workload: Workload, schedule: Schedule) -> list[Line]:
    return lines(nests(schedule.state(workload)))


def _footprints(bound: Nests, site: Site, *, one_iteration: bool = False) -> list[Footprint]:
    """What the whole of a loop touches, or one iteration of it, while the loops around it stand still."""
    host = bound.stages[site.stage]
    place = host.stage.position(site.loop)
    fixed = {loop.var for loop in (*host.outer, *host.loops[: place + one_iteration])}
    inside = [nest for nest in bound.stages.values() if host.loops[place] in (*nest.outer, *nest.loops)]
    found: dict[str, Footprint] = {}
    for nest in inside:
        reads = [(access.tensor, access.indices) for access in nest.accesses]
        for name, indices in (*reads, (nest.stage.name, nest.index)):
            new = _footprint(bound, name, indices, fixed, written=name == nest.stage.name)
            old = found.get(name, new)
            box = tuple(map(max, old.box, new.box))
            found[name] = Footprint(name, new.shape, box, max(old.bytes, new.bytes), old.written or new.written)
    return list(found.values())


def holder(size: int, target: Target, *, static: bool) -> str:
    """The nearest memory that is large enough. Only a `static` loop, whose indices are constants, can use registers."""
    rooms = {"shared": target.gpu.shared_bytes} if target.gpu else {}  # it takes the place of the first cache
    rooms |= {f"L{level}": cache.bytes for level, cache in enumerate(target.caches, 1 + len(rooms))}
    levels = (name for name, room in rooms.items() if size <= room)
    in_registers = static and size <= target.vector_registers * target.vector_bits // 8
    return "registers" if in_registers else next(levels, "memory")


def _footprint(bound: Nests, name: str, indices: Indices, fixed: Set[Axis], *, written: bool) -> Footprint:
    tensor = bound.state[name].tensor
    box = tuple(
        size if index is None else min(size, index.relaxed(fixed)[1] + 1)
        for index, size in zip(indices, tensor.bounds, strict=True)
    )
    count = min(math.prod(box), bound.storage[name].size)
    if None not in indices:
        # A strided or fused loop touches far less than the box round it.
        moving = frozenset[Axis]().union(*(index.axes for index in indices if index is not None)) - fixed
        count = min(count, math.prod(axis.extent for axis in moving if not isinstance(axis, Parameter)))
    return Footprint(name, tensor.bounds, box, count * sum(dtype.bytes for dtype in tensor.dtypes), written)
