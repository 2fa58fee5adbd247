"""A trial: build a candidate, run and judge it beside the incumbent, and record what came of it."""

import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from tilewright.devices.device import TooLarge
from tilewright.measure.jobs import Compiled
from tilewright.measure.runner import Failed, Runner, Timing, guarded
from tilewright.planning.candidates import described
from tilewright.planning.context import JOB_SECONDS, Context
from tilewright.planning.picks import best_record
from tilewright.planning.space import Candidate, digest_of
from tilewright.records.entries import OK, Trial
from tilewright.schedule import Schedule
from tilewright.tuning.cost_model import features_text
from tilewright.tuning.task import Task
from tilewright.workers.faults import log_fault
from tilewright.workers.slots import Slot

COMPILE_SECONDS = 20.0
RUN_SECONDS = 5.0
"""A candidate's time-outs, which grow for a kernel that is known to take long."""

_TURN_SECONDS = 0.3
"""The cores are given up this often while a batch is timed, so that a hand edit or a pause need not wait."""

Told = Callable[[Task, Trial], None]
"""Hears of each trial once it is committed, in the thread of its slot."""


class Trials:
    """Those of one task on one slot. A crash, a hang or a wrong result costs one."""

    def __init__(self, context: Context, slot: Slot, task: Task, run: int | None, told: Told) -> None:
        self._context, self._slot, self._task, self._run, self._told = context, slot, task, run, told
        self._runner = Runner(slot, context.setup, task.subject)
        self._loaded: dict[int, Compiled] = {}
        """By the ids of their trials."""
        self._spellings: dict[str, Any] = {}

    def run(self, candidates: Iterable[Candidate], *, insisting: bool = False) -> None:
        """Unless it is `insisting`, it passes over code that has been timed, or that the device has no room for."""
        batch: list[tuple[Candidate, Compiled]] = []
        for candidate in candidates:
            compiled = self._build(candidate, insisting)
            # A schedule from outside the space is timed anyway, so that its author sees how it did.
            if compiled and (insisting or candidate.is_given or compiled.code not in self._task.codes):
                self._task.codes.add(compiled.code)
                batch.append((candidate, compiled))
            if len(batch) >= self._slot.batch:
                self._judge_all(batch)
        self._judge_all(batch)

    def _build(self, candidate: Candidate, insisting: bool) -> Compiled | None:
        task = self._task
        try:
            seconds = COMPILE_SECONDS + 4 * (task.build_seconds + task.load_seconds)
            compiled = self._runner.load(candidate.schedule, seconds, lasting=task.best is None)
        except Failed as failure:
            self._record(candidate, failure)
            return None
        except TooLarge:
            if insisting or task.best is None:
                raise
            return None
        task.build_seconds = compiled.build_seconds
        self._context.compiles.append((compiled.build_seconds, compiled.build_cpu_seconds))
        return compiled

    def _judge_all(self, batch: list[tuple[Candidate, Compiled]]) -> None:
        """Empties the batch."""
        if batch and self._task.best:
            self._incumbent(self._task.best)  # Else it would be loaded while others wait for the cores.
        resuming = False
        while batch:
            # If it did not jump the queue, this core would idle through another slot's next compilation.
            with self._slot.timing(urgent=resuming):
                resuming, until = True, time.monotonic() + _TURN_SECONDS
                while batch and time.monotonic() < until:
                    self._judge(*batch.pop(0))

    def _judge(self, candidate: Candidate, compiled: Compiled) -> None:
        best, seconds = self._task.best, self._run_seconds(self._task.best, candidate.predicted)
        rival, to_beat = (self._incumbent(best), best.seconds) if best else (None, None)
        try:
            timing = self._runner.measure(compiled, rival, to_beat, seconds)
        except Failed as failure:
            self._record(candidate, failure, compiled)
            return
        if best and timing.incumbent and timing.incumbent != best.seconds:
            self._task.retimed(self._context.records.retime(best, timing.incumbent))
        self._record(candidate, timing, compiled)

    def _record(self, candidate: Candidate, result: Timing | Failed, compiled: Compiled | None = None) -> None:
        context, task = self._context, self._task
        schedule = self._spellings.get(candidate.digest, candidate.stored)
        details: dict[str, Any] = {"unit": context.setup.device.unit}
        if compiled:
            details |= {"constant_bytes": compiled.constant_bytes, "code": compiled.code, "weights": compiled.weights}
        if isinstance(result, Timing):
            trial = Trial(task.workload, context.key, schedule, OK, result.cost)
            details |= {"turns": result.turns, "features": features_text(candidate)}
        else:
            trial = Trial(task.workload, context.key, schedule, result.status, error=result.reason[:2000])
            if result.status in ("wrong", "crashed"):
                log_fault(f"{result.status} trial of {task.subject.label}: {result.reason}\n{schedule}")
        trial = replace(trial, predicted=candidate.predicted or None, rule=candidate.rule, choices=candidate.choices)
        trial = replace(trial, scratch_bytes=compiled.scratch_bytes if compiled else 0, details=details, run=self._run)
        trial = context.records.add(trial)
        if compiled and isinstance(result, Timing) and result.wins:  # No other has met harsh inputs.
            self._offer(trial, compiled)
        task.remember(trial)
        self._told(task, trial)

    def adopt_record(self) -> None:
        """Takes the fastest record as the incumbent: an earlier run's, a hand edit's, or another program's."""
        task = self._task
        while record := best_record(self._context, self._slot, task.workload, task.memory_limit):
            if record.is_stale:
                self.retry(record)
            elif task.best and (record.id == task.best.id or (record.seconds or 0) >= (task.best.seconds or 0)):
                return
            elif compiled := self.verify(record):
                if all(entry.trial.id != record.id for entry in task.entries):
                    task.remember(record)
                self._offer(record, compiled)
                return

    def verify(self, stored: Trial) -> Compiled | None:
        """Checks a record before it is used: it may have had another model's weights, or never met harsh inputs."""
        schedule = self._schedule_of(stored)
        try:
            compiled = self._runner.load(schedule, JOB_SECONDS, lasting=True)
            self._runner.check(compiled, self._run_seconds(stored, 1))
        except Failed as failure:
            self._record(Candidate(schedule, stored.rule, {}, 0.0, ()), failure)
            return None
        return compiled

    def retry(self, stale: Trial) -> None:
        """A new trial of a schedule that another compiler timed."""
        schedule, context = self._schedule_of(stale), self._context
        job = (described, self._task.workload, context.target, context.threads, schedule, stale.rule)
        try:
            candidate = guarded(self._slot, *job, seconds=COMPILE_SECONDS)
            self.run([replace(candidate, choices=stale.choices or candidate.choices)], insisting=True)
        except Failed as failure:
            self._record(Candidate(schedule, stale.rule, stale.choices, 0.0, ()), failure)

    def _offer(self, trial: Trial, compiled: Compiled) -> None:
        if self._task.offer(trial):
            self._loaded[trial.id], self._task.load_seconds = compiled, compiled.load_seconds

    def _incumbent(self, best: Trial) -> Compiled:
        if best.id not in self._loaded:
            self._loaded[best.id] = self._runner.load_incumbent(Schedule.from_json(best.schedule))
        return self._loaded[best.id]

    def _schedule_of(self, stored: Trial) -> Schedule:
        """A new verdict must be found under the stored text, however another release spelled the steps."""
        schedule = Schedule.from_json(stored.schedule)
        self._spellings[digest_of(schedule.to_json())] = stored.schedule
        return schedule

    def _run_seconds(self, known: Trial | None, predicted: float) -> float:
        if known and known.seconds and self._context.setup.device.unit == "seconds":
            return RUN_SECONDS + 60 * known.seconds
        return 4 * RUN_SECONDS + 200 * predicted
