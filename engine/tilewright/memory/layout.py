"""The address of every datum of a library's programs: what export writes down and the checker proves."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tilewright.graph import CONTEXT_LENGTH, RANDOM_STATE
from tilewright.memory.plan import MemoryPlan, PoolUsage
from tilewright.memory.preparation import Preparation
from tilewright.memory.program import Datum, Nesting, Program, Step, in_all_versions
from tilewright.targets import Pool
from tilewright.tensor import Workload


@dataclass(frozen=True, eq=False)
class MemoryLayout:
    plan: MemoryPlan
    programs: Sequence[Program]
    threads: int
    nesting: Nesting
    places: Mapping[Datum, tuple[Pool, int]]
    """For each outermost datum, but for empty ones and the caller's."""
    preparations: Sequence[Preparation] = ()
    """What fills the pool of kind "prepared", before any program runs."""

    @property
    def owned_pools(self) -> list[PoolUsage]:
        """Those that are inside the library."""
        return [usage for usage in self.plan.pools if usage.pool.is_owned and usage.bytes]

    @property
    def supplied_pools(self) -> list[PoolUsage]:
        """Those that the caller gives to each call, in this order."""
        return [usage for usage in self.plan.pools if not usage.pool.is_owned]

    @property
    def constant_pools(self) -> dict[int, PoolUsage]:
        """By their positions among the owned ones."""
        return {number: usage for number, usage in enumerate(self.owned_pools) if usage.pool.kind == "constant"}

    @property
    def workloads(self) -> set[Workload]:
        """Those that some step calls. A kernel that has become a view is not among them."""
        return {step.kernel.workload for own in in_all_versions(self.programs) for step in own.steps if step.kernel}

    def called(self, name: str) -> "MemoryLayout":
        """That of one model, whose functions take this name."""
        (program,) = map(copy.copy, self.programs)
        program.model = replace(program.model, name=name)
        return replace(self, programs=[program])

    def address(self, datum: Datum) -> tuple[Pool | Datum, int]:
        """A pool or one of the caller's tensors, and the offset in it. The datum must not be empty."""
        root, offset = self.nesting.locate(datum)
        if root.kind in ("input", "output"):
            return root, offset
        pool, start = self.places[root]
        return pool, start + offset

    def seed_of(self, program: Program) -> tuple[Pool, int] | None:
        """Where a model that draws random numbers keeps their state."""
        return self._state_of(program, RANDOM_STATE)

    def length_of(self, program: Program) -> tuple[Pool, int] | None:
        """Where a decoder counts its filled positions."""
        return self._state_of(program, CONTEXT_LENGTH)

    def _state_of(self, program: Program, name: str) -> tuple[Pool, int] | None:
        for datum in (datum for datum in program.states if datum.name == name):
            pool, offset = self.address(datum)
            assert isinstance(pool, Pool)
            return pool, offset
        return None

    def needs(self, program: Program, steps: Sequence[Step]) -> dict[Pool | Datum, int]:
        """The caller's tensors and pools that the steps use, each with the alignment that it must have."""
        used = (self.address(datum)[0] for step in steps for datum in step.touched if datum.bytes)
        return {
            space: program.values[space.name].dtype.bytes if isinstance(space, Datum) else space.alignment or 1
            for space in used
            if isinstance(space, Datum) or not space.is_owned
        }
