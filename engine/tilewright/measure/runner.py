"""Decides whether a kernel is right, and whether it beats the incumbent, for trials and for libraries alike."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tilewright.build.objects import store
from tilewright.build.report import Finding
from tilewright.cache import cache_key, recall, remember
from tilewright.codegen.kernel import BuiltKernel
from tilewright.devices.device import TooLarge
from tilewright.errors import UserError
from tilewright.measure import jobs
from tilewright.measure.jobs import Compiled, Setup, Site
from tilewright.measure.subjects import Subject
from tilewright.schedule import Schedule
from tilewright.workers.faults import log_exception
from tilewright.workers.slots import Slot
from tilewright.workers.worker import Result, WorkerLost

SET_UP_SECONDS = 300
"""For opening a device, which the first time builds its C code; for the evaluator; and for code that has run before."""

_QUIETER = 0.99


class Failed(Exception):
    """A kernel's own failure. `status` is "wrong", "crashed", "timeout" or "failed"."""

    def __init__(self, status: str, reason: str) -> None:
        self.status, self.reason = status, reason


class Untestable(UserError):
    """What kernels are tried on cannot be made, so none of them can be trusted."""


@dataclass(frozen=True)
class Timing:
    cost: float
    incumbent: float | None
    """The incumbent's cost, which is lowered whenever the machine proves quieter."""
    turns: int = 1

    @property
    def wins(self) -> bool:
        return self.incumbent is None or self.cost < self.incumbent


class Runner:
    """One subject on one slot. Its methods raise Failed, Untestable and TooLarge."""

    def __init__(
        self, slot: Slot, setup: Setup, subject: Subject, *, for_library: bool = False, brief: bool = False
    ) -> None:
        self._slot, self._setup, self._subject = slot, setup, subject
        self._site = Site(setup, subject.workload, subject.digest, for_library, brief)
        self._codes: dict[str, Schedule | BuiltKernel] = {}

    def prepare(self, *, looks_at_data: bool) -> None:
        """Makes all the cases now, and not while a check has other workers wait for the cores."""
        self._supply(jobs.load_case, None)
        self._supply(jobs.load_harsh, looks_at_data)
        if self._subject.workload.dag.symbols and not self._site.for_library:
            self._supply(jobs.load_timed, None)

    def load(self, code: Schedule | BuiltKernel, seconds: float, *, lasting: bool = False) -> Compiled:
        compiled = self._call(jobs.load, code, lasting, seconds=seconds)
        self._codes[compiled.symbol] = code
        return compiled

    def load_incumbent(self, schedule: Schedule) -> Compiled:
        compiled = self._set_up(jobs.load, schedule, True)
        self._codes[compiled.symbol] = schedule
        return compiled

    def measure(self, ours: Compiled, rival: Compiled | None, to_beat: float | None, seconds: float) -> Timing:
        """Checks it, and times it in turns with the incumbent, whose cost is `to_beat`.

        Only a kernel that wins meets harsh inputs, on which nothing is timed. Call it while the slot is `timing`.
        """
        seconds += self._slot.patience
        if self._setup.device.exact:
            timing = Timing(self._call(jobs.run, ours.symbol, seconds=seconds), to_beat)
        else:
            race = (ours.symbol, rival and rival.symbol, self._subject.footprint)
            found = self._call(jobs.run_and_time, *race, seconds=seconds)
            if isinstance(found, float):
                timing = Timing(found, to_beat)
            else:
                to_beat = to_beat if to_beat and found.incumbent >= _QUIETER * to_beat else found.incumbent
                timing = Timing(found.cost_beside(to_beat), to_beat, found.turns)
        if timing.wins:
            self._approve(ours, seconds)
        if loser := rival if timing.wins else ours:
            self.forget(loser.symbol)
        return timing

    def time(self, compiled: Compiled, seconds: float) -> float:
        """The cost of a kernel with no rival, checked only on ordinary inputs. Call it while the slot is `timing`."""
        seconds += self._slot.patience
        if self._setup.device.exact:
            return self._call(jobs.run, compiled.symbol, seconds=seconds)
        cost = self._call(jobs.run_and_time, compiled.symbol, None, self._subject.footprint, seconds=seconds)
        assert isinstance(cost, float)
        return cost

    def check(self, compiled: Compiled, seconds: float) -> Finding:
        """On ordinary and harsh inputs."""
        self._call(jobs.run, compiled.symbol, seconds=seconds + self._slot.patience)
        return self._approve(compiled, seconds + self._slot.patience)

    def forget(self, symbol: str | None = None) -> None:
        """Frees one kernel, or all that the worker has of the subject."""
        self._call(jobs.forget, symbol, seconds=SET_UP_SECONDS)

    def _approve(self, compiled: Compiled, seconds: float) -> Finding:
        """What passes goes into the cache with its verdict, so that an export neither compiles nor checks it again."""
        found = Finding("", *self._call(jobs.run_harsh, compiled.symbol, seconds=seconds))
        if isinstance(kernel := self._codes[compiled.symbol], Schedule):
            schedule, kernel = kernel, self._call(jobs.kernel_of, compiled.symbol, seconds=SET_UP_SECONDS)
            store(kernel, schedule, self._setup.target)
        keep_verdict(self._setup, self._subject, kernel, found)
        return found

    def _call(self, job: Callable[..., Result], *arguments: Any, seconds: float) -> Result:
        while True:
            try:
                return guarded(self._slot, job, self._site, *arguments, seconds=seconds)
            except jobs.Missing as missing:
                self._supply(*missing.args)

    def _supply(self, job: Callable[..., object], which: Any) -> None:
        if job is jobs.load_case:
            # A device that cannot be opened ends the run.
            self._slot.call(jobs.open_device, self._setup, timeout=SET_UP_SECONDS)
            self._set_up(job, self._subject.constants)
        else:
            self._set_up(job, *((self._codes[which], True) if job is jobs.load else (which,)))

    def _set_up(self, job: Callable[..., Result], *arguments: Any) -> Result:
        """What fails here is no candidate's fault. It has a second try, as something else may have ended the worker."""
        with contextlib.suppress(Failed):
            return self._call(job, *arguments, seconds=SET_UP_SECONDS)
        try:
            return self._call(job, *arguments, seconds=SET_UP_SECONDS)
        except Failed as failure:
            raise Untestable(f"{self._subject.label} cannot be checked: {failure.reason}") from failure


