"""Gives each round to the workload that has most to gain.

Every kernel is surveyed first, unless there are too many for the time. Then a kernel's estimate bids for it against
further rounds on those that have been timed, so that the light ones may never be.

A model has one set of kernels for each layout policy. The rivals of the first policy are surveyed if the budget
allows, and a rival's kernels are tuned for as long as it stays close to the leader, until the field is narrowed.
"""

import math
import statistics
import threading
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from operator import itemgetter

from tilewright.graph import KernelGraph
from tilewright.planning.neighbours import main_work
from tilewright.planning.plan import ModelSchedule
from tilewright.tensor import Workload
from tilewright.tuning.task import Task

_RIVAL_GAP = 0.04
"""A rival that is this far behind the leader gets 1/e of its attention."""

_DOUBT = 1.03
"""Policies are surveyed at different moments, so a smaller lead may be the machine's drift. Whole models decide."""

_SMALL_SHARE = 0.01
_MOST_HEADROOM = 0.35
_MOST_TWINS = 8
_ELSEWHERE = 0.6
"""What a round is worth on another slot than the last, which must first load all that that one has."""

_LEAST_TRIALS, _TRIALS_EACH, _WORTHWHILE = 400, 20, 1.01
"""After so many trials in all, and for each kernel, a search ends once the later half of its trials gained less."""

_ROUND_SECONDS = 1.5
_RECENT_SURVEYS = 5


@dataclass(frozen=True, eq=False)
class Contender:
    """The model under one layout policy."""

    kernels: KernelGraph
    calls: Mapping[Task, int]
    tasks: Mapping[Workload, Task]
    """The one that tunes each workload. Quantised layers that differ only in their numbers share one."""

    @property
    def as_timed(self) -> KernelGraph:
        """Each kernel has its task's workload, which takes the same time and is compiled already."""
        kernels = (replace(kernel, workload=self.tasks[kernel.workload].workload) for kernel in self.kernels.kernels)
        return replace(self.kernels, kernels=tuple(kernels))

    @property
    def is_surveyed(self) -> bool:
        return all(task.surveyed for task in self.calls)

    @property
    def cost(self) -> float:
        return sum(count * task.cost for task, count in self.calls.items())

    @property
    def first_cost(self) -> float:
        """When the run began. It is corrected with `cost` whenever the machine proves quieter."""
        return sum(count * (task.first_cost or 0.0) for task, count in self.calls.items())

    @property
    def speedup(self) -> float:
        return self.first_cost / self.cost if self.cost else 1.0

    @property
    def load_seconds(self) -> float:
        """How long it takes to pack the model's weights."""
        return sum(count * task.load_seconds for task, count in self.calls.items())

    @property
    def heavy(self) -> list[Task]:
        """The kernels that take more than a small share of its time."""
        least = _SMALL_SHARE * self.cost
        return [task for task, count in self.calls.items() if count * task.cost > least]

    def plan(self) -> ModelSchedule | None:
        """Each kernel's best, if all have been timed."""
        picks = {workload: pick for workload, task in self.tasks.items() if (pick := task.pick)}
        return ModelSchedule(self.kernels, picks) if len(picks) == len(self.tasks) else None


