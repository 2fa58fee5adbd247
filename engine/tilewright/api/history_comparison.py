"""Two entries of a model's history, kernel by kernel: which schedules differ, and what that costs."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

from tilewright.api.history import History
from tilewright.api.history_entries import Entry
from tilewright.api.options import Machine
from tilewright.api.session import target_of
from tilewright.errors import UserError
from tilewright.graph import KernelGraph
from tilewright.graph.patches import in_patches, patchings
from tilewright.measure.subjects import subjects
from tilewright.planning.kept import Kept
from tilewright.planning.partition import partition_for
from tilewright.planning.patching import default_patching
from tilewright.planning.plan import calls
from tilewright.records.entries import OK
from tilewright.schedule import Schedule
from tilewright.targets import Target
from tilewright.tensor import Workload


@dataclass(frozen=True)
class Choice:
    """What one entry has for some kernels."""

    workload: Workload
    schedule: Schedule
    rule: str
    time: float | None
    """Of all their calls, in the entry's unit."""
    measured: bool

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"workload": self.workload.hash, "schedule": self.schedule.to_json()}


@dataclass(frozen=True)
class Change:
    names: tuple[str, ...]
    label: str
    shape: str
    first: Choice | None
    """None where that entry has no such kernel, as when it fused the nodes in another way."""
    second: Choice | None
    cost: float | None
    """The second's time less the first's, if they are in one unit."""

    @property
    def what(self) -> str:
        if self.first is None or self.second is None:
            return f"only in the {'first' if self.first else 'second'}"
        if self.first.workload != self.second.workload:
            return "layout and schedule"
        if self.first.schedule.variant != self.second.schedule.variant:
            return f"{self.first.schedule.variant} → {self.second.schedule.variant}"
        return "schedule"


@dataclass(frozen=True)
class Differences:
    first: Entry
    second: Entry
    changes: tuple[Change, ...]
    """The costliest first, in either direction."""
    unchanged: int
    """Distinct kernels that have the same schedule in both."""

    @property
    def speedup(self) -> float | None:
        """How many times as fast as the first the second is.

        An estimate of a whole model is far rougher than the changes, so on one machine those count in its place.
        """
        first, second, costs = self.first, self.second, [change.cost for change in self.changes]
        if first.latency and second.latency and first.key == second.key and not (first.measured and second.measured):
            added = sum(cost or 0 for cost in costs)
            pair = (
                (first.latency, first.latency + added) if first.measured else (second.latency - added, second.latency)
            )
            if None not in costs and min(pair) > 0:
                return pair[0] / pair[1]
        return (
            first.latency / second.latency if first.latency and second.latency and first.unit == second.unit else None
        )

    @property
    def verdict(self) -> str:
        first, second, speedup = self.first, self.second, self.speedup
        if not (first.plan and second.plan):
            return f"{(second if first.plan else first).title.capitalize()} ended before it had a plan."
        if not self.changes and first.key == second.key:
            return f"{second.title.capitalize()} has the same schedules as {first.title}."
        schedules = f"Schedules differ in {len(self.changes)} of {len(self.changes) + self.unchanged} kernels."
        if speedup is None:
            return f"Their times do not compare. {schedules}"
        pace = f"{speedup:.2f}× as fast as" if speedup >= 1 else f"{1 / speedup:.2f}× as slow as"
        doubts = ["by an estimate"] * (not (first.measured and second.measured))
        doubts += ["on another device"] * (first.device != second.device)
        doubts += ["on other threads"] * (first.threads != second.threads)
        return f"{', '.join([f'{second.title.capitalize()} is {pace} {first.title}', *doubts])}. {schedules}"

    def to_json(self) -> dict[str, Any]:
        changes = [
            vars(x)
            | {"what": x.what, "first": x.first and x.first.to_json(), "second": x.second and x.second.to_json()}
            for x in self.changes
        ]
        entries = {"first": self.first.to_json(), "second": self.second.to_json()}
        return entries | {"speedup": self.speedup, "changes": changes, "unchanged": self.unchanged}


def compare(history: History, first: Entry, second: Entry) -> Differences:
    """Kernels pair up by their main nodes, since another layout makes other workloads of the same nodes."""
    if first.plan is None or second.plan is None:
        return Differences(first, second, (), 0)
    graphs = _kernels(history, first, first.plan), _kernels(history, second, second.plan)
    first, second = _beside(history, first, second), _beside(history, second, first)
    ours, theirs = ({kernel.name: kernel.workload for kernel in graph.kernels} for graph in graphs)
    groups: dict[tuple[Workload | None, Workload | None], list[str]] = defaultdict(list)
    for name in ours | theirs:
        groups[ours.get(name), theirs.get(name)].append(name)
    labels = {workload: subject.label for graph in graphs for workload, subject in subjects(graph).items()}
    clocks, changes = [_target(history, entry).clock_hz for entry in (first, second)], []
    for pair, names in groups.items():
        a, b = (_choice(history, *own, len(names)) for own in zip((first, second), pair, clocks, strict=True))
        if (workload := pair[1] or pair[0]) and not (a and b and (a.workload, a.schedule) == (b.workload, b.schedule)):
            before, after = (choice.time if choice else 0.0 for choice in (a, b))
            cost = after - before if before is not None and after is not None and first.unit == second.unit else None
            shape = ", ".join("×".join(map(str, x.shape)) or "scalar" for x in workload.dag.outputs)
            changes.append(Change(tuple(names), labels[workload] or "Layout change", shape, a, b, cost))
    changes.sort(key=lambda change: -abs(change.cost or 0))
    return Differences(first, second, tuple(changes), len(groups) - len(changes))


def _beside(history: History, entry: Entry, other: Entry) -> Entry:
    """One that was only estimated, with no device, is judged on the other's device and in its unit."""
    if entry.device or replace(other.key, device="") != entry.key or not entry.latency:
        return entry
    per_second = 1 if other.unit == entry.unit else _target(history, entry).clock_hz
    return replace(entry, key=other.key, unit=other.unit, latency=entry.latency * per_second) if other.device else entry


def _choice(history: History, entry: Entry, workload: Workload | None, clock_hz: float, count: int) -> Choice | None:
    """A schedule that was only estimated then may have been timed since."""
    pick = entry.plan.pick_of(workload) if entry.plan and workload else None
    if pick is None or workload is None:
        return None
    trial = history.planner.context.records.find(workload, entry.key, pick.schedule.to_json())
    timed = pick.recorded or (trial.seconds if trial and trial.status == OK else None)
    time = timed or pick.predicted * (1 if entry.unit == "seconds" else clock_hz)
    return Choice(workload, pick.schedule, pick.rule, time * count or None, timed is not None)


def _target(history: History, entry: Entry) -> Target:
    """The present one stands in for a profile that is not at hand."""
    present = history.planner.context.target
    try:
        return target_of(entry.machine(Machine(present)))
    except UserError:
        return present


def _kernels(history: History, entry: Entry, plan: Kept) -> KernelGraph:
    context, graph, target = history.planner.context, history.planner.graph, _target(history, entry)
    if target.backend.has_caches == context.target.backend.has_caches:
        whole = context.kernels(graph, plan.layout)
        whole = whole.whole or whole
    else:
        whole = partition_for(target, graph, plan.layout)
    if all(map(plan.pick_of, calls(whole))):
        return whole
    stated = (x for x in patchings(whole) if x.depth and (x.depth, x.count) == plan.patches)
    patching = next(stated, None) or default_patching(whole, target)
    return in_patches(whole, patching) if patching else whole
