"""The program's worker processes: one for each core, up to a limit."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from tilewright.targets import usable_cores, usable_processors
from tilewright.temporary import temporary_folder
from tilewright.workers.slots import Claims, Slot, share_cores
from tilewright.workers.worker import Parent, Process, Result, Worker

Progress = Callable[[int, int], None]
"""Told how many jobs are done, and how many there are."""

MOST_WORKERS = 4
"""More would disturb each other's timings through the shared cache and memory, and each takes about 0.5 GB."""


class Workers(AbstractContextManager["Workers"]):
    """Any thread may use them. No process starts before it is needed."""

    def __init__(self, count: int | None = None, *, yielding: bool = False) -> None:
        self.cores, self._processors = usable_cores(), usable_processors()
        self._lifetime = ExitStack()
        self._folder = self._lifetime.enter_context(temporary_folder())
        self.claims, self._extras = Claims(), list[Worker]()
        used = self.cores[: count or MOST_WORKERS]
        self._workers = {core: Worker(self._folder, [core], yielding=yielding) for core in used}
        self._yielding, self._closed = yielding, False

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._closed = True
        for worker in (*self._workers.values(), *self._extras):
            worker.close()
        self._lifetime.close()

    def extra(self) -> Worker:
        """A further worker, on no core in particular. It ends with the others, unless the caller closes it sooner."""
        self._extras.append(worker := Parent(self._folder, yielding=self._yielding))
        if self._closed:
            worker.close()
        return worker

    def warm(self, *, timing: bool = False) -> None:
        """Starts the processes, so that they load the compiler while the caller reads its model."""
        for number, worker in enumerate(self._workers.values()):
            if worker.pid is None:
                tools = ["tilewright.devices.cpu_bench:build_tools"] if timing and number == 0 else []
                worker.start(["tilewright.measure.jobs", *tools])

    def slots(self, threads: int = 1) -> list[Slot]:
        cores = self.cores if threads <= len(self.cores) else self._processors
        return share_cores(list(self._workers.values()), cores, threads, self.claims)

    def call(self, function: Callable[..., Result], *arguments: Any, timeout: float = 60) -> Result:
        """One short job that someone is waiting for, ahead of all queued work."""
        slot = self.slots()[-1]
        with slot.working(urgent=True):
            return slot.call(function, *arguments, timeout=timeout)


class NoWorkers(Workers):
    """For a program that does the work itself. A kernel that crashes ends it."""

    def __init__(self) -> None:
        self._workers, self._extras, self._lifetime, self.claims = {}, [], ExitStack(), Claims()

    def slots(self, threads: int = 1) -> list[Slot]:
        return [Slot(Process(), self.claims, 0, (0,))]


def spread(
    slots: Sequence[Slot],
    run: Callable[[Slot, Any], Result],
    jobs: Sequence[Any],
    progress: Progress | None = None,
    *,
    recycling: bool = True,
) -> list[Result]:
    """`run(slot, job)` for each job, on whichever slot comes free. `progress` is called in the caller's thread."""
    free, mine = list(slots)[::-1], threading.local()

    def work(job: Any) -> Result:
        if not hasattr(mine, "slot"):
            mine.slot = free.pop()
        if recycling:
            mine.slot.recycle()
        return run(mine.slot, job)

    results: list[Result] = []
    threads = ThreadPoolExecutor(len(slots), "tilewright-slot")
    try:
        for result in threads.map(work, jobs):
            results.append(result)
            if progress:
                progress(len(results), len(jobs))
    finally:
        threads.shutdown(wait=len(results) == len(jobs), cancel_futures=True)
    return results
