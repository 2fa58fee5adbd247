"""What the records hold a plan to: the user's pins, and the layout and the schedules that won as a whole model."""

from collections.abc import Sequence
from typing import Any

from tilewright.compiler_digest import compiler_digest
from tilewright.graph import LAYOUTS, Graph, KernelGraph
from tilewright.planning.adapting import model_identity
from tilewright.planning.context import Context
from tilewright.planning.kept import Hold
from tilewright.planning.plan import ModelSchedule, Pick, calls
from tilewright.records.entries import Key, Pin, StoredPlan
from tilewright.tensor import Workload

FORMAT = 1


def in_force(context: Context, graph: Graph | None = None) -> list[Pin]:
    """Every seed, and of each workload's pins that of the context's own key, or else the newest.

    A schedule is legal on any number of threads and any device of its instruction set. So a pin holds at every thread
    count, and one that was made with no device named holds on every device. A project's model brings its own.
    """
    pins, hold = _in_reach(context), context.hold_of(graph) if graph else None
    if hold:
        pins = [*(pin for pin in pins if pin.seed or hold.heeds_pin_of(pin.workload)), *hold.pins]
    fixed = sorted((pin for pin in pins if not pin.seed), key=lambda pin: pin.key == context.key)
    return [*(pin for pin in pins if pin.seed), *{pin.workload: pin for pin in fixed}.values()]


def pins_of(workload: Workload, pins: Sequence[Pin]) -> list[Pin]:
    """Of those in force, the seeds of its form, and its own pin or else the newest of its form."""
    alike = [pin for pin in pins if pin.workload.form == workload.form]
    fixed = sorted((pin for pin in alike if not pin.seed), key=lambda pin: pin.workload == workload)
    return [*(pin for pin in alike if pin.seed), *fixed[-1:]]


def pinned(context: Context, graph: Graph, kernels: KernelGraph) -> dict[Workload, Pin]:
    pins = in_force(context, graph)
    return {workload: pin for workload in calls(kernels) for pin in pins_of(workload, pins) if not pin.seed}


def unpin(context: Context, workload: Workload, *, seed: bool = False) -> None:
    with context.records.transaction():
        for key in {pin.key for pin in _in_reach(context) if pin.workload.form == workload.form}:
            context.records.unpin(workload, key, seed=seed)


def buffer_pins(context: Context, graph: Graph, model: str) -> dict[str, str]:
    """Those to a pool that has since been taken out of the profile stay stored, and have no effect."""
    pools = {pool.name for pool in context.target.complete_pools}
    hold = context.hold_of(graph)
    stored = hold.buffers if hold else context.records.buffer_pins(model, context.target.name)
    return {buffer: pool for buffer, pool in stored.items() if pool in pools}


def _in_reach(context: Context) -> list[Pin]:
    """Oldest first."""
    code, devices = (context.key.isa, context.key.precision), (context.key.device, context.home)
    return [
        pin for pin in context.records.pins() if (pin.key.isa, pin.key.precision) == code and pin.key.device in devices
    ]


def store_plan(context: Context, graph: Graph, plan: ModelSchedule) -> None:
    chosen = {w.hash: pick.schedule.to_json() for w, pick in plan.picks.items() if pick.measured is not None}
    document = {"format": FORMAT, "layout": plan.kernels.layout, "schedules": chosen, "compiler": compiler_digest()}
    context.records.add_plan(StoredPlan(model_identity(graph), context.key, document, plan.whole))


def stored_plan(context: Context, graph: Graph, key: Key | None = None) -> StoredPlan | None:
    """The newest plan that this release can read, one's own before an imported one; by default of the context."""
    for plan in context.records.plans(model_identity(graph), key or context.key):
        match plan.document:
            case {"format": int(version), "layout": str(layout), "schedules": dict()}:
                if version == FORMAT and layout in LAYOUTS:
                    return plan
    return None


def planned(context: Context, stored: StoredPlan | None, workload: Workload) -> Any:
    """The schedule that a stored plan has for the workload, or for one of its form."""
    schedules = stored.document["schedules"] if stored else {}
    if workload.hash in schedules or workload.form == workload.hash:
        return schedules.get(workload.hash)
    return next((schedules[x] for x in context.records.hashes_like(workload) if x in schedules), None)


def starting_kernels(context: Context, graph: Graph, stored: StoredPlan | None) -> KernelGraph:
    """In the stored plan's layout, unless a pin was made in another: each layout has kernels of its own."""
    hold = context.hold_of(graph)
    if hold and hold.kernels and hold.picks and not _has_better_layout(context, hold, stored):
        return hold.kernels if hold.is_fitted else context.kernels(graph, hold.kernels.layout)
    pins = [pin for pin in in_force(context, graph) if not pin.seed]
    layouts = [stored.document["layout"] if stored else LAYOUTS[0]]
    for key in dict.fromkeys(pin.key for pin in pins):
        plan = stored_plan(context, graph, key)
        layouts += [plan.document["layout"]] if plan else []
        layouts += [LAYOUTS[0]] if plan is None or plan.imported else []

    def pins_held(kernels: KernelGraph) -> tuple[int, int]:
        held = pinned(context, graph, kernels).values()
        return sum(pin.key == context.key for pin in held), len(held)

    return max((context.kernels(graph, layout) for layout in dict.fromkeys(layouts)), key=pins_held)


def has_weighed(context: Context, workload: Workload, pick: Pick) -> bool:
    """Whether the records can tell how a project's pick compares with their own. Times from elsewhere cannot."""
    return not pick.recorded or context.records.find(workload, context.key, pick.schedule.to_json()) is not None


def _has_better_layout(context: Context, hold: Hold, stored: StoredPlan | None) -> bool:
    if not (stored and hold.kept) or stored.created <= hold.since or stored.document["layout"] == hold.kept.layout:
        return False
    return all(pick.origin != "pin" and has_weighed(context, workload, pick) for workload, pick in hold.picks.items())
