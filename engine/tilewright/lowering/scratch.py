"""Placing intermediate buffers: small ones on the stack, the rest in scratch memory that is reused when they die."""

import itertools
from dataclasses import dataclass, replace

from tilewright.lowering.ir import SUMS, Allocate, Block, Buffer, For, Function, Place, Read, Statement, Store, inside
from tilewright.schedule import Annotation
from tilewright.targets import Target, rounded_up


@dataclass(frozen=True)
class _Life:
    buffer: Buffer
    per_thread: bool
    first: int
    last: int


def place_buffers(function: Function, target: Target) -> Function:
    on_stack = target.backend.stack_bytes
    places: dict[Buffer, Place] = {}
    ends = {False: 0, True: 0}
    placed: list[_Life] = []
    for life in sorted(_lives(function.body), key=lambda life: -life.buffer.bytes):
        if life.buffer.role in SUMS or life.buffer.bytes <= on_stack:
            continue
        alive = (x for x in placed if x.first <= life.last and life.first <= x.last)
        beside = [x for x in alive if x.per_thread == life.per_thread]
        offset = 0
        for start, size in sorted((places[x.buffer].offset, x.buffer.bytes) for x in beside):
            if offset + life.buffer.bytes > start:
                offset = max(offset, rounded_up(start + size, target.alignment))
        places[life.buffer] = Place(life.per_thread, offset)
        ends[life.per_thread] = max(ends[life.per_thread], rounded_up(offset + life.buffer.bytes, target.alignment))
        placed.append(life)
    return replace(function, places=places, scratch_bytes=ends[False], thread_scratch_bytes=ends[True])


def _lives(body: Block) -> list[_Life]:
    """A buffer lives through every statement of its block from the first that uses it to the last."""
    clock, lives = itertools.count(), []

    def visit(statement: Statement, threaded: bool) -> tuple[int, int, set[Buffer]]:
        """When it starts and ends, and the buffers that it uses."""
        start = next(clock)
        if isinstance(statement, Store):
            return start, start, {node.buffer for node in statement.nodes if isinstance(node, Read)}
        threaded |= isinstance(statement, For) and statement.annotation is Annotation.PARALLEL
        spans = [visit(inner, threaded) for inner in inside(statement)]
        for buffer in statement.buffers if isinstance(statement, Allocate) else ():
            if times := [time for first, last, used in spans if buffer in used for time in (first, last)]:
                lives.append(_Life(buffer, threaded, times[0], times[-1]))
        return start, next(clock), set().union(*(used for _, _, used in spans))

    visit(Allocate((), body), False)
    return lives
