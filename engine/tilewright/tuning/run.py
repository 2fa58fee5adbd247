"""Tunes a model for a budget of wall-clock seconds. One thread drives each slot; the work is done in workers."""

import contextlib
import math
import queue
import statistics
import threading
import time
from collections.abc import Callable, Generator
from dataclasses import replace

from tilewright.errors import UserError
from tilewright.graph import LAYOUTS, Graph, KernelGraph
from tilewright.measure.subjects import subjects
from tilewright.memory.limits import memory_limits
from tilewright.memory.views import never_called
from tilewright.planning.building import build_checked
from tilewright.planning.context import Context
from tilewright.planning.costs import total_cost
from tilewright.planning.picks import assemble
from tilewright.planning.pipeline import Planner, prepare
from tilewright.planning.plan import ModelSchedule
from tilewright.planning.stored import in_force, pinned, planned, starting_kernels, store_plan, stored_plan
from tilewright.records.entries import Run, Trial
from tilewright.rules.custom import marked_stages
from tilewright.tuning import end_to_end
from tilewright.tuning.events import Event, Finished, Improved, Notice, Progress, TrialEnded
from tilewright.tuning.rounds import Options, Round, Search
from tilewright.tuning.scheduler import Contender, Scheduler
from tilewright.tuning.task import Task
from tilewright.workers.clock import Clock, Halted
from tilewright.workers.faults import log_exception
from tilewright.workers.slots import Slot
from tilewright.workers.worker import DeviceLost, WorkerLost

_TICK_SECONDS = 0.1
_GRACE_SECONDS = 0.5
"""How long a job may run on after the search's time is up."""

_END_TO_END_OVERRUN = 0.02
"""A comparison of whole models that is later than this share of the budget is given up."""

_RIVALS_SHARE = 0.15
"""The share of the budget that surveying other layouts may take."""

_RIVALRY = 0.45
"""The share of the budget after which only the leading layout is tuned."""

_EXPORT_SECONDS, _STEP_SECONDS, _CHECK_SECONDS = 0.4, 0.005, 0.02
_EXPORT_BYTES_PER_SECOND, _SELF_TEST_FLOPS_PER_SECOND = 200e6, 2e10
_PREPARING_SHARE = 0.05
"""A run that exports nothing prepares for an export all the same, if that takes no more of the budget than this."""

_SURVEY_SHARE = 0.4
"""Every kernel is surveyed first if that takes no more than this share of the search's time."""

_MANY_KERNELS = 48
"""With fewer left, the heavy ones that came first say little about the rest, so the survey has its whole share."""

_LEAST_SHARE = 0.25
"""The share of the budget that the search has, however long the model takes to build."""


