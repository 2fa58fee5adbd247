"""Proof that a layout is safe, by playing its programs through on symbolic bytes.

It takes nothing from the planner but addresses: no lifetimes, and no decision to reuse a buffer. Every byte is marked
with what was last written to it, and every read must find the marks that it expects.
"""

import bisect
import itertools
from collections import defaultdict

from tilewright.memory import accesses
from tilewright.memory.layout import MemoryLayout
from tilewright.memory.program import Datum, Program, Step, in_all_versions
from tilewright.targets import Pool

Mark = tuple[Datum, int]
"""The value that a byte belongs to, and the address of that value's first byte."""


class UnsafePlan(Exception):
    """The planner has made a mistake. This is a bug in Tilewright."""


def check_layout(layout: MemoryLayout) -> None:
    sizes = {usage.pool: usage.bytes for usage in layout.plan.pools}
    for datum, (pool, offset) in layout.places.items():
        if offset < 0 or offset + datum.bytes > sizes[pool] or offset % (pool.alignment or 1):
            raise UnsafePlan(f"'{datum.name}' at {offset} is misaligned or outside pool '{pool.name}'")
    for each in layout.preparations:
        if any(layout.places[source][0].kind != "constant" for source in each.sources):
            raise UnsafePlan(f"'{each.result.name}' is made from a constant that is not stored")
    for program in in_all_versions(layout.programs):
        _Replay(layout, program).run()


class _Memory:
    """Runs of bytes: `marks[n]` holds from `starts[n]` to the next start."""

    def __init__(self) -> None:
        self.starts: list[int] = [0]
        self.marks: list[Mark | None] = [None]

    def write(self, begin: int, end: int, mark: Mark) -> None:
        first, last = bisect.bisect_left(self.starts, begin), bisect.bisect_right(self.starts, end)
        self.starts[first:last], self.marks[first:last] = [begin, end], [mark, self.marks[last - 1]]

    def read(self, begin: int, end: int) -> list[Mark | None]:
        return self.marks[bisect.bisect_right(self.starts, begin) - 1 : bisect.bisect_left(self.starts, end)]


class _Replay:
    def __init__(self, layout: MemoryLayout, program: Program) -> None:
        self.layout, self.program = layout, program
        self.memories: defaultdict[Pool | Datum, _Memory] = defaultdict(_Memory)

    def run(self) -> None:
        program = self.program
        used = {program.views.root(datum) for step in (*program.steps, *program.reset) for datum in step.touched}
        used.update(datum for each in self.layout.preparations for datum in (each.result, *each.sources))
        lasting = [datum for datum in used if datum.kind in ("constant", "state", "input")]
        for datum in (*lasting, *(datum for given, datum in program.pooled.items() if given.kind == "input")):
            self._write(datum)
        for datum in lasting:
            self._read(datum, "the start")
        for step in program.steps:
            self._take(step)
        pooled = [datum for wanted, datum in program.pooled.items() if wanted.kind == "output"]
        for datum in (*program.outputs, *pooled, *lasting):
            self._read(datum, "the end")

    def _take(self, step: Step) -> None:
        for datum in (*step.reads, *([step.guard] if step.guard else [])):
            self._read(datum, f"'{step.name}'")
        written = step.arguments[len(step.reads) :]
        for a, b in itertools.combinations(written, 2):
            if self._distance(a, b) is not None:
                raise UnsafePlan(f"'{step.name}' writes '{a.name}' and '{b.name}' to the same bytes")
        for (write, result), (read, argument) in itertools.product(enumerate(written), enumerate(step.reads)):
            distance = self._distance(result, argument)
            if distance is not None and not self._may_overlap(step, read, write, distance):
                raise UnsafePlan(f"'{step.name}' may write '{result.name}' over '{argument.name}' before reading it")
        for datum in written:
            self._write(datum)

    def _may_overlap(self, step: Step, read: int, write: int, distance: int) -> bool:
        if write == len(step.writes):
            return False
        if distance == 0 and accesses.in_place(step, read, write, self.layout.threads):
            return True
        return distance >= accesses.lead(step, read, write, self.layout.threads)

    def _distance(self, first: Datum, second: Datum) -> int | None:
        """How far `second` starts after `first`, if they have bytes in common."""
        if not first.bytes or not second.bytes:
            return None
        (space, start), (other_space, other_start) = self.layout.address(first), self.layout.address(second)
        distance = other_start - start
        return distance if space == other_space and -second.bytes < distance < first.bytes else None

    def _extent(self, datum: Datum) -> tuple[_Memory, int, int, Mark]:
        space, start = self.layout.address(datum)
        value, offset = self.program.views.locate(datum)
        return self.memories[space], start, start + datum.bytes, (value, start - offset)

    def _write(self, datum: Datum) -> None:
        if datum.bytes:
            memory, begin, end, mark = self._extent(datum)
            memory.write(begin, end, mark)

    def _read(self, datum: Datum, when: str) -> None:
        if not datum.bytes:
            return
        memory, begin, end, mark = self._extent(datum)
        for found in memory.read(begin, end):
            if found != mark:
                what = f"bytes of '{found[0].name}'" if found else "bytes that nothing has written"
                raise UnsafePlan(f"at {when}, the place of '{datum.name}' holds {what}")
