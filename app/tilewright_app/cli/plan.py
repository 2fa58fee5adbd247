"""`tilewright plan`."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from tilewright.api.model import plan_csv
from tilewright.api.session import target_of
from tilewright.api.sizes import size_rows
from tilewright.errors import UserError
from tilewright.memory.plan import MemoryPlan
from tilewright_app import verdicts
from tilewright_app.cli import options
from tilewright_app.cli.output import note, say, show_json, show_table
from tilewright_app.cli.request import Request
from tilewright_app.cli.summaries import show_pools

_TABLES = (".csv", ".tsv", ".txt")
_SECONDS_TO_FIT = 10.0
_SECONDS_TO_EXIT = 0.5


@click.command("plan")
@click.argument("path", metavar="MODEL|BUFFERS.csv")
@click.option("--capacity", type=options.byte_count, metavar="BYTES", help="The workspace's limit.")
@click.option("--budget", type=options.seconds, metavar="SECONDS", help="Use the exact planner for up to this long.")
@options.pins
@options.model
@options.as_json
@click.pass_obj
def command(
    started: float,
    /,
    path: str,
    capacity: int | None,
    budget: float | None,
    pins: dict[str, str],
    as_json: bool,
    **given: Any,
) -> None:
    """Place a model's buffers in memory pools, or those of a table of id,lower,upper,size.

    The greedy planner answers at once. The exact one runs if there is a budget, or for 10 s if that may make it fit.
    """
    deadline = started + budget - _SECONDS_TO_EXIT if budget else None
    if Path(path).suffix.lower() in _TABLES:
        plan = _planned(lambda left: plan_csv(Path(path), capacity, "exact" if left else "greedy", left), deadline)
    else:
        request = Request(**given)
        if capacity is not None:
            request = Request(**given | {"target": target_of(request.machine).with_workspace_limit(capacity)})
        with request.opened(request.one(path)) as ((model,), progress):
            made = model.plan(progress, pins)
            plan = _planned(lambda left: model.exact_planner(made, left)().plan if left else made.memory, deadline)
        if size_rows(model.graph):
            note("Buffers whose sizes vary have room for the greatest.")
    if unknown := [name for name in plan.unused_pins if name in pins]:
        raise UserError(f"there is no buffer '{unknown[0]}' to pin; run without --pin to list the buffers")
    if as_json:
        show_json(plan.to_json())
    else:
        _show(plan)
    plan.require_fit()


def _planned(planner: Callable[[float], MemoryPlan], deadline: float | None) -> MemoryPlan:
    """The greedy planner goes first, and the exact one gets the time that is left."""
    greedy = planner(0)
    if deadline:
        return planner(max(0.1, deadline - time.monotonic()))
    return planner(_SECONDS_TO_FIT) if greedy.may_yet_fit else greedy


def _show(plan: MemoryPlan) -> None:
    placed = sorted((b for b in plan.buffers if b.kind != "constant"), key=lambda b: (b.pool, b.lower, b.offset))
    show_table(
        ["Pool", ">Offset", ">Bytes", ">Live", "Buffer"],
        ([b.pool, f"{b.offset:,}", f"{b.bytes:,}", f"[{b.lower}, {b.upper})", b.name] for b in placed),
    )
    say()
    show_pools(plan)
    if plan.delay_seconds > 0:
        say(f"\n{verdicts.stalls(plan.delay_seconds)}")
    above = sum(usage.bytes - usage.lower_bound for usage in plan.pools if usage.pool.kind == "workspace")
    say(f"\nThe {plan.planner} planner took {plan.seconds:.2f} s, and is {above:,} bytes above the lower bound.")
