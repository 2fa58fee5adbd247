"""The cores that workers may use, and who has them: compiling takes one core, and timing all that it runs on."""

import contextlib
import math
import os
import threading
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path


def usable_cores() -> tuple[int, ...]:
    """One processor number for each physical core that this process may use, within a container's quota."""
    allowed = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    cores: dict[str, int] = {}
    for number in allowed:
        siblings = Path(f"/sys/devices/system/cpu/cpu{number}/topology/thread_siblings_list")
        cores.setdefault(siblings.read_text() if siblings.exists() else str(number), number)
    return tuple(cores.values())[: _quota()]


def _quota() -> int | None:
    limit = Path("/sys/fs/cgroup/cpu.max")
    share, period = limit.read_text().split() if limit.exists() else ("max", "")
    return None if share == "max" else math.ceil(int(share) / int(period))


@dataclass(eq=False)
class _Claim:
    cores: frozenset[object]
    urgent: bool
    granted: bool = False

    def clashes(self, other: "_Claim") -> bool:
        return not self.cores.isdisjoint(other.cores)


class Claims:
    """Grants each core to one claim at a time, in order of arrival, urgent ones first."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._claims: list[_Claim] = []

    @contextlib.contextmanager
    def claim(self, cores: Collection[object], *, urgent: bool = False) -> Iterator[None]:
        mine = _Claim(frozenset(cores), urgent)
        try:
            with self._changed:
                self._claims.append(mine)
                self._claims.sort(key=lambda claim: not claim.urgent)
                self._changed.wait_for(lambda: self._is_free(mine))
                mine.granted = True
            yield
        finally:
            with self._changed:
                self._claims.remove(mine)
                self._changed.notify_all()

    def _is_free(self, mine: _Claim) -> bool:
        place = self._claims.index(mine)
        rivals = (claim for n, claim in enumerate(self._claims) if n < place or claim.granted)
        return not any(mine.clashes(rival) for rival in rivals)
