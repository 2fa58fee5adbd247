"""Jobs for workers that find schedules within a kernel's limit of memory. They lower, but compile nothing."""

import random

from tilewright.cache import cached
from tilewright.codegen.detours import lower_kernel
from tilewright.intrinsics.amx import without_amx
from tilewright.memory.limits import MemoryLimit
from tilewright.planning.candidates import space_of
from tilewright.planning.space import Candidate, Space
from tilewright.schedule import Schedule
from tilewright.targets import Target
from tilewright.tensor import Workload

_MUTATIONS_IN_VAIN = 60
_MUTATIONS_TO_IMPROVE = 20


@cached
def excess(workload: Workload, target: Target, threads: int, memory_limit: MemoryLimit, schedule: Schedule) -> int:
    return memory_limit.excess(lower_kernel(workload, schedule, target), threads)


@cached
def best_within(workload: Workload, target: Target, threads: int, memory_limit: MemoryLimit) -> tuple[int, Candidate]:
    """The best estimate that was found within the memory limit, or else the nearest to it; and its excess.

    Threads that run ahead of each other rule out most overlaps, so schedules for one thread get their turn too. Nothing
    here is timed, so AMX is left out.
    """
    found = []
    for share in dict.fromkeys((threads, 1)):
        found.append(_Descent(space_of(workload, without_amx(target), share), threads, memory_limit).run())
        if not found[-1][0]:
            break
    return min(found, key=lambda pair: pair[0])


class _Descent:
    """From the space's starts, one mutation at a time. The same question always gets the same answer."""

    def __init__(self, space: Space, threads: int, memory_limit: MemoryLimit) -> None:
        self._space, self._threads, self._limit = space, threads, memory_limit
        self._rng = random.Random(0)
        self._excesses: dict[Schedule, int] = {}

    def run(self) -> tuple[int, Candidate]:
        starts = self._space.starts()
        best = next((start for start in starts if not self._excess(start)), None) or min(starts, key=self._excess)
        in_vain = 0
        while self._excess(best) and in_vain < _MUTATIONS_IN_VAIN:
            other = self._space.mutate(best, self._rng)
            in_vain = 0 if self._excess(other) < self._excess(best) else in_vain + 1
            # A step that gains nothing is taken too, since an overlap often needs two choices to change.
            best = min(other, best, key=self._excess)
        for _ in range(_MUTATIONS_TO_IMPROVE):
            other = self._space.mutate(best, self._rng)
            if other.predicted < best.predicted and self._excess(other) <= self._excess(best):
                best = other
        return self._excess(best), best

    def _excess(self, candidate: Candidate) -> int:
        if candidate.schedule not in self._excesses:
            function = lower_kernel(self._space.workload, candidate.schedule, self._space.target)
            self._excesses[candidate.schedule] = self._limit.excess(function, self._threads)
        return self._excesses[candidate.schedule]
