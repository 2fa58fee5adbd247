"""A slot: a worker with the cores on which it compiles and times, one job after another."""

import contextlib
import math
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from tilewright.workers.clock import Clock, Halted
from tilewright.workers.worker import Process, Result

_BATCH = 8
_BATCH_SECONDS = 0.8
"""How long it takes to time what the slots have compiled."""


@dataclass(eq=False)
class _Claim:
    cores: frozenset[object]
    urgent: bool
    granted: bool = False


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
        return all(mine.cores.isdisjoint(rival.cores) for rival in rivals)


@dataclass(eq=False)
class Slot:
    """It compiles on the core `home`, and times on `cores`, which other slots may share.

    It waits while its `clock` is paused, and raises `Halted` once that is stopped or there are no `seconds_left`.
    """

    worker: Process
    claims: Claims
    home: int
    cores: tuple[int, ...]
    shares_cores: bool = False
    patience: float = 0.0
    """The seconds that a kernel's run may take beyond its time-out, where a device has deadlines of its own."""
    clock: Clock = field(default_factory=Clock)
    seconds_left: Callable[[], float] = lambda: math.inf
    _holder: int | None = field(default=None, init=False)
    _calling: bool = field(default=False, init=False)

    @property
    def batch(self) -> int:
        """How many candidates to compile before timing them. Near the end, a batch would be compiled in vain."""
        return _BATCH if self.shares_cores and self.seconds_left() > _BATCH_SECONDS else 1

    def working(self, *, urgent: bool = False) -> AbstractContextManager[None]:
        """Waits until nothing that work here would disturb is being timed."""
        return self._holding((self.home,), urgent)

    def timing(self, *, urgent: bool = False) -> AbstractContextManager[None]:
        """Waits until the slot's cores are quiet, and keeps them so, whatever is called meanwhile."""
        return self._holding(self.cores, urgent)

    def call(self, function: Callable[..., Result], *arguments: Any, timeout: float) -> Result:
        """Raises WorkerLost if the job crashes or hangs."""
        with self.working():
            self._halt_if_due()
            self._calling = True
            try:
                return self.worker.call(function, *arguments, timeout=timeout)
            except Exception:
                self._halt_if_due()
                raise
            finally:
                self._calling = False

    def checkpoint(self) -> None:
        self.clock.wait_while_paused()
        self._halt_if_due()

    def recycle(self) -> None:
        """Replaces the process if it has grown too large."""
        with self.working():
            self.worker.recycle()

    def interrupt(self) -> None:
        """Abandons the running call, from any thread. It spares a job that another slot has given the same worker."""
        if self._calling:
            self.worker.interrupt()

    @contextlib.contextmanager
    def _holding(self, cores: tuple[int, ...], urgent: bool) -> Iterator[None]:
        """A pause that began while it waited for the cores has it give them back."""
        if self._holder == threading.get_ident():
            yield
            return
        while True:
            self.checkpoint()
            with self.claims.claim({self.home, *cores}, urgent=urgent):
                if self.clock.paused:
                    continue
                self.worker.pin(cores)
                self._holder = threading.get_ident()
                try:
                    yield
                finally:
                    self._holder = None
                return

    def _halt_if_due(self) -> None:
        if self.clock.stopped or self.seconds_left() < 0:
            raise Halted


def share_cores(workers: Sequence[Process], cores: Sequence[int], threads: int, claims: Claims) -> list[Slot]:
    """One slot a worker, each timing on `threads` of one machine's cores: its own, if there are enough to go round."""
    spare, slots, shared = cores[len(workers) :], list[Slot](), len(cores) < len(workers) * threads
    for number, worker in enumerate(workers):
        home = cores[number % len(cores)]
        own = (home, *spare[number * (threads - 1) : (number + 1) * (threads - 1)])
        slots.append(Slot(worker, claims, home, tuple(cores[:threads]) if shared else own, shared))
    return slots
