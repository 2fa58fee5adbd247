"""What a kernel's loop IR says of its arguments: how many bytes it moves, and where a result may overlap one.

An overlap is proved by giving every load and store its time, and finding each element's last read and first write.
The order of vector lanes and of parallel iterations is open, so both extremes of each must be safe.
"""

import functools
import math
from collections import Counter
from collections.abc import Iterator

import numpy as np

from tilewright.lowering.accesses import NEVER, Access, accesses_in, values_of
from tilewright.lowering.ir import Buffer, Function
from tilewright.memory.program import Step
from tilewright.tensor import Array

_MOST_POINTS = 2_000_000


def traffic(step: Step) -> list[tuple[int, int]]:
    """The bytes read and written through each argument. Without loop IR, each is taken to be touched once."""
    if step.built:
        return _traffic(step.built.function)
    return [(d.bytes, 0) for d in step.reads] + [(0, d.bytes) for d in step.arguments[len(step.reads) :]]


def in_place(step: Step, read: int, write: int, threads: int) -> bool:
    """Whether a result may start at the same address as an argument."""
    return step.built is not None and _in_place(step.built.function, read, len(step.reads) + write, threads > 1)


def lead(step: Step, read: int, write: int, threads: int) -> int:
    """A result may start this many bytes before an argument, or more. Its own size means that no overlap is safe."""
    if step.built is None:
        return step.writes[write].bytes
    return _lead(step.built.function, read, len(step.reads) + write, threads > 1)


def shared_bytes(function: Function, read: int, write: int, threads: int) -> int:
    """The most bytes that result number `write` can have in common with an argument that it is the last to read."""
    place = [n for n, buffer in enumerate(function.parameters) if buffer.role == "output"][write]
    source, result = function.parameters[read], function.parameters[place]
    if source.bytes == result.bytes and _in_place(function, read, place, threads > 1):
        return result.bytes
    return max(0, min(result.bytes - max(_lead(function, read, place, threads > 1), 0), source.bytes))


@functools.lru_cache(maxsize=1024)
def _traffic(function: Function) -> list[tuple[int, int]]:
    moved: Counter[tuple[Buffer, bool]] = Counter()
    for access in accesses_in(function.body):
        place = access.place
        # Inside an unrolled or vector loop, a value that does not change stays in a register.
        repeats = (
            x
            for x, _ in access.loops
            if not x.annotation.is_static or x.var in place.offset.axes or place.dynamic is not None
        )
        moved[place.buffer, access.writes] += math.prod(x.trips for x in repeats) * place.dtype.bytes
    scratch = (sum(moved[b, False] for b in function.places), sum(moved[b, True] for b in function.places))
    return [*((moved[buffer, False], moved[buffer, True]) for buffer in function.parameters), scratch]


@functools.lru_cache(maxsize=1024)
def _in_place(function: Function, read: int, write: int, threaded: bool) -> bool:
    source, result = function.parameters[read], function.parameters[write]
    if source.dtype.bytes != result.dtype.bytes:
        return _lead(function, read, write, threaded) <= 0
    shared, orders = min(source.size, result.size), _orders(function, read, write, threaded)
    return all(times and np.all(times[0][:shared] < times[1][:shared]) for times in orders)


@functools.lru_cache(maxsize=1024)
def _lead(function: Function, read: int, write: int, threaded: bool) -> int:
    source, result = function.parameters[read], function.parameters[write]
    least = -source.bytes
    for times in _orders(function, read, write, threaded):
        if times is None:
            return result.bytes
        last_read, first_write = times
        # The earliest write at or after each element never falls with its position, so it can be searched.
        furthest = np.searchsorted(np.minimum.accumulate(first_write[::-1])[::-1], last_read)
        needs = furthest * result.dtype.bytes - np.arange(source.size) * source.dtype.bytes
        least = max(least, int(needs.max(initial=least, where=furthest > 0)))
    return least


def _orders(function: Function, read: int, write: int, threaded: bool) -> Iterator[tuple[Array, Array] | None]:
    """For each way in which it may run, each element's last read and first write. None if that is not known."""
    source, result = function.parameters[read], function.parameters[write]
    accesses = list(accesses_in(function.body))
    reads = [access for access in accesses if access.place.buffer is source]
    writes = [access for access in accesses if access.place.buffer is result and access.writes]
    is_too_large = max(source.size, result.size, sum(access.points for access in (*reads, *writes))) > _MOST_POINTS
    # A GPU's threads keep no order, and where sizes vary, so do the places at which two tensors meet.
    if function.launches or function.sizes or is_too_large:
        yield None
        return
    for extreme in (False, True):
        last_read = _latest(reads, source, 1, extreme=extreme, threaded=threaded)
        yield last_read, -_latest(writes, result, -1, extreme=extreme, threaded=threaded)
    # A detour's guard has finished before anything is written.
    if function.detour and read in (direct := function.detour.direct).arguments:
        yield from _orders(direct.function, direct.arguments.index(read), direct.arguments.index(write), threaded)


def _latest(accesses: list[Access], buffer: Buffer, sign: int, *, extreme: bool, threaded: bool) -> Array:
    """For each element, the greatest of `sign * time` over its accesses."""
    latest = np.full(buffer.size, -NEVER, np.int64)
    for access in accesses:
        values, time = access.moments(access.axes, sign, extreme=extreme, threaded=threaded)
        if access.place.dynamic is not None:
            np.maximum(latest, time.max(initial=-NEVER), out=latest)
            continue
        offset = np.broadcast_to(values_of(access.place.offset, values), time.shape)
        # A load outside the buffer is one that a select skips.
        made = (offset >= 0) & (offset < buffer.size)
        for condition in access.conditions:
            made = made & (values_of(condition, values) >= 0)
        np.maximum.at(latest, offset[made], time[made])
    return latest
