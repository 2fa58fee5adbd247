"""One target on one device with so many threads: the key of its records, and the workers that serve it."""

import threading
from collections import deque
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from tilewright.cache import Cached, Result
from tilewright.devices.catalogue import find_device
from tilewright.devices.cpu import obstacle
from tilewright.devices.device import Device, Peaks
from tilewright.devices.gpu.local import local_gpu
from tilewright.errors import UserError
from tilewright.graph import Graph, KernelGraph
from tilewright.graph.patches import Patching, in_patches
from tilewright.measure import jobs
from tilewright.measure.runner import SET_UP_SECONDS
from tilewright.planning.kept import Hold, Kept
from tilewright.planning.partition import partition_for
from tilewright.planning.patching import default_patching
from tilewright.planning.plan import ModelSchedule
from tilewright.records.database import Records
from tilewright.records.entries import Key
from tilewright.schedule import Schedule
from tilewright.targets import Target, versions_of
from tilewright.tensor import Workload
from tilewright.workers.faults import log_exception
from tilewright.workers.pool import Workers
from tilewright.workers.slots import Slot
from tilewright.workers.worker import WorkerLost

JOB_SECONDS = 120


@dataclass(frozen=True)
class Fault:
    kernel: str
    text: str
    is_wrong: bool
    """Otherwise it did not compile."""


class Fusions(dict[tuple[str, Patching | None], KernelGraph]):
    """A model's kernels under each layout and patching that has been asked for."""

    hold: Hold | None = None
    """Set while the model is a project's."""


def home_device(target: Target) -> Device | None:
    """What runs the target's code on this computer."""
    if target.gpu:
        return local_gpu(target)
    if target.driver:
        with suppress(UserError):
            return find_device(None, target)
    return None if obstacle(target, kernels_only=True) else find_device(None, target)


def home_identity(target: Target) -> str:
    device = home_device(target)
    return device.identity if device else ""


def emulator(target: Target) -> Device | None:
    """QEMU, if it is installed and has a board for the target."""
    if target.system == "none":
        with suppress(UserError):
            return find_device("qemu", target)
    return None


