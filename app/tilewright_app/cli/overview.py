"""`tilewright overview`."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from tilewright.api.arrays import sizes_of
from tilewright.api.model import hold_pins
from tilewright.api.overview import SECONDS, Overview, survey
from tilewright.api.sizes import named, sizes_text
from tilewright_app import verdicts
from tilewright_app.cli import options
from tilewright_app.cli.output import say, show_json, show_table
from tilewright_app.cli.request import Request
from tilewright_app.cli.summaries import machine_json, machine_text, over_range_json, show_layers, show_over_range
from tilewright_app.units import cost, size

_COMMANDS = {"memory": "tilewright plan", "device": "tilewright tune --device NAME"}
"""For the steps that are not commands by name."""


@click.command("overview")
@click.argument("path", metavar="MODEL")
@click.option(
    "--budget", type=options.seconds, default=SECONDS, metavar="SECONDS", help="Time spent timing. [default: 1]"
)
@options.inputs
@options.model
@options.pins
@options.compiler
@options.as_json
def command(path: str, budget: float, inputs: Path | None, pins: dict[str, str], as_json: bool, **given: Any) -> None:
    """Show a model's latency beside ONNX Runtime or LiteRT, whether they agree, its size, and what to do next."""
    with Request(**given).fed(path, inputs, emulating=True) as (model, arrays, progress):
        hold_pins([model], None, pins, progress)
        *_, found = survey(model, None, budget, arrays if inputs else None, progress)
    if as_json:
        show_json({"model": model.graph.name} | machine_json(model) | _json(found) | over_range_json(found.over_range))
        return
    sizes = named(sizes_of(model.graph, arrays))
    say(f"{model.graph.name} on {machine_text(model)}" + f", with {sizes_text(sizes)}" * bool(sizes) + "\n")
    speed, agreement, footprint, step = (
        verdicts.speed(found),
        verdicts.agreement(found),
        found.footprint,
        found.next_step,
    )
    if found.rival_latency:
        say(f"{speed.title}: {cost(found.latency, found.unit)} against {cost(found.rival_latency, found.unit)}")
    else:
        say(speed.title)
    say(speed.detail + f" Add it with: {found.install}" * bool(found.install) + "\n")
    rows = [["Outputs", agreement.title, agreement.detail]]
    usages = {"Flash" if model.target.system == "none" else "Library": footprint.flash, "RAM": footprint.ram}
    if footprint.library_bytes is not None and "Library" not in usages:
        rows.append(["Library", size(footprint.library_bytes), "The file, of which less goes into flash."])
    for name, usage in usages.items():
        verdict = verdicts.memory(usage)
        rows.append([name, verdict.title, f"{verdicts.parts(usage)} {verdict.detail}"])
    show_table(["What", "Result", "Detail"], rows)
    for name in (name for name, usage in footprint.named.items() if usage.fit == "tight"):
        say(verdicts.beyond_pools(name))
    show_over_range(found.over_range, found.unit, found.rival if found.rival_latency else None)
    say()
    show_layers(found.layers, found.unit, estimated=found.basis == "estimate")
    say(f"\nNext: {_COMMANDS.get(step.action, f'tilewright {step.action}')}. {step.reason}")


def _json(found: Overview) -> dict[str, Any]:
    same: tuple[str, ...] = ("unit", "latency", "basis", "obstacle", "rival", "rival_latency", "speedup", "no_rival")
    same += ("disturbed", "install", "agrees", "no_comparison", "fits", "delay_seconds")
    footprint, comparison = found.footprint, found.comparison
    return {name: getattr(found, name) for name in same} | {
        "outputs": [asdict(output) for output in comparison.outputs] if comparison else [],
        "library_bytes": footprint.library_bytes,
        "ram": footprint.ram.to_json(),
        "flash": footprint.flash.to_json(),
        "layers": [asdict(layer) for layer in found.layers],
        "next_step": asdict(found.next_step),
    }
