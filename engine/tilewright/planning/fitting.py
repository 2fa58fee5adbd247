"""Plans that keep to the limits of the target's pools: a slower schedule that fits beats a faster one that does not."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from tilewright.graph.patches import Patching, in_patches, patchings
from tilewright.memory.limits import (
    MemoryLimit,
    Room,
    bare_bytes,
    capacity,
    has_limit,
    memory_limits,
    packed_bytes,
    with_fewer_pools,
)
from tilewright.memory.planning import NO_PINS
from tilewright.memory.whole import within_whole
from tilewright.planning import low_memory
from tilewright.planning.context import Context, answer
from tilewright.planning.costs import cost_in_pools, spill_cost, total_cost
from tilewright.planning.laying_out import planned
from tilewright.planning.patching import is_worthwhile, promising
from tilewright.planning.picks import assemble, best_record, has_failed
from tilewright.planning.plan import ModelSchedule, Pick, Plan
from tilewright.targets import Pool, PoolKind, Target
from tilewright.tensor import Workload
from tilewright.workers.pool import Progress

_ROUNDS = 32
_NO_PATCHES = Patching(0, 1, 0, 0.0)
_KINDS: tuple[PoolKind, ...] = ("workspace", "constant")
_LEAST_OF_A_PEAK = 0.8
"""Of its estimate. Pools that are smaller together are not tried alone."""
_MOST_TRADEOFFS = 8
_LEAST_SAVING = 0.05
"""The share of the workspace that one trade-off must save on the last."""
_LITTLE_TIME = 0.02
_STACK_BYTES = 768
"""Left free of the target's RAM where that can be done, since the stack is known only once the library is linked."""


def fitted(
    context: Context, plan: ModelSchedule, progress: Progress | None = None, pins: Mapping[str, str] = NO_PINS
) -> ModelSchedule:
    """The fastest plan that is found to fit the target's pools, or else the nearest to it.

    A microcontroller whose workspace has no limit gives a little time for less RAM.
    """
    target = within_whole(context.target, {"": plan.kernels.graph}, pins, _STACK_BYTES)
    fitter = _Fitter(context, target, pins, progress)
    if has_limit(target, "workspace"):
        found = fitter.within_limits(plan)
        return found if found.memory.fits else replace(fitter, target=context.target).planned(found)
    if pins and plan.kernels.whole:
        plan = fitter.in_patches_if_they_save(plan)
    if has_limit(target, "constant"):
        plan = fitter.in_best_pools(plan)
    is_tuned = any(pick.recorded for pick in plan.picks.values())
    return fitter.thrifty(plan) if target.backend.scarce_memory and is_tuned else plan


def _limited(target: Target, workspace_bytes: int | None) -> Target:
    return replace(target, pools=(Pool("workspace", limit=workspace_bytes),), ram_bytes=None, flash_bytes=None)


def tradeoffs(context: Context, plan: ModelSchedule, progress: Progress | None = None) -> list[Plan]:
    """Plans from the fastest down to the smallest workspace that is found, each slower and smaller than the last."""
    whole, front = plan.kernels.whole or plan.kernels, list[Plan]()
    options = patchings(whole) if context.target.backend.scarce_memory else []
    found = list(_ever_smaller(context, assemble(context, whole.graph, None, whole), progress))
    for done, patching in enumerate(options[1:], 1):
        free = _Fitter(context, _limited(context.target, None), NO_PINS, _held(progress, done, len(options)))
        found.append(free.planned(free.patched(plan, patching)))
    for each in sorted(found, key=lambda each: (total_cost(context, each), each.workspace_bytes)):
        if not front or each.workspace_bytes < front[-1].workspace_bytes:
            front.append(each)
    return front


def _ever_smaller(context: Context, plan: ModelSchedule, progress: Progress | None) -> Iterator[Plan]:
    limit = None
    for count in range(_MOST_TRADEOFFS):
        fitter = _Fitter(context, _limited(context.target, limit), NO_PINS, _held(progress, count, _MOST_TRADEOFFS))
        yield (found := fitter.fit(plan))
        if not found.workspace_bytes or not found.memory.fits:
            return
        limit = int(found.workspace_bytes * (1 - _LEAST_SAVING * (count + 1)))


