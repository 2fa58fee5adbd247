"""`tilewright profile`."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from tilewright.api.advice import Finding
from tilewright.api.profile import SECONDS, profile
from tilewright_app.cli import options
from tilewright_app.cli.output import say, show_json, show_table
from tilewright_app.cli.request import Request
from tilewright_app.cli.summaries import machine_json, machine_text, show_layers
from tilewright_app.units import brief_label, cost, percent

_CALLS_SHOWN = 20


@click.command("profile")
@click.argument("path", metavar="MODEL")
@click.option(
    "--budget", type=options.seconds, default=SECONDS, metavar="SECONDS", help="Time spent timing. [default: 1]"
)
@options.inputs
@options.model
@options.compiler
@options.as_json
def command(path: str, budget: float, inputs: Path | None, as_json: bool, **given: Any) -> None:
    """Time every kernel inside the whole model, and say where time could be saved."""
    with Request(**given).fed(path, inputs, emulating=True) as (model, arrays, progress):
        found = profile(model, None, budget, arrays, progress)
    if as_json:
        lists = {name: [asdict(item) for item in getattr(found, name)] for name in ("calls", "layers", "findings")}
        facts = {name: getattr(found, name) for name in ("unit", "total", "in_model", "method")}
        show_json({"model": model.graph.name} | machine_json(model) | facts | lists)
        return
    say(f"{model.graph.name}: {cost(found.total, found.unit)} on {machine_text(model)}\n{found.method}\n")
    calls = sorted(found.calls, key=lambda call: -call.time)
    show_table(
        ["Call", "Kernel", ">Time", ">Share", "Limit"],
        (
            [call.name, brief_label(call.label), cost(call.time, found.unit), percent(call.share), call.finding]
            for call in calls[:_CALLS_SHOWN]
        ),
    )
    if len(calls) > _CALLS_SHOWN:
        say(f"and {len(calls) - _CALLS_SHOWN} more, which --json lists")
    say()
    show_layers(found.layers, found.unit)
    for number, finding in enumerate(found.findings, 1):
        stake = f" (up to {cost(finding.at_stake, found.unit)}, {percent(finding.at_stake / found.total)})"
        place = f", at {finding.kernel}" if finding.kernel else ""
        say(f"\n{number}. {finding.title}{place}{stake * bool(finding.at_stake)}")
        say(f"   {finding.text}{_way(finding)}")
    if not found.findings:
        say("\nNothing was found that could save as much as 1% of the time.")


def _way(finding: Finding) -> str:
    match finding.action:
        case "tune" | "tune_kernel":
            return " Run `tilewright tune`."
        case "threads" | "precision":
            return f" Give --{finding.action} {finding.value}."
    return ""
