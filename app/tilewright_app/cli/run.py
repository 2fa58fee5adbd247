"""`tilewright run`."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from tilewright.api.arrays import write_arrays
from tilewright_app.cli import options
from tilewright_app.cli.output import say, show_json
from tilewright_app.cli.request import Request
from tilewright_app.cli.summaries import machine_json, show_error, tensors_json
from tilewright_app.units import shape_text


@click.command("run")
@click.argument("path", metavar="MODEL")
@click.option("--inputs", type=options.PATH, metavar="IN.npz", required=True, help="Arrays by name or by position.")
@click.option("--outputs", type=options.PATH, metavar="OUT.npz", required=True, help="Receives arrays by name.")
@options.model
@options.compiler
@options.as_json
def command(path: str, inputs: Path, outputs: Path, as_json: bool, **given: Any) -> None:
    """Run a model through the library that an export would hold. The inputs fix any dynamic shapes."""
    if outputs.exists() and any(file.exists() and outputs.samefile(file) for file in (inputs, Path(path))):
        raise click.BadParameter(f"'{outputs}' is also read by this command; name another file", param_hint="--outputs")
    with Request(**given).fed(path, inputs) as (model, arrays, progress), closing(model.runner(progress)) as runner:
        results = runner.run(arrays)
        error = model.error_meter(arrays, progress)() if model.is_rounded else None
    write_arrays(outputs, results)
    values = [replace(model.graph.values[name], shape=array.shape) for name, array in results.items()]
    if as_json:
        result = {"outputs": tensors_json(values), "added_error": error}
        show_json({"model": model.graph.name} | machine_json(model) | result)
    else:
        say(f"Wrote {outputs}: " + ", ".join(f"{v.name} ({v.dtype}, {shape_text(v.shape)})" for v in values))
        show_error(model.target.precision, error, inputs)
