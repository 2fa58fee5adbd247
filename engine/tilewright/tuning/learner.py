"""Keeps a run's cost model trained, on the run's trials and on the stored records."""

import math
import threading
from collections.abc import Callable, Collection

from tilewright.planning.context import JOB_SECONDS, Context
from tilewright.records.entries import OK
from tilewright.tuning import cost_model
from tilewright.tuning.task import Task
from tilewright.workers.faults import log_exception
from tilewright.workers.slots import Slot
from tilewright.workers.worker import WorkerLost

_LEAST_SAMPLES = 32
_GROWTH = 1.2
_MOST_BETWEEN = 120
"""It is trained again when the samples have grown by that factor, or by this many."""

_OTHER_WORKLOADS, _TRIALS_OF_EACH = 40, 40


class Learner:
    def __init__(self, context: Context, warn: Callable[[str], None]) -> None:
        self.trees = b""
        self._context, self._warn = context, warn
        self._trained_on = 0.0
        self._stored: list[cost_model.Samples] | None = None
        self._training = threading.Lock()

    def refresh(self, slot: Slot, tasks: Collection[Task]) -> None:
        """Trains in the slot's worker if that is due, unless another slot is at it."""
        if not self._training.acquire(blocking=False):
            return
        try:
            if self._stored is None:
                self._stored = self._other_workloads(tasks)
            compared = [task.timed for task in tasks] + [len(group.measured) for group in self._stored]
            count = sum(n for n in compared if n > 1)
            if count >= max(_LEAST_SAMPLES, min(_GROWTH * self._trained_on, self._trained_on + _MOST_BETWEEN)):
                self._trained_on = count
                groups = [*self._stored, *(task.samples() for task in tasks)]
                self.trees = slot.call(cost_model.train, groups, timeout=JOB_SECONDS)
        except cost_model.Unavailable as error:
            self._trained_on = math.inf
            self._warn(str(error))
        except WorkerLost as lost:
            log_exception("training the cost model", lost)
        finally:
            self._training.release()

    def _other_workloads(self, tasks: Collection[Task]) -> list[cost_model.Samples]:
        records, key, ours = self._context.records, self._context.key, {task.workload for task in tasks}
        others = [workload for workload in records.workloads(key) if workload not in ours]
        latest = (records.latest(workload, key, _TRIALS_OF_EACH) for workload in others[-_OTHER_WORKLOADS:])
        timed = ([(t, t.seconds) for t in trials if t.status == OK and t.seconds] for trials in latest)
        return list(map(cost_model.samples_of, timed))
