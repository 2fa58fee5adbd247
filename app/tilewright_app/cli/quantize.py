"""`tilewright quantize`."""

from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from tilewright.api.options import Recipe, Source
from tilewright.api.quantizing import Calibrated, Figures, Quantization, require_new_file
from tilewright.api.quantizing_weights import write_in_blocks
from tilewright.api.session import Session
from tilewright.api.settings import recipe_of
from tilewright_app.cli import options
from tilewright_app.cli.output import say, show_json, show_table, warn
from tilewright_app.cli.progress import ProgressBar
from tilewright_app.cli.request import Request
from tilewright_app.units import cost, counted, percent, size

_LISTED = 8


@click.command("quantize")
@click.argument("path", metavar="MODEL")
@click.option("--output", type=options.PATH, metavar="OUT.onnx", required=True, help="Receives the quantised model.")
@options.quantizing
@options.model
@options.as_json
def command(path: str, output: Path, as_json: bool, **given: Any) -> None:
    """Make an int8 model of a float one, for a target and within an error budget.

    The error is the root mean square of the difference from float, over that of the output, on samples that are kept
    out of calibration. The default budget is 0.1, or less for outputs that vary little between samples.
    """
    request, recipe = Request(**given), recipe_of(given)
    if recipe.weights:
        _only_weights(request.one(path), output, recipe, as_json)
        return
    if recipe.block_size:
        raise click.UsageError("--block-size needs --weights 4 or --weights 8.")
    if recipe.samples is None:
        raise click.MissingParameter(
            "Give inputs like those that the model will meet, or --weights to quantise only those.",
            param_hint="'--samples'",
            param_type="option",
        )
    source = request.one(path)
    require_new_file(output, source, recipe.samples)
    with Session(request.db, create=False) as session, ProgressBar() as progress:
        calibrated = Calibrated(session, source, request.machine, recipe.samples, recipe.images, progress)
        quantized = calibrated.choose(recipe.max_error, recipe.layers, progress)
    quantized.write(output)
    if as_json:
        show_json({"model": source.path.stem, "output": str(output)} | asdict(quantized.result))
    else:
        say(f"Wrote {output} for {quantized.result.target}, from {calibrated.samples.summary}.")
        _show(quantized.result)
    for warning in quantized.result.warnings:
        warn(warning)


def _only_weights(source: Source, output: Path, recipe: Recipe, as_json: bool) -> None:
    if recipe != recipe.in_effect:
        raise click.UsageError(
            "--weights takes no samples and no budget, and of --layer only NODE=float. "
            "Measure the result with `tilewright check OUT.onnx --against MODEL --inputs SAMPLES`."
        )
    result = write_in_blocks(source, output, recipe)
    if as_json:
        show_json({"model": source.path.stem, "output": str(output)} | asdict(result))
    else:
        layers = counted(len(result.layers), "layer")
        say(f"Wrote {output}, with {layers} in {result.bits} bits and blocks of {result.block_size}.")
        say(f"It takes {size(result.bytes_after)}, and the float model {size(result.bytes_before)}.")
        say()
        worst = sorted(result.layers, key=lambda layer: -layer.error)[:_LISTED]
        rows = ([x.name, x.op_type, f"{x.error:.2g}"] for x in worst)
        show_table(["Most changed layers", "Operator", ">Error of the weights"], rows)
    for warning in result.warnings:
        warn(warning)


def _show(result: Quantization) -> None:
    def time(figures: Figures) -> str:
        return cost(figures.time, result.unit) + (", measured" if figures.measured else ", estimated")

    rows = [
        ["Error", "0", f"{result.error:.2g}"],
        ["Largest difference", "0", f"{result.largest_error:.2g}"],
        *([["Top-1 agreement", "100%", percent(result.top1_agreement)]] if result.top1_agreement is not None else []),
        ["Size", size(result.before.bytes), size(result.after.bytes)],
        ["Time", time(result.before), time(result.after)],
    ]
    say()
    show_table(["", ">Float", ">Quantised"], rows)
    say()
    held_out = counted(result.held_out_samples, "sample")
    say(f"The error is that on {held_out} kept out of calibration. Its budget is {result.max_error:g}.")
    kinds = Counter(layer.precision for layer in result.layers)
    say("Layers: " + ", ".join(f"{count} in {precision}" for precision, count in kinds.most_common()) + ".")
    say()
    worst = sorted(result.layers, key=lambda layer: -layer.error)[:_LISTED]
    show_table(
        ["Most sensitive layers", "Operator", ">Error in int8", ">Share of time gained", "Chosen"],
        (
            [
                x.name,
                x.op_type,
                f"{x.error:.2g}",
                percent(max(x.time_gained, 0) / (result.before.time or 1)),
                x.precision,
            ]
            for x in worst
        ),
    )
    for port in result.integer_ports:
        say(f"'{port.name}' is {port.dtype}, with scale {port.scale:.9g} and zero point {port.zero_point}.")
