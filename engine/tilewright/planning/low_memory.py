"""Jobs for workers that find schedules within a kernel's limit of memory. They lower, but compile nothing."""

import random
from collections.abc import Callable
from typing import NamedTuple

from tilewright.cache import cached
from tilewright.codegen.detours import lower_kernel
from tilewright.intrinsics.amx import without_amx
from tilewright.memory.limits import MemoryLimit, packed_bytes
from tilewright.planning.candidates import space_of
from tilewright.planning.space import Candidate, Space
from tilewright.schedule import Schedule
from tilewright.targets import Target
from tilewright.tensor import Workload

_MUTATIONS_IN_VAIN = 50
_MUTATIONS_TO_IMPROVE = 20


class _Option(NamedTuple):
    workspace: int
    constants: int
    candidate: Candidate

    @property
    def bytes(self) -> int:
        return self.workspace + self.constants

    def is_as_good_as(self, other: "_Option") -> bool:
        is_as_small = self.workspace <= other.workspace and self.constants <= other.constants
        return is_as_small and self.candidate.predicted <= other.candidate.predicted


_Fits = Callable[[_Option], bool]


@cached
def excess(workload: Workload, target: Target, threads: int, memory_limit: MemoryLimit, schedule: Schedule) -> int:
    return memory_limit.excess(lower_kernel(workload, schedule, target), threads)


@cached
def best_within(workload: Workload, target: Target, threads: int, memory_limit: MemoryLimit) -> tuple[int, Candidate]:
    """The best estimate that was found within the memory limit, or else the nearest to it; and its excess.

    Where memory is scarce, every limit chooses from the same schedules, so a larger one never gets a slower. Elsewhere
    kernels are large and slow to lower, so the search ends once one fits. Nothing here is timed, so AMX is left out.
    """
    free, most = min((room.bytes for room in memory_limit.rooms), default=0), memory_limit.constant_bytes
    no_room, target = MemoryLimit(memory_limit.less(free).rooms), without_amx(target)

    def lack(x: _Option) -> int:
        return max(0, x.workspace - free) + (0 if most is None else max(0, x.constants - most))

    if target.backend.scarce_memory:
        options = _front(workload, target, threads, no_room)
    else:
        options = _searched(workload, target, threads, no_room, lambda option: not lack(option))
    return min(((lack(x), x.candidate) for x in options), key=lambda pair: (pair[0], pair[1].predicted))


@cached
def _front(workload: Workload, target: Target, threads: int, no_room: MemoryLimit) -> list[_Option]:
    return _searched(workload, target, threads, no_room, lambda _: False)


def _searched(workload: Workload, target: Target, threads: int, no_room: MemoryLimit, fits: _Fits) -> list[_Option]:
    """Threads that run ahead of each other rule out most overlaps, so schedules for one thread get their turn too."""
    options: list[_Option] = []
    for share in dict.fromkeys((threads, 1)):
        if not any(map(fits, options)):
            options += _Descent(space_of(workload, target, share), threads, no_room).run(fits)
    return options


class _Descent:
    """From the space's starts to the fewest bytes, one mutation at a time. It always gives the same answer."""

    def __init__(self, space: Space, threads: int, no_room: MemoryLimit) -> None:
        self._space, self._threads, self._limit = space, threads, no_room
        self._rng = random.Random(0)
        self._seen: dict[Schedule, _Option] = {}
        self._front: list[_Option] = []

    def run(self, fits: _Fits) -> list[_Option]:
        """Those that no other beats in time and in both kinds of memory."""
        best, in_vain = min(map(self._weighed, self._space.starts()), key=lambda option: option.bytes), 0
        searching = not any(map(fits, self._front))
        while in_vain < _MUTATIONS_IN_VAIN and not any(map(fits, self._front)):
            other = self._mutated(best)
            in_vain = 0 if other.bytes < best.bytes else in_vain + 1
            # A step that gains nothing is taken too, since an overlap often needs two choices to change.
            best = min(other, best, key=lambda option: option.bytes)
        for _ in range(_MUTATIONS_TO_IMPROVE * searching):
            self._mutated(self._rng.choice(self._front))
        return self._front

    def _mutated(self, parent: _Option) -> _Option:
        return self._weighed(self._space.mutate(parent.candidate, self._rng))

    def _weighed(self, candidate: Candidate) -> _Option:
        if candidate.schedule not in self._seen:
            function = lower_kernel(self._space.workload, candidate.schedule, self._space.target)
            new = _Option(self._limit.need(function, self._threads), packed_bytes(function), candidate)
            self._seen[candidate.schedule] = new
            if not any(old.is_as_good_as(new) for old in self._front):
                self._front = [*(old for old in self._front if not new.is_as_good_as(old)), new]
        return self._seen[candidate.schedule]
