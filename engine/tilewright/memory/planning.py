"""From compiled models to a memory plan: order, views, reuse in place, pools and offsets."""

import itertools
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType

from tilewright.graph.order import lowest_peak_order
from tilewright.graph.outline import outline
from tilewright.memory.checker import check_layout
from tilewright.memory.copies import copied_runs
from tilewright.memory.layout import MemoryLayout
from tilewright.memory.lifetimes import Lifetime, Timeline
from tilewright.memory.placement import Budget, place
from tilewright.memory.plan import Buffer, MemoryPlan, Moment, PoolUsage
from tilewright.memory.preparation import may_prepare, preparations
from tilewright.memory.program import Constants, Datum, LoweredModel, Program, by_version, in_all_versions
from tilewright.memory.whole import spelt_out, within_whole
from tilewright.targets import Pool, PoolKind, Target

NO_PINS: Mapping[str, str] = MappingProxyType({})


def lay_out(
    models: Sequence[LoweredModel],
    target: Target,
    threads: int,
    *,
    pins: Mapping[str, str] = NO_PINS,
    budget: Budget | None = None,
) -> MemoryLayout:
    """A layout that the checker has proved, whether or not it fits. `pins` gives a pool for a buffer, by the name of a
    value in it.

    Where bytes are scarce, results may overlap their arguments, and it tries doing without views of parts, which
    keep the whole alive.
    """
    started = time.monotonic()
    graphs = {model.name: model.graph.graph for model in models}
    target, pins = within_whole(target, graphs, pins), spelt_out(pins, graphs)
    models = list(map(_ordered, models))
    attempts, overlapping = [_Attempt(models, target, threads, pins, as_views=True)], target.backend.scarce_memory
    layout, best = _least_needy(attempts, overlapping)
    if overlapping or layout.plan.is_cramped("workspace"):
        if any(copied_runs(kernel.workload) for model in models for kernel in model.graph.kernels):
            attempts.append(_Attempt(models, target, threads, pins, as_views=False))
        layout, best = _least_needy(attempts, overlapping := True)
    if budget and not budget.to_fit:
        layout = best.layout(overlapping=overlapping, budget=Budget(started + budget.seconds - time.monotonic()))
    elif budget and (layout.plan.may_yet_fit or layout.plan.spill_of("workspace")):
        layout = min(layout, _least_needy(attempts, overlapping, budget)[0], key=lambda found: _need(found.plan))
    check_layout(layout)
    return replace(layout, plan=replace(layout.plan, seconds=time.monotonic() - started))


def _ordered(model: LoweredModel) -> LoweredModel:
    return replace(model, graph=lowest_peak_order(outline(model.graph)), versions=tuple(map(_ordered, model.versions)))


def _least_needy(
    attempts: Sequence["_Attempt"], overlapping: bool, budget: Budget | None = None
) -> tuple[MemoryLayout, "_Attempt"]:
    found = ((each.layout(overlapping=overlapping, budget=budget), each) for each in attempts)
    return min(found, key=lambda pair: _need(pair[0].plan))


def _need(plan: MemoryPlan) -> tuple[int, float, int]:
    stall = plan.stall_seconds if plan.spill_of("workspace") else 0.0
    return plan.excess_of("workspace", "constant"), stall, plan.bytes_of("workspace") + plan.bytes_of("constant")


