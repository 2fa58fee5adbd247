"""What a loop touches: the part of each tensor, the bytes in all, and the cache that holds them."""

import math
from collections.abc import Iterator, Set
from dataclasses import dataclass

from tilewright.schedule.nests import Nest, Nests
from tilewright.schedule.regions import Indices
from tilewright.schedule.stage import Site
from tilewright.targets.target import Target
from tilewright.tensor.dtype import Shape
from tilewright.tensor.expr import Axis


@dataclass(frozen=True)
class Footprint:
    tensor: str
    shape: Shape
    box: Shape
    """The extent, in each dimension, of the box round the elements that are touched."""
    bytes: int
    written: bool


def footprints(bound: Nests, site: Site, *, one_iteration: bool = False) -> list[Footprint]:
    """What the whole of a loop touches, or one iteration of it, while the loops around it stand still."""
    host = bound.stages[site.stage]
    place = host.stage.position(site.loop)
    fixed = {loop.var for loop in (*host.outer, *host.loops[: place + one_iteration])}
    inside = [nest for nest in bound.stages.values() if host.loops[place] in (*nest.outer, *nest.loops)]
    found: dict[str, Footprint] = {}
    for nest in inside:
        for name, indices in _touches(nest):
            new = _footprint(bound, name, indices, fixed, written=name == nest.stage.name)
            old = found.get(name, new)
            box = tuple(map(max, old.box, new.box))
            found[name] = Footprint(name, new.shape, box, max(old.bytes, new.bytes), old.written or new.written)
    return list(found.values())


def working_set(bound: Nests, site: Site) -> int:
    return sum(footprint.bytes for footprint in footprints(bound, site))


def holder(size: int, target: Target, *, static: bool) -> str:
    """The nearest memory that is large enough. Only a `static` loop, whose indices are constants, can use registers."""
    rooms = {"shared": target.gpu.shared_bytes} if target.gpu else {}  # it takes the place of the first cache
    rooms |= {f"L{level}": cache.bytes for level, cache in enumerate(target.caches, 1 + len(rooms))}
    levels = (name for name, room in rooms.items() if size <= room)
    in_registers = static and size <= target.vector_registers * target.vector_bits // 8
    return "registers" if in_registers else next(levels, "memory")


def _touches(nest: Nest) -> Iterator[tuple[str, Indices]]:
    yield from ((access.tensor, access.indices) for access in nest.accesses)
    yield nest.stage.name, nest.index


def _footprint(bound: Nests, name: str, indices: Indices, fixed: Set[Axis], *, written: bool) -> Footprint:
    tensor = bound.state[name].tensor
    box = tuple(
        size if index is None else min(size, index.relaxed(fixed)[1] + 1)
        for index, size in zip(indices, tensor.shape, strict=True)
    )
    count = min(math.prod(box), bound.storage[name].size)
    if None not in indices:
        # A strided or fused loop touches far less than the box round it.
        moving = frozenset[Axis]().union(*(index.axes for index in indices if index is not None)) - fixed
        count = min(count, math.prod(axis.extent for axis in moving))
    return Footprint(name, tensor.shape, box, count * sum(dtype.bytes for dtype in tensor.dtypes), written)
