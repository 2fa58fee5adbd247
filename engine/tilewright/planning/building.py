"""Compiles and checks a plan's kernels in the workers."""

import contextlib

from tilewright.build.objects import compiled
from tilewright.build.report import Finding, KernelCheck
from tilewright.codegen.kernel import BuiltKernel
from tilewright.errors import UserError
from tilewright.measure.checking import Checker, checker_for
from tilewright.measure.subjects import Subject, subjects
from tilewright.memory.layout import MemoryLayout
from tilewright.memory.preparation import Preparation
from tilewright.planning.context import Context, Fault, answer
from tilewright.planning.picks import give_up_compiling, rule_out
from tilewright.planning.plan import ModelSchedule
from tilewright.records.entries import Trial
from tilewright.schedule import Schedule
from tilewright.tensor import Workload
from tilewright.workers.pool import Progress, Workers, spread
from tilewright.workers.slots import Slot
from tilewright.workers.worker import WorkerLost

BUILD_SECONDS = 300


def build_checked(
    context: Context,
    schedule: ModelSchedule,
    progress: Progress | None = None,
    *,
    workers: Workers | None = None,
    checking: bool = True,
    layout: MemoryLayout | None = None,
) -> list[tuple[BuiltKernel, KernelCheck]] | None:
    """All kernels, or those that `layout` calls. None if one does not compile or is wrong: that is then ruled out."""
    (checker, obstacle), kept = _checker(context) if checking else (None, ""), context.as_kept(schedule)

    def build(slot: Slot, subject: Subject) -> tuple[BuiltKernel, KernelCheck] | None:
        workload, pick = subject.workload, schedule.picks[subject.workload]
        try:
            kernel = build_one(context, slot, workload, pick.schedule)
        except Exception as error:
            give_up_compiling(context, workload, pick, error)
            return None
        found = checker.check(slot, subject, kernel) if checker else Finding(obstacle=obstacle)
        if found.fault:
            status, steps = "crashed" if found.crashed else "wrong", pick.schedule.to_json()
            with contextlib.suppress(UserError):
                context.records.add(Trial(workload, context.key, steps, status, error=found.fault[:2000]))
            name = f"kernel {workload.hash[:8]} ({subject.label})"
            rule_out(context, workload, pick.schedule, Fault(name, found.fault, is_wrong=True))
            return None
        earlier = tuple(fault.text for fault in context.ruled_out.get(workload, {}).values() if fault.is_wrong)
        key, timed = (kept.key, kept.picks[workload.hash]) if kept else (context.key, pick)
        tried_on = key.device if timed.measured is not None else ""
        return kernel, KernelCheck(workload.hash[:8], subject.label, found, tried_on, earlier)

    wanted = layout.workloads if layout else schedule.picks
    jobs = [subject for workload, subject in subjects(schedule.kernels).items() if workload in wanted]
    slots = (workers or context.workers).slots(checker.cores if checker else 1)
    sound = list(filter(None, spread(slots, build, jobs, progress)))
    return sound if len(sound) == len(jobs) else None


def build_preparations(
    context: Context, layout: MemoryLayout, *, workers: Workers | None = None, checking: bool = True
) -> list[tuple[BuiltKernel, KernelCheck]] | None:
    """The kernels that make constants at the first call. None if one fails: later plans store what it would make."""
    checker, obstacle = _checker(context) if checking and layout.preparations else (None, "")

    def give_up(each: Preparation, text: str, *, is_wrong: bool) -> None:
        fault = Fault(f"constant '{each.result.name}'", text, is_wrong)
        rule_out(context, each.workload, each.schedule, fault, "is stored whole, since the kernel that makes it")

    def build(slot: Slot, each: Preparation) -> tuple[BuiltKernel, KernelCheck] | None:
        try:
            kernel = build_one(context, slot, each.workload, each.schedule)
        except Exception as error:
            if isinstance(error, WorkerLost) and error.status == "interrupted":
                raise
            give_up(each, repr(error), is_wrong=False)
            return None
        subject = Subject(each.workload, "weights, at the first call", [None] * len(each.sources), 0)
        found = checker.check(slot, subject, kernel) if checker else Finding(obstacle=obstacle)
        if found.fault:
            give_up(each, found.fault, is_wrong=True)
            return None
        return kernel, KernelCheck(each.workload.hash[:8], subject.label, found)

    jobs = list({each.symbol: each for each in layout.preparations}.values())
    slots = (workers or context.workers).slots(checker.cores if checker else 1)
    sound = list(filter(None, spread(slots, build, jobs, None)))
    return sound if len(sound) == len(jobs) else None


def _checker(context: Context) -> tuple[Checker | None, str]:
    """Or why there is none."""
    try:
        return checker_for(context.target, context.threads), ""
    except UserError as error:
        return None, str(error)


def build_one(context: Context, slot: Slot, workload: Workload, schedule: Schedule) -> BuiltKernel:
    return answer(slot, compiled, workload, schedule, context.target, timeout=BUILD_SECONDS)