class Tuning:
    """One run. `pause`, `resume` and `stop` may be called from any thread."""

    def __init__(self, context: Context, graph: Graph, options: Options) -> None:
        self._context, self._graph, self._options = context, graph, options
        self._planner, self._clock = Planner(context, graph), Clock(options.started)
        self._slots = [replace(slot, clock=self._clock, seconds_left=self._seconds_left) for slot in context.slots()]
        self._scheduler = Scheduler(patient=options.patient)
        self._events: queue.SimpleQueue[Event | BaseException] = queue.SimpleQueue()
        self._deadline = self._earliest_end = options.budget
        self._activity = "Preparing"
        self._trials: list[int] = []
        self._notices: set[str] = set()
        self._abandoned = False
        self._waiting, self._prepared = threading.Event(), threading.Event()
        """Set once the slots wait for `_prepare_untimed`, and once it has ended."""

    def pause(self) -> None:
        self._clock.pause()

    def resume(self) -> None:
        self._clock.resume()

    def stop(self) -> None:
        """Abandons the jobs in flight. The events go on until `Finished`."""
        self._clock.stop()
        for slot in self._slots:
            slot.interrupt()

    def events(self) -> Generator[Event]:
        """Runs the tuning. Closing the iterator ends it at once, with every trial kept."""
        director = self._thread(self._direct)
        told, shown, last_shown = 0.0, None, 0.0
        try:
            while True:
                with contextlib.suppress(queue.Empty):
                    event = self._events.get(timeout=max(0.0, told + _TICK_SECONDS - time.monotonic()))
                    if isinstance(event, BaseException):
                        raise event
                    if isinstance(event, Finished):
                        yield from (self._progress(self._leader()), event)
                        return
                    yield event
                if (now := time.monotonic()) >= told + _TICK_SECONDS:
                    told, leader = now, self._leader()
                    if leader and now > last_shown + 0.5 and leader.cost != shown and (plan := leader.plan()):
                        shown, last_shown = leader.cost, now
                        yield Improved(plan)
                    yield self._progress(leader)
        finally:
            self._abandoned = True
            while director.is_alive():
                self.stop()
                director.join(_TICK_SECONDS)

    def _thread(self, work: Callable[[], None]) -> threading.Thread:
        def guarded() -> None:
            try:
                work()
            except Halted:
                pass
            except BaseException as error:
                self._events.put(error)
                self.stop()

        thread = threading.Thread(target=guarded, name="tilewright-tuning", daemon=True)
        thread.start()
        return thread

    def _leader(self) -> Contender | None:
        leader = self._scheduler.ranking()[0] if self._scheduler.contenders else None
        return leader if leader and leader.is_surveyed else None

    def _progress(self, leader: Contender | None) -> Progress:
        spent = {workload.form: task.spent for workload, task in self._scheduler.tasks.items()}
        cost, clock = leader.cost if leader else None, self._clock
        return Progress(
            clock.elapsed, self._options.budget, self._activity, len(self._trials), cost, spent, clock.paused
        )

    def _seconds_left(self) -> float:
        """Of work on a quiet machine. However short the budget, a run makes one trial."""
        left = (self._deadline - self._clock.elapsed) / self._context.slowdown
        return left if left > 0 or self._trials or self._leader() else 0.0

    def _is_over(self) -> bool:
        return self._seconds_left() < 0

    def _report(self, message: str) -> None:
        if message not in self._notices:
            self._notices.add(message)
            self._events.put(Notice(message))

    def _committed(self, task: Task, trial: Trial) -> None:
        self._trials.append(trial.id)
        self._events.put(TrialEnded(trial, self._clock.elapsed))
        if trial.status == "wrong":
            self._report(f"a schedule of {task.subject.label} gave a wrong result; it is recorded and never used")

    def _direct(self) -> None:
        context, options = self._context, self._options
        stored = stored_plan(context, self._graph)
        self._enter(starting_kernels(context, self._graph, stored), self._report)
        for workload, task in self._scheduler.tasks.items():
            task.planned = planned(context, stored, workload)
        run = context.records.begin_run(Run(self._graph.name, context.target.name, context.key, options.budget))
        exhausted = self._search(Search(context, self._scheduler, run.id, options, self._committed, self._report))
        first, (plan, speedup) = self._scheduler.contenders[0], self._conclude()
        timed = first.is_surveyed and all(task.first_cost for task in first.calls)
        best = total_cost(context, plan) if plan else None
        # Kernels gain more alone than in their model, so the race of whole models counts where there was one.
        start = best * speedup if best and speedup else first.first_cost if timed else None
        run = replace(run, ended=time.time(), first_seconds=start, best_seconds=best)
        context.records.end_run(run, run.first_seconds, run.best_seconds)
        if not self._abandoned:
            reason = "stopped" if self._clock.stopped else "roofline" if exhausted else "budget"
            self._activity = "Finishing"
            planner, reserved = self._planner, self._export_seconds()
            if reserved and not (options.exporting or self._clock.stopped):
                with contextlib.suppress(UserError):  # The export will say so.
                    prepare(planner)
            self._events.put(Finished(planner.schedule(), run, len(self._trials), reason, reserved * options.exporting))

    def _enter(self, kernels: KernelGraph, report: Callable[[str], None]) -> None:
        found, limits = subjects(kernels), memory_limits(kernels, self._context.target, self._context.threads)
        marks, only = marked_stages(kernels, self._options.rules, report), self._options.only
        views = never_called(kernels, self._context.target)
        self._scheduler.enter(
            kernels, lambda w: Task(found[w], limits.get(w), marks[w], not only or w.hash in only), views
        )

    def _search(self, search: Search) -> bool:
        """Runs the slots until their time is up. Returns whether they had nothing left to gain before that."""
        self._activity, began = "Timing first schedules", self._clock.elapsed
        search.pins = in_force(self._context, self._graph)
        threads = [self._thread(lambda slot=slot: self._drive(slot, search)) for slot in self._slots]  # type: ignore[misc]
        widened, least = False, _LEAST_SHARE * (self._options.budget - began)
        self._earliest_end = began + least
        while alive := [thread for thread in threads if thread.is_alive()]:
            if self._waiting.is_set() and not self._prepared.is_set():
                self._prepare_untimed()
                self._earliest_end = self._clock.elapsed + least
                self._set_deadline()
                self._prepared.set()
            self._set_deadline()
            if not widened and self._scheduler.contenders[0].is_surveyed and not self._clock.stopped:
                widened, self._activity = True, "Searching"
                self._enter_rivals(self._clock.elapsed - began)
                self._scheduler.close_entries()
            if self._clock.elapsed > _RIVALRY * self._options.budget:
                self._scheduler.narrow()
            if self._clock.stopped or (self._is_over() and self._clock.elapsed > self._deadline + _GRACE_SECONDS):
                for slot in self._slots:
                    slot.interrupt()
                alive[0].join(_TICK_SECONDS)
                if search.in_custom_rules.issuperset(alive):
                    break
            else:
                search.pins = in_force(self._context, self._graph)
                alive[0].join(_TICK_SECONDS)
        for task in self._scheduler.tasks.values():
            task.surveyed |= task.best is not None  # The end may have come between its time and its other trials.
        return not self._is_over()

    def _set_deadline(self) -> None:
        reserve = self._end_to_end_seconds() + self._reserve_after_comparing()
        self._deadline = max(self._options.budget - reserve, self._earliest_end)

    def _survey_is_too_long(self) -> bool:
        left = sum(not (task.surveyed or task.slots) for task in self._scheduler.contenders[0].calls)
        if left < _MANY_KERNELS and self._clock.elapsed < _SURVEY_SHARE * self._deadline:
            return False
        seconds = left * self._scheduler.survey_seconds / max(1, len(self._slots))
        return seconds > max(0.0, _SURVEY_SHARE * (self._deadline - self._clock.elapsed))

    def _prepare_untimed(self) -> None:
        """Does now what the end of the run would have to do for the kernels that it may never time.

        Then no time is kept back on a guess, and their surveys find the work done.
        """
        context, first = self._context, self._scheduler.contenders[0]

        def heed(_done: int, _total: int) -> None:
            self._clock.wait_while_paused()
            if self._clock.stopped:
                raise Halted

        self._activity, self._deadline = "Scheduling the other kernels", math.inf
        with contextlib.suppress(Halted):
            picks = assemble(context, self._graph, heed, first.kernels).picks
            errors = [task.cost / task.best.predicted for task in first.calls if task.best and task.best.predicted]
            scale = statistics.median(errors or [1.0])
            for task in first.calls:
                task.expected = picks[task.workload].recorded or scale * picks[task.workload].predicted
            if self._options.exporting:
                self._activity = "Compiling and checking the other kernels"
                untimed = {workload: picks[workload] for workload, task in first.tasks.items() if not task.surveyed}
                build_checked(context, ModelSchedule(first.kernels, untimed), heed)
        self._activity = "Searching"
        self._scheduler.surveys.clear()  # Those to come have less to do.

    def _drive(self, slot: Slot, search: Search) -> None:
        while True:
            slot.checkpoint()
            rationing = self._survey_is_too_long()
            if (rationing or self._waiting.is_set()) and not self._prepared.is_set():
                self._waiting.set()
                self._prepared.wait(_TICK_SECONDS)
                continue
            task = self._scheduler.take(search.is_urgent, slot, rationing=rationing)
            if task is False:
                return None
            if isinstance(task, Task):
                start = self._clock.elapsed
                try:
                    slot.recycle()
                    Round(search, slot, task).play()
                except DeviceLost as lost:
                    return self._give_up(slot, lost)
                except WorkerLost as lost:
                    log_exception("a round of trials", lost)
                    self._report(f"{lost}; its trial was dropped")
                finally:
                    self._scheduler.give_back(task, self._clock.elapsed - start)

    def _give_up(self, slot: Slot, lost: DeviceLost) -> None:
        self._slots = [other for other in self._slots if other is not slot]
        if not self._slots:
            raise UserError(f"{lost}; every finished trial is kept, so tune again to go on from them") from lost
        self._report(f"{lost}; the run goes on without it")

    def _enter_rivals(self, survey_seconds: float) -> None:
        """Other layouts, as far as the budget allows. They would drop the user's pins and choice of kernels."""
        first = self._scheduler.contenders[0]
        if self._options.only or pinned(self._context, self._graph, first.kernels):
            return
        if not (self._context.setup.device.exact or self._end_to_end_seconds()):
            return  # nothing would tell a better layout from a quieter moment
        affordable = int(_RIVALS_SHARE * self._options.budget / max(survey_seconds, 1e-3))
        for layout in [layout for layout in LAYOUTS if layout != first.kernels.layout][:affordable]:
            if not self._clock.stopped:
                self._enter(self._context.kernels(self._graph, layout), lambda _: None)

    def _end_to_end_seconds(self) -> float:
        return end_to_end.seconds_needed(self._context, self._scheduler.ranking()[0], self._options.budget)

    def _reserve_after_comparing(self) -> float:
        return (_TICK_SECONDS + _GRACE_SECONDS / 2) * self._context.slowdown + self._export_seconds()

    def _export_seconds(self) -> float:
        """What an export takes once its tasks' own kernels are compiled, and the untimed ones checked."""
        leader = self._scheduler.ranking()[0]
        weights = sum(count * (task.chosen_bytes or task.workload.dag.bytes) for task, count in leader.calls.items())
        seconds = _EXPORT_SECONDS + _STEP_SECONDS * len(leader.tasks) + weights / _EXPORT_BYTES_PER_SECOND
        seconds += _CHECK_SECONDS * sum(task.surveyed for task in leader.tasks.values())
        seconds += sum(node.dag.flops for node in self._graph.nodes) / _SELF_TEST_FLOPS_PER_SECOND
        seconds = seconds * self._context.slowdown + leader.load_seconds
        others = (task for workload, task in leader.tasks.items() if workload != task.workload)
        seconds += sum(task.build_seconds for task in others) / max(1, len(self._slots))
        is_cheap = leader.is_surveyed and seconds < _PREPARING_SHARE * self._options.budget
        return seconds if self._options.exporting or is_cheap else 0.0

    def _conclude(self) -> tuple[ModelSchedule | None, float | None]:
        """Stores the best plan. There is none if some kernel was never timed: the records then speak for themselves."""
        ranking, holder = self._scheduler.ranking(), self._scheduler.contenders[0]
        plan = end_to_end.presumed(self._context, ranking, holder).plan()
        speedup = None
        if plan is None:
            return None, None
        if self._slots and not self._clock.stopped and self._end_to_end_seconds():
            self._activity, end = "Comparing whole models", self._options.budget - self._reserve_after_comparing()
            latest = end + max(_GRACE_SECONDS, _END_TO_END_OVERRUN * self._options.budget)
            slots = [replace(old, seconds_left=lambda: latest - self._clock.elapsed) for old in self._slots]
            self._slots = self._slots + slots
            try:
                plan, speedup = end_to_end.decide(self._context, slots, ranking, holder, end)
            except Halted:
                pass
            except Exception as error:
                log_exception("comparing whole models", error)
                cause = error if isinstance(error, UserError | WorkerLost) else repr(error)
                self._report(f"whole models could not be compared, so each kernel keeps its best trial: {cause}")
        store_plan(self._context, self._graph, plan)
        return plan, speedup
