"""Measures one schedule that a person is waiting for, ahead of any run's trials."""

from dataclasses import dataclass

from tilewright.errors import UserError
from tilewright.graph import Graph
from tilewright.measure.subjects import Subject, subjects
from tilewright.planning import candidates
from tilewright.planning.context import JOB_SECONDS, Context
from tilewright.planning.stored import has_weighed, starting_kernels, stored_plan
from tilewright.records.entries import Trial
from tilewright.schedule import Schedule
from tilewright.tensor import Workload
from tilewright.tuning.task import Task
from tilewright.tuning.trials import Trials


@dataclass(frozen=True)
class HandResult:
    trial: Trial
    best: Trial | None
    """The workload's best before this trial. The two were timed in turns."""
    is_news: bool = True
    """Whether any trial was made."""


def measure(
    context: Context, graph: Graph, workload: Workload, schedule: Schedule, rule: str | None = None
) -> HandResult:
    """Compiles, checks, times and records, under the `rule` that proposed it if no person did.

    Raises IllegalStep for a schedule that does not apply.
    """
    task, slot, made = Task(_subject(context, graph, workload)), context.slots()[0], list[Trial]()
    trials, records = Trials(context, slot, task, None, lambda _, trial: made.append(trial)), context.records
    with slot.timing(urgent=True):
        place = workload, context.target, context.threads
        first = next((x for x in candidates.starts.known(*place) or () if x.schedule == schedule), None)
        job = (candidates.described, *place, schedule, rule or candidates.HAND)
        candidate = first or slot.call(*job, timeout=JOB_SECONDS)
        trials.adopt_record()
        own = hold.picks.get(workload) if (hold := context.hold_of(graph)) else None
        if own and own.schedule != schedule and not has_weighed(context, workload, own):
            rival = slot.call(candidates.described, *place, own.schedule, own.rule, timeout=JOB_SECONDS)
            trials.run([rival], insisting=True)  # A project's schedule was timed elsewhere, and is the one to beat.
        best, failure = task.best, records.failure(workload, context.key, schedule.to_json())
        if failure and failure.status == "wrong" and not failure.is_stale:
            return HandResult(failure, best)
        if best and best.schedule == schedule.to_json():
            return HandResult(best, best, bool(made))
        trials.run([candidate], insisting=True)
    return HandResult(made[-1], best and records.trial(best.id))


def _subject(context: Context, graph: Graph, workload: Workload) -> Subject:
    for kernels in list(context.fusions(graph).values()) or [
        starting_kernels(context, graph, stored_plan(context, graph))
    ]:
        if subject := subjects(kernels).get(workload):
            context.records.register(workload, subject.label)
            return subject
    raise UserError(f"the model '{graph.name}' has no kernel {workload.hash[:8]}; select one of its kernels")
