"""What CPUs and small cores share: a stage costs the slower of its instructions and its traffic through the caches."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from tilewright.cost.work import Price, Stream, Work
from tilewright.schedule import Annotation, NestLoop, Remainder, atom_axes, atom_bounds
from tilewright.targets import Target
from tilewright.tensor import Axis, depth_of

_CALL_CYCLES, _FORK_CYCLES = 20, 3000
_OWN_SHARE = 1 / 8
"""An intermediate that takes more than this of the last cache goes to memory and comes back."""


class Trip(NamedTuple):
    """One trip of a stage's innermost running loop."""

    cycles: float
    copies: Mapping[Axis, int]
    loads: float


Core = Callable[[Work, Target], Trip]


def on_cores(core: Core, works: Mapping[str, Work], target: Target, threads: int) -> Price:
    costs = {work.nest.stage.tensor: _stage(core, work, target, threads) for work in works.values()}
    total = sum(cycles for cycles, _ in costs.values()) + _CALL_CYCLES
    largest = sorted(costs, key=lambda tensor: -tensor.size * depth_of(tensor))
    return Price(total, [(cycles / total, *features) for cycles, features in map(costs.__getitem__, largest)])


def with_remainders(cost: Callable[[int, int], float], shape: tuple[int, int], tile: tuple[int, int]) -> float:
    """The cost of covering a shape with tiles, given that of a tile of any height and width."""
    heights, widths = (((whole // side, side), (1, whole % side)) for whole, side in zip(shape, tile, strict=True))
    return sum(a * b * cost(height, width) for a, height in heights for b, width in widths if height and width)


@lru_cache(maxsize=1024)
def _stage(core: Core, work: Work, target: Target, threads: int) -> tuple[float, Sequence[float]]:
    """The stage's cycles, and its features."""
    trip = core(work, target)
    computing = math.prod(x.extent for x in work.running) * (0.8 * work.useful + 0.2) * work.fresh * trip.cycles
    traffic = work.traffic([cache.bytes for cache in target.caches[:2]])
    speeds = [*(cache.bytes_per_cycle for cache in target.caches[1:]), target.memory_bytes_per_cycle]
    waits = [moved / speed for moved, speed in zip(traffic, speeds, strict=False)]
    moving = max(waits, default=0.0)
    tasks = next((x.extent for x in work.loops if x.annotation is Annotation.PARALLEL), 1)
    workers = tasks / -(-tasks // threads)
    # The last cache is shared with other programs, and too far away for the core to hide much of the wait.
    own = {x.buffer.resident for x in work.streams}
    spilt = sum(size for size in own if target.caches and size > _OWN_SHARE * target.caches[-1].bytes)
    far = sum(waits[1:]) + 2 * spilt / target.memory_bytes_per_cycle
    cycles = (max(computing, moving) + 0.25 * min(computing, moving) + 0.6 * far) / workers
    everything = {loop.var for loop in work.loops}
    cold = [(x, x.footprint(everything) / target.memory_bytes_per_cycle) for x in work.loads if x.buffer.constant]
    fetching = sum(time for _, time in cold) if target.caches else 0.0
    if fetching:
        # Constants come from memory during the first pass over them, and every thread that makes a pass waits.
        passes, split = _passes(max(cold, key=lambda pair: pair[1])[0], work.running)
        first, wait = cycles / max(passes / (1 if split else workers), 1), fetching / (workers if split else 1)
        cycles += max(wait - 0.7 * first, 0) + min(sum(time * _exposed(x) for x, time in cold) / workers, wait, first)
    if threads > 1 and work.loop_marked(Annotation.PARALLEL):
        cycles += _FORK_CYCLES * work.nest.runs
    amounts = (computing, moving, fetching, work.held, tasks, *[*traffic, 0, 0][:2])
    return cycles, [*map(math.log1p, amounts), *_shape(work, trip)]


def _exposed(constant: Stream) -> float:
    """The part of the time to fetch it from memory that nothing hides."""
    return 0.1 if constant.buffer.prefetched else 0.6


def _passes(stream: Stream, running: Sequence[NestLoop]) -> tuple[float, bool]:
    """How often the outermost loops repeat the whole stream, and whether threads read different parts of it."""
    passes = 1.0
    for loop in running:
        if loop.var in stream.offset.axes:
            parts = [x for x in stream.offset.terms if loop.var in atom_axes(x)]
            repeats = loop.extent / (atom_bounds(parts[0])[1] + 1) if [*map(type, parts)] == [Remainder] else 1
            return passes * max(repeats, 1), loop.annotation is Annotation.PARALLEL
        passes *= loop.extent
    return passes, False


def _shape(work: Work, trip: Trip) -> list[float]:
    """The features that tell of the tile, of wasted work, and of which streams the innermost loops move."""
    tensor, vector = work.nest.stage.tensor, work.loop_marked(Annotation.VECTORIZE, Annotation.TENSORIZED)
    count, results = math.prod(trip.copies.values()), work.results(trip.copies)
    redone = math.prod(x.extent for x in work.loops) * work.useful * work.fresh / max(tensor.size * depth_of(tensor), 1)
    inner = [x.var for x in work.running if x.var not in work.reducing][-2:]
    return [
        *(results, trip.copies[vector.var] if vector else 0, count / results, trip.loads / count, work.useful, redone),
        math.log1p(work.store.buffer.resident),
        sum(_exposed(x) for x in work.loads if x.buffer.constant),
        sum(n << k for n, var in enumerate(inner, 1) for k, x in enumerate(work.streams[:2]) if var in x.offset.axes),
    ]
