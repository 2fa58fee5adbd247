"""What a plan costs in its device's unit, when some kernels have been measured and others only estimated."""

from dataclasses import replace

from tilewright.build.report import Latency
from tilewright.compiler_digest import compiler_digest
from tilewright.memory.views import never_called
from tilewright.planning.context import Context
from tilewright.planning.plan import ModelSchedule, Plan
from tilewright.tensor import Workload


def unit_of(context: Context, plan: ModelSchedule) -> str:
    if context.device:
        return context.device.unit
    if (hold := context.hold_of((plan.kernels.whole or plan.kernels).graph)) and hold.kept and hold.kept.is_tuned:
        return hold.kept.latency.unit
    trials = (trial for workload in plan.picks for trial in context.records.best(workload, context.key))
    return next((str(trial.details.get("unit", "seconds")) for trial in trials), "seconds")


def costs_of(context: Context, plan: ModelSchedule) -> dict[Workload, float]:
    """Of one call. The analytic model takes an instruction for a cycle."""
    per_second = _per_second(context, plan)
    costs = {workload: pick.recorded or pick.predicted * per_second for workload, pick in plan.picks.items()}
    return costs | dict.fromkeys(never_called(plan.kernels, context.target), 0.0)


def total_cost(context: Context, plan: ModelSchedule) -> float:
    costs = costs_of(context, plan)
    return sum(costs[kernel.workload] for kernel in plan.kernels.kernels)


def cost_in_pools(context: Context, plan: Plan) -> float:
    """With what the pools add to the kernels' costs by being slower than the target's own memory."""
    return total_cost(context, plan) + plan.memory.delay_seconds * _per_second(context, plan)


def spill_cost(context: Context, plan: Plan) -> float:
    """What is lost because the faster workspace pools are full."""
    return plan.memory.spill_of("workspace") * _per_second(context, plan)


def _per_second(context: Context, plan: ModelSchedule) -> float:
    return 1.0 if unit_of(context, plan) == "seconds" else context.target.clock_hz


def latency_of(context: Context, plan: ModelSchedule) -> Latency:
    if kept := context.as_kept(plan):
        return kept.latency if kept.compiler == compiler_digest() else replace(kept.latency, device=None)
    is_measured = bool(plan.picks) and all(pick.measured is not None for pick in plan.picks.values())
    device = context.key.device if is_measured else None
    return Latency(plan.whole or total_cost(context, plan), unit_of(context, plan), device)