def _held(progress: Progress | None, done: int, total: int) -> Progress | None:
    """Reports the same figures for each small job, at which a caller that has been cancelled can end."""
    return progress and (lambda *_: progress(done, total))


@dataclass(frozen=True)
class _Fitter:
    context: Context
    target: Target
    """The context's, or the same with other limits."""
    pins: Mapping[str, str]
    progress: Progress | None

    def planned(self, plan: ModelSchedule) -> Plan:
        return planned(self.context, plan, self.pins, self.target, self.progress)

    def patched(self, plan: ModelSchedule, patching: Patching) -> ModelSchedule:
        graph = (plan.kernels.whole or plan.kernels).graph
        kernels = self.context.kernels(graph, plan.kernels.layout, patching)
        return plan if kernels is plan.kernels else assemble(self.context, graph, self.progress, kernels)

    def in_patches_if_they_save(self, plan: ModelSchedule) -> Plan:
        """An input that is pinned to a pool stays there until the last patch, where one kernel would overwrite it."""
        patched = self.planned(plan)
        if not any(given.kind == "input" for given in patched.layout.programs[0].pooled):
            return patched
        whole = self.planned(self.patched(plan, _NO_PATCHES))
        return patched if is_worthwhile(patched.workspace_bytes, whole.workspace_bytes) else whole

    def within_limits(self, plan: ModelSchedule) -> Plan:
        """Patches are tried for as long as they may save more, in stalls and in slowed kernels, than they repeat."""
        whole, best = plan.kernels.whole or plan.kernels, None
        options = promising(whole, self.target)
        if not plan.kernels.whole and options[0].depth:
            options.insert(0, _NO_PATCHES)  # The estimate of the peak knows nothing of views.
        cost_at = _NO_PATCHES, 0.0
        for patching in options:
            least = cost_at[1] * (1 + (patching.extra_work - cost_at[0].extra_work) / 2)
            if best is None or self._may_beat(best, least) or self._was_tuned(best, patching):
                candidate = self.patched(plan, patching)
                cost_at = patching, total_cost(self.context, candidate)
                if best is None or self._may_beat(best, cost_at[1]):
                    found = self.in_best_pools(candidate, patching.peak_bytes)
                    best = min(best or found, found, key=self._rank)
        assert best is not None
        return best

    def _may_beat(self, best: Plan, cost: float) -> bool:
        to_beat = total_cost(self.context, best) + spill_cost(self.context, best)
        return bool(best.memory.excess_of("workspace")) or cost < to_beat

    def _was_tuned(self, best: Plan, patching: Patching) -> bool:
        """Under a smaller limit, where the best plan has not been."""
        if not self.context.key.device or all(pick.recorded for pick in best.picks.values()):
            return False
        first = in_patches(best.kernels.whole or best.kernels, patching).kernels[0]
        return bool(self.context.records.best(first.workload, self.context.key, 1))

    def _rank(self, plan: Plan) -> tuple[int, float]:
        return plan.memory.excess_of(*_KINDS), cost_in_pools(self.context, plan)

    def in_best_pools(self, plan: ModelSchedule, peak_bytes: int = 0) -> Plan:
        """Kernels that are slowed to fit fewer pools may lose less than the other pools would stall them."""
        best, weights = self.fit(plan), _bare_weights(plan)
        kinds = [kind for kind in _KINDS if best.memory.is_cramped(kind)]
        for fewer in with_fewer_pools(self.target, kinds, self.pins.values()):
            if capacity(fewer, "workspace") >= _LEAST_OF_A_PEAK * peak_bytes and capacity(fewer, "constant") >= weights:
                found = replace(self, target=fewer).fit(plan)
                best = min(best, self.planned(found), key=self._rank) if found.memory.fits else best
        return best

    def thrifty(self, plan: ModelSchedule) -> Plan:
        """Step by step, the kernels at the peak take their fastest records that need less scratch."""
        best, most_cost = self.planned(plan), (1 + _LITTLE_TIME) * total_cost(self.context, plan)
        while size := best.workspace_bytes:
            leaner = self._leaner(best, int((1 - _LEAST_SAVING) * size))
            if leaner is None or total_cost(self.context, leaner) > most_cost:
                break
            outcome = self.planned(leaner)
            if outcome.workspace_bytes >= size or not outcome.memory.fits:
                break
            best = outcome
        return best

    def fit(self, plan: ModelSchedule) -> Plan:
        """Kernels within their limits may still pack badly, or take too many constants together. Then all get less.

        The workspace is taken from them in steps that displace one schedule each, so no limit passes over a plan.
        """
        best = last = self.planned(plan)
        if best.memory.fits:
            return best
        threads, allowed = (
            self.context.threads,
            memory_limits(plan.kernels, self.target, self.context.threads, self.pins),
        )
        allowed = allowed or dict.fromkeys(plan.picks, MemoryLimit())  # A pin overfills a pool beside an unlimited one.
        for turn in range(_ROUNDS):
            picks, missed = self._picks_within(last, allowed)
            if picks != last.picks:
                last = self.planned(ModelSchedule(plan.kernels, picks))
                best = min(best, last, key=lambda outcome: outcome.memory.excess_of(*_KINDS))
            elif turn:
                break
            if last.memory.fits or (missed and last.memory.excess_of("workspace") <= missed):
                break
            allowed = _fewer_constants(allowed, last)
            if last.memory.excess_of("workspace"):
                margin = 1 - max(allowed[w].need(kernel.function, threads) for w, kernel in last.lowered.items())
                allowed = {workload: own.less(max(0, margin)) for workload, own in allowed.items()}
        return best

    def _leaner(self, last: Plan, limit: int) -> ModelSchedule | None:
        context, picks, slot = self.context, dict(last.picks), self.context.workers.slots()[0]
        allowed = memory_limits(last.kernels, _limited(context.target, limit), context.threads)
        for workload, kernel in last.lowered.items():
            if excess := allowed[workload].excess(kernel.function, context.threads):
                less = MemoryLimit(frozenset({Room(kernel.function.scratch_bytes - excess)}))
                if picks[workload].origin == "pin" or not (record := best_record(context, slot, workload, less)):
                    return None
                picks[workload] = Pick.of(record)
        return ModelSchedule(last.kernels, picks)

    def _picks_within(self, last: Plan, allowed: Mapping[Workload, MemoryLimit]) -> tuple[dict[Workload, Pick], int]:
        """New picks for the kernels that take too much, and the most bytes by which one still does.

        The worst goes first: where that cannot be helped, the others need not be slowed for nothing.
        """
        context, picks, missed = self.context, dict(last.picks), 0
        excesses = {w: allowed[w].excess(kernel.function, context.threads) for w, kernel in last.lowered.items()}
        for done, workload in enumerate(sorted(excesses, key=lambda workload: -excesses[workload])):
            if excesses[workload] <= missed:
                break
            if self.progress:
                self.progress(done, len(excesses))
            left = excesses[workload]
            if picks[workload].origin != "pin":
                less, pick = self._pick_within(workload, allowed[workload].more(missed))
                if missed + less < left and not has_failed(context, workload, pick.schedule.to_json()):
                    left, picks[workload] = missed + less, pick
            missed = max(missed, left)
        return picks, missed

    def _pick_within(self, workload: Workload, limit: MemoryLimit) -> tuple[int, Pick]:
        context, slot = self.context, self.context.workers.slots()[0]
        if record := best_record(context, slot, workload, limit):
            return 0, Pick.of(record)
        excess, found = answer(slot, low_memory.best_within, workload, context.target, context.threads, limit)
        return excess, Pick(found.schedule, found.rule, "first", found.predicted)


def _bare_weights(plan: ModelSchedule) -> int:
    values = plan.kernels.graph.values
    read = {name for kernel in plan.kernels.kernels for name in kernel.inputs}
    return sum(values[name].bytes for name in read if values[name].data is not None)


def _fewer_constants(allowed: Mapping[Workload, MemoryLimit], last: Plan) -> dict[Workload, MemoryLimit]:
    """The kernels whose packing adds the most to their weights give up what the constant pools lack."""
    packed = {workload: packed_bytes(kernel.function) for workload, kernel in last.lowered.items()}
    lacking, fewer = last.memory.excess_of("constant"), dict(allowed)
    for workload in sorted(packed, key=lambda workload: bare_bytes(workload) - packed[workload]):
        saving = min(lacking, packed[workload] - bare_bytes(workload))
        if saving > 0:
            fewer[workload] = replace(allowed[workload], constant_bytes=packed[workload] - saving)
            lacking -= saving
    return fewer
