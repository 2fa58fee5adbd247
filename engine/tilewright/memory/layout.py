"""The address of every datum of a library's programs: what export writes down and the checker proves."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tilewright.memory.plan import MemoryPlan
from tilewright.memory.program import Datum, Nesting, Program
from tilewright.targets.pools import Pool


@dataclass(frozen=True, eq=False)
class MemoryLayout:
    plan: MemoryPlan
    programs: Sequence[Program]
    threads: int
    nesting: Nesting
    places: Mapping[Datum, tuple[Pool, int]]
    """For each outermost datum, but for empty ones and the caller's."""

    def address(self, datum: Datum) -> tuple[Pool | Datum, int]:
        """A pool or one of the caller's tensors, and the offset in it. The datum must not be empty."""
        root, offset = self.nesting.locate(datum)
        if root.kind in ("input", "output"):
            return root, offset
        pool, start = self.places[root]
        return pool, start + offset
