"""Small models, devices with known faults and costs, and a way to tune until something has happened."""

import ctypes
import threading
import time
import zlib
from contextlib import closing
from dataclasses import dataclass, replace
from types import SimpleNamespace
from unittest import mock

import numpy as np

from tests.engine.sampled import load_models
from tilewright.api.expression import graph_of
from tilewright.devices.cpu import LocalCpu
from tilewright.devices.cpu_bench import CpuBench
from tilewright.devices.device import Bench, Peaks, Ran
from tilewright.devices.native import Placed
from tilewright.memory.program import LoweredModel
from tilewright.planning.building import build_checked
from tilewright.planning.context import Context
from tilewright.targets.profiles import load_target
from tilewright.tensor import te
from tilewright.tuning.events import Finished, Notice, TrialEnded
from tilewright.tuning.rounds import Options
from tilewright.tuning.run import Tuning

HOST = load_target("host")


def on_device(context, device):
    """A new context with the same workers and records."""
    context = Context(context.workers, context.records, context.target, context.threads)
    context.device, context.key = device, replace(context.key, device=device.identity)
    return context


def product(rows=24, inner=40, columns=48, rule=None):
    """A graph of relu(x @ w), and the same in NumPy."""
    weights = np.random.default_rng(1).normal(size=(inner, columns)).astype("f4")
    x, w, r = te.placeholder((rows, inner), name="x"), te.placeholder((inner, columns), name="w"), te.axis(inner)
    sums = te.compute((rows, columns), lambda i, j: te.sum(x[i, r] * w[r, j], r), "sums", schedule_rule=rule)
    result = te.compute((rows, columns), lambda i, j: te.maximum(sums[i, j], 0), "y")
    return graph_of([x], [result], {w: weights}, "product"), lambda x: np.maximum(x @ weights, 0)


def outputs_of(context, plan, *inputs):
    model = LoweredModel("model", plan.kernels, {k.workload: k for k, _ in build_checked(context, plan)})
    with load_models([model], context.target, context.threads) as library:
        return library.model().run_list(list(inputs))


@dataclass
class Outcome:
    trials: list
    notices: list
    finished: Finished = None


class TuningUntil(Tuning):
    """It stops in the thread of the trial that is enough, so no late listener lets further ones in."""

    def __init__(self, context, graph, options, until, together):
        super().__init__(context, graph, options)
        self._until, self._so_far, self._asking = until, [], threading.Lock()
        self._slots = self._slots if together else self._slots[:1]

    def _committed(self, task, trial):
        with self._asking:
            super()._committed(task, trial)
            self._so_far.append(trial)
            if self._until(self._so_far):
                self.stop()


# With time to spare, an idle machine would propose other candidates than a busy one.
@mock.patch("tilewright.tuning.rounds._BREEDING_SHARE", 0.0)
def tune(context, graph, until=lambda trials: False, budget=3600, *, together=False, **options):
    """Stops once `until(trials)` holds, so that a slow machine changes nothing but the wait.

    One slot does the work, and so times each kernel before it searches any. With `together` all do, and a test may then
    assume nothing of which trials there are: any worker can be the slow one.
    """
    tuning = TuningUntil(context, graph, Options(budget, seed=0, **options), until, together)
    outcome = Outcome([], [])
    with closing(tuning.events()) as events:
        for event in events:
            if isinstance(event, TrialEnded):
                outcome.trials.append(event.trial)
            elif isinstance(event, Notice):
                outcome.notices.append(event.message)
            elif isinstance(event, Finished):
                outcome.finished = event
    return outcome


def costing(tensors, cost):
    """A loaded kernel that is right without running."""
    return SimpleNamespace(run=lambda: Ran(tensors.expected, cost), time=lambda footprint: cost)


def after(count):
    return lambda trials: len(trials) >= count


@dataclass(frozen=True)
class Counter(LocalCpu):
    """An exact device, like an emulator: a kernel really runs and is checked, and costs its size in bytes."""

    identity: str = "counter"
    unit: str = "instructions"
    exact: bool = True
    runs_programs: bool = False
    faults: tuple = ()
    """What happens to a kernel, picked by its name: "crash", "hang", "wrong" or nothing."""
    peak: float = 1e12

    def open(self, target, threads):
        return CountingBench(self, CpuBench(target, threads))


@dataclass
class CountingBench(Bench):
    device: Counter
    cpu: CpuBench

    def load(self, kernel, weights, tensors):
        faults = self.device.faults or ("",)
        fault = faults[zlib.crc32(kernel.symbol.encode()) % len(faults)]
        if fault == "wrong":
            weights = Placed([blob.view("f4") + 1 for blob in weights.blobs])
        return Counted(self.cpu.load(kernel, weights, tensors), fault, 1 if fault else len(kernel.object))

    def peaks(self):
        return Peaks(self.device.peak, (1e12,))


@dataclass
class Counted:
    loaded: object
    fault: str
    cost: int

    def time(self, footprint):
        return self.cost

    def run(self):
        if self.fault == "crash":
            ctypes.string_at(0)
        if self.fault == "hang":
            time.sleep(600)
        return replace(self.loaded.run(), cost=self.cost)