class _Attempt:
    """The models' programs under one treatment of views."""

    def __init__(
        self, models: Sequence[LoweredModel], target: Target, threads: int, pins: Mapping[str, str], *, as_views: bool
    ) -> None:
        self.target, self.threads, self.pins, self.constants = target, threads, pins, Constants()
        self.programs = [
            Program(model, threads, self.constants, {n.removeprefix(f"{model.name}/") for n in pins}, as_views=as_views)
            for model in models
        ]
        self.timeline = Timeline(in_all_versions(self.programs), threads, pins)
        lifetimes = self.timeline.lifetimes.values()
        self.requests = {
            lifetime.root: self._request(lifetime)
            for lifetime in lifetimes
            if lifetime.root.bytes and lifetime.root.kind not in ("input", "output")
        }
        is_prepared = may_prepare(target) and all(model.kernels for model in models)
        free = [root for root, buffer in self.requests.items() if root.constant and not buffer.pinned]
        self.preparations = preparations(self.constants, free, models, target, threads) if is_prepared else []
        for each in self.preparations:
            model = self.timeline.lifetimes[each.result].model
            for source in (source for source in each.sources if source not in self.requests):
                self.requests[source] = self._request(Lifetime(source, model, 0, 1, {source: None}))
            request = self.requests[each.result]
            reason = f"The first call makes it from {', '.join(repr(x.name) for x in each.sources) or 'nothing'}."
            self.requests[each.result] = replace(request, reason=f"{reason} {request.reason}".strip())

    def layout(self, *, overlapping: bool, budget: Budget | None = None) -> MemoryLayout:
        leads = self.timeline.leads() if overlapping else {}
        buffers: list[Buffer] = []
        usages: list[PoolUsage] = []
        places: dict[Datum, tuple[Pool, int]] = {}
        for roots, pools in self._groups():
            numbers = {root: number for number, root in enumerate(roots)}
            own = {(numbers[a], numbers[b]): lead for (a, b), lead in leads.items() if a in numbers and b in numbers}
            placed, used = place([self.requests[root] for root in roots], pools, self.target, own, budget)
            usages += used
            buffers += placed
            named = {pool.name: pool for pool in pools}
            places |= {root: (named[at.pool], at.offset) for root, at in zip(roots, placed, strict=True)}
        steps = tuple(Moment(step.name, step.nodes) for step in self.timeline.steps)
        planner = "exact" if budget else "greedy"
        plan = MemoryPlan(planner, 0.0, steps, tuple(usages), tuple(buffers), self._unused_pins())
        return MemoryLayout(plan, self.programs, self.threads, self.timeline.nesting, places, self.preparations)

    def _groups(self) -> list[tuple[list[Datum], list[Pool]]]:
        """Each set of buffers that share pools, with those pools."""
        pools, made = self.target.complete_pools, dict.fromkeys(each.result for each in self.preparations)
        roots = [root for root in self.requests if root not in made]
        groups = [
            ([r for r in roots if r.kind in kinds], [pool for pool in pools if pool.kind == pool_kind])
            for pool_kind, kinds in (("workspace", ("activation", "scratch")), ("constant", ("constant",)))
        ]

        def add(members: list[Datum], stem: str, kind: PoolKind) -> None:
            taken = {pool.name for _, own in groups for pool in own}
            name = next(name for n in itertools.count() if (name := stem + "_" * n) not in taken)
            groups.append((members, [Pool(name, kind, internal=kind == "prepared", alignment=self.target.alignment)]))

        for program in (program for program in self.programs if program.states):
            stem = "state" if len(self.programs) == 1 else f"{program.model.name}_state"
            add([state for state in program.states if state.bytes], stem, "state")
        for version in by_version(self.programs) if made else ():  # apart, so that one which never runs takes no RAM
            read = {datum for program in version for datum in program.constants}
            if own := [datum for datum in made if datum in read]:
                add(own, "prepared", "prepared")
                made = dict.fromkeys(datum for datum in made if datum not in read)
        return groups

    def _request(self, lifetime: Lifetime) -> Buffer:
        root = lifetime.root
        holds = tuple(self.constants.names.get(root) or dict.fromkeys(datum.name for datum in lifetime.members))
        name = root.name if len(self.programs) == 1 else f"{lifetime.model}/{root.name}"
        spellings = (own + held for held in holds for own in ("", *(f"{p.model.name}/" for p in self.programs)))
        pin = self.timeline.pin_of(lifetime) or next(filter(None, map(self.pins.get, spellings)), None)
        lasting = root.kind in ("constant", "state")
        lower, upper = (0, max(1, len(self.timeline.steps))) if lasting else (lifetime.lower, lifetime.upper)
        if lifetime.reused_by:
            reason = f"It is reused in place by {', '.join(map(repr, lifetime.reused_by))}."
        elif len(holds) > 1:
            reason = "Equal constants share it." if root.kind == "constant" else "The other values in it are views."
        else:
            reason = ""
        traffic = lifetime.read_bytes, lifetime.written_bytes
        return Buffer(name, root.kind, pin or "", 0, root.bytes, lower, upper, holds, *traffic, pin is not None, reason)

    def _unused_pins(self) -> tuple[str, ...]:
        if not self.pins:
            return ()
        names = {name for buffer in self.requests.values() for name in buffer.holds}
        known = names | {f"{program.model.name}/{name}" for program in self.programs for name in names}
        return tuple(name for name in self.pins if name not in known)
