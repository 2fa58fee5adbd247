"""How a model becomes a library, from top to bottom."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import Path

from tilewright.build.c_text import prefixes
from tilewright.build.contents import Contents, fitted_layout
from tilewright.build.known_outputs import expectation
from tilewright.build.manifest import Manifest
from tilewright.build.package import export_package
from tilewright.build.report import Remarks
from tilewright.build.weights import Weights
from tilewright.errors import UserError
from tilewright.graph import Graph
from tilewright.memory.layout import MemoryLayout
from tilewright.memory.planning import NO_PINS
from tilewright.memory.program import LoweredModel
from tilewright.planning.adapting import model_identity
from tilewright.planning.building import build_checked, build_preparations
from tilewright.planning.context import Context
from tilewright.planning.costs import latency_of
from tilewright.planning.fitting import fitted
from tilewright.planning.laying_out import planned
from tilewright.planning.picks import assemble
from tilewright.planning.plan import ModelSchedule, Plan
from tilewright.planning.stored import buffer_pins

Report = Callable[[str, int, int], None]
"""Told the activity, how many of its jobs are done, and how many there are."""


def silent(_activity: str, _done: int, _total: int) -> None:
    pass


class Planner:
    """Makes a model's plan once, and again only after the records or the pins have changed. Any thread may ask."""

    def __init__(self, context: Context, graph: Graph) -> None:
        if graph.context and context.target.backend.launches:
            raise UserError(
                f"target '{context.target.name}' cannot keep a decoder's caches; use a CPU, or leave out --context"
            )
        self.context, self.graph, self.identity = context, graph, model_identity(graph)
        self.versions = [Planner(version, graph) for version in context.versions]
        self._fusions = context.fusions(graph)
        self.pins = NO_PINS
        """Those of a command, which are not stored."""
        self._grounds: object = None
        self._made: ModelSchedule
        self._lock = threading.RLock()

    def schedule(self, report: Report = silent, pins: Mapping[str, str] = NO_PINS) -> ModelSchedule:
        """The plan's first half, which a user can see and mend even if it cannot be lowered or placed."""
        with self._lock:
            pins = self._with_stored(pins)
            if self._grounds != (grounds := (self.context.version, pins, self._fusions.hold)):
                fastest = assemble(self.context, self.graph, partial(report, "Scheduling kernels"))
                fitting = partial(report, "Fitting the pools")
                self._made = fastest if self.context.as_kept(fastest) else fitted(self.context, fastest, fitting, pins)
                self._grounds = grounds
            return self._made

    def plan(self, report: Report = silent, pins: Mapping[str, str] = NO_PINS) -> Plan:
        with self._lock:
            if not isinstance(made := self.schedule(report, pins), Plan):
                progress = partial(report, "Planning memory")
                made = self._made = planned(self.context, made, self._with_stored(pins), progress=progress)
            return made

    def _with_stored(self, pins: Mapping[str, str]) -> dict[str, str]:
        return {**buffer_pins(self.context, self.graph, self.identity), **self.pins, **pins}


@dataclass(frozen=True)
class Member:
    """One of a library's models."""

    name: str
    planner: Planner
    pins: Mapping[str, str] = field(default_factory=dict)


def export(
    members: Sequence[Member],
    folder: Path,
    name: str,
    cc: str | None,
    errors: Sequence[float | None],
    report: Report,
    platform: str | None = None,
) -> Manifest:
    """`errors` are those that the target's precision adds to each model, if it has a precision of its own."""
    target, graphs = members[0].planner.context.target, [m.planner.schedule(report, m.pins).kernels for m in members]
    with ThreadPool(1) as beside:
        expected = beside.map_async(partial(expectation, target=target), graphs)
        contents, remarks = checked_contents(members, report)
        report("Writing the library", 0, 0)
        return export_package(
            contents, folder, name, cc=cc, platform=platform, expected=expected.get(), remarks=remarks, errors=errors
        )


def prepare(planner: Planner) -> None:
    """Leaves in the cache what an export needs beside its kernels, so that it only has to link."""
    with ThreadPool(1) as beside:
        expected = beside.apply_async(expectation, (planner.schedule().kernels, planner.context.target))
        Weights(planner.plan().layout, [planner.plan().kernels]).wait()
        expected.wait()


def checked_contents(members: Sequence[Member], report: Report = silent) -> tuple[Contents, list[Remarks]]:
    """What may go into a library. A kernel that fails is ruled out, and its model planned again."""
    context, progress = members[0].planner.context, partial(report, "Compiling and checking kernels")
    planners = [(member.planner, *member.planner.versions) for member in members]
    while True:
        plans = {x: x.plan(report, member.pins) for member, own in zip(members, planners, strict=True) for x in own}
        layout = _layout(context, [member.name for member in members], [[plans[x] for x in own] for own in planners])
        weights = Weights(layout, graphs := [plans[member.planner].kernels for member in members])
        built = {x: build_checked(x.context, plan, progress, layout=layout) for x, plan in plans.items()}
        if None not in built.values() and (makers := build_preparations(context, layout)) is not None:
            break
    built[members[0].planner] = [*(built[members[0].planner] or ()), *makers]

    def remarks(planner: Planner) -> Remarks:
        checks = [check for _, check in built[planner] or ()]
        return Remarks(latency_of(planner.context, plans[planner]), checks, list(map(remarks, planner.versions)))

    kernels = [kernel for own in built.values() for kernel, _ in own or ()]
    return Contents(context.target, layout, graphs, weights, kernels), [remarks(member.planner) for member in members]


def _layout(context: Context, names: Sequence[str], plans: Sequence[Sequence[Plan]]) -> MemoryLayout:
    """Each model has a plan for each version, and all share the pools. What does not fit gets a longer try."""
    if len(plans) == len(plans[0]) == 1 and plans[0][0].memory.fits:
        return plans[0][0].layout.called(prefixes(names)[0])
    pins, models = dict[str, str](), []
    for name, own in zip(prefixes(names), plans, strict=True):
        baseline, *versions = (LoweredModel(name, plan.kernels, plan.lowered) for plan in own)
        models.append(replace(baseline, versions=tuple(versions), faulty=context.faulty))
        pins |= {f"{name}/{buffer}": pool for buffer, pool in own[0].pins.items()}
    return fitted_layout(models, context.target, context.threads, pins)
