"""One round on one workload: choose some candidates, and give each a trial."""

import math
import random
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from tilewright.compiler_digest import compiler_digest
from tilewright.devices.device import TooLarge
from tilewright.measure.runner import Failed, Untestable, guarded
from tilewright.memory.limits import MemoryLimit
from tilewright.planning import candidates, low_memory
from tilewright.planning.context import JOB_SECONDS, Context
from tilewright.planning.neighbours import nearest
from tilewright.planning.picks import has_failed, openings
from tilewright.planning.space import Candidate, digest_of
from tilewright.planning.stored import in_force, pins_of
from tilewright.records.entries import OK, Pin, Trial
from tilewright.rules.custom import Annotations, Report, custom_schedules
from tilewright.schedule import Schedule
from tilewright.targets import Target
from tilewright.tensor import Workload
from tilewright.tuning import evolution, roofline
from tilewright.tuning.learner import Learner
from tilewright.tuning.scheduler import Scheduler
from tilewright.tuning.task import Task
from tilewright.tuning.trials import Told, Trials
from tilewright.variants.variant import DIRECT, variant_families
from tilewright.workers.faults import log_fault
from tilewright.workers.slots import Slot
from tilewright.workers.worker import Result

_ROUND_TRIALS = 8
_BREEDING_SHARE, _MOST_BREEDING_SECONDS = 0.06, 0.5
"""Of the time that a kernel's trials take: the dearer they are, the more it pays to choose them well."""

_ELITES = 5
_RESUMED_TRIALS = 200
_KNOWN_WORKLOADS = 300
_PROBING_SHARE = 0.01
"""The share of its time that a run may give to measuring the peaks again."""

_REPEAT_PENALTY = 1.1
_HOPELESS = 1.5
"""A start that the analytic model puts this far behind the best one is left out of the first round."""


@dataclass(frozen=True)
class Options:
    budget: float
    started: float = field(default_factory=time.monotonic)
    """When the budget began, by `time.monotonic`."""
    exporting: bool = False
    """Whether to leave time for an export."""
    only: frozenset[str] = frozenset()
    """The hashes of the workloads to search; empty for all."""
    rules: Annotations = field(default_factory=dict)
    baseline: Callable[..., list[Candidate]] | None = None
    """For comparisons: it proposes in place of `evolve`, with no cost model and no help from other kernels."""
    seed: int | None = None
    patient: bool = False
    """For comparisons: it goes on with kernels that have stopped gaining."""


class Search:
    """What all the rounds of a run share. Its `run` is the id that their trials carry."""

    def __init__(
        self, context: Context, scheduler: Scheduler, run: int, options: Options, told: Told, report: Report
    ) -> None:
        self.context, self.scheduler, self.run, self.told, self.report = context, scheduler, run, told, report
        self.propose, self.guided = options.baseline or evolution.evolve, options.baseline is None
        self.rng, self.learner = random.Random(options.seed), Learner(context, report)
        self.known = context.records.workloads(context.key)[-_KNOWN_WORKLOADS:]
        self.pins = in_force(context)
        self.next_probe = 0.0
        self.in_custom_rules = set[threading.Thread]()
        """Nothing interrupts the user's own code, so these are the only threads that a run ends without."""

    def custom_schedules(self, task: Task) -> list[tuple[Schedule, str]]:
        if not task.marks:
            return []
        self.in_custom_rules.add(thread := threading.current_thread())
        try:
            return custom_schedules(task.workload, task.marks, self.context.target, self.report)
        finally:
            self.in_custom_rules.remove(thread)

    def is_urgent(self, task: Task) -> bool:
        """Whether there is something to try that is likelier to count than a round of search."""
        return bool(self.new_pins(task) or self.news_for(task))

    def news_for(self, task: Task) -> list[Trial]:
        """The gains of its twins' finished rounds."""
        told = (twin.news for twin in task.twins if self.guided and not twin.slots)
        found = [news for news in told if news and news.choices and news.id not in task.borrowed]
        return found if found and task.has_room else []

    def new_pins(self, task: Task) -> list[Pin]:
        return [pin for pin in pins_of(task.workload, self.pins) if pin not in task.pins_tried]