def guarded(slot: Slot, job: Callable[..., Result], *arguments: Any, seconds: float) -> Result:
    """A job on a kernel, which has Failed if the job does."""
    try:
        return slot.call(job, *arguments, timeout=seconds)
    except (jobs.Missing, TooLarge):
        raise
    except jobs.Wrong as wrong:
        raise Failed("wrong", str(wrong)) from None
    except WorkerLost as lost:
        if lost.status == "interrupted":
            raise
        raise Failed(lost.status, lost.reason) from lost
    except (UserError, MemoryError) as error:
        raise Failed("failed", str(error) or "there was not enough memory") from error
    except Exception as error:
        log_exception(f"the job {job.__name__}", error)
        raise Failed("failed", f"{type(error).__name__}: {error}") from error


def known_verdict(setup: Setup, subject: Subject, kernel: BuiltKernel) -> Finding | None:
    wrong, right = _keys(setup, subject, kernel)
    found: Finding | None = recall(wrong) or recall(right)
    return found


def keep_verdict(setup: Setup, subject: Subject, kernel: BuiltKernel, found: Finding) -> None:
    wrong, right = _keys(setup, subject, kernel)
    remember(wrong if found.fault else right, found)


def _keys(setup: Setup, subject: Subject, kernel: BuiltKernel) -> tuple[str, str]:
    """A fault of this very code holds for any weights and threads, and a pass only for these."""
    code = (kernel.workload.text, kernel.variant, kernel.blobs, *kernel.objects.values(), setup.target.precision)
    wrong = cache_key("wrong", *code, setup.device.identity)
    return wrong, cache_key("right", wrong, setup.threads, subject.digest)
