"""`tilewright check`."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from tilewright.api.comparison import SizeVerdict
from tilewright_app.cli import options
from tilewright_app.cli.output import say, show_json, show_table
from tilewright_app.cli.request import Request

DIFFERS = 1


@click.command("check")
@click.argument("path", metavar="MODEL")
@options.inputs
@click.option("--tolerance", type=click.FloatRange(0), metavar="SHARE", help="Of an output's largest value.")
@options.model
@options.compiler
@options.as_json
def command(path: str, inputs: Path | None, tolerance: float | None, as_json: bool, **given: Any) -> None:
    """Compare the compiled model with ONNX Runtime or LiteRT. If they differ, name the first node, and exit with 1."""
    with Request(**given).fed(path, inputs) as (model, arrays, progress):
        checker = model.checker(arrays if inputs else None, tolerance, progress)
        progress("Comparing")
        found = checker()
    if as_json:
        first = asdict(found.first) if found.first else None
        show_json({"model": model.graph.name, "agrees": found.agrees, "first": first} | asdict(found))
    else:
        rows = dict.fromkeys([*filter(None, [found.first]), *found.outputs])
        show_table(
            ["Tensor", "Node", "Operator", ">Difference", "Verdict"],
            ([r.tensor, r.node, r.op_type, f"{r.error:.2g}", "agrees" if r.agrees else "differs"] for r in rows),
        )
        if found.over_range:
            say()
            heads = [*(f">{name}" for name in found.sizes), ">Difference", "Verdict"]
            show_table(heads, ([*map(str, row.sizes.values()), *_cells(row)] for row in found.over_range))
        say(found.verdict)
    if not found.agrees:
        raise click.exceptions.Exit(DIFFERS)


def _cells(row: SizeVerdict) -> list[str]:
    if row.error is None:
        return ["", f"{'not compared' if row.agrees else 'fails'}: {row.remark}"]
    return [f"{row.error:.2g}", "agrees" if row.agrees else "differs"]