class Context(AbstractContextManager["Context"]):
    """Without a `device`, trials run on this computer if it can run the target. Any thread may use a context.

    A microcontroller's run on QEMU, unless the target was last tuned on a board, whose records must not be passed over.

    With `recalling` and no `device`, the records are those of the device on which `model`, or else the target, was
    last tuned.
    """

    def __init__(
        self,
        workers: Workers,
        records: Records,
        target: Target,
        threads: int,
        device: str | None = None,
        *,
        recalling: bool = False,
        model: str | None = None,
    ) -> None:
        self.workers, self.records, self.target, self.threads = workers, records, target, threads
        self.device = find_device(device, target) if device else home_device(target)
        self.home = home_identity(target)
        """The identity of this computer's device for the target, or else nothing."""
        last = None if device else records.last_run(target.isa, target.precision, model, self.home)
        if recalling and last and last.key.device != self.home:
            self.device = None
        stand_in = None if self.device or recalling else emulator(target)
        if stand_in and (last is None or last.key.device in ("", stand_in.identity)):
            self.device = stand_in
        identity = self.device.identity if self.device else last.key.device if last else ""
        self.key = Key(target.isa, identity, threads, target.precision)
        self.pin_key = replace(self.key, device=self.home) if stand_in and not last else self.key
        """A pin that was made with no device named holds on every device."""
        self.ruled_out: dict[Workload, dict[Schedule, Fault]] = {}
        """What has failed on its way into a library. The records may be read-only, and hold no compiler's fault."""
        self.compiles: deque[tuple[float, float]] = deque(maxlen=20)
        """The wall-clock and the CPU seconds of the latest."""
        self._fusions = WeakValueDictionary[Graph, Fusions]()
        self._peaks: list[Peaks | None] = []
        self._lock, self._probing = threading.Lock(), threading.Lock()
        self.versions = [self._beside(version, device, recalling, model) for version in versions_of(target)]
        """One for each further version of the target's code."""

    def _beside(self, version: Target, device: str | None, recalling: bool, model: str | None) -> "Context":
        """Where the device cannot run it, it has the records of whichever device last did."""
        on = partial(Context, self.workers, self.records, version, self.threads, model=model)
        with suppress(UserError):
            return on(device, recalling=recalling)
        return on(recalling=True)

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for version in self.versions:
            version.close()
        if self.device:
            self.device.close()

    @property
    def setup(self) -> jobs.Setup:
        """Raises UserError if there is nowhere to run trials."""
        if self.device is None:
            find_device(None, self.target)
            raise UserError(f"target '{self.target.name}' was last tuned on {self.key.device}; name it with --device")
        return jobs.Setup(self.device, self.target, self.threads)

    @property
    def version(self) -> object:
        """It changes whenever a plan might."""
        return self.records.version, sum(map(len, list(self.ruled_out.values())))

    @property
    def faulty(self) -> tuple[str, ...]:
        """The hashes of the workloads of which some schedule is ruled out."""
        return tuple(sorted(workload.hash for workload in list(self.ruled_out)))

    @property
    def slowdown(self) -> float:
        """How many times longer work has lately taken than it would with no other program running."""
        compiles = list(self.compiles)
        return max(1.0, sum(wall for wall, _ in compiles) / (sum(cpu for _, cpu in compiles) + 0.05))

    def slots(self) -> Sequence[Slot]:
        return self.setup.device.slots(self.workers, self.threads)

    def peaks(self, slot: Slot | None = None, *, again: bool = False) -> Peaks | None:
        """The highest arithmetic and bandwidth that the device has shown. None if there is none, or it cannot tell."""
        if (again or not self._peaks) and self.device:
            slot = slot or self.slots()[0]
            with slot.timing(urgent=True), self._probing:
                if again or not self._peaks:
                    self._peaks.append(self._probed(slot))
        if not (seen := [peaks for peaks in self._peaks if peaks]):
            return None
        bandwidths = zip(*(peaks.bandwidths for peaks in seen), strict=True)
        return Peaks(max(peaks.flops for peaks in seen), tuple(map(max, bandwidths)))

    def _probed(self, slot: Slot) -> Peaks | None:
        """None after a crash, such as a kill for want of memory, at which each round of a search would else end."""
        try:
            return slot.call(jobs.peaks, self.setup, timeout=SET_UP_SECONDS)
        except WorkerLost as lost:
            if lost.status == "interrupted":
                raise
            log_exception("measuring the peaks", lost)
            return None

    def kernels(self, graph: Graph, layout: str, patching: Patching | None = None) -> KernelGraph:
        """The same object while the model has a planner. Unless it is given, the target decides on patches."""
        known = self.fusions(graph)
        with self._lock:
            if (layout, None) not in known:
                whole = partition_for(self.target, graph, layout)
                default = default_patching(whole, self.target)
                known[layout, None] = known[layout, default] = in_patches(whole, default) if default else whole
            if patching and (layout, patching) not in known:
                known[layout, patching] = in_patches(known[layout, None].whole or known[layout, None], patching)
            return known[layout, patching]

    def fusions(self, graph: Graph) -> Fusions:
        """They hold all of the graph's weights, so they are kept only while a caller, such as a planner, has them."""
        with self._lock:
            return self._fusions.setdefault(graph, Fusions())

    def hold_of(self, graph: Graph) -> Hold | None:
        return getattr(self._fusions.get(graph), "hold", None)

    def as_kept(self, plan: ModelSchedule) -> Kept | None:
        """The plan that the model's project keeps, if this is it."""
        hold = self.hold_of((plan.kernels.whole or plan.kernels).graph)
        return hold.as_kept(plan) if hold else None


def answer(slot: Slot, job: Cached[..., Result], *arguments: Any, timeout: float = JOB_SECONDS) -> Result:
    """From the cache, or else from the slot's worker."""
    if (known := job.known(*arguments)) is not None:
        return known
    return slot.call(job, *arguments, timeout=timeout)