class Scheduler:
    """Slots take tasks from it, and give them back after one round."""

    def __init__(self, *, patient: bool = False) -> None:
        self._patient, self._is_settled = patient, False
        self._gains: dict[Contender, list[tuple[int, float]]] = defaultdict(list)
        """After each round that a policy led: the trials so far, and its speed-up."""
        self.tasks: dict[Workload, Task] = {}
        self.contenders: list[Contender] = []
        self._changed = threading.Condition()
        self._expecting = True
        self._narrowed = False
        self.surveys: list[float] = []
        """The seconds that each survey has taken."""

    @property
    def survey_seconds(self) -> float:
        """What the next survey is likely to take."""
        return statistics.median_low(self.surveys[-_RECENT_SURVEYS:] or [0.0])

    def enter(
        self, kernels: KernelGraph, new_task: Callable[[Workload], Task], views: Collection[Workload] = ()
    ) -> None:
        """Adds a layout policy, unless it gives the same kernels as one that is in already. No `views` are called."""
        tasks, known = dict[Workload, Task](), dict(self.tasks)
        for workload in dict.fromkeys(kernel.workload for kernel in kernels.kernels):
            task = known.get(workload) or new_task(workload)
            task = tasks[workload] = next((other for other in known.values() if other.serves(task)), task)
            known[task.workload] = task
        calls = dict.fromkeys(tasks.values(), 0)
        calls |= Counter(tasks[kernel.workload] for kernel in kernels.kernels if kernel.workload not in views)
        with self._changed:
            if all(contender.calls != calls for contender in self.contenders):
                self.tasks = known
                _introduce_twins(self.tasks.values())
                self.contenders = [*self.contenders, Contender(kernels, calls, tasks)]
            self._changed.notify_all()

    def close_entries(self) -> None:
        """No more policies will come, so slots may leave when nothing is left to gain."""
        with self._changed:
            self._expecting = False
            self._changed.notify_all()

    def narrow(self) -> None:
        """From now on only the leading policy is tuned."""
        self._narrowed = True

    def ranking(self) -> list[Contender]:
        """The surveyed policies, fastest first; one with a kernel that could not be timed cannot overtake the first."""
        first, *rivals = self.contenders
        if not first.is_surveyed or not all(task.chosen for task in first.calls):
            return [first]
        timed = [rival for rival in rivals if rival.is_surveyed and all(task.chosen for task in rival.calls)]
        return sorted([first, *timed], key=lambda contender: contender.cost * (1 if contender is first else _DOUBT))

    def take(self, urgent: Callable[[Task], bool], slot: object = None, *, rationing: bool = False) -> Task | bool:
        """The next task. Otherwise, after a short wait, whether there may yet be one.

        With `rationing`, a survey has to outbid the other rounds, unless the user has a rule or a pin for its kernel.
        """
        with self._changed:
            if task := self._next(urgent, slot, rationing):
                task.slots, task.last_slot = task.slots + 1, slot
                return task
            more = self._expecting or any(task.slots for task in self.tasks.values())
            if more:
                self._changed.wait(0.05)
            return more

    def give_back(self, task: Task, seconds: float) -> None:
        with self._changed:
            task.slots -= 1
            if not task.spent:
                self.surveys.append(seconds)
            task.spent += seconds
            task.spent_in_vain += seconds
            self._is_settled = not self._patient and self._has_stopped_gaining()
            self._changed.notify_all()

    def _has_stopped_gaining(self) -> bool:
        leader, now = self.ranking()[0], sum(task.timed for task in self.tasks.values())
        if not leader.is_surveyed:
            return False
        (gains := self._gains[leader]).append((now, leader.speedup))
        trials = now - gains[0][0]
        _, halfway = gains[bisect_left(gains, now - trials // 2, key=itemgetter(0)) - 1] if trials else gains[0]
        enough = max(_LEAST_TRIALS, _TRIALS_EACH * sum(task.tunable for task in leader.calls))
        return trials >= enough and leader.speedup < _WORTHWHILE * halfway

    def _next(self, urgent: Callable[[Task], bool], slot: object, rationing: bool) -> Task | None:
        for contender in self.contenders:
            waiting = [task for task in contender.calls if not task.surveyed and not task.slots]
            waiting = [task for task in waiting if not rationing or task.marks or urgent(task)]
            if waiting:
                return max(waiting, key=lambda task: contender.calls[task] * task.workload.dag.flops)
        weights = self._weights()
        wanted = next((task for task in weights if task.surveyed and not task.slots and urgent(task)), None)
        # A task's first round finds its roofline and its starts, which the next one needs.
        ready = [task for task in weights if task.surveyed and task.has_room and (task.rounds > 1 or not task.slots)]
        ready = [task for task in ready if weights[task] and not self._is_settled]
        promises = {
            task: weights[task] * _promise(task) * (1 if task.last_slot is slot else _ELSEWHERE) for task in ready
        }
        effort = _ROUND_SECONDS + 2 * self.survey_seconds
        for task in (task for task in weights if not task.surveyed and not task.slots):
            promises[task] = weights[task] * task.tunable * task.expected * _MOST_HEADROOM / effort
        return wanted or max(promises, key=promises.__getitem__, default=None)

    def _weights(self) -> dict[Task, float]:
        """How often each task's gain would count, discounted by how far behind its policy is."""
        ranking, weights = self.ranking(), dict[Task, float]()
        for contender in ranking[:1] if self._narrowed else ranking:
            gap = max(contender.cost / ranking[0].cost - 1, 0.0) if ranking[0].cost else 0.0
            if gap < 5 * _RIVAL_GAP:
                for task, count in contender.calls.items():
                    weights[task] = max(weights.get(task, 0.0), count * math.exp(-gap / _RIVAL_GAP))
        return weights


def _introduce_twins(tasks: Iterable[Task]) -> None:
    families = defaultdict[object, list[Task]](list)
    for task in tasks:
        families[main_work(task.workload)].append(task)
    for family in families.values():
        for task in family:
            task.twins = [other for other in family if other is not task][:_MOST_TWINS]


def _promise(task: Task) -> float:
    """The gain to expect from a second of search: it falls with the time spent, and faster with time spent in vain."""
    headroom = min(_MOST_HEADROOM, task.headroom)
    slots = task.slots + sum(twin.slots for twin in task.twins)
    effort = _ROUND_SECONDS * (1 + 2 * slots) + task.spent + task.spent_in_vain
    return (task.cost or math.inf) * headroom / effort
