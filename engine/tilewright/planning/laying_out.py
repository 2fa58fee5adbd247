"""From a model's schedules to its plan: workers lower each kernel, order the calls and place the buffers."""

import functools
from collections.abc import Mapping
from typing import Any

from tilewright.build.objects import lowered
from tilewright.cache import cached
from tilewright.graph import KernelGraph
from tilewright.graph.outline import outline
from tilewright.memory.layout import MemoryLayout
from tilewright.memory.placement import Budget
from tilewright.memory.planning import NO_PINS, lay_out
from tilewright.memory.program import LoweredModel
from tilewright.planning.context import Context, answer
from tilewright.planning.picks import assemble, give_up_compiling
from tilewright.planning.plan import ModelSchedule, Plan
from tilewright.schedule import Schedule
from tilewright.targets import Target
from tilewright.tensor import Workload
from tilewright.workers.pool import Progress, spread
from tilewright.workers.slots import Slot

_TO_FIT = Budget(1.0, to_fit=True)
_LAYING_OUT_SECONDS = 600

_lowered = functools.lru_cache(maxsize=256)(lowered)
"""The planner remembers what it has proved of each of these objects."""


def planned(
    context: Context,
    schedule: ModelSchedule,
    pins: Mapping[str, str] = NO_PINS,
    pools_of: Target | None = None,
    progress: Progress | None = None,
) -> Plan:
    """In the pools of another target, if one is given. Nothing is compiled."""
    kernels, picks = schedule.kernels, schedule.picks
    steps = {workload: pick.schedule.to_json() for workload, pick in picks.items()}
    machine = context.target, pools_of or context.target, context.threads
    job = kernels.graph.name, outline(kernels), steps, context.faulty, *machine, dict(pins)

    def lower(slot: Slot, workload: Workload) -> bool:
        try:
            return bool(answer(slot, lowered, workload, picks[workload].schedule, context.target))
        except Exception as error:
            give_up_compiling(context, workload, picks[workload], error)
            return False

    if (layout := _laid_out.known(*job)) is None:
        if not all(spread(context.workers.slots(), lower, list(picks), progress)):
            others = assemble(context, (kernels.whole or kernels).graph, progress, kernels)
            return planned(context, others, pins, pools_of, progress)
        layout = context.workers.call(_laid_out, *job, timeout=_LAYING_OUT_SECONDS)
    return Plan(kernels, picks, schedule.whole, layout=layout, pins=pins)


@cached
def _laid_out(
    name: str,
    kernels: KernelGraph,
    steps: Mapping[Workload, Any],
    faulty: tuple[str, ...],
    target: Target,
    pools_of: Target,
    threads: int,
    pins: Mapping[str, str],
) -> MemoryLayout:
    code = {workload: _lowered(workload, Schedule.from_json(own), target) for workload, own in steps.items()}
    return lay_out([LoweredModel(name, kernels, code, faulty=faulty)], pools_of, threads, pins=pins, budget=_TO_FIT)