class Round:
    def __init__(self, search: Search, slot: Slot, task: Task) -> None:
        self._search, self._slot, self._task = search, slot, task
        self._context = context = search.context
        self._place = task.workload, context.target, context.threads
        self._trials = Trials(context, slot, task, search.run, search.told)

    def play(self) -> None:
        search, task = self._search, self._task
        try:
            if not task.surveyed:
                self._survey()
            elif news := search.news_for(task):
                self._follow_twins(news)
            elif not search.new_pins(task):
                self._explore()
            self._follow_pins()
        except (Untestable, TooLarge) as error:
            task.tunable = False
            task.pins_tried += search.new_pins(task)
            cause = f"{task.subject.label} cannot be tried: {error}" if isinstance(error, TooLarge) else error
            search.report(f"{cause}; it keeps its first schedule")
        task.surveyed = True

    def _survey(self) -> None:
        """Finds an incumbent, and tries what no later round might get to: the user's rules, and the nearest shape."""
        task, records, key = self._task, self._context.records, self._context.key
        records.register(task.workload, task.subject.label)
        if task.memory_limit is None:  # Under one, most records may be no use as parents.
            stored = records.latest(task.workload, key, _RESUMED_TRIALS)
            fastest = records.best(task.workload, key, 2 * _ELITES, current=True)
            for trial in {trial.id: trial for trial in (*reversed(stored), *fastest)}.values():
                if not trial.is_stale:
                    task.remember(trial)
        self._trials.adopt_record()
        if task.planned and (planned := records.find(task.workload, key, task.planned)):
            self._retry(planned)
        if task.best is None and task.memory_limit:
            self._start_within(task.memory_limit)
        if task.best is None:
            for candidate in openings(self._context, self._slot, task.workload):
                task.seen.discard(candidate.digest)
                self._try([candidate], again=True)
                if task.best:
                    break
            # When time is short, that waits for a round.
            if self._search.guided and task.tunable and not task.expected:
                self._try(self._borrow(self._search.known))
        self._try(
            self._job(candidates.completed, schedule, rule, blame=f"a schedule of rule {rule} cannot be used")
            for schedule, rule in self._search.custom_schedules(task)
        )

    def _start_within(self, limit: MemoryLimit) -> None:
        """Where no schedule is found to keep to the memory limit, it grows to what the smallest one takes."""
        excess, candidate = self._job(low_memory.best_within, limit) or (0, None)
        self._task.memory_limit = limit.more(excess)
        self._try([candidate], again=True)
        if self._task.best is None:
            self._task.memory_limit = None

    def _retry(self, stale: Trial) -> None:
        """Times a good trial of another compiler again, if this one has not tried it and it still applies."""
        if not (stale.status == OK and self._is_untried(stale.schedule)):
            return
        if self._call(candidates.replays, self._task.workload, stale.schedule):
            schedule = Schedule.from_json(stale.schedule)
            if self._task.claim(digest_of(schedule.to_json())) and self._fits(schedule):
                self._trials.retry(stale)

    def _explore(self) -> None:
        search, task, context = self._search, self._task, self._context
        self._trials.adopt_record()
        task.rounds += 1
        if task.rounds == 1:
            for stale in context.records.best(task.workload, context.key, _ELITES, not_by=[compiler_digest()]):
                self._retry(stale)
            starts = self._job(candidates.starts) or []
            variants = {start.schedule.variant for start in starts} or {DIRECT}
            task.least_flops = self._call(roofline.least_flops, task.workload, context.target, variants) or 0.0
            lost = {niche for twin in task.twins for niche in twin.lost_structures()}
            task.starts = [start for start in starts if evolution.structure_of(start.choices) not in lost]
        self._find_floor()
        if not task.has_room:
            return
        chosen = list[Candidate]()
        if search.guided:
            chosen = self._borrow([*search.scheduler.tasks, *(search.known if task.expected else ())])
            chosen += _first_round(task, context.target)[: _ROUND_TRIALS - len(chosen)] if task.rounds == 1 else []
        if len(chosen) < _ROUND_TRIALS // 2:
            if search.guided:
                search.learner.refresh(self._slot, search.scheduler.tasks.values())
            chosen += self._job(search.propose, self._request(_ROUND_TRIALS - len(chosen))) or []
        before = task.timed
        self._try(chosen)
        task.barren_rounds = 0 if task.timed > before else task.barren_rounds + 1

    def _find_floor(self) -> None:
        """A kernel that seems to be at its roofline may only show that the peaks were measured at a busy moment."""
        search, context, tasks, start = self._search, self._context, [self._task], time.monotonic()
        if self._task.is_at_roofline and self._task.floor_is_doubtful and start > search.next_probe:
            search.next_probe, tasks = math.inf, list(search.scheduler.tasks.values())
            try:
                context.peaks(self._slot, again=True)
            finally:
                search.next_probe = start + (time.monotonic() - start) / _PROBING_SHARE
        peaks = context.peaks(self._slot)
        for task in tasks:
            if peaks and task.least_flops is not None:
                work = task.workload, task.least_flops, task.subject.footprint
                task.floor_is_doubtful = not context.setup.device.exact
                task.floor = roofline.floor(*work, peaks, context.target, context.threads)

    def _borrow(self, others: Iterable[Workload]) -> list[Candidate]:
        """The best choices of the nearest workloads, where they are news."""
        records, key = self._context.records, self._context.key
        near = nearest(self._task.workload, others)[:2]
        return self._transferred(t for w in near for t in records.best(w, key, current=True) or records.best(w, key))

    def _transferred(self, trials: Iterable[Trial]) -> list[Candidate]:
        new = [trial for trial in trials if trial.choices and trial.id not in self._task.borrowed]
        self._task.borrowed.update(trial.id for trial in new)
        return list(filter(None, (self._job(candidates.transferred, trial.workload, trial.choices) for trial in new)))

    def _follow_twins(self, news: list[Trial]) -> None:
        """A gain that came from a twin is no news to the others: they have it from the same source."""
        own = self._task.news
        self._try(self._transferred(news))
        self._task.news = own

    def _follow_pins(self) -> None:
        """Times the user's seeds and pin, each once. A pinned kernel is no longer searched."""
        task, context = self._task, self._context
        for pin in self._search.new_pins(task):
            task.pins_tried.append(pin)
            blame = f"a pinned or seeded schedule of {task.subject.label} cannot be used"
            self._try([self._job(candidates.hand_made, pin.schedule, pin.rule, blame=blame)])
        pins = (pin for pin in pins_of(task.workload, self._search.pins) if not pin.seed)
        found = (context.records.find(task.workload, context.key, pin.schedule) for pin in pins)
        timed = (trial for trial in found if trial and trial.status == OK and not trial.is_stale)
        task.pin = next((trial for trial in timed if not has_failed(context, task.workload, trial.schedule)), None)

    def _request(self, count: int) -> evolution.Request:
        task = self._task
        with task.lock:
            least = min((entry.trial.predicted for entry in task.entries if entry.trial.predicted), default=1.0)
            seen = frozenset(task.seen)
        task.starts = [start for start in task.starts if start.digest not in seen]
        seconds = min(_BREEDING_SHARE * count * task.spent / max(1, task.timed), _MOST_BREEDING_SECONDS)
        wanted = (count, seconds, self._search.rng.getrandbits(64))
        return evolution.Request(*wanted, seen, task.elites(_ELITES), task.starts, self._search.learner.trees, least)

    def _try(self, chosen: Iterable[Candidate | None], *, again: bool = False) -> None:
        """Those that are new. The user's own schedules are timed whatever they take."""
        new = (x for x in chosen if x and self._task.claim(x.digest) and self._is_untried(x.stored, again))
        self._trials.run(
            candidate for candidate in new if candidate.rule == candidates.HAND or self._fits(candidate.schedule)
        )

    def _fits(self, schedule: Schedule) -> bool:
        return not (self._task.memory_limit and self._job(low_memory.excess, self._task.memory_limit, schedule))

    def _is_untried(self, schedule: Any, again: bool = False) -> bool:
        """By this compiler. A wrong result on other threads or another device settles it too, even for `again`."""
        key = self._context.key
        trials = (t for t in self._context.records.history(self._task.workload, key, schedule) if not t.is_stale)
        return not any(trial.status == "wrong" or (trial.key == key and not again) for trial in trials)

    def _job(self, job: Callable[..., Result], *arguments: Any, blame: str = "") -> Result | None:
        return self._call(job, *self._place, *arguments, blame=blame)

    def _call(self, job: Callable[..., Result], *arguments: Any, blame: str = "") -> Result | None:
        """A job that fails is reported, and the search goes on without its result."""
        try:
            return guarded(self._slot, job, *arguments, seconds=JOB_SECONDS)
        except Failed as failure:
            if failure.status == "crashed":
                log_fault(f"a search step crashed: {failure.reason}")
            self._search.report(f"{blame or 'a search step failed'}: {failure.reason}")
            return None


def _first_round(task: Task, target: Target) -> list[Candidate]:
    """The analytic model compares like with like best, so other algorithms come before other sizes of one."""
    turns, order, families = Counter[object](), [], variant_families(task.workload, target)
    for start in (start for start in task.starts if start.predicted < _HOPELESS * task.starts[0].predicted):
        kind = families[start.schedule.variant], evolution.structure_of({**start.choices, "variant": ""})
        turns[kind] += 1
        order.append((start.predicted * _REPEAT_PENALTY ** turns[kind], start))
    order.sort(key=lambda entry: entry[0])
    return [start for _, start in order if start.digest not in task.seen]
