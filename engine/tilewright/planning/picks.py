"""Picking a schedule for each kernel, from pins, stored plans, records and first schedules."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from tilewright.compiler_digest import compiler_digest
from tilewright.errors import UserError
from tilewright.graph import Graph, KernelGraph
from tilewright.memory.limits import MemoryLimit
from tilewright.planning.candidates import PLAIN, described, replays, start_like, starts
from tilewright.planning.context import Context, Fault, answer
from tilewright.planning.kept import Hold
from tilewright.planning.low_memory import excess
from tilewright.planning.neighbours import ranked_work
from tilewright.planning.plan import ModelSchedule, Pick, calls
from tilewright.planning.space import Candidate
from tilewright.planning.stored import has_weighed, pinned, planned, starting_kernels, stored_plan
from tilewright.records.entries import OK, StoredPlan, Trial
from tilewright.schedule import Schedule
from tilewright.tensor import Workload
from tilewright.workers.faults import log_exception, log_fault
from tilewright.workers.pool import Progress, spread
from tilewright.workers.slots import Slot
from tilewright.workers.worker import WorkerLost

_RECORDS_TRIED = (4, 256)
_FALLBACKS = 5
_CONTEXT_GAIN = 1.25
"""A stored plan's choice that is slower than this beside the best record was made under a limit of memory."""


def assemble(
    context: Context, graph: Graph, progress: Progress | None = None, kernels: KernelGraph | None = None
) -> ModelSchedule:
    """The best plan that is known without a new trial. It may not fit the pools: `fitting` sees to that."""
    stored = stored_plan(context, graph)
    kernels = kernels or starting_kernels(context, graph, stored)
    pins, workloads, first_of = pinned(context, graph, kernels), list(calls(kernels)), dict[object, Workload]()
    like = {x: first for x in workloads if (first := first_of.setdefault(ranked_work(x), x)) is not x}

    hold = context.hold_of(graph)

    def pick(slot: Slot, workload: Workload) -> Pick:
        own = hold.picks.get(workload) if hold else None
        if hold and own and (own.origin == "pin" or workload not in pins):
            if kept := _kept_pick(context, slot, workload, hold, stored):
                return kept
            pins.pop(workload, None)
        pin = _pin_pick(context, slot, workload, pins[workload].schedule) if workload in pins else None
        return pin or _record_pick(context, slot, workload, stored) or _first_pick(context, slot, workload, like)

    order = sorted(workloads, key=like.__contains__)  # so that a ranking is in the cache before it is borrowed
    found = dict(zip(order, spread(context.workers.slots(), pick, order, progress), strict=True))
    picks = {workload: found[workload] for workload in workloads}
    as_timed = stored is not None and stored.document.get("compiler") == compiler_digest()
    as_timed = as_timed and all(pick.origin == "plan" and pick.measured for pick in picks.values())
    if kept := context.as_kept(ModelSchedule(kernels, picks)):
        return ModelSchedule(kernels, picks, kept.latency.value if all(x.measured for x in picks.values()) else None)
    as_timed = as_timed and not (hold and any(picks.get(workload) is own for workload, own in hold.picks.items()))
    return ModelSchedule(kernels, picks, stored.seconds if stored and as_timed else None)


def best_record(
    context: Context, slot: Slot, workload: Workload, memory_limit: MemoryLimit | None = None
) -> Trial | None:
    """The fastest trial that fits, still replays, and has not failed since.

    It may be stale. Once another compiler's best schedule has been timed again, its other times count no more.
    """
    outdated: list[str] = []
    while (
        (best := _fastest(context, slot, workload, memory_limit, outdated))
        and best.is_stale
        and _was_retimed(context, best)
    ):
        outdated.append(best.compiler)
    return best


def _was_retimed(context: Context, stale: Trial) -> bool:
    return any(
        (trial.key, trial.status) == (stale.key, OK)
        and trial.compiler != stale.compiler
        and (trial.created > stale.created or not trial.is_stale)
        for trial in context.records.history(stale.workload, stale.key, stale.schedule)
    )


def _fastest(
    context: Context, slot: Slot, workload: Workload, memory_limit: MemoryLimit | None, not_by: list[str]
) -> Trial | None:
    def is_usable(trial: Trial) -> bool:
        if has_failed(context, workload, trial.schedule) or not answer(slot, replays, workload, trial.schedule):
            return False
        return not (memory_limit and _job(context, slot, excess, workload, memory_limit, Pick.of(trial).schedule))

    max_scratch = memory_limit.most_scratch(workload) if memory_limit else None
    for count in _RECORDS_TRIED:
        found = context.records.best(workload, context.key, count, max_scratch=max_scratch, not_by=not_by)
        if fastest := next(filter(is_usable, found), None):
            return fastest
        if len(found) < count:
            break
    return None


def has_failed(context: Context, workload: Workload, schedule: Any) -> bool:
    return _is_ruled_out(context, workload, schedule) or bool(context.records.failure(workload, context.key, schedule))


def _is_ruled_out(context: Context, workload: Workload, schedule: Any) -> bool:
    return any(other.to_json() == schedule for other in list(context.ruled_out.get(workload, ())))


def _first_pick(context: Context, slot: Slot, workload: Workload, like: Mapping[Workload, Workload]) -> Pick:
    candidate = next(openings(context, slot, workload, like.get(workload)), None)
    candidate = candidate or _job(context, slot, described, workload, Schedule(), PLAIN)
    if candidate.schedule in (faults := context.ruled_out.get(workload, {})):
        fault = next(iter(faults.values()))
        raise UserError(
            f"{fault.kernel} {'is wrong' if fault.is_wrong else 'fails to compile'} under each of {len(faults)} "
            f"schedules, so no library was made: {fault.text}. This is a fault of Tilewright's own; please report it"
        )
    return Pick(candidate.schedule, candidate.rule, "first", candidate.predicted)


