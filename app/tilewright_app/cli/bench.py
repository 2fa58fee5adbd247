"""`tilewright bench`."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from tilewright.api.arrays import sizes_of
from tilewright.api.race import OURS, PEERS, race
from tilewright.api.sizes import named, sizes_across, sizes_text
from tilewright_app.cli import options
from tilewright_app.cli.output import say, show_json, show_table
from tilewright_app.cli.request import Request
from tilewright_app.cli.summaries import (
    decoder_json,
    machine_json,
    machine_text,
    over_range_json,
    show_decoder,
    show_error,
    show_over_range,
)
from tilewright_app.units import cost


@click.command("bench")
@click.argument("path", metavar="MODEL")
@click.option("--against", type=click.Choice(list(PEERS), case_sensitive=False), help="A runtime to take turns with.")
@click.option("--budget", type=options.seconds, default=3, metavar="SECONDS", help="Time spent timing. [default: 3]")
@options.inputs
@options.model
@options.compiler
@options.as_json
def command(path: str, against: str | None, budget: float, inputs: Path | None, as_json: bool, **given: Any) -> None:
    """Time whole inferences of the library that an export would hold. Random inputs go over any ranges."""
    with Request(**given).fed(path, inputs) as (model, arrays, progress):
        others = sizes_across(model.graph) if model.graph.given and not inputs and not model.graph.caches else []
        timings, points, generation = race(model, arrays, budget, against, progress, others)
        error = model.error_meter(arrays, progress)() if model.is_rounded else None
    speedup = timings[against].median / timings[OURS].median if against else None
    unit = model.unit if model.runs_on_a_board else "seconds"
    sizes = named(sizes_of(model.graph, arrays))
    if as_json:
        result: dict[str, Any] = {
            "timings": {name: asdict(timing) for name, timing in timings.items()},
            "speedup": speedup,
        }
        result |= ({"sizes": sizes} if sizes else {}) | over_range_json(points) | decoder_json(model.graph, generation)
        result |= {"cpu_version": model.cpu_version} if model.cpu_version else {}
        show_json({"model": model.graph.name} | machine_json(model) | result | {"unit": unit, "added_error": error})
        return
    say(f"{model.graph.name} on {machine_text(model)}" + f", with {sizes_text(sizes)}" * bool(sizes))
    if model.cpu_version:
        say(f"The library runs its version {model.cpu_version} here.")
    show_table(
        ["Runtime", ">Median", ">Fastest", ">Slowest", ">Runs"],
        ([n, *(cost(c, unit) for c in (t.median, t.fastest, t.slowest)), f"{t.runs:,}"] for n, t in timings.items()),
    )
    if against:
        say(f"Tilewright is {speedup:.2f}× as fast as {against}.")
    show_decoder(model.graph, generation)
    show_over_range(points, unit, against)
    show_error(model.target.precision, error, inputs)
