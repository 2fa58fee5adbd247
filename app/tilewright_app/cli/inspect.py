"""`tilewright inspect`."""

from dataclasses import asdict
from typing import Any

import click

from tilewright.api.legend import legend_of, loops_json
from tilewright.api.options import Source
from tilewright.errors import UserError
from tilewright_app.cli import file_parts, options
from tilewright_app.cli.output import say, show_json, show_table, warn
from tilewright_app.cli.request import Request
from tilewright_app.cli.summaries import (
    decoder_json,
    figures_json,
    machine_json,
    machine_text,
    show_decoder,
    show_kernels,
    show_pools,
    show_sizes,
    sizes_json,
    tensors_json,
)
from tilewright_app.units import cost, counted, figure, shape_text
from tilewright_app.verdicts import removed_channels_text


@click.command("inspect")
@click.argument("path", metavar="MODEL")
@options.model
@click.option(
    "--nodes", is_flag=True, help="Show the file's producer, opsets, metadata and nodes, and compile nothing."
)
@click.option("--node", metavar="NAME", help="Show a node's attributes, tensors and weights, and its kernel's loops.")
@click.option("--tensor", metavar="NAME", help="Show a tensor's type and quantisation, and a weight's histogram.")
@click.option("--loops", is_flag=True, help="Also show each kernel's loops, with what they run over.")
@options.as_json
def command(
    path: str, nodes: bool, node: str | None, tensor: str | None, loops: bool, as_json: bool, **given: Any
) -> None:
    """Show a model's inputs, kernels, work and memory, or everything in it that is unsupported."""
    request = Request(**given)
    if sum([nodes, node is not None, tensor is not None, loops]) > 1:
        raise UserError("give only one of --nodes, --node, --tensor and --loops")
    source = request.one(path)
    if node is not None:
        file_parts.show_node(request, source, node, as_json=as_json)
    elif tensor is not None:
        file_parts.show_tensor(source, tensor, as_json=as_json)
    elif nodes:
        file_parts.show_file(source, as_json=as_json)
    else:
        _show_model(request, source, loops=loops, as_json=as_json)


def _show_model(request: Request, source: Source, *, loops: bool, as_json: bool) -> None:
    with request.opened(source) as ((model,), progress):
        plan = model.plan(progress)
        timed = any(pick.measured for pick in plan.picks.values())
        figures = model.figures(plan, measuring_peaks=timed)
    graph, memory = model.graph, plan.memory
    inputs, outputs = ([graph.values[name] for name in names] for names in (graph.inputs, graph.outputs))
    if memory.shortfall:
        warn(memory.shortfall)
    by_name, rows = {kernel.name: kernel for kernel in plan.kernels.kernels}, figures.workloads.values()
    legends = {row: legend_of(graph, by_name[row.kernels[0]], row.schedule) for row in rows if loops}
    if as_json:
        ends = {"inputs": tensors_json(inputs), "outputs": tensors_json(outputs), "nodes": len(graph.nodes)}
        pools = {"fits": memory.fits, "pools": memory.to_json()["pools"]}
        found, sizes = figures_json(figures), sizes_json(graph) | decoder_json(graph)
        found["kept_channels"] = {value.name: list(map(asdict, value.kept)) for value in graph.narrowed}
        for entry, legend in zip(found["kernels"], legends.values(), strict=False):
            entry["loops"] = loops_json(legend)
        show_json({"model": graph.name} | machine_json(model) | ends | sizes | found | pools)
        return
    calls, work = counted(len(plan.kernels.kernels), "kernel"), f"{figure(figures.flops / 1e6)} MFLOP"
    say(f"{graph.name}: {counted(len(graph.nodes), 'node')} in {calls}, {work}")
    if graph.narrowed:
        say("Left out {}, since {}".format(*removed_channels_text(graph)))
    origin = "Measured" if figures.measured else "Estimated"
    say(f"{origin} latency {cost(figures.latency, figures.unit)} on {machine_text(model)}\n")
    roles = [*(("input", value) for value in inputs), *(("output", value) for value in outputs)]
    show_table(["Tensor", "Name", "Type", "Shape"], ([r, v.name, v.dtype, shape_text(v.shape)] for r, v in roles))
    say()
    show_sizes(graph)
    show_decoder(graph)
    show_kernels(figures)
    say()
    show_pools(memory)
    for row in sorted(legends, key=lambda row: -row.share):
        file_parts.show_loops(f"{row.workload.hash[:8]} {row.label} at {row.kernels[0]}", row.schedule, legends[row])