def openings(context: Context, slot: Slot, workload: Workload, like: Workload | None = None) -> Iterator[Candidate]:
    """The first schedule, and then what to fall back on. Those that have failed a trial are left out."""

    def every() -> Iterator[Candidate]:
        try:
            if like:
                yield _job(context, slot, start_like, workload, like)
            yield from _job(context, slot, starts, workload)[:_FALLBACKS]
        except Exception as error:
            if isinstance(error, WorkerLost) and error.status == "interrupted":
                raise
            log_exception(f"scheduling kernel {workload.hash[:8]}", error)
            warnings.warn(f"kernel {workload.hash[:8]} is left unscheduled: {error!r}", RuntimeWarning, stacklevel=2)
        yield _job(context, slot, described, workload, Schedule(), PLAIN)

    return (candidate for candidate in every() if not has_failed(context, workload, candidate.schedule.to_json()))


def rule_out(
    context: Context,
    workload: Workload,
    schedule: Schedule,
    fault: Fault,
    outcome: str = "takes another schedule, since its own",
) -> None:
    """Plans made from now on do without it."""
    faults, cause = context.ruled_out.setdefault(workload, {}), "was wrong" if fault.is_wrong else "did not compile"
    log_fault(f"{fault.kernel} {cause}: {fault.text}\n{schedule.to_json()}")
    if not faults:
        warnings.warn(f"{fault.kernel} {outcome} {cause}: {fault.text}", RuntimeWarning, stacklevel=2)
    faults[schedule] = fault


def give_up_compiling(context: Context, workload: Workload, pick: Pick, error: Exception) -> None:
    """A schedule that the compiler cannot build is ruled out, unless the user asked for it."""
    name = f"kernel {workload.hash[:8]}"
    if isinstance(error, WorkerLost) and error.status == "interrupted":
        raise error
    if pick.origin == "pin":
        raise UserError(f"the schedule pinned to {name} fails: {error}; unpin it") from error
    rule_out(context, workload, pick.schedule, Fault(name, repr(error), is_wrong=False))


def _job(context: Context, slot: Slot, function: Any, workload: Workload, *arguments: Any) -> Any:
    return answer(slot, function, workload, context.target, context.threads, *arguments)


def _pin_pick(context: Context, slot: Slot, workload: Workload, schedule: Any) -> Pick | None:
    trial = context.records.find(workload, context.key, schedule)
    failure = context.records.failure(workload, context.key, schedule)
    faulty = (failure and failure.status in ("wrong", "crashed")) or _is_ruled_out(context, workload, schedule)
    if faulty or not answer(slot, replays, workload, schedule):
        reason = "crashed or gave a wrong result" if faulty else "no longer applies"
        warnings.warn(f"the schedule pinned to kernel {workload.hash[:8]} {reason}, and is not used", stacklevel=2)
        return None
    if trial and trial.status == OK:
        return Pick.of(trial, "pin")
    rule = next((other.rule for other in context.records.history(workload, context.key, schedule) if other.rule), "pin")
    candidate = _job(context, slot, described, workload, Schedule.from_json(schedule), rule)
    return Pick(candidate.schedule, candidate.rule, "pin", candidate.predicted)


def _kept_pick(context: Context, slot: Slot, workload: Workload, hold: Hold, stored: StoredPlan | None) -> Pick | None:
    """A project's own, unless the records have since found a better one, or found it wrong."""
    own, steps = hold.picks[workload], hold.picks[workload].schedule.to_json()
    if not answer(slot, replays, workload, steps):
        place = hold.kept.places.get(workload.hash, "the project") if hold.kept else ""
        raise UserError(
            f"{place}: the schedule of kernel {workload.hash[:8]} does not apply: {_refusal(workload, own.schedule)}; "
            "mend it, or take that kernel out of the file"
        )
    failure = context.records.failure(workload, context.key, steps)
    if _is_ruled_out(context, workload, steps) or (failure and failure.status == "wrong" and not failure.is_stale):
        warnings.warn(f"the project's schedule of kernel {workload.hash[:8]} has failed, and is not used", stacklevel=2)
        return None
    times = [*(x.created for x in context.records.latest(workload, context.key, 1)), stored.created if stored else 0]
    if max(times) <= hold.since and workload.form not in hold.touched:
        return own
    if own.origin == "pin":
        trial = context.records.find(workload, context.key, steps)
        return Pick.of(trial, "pin") if trial and trial.status == OK else own
    return (has_weighed(context, workload, own) and _record_pick(context, slot, workload, stored)) or own


def _refusal(workload: Workload, schedule: Schedule) -> str:
    try:
        schedule.state(workload)
    except UserError as error:
        return str(error)
    return "it leaves tile sizes open"


def _record_pick(context: Context, slot: Slot, workload: Workload, stored: StoredPlan | None) -> Pick | None:
    """The stored plan's choice, which won inside the model, unless a later trial has done better."""
    best = best_record(context, slot, workload)
    if best is None:
        return None
    if stored and best.created <= stored.created and (schedule := planned(context, stored, workload)):
        chosen = context.records.find(workload, context.key, schedule)
        usable = chosen and chosen.status == OK and not has_failed(context, workload, chosen.schedule)
        usable = usable and chosen and (chosen.seconds or 0) < _CONTEXT_GAIN * (best.seconds or 0)
        if chosen and usable and answer(slot, replays, workload, chosen.schedule):
            return Pick.of(chosen, "plan")
    return Pick.of(best)
