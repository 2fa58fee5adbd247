"""Hints that fetch the next block of a kernel's input or output, while its busiest stage works on this one.

for i.0:                                  for i.0:
  for ...: pad[...] = x[i.0 * 4 + ...]      for ...: pad[...] = x[i.0 * 4 + ...]
  for j, r: sum[...] += ...           ->    for j, r: prefetch a little more of x[i.0 * 4 + 4 ...]; sum[...] += ...

Tiles visit memory in an order that no core's own prefetcher follows, and a stage that only reads leaves the
arithmetic idle while it waits.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import product

from tilewright.lowering.flatten import Flattening
from tilewright.lowering.ir import Block, Prefetch, Read
from tilewright.schedule import Affine, Nest, NestLoop, atom_bounds, joined, parameters_in
from tilewright.tensor import points

_LEAST_BLOCK_BYTES, _MOST_BLOCK_BYTES = 512, 256 << 10
_MOST_HINTS = 16
_LEAST_SHARE_OF_LINE = 1 / 4
"""Of a cache line, for each trip. Hints in a loop further inside would only repeat one another."""


def running_loops(loops: Sequence[NestLoop]) -> list[NestLoop]:
    return [loop for loop in loops if not loop.annotation.is_static and loop.extent > 1]


def block_hints(flat: Flattening, line_bytes: int) -> dict[NestLoop, Block]:
    """For each trip of the loops that take any."""
    hints: dict[NestLoop, Block] = {}
    slides = {x.slide.place: x.slide for x in flat.bound.stages.values() if x.slide}

    def trips(loop: NestLoop) -> tuple[Affine, int]:
        """The number of a trip among those that have work, and how many do."""
        slide = slides.get(trip := Affine.of(loop.var))
        return (trip - slide.kept, slide.step) if slide else (trip, loop.extent)

    for nest, read in _fetched(flat):
        if not (walking := _walking(nest, read)):
            continue
        inside = (
            x for x in flat.bound.stages.values() if walking[0] in (*x.outer, *x.loops) and running_loops(x.loops)
        )
        host = max(inside, key=lambda x: points(x.stage.tensor), default=nest)
        loops = running_loops((*host.outer, *host.loops))
        shared = [loop for loop in walking if loop in loops]
        inner, block = [x for x in loops if x not in shared], read.offset.terms[shared[-1].var] * read.dtype.bytes
        while inner and block < math.prod(trips(loop)[1] for loop in inner) * line_bytes * _LEAST_SHARE_OF_LINE:
            inner.pop()
        loop = (*shared, *inner)[-1]
        hints[loop] = (*hints.get(loop, ()), *_hints(read, shared, [*map(trips, inner)], line_bytes))
    return hints


def _fetched(flat: Flattening) -> Iterator[tuple[Nest, Read]]:
    """The first access of each tensor that asks for hints."""
    bound = flat.bound
    for stage in (x for x in bound.state.stages if x.prefetched and not x.tensor.constant and x.tensor.size):
        reads = [(nest, x.indices) for nest in bound.stages.values() for x in nest.accesses if x.tensor == stage.name]
        for nest, indices in [(own, own.index)] if (own := bound.stages.get(stage.name)) else reads[:1]:
            offset = bound.storage[stage.name].offset(indices)
            if None not in indices and not parameters_in(offset.axes):
                yield nest, Read.at(flat.buffers[stage.name][0], offset)


def _walking(nest: Nest, read: Read) -> list[NestLoop]:
    """The outer loops that go through the buffer in order, a block at a time."""
    loops, found = running_loops((*nest.outer, *nest.loops)), list[NestLoop]()
    steps = [read.offset.terms.get(loop.var, 0) * read.dtype.bytes for loop in loops]
    for place, loop in enumerate(loops):
        later = (step for step in steps[place + 1 :] if step < steps[0] * (loops[0].extent - 1))
        if steps[place] < max([_LEAST_BLOCK_BYTES, *later]):
            break
        found.append(loop)
    return found


def _hints(read: Read, walking: Sequence[NestLoop], inner: Sequence[tuple[Affine, int]], line_bytes: int) -> Block:
    """Channels that lie in blocks, or in planes of their own, make several streams."""
    byte, walked = read.offset * read.dtype.bytes, [loop.var for loop in walking]
    block, whole = byte.terms[walked[-1]], byte.terms[walked[0]] * (walking[0].extent - 1)
    planes = {atom: step for atom, step in byte.terms.items() if atom not in walked and step > whole}
    start = Affine({var: byte.terms[var] for var in walked})
    reach = (byte - start - Affine(planes)).bounds[1]
    extents = [count for _, count in inner]
    step = -(-block // math.prod(extents))
    places = [
        range(low * n, high * n + 1, n)
        for (low, high), n in zip(map(atom_bounds, planes), planes.values(), strict=True)
    ]
    places.append(range(0, step, line_bytes))
    if block > _MOST_BLOCK_BYTES or math.prod(map(len, places)) > _MOST_HINTS:
        return ()
    ahead = start + reach + joined([trip for trip, _ in inner], extents) * step
    return tuple(Prefetch(read.buffer, ahead + sum(place)) for place in product(*places))
